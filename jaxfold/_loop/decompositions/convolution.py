"""Convolutions, as one small product for each tap or for each position of the result, whichever are fewer."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._loop.spec import wide
from jaxfold._types import Arrays, DType, Shape


def convolve(
    signal: jax.Array,
    filters: jax.Array,
    *,
    window_strides: Shape,
    padding: Sequence[tuple[int, int]],
    lhs_dilation: Shape,
    rhs_dilation: Shape,
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: DType | None,
    **_: object,
) -> Arrays:
    dtype, groups = preferred_element_type or signal.dtype, feature_group_count * batch_group_count
    signal, filters = signal.transpose(dimension_numbers.lhs_spec), filters.transpose(dimension_numbers.rhs_spec)
    # The signal becomes [groups, batch, features, *space], and the filters [groups, outputs, features, *taps].
    signal, filters = _grouped(signal, 0 if batch_group_count > 1 else 1, groups), _grouped(filters, 0, groups)
    widths = [(0, 0, 0)] * 3 + [(low, high, step - 1) for (low, high), step in zip(padding, lhs_dilation)]
    signal = lax.pad(signal, jnp.zeros((), signal.dtype), widths) if np.any(widths) else signal
    taps, spatial = filters.shape[3:], range(3, signal.ndim)
    spans = (size - 1 - (count - 1) * step for size, count, step in zip(signal.shape[3:], taps, rhs_dilation))
    positions = tuple(span // stride + 1 for span, stride in zip(spans, window_strides))

    def window(first: Shape, spacing: Shape, counts: Shape, steps: Shape) -> jax.Array:
        starts = [index * distance for index, distance in zip(first, spacing)]
        stops = [start + (count - 1) * step + 1 for start, count, step in zip(starts, counts, steps)]
        return lax.slice(signal, (0, 0, 0, *starts), (*signal.shape[:3], *stops), (1, 1, 1, *steps))

    def product(weights: jax.Array, values: jax.Array, summed: Sequence[int]) -> jax.Array:
        return lax.dot_general(weights, values, ((summed, summed), ([0], [0])), precision, wide(np.dtype(dtype)))

    shape = (*filters.shape[:2], signal.shape[1], *positions)
    if not filters.size:
        result = jnp.zeros(shape, dtype)
    elif math.prod(taps) <= math.prod(positions):
        shifted = ((tap, window(tap, rhs_dilation, positions, window_strides)) for tap in np.ndindex(taps))
        result = functools.reduce(jnp.add, (product(filters[..., *tap], values, [2]) for tap, values in shifted))
    else:
        covered = (window(position, window_strides, taps, rhs_dilation) for position in np.ndindex(positions))
        result = jnp.stack([product(filters, values, [2, *spatial]) for values in covered], -1).reshape(shape)
    result = lax.collapse(result.astype(dtype), 0, 2).swapaxes(0, 1)
    return [result.transpose(np.argsort(dimension_numbers.out_spec).tolist())]


def _grouped(x: jax.Array, axis: int, groups: int) -> jax.Array:
    """Cuts `axis` into so many groups, which then lead."""
    return jnp.moveaxis(x.reshape(*x.shape[:axis], groups, x.shape[axis] // groups, *x.shape[axis + 1 :]), axis, 0)
