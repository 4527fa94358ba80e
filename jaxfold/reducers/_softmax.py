"""The online softmax."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike

from jaxfold import Reducer
from jaxfold._types import Tree
from jaxfold.reducers._checks import pair, real
from jaxfold.reducers._elements import inexact, leafwise, zeros


class _Softmax(NamedTuple):
    peak: jax.Array
    mass: jax.Array  # The sum of `exp(logit - peak)`.
    weighted: Tree  # The sum of `exp(logit - peak) * value`; None for `logsumexp`.

    def is_empty(self) -> jax.Array:
        return self.peak == -jnp.inf

    def divisor(self) -> jax.Array:
        return jnp.where(self.is_empty(), 1, self.mass)

    def logsumexp(self) -> jax.Array:
        return jnp.where(self.is_empty(), -jnp.inf, self.peak + jnp.log(self.divisor()))

    def sums_from(self, peak: jax.Array) -> tuple[jax.Array, Tree]:
        """`mass` and `weighted`, measured from a higher peak."""
        scale = jnp.exp(self.peak - jnp.where(jnp.isfinite(peak), peak, 0))
        return self.mass * scale, jax.tree.map(lambda leaf: leaf * _leading(scale, leaf.ndim), self.weighted)


def _leading(x: jax.Array, rank: int) -> jax.Array:
    """`x` with trailing dimensions of size 1, up to `rank`."""
    return lax.expand_dims(x, range(x.ndim, rank))


def _lift_softmax(name: str, logit: ArrayLike, value: Tree) -> _Softmax:
    logit = inexact(real(name, jnp.asarray(logit)))

    def spread(leaf: ArrayLike) -> jax.Array:
        leaf = _leading(inexact(jnp.asarray(leaf)), logit.ndim)
        if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(logit.shape, leaf.shape)):
            raise ValueError(
                f"reducer {name} needs the logit to broadcast against the leading dimensions of the value, "
                f"but xs or the prologue gives shapes {logit.shape} and {leaf.shape}"
            )
        shape = jnp.broadcast_shapes(_leading(logit, leaf.ndim).shape, leaf.shape)
        return jnp.broadcast_to(leaf.astype(jnp.promote_types(leaf.dtype, logit.dtype)), shape)

    return _Softmax(logit, jnp.ones_like(logit), jax.tree.map(spread, value))


def _merge_softmax(a: _Softmax, b: _Softmax) -> _Softmax:
    peak = lax.stop_gradient(lax.max(a.peak, b.peak))  # No result depends on where the sums are measured from.
    return _Softmax(peak, *jax.tree.map(lax.add, a.sums_from(peak), b.sums_from(peak)))


def _share_softmax(part: _Softmax, total: _Softmax) -> _Softmax:
    return _Softmax(jnp.zeros_like(part.peak), *part.sums_from(total.peak))


def _empty_softmax(state: _Softmax) -> _Softmax:
    return _Softmax._make((-np.inf, 0, zeros(state.weighted)))


logsumexp = leafwise(
    _Softmax,
    _merge_softmax,
    _empty_softmax,
    lambda x: _lift_softmax("logsumexp", x, None),
    _Softmax.logsumexp,
    share=_share_softmax,
)
"""`log(sum(exp(x)))`, computed stably. -inf when empty."""


class SoftmaxMean(NamedTuple):
    mean: Tree
    logsumexp: jax.Array


@jax.custom_jvp
def _mean(weighted: jax.Array, mass: jax.Array) -> jax.Array:
    return weighted / mass


@_mean.defjvp
def _mean_jvp(
    primals: tuple[jax.Array, jax.Array], tangents: tuple[jax.Array, jax.Array]
) -> tuple[jax.Array, jax.Array]:
    # In this form, the cotangents of the two sums cancel exactly at an element that has all the weight.
    mean = _mean(*primals)
    return mean, (tangents[0] + mean * -tangents[1]) / primals[1]


def _finish_softmax_mean(state: _Softmax) -> SoftmaxMean:
    divisor = state.divisor()
    means = jax.tree.map(lambda leaf: _mean(leaf, _leading(divisor, leaf.ndim).astype(leaf.dtype)), state.weighted)
    return SoftmaxMean(means, state.logsumexp())


softmax_mean = Reducer(
    _merge_softmax,
    _empty_softmax,
    lambda element: _lift_softmax("softmax_mean", *pair("softmax_mean", "(logit, value)", element)),
    _finish_softmax_mean,
    commutative=True,
    share=_share_softmax,
)
"""`(mean, logsumexp)` of elements `(logit, value)`: the values weighted by the softmax of the logits.

The logit's dimensions broadcast against the value's leading ones. 0 and -inf when empty.
"""
