"""Runs a loop with a key by finding each place's steps next to each other, so that places are independent."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._errors import UnsupportedError
from jaxfold._loop.dims import clamp, in_range, index_dtype, leading, take
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import flatten
from jaxfold._loop.rewrite import like, reindexed, search, with_grid_axis
from jaxfold._loop.spec import Loop, Operand
from jaxfold._plan.split import in_chunks, partial_states
from jaxfold._plan.tables import in_tables
from jaxfold._schedule.features import is_in_place
from jaxfold._schedule.planned import Planned

_PLACES_PER_STEP = 4  # With more, visiting every place costs more than walking the runs of equal keys.


def as_ranges(loop: Planned, chunk: int | None = None) -> list[Any]:
    """For sorted keys. With a `combine`, long ranges are cut at the multiples of `chunk`."""
    axes = [axis for axis in loop.axes_of(loop.part("key")) if axis < len(loop.grid)]
    return _by_ranges(loop, tabulate(loop, loop.part("key"), [*axes, len(loop.grid)])[0].value, axes, chunk)


def grouped(loop: Planned, chunk: int | None) -> list[Any]:
    """For any keys: XLA sorts them, stably."""
    places, along = _place_count(loop), len(loop.grid)
    counted = loop.with_operands(loop.counter(along, index_dtype(loop.length)))
    flat = counted.replace(key=functools.partial(_flat_key, counted)).traced()
    axes = [axis for axis in flat.axes_of(flat.part("key")) if axis < along]
    keys = tabulate(flat, flat.part("key"), [*axes, along])[0].value
    positions = lax.broadcasted_iota(index_dtype(loop.length), keys.shape, len(axes))
    keys, order = lax.sort_key_val(keys, positions, len(axes), is_stable=True)
    dims = leading([*axes, along], along + 1)
    # Steps that do not run have gone to the end, under a key past the last place.
    loop = reindexed(loop.replace(bounds=None, guard=None), along, lambda views: views[0], Operand(order, dims))
    if not loop.stacked_dims and not (places > _PLACES_PER_STEP * loop.length and is_in_place(loop)):
        return _by_ranges(loop, keys, axes, chunk)

    starts_run = jnp.concatenate([jnp.ones((*keys.shape[:-1], 1), bool), keys[..., 1:] != keys[..., :-1]], -1)
    ends = _searched(keys, keys, len(axes), "right").astype(positions.dtype)
    stops = jnp.where(keys == places, positions + 1, jnp.where(starts_run, ends, positions))
    results = _by_runs(loop.with_operands(Operand(keys, dims)), stops, axes)
    # Stacked outputs come in sorted order.
    rank = lax.sort_key_val(order, positions, len(axes))[1] if loop.stacked_dims else None
    pairs = zip(results[loop.final_count :], loop.stacked_dims or ())
    return results[: loop.final_count] + [_unsorted(loop, Operand(*pair), Operand(rank, dims)) for pair in pairs]


def _place_count(loop: Planned) -> int:
    count = loop.places
    if jax.dtypes.canonicalize_dtype(index_dtype(count + 1)) != index_dtype(count + 1):
        raise UnsupportedError(f"grouping the updates of {count} places needs jax_enable_x64")
    return count


def _flat_key(loop: Planned, views: Sequence[Any]) -> list[Any]:
    """The number of the place in row-major order, or how many there are if the step does not run."""
    dtype, position = index_dtype(_place_count(loop) + 1), views[len(loop.operands) - 1]
    number, runs = jnp.zeros((), dtype), list(loop.guard(views)) if loop.guard else []
    if loop.bounds:
        start, stop = (clamp(bound, loop.length) for bound in loop.bounds(views))
        runs += [start <= position, position < stop]
    for key, axis in zip(loop.part("key")(views), loop.keyed):
        runs.append(in_range(key, loop.grid[axis]))
        number = number * loop.grid[axis] + key.astype(dtype)
    return [jnp.where(functools.reduce(jnp.logical_and, runs), number, _place_count(loop))]


def _searched(ascending: Any, queries: Any, batch: int, side: str) -> Any:
    find: Callable[..., Any] = functools.partial(search, side=side)
    for _ in range(batch):
        find = jax.vmap(find, (0, 0 if queries.ndim > 1 else None))
    return find(ascending, queries)


def _at(table: Any, index: Any) -> Any:
    return take(table, (0,), [index])


def _by_ranges(loop: Planned, keys: Any, axes: Sequence[int], chunk: int | None) -> list[Any]:
    """`keys` numbers the place of each step, ascending; its leading dimensions are the grid axes `axes`."""
    places, keyed, first = _place_count(loop), loop.keyed, len(loop.operands)
    kind = keys.dtype if keys.dtype.itemsize >= 4 and places <= np.iinfo(keys.dtype).max else index_dtype(places + 1)
    offsets = _searched(keys, jnp.arange(places + 1, dtype=kind), len(axes), "left")
    dims, own_bounds = leading(axes, len(loop.extents)), loop.bounds
    counters = [loop.counter(axis, index_dtype(places + 1)) for axis in keyed]
    loop = loop.with_operands(Operand(offsets, dims), Operand(keys, dims), *counters)
    loop = loop.without_key()

    def whole_range(views: Sequence[Any]) -> list[Any]:
        pairs = zip(keyed, views[first + 2 :])
        place = functools.reduce(lambda number, pair: number * loop.grid[pair[0]] + pair[1], pairs, 0)
        start, stop = _at(views[first], place), _at(views[first], place + 1)
        if own_bounds is None:
            return [start, stop]
        low, high = (clamp(bound, loop.length) for bound in own_bounds(views))
        return [jnp.maximum(start, low), jnp.minimum(stop, high)]

    if chunk is None or loop.combine is None or loop.reverse or loop.length <= chunk or not loop.state_avals:
        return loop.replace(bounds=whole_range, ragged=True).bind()

    def head(views: Sequence[Any]) -> list[Any]:
        start, stop = whole_range(views)
        return [start, start + jnp.minimum(stop - start, chunk - lax.rem(start, start.dtype.type(chunk)))]

    tails = _tails(loop.replace(bounds=whole_range).traced(), keyed, first + 1, chunk)
    count, end = len(loop.state_avals), len(loop.operands)
    free = [axis for axis in range(len(loop.grid)) if axis not in keyed]
    tail_dims = tuple(axis + 1 if axis in free else None for axis in range(len(loop.extents)))

    def leave(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        start, stop = whole_range(views)
        pieces = [lax.squeeze(view, range(1, len(keyed) + 1)) for view in views[end : end + count + 1]]
        rest = like(
            loop,
            grid=(),
            length=len(tails[0]),
            operands=tuple(Operand(piece, (0,)) for piece in pieces),
            enter=lambda _: state,
            bounds=lambda _: [lax.div(edge, edge.dtype.type(chunk)) + 1 for edge in (start, stop - 1)],
            guard=lambda inner: [inner[count]],
            step=lambda inner, state: loop.part("combine")(views, state, inner[:count]),
        )
        return loop.part("leave")(views, rest.bind())

    with_tails = loop.with_operands(*(Operand(leaf, tail_dims) for leaf in tails))
    return with_tails.replace(bounds=head, leave=leave, ragged=True).bind()


def _tails(loop: Planned, keyed: Sequence[int], keys: int, chunk: int) -> list[Any]:
    """For each chunk, the state of the steps that continue a range from an earlier chunk."""
    grid, pieces = loop.grid, in_chunks(loop, chunk)
    extra = pieces.operands[keys], pieces.counter(len(grid), index_dtype(loop.length))
    end, bounds = len(pieces.operands), pieces.part("bounds")

    def continued(views: Sequence[Any]) -> list[Any]:
        start, stop = bounds(views)
        return [start, jnp.where(start < views[end + 1] * chunk, stop, start)]

    pieces = pieces.with_operands(*extra).replace(bounds=continued).traced()
    for number, axis in enumerate(keyed):
        inner = math.prod(grid[later] for later in keyed[number + 1 :])

        def coordinate(views: Sequence[Any], inner: int = inner, extent: int = grid[axis]) -> Any:
            return clamp(_at(views[0], views[1] * chunk), _highest(grid, keyed)) // inner % extent

        pieces = reindexed(pieces, axis, coordinate, *extra)
    return partial_states(pieces.replace(grid=tuple(1 if a in keyed else n for a, n in enumerate(pieces.grid))))


def _highest(grid: Sequence[int], keyed: Sequence[int]) -> int:
    return math.prod(grid[axis] for axis in keyed) - 1


def _by_runs(loop: Planned, stops: Any, axes: Sequence[int]) -> list[Any]:
    """Each position that starts a run of equal keys walks that run. The last operand holds the sorted keys."""
    keys, places = len(loop.operands) - 1, _place_count(loop)

    def spread(walk: Planned) -> Planned:
        walk = with_grid_axis(walk, walk.length)
        end, last = len(walk.operands), len(walk.grid) - 1
        walk = walk.with_operands(walk.counter(last, stops.dtype), Operand(stops, leading([*axes, last], last + 2)))
        walk = walk.replace(bounds=lambda views: views[end : end + 2], ragged=True, unique=False)
        return flatten(walk.traced(), primal=True)

    return in_tables(loop.replace(guard=lambda views: [lax.lt(views[keys], views[keys].dtype.type(places))]), spread)


def _unsorted(loop: Loop, stacked: Operand, rank: Operand) -> Any:
    free = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]
    copy = like(loop, length=loop.length, operands=(stacked,), step=lambda views, _: views[:1])
    copy = copy.replace(grid=tuple(n if axis in free else 1 for axis, n in enumerate(loop.grid)))
    return reindexed(copy.replace(stacked_dims=(stacked.dims,)).traced(), len(loop.grid), lambda v: v[0], rank).bind()[
        0
    ]
