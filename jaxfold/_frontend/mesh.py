"""`axis_name`: a loop whose axis is split over the devices of a mesh axis, in device order."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._frontend.draft import Views
from jaxfold._loop import meshless
from jaxfold._loop.binding import shifted
from jaxfold._loop.dims import COUNT, clamp, index_dtype, leading
from jaxfold._loop.inline import has_backward_rule
from jaxfold._loop.rewrite import any_step, leave_of, like, with_guard, without_leave
from jaxfold._loop.spec import Loop, Operand


def bind_split(loop: Loop, axis_name: Any) -> list[Any]:
    """The outputs of the unsplit loop: its finals, replicated, then this device's part of the stacked outputs.

    Each device folds its piece from the identity, and all merge the gathered states in order. For stacked outputs, a
    device walks its piece again, from the merged state of the pieces that come before it.
    """
    try:
        devices, index = lax.axis_size(axis_name), lax.axis_index(axis_name)
    except (NameError, TypeError):
        raise ValueError(
            f"axis_name must name a mesh axis of an enclosing jax.shard_map, or be a tuple of them; got {axis_name!r}"
        ) from None
    loop = _at_global_positions(loop.traced(), index, devices)
    is_final = [number < loop.final_count for number in range(len(loop.out_views))]
    # With `check_vma=False`, nothing varies, and each device gets only its share of a replicated cotangent.
    axes = meshless.varying_axes([index])
    gather = lambda piece: lax.all_gather(meshless.vary(piece, axes), axis_name, to="invarying" if axes else "varying")
    if not all(is_final) and has_backward_rule(loop.part("step").jaxpr.eqns):
        return _in_turn(loop, gather, index, devices)
    merge = _merge(loop.only(is_final), gather, devices)

    # An epilogue that reads this device's data must not make the other finals vary.
    leave = merge.part("leave")
    reads = [leave.only([n == final for n in range(loop.final_count)]).uses for final in range(loop.final_count)]
    kinds = [meshless.varying_axes(merge.values[number] for number in uses) for uses in reads]
    groups = {kind: iter(merge.only([k == kind for k in kinds]).bind()) for kind in dict.fromkeys(kinds)}
    finals = [next(groups[kind]) for kind in kinds]
    if all(is_final):
        return finals

    earlier = (index + 1, devices) if loop.reverse else (0, index)
    before = without_leave(merge.replace(bounds=lambda views: earlier)).bind()
    count, dims = len(loop.operands), leading(range(len(loop.grid)), len(loop.extents))
    rest = loop.only([not final for final in is_final]).with_operands(*(Operand(leaf, dims) for leaf in before))
    return finals + rest.replace(enter=lambda views: views[count : count + len(before)]).bind()


def _in_turn(loop: Loop, gather: Callable[[jax.Array], jax.Array], index: jax.Array, devices: int) -> list[jax.Array]:
    """One device after the other. Walking a piece twice would give a `custom_vjp` its cotangent in two parts."""
    count, first, dims = len(loop.state_avals), len(loop.operands), leading(range(len(loop.grid)), len(loop.extents))
    state, stacked = like(loop, leave=lambda views, _: loop.enter(views)).bind(), list[jax.Array]()
    for device in range(devices)[:: -1 if loop.reverse else 1]:
        turn = without_leave(loop).with_operands(*(Operand(leaf, dims) for leaf in state), loop.shared(index == device))
        turn = with_guard(turn, lambda views: views[first + count])
        results = turn.replace(enter=lambda views: views[first : first + count]).bind()
        state = [gather(leaf)[device] for leaf in results[:count]]
        stacked = [jnp.where(index == device, *pair) for pair in zip(results[count:], stacked or results[count:])]
    return leave_of(loop, state).bind() + stacked


def _at_global_positions(loop: Loop, index: Any, devices: int) -> Loop:
    total = devices * loop.length
    for value, dims in loop.pruned().operands:
        if dims[-1] == COUNT and total > np.iinfo(value.dtype).max:
            raise ValueError(
                f"the unsplit axis of xs has {total} elements, more positions than {value.dtype} holds; "
                "enable jax_enable_x64"
            )
    offset = index.astype(jax.dtypes.canonicalize_dtype(index_dtype(total))) * loop.length
    local = shifted(loop, len(loop.grid), offset)
    if loop.bounds is None:
        return local
    return local.replace(bounds=lambda views: [clamp(b, total) - offset for b in loop.part("bounds")(views)]).traced()


def _merge(loop: Loop, gather: Callable[[Any], Any], devices: int) -> Loop:
    """The loop over the devices' states that has the finals of `loop`."""
    pieces = without_leave(loop.replace(enter=loop.identity)).bind()
    # `combine` must never get the state of a piece in which no step ran.
    can_skip = bool(loop.bounds or loop.guard or loop.key) or loop.length == 0
    pieces += any_step(loop).bind() if can_skip else []
    count, leaves = len(loop.operands), len(loop.state_avals)
    dims = (*range(1, len(loop.grid) + 1), 0)
    gathered = [Operand(gather(piece), dims) for piece in pieces]

    def piece(views: Views) -> Views:
        return views[count : count + leaves]

    return like(
        loop,
        length=devices,
        operands=(*loop.operands, *gathered),
        enter=loop.enter,
        guard=(lambda views: [views[count + leaves]]) if can_skip else None,
        step=lambda views, state: loop.part("combine")(views, state, piece(views)),
        leave=loop.leave,
        final_dims=loop.final_dims,
        reverse=loop.reverse,
        identity=loop.identity,
        combine=loop.combine,
        lift=piece if loop.share else None,
        share=loop.share,
        returns_state=loop.returns_state,
    ).traced()
