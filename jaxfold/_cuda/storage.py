"""Finds a place for each local buffer: registers, else shared memory, else the block's part of a global scratch."""

import collections
import dataclasses
import itertools
import math
from collections.abc import Sequence

from jaxfold._cuda.layout import LANE_BITS, Access, Layout, Spread, Spreads, is_copy
from jaxfold._cuda.prefetch import ASYNC
from jaxfold._cuda.survey import VECTOR_BYTES, is_plain, size_of, stores_of
from jaxfold._ir.algebra import stride
from jaxfold._ir.nodes import (
    INDEX,
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    Map,
    Reduce,
    Statement,
    Store,
    While,
    axes_of,
    nodes,
    operands,
    statements,
)

STATIC_OPERATIONS = ("add", "sub", "mul", "div", "rem", "min", "max")
EXCHANGE_WORDS = 8  # For each thread, at the start of shared memory, if warps share a reduction.
_FRAGMENT = 16  # Tensor cores read squares of this size.


@dataclasses.dataclass(frozen=True)
class Budget:
    threads: int
    registers: int  # For the buffers of one thread that are live together.
    shared_bytes: int


@dataclasses.dataclass(frozen=True, eq=False)
class Memory(Buffer):
    """A local buffer as it lies in memory. Its shape may be padded, and its dimensions in any order."""

    pitches: tuple[int, ...] = ()
    is_shared: bool = True
    start: int = 0  # In bytes, as is `stop`.
    stop: int = 0
    full: tuple[int, ...] = ()  # Stores fill these dimensions, padding included, so loads need not mind the counts.
    zeroed: bool = False  # Whether what they write past the counts must be zero.

    @property
    def strides(self) -> list[int]:
        return list(self.pitches)

    def overlaps(self, other: "Memory") -> bool:
        return self.is_shared == other.is_shared and self.start < other.stop and other.start < self.stop


class Storage:
    def __init__(self, layout: Layout, budget: Budget, wide: bool) -> None:
        self.layout, self.wide = layout, wide
        self._lives = self._find_lives()
        self.registers = self._within(self._could_be_registers(), budget.registers)
        before = None
        while self.registers != before:
            before = self.registers
            self._coalesce()
            self.registers = before & set(self._could_be_registers())
        self.memories: dict[Buffer, Memory] = {}
        self._place(budget.shared_bytes)
        # An asynchronous copy reads no wider than it writes, and narrow reads are only coalesced if lanes are adjacent.
        narrow = [statement for statement, _ in layout.survey.statements if self._is_narrow_copy(statement)]
        for statement in narrow:
            layout.coalesce(statement, most_bytes=4)
        if narrow:
            self.registers &= set(self._could_be_registers())
            self._place(budget.shared_bytes)
        for statement, _ in layout.survey.statements:
            self._avoid_conflicts(statement)

    def extent(self, *, shared: bool) -> int:
        stops = [memory.stop for memory in self.memories.values() if memory.is_shared == shared]
        return max([self._exchange_bytes * shared, *stops])

    def _uses(self) -> dict[Buffer, list[tuple[Access, float]]]:
        uses = collections.defaultdict(list)
        for statement, turns in self.layout.survey.statements:
            for access in self.layout.accesses(statement):
                if access.buffer.kind == "local":
                    uses[access.buffer].append((access, turns))
        return uses

    def _find_lives(self) -> dict[Buffer, range]:
        """The statements, by number, over which each buffer must be kept."""
        survey, seen = self.layout.survey, collections.defaultdict(list)
        loops = []
        for number, (statement, _) in enumerate(survey.statements):
            for access in survey.accesses(statement):
                seen[access.buffer].append(number)
            if isinstance(statement, For | While):
                loops.append(range(number, number + 1 + len(list(statements(statement.body)))))
        lives = {}
        for buffer, numbers in seen.items():
            # A buffer that outlives one turn of a loop is also used before or after it.
            first, last = numbers[0], numbers[-1]
            crossed = [loop for loop in loops if (first in loop[1:]) != (last in loop[1:]) or first == loop[0]]
            lives[buffer] = range(min([first, *(r[0] for r in crossed)]), max([last, *(r[-1] for r in crossed)]) + 1)
        return lives

    # Registers

    def _could_be_registers(self) -> dict[Buffer, tuple[float, float]]:
        """The buffers whose elements are only used by the threads that hold them, each with its words and its uses."""
        found = {}
        for buffer, uses in self._uses().items():
            holders = {_holders(access) for access, _ in uses}
            if len(holders) == 1 and (spreads := holders.pop()) is not None:
                slots = math.prod(spread.slots(size) for spread, size in zip(spreads, buffer.shape))
                words = slots * max(size_of(buffer.dtype, self.wide), 2) / 4
                found[buffer] = words, sum(turns * (1 + isinstance(a.source, Store)) for a, turns in uses)
        return found

    def _within(self, candidates: dict[Buffer, tuple[float, float]], budget: int) -> set[Buffer]:
        """The busiest buffers that fit together. Scalars always stay, since conditions and counts read them."""
        kept, used = set(), [0.0] * len(self.layout.survey.statements)
        for buffer, (words, _) in sorted(candidates.items(), key=lambda item: (item[1][0] > 2, -item[1][1])):
            if not buffer.shape or words + max(used[number] for number in self._lives[buffer]) <= budget:
                kept.add(buffer)
                for number in self._lives[buffer]:
                    used[number] += words
        return kept

    def _coalesce(self) -> None:
        """Lets statements follow global memory where that takes no busier buffer out of the registers."""
        heat = {buffer: max(turns for _, turns in uses) for buffer, uses in self._uses().items()}
        for statement, turns in self.layout.survey.statements:
            if stores_of(statement) and not _has_reduction(statement):
                accesses = self.layout.accesses(statement)
                held = [a.buffer for a in accesses if a.buffer in self.registers and axes_of(a.index)]
                if not held or (is_copy(statement) and all(heat[buffer] <= turns for buffer in held)):
                    self.layout.coalesce(statement, only_if_better=bool(held))

    # Memory

    def _is_narrow_copy(self, statement: Statement) -> bool:
        for store in stores_of(statement):
            if store.mode == ASYNC:
                memory, size = self.memories[store.buffer], size_of(store.buffer.dtype, self.wide)
                access = Access(store, self.layout.spreads(statement))
                return _width(access, memory, size) < max(spread.vector for spread in access.spreads.values())
        return False

    def _place(self, shared_limit: int) -> None:
        layout, self.memories = self.layout, {}
        reached = (
            how for s, _ in layout.survey.statements for _, how in layout.reached(operands(s), layout.spreads(s))
        )
        crosses_warps = any(isinstance(how, Spread) and max(how.bits, default=0) >= LANE_BITS for how in reached)
        self._exchange_bytes = crosses_warps * 4 * EXCHANGE_WORDS * layout.threads
        uses = {buffer: found for buffer, found in self._uses().items() if buffer not in self.registers}
        is_factor = {buffer: any(access.fragments for access, _ in found) for buffer, found in uses.items()}
        # Factors can only be read from shared memory. Of the others, the smallest are most worth their place.
        for buffer in sorted(uses, key=lambda buffer: (not is_factor[buffer], buffer.size)):
            shape = list(buffer.shape)
            for access, _ in uses[buffer]:
                for axis in access.fragments or ():
                    shape[access.index.index(axis)] = -(-axis.extent // _FRAGMENT) * _FRAGMENT
            size = size_of(buffer.dtype, self.wide)
            pitches, length = _arrangement(shape, size, uses[buffer])
            full = tuple(layout.survey.full_dims(buffer))
            memory = Memory(tuple(shape), buffer.dtype, "local", pitches, True, 0, 0, full, is_factor[buffer])
            memory = self._first_fit(buffer, memory, length * size)
            if memory.stop > shared_limit and not is_factor[buffer]:
                memory = Memory(buffer.shape, buffer.dtype, "local", tuple(buffer.strides), is_shared=False)
                memory = self._first_fit(buffer, memory, buffer.size * size)
            self.memories[buffer] = memory

    def _avoid_conflicts(self, statement: Statement) -> None:
        """Where rows are short and padded for their readers, lanes that write together should take distant ones."""
        accesses, spreads = self.layout.accesses(statement), self.layout.spreads(statement)
        if _has_reduction(statement) or any(a.buffer in self.registers and axes_of(a.index) for a in accesses):
            return
        shared = [(a.source, self.memories[a.buffer]) for a in accesses if a.buffer in self.memories]

        def passes(option: Spreads) -> float:
            sized = ((Access(source, option), m, size_of(m.dtype, self.wide)) for source, m in shared if m.is_shared)
            return sum(_passes(*each) for each in sized)

        options = [
            {**spreads, axis: dataclasses.replace(spread, bits=low + spread.bits[4:])}
            for axis, spread in spreads.items()
            if spread.vector == 1 and any(other.vector > 1 for other in spreads.values())
            for low in itertools.permutations(spread.bits[:4])
        ]
        self.layout.respread(statement, min([spreads, *options], key=passes))

    def _first_fit(self, buffer: Buffer, memory: Memory, size: int) -> Memory:
        life, size = self._lives[buffer], -(-size // 128) * 128
        others = [
            placed
            for other, placed in self.memories.items()
            if self._lives[other].start < life.stop and life.start < self._lives[other].stop
        ]
        lowest = self._exchange_bytes * memory.is_shared
        starts = sorted({lowest, *(other.stop for other in others if other.stop > lowest)})
        tries = (dataclasses.replace(memory, start=start, stop=start + size) for start in starts)
        return next(placed for placed in tries if not any(placed.overlaps(other) for other in others))


def _has_reduction(statement: Statement) -> bool:
    return any(isinstance(node, Reduce) for node in nodes(operands(statement)))


def _holders(access: Access) -> tuple[Spread, ...] | None:
    """For each dimension, which threads touch which elements, if that is known when compiling."""
    source = access.source
    if access.fragments:
        return None
    if isinstance(source, Store) and (source.mode != "set" or set(access.spreads) != set(axes_of(source.index))):
        return None
    found = []
    for dim, component in enumerate(access.index):
        if is_plain(access.buffer, access.index, dim) and access.spreads[component].bits:  # type: ignore[index]
            found.append(access.spreads[component])  # type: ignore[index]
        elif all(_is_static(node, access) for node in nodes([component])):
            found.append(Spread())
        else:
            return None
    return tuple(found)


def _is_static(node: Expr, access: Access) -> bool:
    if isinstance(node, Axis):
        return not access.spreads[node].bits
    return node.dtype == INDEX and (isinstance(node, Const) or (isinstance(node, Map) and node.op in STATIC_OPERATIONS))


def _arrangement(shape: Sequence[int], size: int, uses: Sequence[tuple[Access, float]]) -> tuple[tuple[int, ...], int]:
    """The pitches that need the fewest passes over the banks of shared memory, and the length that they give."""
    long = [dim for dim, extent in enumerate(shape) if extent > 1]
    orders = (
        itertools.permutations(long)
        if len(long) <= 4
        else ([*long[:n], *long[n + 1 :], long[n]] for n in range(len(long)))
    )
    options = []
    for order, padding in itertools.product(orders, (0, 4, 8, 16, 32, 64)):
        pitches, length = [0] * len(shape), 1
        for dim in reversed(order):
            pitches[dim], length = length, length * shape[dim]
            if dim == order[-1] and len(order) > 1:
                length += -length % (4 // size or 1) + padding // size
        memory = Memory(tuple(shape), "uint8", "local", tuple(pitches))
        cost = sum(turns * _passes(access, memory, size) for access, turns in uses)
        options.append((cost * (1 + length / math.prod(shape) / 8), tuple(pitches), length))
    return min(options, key=lambda option: option[0])[1:]


def _alignment(memory: Memory, size: int) -> int:
    return math.gcd(VECTOR_BYTES // size, *(pitch for pitch in memory.pitches if pitch != 1))


def _width(access: Access, memory: Memory, size: int) -> int:
    """How many elements one instruction moves."""
    runs = [
        spread.vector if spread.bits else 1 << axis.extent.bit_length() - 1
        for axis, spread in access.spreads.items()
        if stride(memory, access.index, axis) == 1
    ]
    return min(_alignment(memory, size), max(runs, default=1))


def _passes(access: Access, memory: Memory, size: int) -> float:
    strides = {axis: stride(memory, access.index, axis) for axis in axes_of(access.index)}
    steps = {axis: 1 if step is None else step for axis, step in strides.items()}
    width, offsets = _width(access, memory, size), access.lane_offsets(steps)
    if access.fragments:
        along, across = sorted(steps[axis] for axis in access.fragments)
        if along != 1 or _alignment(memory, size) != 8:
            return math.inf
        width, offsets = 8, [row * across for row in range(8)]
    together, conflicts = 128 // max(width * size, 4), 0
    for first in range(0, len(offsets), together):
        words = {offset * size // 4 for offset in offsets[first : first + together] if offset is not None}
        conflicts += max(collections.Counter(word % 32 for word in words).values(), default=1) - 1
    return access.slots / width * (1 + 16 * conflicts)
