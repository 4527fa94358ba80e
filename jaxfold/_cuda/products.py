"""Chooses the contractions that tensor cores compute, and rewrites them into the form that those take.

A kernel uses them if it has a contraction of two float16 or two bfloat16 factors, or a dot that allows TF32. Its other
contractions follow where the kernel's `Rounding` allows. Sums are always float32.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jaxfold._cuda.factors import Factor, Factors
from jaxfold._cuda.survey import Survey
from jaxfold._ir.algebra import TRUE, Contraction, as_contraction, both, cast, is_op, select
from jaxfold._ir.nodes import Assign, Axis, Const, Expr, Kernel, Load, Map, Reduce, Statement, nodes, points
from jaxfold._ir.rewrite import rewriter, with_assignments, with_stores
from jaxfold._ir.rounding import TF32, allowed_type, narrowed, rounded, rounded_type

FRAGMENT = 16  # Tensor cores read squares of this size.
LEAST_EXTENT = 8
_MOST_FACTOR_ELEMENTS = 32 << 10


class Product(NamedTuple):
    """The sum of `left * right` where `mask` holds. Only `left` and `mask` have rows, and only `right` has columns."""

    left: Expr
    right: Load  # Of a `Factor`.
    mask: Expr
    left_mask: Expr  # Where `left` is not replaced by zero. That is at most where `mask` holds.
    rows: Axis
    columns: Axis
    summed: Axis
    precision: str

    @property
    def stored_left(self) -> Load | None:
        """The left factor, if it is read from a `Factor` just as the right one is."""
        load = narrowed(self.left)
        if not isinstance(load, Load) or not isinstance(load.buffer, Factor):
            return None
        fits = load.dtype == self.right.dtype and (self.precision != TF32 or load.index[-1] is self.summed)
        return load if fits and set(load.index[-2:]) == {self.rows, self.summed} else None


def as_product(node: Expr, lane: Axis | None) -> Product | None:
    """`rewritten` marks a contraction by giving it a precision."""
    if not isinstance(node, Reduce) or node.precision is None or not (contraction := as_contraction(node)):
        return None
    left, right, mask = contraction
    rows, columns, load = _main(contraction.rows, lane), _main(contraction.columns, lane), narrowed(right)
    assert rows and columns and isinstance(load, Load)
    left_mask = mask or TRUE
    if is_op(inner := narrowed(left), "select") and inner.children[2] is Const(0, inner.dtype):
        left, left_mask = cast(inner.children[1], left.dtype), both(mask, inner.children[0])
    return Product(left, load, mask or TRUE, left_mask, rows, columns, node.axis, node.precision)


def summed(node: Reduce, factors: Contraction, precision: str | None) -> Reduce:
    """`node` with other factors."""
    product = Map("mul", factors[:2], node.dtype, allows_tf32=precision == TF32)
    return Reduce("add", node.axis, select(factors.mask, product, 0), precision, node.ordered)


def padded(extent: int) -> int:
    return -(-extent // FRAGMENT) * FRAGMENT


def uses_tensor_cores(kernel: Kernel) -> bool:
    return any(isinstance(node, Reduce) and node.precision for node in nodes(kernel.expressions))


def _main(axes: Sequence[Axis], lane: Axis | None) -> Axis | None:
    """The one of a factor's own axes that the tensor cores take."""
    return max((a for a in axes if a.extent >= LEAST_EXTENT), key=lambda a: (a is lane, a.extent), default=None)


class Choice(NamedTuple):
    factors: Contraction
    rows: Axis
    columns: Axis
    precision: str | None = None

    @property
    def elements(self) -> int:
        return points(self.factors.left.axes) + points(self.factors.right.axes)


def _sides(node: Expr, lane: Axis | None, is_rows: Callable[[Axis], bool] = lambda _: False) -> Choice | None:
    """The contraction with its factors in order, if its shapes suit tensor cores."""
    if not isinstance(node, Reduce) or node.dtype != "float32" or not (contraction := as_contraction(node)):
        return None

    def rank(order: Contraction) -> tuple[int, ...]:
        """Warps share out the rows, so those are many. The left factor, which may stay in registers, is computed."""
        rows = _main(order.rows, lane)
        length = (-rows.extent, not is_rows(rows)) if rows else (0, True)
        is_masked_across = order.mask is not None and any(axis in order.mask.axes for axis in order.columns)
        return (
            lane not in order.left.axes,
            is_masked_across,
            *length,
            narrowed(order.left) is not order.left,
            order.left.depth,
        )

    left, right, mask = product = min([contraction, contraction.swapped], key=rank)
    rows, columns = _main(product.rows, lane), _main(product.columns, lane)
    if not rows or not columns or node.axis.extent < LEAST_EXTENT:
        return None
    if any(node.axis not in factor.axes for factor in (left, right)) or (mask and columns in mask.axes):
        return None
    # An ordered sum is on tensor cores in all the kernels of a derivative or in none, whatever their tiles.
    return Choice(product, rows, columns) if node.ordered or points(right.axes) <= _MOST_FACTOR_ELEMENTS else None


def choose(kernel: Kernel) -> dict[Reduce, Choice]:
    found, survey = [node for node in nodes(kernel.expressions) if isinstance(node, Reduce)], Survey(kernel)
    sides = {node: choice for node in found if (choice := _sides(node, kernel.lane))}
    if not any(map(allowed_type, sides)):
        return {}
    # Where rows and columns are equally many, the products that had no such choice decide.
    taken = {survey.family(choice.rows) for choice in sides.values() if choice.rows.extent > choice.columns.extent}
    taken -= {survey.family(axis) for node in sides for axis in node.children[0].axes if axis not in node.axes}
    sides = {
        node: _sides(node, kernel.lane, lambda axis: survey.family(axis) in taken) or old for node, old in sides.items()
    }
    nested = set(nodes(node.body for node in found))
    chosen = {}
    for node, choice in sides.items():
        precision, mask = allowed_type(node), choice.factors.mask
        if precision in (None, TF32) and kernel.rounding.narrows:
            precision = rounded_type(choice.factors[:2], survey.stores) or precision
        # `tensor_cores.rows_kept_apart` repeats a whole statement, so it cannot serve a product inside a reduction.
        if precision and not (node in nested and mask and choice.rows in mask.axes):
            chosen[node] = choice._replace(precision=precision)
    return chosen


def rewritten(kernel: Kernel, chosen: Mapping[Reduce, Choice]) -> Kernel:
    factors = Factors(Survey(kernel))

    def change(statement: Assign) -> list[Statement]:
        copies: list[Statement] = []

        def replace(old: Expr, node: Expr) -> Expr:
            if not isinstance(node, Reduce) or not isinstance(old, Reduce) or old not in chosen:
                return _rounded_alike(node)
            (left, right, mask), rows, columns, precision = chosen[old]
            left, right, mask = rewrite(left), rewrite(right), mask and rewrite(mask)
            assert precision is not None
            right = factors.stored(right, node.axis, columns, precision, copies)
            if factors.is_data(left):
                left = factors.stored(left, node.axis, rows, precision, copies)
            return summed(node, Contraction(left, right, mask), precision)

        rewrite = rewriter(after=replace)
        changed = with_stores(statement, rewrite)
        return [*copies, changed if changed.stores != statement.stores else statement]

    kernel = with_assignments(kernel, change)
    if not chosen:
        return kernel
    limits = dataclasses.replace(kernel.limits, shared_bytes=kernel.limits.factor_bytes)
    return dataclasses.replace(factors.with_twins(kernel), limits=limits)


def _rounded_alike(node: Expr) -> Expr:
    """The fourth rule of `rounding.py`, for a sum that stays off the tensor cores."""
    if not isinstance(node, Reduce) or not node.ordered or node.axis.extent < LEAST_EXTENT:
        return node
    if not (contraction := as_contraction(node)) or allowed_type(node) != TF32:
        return node
    left, right, mask = contraction
    return summed(node, Contraction(rounded(left, TF32), rounded(right, TF32), mask), None)
