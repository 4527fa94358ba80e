"""Takes the mask out of a contraction's inner loop, where it would cost more than the products.

Zeroing one factor does the mask's job unless the other holds a NaN or an infinity, which is quick to test.
"""

import math
from collections.abc import Iterator

from jaxfold._cpu.costs import machine_for, outer_reductions
from jaxfold._cpu.locals import local_for
from jaxfold._ir.algebra import as_contraction, both, lt, mul, op, reduce_all, select
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Expr,
    If,
    Kernel,
    Reduce,
    Statement,
    Store,
    is_float,
    reduces,
)
from jaxfold._ir.rewrite import rewriter, with_assignments, with_stores

_LEAST_REUSE = 8


def unmask(kernel: Kernel) -> Kernel:
    width = machine_for(kernel).width
    return with_assignments(kernel, lambda statement: list(_both_ways(statement, kernel.lane, width)))


def _both_ways(statement: Assign, lane: Axis | None, width: int) -> Iterator[Statement]:
    plain: dict[Expr, Expr] = {}
    tests = []
    for node in outer_reductions(statement.expressions):
        if (product := as_contraction(node)) is None or (mask := product.mask) is None:
            continue
        first, second, _ = product if set(mask.axes) <= set(product.left.axes) else product.swapped
        if product.reuse >= _LEAST_REUSE and set(mask.axes) <= set(first.axes) and not reduces([first, second]):
            zeroed = local_for(first, lane, width)
            yield Assign((Store(zeroed.buffer, zeroed.index, select(mask, first, 0)),))
            if is_float(node.dtype):
                tests.append(reduce_all("and", second.axes, lt(op("abs", second), math.inf)))
            plain[node] = Reduce(node.op, node.axis, mul(zeroed, second), ordered=node.ordered)
    if not plain:
        yield statement
        return
    fast = with_stores(statement, rewriter(plain.get))
    if not tests:
        yield fast
        return
    is_finite = local_for(both(*tests), None, width)
    yield Assign((Store(is_finite.buffer, (), both(*tests)),))
    yield If(is_finite, [fast])
    yield If(op("not", is_finite), [statement])
