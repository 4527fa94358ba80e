"""Updates in place a long row whose elements only move up, as in a delay line or an insertion into a sorted list.

    each i: new[i] = select(i < rank, row[i], select(i == rank, x, row[i - 1]))
    each j: row[j] = new[j]

goes through the whole row twice. Taken in short pieces from the end, no piece reads what an earlier one wrote, and the
pieces before `rank` can be left out.
"""

import dataclasses
from collections.abc import Sequence

from jaxfold._cpu.costs import machine_for
from jaxfold._cpu.seams import between
from jaxfold._ir.algebra import FALSE, ZERO, add, cast, clamped, div, is_op, maximum, minimum, mul, offset_terms, sub
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Buffer,
    Control,
    Expr,
    For,
    Kernel,
    Load,
    Statement,
    Store,
    Var,
    nodes,
)
from jaxfold._ir.rewrite import rewriter, substitution, with_stores

_PIECE = 4  # Vectors. Those of a few rows fit in registers.
_LONG_ROW = 256


def shift_in_place(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, body=_shifted(kernel.body, kernel))


def _shifted(body: Sequence[Statement], kernel: Kernel) -> list[Statement]:
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Control):
            statement = dataclasses.replace(statement, body=_shifted(statement.body, kernel))
        update = _without_copy(result[-1], statement, kernel) if result else None
        pieces = update and _in_pieces(update, _PIECE * machine_for(kernel).width)
        result = [*result[:-1], *pieces] if pieces else [*result, statement]
    return result


def _without_copy(first: Statement, second: Statement, kernel: Kernel) -> Assign | None:
    """The two as one statement, if the first fills long rows that only the second reads, to copy them."""
    if not (isinstance(first, Assign) and isinstance(second, Assign) and len(first.axes) == 1):
        return None
    (axis,), copied = first.axes, [store.value for store in second.stores]
    if axis.count or axis.extent < _LONG_ROW or second.axes != first.axes or len(first.stores) != len(copied):
        return None
    is_copied = (
        isinstance(load, Load) and (load.buffer, load.index, load.mask) == (store.buffer, (axis,), None)
        for store, load in zip(first.stores, copied)
    )
    stores = (*first.stores, *second.stores)
    if not all(is_copied) or any(store.mask or store.mode != "set" or store.buffer.kind != "local" for store in stores):
        return None
    rows = {store.buffer for store in first.stores}
    readers = [expr for expr in kernel.expressions if any(getattr(n, "buffer", None) in rows for n in nodes([expr]))]
    merged = (dataclasses.replace(to, value=store.value) for store, to in zip(first.stores, second.stores))
    return Assign(tuple(merged)) if readers == copied else None


def _in_pieces(update: Assign, size: int) -> list[Statement] | None:
    (axis,) = update.axes
    count = (axis.extent - 1) // size
    head = axis.extent - count * size
    rest = between(update, axis, head, axis.extent)
    if not _reads_no_later(rest):
        return None
    limits = {_unchanged_before(store, axis) for store in update.stores}
    limit = limits.pop() if len(limits) == 1 else ZERO
    if {store.buffer for store in update.stores} & {n.buffer for n in nodes([limit]) if isinstance(n, Load)}:
        return None

    def past_limit(node: Expr) -> Expr | None:
        is_test = is_op(node, "lt") or is_op(node, "eq")
        return FALSE if is_test and node.children == (cast(axis, limit.dtype), limit) else None

    def pieces(statement: Assign, skipped: Expr, stop: Expr, turns: float) -> For:
        turn, part = Var(0), between(statement, axis, head, axis.extent)
        there = substitution(
            {along: add(mul(sub(count - 1, add(skipped, turn)), size), Axis(size)) for along in part.axes}
        )
        return For(turn, sub(stop, skipped), _through_copies(with_stores(part, there), size), turns)

    above = sub(axis.extent, clamped(limit, axis.extent))
    plain, reached = (minimum(div(maximum(add(above, more), 0), size), count) for more in (-1, size - 1))
    # The head may read any element, as a rotation does.
    fill_head, store_head = _through_copies(between(update, axis, 0, head), size)
    moves = pieces(with_stores(update, rewriter(past_limit)), ZERO, plain, count / 2)
    return [fill_head, moves, pieces(update, plain, reached, 1), store_head]


def _reads_no_later(update: Assign) -> bool:
    """Whether each point reads the rows that are updated only at its own place and before it."""
    places = {store.buffer: offset_terms(store.buffer, store.index) for store in update.stores}

    def is_before(load: Load) -> bool:
        own, read = dict(places[load.buffer]), offset_terms(load.buffer, load.index)
        return read.pop(None, 0) <= own.pop(None, 0) and read == own and own.get(update.axes[0]) == 1

    loads = (node for node in nodes(update.expressions) if isinstance(node, Load) and node.buffer in places)
    return len(places) == len(update.stores) and all(map(is_before, loads))


def _unchanged_before(store: Store, axis: Axis) -> Expr:
    """A point before which the store writes what is there already."""
    is_own = lambda value: isinstance(value, Load) and (value.buffer, value.index) == (store.buffer, store.index)
    value = store.value
    while is_op(value, "select") and is_own(value.children[2]):
        value = value.children[1]
    if is_op(value, "select") and is_own(value.children[1]) and is_op(test := value.children[0], "lt"):
        position, limit = test.children
        if not limit.axes and limit.dtype in ("int32", "int64") and position is cast(axis, limit.dtype):
            return limit
    return ZERO


def _through_copies(update: Assign, size: int) -> list[Statement]:
    copies = [Load(Buffer((size,), store.value.dtype, "local"), update.axes or (ZERO,)) for store in update.stores]
    filling = (Store(copy.buffer, copy.index, store.value) for copy, store in zip(copies, update.stores))
    emptying = (dataclasses.replace(store, value=copy) for copy, store in zip(copies, update.stores))
    return [Assign(tuple(filling)), Assign(tuple(emptying))]
