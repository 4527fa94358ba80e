"""Finds the dimensions that a loop's functions treat independently and makes them grid axes.

Take a running mean of rows, whose state is `(total: f32[8], count: i32[])` and whose step adds a row `x: f32[8]`:

1. The seed is `total`, the floating leaf of the highest rank. Try its dimension 0, of extent 8.
2. Element `i` of the new `total` needs element `i` of the old one and of `x`, so nothing is entangled.
3. `count` has no dimension of extent 8. It is a counter, so each point may keep a copy of it.
4. Element `i` of the output `total / count` needs just those parts of the state.

The result is a grid axis of 8 points, each with the state `(f32[], i32[])`. Had the step added `x * total.sum()`,
step 2 would have needed all of `total`, and the loop would stay as it is.
"""

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import Dims, index_dtype, view_dimensions
from jaxfold._loop.inline import flatten
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.slicing import Dim, Entangled, Slice
from jaxfold._loop.spec import Function, L, Loop
from jaxfold._types import Arrays, Shaped

T = TypeVar("T")

MANY_ROWS = 64  # Enough to keep a device busy, if each is a task.
_MAKE_STATES = ("enter", "step", "identity", "combine", "lift", "share")


def peel(loop: Loop) -> Loop:
    """A traced loop with the same outputs and as many grid axes as can be found."""
    return peel_flat(flatten(loop, nested=peel))


def peel_flat(loop: L) -> L:
    """`peel` for a flattened loop."""
    while not loop.effects:
        for extent, state_dims, out_dims in _candidates(loop):
            if (wider := peel_axis(loop, extent, state_dims, out_dims)) is not None:
                loop = wider
                break
        else:
            break
    return loop


def peel_axis(loop: L, extent: int, state_dims: list[Dim], out_dims: list[Dim]) -> L | None:
    """Makes one grid axis of these dimensions, unless they are entangled or its points would all redo a reduction.

    Sound because each slice is computed from the same slice of the inputs, by the same operations.
    """
    try:
        slices = _slices(loop, state_dims, out_dims)
    except Entangled:
        return None
    main = ["step"] if state_dims else ["leave", *["step"] * (loop.length == 1 and math.prod(loop.grid) >= MANY_ROWS)]
    if any(slices[name].repeats_costly_work for name in main):
        return None
    return _sliced(loop, extent, state_dims, out_dims, slices)


def _candidates(loop: Loop) -> Iterator[tuple[int, list[Dim], list[Dim]]]:
    """Yields an extent with the dimension that has it in each state leaf and in each output."""
    if not loop.out_views:
        return
    seed = _seed(loop)
    for dim, extent in enumerate((loop.state_avals or loop.out_views)[seed].shape):
        if extent <= 1:
            continue
        try:
            state = _state_dims(loop, seed, dim) if loop.state_avals else {}
            outputs = _output_dims(loop, extent, state, {} if state else {seed: dim})
        except Entangled:
            continue
        yield extent, [state[leaf] for leaf in sorted(state)], outputs


def _seed(loop: Loop) -> int:
    """The state leaf whose dimensions are tried, or the output if there is no state."""
    ranks = [(not _may_copy_leaf(loop, aval), aval.ndim) for aval in loop.state_avals]
    ranks = ranks or [(True, view.ndim) for view in loop.out_views]
    return ranks.index(max(ranks))


def _may_copy_leaf(loop: Loop, leaf: Shaped) -> bool:
    """Each point may have its own flags and counters, but a keyed state is updated in place by one point at a time."""
    return not loop.keyed and not jnp.issubdtype(leaf.dtype, jnp.inexact)


def _may_agree_on_output(loop: Loop, output: Shaped) -> bool:
    """All points may write one scalar or raw random key, which they compute from their copies of the state."""
    is_single = output.ndim == 0 or (output.shape, output.dtype) == ((2,), jnp.uint32)
    return bool(loop.state_avals) and not loop.keyed and is_single


def _options(aval: Shaped, extent: int, may_stay_whole: bool) -> list[Dim]:
    return [*(dim for dim, size in enumerate(aval.shape) if size == extent), *[None] * may_stay_whole]


def _state_dims(loop: Loop, seed: int, dim: int) -> dict[int, Dim]:
    """Slices leaf `seed` along `dim`. A leaf that this leaves open takes the first of its options that fits."""
    known, extent = _propagate(loop, {}, seed, dim), loop.state_avals[seed].shape[dim]
    for leaf, aval in enumerate(loop.state_avals):
        may_copy = _may_copy_leaf(loop, aval)
        if leaf not in known:
            known = _first(_options(aval, extent, may_copy), functools.partial(_propagate, loop, known, leaf))
        if known[leaf] is None and not may_copy:
            raise Entangled
    return known


def _output_dims(loop: Loop, extent: int, state: dict[int, Dim], fixed: dict[int, Dim]) -> list[Dim]:
    """For each output that is not `fixed`, the first of its options that needs only these slices of the state."""
    found = []
    for output, view in enumerate(loop.out_views):
        options = [fixed[output]] if output in fixed else _options(view, extent, _may_agree_on_output(loop, view))
        found.append(_first(options, functools.partial(_check_output, loop, state, output)))
    return found


def _first(options: Sequence[Dim], attempt: Callable[[Dim], T]) -> T:
    for option in options:
        with contextlib.suppress(Entangled):
            return attempt(option)
    raise Entangled


def _state_needs(loop: Loop, name: str, result: int, dim: Dim) -> Iterator[tuple[int, Dim]]:
    part = loop.part(name)
    for number, dims in enumerate(Slice(part.jaxpr, {result: dim}).inputs[len(part.uses) :]):
        yield from ((number % len(loop.state_avals), dim) for dim in dims)


def _propagate(loop: Loop, known: dict[int, Dim], leaf: int, dim: Dim) -> dict[int, Dim]:
    """Extends `known` with what follows from slicing state leaf `leaf` along `dim`."""
    known, pending = dict(known), [(leaf, dim)]
    while pending:
        leaf, dim = pending.pop()
        if leaf not in known:
            known[leaf] = dim
            for name in _MAKE_STATES:
                pending += _state_needs(loop, name, leaf, dim) if getattr(loop, name) else ()
        elif known[leaf] != dim:
            raise Entangled
    return known


def _check_output(loop: Loop, known: dict[int, Dim], output: int, dim: Dim) -> Dim:
    stacked = output - loop.final_count
    name, result = ("leave", output) if stacked < 0 else ("step", len(loop.state_avals) + stacked)
    if any(known[leaf] != needed for leaf, needed in _state_needs(loop, name, result, dim)):
        raise Entangled
    return dim


def _slices(loop: Loop, state_dims: list[Dim], out_dims: list[Dim]) -> dict[str, Slice]:
    wanted = {name: state_dims for name in _MAKE_STATES if getattr(loop, name)}
    wanted |= {"step": state_dims + out_dims[loop.final_count :], "leave": out_dims[: loop.final_count]}
    if loop.until:  # All points end together, so each must have its own copy of the leaves that decide when.
        if any(state_dims[leaf] is not None for leaf, _ in _state_needs(loop, "until", 0, None)):
            raise Entangled
        wanted["until"] = [None]
    return {name: Slice(loop.part(name).jaxpr, dict(enumerate(dims))) for name, dims in wanted.items()}


def _sliced(loop: L, extent: int, state_dims: list[Dim], out_dims: list[Dim], slices: dict[str, Slice]) -> L:
    def extend(dims: Dims, rank: int, view_dim: Dim) -> Dims:
        return (*dims[:-1], None if view_dim is None else view_dimensions(rank, dims)[view_dim], dims[-1])

    # An array that is used both whole and sliced, or sliced along two dimensions, is an operand for each use.
    operands: dict[tuple[int, Dim], Operand] = {
        (number, None): o.along(extend(o.dims, o.value.ndim, None)) for number, o in enumerate(loop.operands)
    }
    for name, work in slices.items():
        for number, view_dims in zip(loop.part(name).uses, work.inputs):
            whole = loop.operands[number]
            for dim in view_dims:
                operands.setdefault((number, dim), whole.also_along(extend(whole.dims, whole.value.ndim, dim)))
    placed = [extend(dims, aval.ndim, dim) for dims, aval, dim in zip(loop.out_dims, loop.out_avals, out_dims)]
    wider = loop.replace(
        grid=(*loop.grid, extent),
        operands=tuple(operands.values()),
        final_dims=tuple(placed[: loop.final_count]),
        stacked_dims=tuple(placed[loop.final_count :]),
    )
    wider, index = wider.with_operand(wider.counter(len(loop.grid), index_dtype(extent)))

    def sliced(name: str) -> Function:
        uses = loop.part(name).uses

        def function(views: Views, *states: Arrays) -> list[jax.Array]:
            leaves = [leaf for state in states for leaf in state]

            def argument(number: int, dim: Dim) -> jax.Array:
                value = views[operands[uses[number], dim].handle] if number < len(uses) else leaves[number - len(uses)]
                return value if dim is None else lax.expand_dims(value, [dim])

            results = zip(slices[name](argument, views[index]), slices[name].wanted.values())
            return [value if dim is None else lax.squeeze(value, [dim]) for value, dim in results]

        return function

    return wider.replace(**{name: sliced(name) for name in slices if getattr(loop, name)}).traced().pruned()
