"""What the attention layers share: the options that shape one query's scores, and the keys that it sees."""

import inspect
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfold._types import Shape
from jaxfold.nn._arrays import clamped, floats

Mod = Callable[..., ArrayLike]
Window = Sequence[jax.Array | None]  # How far a query sees to the left and to the right.

_PLACE = "batch, head, q_index, kv_index"
_TAKES = {"score_mod": f"score, {_PLACE}", "mask_mod": _PLACE, "logit_mod": "logit"}


def check_heads(query: Shape, key: Shape, value: Shape) -> None:
    """Each is `[batch, tokens, heads, size]`. The queries may be more or fewer than the keys."""
    shapes = f"got query {query}, key {key} and value {value}"
    if min(map(len, (query, key, value))) < 3:
        raise ValueError(f"query, key and value must be [*batch, tokens, heads, size]; {shapes}")
    if key[:-1] != value[:-1]:
        raise ValueError(f"key and value must agree in batch, tokens and heads; {shapes}")
    if (query[:-3], query[-1]) != (key[:-3], key[-1]):
        raise ValueError(f"query and key must agree in batch and head size; {shapes}")
    if query[-2] % key[-2] if key[-2] else query[-2]:
        raise ValueError(f"the heads of query must be a multiple of those of key; {shapes}")


def checked_scale(scale: ArrayLike | None, size: int) -> ArrayLike:
    if jnp.ndim(scale := max(size, 1) ** -0.5 if scale is None else scale):
        raise ValueError(f"scale must be a scalar, got shape {jnp.shape(scale)}; use score_mod for one per head")
    return scale


def check_mods(**mods: object) -> None:
    for name, mod in mods.items():
        if mod is not None and not callable(mod):
            raise TypeError(f"{name} must be a function or None, got {type(mod).__name__}")


def modified(name: str, mod: Mod, *arguments: ArrayLike) -> jax.Array:
    try:
        result = mod(*arguments)
    except TypeError as error:
        # Only now, since a decorated function may take more than its signature says.
        try:
            inspect.signature(mod).bind(*arguments)
        except TypeError:
            raise TypeError(f"{name} must take ({_TAKES[name]}), but it takes {inspect.signature(mod)}") from error
        raise
    if not isinstance(result, jax.Array | np.ndarray | np.generic | int | float) or jnp.ndim(result):
        raise ValueError(f"{name} must return a scalar, got {jax.tree.map(jnp.shape, result)}")
    return jnp.asarray(result)


def largest_int() -> int:
    return int(np.iinfo(jax.dtypes.canonicalize_dtype(int)).max)


def signed(name: str, value: object, shape: Shape) -> jax.Array:
    """Integers of any type as the nearest ones of JAX's default type that can be negated."""
    value = max(-largest_int(), min(value, largest_int())) if type(value) is int else value
    return clamped(name, value, shape, largest_int(), -largest_int())


def plus(a: jax.Array, b: jax.Array | int) -> jax.Array:
    """A sum that stops at the limits of `signed` where it would wrap."""
    a = jnp.asarray(a, int)  # The index along a `vmap` has 32 bits even where the default has 64.
    return a + jnp.clip(b, -largest_int() - jnp.minimum(a, 0), largest_int() - jnp.maximum(a, 0))


def checked_window(window: object) -> Window:
    if window is None:
        return [None, None]
    sides = window if isinstance(window, tuple | list) else (window, window)
    if len(sides) != 2 or any(not isinstance(side, int) and jnp.ndim(side) for side in sides):
        raise TypeError(f"local_window_size must be an int or a pair of ints, got {window!r}")
    return [signed("local_window_size", side, ()) for side in sides]


def limits(position: jax.Array, window: Window, is_causal: bool) -> tuple[list[jax.Array], list[jax.Array]]:
    """The starts and the stops that bound the keys of the query at this position."""
    left, right = window
    ends = [*([] if right is None else [plus(position, right)]), *[position] * bool(is_causal)]
    return [] if left is None else [plus(position, -left)], [plus(end, 1) for end in ends]


def checked_sinks(sinks: object, kv_heads: int, group: int) -> jax.Array | None:
    if sinks is None:
        return None
    array = floats("sinks", sinks)
    if array.shape != (kv_heads * group,):
        raise ValueError(f"sinks must have one logit for each head, shape {(kv_heads * group,)}; got {array.shape}")
    return array.reshape(kv_heads, group)


def with_sink(mean: jax.Array, logsumexp: jax.Array, sink: jax.Array | None) -> tuple[jax.Array, jax.Array]:
    """The result of a softmax once it has one more logit, whose value is zero."""
    if sink is None:
        return mean, logsumexp
    sink, is_absent = sink.astype(logsumexp.dtype), sink == -jnp.inf
    sink = jnp.where(is_absent, 0, sink)  # So that no gradient meets `-inf - -inf`.
    share = jnp.where(is_absent, 1, jax.nn.sigmoid(logsumexp - sink))
    return mean * share, jnp.where(is_absent, logsumexp, jnp.logaddexp(logsumexp, sink))
