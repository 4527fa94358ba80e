"""Evaluates expressions at the points of a tile that one thread holds."""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import itertools
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

from jaxfold._cuda import scalars
from jaxfold._cuda.code import FALSE, TRUE, Code, Linear
from jaxfold._cuda.layout import Spread, Spreads
from jaxfold._cuda.memory import Mover, Spot
from jaxfold._cuda.storage import Memory, Storage
from jaxfold._cuda.survey import is_plain
from jaxfold._ir.algebra import is_op, offset_terms
from jaxfold._ir.nodes import INDEX, Axis, Buffer, Const, Expr, Load, Map, Reduce, Store, axes_of, nodes

_STATIC: dict[str, Callable[[int, int], int]] = {"mul": operator.mul, "min": min, "max": max}
_STATIC |= {"div": lambda a, b: a // (b or 1), "rem": lambda a, b: a % (b or 1)}


@dataclasses.dataclass(eq=False)
class Coordinate:
    """One of a thread's places along an axis."""

    spread: Spread
    slot: int
    origin: Linear  # The place of the first thread.
    value: Linear
    peers: Sequence[Coordinate] = ()  # All those that the thread takes in this turn.


Point = Mapping[Axis, Coordinate]
Held = Mapping[Axis, Sequence[Coordinate]]


def all_points(held: Held) -> list[Point]:
    """Short axes run fastest, which keeps few values alive."""
    axes = sorted(held, key=lambda axis: -len(held[axis]))
    return [dict(zip(axes, coordinates)) for coordinates in itertools.product(*(held[axis] for axis in axes))]


def around(point: Point, axes: Iterable[Axis]) -> Held:
    return {axis: point[axis].peers for axis in axes}


def unrolled(roots: Sequence[Expr]) -> int:
    """At how many points these expressions are worth writing out as straight-line code."""
    return 1024 // (4 + sum(node.dtype != INDEX for node in nodes(roots)))


def key(node: Expr, point: Point) -> tuple[Any, ...]:
    return (node, *(point[axis] for axis in node.axes))


class Tiles:
    """`reduce(tiles, node, point)` computes a reduction at that point, and at others nearby, into `code.known`."""

    def __init__(self, storage: Storage, mover: Mover, reduce: Callable[[Tiles, Reduce, Point], None]) -> None:
        self.storage, self.layout, self.survey = storage, storage.layout, storage.layout.survey
        self.code: Code = mover.code
        self.mover, self.reduce = mover, reduce
        self.counters: dict[Expr, Linear] = {}
        self.turns: dict[Coordinate, str] = {}  # While rows take turns: whether it is each one's.
        self._registers: dict[tuple[Any, ...], str] = {}
        self._orders: dict[Expr, list[Expr]] = {}
        self._siblings: dict[Load, list[Load]] = {}

    # Points

    @contextlib.contextmanager
    def sweep(
        self, spreads: Spreads, roots: Sequence[Expr], limit: int, reach: Mapping[Axis, int] | None = None
    ) -> Iterator[Held]:
        """Loops over the axes, with about `limit` points in a turn, to evaluate `roots`.

        Axes run up to their counts, or else as far as `reach` says.
        """
        code, ends = self.code, {axis: (reach or {}).get(axis, axis.extent) for axis in spreads}
        self._find_siblings(roots)
        total = {axis: spread.slots(ends[axis]) for axis, spread in spreads.items()}
        pinned = self.pinned(roots)
        slots = {axis: total[axis] if axis in pinned else spread.grain for axis, spread in spreads.items()}
        while (short := [axis for axis in slots if slots[axis] < total[axis]]) and 2 * math.prod(
            slots.values()
        ) <= limit:
            slots[min(short, key=slots.__getitem__)] *= 2
        held = {}
        with contextlib.ExitStack() as loops:
            for axis, spread in spreads.items():
                turns, origin = -(-total[axis] // slots[axis]), Linear()
                count = -(-total[axis] // turns // spread.grain) * spread.grain
                if turns > 1:
                    span, turn = spread.offset(count), code.name()
                    stop = code.text(Linear((), turns))
                    if axis.count and axis not in (reach or {}):
                        stop = f"({self.text(axis.count, {})} + {span - 1}) // {span}"
                    loops.enter_context(code.block(f"for {turn} in rolled({stop})"))
                    code.highest[turn], origin = turns - 1, Linear(((turn, span),))
                own = Linear().plus(code.thread_bits(spread.bits), spread.vector)
                origins = [origin.plus(spread.offset(slot)) for slot in range(count)]
                origins = [start for start in origins if start.constant < ends[axis] or spread.pairs]
                held[axis] = [Coordinate(spread, slot, start, start.plus(own)) for slot, start in enumerate(origins)]
                for coordinate in held[axis]:
                    coordinate.peers = held[axis]
            yield held

    def pinned(self, roots: Sequence[Expr]) -> tuple[Axis, ...]:
        """The axes that choose among registers, and so cannot be looped over."""
        loads = [node for node in nodes(roots) if isinstance(node, Load) and node.buffer in self.storage.registers]
        return axes_of(component for load in loads for component in load.index)

    def exists(self, axes: Iterable[Axis], point: Point) -> str:
        ends = {axis: self.linear(axis.count, {}) if axis.count else Linear((), axis.extent) for axis in axes}
        if any(point[axis].origin.constant >= axis.extent for axis in ends):
            return FALSE
        return self.code.both(self.code.less(point[axis].value, end) for axis, end in ends.items())

    def has_turn(self, point: Point) -> str:
        return self.code.both(self.turns.get(coordinate, TRUE) for coordinate in point.values())

    # Values

    def text(self, node: Expr, point: Point) -> str:
        return self.code.text(self._value(node, point))

    def linear(self, node: Expr, point: Point) -> Linear:
        value = self._value(node, point)
        if isinstance(value, Linear):
            return value
        if not value.isidentifier():
            return Linear((), int(value[value.index("(") + 1 : -1]))
        self.code.multiples[value] = self.survey.multiple(node)
        return Linear(((value, 1),))

    def _value(self, root: Expr, point: Point) -> Linear | str:
        known = self.code.known
        if (found := known.get(key(root, point))) is not None:
            return found
        if root not in self._orders:
            self._orders[root] = nodes([root], stop=(Load, Reduce))
        for node in self._orders[root]:
            if key(node, point) in known:
                continue
            if isinstance(node, Reduce):
                self.reduce(self, node, point)
            elif isinstance(node, Load) and node.buffer not in self.storage.registers:
                self._load(node, point)
            else:
                known[key(node, point)] = self._compute(node, point)
        return known[key(root, point)]

    def _compute(self, node: Expr, point: Point) -> Linear | str:
        code = self.code
        if isinstance(node, Const):
            return (
                Linear((), node.value) if node.dtype == INDEX else scalars.literal(node.value, node.dtype, code.index)
            )
        if isinstance(node, Axis):
            return point[node].value
        if isinstance(node, Load):
            value = self.register(node, point)
            zero = scalars.literal(0, node.dtype, code.index)
            return code.choose(self.text(node.mask, point), value, zero) if node.mask else value
        if not isinstance(node, Map):
            return self.counters[node]
        if (result := self._of_indices(node, point)) is not None:
            return result
        arguments = [self.text(child, point) for child in node.children]
        if node.op == "select":
            return code.choose(*arguments)
        if node.op == "and" and node.dtype == "bool":
            return code.both(arguments)
        return code.let(scalars.operation(node.op, arguments, node.children[-1].dtype, node.dtype, code.index))

    def _of_indices(self, node: Map, point: Point) -> Linear | str | None:
        """What can be had from the constant parts of indices."""
        first = node.children[0]
        is_renamed = (
            is_op(first, "cast") and first.children[0].dtype == INDEX and first.dtype[3:] == self.code.index[1:]
        )
        if node.op == "lt" and (first.dtype == INDEX or is_renamed):
            left = self.linear(first.children[0] if is_renamed else first, point)
            return self.code.less(left, self.linear(node.children[1], point))
        if first.dtype != INDEX or node.op not in ("add", "sub", *_STATIC):
            return None
        a, b = (self.linear(child, point) for child in node.children)
        if node.op in ("add", "sub"):
            return a.plus(b, 1 if node.op == "add" else -1)
        if not a.terms and not b.terms:
            return Linear((), _STATIC[node.op](a.constant, b.constant))
        return Linear().plus(a, b.constant) if node.op == "mul" and not b.terms else None

    # Memory

    def register(self, access: Load | Store, point: Point) -> str:
        slots = [
            point[index].slot if isinstance(index, Axis) else self.linear(index, point).constant
            for index in access.index
        ]
        if (element := (access.buffer, *slots)) not in self._registers:
            self._registers[element] = name = self.code.name()
            self.code.prelude.append(f"{name} = {scalars.literal(0, access.buffer.dtype, self.code.index)}")
        return self._registers[element]

    def memory(self, buffer: Buffer) -> Buffer:
        return self.storage.memories.get(buffer, buffer)

    def offset(self, access: Load | Store, point: Point) -> Linear:
        total = Linear()
        for term, scale in offset_terms(self.memory(access.buffer), access.index).items():
            total = total.plus(1 if term is None else self.linear(term, point), scale)
        return total

    def padded(self, access: Load | Store) -> dict[Axis, int]:
        """The axes along which the access may run past the count, and how far."""
        memory = self.memory(access.buffer)
        dims = memory.full if isinstance(memory, Memory) else ()
        return {access.index[d]: memory.shape[d] for d in dims if is_plain(access.buffer, access.index, d)}  # type: ignore[misc]

    def spot(self, access: Load | Store, point: Point) -> Spot:
        padded, axes = self.padded(access), access.axes if isinstance(access, Load) else point
        conditions = [self.code.less(point[axis].value, Linear((), end)) for axis, end in padded.items()]
        conditions.append(self.exists([axis for axis in axes if axis not in padded], point))
        conditions += [self.text(access.mask, point)] if access.mask else []
        return Spot(self.offset(access, point), self.code.both(conditions))

    def _find_siblings(self, roots: Sequence[Expr]) -> None:
        """Loads that differ by a constant offset are issued together."""
        groups: dict[Any, list[Load]] = collections.defaultdict(list)
        for node in nodes(roots, stop=Reduce):
            if isinstance(node, Load):
                terms = {term for term in offset_terms(node.buffer, node.index).items() if term[0] is not None}
                self._siblings[node] = group = groups[node.buffer, node.axes, node.mask, frozenset(terms)]
                group.append(node)

    def _load(self, node: Load, point: Point) -> None:
        known, points = self.code.known, all_points(around(point, node.axes))
        wanted = [
            (load, at) for load in self._siblings.get(node, [node]) for at in points if key(load, at) not in known
        ]
        spots = [self.spot(load, at) for load, at in wanted]
        values = self.mover.load(self.memory(node.buffer), spots)
        known.update({key(load, at): values[spot] for (load, at), spot in zip(wanted, spots)})
