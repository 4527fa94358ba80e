"""Indexed updates of a large state, which cost what they touch.

`h.at[i].add(u)` is still a formula for every element, for whoever reads it. It also notes a patch, "add `u` at `i`".
When the array is assigned to the place that `h` was read from, only the patch is applied.
"""

import math
from collections.abc import Collection, Sequence

from jax import lax

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, ZERO, add, both, clamped, op
from jaxfold._ir.nodes import INDEX, NARROW, Axis, Const, Expr, Index
from jaxfold._lower import elementwise
from jaxfold._lower.builder import Builder
from jaxfold._lower.shapes import inserted, unravel, window_starts, without
from jaxfold._lower.values import Patch, Place, Value
from jaxfold._types import Params

SMALL_STATE = 64  # Up to this many elements, rewriting them all in vectors is faster.


def with_patches(name: str, params: Params, inputs: Sequence[Value], result: Value) -> Value:
    """`result`, which the primitive `name` gave, with a note of how it differs from a place, if it does so little."""
    if not inputs or result.size <= SMALL_STATE:
        return result
    base = inputs[0]
    if name == "select_n" and len(inputs) == 3 and set(base.tile.axes).isdisjoint(base.own_axes):
        return either(algebra.cast(base.tile, "bool"), inputs[2], inputs[1], result)
    if base.origin is None or base.dtype != result.dtype:
        return result
    if name in ("broadcast_in_dim", "convert_element_type", "squeeze", "reshape"):
        is_relabelled = _long(base.shape, base.shape) == _long(result.shape, result.shape)
        return result.patching(base) if is_relabelled and (name != "reshape" or not params["dimensions"]) else result
    if name == "dynamic_update_slice" and 0 < 2 * inputs[1].size <= base.size:
        update = inputs[1]
        starts = [clamped(start.at(), full - n) for start, full, n in zip(inputs[2:], base.shape, update.shape)]
        window = Value((1, *update.shape), update.dtype, lambda index: update.at(index[1:]))
        return result.patching(
            base, _patch(None, base, [Value.of(s, (1,)) for s in starts], window, Value.of(TRUE, (1,)))
        )
    if name.startswith("scatter") and inputs[2].size:
        return result.patching(base, _scattered(name, params, base, inputs[1], inputs[2], result))
    return result


def either(mask: Expr | None, yes: Value, no: Value, result: Value) -> Value:
    """`result`, which is `yes` where `mask` holds and else `no`, with the patches of both."""
    if yes.origin is None or yes.origin is not no.origin:
        return result
    common = next((n for n, pair in enumerate(zip(yes.patches, no.patches)) if pair[0] is not pair[1]), None)
    common = min(len(yes.patches), len(no.patches)) if common is None else common
    own = [patch.only_if(mask) for patch in yes.patches[common:]]
    own += [patch.only_if(op("not", mask or TRUE)) for patch in no.patches[common:]]
    result.origin, result.patches = yes.origin, (*yes.patches[:common], *own)
    return result


def _long(shape: Sequence[int], whole: Sequence[int]) -> list[int]:
    """`shape` without the dimensions that have size 1 in `whole`."""
    return without(shape, [dim for dim, size in enumerate(whole) if size == 1])


def _spread(index: Sequence[Expr], shape: Sequence[int]) -> Index:
    return inserted(index, {dim: ZERO for dim, size in enumerate(shape) if size == 1})


def _patch(combine: str | None, base: Value, starts: Sequence[Value], windows: Value, live: Value) -> Patch:
    """From starts and windows that have all the dimensions of `base`."""
    shape = (windows.shape[0], *_long(windows.shape[1:], base.shape))
    short = Value(shape, windows.dtype, lambda index: windows.at((index[0], *_spread(index[1:], base.shape))))
    return Patch(combine, [start for start, size in zip(starts, base.shape) if size != 1], short, live)


def _scattered(name: str, params: Params, base: Value, indices: Value, updates: Value, result: Value) -> Patch:
    numbers, combine = params["dimension_numbers"], name.partition("-")[2] or None
    assert isinstance(numbers, lax.ScatterDimensionNumbers)
    dims = without(range(len(base.shape)), [*numbers.inserted_window_dims, *numbers.operand_batching_dims])
    sizes = dict(zip(dims, (updates.shape[dim] for dim in numbers.update_window_dims)))
    window = [sizes.get(dim, 1) for dim in range(len(base.shape))]
    room, listed = [full - size for full, size in zip(base.shape, window)], indices.shape[:-1]
    count = math.prod(listed)

    def located(row: Expr) -> tuple[list[Expr], list[Expr], Expr]:
        batch = list(_spread([row], listed) if count in listed and count > 1 else unravel(row, listed))
        starts, inside = window_starts(indices, batch, numbers.scatter_dims_to_operand_dims, room)
        starts |= {d: batch[n] for d, n in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)}
        is_clipped = params["mode"] == lax.GatherScatterMode.CLIP
        return batch, [starts.get(dim, ZERO) for dim in range(len(room))], TRUE if is_clipped else inside

    # Several narrow updates of one place are summed in float32, as only the formula does.
    from_formula = combine is not None and count > 1 and base.dtype in NARROW

    def element(index: Index) -> Expr:
        batch, starts, _ = located(index[0])
        if from_formula:
            return result.at(list(map(add, starts, index[1:])))
        return updates.at(inserted(batch, {at: index[1 + dim] for at, dim in zip(numbers.update_window_dims, dims)}))

    def start(dim: int) -> Value:
        return Value((count,), INDEX, lambda index: located(index[0])[1][dim])

    starts = list(map(start, range(len(room))))
    live = Value((count,), "bool", lambda index: located(index[0])[2])
    return _patch(None if from_formula else combine, base, starts, Value((count, *window), base.dtype, element), live)


def update(builder: Builder, assignments: Sequence[tuple[Place, Value]]) -> None:
    """`builder.assign`, which only patches each place that its value differs little from."""
    patched = [(place, value) for place, value in assignments if value.origin is place]
    # Patches and the other values all read the old state, so the patches are computed first and applied last.
    pending = [(place, _computed(builder, patch)) for place, value in patched for patch in value.patches]
    builder.assign([pair for pair in assignments if pair not in patched])
    for place, patch in pending:
        _apply(builder, place, patch)


def entered(
    builder: Builder, own: Sequence[Place], values: Sequence[Value], spent: Collection[int], axes: Sequence[Axis] = ()
) -> tuple[list[Place], list[Place]]:
    """The places of a loop's state, `own` ones or those of its `spent` leaves, and those to read it from at the end.

    There the loop around finds its own place, not the masked one, and so has nothing to store.
    """
    taken = {leaf: place for leaf in spent if (place := take_over(builder, values[leaf], axes))}
    builder.assign([pair for leaf, pair in enumerate(zip(own, values)) if leaf not in taken])
    ends = [(leaf in taken and values[leaf].origin) or place for leaf, place in enumerate(own)]
    return [taken.get(leaf, place) for leaf, place in enumerate(own)], ends


def take_over(builder: Builder, value: Value, axes: Sequence[Axis] = ()) -> Place | None:
    """The place that a large `value` is a few patches away from, with those applied, for active points to write.

    It must have room for a value that varies along `axes`.
    """
    if value.origin is None or value.origin.shape != value.shape or value.size <= SMALL_STATE:
        return None
    if not set(axes) <= set(value.origin.read().outer_axes):
        return None
    active = both(value.origin.mask, active_along(builder, value.origin.read().outer_axes))
    place = value.origin.masked(None if active is TRUE else algebra.keep(active))
    for patch in [_computed(builder, patch) for patch in value.patches]:
        _apply(builder, place, patch)
    return place


def _computed(builder: Builder, patch: Patch) -> Patch:
    def saved(value: Value) -> Value:
        if isinstance(value.tile, Const):
            return value
        copy = builder.allocate(value.shape, value.dtype, value.outer_axes)
        builder.assign([(copy, value)])
        return builder.read(copy)

    return Patch(patch.combine, list(map(saved, patch.starts)), saved(patch.windows), saved(patch.live))


def active_along(builder: Builder, axes: Sequence[Axis]) -> Expr:
    """Whether the results at a point of these axes will be used anywhere along the others."""
    return algebra.reduce_all("or", [axis for axis in builder.active.axes if axis not in axes], builder.active)


def _apply(builder: Builder, place: Place, patch: Patch) -> None:
    count, *shape = patch.windows.shape
    with builder.repeat(Const(count, INDEX), turns=count) as row:
        rooms = (full - size for full, size in zip(_long(place.shape, place.shape), shape))
        starts = [clamped(start.at((row,)), room) for start, room in zip(patch.starts, rooms)]
        locate = lambda index: place.locate(_spread(list(map(add, starts, index)), place.shape))
        old = builder.read(Place(shape, place.dtype, locate, place.mask))

        def element(index: Index) -> Expr:
            new = patch.windows.at((row, *index))
            return new if patch.combine is None else elementwise.apply(patch.combine, old.at(index), new)

        window = Place(shape, place.dtype, locate, both(place.mask, patch.live.at((row,))))
        builder.assign([(window, Value(shape, place.dtype, element))])
