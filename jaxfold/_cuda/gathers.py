"""Skips the gathers whose values a masked reduction would discard."""

import dataclasses

from jaxfold._compiler.algebra import both, is_op, neutral, rebuilt, stride
from jaxfold._compiler.ir import Expr, Kernel, Load, Reduce, nodes
from jaxfold._cuda.survey import replaced, rewritten


def with_masked_gathers(kernel: Kernel) -> Kernel:
    return dataclasses.replace(kernel, body=rewritten(kernel.body, lambda statement: [replaced(statement, _masked)]))


def _masked(node: Expr, children: list[Expr]) -> Expr:
    node = rebuilt(node, children)
    if not isinstance(node, Reduce) or not is_op(node.body, "select"):
        return node
    mask, term, otherwise = node.body.children
    if otherwise is not neutral(node.op, node.dtype):
        return node
    new: dict[Expr, Expr] = {}
    for part in nodes([term], stop=(Load, Reduce)):
        if not isinstance(part, Load | Reduce):
            new[part] = rebuilt(part, [new.get(child, child) for child in part.children])
        elif isinstance(part, Load) and _is_gather(part, node) and set(mask.axes) <= set(part.axes):
            new[part] = Load(part.buffer, part.index, both(part.mask, mask), part.version)
    return rebuilt(node, [rebuilt(node.body, [mask, new.get(term, term), otherwise])])


def _is_gather(load: Load, reduction: Reduce) -> bool:
    return load.buffer.kind != "local" and stride(load.buffer, load.index, reduction.axis) is None
