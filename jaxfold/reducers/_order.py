"""Extremes and their positions."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold import Reducer
from jaxfold.reducers import _ties as ties
from jaxfold.reducers._checks import real, static_int
from jaxfold.reducers._elements import leafwise

_SHORT_LIST = 32  # Up to this length, comparing with every entry is quicker than a search.


def _extreme(largest: bool) -> Reducer:
    combine = functools.partial(ties.combine, largest=largest)
    identity = functools.partial(ties.identity, largest=largest)
    return leafwise(ties.Extreme, combine, identity, ties.lift, lambda state: state.value, share=ties.share)


min = _extreme(largest=False)
"""The minimum; ties share the gradient evenly. The dtype's highest value when empty."""

max = _extreme(largest=True)
"""The maximum; ties share the gradient evenly. The dtype's lowest value when empty."""


class _Ranked(NamedTuple):
    value: jax.Array
    position: jax.Array  # -1 where there is no element.

    def map(self, function: Callable[..., jax.Array], *others: "_Ranked") -> "_Ranked":
        return _Ranked(*map(function, self, *others))

    def at(self, slots: jax.Array) -> "_Ranked":
        return self.map(lambda leaf: jnp.take_along_axis(leaf, slots, -1, mode="clip", wrap_negative_indices=False))

    def beats(self, other: "_Ranked", largest: bool = True) -> jax.Array:
        """A NaN beats all numbers, and the lower position wins a tie."""
        is_nan, other_is_nan = self.value != self.value, other.value != other.value
        better = self.value > other.value if largest else self.value < other.value
        unsigned = np.dtype(f"uint{8 * self.position.dtype.itemsize}")  # Makes -1 the last position.
        earlier = self.position.astype(unsigned) < other.position.astype(unsigned)
        return better | ((self.value == other.value) & earlier) | (is_nan & (earlier | ~other_is_nan))


def _choose(condition: jax.Array, chosen: _Ranked, otherwise: _Ranked) -> _Ranked:
    return chosen.map(lambda a, b: jnp.where(condition, a, b), otherwise)


def _lift_ranked(x: jax.Array, position: jax.Array) -> _Ranked:
    return _Ranked(x, jnp.broadcast_to(position, x.shape))


def _unranked(state: _Ranked, largest: bool = True) -> _Ranked:
    return _Ranked._make((ties.worst(state.value.dtype, largest), -1))


def _position_of_extreme(largest: bool) -> Reducer:
    def share(part: _Ranked, total: _Ranked) -> _Ranked:
        value = jnp.where(part.position == total.position, part.value, jnp.zeros_like(part.value))
        return _Ranked(jnp.where(total.position < 0, total.value, value), total.position)

    return leafwise(
        _Ranked,
        lambda a, b: _choose(b.beats(a, largest), b, a),
        lambda state: _unranked(state, largest),
        _lift_ranked,
        lambda state: state.position,
        positional=True,
        share=share,
    )


argmin = _position_of_extreme(largest=False)
"""The lowest position of the minimum; a NaN wins. -1 when empty."""

argmax = _position_of_extreme(largest=True)
"""The lowest position of the maximum; a NaN wins. -1 when empty."""


class TopK(NamedTuple):
    values: jax.Array
    indices: jax.Array


def top_k(k: int) -> Reducer:
    """`(values, indices)` of the `k` largest elements on a new last axis, largest first.

    NaN is the largest value, and the lower position comes first on ties. Slots left over hold the lowest value and -1.
    """
    return _top_k(static_int("k", k, least=1))


@functools.cache
def _top_k(k: int) -> Reducer:
    def lift(x: jax.Array, position: jax.Array) -> _Ranked:
        first = _lift_ranked(real("top_k", x), position)
        pad = lambda leaf, fill: jnp.concatenate([leaf[..., None], jnp.full((*x.shape, k - 1), fill, leaf.dtype)], -1)
        return first.map(pad, _unranked(first)) if k > 1 else first.map(lambda leaf: leaf[..., None])

    finish = lambda state: TopK(*state)
    merge = _merge_short if k <= _SHORT_LIST else _merge_long
    return leafwise(_Ranked, merge, _unranked, lift, finish, positional=True, update=_insert, share=_share_top)


def _insert(top: _Ranked, x: jax.Array, position: jax.Array) -> _Ranked:
    new, k = _lift_ranked(x, position), top.value.shape[-1]
    new = new.map(lambda leaf: leaf[..., None])
    if k == 1:
        return _choose(new.beats(top), new, top)
    # Every leaf hangs on this one cheap test, which most elements fail, so a kernel can branch around the rest.
    may_enter = ~(x < lax.index_in_dim(top.value, k - 1, -1, keepdims=False))
    above = new.map(lambda first, leaf: jnp.concatenate([first, lax.slice_in_dim(leaf, 0, k - 1, axis=-1)], -1), top)
    if k <= _SHORT_LIST:
        inserted = _choose(new.beats(top), _choose(new.beats(above), above, new), top)
    else:
        slots, rank = _slots(top), _count(k, lambda slot: ~new.beats(top.at(slot)), new.value.shape)
        inserted = top.map(lambda old, x, up: jnp.where(slots < rank, old, jnp.where(slots == rank, x, up)), new, above)
    return _choose(may_enter[..., None], inserted, top)


def _slots(top: _Ranked) -> jax.Array:
    return lax.broadcasted_iota(np.int32, top.value.shape, top.value.ndim - 1)


def _count(size: int, holds: Callable[[jax.Array], jax.Array], shape: tuple[int, ...]) -> jax.Array:
    """A binary search for how many of `range(size)` hold, if all those come first."""
    count = jnp.zeros(shape, np.int32)
    for bit in reversed(range(size.bit_length())):
        further = count + (1 << bit)
        count = jnp.where((further <= size) & holds(further - 1), further, count)
    return count


def _merge_long(a: _Ranked, b: _Ranked) -> _Ranked:
    """Each slot searches for how many of the slots before it are filled from `a`."""
    slots = _slots(a)
    taken = _count(slots.shape[-1], lambda n: (n < slots) & ~b.at(slots - 1 - n).beats(a.at(n)), slots.shape)
    first, second = a.at(taken), b.at(slots - taken)
    return _choose(second.beats(first), second, first)


def _merge_short(a: _Ranked, b: _Ranked) -> _Ranked:
    """Each entry moves down by the number of entries in the other list that beat it."""
    overtakes = b.map(lambda leaf: leaf[..., None, :]).beats(a.map(lambda leaf: leaf[..., :, None]))
    slots = _slots(a)
    ranks = jnp.concatenate([slots + overtakes.sum(-1, np.int32), slots + (~overtakes).sum(-2, np.int32)], -1)
    lands = ranks[..., None, :] == slots[..., :, None]
    return a.map(lambda first, second: _pick(lands, jnp.concatenate([first, second], -1)), b)


def _share_top(part: _Ranked, total: _Ranked) -> _Ranked:
    value = _pick(part.position[..., None, :] == total.position[..., :, None], part.value)
    if total.value.shape[-1] > 1:  # For one element this test is a constant, which spares comparing all the pairs.
        first = jnp.where(part.position[..., :1] == total.position, part.value[..., :1], jnp.zeros_like(value))
        value = jnp.where(part.position[..., 1:2] < 0, first, value)
    return _Ranked(jnp.where(total.position < 0, total.value, value), total.position)


def _pick(marks: jax.Array, entries: jax.Array) -> jax.Array:
    """For each row of `marks`, the one of `entries` that it marks, or 0."""
    return jnp.where(marks, entries[..., None, :], jnp.zeros((), entries.dtype)).sum(-1, entries.dtype)
