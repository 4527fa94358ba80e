"""Reverse mode: back through `leave`, then through the steps and `enter`."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxfold._derivatives.calculus import Terms, pick, pullback, selected
from jaxfold._derivatives.cotangents import lacking, once, operand_cotangents
from jaxfold._derivatives.flow import flow_of, own_sources, result_sources
from jaxfold._derivatives.levels import backward_in_levels
from jaxfold._derivatives.linear import Linear
from jaxfold._derivatives.reverse import Backward
from jaxfold._derivatives.rows import keeps_busy, row_cotangents, rows_of
from jaxfold._derivatives.sums import derived
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._jaxpr.dependencies import union
from jaxfold._loop.additions import additions, as_summing
from jaxfold._loop.dims import index_dtype
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.inline import equations
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Function, Loop, Part
from jaxfold._types import Arrays

_COPYING = {"broadcast_in_dim", "convert_element_type", "reshape", "transpose"}
_CHEAP = _COPYING | {"add", "add_any", "div", "eq", "jit", "max", "mul", "neg", "select_n"}


def operand_terms(linear: Linear, cotangents: Arrays) -> Terms:
    """The cotangents of the moving operands, from one for each of the results."""
    linear = linear._replace(loop=_with_share(linear.loop))
    loop, moving, finals = linear.loop, linear.moving, linear.finals
    if 0 in loop.grid:
        return []
    loop, given_finals = _with_cotangents(loop, finals, cotangents[: len(finals)])
    loop, given_stacked = _with_cotangents(loop, linear.results[len(finals) :], cotangents[len(finals) :])
    leave = selected(loop.leave, finals)
    results = lambda views: leave(views, linear.total(views))
    rows = rows_of(loop, moving)
    others = [number for number in moving if not any(number in row for row in rows)]
    # A point that goes through its rows anyway finds the cotangent of its state, and those of the epilogue's operands.
    by_rows = bool(rows) and keeps_busy(loop)
    beside = [number for number in others if by_rows and number not in loop.part("lift").uses]
    others = [number for number in others if number not in beside]
    terms = operand_cotangents(once(loop), results, given_finals, others)

    left = result_sources(loop.part("leave"), own_sources(len(loop.state_avals)))
    sources = union(pick(left, finals) if loop.share else pick(flow_of(loop).outputs, linear.results))
    live = [leaf for leaf in linear.moving_leaves if ~leaf in sources]

    def of_state(views: Views) -> list[jax.Array]:
        return pullback(leave, [views, linear.total(views)], [moving, live])(list(given_finals(views)))[1]

    loop, final = _prepared(loop, of_state)
    if loop.share:
        shares = selected(linear.share_of("lift"), live)
        terms += operand_cotangents(loop, shares, final, others)
        terms += row_cotangents(loop, rows, (results, given_finals), shares, of_state if by_rows else final, beside)
        return terms + operand_cotangents(once(loop), selected(linear.share_of("enter"), live), final, moving)
    stacked = loop.only([number in linear.results[len(finals) :] for number in range(len(loop.out_dims))])
    return terms + backward_in_levels(Backward(stacked, moving, live, final, given_stacked, linear.history))


def _with_share(loop: Loop) -> Loop:
    """If the steps only add to places, each has the final state's cotangent, and gathers what it touched of that."""
    if additions(loop) is None:
        return loop
    summing = as_summing(loop).traced()
    lift = lambda views: loop.part("step")(views, summing.part("identity")(views))
    return summing.replace(lift=lift, share=lambda views, part, total: part).traced()


def _with_cotangents(loop: Loop, outputs: Sequence[int], cotangents: Arrays) -> tuple[Loop, Function]:
    """Adds the cotangents of some outputs as operands, with a function that reads them."""
    readers = []
    for output, cotangent in zip(outputs, cotangents, strict=True):
        dims = loop.out_dims[output]
        # Where several points agree on an output, the first one answers for it.
        agreeing = [axis for axis in lacking(loop, dims) if axis < len(loop.grid) and axis not in loop.keyed]
        counters = [loop.counter(axis, index_dtype(loop.grid[axis])) for axis in agreeing]
        loop, handles = loop.with_operands([Operand(cotangent, dims), *counters])
        readers.append(handles)

    def read(cotangent: jax.Array, *indices: jax.Array) -> jax.Array:
        for index in indices:
            cotangent = jnp.where(index == 0, cotangent, 0)
        return cotangent

    return loop, lambda views: [read(*views[reader]) for reader in readers]


def _prepared(loop: Loop, function: Function) -> tuple[Loop, Function]:
    """Computes a function of the grid's points beforehand, except for results that cost more to store than to redo."""
    points = derived(loop, leave=lambda views, _: function(views)).traced()
    part, count = points.part("leave"), points.final_count
    leaves = [part.only([number == leaf for number in range(count)]) for leaf in range(count)]
    is_stored = list(map(_is_worth_storing, leaves))
    arrays = dispatch(points.only(is_stored)) if any(is_stored) else []
    loop, saved = loop.replace(operands=points.operands).with_operands(
        Operand(array, loop.grid_dims) for array in arrays
    )

    def read(views: Views) -> list[jax.Array]:
        stored = iter(views[saved])
        return [next(stored) if keep else leaf(views)[0] for leaf, keep in zip(leaves, is_stored)]

    return loop, read


def _is_worth_storing(leaf: Part) -> bool:
    names = {eqn.primitive.name for eqn in equations(leaf.jaxpr) if not keeps_elements(eqn)}
    return not names <= (_CHEAP if leaf.out_avals[0].size > 1 else _COPYING)
