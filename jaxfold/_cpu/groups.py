"""Turns products with a matrix that each row looks up, as in a mixture of experts, into plain matrix products.

    each r, j: y[r, j] = add(x[r, k] * w[ids[r], k, j] for k)

shares no load between its rows. But neighbouring rows often have the same id, so the statement runs once for each
group of such rows, with that id fixed. A store of mode "add" at looked-up places becomes a sum over each group.
"""

from collections.abc import Iterator, Sequence

from jaxfold._cpu import costs
from jaxfold._cpu.locals import local_for
from jaxfold._ir import algebra
from jaxfold._ir.algebra import ZERO, add, as_contraction, both, eq, lt, minimum, stride, sub
from jaxfold._ir.nodes import (
    INDEX,
    Assign,
    Axis,
    Buffer,
    Const,
    Expr,
    If,
    Kernel,
    Load,
    Statement,
    Store,
    While,
    nodes,
    points,
    reduces,
)
from jaxfold._ir.rewrite import rewriter, substitution, with_assignments, with_stores
from jaxfold._jaxpr.equations import MATRIX_SIDE

_LONGEST = 128  # Rows. The factors of a longer group would leave the nearest cache.


def group_rows(kernel: Kernel) -> Kernel:
    width = costs.machine_for(kernel).width
    return with_assignments(kernel, lambda statement: _grouped(statement, kernel.lane, width))


def _keys(access: Load, axis: Axis) -> list[Expr]:
    """The parts of the index that are looked up along the axis, if it varies along that in no other way."""
    varying = [part for part in access.index if axis in part.axes]
    is_looked_up = all(key.axes == (axis,) for key in varying) and _read(varying) and not reduces(varying)
    return varying if is_looked_up else []


def _read(roots: Sequence[Expr]) -> set[Buffer]:
    return {node.buffer for node in nodes(roots) if isinstance(node, Load)}


def _lookups(statement: Assign) -> Iterator[tuple[Axis, Load]]:
    """Factors that would be shared along an axis of the statement, were their keys the same."""
    for product in filter(None, map(as_contraction, costs.outer_reductions(statement.expressions))):
        for factor, other, _ in product, product.swapped:
            matrix = factor.children[0] if algebra.is_op(factor, "cast") else factor
            columns = points(axis for axis in matrix.axes if axis not in other.axes)
            if isinstance(matrix, Load) and matrix.mask is None and columns >= MATRIX_SIDE:
                rows = (axis for axis in statement.axes if axis in other.axes and axis.extent >= MATRIX_SIDE)
                yield from ((axis, matrix) for axis in rows if _keys(matrix, axis))


def _grouped(statement: Assign, lane: Axis | None, width: int) -> Sequence[Statement]:
    if (store := statement.stores[0]).mode == "add":
        return _summed(store)
    if (found := next(_lookups(statement), None)) is None:
        return [statement]
    axis, matrix = found
    if not _read([matrix]).isdisjoint(store.buffer for store in statement.stores):
        return [statement]
    group = _Group(axis, _keys(matrix, axis))
    shared, before = group.at_first(matrix), []
    assert isinstance(shared, Load)
    if lane in shared.axes and stride(shared.buffer, shared.index, lane) != 1:
        shared, source = local_for(shared, lane, width), shared
        before.append(Assign((Store(shared.buffer, shared.index, source),)))
    return group.each(
        [
            *before,
            with_stores(
                with_stores(statement, rewriter(lambda node: shared if node is matrix else None)), group.at_each
            ),
        ]
    )


def _summed(store: Store) -> Sequence[Statement]:
    """The store's mask varies along its rows alone, and so do its keys."""
    assert store.mask is not None
    (axis,) = store.mask.axes
    group = _Group(axis, [*(part for part in store.index if axis in part.axes), store.mask])
    total = algebra.reduce("add", group.member, group.at_each(store.value))
    there = tuple(map(group.at_first, store.index))
    update = Assign((Store(store.buffer, there, add(Load(store.buffer, there), total)),))
    return group.each([If(group.at_first(store.mask), [update])])


class _Group:
    """The points from `first` on that have its keys. `member` goes through them."""

    def __init__(self, axis: Axis, keys: Sequence[Expr]) -> None:
        self._axis, self._keys = axis, keys
        self._first, self._size = (Load(Buffer((), INDEX, "local"), ()) for _ in range(2))
        self.member = Axis(min(axis.extent, _LONGEST), self._size)
        self.at_first = substitution({axis: self._first})
        self.at_each = substitution({axis: add(self._first, self.member)})

    def each(self, body: Sequence[Statement]) -> list[Statement]:
        first, size, count = self._first, self._size, self._axis.stop
        at_next = substitution({self._axis: minimum(add(first, size), sub(count, 1))})
        is_same = both(*(eq(self.at_first(key), at_next(key)) for key in self._keys))
        grow = While(both(lt(size, minimum(sub(count, first), _LONGEST)), is_same), [_set(size, add(size, 1))])
        turn = [_set(size, Const(1, INDEX)), grow, *body, _set(first, add(first, size))]
        return [_set(first, ZERO), While(lt(first, count), turn)]


def _set(scalar: Load, value: Expr) -> Assign:
    return Assign((Store(scalar.buffer, (), value),))
