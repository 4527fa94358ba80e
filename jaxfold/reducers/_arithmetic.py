"""Sums, products, counts, moments and linear recurrences."""

from typing import Generic, NamedTuple, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold import Reducer
from jaxfold._types import Arrays, Tree
from jaxfold.reducers._checks import pair, real
from jaxfold.reducers._elements import inexact, leafwise, widened, zeros
from jaxfold.reducers._scaled import Gain, ScaledProduct


class _Sum(NamedTuple):
    """Kahan's compensated sum."""

    total: jax.Array
    error: jax.Array | None  # What rounding has dropped from `total`; None for integers.

    @staticmethod
    def of(x: jax.Array) -> "_Sum":
        return _Sum(x, jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.inexact) else None)

    def value(self) -> jax.Array:
        return self.total if self.error is None else self.total + self.error

    def parts(self) -> tuple[jax.Array, jax.Array]:
        """The total and the error of a sum of floats."""
        assert self.error is not None
        return self.total, self.error

    def plus(self, other: "_Sum") -> "_Sum":
        if self.error is None or other.error is None:
            return _Sum(self.total + other.total, None)
        return _rounded_sum(self.total, other.total + (self.error + other.error))


def _rounded_sum(a: jax.Array, b: jax.Array) -> _Sum:
    total = a + b
    error = lax.stop_gradient(b - (total - a))
    return _Sum(total, jnp.where(jnp.isfinite(error), error, 0))


sum = leafwise(
    _Sum, _Sum.plus, zeros, lambda x: _Sum.of(widened(x)), _Sum.value, share=lambda part, total: _Sum.of(part.value())
)
"""The sum, which does not drift. 0 when empty."""


Number = TypeVar("Number", jax.Array, ScaledProduct)


class _Value(NamedTuple, Generic[Number]):
    value: Number


def _lift_product(x: jax.Array) -> _Value[ScaledProduct] | _Value[jax.Array]:
    return _Value(ScaledProduct.of(inexact(x))) if jnp.issubdtype(x.dtype, jnp.inexact) else _Value(widened(x))


# Sound in any grouping: integers wrap round, and no `ScaledProduct` leaves its range.
prod = leafwise(
    _Value,
    lambda a, b: _Value(a.value.times(b.value) if isinstance(a.value, ScaledProduct) else a.value * b.value),
    lambda state: _Value._make([state.value.unit() if isinstance(state.value, ScaledProduct) else 1]),
    _lift_product,
    lambda state: state.value.value() if isinstance(state.value, ScaledProduct) else state.value,
)
"""The product, which overflows or underflows only if the result does, with exact gradients at zeros. 1 when empty."""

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


def _per(amount: jax.Array, size: jax.Array) -> jax.Array:
    """`amount / size`, where an empty state has size 0 and amount 0."""
    return amount / jnp.maximum(size, 1).astype(amount.dtype)


class _Mean(NamedTuple):
    sum: _Sum
    size: jax.Array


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


_SHRINK = 2.0**-20


class _Spread(NamedTuple):
    """Sound in any grouping: no gap between halves overflows, nor `shrunk` for 2**40 elements of finite variance."""

    size: jax.Array
    half_mean: _Sum
    squares: _Sum  # Of the distances from the mean.
    shrunk: _Sum  # The same for the distances times `_SHRINK`. It stands in when `squares` overflows.


def _lift_spread(x: jax.Array, position: jax.Array) -> _Spread:
    x = inexact(real("moments", x))
    nothing = _Sum.of(jnp.zeros_like(x))
    return _Spread(jnp.ones(x.shape, int), _Sum.of(x * 0.5), nothing, nothing)


def _squares(half_distance: jax.Array, count: jax.Array, half_mean: jax.Array) -> tuple[jax.Array, jax.Array]:
    """What `count` elements at this distance from the mean add to `squares` and to `shrunk`."""
    # The rounding of a huge mean is no distance, though its square may overflow.
    # Nothing hangs on a tie here, so this takes a sign: a comparison would make derivatives store every state.
    info = jnp.finfo(half_mean.dtype)
    is_noise = jnp.signbit(abs(half_distance) - jnp.minimum(abs(half_mean), info.max) * float(info.eps) ** 1.5)
    half_distance -= lax.stop_gradient(jnp.where(is_noise, half_distance, 0))
    small = half_distance * (2 * _SHRINK)
    return half_distance * (4 * count) * half_distance, small * count * small


def _merge_spreads(a: _Spread, b: _Spread) -> _Spread:
    """Chan's merge, with the mean and the squares both compensated."""
    size, (first, first_error), (second, second_error) = a.size + b.size, a.half_mean.parts(), b.half_mean.parts()
    weight = _per(b.size.astype(first.dtype), size)
    gap, error_gap = second - first, second_error - first_error
    # An infinite mean stays infinite, where its gap to the next element would make it NaN.
    moved, moved_error = _rounded_sum(first, jnp.where(jnp.isfinite(gap), gap * weight, second)).parts()
    mean = _rounded_sum(moved, moved_error + (first_error + error_gap * weight))
    squares, shrunk = _squares(gap + error_gap, a.size.astype(gap.dtype) * weight, first)
    return _Spread(
        size,
        mean,
        a.squares.plus(_Sum(b.squares.total + squares, b.squares.error)),
        a.shrunk.plus(_Sum(b.shrunk.total + shrunk, b.shrunk.error)),
    )


def _share_spread(part: _Spread, total: _Spread) -> _Spread:
    (own, own_error), (centre, centre_error) = part.half_mean.parts(), total.half_mean.parts()
    size = part.size.astype(own.dtype)
    weight, gap = _per(size, total.size), (own - centre) + own_error
    # What rounding drops from the sum of the weighted means is the weighted sum of the gaps.
    mean = _Sum((own + own_error) * weight, lax.stop_gradient(jnp.where(jnp.isfinite(gap), gap * weight, 0)))
    squares, shrunk = _squares(gap - centre_error, size, centre)
    return _Spread(part.size, mean, _Sum.of(part.squares.value() + squares), _Sum.of(part.shrunk.value() + shrunk))


def _finish_spread(state: _Spread) -> Moments:
    usual, shrunk = (_per(squares.value(), state.size) for squares in (state.squares, state.shrunk))
    return Moments(2 * state.half_mean.value(), jnp.where(jnp.isfinite(usual), usual, shrunk * _SHRINK**-2))


moments = leafwise(_Spread, _merge_spreads, zeros, _lift_spread, _finish_spread, positional=True, share=_share_spread)
"""`(mean, variance)`, computed stably, with divisor n. Both are 0 when empty."""


def _lift_affine(element: Tree) -> tuple[jax.Array, jax.Array]:
    a, b = map(jnp.asarray, pair("affine", "(a, b)", element))
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(a.shape[::-1], b.shape[::-1])):
        raise ValueError(
            f"reducer affine needs a and b to broadcast together, but xs or the prologue gives {a.shape} and {b.shape}"
        )
    dtype, shape = jnp.result_type(a, b), jnp.broadcast_shapes(a.shape, b.shape)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)
    return jnp.broadcast_to(a.astype(dtype), shape), jnp.broadcast_to(b.astype(dtype), shape)


def _compose(first: Arrays, second: Arrays) -> tuple[jax.Array, jax.Array]:
    h = jnp.asarray(second[0] * first[1] + second[1])
    if jnp.issubdtype(h.dtype, jnp.floating):
        # This changes no bit, but a sum that is rounded at each step is not regrouped into products of several `a`.
        h = lax.reduce_precision(h, jnp.finfo(h).nexp, jnp.finfo(h).nmant)
    return second[0] * first[0], h


def _merge_affine(first: Arrays, second: Arrays, gain: Gain | None) -> tuple[jax.Array, jax.Array]:
    """Sound: `gain`, the product of the later `a`, never leaves its range, so `gain * h` does only if the loop does."""
    return _compose(first, second) if gain is None else (gain.applied(first[0]), gain.applied(first[1]) + second[1])


_gain = Reducer(
    lambda a, b: None if a is None else a.times(b),
    lambda gain: None if gain is None else gain.unit(),
    lambda state: Gain.of(state[0]) if jnp.issubdtype(state[0].dtype, jnp.inexact) else None,
)

affine = Reducer(
    _compose,
    (1, 0),
    _lift_affine,
    lambda state: state[1],
    regroup=(_gain, _merge_affine),
)
"""`h` of the recurrence `h = a * h + b` from 0, over elements `(a, b)`. The state is `(a, h)`: try `init=(1, h0)`."""
