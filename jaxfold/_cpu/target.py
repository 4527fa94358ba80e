"""The CPU back end, as the planner and the emitter see it."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jaxfold._cpu import costs, launch, schedule, toolchain
from jaxfold._cpu.render import render
from jaxfold._cpu.schedule import ENOUGH_TASKS, PARALLEL_WORK
from jaxfold._cpu.seams import cut_at_seams
from jaxfold._cpu.traits import contiguous_axis, has_dot, state_elements, step_elements
from jaxfold._ir.nodes import Kernel, Program
from jaxfold._loop.blocks import nested_steps
from jaxfold._loop.inline import aval_of, equations
from jaxfold._loop.rewrite import without_dead_state
from jaxfold._loop.spec import Loop
from jaxfold._plan import ranges, tables
from jaxfold._plan.calls import as_kernel
from jaxfold._plan.simplify import sequential
from jaxfold._plan.split import split
from jaxfold._schedule.target import Schedule

_HOT_RANGE = 2**14
_PARTIAL_ELEMENTS = 2**22


def for_host() -> "Cpu":
    launch.handler.check()
    return Cpu(toolchain.host())


@dataclasses.dataclass(frozen=True)
class Cpu:
    host: toolchain.Host

    def loses_to_xla(self, loop: Loop, kernels: Sequence[Loop]) -> str | None:
        dots = (eqn for eqn in equations(loop.part("step").jaxpr) if eqn.primitive.name == "dot_general")
        largest = max((aval_of(atom).size * 4 for eqn in dots for atom in eqn.invars), default=0)
        if loop.combine is None and loop.key is None and largest > 2 * self.host.l2_bytes:
            return "each step multiplies by a matrix that outgrows the cache, and XLA spreads that over all threads"
        return None

    def chunk(self, loop: Loop) -> int | None:
        points, width = math.prod(loop.grid), schedule.width_for(loop, self.host)
        if points * loop.length * step_elements(loop) < PARALLEL_WORK // 4:
            return None
        state = state_elements(loop)
        if state >= schedule.LARGE_STATE and not loop.stacked_dims:
            # Such a state fills the vectors by itself, and each piece has to store and merge one.
            pieces = min(-(-ENOUGH_TASKS // points), max(2, _PARTIAL_ELEMENTS // (points * state)))
            return max(-(-loop.length // pieces), -(-64 // nested_steps(loop.part("step"))))
        contiguous = contiguous_axis(loop)
        # Without whole blocks or arrays to fill the vectors, the points must.
        needs_lanes = not loop.share and bool(loop.state_avals) and step_elements(loop) < width
        tile = 2 * width if needs_lanes or has_dot(loop) else 1
        if contiguous is not None:
            tile = min(schedule.lane_tile(loop, contiguous, self.host), loop.grid[contiguous])
        if loop.state_avals and loop.stacked_dims and (points >= width or not needs_lanes):
            return None  # A second pass over the elements costs more than threads gain.
        if points >= ENOUGH_TASKS * tile:
            return None
        pieces = -(-2 * ENOUGH_TASKS * max(tile, 2 * width * needs_lanes) // points)
        chunk = max(
            -(-loop.length // pieces), 256 if needs_lanes else PARALLEL_WORK // 16 // (tile * step_elements(loop)), 128
        )
        return -(-chunk // 64) * 64

    def keyed(self, loop: Loop) -> list[Any]:
        if loop.chunk is not None:
            return as_kernel(sequential(loop))  # Each piece's tables are in its thread's own scratch.
        places = math.prod(loop.grid[axis] for axis in loop.keyed)
        is_narrow = math.prod(loop.grid) * step_elements(loop) <= 2 * schedule.width_for(loop, self.host)
        if not loop.stacked_dims and (places == 1 or (loop.share and is_narrow and not loop.sorted)):
            return tables.as_guard(loop)
        # A range has a fixed cost, which very short ones of small elements do not repay.
        if ranges.has_ranges(loop) and loop.length * math.prod(loop.grid) * step_elements(loop) >= 32 * places**2:
            return ranges.as_ranges(loop, _HOT_RANGE if loop.length >= 4 * _HOT_RANGE else None)
        chunk = -(-loop.length // ENOUGH_TASKS)
        if math.prod(loop.grid) // places * loop.length * step_elements(loop) >= PARALLEL_WORK and chunk > 1:
            if loop.unique or not loop.state_avals:
                return tables.walked_in_chunks(loop, chunk)
            if loop.combine and not loop.stacked_dims and 8 * places <= chunk:
                return split(loop, chunk)
        if not (loop.stacked_dims or loop.covers or tables.is_in_place(loop)):
            local = without_dead_state(loop.without_combine()).pruned()
            if schedule.tables_fit(local, self.host):
                return as_kernel(local)
        return tables.walked(loop)

    def kernel(self, loop: Loop, emit: Callable[[Schedule], Kernel]) -> Kernel:
        def duration(kernel: Kernel) -> float:
            cycles = costs.cycles(kernel.body, schedule.machine_for(kernel, self.host).width) + 10
            return kernel.tasks * cycles / math.sqrt(min(kernel.tasks, 4))

        def candidate(lane: int | None) -> Kernel:
            kernel = emit(schedule.schedule_for(loop, lane, self.host))
            body = cut_at_seams(kernel.body, schedule.machine_for(kernel, self.host).width)
            return dataclasses.replace(kernel, body=body)

        return min(map(candidate, schedule.lane_options(loop, schedule.width_for(loop, self.host))), key=duration)

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Sequence[Any],
        results: Sequence[Any],
        aliases: Mapping[int, int],
    ) -> Sequence[Any]:
        return launch.call(f"{key} {self.host}", lambda: render(build(), self.host), operands, results, aliases)

    def describe(self, program: Program, code: bool) -> list[str]:
        image = render(program, self.host)
        lines = [
            f"{self.host.cpu}, vectors of {self.host.vector_bytes} bytes, {image.scratch_bytes} scratch bytes a thread"
        ]
        return lines + (toolchain.assembly(image).splitlines() if code else [])
