"""Fuses an epilogue that takes the results of all the points of a loop: all segments, or all masked rows."""

from collections.abc import Callable, Collection

import jax
from jax.custom_derivatives import SymbolicZero

from jaxfold._derivatives.calculus import jvp_of
from jaxfold._frontend.tracing import Flattener, applied
from jaxfold._loop import meshless
from jaxfold._loop.dispatch import dispatch, needs_plain_jax
from jaxfold._loop.inline import flatten, has_backward_rule
from jaxfold._loop.operands import ArrayId, Views
from jaxfold._loop.peel import peel_axis
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Shape, Tree

OfArrays = Callable[[Arrays], Arrays]


def bind_with_epilogue(loop: Loop, epilogue: Callable[[Arrays], Tree]) -> Tree:
    """`epilogue(dispatch(loop))`, as one loop if each point's share of the epilogue needs only that point's results."""
    loop, outputs = loop.traced().pruned(), Flattener()
    whole = Loop(grid=(), length=0, operands=(), implementation="xla")
    whole, results = whole.with_operands(map(whole.shared, loop.out_avals))
    leave = lambda views, state: outputs.flatten("epilogue", applied("epilogue", epilogue, views[results]))
    whole = whole.replace(leave=leave).traced()
    result_numbers = {whole.operand(result).array_id: number for number, result in enumerate(results)}
    captured = [operand.array for operand in whole.operands if operand.handle not in results]
    arrays = {id(array): array for array in (*loop.operand_values, *captured)}

    def on(given: Arrays, each: Loop) -> Loop:
        """`each`, with `given` in place of `arrays`."""
        current = dict(zip(arrays, given))
        return each.with_operand_values(current.get(id(value), value) for value in each.operand_values)

    def apart(given: Arrays) -> Arrays:
        finals, after = dict(zip(results, dispatch(on(given, loop)))), on(given, whole)
        after = after.with_operand_values(finals.get(operand.handle, operand.value) for operand in after.operands)
        views = Views(after.operands)
        if meshless.can_evaluate(after.part("leave").arguments(views)):
            return after.leave(views, [])
        return dispatch(after)

    split = None
    if not loop.effects and not needs_plain_jax(loop):
        split = _per_point(whole.replace(implementation=None), loop.grid, result_numbers)
    if split is None:
        return outputs.unflatten(apart(list(arrays.values())))

    def fused(given: Arrays) -> Arrays:
        others = [operand for operand in split.operands if operand.array_id not in result_numbers]
        wider, handles = loop.with_operands(others)

        def leave(views: Views, state: Arrays) -> Arrays:
            finals, rest = loop.leave(views, state), iter(views[handles])
            numbers = (result_numbers.get(operand.array_id) for operand in split.operands)
            return split.leave([next(rest) if number is None else finals[number] for number in numbers], [])

        return dispatch(on(given, wider).replace(leave=leave, final_dims=split.final_dims))

    return outputs.unflatten(_with_derivative_of(apart, fused)(list(arrays.values())))


def _per_point(whole: Loop, grid: Shape, results: Collection[ArrayId]) -> Loop | None:
    """The epilogue as a loop over `grid`, which must lead in all its outputs, or None if it mixes points."""
    if whole.effects or not whole.final_count or needs_plain_jax(whole):
        return None
    # The fused form has a forward-mode rule, which a `custom_vjp` cannot follow.
    if has_backward_rule(whole.part("leave").jaxpr.eqns):
        return None
    split = flatten(whole, primal=True)
    for extent in grid:
        if extent == 0 or any(view.shape[:1] != (extent,) for view in split.out_views):
            return None
        if (wider := peel_axis(split, extent, [], [0] * split.final_count)) is None:
            return None
        split = wider
    return split if all(o.dims == split.grid_dims for o in split.operands if o.array_id in results) else None


def _with_derivative_of(reference: OfArrays, function: OfArrays) -> OfArrays:
    """Splitting drops the epilogue's custom derivative rules, so derivatives go through the unsplit `reference`."""

    def jvp(primals: tuple[Arrays], tangents: tuple[Arrays]) -> tuple[Arrays, Arrays]:
        moving = {n: tangent for n, tangent in enumerate(*tangents) if not isinstance(tangent, SymbolicZero)}
        return jvp_of(reference, *primals, moving)

    wrapped = jax.custom_jvp(function)
    wrapped.defjvp(jvp, symbolic_zeros=True)
    return wrapped
