"""A stable sort by just the bytes that the keys need.

On a GPU, XLA gives a sort of one key and one value to CUB's radix sort, which makes a pass for each byte of the key's
type. So the keys get the narrowest type. Three bytes have none, and are sorted as two and then one.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._loop.dims import index_dtype

_LOW_BITS = 16
_MANY = 2**16  # With fewer keys, launches cost more than passes.


def sorted_by(keys: jax.Array, highest: int, values: jax.Array | None = None) -> tuple[jax.Array, jax.Array]:
    """Along the last dimension: the keys, which lie in `[0, highest]`, and the values, by default the positions."""
    count, high_bits = keys.shape[-1], highest.bit_length() - _LOW_BITS
    moved = lax.broadcasted_iota(index_dtype(count), keys.shape, keys.ndim - 1) if values is None else values
    if not 0 < high_bits <= 8 or count < _MANY:
        narrow, moved = lax.sort_key_val(keys.astype(np.min_scalar_type(highest)), moved)
        return narrow.astype(keys.dtype), moved
    low, high = keys.astype(jnp.uint16), keys >> _LOW_BITS
    if values is None and count << high_bits <= 2**31:  # The positions leave room for the high bits.
        low, packed = lax.sort_key_val(low, moved << high_bits | high)
        high, moved = packed & (1 << high_bits) - 1, packed >> high_bits
    else:
        high, (low, moved) = lax.sort_key_val(low, high.astype(jnp.uint16))[1], lax.sort_key_val(low, moved)
    high = high.astype(jnp.uint8)
    low, (high, moved) = lax.sort_key_val(high, low)[1], lax.sort_key_val(high, moved)
    return high.astype(keys.dtype) << _LOW_BITS | low, moved
