"""Fuses an epilogue that takes the results of all the points of a loop: all segments, or all masked rows."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from jaxfold._frontend.tracing import Flattener, applied
from jaxfold._loop.binding import needs_plain_jax
from jaxfold._loop.dims import leading
from jaxfold._loop.inline import flatten, has_backward_rule
from jaxfold._loop.peel import peel_axis
from jaxfold._loop.spec import Loop, Operand, stand_ins
from jaxfold._types import Shape


def bind_with_epilogue(loop: Loop, epilogue: Callable[[Sequence[Any]], Any]) -> Any:
    """`epilogue(loop.bind())`, as one loop if each point's share of the epilogue needs only that point's results."""
    loop = loop.traced().pruned()
    outputs, results = Flattener(), stand_ins(loop.out_avals)
    whole = Loop(
        grid=(),
        length=0,
        operands=tuple(Operand(result, (None,)) for result in results),
        leave=lambda views, state: outputs.flatten("epilogue", applied("epilogue", epilogue, views[: len(results)])),
    ).traced()
    split = None if loop.effects or needs_plain_jax(loop) else _per_point(whole, loop.grid, results)

    def apart(values: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        return list(whole.leave([*loop.with_values(values).bind(), *captured], []))

    arguments = loop.values, whole.values[len(results) :]
    if split is None:
        return outputs.unflatten(apart(*arguments))

    def fused(values: Sequence[Any], captured: Sequence[Any]) -> list[Any]:
        current = dict(zip(map(id, arguments[1]), captured))
        extra = [Operand(current.get(id(value), value), dims) for value, dims in split.operands]
        numbers = {id(result): number for number, result in enumerate(results)}
        arrays = [operand for operand in extra if id(operand.value) not in numbers]

        def leave(views: Sequence[Any], state: Sequence[Any]) -> Sequence[Any]:
            finals, rest = loop.leave(views, state), iter(views[len(values) :])
            return split.leave([finals[numbers[id(v)]] if id(v) in numbers else next(rest) for v, _ in extra], [])

        return loop.with_values(values).with_operands(*arrays).replace(leave=leave, final_dims=split.final_dims).bind()

    return outputs.unflatten(_with_derivative_of(apart, fused)(*arguments))


def _per_point(whole: Loop, grid: Shape, results: Sequence[Any]) -> Loop | None:
    """The epilogue as a loop over `grid`, which must lead in all its outputs, or None if it mixes points."""
    # The fused form has a forward-mode rule, which a `custom_vjp` cannot follow.
    if whole.effects or not whole.final_count or has_backward_rule(whole.part("leave").jaxpr.eqns):
        return None
    split = flatten(whole, primal=True)
    for extent in grid:
        if extent == 0 or any(view.shape[:1] != (extent,) for view in split.out_views):
            return None
        if (wider := peel_axis(split, extent, [], [0] * split.final_count)) is None:
            return None
        split = wider
    own = leading(range(len(grid)), len(grid) + 1)
    return split if all(dims == own for value, dims in split.operands if any(value is r for r in results)) else None


def _with_derivative_of(reference: Callable[..., Any], function: Callable[..., Any]) -> Callable[..., Any]:
    """Splitting drops the epilogue's custom derivative rules, so derivatives go through the unsplit `reference`."""

    def jvp(primals: Any, tangents: Any) -> Any:
        (leaves, structure), directions = jax.tree.flatten(primals), jax.tree.leaves(tangents)
        moving = [number for number, tangent in enumerate(directions) if not isinstance(tangent, SymbolicZero)]

        def of_moving(*values: Any) -> Any:
            moved = dict(zip(moving, values))
            return reference(*jax.tree.unflatten(structure, [moved.get(n, leaf) for n, leaf in enumerate(leaves)]))

        return jax.jvp(of_moving, [leaves[n] for n in moving], [directions[n] for n in moving])

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped
