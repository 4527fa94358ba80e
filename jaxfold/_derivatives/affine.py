"""The steps of a backward walk are affine in its state, so a scan's gradient can be parallel along its axis too."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._derivatives.calculus import zeros
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Shaped
from jaxfold.reducers._scaled import exponent_of, saturated, shifted

# The state and the work grow with the square of the number of reals in the state.
_MOST_REALS = 4
_NO_EXPONENT = -(2**29)  # Below that of any float, and far from overflowing an int32.


def _is_zero(vector: Arrays) -> jax.Array:
    return functools.reduce(jnp.logical_and, [(leaf == 0).all() for leaf in vector])


def _normalised(column: Arrays, exponent: jax.Array) -> list[jax.Array]:
    """The same column with its largest finite entry just below 1, followed by its new exponent."""
    finite = [jnp.where(jnp.isfinite(leaf), leaf, 0) for leaf in column]
    largest = functools.reduce(jnp.maximum, [exponent_of(leaf).max(initial=_NO_EXPONENT) for leaf in finite])
    shift = jnp.where(_is_zero(finite), 0, largest + 1)
    return [*(shifted(leaf, -shift, 2) for leaf in column), saturated(exponent + shift)]


def _weighted(leaf: jax.Array, weight: jax.Array, is_own: jax.Array) -> jax.Array:
    """An inf or NaN in one entry of the state does not spoil another that it never reaches."""
    weight = jnp.where((leaf == 0) & ~jnp.isfinite(weight) & ~is_own, 0, weight)
    return weight.astype(leaf.dtype) * leaf


def composable(
    walk: Loop, avals: Sequence[Shaped], transposed: Callable[[Views], Callable[..., Sequence[Arrays]]]
) -> Loop:
    """Gives a walk with a tiny state a `combine`, by also carrying where its steps take each vector of a basis.

    `transposed(views)` is the linear part of a step, as a `pullback` whose second argument is the state.

    Sound in any grouping: each such column has an exponent of its own, so only its product with a state can overflow.
    """
    count, units_of = len(avals), lambda aval: (1, 1j) if jnp.issubdtype(aval.dtype, jnp.complexfloating) else (1,)
    if not 0 < sum(aval.size * len(units_of(aval)) for aval in avals) <= _MOST_REALS:
        return walk
    basis = [
        (n, index, unit) for n, aval in enumerate(avals) for index in np.ndindex(aval.shape) for unit in units_of(aval)
    ]

    def units() -> list[jax.Array]:
        leaves: list[jax.Array] = []
        for leaf, index, unit in basis:
            arrays = [np.zeros(aval.shape, aval.dtype) for aval in avals]
            arrays[leaf][index] = unit
            leaves += [*map(jnp.asarray, arrays), jnp.zeros((), np.int32)]
        return leaves

    def columns(state: Arrays) -> list[tuple[Arrays, jax.Array]]:
        return [(state[first : first + count], state[first + count]) for first in range(count, len(state), count + 1)]

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        assert walk.step is not None
        results, linear = walk.step(views, state[:count]), transposed(views)
        moved = [_normalised(linear(list(column))[1], exponent) for column, exponent in columns(state)]
        return [*results[:count], *(leaf for column in moved for leaf in column), *results[count:]]

    def combine(views: Views, first: Arrays, second: Arrays) -> list[jax.Array]:
        exponents = [exponent for _, exponent in columns(second)]

        def terms(vector: Arrays) -> list[Arrays]:
            """Each column of `second`, without its exponent, times its entry of `vector`."""
            weights = [(jnp.real if unit == 1 else jnp.imag)(vector[leaf][index]) for leaf, index, unit in basis]
            return [
                [_weighted(leaf, weight, is_own=own != 0) for leaf, own in zip(column, start)]
                for weight, (start, _), (column, _) in zip(weights, columns([*vector, *units()]), columns(second))
            ]

        def total(terms: Sequence[Arrays], unit: jax.Array | int) -> list[jax.Array]:
            scaled = [[shifted(leaf, exponent - unit) for leaf in term] for term, exponent in zip(terms, exponents)]
            return [functools.reduce(jnp.add, addends) for addends in zip(*scaled)]

        merged, lowest = list(map(jnp.add, total(terms(first), 0), second)), functools.reduce(jnp.minimum, exponents)
        for column, exponent in columns(first):
            found = terms(column)
            sizes = (jnp.where(_is_zero(term), lowest, size) for term, size in zip(found, exponents))
            unit = functools.reduce(jnp.maximum, sizes)
            merged += _normalised(total(found, unit), exponent + unit)
        return merged

    return walk.replace(
        enter=lambda views: [*walk.enter(views), *units()],
        identity=lambda views: [*zeros(avals), *units()],
        step=step,
        combine=combine,
        leave=lambda views, state: walk.leave(views, state[:count]),
    )
