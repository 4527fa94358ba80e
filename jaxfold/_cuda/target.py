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
from jaxfold._cuda.bounds import Bounds, bounds
from jaxfold._cuda.layout import WARP
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.products import uses_tensor_cores
from jaxfold._cuda.profile import UNROLL
from jaxfold._cuda.render import Rendering, render
from jaxfold._cuda.strategies import strategies
from jaxfold._cuda.survey import VECTOR_BYTES
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Kernel, Program, Reduce, nodes
from jaxfold._runtime import cache
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Space
from jaxfold._schedule.target import Programs
from jaxfold._types import Arrays, Shaped

_LIMITS = Limits(
    VECTOR_BYTES,
    registers=255,
    unroll=UNROLL,
    keep_bytes=64 << 10,
    lanes=WARP,
    shared_bytes=96 << 10,  # Every device from compute capability 8.0 on has this much for a block.
    prefetches=True,
    tensor_cores=True,
    factor_bytes=96 << 10,
)
_LARGER_SHARED_BYTES = {(8, 0): 162 << 10, (9, 0): 226 << 10, (10, 0): 226 << 10}
_MOST_COMPARED, _CLEAR_GAIN = 3, 1.02
_NEGLIGIBLE_SECONDS = 20e-6  # A quicker kernel is not worth a second compilation.
_renderings: weakref.WeakKeyDictionary[Kernel, Rendering] = weakref.WeakKeyDictionary()


@dataclasses.dataclass(frozen=True)
class Cuda:
    """The defaults describe an H100. `capability` is that of the cubins; other GPUs load the PTX."""

    capability: tuple[int, int] = (9, 0)
    multiprocessors: int = 132
    is_exact: bool = True  # Whether the code will run on GPUs of just that capability.

    @property
    def device(self) -> str:
        return "sm_{}{} with {} multiprocessors".format(*self.capability, self.multiprocessors)

    @property
    def limits(self) -> Limits:
        if not self.is_exact or (size := _LARGER_SHARED_BYTES.get(self.capability)) is None:
            return _LIMITS
        return dataclasses.replace(_LIMITS, factor_bytes=size, warpgroups=self.capability == toolchain.HOPPER)

    @property
    def workers(self) -> tuple[int, str]:
        return self.multiprocessors, "multiprocessors"

    def strategies(self, loop: Planned) -> Iterator[Strategy]:
        return strategies(loop, 2 * self.multiprocessors)

    def loses_to_xla(self, loop: Planned, kernels: Sequence[Planned], programs: Programs) -> str | None:
        blocks = min(
            (kernel.tasks(self.space(kernel).shortlist[0].tile) for kernel in kernels), default=self.multiprocessors
        )
        bound = lambda: sum(self._cached(key, build)[0] for key, build in programs)
        return idle.loses_to_xla(loop, blocks, bound, self.multiprocessors)

    def space(self, loop: Planned) -> Space:
        return configs.space(loop, 2 * self.multiprocessors)

    def select(self, kernels: Iterator[Kernel]) -> Kernel:
        """Of those that stay in registers and shared memory, the first, unless it waits for memory and the bounds
        favour one of the next. If there is none, the one that leaves them least.
        """
        overflows: dict[Kernel, tuple[int, ...]] = {}
        times: dict[Kernel, float] = {}
        is_due = False
        for kernel in kernels:
            assert isinstance(kernel, Placed)
            # Off tensor cores, a recomputed sum would round in another way than in the kernels beside this one.
            is_due |= bool(kernel.rounding.ordered) and uses_tensor_cores(kernel)
            if kernel.storage.extent(shared=True) > kernel.limits.shared_bytes or is_due > uses_tensor_cores(kernel):
                continue
            overflows[kernel] = self._overflow(kernel)
            if not any(overflows[kernel]):
                found = self.bounds(kernel)
                times[kernel] = (found.seconds + found.latency) * _CLEAR_GAIN ** len(times)
                if not found.is_starved or found.seconds < _NEGLIGIBLE_SECONDS or len(times) == _MOST_COMPARED:
                    break
        if times:
            return min(times, key=times.__getitem__)
        if not overflows:
            raise UnsupportedError("the factors of its contractions do not fit in shared memory")
        return min(overflows, key=overflows.__getitem__)

    def _overflow(self, kernel: Placed) -> tuple[int, ...]:
        """What keeps it from full speed, the worst first. The assembler is asked only if the rest is well."""
        storage = kernel.storage
        if any(worst := (not kernel.limits.tensor_cores, storage.extent(shared=False), kernel.is_cramped)):
            return worst
        # With fewer than 8 warps on a multiprocessor, its tensor cores stand still whenever those do other work.
        is_alone = storage.extent(shared=True) > self.limits.factor_bytes // 2 and storage.layout.threads < 256
        is_alone &= storage.layout.has_products and kernel.tasks > self.multiprocessors
        binary = self.compile(kernel)[1]
        return *worst, binary.spill_bytes, "register" in binary.serialised_by, is_alone

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Arrays,
        results: Sequence[Shaped],
        aliases: Mapping[int, int],
    ) -> Arrays:
        _, scratch_bytes, rows = self._cached(key, build)
        launches = [launch.Launch(ptx, base64.b64decode(cubin), *rest) for ptx, cubin, *rest in rows]
        scratch = [jax.ShapeDtypeStruct((scratch_bytes,), np.uint8)] * bool(scratch_bytes)
        return launch.call(launches, operands, [*results, *scratch], aliases)[: len(results)]

    def describe(self, program: Program, code: bool) -> list[str]:
        lines = []
        for kernel in program.kernels:
            rendering, compiled = self.compile(kernel)
            lines.append(
                "sm_{}{}: ".format(*compiled.capability)
                + f"{rendering.blocks} blocks of {rendering.threads} threads, {compiled.registers} registers, "
                f"{compiled.spill_bytes} spilled bytes, {rendering.shared_bytes} bytes of shared memory, "
                f"{rendering.scratch_bytes} scratch bytes" + _tensor_cores(kernel)
            )
            lines.append(str(self.bounds(kernel)))
            lines += compiled.ptx.splitlines() if code else []
        return lines

    def compile(self, kernel: Kernel) -> tuple[Rendering, toolchain.Binary]:
        assert isinstance(kernel, Placed)
        rendering = _renderings[kernel] = _renderings.get(kernel) or render(kernel)
        return rendering, toolchain.compile_kernel(rendering.routine, rendering.threads, self.capability, kernel.name)

    def bounds(self, kernel: Kernel) -> Bounds:
        assert isinstance(kernel, Placed)
        return bounds(kernel, *self.compile(kernel), self.multiprocessors)

    def _cached(self, key: str, build: Callable[[], Program]) -> tuple[float, int, list[list]]:
        return json.loads(
            cache.cached(f"{launch.TARGET} {self} {toolchain.versions()} {key}", lambda: self._entry(build()))
        )

    def _entry(self, program: Program) -> bytes:
        """The bound on its time, the scratch size and the fields of each launch, as JSON."""
        buffers = [*program.operands, *program.results]
        numbers = {buffer: number for number, buffer in enumerate(buffers)}  # An aliased buffer gets its result's.
        rows, scratch_bytes = [], 0
        for rendering, compiled in map(self.compile, program.kernels):
            pointers = [(numbers[buffer], 0) for buffer in rendering.buffers]
            pointers += [(len(buffers), 0)] * bool(rendering.scratch_bytes)
            scratch_bytes = max(scratch_bytes, rendering.scratch_bytes)
            cubin = base64.b64encode(compiled.cubin).decode()
            rows.append([compiled.ptx, cubin, rendering.blocks, rendering.threads, rendering.shared_bytes, pointers])
        seconds = sum(self.bounds(kernel).seconds for kernel in program.kernels)
        return json.dumps([seconds, scratch_bytes, rows]).encode()


def _tensor_cores(kernel: Kernel) -> str:
    assert isinstance(kernel, Placed)
    types = sorted(
        {node.precision for node in nodes(kernel.expressions) if isinstance(node, Reduce) and node.precision}
    )
    return f", tensor cores by {'wgmma' if kernel.started else 'mma.sync'} in {' and '.join(types)}" * bool(types)
