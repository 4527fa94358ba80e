"""Forward mode: the loop that computes the tangents of another's outputs."""

from collections.abc import Sequence

import jax

from jaxfold._derivatives.calculus import pick, push, selected, widen
from jaxfold._derivatives.linear import Linear
from jaxfold._derivatives.sums import as_sum
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Function
from jaxfold._types import Arrays


def output_tangents(linear: Linear, tangents: Arrays) -> list[jax.Array]:
    loop, live, avals = linear.loop, linear.moving_leaves, linear.loop.state_avals
    wider, given = loop.with_operands(loop.operands[n].holding(t) for n, t in zip(linear.moving, tangents))
    count = len(avals)

    def pushed(function: Function, views: Views, *states: Arrays) -> tuple[list[jax.Array], list[jax.Array]]:
        """Each state is followed by the tangents of its live leaves."""
        primals, chosen = [state[:count] for state in states], [linear.moving, *[live] * len(states)]
        return push(function, [views, *primals], chosen, [views[given], *(state[count:] for state in states)])

    def with_tangents(function: Function | None, stacked: Sequence[int] = ()) -> Function | None:
        def both(views: Views, *states: Arrays) -> list[jax.Array]:
            assert function is not None
            results, moved = pushed(function, views, *states)
            return [*results[:count], *pick(moved, [*live, *stacked])]

        return function and both

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        return pushed(selected(loop.leave, linear.finals), views, state)[1]

    def share_tangents(name: str) -> Function:
        return lambda views: widen(pushed(selected(linear.share_of(name), live), views)[1])

    def leave_total(views: Views, sums: Arrays) -> list[jax.Array]:
        return leave(views, [*linear.total(views), *(sum.astype(avals[leaf].dtype) for leaf, sum in zip(live, sums))])

    dims = pick(loop.out_dims, linear.results)
    wider = wider.replace(final_dims=tuple(dims[: len(linear.finals)]), stacked_dims=tuple(dims[len(linear.finals) :]))
    if loop.share:
        summing = as_sum(wider, share_tangents("lift"), pick(avals, live))
        return dispatch(summing.replace(enter=share_tangents("enter"), leave=leave_total))
    functions = {name: with_tangents(getattr(loop, name)) for name in ("enter", "identity", "combine")}
    return dispatch(wider.replace(step=with_tangents(loop.step, linear.stacked), leave=leave, **functions))
