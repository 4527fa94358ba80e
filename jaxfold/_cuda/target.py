"""The CUDA back end, as the planner and the emitter see it."""

import base64
import dataclasses
import json
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfold._cuda import idle, launch, schedule, toolchain
from jaxfold._cuda.render import Rendering, needs_wide_indices, render
from jaxfold._cuda.rounding import allows_rounding
from jaxfold._cuda.storage import Budget
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Kernel, Program
from jaxfold._loop.blocks import step_operations
from jaxfold._loop.spec import Loop
from jaxfold._plan import ranges, tables
from jaxfold._plan.split import split
from jaxfold._runtime import cache
from jaxfold._schedule.target import Schedule

_SHORT_WALK = 64  # So few updates are quicker to walk in order than to sort.
_HOT_RANGE = 256


@dataclasses.dataclass(frozen=True)
class _Fitted(Kernel):
    """A kernel with the rendering that showed it to fit."""

    name: str
    budget: Budget
    may_round: bool
    wide: bool
    rendering: Rendering


@dataclasses.dataclass(frozen=True)
class Cuda:
    """The defaults describe an H100. `capability` is that of the cubins; other GPUs load the PTX."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132

    def loses_to_xla(self, loop: Loop, kernels: Sequence[Loop]) -> str | None:
        return idle.loses_to_xla(loop, kernels, self.multiprocessors)

    def chunk(self, loop: Loop) -> int | None:
        return schedule.chunk_for(loop, 2 * self.multiprocessors)

    def keyed(self, loop: Loop) -> list[Any]:
        if loop.chunk is not None:
            return tables.walked(loop)
        if loop.unique or not loop.state_avals:
            return tables.walked_in_chunks(loop, 1)
        places = math.prod(loop.grid[axis] for axis in loop.keyed)
        threads = 2 * self.multiprocessors * schedule.THREADS
        piece = max(_SHORT_WALK, loop.length * math.prod(loop.grid) // places // threads)
        is_crowded = loop.combine and not loop.stacked_dims and 8 * places <= piece < loop.length
        if not loop.deterministic and not is_crowded and _has_atomics(loop):
            return tables.walked_in_chunks(loop.replace(atomic=True), 1)
        if loop.length <= _SHORT_WALK:
            return tables.walked(loop)
        if ranges.has_ranges(loop) and (places <= 4 * loop.length or not tables.is_in_place(loop)):
            return ranges.as_ranges(loop, _HOT_RANGE)
        return split(loop, piece) if is_crowded else ranges.grouped(loop, _HOT_RANGE)

    def kernel(self, loop: Loop, emit: Callable[[Schedule], Kernel]) -> Kernel:
        """Takes the first tiling that stays in registers and shared memory, or else the one that leaves them least."""
        tried: list[tuple[int, _Fitted]] = []
        may_round = allows_rounding(loop)
        for tiling in schedule.tilings(loop, 2 * self.multiprocessors):
            kernel = emit(tiling)
            wide = needs_wide_indices(kernel)
            rendering = render(kernel, tiling.budget, may_round, wide)
            if rendering.shared_bytes > tiling.budget.shared_bytes:
                continue
            # Off tensor cores, a recomputed sum would round in another way than in the kernels beside this one.
            if loop.recomputed and tried and tried[0][1].rendering.has_mma and not rendering.has_mma:
                continue
            overflow = rendering.scratch_bytes // rendering.blocks
            overflow = overflow or self._compiled(rendering, loop.name).spill_bytes
            fitted = _Fitted(
                **vars(kernel),
                name=loop.name,
                budget=tiling.budget,
                may_round=may_round,
                wide=wide,
                rendering=rendering,
            )
            if not overflow:
                return fitted
            tried.append((bool(rendering.scratch_bytes) * 2**20 + overflow, fitted))
        if not tried:
            raise UnsupportedError("the factors of its contractions do not fit in shared memory")
        return min(tried, key=lambda pair: pair[0])[1]

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Sequence[Any],
        results: Sequence[Any],
        aliases: Mapping[int, int],
    ) -> Sequence[Any]:
        entry = cache.cached(f"{launch.TARGET} {self} {toolchain.versions()} {key}", lambda: self._entry(build()))
        scratch_bytes, *rows = json.loads(entry)
        launches = [launch.Launch(ptx, base64.b64decode(cubin), *rest) for ptx, cubin, *rest in rows]
        scratch = [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)] * bool(scratch_bytes)
        return launch.call(launches, operands, [*results, *scratch], aliases)[: len(results)]

    def describe(self, program: Program, code: bool) -> list[str]:
        lines = []
        for rendering, compiled in self.compile(program):
            lines.append(
                "sm_{}{}: ".format(*self.capability)
                + f"{rendering.blocks} blocks of {rendering.threads} threads, {compiled.registers} registers, "
                f"{compiled.spill_bytes} spilled bytes, {rendering.shared_bytes} bytes of shared memory, "
                f"{rendering.scratch_bytes} scratch bytes" + ", tensor cores" * rendering.has_mma
            )
            lines += compiled.ptx.splitlines() if code else []
        return lines

    def compile(self, program: Program) -> list[tuple[Rendering, toolchain.Kernel]]:
        pairs = []
        for kernel in program.kernels:
            assert isinstance(kernel, _Fitted)
            is_widened = program.wide > kernel.wide
            rendering = render(kernel, kernel.budget, kernel.may_round, True) if is_widened else kernel.rendering
            pairs.append((rendering, self._compiled(rendering, kernel.name)))
        return pairs

    def _compiled(self, rendering: Rendering, name: str) -> toolchain.Kernel:
        return toolchain.compile_kernel(rendering.source, rendering.threads, self.capability, name)

    def _entry(self, program: Program) -> bytes:
        """The scratch size and then the fields of each launch, as JSON."""
        buffers = [*program.operands, *program.results]
        numbers = {buffer: number for number, buffer in enumerate(buffers)}  # An aliased buffer gets its result's.
        rows, scratch_bytes = [], 0
        for rendering, compiled in self.compile(program):
            pointers = [(numbers[buffer], 0) for buffer in rendering.buffers]
            pointers += [(len(buffers), 0)] * bool(rendering.scratch_bytes)
            scratch_bytes = max(scratch_bytes, rendering.scratch_bytes)
            cubin = base64.b64encode(compiled.cubin).decode()
            rows.append([compiled.ptx, cubin, rendering.blocks, rendering.threads, rendering.shared_bytes, pointers])
        return json.dumps([scratch_bytes, *rows]).encode()


def _has_atomics(loop: Loop) -> bool:
    is_word = all(aval.dtype.itemsize >= 4 and aval.dtype.kind != "c" for aval in loop.state_avals)
    return is_word and not loop.stacked_dims and not loop.covers and step_operations(loop) is not None
