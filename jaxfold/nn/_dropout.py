"""Attention's dropout: one entry of Flax's mask at a time, and a softmax that leaves some of its values out."""

import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.random import threefry2x32_p
from jax.typing import ArrayLike

from jaxfold._types import Shape, Tree
from jaxfold.nn._arrays import at_least_float32


class Dropout:
    """`jax.random.bernoulli(key, 1 - rate, shape)`, never stored. Each entry is a hash of its row-major index."""

    def __init__(self, rate: ArrayLike, key: object, shape: Shape) -> None:
        chance = jnp.asarray(1.0 - rate)
        self._chance, self._shape, self._key = chance.astype(at_least_float32(chance)), shape, _threefry_words(key)
        self.gain = 1 / jnp.where(self._chance > 0, self._chance, 1)
        self._is_partitionable = jax.config.values["jax_threefry_partitionable"]
        if not self._is_partitionable and math.prod(shape) * self._chance.dtype.itemsize // 4 >= 2**32 - 1:
            raise ValueError(f"a dropout mask of shape {shape} is too large without jax_threefry_partitionable; set it")

    def row(self, number: ArrayLike) -> Callable[[jax.Array], jax.Array]:
        """Whether each column is kept, in the row with this row-major number."""
        first_high, first_low = _wide_product(*(jnp.asarray(n).astype(np.uint32) for n in (number, self._shape[-1])))

        def keeps(column: jax.Array) -> jax.Array:
            low = first_low + column.astype(np.uint32)
            high = first_high + (low < first_low)
            return (self._uniform(high, low) if self._is_partitionable else self._paired_uniform(low)) < self._chance

        return keeps

    def _uniform(self, high: jax.Array, low: jax.Array) -> jax.Array:
        first, second = threefry2x32_p.bind(*self._key, high, low)
        return _fraction64(first, second) if self._chance.dtype == np.float64 else _fraction32(first ^ second)

    def _paired_uniform(self, index: jax.Array) -> jax.Array:
        """JAX's older order, in which each word of the first half is hashed together with one of the second."""
        size = math.prod(self._shape)
        if self._chance.dtype == np.float64:
            return _fraction64(*threefry2x32_p.bind(*self._key, index, index + np.uint32(size)))
        half = np.uint32(-(-size // 2))
        early = jnp.where(index < half, index, index - half)
        first, second = threefry2x32_p.bind(
            *self._key, early, jnp.where(early + half < np.uint32(size), early + half, 0)
        )
        return _fraction32(jnp.where(index < half, first, second))


def _threefry_words(key: Tree) -> list[jax.Array]:
    """A key of another kind seeds a threefry one, since only that hashes single indices."""
    try:
        typed = key if jnp.issubdtype(jax.typeof(key).dtype, jax.dtypes.prng_key) else jax.random.wrap_key_data(key)
    except (TypeError, ValueError):
        typed = None
    if not isinstance(typed, jax.Array) or typed.shape:
        raise TypeError(f"dropout_rng must be one key from jax.random.key while dropout is on, got {key!r}")
    is_threefry = jax.random.key_impl(typed) == "threefry2x32"
    return list(jax.random.key_data(typed) if is_threefry else jax.random.bits(typed, (2,), np.uint32))


def _wide_product(a: jax.Array, b: jax.Array) -> tuple[jax.Array, jax.Array]:
    """The high and the low word of a product of two uint32, by halves, as JAX may have no 64-bit integers."""
    (a1, a0), (b1, b0) = ((word >> 16, word & 0xFFFF) for word in (a, b))
    middle = a1 * b0 + (a0 * b0 >> 16)
    return a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16), a * b


def _fraction32(word: jax.Array) -> jax.Array:
    return (word >> 9).astype(np.int32).astype(np.float32) * 2.0**-23


def _fraction64(high: jax.Array, low: jax.Array) -> jax.Array:
    return high.astype(np.float64) * 2.0**-32 + (low >> 12).astype(np.float64) * 2.0**-52
