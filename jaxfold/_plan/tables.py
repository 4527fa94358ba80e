"""Runs a loop with a key by updating tables in place: one loop fills them, one walks, and one reads them."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxfold._loop.blocks import nonzero_results, step_shares
from jaxfold._loop.dims import Dims, in_range, leading, mapped
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like, resumed, with_guard, without_dead_state
from jaxfold._loop.spec import Loop, keep_state
from jaxfold._plan.calls import as_kernel
from jaxfold._plan.split import in_chunks
from jaxfold._schedule.features import passed_on, table_operand
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays


def in_tables(loop: Planned, spread: Callable[[Planned], Planned] | None = None) -> list[jax.Array]:
    """Takes the steps in order, unless `spread` adds a grid axis whose points share them out and share the tables."""
    loop = without_dead_state(loop.without_combine().traced())
    count = len(loop.state_avals)
    layouts = [_layout(loop, leaf) for leaf in range(count)]
    entered = [] if loop.covers else tabulated(like(loop, leave=lambda views, _: loop.enter(views)), layouts)
    walk = resumed(loop, map(Operand, entered, layouts)) if entered else loop
    walk = walk.replace(leave=keep_state, final_dims=tuple(layouts), in_place=True).traced()
    results = as_kernel(walk if spread is None else spread(walk))
    leaving, tables = like(loop).with_operands(map(Operand, results, layouts))
    leaving = leaving.replace(leave=lambda views, _: loop.leave(views, views[tables]))
    return tabulated(leaving, loop.final_dims or ()) + results[count:]


def in_shared_tables(loop: Planned, chunk: int) -> list[jax.Array]:
    """Pieces of `chunk` steps run at once, which needs `unique` or `atomic`."""
    return in_tables(loop, lambda walk: in_chunks(walk, chunk))


def in_local_tables(loop: Planned) -> list[jax.Array]:
    """Each task owns some places, and keeps their tables in its own memory."""
    return as_kernel(without_dead_state(loop.without_combine()))


def in_wide_tables(loop: Planned) -> list[jax.Array]:
    """The same for a loop that `sums_shares`. One addition in float64 is faster than a compensated one, and as good."""
    enter, leave, terms = loop.part("enter"), loop.part("leave"), step_shares(loop)
    summed = nonzero_results(terms) or [0]

    def whole(views: Views, sums: Arrays) -> list[jax.Array]:
        return [dict(zip(summed, sums)).get(leaf, zero) for leaf, zero in enumerate(enter(views))]

    def step(views: Views, sums: Arrays) -> list[jax.Array]:
        own = terms(views, enter(views))
        return [total + own[leaf] for leaf, total in zip(summed, sums)]

    plain = loop.without_combine().replace(
        enter=lambda views: [enter(views)[leaf] for leaf in summed],
        step=step,
        leave=lambda views, sums: leave(views, whole(views, sums)),
        widened=True,
    )
    return as_kernel(plain.traced())


def as_guard(loop: Loop) -> list[jax.Array]:
    """For very few places, which need no tables: each goes through all the steps, and skips those of the others."""
    counted, place = loop.with_operands(loop.counter(axis, jnp.int32) for axis in loop.keyed)

    def is_own(views: Views) -> jax.Array:
        triples = zip(loop.part("key")(views), views[place], loop.keyed)
        tests = [in_range(index, loop.grid[axis]) & (index.astype(own.dtype) == own) for index, own, axis in triples]
        return functools.reduce(jnp.logical_and, tests)

    return with_guard(counted, is_own).without_key().bind()


def _layout(loop: Planned, leaf: int) -> Dims:
    """The dims of a leaf's table: those of the operand that it starts as, or of the final that it ends as."""
    if (operand := table_operand(loop, leaf)) is not None:
        return operand.dims
    leave = loop.part("leave")
    for number, dims in enumerate(loop.final_dims or ()):
        if passed_on(leave, number) == len(leave.uses) + leaf and len(mapped(dims)) == len(loop.grid):
            return dims
    # Pieces that have tables of their own should not share cache lines.
    axes = list(range(len(loop.grid)))
    return leading(axes[-1:] + axes[:-1] if loop.chunk else axes, len(loop.extents))


def tabulated(loop: Loop, layouts: Sequence[Dims]) -> list[jax.Array]:
    """The finals of a loop of no steps. One that only repeats an operand is that operand, not a copy."""
    loop = loop.replace(final_dims=tuple(layouts)).traced()
    leave, results = loop.part("leave"), []
    for number, dims in enumerate(layouts):
        argument = passed_on(leave, number)
        operand = None if argument is None else loop.operands[leave.uses[argument]]
        results.append(operand.array if operand is not None and operand.dims == dims else None)
    missing = [result is None for result in results]
    computed = iter(loop.only(missing).bind() if any(missing) else ())
    return [next(computed) if result is None else result for result in results]
