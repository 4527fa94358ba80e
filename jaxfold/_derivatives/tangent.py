"""Forward mode: the loop that computes the tangents of another's outputs."""

from collections.abc import Sequence
from typing import Any

from jaxfold._derivatives.calculus import pick, push, selected, widen
from jaxfold._derivatives.linear import Linear
from jaxfold._derivatives.sums import as_sum
from jaxfold._loop.spec import Function, Operand


def output_tangents(linear: Linear, tangents: Sequence[Any]) -> list[Any]:
    loop, live, avals = linear.loop, linear.moving_leaves, linear.loop.state_avals
    count, given = len(avals), range(len(loop.operands), len(loop.operands) + len(tangents))

    def pushed(function: Function, views: Sequence[Any], *states: Sequence[Any]) -> tuple[list[Any], list[Any]]:
        """Each state is followed by the tangents of its live leaves."""
        arguments, chosen = [views, *(state[:count] for state in states)], [linear.moving, *[live] * len(states)]
        return push(function, arguments, chosen, [pick(views, given), *(state[count:] for state in states)])

    def with_tangents(function: Function | None, stacked: Sequence[int] = ()) -> Any:
        def both(views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
            assert function is not None
            results, moved = pushed(function, views, *states)
            return [*results[:count], *pick(moved, [*live, *stacked])]

        return function and both

    def leave(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        return pushed(selected(loop.leave, linear.finals), views, state)[1]

    def share_tangents(name: str) -> Function:
        return lambda views: widen(pushed(selected(linear.share_of(name), live), views)[1])

    def leave_total(views: Sequence[Any], sums: Sequence[Any]) -> list[Any]:
        return leave(views, [*linear.total(views), *(sum.astype(avals[leaf].dtype) for leaf, sum in zip(live, sums))])

    dims = pick(loop.out_dims, linear.results)
    wider = loop.with_operands(*(Operand(t, loop.operands[n].dims) for n, t in zip(linear.moving, tangents)))
    wider = wider.replace(final_dims=tuple(dims[: len(linear.finals)]), stacked_dims=tuple(dims[len(linear.finals) :]))
    if loop.share:
        summing = as_sum(wider, share_tangents("lift"), pick(avals, live))
        return summing.replace(enter=share_tangents("enter"), leave=leave_total).bind()
    functions = {name: with_tangents(getattr(loop, name)) for name in ("enter", "identity", "combine")}
    return wider.replace(step=with_tangents(loop.step, linear.stacked), leave=leave, **functions).bind()
