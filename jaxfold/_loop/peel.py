"""Finds the dimensions that a loop's functions treat independently and makes them grid axes."""

from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import Dims, index_dtype, view_dimensions
from jaxfold._loop.inline import flatten
from jaxfold._loop.slicing import Dim, Entangled, Slice
from jaxfold._loop.spec import L, Loop, Operand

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
    if slices["step" if state_dims else "leave"].repeats_costly_work:
        return None
    return _sliced(loop, extent, state_dims, out_dims, slices)


def _candidates(loop: Loop) -> Iterator[tuple[int, list[Dim], list[Dim]]]:
    """Yields an extent with the dimension that has it in each state leaf and in each output."""
    states, outputs = loop.state_avals, loop.out_views
    # Flags and counters may be shared along the axis, but a keyed state is updated in place by one point at a time.
    optional = [not loop.keyed and not jnp.issubdtype(leaf.dtype, jnp.inexact) for leaf in states]
    seeds = states or outputs
    if not outputs:
        return
    seed = max(range(len(seeds)), key=lambda n: (not (states and optional[n]), seeds[n].ndim))
    for dim, extent in enumerate(seeds[seed].shape):
        if extent <= 1:
            continue

        def options(aval: Any, may_lack: bool, extent: int = extent) -> list[Dim]:
            return [*(d for d, size in enumerate(aval.shape) if size == extent), *[None] * may_lack]

        try:
            known: dict[int, Dim] = _propagate(loop, {}, seed, dim) if states else {}
            for leaf, aval in enumerate(states):
                if leaf not in known:
                    known = _first(options(aval, optional[leaf]), _propagate, loop, known, leaf)
                if known[leaf] is None and not optional[leaf]:
                    raise Entangled
            out_dims = [
                _first(options(aval, bool(states) and not loop.keyed and aval.ndim == 0), _check_output, loop, known, n)
                if states or n != seed
                else _check_output(loop, known, n, dim)
                for n, aval in enumerate(outputs)
            ]
        except Entangled:
            continue
        yield extent, [known[leaf] for leaf in range(len(states))], out_dims


def _first(options: Sequence[Dim], attempt: Callable[..., Any], *arguments: Any) -> Any:
    for option in options:
        try:
            return attempt(*arguments, option)
        except Entangled:
            continue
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
    return {name: Slice(loop.part(name).jaxpr, dict(enumerate(dims))) for name, dims in wanted.items()}


def _sliced(loop: L, extent: int, state_dims: list[Dim], out_dims: list[Dim], slices: dict[str, Slice]) -> L:
    def extend(dims: Dims, rank: int, view_dim: Dim) -> Dims:
        return (*dims[:-1], None if view_dim is None else view_dimensions(rank, dims)[view_dim], dims[-1])

    # An operand that is used both whole and sliced, or sliced along two dimensions, is passed once for each use.
    operands = [Operand(value, extend(dims, value.ndim, None)) for value, dims in loop.operands]
    numbers: dict[tuple[int, Dim], int] = {(number, None): number for number in range(len(operands))}
    for name, work in slices.items():
        for number, view_dims in zip(loop.part(name).uses, work.inputs):
            value, dims = loop.operands[number]
            for dim in view_dims:
                if numbers.setdefault((number, dim), len(operands)) == len(operands):
                    operands.append(Operand(value, extend(dims, value.ndim, dim)))

    def sliced(name: str) -> Callable[..., list[Any]]:
        uses = loop.part(name).uses

        def function(views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
            leaves = [leaf for state in states for leaf in state]

            def argument(number: int, dim: Dim) -> Any:
                value = views[numbers[uses[number], dim]] if number < len(uses) else leaves[number - len(uses)]
                return value if dim is None else lax.expand_dims(value, [dim])

            results = zip(slices[name](argument, views[len(operands)]), slices[name].wanted.values())
            return [value if dim is None else lax.squeeze(value, [dim]) for value, dim in results]

        return function

    placed = [extend(dims, aval.ndim, dim) for dims, aval, dim in zip(loop.out_dims, loop.out_avals, out_dims)]
    wider = loop.replace(
        grid=(*loop.grid, extent),
        operands=tuple(operands),
        final_dims=tuple(placed[: loop.final_count]),
        stacked_dims=tuple(placed[loop.final_count :]),
        **{name: sliced(name) for name in slices if getattr(loop, name)},
    )
    return wider.with_operands(wider.counter(len(loop.grid), index_dtype(extent))).traced().pruned()
