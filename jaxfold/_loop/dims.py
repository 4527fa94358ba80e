"""How the axes of a loop map to the dimensions of an array."""

import math
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._types import DType, Shape

# One entry for each grid axis, then one for the loop axis: a dimension, None (shared along that axis), or COUNT.
Dims = tuple[int | None, ...]

# The view is the integer operand plus the index along this axis. This is how bodies learn positions.
COUNT = -1


def is_symbolic(size: int) -> bool:
    """Whether `jax.export` has left this size open."""
    return jax.export.is_symbolic_dim(size)


def mapped(dims: Sequence[int | None]) -> list[int]:
    """The array dimensions that some axis indexes."""
    return [dim for dim in dims if dim is not None and dim != COUNT]


def view_dimensions(rank: int, dims: Collection[int | None]) -> list[int]:
    """The array dimensions that are left in the view, in order."""
    return [dim for dim in range(rank) if dim not in dims]


def view_shape(shape: Shape, dims: Dims) -> Shape:
    return tuple(shape[dim] for dim in view_dimensions(len(shape), dims))


def full_shape(view: Shape, dims: Dims, extents: Shape) -> Shape:
    """The shape of the array that holds one `view` for each point."""
    sizes = dict(zip(dims, extents))
    rest = iter(view)
    return tuple(sizes[dim] if dim in sizes else next(rest) for dim in range(len(view) + len(mapped(dims))))


def leading(axes: Sequence[int], count: int) -> Dims:
    """Dims, for a loop with `count` axes in all, of an array whose first dimensions are `axes`."""
    return tuple(axes.index(axis) if axis in axes else None for axis in range(count))


def after_insert(dims: Dims, new: int) -> Dims:
    """`dims` once the array has gained a dimension at `new`."""
    return tuple(dim + 1 if dim is not None and dim >= new else dim for dim in dims)


def after_remove(dims: Dims, gone: int | None) -> Dims:
    """`dims` once the array has lost its dimension `gone`."""
    if gone is None or gone == COUNT:
        return dims
    return tuple(None if dim == gone else dim - 1 if dim is not None and dim > gone else dim for dim in dims)


def take(array: jax.Array, dims: Dims, indices: Sequence[jax.Array | int]) -> jax.Array:
    """Indexes `array` at one index for each entry of `dims`. The indices must be in range."""
    starts = {dim: index for dim, index in zip(dims, indices) if dim is not None and dim != COUNT}
    for dim in sorted(starts, reverse=True):
        array = lax.dynamic_index_in_dim(array, starts[dim], dim, keepdims=False, allow_negative_indices=False)
    for mark, index in zip(dims, indices):
        if mark == COUNT:
            array = array + lax.convert_element_type(index, array.dtype)
    return array


def row_at(table: jax.Array, index: jax.Array | int) -> jax.Array:
    """`table[index]`, for an index in range."""
    return take(table, (0,), [index])


def unravel(position: jax.Array, shape: Sequence[int]) -> list[jax.Array]:
    """The index of a position that is not negative, in row-major order."""
    number = position.dtype.type
    strides = [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]
    return [lax.rem(lax.div(position, number(stride)), number(size)) for stride, size in zip(strides, shape)]


def even_piece(extent: int, most: int) -> int:
    """The size, `most` at the most, of the fewest equal pieces that cover `extent`."""
    return -(-extent // -(-extent // most))


def index_dtype(extent: int) -> DType:
    """The narrower of int32 and int64 that holds `extent`."""
    return np.dtype(jax.dtypes.canonicalize_dtype(int) if is_symbolic(extent) else "i4" if extent < 2**31 else "i8")


def in_range(index: jax.Array, extent: int) -> jax.Array:
    """`0 <= index < extent` for any integer type, without narrowing either."""
    if is_symbolic(extent):
        return (index >= 0) & (clamp(index, extent) < extent)
    return (index >= 0) & (index < index.dtype.type(extent)) if extent <= np.iinfo(index.dtype).max else index >= 0


def clamp(index: jax.Array, extent: int) -> jax.Array:
    """The nearest of `0, ..., extent` to an index of any integer type."""
    if is_symbolic(extent):
        return jnp.minimum(clamp(index, jnp.iinfo(index_dtype(extent)).max).astype(index_dtype(extent)), extent)
    highest = min(extent, np.iinfo(index.dtype).max)
    return jnp.clip(index, index.dtype.type(0), index.dtype.type(highest)).astype(index_dtype(extent))
