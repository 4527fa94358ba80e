"""Floats with an exponent of their own, for products that leave the range of a float only when they are regrouped.

Exponents are integers, so to a derivative every rescaling is an exact, constant factor.
"""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._types import Arrays


def exponent_of(x: jax.Array) -> jax.Array:
    """`floor(log2(abs(x)))`, of the larger part if complex. Zero is below all normal floats, inf and NaN above."""
    if jnp.iscomplexobj(x):
        return lax.max(exponent_of(x.real), exponent_of(x.imag))
    info, integer = _format(x)
    bits = lax.shift_right_logical(lax.bitcast_convert_type(x.astype(info.dtype), integer), integer(info.nmant))
    return lax.sub(lax.bitwise_and(bits.astype(np.int32), np.int32(2 * info.maxexp - 1)), np.int32(info.maxexp - 1))


def shifted(x: jax.Array, exponent: jax.Array, factors: int = 3) -> jax.Array:
    """`x * 2**exponent`, as far as so many normal floats can make that power. Three take any float out of range."""
    info = _format(x)[0]
    scaled = x if jnp.iscomplexobj(x) else x.astype(info.dtype)
    for _ in range(factors):
        step = _within(exponent, -info.minexp)
        scaled, exponent = _times_power(scaled, step), lax.sub(exponent, step)
    return scaled.astype(x.dtype)


def _times_power(x: jax.Array, exponent: jax.Array) -> jax.Array:
    """`x * 2**exponent`, where that power is a normal float."""
    info, integer = _format(x)
    bits = lax.shift_left(lax.add(exponent, np.int32(info.maxexp - 1)).astype(integer), integer(info.nmant))
    power = lax.bitcast_convert_type(bits, info.dtype)
    return lax.complex(lax.mul(x.real, power), lax.mul(x.imag, power)) if jnp.iscomplexobj(x) else lax.mul(x, power)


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


class Gain(NamedTuple):
    """`zeros * rest * 2**exponent`: what a piece of an axis multiplies an earlier value by.

    While it is well inside the range of a float, `rest` is that product and the exponent is 0. So derivatives have the
    range that they have in plain code, and need no custom rule, which would prevent peeling.
    """

    rest: jax.Array
    exponent: jax.Array
    zeros: jax.Array  # The product of the factors that are 0. Apart from the rest, they hide nothing of its size.
    is_flat: jax.Array  # Whether there are two of them, so that the gradient is 0 too.

    @staticmethod
    def of(x: jax.Array) -> "Gain":
        is_zero = x == 0
        return Gain(
            jnp.where(is_zero, 1, x), jnp.zeros(x.shape, np.int32), jnp.where(is_zero, x, 1), jnp.zeros(x.shape, bool)
        )

    def unit(self) -> "Gain":
        return Gain.of(jnp.ones(self.rest.shape, self.rest.dtype))

    def times(self, other: "Gain") -> "Gain":
        first, second = exponent_of(self.rest), exponent_of(other.rest)
        own, is_finite = first + second, lax.max(first, second) < _format(self.rest)[0].maxexp
        whole = own + (self.exponent + other.exponent)
        kept = lax.select(is_finite, _within(whole, _reach(self.rest)), own)
        rest = _shifted_product(other.rest, self.rest, kept - own)
        is_flat = self.is_flat | other.is_flat | ((self.zeros == 0) & (other.zeros == 0))
        return Gain(rest, saturated(whole - kept), self.zeros * other.zeros, is_flat)

    def applied(self, x: jax.Array) -> jax.Array:
        highest = _format(self.rest)[0].maxexp
        own = exponent_of(self.rest)
        # Neither a real inf nor a gradient of 0 may meet a power of 2 that has become 0 or inf.
        is_moot = (own == highest) | (self.is_flat & (own + self.exponent >= highest))
        # The exponent is 0 unless `rest` is far from 1 on the same side, so no partial result is further out.
        return shifted(self.zeros * x, jnp.where(is_moot, 0, self.exponent), 2) * self.rest


def _split(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A mantissa near 1, and its exponent."""
    exponent = _within(exponent_of(x), -_format(x)[0].minexp)
    return _times_power(x, -exponent), exponent


@jax.custom_jvp
def _as_product(value: jax.Array, a: jax.Array, b: jax.Array, factor: jax.Array, exponent: jax.Array) -> jax.Array:
    """`value`, with the derivatives of `a * b * factor * 2**exponent` in `a` and `b`."""
    return value


@_as_product.defjvp
def _as_product_jvp(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    _, a, b, factor, exponent = primals

    def term(tangent: jax.Array, other: jax.Array) -> jax.Array:
        """As `_shifted_product`, for larger powers. A zero takes all of it, or it could meet an overflow."""
        own = exponent_of(other)
        taken = jnp.where(other == 0, exponent, _within(own + exponent, _reach(other)) - own)
        return shifted(tangent * (shifted(other, taken, 2) * factor), exponent - taken, 2)

    return _as_product(*primals), term(tangents[1], b) + term(tangents[2], a)


class ScaledProduct(NamedTuple):
    """`zeros * mantissa * 2**exponent`, which never overflows or underflows.

    The cotangent of a mantissa is about the whole result, which may be out of range where the gradient is not. So
    derivatives pass through `clamped`: the product without its zeros, held within a range that includes every factor.
    Its tangent and its cotangent then lie between the plain loop's and a factor's, so they are in range if those are.
    """

    mantissa: jax.Array
    exponent: jax.Array
    clamped: jax.Array
    reach: jax.Array  # The largest exponent, of either sign, that `clamped` may have.
    zeros: jax.Array  # As in `Gain`.
    is_flat: jax.Array

    @staticmethod
    def of(x: jax.Array) -> "ScaledProduct":
        rest, _, zeros, is_flat = Gain.of(x)
        reach = lax.clamp(np.int32(_reach(x)), abs(exponent_of(rest)), np.int32(_format(x)[0].maxexp - 1))
        return ScaledProduct(*_split(lax.stop_gradient(rest)), rest, reach, zeros, is_flat)

    def unit(self) -> "ScaledProduct":
        return ScaledProduct.of(jnp.ones(self.zeros.shape, self.zeros.dtype))

    def _clamp(self) -> tuple[jax.Array, jax.Array, jax.Array]:
        """The value of `clamped`, and the factor and the exponent that make the product of it.

        It is continuous in the product: a backward walk meets states that were rounded in other groupings.
        """
        info, mantissa = _format(self.mantissa)[0], lax.stop_gradient(self.mantissa)
        size = jnp.maximum(abs(mantissa.real), abs(mantissa.imag))
        highest = jnp.where(self.zeros == 0, 0, self.reach)  # A tangent that will meet a zero must stay finite.
        kept = lax.clamp(jnp.maximum(-self.reach, info.minexp), self.exponent, highest)
        excess = jnp.where(jnp.isfinite(size), self.exponent - kept, 0)
        half = jnp.where(kept == info.maxexp - 1, 0.5 + info.eps, 0.5)  # The last power of 2 is not a float.
        factor = jnp.where(excess == 0, 1, jnp.where(excess > 0, size * half, size)).astype(mantissa.dtype)
        return _times_power(mantissa / factor, kept), factor, excess

    def times(self, other: "ScaledProduct") -> "ScaledProduct":
        mantissa, carry = _split(lax.stop_gradient(self.mantissa * other.mantissa))
        exponent, reach = saturated(self.exponent + other.exponent + carry), lax.max(self.reach, other.reach)
        is_flat = self.is_flat | other.is_flat | ((self.zeros == 0) & (other.zeros == 0))
        result = ScaledProduct(mantissa, exponent, self.clamped, reach, self.zeros * other.zeros, is_flat)
        value, factor, excess = result._clamp()
        (_, own_factor, own_excess), (_, other_factor, other_excess) = self._clamp(), other._clamp()
        scale = own_factor * other_factor / factor, own_excess + other_excess - excess
        return result._replace(clamped=_as_product(value, self.clamped, other.clamped, *scale))

    def value(self) -> jax.Array:
        _, factor, excess = self._clamp()
        # A gradient of 0 may not meet a product that has become inf.
        excess = jnp.where(self.is_flat & (self.exponent >= _format(factor)[0].maxexp), 0, excess)
        value = shifted(lax.stop_gradient(self.zeros * self.mantissa), self.exponent, 2)
        return _as_product(value, self.zeros, self.clamped, factor, excess)
