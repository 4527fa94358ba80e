"""Decides how a call runs: by its tuned schedule, else by the default one, else as plain XLA."""

import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Generic, TypeVar

import jax
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxfold._config.schedule import PLAIN_XLA, Schedule
from jaxfold._config.stored import Entry
from jaxfold._config.tuning import entries_of, in_force
from jaxfold._cpu.target import for_host
from jaxfold._cuda.devices import target_for
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Program
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import rebind
from jaxfold._loop.decompositions.randomness import with_keys, without_keys
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.inline import flatten, loop_equations
from jaxfold._loop.spec import Loop
from jaxfold._pipeline.build import build, room_to_build
from jaxfold._plan.calls import CustomCall, call_p, evaluated
from jaxfold._plan.planner import Plan, plan
from jaxfold._schedule.space import Unfit
from jaxfold._schedule.target import Client, Target
from jaxfold._types import Arrays
from jaxfold._xla import blocks

T = TypeVar("T")

# Each gets the client that will compile the program, if that is known.
TARGETS: dict[str, Callable[[Client | None], Target]] = {"cpu": lambda client: for_host(), "cuda": target_for}


@dataclasses.dataclass(frozen=True)
class Decision(Generic[T]):
    made: T | None = None  # What was made of the plan. None means plain XLA.
    reason: str = ""  # For plain XLA.
    is_fallback: bool = False  # Whether that is for want of a kernel.
    note: str = ""  # About the tuning.


def decide(loop: Loop, platform: str | None, client: Client | None, make: Callable[[Plan, Target], T]) -> Decision[T]:
    """`make` compiles a plan, or part of the way. It may refuse one by raising `Unfit` or `UnsupportedError`."""
    tuning = in_force(loop.tuning)
    if loop.implementation == "xla":
        return Decision(reason='implementation="xla" was asked for')
    if platform not in TARGETS:
        return Decision(reason="kernels exist only for CPU and CUDA", is_fallback=loop.implementation == "kernel")
    note = ""
    try:
        target = TARGETS[platform](client)
        schedule, note = _looked_up([entry for entry in entries_of(tuning) if entry.call == loop.title], loop, target)
        if schedule:
            try:
                return dataclasses.replace(scheduled(loop, target, schedule, make), note=note)
            except (Unfit, UnsupportedError) as fault:
                note = f"its tuning is skipped, as it no longer fits the compiler: {fault}"
        return dataclasses.replace(scheduled(loop, target, None, make), note=note)
    except UnsupportedError as error:
        return Decision(reason=str(error), is_fallback=True, note=note)


def scheduled(loop: Loop, target: Target, schedule: Schedule | None, make: Callable[[Plan, Target], T]) -> Decision[T]:
    if schedule == PLAIN_XLA:
        if not may_run_as_xla(loop):
            raise Unfit("the call must be a kernel")
        return Decision(reason="that was the fastest when it was tuned")
    planned = plan(loop, target, schedule)
    if not schedule and may_run_as_xla(loop):
        programs = ((call.key, functools.partial(_program, call, target)) for call in planned.calls)
        if reason := target.loses_to_xla(planned.root.loop, planned.root.kernels, programs):
            return Decision(reason=reason)
    return Decision(make(planned, target))


def _program(call: CustomCall, target: Target) -> Program:
    with room_to_build():
        return build(call, target).program


def may_run_as_xla(loop: Loop) -> bool:
    """For speed. XLA would round a recomputed sum in another way than the kernels of the same derivative."""
    return loop.implementation is None and not loop.recomputed


def operand_types(loop: Loop) -> str:
    return ", ".join(f"{value.dtype}{list(value.shape)}" for value in loop.values if value.shape) or "scalars"


def _looked_up(namesakes: list[Entry], loop: Loop, target: Target) -> tuple[Schedule | None, str]:
    """The tuned schedule, if any, and what `explain` says about it."""
    if not namesakes:
        return None, ""
    digest, types = fingerprint(loop), operand_types(loop)
    entry = max(namesakes, key=lambda e: (e.digest == digest, e.operands == types, e.device == target.device))
    if entry.digest != digest:
        other = entry.operands if entry.operands != types else "other functions or options, or another jax or jaxfold"
        return None, f"its tuning is skipped, as it was made for {other}"
    if entry.device != target.device:
        return None, f"its tuning is skipped, as it was made on {entry.device}, not on {target.device}"
    return entry.schedule, "tuned" if entry.schedule else "tuned: the default won"


def compiled(planned: Plan, target: Target) -> ClosedJaxpr:
    """The plan with real custom calls."""

    def apply(eqn: JaxprEqn, inputs: Arrays) -> Arrays:
        if eqn.primitive is not call_p:
            return rebind(eqn, inputs)
        call = eqn.params["call"]
        operands, types = without_keys(inputs), jax.eval_shape(without_keys, call.result_types)
        with room_to_build():
            results = target.call(call.key, lambda: build(call, target).program, operands, types, call.aliases)
        return with_keys(results, call.result_types)

    def run(*arguments: jax.Array) -> Arrays:
        loop = lambda count, *rest: jax.lax.fori_loop(np.int32(0), np.int32(count), *rest)
        return evaluated(planned.function.jaxpr, planned.function.consts, arguments, apply, loop)

    return jax.make_jaxpr(run)(*map(aval_of, planned.function.jaxpr.invars))


def outputs(loop: Loop, function: ClosedJaxpr | None, platforms: Collection[str]) -> Arrays:
    """By the function that `compiled` made, or else by plain XLA."""
    if function is not None:
        return jaxpr_as_fun(function)(*loop.values)
    nests = any("loop" in eqn.params for eqn in loop_equations(loop))
    plain = flatten(loop.replace(implementation="xla")) if nests else loop
    return blocks.run(plain, platforms=platforms)
