"""Cuts the ranges of sorted keys at the multiples of a chunk, so that no task waits for a place with many steps.

    keys     a a a b | b b b b | b b c c
    heads    a a a b                 c c      each place walks to the end of the chunk in which it starts
    tails              b b b b   b b          each chunk folds the steps that continue a range
    joined             b b b b   b b b b b b  a scan over the chunks, which restarts at each new place

A place then combines its head with one joined tail, that of the chunk in which it ends.
"""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import clamp, index_dtype, leading, row_at, unravel
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like, reindexed
from jaxfold._plan.split import in_chunks, partial_states
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays


def in_pieces(ranged: Planned, keyed: Sequence[int], keys: Operand, chunk: int) -> list[jax.Array]:
    """The finals of a loop whose bounds are the ranges. The view of `keys` numbers the place of each step."""
    return _heads(ranged, keyed, _joined(ranged, keyed, _tails(ranged, keyed, keys, chunk), keys, chunk), chunk)


def _without_places(grid: Sequence[int], keyed: Sequence[int]) -> tuple[int, ...]:
    return tuple(1 if axis in keyed else extent for axis, extent in enumerate(grid))


def _tails(ranged: Planned, keyed: Sequence[int], keys: Operand, chunk: int) -> list[jax.Array]:
    """For each chunk, the `partial_states` of the steps that continue a range from an earlier chunk."""
    grid, pieces = ranged.grid, in_chunks(ranged, chunk)
    counter = pieces.counter(len(grid), index_dtype(ranged.length))
    pieces, piece = pieces.with_operand(counter)

    def continued(views: Views) -> list[jax.Array]:
        start, stop = ranged.part("bounds")(views)
        return [start, jnp.where(start < views[piece] * chunk, stop, start)]

    def coordinate(axis: int, keys: jax.Array, piece: jax.Array) -> jax.Array:
        """Of the place that the chunk's first step visits."""
        sizes = [grid[each] for each in keyed]
        return unravel(clamp(row_at(keys, piece * chunk), math.prod(sizes) - 1), sizes)[keyed.index(axis)]

    pieces = pieces.replace(bounds=continued, typical=min(chunk, -(-ranged.expected_steps // 2))).traced()
    for axis in keyed:
        pieces = reindexed(pieces, axis, functools.partial(coordinate, axis), keys.along((*keys.dims, None)), counter)
    return partial_states(pieces.replace(grid=_without_places(pieces.grid, keyed)))


def _joined(ranged: Planned, keyed: Sequence[int], tails: Arrays, keys: Operand, chunk: int) -> list[jax.Array]:
    """The state has two more leaves than the loop's: whether any step ran, and whether a new place began."""
    last, count = len(ranged.grid), len(tails[0])
    dims = leading([last, *range(last)], last + 1)
    scan = like(ranged, grid=_without_places(ranged.grid, keyed), length=count)
    scan, stored = scan.with_operands(Operand(leaf, dims) for leaf in tails)
    scan, (all_keys, piece) = scan.with_operands([keys, scan.counter(last, index_dtype(ranged.length))])

    def empty(views: Views) -> list[jax.Array]:
        return [*ranged.part("identity")(views), jnp.zeros((), bool), jnp.zeros((), bool)]

    def combine(views: Views, first: Arrays, second: Arrays) -> list[jax.Array]:
        merged = _merged(ranged, views, first[:-2], second[:-1])
        chosen = [lax.select(second[-1], *pair) for pair in zip(second[:-1], [*merged, first[-2] | second[-2]])]
        return [*chosen, first[-1] | second[-1]]

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        before, now = (row_at(views[all_keys], jnp.maximum(views[piece] - back, 0) * chunk) for back in (1, 0))
        state = combine(views, state, [*views[stored], before != now])
        return [*state, *state[:-1]]

    functions = dict(enter=empty, identity=empty, step=step, combine=combine, leave=lambda views, state: [])
    return scan.replace(**functions, stacked_dims=(dims,) * len(tails)).bind()


def _merged(ranged: Planned, views: Views, state: Arrays, tail: Arrays) -> list[jax.Array]:
    return lax.cond(tail[-1], lambda: ranged.part("combine")(views, state, tail[:-1]), lambda: list(state))


def _heads(ranged: Planned, keyed: Sequence[int], tails: Arrays, chunk: int) -> list[jax.Array]:
    whole_range = ranged.part("bounds")
    dims = tuple(None if axis in keyed else axis + 1 for axis in range(len(ranged.grid)))
    heads, stored = ranged.with_operands(Operand(leaf, (*dims, None)) for leaf in tails)

    def head(views: Views) -> list[jax.Array]:
        start, stop = whole_range(views)
        return [start, start + jnp.minimum(stop - start, chunk - lax.rem(start, start.dtype.type(chunk)))]

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        stop = whole_range(views)[1]
        has_tail = head(views)[1] < stop
        # The places that have none all read the same one, which the cache keeps.
        piece = jnp.where(has_tail, lax.div(stop - 1, stop.dtype.type(chunk)), 0)
        *tail, ran = (row_at(lax.squeeze(view, range(1, len(keyed) + 1)), piece) for view in views[stored])
        return ranged.part("leave")(views, _merged(ranged, views, state, [*tail, ran & has_tail]))

    return heads.replace(bounds=head, leave=leave, typical=min(chunk, ranged.expected_steps)).bind()
