"""The backward pass of any loop: stack the state leaves that it needs, then walk the other way."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import Var

from jaxfold._derivatives.affine import composable
from jaxfold._derivatives.calculus import (
    Terms,
    leaves_read,
    pick,
    primal,
    pullback,
    replaced,
    selected,
    size_in_bytes,
    zeros,
)
from jaxfold._derivatives.cotangents import lacking, once, operand_cotangents
from jaxfold._derivatives.cuts import prologue_results, tapped, upstream
from jaxfold._derivatives.flow import any_result_sources, own_sources
from jaxfold._derivatives.prepare import with_forward_rules
from jaxfold._derivatives.products import WeightedDot, layout, products_of, weight_cotangents
from jaxfold._derivatives.widening import widely
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.dims import Dims, after_remove, full_shape, index_dtype, mapped, take, view_dimensions
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.inline import has_backward_rule
from jaxfold._loop.operands import Handle, Operand, Views
from jaxfold._loop.reach import varying_leaves
from jaxfold._loop.rewrite import with_reader
from jaxfold._loop.spec import Function, Loop, plain, wide
from jaxfold._types import Arrays, Shaped

_LONG_ROW = 32  # A shorter one leaves vectors, or warps, to be filled by the points of the grid.
_FEW_PARAMETERS = 16  # Elements. So many sums, and as large a state, stay in registers.
_STATES_FOR_PRODUCTS = 12  # A step may store so many times its state, as gates do, to be rid of its products.
_MOST_SUMMED_STEPS = 2**12  # A longer sum in order would drift.


class Backward(NamedTuple):
    loop: Loop  # It has no finals, and only the stacked outputs that have cotangents.
    wanted: Sequence[int]
    live: Sequence[int]  # The state leaves that have cotangents.
    final: Function  # From the views to the cotangents of those leaves after the last step.
    stacked: Function  # From the views to the cotangents of the stacked outputs.
    history: Sequence[Handle | None]  # As in `Linear`.

    @property
    def results(self) -> list[int]:
        """The results of the step that have cotangents."""
        count = len(self.loop.state_avals)
        return [*self.live, *range(count, count + len(self.loop.out_dims))]

    def pull(self, views: Views, after: Arrays, state: Arrays) -> Sequence[list[jax.Array]]:
        """The cotangents of the wanted views and of `state`, from those of the state after the step."""
        step = selected(self.loop.part("step"), self.results)
        return pullback(step, [views, state], [self.wanted, self.live])([*after, *self.stacked(views)])

    def summed(self) -> list[int]:
        """The operands that several steps read, if they are a few parameters whose cotangents the walk itself can sum.

        That saves storing a cotangent for each step, and a pass over the steps. The sum would keep a large state from
        being peeled, and the walk of a loop with a `combine` from being cut into pieces.
        """
        loop, shared = self.loop, self.operands_in("step")[1]
        operands = pick(loop.operands, shared)
        if (
            loop.key
            or loop.combine
            or loop.length > _MOST_SUMMED_STEPS
            or any(o.dims[-1] is not None for o in operands)
        ):
            return []
        sizes = sum(operand.view.size for operand in operands), sum(aval.size for aval in loop.state_avals)
        return shared if max(sizes) <= _FEW_PARAMETERS else []

    def relay(self) -> tuple[list[Var], list[WeightedDot]]:
        """The variables of the step whose cotangents are stored for the operands that several steps read.

        These are the results of the prologue, unless the state is smaller. Only the walk then compares the state with
        a recomputed float, so no two kernels can disagree about a winner. Weights give way to their products.
        """
        step, shared = self.loop.part("step"), self.operands_in("step")[1]
        cut, state = [] if self.summed() else prologue_results(step, shared), size_in_bytes(self.loop.state_avals)
        products = products_of(self.loop, cut)
        others = [var for var in cut if all(var is not product.weights for product in products)]
        stored = [*others, *(var for product in products for var in (product.result, product.factor))]
        if size_in_bytes(map(aval_of, stored)) <= state * (_STATES_FOR_PRODUCTS if products else 1):
            return others, products
        return [], []

    def relayed_avals(self) -> list[ShapedArray]:
        """The cotangents of the `relay`, and then the factors of its products."""
        shared, (cut, products) = self.operands_in("step")[1], self.relay()
        avals = [ShapedArray(a.shape, wide(a.dtype)) for a in map(aval_of, [*cut, *(p.result for p in products)])]
        avals += [plain(aval_of(product.factor)) for product in products]
        return avals or pick(self.loop.state_avals, self.live if shared and not self.summed() else [])

    def needed(self) -> list[int]:
        """The state leaves that `pull` reads."""
        avals = self.loop.state_avals
        return leaves_read(self.pull, self.loop, pick(avals, self.live), avals)

    def stacked_bytes(self, leaves: Sequence[int]) -> int:
        """What these state leaves and the relayed cotangents take, for all the steps."""
        loop = self.loop
        arrays = [*zip(pick(loop.state_avals, leaves), pick(_state_dims(loop), leaves))]
        arrays += [(aval, _stacked_dims(loop, aval)) for aval in self.relayed_avals()]
        return size_in_bytes(ShapedArray(full_shape(a.shape, dims, loop.extents), a.dtype) for a, dims in arrays)

    def operands_in(self, name: str) -> tuple[list[int], list[int]]:
        """The wanted operands of `enter` or `step`: those whose views are read only once, and the others."""
        loop = self.loop
        sources = any_result_sources(loop.part(name), *[own_sources(len(loop.state_avals))] * (name == "step"))

        def is_read_once(dims: Dims) -> bool:
            if name == "enter":
                return set(lacking(loop, dims)) <= {len(loop.grid)}
            return set(lacking(loop, dims)) <= set(loop.keyed) and all(dims[axis] is None for axis in loop.keyed)

        used = [number for number in self.wanted if number in sources]
        single = [number for number in used if is_read_once(loop.operands[number].dims)]
        return single, [number for number in used if number not in single]


def backward(problem: Backward, needed: Sequence[int]) -> Terms:
    loop, live = problem.loop, problem.live
    enter = selected(loop.enter, live)
    if loop.length == 0:
        return operand_cotangents(once(loop), enter, problem.final, problem.wanted)
    (own_enter, shared_enter), (own_step, shared_step) = problem.operands_in("enter"), problem.operands_in("step")
    loop, before = _with_states(problem, needed)

    def through_steps(loop: Loop, after: Function, wanted: Sequence[int]) -> Terms:
        seeds = lambda views: [*after(views), *problem.stacked(views)]
        return operand_cotangents(loop, lambda v: pick(loop.part("step")(v, before(v)), problem.results), seeds, wanted)

    if not live or (loop.unique and not own_enter and not shared_enter):  # No step affects another's cotangent.
        return through_steps(loop, problem.final, own_step + shared_step)
    (cut, products), summed = problem.relay(), problem.summed()
    shared_step = [] if summed else shared_step
    sums = [ShapedArray(operand.view.shape, wide(operand.view.dtype)) for operand in pick(loop.operands, summed)]
    taps, whole_step = [*cut, *(product.result for product in products)], loop.part("step")
    with_taps = selected(tapped(whole_step, taps), problem.results)
    factors = whole_step.rebuilt(whole_step.jaxpr.invars, [each.factor for each in products], whole_step.jaxpr.eqns)

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        after, totals = state[: len(live)], state[len(live) :]
        nothing = [-zero for zero in zeros(map(aval_of, taps))]  # Adding -0 changes no bit.
        whole = pullback(with_taps, [views, before(views), nothing], [problem.wanted, live, range(len(taps))])
        seeds = [*after, *problem.stacked(views)]
        of_views, earlier, _ = whole(seeds)
        if summed:
            terms = widely(lambda given: pick(dict(zip(problem.wanted, whole(given)[0])), summed), seeds, seeds)
            totals = list(map(lax.add, totals, terms))
        relayed = widely(lambda given: whole(given)[2], seeds, seeds) if taps else after if shared_step else []
        values = primal(factors, [views, before(views)], [problem.wanted, live]) if products else []
        return [*earlier, *totals, *pick(dict(zip(problem.wanted, of_views)), own_step), *relayed, *values]

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        entered, totals = state[: len(live)], state[len(live) :]
        of_views = pullback(enter, [views], [problem.wanted])(list(entered))[0]
        return [*pick(dict(zip(problem.wanted, of_views)), own_enter), *(entered if shared_enter else []), *totals]

    avals = pick(loop.state_avals, live)
    entered_dims = [loop.grid_dims for _ in avals if shared_enter]
    relayed_dims = [_stacked_dims(loop, aval) for aval in problem.relayed_avals()[: len(cut) if taps else None]]
    walk = loop.without_combine().replace(
        enter=lambda views: [*problem.final(views), *zeros(sums)],
        step=step,
        leave=leave,
        final_dims=(
            *(operand.dims for operand in pick(loop.operands, own_enter)),
            *entered_dims,
            *[loop.grid_dims] * len(sums),
        ),
        stacked_dims=(
            *(operand.dims for operand in pick(loop.operands, own_step)),
            *relayed_dims,
            *[layout(loop)] * 2 * len(products),
        ),
        reverse=not loop.reverse,
        covers=False,
        deterministic=True,
    )
    if loop.combine and not loop.key and not has_backward_rule(loop.part("combine").jaxpr.eqns):
        loop_step = problem.loop.part("step")
        linear = lambda v: pullback(selected(loop_step, live), [v, before(v)], [problem.wanted, live])
        walk = composable(walk, avals, linear)
    outputs = iter(dispatch(walk))
    terms = list(zip(own_enter, outputs))
    entering, entered = with_reader(loop, [Operand(next(outputs), dims) for dims in entered_dims])
    summing, totals = with_reader(loop, [Operand(next(outputs), loop.grid_dims) for _ in sums])
    terms += zip(own_step, outputs)
    terms += operand_cotangents(once(summing), lambda views: pick(views, summed), totals, summed)
    terms += operand_cotangents(once(entering), enter, entered, shared_enter)
    loop, relayed = with_reader(loop, [Operand(next(outputs), dims) for dims in relayed_dims])
    if taps:
        seeds = [next(outputs) for _ in products]
        terms += weight_cotangents(loop, products, list(outputs), seeds, shared_step)
        return terms + operand_cotangents(loop, upstream(whole_step, cut), relayed, shared_step)
    return terms + through_steps(loop, relayed, shared_step)


def _stacked_dims(loop: Loop, aval: Shaped) -> Dims:
    """A layout for a state leaf at every step: that of an operand, or else one in which neighbours fill vectors."""
    free = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]
    for operand in loop.operands:
        if aval.ndim == 0 and len(mapped(pick(operand.dims, free))) == len(free) == operand.value.ndim:
            return operand.dims
    first = 1 if aval.ndim and aval.shape[-1] >= _LONG_ROW else 1 + aval.ndim
    grid = [None if axis in loop.keyed else first + free.index(axis) for axis in range(len(loop.grid))]
    return (*grid, 0)


def _state_dims(loop: Loop) -> list[Dims]:
    """A layout for each state leaf at every step. One that the points along an axis share, as a key, is kept once."""
    layouts = [_stacked_dims(loop, aval) for aval in loop.state_avals]
    for axis in range(len(loop.grid)):
        varies = varying_leaves(loop, [n for n, operand in enumerate(loop.operands) if operand.dims[axis] is not None])
        layouts = [dims if own else after_remove(dims, dims[axis]) for dims, own in zip(layouts, varies)]
    return layouts


def _with_states(problem: Backward, needed: Sequence[int]) -> tuple[Loop, Function]:
    """The loop with more operands, and a function from its views to the state before the step."""
    loop, avals = problem.loop, problem.loop.state_avals
    forward = with_forward_rules(loop, problem.wanted)
    # The step may read what `enter` reads. Its own cotangents of that must not flow back through the first state.
    enter = forward.part("enter")
    loop, own = loop.replace(operands=forward.operands).with_operands(pick(forward.operands, enter.uses))
    entered = lambda views: enter(dict(zip(enter.uses, views[own])))
    if loop.unique:
        return loop, entered
    known = {leaf: loop.operand(handle) for leaf in needed if (handle := problem.history[leaf]) is not None}
    missing = [leaf for leaf in needed if leaf not in known]
    dims = tuple(pick(_state_dims(loop), missing))
    stacking = forward.replace(
        step=lambda views, state: [*forward.part("step")(views, state)[: len(avals)], *pick(state, missing)],
        stacked_dims=dims,
        deterministic=True,
    )
    loop, saved = loop.with_operands(map(Operand, dispatch(stacking) if missing else [], dims))
    loop, rows = loop.with_operands(output.along((*output.dims[:-1], None)) for output in known.values())
    loop, position = loop.with_operand(loop.counter(len(loop.grid), index_dtype(loop.length)))
    first, back = (loop.length - 1, 1) if loop.reverse else (0, -1)

    def before(views: Views) -> list[jax.Array]:
        state, is_first = replaced(zeros(avals), missing, views[saved]), views[position] == first
        for (leaf, output), row in zip(known.items(), views[rows]):
            dim = view_dimensions(output.value.ndim, output.dims[:-1]).index(output.dims[-1] or 0)
            previous = take(row, (dim,), [jnp.where(is_first, first, views[position] + back)])
            state[leaf] = lax.select(is_first, entered(views)[leaf], previous)
        return state

    return loop, before
