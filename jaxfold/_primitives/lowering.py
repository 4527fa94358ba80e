"""Lowering rules: kernels where the platform has a target, and plain XLA elsewhere."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend import source_info_util
from jax.extend.backend import backends
from jax.interpreters import mlir

from jaxfold._cpu import target as cpu
from jaxfold._cuda import launch  # noqa: F401 (registers the handler, which an exported function needs)
from jaxfold._errors import UnsupportedError, fall_back
from jaxfold._ir.nodes import Program
from jaxfold._loop import meshless, xla
from jaxfold._loop.inline import flatten, loop_equations
from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._plan import calls
from jaxfold._plan.planner import SlowerThanXla, plan
from jaxfold._schedule.target import Client, Target


def _cuda_target(client: Client | None) -> Target:
    from jaxfold._cuda.devices import target_for  # Only CUDA users should pay for importing its back end.

    return target_for(client)


# Each gets the client that will compile the program, if that is known.
TARGETS: dict[str, Callable[[Client | None], Target]] = {"cpu": lambda client: cpu.for_host(), "cuda": _cuda_target}

# Errors and warnings should point at the user's line, not at ours.
source_info_util.register_exclusion(str(Path(__file__).parents[1]) + "/")


@dataclasses.dataclass(frozen=True)
class Decision:
    reason: str | None  # Why the loop runs as plain XLA, if it does.
    target: Target | None = None
    programs: Sequence[Program] = ()


def decide(loop: Loop, platform: str) -> Decision:
    """What lowering would do with a loop, without compiling anything."""
    programs = []

    def record(key: str, build: Callable[[], Program], operands: Any, results: Any, aliases: Any) -> list[Any]:
        programs.append(build())
        return [jnp.zeros(aval.shape, aval.dtype) for aval in results]

    try:
        target = _target(loop, platform, backends().get(platform))
        jax.eval_shape(lambda *values: calls.run(plan(loop, target), values, target, record), *loop.abstract.values)
    except (UnsupportedError, SlowerThanXla) as reason:
        return Decision(str(reason))
    return Decision(None, target, programs)


def _target(loop: Loop, platform: str | None, client: Client | None) -> Target:
    if loop.implementation == "xla":
        raise SlowerThanXla('implementation="xla" was asked for')
    if platform not in TARGETS:
        kind = UnsupportedError if loop.implementation == "kernel" else SlowerThanXla
        raise kind("kernels exist only for CPU and CUDA")
    return TARGETS[platform](client)


def _run(platform: str | None, client: Client | None, loop: Loop) -> list[Any]:
    try:
        target = _target(loop, platform, client)
        return calls.run(plan(loop, target), loop.values, target, target.call)
    except SlowerThanXla:
        pass
    except UnsupportedError as error:
        fall_back(str(error), loop.implementation)
    nests = any("loop" in eqn.params for eqn in loop_equations(loop))
    return xla.run(flatten(loop.replace(implementation="xla")) if nests else loop)


def _lower(platform: str | None, context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, loop: Loop) -> Any:
    module = context.module_context
    client = None if module.lowering_parameters.for_export else module.backend
    return meshless.lower_fun(lambda *values: _run(platform, client, loop.with_values(values)))(context, *operands)


for _primitive in (fold_p, scatter_p):
    for _platform in (None, *TARGETS):
        mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
