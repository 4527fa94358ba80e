"""Cuts contractions whose factors are too long for shared memory into strips that fit."""

from jaxfold._ir.algebra import add, as_contraction, minimum, mul, sub
from jaxfold._ir.nodes import (
    INDEX,
    Assign,
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    Var,
    is_float,
    nodes,
    operands,
    points,
)
from jaxfold._ir.rewrite import on_loads, rewriter, with_assignments, with_stores

LONGEST = 256  # The four factors of a backward pass then fit on any GPU, even in TF32.
_STRIP = 64
_MOST_ELEMENTS = 128 * 128  # Along the other axes.


def cut_strips(kernel: Kernel) -> Kernel:
    return with_assignments(kernel, _in_strips)


def _in_strips(statement: Assign) -> list[Statement]:
    for node in nodes(operands(statement), stop=Reduce):
        if isinstance(node, Reduce) and (long := _long_axis(node)):
            if long is not node.axis:
                return [_looped(long, statement, node)]
            total = Load(_buffer(node.axes, node.dtype), node.axes)
            start, more = (
                Assign((Store(total.buffer, total.index, x),)) for x in (Const(0, node.dtype), add(total, node))
            )
            rest = with_stores(statement, rewriter(dict[Expr, Expr]({node: total}).get))
            return [start, _looped(long, more, node), *_in_strips(rest)]
    return [statement]


def _long_axis(node: Reduce) -> Axis | None:
    """The one axis that makes a matrix product large."""
    if not is_float(node.dtype) or not (contraction := as_contraction(node)):
        return None
    long, *others = sorted((node.axis, *node.axes), key=lambda axis: -axis.extent)
    # An ordered sum is cut alike in every kernel, whatever the tile.
    is_product = contraction.reuse > 1 or (node.ordered and long is node.axis)
    return (
        long if is_product and long.extent > LONGEST and not long.count and points(others) <= _MOST_ELEMENTS else None
    )


def _looped(long: Axis, statement: Assign, product: Reduce) -> For:
    """The statement for each strip of an axis, after copies of the strips of the factors."""
    counter, turns = Var(1), -(-long.extent // _STRIP)
    start = mul(counter, _STRIP)
    strip = Axis(_STRIP, minimum(sub(long.extent, start), _STRIP) if long.extent % _STRIP else None)
    copies: dict[Expr, Load] = {}

    def staged(load: Load) -> Load:
        if (
            load.buffer.kind != "input"
            or strip not in load.axes
            or len(load.axes) != 2
            or points(load.axes) > _MOST_ELEMENTS
        ):
            return load
        return copies.setdefault(load, Load(_buffer(load.axes, load.dtype), load.axes))

    def in_strip(old: Expr, node: Expr) -> Expr:
        if not isinstance(node, Reduce):
            return add(start, strip) if node is long else node
        terms = on_loads(staged)(node.body) if old is product else node.body
        return Reduce(node.op, strip if node.axis is long else node.axis, terms, node.precision, node.ordered)

    body = with_stores(statement, rewriter(after=in_strip))
    before = [Assign((Store(copy.buffer, copy.index, source),)) for source, copy in copies.items()]
    return For(counter, Const(turns, INDEX), [*before, body], turns)


def _buffer(axes: tuple[Axis, ...], dtype: str) -> Buffer:
    return Buffer(tuple(axis.extent for axis in axes), dtype, "local")
