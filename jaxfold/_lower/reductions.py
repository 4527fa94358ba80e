"""Reductions and dots inside a body."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import cast, eq, op, select
from jaxfold._ir.nodes import INDEX, NARROW, Const, Expr, Index, Map, is_complex, is_float
from jaxfold._ir.rounding import narrowed
from jaxfold._jaxpr.equations import allows_tf32, is_matrix_product
from jaxfold._lower import elementwise
from jaxfold._lower.builder import Builder
from jaxfold._lower.shapes import inserted, without
from jaxfold._lower.values import Value
from jaxfold._types import Params

OPERATIONS = {f"reduce_{name}": name for name in ("max", "min", "and", "or", "xor")}
OPERATIONS |= {"reduce_sum": "add", "reduce_prod": "mul"}
_MOST_UNROLLED = 4


def over(name: str, extents: Sequence[int], term: Callable[[Index], Expr], dtype: str, builder: Builder) -> Expr:
    """Reduces `term(index)` over all indices below `extents`."""
    length = math.prod(extents)
    ordered = name in ("add", "mul") and length in builder.rounding.ordered and (is_float(dtype) or is_complex(dtype))
    if length <= min(builder.limits.unroll, _MOST_UNROLLED) or (is_complex(dtype) and name == "mul"):
        indices = itertools.product(*([Const(n, INDEX) for n in range(extent)] for extent in extents))
        terms = [term(index) for index in indices] or [algebra.neutral(name, dtype)]
        return functools.reduce(functools.partial(elementwise.apply, name), terms)
    axes = tuple(algebra.new_axis(extent) for extent in extents)
    result = term(axes)
    for axis in reversed(axes):
        result = algebra.reduce(name, axis, result, ordered=ordered)
    return result


def _working(dtype: str) -> str:
    return "float32" if dtype in NARROW else dtype


def reduction(name: str, x: Value, dims: Sequence[int], index: Index, builder: Builder) -> Expr:
    def term(inner: Index) -> Expr:
        return cast(x.at(inserted(index, dict(zip(sorted(dims), inner)))), _working(x.dtype))

    return cast(over(name, [x.shape[dim] for dim in sorted(dims)], term, _working(x.dtype), builder), x.dtype)


def position_of(best: Value, x: Value, dim: int, index: Index, builder: Builder) -> Expr:
    """The first position along `dim` that holds `best`, the maximum or minimum, or else a NaN."""

    def candidate(inner: Index) -> Expr:
        element = x.at(inserted(index, {dim: inner[0]}))
        return select(op("or", eq(element, best.at(index)), op("ne", element, element)), inner[0], x.shape[dim] - 1)

    return over("min", [x.shape[dim]], candidate, INDEX, builder)


def _factor(matrix: Value, builder: Builder) -> Value:
    """A computed matrix is stored as it is shaped, once for all the products that read it."""
    is_taken_narrow = builder.limits.tensor_cores and narrowed(matrix.tile) is not matrix.tile
    return matrix if is_taken_narrow else builder.kept(matrix, least_cost=1)


def dot(left: Value, right: Value, params: Params, dtype: str, index: Index, builder: Builder) -> Expr:
    (left_sum, right_sum), (left_batch, right_batch) = params["dimension_numbers"]
    batch, free = index[: len(left_batch)], index[len(left_batch) :]
    left_count = len(without(left.shape, [*left_sum, *left_batch]))
    may_round = builder.limits.tensor_cores and _working(dtype) == "float32" and allows_tf32(params)

    if is_matrix_product([left.shape, right.shape], params):
        left, right = _factor(left, builder), _factor(right, builder)

    def term(inner: Index) -> Expr:
        a = left.at(inserted(free[:left_count], dict(zip([*left_batch, *left_sum], (*batch, *inner)))))
        b = right.at(inserted(free[left_count:], dict(zip([*right_batch, *right_sum], (*batch, *inner)))))
        factors = cast(a, _working(dtype)), cast(b, _working(dtype))
        return Map("mul", factors, "float32", allows_tf32=True) if may_round else elementwise.apply("mul", *factors)

    extents = [left.shape[dim] for dim in left_sum]
    return cast(over("add", extents, term, _working(dtype), builder), dtype)
