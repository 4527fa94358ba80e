"""The one way to change expressions and statements."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence

from jaxfold._ir.algebra import TRUE, cast, op, select
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Buffer,
    Control,
    Expr,
    For,
    Index,
    Intrinsic,
    Kept,
    Kernel,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    nodes,
)

Rewrite = Callable[[Expr], Expr]


def rewriter(
    before: Callable[[Expr], Expr | None] | None = None, after: Callable[[Expr, Expr], Expr] | None = None
) -> Rewrite:
    """A function that rewrites expressions, and visits no node twice.

    Where `before(node)` gives an expression, that takes the node's place and nothing inside is visited. Otherwise the
    node is built again from its rewritten children, which simplifies it, and `after(node, rebuilt)` has the last word.
    """
    done: dict[Expr, Expr] = {}

    def rewrite(node: Expr) -> Expr:
        if (new := done.get(node)) is None:
            if before is None or (new := before(node)) is None:
                new = _rebuilt(node, tuple([rewrite(child) for child in node.children]))
                new = new if after is None else after(node, new)
            done[node] = new
        return new

    return rewrite


def _rebuilt(node: Expr, children: tuple[Expr, ...]) -> Expr:
    if children == node.children:
        return node
    match node:
        case Map(op="select"):
            return select(*children)
        case Map(op="cast"):
            return cast(children[0], node.dtype)
        case Map(op="bitcast" | "pair") | Map(allows_tf32=True):
            return Map(node.op, children, node.dtype, node.allows_tf32)
        case Map():
            return op(node.op, *children)
        case Load():
            mask = children[-1] if node.mask is not None and children[-1] is not TRUE else None
            return Load(node.buffer, children[: len(node.index)], mask, node.version)
        case Kept():
            return Kept(node.definition, children)
        case Reduce():
            return Reduce(node.op, node.axis, children[0], node.precision, node.ordered)
    assert isinstance(node, Intrinsic)
    return Intrinsic(node.name, children, node.dtype, node.detail, not node.axes)


def substitution(values: Mapping[Expr, Expr] | Mapping[Axis, Expr]) -> Rewrite:
    """Replaces free axes."""
    axes: dict[Expr, Expr] = {axis: value for axis, value in values.items() if isinstance(axis, Axis)}
    replaced = set(axes)

    def known(node: Expr) -> Expr | None:
        if replaced.isdisjoint(node.axes):
            return node
        if isinstance(node, Reduce) and node.axis in replaced:
            return substitution({axis: value for axis, value in axes.items() if axis is not node.axis})(node)
        return axes.get(node)

    return rewriter(known)


def pattern(roots: Sequence[Expr], stand_ins: dict[object, Axis]) -> Index:
    """Equal for expressions that differ only in the names of their free axes, given the same `stand_ins`."""
    axes = in_order(roots)
    alike = (stand_ins.setdefault((n, a.extent, a.count), Axis(a.extent, a.count)) for n, a in enumerate(axes))
    return tuple(map(substitution(dict(zip(axes, alike))), roots))


def in_order(roots: Sequence[Expr]) -> tuple[Axis, ...]:
    """The axes, as they first appear."""
    return tuple(node for node in nodes(roots) if isinstance(node, Axis))


def on_loads(change: Callable[[Load], Expr]) -> Rewrite:
    """Replaces the loads that are in neither an index nor a reduction."""
    return rewriter(lambda node: change(node) if isinstance(node, Load) else node if isinstance(node, Reduce) else None)


def set_aside(tile: Expr, before: list[Statement], kind: type[Buffer] = Buffer) -> Load:
    """Stores a tile, in one more statement of `before`."""
    buffer = kind(tuple(axis.extent for axis in tile.axes), tile.dtype, "local")
    before.append(Assign((Store(buffer, tile.axes, tile),)))
    return Load(buffer, tile.axes)


def with_stores(statement: Assign, rewrite: Rewrite) -> Assign:
    def changed(store: Store) -> Store:
        index, mask = tuple(map(rewrite, store.index)), store.mask and rewrite(store.mask)
        return Store(store.buffer, index, rewrite(store.value), None if mask is TRUE else mask, store.mode)

    return Assign(tuple(map(changed, statement.stores)))


def with_operands(statement: Statement, rewrite: Rewrite) -> Statement:
    """Rewrites the expressions that the statement itself evaluates."""
    if isinstance(statement, Assign):
        return with_stores(statement, rewrite)
    if isinstance(statement, For):
        return dataclasses.replace(statement, count=rewrite(statement.count))
    if isinstance(statement, Control):
        return dataclasses.replace(statement, condition=rewrite(statement.condition))
    return statement


def rewritten(body: Sequence[Statement], change: Callable[[Statement], Sequence[Statement]]) -> list[Statement]:
    """Replaces each statement, inner ones first, by those that `change` returns."""
    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Control):
            statement = dataclasses.replace(statement, body=rewritten(statement.body, change))
        result += change(statement)
    return result


def with_statements(kernel: Kernel, change: Callable[[Statement], Sequence[Statement]]) -> Kernel:
    return dataclasses.replace(kernel, body=rewritten(kernel.body, change))


def with_assignments(kernel: Kernel, change: Callable[[Assign], Sequence[Statement]]) -> Kernel:
    return with_statements(kernel, lambda each: change(each) if isinstance(each, Assign) else [each])


def with_expressions(kernel: Kernel, after: Callable[[Expr], Expr]) -> Kernel:
    """Gives `after` every node of a kernel, children first."""
    rewrite = rewriter(after=lambda node, rebuilt: after(rebuilt))
    return with_statements(kernel, lambda statement: [with_operands(statement, rewrite)])
