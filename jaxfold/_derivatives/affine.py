"""The steps of a backward walk are affine in its state, so a scan's gradient can be parallel along its axis too."""

import functools
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfold._derivatives.calculus import zeros
from jaxfold._loop.spec import Loop

# The state and the work grow with the square of the number of reals in the state.
_MOST_REALS = 4


def composable(walk: Loop, avals: Sequence[Any], transposed: Any) -> Loop:
    """Gives a walk with a tiny state a `combine`, by also carrying where its steps take each vector of a basis.

    `transposed(views)` is the linear part of a step, as a `pullback` whose second argument is the state.
    """
    count, units_of = len(avals), lambda aval: (1, 1j) if jnp.issubdtype(aval.dtype, jnp.complexfloating) else (1,)
    if not 0 < sum(aval.size * len(units_of(aval)) for aval in avals) <= _MOST_REALS:
        return walk
    basis = [
        (n, index, unit) for n, aval in enumerate(avals) for index in np.ndindex(aval.shape) for unit in units_of(aval)
    ]

    def units() -> list[Any]:
        leaves: list[Any] = []
        for leaf, index, unit in basis:
            arrays = [np.zeros(aval.shape, aval.dtype) for aval in avals]
            arrays[leaf][index] = unit
            leaves += map(jnp.asarray, arrays)
        return leaves

    def columns(state: Sequence[Any]) -> list[list[Any]]:
        return [list(state[first : first + count]) for first in range(count, len(state), count)]

    def step(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        results, linear = walk.step(views, state[:count]), transposed(views)
        return [*results[:count], *(leaf for column in columns(state) for leaf in linear(column)[1]), *results[count:]]

    def combine(views: Sequence[Any], first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        def carried(vector: Sequence[Any]) -> list[Any]:
            weights = [(jnp.real if unit == 1 else jnp.imag)(vector[leaf][index]) for leaf, index, unit in basis]
            products = [[w.astype(leaf.dtype) * leaf for leaf in column] for w, column in zip(weights, columns(second))]
            return [functools.reduce(jnp.add, addends) for addends in zip(*products)]

        return [*map(jnp.add, carried(first), second), *(leaf for column in columns(first) for leaf in carried(column))]

    return walk.replace(
        enter=lambda views: [*walk.enter(views), *units()],
        identity=lambda views: [*zeros(avals), *units()],
        step=step,
        combine=combine,
        leave=lambda views, state: walk.leave(views, state[:count]),
    )
