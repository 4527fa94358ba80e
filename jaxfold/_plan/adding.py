"""Runs a fold that only adds to places of its state on many threads."""

import jax

from jaxfold._loop.additions import as_summing
from jaxfold._loop.dims import index_dtype
from jaxfold._loop.rewrite import leave_of, like, with_grid_axis
from jaxfold._loop.scattering import Spread, one_by_one, scattered
from jaxfold._loop.spec import Loop
from jaxfold._plan.split import split
from jaxfold._plan.tables import tabulated
from jaxfold._schedule.planned import Planned, Repeats


def as_scatters(loop: Planned, spread: Spread = one_by_one) -> list[jax.Array]:
    """Each leaf is the table of a loop with a key, which then has all the strategies of one."""
    assert loop.additions is not None
    entering = like(loop, leave=lambda views, _: loop.enter(views))
    entered = tabulated(entering, [loop.grid_dims] * len(loop.state_avals))
    state = [scattered(loop, own, leaf, spread) for own, leaf in zip(loop.additions, entered)]
    return tabulated(leave_of(loop, state), loop.final_dims or ())


def block_by_block(loop: Loop, count: int) -> Loop:
    """The `Spread` that goes through each block of steps once for each visit, so that the steps fill vectors."""
    axis, wider = len(loop.grid), with_grid_axis(Planned.of(loop), 1)
    wider, number = wider.with_operand(wider.counter(axis, index_dtype(count)))
    step = lambda views, _: [*loop.part("step")(views, []), views[number]]
    return wider.replace(step=step, stacked_dims=None, repeats=Repeats(axis, count)).traced()


def in_private_states(loop: Planned, piece: int) -> list[jax.Array]:
    """Each piece takes its steps as they are written, from zeros, and the states are added in order."""
    return split(as_summing(loop).traced(), piece)
