"""Stores the results of reductions along rows, where what follows them is worth having in vectors.

    each r: y[r] = exp(max(x[r, k] for k))

fills its vectors along `k`, and so would take each `exp` alone.
"""

from collections.abc import Sequence

from jaxfold._cpu import costs
from jaxfold._cpu.locals import local_for
from jaxfold._ir.nodes import Assign, Axis, Expr, Kernel, Statement, Store, points
from jaxfold._ir.rewrite import rewriter, with_assignments, with_stores


def store_row_results(kernel: Kernel) -> Kernel:
    width = costs.machine_for(kernel).width
    return with_assignments(kernel, lambda statement: _in_two(statement, kernel.lane, width))


def _in_two(statement: Assign, lane: Axis | None, width: int) -> Sequence[Statement]:
    found = costs.outer_reductions(statement.expressions)
    if not found or any(node.axes != statement.axes for node in found) or not 1 < points(statement.axes) <= width**2:
        return [statement]
    if any(store.mode != "set" for store in statement.stores) or costs.vector_axis(statement, width)[0]:
        return [statement]
    stored = {node: local_for(node, lane, width) for node in found}
    first = Assign(tuple(Store(to.buffer, to.index, node) for node, to in stored.items()))
    both = [first, with_stores(statement, rewriter(dict[Expr, Expr](stored.items()).get))]
    return both if costs.cycles(both, width) < costs.cycles([statement], width) else [statement]
