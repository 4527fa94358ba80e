"""Cuts the loop axis into pieces that run in parallel, and merges their states in order."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import Dims, leading
from jaxfold._loop.rewrite import leave_of, like, with_grid_axis
from jaxfold._loop.spec import Loop, Operand, keep_state
from jaxfold._schedule.planned import Planned


def in_chunks(loop: Planned, chunk: int) -> Planned:
    """Adds a last grid axis whose points each walk `chunk` positions."""
    return with_grid_axis(loop, -(-loop.length // chunk)).replace(chunk=chunk)


def partial_states(pieces: Loop) -> list[Any]:
    """The state that each point reaches from the identity, with the last grid axis leading.

    If steps may be skipped, a last leaf tells whether any ran: an empty piece must not be combined.
    """
    count, last = len(pieces.state_avals), len(pieces.grid) - 1
    flags = range(bool(pieces.bounds or pieces.guard or pieces.key))
    step, identity, combine = map(pieces.part, ("step", "identity", "combine"))

    def empty(views: Sequence[Any]) -> list[Any]:
        return [*identity(views), *(jnp.zeros((), bool) for _ in flags)]

    def merge(views: Sequence[Any], a: Sequence[Any], b: Sequence[Any]) -> list[Any]:
        return [*combine(views, a[:count], b[:count]), *map(lax.bitwise_or, a[count:], b[count:])]

    def seen() -> list[Any]:
        return [jnp.ones((), bool) for _ in flags]

    lift, share = pieces.lift, pieces.share
    return pieces.replace(
        enter=empty,
        identity=empty,
        step=pieces.step and (lambda views, state: [*step(views, state[:count])[:count], *seen()]),
        combine=merge,
        lift=lift and (lambda views: [*lift(views), *seen()]),
        share=share and (lambda views, part, total: [*share(views, part[:count], total[:count]), *part[count:]]),
        leave=keep_state,
        final_dims=(leading([last, *range(last)], last + 2),) * (count + len(flags)),
        stacked_dims=(),
    ).bind()


def split(loop: Planned, chunk: int) -> list[Any]:
    """The outputs of a loop that has a `combine`. One with a key gets a table for each piece, and may stack nothing.

    Sound because `combine` is associative: the pieces are merged in order, and never one in which no step ran.
    """
    pieces = in_chunks(loop, chunk)
    count, last = len(loop.state_avals), len(loop.grid)
    if not count:
        finals, starts = leave_of(loop, []).bind() if loop.final_count else [], []
    else:
        results = _merged(loop, partial_states(pieces), leading([last, *range(last)], last + 1))
        finals, starts = results[: loop.final_count], results[loop.final_count :]
    if not loop.stacked_dims:
        return finals
    first, dims = len(pieces.operands), leading([last, *range(last)], last + 2)
    again = pieces.with_operands(*(Operand(leaf, dims) for leaf in starts)).replace(
        enter=lambda views: views[first : first + count], leave=lambda views, state: [], final_dims=()
    )
    return finals + again.bind()


def _merged(loop: Loop, partials: Sequence[Any], dims: Dims) -> list[Any]:
    """The finals of `loop`; then, if it stacks outputs, the state in which each piece starts."""
    first, count, combine = len(loop.operands), len(loop.state_avals), loop.part("combine")
    stacks = bool(loop.stacked_dims)

    def piece(views: Sequence[Any]) -> Sequence[Any]:
        return views[first : first + count]

    return like(
        loop,
        length=len(partials[0]),
        operands=(*loop.operands, *(Operand(leaf, dims) for leaf in partials)),
        guard=(lambda views: [views[first + count]]) if len(partials) > count else None,
        step=lambda views, state: [*combine(views, state, piece(views)), *(state if stacks else ())],
        lift=loop.share and piece,
        stacked_dims=(dims,) * count * stacks,
        **{name: getattr(loop, name) for name in _KEPT_BY_MERGE},
    ).bind()


_KEPT_BY_MERGE = ("enter", "leave", "identity", "combine", "share", "reverse", "final_dims")
