"""Brings the positions that have equal keys next to each other."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import index_dtype
from jaxfold._types import Arrays


class Runs(NamedTuple):
    """Each array has the shape of the keys, and is in their sorted order."""

    keys: Arrays
    positions: jax.Array  # 0, 1, 2 and so on.
    order: jax.Array  # Where each was before. Equal keys keep their order.
    starts: jax.Array  # Whether it is the first of its run.


def sorted_into_runs(keys: Arrays) -> Runs:
    """Sorts along the last dimension, by the first of `keys`, then by the next."""
    shape = keys[0].shape
    positions = lax.broadcasted_iota(index_dtype(shape[-1]), shape, len(shape) - 1)
    *ascending, order = lax.sort([*keys, positions], num_keys=len(keys), is_stable=True)
    changes = (key != jnp.roll(key, 1, -1) for key in ascending)
    return Runs(ascending, positions, order, functools.reduce(jnp.logical_or, changes, positions == 0))
