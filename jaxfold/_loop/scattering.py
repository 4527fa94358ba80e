"""Turns what a fold adds to places of one leaf into a loop with a key, which takes a step for each visit."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.additions import Addition, Visit, as_summing
from jaxfold._loop.dims import clamp, index_dtype, leading
from jaxfold._loop.operands import Numbered, Operand, Views
from jaxfold._loop.rewrite import like, reindexed, resumed, with_grid_axis, with_guard
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays

_MOST_VISITS = 2**30  # Of one point, so that a position takes 32 bits.

# From a loop with no state to one that takes each step so many times, with the number of that visit as a last result.
Spread = Callable[[Loop, int], Loop]


def scattered(loop: Loop, additions: Sequence[Addition], leaf: jax.Array, spread: Spread) -> jax.Array:
    """`leaf`, in which the grid leads, after all the steps of `loop` have made these additions to it."""
    inputs = lambda views, _: [views[number] for number in loop.part("step").uses]
    steps = like(loop, length=loop.length, bounds=loop.bounds, guard=loop.guard, step=inputs, reverse=loop.reverse)
    groups: dict[object, list[Addition]] = {}
    for addition in map(_with_one_key, additions):
        groups.setdefault((addition.shape, addition.keyed), []).append(addition)
    for group in groups.values():
        visits = (spread if group[0].keyed else one_by_one)(steps.traced(), sum(each.count for each in group))
        shape = (*visits.grid, *group[0].shape)
        if math.prod(shape) == leaf.size:
            leaf = _adding(visits, group, leaf.reshape(shape)).bind()[0].reshape(leaf.shape)
        else:
            (tables,) = _adding(visits, group, jnp.zeros(shape, leaf.dtype)).bind()
            leaf += tables.sum(len(loop.grid), dtype=leaf.dtype).reshape(leaf.shape)
    return leaf


def _with_one_key(addition: Addition) -> Addition:
    """Merges keyed dimensions that lie next to each other, so that a visit takes one index."""
    keyed, shape = addition.keyed, addition.shape
    places = math.prod(shape[dim] for dim in keyed)
    if len(keyed) < 2 or keyed[-1] - keyed[0] >= len(keyed) or places >= 2**31:
        return addition

    def visit(inputs: Numbered[jax.Array], number: jax.Array) -> Visit:
        found = addition.visit(inputs, number)
        terms = (i.astype(jnp.int32) * math.prod(shape[dim + 1 : keyed[-1] + 1]) for i, dim in zip(found.place, keyed))
        return found._replace(place=[functools.reduce(jnp.add, terms)])

    merged = (*shape[: keyed[0]], places, *shape[keyed[-1] + 1 :])
    return dataclasses.replace(addition, shape=merged, keyed=keyed[:1], visit=visit)


def one_by_one(loop: Loop, count: int) -> Loop:
    """The `Spread` in which each visit has a position. If there are too many, one more grid axis shares them out."""
    steps, dtype = min(loop.length, max(1, _MOST_VISITS // count)), index_dtype(loop.length)
    is_cut = steps < loop.length
    visits = with_grid_axis(loop, -(-loop.length // steps)) if is_cut else loop
    position = visits.counter(len(visits.grid), index_dtype(steps * count))
    piece = visits.counter(len(loop.grid), dtype) if is_cut else visits.shared(jnp.zeros((), dtype))

    def step_of(position: jax.Array, piece: jax.Array) -> jax.Array:
        return lax.div(position, position.dtype.type(count)) + (piece * steps if is_cut else 0)

    moved = reindexed(visits, len(visits.grid), step_of, position, piece) if is_cut or count > 1 else visits
    moved, (at, cut) = moved.with_operands([position, piece])

    def bounds(views: Views) -> list[jax.Array]:
        return [clamp(bound - views[cut] * steps, steps) * count for bound in loop.span(views)]

    return moved.replace(
        length=steps * count,
        bounds=bounds if loop.bounds or loop.length % steps else None,
        step=lambda views, _: [*moved.part("step")(views, []), lax.rem(views[at], views[at].dtype.type(count))],
        stacked_dims=None,
    ).traced()


def _adding(visits: Loop, group: Sequence[Addition], table: jax.Array) -> Loop:
    """The loop whose final is `table` with all the visits added. The additions agree in their shape and keys."""
    shape, keyed, rank = group[0].shape, group[0].keyed, len(visits.grid)
    firsts = [0, *itertools.accumulate(addition.count for addition in group)]

    def visit(views: Views) -> list[jax.Array]:
        """Whether it takes place, its update, and its place."""
        *inputs, number = visits.part("step")(views, [])
        cases = []
        for addition, first in zip(group, firsts):
            found = addition.visit(inputs, clamp(number - first, addition.count - 1) if len(group) > 1 else number)
            place = [index.astype(index_dtype(shape[dim])) for index, dim in zip(found.place, keyed)]
            cases.append(
                [functools.reduce(jnp.logical_and, found.conditions, jnp.ones((), bool)), found.update, *place]
            )
        which = sum(((number >= first).astype(jnp.int32) for first in firsts[1:-1]), jnp.zeros((), jnp.int32))
        return [lax.select_n(which, *values) if len(group) > 1 else values[0] for values in zip(*cases)]

    def key(views: Views) -> Arrays:
        is_live, _, first, *rest = visit(views)
        return [jnp.where(is_live, first, -1), *rest]

    loop = functools.reduce(with_grid_axis, (shape[dim] for dim in keyed), visits)
    dims = (*leading(range(rank), rank), *(rank + dim for dim in keyed), None)
    loop = resumed(loop, [Operand(table, dims)]).replace(
        step=lambda views, state: [state[0] + visit(views)[1]],
        leave=lambda views, state: state,
        final_dims=(dims,),
        stacked_dims=(),
    )
    if keyed:
        loop = loop.replace(key=key, keyed=tuple(range(rank, len(loop.grid))))
    else:
        loop = with_guard(loop, lambda views: visit(views)[0])
    return as_summing(loop.traced())
