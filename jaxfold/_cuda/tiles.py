"""Evaluates expressions at the points of a tile that one thread holds."""

from __future__ import annotations

import collections
import contextlib
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence

from jaxfold._cuda import lanes, scalars, swizzle
from jaxfold._cuda.code import Cell, Scalar
from jaxfold._cuda.indices import Affine
from jaxfold._cuda.layout import Spreads
from jaxfold._cuda.memory import Mover, Spot
from jaxfold._cuda.points import Coordinate, Held, Point, all_points, around, key
from jaxfold._cuda.storage import Memory, Storage
from jaxfold._cuda.survey import exchanged, is_plain
from jaxfold._ir.algebra import is_op, offset_terms
from jaxfold._ir.nodes import INDEX, Axis, Buffer, Const, Expr, Load, Map, Reduce, Store, axes_of, nodes, reduces

_STATIC: dict[str, Callable[[int, int], int]] = {"mul": operator.mul, "min": min, "max": max}
_STATIC |= {"div": lambda a, b: a // (b or 1), "rem": lambda a, b: a % (b or 1)}


class Tiles:
    """`reduce(tiles, node, point)` computes a reduction at that point, and at others nearby, into `known`."""

    def __init__(self, storage: Storage, mover: Mover, reduce: Callable[[Tiles, Reduce, Point], None]) -> None:
        self.storage, self.layout, self.survey = storage, storage.layout, storage.layout.survey
        self.code, self.indexer, self.mover, self.reduce = mover.code, mover.indexer, mover, reduce
        self.counters: dict[Expr, Affine] = {}
        self.turns: dict[Coordinate, Scalar] = {}  # While rows take turns: whether it is each one's.
        self.known = self.code.scoped(collections.ChainMap[tuple[object, ...], Affine | Scalar]())
        # The terms of the products whose left factors are known.
        self.kept_terms = self.code.scoped(collections.ChainMap[Reduce, Sequence[Coordinate]]())
        self.starts: dict[Expr, Load | None] = {}  # What the sums of a product start from, if not from zero.
        self._registers: dict[tuple[Buffer, tuple[int, ...]], Cell] = {}
        self._scalars: dict[Buffer, Scalar] = {}  # Those among the inputs, which are loaded once.
        self._orders: dict[Expr, list[Expr]] = {}
        self._beside: dict[Reduce, list[Reduce]] = {}
        self.full: dict[Expr, Affine] = {}  # The counts that are known to be at their most, in this branch.
        self._siblings: dict[Load, list[Load]] = {}

    def forget(self) -> None:
        """Called when registers or memory may have changed."""
        for values, terms in zip(self.known.maps, self.kept_terms.maps):
            values.clear()
            terms.clear()

    # Points

    @contextlib.contextmanager
    def sweep(
        self, spreads: Spreads, roots: Sequence[Expr], limit: int | None, reach: Mapping[Axis, int] | None = None
    ) -> Iterator[Held]:
        """Loops over the axes, with about `limit` points in a turn or else with all, to evaluate `roots`.

        Axes run up to their counts, or else as far as `reach` says.
        """
        ends = {axis: (reach or {}).get(axis, axis.extent) for axis in spreads}
        self._find_siblings(roots)
        total = {axis: spread.slots(ends[axis]) for axis, spread in spreads.items()}
        pinned = spreads if limit is None else self.pinned(roots)
        slots = {axis: total[axis] if axis in pinned else spread.grain for axis, spread in spreads.items()}
        while 2 * math.prod(slots.values()) <= (limit or 0) and (short := [a for a in slots if slots[a] < total[a]]):
            slots[min(short, key=slots.__getitem__)] *= 2
        held = {}
        with contextlib.ExitStack() as loops:
            for axis, spread in spreads.items():
                turns, origin = -(-total[axis] // slots[axis]), Affine()
                count = -(-total[axis] // turns // spread.grain) * spread.grain
                if turns > 1:
                    span, stop = spread.offset(count), self.indexer.wrapped(turns)
                    if axis.count and axis.count not in self.full and axis not in (reach or {}):
                        stop = (self.scalar(axis.count, {}) + (span - 1)) // span
                    turn = loops.enter_context(self.code.for_(stop, turns=turns))
                    self.indexer.highest[turn], origin = turns - 1, Affine.of(turn, span)
                own = Affine().plus(self.indexer.thread_bits(low := spread.lanes), spread.vector)
                own = own.plus(self.indexer.thread_bits(spread.bits[len(low) :]), spread.grain << len(low))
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

    def exists(self, axes: Iterable[Axis], point: Point) -> Scalar:
        ends = {axis: self.affine(axis.count, {}) if axis.count else Affine((), axis.extent) for axis in axes}
        if any(point[axis].origin.constant >= axis.extent for axis in ends):
            return self.code.false
        return self.code.all(self.indexer.less(point[axis].value, end) for axis, end in ends.items())

    def has_turn(self, point: Point) -> Scalar:
        return self.code.all(self.turns.get(coordinate, self.code.true) for coordinate in point.values())

    # Values

    def scalar(self, node: Expr, point: Point) -> Scalar:
        value = self._value(node, point)
        return self.indexer.scalar(value) if isinstance(value, Affine) else value

    def affine(self, node: Expr, point: Point) -> Affine:
        value = self._value(node, point)
        if isinstance(value, Affine):
            return value
        multiples = self.indexer.multiples
        multiples[value] = max(multiples.get(value, 1), self.survey.multiple(node))
        return Affine.of(value)

    def holds(self, mask: Expr | None, point: Point) -> Scalar:
        return self.scalar(mask, point) if mask else self.code.true

    def _value(self, root: Expr, point: Point) -> Affine | Scalar:
        known = self.known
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

    def _compute(self, node: Expr, point: Point) -> Affine | Scalar:
        index = self.indexer.kind
        if isinstance(node, Const):
            return Affine((), node.value) if node.dtype == INDEX else scalars.literal(self.code, node, index)
        if isinstance(node, Axis):
            return point[node].value
        if isinstance(node, Load):
            return self.holds(node.mask, point).select(self._from_register(node, point), 0)
        if not isinstance(node, Map):
            return self.counters[node]
        if node in self.full:
            return self.full[node]
        if (result := self._of_indices(node, point)) is not None:
            return result
        return scalars.mapped(node, [self.scalar(child, point) for child in node.children], index)

    def _of_indices(self, node: Map, point: Point) -> Affine | Scalar | None:
        """What can be had from the constant parts of indices."""
        first = node.children[0]
        if self._is_position(node):
            return self.affine(first, point)
        if node.op == "lt" and (first.dtype == INDEX or self._is_position(first)):
            return self.indexer.less(self.affine(first, point), self.affine(node.children[1], point))
        # Differences of positions, as in a relative bias, keep their constants apart too.
        is_sum = node.op in ("add", "sub") and self._is_index(node)
        is_sum = is_sum and any(x.dtype == INDEX or isinstance(self._value(x, point), Affine) for x in node.children)
        if not is_sum and (first.dtype != INDEX or node.op not in _STATIC):
            return None
        a, b = (self.affine(child, point) for child in node.children)
        if is_sum:
            total = a.plus(b, 1 if node.op == "add" else -1)
            return total if total.terms or node.dtype == INDEX else self.indexer.wrapped(total.constant)
        if not a.terms and not b.terms:
            return Affine((), _STATIC[node.op](a.constant, b.constant))
        return Affine().plus(a, b.constant) if node.op == "mul" and not b.terms else None

    def _is_index(self, node: Expr) -> bool:
        """Whether it is an index, or an integer that is held just as those are."""
        return scalars.kind_of(node.dtype, self.indexer.kind) == self.indexer.kind

    def _is_position(self, node: Expr) -> bool:
        """Whether it is a cast of an index that changes no bit."""
        return is_op(node, "cast") and node.children[0].dtype == INDEX and self._is_index(node)

    # Memory

    def register(self, access: Load | Store, point: Point) -> Cell:
        slots = tuple(
            point[index].slot if isinstance(index, Axis) else self.affine(index, point).constant
            for index in access.index
        )
        if (element := (access.buffer, slots)) not in self._registers:
            zero = self.code.typed(0, scalars.kind_of(access.buffer.dtype, self.indexer.kind))
            with self.code.at_start():
                self._registers[element] = self.code.cell(zero)
        return self._registers[element]

    def _from_register(self, load: Load, point: Point) -> Scalar:
        """That of another lane, if the index says so."""
        for dim, index in enumerate(load.index):
            if axis := exchanged(load.buffer, load.index, dim):
                own = self.register(Load(load.buffer, (*load.index[:dim], axis, *load.index[dim + 1 :])), point)
                return lanes.from_lane(own.get(), self.scalar(index, point), axis.extent)
        return self.register(load, point).get()

    def memory(self, buffer: Buffer) -> Buffer:
        return self.storage.memories.get(buffer, buffer)

    def offset(self, access: Load | Store, point: Point) -> Affine:
        total, memory = Affine(), self.memory(access.buffer)
        if isinstance(memory, Memory) and memory.is_factor:
            *index, last = (self.affine(component, point) for component in access.index)
            last = swizzle.interleaved(self.indexer, last) if memory.dtype == "float32" else last
            return swizzle.offset(self.indexer, memory, [*index, last])
        for term, scale in offset_terms(memory, access.index).items():
            total = total.plus(1 if term is None else self.affine(term, point), scale)
        return total

    def padded(self, access: Load | Store) -> dict[Axis, int]:
        """The axes along which the access may run past the count, and how far."""
        memory = self.memory(access.buffer)
        dims = memory.full if isinstance(memory, Memory) else ()
        plain = {access.index[dim]: memory.shape[dim] for dim in dims if is_plain(access.buffer, access.index, dim)}
        return {axis: end for axis, end in plain.items() if isinstance(axis, Axis)}

    def spot(self, access: Load | Store, point: Point) -> Spot:
        padded, axes = self.padded(access), access.axes if isinstance(access, Load) else point
        conditions = [self.indexer.less(point[axis].value, Affine((), end)) for axis, end in padded.items()]
        conditions += [
            self.exists([axis for axis in axes if axis not in padded], point),
            self.holds(access.mask, point),
        ]
        return Spot(self.offset(access, point), self.code.all(conditions))

    def beside(self, node: Reduce) -> list[Reduce]:
        return self._beside.get(node, [node])

    def _find_siblings(self, roots: Sequence[Expr]) -> None:
        """Loads that differ by a constant offset are issued together, and reductions of one axis share a sweep."""
        groups: dict[tuple[object, ...], list[Load]] = collections.defaultdict(list)
        alike: dict[tuple[object, ...], list[Reduce]] = collections.defaultdict(list)
        for node in nodes(roots, stop=Reduce):
            if isinstance(node, Reduce) and not node.precision and not reduces([node.body]):
                self._beside[node] = reductions = alike[node.axis, node.axes, node.ordered]
                reductions.append(node)
            if isinstance(node, Load):
                terms = {term for term in offset_terms(node.buffer, node.index).items() if term[0] is not None}
                self._siblings[node] = group = groups[node.buffer, node.axes, node.mask, frozenset(terms)]
                group.append(node)

    def _load(self, node: Load, point: Point) -> None:
        known, points = self.known, all_points(around(point, node.axes))
        if node.buffer.kind == "input" and not node.buffer.shape and node.mask is None:
            if node.buffer not in self._scalars:
                with self.code.at_start():
                    (self._scalars[node.buffer],) = self.mover.load(node.buffer, [self.spot(node, {})]).values()
            known[key(node, point)] = self._scalars[node.buffer]
            return
        wanted = [
            (load, at) for load in self._siblings.get(node, [node]) for at in points if key(load, at) not in known
        ]
        spots = [self.spot(load, at) for load, at in wanted]
        values = self.mover.load(self.memory(node.buffer), spots)
        known.update({key(load, at): values[spot] for (load, at), spot in zip(wanted, spots)})
