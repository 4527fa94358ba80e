"""Skips the gathers whose values a masked reduction would discard."""

from jaxfold._ir.algebra import both, is_op, neutral, select, stride
from jaxfold._ir.nodes import Expr, Kernel, Load, Reduce
from jaxfold._ir.rewrite import on_loads, with_expressions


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
