"""Primitives that move elements about. Each is a change of index and stores nothing."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeVar

from jax import lax

from jaxfold._ir import algebra
from jaxfold._ir.algebra import ZERO, add, both, cast, clamped, div, eq, in_range, le, lt, mul, rem, select, sub
from jaxfold._ir.nodes import INDEX, Const, Expr, Index
from jaxfold._lower import elementwise
from jaxfold._lower.values import Value
from jaxfold._types import Params, Shape

# A rule takes the output's shape, an index into it, the inputs and the primitive's parameters. It returns the element.
Rule = Callable[..., Expr]
T = TypeVar("T")

_TINY, _FEW_CHOICES = 16, 4  # Elements, and places where a window may start.


def without(items: Sequence[T], dims: Sequence[int]) -> list[T]:
    return [item for dim, item in enumerate(items) if dim not in dims]


def inserted(index: Sequence[Expr], extra: dict[int, Expr]) -> Index:
    """`index` with further components, at the dimensions that `extra` names."""
    rest = iter(index)
    return tuple(extra[dim] if dim in extra else next(rest) for dim in range(len(index) + len(extra)))


def _replaced(index: Index, dim: int, component: Expr) -> Index:
    return (*index[:dim], component, *index[dim + 1 :])


def broadcast_at(value: Value, index: Sequence[Expr]) -> Expr:
    return value.at([ZERO if size == 1 else i for i, size in zip(index, value.shape)])


def _reshape(shape: Shape, index: Index, x: Value, *, dimensions: Sequence[int] | None = None, **_: object) -> Expr:
    order = list(range(len(x.shape))) if dimensions is None else list(dimensions)
    source = [ZERO] * len(order)
    # Match the shortest runs of dimensions that have the same size, so that most indices pass through untouched.
    ours, theirs = [d for d, size in enumerate(shape) if size != 1], [d for d in order if x.shape[d] != 1]
    while ours:
        run, other = [ours.pop(0)], [theirs.pop(0)]
        while (size := math.prod(shape[d] for d in run)) != (other_size := math.prod(x.shape[d] for d in other)):
            run.append(ours.pop(0)) if size < other_size else other.append(theirs.pop(0))
        flat = functools.reduce(lambda total, d: add(mul(total, shape[d]), index[d]), run, ZERO)
        for d in reversed(other[1:]):
            source[d], flat = rem(flat, x.shape[d]), div(flat, x.shape[d])
        source[other[0]] = flat
    return x.at(source)


def _concatenate(shape: Shape, index: Index, *pieces: Value, dimension: int) -> Expr:
    result, start, position = None, 0, index[dimension]
    for piece in pieces:
        if size := piece.shape[dimension]:
            element = piece.at(_replaced(index, dimension, clamped(sub(position, start), size - 1)))
            result = element if result is None else select(lt(position, start), result, element)
            start += size
    assert result is not None
    return result


def _stack(shape: Shape, index: Index, *pieces: Value, axis: int) -> Expr:
    elements = [piece.at(without(index, [axis])) for piece in pieces]
    result = elements[0]
    for number, element in enumerate(elements[1:], start=1):
        result = select(lt(index[axis], number), result, element)
    return result


def _pad(shape: Shape, index: Index, x: Value, fill: Value, *, padding_config: Sequence[tuple[int, int, int]]) -> Expr:
    if not x.size:
        return fill.at()
    source, inside = [], []
    for i, size, (low, high, interior) in zip(index, x.shape, padding_config):
        shifted, last = sub(i, low), (size - 1) * (interior + 1)
        if low > 0 or high > 0:
            inside.append(in_range(shifted, last + 1))
            shifted = clamped(shifted, last)
        inside.append(eq(rem(shifted, interior + 1), 0))
        source.append(div(shifted, interior + 1))
    return select(both(*inside), x.at(source), fill.at())


def _slice(
    shape: Shape, index: Index, x: Value, *, start_indices: Sequence[int], strides: Sequence[int] | None, **_: object
) -> Expr:
    steps = strides or [1] * len(index)
    return x.at([add(mul(i, step), start) for i, step, start in zip(index, steps, start_indices)])


def _dynamic_slice(shape: Shape, index: Index, x: Value, *starts: Value, **_: object) -> Expr:
    offsets = [clamped(start.at(), full - size) for start, full, size in zip(starts, x.shape, shape)]
    return x.direct.at([add(offset, i) for offset, i in zip(offsets, index)])


def _dynamic_update_slice(shape: Shape, index: Index, x: Value, update: Value, *starts: Value, **_: object) -> Expr:
    source, inside = list(index), []
    for dim, (start, size) in enumerate(zip(starts, update.shape)):
        if size != shape[dim]:
            shifted = sub(index[dim], clamped(start.at(), shape[dim] - size))
            inside.append(in_range(shifted, size))
            source[dim] = clamped(shifted, max(size - 1, 0))
    return select(both(*inside), update.at(source), x.at(index))


def window_starts(
    indices: Value, batch: Sequence[Expr], dims: Sequence[int], room: Sequence[int]
) -> tuple[dict[int, Expr], Expr]:
    """Where the window of a gather or a scatter starts, clamped, and whether it was inside the operand."""
    raw = {dim: indices.at((*batch, Const(n, INDEX))) for n, dim in enumerate(dims)}
    inside = both(*(in_range(start, room[dim] + 1) for dim, start in raw.items()))
    return {dim: clamped(start, room[dim]) for dim, start in raw.items()}, inside


def _looked_up(x: Value, starts: dict[int, Expr], within: Index, room: Sequence[int]) -> Expr:
    """A tiny array, such as the rows that a pivot permutes, stays in registers if selects choose among its parts."""
    at = lambda starts: x.at([add(starts.get(dim, ZERO), i) for dim, i in enumerate(within)])
    if len(starts) != 1 or x.size > _TINY or max(room[dim] for dim in starts) >= _FEW_CHOICES:
        return at(starts)
    ((dim, start),) = starts.items()
    result = at({})
    for choice in range(1, room[dim] + 1):
        result = select(eq(start, choice), at({dim: Const(choice, INDEX)}), result)
    return result


def _gather(
    shape: Shape,
    index: Index,
    x: Value,
    indices: Value,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Shape,
    mode: lax.GatherScatterMode,
    fill_value: complex,
    **_: object,
) -> Expr:
    numbers, sizes = dimension_numbers, slice_sizes
    batch = without(index, numbers.offset_dims)
    paired = {dim: batch[n] for dim, n in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)}
    fixed = dict.fromkeys(numbers.collapsed_slice_dims, ZERO) | paired
    within = inserted([index[dim] for dim in numbers.offset_dims], fixed)
    room = [full - size for full, size in zip(x.shape, sizes)]
    starts, inside = window_starts(indices, batch, numbers.start_index_map, room)
    element = _looked_up(x.direct, starts, within, room)
    if mode == lax.GatherScatterMode.FILL_OR_DROP:
        return select(inside, element, algebra.constant(fill_value, x.dtype))
    return element


def _scatter(
    combine: str | None,
    shape: Shape,
    index: Index,
    x: Value,
    indices: Value,
    updates: Value,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Expr:
    """Each element looks through all the updates, which suits the small ones that bodies make."""
    numbers = dimension_numbers
    windows = without(range(len(shape)), [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    sizes = dict(zip(windows, (updates.shape[dim] for dim in numbers.update_window_dims)))
    room = [full - sizes.get(dim, 1) for dim, full in enumerate(shape)]
    paired = {n: index[dim] for dim, n in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)}
    extents = without(indices.shape[:-1], list(paired))
    if not updates.size:
        return x.at(index)

    def visit(free: Sequence[Expr]) -> tuple[Expr, Expr]:
        batch = inserted(free, paired)
        starts, inside = window_starts(indices, batch, numbers.scatter_dims_to_operand_dims, room)
        hits = [None if mode == lax.GatherScatterMode.CLIP else inside]
        within = list(index)
        for dim in without(range(len(shape)), numbers.operand_batching_dims):
            if room[dim]:
                shifted = sub(index[dim], starts.get(dim, ZERO))
                hits.append(in_range(shifted, sizes.get(dim, 1)))
                within[dim] = clamped(shifted, sizes.get(dim, 1) - 1)
        window = {position: within[dim] for position, dim in zip(numbers.update_window_dims, windows)}
        return both(*hits), updates.at(inserted(batch, window))

    axes = [algebra.new_axis(extent) for extent in extents]
    hit, update = visit(axes)
    if combine is not None:
        return elementwise.apply(combine, x.at(index), algebra.reduce_all(combine, [ZERO, *axes], update, hit))
    order = functools.reduce(lambda total, pair: add(mul(total, pair[1]), pair[0]), zip(axes, extents), ZERO)
    last = algebra.reduce_all("max", axes, select(hit, order, -1))
    flat = Value([math.prod(extents)], x.dtype, lambda at: visit(unravel(at[0], extents))[1])
    return select(le(0, last), flat.at([clamped(last, flat.size - 1)]), x.at(index))


def unravel(flat: Expr, extents: Sequence[int]) -> list[Expr]:
    return [rem(div(flat, math.prod(extents[dim + 1 :])), extent) for dim, extent in enumerate(extents)]


RULES: dict[str, Rule] = {
    "broadcast_in_dim": lambda shape, index, x, /, **p: broadcast_at(x, [index[d] for d in p["broadcast_dimensions"]]),
    "reshape": _reshape,
    "squeeze": lambda shape, index, x, /, **p: _reshape(shape, index, x),
    "transpose": lambda shape, index, x, /, **p: x.at([index[p["permutation"].index(d)] for d in range(len(index))]),
    "rev": lambda shape, index, x, /, **p: x.at(
        [sub(size - 1, i) if dim in p["dimensions"] else i for dim, (i, size) in enumerate(zip(index, shape))]
    ),
    "tile": lambda shape, index, x, /, **p: x.at(
        [i if size == full else rem(i, size) for i, size, full in zip(index, x.shape, shape)]
    ),
    "iota": lambda shape, index, /, **p: cast(index[p["dimension"]], p["dtype"].name),
    "slice": _slice,
    "concatenate": _concatenate,
    "stack": _stack,
    "pad": _pad,
    "dynamic_slice": _dynamic_slice,
    "dynamic_update_slice": _dynamic_update_slice,
    "gather": _gather,
    "scatter": functools.partial(_scatter, None),
    **{f"scatter-{name}": functools.partial(_scatter, name) for name in ("add", "mul", "min", "max")},
}


def piece(name: str, number: int, index: Index, x: Value, params: Params) -> Expr:
    """An element of output `number` of `split` or `unstack`."""
    axis = params["axis"]
    if name == "unstack":
        return x.at(inserted(index, {axis: Const(number, INDEX)}))
    return x.at(_replaced(index, axis, add(index[axis], int(sum(params["sizes"][:number])))))
