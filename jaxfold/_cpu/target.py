"""The CPU back end, as the pipeline sees it."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxfold._config.schedule import Limits, Strategy
from jaxfold._cpu import configs, costs, launch, toolchain
from jaxfold._cpu.render import render
from jaxfold._cpu.strategies import strategies
from jaxfold._ir.nodes import Kernel, Program
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import MATRIX_SIDE
from jaxfold._loop.inline import equations
from jaxfold._loop.spec import wide
from jaxfold._schedule.features import rewrites_state
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Space
from jaxfold._schedule.target import Programs
from jaxfold._types import Arrays, Shaped
from jaxfold._xla.sums import Shares

_TASK_CYCLES = 10
_LARGE_SIDE = 64
_MANY_ROWS = 16  # So many that share a matrix hide more of the wait for it.
_ROOM_FOR_FEW, _ROOM_FOR_MANY = 1.5, 4  # Times the L2 cache.
_USUAL_THREADS = 4  # The real number must not choose, as the choice affects rounding.


def for_host() -> "Cpu":
    launch.handler.check()
    return Cpu(toolchain.host())


@dataclasses.dataclass(frozen=True)
class Cpu:
    host: toolchain.Host

    @property
    def device(self) -> str:
        return f"{self.host.cpu} with vectors of {self.host.vector_bytes} bytes"

    @property
    def limits(self) -> Limits:
        return Limits(
            self.host.vector_bytes,
            self.host.registers,
            unroll=16,
            keep_bytes=8 * self.host.l2_bytes,
            keep_reduced_bytes=2**30,
            padding=self.host.vector_bytes // 4,
            lists=True,
        )

    @property
    def workers(self) -> tuple[int, str]:
        return configs.threads(), "threads"

    def strategies(self, loop: Planned) -> Iterator[Strategy]:
        return strategies(loop, self.host)

    def loses_to_xla(self, loop: Planned, kernels: Sequence[Planned], programs: Programs) -> str | None:
        is_large = loop.length >= MATRIX_SIDE and sum(extent >= _LARGE_SIDE for extent in loop.grid) > 1
        if is_large and loop.share and Shares(loop).is_plain_product(_LARGE_SIDE):
            return "it is a plain matrix product, for which XLA stores nothing either, and is faster"
        if loop.combine or loop.key:
            return None
        dots = (eqn for eqn in equations(loop.part("step").jaxpr) if eqn.primitive.name == "dot_general")
        factors = (aval_of(atom) for eqn in dots for atom in eqn.invars)
        room = self.host.l2_bytes * (_ROOM_FOR_FEW if math.prod(loop.grid) < _MANY_ROWS else _ROOM_FOR_MANY)
        if any(aval.size * wide(aval.dtype).itemsize > room for aval in factors):
            return "each step multiplies by a matrix that outgrows the cache, and XLA spreads that over all threads"
        largest = max((aval.size * aval.dtype.itemsize for aval in loop.state_avals), default=0)
        if largest > 2 * self.host.l2_bytes and math.prod(loop.grid) < _USUAL_THREADS and rewrites_state(loop):
            return "each step rewrites a state that outgrows the cache, and XLA spreads that over all threads"
        return None

    def space(self, loop: Planned) -> Space:
        return configs.space(loop, self.host)

    def select(self, kernels: Iterator[Kernel]) -> Kernel:
        """The fewest cycles in all, where more tasks count for something."""

        def duration(kernel: Kernel) -> float:
            cycles = costs.cycles(kernel.body, costs.machine_for(kernel).width) + _TASK_CYCLES
            return kernel.tasks * cycles / math.sqrt(min(kernel.tasks, _USUAL_THREADS))

        return min(kernels, key=duration)

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Arrays,
        results: Sequence[Shaped],
        aliases: Mapping[int, int],
    ) -> Arrays:
        return launch.call(f"{key} {self.host}", lambda: render(build(), self.host), operands, results, aliases)

    def describe(self, program: Program, code: bool) -> list[str]:
        image = render(program, self.host)
        lines = [f"{self.device}, {image.scratch_bytes} scratch bytes a thread"]
        return lines + (toolchain.assembly(image).splitlines() if code else [])
