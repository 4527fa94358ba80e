"""Spreads the axes of each statement over the threads of a block. Any choice is correct; this one aims to be fast.

An axis takes some bits of the thread's index, and each thread holds the rest of it in registers or loops over it.
Threads that differ only in bits that no axis of a statement takes compute the same values.
"""

import copy
import dataclasses
import functools
import itertools
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jaxfold._cuda.factors import Factor
from jaxfold._cuda.products import Product, as_product, padded
from jaxfold._cuda.profile import UNROLL
from jaxfold._cuda.survey import VECTOR_BYTES, Survey, copied, exchanged, loads_of
from jaxfold._cuda.swizzle import LINE_BYTES, panel_bytes
from jaxfold._ir.algebra import offset_terms
from jaxfold._ir.nodes import (
    Axis,
    Buffer,
    Const,
    Expr,
    Index,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    axes_of,
    is_float,
    itemsize,
    nodes,
    operands,
    points,
    stores_of,
)
from jaxfold._ir.rewrite import in_order
from jaxfold._schedule.space import bits_for

LANE_BITS = 5
WARP = 1 << LANE_BITS
GROUP_BITS = LANE_BITS + 2  # Four warps share a `wgmma`.
_LARGE_PRODUCT = 32  # Elements for each thread. A smaller one finds room in shared memory.
_CLEAR_GAIN = 1.1  # In sectors, for which a statement may give up its registers.
_LANES = np.arange(WARP)


@dataclasses.dataclass(frozen=True)
class Spread:
    """A thread holds `vector` neighbours, the next threads along `bits` the next ones, and so on round and round."""

    vector: int = 1
    bits: tuple[int, ...] = ()
    pairs: bool = False  # Whether each warp takes two rounds before the next warp's, as tensor cores do.

    @property
    def grain(self) -> int:
        return self.vector << self.pairs

    def offset(self, slot: int) -> int:
        """Where the first thread's `slot`th element lies."""
        rounds, rest = divmod(slot, self.grain)
        second = rest // self.vector * self.vector << len(self.lanes)
        return (rounds * self.grain << len(self.bits)) + second + rest % self.vector

    @property
    def lanes(self) -> tuple[int, ...]:
        """The bits that come below the pairs."""
        return tuple(bit for bit in self.bits if bit < LANE_BITS or not self.pairs)

    @functools.cached_property
    def starts(self) -> np.ndarray:
        """Where the first element of each lane of the first warp lies."""
        return sum(((_LANES >> bit & 1) * self.vector << digit for digit, bit in enumerate(self.bits)), 0 * _LANES)

    def slots(self, extent: int) -> int:
        """How many elements each thread takes."""
        return -(-extent // (self.grain << len(self.bits))) * self.grain

    def without(self, taken: set[int]) -> "Spread":
        free = tuple(bit for bit in self.bits if bit not in taken)
        return self if free == self.bits else Spread(self.vector, free)


Spreads = Mapping[Axis, Spread]
COLUMNS = Spread(2, (0, 1), pairs=True)  # Of a tensor core's result and of its left factor.


def bits_of(spreads: Spreads, axes: Sequence[Axis] | None = None) -> set[int]:
    return {bit for axis in (spreads if axes is None else axes) for bit in spreads[axis].bits}


@dataclasses.dataclass(frozen=True)
class Access:
    source: Load | Store
    spreads: Spreads
    fragments: tuple[Axis, Axis] | None = None  # The summed axis and the rows or columns, if tensor cores read it.

    @property
    def buffer(self) -> Buffer:
        return self.source.buffer

    @property
    def index(self) -> Index:
        return self.source.index

    @property
    def slots(self) -> int:
        return math.prod(self.spreads[axis].slots(axis.extent) for axis in axes_of(self.index))

    def lane_offsets(self, strides: Mapping[Axis, int]) -> list[int | None]:
        """The first element that each lane of a warp takes, if any."""
        offsets, inside = 0 * _LANES, _LANES >= 0
        for axis, step in strides.items():
            starts = self.spreads[axis].starts
            offsets, inside = offsets + step * starts, inside & (starts < axis.extent)
        return [offset if is_inside else None for offset, is_inside in zip(offsets.tolist(), inside.tolist())]


class _Context(NamedTuple):
    """Axes that must take different bits."""

    parallel: tuple[Axis, ...]
    reduction: Reduce | None
    turns: float
    is_copy: bool

    @property
    def axes(self) -> tuple[Axis, ...]:
        return (*self.parallel, self.reduction.axis) if self.reduction else self.parallel


def strides_of(access: Load | Store) -> dict[Axis, int]:
    """Where no index is clamped. A gathered axis counts as the whole buffer."""
    terms = offset_terms(access.buffer, access.index).items()

    def along(axis: Axis) -> float:
        return sum(scale * _slope(term, axis) for term, scale in terms if term is not None)

    found = {axis: along(axis) for axis in axes_of(access.index)}
    return {axis: access.buffer.size if math.isnan(step) else int(abs(step)) for axis, step in found.items()}


def _slope(index: Expr, axis: Axis) -> float:
    """NaN if it has none."""
    if axis not in index.axes or index is axis:
        return index is axis
    if isinstance(index, Map) and index.op in ("add", "sub"):
        first, second = (_slope(child, axis) for child in index.children)
        return first + second if index.op == "add" else first - second
    if isinstance(index, Map) and index.op == "mul" and isinstance(factor := index.children[1], Const):
        return factor.value * _slope(index.children[0], axis)
    if isinstance(index, Map) and index.op in ("min", "max", "select", "cast"):
        moving = [child for child in index.children[index.op == "select" :] if axis in child.axes]
        return _slope(moving[0], axis) if len(moving) == 1 else math.nan
    return math.nan


class Layout:
    def __init__(self, survey: Survey, most_threads: int) -> None:
        self.survey = survey
        self._preferred: dict[object, Spread] = {}  # By family, in the order of importance.
        self._own: dict[Statement, Spreads] = {}  # Those that were changed, or worked out before.
        self._global = [
            access
            for statement, turns in sorted(survey.statements, key=lambda pair: -pair[1] * points(_axes(pair[0])))
            for access in sorted(survey.accesses(statement), key=_bytes, reverse=True)
            if access.buffer.kind != "local"
        ]
        contexts = sorted(self._contexts(), key=lambda c: (c.is_copy, -c.turns, -points(c.axes)))
        products = [product for c in contexts if c.reduction and (product := as_product(c.reduction, survey.lane))]
        self.has_products, self._staged = bool(products), survey.staged_in_loops()
        # A warp takes 16 rows of a product.
        wanted = (
            2 * max(product.rows.extent for product in products)
            if products
            else max((points(c.axes) for c in contexts), default=1)
        )
        self.bits = tuple(range(max(LANE_BITS, bits_for(min(wanted, most_threads)))))
        self.rows = Spread(1, self.bits[2:], pairs=True)
        for axis in (axis for context in contexts for axis in context.axes if axis.exchanges):
            self._preferred[survey.family(axis)] = Spread(1, self.bits[: bits_for(axis.extent)])
        for product in sorted(products, key=lambda product: -product.rows.extent):
            for axis, spread in (product.rows, self.rows), (product.columns, COLUMNS), (product.summed, COLUMNS):
                self._preferred.setdefault(survey.family(axis), spread)
        # A short dimension that is taken element by element stays with one thread.
        for access in (access for statement, _ in survey.statements for access in survey.accesses(statement)):
            for dim, index in enumerate(access.index if access.buffer.kind == "local" else ()):
                if isinstance(index, Const) and 1 < access.buffer.shape[dim] <= UNROLL:
                    self._preferred.setdefault(survey.family((access.buffer, dim)), Spread())
        for context in contexts:
            if context.reduction and (sides := _reused_sides(context.reduction, survey.lane)):
                self._tile_registers(*sides)
        for context in contexts:
            self._decide(context)

    @property
    def threads(self) -> int:
        return 1 << len(self.bits)

    # What was decided

    def spreads(self, statement: Statement) -> Spreads:
        if statement in self._own:
            return self._own[statement]
        chosen: dict[Axis, Spread] = {}
        for node in nodes(operands(statement), stop=Reduce):
            if not chosen and isinstance(node, Reduce) and (product := as_product(node, self.survey.lane)):
                chosen = {product.rows: self.rows, product.columns: COLUMNS}
        chosen = chosen or self._as_product_read(statement)
        ranks = list(self._preferred)
        for axis in sorted(_axes(statement), key=lambda axis: ranks.index(self.survey.family(axis))):
            chosen.setdefault(axis, self._preferred[self.survey.family(axis)].without(bits_of(chosen)))
        return self._own.setdefault(statement, chosen)

    def _as_product_read(self, statement: Statement) -> dict[Axis, Spread]:
        """A statement that reads just one large product, point by point, leaves it in its registers."""
        found = []
        for load in (node for node in nodes(operands(statement), stop=Reduce) if isinstance(node, Load)):
            for store in self.survey.stores[load.buffer] if load.buffer.kind == "local" else ():
                if (product := as_product(store.value, self.survey.lane)) and set(load.index) == set(_axes(statement)):
                    spreads: dict[Expr, Spread] = {product.rows: self.rows, product.columns: COLUMNS}
                    pairs = zip(store.index, load.index)
                    found.append({new: spreads[old] for old, new in pairs if old in spreads and isinstance(new, Axis)})
        is_large = len(found) == 1 and points(found[0]) >= _LARGE_PRODUCT * self.threads
        return found[0] if is_large else {}

    def product(self, node: Reduce, spreads: Spreads) -> Product | None:
        """The reduction as tensor cores compute it, if they do."""
        product = as_product(node, self.survey.lane)
        return (
            product if product and (spreads[product.rows], spreads[product.columns]) == (self.rows, COLUMNS) else None
        )

    def summed(self, node: Reduce, spreads: Spreads) -> Spread:
        if self.has_products and not node.ordered and (own := self._over_staged(node, spreads)):
            return own
        taken = set(self.bits) if node.ordered else bits_of(spreads, node.axes)
        return self._preferred[self.survey.family(node.axis)].without(taken)

    def _over_staged(self, node: Reduce, spreads: Spreads) -> Spread | None:
        """A test of a staged tile need not follow the products, under whose spreads most threads would repeat it."""
        loads = [load for load in loads_of([node]) if node.axis in load.axes]
        if not all(isinstance(n.buffer, Factor) or n.buffer in self._staged or n.buffer.kind == "input" for n in loads):
            return None
        if is_float(node.dtype) or any(spreads[axis] in (self.rows, COLUMNS) for axis in node.axes):
            return None
        vector, free = 1, self.bits[:LANE_BITS]
        if loads and isinstance(buffer := loads[0].buffer, Factor):
            is_along = loads[0].index[-1] is node.axis
            vector = VECTOR_BYTES // itemsize(buffer.dtype) if is_along else 1
            free = tuple(bit for bit in self.bits if (bit in (3, 4)) == is_along)
        free = tuple(bit for bit in free if bit not in bits_of(spreads, node.axes))
        return Spread(vector, free[: bits_for(node.axis.extent // vector)])

    def reached(self, roots: Sequence[Expr], spreads: Spreads) -> Iterator[tuple[Load | Reduce, Access | Spread]]:
        """Each load with its access, and each reduction with the spread of its axis."""
        for node in nodes(roots, stop=Reduce):
            if isinstance(node, Load):
                yield node, Access(node, spreads)
            elif isinstance(node, Reduce):
                outer = {axis: spreads[axis] for axis in node.axes}
                if product := self.product(node, spreads):
                    inner = {**outer, node.axis: COLUMNS}
                    yield product.right, Access(product.right, inner, (node.axis, product.columns))
                    body = [product.left, product.left_mask]
                    if left := product.stored_left:
                        yield left, Access(left, inner, (node.axis, product.rows))
                        body = [product.left_mask]
                else:
                    inner, body = {**outer, node.axis: self.summed(node, spreads)}, [node.body]
                yield node, inner[node.axis]
                yield from self.reached(body, inner)

    def accesses(self, statement: Statement) -> list[Access]:
        spreads = self.spreads(statement)
        found = [access for _, access in self.reached(operands(statement), spreads) if isinstance(access, Access)]
        scalars: list[Load | Store] = [load for load in loads_of(operands(statement)) if not load.axes]
        return found + [Access(access, spreads) for access in scalars + list(stores_of(statement))]

    def is_exclusive(self, statement: Statement, registers: Collection[Buffer]) -> bool:
        """Whether only the threads that store need to run the statement."""
        reached = self.reached(operands(statement), self.spreads(statement))
        collective = any(isinstance(how, Spread) and how.bits for _, how in reached)
        held = [load for load in loads_of(operands(statement)) if load.buffer in registers]
        collective |= any(exchanged(load.buffer, load.index, dim) for load in held for dim in range(len(load.index)))
        stores = stores_of(statement)
        return bool(stores) and not collective and not any(store.buffer in registers for store in stores)

    def coalesced(
        self, statement: Statement, *, only_if_better: bool = False, most_bytes: int = VECTOR_BYTES
    ) -> Spreads:
        """Spreads a statement without reductions for its largest access to global memory, or else over all threads."""
        axes = _axes(statement)
        accesses = [a for a in self.survey.accesses(statement) if a.buffer.kind != "local" and axes_of(a.index)]
        factor = next((store for store in stores_of(statement) if isinstance(store.buffer, Factor)), None)
        contiguous = {axis for access in accesses for axis, step in strides_of(access).items() if step == 1}
        if factor and not only_if_better and factor.index[-1] not in contiguous:
            # Each lane takes its own row, and 8 terms that lie side by side.
            *others, row, column = in_order(factor.index)
            return _dealt({column: 8}, [([row], self.bits[:LANE_BITS]), ([row, column, *others, *axes], self.bits)])
        if not accesses:
            own, usual = _dealt({}, [(axes[::-1], self.bits)]), self.spreads(statement)
            return own if not only_if_better and len(bits_of(own)) > len(bits_of(usual)) else usual
        access = max(accesses, key=_bytes)
        strides = strides_of(access)
        order = sorted(axes, key=lambda axis: strides.get(axis) or math.inf)
        size = itemsize(access.buffer.dtype)
        vector = self._affordable(min(self.survey.vector(access, order[0]), -(-most_bytes // size)), axes)
        # A row of 128 bytes meets each bank once, so a transposing copy can be free of conflicts.
        width = panel_bytes(padded(factor.buffer.shape[-1]), factor.buffer.dtype) if factor else LINE_BYTES
        line = bits_for(width // (vector * (itemsize(factor.buffer.dtype) if factor else size)))
        lanes = self.bits[:LANE_BITS]
        own = _dealt({order[0]: vector}, [(order[:1], lanes[:line]), (order[1:], lanes), (order, self.bits)])
        is_better = not only_if_better or _CLEAR_GAIN * self._sectors(access, own) < self._sectors(
            access, self.spreads(statement)
        )
        return own if is_better else self.spreads(statement)

    def changed(self, spreads: Mapping[Statement, Spreads]) -> "Layout":
        """A layout in which these statements have other spreads."""
        other = copy.copy(self)
        other._own = {**self._own, **spreads}
        return other

    def _sectors(self, source: Load | Store, spreads: Spreads) -> float:
        """What each warp asks of the memory system."""
        access, strides, size = Access(source, spreads), strides_of(source), itemsize(source.buffer.dtype)
        runs = {axis: spreads[axis].vector if spreads[axis].bits else VECTOR_BYTES for axis in strides}
        width = max(min(self.survey.vector(source, axis), runs[axis]) for axis in strides)
        sectors = {offset * size // 32 for offset in access.lane_offsets(strides) if offset is not None}
        return len(sectors) * access.slots / width

    # Deciding

    def _contexts(self) -> Iterator[_Context]:
        for statement, turns in self.survey.statements:
            yield _Context(_axes(statement), None, turns, is_copy(statement))
            for node in nodes(operands(statement)):
                if isinstance(node, Reduce):
                    yield _Context(node.axes, node, turns, False)

    def _vector(self, axis: Axis) -> int:
        """The width of the busiest access to global memory that runs along this family."""
        family = self.survey.family(axis)
        for access in self._global:
            for other, step in strides_of(access).items():
                if step == 1 and self.survey.family(other) == family:
                    return self.survey.vector(access, other)
        return 1

    def _affordable(self, vector: int, axes: Sequence[Axis]) -> int:
        """Vectors must not leave threads without work."""
        return min(vector, 1 << bits_for(points(axes) // self.threads))

    def _tile_registers(self, rows: Axis, columns: Axis) -> None:
        """Gives each thread several rows and several columns, so that each load feeds several operations."""
        row_family, column_family = self.survey.family(rows), self.survey.family(columns)
        if row_family not in self._preferred:
            vector = min(4, 1 << bits_for(rows.extent))
            count = min(bits_for(-(-rows.extent // vector)), len(self.bits) - min(3, bits_for(columns.extent)))
            self._preferred[row_family] = Spread(vector, self.bits[len(self.bits) - count :])
        free = [bit for bit in self.bits if bit not in self._preferred[row_family].bits]
        vector = min(4, self._vector(columns), 1 << bits_for(columns.extent >> len(free)))
        self._preferred.setdefault(column_family, _dealt({columns: vector}, [([columns], free)])[columns])

    def _decide(self, context: _Context) -> None:
        family = self.survey.family
        new = list({family(axis): axis for axis in context.axes if family(axis) not in self._preferred}.values())
        if not new:
            return
        taken = {bit for axis in context.axes for bit in self._preferred.get(family(axis), Spread()).bits}
        free = [bit for bit in self.bits if bit not in taken]
        # Lanes follow memory if some access has an element for most points. Warps prefer not to share a reduction.
        strides: dict[object, int] = {}
        for access in self._global:
            found = {family(axis): step for axis, step in strides_of(access).items() if step}
            if 2 * points(axis for axis in context.axes if family(axis) in found) > points(context.axes):
                strides = found
                break
        by_role = sorted(new, key=lambda axis: (axis not in context.parallel, axis is not self.survey.lane))
        by_memory = sorted(by_role, key=lambda axis: strides.get(family(axis), math.inf))
        spreadable = [axis for axis in context.axes if self._preferred.get(family(axis)) != Spread()]
        vectors = {by_memory[0]: self._affordable(self._vector(by_memory[0]), spreadable)}
        spreads = _dealt(vectors, [(by_memory, [bit for bit in free if bit < LANE_BITS]), (by_role, free)])
        self._preferred |= {family(axis): spreads[axis] for axis in by_memory}


def _axes(statement: Statement) -> tuple[Axis, ...]:
    return axes_of(operands(statement))


def _bytes(access: Load | Store) -> int:
    return points(axes_of(access.index)) * itemsize(access.buffer.dtype)


def is_copy(statement: Statement) -> bool:
    """Whether the statement only moves values to or from global memory."""
    pairs = [(store, copied(store)) for store in stores_of(statement)]
    return bool(pairs) and all(load and {store.buffer.kind, load.buffer.kind} != {"local"} for store, load in pairs)


def _dealt(vectors: Mapping[Axis, int], rounds: Sequence[tuple[Sequence[Axis], Sequence[int]]]) -> dict[Axis, Spread]:
    """In each round, the axes in turn take as many of the bits that are left as they can use."""
    held: dict[Axis, list[int]] = {axis: [] for axes, _ in rounds for axis in axes}
    for axes, bits in rounds:
        for axis in axes:
            left = [bit for bit in bits if not any(bit in taken for taken in held.values())]
            held[axis] += left[: bits_for(-(-axis.extent // vectors.get(axis, 1))) - len(held[axis])]
    return {axis: Spread(vectors.get(axis, 1), tuple(bits)) for axis, bits in held.items()}


def _reused_sides(node: Reduce, lane: Axis | None) -> tuple[Axis, Axis] | None:
    """Rows and columns, if the reduction pairs values that only have the one with values that only have the other."""
    loaded = {load.axes for load in nodes([node.body], stop=Load) if node.axis in load.axes and isinstance(load, Load)}
    order = sorted(node.axes, key=lambda axis: (axis is not lane, -axis.extent))
    for rows, columns in itertools.combinations(order, 2):
        if {(True, False), (False, True)} <= {(rows in axes, columns in axes) for axes in loaded}:
            return rows, columns
    return None
