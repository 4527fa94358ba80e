"""Floats with an exponent of their own, for products that leave the range of a float only when they are regrouped.

Exponents are integers, so to a derivative every rescaling is an exact, constant factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def exponent_of(x: jax.Array) -> jax.Array:
    """`floor(log2(abs(x)))`, of the larger part if complex. Zero is below all normal floats, inf and NaN above."""
    if jnp.iscomplexobj(x):
        return lax.max(exponent_of(x.real), exponent_of(x.imag))
    info, integer = _format(x)
    bits = lax.shift_right_logical(lax.bitcast_convert_type(x.astype(info.dtype), integer), integer(info.nmant))
    return lax.sub(lax.bitwise_and(bits.astype(np.int32), np.int32(2 * info.maxexp - 1)), np.int32(info.maxexp - 1))


def shifted(x: jax.Array, exponent: jax.Array, factors: int = 3) -> jax.Array:
    """`x * 2**exponent`, as far as so many normal floats can make that power. Three take any float out of range."""
    info, integer = _format(x)
    parts = [x.real, x.imag] if jnp.iscomplexobj(x) else [x.astype(info.dtype)]
    for _ in range(factors):
        step = _within(exponent, -info.minexp)
        bits = lax.shift_left(lax.add(step, np.int32(info.maxexp - 1)).astype(integer), integer(info.nmant))
        power = lax.bitcast_convert_type(bits, info.dtype)
        parts, exponent = [lax.mul(part, power) for part in parts], lax.sub(exponent, step)
    return lax.complex(*parts) if jnp.iscomplexobj(x) else parts[0].astype(x.dtype)


def saturated(exponent: jax.Array) -> jax.Array:
    """An exponent that can be added to another without wrapping round."""
    return _within(exponent, 2**29)


def _within(exponent: jax.Array, limit: int) -> jax.Array:
    return lax.clamp(np.int32(-limit), exponent, np.int32(limit))


def _format(x: jax.Array) -> tuple[np.finfo, type[np.signedinteger]]:
    """The float in which the parts of `x` are scaled, and the integer that holds its bits."""
    return (np.finfo(np.float64), np.int64) if jnp.finfo(x.dtype).bits == 64 else (np.finfo(np.float32), np.int32)


def _reach(x: jax.Array) -> int:
    """The largest exponent that a factor is given. The last quarter of the range is room for its tangent."""
    return _format(x)[0].maxexp * 3 // 4


def _shifted_product(a: jax.Array, b: jax.Array, exponent: jax.Array) -> jax.Array:
    """`a * b * 2**exponent`. `b` takes all of the power that it can, so `a`'s cotangent is in range on the way."""
    own = exponent_of(b)
    taken = _within(_within(own + exponent, _reach(b)) - own, -_format(b)[0].minexp)
    return shifted(a * shifted(b, taken, 1), exponent - taken, 1)


def _symmetric_product(a: jax.Array, b: jax.Array, exponent: jax.Array) -> jax.Array:
    """The same, with both cotangents in range on the way. A custom rule would be simpler, but prevent peeling."""
    first, second = exponent_of(a), exponent_of(b)
    swaps = (first < second) == (exponent > 0)  # The smaller factor is raised, or the larger lowered.
    a, b = lax.select(swaps, b, a), lax.select(swaps, a, b)
    # If both are small, `b`'s derivative comes from a term of its own, whose value is 0.
    is_small, fixed = (exponent > 0) & (lax.max(first, second) < 0), lax.stop_gradient(b)
    change = _shifted_product(jnp.where(is_small, b - fixed, 0), jnp.where(is_small, a, 1), exponent)
    return _shifted_product(a, lax.select(is_small, fixed, b), exponent) + change


class Product(NamedTuple):
    """`zeros * rest * 2**exponent`, which never overflows or underflows.

    While the product is well inside the range of a float, `rest` is that product and the exponent is 0. So derivatives
    have the range that they have in plain code, which a mantissa near 1 would lose.
    """

    rest: jax.Array
    exponent: jax.Array
    zeros: jax.Array  # The product of the factors that are 0. Apart from the rest, they hide nothing of its size.
    is_flat: jax.Array  # Whether there are two of them, so that the gradient is 0 too.

    @staticmethod
    def of(x: jax.Array) -> "Product":
        is_zero = x == 0
        return Product(
            jnp.where(is_zero, 1, x), jnp.zeros(x.shape, np.int32), jnp.where(is_zero, x, 1), jnp.zeros(x.shape, bool)
        )

    def unit(self) -> "Product":
        return Product.of(jnp.ones(self.rest.shape, self.rest.dtype))

    def times(self, other: "Product", *, symmetric: bool = False) -> "Product":
        """`symmetric` costs more, and keeps the gradient in `self` where the product underflows."""
        first, second = exponent_of(self.rest), exponent_of(other.rest)
        own, is_finite = first + second, lax.max(first, second) < _format(self.rest)[0].maxexp
        whole = own + (self.exponent + other.exponent)
        kept = lax.select(is_finite, _within(whole, _reach(self.rest)), own)
        rest = (_symmetric_product if symmetric else _shifted_product)(other.rest, self.rest, kept - own)
        is_flat = self.is_flat | other.is_flat | ((self.zeros == 0) & (other.zeros == 0))
        return Product(rest, saturated(whole - kept), self.zeros * other.zeros, is_flat)

    def applied(self, x: jax.Array | None = None) -> jax.Array:
        """The product as a float, or `x` times it."""
        highest = _format(self.rest)[0].maxexp
        own = exponent_of(self.rest)
        # Neither a real inf nor a gradient of 0 may meet a power of 2 that has become 0 or inf.
        is_moot = (own == highest) | (self.is_flat & (own + self.exponent >= highest))
        # The exponent is 0 unless `rest` is far from 1 on the same side, so no partial result is further out.
        return shifted(self.zeros if x is None else self.zeros * x, jnp.where(is_moot, 0, self.exponent), 2) * self.rest
