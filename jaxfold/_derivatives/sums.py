"""Summing the results of a stateless loop over some of its axes, with loops that store nothing per point."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.bounds import with_level_bounds
from jaxfold._derivatives.calculus import pick, size_in_bytes, widen, zeros
from jaxfold._derivatives.windows import in_any_order
from jaxfold._errors import UnsupportedError
from jaxfold._loop.dims import COUNT, Dims, index_dtype, mapped, view_dimensions
from jaxfold._loop.rewrite import like
from jaxfold._loop.spec import Function, Loop, Operand, Part
from jaxfold._types import Shape

# The axes that one loop of a nest walks: usually one, several in row-major order, or none for a single step.
Level = tuple[int, ...]
# The points along an axis get private sums, which are added up afterwards, while those take at most this many bytes.
_PRIVATE_BYTES = 2**22


def derived(loop: Loop, **fields: Any) -> Loop:
    """A new loop with the settings of `loop`, and its grid and operands unless `fields` gives others."""
    return like(loop, deterministic=loop.deterministic, **fields)


def as_sum(loop: Loop, term: Function, avals: Sequence[Any]) -> Loop:
    """Makes `loop` add `term(views)`, of types `avals`, to its state at each step, in float32 at least."""

    def add(views: Sequence[Any], left: Sequence[Any], right: Sequence[Any]) -> list[Any]:
        return [a + b for a, b in zip(left, right, strict=True)]

    def nothing(views: Sequence[Any]) -> list[Any]:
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
) -> list[Any]:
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
    return [result.sum(range(len(private))) if private else result for result in results]


def _nest(
    loop: Loop,
    kept: Sequence[int],
    private: Sequence[int],
    levels: Sequence[Level],
    placed: tuple[Dims, ...],
    key: Function | None,
    table: Shape,
) -> list[Any]:
    """One loop for each level, outermost first, over a grid of the kept axes, the private ones and the table."""
    avals = loop.out_views
    loop, level_bounds = with_level_bounds(loop, kept, private, levels)

    def build(operands: Sequence[Operand], grid: Sequence[int], depth: int) -> Loop:
        level, keyed = (levels[depth] if levels else ()), (table if depth == 0 else ())
        shape = pick(loop.extents, level)
        walked = level if len(level) == 1 else ()

        def locate(views: Sequence[Any]) -> list[Operand]:
            located = as_views(operands, views, [*grid, *walked])
            return located if len(level) < 2 else index_axes(located, level, _unravel(views[len(operands)], shape))

        def at_point(function: Function | None) -> Any:
            return function and (lambda views, *state: function([operand.value for operand in locate(views)]))

        def rearranged(dims: Dims) -> Dims:
            return (*pick(dims, grid), *[None] * len(keyed), dims[walked[0]] if walked else None)

        own = derived(
            loop,
            grid=(*pick(loop.extents, grid), *keyed),
            length=math.prod(shape),
            operands=tuple(Operand(value, rearranged(dims)) for value, dims in operands),
            bounds=at_point(level_bounds.get(level)),
            key=at_point(key) if keyed else None,
            keyed=tuple(range(len(grid), len(grid) + len(keyed))),
        )
        if len(level) > 1:
            own = own.with_operands(own.counter(len(own.grid), _position_dtype(own.length)))
        if depth + 1 < len(levels):
            return as_sum(own, lambda views: build(locate(views), (), depth + 1).bind(), avals)
        own, term = own.replace(guard=at_point(loop.guard)), at_point(loop.step)
        return as_sum(own, term, avals) if levels or keyed else own.replace(step=term)

    outer = build(loop.operands, [*kept, *private], 0)
    return (outer.replace(final_dims=placed) if outer.combine else outer.replace(stacked_dims=placed)).bind()


def as_views(operands: Sequence[Operand], views: Sequence[Any], axes: Sequence[int]) -> list[Operand]:
    """Pairs `views`, which are `operands` indexed along `axes`, with their dims along the other axes."""

    def remaining(operand: Operand) -> Dims:
        rest = view_dimensions(operand.value.ndim, tuple(pick(operand.dims, axes)))
        others = (None if axis in axes else dim for axis, dim in enumerate(operand.dims))
        return tuple(dim if dim is None or dim == COUNT else rest.index(dim) for dim in others)

    return [Operand(view, remaining(operand)) for operand, view in zip(operands, views)]


def index_axes(operands: Sequence[Operand], axes: Sequence[int], indices: Sequence[Any]) -> list[Operand]:
    """Indexes the operands along `axes`, each with a single `dynamic_slice`. The indices have one dtype."""

    def view(value: Any, dims: Dims) -> Any:
        starts = {dim: index for dim, index in zip(pick(dims, axes), indices) if dim is not None and dim != COUNT}
        if starts:
            corner = [starts.get(dim, jnp.zeros_like(indices[0])) for dim in range(value.ndim)]
            sizes = [1 if dim in starts else size for dim, size in enumerate(value.shape)]
            value = lax.squeeze(lax.dynamic_slice(value, corner, sizes, allow_negative_indices=False), sorted(starts))
        counted = [index.astype(value.dtype) for dim, index in zip(pick(dims, axes), indices) if dim == COUNT]
        return sum(counted, value)

    return as_views(operands, [view(*operand) for operand in operands], axes)


def _unravel(position: Any, shape: Sequence[int]) -> list[Any]:
    number = position.dtype.type
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [lax.rem(lax.div(position, number(stride)), number(size)) for stride, size in zip(strides, shape)]


def _position_dtype(length: int) -> Any:
    dtype = index_dtype(length)
    if jax.dtypes.canonicalize_dtype(dtype) != dtype:
        raise UnsupportedError(
            f"The gradient of a table that is read {length} times needs 64-bit positions. Enable jax_enable_x64."
        )
    return dtype
