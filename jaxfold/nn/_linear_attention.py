"""Linear attention: a scan over chunks of tokens, each of which is a few matrix products."""

from typing import Literal, NamedTuple, overload

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfold import scan
from jaxfold._types import Implementation, Shape
from jaxfold.nn._arrays import at_least_float32, floats, vmap_over
from jaxfold.nn._scores import check_heads

_CHUNK = 32  # A longer one has more pairs for each token, and a shorter one more states for the backward pass.
_CHANNEL_CHUNK = 16  # With a decay for each channel, the pairs cost more.


class _Tokens(NamedTuple):
    query: jax.Array
    key: jax.Array
    value: jax.Array
    log_decay: jax.Array | None
    beta: jax.Array | None


class _Decayed(NamedTuple):
    """A chunk with its decays applied. The readers are the queries and, for the delta rule, the keys."""

    scores: list[jax.Array]  # For each reader, how much token `i` sees of token `j`. Arbitrary where `j > i`.
    readers: list[jax.Array]  # Decayed since the start of the chunk.
    key: jax.Array  # Decayed until its end.
    whole: jax.Array  # The decay over the whole chunk.


@overload
def linear_attention(
    query: object,
    key: object,
    value: object,
    log_decay: object = None,
    beta: object = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: object = None,
    return_state: Literal[False] = False,
    implementation: Implementation = None,
) -> jax.Array: ...
@overload
def linear_attention(
    query: object,
    key: object,
    value: object,
    log_decay: object = None,
    beta: object = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: object = None,
    return_state: Literal[True],
    implementation: Implementation = None,
) -> tuple[jax.Array, jax.Array]: ...
@overload
def linear_attention(
    query: object,
    key: object,
    value: object,
    log_decay: object = None,
    beta: object = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: object = None,
    return_state: bool,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]: ...
def linear_attention(
    query: object,
    key: object,
    value: object,
    log_decay: object = None,
    beta: object = None,
    *,
    scale: ArrayLike | None = None,
    initial_state: object = None,
    return_state: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """Attention through a state `S` for each head, as in Mamba-2, GLA and Gated DeltaNet. For each token:

        S *= exp(log_decay)
        S += outer(k, v) if beta is None else beta * outer(k, v - k @ S)
        output = scale * q @ S

    Args:
        query: `[*batch, tokens, heads, size]`. The result has its dtype, and the size of a value.
        key: `[*batch, tokens, kv_heads, size]`, where `kv_heads` divides `heads`. Each head has its own state.
        value: `[*batch, tokens, kv_heads, value_size]`.
        log_decay: `[*batch, tokens, heads]`, or with a last axis of `size`. At most 0; -inf forgets the state.
        beta: `[*batch, tokens, heads]`, the rate of the delta rule.
        scale: A scalar, by default `size ** -0.5`.
        initial_state: `[*batch, heads, size, value_size]`, by default zeros.
        return_state: Whether to also return the last state, which is at least float32, to resume from.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    query, key, value = _by_head(floats("query", query), floats("key", key), floats("value", value))
    (*batch, tokens, heads, size), value_size = query.shape, value.shape[-1]
    gates = _optional("log_decay", log_decay, query.shape[:-1], query.shape), _optional("beta", beta, query.shape[:-1])
    state_shape = (*batch, heads, size, value_size)
    state, given = _optional("initial_state", initial_state, state_shape), _Tokens(query, key, value, *gates)
    dtype = at_least_float32(*jax.tree.leaves((given, state)))
    state = jnp.zeros(state_shape, dtype) if state is None else state.astype(dtype)
    scale = max(size, 1) ** -0.5 if scale is None else scale
    if jnp.ndim(scale):
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}; multiply query for one per head")
    length = _chunk_length(given)
    chunks = (tokens + length - 1) // length

    def step(state: jax.Array, chunk: _Tokens) -> tuple[jax.Array, jax.Array]:
        state, output = _advance(state, jax.tree.map(lambda rows: rows.astype(dtype), chunk))
        return state, (output * jnp.asarray(scale, dtype)).astype(query.dtype)

    def head(state: jax.Array, *rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        return scan(step, state, _Tokens(*rows), implementation=implementation)

    def sequence(state: jax.Array, *rows: jax.Array) -> tuple[jax.Array, jax.Array]:
        # A token of zeros leaves the state as it is.
        in_chunks = lambda array: _resized(array, chunks * length).reshape(chunks, length, *array.shape[1:])
        state, output = vmap_over("h", head, (state, "h"), *((x, "cth") for x in jax.tree.map(in_chunks, rows)))
        return _resized(jnp.moveaxis(output, 0, 2).reshape(chunks * length, heads, value_size), tokens), state

    axes = range(len(batch))
    output, state = vmap_over(axes, sequence, *((array, axes) for array in (state, *given)))
    return (output, state) if return_state else output


def _advance(state: jax.Array, chunk: _Tokens) -> tuple[jax.Array, jax.Array]:
    """The state after a chunk, and the chunk's outputs."""
    readers = [chunk.query] if chunk.beta is None else [chunk.query, chunk.key]
    if chunk.log_decay is None:
        decayed = _Decayed([reader @ chunk.key.T for reader in readers], readers, chunk.key, jnp.ones((), state.dtype))
    else:
        decayed = (_by_token if chunk.log_decay.ndim == 1 else _by_channel)(readers, chunk.key, chunk.log_decay)
    written = chunk.value
    if chunk.beta is not None:  # What a token writes depends linearly on what the earlier ones wrote.
        beta, missing = chunk.beta[:, None], chunk.value - decayed.readers[1] @ state
        written = lax.linalg.triangular_solve(
            beta * decayed.scores[1], beta * missing, left_side=True, lower=True, unit_diagonal=True
        )
    output = decayed.readers[0] @ state + _causal_product(decayed.scores[0], written)
    return decayed.whole * state + decayed.key.T @ written, output


def _causal_product(scores: jax.Array, rows: jax.Array) -> jax.Array:
    """`tril(scores) @ rows`, where a row that is not finite spoils only the results from its own on."""
    token, is_finite = jnp.arange(len(rows))[:, None], jnp.isfinite(rows)
    first_bad = jnp.where(is_finite, len(rows), token).min(0, keepdims=True)
    return jnp.tril(scores) @ jnp.where(is_finite, rows, 0) + jnp.where(token < first_bad, 0, jnp.nan)


def _by_token(readers: list[jax.Array], key: jax.Array, log_decay: jax.Array) -> _Decayed:
    """Each span of tokens has its own sum: a difference of running sums would cancel, or be `inf - inf`."""
    token = jnp.arange(len(key))[:, None]
    between = jnp.exp(jnp.cumsum(jnp.where(token > token.T, log_decay[:, None], 0), axis=0))
    since_start = between[:, :1] * jnp.exp(log_decay[0])
    return _Decayed(
        [reader @ key.T * between for reader in readers],
        [reader * since_start for reader in readers],
        key * between[-1:].T,
        since_start[-1:],
    )


def _by_channel(readers: list[jax.Array], key: jax.Array, log_decay: jax.Array) -> _Decayed:
    """Joins spans of 1, 2, 4, ... tokens, with readers decayed since their span's start and keys until its end.

    For tokens 2 and 5, the decays of 3, 4 and 5 count. Once the spans are 0 to 3 and 4 to 7, key 2 holds the first and
    reader 5 the others, so their score is a plain product. Nothing is divided by a decay, which could overflow.
    """
    length, token, decay = len(key), jnp.arange(len(key))[:, None], jnp.exp(log_decay)

    def join(spans: _Decayed, span: jax.Array) -> tuple[_Decayed, None]:
        """Each token's row of `spans.whole` is the decay over its span."""
        are_apart, is_second = (token ^ token.T) >= span, (token & span) > 0
        twice = jnp.concatenate([spans.whole, spans.whole])
        rolled = lambda start: lax.dynamic_slice_in_dim(twice, start, length, allow_negative_indices=False)
        other = jnp.where(is_second, rolled(length - span), rolled(span))
        scores = [jnp.where(are_apart, reader @ spans.key.T, near) for reader, near in zip(spans.readers, spans.scores)]
        readers = [reader * jnp.where(is_second, other, 1) for reader in spans.readers]
        return _Decayed(scores, readers, spans.key * jnp.where(is_second, 1, other), spans.whole * other), None

    scores = [(reader * key).sum(1, keepdims=True).repeat(length, 1) for reader in readers]
    singles = _Decayed(scores, [reader * decay for reader in readers], key, decay)
    joined, _ = lax.scan(join, singles, 1 << jnp.arange(length.bit_length() - 1))
    return joined._replace(whole=joined.whole[:1].T)


def _chunk_length(given: _Tokens) -> int:
    """A power of two, and no longer than the tokens need."""
    tokens, by_channel = given.query.shape[-3], given.log_decay is not None and given.log_decay.ndim == given.query.ndim
    longest = _CHANNEL_CHUNK if by_channel else _CHUNK
    return longest if jax.export.is_symbolic_dim(tokens) else min(longest, 1 << max(tokens - 1, 0).bit_length())


def _resized(array: jax.Array, rows: int) -> jax.Array:
    """Cut short, or with zeros added."""
    more = rows - array.shape[0]
    return array if more == 0 else lax.pad(array, array.dtype.type(0), [(0, more, 0), *[(0, 0, 0)] * (array.ndim - 1)])


def _by_head(query: jax.Array, key: jax.Array, value: jax.Array) -> tuple[jax.Array, jax.Array, jax.Array]:
    """Checks the shapes, and gives each head the keys and values of its group."""
    check_heads(query.shape, key.shape, value.shape)
    if query.shape[-3] != key.shape[-3]:
        raise ValueError(f"query and key must agree in their tokens, got shapes {query.shape} and {key.shape}")
    heads, kv_heads = query.shape[-2], key.shape[-2]
    if heads == kv_heads:
        return query, key, value

    def repeated(array: jax.Array) -> jax.Array:
        """`jnp.repeat` refuses sharded heads."""
        *tokens, _, size = array.shape
        groups = jnp.broadcast_to(array[..., None, :], (*tokens, kv_heads, heads // kv_heads, size))
        return groups.reshape(*tokens, heads, size)

    return query, repeated(key), repeated(value)


def _optional(name: str, value: object, *shapes: Shape) -> jax.Array | None:
    array = None if value is None else floats(name, value)
    if array is not None and array.shape not in shapes:
        wanted = " or ".join(map(str, shapes))
        raise ValueError(f"{name} must have shape {wanted}, got {array.shape}; use jnp.broadcast_to to share one")
    return array
