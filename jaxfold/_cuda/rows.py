"""A sum in order is one thread's, which would read its rows alone. So all the threads first store the factors."""

from jaxfold._cuda.products import summed
from jaxfold._cuda.survey import loads_of
from jaxfold._ir.algebra import Contraction, as_contraction, stride
from jaxfold._ir.nodes import Assign, Expr, Kernel, Reduce, Statement, points, stores_of
from jaxfold._ir.rewrite import rewriter, set_aside, with_assignments, with_stores

STAGED_ROW, STAGED_ELEMENTS = 32, 4096  # The shortest row, and the largest tile.


def stage_rows(kernel: Kernel) -> Kernel:
    return with_assignments(kernel, _staged)


def _staged(statement: Assign) -> list[Statement]:
    before: list[Statement] = []

    def staged(node: Expr) -> Expr | None:
        if not isinstance(node, Reduce):
            return None
        found, axis = as_contraction(node), node.axis
        if not found or not node.ordered or found.rows + found.columns or not node.axes or axis.extent < STAGED_ROW:
            return node
        reads_rows = any(n.buffer.kind == "input" and stride(n.buffer, n.index, axis) == 1 for n in loads_of([node]))
        if not reads_rows or points(found.left.axes) > STAGED_ELEMENTS:
            return node
        alone: list[Statement] = []
        factors = Contraction(set_aside(found.left, alone), set_aside(found.right, alone), found.mask)
        before.append(Assign(tuple(store for each in alone for store in stores_of(each))))
        return summed(node, factors, None)

    changed = with_stores(statement, rewriter(staged))
    return [*before, changed]
