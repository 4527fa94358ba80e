"""Turns a planned loop into a kernel."""

import dataclasses
import functools
import math
from collections.abc import Collection, Sequence

from jaxfold._config.schedule import Config, Limits
from jaxfold._ir.algebra import ZERO, add, div, minimum, mul, new_axis, rem, sub
from jaxfold._ir.nodes import HALVES, INDEX, Axis, Buffer, Const, Expr, Index, Kernel, Rounding, axes_of, nodes
from jaxfold._ir.rewrite import substitution
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import is_default
from jaxfold._loop.dims import Dims, leading, mapped
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.ownership import handed_on
from jaxfold._loop.spec import Loop
from jaxfold._lower import patches, staging
from jaxfold._lower.arguments import place_in
from jaxfold._lower.builder import Builder
from jaxfold._lower.keyed import Owned, local_tables, visit_places
from jaxfold._lower.shapes import without
from jaxfold._lower.site import Site
from jaxfold._lower.steps import take_steps
from jaxfold._lower.translate import Translator, dtype_name, zeros
from jaxfold._lower.until import walk_until
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import blocks
from jaxfold._schedule.features import is_walked, step_elements, stride_along, widest_row
from jaxfold._schedule.planned import Inner, Planned, inner_loops, ordered_lengths
from jaxfold._schedule.space import at_least, at_most

WIDE_FROM = 2**30  # Half the range of 32 bits is spare, for tiles that reach past the edge.
_SHORTEST_VECTOR = 16  # Bytes.


def lower(
    loop: Planned, config: Config, limits: Limits, inputs: Sequence[Buffer | None], results: Sequence[Buffer]
) -> Kernel:
    """An input of None is all zeros, or a table that is updated where it lies.

    With a key, each task takes the steps of the places in its tile. Their tables are local unless `in_place`.
    """
    operands = [
        zeros(operand.value) if buffer is None else place_in(buffer, operand.value).read()
        for buffer, operand in zip(inputs, loop.operands, strict=True)
    ]
    outputs = list(map(place_in, results, loop.out_avals))
    tile, rounding, inner_blocks = config.tile, _rounding(loop), iter(config.inner_blocks)
    inside = inner_loops(loop, 1, 1, lambda *_: next(inner_blocks))
    limits = _narrowed(limits, loop, config)
    builder = Builder(limits, rounding, staging.RULES[config.staging], widest_row(loop))
    task = builder.now()
    counts = [-(-extent // size) for extent, size in zip(loop.grid, tile)]
    origins, inner = [ZERO] * len(tile), 1
    backward = _growing(loop) if limits.lanes > 1 else ()
    for axis in _fastest_first(loop):
        number, inner = div(task, inner), inner * counts[axis]
        is_slowest = inner == math.prod(counts) and counts[axis] > 1
        number = number if is_slowest else rem(number, counts[axis])
        origins[axis] = mul(sub(counts[axis] - 1, number) if axis in backward else number, tile[axis])
    offsets = [
        ZERO
        if loop.in_place and axis in loop.keyed
        else new_axis(size, minimum(sub(extent, origin), size) if extent % size else None)
        for axis, (extent, size, origin) in enumerate(zip(loop.grid, tile, origins))
    ]
    if config.lane is not None and isinstance(lane := offsets[config.lane], Axis):
        builder.lane = lane
    loops = (loop, *(inner.loop for inner in inside.values()))
    spent = {var for each in loops if not each.share for var in handed_on(each.part("step"))}
    translator = Translator(builder, lambda given, *rest: _nested(translator, inside[given], *rest), spent)
    runs = min(at_most(config.threads / math.prod(tile)), at_least(config.block)) if loop.in_runs else 1
    site = Site(translator, loop, config.block, operands, tuple(map(add, origins, offsets)), axes_of(offsets), runs)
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
    tasks = math.prod(counts)
    kernel = Kernel(task, tasks, builder.lane, builder.body, loop.title, config, limits, rounding, wide=False)
    constants = [
        abs(node.value) for node in nodes(kernel.expressions) if isinstance(node, Const) and node.dtype == INDEX
    ]
    sizes = [tasks, *loop.extents, *constants, *(buffer.size for buffer in kernel.buffers)]
    return dataclasses.replace(kernel, wide=True) if max(sizes) >= WIDE_FROM else kernel


def _narrowed(limits: Limits, loop: Planned, config: Config) -> Limits:
    """Where steps go one by one along a few scalars, shorter vectors need no masks, and their tables no padding."""
    is_serial = not loop.repeats and (loop.key or loop.length <= 1)
    if limits.lanes > 1 or config.lane is None or step_elements(loop) > 1 or not is_serial:
        return limits
    itemsize = max(
        [8 if loop.widened else 4, *(array.dtype.itemsize for array in loop.array_types if math.prod(array.shape) > 1)]
    )
    size = min(limits.vector_bytes, max(_SHORTEST_VECTOR, at_least(config.tile[config.lane]) * itemsize))
    return dataclasses.replace(limits, vector_bytes=size, padding=size // 4)


def _rounding(loop: Loop) -> Rounding:
    """A dot that asks for a precision binds the whole kernel, as the dot's derivatives are plain sums."""
    dots = [eqn for eqn in loop_equations(loop) if eqn.primitive.name == "dot_general"]
    narrows = all(is_default(dot.params) for dot in dots)
    has_halves = any(all(str(aval_of(factor).dtype) in HALVES for factor in dot.invars) for dot in dots)
    return Rounding(ordered_lengths(loop), narrows, approximates=narrows and has_halves)


def _fastest_first(loop: Loop) -> list[int]:
    """Neighbouring tasks should walk the same elements, or else elements that lie close together."""

    def distance(axis: int) -> int:
        return max((stride_along(operand, axis) for operand in loop.operands if is_walked(operand)), default=0)

    return sorted(reversed(range(len(loop.grid))), key=distance)


def _growing(loop: Planned) -> set[int]:
    """The axes along which only the stop varies, and so probably grows. A device should start its long tasks first."""
    if loop.bounds is None or loop.ragged:
        return set()
    starts, stops = loop.bound_axes()
    return stops - starts


def _run(site: Site, stacked: Sequence[Place], owned: Owned, takes_over: Collection[int] = ()) -> list[Value]:
    """Walks the loop axis, writing the stacked outputs, and returns the finals."""
    builder, loop = site.builder, site.loop
    # With no grid the operands are their own views, and unlike those they know the places that they come from.
    views = dict(enumerate(site.operands)) if takes_over else site.views("enter")
    entered = site.translator.call(loop.part("enter"), views)
    if not loop.length or not (entered or stacked):
        return site.call("leave", entered)
    outputs, dtypes = list(zip(stacked, loop.stacked_dims or ())), [leaf.dtype for leaf in entered]
    entered = [leaf.astype("float64") if loop.widened and leaf.dtype == "float32" else leaf for leaf in entered]
    tables = local_tables(site, entered, owned)
    dims = leading(loop.keyed, len(loop.extents))
    state, ends = patches.entered(builder, [site.place(table, dims) for table in tables], entered, takes_over)
    if loop.key:
        visit_places(site, [*((table, dims) for table in tables), *outputs], owned)
    elif loop.until:
        walk_until(site, state)
    else:
        with blocks(site) as block:
            take_steps(block, state, [block.site.place(*output) for output in outputs])
    return site.call("leave", [builder.read(place).astype(dtype) for place, dtype in zip(ends, dtypes)])


def _nested(
    translator: Translator, inner: Inner, operands: Sequence[Value], takes_over: Collection[int]
) -> list[Value]:
    """A loop inside a body. Its whole grid is one tile."""
    builder, loop = translator.builder, inner.loop
    if 0 in loop.grid:
        return [zeros(aval) for aval in loop.out_avals]
    point = tuple(new_axis(extent) for extent in loop.grid)
    outer = axes_of(axis for value in operands for axis in value.outer_axes)
    stacked = [builder.allocate(aval.shape, dtype_name(aval), outer) for aval in loop.out_avals[loop.final_count :]]
    with builder.within(point):
        site = Site(translator, loop, inner.block, operands, point, axes_of([*outer, *point]))
        finals = _run(site, stacked, {}, takes_over)
    wholes = [
        view if takes_over else Value(aval.shape, view.dtype, functools.partial(_element, view, point, dims))
        for view, aval, dims in zip(finals, loop.out_avals, loop.out_dims)
    ]
    return wholes + [builder.read(place) for place in stacked]


def _element(view: Value, point: Index, dims: Dims, index: Index) -> Expr:
    """An element of the array whose part at `point` is `view`."""
    there = substitution({axis: ZERO if dim is None else index[dim] for axis, dim in zip(point, dims)})
    return there(view.at(without(index, mapped(dims))))
