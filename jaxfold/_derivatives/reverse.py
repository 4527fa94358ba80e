"""The backward pass of any loop: stack the state leaves that it needs, then walk the other way."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._derivatives.calculus import Terms, leaves_read, pick, pullback, replaced, selected, zeros
from jaxfold._derivatives.cotangents import lacking, once, operand_cotangents
from jaxfold._derivatives.flow import any_result_sources, copy_among, own_sources
from jaxfold._derivatives.prepare import with_forward_rules
from jaxfold._loop.dims import Dims, index_dtype, leading, take, view_dimensions
from jaxfold._loop.spec import Function, Loop, Operand

# The backward walk is parallel along its axis, like the forward one, if its state holds at most this many reals.
_MOST_COMPOSED = 4


class Backward(NamedTuple):
    loop: Loop  # It has no finals, and only the stacked outputs that have cotangents.
    wanted: Sequence[int]
    live: Sequence[int]  # The state leaves that have cotangents.
    final: Function  # From the views to the cotangents of those leaves after the last step.
    stacked: Function  # From the views to the cotangents of the stacked outputs.
    history: Sequence[int | None]  # As in `Linear`.

    @property
    def step(self) -> Function:
        """The results of the step that have cotangents."""
        count = len(self.loop.state_avals)
        return selected(self.loop.step, [*self.live, *range(count, count + len(self.loop.out_dims))])

    def pull(self, views: Sequence[Any], after: Sequence[Any], state: Sequence[Any]) -> Any:
        """The cotangents of the wanted views and of `state`, from those of the state after the step."""
        return pullback(self.step, [views, state], [self.wanted, self.live])([*after, *self.stacked(views)])

    def needed(self) -> list[int]:
        """The state leaves that `pull` reads."""
        avals = self.loop.state_avals
        return leaves_read(self.pull, [operand.view for operand in self.loop.operands], pick(avals, self.live), avals)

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
        return operand_cotangents(loop, lambda views: problem.step(views, before(views)), seeds, wanted)

    if not live or (loop.unique and not own_enter and not shared_enter):  # No step affects another's cotangent.
        return through_steps(loop, problem.final, own_step + shared_step)

    # The walk gives each view that is read once its cotangent. For the others it stores those of the states.
    def step(views: Sequence[Any], after: Sequence[Any]) -> list[Any]:
        of_views, earlier = problem.pull(views, after, before(views))
        return [*earlier, *pick(dict(zip(problem.wanted, of_views)), own_step), *(after if shared_step else [])]

    def leave(views: Sequence[Any], entered: Sequence[Any]) -> list[Any]:
        of_views = pullback(enter, [views], [problem.wanted])(list(entered))[0]
        return [*pick(dict(zip(problem.wanted, of_views)), own_enter), *(entered if shared_enter else [])]

    avals = pick(loop.state_avals, live)
    entered_dims = [leading(range(len(loop.grid)), len(loop.extents)) for _ in avals if shared_enter]
    after_dims = [_stacked_dims(loop, aval) for aval in avals if shared_step]
    walk = loop.without_combine().replace(
        enter=problem.final,
        step=step,
        leave=leave,
        final_dims=(*(operand.dims for operand in pick(loop.operands, own_enter)), *entered_dims),
        stacked_dims=(*(operand.dims for operand in pick(loop.operands, own_step)), *after_dims),
        reverse=not loop.reverse,
        covers=False,
        deterministic=True,
    )
    if loop.combine and not loop.key and 0 < len(_basis(avals)) <= _MOST_COMPOSED:
        walk = _composable(
            walk,
            avals,
            lambda views: pullback(selected(loop.step, live), [views, before(views)], [problem.wanted, live]),
        )
    outputs = iter(walk.bind())
    terms = list(zip(own_enter, outputs))
    entering, entered = _with_arrays(loop, [next(outputs) for _ in entered_dims], entered_dims)
    terms += zip(own_step, outputs)
    terms += operand_cotangents(once(entering), enter, entered, shared_enter)
    return terms + through_steps(*_with_arrays(loop, list(outputs), after_dims), shared_step)


def _with_arrays(loop: Loop, arrays: Sequence[Any], dims: Sequence[Dims]) -> tuple[Loop, Function]:
    first = len(loop.operands)
    return loop.with_operands(*map(Operand, arrays, dims)), lambda views: views[first : first + len(arrays)]


def _stacked_dims(loop: Loop, aval: Any) -> Dims:
    """A layout for a state leaf at every step: that of an operand, or else one in which points are neighbours."""
    free = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]
    for value, dims in loop.operands:
        order = [dim for dim in pick(dims, free) if dim is not None and dim >= 0]
        if aval.ndim == 0 and len(order) == len(free) == value.ndim:
            return dims
    grid = [None if axis in loop.keyed else 1 + aval.ndim + free.index(axis) for axis in range(len(loop.grid))]
    return (*grid, 0)


def _with_states(problem: Backward, needed: Sequence[int]) -> tuple[Loop, Function]:
    """The loop with more operands, and a function from its views to the state before the step."""
    loop, avals = problem.loop, problem.loop.state_avals
    forward = with_forward_rules(loop, problem.wanted)
    loop = loop.replace(operands=forward.operands)
    if loop.unique:
        return loop, forward.enter
    known = {leaf: number for leaf in needed if (number := problem.history[leaf]) is not None}
    missing = [leaf for leaf in needed if leaf not in known]
    dims = tuple(_stacked_dims(loop, aval) for aval in pick(avals, missing))
    stacking = forward.replace(
        step=lambda views, state: [*forward.step(views, state)[: len(avals)], *pick(state, missing)],
        stacked_dims=dims,
        deterministic=True,
    )
    loop, saved = _with_arrays(loop, stacking.bind() if missing else [], dims)
    arrays = pick(loop.operands, known.values())
    loop, rows = _with_arrays(loop, [value for value, _ in arrays], [(*dims[:-1], None) for _, dims in arrays])
    position = len(loop.operands)
    first, back = (loop.length - 1, 1) if loop.reverse else (0, -1)

    def before(views: Sequence[Any]) -> list[Any]:
        state, is_first = replaced(zeros(avals), missing, saved(views)), views[position] == first
        for leaf, row, (value, dims) in zip(known, rows(views), arrays):
            dim = view_dimensions(value.ndim, dims[:-1]).index(dims[-1])
            previous = take(row, (dim,), [views[position] + back])  # The index is clamped.
            state[leaf] = lax.select(is_first, forward.enter(views)[leaf], previous)
        return state

    return loop.with_operands(loop.counter(len(loop.grid), index_dtype(loop.length))), before


def _basis(avals: Sequence[Any]) -> list[tuple[int, Any, complex]]:
    """A leaf, an index into it and a unit for each real number in a state, or for more than `_MOST_COMPOSED`."""
    return [
        (leaf, np.unravel_index(flat, aval.shape), unit)
        for leaf, aval in enumerate(avals)
        for flat in range(min(aval.size, _MOST_COMPOSED + 1))
        for unit in ((1, 1j) if jnp.issubdtype(aval.dtype, jnp.complexfloating) else (1,))
    ]


def _composable(walk: Loop, avals: Sequence[Any], transposed: Any) -> Loop:
    """Gives the backward walk a `combine`. Its steps are affine, so it also carries where they take each basis state."""
    basis, count = _basis(avals), len(avals)

    def units() -> list[Any]:
        leaves = []
        for leaf, index, unit in basis:
            arrays = [np.zeros(aval.shape, aval.dtype) for aval in avals]
            arrays[leaf][index] = unit
            leaves += map(jnp.asarray, arrays)
        return leaves

    def columns(state: Sequence[Any]) -> list[list[Any]]:
        return [list(state[first : first + count]) for first in range(count, len(state), count)]

    def step(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        results, linear = walk.step(views, state[:count]), transposed(views)
        return [*results[:count], *(leaf for column in columns(state) for leaf in linear(column)[1]), *results[count:]]

    def combine(views: Sequence[Any], first: Sequence[Any], second: Sequence[Any]) -> list[Any]:
        def carried(vector: Sequence[Any]) -> list[Any]:
            weights = [(jnp.real if unit == 1 else jnp.imag)(vector[leaf][index]) for leaf, index, unit in basis]
            products = [[w.astype(leaf.dtype) * leaf for leaf in column] for w, column in zip(weights, columns(second))]
            return [functools.reduce(jnp.add, addends) for addends in zip(*products)]

        return [*map(jnp.add, carried(first), second), *(leaf for column in columns(first) for leaf in carried(column))]

    return walk.replace(
        enter=lambda views: [*walk.enter(views), *units()],
        identity=lambda views: [*zeros(avals), *units()],
        step=step,
        combine=combine,
        leave=lambda views, state: walk.leave(views, state[:count]),
    )
