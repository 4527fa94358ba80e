"""Runs a loop with a key and a `share` by XLA's own scatters: a block of steps fills tables, for `combine` to merge."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop import xla
from jaxfold._loop.dims import in_range, index_dtype, leading
from jaxfold._loop.grid import over_axes
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import leave_of, panel_of
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays
from jaxfold._xla.sums import Shares, neutral

_LEAST_BLOCK = 2**12  # A place sums its terms of a block in order, so this also bounds their drift in small tables.
_PLACES_PER_STEP = 4  # With more, merging whole tables costs more than taking the steps one by one.
_SCATTERS = {"add": "add", "mul": "multiply", "max": "max", "min": "min"}


def can_scatter(loop: Loop, shares: Shares) -> bool:
    is_apart = (
        not shares.rounder.has_products and set(loop.axes_of(shares.terms)).isdisjoint(loop.keyed) and not loop.bounds
    )
    is_native = all(name is None or name in _SCATTERS for name in shares.pivots.values())
    are_numbers = all(jnp.issubdtype(aval.dtype, jnp.number) for aval in loop.state_avals)
    return is_apart and is_native and are_numbers and loop.places <= _PLACES_PER_STEP * loop.length


def run(loop: Loop, shares: Shares) -> Arrays:
    along, dtype = len(loop.grid), index_dtype(2 * loop.length)
    size, free = min(max(_LEAST_BLOCK, loop.places), loop.length), [a for a in range(along) if a not in loop.keyed]
    dims = leading([*free, *loop.keyed], along + 1)

    def advance(number: jax.Array, state: Arrays) -> list[jax.Array]:
        start = jnp.minimum(number * size, loop.length - size)
        window, is_new = panel_of(loop, along, start, size), start + jnp.arange(size, dtype=dtype) >= number * size
        tables = over_axes(functools.partial(_tables, window, shares, is_new), window.operands, free, loop.grid)
        merging, before = loop.with_operands(Operand(leaf, loop.grid_dims) for leaf in state)
        merging, (seen, *own) = merging.with_operands(Operand(table, dims) for table in tables)

        def merged(operands: Sequence[Operand]) -> list[jax.Array]:
            views = Views(operands)
            new = shares.rounder.call(loop.part("combine"), views, views[before], views[own])
            return [jnp.where(views[seen], *pair) for pair in zip(new, views[before])]

        return over_axes(merged, merging.operands, range(along), loop.grid)

    state = over_axes(lambda at: loop.enter(Views(at)), loop.operands, range(along), loop.grid)
    return xla.run(leave_of(loop, lax.fori_loop(dtype.type(0), dtype.type(-(-loop.length // size)), advance, state)))


def _tables(loop: Loop, shares: Shares, is_new: jax.Array, operands: Sequence[Operand]) -> list[jax.Array]:
    """Which places the steps visit, and each leaf of the states that those reach."""
    along, shape = len(loop.grid), tuple(loop.grid[axis] for axis in loop.keyed)

    def over_steps(function: Callable[[Views], Arrays], *more: Operand) -> Arrays:
        return over_axes(lambda at: function(Views(at)), [*operands, *more], [along], loop.extents)

    keys = over_steps(loop.part("key"))
    tests = [*map(in_range, keys, shape), *(over_steps(loop.guard) if loop.guard else ())]
    live = functools.reduce(jnp.logical_and, tests, is_new)
    index = tuple(jnp.where(live, key.astype(index_dtype(n + 1)), n) for key, n in zip(keys, shape))

    def scattered(name: str, terms: jax.Array) -> jax.Array:
        table = jnp.full((*shape, *terms.shape[1:]), neutral(name, terms.dtype))
        return getattr(table.at[index], _SCATTERS[name])(terms, mode="drop")

    def summed(leaf: int) -> jax.Array:
        own = [Operand(table.at[index].get(mode="clip"), leading([along], along + 1)) for table in total]
        terms = lambda views: shares.rounder.call(shares.terms, views, views[[each.handle for each in own]])
        return scattered("add", over_steps(terms, *own)[leaf])

    parts = over_steps(functools.partial(shares.rounder.call, loop.part("lift")))
    total = [jnp.zeros((*shape, *aval.shape), aval.dtype) for aval in loop.state_avals]
    for leaf, name in shares.pivots.items():
        total[leaf] = scattered(name, parts[leaf]) if name else summed(leaf)
    leaves = [table if leaf in shares.pivots else summed(leaf) for leaf, table in enumerate(total)]
    return [jnp.zeros(shape, bool).at[index].set(True, mode="drop"), *leaves]
