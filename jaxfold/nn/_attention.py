"""Attention: for each query, one `softmax_mean` over the keys."""

import inspect
from collections.abc import Callable, Sequence
from typing import Literal, TypedDict, Unpack, overload

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike

from jaxfold import reduce, reducers
from jaxfold._types import Implementation
from jaxfold.nn import _flax
from jaxfold.nn._arrays import (
    as_array,
    at_least_float32,
    clamped,
    floats,
    index_along,
    vmap_over,
    with_rank_of,
)

_Key = dict[str, jax.Array]  # One key with its value, its index, and its entries of the bias and the mask.


class _Options(TypedDict, total=False):
    """The keywords that do not decide the type of the result."""

    scale: ArrayLike | None
    is_causal: bool
    query_seq_lengths: object
    key_value_seq_lengths: object
    local_window_size: int | tuple[int, int] | None
    score_mod: Callable[..., ArrayLike] | None
    mask_mod: Callable[..., ArrayLike] | None
    dropout_rate: float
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
    dropout_rate: float = 0.0,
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
        query: `[batch, queries, heads, size]`. The batch dimension may be left out, here and in the result.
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
        score_mod: `score_mod(score, batch, head, q_index, kv_index)`, on scalars, after scale and bias.
        mask_mod: `mask_mod(batch, head, q_index, kv_index)`, on scalars; true where the query sees the key.
        dropout_rate: Must be 0 unless `deterministic`: there is no dropout.
        dropout_rng: Matters only with dropout.
        broadcast_dropout: Matters only with dropout.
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
    _flax.refuse_dropout(dropout_rate, deterministic)
    _flax.refuse_weights(
        module=module,
        qk_attn_weights_einsum=qk_attn_weights_einsum,
        attn_weights_value_einsum=attn_weights_value_einsum,
    )
    query, key, value = _flax.cast(dtype, query, key, value)
    unbatched = query.ndim == 3
    query, key, value = _batched(query, key, value)
    (batches, queries, heads, size), (_, keys, kv_heads, _) = query.shape, key.shape
    group = heads // max(kv_heads, 1)
    scale = max(size, 1) ** -0.5 if scale is None else scale
    if jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}; use score_mod for one per head")
    for name, function in (("score_mod", score_mod), ("mask_mod", mask_mod)):
        if function is not None and not callable(function):
            raise TypeError(f"{name} must be a function or None, got {type(function).__name__}")
    left, right = _window(local_window_size, queries + keys)
    score_dtype = at_least_float32(query, key)
    output_dtype = at_least_float32(query) if force_fp32_for_softmax else query.dtype
    mask_is_valid = _check_mask(mask)

    def attend(
        q: jax.Array,
        k: jax.Array,
        v: jax.Array,
        bias: jax.Array | None,
        mask: jax.Array | None,
        q_length: jax.Array | None,
        kv_length: jax.Array | None,
    ) -> tuple[jax.Array, jax.Array | None]:
        batch, head, q_index = index_along("b"), index_along("k") * group + index_along("g"), index_along("t")
        start = None if left is None else q_index - left
        stop = keys if kv_length is None else kv_length
        stop = stop if right is None else jnp.minimum(stop, q_index + right + 1)
        stop = jnp.minimum(stop, q_index + 1) if is_causal else stop
        stop = stop if q_length is None else jnp.where(q_index < q_length, stop, 0)

        # A bias or mask that is the same for all keys is captured. The others are walked with them.
        given = {"k": k, "v": v, "index": jnp.arange(keys), "bias": bias, "mask": mask}
        rows = {name: row for name, row in given.items() if row is not None}
        walked = {name: row for name, row in rows.items() if row.shape[0] == keys}
        entry = lambda x, name: x[name] if name in x else rows[name].squeeze()

        def score_and_value(x: _Key) -> tuple[jax.Array, jax.Array]:
            score = jnp.dot(q, x["k"], precision=precision, preferred_element_type=score_dtype)
            score *= jnp.asarray(scale, score_dtype)
            if bias is not None:
                score += entry(x, "bias").astype(score_dtype)
            if score_mod is not None:
                score = _scalar("score_mod", score_mod, score, batch, head, q_index, x["index"]).astype(score_dtype)
            return score, x["v"]

        def sees(x: _Key) -> ArrayLike:
            seen = True if mask is None else entry(x, "mask").astype(bool)
            if mask_mod is not None:
                seen &= _scalar("mask_mod", mask_mod, batch, head, q_index, x["index"]).astype(bool)
            return seen

        # The whole row of the mask counts, even where the walk skips it.
        spoil = None if mask is None or mask_is_valid else jnp.where((mask >= 0).all(), 1, jnp.nan)

        def finish(result: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array | None]:
            mean, logsumexp = result if spoil is None else (leaf * spoil for leaf in result)
            return mean.astype(output_dtype), logsumexp if return_residual else None

        return reduce(
            reducers.softmax_mean,
            walked,
            prologue=score_and_value,
            where=None if mask is None and mask_mod is None else sees,
            start=start,
            stop=None if stop is keys else stop,
            epilogue=finish,
            implementation=implementation,
        )

    def grouped(name: str, array: object) -> jax.Array | None:
        if array is None:
            return None
        array = with_rank_of(name, array, (batches, heads, queries, keys))
        return array.reshape(
            array.shape[0], *((kv_heads, group) if array.shape[1] == heads else (1, 1)), *array.shape[2:]
        )

    def lengths(name: str, array: object, highest: int) -> jax.Array | None:
        return None if array is None else clamped(name, array, (batches,), highest)

    # Mapping in the order of the result's dimensions leaves nothing to transpose.
    output, residual = vmap_over(
        "btkg",
        attend,
        (query.reshape(batches, queries, kv_heads, group, size), "btkgd"),
        (key, "bskd"),
        (value, "bskd"),
        (grouped("bias", None if bias is None else floats("bias", bias)), "bkgts"),
        (grouped("mask", mask), "bkgts"),
        (lengths("query_seq_lengths", query_seq_lengths, queries), "b"),
        (lengths("key_value_seq_lengths", key_value_seq_lengths, keys), "b"),
    )
    shape = (queries, heads) if unbatched else (batches, queries, heads)
    output = output.reshape(*shape, value.shape[-1])
    return output if residual is None else (output, residual.reshape(shape))


def _batched(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    shapes = f"got query {query.shape}, key {key.shape} and value {value.shape}"
    if not {query.ndim, key.ndim, value.ndim} <= {3, 4}:
        raise ValueError(f"query, key and value must be [batch, length, heads, size] or lack the batch; {shapes}")
    query, key, value = (array if array.ndim == 4 else array[None] for array in (query, key, value))
    if key.shape[:3] != value.shape[:3]:
        raise ValueError(f"key and value must agree in batch, length and heads; {shapes}")
    if query.shape[::3] != key.shape[::3]:
        raise ValueError(f"query and key must agree in batch and head size; {shapes}")
    if query.shape[2] % key.shape[2] if key.shape[2] else query.shape[2]:
        raise ValueError(f"the heads of query must be a multiple of those of key; {shapes}")
    return query, key, value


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


def _window(window: object, widest: int) -> Sequence[jax.Array | None]:
    """How far a query sees to each side, cut to a size at which adding an index cannot overflow."""
    if window is None:
        return [None, None]
    sides = window if isinstance(window, tuple | list) else (window, window)
    sides = [min(side, np.iinfo(np.int32).max) if isinstance(side, int) else side for side in sides]
    if len(sides) != 2 or any(jnp.ndim(side) for side in sides):
        raise TypeError(f"local_window_size must be an int or a pair of ints, got {window!r}")
    return [clamped("local_window_size", side, (), widest, lowest=-widest) for side in sides]


def _scalar(name: str, mod: Callable[..., ArrayLike], *arguments: ArrayLike) -> jax.Array:
    try:
        result = mod(*arguments)
    except TypeError as error:
        # Only now, since a decorated function may take more than its signature says.
        try:
            inspect.signature(mod).bind(*arguments)
        except TypeError:
            wanted = ", ".join(("score", "batch", "head", "q_index", "kv_index")[-len(arguments) :])
            raise TypeError(f"{name} must take ({wanted}), but it takes {inspect.signature(mod)}") from error
        raise
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float) or jnp.ndim(result):
        raise ValueError(f"{name} must return a scalar, got {jax.tree.map(jnp.shape, result)}")
    return jnp.asarray(result)
