"""Emits statements, and decides which tiles are stored and in which scope."""

import contextlib
import dataclasses
import itertools
import math
from collections.abc import Callable, Iterator, Sequence

from jaxfold._config.schedule import Limits
from jaxfold._ir import algebra
from jaxfold._ir.algebra import MATHS, TRUE, ZERO, as_contraction, keep, new_axis, part_dtypes
from jaxfold._ir.nodes import (
    HALVES,
    INDEX,
    Assign,
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Index,
    Kept,
    Load,
    Map,
    Reduce,
    Rounding,
    Statement,
    Store,
    Var,
    While,
    axes_of,
    itemsize,
    nodes,
    points,
    reduces,
)
from jaxfold._ir.rewrite import rewriter, substitution, with_stores
from jaxfold._lower.staging import Tile
from jaxfold._lower.values import Place, Value

COSTLY = 8  # What a transcendental function costs, in simple operations.
_COSTS = dict.fromkeys([*MATHS, "div", "rem", "sqrt"], COSTLY) | {"fma": 2}
_LEAST_REUSE = 4  # A tile that is used less often is computed each time.
_PACKED_REUSE = 16  # Gathered rows that so many points multiply are copied side by side first.
_TURNS = 16  # What a loop is taken to multiply the uses by.


@dataclasses.dataclass
class _Scope:
    repeats: bool
    body: list[Statement] = dataclasses.field(default_factory=list)
    stored: dict[Expr, Load] = dataclasses.field(default_factory=dict)


class Builder:
    def __init__(
        self, limits: Limits, rounding: Rounding, staging: Callable[[Tile, Limits], bool], widest_row: int
    ) -> None:
        self.limits, self.rounding, self._staging, self._widest_row = limits, rounding, staging, widest_row
        self.lane: Axis | None = None
        self.outer: tuple[Axis, ...] = ()  # The axes of the tiles that enclose what is being built.
        self.active: Expr = TRUE  # The points of those tiles whose results will be used.
        self._scopes = [_Scope(repeats=False)]
        self._costs: dict[Expr, int] = {}
        self._packed_reuse = 2 if limits.prefetches else _PACKED_REUSE  # A copy can be fetched ahead.

    @property
    def body(self) -> list[Statement]:
        return self._scopes[-1].body

    @contextlib.contextmanager
    def within(self, axes: Sequence[Expr] = (), active: Expr | None = None) -> Iterator[None]:
        before = self.outer, self.active
        self.outer, self.active = (*self.outer, *axes_of(axes)), algebra.both(self.active, active)
        yield
        self.outer, self.active = before

    @contextlib.contextmanager
    def without(self, axis: Expr) -> Iterator[None]:
        """For code that takes the points of an enclosing tile's axis one at a time."""
        before, self.outer = self.outer, tuple(other for other in self.outer if other is not axis)
        yield
        self.outer = before

    # Control flow

    @contextlib.contextmanager
    def repeat(self, count: Expr, turns: float, *, unrolled: bool = False) -> Iterator[Expr]:
        if isinstance(count, Const) and count.value == 1:
            yield ZERO
            return
        count = self.uniform(count)
        self._scopes.append(_Scope(repeats=True))
        counter = self.now()
        yield counter
        inner = self._scopes.pop()
        if inner.body:
            self.body.append(For(counter, count, inner.body, turns, unrolled))

    @contextlib.contextmanager
    def repeat_while(self, flag: Place) -> Iterator[None]:
        self._scopes.append(_Scope(repeats=True))
        yield
        inner = self._scopes.pop()
        self.body.append(While(self.read(flag).at(), inner.body))

    @contextlib.contextmanager
    def when(self, condition: Expr, *, is_rare: bool = False, full: Index = ()) -> Iterator[None]:
        """Runs the block if `condition` holds at any point of the tile."""
        if condition is TRUE:
            yield
            return
        condition = self.uniform(algebra.reduce_all("or", condition.axes, condition))
        self._scopes.append(_Scope(repeats=False))
        yield
        inner = self._scopes.pop()
        self.body.append(If(condition, inner.body, is_rare, full))

    def uniform(self, expr: Expr) -> Expr:
        """Computes a scalar now, leaving only arithmetic on loads of scalars that never change."""
        if any(isinstance(node, Reduce | Load | Kept) for node in nodes([expr], stop=(Reduce, Load, Kept))):
            return self._store(expr.definition if isinstance(expr, Kept) and not expr.children else expr)
        return expr

    # Memory

    def now(self) -> Var:
        return Var(len(self._scopes) - 1)

    def read(self, place: Place) -> Value:
        """What `place` holds at this point of the program. It must be used before the next write to it."""
        return place.read(self.now())

    def allocate(
        self, shape: Sequence[int], dtype: str, axes: Sequence[Expr], padded: bool = True, in_lanes: bool = True
    ) -> Place:
        """A local array for each point of `axes`. If `in_lanes`, those of the lanes are interleaved."""
        ordered, lane = axes_of(axes), self.lane if in_lanes else None
        before, last = ([axis for axis in ordered if (axis is lane) == is_last] for is_last in (False, True))
        extents = (*(axis.extent for axis in before), *shape, *(axis.extent for axis in last))
        if padded and extents and extents[-1] > 1:
            extents = (*extents[:-1], -(-extents[-1] // self.limits.padding) * self.limits.padding)
        buffers = [Buffer(extents, kind, "local") for kind in part_dtypes(dtype)]
        return Place(shape, dtype, lambda index: [(buffer, (*before, *index, *last)) for buffer in buffers])

    def fits(self, tile: Expr) -> bool:
        size = points(tile.axes) * itemsize(tile.dtype)
        return size <= self.limits.keep_bytes or (size <= self.limits.keep_reduced_bytes and reduces([tile]))

    def kept(self, value: Value, least_cost: int = 0) -> Value:
        """`value`, stored once if it is small and costs enough, and is not just a patch away from a place."""
        if value.size and not value.patches and self.fits(value.tile) and self.cost(value.tile) >= least_cost:
            # Whether a product is fused into a sum must not depend on whether it is stored.
            stays_open = self.rounding.ordered and algebra.is_op(value.tile, "mul")
            stored = value.with_tile(algebra.mul(*map(keep, value.tile.children)) if stays_open else keep(value.tile))
            stored.direct = value.direct if isinstance(value.tile, Load) else stored
            return stored
        return value

    def stages(self, value: Value, in_step: bool) -> bool:
        """Whether the config wants a local copy of this tile of a global array."""
        access = algebra.parts(value.tile)[0]
        if not isinstance(access, Load) or access.buffer.kind == "local" or not self.fits(access):
            return False
        return self._staging(Tile(access, self.outer, self.lane, in_step, self._widest_row), self.limits)

    def settle(self, values: Sequence[Value]) -> None:
        """Stores those that are kept now, and not in each of the branches that read them."""
        for part in (part for value in values for part in algebra.parts(value.tile)):
            if isinstance(part, Kept):
                self._store(part.definition)

    def cost(self, expr: Expr) -> int:
        """Roughly how many operations one element takes, counting shared ones twice, up to a ceiling."""
        if expr not in self._costs:
            own = COSTLY if isinstance(expr, Reduce) else 0
            if isinstance(expr, Map) and expr.dtype != INDEX:
                own = _COSTS.get(expr.op, 1)
            inner = 0 if isinstance(expr, Load | Kept) else sum([self.cost(child) for child in expr.children])
            self._costs[expr] = min(own + inner, 16 * COSTLY)
        return self._costs[expr]

    def assign(self, assignments: Sequence[tuple[Place, Value]], mode: str = "set", unroll: bool = True) -> None:
        """Writes all the values as if at once: each may read what the places held before."""
        own_axes: dict[tuple[int, ...], Index] = {}
        groups: dict[tuple[tuple[Axis, ...], Place | None], list[Store]] = {}
        for place, value in assignments:
            indices: list[Index]
            if is_small := math.prod(place.shape) <= (self.limits.unroll if unroll else 1):
                indices = list(itertools.product(*([Const(n, INDEX) for n in range(size)] for size in place.shape)))
            else:
                indices = [own_axes.setdefault(place.shape, tuple(new_axis(size) for size in place.shape))]
            for store in (store for index in indices for store in place.stores(index, value.at(index))):
                # A value that varies where its place does not is the same at all those points.
                placed = axes_of([*store.index, store.mask or TRUE])
                first = substitution({axis: ZERO for axis in store.value.axes if axis not in placed})
                store = dataclasses.replace(store, value=first(store.value), mode=mode)
                # A large reduction wants all the registers.
                alone = not is_small and reduces([store.value])
                if not _is_unchanged(store):
                    groups.setdefault((axes_of(store.expressions), place if alone else None), []).append(store)
        # Large arrays tend to read small ones, so they go first and seldom need a copy.
        statements = [Assign(tuple(stores)) for stores in sorted(groups.values(), key=_largest_first)]
        statements = self._resolved(statements)
        written: set[Buffer] = set()
        for number, statement in enumerate(statements):
            if _clashes(statement, written):
                statements[number] = self._through_copy(statement)
            written |= {store.buffer for store in statement.stores}
        self.body.extend(statements)

    def _through_copy(self, statement: Assign) -> Assign:
        copies = [self.allocate((), store.value.dtype, statement.axes) for store in statement.stores]
        pairs = list(zip(copies, statement.stores))
        self.body.append(Assign(tuple(copy.stores((), store.value)[0] for copy, store in pairs)))
        return Assign(tuple(dataclasses.replace(store, value=self.read(copy).at()) for copy, store in pairs))

    # Storing what would otherwise be computed again and again

    def _store(self, tile: Expr) -> Load:
        """Stores `tile` unless it already is, outside all the loops that it does not depend on."""
        if (found := self._find(tile)) is not None:
            return found
        loops = [depth for depth, scope in enumerate(self._scopes) if scope.repeats and depth > tile.depth]
        scopes = self._scopes
        self._scopes = scopes[: loops[0]] if loops else scopes
        place = self.allocate((), tile.dtype, tile.axes)
        self.body.extend(self._resolved([Assign(tuple(place.stores((), tile)))], defines=tile))
        loaded = self.read(place).at()
        assert isinstance(loaded, Load)
        self._scopes[-1].stored[tile] = loaded
        self._scopes = scopes
        return loaded

    def _find(self, tile: Expr) -> Load | None:
        return next((scope.stored[tile] for scope in self._scopes if tile in scope.stored), None)

    def _resolved(self, statements: Sequence[Assign], defines: Expr | None = None) -> list[Assign]:
        """Emits the tiles that the statements should load, and returns the statements that load them."""
        seen: set[tuple[Expr, tuple[Axis, ...]]] = set()
        wanted: set[Expr] = set()
        innermost = max((depth for depth, scope in enumerate(self._scopes) if scope.repeats), default=0)

        def hoist(expr: Expr, around: tuple[Axis, ...], is_factor: bool = False) -> None:
            if (expr, around) in seen or self._find(expr):
                return
            seen.add((expr, around))
            reuse = points(axis for axis in around if axis not in expr.axes) * (_TURNS if expr.depth < innermost else 1)
            widens = algebra.is_op(expr, "cast") and expr.children[0].dtype in HALVES
            least = 1 if is_factor and expr.axes else COSTLY // 2
            worthwhile = (
                reuse >= _LEAST_REUSE and self.cost(expr) >= least and not (widens and self.limits.tensor_cores)
            )
            worthwhile |= is_factor and reuse >= self._packed_reuse and _gathers_rows(expr)
            if isinstance(expr, Kept):
                self._store(expr.definition)
            elif expr is not defines and worthwhile and self.fits(expr):
                wanted.add(expr)
                return
            if isinstance(expr, Load) and not reduces(expr.children):
                return  # An address stays a formula, so that a back end can work out later ones.
            if isinstance(expr, Reduce):
                around = (*around, expr.axis)
                for factor in as_contraction(expr) or ():
                    if factor is not None:  # Threads would need a register for each element of a mask.
                        hoist(factor, around, is_factor=factor.dtype != "bool" or not self.limits.tensor_cores)
            elif is_factor and widens:
                hoist(expr.children[0], around, is_factor=True)
            for child in expr.children:
                hoist(child, around)

        def stored(expr: Expr) -> Expr | None:
            if (found := self._find(expr)) is not None or not isinstance(expr, Kept):
                return found
            return substitution(dict(zip(expr.definition.axes, map(loading, expr.children))))(
                self._store(expr.definition)
            )

        loading = rewriter(stored)
        for statement in statements:
            for expr in statement.expressions:
                hoist(expr, statement.axes)
        for node in nodes(expr for statement in statements for expr in statement.expressions):
            if node in wanted:  # Parts come first, so that the tiles that hold them load them.
                self._store(node)
        return [with_stores(statement, loading) for statement in statements]


def _gathers_rows(expr: Expr) -> bool:
    return isinstance(expr, Load) and {1, None} <= {algebra.stride(expr.buffer, expr.index, axis) for axis in expr.axes}


def _largest_first(stores: Sequence[Store]) -> int:
    return -points(axes_of(stores[0].expressions))


def _is_unchanged(store: Store) -> bool:
    return isinstance(store.value, Load) and (store.value.buffer, store.value.index) == (store.buffer, store.index)


def _clashes(statement: Assign, written: set[Buffer]) -> bool:
    """Whether the statement reads what an earlier one of its group, or another of its own points, overwrites."""
    own = {(store.buffer, store.index) for store in statement.stores}
    buffers = {buffer for buffer, _ in own}
    for load in nodes(statement.expressions):
        if isinstance(load, Load):
            if load.buffer in written:
                return True
            if load.buffer in buffers and statement.axes and (load.buffer, load.index) not in own:
                return True
    return False
