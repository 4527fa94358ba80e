"""The CUDA back end, as the pipeline sees it."""

import base64
import dataclasses
import json
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
import numpy as np

from jaxfold._config.schedule import Limits, Strategy
from jaxfold._cuda import configs, idle, launch, toolchain
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.products import uses_tensor_cores
from jaxfold._cuda.profile import UNROLL
from jaxfold._cuda.render import Rendering, render
from jaxfold._cuda.strategies import strategies
from jaxfold._cuda.survey import VECTOR_BYTES
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Kernel, Program
from jaxfold._runtime import cache
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Space
from jaxfold._types import Arrays, Shaped

_LIMITS = Limits(
    VECTOR_BYTES,
    registers=255,
    unroll=UNROLL,
    keep_bytes=64 << 10,
    shared_bytes=96 << 10,  # Every device from compute capability 8.0 on has this much for a block.
    prefetches=True,
    tensor_cores=True,
)
_renderings: weakref.WeakKeyDictionary[Kernel, Rendering] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Cuda:
    """The defaults describe an H100. `capability` is that of the cubins; other GPUs load the PTX."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132

    @property
    def device(self) -> str:
        return "sm_{}{} with {} multiprocessors".format(*self.capability, self.multiprocessors)

    @property
    def limits(self) -> Limits:
        return _LIMITS

    @property
    def workers(self) -> tuple[int, str]:
        return self.multiprocessors, "multiprocessors"

    def strategies(self, loop: Planned) -> Iterator[Strategy]:
        return strategies(loop, 2 * self.multiprocessors)

    def loses_to_xla(self, loop: Planned, kernels: Sequence[Planned]) -> str | None:
        blocks = {kernel: kernel.tasks(self.space(kernel).shortlist[0].tile) for kernel in kernels}
        return idle.loses_to_xla(loop, blocks, self.multiprocessors)

    def space(self, loop: Planned) -> Space:
        return configs.space(loop, 2 * self.multiprocessors)

    def select(self, kernels: Iterator[Kernel]) -> Kernel:
        """The first that stays in registers and shared memory, or else the one that leaves them least."""
        overflows: dict[Kernel, tuple[int, int]] = {}
        for kernel in kernels:
            assert isinstance(kernel, Placed)
            if kernel.storage.extent(shared=True) > kernel.limits.shared_bytes:
                continue
            # Off tensor cores, a recomputed sum would round in another way than in the kernels beside this one.
            first = next(iter(overflows), kernel)
            if kernel.rounding.ordered and uses_tensor_cores(first) and not uses_tensor_cores(kernel):
                continue
            scratch = kernel.storage.extent(shared=False)
            overflows[kernel] = scratch, 0 if scratch else self.compile(kernel)[1].spill_bytes
            if not any(overflows[kernel]):
                return kernel
        if not overflows:
            raise UnsupportedError("the factors of its contractions do not fit in shared memory")
        return min(overflows, key=overflows.__getitem__)

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Arrays,
        results: Sequence[Shaped],
        aliases: Mapping[int, int],
    ) -> Arrays:
        entry = cache.cached(f"{launch.TARGET} {self} {toolchain.versions()} {key}", lambda: self._entry(build()))
        scratch_bytes, *rows = json.loads(entry)
        launches = [launch.Launch(ptx, base64.b64decode(cubin), *rest) for ptx, cubin, *rest in rows]
        scratch = [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)] * bool(scratch_bytes)
        return launch.call(launches, operands, [*results, *scratch], aliases)[: len(results)]

    def describe(self, program: Program, code: bool) -> list[str]:
        lines = []
        for kernel in program.kernels:
            rendering, compiled = self.compile(kernel)
            lines.append(
                "sm_{}{}: ".format(*self.capability)
                + f"{rendering.blocks} blocks of {rendering.threads} threads, {compiled.registers} registers, "
                f"{compiled.spill_bytes} spilled bytes, {rendering.shared_bytes} bytes of shared memory, "
                f"{rendering.scratch_bytes} scratch bytes" + ", tensor cores" * uses_tensor_cores(kernel)
            )
            lines += compiled.ptx.splitlines() if code else []
        return lines

    def compile(self, kernel: Kernel) -> tuple[Rendering, toolchain.Binary]:
        assert isinstance(kernel, Placed)
        rendering = _renderings[kernel] = _renderings.get(kernel) or render(kernel)
        return rendering, toolchain.compile_kernel(rendering.routine, rendering.threads, self.capability, kernel.name)

    def _entry(self, program: Program) -> bytes:
        """The scratch size and then the fields of each launch, as JSON."""
        buffers = [*program.operands, *program.results]
        numbers = {buffer: number for number, buffer in enumerate(buffers)}  # An aliased buffer gets its result's.
        rows, scratch_bytes = [], 0
        for rendering, compiled in map(self.compile, program.kernels):
            pointers = [(numbers[buffer], 0) for buffer in rendering.buffers]
            pointers += [(len(buffers), 0)] * bool(rendering.scratch_bytes)
            scratch_bytes = max(scratch_bytes, rendering.scratch_bytes)
            cubin = base64.b64encode(compiled.cubin).decode()
            rows.append([compiled.ptx, cubin, rendering.blocks, rendering.threads, rendering.shared_bytes, pointers])
        return json.dumps([scratch_bytes, *rows]).encode()
