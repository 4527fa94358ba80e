"""Attention's `segment_ids`."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold import reducers, segment_reduce
from jaxfold._types import Implementation, Shape, Tree
from jaxfold.nn._arrays import as_array, batch_shaped


def checked_ids(segment_ids: Tree, batch: Shape, queries: int, keys: int) -> tuple[jax.Array, jax.Array]:
    """Those of the queries and those of the keys. `batch` is empty if the queries have no batch dimension."""
    is_pair = (
        isinstance(segment_ids, tuple | list)
        and len(segment_ids) == 2
        and (isinstance(segment_ids, tuple) or as_array("segment_ids", segment_ids[0]).ndim > len(batch))
    )
    if not is_pair and queries != keys:
        raise ValueError(
            f"segment_ids must be a pair, for the {queries} queries and for the {keys} keys; got one array"
        )
    of_queries, of_keys = (
        _ids(batch_shaped("segment_ids", ids, batch, 1), (*(batch or (1,)), count))
        for ids, count in zip(segment_ids if is_pair else [segment_ids] * 2, (queries, keys))
    )
    if of_queries.dtype != of_keys.dtype:
        raise TypeError(f"both segment_ids must have one dtype, got {of_queries.dtype} and {of_keys.dtype}; cast one")
    return of_queries, of_keys


def _ids(value: object, shape: Shape) -> jax.Array:
    ids = as_array("segment_ids", value)
    if not jnp.issubdtype(ids.dtype, jnp.integer):
        raise TypeError(f"segment_ids must have an integer dtype, got {ids.dtype}")
    if ids.shape != shape:
        raise ValueError(f"segment_ids must have shape {shape}, got {ids.shape}")
    if isinstance(value, np.ndarray) and (value.astype(ids.dtype) != value).any():
        raise ValueError(f"segment_ids must fit {ids.dtype}, or two could become one; renumber them, or enable x64")
    return ids


def spans(of_queries: jax.Array, of_keys: jax.Array, implementation: Implementation) -> list[jax.Array]:
    """For each query of one sequence, a start and a stop between which lie all the keys with its id.

    Ids are hashed, so they may be any numbers in any order. Two that collide only share a wider span.
    """
    buckets = 2 * of_keys.shape[0] + 1
    bucket = lambda ids: ids.astype(np.uint32) % jnp.asarray(buckets, np.uint32)
    ends, positions = (reducers.min, reducers.max), jnp.arange(of_keys.shape[0])
    first, last = segment_reduce(ends, positions, bucket(of_keys), buckets, implementation=implementation)
    return [first[bucket(of_queries)], last[bucket(of_queries)] + 1]
