"""Places each local buffer that is not in registers: in shared memory, else in the block's part of a scratch."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Collection, Mapping, Sequence

from jaxfold._cuda import swizzle
from jaxfold._cuda.factors import Factor
from jaxfold._cuda.layout import LANE_BITS, Access, Layout, Spread
from jaxfold._cuda.products import padded
from jaxfold._cuda.registers import lives, local_uses
from jaxfold._cuda.survey import VECTOR_BYTES, size_of
from jaxfold._ir.algebra import stride
from jaxfold._ir.nodes import (
    Buffer,
    axes_of,
    operands,
)
from jaxfold._schedule.space import at_most

EXCHANGE_WORDS = 8  # For each thread, at the start of shared memory, if warps share a reduction.
_BANKS = 32  # Of shared memory, each a word wide.
_PADDINGS = (0, 4, 8, 16, 32, 64)  # Bytes after each row, to try.
_CONFLICT_COST = 16  # In passes without one.


@dataclasses.dataclass(frozen=True, eq=False)
class Memory(Buffer):
    """A local buffer as it lies in memory. Its shape may be padded, and its dimensions in any order."""

    pitches: tuple[int, ...] = ()
    is_shared: bool = True
    start: int = 0  # In bytes, as is `stop`.
    stop: int = 0
    full: tuple[int, ...] = ()  # Stores fill these dimensions, padding included, so loads need not mind the counts.
    is_factor: bool = False  # Then they write zeros past the counts, and the last two dimensions are swizzled.

    @property
    def strides(self) -> list[int]:
        return list(self.pitches)

    def overlaps(self, other: "Memory") -> bool:
        return self.is_shared == other.is_shared and self.start < other.stop and other.start < self.stop


@dataclasses.dataclass(frozen=True)
class Storage:
    layout: Layout
    registers: Collection[Buffer]
    memories: Mapping[Buffer, Memory]
    exchange_bytes: int

    def extent(self, *, shared: bool) -> int:
        stops = [memory.stop for memory in self.memories.values() if memory.is_shared == shared]
        return max([self.exchange_bytes * shared, *stops])


def placed(layout: Layout, registers: Collection[Buffer], shared_limit: int, wide: bool) -> Storage:
    reached = (how for s, _ in layout.survey.statements for _, how in layout.reached(operands(s), layout.spreads(s)))
    crosses_warps = any(isinstance(how, Spread) and max(how.bits, default=0) >= LANE_BITS for how in reached)
    exchange_bytes = crosses_warps * 4 * EXCHANGE_WORDS * layout.threads
    life, memories = lives(layout.survey), dict[Buffer, Memory]()
    # A factor stays for one more statement, which can then run beside its product.
    life |= {buffer: range(span.start, span.stop + 1) for buffer, span in life.items() if isinstance(buffer, Factor)}
    uses = {buffer: found for buffer, found in local_uses(layout).items() if buffer not in registers}
    # Factors can only be read from shared memory. Of the others, the smallest are most worth their place.
    for buffer in sorted(uses, key=lambda buffer: (not isinstance(buffer, Factor), buffer.size)):
        size, own, full = size_of(buffer.dtype, wide), life[buffer], tuple(layout.survey.full_dims(buffer))
        others = [m for other, m in memories.items() if life[other].start < own.stop and own.start < life[other].stop]
        if isinstance(buffer, Factor):
            whole = dataclasses.replace(buffer, shape=_padded_shape(buffer, uses[buffer], layout))
            memory = Memory(whole.shape, buffer.dtype, "local", tuple(whole.strides), full=full, is_factor=True)
            memories[buffer] = _first_fit(memory, whole.size * size, others, exchange_bytes)
            continue
        pitches, length = _arrangement(buffer.shape, size, uses[buffer])
        memory = Memory(buffer.shape, buffer.dtype, "local", pitches, full=full)
        memory = _first_fit(memory, length * size, others, exchange_bytes)
        if memory.stop > shared_limit:
            memory = Memory(buffer.shape, buffer.dtype, "local", tuple(buffer.strides), is_shared=False)
            memory = _first_fit(memory, buffer.size * size, others, 0)
        memories[buffer] = memory
    return Storage(layout, registers, memories, exchange_bytes)


def _padded_shape(buffer: Factor, uses: Sequence[tuple[Access, float]], layout: Layout) -> tuple[int, ...]:
    """`wgmma` reads all the rows that the block covers, so a left factor has those, unless most would be empty."""
    shape = [*buffer.shape[:-2], *map(padded, buffer.shape[-2:])]
    for access, _ in uses:
        if access.fragments and access.spreads[rows := access.fragments[1]] == layout.rows:
            covered, dim = layout.rows.offset(layout.rows.slots(rows.extent)), access.index.index(rows)
            shape[dim] = covered if covered < 2 * rows.extent else shape[dim]
    return tuple(shape)


def _first_fit(memory: Memory, size: int, others: Sequence[Memory], lowest: int) -> Memory:
    size = -(-size // swizzle.LINE_BYTES) * swizzle.LINE_BYTES
    alignment = swizzle.ALIGNMENT if memory.is_factor else 1
    ends = {lowest, *(other.stop for other in others if other.stop > lowest)}
    starts = sorted(end + -end % alignment for end in ends)
    tries = (dataclasses.replace(memory, start=start, stop=start + size) for start in starts)
    return next(tried for tried in tries if not any(tried.overlaps(other) for other in others))


def _arrangement(shape: Sequence[int], size: int, uses: Sequence[tuple[Access, float]]) -> tuple[tuple[int, ...], int]:
    """The pitches that need the fewest passes over the banks of shared memory, and the length that they give."""
    long = [dim for dim, extent in enumerate(shape) if extent > 1]
    orders = (
        itertools.permutations(long)
        if len(long) <= 4
        else ([*long[:n], *long[n + 1 :], long[n]] for n in range(len(long)))
    )

    def judged(order: Sequence[int], paddings: Mapping[int, int]) -> tuple[float, tuple[int, ...], int]:
        pitches, length = [0] * len(shape), 1
        for dim in reversed(order):
            pitches[dim], length = length, length * shape[dim]
            if dim in paddings and dim != order[0]:
                length += -length % (4 // size or 1) + paddings[dim] // size
        memory = Memory(tuple(shape), "uint8", "local", tuple(pitches))
        cost = sum(turns * passes(access, memory, size) for access, turns in uses)
        return cost * (1 + length / math.prod(shape) / 8), tuple(pitches), length

    options = [(order, dict.fromkeys(order[-1:], padding)) for order, padding in itertools.product(orders, _PADDINGS)]
    order, paddings = min(options, key=lambda option: judged(*option)[0])
    for dim in order[1:-1]:  # Lanes that lie along three dimensions may need a second gap.
        paddings = min(
            [paddings, *(paddings | {dim: gap} for gap in _PADDINGS)], key=lambda each: judged(order, each)[0]
        )
    return judged(order, paddings)[1:]


def _alignment(memory: Memory, size: int) -> int:
    return math.gcd(VECTOR_BYTES // size, *(pitch for pitch in memory.pitches if pitch != 1))


def width(access: Access, memory: Memory, size: int) -> int:
    """How many elements one instruction moves."""
    runs = [
        spread.vector if spread.bits else at_most(axis.extent)
        for axis, spread in access.spreads.items()
        if stride(memory, access.index, axis) == 1
    ]
    return min(_alignment(memory, size), max(runs, default=1))


def passes(access: Access, memory: Memory, size: int) -> float:
    """What the access costs, in passes over the banks."""
    strides = {axis: stride(memory, access.index, axis) for axis in axes_of(access.index)}
    steps = {axis: 1 if step is None else step for axis, step in strides.items()}
    moved, offsets = width(access, memory, size), access.lane_offsets(steps)
    if memory.is_factor:
        return access.slots / moved
    together, conflicts = swizzle.LINE_BYTES // max(moved * size, 4), 0
    for first in range(0, len(offsets), together):
        words = {offset * size // 4 for offset in offsets[first : first + together] if offset is not None}
        conflicts += max(collections.Counter(word % _BANKS for word in words).values(), default=1) - 1
    return access.slots / moved * (1 + _CONFLICT_COST * conflicts)
