"""Spares threads the gathers that a masked reduction would discard, and those that they would all repeat."""

from jaxfold._cuda.products import uses_tensor_cores
from jaxfold._cuda.survey import LookedUp, is_staging, loads_of
from jaxfold._ir.algebra import both, is_op, neutral, select, stride
from jaxfold._ir.nodes import Assign, Expr, Kernel, Load, Reduce, Statement, reduces
from jaxfold._ir.rewrite import on_loads, rewriter, set_aside, with_assignments, with_expressions, with_stores


def mask_gathers(kernel: Kernel) -> Kernel:
    return with_expressions(kernel, _masked)


def _masked(node: Expr) -> Expr:
    if not isinstance(node, Reduce) or not is_op(node.body, "select"):
        return node
    axis, (mask, term, otherwise) = node.axis, node.body.children
    if otherwise is not neutral(node.op, node.dtype):
        return node

    def masked(load: Load) -> Load:
        is_gather = load.buffer.kind != "local" and stride(load.buffer, load.index, axis) is None
        if is_gather and set(mask.axes) <= set(load.axes):
            return Load(load.buffer, load.index, both(load.mask, mask), load.version)
        return load

    return Reduce(node.op, axis, select(mask, on_loads(masked)(term), otherwise), node.precision, node.ordered)


def stage_lookups(kernel: Kernel) -> Kernel:
    """Each thread holds a quarter of a product's columns, so what is gathered for a column goes through a tile."""

    def change(statement: Assign) -> list[Statement]:
        before: list[Statement] = []

        def staged(node: Expr) -> Expr | None:
            if len(node.axes) == 1 and kernel.lane not in node.axes and not reduces([node]):
                own = (load for load in loads_of([node]) if load.buffer.kind == "input")
                is_gathered = any(stride(load.buffer, load.index, node.axes[0]) is None for load in own)
                return set_aside(node, before, LookedUp) if is_gathered else node
            return node if isinstance(node, Load) else None

        changed = statement if any(map(is_staging, statement.stores)) else with_stores(statement, rewriter(staged))
        return [*before, changed]

    return with_assignments(kernel, change) if uses_tensor_cores(kernel) else kernel
