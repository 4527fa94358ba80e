"""The built-in reducers for `plain_loops`, from their documented meanings. Each `combine` takes one more element."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import lax


@dataclasses.dataclass(frozen=True)
class Reducer:
    combine: Callable
    identity: Any
    lift: Callable = lambda element: element
    finish: Callable = lambda state: state
    commutative: bool = False
    positional: bool = False
    share: Callable | None = None

    def on(self, fn):
        return dataclasses.replace(self, lift=lambda element, *position: self.lift(fn(element), *position))


def _wide(x):
    if jnp.issubdtype(x.dtype, jnp.floating):
        return x.astype(jnp.promote_types(x.dtype, "float32"))
    return x[None].sum(0)  # The type that `jnp` sums in.


def _worst(dtype, largest):
    if dtype == jnp.bool_:
        return not largest
    if jnp.issubdtype(dtype, jnp.floating):
        return -jnp.inf if largest else jnp.inf
    return jnp.iinfo(dtype).min if largest else jnp.iinfo(dtype).max


def _beats(a, b, largest):
    return (a > b if largest else a < b) | (jnp.isnan(a) & ~jnp.isnan(b))


sum = Reducer(jnp.add, 0, _wide)
prod = Reducer(jnp.multiply, 1, _wide)
count = Reducer(jnp.add, 0, lambda x: jnp.ones(x.shape, int))


def _spread(state, new):
    (size, mean, variance), x = state, new[1]
    weight = 1 / (size + 1)
    return size + 1, mean + (x - mean) * weight, (1 - weight) * (variance + weight * (x - mean) * (x - mean))


moments = Reducer(_spread, (0, 0, 0), lambda x: (_wide(x),) * 3, lambda state: state[1:])
mean = Reducer(
    lambda state, new: (state[0] + 1, state[1] + new[1]),
    (0, 0),
    lambda x: (_wide(x),) * 2,
    lambda state: state[1] / jnp.maximum(state[0], 1),
)


def _extreme(largest):
    """The state is the mean of the tied values, which shares the gradient evenly, and how many they are."""

    def combine(state, new):
        (best, ties), x = state, new[0]
        wins, tied = _beats(x, best, largest), x == best
        ties = jnp.where(wins, 1, ties + tied)
        if jnp.issubdtype(x.dtype, jnp.floating):
            best = best + (jnp.where(tied, x - best, 0) / jnp.maximum(ties, 1)).astype(x.dtype)
        return jnp.where(wins, x, best), ties

    identity = lambda types: (_worst(types[0].dtype, largest), 0)
    return Reducer(combine, identity, lambda x: (x, jnp.ones(x.shape, "int32")), lambda state: state[0])


min, max = _extreme(False), _extreme(True)


def top_k(k, largest=True):
    def insert(state, new):
        (values, positions), (x, position) = state, new
        ahead = (positions < 0) | _beats(x, values, largest) | (~_beats(values, x, largest) & (position < positions))
        pushed = jnp.roll(ahead, 1, -1) & (jnp.arange(k) > 0)
        shifted = lambda old, entry: jnp.where(pushed, jnp.roll(old, 1, -1), jnp.where(ahead, entry, old))
        return shifted(values, x), shifted(positions, position)

    lift = lambda x, position: (jnp.broadcast_to(x[..., None], (*x.shape, k)), jnp.full((*x.shape, k), position))
    return Reducer(insert, lambda types: (_worst(types[0].dtype, largest), -1), lift, positional=True)


argmin, argmax = (dataclasses.replace(top_k(1, largest), finish=lambda s: s[1][..., 0]) for largest in (False, True))


def _leading(x, like):
    return x.reshape(x.shape + (1,) * (like.ndim - x.ndim))


def _weigh(state, new):
    peak = lax.stop_gradient(jnp.maximum(state[0], new[0]))
    old, added = (jnp.exp(logit - jnp.where(peak == -jnp.inf, 0, peak)) for logit in (state[0], new[0]))
    return peak, state[1] * old + added, state[2] * _leading(old, new[2]) + new[2] * _leading(added, new[2])


def _weighted(state):
    peak, mass, total = state
    mass = jnp.where(mass == 0, 1, mass)
    return total / _leading(mass, total), peak + jnp.log(mass)


softmax_mean = Reducer(_weigh, (-jnp.inf, 0, 0), lambda e: (_wide(e[0]), _wide(e[0]), _wide(e[1])), _weighted)
logsumexp = Reducer(_weigh, (-jnp.inf, 0, 0), lambda x: (_wide(x),) * 3, lambda state: _weighted(state)[1])
affine = Reducer(
    lambda state, new: (new[0] * state[0], new[0] * state[1] + new[1]),
    (1, 0),
    lambda element: tuple(jnp.broadcast_arrays(*map(_wide, element))),
    lambda state: state[1],
)
