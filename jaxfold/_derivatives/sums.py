"""Summing the results of a stateless loop over some of its axes, with loops that store nothing per point."""

import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.bounds import with_level_bounds
from jaxfold._derivatives.calculus import pick, replaced, size_in_bytes, widen, zeros
from jaxfold._derivatives.windows import in_any_order
from jaxfold._errors import UnsupportedError
from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, Dims, index_dtype, mapped, unravel, view_dimensions
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like
from jaxfold._loop.spec import Function, Loop, Part
from jaxfold._types import Arrays, DType, Shape, Shaped

# The axes that one loop of a nest walks: usually one, several in row-major order, or none for a single step.
Level = tuple[int, ...]
# The points along an axis get private sums, which are added up afterwards, while those take at most this many bytes.
_PRIVATE_BYTES = 2**22
_WORTH_A_KERNEL, _FEW_PARTS = 2**14, 32  # Elements, and the most parts that XLA sums without a tree.
_LEAST_HELD, _MOST_HELD, _LEAST_WALKED = 128, 2**13, 64  # Elements and steps.


def derived(loop: Loop, **fields: object) -> Loop:
    """A new loop with the settings of `loop`, and its grid and operands unless `fields` gives others."""
    return like(loop, deterministic=loop.deterministic, **fields)


def as_sum(loop: Loop, term: Function, avals: Sequence[Shaped]) -> Loop:
    """Makes `loop` add `term(views)`, of types `avals`, to its state at each step, in float32 at least."""

    def add(views: Views, left: Arrays, right: Arrays) -> list[jax.Array]:
        return [a + b for a, b in zip(left, right, strict=True)]

    def nothing(views: Views) -> list[jax.Array]:
        return widen(zeros(avals))

    return loop.replace(
        enter=nothing,
        step=None,
        identity=nothing,
        combine=add,
        lift=lambda views: widen(term(views)),
        share=lambda views, part, total: part,
    )


def summed_over(
    loop: Loop, axes: Sequence[int], layouts: Sequence[Dims], *, key: Part | None = None, table: Shape = ()
) -> list[jax.Array]:
    """Sums the results of the steps of a stateless loop over `axes`, into arrays with the dims `layouts`.

    With `key`, each goes to that place in a table, and a layout has a further entry for each dimension of the table.
    """
    keyed, along = loop.axes_of(key) if key else [], len(loop.grid)
    inner = [axis for axis in axes if axis not in keyed] if along not in axes or along in keyed else []
    return in_any_order(lambda loop, axes: _summed(loop, axes, layouts, key, table), loop, axes, inner)


def _summed(
    loop: Loop, axes: Sequence[int], layouts: Sequence[Dims], key: Part | None, table: Shape
) -> list[jax.Array]:
    count = len(loop.extents)
    kept = [
        axis
        for axis, extent in enumerate(loop.extents)
        if layouts[0][axis] is not None or (extent == 1 and any(mapped([o.dims[axis]]) for o in loop.operands))
    ]
    kept.sort(key=lambda axis: layouts[0][axis] or 0)
    # Innermost comes the bounded axis, or else the longest. The axes that a key varies along must be one outer level.
    order = sorted(axes, key=lambda axis: (loop.bounds is not None and axis == count - 1, loop.extents[axis]))
    outer = [axis for axis in order if key is None or axis in loop.axes_of(key)]
    private: list[int] = []
    size = size_in_bytes(loop.out_views) * math.prod([*pick(loop.extents, kept), *table])
    for axis in reversed(outer[:-1]):
        if size * math.prod(pick(loop.extents, [*private, axis])) <= _PRIVATE_BYTES:
            private = sorted([*private, axis])
    first = [] if key is None else [tuple(sorted(set(outer) - set(private)))]
    levels = first + [(axis,) for axis in order if axis not in private and (key is None or axis not in outer)]

    def placed(layout: Dims) -> Dims:
        dims = [None if dim is None else dim + len(private) for dim in layout]
        return (*pick(dims, kept), *range(len(private)), *dims[count:], None)

    results = _nest(loop, kept, private, levels, tuple(map(placed, layouts)), key, table)
    for _ in private:
        results = [_summed_along_first(loop, result) for result in results]
    return results


def _summed_along_first(loop: Loop, array: jax.Array) -> jax.Array:
    """On a CPU, XLA's own sum of a few large parts can be ten times slower than reading them."""
    if array.size < _WORTH_A_KERNEL or len(array) > _FEW_PARTS or meshless.in_body() or meshless.is_split(array):
        return array.sum(0)
    parts = Operand(array, (*range(1, array.ndim), 0))
    walk = derived(loop, grid=array.shape[1:], length=len(array), operands=(parts,))
    return dispatch(as_sum(walk, lambda views: [views[parts.handle]], [parts.view]))[0]


def _nest(
    loop: Loop,
    kept: Sequence[int],
    private: Sequence[int],
    levels: Sequence[Level],
    placed: tuple[Dims, ...],
    key: Function | None,
    table: Shape,
) -> list[jax.Array]:
    """One loop for each level, outermost first, over a grid of the kept axes, the private ones and the table."""
    avals = loop.out_views
    loop, level_bounds = with_level_bounds(loop, kept, private, levels)

    def build(operands: Sequence[Operand], grid: Sequence[int], depth: int) -> Loop:
        level, keyed = (levels[depth] if levels else ()), (table if depth == 0 else ())
        shape = pick(loop.extents, level)
        walked = level if len(level) == 1 else ()

        def rearranged(dims: Dims) -> Dims:
            return (*pick(dims, grid), *[None] * len(keyed), dims[walked[0]] if walked else None)

        own = derived(
            loop,
            grid=(*pick(loop.extents, grid), *keyed),
            length=math.prod(shape),
            operands=tuple(operand.along(rearranged(operand.dims)) for operand in operands),
            keyed=tuple(range(len(grid), len(grid) + len(keyed))),
        )
        if len(level) > 1:
            own, position = own.with_operand(own.counter(len(own.grid), _position_dtype(own.length)))

        def locate(views: Views) -> list[Operand]:
            located = indexed(operands, views, [*grid, *walked])
            return index_axes(located, level, unravel(views[position], shape)) if len(level) > 1 else located

        def at_point(function: Function) -> Function:
            return lambda views, *state: function(Views(locate(views)))

        bounds = level_bounds.get(level)
        own = own.replace(bounds=bounds and at_point(bounds), key=at_point(key) if key and keyed else None)
        if depth + 1 < len(levels):
            return as_sum(own, lambda views: dispatch(build(locate(views), (), depth + 1)), avals)
        own, term = own.replace(guard=loop.guard and at_point(loop.guard)), at_point(loop.part("step"))
        return as_sum(own, term, avals) if levels or keyed else own.replace(step=term)

    outer = build(loop.operands, [*kept, *private], 0)
    return dispatch(outer.replace(final_dims=placed) if outer.combine else outer.replace(stacked_dims=placed))


def can_sum_in_passing(loop: Loop, axes: Sequence[int], summed: Sequence[int], own: Sequence[int]) -> bool:
    """Whether the sums fill a task's lanes and fit in its registers, and each step has a contiguous row."""
    size = sum(operand.view.size for operand in pick(loop.operands, summed))
    largest = max(pick(loop.operands, own), key=lambda operand: operand.value.size)
    is_contiguous = largest.value.ndim - 1 not in largest.dims
    return is_contiguous and _LEAST_HELD <= size <= _MOST_HELD and max(pick(loop.extents, axes)) >= _LEAST_WALKED


def summed_in_passing(loop: Loop, axes: Sequence[int], layouts: Sequence[Dims], count: int) -> list[jax.Array]:
    """For a stateless loop of one step: its first `count` results summed over `axes`, and the others as they are.

    The longest of those axes is walked. The points along the others have sums of their own, which are added afterwards.
    """
    walked, avals = max(axes, key=loop.extents.__getitem__), loop.out_views[:count]
    private = [axis for axis in axes if axis != walked]
    grid = [axis for axis in range(len(loop.grid)) if axis != walked]

    def placed(layout: Dims) -> Dims:
        dims = [None if dim is None else dim + len(private) for dim in layout]
        return (*pick(replaced(dims, private, range(len(private))), grid), None)

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        results = loop.part("step")(views)
        return [*map(lax.add, state, widen(results[:count])), *results[count:]]

    operands = tuple(operand.along(tuple(pick(operand.dims, [*grid, walked]))) for operand in loop.operands)
    walk = derived(loop, grid=tuple(pick(loop.grid, grid)), length=loop.grid[walked], operands=operands)
    walk = as_sum(walk, loop.part("step"), avals).replace(
        step=step,
        lift=None,
        share=None,
        final_dims=tuple(map(placed, layouts[:count])),
        stacked_dims=tuple(tuple(pick(layout, [*grid, walked])) for layout in layouts[count:]),
    )
    results = dispatch(walk)
    return [total.sum(range(len(private))) for total in results[:count]] + results[count:]


def indexed(operands: Sequence[Operand], views: Views, axes: Sequence[int]) -> list[Operand]:
    """`operands` with their views along `axes` for arrays, and so with dims along the other axes alone."""

    def remaining(operand: Operand) -> Dims:
        rest = view_dimensions(operand.value.ndim, tuple(pick(operand.dims, axes)))
        others = (None if axis in axes else dim for axis, dim in enumerate(operand.dims))
        return tuple(dim if dim is None or dim == COUNT else rest.index(dim) for dim in others)

    return [operand.holding(views[operand.handle], remaining(operand)) for operand in operands]


def index_axes(operands: Sequence[Operand], axes: Sequence[int], indices: Arrays) -> list[Operand]:
    """Indexes the operands along `axes`, each with a single `dynamic_slice`. The indices have one dtype."""

    def view(value: jax.Array, dims: Dims) -> jax.Array:
        starts = {dim: index for dim, index in zip(pick(dims, axes), indices) if dim is not None and dim != COUNT}
        if starts:
            corner = [starts.get(dim, jnp.zeros_like(indices[0])) for dim in range(value.ndim)]
            sizes = [1 if dim in starts else size for dim, size in enumerate(value.shape)]
            value = lax.squeeze(lax.dynamic_slice(value, corner, sizes, allow_negative_indices=False), sorted(starts))
        counted = [index.astype(value.dtype) for dim, index in zip(pick(dims, axes), indices) if dim == COUNT]
        return sum(counted, value)

    return indexed(operands, Views(operands, [view(operand.array, operand.dims) for operand in operands]), axes)


def _position_dtype(length: int) -> DType:
    dtype = index_dtype(length)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise UnsupportedError(
            f"The gradient of a table that is read {length} times needs 64-bit positions. Enable jax_enable_x64."
        )
    return dtype
