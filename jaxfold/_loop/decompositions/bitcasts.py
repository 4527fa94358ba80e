"""Bitcasts that change the width, as shifts. The pieces of a word lie along a last dimension, the lowest first."""

import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.dtypes import itemsize_bits
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.decompositions import Decomposition
from jaxfold._types import DType


def of_bitcast(eqn: JaxprEqn) -> Decomposition | None:
    """None for other primitives, for what is one instruction, and for floats of less than a byte."""
    if eqn.primitive is not lax.bitcast_convert_type_p:
        return None
    before, after = aval_of(eqn.invars[0]).dtype, eqn.params["new_dtype"]
    if itemsize_bits(before) == itemsize_bits(after) >= 8:
        return None
    if any(itemsize_bits(dtype) < 8 and not jnp.issubdtype(dtype, jnp.integer) for dtype in (before, after)):
        return None
    return lambda x: [_regrouped(x, after)]


def _regrouped(x: jax.Array, dtype: DType) -> jax.Array:
    before, after = itemsize_bits(x.dtype), itemsize_bits(dtype)
    word = jnp.dtype(f"uint{max(before, after, 8)}")
    bits = _same_bits(x, jnp.dtype(f"uint{before}")).astype(word)
    if before > after:
        bits = bits[..., None] >> lax.broadcasted_iota(word, (*x.shape, before // after), x.ndim) * after
    elif before < after:
        pieces = (piece << number * before for number, piece in enumerate(jnp.unstack(bits, axis=-1)))
        bits = functools.reduce(lax.bitwise_or, pieces)
    return _same_bits(bits.astype(f"uint{after}"), dtype)


def _same_bits(x: jax.Array, dtype: DType) -> jax.Array:
    """In a type of the same width. A cast of integers does that too, and serves those of 4 bits."""
    are_integers = all(jnp.issubdtype(each, jnp.integer) for each in (x.dtype, dtype))
    return x.astype(dtype) if are_integers else lax.bitcast_convert_type(x, dtype)
