"""`axis_name`: a loop whose axis is split over the devices of a mesh axis, in device order."""

import operator
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._frontend.draft import check_positions
from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, clamp, index_dtype
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.inline import has_backward_rule
from jaxfold._loop.merging import merging
from jaxfold._loop.operands import Operand
from jaxfold._loop.rewrite import any_step, leave_of, like, resumed, shifted, with_guard, without_leave
from jaxfold._loop.spec import Loop


def bind_split(loop: Loop, axis_name: meshless.AxisName) -> list[jax.Array]:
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
    merge = _over_devices(loop.only(is_final), gather, devices)

    # An epilogue that reads this device's data must not make the other finals vary.
    leave = merge.part("leave")
    reads = [leave.only([n == final for n in range(loop.final_count)]).uses for final in range(loop.final_count)]
    kinds = [meshless.varying_axes(merge.operands[number].value for number in uses) for uses in reads]
    groups = {kind: iter(dispatch(merge.only([k == kind for k in kinds]))) for kind in dict.fromkeys(kinds)}
    finals = [next(groups[kind]) for kind in kinds]
    if all(is_final):
        return finals

    earlier = (index + 1, devices) if loop.reverse else (0, index)
    before = dispatch(without_leave(merge.replace(bounds=lambda views: earlier)))
    rest = loop.only([not final for final in is_final])
    return finals + dispatch(resumed(rest, (Operand(leaf, loop.grid_dims) for leaf in before)))


def _in_turn(loop: Loop, gather: Callable[[jax.Array], jax.Array], index: jax.Array, devices: int) -> list[jax.Array]:
    """One device after the other. Walking a piece twice would give a `custom_vjp` its cotangent in two parts."""
    state, stacked = dispatch(like(loop, leave=lambda views, _: loop.enter(views))), list[jax.Array]()
    count = len(state)
    for device in range(devices)[:: -1 if loop.reverse else 1]:
        turn = resumed(without_leave(loop), (Operand(leaf, loop.grid_dims) for leaf in state))
        turn, is_own = turn.with_operand(loop.shared(index == device))
        results = dispatch(with_guard(turn, operator.itemgetter(is_own)))
        state = [gather(leaf)[device] for leaf in results[:count]]
        stacked = [jnp.where(index == device, *pair) for pair in zip(results[count:], stacked or results[count:])]
    return dispatch(leave_of(loop, state)) + stacked


def _at_global_positions(loop: Loop, index: jax.Array, devices: int) -> Loop:
    total = devices * loop.length
    for dtype in (operand.array.dtype for operand in loop.pruned().operands if operand.dims[-1] == COUNT):
        check_positions("the unsplit axis of xs has", total, dtype)
    offset = index.astype(jax.dtypes.canonicalize_dtype(index_dtype(total))) * loop.length
    local = shifted(loop, len(loop.grid), offset)
    if loop.bounds is None:
        return local
    return local.replace(bounds=lambda views: [clamp(b, total) - offset for b in loop.part("bounds")(views)]).traced()


def _over_devices(loop: Loop, gather: Callable[[jax.Array], jax.Array], devices: int) -> Loop:
    """The loop over the devices' states that has the finals of `loop`."""
    pieces = dispatch(without_leave(loop.replace(enter=loop.identity)))
    if loop.bounds or loop.guard or loop.key or loop.length == 0:
        pieces += dispatch(any_step(loop))
    dims = (*range(1, len(loop.grid) + 1), 0)
    return merging(loop, devices, list(map(gather, pieces)), dims, len(loop.state_avals)).traced()
