"""The reducer of the attention layers: `softmax_mean`, with dropout, and with a dot for weights times values."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold import Reducer
from jaxfold.nn._arrays import at_least_float32


class _Weighted(NamedTuple):
    peak: jax.Array
    mass: jax.Array  # The sum of `exp(logit - peak)`.
    weighted: jax.Array  # The sum of `exp(logit - peak) * value`. It does not count if `is_dropped`.
    is_dropped: jax.Array | None  # Only ever of one element. Zeroing its weight, not its value, keeps a matrix product.

    def weights_from(self, peak: jax.Array) -> tuple[jax.Array, jax.Array]:
        """The mass, and what multiplies `weighted`, if they are measured from a higher peak."""
        scale = jnp.exp(self.peak - jnp.where(jnp.isfinite(peak), peak, 0))
        weight = scale if self.is_dropped is None else jnp.where(self.is_dropped, 0, scale)
        return self.mass * scale, weight.astype(self.weighted.dtype)

    def holding(self, peak: jax.Array, mass: jax.Array, weighted: jax.Array) -> "_Weighted":
        return _Weighted(peak, mass, weighted, jax.tree.map(jnp.zeros_like, self.is_dropped))


def _lift(element: tuple[jax.Array, jax.Array, jax.Array | None]) -> _Weighted:
    logit, value, is_kept = element
    wide = value.astype(at_least_float32(logit, value))
    return _Weighted(logit, jnp.ones_like(logit), wide, None if is_kept is None else ~is_kept)


def _merge(a: _Weighted, b: _Weighted) -> _Weighted:
    peak = lax.stop_gradient(lax.max(a.peak, b.peak))  # No result depends on where the sums are measured from.
    (a_mass, a_weight), (b_mass, b_weight) = a.weights_from(peak), b.weights_from(peak)
    return a.holding(peak, a_mass + b_mass, a.weighted * a_weight + b.weighted * b_weight)


def _empty(state: _Weighted) -> _Weighted:
    return state.holding(*(jnp.full_like(leaf, fill) for leaf, fill in zip(state[:3], (-np.inf, 0, 0))))


def weighted_mean(precision: lax.PrecisionLike = None) -> Reducer:
    """The mean and the logsumexp of elements `(logit, value, is_kept or None)`. All count in the softmax."""

    def times(row: jax.Array, scalar: jax.Array) -> jax.Array:
        return lax.dot_general(row, scalar, (((), ()), ((), ())), precision)

    def share(part: _Weighted, total: _Weighted) -> _Weighted:
        mass, weight = part.weights_from(total.peak)
        return part.holding(jnp.zeros_like(part.peak), mass, times(part.weighted, weight))

    @jax.custom_jvp
    def mean(weighted: jax.Array, mass: jax.Array) -> jax.Array:
        return weighted / mass

    @mean.defjvp
    def _(primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]) -> tuple[jax.Array, jax.Array]:
        # Rounded as in `share`, the cotangents of the two sums cancel at an element that has all the weight.
        result = mean(*primals)
        return result, (tangents[0] + times(result, -tangents[1])) / primals[1]

    def finish(state: _Weighted) -> tuple[jax.Array, jax.Array]:
        is_empty = state.peak == -jnp.inf
        mass = jnp.where(is_empty, 1, state.mass)
        logsumexp = jnp.where(is_empty, -jnp.inf, state.peak + jnp.log(mass))
        return mean(state.weighted, mass.astype(state.weighted.dtype)), logsumexp

    return Reducer(_merge, _empty, _lift, finish, commutative=True, share=share)
