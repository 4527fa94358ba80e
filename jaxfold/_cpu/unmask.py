"""Takes the mask out of a contraction's inner loop, where it would cost more than the products.

Zeroing one factor does the mask's job unless the other holds a NaN or an infinity, which is quick to test.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxfold._cpu.costs import outer_reductions
from jaxfold._ir.algebra import as_contraction, both, lt, mul, op, reduce_all, replacing, select
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Buffer,
    Expr,
    If,
    Load,
    Reduce,
    Statement,
    Store,
    is_float,
    points,
    rewritten,
)

_LEAST_REUSE = 8


def unmasked(body: Sequence[Statement], lane: Axis | None, width: int) -> list[Statement]:
    return rewritten(body, lambda each: list(_both_ways(each, lane, width)) if isinstance(each, Assign) else [each])


def _both_ways(statement: Assign, lane: Axis | None, width: int) -> Iterator[Statement]:
    plain: dict[Expr, Expr] = {}
    tests = []
    for node in outer_reductions(statement.expressions):
        first, second, mask = as_contraction(node) or (None, None, None)
        if first is None or second is None or mask is None:
            continue
        if not set(mask.axes) <= set(first.axes):
            first, second = second, first
        reuse = points(node.body.axes) // max(points(first.axes), points(second.axes))
        if reuse >= _LEAST_REUSE and set(mask.axes) <= set(first.axes) and not outer_reductions([first, second]):
            zeroed = _local(first, lane, width)
            yield Assign((Store(zeroed.buffer, zeroed.index, select(mask, first, 0)),))
            if is_float(node.dtype):
                tests.append(reduce_all("and", second.axes, lt(op("abs", second), math.inf)))
            plain[node] = Reduce(node.op, node.axis, mul(zeroed, second), ordered=node.ordered)
    if not plain:
        yield statement
        return
    values = replacing([store.value for store in statement.stores], plain)
    fast = Assign(tuple(dataclasses.replace(store, value=value) for store, value in zip(statement.stores, values)))
    if not tests:
        yield fast
        return
    is_finite = _local(both(*tests), None, width)
    yield Assign((Store(is_finite.buffer, (), both(*tests)),))
    yield If(is_finite, [fast])
    yield If(op("not", is_finite), [statement])


def _local(tile: Expr, lane: Axis | None, width: int) -> Load:
    axes = sorted(tile.axes, key=lambda axis: axis is lane)
    shape = [axis.extent for axis in axes[:-1]] + [-(-axis.extent // width) * width for axis in axes[-1:]]
    return Load(Buffer(tuple(shape), tile.dtype, "local"), tuple(axes))
