"""Attention: for each query, one reduction over the keys."""

import functools
from collections.abc import Callable
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfold import reduce
from jaxfold._types import Implementation, Shape
from jaxfold.nn import _documents, _flax, _scores
from jaxfold.nn._arrays import (
    as_array,
    at_least_float32,
    batch_shaped,
    clamped,
    floats,
    index_along,
    positions,
    vmap_over,
    with_rank_of,
)
from jaxfold.nn._dropout import Dropout
from jaxfold.nn._weights import weighted_mean

_Key = dict[str, jax.Array]  # One key with its value, its index, its id, and its entries of the bias and the mask.


class _Options(TypedDict, total=False):
    """The keywords that do not decide the type of the result."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: object
    key_value_seq_lengths: object
    local_window_size: int | tuple[int, int] | None
    score_mod: Callable[..., ArrayLike] | None
    mask_mod: Callable[..., ArrayLike] | None
    segment_ids: object
    query_offset: object
    sinks: object
    dropout_rate: ArrayLike
    dropout_rng: jax.Array | None
    broadcast_dropout: bool
    deterministic: bool
    dtype: DTypeLike | None
    precision: jax.lax.PrecisionLike
    module: object
    force_fp32_for_softmax: bool
    qk_attn_weights_einsum: Callable[..., jax.Array] | None
    attn_weights_value_einsum: Callable[..., jax.Array] | None
    implementation: Implementation


@overload
def dot_product_attention(
    query: object,
    key: object,
    value: object,
    bias: object = None,
    mask: object = None,
    *,
    return_residual: Literal[False] = False,
    **options: Unpack[_Options],
) -> jax.Array: ...
@overload
def dot_product_attention(
    query: object,
    key: object,
    value: object,
    bias: object = None,
    mask: object = None,
    *,
    return_residual: Literal[True],
    **options: Unpack[_Options],
) -> tuple[jax.Array, jax.Array]: ...
@overload
def dot_product_attention(
    query: object,
    key: object,
    value: object,
    bias: object = None,
    mask: object = None,
    *,
    return_residual: bool,
    **options: Unpack[_Options],
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def dot_product_attention(
    query: object,
    key: object,
    value: object,
    bias: object = None,
    mask: object = None,
    *,
    scale: ArrayLike | None = None,
    is_causal: bool = False,
    query_seq_lengths: object = None,
    key_value_seq_lengths: object = None,
    local_window_size: int | tuple[int, int] | None = None,
    return_residual: bool = False,
    score_mod: Callable[..., ArrayLike] | None = None,
    mask_mod: Callable[..., ArrayLike] | None = None,
    segment_ids: object = None,
    query_offset: object = None,
    sinks: object = None,
    dropout_rate: ArrayLike = 0.0,
    dropout_rng: jax.Array | None = None,
    broadcast_dropout: bool = True,
    deterministic: bool = False,
    dtype: DTypeLike | None = None,
    precision: jax.lax.PrecisionLike = None,
    module: object = None,
    force_fp32_for_softmax: bool = False,
    qk_attn_weights_einsum: Callable[..., jax.Array] | None = None,
    attn_weights_value_einsum: Callable[..., jax.Array] | None = None,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """`jax.nn.dot_product_attention` without the matrix of scores. A query that sees no key gives 0.

    The keywords from `dropout_rate` on are those that Flax passes to an `attention_fn`.

    Args:
        query: `[batch, queries, heads, size]`. Here and below, `batch` stands for any number of dimensions.
        key: `[batch, keys, kv_heads, size]`, where `kv_heads` divides `heads`.
        value: `[batch, keys, kv_heads, value_size]`.
        bias: Added to the scaled scores; broadcasts to `[batch, heads, queries, keys]`.
        mask: True or positive where a query sees a key; broadcasts like `bias`. A negative or NaN entry is an error,
            or makes its row NaN if the mask is traced.
        scale: The scalar that multiplies the scores, by default `size ** -0.5`.
        is_causal: Whether query `i` sees only keys up to `i`.
        query_seq_lengths: `[batch]` ints. Later queries see nothing.
        key_value_seq_lengths: `[batch]` ints. Later keys are never read.
        local_window_size: How far a query sees to the `(left, right)`, or one int for both.
        return_residual: Whether to also return the logsumexp of the scores, `[batch, queries, heads]`.
        score_mod: `score_mod(score, batch, head, q_index, kv_index)`, on scalars, after scale and bias. Several batch
            dimensions count as one, in row-major order.
        mask_mod: `mask_mod(batch, head, q_index, kv_index)`, on scalars; true where the query sees the key.
        segment_ids: `[batch, tokens]` ints, or a pair for queries and keys. A query sees only the keys with its id.
        query_offset: The first query's position for `is_causal`, the window and both functions; an int or `[batch]`.
        sinks: `[heads]`, one more logit whose value is zero. It counts in the residual.
        dropout_rate: The chance that a weight is dropped, after the softmax.
        dropout_rng: The key for that. With a threefry key the mask is Flax's own.
        broadcast_dropout: Whether all batch entries and heads share one mask.
        deterministic: Whether dropout is off.
        dtype: The type that `query`, `key` and `value` are cast to.
        precision: That of both products, as in `jnp.dot`.
        module: Must be None: the weights are never stored, so they cannot be sown.
        force_fp32_for_softmax: Whether the result is at least float32, as the softmax always is.
        qk_attn_weights_einsum: Must be None.
        attn_weights_value_einsum: Must be None.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    query, key, value = floats("query", query), floats("key", key), floats("value", value)
    _flax.refuse_weights(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    query, key, value = _flax.cast(dtype, query, key, value)
    given_batch = query.shape[:-3]
    query, key, value = (array[None] if array.ndim == 3 else array for array in (query, key, value))
    _scores.check_heads(query.shape, key.shape, value.shape)
    batch, (queries, heads, size), (keys, kv_heads, _) = query.shape[:-3], query.shape[-3:], key.shape[-3:]
    group, batch_axes = heads // max(kv_heads, 1), list(range(len(batch)))
    scale, window = _scores.checked_scale(scale, size), _scores.checked_window(local_window_size)
    _scores.check_mods(score_mod=score_mod, mask_mod=mask_mod)
    score_dtype = at_least_float32(query, key)
    output_dtype = at_least_float32(query) if force_fp32_for_softmax else query.dtype
    mask_is_valid = _check_mask(mask)
    dropout = None
    if (rate := _flax.dropout_rate(dropout_rate, deterministic)) is not None:
        dropout = Dropout(rate, dropout_rng, (queries, keys) if broadcast_dropout else (*batch, heads, queries, keys))

    def attend(q: jax.Array, k: jax.Array, v: jax.Array, *arrays: jax.Array | None) -> tuple[jax.Array, ...]:
        bias, mask, q_length, kv_length, offset, sink, q_id, kv_ids, id_start, id_stop = arrays
        sequence = functools.reduce(
            lambda flat, axis: flat * batch[axis] + index_along(axis), batch_axes[1:], index_along(0)
        )
        head, row = index_along("k") * group + index_along("g"), index_along("t")
        q_index = row if offset is None else _scores.plus(offset, row)
        keeps = dropout and dropout.row(row if broadcast_dropout else (sequence * heads + head) * queries + row)

        starts, stops = _scores.limits(q_index, window, is_causal)
        starts += [] if id_start is None else [id_start]
        stops += [stop for stop in (id_stop, kv_length) if stop is not None]
        stops += [] if q_length is None else [jnp.where(row < q_length, keys, 0)]

        # A bias or mask that is the same for all keys is captured. The others are walked with them.
        given = {"k": k, "v": v, "index": positions(keys), "id": kv_ids, "bias": bias, "mask": mask}
        rows = {name: row for name, row in given.items() if row is not None}
        walked = {name: row for name, row in rows.items() if row.shape[0] == keys}
        entry = lambda x, name: x[name] if name in x else rows[name].squeeze()

        def score_and_value(x: _Key) -> tuple[jax.Array, jax.Array, jax.Array | None]:
            score = jnp.dot(q, x["k"], precision=precision, preferred_element_type=score_dtype)
            score *= jnp.asarray(scale, score_dtype)
            if bias is not None:
                score += entry(x, "bias").astype(score_dtype)
            if score_mod is not None:
                score = _scores.modified("score_mod", score_mod, score, sequence, head, q_index, x["index"])
            return score.astype(score_dtype), x["v"], keeps(x["index"]) if keeps else None

        def sees(x: _Key) -> ArrayLike:
            seen = True if mask is None else entry(x, "mask").astype(bool)
            if mask_mod is not None:
                seen &= _scores.modified("mask_mod", mask_mod, sequence, head, q_index, x["index"]).astype(bool)
            return seen if q_id is None else seen & (x["id"] == q_id)

        # The whole row of the mask counts, even where the walk skips it.
        spoil = None if mask is None or mask_is_valid else jnp.where((mask >= 0).all(), 1, jnp.nan)

        def finish(result: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, ...]:
            mean, logsumexp = result if spoil is None else (leaf * spoil for leaf in result)
            mean, logsumexp = _scores.with_sink(mean * dropout.gain if dropout else mean, logsumexp, sink)
            return mean.astype(output_dtype), *[logsumexp] * bool(return_residual)

        return reduce(
            weighted_mean(precision),
            walked,
            prologue=score_and_value,
            where=None if mask is None and mask_mod is None and q_id is None else sees,
            start=functools.reduce(jnp.maximum, starts) if starts else None,
            stop=functools.reduce(jnp.minimum, stops) if stops else None,
            epilogue=finish,
            implementation=implementation,
        )

    def grouped(name: str, array: object) -> jax.Array | None:
        if array is None:
            return None
        array = with_rank_of(name, array, (*batch, heads, queries, keys))
        split = (kv_heads, group) if array.shape[-3] == heads else (1, 1)
        return array.reshape(*array.shape[:-3], *split, *array.shape[-2:])

    def lengths(name: str, array: object, highest: int) -> jax.Array | None:
        return None if array is None else clamped(name, batch_shaped(name, array, given_batch, 0), batch, highest)

    def by(names: str) -> list[int | str]:
        return [*batch_axes, *names]

    q_ids = kv_ids = id_starts = id_stops = None
    if segment_ids is not None:
        q_ids, kv_ids = _documents.checked_ids(segment_ids, given_batch, queries, keys)
        spans = functools.partial(_documents.spans, implementation=implementation)
        id_starts, id_stops = vmap_over(batch_axes, spans, (q_ids, by("t")), (kv_ids, by("s")))

    # Mapping in the order of the result's dimensions leaves nothing to transpose.
    output, *residual = vmap_over(
        by("tkg"),
        attend,
        (query.reshape(*batch, queries, kv_heads, group, size), by("tkgd")),
        (key, by("skd")),
        (value, by("skd")),
        (grouped("bias", None if bias is None else floats("bias", bias)), by("kgts")),
        (grouped("mask", mask), by("kgts")),
        (lengths("query_seq_lengths", query_seq_lengths, queries), batch_axes),
        (lengths("key_value_seq_lengths", key_value_seq_lengths, keys), batch_axes),
        (_offsets(query_offset, batch), batch_axes),
        (_scores.checked_sinks(sinks, kv_heads, group), ["k", "g"]),
        (q_ids, by("t")),
        (kv_ids, by("s")),
        (id_starts, by("t")),
        (id_stops, by("t")),
    )
    shape = (*given_batch, queries, heads)
    output = output.reshape(*shape, value.shape[-1])
    return (output, residual[0].reshape(shape)) if residual else output


def _offsets(offset: object, batch: Shape) -> jax.Array | None:
    if offset is None:
        return None
    is_scalar = isinstance(offset, int) or not as_array("query_offset", offset).ndim
    return with_rank_of("query_offset", _scores.signed("query_offset", offset, () if is_scalar else batch), batch)


def _check_mask(mask: object) -> bool:
    """Refuses an additive mask. Returns whether it could tell, which it cannot if the mask is signed and traced."""
    if mask is None:
        return True
    is_traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(mask))
    kind = (mask if isinstance(mask, np.ndarray) else as_array("mask", mask)).dtype
    if kind.kind in "bu":
        return True
    if not jnp.issubdtype(kind, jnp.floating) and not jnp.issubdtype(kind, jnp.integer):
        raise TypeError(f"mask must be boolean or real, got {kind}")
    if is_traced or (isinstance(mask, jax.Array) and not mask.is_fully_addressable):
        return False
    entries = np.asarray(jax.device_get(mask))
    with np.errstate(invalid="ignore"):
        wrong = entries[~(entries >= 0)]
    if wrong.size:
        raise ValueError(
            f"mask must be true or positive where a query sees a key, and 0 elsewhere, but it holds {wrong[0]}; "
            "pass a mask that is added to the scores as bias"
        )
    return True
