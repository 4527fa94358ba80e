"""Short sorts, by counting the items that go before each one. That takes no branches, and is stable."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.spec import wide
from jaxfold._types import Arrays


def _in_total_order(x: jax.Array) -> jax.Array:
    """Integers that compare as `-nan < -inf < -0 < 0 < inf < nan`, if `x` holds floats."""
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return x
    x = x.astype(wide(x.dtype))
    bits = lax.bitcast_convert_type(x, f"int{8 * x.dtype.itemsize}")
    return jnp.where(bits < 0, bits ^ jnp.iinfo(bits.dtype).max, bits)


def compare(name: str, x: jax.Array, y: jax.Array) -> Arrays:
    """The comparisons that `searchsorted` makes."""
    return [getattr(lax, name)(_in_total_order(x), _in_total_order(y))]


def _sort_keys(x: jax.Array) -> list[jax.Array]:
    """For `sort`, the two zeros are equal, and so are all NaNs."""
    if jnp.iscomplexobj(x):
        return _sort_keys(x.real) + _sort_keys(x.imag)
    if not jnp.issubdtype(x.dtype, jnp.floating):
        return [x]
    key = _in_total_order(x)
    return [jnp.where(x != x, jnp.iinfo(key.dtype).max, jnp.where(x == 0, 0, key))]


def _order(keys: Arrays, axis: int, count: int) -> jax.Array:
    """The positions along `axis` of the `count` first items. Each key breaks the ties of those before it."""
    shape = (keys[0].shape[axis], *keys[0].shape)
    position = lax.broadcasted_iota("int32", shape, 0)
    goes_before = position < lax.broadcasted_iota("int32", shape, axis + 1)
    others = lambda x: jnp.expand_dims(jnp.moveaxis(x, axis, 0), axis + 1)
    for key in reversed(keys):
        goes_before = (others(key) < key[None]) | ((others(key) == key[None]) & goes_before)
    ranks = goes_before.sum(0, "int32")
    place, position = (
        lax.slice_in_dim(index, 0, count, axis=axis + 1)
        for index in (lax.broadcasted_iota("int32", shape, axis + 1), position)
    )
    return jnp.where(others(ranks) == place, position, 0).max(0)


def _taken(x: jax.Array, order: jax.Array, axis: int) -> jax.Array:
    return jnp.take_along_axis(x, order.astype("uint32"), axis, mode="promise_in_bounds")


def sort(*operands: jax.Array, dimension: int, num_keys: int, **_: object) -> Arrays:
    keys = [key for operand in operands[:num_keys] for key in _sort_keys(operand)]
    order = _order(keys, dimension, operands[0].shape[dimension])
    return [_taken(operand, order, dimension) for operand in operands]


def top_k(x: jax.Array, *, k: int, axis: int, **_: object) -> Arrays:
    order = _order([~_in_total_order(x)], axis, k)
    return [_taken(x, order, axis), order]
