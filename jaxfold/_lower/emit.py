"""Turns a planned loop into a kernel."""

import functools
import math
from collections.abc import Sequence

from jaxfold._ir.algebra import ZERO, add, div, minimum, mul, new_axis, rem, sub, substitution
from jaxfold._ir.nodes import Axis, Expr, Index, Kernel, axes_of
from jaxfold._loop.dims import Dims, leading, mapped
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.spec import Loop
from jaxfold._lower.builder import Builder
from jaxfold._lower.keyed import Owned, local_tables, visit_places
from jaxfold._lower.shapes import without
from jaxfold._lower.site import Site
from jaxfold._lower.steps import take_steps
from jaxfold._lower.translate import Translator, dtype_name, zeros
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import blocks
from jaxfold._schedule.target import Schedule


def emit(loop: Loop, operands: Sequence[Value], outputs: Sequence[Place], schedule: Schedule) -> Kernel:
    """With a key, each task takes the steps of the places in its tile. Their tables are local unless `in_place`."""
    nested = [eqn.params["loop"] for eqn in loop_equations(loop) if "loop" in eqn.params]
    builder = Builder(schedule, {length for each in (loop, *nested) for length in each.recomputed})
    task = builder.now()
    tile = [min(size, extent) for size, extent in zip(schedule.tile, loop.grid, strict=True)]
    counts = [-(-extent // size) for extent, size in zip(loop.grid, tile)]
    origins, inner = [ZERO] * len(tile), 1
    for axis in _fastest_first(loop):
        number, inner = div(task, inner), inner * counts[axis]
        is_slowest = inner == math.prod(counts) and counts[axis] > 1
        origins[axis] = mul(number if is_slowest else rem(number, counts[axis]), tile[axis])
    offsets = [
        ZERO
        if loop.in_place and axis in loop.keyed
        else new_axis(size, minimum(sub(extent, origin), size) if extent % size else None)
        for axis, (extent, size, origin) in enumerate(zip(loop.grid, tile, origins))
    ]
    if schedule.lane is not None and isinstance(lane := offsets[schedule.lane], Axis):
        builder.lane = lane
    translator = Translator(builder, lambda inner, values: _nested(translator, inner, values))
    site = Site(translator, loop, operands, tuple(map(add, origins, offsets)), axes_of(offsets))
    owned = {axis: (origins[axis], tile[axis]) for axis in loop.keyed if counts[axis] > 1}
    with builder.within(offsets):
        if not loop.in_place:
            finals = _run(site, outputs[loop.final_count :], owned)
            places = [site.place(output, dims) for output, dims in zip(outputs, loop.final_dims or ())]
            staged = [site.staged(place) for place in places]
            builder.assign(list(zip(staged, finals)))
            site.copy_out(places, staged)
        elif loop.length:
            visit_places(site, list(zip(outputs, loop.out_dims)), owned)
        block_size = min(schedule.block(loop, builder.outer), loop.chunk or loop.length)
    summary = f"parallel axes {loop.grid} in tiles of {tuple(tile)}, {loop.length} steps in blocks of {block_size}"
    return Kernel(task, math.prod(counts), builder.lane, builder.body, summary)


def _fastest_first(loop: Loop) -> list[int]:
    """Neighbouring tasks should walk the same elements, or else elements that lie close together."""

    def distance(axis: int) -> int:
        walked = [(value, dims[axis]) for value, dims in loop.operands if mapped(dims[-1:]) and mapped([dims[axis]])]
        return max((math.prod(value.shape[dim + 1 :]) for value, dim in walked), default=0)  # type: ignore[operator]

    return sorted(reversed(range(len(loop.grid))), key=distance)


def _run(site: Site, stacked: Sequence[Place], owned: Owned) -> list[Value]:
    """Walks the loop axis, writing the stacked outputs, and returns the finals."""
    builder, loop = site.builder, site.loop
    entered = site.call("enter")
    if not loop.length or not (entered or stacked):
        return site.call("leave", entered)
    outputs = list(zip(stacked, loop.stacked_dims or ()))
    tables = local_tables(site, entered, owned)
    dims = leading(loop.keyed, len(loop.extents))
    state = [site.place(table, dims) for table in tables]
    builder.assign(list(zip(state, entered)))
    if loop.key:
        visit_places(site, [*((table, dims) for table in tables), *outputs], owned)
    else:
        with blocks(site) as block:
            take_steps(block, state, [block.site.place(*output) for output in outputs])
    return site.call("leave", [builder.read(place) for place in state])


def _nested(translator: Translator, loop: Loop, operands: Sequence[Value]) -> list[Value]:
    """A loop inside a body. Its whole grid is one tile."""
    builder = translator.builder
    if 0 in loop.grid:
        return [zeros(aval) for aval in loop.out_avals]
    if loop.length in builder.recomputed:
        loop = loop.without_combine()  # The size of its blocks differs between kernels.
    point = tuple(new_axis(extent) for extent in loop.grid)
    outer = axes_of(axis for value in operands for axis in value.outer_axes)
    stacked = [builder.allocate(aval.shape, dtype_name(aval), outer) for aval in loop.out_avals[loop.final_count :]]
    with builder.within(point):
        finals = _run(Site(translator, loop, operands, point, axes_of([*outer, *point])), stacked, {})
    wholes = [
        Value(aval.shape, view.dtype, functools.partial(_element, view, point, dims))
        for view, aval, dims in zip(finals, loop.out_avals, loop.out_dims)
    ]
    return wholes + [builder.read(place) for place in stacked]


def _element(view: Value, point: Index, dims: Dims, index: Index) -> Expr:
    """An element of the array whose part at `point` is `view`."""
    there = substitution({axis: ZERO if dim is None else index[dim] for axis, dim in zip(point, dims)})
    return there(view.at(without(index, mapped(dims))))
