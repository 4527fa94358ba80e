"""Runs a loop with a key by finding each place's steps next to each other, so that places are independent."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._errors import UnsupportedError
from jaxfold._loop.dims import Dims, in_range, index_dtype, leading, row_at
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import flatten
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like, reindexed, search, with_grid_axis
from jaxfold._loop.spec import L, Loop
from jaxfold._plan.hot import in_pieces
from jaxfold._plan.sorting import sorted_by
from jaxfold._plan.tables import in_tables
from jaxfold._schedule.features import visits_few_places
from jaxfold._schedule.planned import Planned

_SORTED_ALONG = ("float16", "bfloat16", "float32", "int32", "uint32")


def as_ranges(loop: Planned, chunk: int | None = None) -> list[jax.Array]:
    """For sorted keys. With a `combine`, long ranges are cut at the multiples of `chunk`."""
    axes = [axis for axis in loop.axes_of(loop.part("key")) if axis < len(loop.grid)]
    return _by_ranges(loop, tabulate(loop, loop.part("key"), [*axes, len(loop.grid)])[0].array, axes, chunk)


def grouped(loop: Planned, chunk: int | None) -> list[jax.Array]:
    """For any keys: XLA sorts them, stably."""
    loop, places, along = _with_stored_steps(loop), _place_count(loop), len(loop.grid)
    flat = _with_flat_key(loop)
    axes = [axis for axis in flat.axes_of(flat.part("key")) if axis < along]
    dims, keys = leading([*axes, along], along + 1), tabulate(flat, flat.part("key"), [*axes, along])[0].array
    # Steps that do not run go to the end, under a key past the last place.
    loop, by_ranges = loop.replace(bounds=None, guard=None), not loop.stacked_dims and not visits_few_places(loop)
    if by_ranges and (lone := _lone_scalar(loop, dims)):  # Taking it along costs less than gathering it.
        keys, values = sorted_by(keys, places, lone.array)
        loop = loop.with_operand_values(values if operand is lone else operand.value for operand in loop.operands)
        return _by_ranges(loop, keys, axes, chunk)
    keys, order = sorted_by(keys, places)
    loop = _permuted(loop, Operand(order, dims))
    if by_ranges:
        return _by_ranges(loop, keys, axes, chunk)

    positions = lax.broadcasted_iota(order.dtype, order.shape, len(axes))
    starts_run = (positions == 0) | (keys != jnp.roll(keys, 1, -1))
    ends = _searched(loop, keys, keys, "right").astype(positions.dtype)
    stops = jnp.where(keys == places, positions + 1, jnp.where(starts_run, ends, positions))
    results = _by_runs(loop, Operand(keys, dims), stops, axes)
    if not loop.stacked_dims:
        return results
    rank = Operand(lax.sort_key_val(order, positions, len(axes))[1], dims)
    in_sorted_order = map(Operand, results[loop.final_count :], loop.stacked_dims)
    return results[: loop.final_count] + [_unsorted(loop, stacked, rank) for stacked in in_sorted_order]


def _lone_scalar(loop: Planned, dims: Dims) -> Operand | None:
    """The operand, if there is one, that holds all that a step brings: one float or integer beside each key."""
    used = {number for name, part in loop.functions() if name != "key" for number in part.uses}
    walked = [loop.operands[number] for number in used if loop.operands[number].dims[-1] is not None]
    if len(walked) != 1 or walked[0].dims != dims or walked[0].view.shape:
        return None
    return walked[0] if str(walked[0].value.dtype) in _SORTED_ALONG else None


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
        grid=loop.grid_without_places,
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
            start, stop = loop.span(views)
            runs += [start <= views[position], views[position] < stop]
        for key, axis in zip(loop.part("key")(views), loop.keyed):
            runs.append(in_range(key, loop.grid[axis]))
            number = number * loop.grid[axis] + key.astype(number.dtype)
        return [jnp.where(functools.reduce(jnp.logical_and, runs), number, places)]

    return counted.replace(key=flat_key).traced()


def _searched(loop: Loop, ascending: jax.Array, queries: jax.Array, side: str, count: int | None = None) -> jax.Array:
    """Searches along the last dimension. Queries without the leading ones serve for all the others."""
    find: Callable[[jax.Array, jax.Array], jax.Array] = functools.partial(search, loop, side=side, count=count)
    for _ in ascending.shape[:-1]:
        find = jax.vmap(find, (0, 0 if queries.ndim > 1 else None))
    return find(ascending, queries)


def _by_ranges(loop: Planned, keys: jax.Array, axes: Sequence[int], chunk: int | None) -> list[jax.Array]:
    """`keys` numbers the place of each step, ascending; its leading dimensions are the grid axes `axes`."""
    ranged = _with_ranges(loop, keys, axes).replace(ragged=True)
    if chunk is None or loop.combine is None or loop.reverse or loop.length <= chunk or not loop.state_avals:
        return ranged.bind()
    if any(set(loop.keyed) & set(loop.axes_of(loop.part(name))) for name in ("identity", "combine")):
        return ranged.bind()
    return in_pieces(ranged, loop.keyed, Operand(keys, leading(axes, len(loop.extents))), chunk)


def _with_ranges(loop: Planned, keys: jax.Array, axes: Sequence[int]) -> Planned:
    """The loop without a key, whose bounds hold the steps of each place."""
    places = _place_count(loop)
    is_wide_enough = keys.dtype.itemsize >= np.dtype(np.int32).itemsize and places <= np.iinfo(keys.dtype).max
    first = jnp.zeros((), keys.dtype if is_wide_enough else index_dtype(places + 1))
    firsts = Operand(_searched(loop, keys, first, "left", places + 1), leading(axes, len(loop.extents)))
    ranged, offsets = loop.without_key().with_operand(firsts)
    ranged, coordinates = ranged.with_operands(loop.counter(axis, index_dtype(places + 1)) for axis in loop.keyed)

    def bounds(views: Views) -> list[jax.Array]:
        place: jax.Array | int = 0
        for axis, coordinate in zip(loop.keyed, views[coordinates]):
            place = place * loop.grid[axis] + coordinate
        start, stop = row_at(views[offsets], place), row_at(views[offsets], place + 1)
        if loop.bounds is None:
            return [start, stop]
        low, high = loop.span(views)
        return [jnp.maximum(start, low), jnp.minimum(stop, high)]

    return ranged.replace(bounds=bounds).traced()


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
        grid=loop.grid_without_places,
        length=loop.length,
        operands=(stacked,),
        step=lambda views, _: [views[stacked.handle]],
        stacked_dims=(stacked.dims,),
    )
    return _permuted(copy.traced(), rank).bind()[0]
