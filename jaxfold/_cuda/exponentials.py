"""Folds scales into the hardware's exponential, which takes powers of 2.

A softmax's `exp(logit * scale - peak)` takes three instructions before that. With `c = log2(e)`, the form
`logit * (scale * c) - peak * c` takes one, as the last product serves a whole row. But its two terms round apart, and
at a peak of 1e10 they differ by hundreds where they should cancel. So it serves only the rows whose peak is modest.
"""

import math

import numpy as np

from jaxfold._cuda.products import uses_tensor_cores
from jaxfold._ir.algebra import is_op, le, lt, mul, neutral, op, select, sub
from jaxfold._ir.nodes import Assign, Const, Expr, Kernel, Reduce, Statement, points, reduces
from jaxfold._ir.rewrite import rewriter, set_aside, with_assignments, with_stores

MODEST = 128  # The result is then off by less than 2e-5.
_MOST_POINTS = 64  # In each thread, which may have to hold the exponents beside the logits.
_LOG2_E = math.log2(math.e)
_LARGEST = float(np.finfo(np.float32).max)
_SCALES = 2.0**-60, 2.0**60


def fold_scales(kernel: Kernel) -> Kernel:
    if not kernel.rounding.approximates or not uses_tensor_cores(kernel):
        return kernel

    def change(statement: Assign) -> list[Statement]:
        before: list[Statement] = []

        def cheaper(_: Expr, node: Expr) -> Expr:
            if isinstance(node, Reduce):
                return _scaled_last(node)
            if not _is_shifted_exp(node) or reduces([node]) or points(node.axes) > _MOST_POINTS * kernel.config.threads:
                return node
            return op("approximate_exp2", set_aside(_in_bits(*node.children[0].children), before))

        changed = with_stores(statement, rewriter(after=cheaper))
        return [*before, changed]

    return with_assignments(kernel, change)


def _is_shifted_exp(node: Expr) -> bool:
    """Of a tile less a peak for each row, or of one peak less another that is guarded."""
    if not is_op(node, "approximate_exp") or not is_op(gap := node.children[0], "sub"):
        return False
    peak = gap.children[1]
    return len(gap.axes) > max(1, len(peak.axes)) or (len(gap.axes) == 1 and _unguarded(peak) is not peak)


def _unguarded(peak: Expr) -> Expr:
    """Without the test that it is finite, which a modest one passes."""
    is_guarded = is_op(peak, "select") and peak.children[0] is le(op("abs", peak.children[1]), _LARGEST)
    return peak.children[1] if is_guarded else peak


def _scale_of(node: Expr) -> tuple[Expr, float]:
    """The node as a tile times a positive constant."""
    for tile, scale in (node.children, node.children[::-1]) if is_op(node, "mul") else ():
        if isinstance(scale, Const) and _SCALES[0] < scale.value < _SCALES[1]:
            return tile, scale.value
    return node, 1


def _in_bits(scaled: Expr, peak: Expr) -> Expr:
    (tile, scale), modest = _scale_of(scaled), _unguarded(peak)
    size, folded = op("abs", modest), op("fma", tile, scale * _LOG2_E, mul(modest, -_LOG2_E))
    if len(scaled.axes) <= 1:  # Two equal peaks must give exactly 1, or the sums would drift from block to block.
        folded = mul(sub(scaled, modest), _LOG2_E)
    # Were the two tests the same, the usual way would also work out each row's result for the other way.
    either = select(le(size, MODEST), folded, mul(sub(scaled, peak), _LOG2_E))
    return select(op("usually", lt(size, MODEST)), folded, either)


def _scaled_last(node: Reduce) -> Expr:
    """Rounding keeps the order, so the largest product is that of the largest factor."""
    mask, term, empty = None, node.body, neutral(node.op, node.dtype)
    if is_op(term, "select") and term.children[2] is empty:
        mask, term, _ = term.children
    tile, scale = _scale_of(term)
    if node.op != "max" or node.dtype != "float32" or tile is term:
        return node
    return mul(Reduce(node.op, node.axis, select(mask, tile, empty)), scale)
