"""The reducer for each kind of total.

The built-in extremes and moments keep all their states for a derivative if their elements are computed, and that is
the large array again. These two need only the final state.
"""

import functools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold import reducers
from jaxfold._fuse.totals import Total
from jaxfold._loop.spec import wide
from jaxfold._reducer import Reducer
from jaxfold._terms.term import points_of
from jaxfold.reducers import _ties as ties


class _Best(NamedTuple):
    extreme: ties.Extreme
    positions: jax.Array  # The sum of those of the ties, and so the position of an extreme that has no tie.


def _is_best(part: _Best, best: jax.Array) -> jax.Array:
    """By their bits, which a derivative's loops compute alike (see `Loop.recomputed`). A NaN always wins."""
    value, integer = part.extreme.value, np.dtype(f"int{8 * best.dtype.itemsize}")
    own, other = (lax.bitcast_convert_type(jnp.where(x == 0, 0, x), integer) for x in (value, best))
    return (own == other) | (value != value)


def _merge_best(largest: bool, a: _Best, b: _Best) -> _Best:
    merged = ties.combine(a.extreme, b.extreme, largest=largest)
    first, second = (jnp.where(_is_best(part, merged.value), part.positions, 0) for part in (a, b))
    return _Best(merged, first + second)


def _share_best(part: _Best, total: _Best) -> _Best:
    """Only ties are found by their value. A single extreme is found by its position, however it is rounded."""
    (value, own), count, is_best = part.extreme, total.extreme.ties, _is_best(part, total.extreme.value)
    assert own is not None and count is not None
    counted = jnp.where(jnp.where(count == 1, (own == 1) & (part.positions == total.positions), is_best), own, 0)
    shared = ties.Extreme(ties.fraction(value, counted, count), jnp.where(is_best, own, 0))
    return _Best(shared, jnp.where(is_best, part.positions, 0))


def extreme(largest: bool) -> Reducer:
    """Its result is the value and the number of ties."""
    return Reducer(
        functools.partial(_merge_best, largest),
        lambda state: (ties.identity(state.extreme, largest=largest), 0),
        lambda x, position: _Best(ties.lift(x), jnp.broadcast_to(position, x.shape)),
        lambda state: state.extreme,
        commutative=True,
        positional=True,
        share=_share_best,
    )


class _Deviations(NamedTuple):
    size: jax.Array
    mean: jax.Array
    squares: jax.Array  # Of the distances from the mean.

    def weight_in(self, size: jax.Array) -> jax.Array:
        return self.size.astype(self.mean.dtype) / jnp.maximum(size, 1).astype(self.mean.dtype)


def _merge_deviations(a: _Deviations, b: _Deviations) -> _Deviations:
    size, gap = a.size + b.size, b.mean - a.mean
    moved = gap * b.weight_in(size)
    return _Deviations(size, a.mean + moved, a.squares + b.squares + gap * a.size.astype(gap.dtype) * moved)


def _share_deviations(part: _Deviations, total: _Deviations) -> _Deviations:
    gap = part.mean - total.mean
    squares = part.squares + gap * part.size.astype(gap.dtype) * gap
    return _Deviations(part.size, part.mean * part.weight_in(total.size), squares)


_SQUARES = Reducer(
    _merge_deviations,
    (0, 0, 0),
    lambda x: _Deviations(jnp.ones(x.shape, np.int32), x.astype(wide(x.dtype)), jnp.zeros(x.shape, wide(x.dtype))),
    lambda state: state.squares,
    commutative=True,
    share=_share_deviations,
)


def reducer_of(total: Total) -> Reducer:
    if total.slots:
        return reducers.top_k(points_of(total.slots.axes))
    if total.kind in ("max", "min") and total.element.is_float:
        return extreme(largest=total.kind == "max")
    return (
        _SQUARES
        if total.kind == "squares"
        else getattr(reducers, {"or": "max", "and": "min"}.get(total.kind, total.kind))
    )
