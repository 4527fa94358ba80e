"""Walks a loop that has a `share` in blocks of steps, a panel of points at a time, so that memory stays linear."""

import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop import xla
from jaxfold._loop.blocks import has_control
from jaxfold._loop.dims import clamp, even_piece, index_dtype
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.grid import over_axes, tabulate
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import by_panels, leave_of, panel_of, resumed, without_leave
from jaxfold._loop.spec import Loop, is_narrow_float
from jaxfold._plan.simplify import is_ragged, simplified
from jaxfold._schedule.features import is_shared, is_walked
from jaxfold._schedule.space import at_most
from jaxfold._types import Arrays
from jaxfold._xla import pieces, places
from jaxfold._xla.sums import Shares

_PRODUCT_SIDE = 128  # A matrix product with fewer rows or terms is slow.
_SHORTEST, _LONGEST = 8, 2**14  # Steps in a block. XLA's sum of more might drift.


def run(loop: Loop, *, platforms: Collection[str]) -> Arrays:
    """The outputs of a traced loop."""
    # A CPU compiles a small loop whole. On other devices each turn costs microseconds.
    by_steps = xla.run if set(platforms) == {"cpu"} else pieces.run
    may_fit = loop.combine and loop.length >= _SHORTEST and 0 not in loop.grid
    if not may_fit or loop.effects or loop.stacked_dims or loop.reverse or has_control(loop.part("step")):
        return by_steps(loop)
    flat = simplified(loop)
    is_narrow = any(is_narrow_float(aval.dtype) for aval in flat.state_avals)
    if not flat.share or is_narrow or is_ragged(flat) or has_control(flat.part("step")):
        return by_steps(loop)
    shares = Shares(flat)
    if flat.key:
        is_in_order = {"cpu", "tpu"}.issuperset(platforms)  # A GPU's scatters are atomic.
        may_scatter = (is_in_order or not flat.deterministic) and places.can_scatter(flat, shares)
        return places.run(flat, shares) if may_scatter else xla.run(loop)
    axis, points, block = _sizes(flat, shares)
    if block < _SHORTEST:
        return xla.run(loop)
    walk = functools.partial(_walk, shares=shares, block=block)
    return walk(flat) if axis is None else by_panels(flat, axis, points, walk, functools.partial(lax.fori_loop, 0))


def _sizes(loop: Loop, shares: Shares) -> tuple[int | None, int, int]:
    """The axis that is cut into panels, their points, and the steps of a block."""
    bounded = loop.axes_of(loop.part("bounds")) if loop.bounds else []
    axis = max(range(len(loop.grid)), key=lambda a: (a in bounded and loop.grid[a] > 1, loop.grid[a]), default=None)
    least, grid = _PRODUCT_SIDE if shares.has_products else 1, list(loop.grid)
    if not loop.bounds and shares.elements(grid) * loop.length <= max(array.size for array in loop.array_types):
        return None, 0, min(loop.length, _LONGEST)
    is_short = loop.length <= (4 * _PRODUCT_SIDE if bounded else _LONGEST)
    if shares.has_products and is_short and (whole := _whole_problems(loop, shares)):
        return *whole, loop.length
    while axis is not None and grid[axis] >= 2 * _PRODUCT_SIDE:
        if axis not in bounded and shares.elements(grid) * min(loop.length, 4 * _PRODUCT_SIDE) <= xla.TILE:
            break
        grid[axis] = -(-grid[axis] // 2)
    block = min(max(at_most(xla.TILE / shares.elements(grid)), least), _LONGEST, loop.length)
    block = min(block, 2 * _PRODUCT_SIDE) if bounded else even_piece(loop.length, block)
    return (None, 0, block) if axis is None or grid[axis] == loop.grid[axis] else (axis, grid[axis], block)


def _whole_problems(loop: Loop, shares: Shares) -> tuple[int, int] | None:
    """An axis whose points share nothing that the steps read, as heads do not, and how many of those fill a block."""
    rows = [operand for operand in loop.operands if is_walked(operand) and operand.view.size > 1]
    apart = [a for a, extent in enumerate(loop.grid) if extent > 1 and not is_shared(rows, a)]
    if (axis := max(apart, key=loop.grid.__getitem__, default=None)) is None:
        return None
    extent = loop.grid[axis]
    most = xla.TILE * extent // (shares.elements(loop.grid) * loop.length)
    return (axis, even_piece(extent, most)) if 0 < most < extent else None


def _walk(loop: Loop, shares: Shares, block: int) -> Arrays:
    dtype, axes = index_dtype(2 * loop.length), range(len(loop.grid))
    state = over_axes(lambda at: loop.enter(Views(at)), loop.operands, axes, loop.grid)
    first, last = jnp.zeros((), dtype), jnp.asarray(loop.length, dtype)
    if loop.bounds:
        start, stop = (clamp(table.array, loop.length).astype(dtype) for table in tabulate(loop, loop.part("bounds")))
        first, last = jnp.where(start < stop, start, last).min(), jnp.where(start < stop, stop, first).max()
    advance = lambda number, state: _block(loop, shares, first + number * block, block, state)
    if block == loop.length:
        state = _block(loop, shares, jnp.zeros((), dtype), block, state)
    else:
        state = lax.fori_loop(dtype.type(0), (last - first + block - 1) // block, advance, state)
    return xla.run(leave_of(loop, state))


def _block(loop: Loop, shares: Shares, first: jax.Array, size: int, state: Arrays) -> list[jax.Array]:
    """The state after the steps from `first` on. The last block starts earlier, and skips what the one before took."""
    along, start = len(loop.grid), jnp.minimum(first, loop.length - size)
    window = panel_of(loop, along, start, size)
    window, before = window.with_operands(Operand(leaf, loop.grid_dims) for leaf in state)

    # Merging with the identity would be one more pass over the result.
    is_all = size == loop.length and fingerprint(loop.part("enter")) == fingerprint(loop.part("identity"))

    def at_point(operands: Sequence[Operand]) -> list[jax.Array]:
        views, positions = Views(operands), start + jnp.arange(size, dtype=start.dtype)
        over_steps = lambda function: over_axes(lambda at: function(Views(at)), operands, [along], window.extents)
        tests = [positions >= first] * bool(loop.length % size or loop.bounds)
        if loop.bounds:
            low, high = loop.span(views)
            tests += [low <= positions, positions < high]
        tests += over_steps(loop.guard) if loop.guard else []
        live = functools.reduce(jnp.logical_and, tests) if tests else None
        own, is_doubtful = shares.of_block(over_steps, live)
        new = own if is_all else shares.rounder.call(loop.part("combine"), views, views[before], own)
        return [is_doubtful, *(a if live is None else jnp.where(live.any(), a, b) for a, b in zip(new, views[before]))]

    def step_by_step() -> list[jax.Array]:
        again, at = resumed(without_leave(loop), (Operand(leaf, loop.grid_dims) for leaf in state)).with_operand(
            loop.shared(first)
        )

        def bounds(views: Views) -> list[jax.Array]:
            low, high = loop.span(views)
            return [jnp.maximum(low, views[at]), jnp.minimum(high, views[at] + size)]

        return xla.run(again.replace(bounds=bounds).traced())

    is_doubtful, *new = over_axes(at_point, window.operands, range(along), loop.grid)
    return lax.cond(is_doubtful.any(), step_by_step, lambda: new) if shares.has_products else new
