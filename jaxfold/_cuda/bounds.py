"""Four times, of which a kernel takes at least the longest. The rates are an H100's, for each multiprocessor.

Take a sum of 32768 rows of 4096 floats, in blocks of 4 rows that each load 16 KB, wait, and go on. Its 537 MB take
179 µs. With 3 such blocks on a multiprocessor, 48 KB are in flight there, so the waits of 0.7 µs add up to 59 µs. With
one block they would take 177 µs.

The model takes every step to run, and the cache to keep whatever is read twice.
"""

import collections
import re
from collections.abc import Sequence
from typing import NamedTuple

from jaxfold._cuda.layout import WARP
from jaxfold._cuda.machine_code import Issued, issued
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.render import Rendering
from jaxfold._cuda.routine import Op
from jaxfold._cuda.survey import loads_of
from jaxfold._cuda.toolchain import Binary
from jaxfold._ir.nodes import Buffer, For, If, Statement, axes_of, body_of, itemsize, operands, points, stores_of

_CLOCK = 1.8e9
_MEMORY_RATE = 3e12 / 132  # Bytes a second, as in a copy.
_CACHE_RATE = 128 * _CLOCK
_LATENCY, _FAR_CACHE, _NEAR_CACHE_BYTES = 0.7e-6, 0.2, 256 << 10
_SCHEDULERS = 4  # Each issues one instruction of one warp in a clock.
_SPECIAL_CLOCKS = 8  # For a warp, on its scheduler's unit.
_PRODUCT_RATE = 495e12 / 132  # 16-bit multiply-adds a second.
_MMA_PRODUCTS, _MMA_SHARE = 16 * 8 * 16, 0.6  # `mma.sync` reaches only that much of the rate.
_MOST_THREADS, _MOST_BLOCKS, _REGISTERS, _REGISTER_GRAIN = 2048, 32, 65536, 8
_SHARED_BYTES, _RESERVED_BYTES = 228 << 10, 1 << 10


class Bounds(NamedTuple):
    """The first four are in seconds."""

    memory: float
    latency: float
    issue: float
    tensor_cores: float
    moved: int  # Bytes, each counted once.
    requested: float  # Bytes that the blocks load and store, be it from the cache.
    in_flight: float  # Bytes that the blocks of a multiprocessor have asked for when they wait.
    issued: Issued  # By all the threads.

    @property
    def seconds(self) -> float:
        return max(self[:4])

    @property
    def limit(self) -> str:
        return self._fields[self.index(self.seconds)].replace("_", " ")

    @property
    def is_starved(self) -> bool:
        """Whether too little is in flight. Blocks do not always wait, and have half of their loads when they do."""
        return 3 * self.latency > self.seconds and (self.latency == self.seconds or not self.tensor_cores)

    def __str__(self) -> str:
        times = (f"{name.replace('_', ' ')} {1e6 * time:.0f}" for name, time in zip(self._fields, self[:4]) if time)
        return (
            f"bound, not measured: at least {1e6 * self.seconds:.0f} µs, for {self.limit} ({', '.join(times)}); "
            f"{self.issued.instructions / max(self.requested, 1):.1f} instructions a byte, "
            f"{self.in_flight / 1024:.0f} KB in flight on a multiprocessor"
        )


def bounds(kernel: Placed, rendering: Rendering, binary: Binary, multiprocessors: int) -> Bounds:
    blocks, threads, warps = rendering.blocks, rendering.threads, rendering.threads // WARP
    own_blocks = -(-blocks // multiprocessors)  # Of the busiest multiprocessor.
    resident = min(own_blocks, resident_blocks(threads, binary.registers, rendering.shared_bytes))

    loaded, stored = collections.Counter[Buffer](), collections.Counter[Buffer]()
    _add_traffic(kernel.body, kernel.tasks, loaded, stored)
    moved = sum(min(count, _bytes(buffer)) for counts in (loaded, stored) for buffer, count in counts.items())
    requested = loaded.total() + stored.total()
    memory = max(moved / multiprocessors / _MEMORY_RATE, requested / blocks * own_blocks / _CACHE_RATE)

    misses = [_slowness(buffer, loaded[buffer]) for buffer in rendering.buffers]
    fetched = sum(miss * loaded[buffer] for miss, buffer in zip(misses, rendering.buffers))
    waits = _Waits(misses, fetched / max(loaded.total(), 1)).of(rendering.routine.ops)
    latency, in_flight = own_blocks / resident * waits * _LATENCY, resident * fetched / blocks / (waits or 1)

    each = issued(rendering.routine, binary.cubin, binary.capability)
    turns = own_blocks * warps / min(_SCHEDULERS, resident * warps)  # The warps that one scheduler runs.
    issue = turns * max(each.instructions, _SPECIAL_CLOCKS * each.special) / _CLOCK
    products = own_blocks * warps * _products(rendering.routine.ops) / _PRODUCT_RATE
    total = Issued(*(count * blocks * threads for count in each))
    return Bounds(memory, latency, issue, products, moved, requested, in_flight, total)


def resident_blocks(threads: int, registers: int, shared_bytes: int) -> int:
    """How many fit on a multiprocessor at once."""
    words = threads * -(-registers // _REGISTER_GRAIN) * _REGISTER_GRAIN
    limits = _MOST_THREADS // threads, _REGISTERS // words, _SHARED_BYTES // (shared_bytes + _RESERVED_BYTES)
    return max(1, min(_MOST_BLOCKS, *limits))


def _bytes(buffer: Buffer) -> int:
    return buffer.size * itemsize(buffer.dtype)


def _slowness(buffer: Buffer, loaded: int) -> float:
    """How long a load takes on average, if one from memory takes 1. The nearest cache counts as instant."""
    first_time = min(1, _bytes(buffer) / max(loaded, 1))
    return max(first_time, _FAR_CACHE) if _bytes(buffer) > _NEAR_CACHE_BYTES else first_time * _FAR_CACHE


def _add_traffic(
    body: Sequence[Statement], turns: float, loaded: collections.Counter[Buffer], stored: collections.Counter[Buffer]
) -> None:
    for statement in body:
        for accesses, counts in (loads_of(operands(statement)), loaded), (stores_of(statement), stored):
            for access in (access for access in accesses if access.buffer.kind != "local"):
                counts[access.buffer] += round(turns * points(axes_of(access.index)) * itemsize(access.buffer.dtype))
        if not (isinstance(statement, If) and statement.is_rare):
            repeats = statement.turns if isinstance(statement, For) else 1
            _add_traffic(body_of(statement), turns * repeats, loaded, stored)


class _Waits:
    """`misses` has, for each parameter, the `_slowness` of its loads. `copies` is that of all."""

    def __init__(self, misses: Sequence[float], copies: float) -> None:
        self.misses, self.copies = misses, copies
        self.addresses: dict[int, float] = {}

    def of(self, ops: Sequence[Op]) -> float:
        """How often a thread waits for memory, one time after the other, if it loads as early as it can."""
        ready: dict[int, float] = {}  # After how many waits each value is there.
        floor = latest = 0.0  # Nothing moves above a barrier or a branch.
        for op in ops:
            start, template = max([floor, *(ready.get(number, 0) for number in op.operands)]), str(op.detail)
            if op.name == "parameter" and int(op.detail) < len(self.misses):
                self.addresses[op.results[0]] = self.misses[int(op.detail)]
            elif op.name == "+" and op.operands[0] in self.addresses:
                self.addresses[op.results[0]] = self.addresses[op.operands[0]]
            elif "ld.global" in template:
                start += self.addresses.get(op.operands[0], 0)
            elif op.body:
                floor = latest = latest + op.turns / op.copies * self.of(op.body)
            elif "bar." in template:
                floor = latest
            elif group := re.search(r"async.wait_group (\d+)", template):
                floor = latest = latest + self.copies / (1 + int(group[1]))
            ready |= dict.fromkeys(op.operands[:1] if op.name == "set" else op.results, start)
            latest = max(latest, start)
        return latest


def _products(ops: Sequence[Op]) -> float:
    """Of a warp. One in TF32 counts as two, and one by `mma.sync` for the time that it takes."""
    own = sum(_MMA_PRODUCTS / _MMA_SHARE for op in ops if str(op.detail).startswith("mma."))
    own += sum(_MMA_PRODUCTS * int(n) / 8 for op in ops for n in re.findall(r"mma_async\S*m64n(\d+)", str(op.detail)))
    return own + sum(op.turns * _products(op.body) for op in ops)
