"""Builds a custom call's program. For each kernel: list the candidates, take each through the passes, and select."""

import contextlib
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfold._config.schedule import Config, Schedule
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Buffer, Kernel, Program
from jaxfold._ir.rounding import ordered_sums
from jaxfold._ir.verifier import verify
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._lower.arguments import buffer_for
from jaxfold._lower.emit import lower
from jaxfold._lower.float8 import expand_float8
from jaxfold._pipeline.passes import PASSES, Pass
from jaxfold._plan.calls import CustomCall, Phase
from jaxfold._plan.planner import Plan
from jaxfold._runtime import collector
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Unfit
from jaxfold._schedule.target import Target

VERIFY = False  # The tests set it.
_DEEPEST_RECURSION = 20_000
_building = threading.RLock()

History = dict[str, Kernel]  # The kernel after lowering and after each pass, by name.


class Built(NamedTuple):
    program: Program
    histories: Sequence[History]


class Lowered(NamedTuple):
    """A plan with all its programs, which no target has compiled yet."""

    plan: Plan
    target: Target
    calls: Sequence[Built]

    @property
    def kernels(self) -> dict[Planned, Kernel]:
        loops = (phase.loop for call in self.plan.calls for phase in call.phases)
        return dict(zip(loops, (kernel for call in self.calls for kernel in call.program.kernels)))

    @property
    def schedule(self) -> Schedule:
        return self.plan.root.schedule({loop: kernel.config for loop, kernel in self.kernels.items()})


def lowered(plan: Plan, target: Target) -> Lowered:
    with room_to_build():
        return Lowered(plan, target, [build(call, target) for call in plan.calls])


def build(call: CustomCall, target: Target) -> Built:
    """Only inside `room_to_build`."""
    results = [buffer_for(aval, "output") for aval in call.result_types]
    operands = [
        results[call.aliases[number]] if number in call.aliases else buffer_for(aval_of(atom), "input")
        for number, atom in enumerate(call.operands)
    ]
    histories = []
    for phase in call.phases:
        inputs = [
            source and (results if source.kind == "result" else operands)[source.number] for source in phase.sources
        ]
        histories.append(_kernel(phase, inputs, [results[number] for number in phase.results], target))
    return Built(Program(operands, results, list(map(_latest, histories))), histories)


def _kernel(phase: Phase, inputs: Sequence[Buffer | None], outputs: Sequence[Buffer], target: Target) -> History:
    loop, passes = phase.loop, PASSES[type(target)]

    def selected(configs: Sequence[Config]) -> History:
        histories: dict[Kernel, History] = {}

        def candidate(config: Config) -> Kernel:
            kernel = expand_float8(lower(loop, config, target.limits, inputs, outputs))
            history = _through(passes.of_candidates, _noted({}, "lower", kernel))
            histories[_latest(history)] = history
            return _latest(history)

        return histories[target.select(map(candidate, configs))]

    winner = selected([phase.config] if phase.config else target.space(loop).shortlist)
    if phase.config and loop.recomputed and target.limits.tensor_cores:
        usual = selected(target.space(loop).shortlist)
        if ordered_sums(_latest(winner)) != ordered_sums(_latest(usual)):
            raise Unfit(f"with {phase.config}, a sum would round in another way than in the derivative's other kernels")
    return _through(passes.of_winner, winner)


def _through(passes: Sequence[Pass], history: History) -> History:
    for each in passes:
        history = _noted(history, each.__name__, each(_latest(history)))
    return history


def _noted(history: History, name: str, kernel: Kernel) -> History:
    if VERIFY and not (history and kernel.body == _latest(history).body):
        verify(kernel, name)
    return history | {name: kernel}


def _latest(history: History) -> Kernel:
    return next(reversed(history.values()))


@contextlib.contextmanager
def room_to_build() -> Iterator[None]:
    """Expressions are interned, so one thread builds at a time; and they are as deep as the user's functions."""
    with _building, collector.paused():
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, _DEEPEST_RECURSION))
        try:
            yield
        except RecursionError:
            raise UnsupportedError("its functions hold too long a chain of operations") from None
        finally:
            sys.setrecursionlimit(before)
