"""Cuts statements at the seams of concatenated and padded arrays.

Across a seam, each point computes all the pieces at clamped indices and picks one. Between seams it computes just its
own, from neighbouring elements.
"""

import itertools
import math
from collections.abc import Sequence

from jaxfold._cpu.costs import SHUFFLED_ROW, machine_for
from jaxfold._ir.algebra import FALSE, TRUE, add, is_op, new_axis, stride
from jaxfold._ir.nodes import INDEX, Assign, Axis, Const, Expr, Kernel, Map, Statement, nodes, reduces
from jaxfold._ir.rewrite import rewriter, substitution, with_assignments, with_stores

_MOST_PIECES = 12
_SHORT_ROW = 7  # Elements.


def cut_at_seams(kernel: Kernel) -> Kernel:
    width = machine_for(kernel).width
    return with_assignments(kernel, lambda statement: _pieces(statement, width))


def _pieces(statement: Assign, width: int) -> Sequence[Statement]:
    if any(store.mode != "set" for store in statement.stores):
        return [statement]
    roots = statement.expressions
    tests = [node for node in nodes(roots) if is_op(node, "lt") or is_op(node, "le")]
    store = statement.stores[0]
    is_innermost = lambda axis: stride(store.buffer, store.index, axis) == 1
    for axis in sorted((axis for axis in statement.axes if axis.count is None), key=is_innermost, reverse=True):
        seams = {seam for test in tests if test.axes == (axis,) and 0 < (seam := _seam(test)) < axis.extent}
        # A shift by a few places leaves pieces that fill no vector, but spares the rest of the row its gathers.
        # A short row that is unrolled has none anyway, as it is shuffled.
        is_shifted = is_innermost(axis) and axis.extent > (_SHORT_ROW if reduces(roots) else SHUFFLED_ROW * width)
        if seams and (min(seams) >= width or is_shifted) and len(seams) < _MOST_PIECES:
            # The first piece ends with a whole vector if it can, since what follows it in a local array is no padding.
            # Otherwise the next does, if that aligns a long one after it.
            aligned = min(seams) // width * width or width * (axis.extent > SHUFFLED_ROW * width)
            edges = sorted({0, aligned, *seams, axis.extent})
            return [between(statement, axis, *pair) for pair in itertools.pairwise(edges)]
    return [statement]


def _shift(expr: Expr) -> int | None:
    """`n`, if the index is an axis plus `n`."""
    if (is_op(expr, "add") or is_op(expr, "sub")) and isinstance(number := expr.children[1], Const):
        inner = _shift(expr.children[0])
        return None if inner is None else inner + number.value * (1 if is_op(expr, "add") else -1)
    return 0 if isinstance(expr, Axis) else None


def _seam(test: Expr) -> int:
    """The first point at which a comparison of an axis with a constant changes its answer; 0 for any other."""
    for side, (index, limit) in enumerate([test.children, test.children[::-1]]):
        if isinstance(limit, Const) and (shift := _shift(index)) is not None:
            return limit.value - shift + (is_op(test, "le") != side)
    return 0


def between(statement: Assign, axis: Axis, start: int, stop: int) -> Assign:
    """The statement for a part of an axis, with the tests and clamps that are decided there."""
    part = new_axis(stop - start)
    there = substitution({axis: add(part, start)})

    def span(index: Expr) -> tuple[float, float]:
        if isinstance(index, Const):
            return index.value, index.value
        shift = _shift(index) if index.axes == (part,) else None
        return (-math.inf, math.inf) if shift is None else (shift, shift + stop - start - 1)

    def decided(node: Expr) -> Expr:
        if not (isinstance(node, Map) and node.op in ("lt", "le", "min", "max") and node.children[0].dtype == INDEX):
            return node
        first, second = node.children
        (low, high), (least, most) = span(first), span(second)
        if node.op in ("min", "max"):
            ordered = (first, second) if high <= least else (second, first) if most <= low else (node, node)
            return ordered[node.op == "max"]
        strict = node.op == "lt"
        return TRUE if high + strict <= least else FALSE if low + strict > most else node

    return with_stores(with_stores(statement, there), rewriter(after=lambda _, node: decided(node)))
