"""Computes once for each diagonal of a tile what depends only on a difference of positions, as a relative bias does.

    each i < 128, j < 64: bias[j, i] = table[bucket(rows[i] - columns[j])]

has only 191 different values, if both positions count up by one. That is tested as the kernel runs.
"""

import dataclasses
from collections.abc import Iterator, Sequence

from jaxfold._cpu import costs
from jaxfold._cpu.locals import local_for
from jaxfold._ir.algebra import ZERO, add, both, cast, eq, is_op, op, reduce_all, sub
from jaxfold._ir.nodes import Assign, Axis, Expr, If, Kernel, Load, Reduce, Statement, Store, nodes, points, reduces
from jaxfold._ir.rewrite import rewriter, substitution, with_assignments, with_stores

_LEAST_REUSE = 4  # Points for each diagonal.
_LEAST_CYCLES = 6  # For a vector. Storing and loading the tile costs about 2.


def share_diagonals(kernel: Kernel) -> Kernel:
    width = costs.machine_for(kernel).width
    return with_assignments(kernel, lambda statement: _shared(statement, kernel.lane, width))


def _is_distance(node: Expr) -> bool:
    if not is_op(node, "sub") or node.dtype not in ("int32", "int64") or len(node.axes) != 2:
        return False
    is_large = points(node.axes) >= _LEAST_REUSE * sum(axis.extent for axis in node.axes)
    return is_large and all(len(side.axes) == 1 for side in node.children) and not reduces([node])


def _functions_of(distance: Expr, roots: Sequence[Expr]) -> list[Expr]:
    """The largest parts that vary only with it. A product stays where it is, since a sum may fuse it."""
    own = {distance}
    for node in nodes(roots):
        varying = [child for child in node.children if child.axes]
        if varying and own.issuperset(varying) and not isinstance(node, Reduce):
            own.add(node)
    is_part = lambda node: node in own and not is_op(node, "mul")
    return list(filter(is_part, nodes(roots, until=is_part)))


def _shared(statement: Assign, lane: Axis | None, width: int) -> Sequence[Statement]:
    before: list[Statement] = []
    for distance in filter(_is_distance, nodes(statement.expressions)):
        parts = _functions_of(distance, statement.expressions)
        costly = (part for part in parts if costs.evaluation([part], distance.axes[0], width) >= _LEAST_CYCLES)
        tiles = {part: local_for(part, lane, width) for part in costly if not reduces([part])}
        before += (each for part, tile in tiles.items() for each in _filled(tile, part, distance, width))
        statement = with_stores(statement, rewriter(dict[Expr, Expr](tiles.items()).get))
    return [*before, statement]


def _filled(tile: Load, part: Expr, distance: Expr, width: int) -> Iterator[Statement]:
    (row,), (column,) = (side.axes for side in distance.children)
    first = substitution({row: ZERO, column: ZERO})
    tests = (eq(side, add(first(side), cast(side.axes[0], side.dtype))) for side in distance.children)
    counts_up = both(*(reduce_all("and", test.axes, test) for test in tests))
    diagonal, last = Axis(row.extent + column.extent - 1), column.extent - 1
    along = rewriter({distance: add(first(distance), cast(sub(diagonal, last), distance.dtype))}.get)(part)
    flag, table = local_for(counts_up, None, width), local_for(along, None, width)
    plain = Store(tile.buffer, tile.index, part)
    looked_up = dataclasses.replace(plain, value=Load(table.buffer, (add(sub(row, column), last),)))
    yield Assign((Store(flag.buffer, (), counts_up),))
    yield If(flag, [Assign((Store(table.buffer, table.index, along),)), Assign((looked_up,))])
    yield If(op("not", flag), [Assign((plain,))], is_rare=True)
