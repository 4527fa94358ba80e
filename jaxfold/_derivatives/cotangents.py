"""The cotangents of the operands of a stateless loop. Every reverse-mode derivative ends here.

The steps are independent, so each operand gets a loop over the axes that it has, which sums over those that it lacks.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.calculus import Terms, pick, pullback, size_in_bytes
from jaxfold._derivatives.flow import any_result_sources, own_sources
from jaxfold._derivatives.reads import Read, reads_of
from jaxfold._derivatives.sums import can_sum_in_passing, derived, index_axes, indexed, summed_in_passing, summed_over
from jaxfold._derivatives.widening import widely
from jaxfold._jaxpr.copies import copy_among
from jaxfold._loop import meshless
from jaxfold._loop.blocks import has_windows, is_costly
from jaxfold._loop.dims import Dims, clamp, in_range, index_dtype, leading, row_at, view_dimensions
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import panel_of, with_grid_axis, with_guard
from jaxfold._loop.spec import Function, Loop
from jaxfold._types import Arrays

# The cotangents of the slices read from a table are summed and stored first if they take at most this many bytes.
_STORED_BYTES = 2**24
_LEAST_PANEL = 32  # Points. Fewer make no tile.
_FEW_ELEMENTS = 4  # In what a step reads from a table. More would fill the vectors of a keyed sum.


def stateless(loop: Loop, function: Function) -> Loop:
    """The loop that computes `function(views)` wherever `loop` takes a step."""
    where = {name: getattr(loop, name) for name in ("length", "bounds", "guard", "key", "keyed")}
    return derived(loop, step=lambda views, _: function(views), **where).traced()


def once(loop: Loop) -> Loop:
    """The loop that takes one step at every point of the grid of `loop`, for the functions outside its walk."""
    unused = jnp.zeros(()), (None,) * len(loop.extents)
    return derived(
        loop, length=1, operands=tuple(o if o.dims[-1] is None else o.holding(*unused) for o in loop.operands)
    )


def lacking(loop: Loop, dims: Dims) -> tuple[int, ...]:
    """The axes along which several points read the same view."""
    return tuple(axis for axis, dim in enumerate(dims) if dim is None and loop.extents[axis] != 1)


def operand_cotangents(
    loop: Loop, function: Function, seeds: Function, wanted: Sequence[int], *, in_one_pass: bool = False
) -> Terms:
    """The cotangents of the operands `wanted`, if `function(views)` has the cotangents `seeds(views)` at each step.

    `in_one_pass` is for a loop of one step, with no guard, whose rows should be read only once.
    """
    if 0 in loop.extents or not wanted:
        return []
    if loop.key:
        loop, (function, seeds) = _without_key(loop, function, seeds)
    loop = stateless(loop, function)
    step = loop.part("step")
    wanted = [number for number in wanted if number in any_result_sources(step) and loop.operands[number].value.size]
    terms, groups = [], defaultdict(list)
    for number in wanted:
        axes = lacking(loop, loop.operands[number].dims)
        reads = reads_of(step, number) if axes else []
        if not reads:
            groups[axes].append(number)
        for read in reads:
            if math.prod(read.places) and ~0 in any_result_sources(read.rest, own_sources(1)):
                terms.append((number, _table_cotangent(loop, number, read, seeds, wanted)))

    def cotangents(group: Sequence[int], are_summed: bool, views: Views) -> list[jax.Array]:
        # Differentiating by all of `wanted` replaces every `custom_vjp` by its rules, which forward mode can follow.
        transposed = pullback(step, [views], [wanted])
        of_group = lambda given: pick(dict(zip(wanted, transposed(given)[0])), group)
        if are_summed:
            return widely(of_group, step.out_avals, seeds(views))
        return of_group([seed.astype(aval.dtype) for seed, aval in zip(seeds(views), step.out_avals)])

    if in_one_pass and len(groups) == 2 and () in groups:
        (axes,) = filter(None, groups)
        if can_sum_in_passing(loop, axes, groups[axes], groups[()]):
            functions = (functools.partial(cotangents, groups[each], bool(each)) for each in (axes, ()))
            both = stateless(loop, functools.partial(_all_results, list(functions)))
            numbers = [*groups[axes], *groups[()]]
            layouts = [loop.operands[number].dims for number in numbers]
            return [*terms, *zip(numbers, summed_in_passing(both, axes, layouts, len(groups[axes])))]
    for axes, group in groups.items():
        term = stateless(loop, functools.partial(cotangents, group, bool(axes)))
        layouts = [loop.operands[number].dims for number in group]
        terms += zip(group, (not axes and _as_operands(term, layouts)) or summed_over(term, axes, layouts))
    return terms


def _all_results(functions: Sequence[Function], views: Views) -> list[jax.Array]:
    return [result for function in functions for result in function(views)]


def _as_operands(loop: Loop, layouts: Sequence[Dims]) -> list[jax.Array]:
    """The results of a stateless loop that only copies operands, which needs no kernel; otherwise nothing."""
    step, arrays = loop.part("step"), []
    for result, dims in zip(step.jaxpr.outvars, layouts):
        source = copy_among(step.jaxpr, result, step.jaxpr.invars)
        if loop.guard or loop.bounds or source is None or loop.operands[step.uses[source]].dims != dims:
            return []
        arrays.append(loop.operands[step.uses[source]].array)
    return arrays


def _without_key(loop: Loop, *functions: Function) -> tuple[Loop, list[Function]]:
    """A loop of the same steps that has no key, and `functions` for it: they index the keyed axes themselves."""
    key, sizes = loop.part("key"), pick(loop.grid, loop.keyed)
    free = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]

    def at_key(function: Function, views: Views) -> Arrays:
        place = [clamp(index, size - 1).astype(index_dtype(max(sizes))) for index, size in zip(key(views), sizes)]
        return function(Views(index_axes(indexed(loop.operands, views, free), loop.keyed, place)))

    whole = loop.replace(
        grid=loop.grid_without_places,
        operands=tuple(
            operand.along(tuple(dim if axis in free else None for axis, dim in enumerate(operand.dims)))
            for operand in loop.operands
        ),
        key=None,
        keyed=(),
    )
    guarded = with_guard(whole, lambda views: functools.reduce(jnp.logical_and, map(in_range, key(views), sizes)))
    return guarded, [functools.partial(at_key, function) for function in functions]


def _table_cotangent(loop: Loop, number: int, read: Read, seeds: Function, wanted: Sequence[int]) -> jax.Array:
    """What one indexed read adds to the cotangent of an operand: a keyed sum of the cotangents of its rows.

    A keyed sum takes one step at a time. So costly terms, like those of a bias that is looked up for each pair of a
    query and a key, are computed in tiles first, and stored for a panel of points.
    """
    places, along = math.prod(read.places), len(loop.grid)
    loop = with_grid_axis(loop, places)  # One point for each row that the read takes.
    loop, place = loop.with_operand(loop.counter(along, index_dtype(places)))
    operand = loop.operands[number]
    keyed, view = read.keyed_in(operand.view.shape), operand.view.shape
    row = [size for dim, size in enumerate(view) if dim not in keyed]

    def rows(views: Views) -> list[jax.Array]:
        transposed = pullback(read.rest, [views, read.value(views)], [wanted, [0]])
        (cotangent,) = widely(lambda given: transposed(given)[1], read.rest.out_avals, seeds(views))
        return [read.as_rows(cotangent).reshape(places, *row)]

    def own(arrays: Arrays, views: Views) -> list[jax.Array]:
        return [row_at(array, views[place]) if places > 1 else array.squeeze(0) for array in arrays]

    loop = stateless(loop, lambda views: own(read.keys(views), views))
    key, axes = loop.part("step"), lacking(loop, operand.dims)
    same_key = [axis for axis in axes if axis != along and axis not in loop.axes_of(key)]
    others = [axis for axis in range(len(loop.extents)) if axis != along and axis not in same_key]
    size = math.prod(pick(loop.extents, others)) * size_in_bytes(read.value.out_avals)
    table_dims = pick(view_dimensions(operand.value.ndim, operand.dims), keyed)
    keyed_sum = functools.partial(
        summed_over, layouts=[(*operand.dims, *table_dims)], key=key, table=tuple(pick(view, keyed))
    )

    def of_stored(loop: Loop) -> jax.Array:
        dims = leading(others, len(loop.extents))
        (array,) = summed_over(stateless(loop, rows), same_key, [dims])
        loop, stored = loop.replace(guard=None, bounds=None).with_operand(Operand(array, dims))
        term = stateless(loop, lambda views: own([views[stored]], views))
        return keyed_sum(term, [axis for axis in axes if axis not in same_key])[0]

    panels = _panel_axis(loop, [axis for axis in axes if axis in others], read)
    if panels is not None:
        return _summed_in_panels(of_stored, loop, panels, size)
    if places > 1 or (same_key and size <= _STORED_BYTES):
        return of_stored(loop)
    return keyed_sum(stateless(loop, lambda views: own(rows(views), views)), axes)[0]


def _panel_axis(loop: Loop, axes: Sequence[int], read: Read) -> int | None:
    """The grid axis to cut into panels, if storing the terms pays. With windows, most of a panel would be zeros."""
    grid, are_few = range(len(loop.grid)), read.value.out_avals[0].size <= _FEW_ELEMENTS
    if not are_few or not is_costly(read.rest) or len(loop.grid) not in axes or has_windows(loop, grid):
        return None
    is_whole = lambda axis: not any(o.dims[axis] in meshless.sharded_dims(o.value) for o in loop.operands)
    options = [axis for axis in axes if axis in grid and loop.grid[axis] >= _LEAST_PANEL and is_whole(axis)]
    return None if meshless.in_body() else max(options, key=loop.grid.__getitem__, default=None)


def _summed_in_panels(summed: Callable[[Loop], jax.Array], loop: Loop, axis: int, size: int) -> jax.Array:
    """`summed(loop)`, which would store `size` bytes. The last panel skips the points of the one before it."""
    extent = loop.grid[axis]
    points, dtype = max(1, _STORED_BYTES * extent // size // _LEAST_PANEL) * _LEAST_PANEL, index_dtype(2 * extent)
    if points >= extent:
        return summed(loop)

    def of_panel(first: jax.Array) -> jax.Array:
        start = jnp.minimum(first, extent - points)
        panel = panel_of(loop, axis, start, points)
        if extent % points:
            panel, is_new = panel.with_operand(panel.counter(axis, dtype).holding(start - first))
            panel = with_guard(panel, lambda views: views[is_new] >= 0)
        return summed(panel.traced())

    firsts = jnp.arange(0, extent, points, dtype)
    return lax.scan(lambda total, first: (total + of_panel(first), None), of_panel(firsts[0]), firsts[1:])[0]
