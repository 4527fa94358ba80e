"""Causal attention over a paged cache, for prefill and decoding in one call.

The queries of one sequence read the same pages, so they are dealt into tiles that never cross a sequence's end. A
sequence with only a few queries would leave its tile nearly empty, and gets tiles of one query in a second kernel.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.typing import ArrayLike

from jaxfold import reduce
from jaxfold._types import Implementation, Shape
from jaxfold.nn import _scores
from jaxfold.nn._arrays import as_array, at_least_float32, clamped, floats, index_along, positions, vmap_over
from jaxfold.nn._weights import weighted_mean

_TILE = 64
_LONG = 1024  # Sequences with so many queries on average fill tiles of twice that size.
_FEW = 8  # A sequence with fewer queries takes them one by one.


class _Tiles(NamedTuple):
    sequences: jax.Array  # [tiles]
    rows: jax.Array  # [tiles, size], of `query`; past its end in an empty slot.
    positions: jax.Array  # [tiles, size], in the sequence; negative in an empty slot.
    slots: jax.Array  # [tokens], in row-major order; past the last for a row that is not here.


def paged_attention(
    query: object,
    key_pages: object,
    value_pages: object,
    page_table: object,
    lengths: object,
    query_starts: object = None,
    *,
    scale: ArrayLike | None = None,
    local_window_size: int | tuple[int, int] | None = None,
    score_mod: _scores.Mod | None = None,
    sinks: object = None,
    key_scale: object = None,
    value_scale: object = None,
    implementation: Implementation = None,
) -> jax.Array:
    """Causal attention of each sequence's last tokens over its cached ones, which include them.

    Rows of no sequence give 0. A query that sees a page number out of range, or a token past the table, gives NaN.

    Args:
        query: `[tokens, heads, size]`.
        key_pages: `[pages, page_size, kv_heads, size]`, where `kv_heads` divides `heads`; 8-bit types too.
        value_pages: `[pages, page_size, kv_heads, value_size]`.
        page_table: `[sequences, most_pages]` ints, the pages of each sequence in order.
        lengths: `[sequences]` ints, the tokens in the cache. Slots and table entries past them are never read.
        query_starts: `[sequences + 1]` ints that never decrease. Sequence `s` has the rows from `query_starts[s]` up
            to `query_starts[s + 1]`; by default, row `s`.
        scale: The scalar that multiplies the scores, by default `size ** -0.5`.
        local_window_size: How far a query sees to the left, or a pair as in `dot_product_attention`.
        score_mod: `score_mod(score, sequence, head, q_index, kv_index)`, on scalars, after the scales.
        sinks: `[heads]`, one more logit whose value is zero.
        key_scale: Multiplies the keys; a scalar or `[pages, page_size, kv_heads]`.
        value_scale: Multiplies the values, likewise.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    query = floats("query", query)
    key_pages, value_pages = _pages("key_pages", key_pages), _pages("value_pages", value_pages)
    _check_shapes(query.shape, key_pages.shape, value_pages.shape)
    (tokens, heads, size), (pages, page_size, kv_heads, _) = query.shape, key_pages.shape
    group, score_dtype = heads // max(kv_heads, 1), at_least_float32(query, key_pages)
    table_shape = as_array("page_table", page_table).shape
    if len(table_shape) != 2:
        raise ValueError(f"page_table must be [sequences, most_pages], got shape {table_shape}")
    page_table, (sequences, most_pages) = clamped("page_table", page_table, table_shape, pages), table_shape
    lengths = jnp.maximum(_scores.signed("lengths", lengths, (sequences,)), 0)
    starts = _starts(query_starts, sequences, tokens)
    scale, window = _scores.checked_scale(scale, size), _scores.checked_window(local_window_size)
    _scores.check_mods(score_mod=score_mod)
    sinks = _scores.checked_sinks(sinks, kv_heads, group)
    key_scale = _factor("key_scale", key_scale, key_pages.shape[:3])
    value_scale = _factor("value_scale", value_scale, key_pages.shape[:3])
    # An empty array cannot be indexed. Without any slot, every token that a query sees is past the table.
    capacity = most_pages * page_size if pages else 0

    def attend(
        q: jax.Array, position: jax.Array, sequence: jax.Array, table: jax.Array, *arrays: jax.Array | None
    ) -> jax.Array:
        keys, values, key_scale, value_scale, sink = arrays
        head = index_along("k") * group + index_along("g")
        firsts, stops = _scores.limits(position, window, is_causal=True)
        start, stop = firsts[0] if firsts else None, functools.reduce(jnp.minimum, stops)

        def score_and_value(token: jax.Array) -> tuple[jax.Array, jax.Array, None]:
            if not capacity:
                return jnp.zeros((), score_dtype), jnp.zeros(value_pages.shape[-1], query.dtype), None
            number, slot = (part(token, jnp.asarray(page_size, token.dtype)) for part in (jax.lax.div, jax.lax.rem))
            page = _at(table, number)

            def cached(pool: jax.Array | None) -> jax.Array:
                assert pool is not None
                row = _at(pool, page, slot) if pool.ndim else pool
                return row.astype(query.dtype) if row.dtype.itemsize == 1 else row

            # A page out of range spoils the score by way of a factor, which costs a tile nothing beside the scale.
            spoiling = lambda factor: jnp.where((page >= 0) & (page < pages), jnp.asarray(factor, score_dtype), jnp.nan)
            score = jnp.dot(q, cached(keys), preferred_element_type=score_dtype) * spoiling(scale)
            score = score if key_scale is None else score * cached(key_scale).astype(score_dtype)
            if score_mod is not None:
                score = _scores.modified("score_mod", score_mod, score, sequence, head, position, token)
                score = score.astype(score_dtype) * spoiling(1)
            value = cached(values) if value_scale is None else cached(values) * cached(value_scale)
            return score, value, None

        def finish(result: tuple[jax.Array, jax.Array]) -> jax.Array:
            is_past = (stop > capacity) & (True if start is None else start < stop)
            return jnp.where(is_past, jnp.nan, _scores.with_sink(*result, sink)[0]).astype(query.dtype)

        return reduce(
            weighted_mean(),
            positions(capacity),
            prologue=score_and_value,
            start=start,
            stop=stop,
            epilogue=finish,
            implementation=implementation,
        )

    def by_head(array: jax.Array | None) -> tuple[jax.Array | None, str]:
        return array, "" if array is None else "pskd"[: array.ndim]

    grouped = query.reshape(tokens, kv_heads, group, size)
    output = jnp.zeros((tokens, kv_heads, group, value_pages.shape[-1]), query.dtype)
    for tiles in _deal(starts, lengths, tokens, one_each=query_starts is None):
        results = vmap_over(
            "ntkg",
            attend,
            (_rows(grouped, tiles.rows), "ntkgd"),
            (tiles.positions, "nt"),
            (tiles.sequences, "n"),
            (page_table[tiles.sequences], "nm"),
            *map(by_head, (key_pages, value_pages, key_scale, value_scale)),
            (sinks, "kg"),
        )
        output += _rows(results.reshape(tiles.rows.size, *results.shape[2:]), tiles.slots)
    return output.reshape(tokens, heads, value_pages.shape[-1])


def _at(array: jax.Array, *indices: jax.Array) -> jax.Array:
    """An index out of range reads the nearest place."""
    return array.at[indices].get(mode="clip", wrap_negative_indices=False)


def _rows(array: jax.Array, indices: jax.Array) -> jax.Array:
    """An index past the end reads zeros."""
    return array.at[indices].get(mode="fill", fill_value=0)


def _deal(starts: jax.Array, lengths: jax.Array, tokens: int, one_each: bool) -> list[_Tiles]:
    """Each row of a sequence is in just one slot. There are as many tiles as the worst case needs."""
    sequences, counts = len(lengths), jnp.diff(starts)

    def tiled(chosen: ArrayLike, size: int, most: int) -> list[_Tiles]:
        own = jnp.where(chosen, (counts + size - 1) // size, 0)
        ends, numbers = jnp.cumsum(own), jnp.arange(most)
        owners = jnp.minimum(jnp.searchsorted(ends, numbers, side="right"), sequences - 1).astype(int)
        offsets = ((numbers - (ends - own)[owners]) * size)[:, None] + jnp.arange(size)
        is_filled = (numbers < ends[-1])[:, None] & (offsets < counts[owners, None])
        rows = jnp.where(is_filled, starts[owners, None] + offsets, tokens)
        places = jnp.where(is_filled, (lengths - counts)[owners, None] + offsets, -1)
        slots = jnp.full(tokens, rows.size).at[rows.ravel()].set(jnp.arange(rows.size), mode="drop")
        return [_Tiles(owners, rows, places, slots)]

    if not tokens or not sequences:
        return []
    if one_each or tokens < _FEW:
        return tiled(True, 1, sequences if one_each else tokens)
    size = min(_TILE * (2 if tokens >= _LONG * sequences else 1), tokens)
    most_long = min(sequences, tokens // _FEW)
    return [
        *tiled(counts < _FEW, 1, min(tokens, sequences * (_FEW - 1))),
        *tiled(counts >= _FEW, size, (tokens + most_long * (size - 1)) // size),
    ]


def _starts(query_starts: object, sequences: int, tokens: int) -> jax.Array:
    if query_starts is not None:
        return jax.lax.cummax(clamped("query_starts", query_starts, (sequences + 1,), tokens, lowest=0))
    if tokens < sequences:
        raise ValueError(
            f"query must have a row for each of the {sequences} sequences, got {tokens}; pass query_starts"
        )
    return jnp.arange(sequences + 1)


def _pages(name: str, value: object) -> jax.Array:
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.floating) and array.dtype not in (jnp.int8, jnp.uint8):
        raise TypeError(f"{name} must hold real floats or 8-bit integers, got {array.dtype}")
    return array


def _check_shapes(query: Shape, keys: Shape, values: Shape) -> None:
    shapes = f"got query {query}, key_pages {keys} and value_pages {values}"
    if (len(query), len(keys), len(values)) != (3, 4, 4):
        raise ValueError(
            f"query must be [tokens, heads, size], and the pages [pages, page_size, heads, size]; {shapes}"
        )
    if keys[:3] != values[:3]:
        raise ValueError(f"key_pages and value_pages must agree in pages, page size and heads; {shapes}")
    if query[2] != keys[3]:
        raise ValueError(f"query and key_pages must agree in head size; {shapes}")
    if query[1] % keys[2] if keys[2] else query[1]:
        raise ValueError(f"the heads of query must be a multiple of those of key_pages; {shapes}")


def _factor(name: str, value: object, slots: Shape) -> jax.Array | None:
    if value is None:
        return None
    array = floats(name, value)
    if array.shape not in ((), slots):
        raise ValueError(f"{name} must be a scalar or [pages, page_size, kv_heads], {slots}; got shape {array.shape}")
    return array.astype(at_least_float32(array))
