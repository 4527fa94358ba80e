"""Runs a loop with a key by finding each place's steps next to each other, so that places are independent."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._errors import UnsupportedError
from jaxfold._loop.dims import clamp, in_range, index_dtype, leading, take
from jaxfold._loop.grid import tabulate
from jaxfold._loop.grouping import sorted_into_runs
from jaxfold._loop.inline import flatten
from jaxfold._loop.merging import merging
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like, reindexed, search, with_grid_axis
from jaxfold._loop.spec import L, Loop
from jaxfold._plan.split import in_chunks, partial_states
from jaxfold._plan.tables import in_tables
from jaxfold._schedule.features import visits_few_places
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays


def as_ranges(loop: Planned, chunk: int | None = None) -> list[jax.Array]:
    """For sorted keys. With a `combine`, long ranges are cut at the multiples of `chunk`."""
    axes = [axis for axis in loop.axes_of(loop.part("key")) if axis < len(loop.grid)]
    return _by_ranges(loop, tabulate(loop, loop.part("key"), [*axes, len(loop.grid)])[0].array, axes, chunk)


def grouped(loop: Planned, chunk: int | None) -> list[jax.Array]:
    """For any keys: XLA sorts them, stably."""
    loop, places, along = _with_stored_steps(loop), _place_count(loop), len(loop.grid)
    flat = _with_flat_key(loop)
    axes = [axis for axis in flat.axes_of(flat.part("key")) if axis < along]
    (keys,), positions, order, starts_run = sorted_into_runs(
        [tabulate(flat, flat.part("key"), [*axes, along])[0].array]
    )
    dims = leading([*axes, along], along + 1)
    # Steps that do not run have gone to the end, under a key past the last place.
    loop = _permuted(loop.replace(bounds=None, guard=None), Operand(order, dims))
    if not loop.stacked_dims and not visits_few_places(loop):
        return _by_ranges(loop, keys, axes, chunk)

    ends = _searched(loop, keys, keys, "right").astype(positions.dtype)
    stops = jnp.where(keys == places, positions + 1, jnp.where(starts_run, ends, positions))
    results = _by_runs(loop, Operand(keys, dims), stops, axes)
    if not loop.stacked_dims:
        return results
    rank = Operand(lax.sort_key_val(order, positions, len(axes))[1], dims)
    in_sorted_order = map(Operand, results[loop.final_count :], loop.stacked_dims)
    return results[: loop.final_count] + [_unsorted(loop, stacked, rank) for stacked in in_sorted_order]


def _with_stored_steps(loop: Planned) -> Planned:
    """Stores the keys and what each step brings, both from one kernel, if they are computed from the same floats.

    XLA might round a coordinate into one cell, and the kernel then compute the weight of its neighbour.
    """
    key, step = loop.part("key"), loop.part("step")
    shared = (loop.operands[number].value.dtype for number in set(key.uses) & set(step.uses))
    if not any(jnp.issubdtype(dtype, jnp.inexact) for dtype in shared):
        return loop
    if loop.combine is None or loop.stacked_dims or set(loop.keyed) & set(loop.axes_of(step)):
        return loop
    free = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]
    dims, count = leading(free, len(loop.extents)), len(loop.keyed)
    storing = like(
        loop,
        grid=tuple(1 if axis in loop.keyed else extent for axis, extent in enumerate(loop.grid)),
        length=loop.length,
        bounds=loop.bounds,
        guard=loop.guard,
        step=lambda views, _: [*key(views), *step(views, loop.part("identity")(views))],
        stacked_dims=(dims,) * (count + len(loop.state_avals)),
    )
    wider, stored = loop.with_operands(Operand(array, dims) for array in storing.bind())
    return wider.replace(
        key=lambda views: views[stored[:count]],
        step=lambda views, state: loop.part("combine")(views, state, views[stored[count:]]),
        lift=loop.lift and (lambda views: views[stored[count:]]),
    ).traced()


def _permuted(loop: L, order: Operand) -> L:
    """The loop that reads at each position what `loop` reads at the position that `order` gives."""
    return reindexed(loop, len(loop.grid), lambda position: position, order)


def _place_count(loop: Planned) -> int:
    count = loop.places
    if jax.dtypes.canonicalize_dtype(index_dtype(count + 1)) != index_dtype(count + 1):
        raise UnsupportedError(f"grouping the updates of {count} places needs jax_enable_x64")
    return count


def _with_flat_key(loop: Planned) -> Planned:
    """Its key is the number of the place in row-major order, or how many there are if the step does not run."""
    places = _place_count(loop)
    counted, position = loop.with_operand(loop.counter(len(loop.grid), index_dtype(loop.length)))

    def flat_key(views: Views) -> list[jax.Array]:
        number, runs = jnp.zeros((), index_dtype(places + 1)), list(loop.guard(views)) if loop.guard else []
        if loop.bounds:
            start, stop = (clamp(bound, loop.length) for bound in loop.bounds(views))
            runs += [start <= views[position], views[position] < stop]
        for key, axis in zip(loop.part("key")(views), loop.keyed):
            runs.append(in_range(key, loop.grid[axis]))
            number = number * loop.grid[axis] + key.astype(number.dtype)
        return [jnp.where(functools.reduce(jnp.logical_and, runs), number, places)]

    return counted.replace(key=flat_key).traced()


def _searched(loop: Loop, ascending: jax.Array, queries: jax.Array, side: str) -> jax.Array:
    """Searches along the last dimension. 1-D queries serve for all the others."""
    find: Callable[[jax.Array, jax.Array], jax.Array] = functools.partial(search, loop, side=side)
    for _ in ascending.shape[:-1]:
        find = jax.vmap(find, (0, 0 if queries.ndim > 1 else None))
    return find(ascending, queries)


def _at(table: jax.Array, index: jax.Array | int) -> jax.Array:
    return take(table, (0,), [index])


def _by_ranges(loop: Planned, keys: jax.Array, axes: Sequence[int], chunk: int | None) -> list[jax.Array]:
    """`keys` numbers the place of each step, ascending; its leading dimensions are the grid axes `axes`."""
    ranged = _with_ranges(loop, keys, axes)
    if chunk is None or loop.combine is None or loop.reverse or loop.length <= chunk or not loop.state_avals:
        return ranged.replace(ragged=True).bind()
    return _heads(ranged, loop.keyed, _tails(ranged, loop.keyed, keys, axes, chunk), chunk)


def _with_ranges(loop: Planned, keys: jax.Array, axes: Sequence[int]) -> Planned:
    """The loop without a key, whose bounds hold the steps of each place."""
    places = _place_count(loop)
    is_wide_enough = keys.dtype.itemsize >= np.dtype(np.int32).itemsize and places <= np.iinfo(keys.dtype).max
    numbers = jnp.arange(places + 1, dtype=keys.dtype if is_wide_enough else index_dtype(places + 1))
    firsts = Operand(_searched(loop, keys, numbers, "left"), leading(axes, len(loop.extents)))
    ranged, offsets = loop.without_key().with_operand(firsts)
    ranged, coordinates = ranged.with_operands(loop.counter(axis, index_dtype(places + 1)) for axis in loop.keyed)

    def bounds(views: Views) -> list[jax.Array]:
        place: jax.Array | int = 0
        for axis, coordinate in zip(loop.keyed, views[coordinates]):
            place = place * loop.grid[axis] + coordinate
        start, stop = _at(views[offsets], place), _at(views[offsets], place + 1)
        if loop.bounds is None:
            return [start, stop]
        low, high = (clamp(bound, loop.length) for bound in loop.bounds(views))
        return [jnp.maximum(start, low), jnp.minimum(stop, high)]

    return ranged.replace(bounds=bounds).traced()


def _tails(ranged: Planned, keyed: Sequence[int], keys: jax.Array, axes: Sequence[int], chunk: int) -> list[jax.Array]:
    """For each chunk, the `partial_states` of the steps that continue a range from an earlier chunk."""
    grid, pieces = ranged.grid, in_chunks(ranged, chunk)
    counter = pieces.counter(len(grid), index_dtype(ranged.length))
    pieces, piece = pieces.with_operand(counter)

    def continued(views: Views) -> list[jax.Array]:
        start, stop = ranged.part("bounds")(views)
        return [start, jnp.where(start < views[piece] * chunk, stop, start)]

    def coordinate(axis: int, keys: jax.Array, piece: jax.Array) -> jax.Array:
        """Of the place that the chunk's first step visits."""
        place = clamp(_at(keys, piece * chunk), math.prod(grid[each] for each in keyed) - 1)
        return place // math.prod(grid[later] for later in keyed[keyed.index(axis) + 1 :]) % grid[axis]

    pieces, all_keys = pieces.replace(bounds=continued).traced(), Operand(keys, leading(axes, len(pieces.extents)))
    for axis in keyed:
        pieces = reindexed(pieces, axis, functools.partial(coordinate, axis), all_keys, counter)
    return partial_states(pieces.replace(grid=tuple(1 if a in keyed else n for a, n in enumerate(pieces.grid))))


def _heads(ranged: Planned, keyed: Sequence[int], tails: Arrays, chunk: int) -> list[jax.Array]:
    """Each place walks its range to the end of the chunk in which that starts, and then merges in its tails."""
    whole_range = ranged.part("bounds")
    dims = tuple(None if axis in keyed else axis + 1 for axis in range(len(ranged.grid)))
    heads, stored = ranged.with_operands(Operand(leaf, (*dims, None)) for leaf in tails)

    def head(views: Views) -> list[jax.Array]:
        start, stop = whole_range(views)
        return [start, start + jnp.minimum(stop - start, chunk - lax.rem(start, start.dtype.type(chunk)))]

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        start, stop = whole_range(views)
        pieces = [lax.squeeze(view, range(1, len(keyed) + 1)) for view in views[stored]]
        combine = lambda _, first, second: ranged.part("combine")(views, first, second)
        place = like(ranged, grid=(), operands=(), enter=lambda _: state, combine=combine)
        rest = merging(place, len(tails[0]), pieces, (0,), len(state)).without_combine()
        later_chunks = lambda _: [lax.div(edge, edge.dtype.type(chunk)) + 1 for edge in (start, stop - 1)]
        return ranged.part("leave")(views, rest.replace(bounds=later_chunks).bind())

    return heads.replace(bounds=head, leave=leave, ragged=True).bind()


def _by_runs(loop: Planned, keys: Operand, stops: jax.Array, axes: Sequence[int]) -> list[jax.Array]:
    """Each position that starts a run of equal `keys` walks that run, up to its entry in `stops`."""
    places, last = _place_count(loop), len(loop.grid)
    loop, key = loop.with_operand(keys)

    def spread(walk: Planned) -> Planned:
        walk = with_grid_axis(walk, walk.length)
        walk, run = walk.with_operands(
            [walk.counter(last, stops.dtype), Operand(stops, leading([*axes, last], last + 2))]
        )
        return flatten(walk.replace(bounds=lambda views: views[run], ragged=True, unique=False).traced(), primal=True)

    return in_tables(loop.replace(guard=lambda views: [lax.lt(views[key], views[key].dtype.type(places))]), spread)


def _unsorted(loop: Loop, stacked: Operand, rank: Operand) -> jax.Array:
    copy = like(
        loop,
        grid=tuple(1 if axis in loop.keyed else extent for axis, extent in enumerate(loop.grid)),
        length=loop.length,
        operands=(stacked,),
        step=lambda views, _: [views[stacked.handle]],
        stacked_dims=(stacked.dims,),
    )
    return _permuted(copy.traced(), rank).bind()[0]
