"""Tells whether a mask holds nowhere or everywhere in a tile, without computing it at each point.

The parts of the mask that lack an axis are cheap to go through, so their least and greatest values are computed. From
there on each operation maps intervals to an interval. For 128 queries and 64 keys under `ids[query] == ids[key]`,
the queries' ids may lie in [3, 4] and the keys' in [7, 7]. That takes 192 loads, and rules out 8192 pairs.
"""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jaxfold._ir import algebra
from jaxfold._ir.algebra import (
    FALSE,
    TRUE,
    add,
    both,
    cast,
    clamped,
    eq,
    is_op,
    le,
    lt,
    maximum,
    minimum,
    op,
    select,
    sub,
)
from jaxfold._ir.nodes import INDEX, Axis, Const, Expr, Kept, Load, Map, is_float, points
from jaxfold._ir.rewrite import substitution

_LEAST_SAVING = 8  # A part is gone through if it has at most this fraction of the mask's points.
_WIDEST_LOOKUP = 8  # Entries of a table along one dimension, of which all are read.
_MOST_LOOKUP_DIMS = 3
_SMALL = 2**31  # The sum or product of two integers up to this size fits 64 bits.


class Interval(NamedTuple):
    """Where `known` holds, no value is a NaN or lies outside. For booleans it always does."""

    low: Expr
    high: Expr
    known: Expr = TRUE


_EITHER = Interval(FALSE, TRUE)


def interval_of(mask: Expr) -> Interval:
    """Two scalars: `low` implies that the mask holds at every point, and `high` is false only if it holds at none."""
    most = points(mask.axes) // _LEAST_SAVING

    @functools.cache
    def visit(node: Expr) -> Interval:
        if not node.axes or points(node.axes) <= most or _is_position(node):
            return _measured(node)
        if isinstance(node, Kept):
            return visit(substitution(dict(zip(node.definition.axes, node.children)))(node.definition))
        found = None
        if isinstance(node, Map):
            found = _mapped(node, list(map(visit, node.children)))
        elif isinstance(node, Load) and _is_lookup(node):
            found = _looked_up(node, list(map(visit, node.index)))
        if found is None or found.known is FALSE:
            return _EITHER if node.dtype == "bool" else Interval(Const(0, node.dtype), Const(0, node.dtype), FALSE)
        if node.dtype == "bool":
            return Interval(both(found.known, found.low), _either(op("not", found.known), found.high))
        return found

    return visit(mask)


def _either(first: Expr, second: Expr) -> Expr:
    return op("or", first, second)


def _measured(node: Expr) -> Interval:
    if _is_position(node):  # If it wraps around on the way, it ends lower than it began.
        (axis,) = node.axes
        low, high = (substitution({axis: end})(node) for end in (algebra.ZERO, sub(axis.count or axis.extent, 1)))
        return Interval(low, high, le(low, high))
    if node.dtype == INDEX and node.axes:  # The neutral elements of an index are those of 32 bits.
        is_narrow = is_op(node, "cast") and node.children[0].dtype == "int32"
        low, high, _ = _measured(node.children[0] if is_narrow else cast(node, "int64"))
        return Interval(cast(low, INDEX), cast(high, INDEX))
    axes = node.axes
    low, high = (algebra.keep(algebra.reduce_all(name, axes, node)) if axes else node for name in ("min", "max"))
    return Interval(low, high, le(low, high) if is_float(node.dtype) else TRUE)


def _is_position(node: Expr) -> bool:
    """Whether it is an axis, with or without offsets."""
    moving = [child for child in node.children if child.axes]
    is_shift = (is_op(node, "add") or is_op(node, "cast")) and node.dtype in (INDEX, "int32", "int64")
    return isinstance(node, Axis) or (is_shift and len(moving) == 1 and _is_position(moving[0]))


def _mapped(node: Map, children: Sequence[Interval]) -> Interval | None:
    if node.op == "select":
        test, yes, no = children
        low = select(test.low, yes.low, select(test.high, minimum(yes.low, no.low), no.low))
        high = select(test.low, yes.high, select(test.high, maximum(yes.high, no.high), no.high))
        return Interval(low, high, both(_either(op("not", test.high), yes.known), _either(test.low, no.known)))
    if any(child.known is FALSE for child in children):
        return None
    found = _operation(node, *children)
    return found and found._replace(known=both(found.known, *(child.known for child in children)))


def _operation(node: Map, a: Interval, *others: Interval) -> Interval | None:
    name, dtype, b = node.op, node.children[0].dtype, others[0] if others else a
    match name:
        case "lt" | "le" if dtype != "bool":
            return Interval(op(name, a.high, b.low), op(name, a.low, b.high))
        case "eq" | "ne" if dtype != "bool":
            always, ever = both(le(a.high, b.low), le(b.high, a.low)), both(le(a.low, b.high), le(b.low, a.high))
            return Interval(always, ever) if name == "eq" else Interval(op("not", ever), op("not", always))
        case "not" if dtype == "bool":
            return Interval(op("not", a.high), op("not", a.low))
        case "min" | "max" | "and" | "or" if name in ("min", "max") or dtype == "bool":
            return Interval(op(name, a.low, b.low), op(name, a.high, b.high))
        case "cast" if is_float(node.dtype) or dtype == "bool":
            low, high = cast(a.low, node.dtype), cast(a.high, node.dtype)
            return Interval(low, high, le(low, high))  # Some 8-bit floats overflow to NaN.
        case "add" | "sub" | "neg" | "abs" if is_float(dtype):  # Rounding keeps the order. Infinities could cancel.
            finite = (lt(op("abs", end), np.inf) for end in (a.low, a.high, b.low, b.high))
            return Interval(*_ends(name, a, b), both(*finite))
        case "add" | "sub" | "neg" | "abs" | "mul" | "cast" if not is_float(dtype) and dtype != "uint64":
            return _without_wrapping(name, a, b, node.dtype)
        case "div" | "sar" if not is_float(dtype) and isinstance(by := node.children[1], Const) and by.value > 0:
            return Interval(op(name, a.low, by), op(name, a.high, by))
    if any(is_float(each.dtype) for each in (node, *node.children)) or name == "bitcast":
        return None
    # Any other operation is known where each argument has one value.
    value = cast(a.low, node.dtype) if name == "cast" else op(name, *(child.low for child in (a, *others)))
    return Interval(value, value, both(*(eq(child.low, child.high) for child in (a, *others))))


def _ends(name: str, a: Interval, b: Interval) -> tuple[Expr, Expr]:
    match name:
        case "add":
            return add(a.low, b.low), add(a.high, b.high)
        case "sub":
            return sub(a.low, b.high), sub(a.high, b.low)
        case "neg":
            return op("neg", a.high), op("neg", a.low)
        case "abs":
            return maximum(maximum(a.low, op("neg", a.high)), 0), maximum(a.high, op("neg", a.low))
        case "mul":
            corners = [op("mul", x, y) for x in (a.low, a.high) for y in (b.low, b.high)]
            return functools.reduce(minimum, corners), functools.reduce(maximum, corners)
    return a.low, a.high


def _without_wrapping(name: str, a: Interval, b: Interval, dtype: str) -> Interval:
    """Works in 64 bits, and is known only if the result fits its own type."""
    are_small = []
    if a.low.dtype in ("int64", "uint32", INDEX):
        a, b = (Interval(cast(each.low, "int64"), cast(each.high, "int64")) for each in (a, b))
        are_small = [both(le(-_SMALL, each.low), le(each.high, _SMALL)) for each in (a, b)]
    low, high = _ends(name, *(Interval(cast(each.low, "int64"), cast(each.high, "int64")) for each in (a, b)))
    limits = np.iinfo("int32" if dtype == INDEX else dtype)
    fits = both(le(limits.min, low), le(high, min(limits.max, _SMALL**2)))
    return Interval(cast(low, dtype), cast(high, dtype), both(fits, *are_small))


def _is_lookup(load: Load) -> bool:
    """Whether neighbouring points may read the same entry. They do not if an index follows an axis."""
    if (
        load.buffer.kind != "input"
        or load.mask is not None
        or sum(bool(i.axes) for i in load.index) > _MOST_LOOKUP_DIMS
    ):
        return False
    strides = (algebra.stride(load.buffer, load.index, axis) for axis in load.axes if axis.extent > _WIDEST_LOOKUP)
    return all(stride is None for stride in strides)


def _looked_up(load: Load, spans: Sequence[Interval]) -> Interval:
    """Goes through a small box of the table, which is enough if the indices stay within it."""
    index, known = [], []
    for span, own, size in zip(spans, load.index, load.buffer.shape):
        low, high = clamped(span.low, size - 1), clamped(span.high, size - 1)
        index.append(minimum(add(low, algebra.new_axis(min(size, _WIDEST_LOOKUP))), high) if own.axes else own)
        known += [span.known, lt(sub(high, low), _WIDEST_LOOKUP)] if own.axes else []
    if any(each is FALSE for each in known):
        return Interval(load, load, FALSE)
    found = _measured(Load(load.buffer, tuple(index)))
    return found._replace(known=both(found.known, *known))
