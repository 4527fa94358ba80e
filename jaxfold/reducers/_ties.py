"""A running minimum or maximum that counts its ties, so that they share the gradient evenly."""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._types import DType


class Extreme(NamedTuple):
    value: jax.Array
    ties: jax.Array | None  # How many elements equal `value`; None for dtypes without gradients.


def worst(dtype: DType, largest: bool) -> np.ndarray:
    """The value of `dtype` that loses to all others in a search for the largest, or the smallest."""
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.asarray(not largest)
    if jnp.issubdtype(dtype, jnp.integer):
        return np.asarray(jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max, dtype)
    infinity = np.asarray(-np.inf if largest else np.inf).astype(dtype)
    if np.isinf(infinity):
        return infinity
    return np.asarray(jnp.finfo(dtype).min if largest else jnp.finfo(dtype).max, dtype)


def lift(value: jax.Array) -> Extreme:
    return Extreme(value, jnp.ones(value.shape, np.int32) if jnp.issubdtype(value.dtype, jnp.inexact) else None)


def identity(state: Extreme, *, largest: bool) -> Extreme:
    return Extreme._make((worst(state.value.dtype, largest), None if state.ties is None else 0))


def combine(a: Extreme, b: Extreme, *, largest: bool) -> Extreme:
    if a.ties is None:
        return Extreme(lax.max(a.value, b.value) if largest else lax.min(a.value, b.value), None)
    value = _better(largest, a, b)
    return Extreme(value, _ties_at(a, value) + _ties_at(b, value))


def share(part: Extreme, total: Extreme) -> Extreme:
    if total.ties is None:
        return total
    ties = _ties_at(part, total.value)
    return Extreme(fraction(part.value, ties, total.ties), ties)


def _ties_at(part: Extreme, best: jax.Array) -> jax.Array:
    """How many elements of `part` equal `best`. A NaN always wins."""
    assert part.ties is not None
    return jnp.where((part.value == best) | (part.value != part.value), part.ties, 0)


def fraction(value: jax.Array, ties: jax.Array, all_ties: jax.Array) -> jax.Array:
    """`value * ties / all_ties`, which is 0 without ties even if `value` is not finite."""
    wide = np.float32 if value.dtype.itemsize < 4 else value.dtype
    weight = ties.astype(wide) / jnp.maximum(all_ties, 1).astype(wide)
    return (jnp.where(ties > 0, value, 0).astype(wide) * weight).astype(value.dtype)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _better(largest: bool, a: Extreme, b: Extreme) -> jax.Array:
    return lax.max(a.value, b.value) if largest else lax.min(a.value, b.value)


@_better.defjvp
def _better_jvp(
    largest: bool, primals: tuple[Extreme, Extreme], tangents: tuple[Extreme, Extreme]
) -> tuple[jax.Array, jax.Array]:
    value = _better(largest, *primals)
    first, second = (_ties_at(state, value) for state in primals)
    ties = first + second
    return value, fraction(tangents[0].value, first, ties) + fraction(tangents[1].value, second, ties)
