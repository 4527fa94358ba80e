"""Sums, products, counts, moments and linear recurrences."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._frontend.reducer import Reducer
from jaxfold.reducers._elements import inexact, leafwise, pair, real, widened, zeros


class _Sum(NamedTuple):
    """Kahan's compensated sum."""

    total: Any
    error: Any  # What rounding has dropped from `total`; None for integers.

    @staticmethod
    def of(x: Any) -> "_Sum":
        return _Sum(x, jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.inexact) else None)

    def value(self) -> Any:
        return self.total if self.error is None else self.total + self.error

    def plus(self, other: "_Sum") -> "_Sum":
        if self.error is None:
            return _Sum(self.total + other.total, None)
        return _rounded_sum(self.total, other.total + (self.error + other.error))


def _rounded_sum(a: Any, b: Any) -> _Sum:
    total = a + b
    error = lax.stop_gradient(b - (total - a))
    return _Sum(total, jnp.where(jnp.isfinite(error), error, 0))


sum = leafwise(
    _Sum, _Sum.plus, zeros, lambda x: _Sum.of(widened(x)), _Sum.value, share=lambda part, total: _Sum.of(part.value())
)
"""The sum, which does not drift. 0 when empty."""


class _Value(NamedTuple):
    value: Any


prod = leafwise(
    _Value,
    lambda a, b: _Value(a.value * b.value),
    lambda state: _Value(1),
    lambda x: _Value(widened(x)),
    lambda state: state.value,
)
"""The product, with exact gradients at zeros. 1 when empty."""

# Whatever counts is positional: a count then has the dtype of positions, and an axis too long for it is an error.
count = leafwise(
    _Value,
    lambda a, b: _Value(a.value + b.value),
    zeros,
    lambda x, position: _Value(jnp.ones(x.shape, int)),
    lambda state: state.value,
    positional=True,
    share=lambda part, total: part,
)
"""How many elements there are, in the element's shape."""


def _per(amount: Any, size: Any) -> Any:
    """`amount / size`, where an empty state has size 0 and amount 0."""
    return amount / jnp.maximum(size, 1).astype(amount.dtype)


class _Mean(NamedTuple):
    sum: _Sum
    size: Any


mean = leafwise(
    _Mean,
    lambda a, b: _Mean(a.sum.plus(b.sum), a.size + b.size),
    zeros,
    lambda x, position: _Mean(_Sum.of(inexact(x)), jnp.ones(x.shape, int)),
    lambda state: _per(state.sum.value(), state.size),
    positional=True,
    share=lambda part, total: _Mean(_Sum.of(part.sum.value()), part.size),
)
"""The mean. 0 when empty."""


class Moments(NamedTuple):
    mean: jax.Array
    variance: jax.Array


class _Spread(NamedTuple):
    size: Any
    mean: _Sum
    squares: _Sum  # Of the distances from `mean`.


def _lift_spread(x: Any, position: Any) -> _Spread:
    x = inexact(real("moments", x))
    return _Spread(jnp.ones(x.shape, int), _Sum.of(x), _Sum.of(jnp.zeros_like(x)))


def _merge_spreads(a: _Spread, b: _Spread) -> _Spread:
    """Chan's merge, with the mean and the squares both compensated."""
    size, dtype = a.size + b.size, a.mean.total.dtype
    weight = _per(b.size.astype(dtype), size)
    gap, error_gap = b.mean.total - a.mean.total, b.mean.error - a.mean.error
    # An infinite mean stays infinite, where its gap to the next element would make it NaN.
    moved = _rounded_sum(a.mean.total, jnp.where(jnp.isfinite(gap), gap * weight, b.mean.total))
    mean = _rounded_sum(moved.total, moved.error + (a.mean.error + error_gap * weight))
    distance = gap + error_gap
    between = distance * (a.size.astype(dtype) * weight) * distance
    return _Spread(size, mean, a.squares.plus(_Sum(b.squares.total + between, b.squares.error)))


def _share_spread(part: _Spread, total: _Spread) -> _Spread:
    size = part.size.astype(part.mean.total.dtype)
    weight, gap = _per(size, total.size), (part.mean.total - total.mean.total) + part.mean.error
    distance = gap - total.mean.error
    # What rounding drops from the sum of the weighted means is the weighted sum of the gaps.
    mean = _Sum(part.mean.value() * weight, lax.stop_gradient(jnp.where(jnp.isfinite(gap), gap * weight, 0)))
    squares = part.squares.value() + distance * size * distance
    return _Spread(part.size, mean, _Sum.of(squares))


moments = leafwise(
    _Spread,
    _merge_spreads,
    zeros,
    _lift_spread,
    lambda state: Moments(state.mean.value(), _per(state.squares.value(), state.size)),
    positional=True,
    share=_share_spread,
)
"""`(mean, variance)`, computed stably, with divisor n. Both are 0 when empty."""


def _lift_affine(element: Any) -> tuple[Any, Any]:
    a, b = map(jnp.asarray, pair("affine", "(a, b)", element))
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(a.shape[::-1], b.shape[::-1])):
        raise ValueError(
            f"reducer affine needs a and b to broadcast together, but xs or the prologue gives {a.shape} and {b.shape}"
        )
    dtype, shape = jnp.result_type(a, b), np.broadcast_shapes(a.shape, b.shape)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)
    return jnp.broadcast_to(a.astype(dtype), shape), jnp.broadcast_to(b.astype(dtype), shape)


affine = Reducer(
    lambda first, second: (second[0] * first[0], second[0] * first[1] + second[1]),
    (1, 0),
    _lift_affine,
    lambda state: state[1],
)
"""`h` of the recurrence `h = a * h + b` from 0, over elements `(a, b)`. The state is `(a, h)`: try `init=(1, h0)`."""
