"""Finds the statements that are worth writing twice: for full tiles, where no point needs a test, and for edges."""

import itertools
from collections.abc import Collection, Iterator, Sequence

from jaxfold._cuda.survey import with_counts
from jaxfold._ir.algebra import is_op
from jaxfold._ir.nodes import (
    Assign,
    Barrier,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Load,
    Reduce,
    Statement,
    Var,
    Wait,
    nodes,
    operands,
    statements,
    stores_of,
)

_MOST_NODES = 400  # A longer stretch would take too long to compile twice.


def stretches(body: Sequence[Statement], counters: Collection[Expr]) -> Iterator[tuple[list[Statement], list[Expr]]]:
    """The body in parts, each with the counts that are usually full. Only those of `counters` are open."""
    for is_plain, group in itertools.groupby(body, _is_plain):
        stretch = list(group)
        yield stretch, _counts(stretch, counters) if is_plain else []


def _is_plain(statement: Statement) -> bool:
    """A branch has its own stretches."""
    if isinstance(statement, Wait):
        return statement.products
    if isinstance(statement, If):  # One with products is too large to copy.
        found = nodes(expr for inner in statements([statement]) for expr in operands(inner))
        return statement.is_rare and not any(isinstance(node, Reduce) and node.precision for node in found)
    return isinstance(statement, Assign | Barrier | For)


def _counts(stretch: Sequence[Statement], counters: Collection[Expr]) -> list[Expr]:
    inside = list(statements(stretch))
    found = with_counts([expr for statement in inside for expr in operands(statement)])
    if len(found) > _MOST_NODES:
        return []
    written = {store.buffer for statement in inside for store in stores_of(statement)}
    return [node for node in found if _is_count(node) and _is_known(node, counters, written)]


def _is_count(node: Expr) -> bool:
    """`min(total - number * size, size)`, as for a tile or a block."""
    if node.axes or not is_op(node, "min") or not is_op(rest := node.children[0], "sub"):
        return False
    start, size = rest.children[1], node.children[1]
    return isinstance(size, Const) and is_op(start, "mul") and start.children[1] is size


def _is_known(count: Expr, counters: Collection[Expr], written: Collection[Buffer]) -> bool:
    return not any(
        node not in counters if isinstance(node, Var) else isinstance(node, Load) and node.buffer in written
        for node in nodes([count])
    )
