"""Skips the gathers whose values a masked reduction would discard."""

import dataclasses

from jaxfold._cuda.survey import replaced, with_loads
from jaxfold._ir.algebra import both, is_op, neutral, rebuilt, stride
from jaxfold._ir.nodes import Expr, Kernel, Load, Reduce, rewritten


def with_masked_gathers(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, body=rewritten(kernel.body, lambda statement: [replaced(statement, _masked)]))


def _masked(node: Expr, children: list[Expr]) -> Expr:
    node = rebuilt(node, children)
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

    return rebuilt(node, [rebuilt(node.body, [mask, with_loads(term, masked), otherwise])])
