"""Cuts the loop axis into pieces that run in parallel, and merges their states in order."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.blocks import step_operations, sums_shares
from jaxfold._loop.dims import leading
from jaxfold._loop.merging import merging
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import leave_of, resumed, with_grid_axis
from jaxfold._loop.spec import Loop, keep_state
from jaxfold._schedule.features import is_scan
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays


def in_chunks(loop: Planned, chunk: int) -> Planned:
    """Adds a last grid axis whose points each walk `chunk` positions."""
    return with_grid_axis(loop, -(-loop.length // chunk)).replace(chunk=chunk)


def partial_states(pieces: Loop, *, stacks: bool = False) -> list[jax.Array]:
    """The state that each point reaches from the identity, with the last grid axis leading.

    If steps may be skipped, a last leaf tells whether any ran: an empty piece may be unfit to combine.
    The stacked outputs come after that, if it `stacks`.
    """
    count, last = len(pieces.state_avals), len(pieces.grid) - 1
    # An empty piece of a plain sum or extreme changes nothing, but for the sign of a zero that it was entered with.
    is_harmless = pieces.key and (sums_shares(pieces) or (step_operations(pieces) and not pieces.part("enter").uses))
    flags = range(bool(pieces.bounds or pieces.guard or pieces.key) and not is_harmless)
    step, identity, combine = map(pieces.part, ("step", "identity", "combine"))

    def empty(views: Views) -> list[jax.Array]:
        return [*identity(views), *(jnp.zeros((), bool) for _ in flags)]

    def merge(views: Views, a: Arrays, b: Arrays) -> list[jax.Array]:
        return [*combine(views, a[:count], b[:count]), *map(lax.bitwise_or, a[count:], b[count:])]

    def seen() -> list[jax.Array]:
        return [jnp.ones((), bool) for _ in flags]

    def advance(views: Views, state: Arrays) -> list[jax.Array]:
        results = step(views, state[:count])
        return [*results[:count], *seen(), *(results[count:] if stacks else ())]

    lift, share = pieces.lift, pieces.share
    return pieces.replace(
        enter=empty,
        identity=empty,
        step=pieces.step and advance,
        combine=merge,
        lift=lift and (lambda views: [*lift(views), *seen()]),
        share=share and (lambda views, part, total: [*share(views, part[:count], total[:count]), *part[count:]]),
        leave=keep_state,
        final_dims=(leading([last, *range(last)], last + 2),) * (count + len(flags)),
        stacked_dims=pieces.stacked_dims if stacks else (),
    ).bind()


def split(loop: Planned, chunk: int) -> list[jax.Array]:
    """The outputs of a loop that has a `combine`. One with a key gets a table for each piece, and may stack nothing."""
    pieces = in_chunks(loop, chunk)
    count, last = len(loop.state_avals), len(loop.grid)
    dims = leading([last, *range(last)], last + 1)
    if count and loop.stacked_dims and not is_scan(loop):
        states, first = partial_states(pieces, stacks=True), -len(loop.stacked_dims)
        return merging(loop, pieces.grid[last], states[:first], dims, count).bind() + states[first:]
    if not count:
        finals, starts = leave_of(loop, []).bind() if loop.final_count else [], []
    else:
        states = partial_states(pieces)
        results = merging(loop, pieces.grid[last], states, dims, count, stacks_starts=bool(loop.stacked_dims)).bind()
        finals, starts = results[: loop.final_count], results[loop.final_count :]
    if not loop.stacked_dims:
        return finals
    again = resumed(pieces, (Operand(leaf, leading([last, *range(last)], last + 2)) for leaf in starts))
    return finals + again.replace(leave=lambda views, state: [], final_dims=()).bind()
