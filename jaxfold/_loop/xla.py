"""A loop as plain XLA operations: `vmap` over the grid of a sequential walk."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.blocks import has_control
from jaxfold._loop.dims import Dims, after_remove, even_piece, in_range, index_dtype, leading, mapped, take
from jaxfold._loop.grid import over_axes
from jaxfold._loop.inline import equations, flatten
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.ordering import in_fixed_order
from jaxfold._loop.spec import Loop, is_narrow_float
from jaxfold._types import Arrays

Rows = Mapping[int, jax.Array]  # Some operands at one position, by their numbers.
TILE = 2**20  # Elements in each array of the steps that are taken together. A CPU's last cache holds several.


def run(loop: Loop, *, transformable: bool = False) -> list[jax.Array]:
    """The outputs of a traced loop. If `transformable`, JAX may differentiate it, and skipped steps have no effects."""
    if 0 in loop.grid and not loop.keyed:
        return [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals]
    if loop.recomputed:
        loop = flatten(loop, primal=not transformable, bind=functools.partial(in_fixed_order, loop.recomputed))
    free = [axis for axis in range(len(loop.grid)) if axis not in loop.keyed]
    results = over_axes(functools.partial(_point, loop, transformable), loop.operands, free, loop.grid)
    layouts = [[*free, *loop.keyed]] * loop.final_count + [[*free, len(loop.grid)]] * len(loop.stacked_dims or ())
    return [_place(*output) for output in zip(results, layouts, loop.out_dims, strict=True)]


def _place(array: jax.Array, axes: Sequence[int], dims: Dims) -> jax.Array:
    """Moves the leading dimensions of `array`, which run along `axes`, to where `dims` wants them."""
    array = array[tuple(0 if dims[axis] is None else slice(None) for axis in axes)]
    targets = mapped([dims[axis] for axis in axes])
    return jnp.moveaxis(array, range(len(targets)), targets)


def _point(loop: Loop, transformable: bool, operands: Sequence[Operand]) -> list[jax.Array]:
    """Walks the loop axis at one point of the axes that are not keyed. The state leads with the keyed axes."""
    count = len(loop.state_avals)
    state = over_axes(lambda at: loop.enter(Views(at)), operands, loop.keyed, loop.grid)
    # XLA widens narrow floats even to move them, which changes NaNs, so tables are held as bits.
    narrow = [bool(loop.key) and not transformable and is_narrow_float(leaf.dtype) for leaf in state]

    def as_bits(leaves: Arrays) -> list[jax.Array]:
        return [
            *(x.view(f"u{x.itemsize}") if is_narrow else x for x, is_narrow in zip(leaves, narrow)),
            *leaves[count:],
        ]

    def from_bits(leaves: Arrays) -> list[jax.Array]:
        return [x.view(aval.dtype) if x.dtype != aval.dtype else x for x, aval in zip(leaves, loop.state_avals)]

    state = as_bits(state)
    stacked = [jnp.zeros((loop.length, *view.shape), view.dtype) for view in loop.out_views[loop.final_count :]]
    visits_all = bool(stacked) or transformable
    # Under `vmap`, `cond` broadcasts all that its branches capture, so there a skipped step runs and is discarded.
    conditional = [part for name, part in loop.functions() if name in ("bounds", "guard", "key")]
    together = 1 if transformable else _steps_together(loop)
    is_uniform = together == 1 and all(axis == len(loop.grid) for part in conditional for axis in loop.axes_of(part))
    branches = transformable or is_uniform

    def visit(state: list[jax.Array], position: jax.Array, rows: Rows) -> tuple[list[jax.Array], list[jax.Array]]:
        views = [rows[n] if n in rows else take(o.array, o.dims[-1:], [position]) for n, o in enumerate(operands)]
        live = [(start <= position) & (position < stop)] if loop.bounds and visits_all else []
        live += loop.guard(views) if loop.guard else []
        live += [~loop.until(views, state)[0]] if loop.until and visits_all else []
        place, old = [], state
        if loop.key:
            for index, axis in zip(loop.key(views), loop.keyed):
                live.append(in_range(index, loop.grid[axis]))
                place.append(jnp.where(live[-1], index, 0).astype(index_dtype(loop.grid[axis])))
            keyed_dims = [after_remove(tuple(o.dims[axis] for axis in loop.keyed), o.dims[-1]) for o in operands]
            views = [take(view, dims, place) for view, dims in zip(views, keyed_dims)]
            old = [take(leaf, tuple(range(len(place))), place) for leaf in state]
        skipped = old + [jnp.zeros(array.shape[1:], array.dtype) for array in stacked]
        results = _when(live, lambda: as_bits(loop.part("step")(views, from_bits(old))), skipped, branches)
        if loop.key:
            return [leaf.at[tuple(place)].set(new) for leaf, new in zip(state, results)], results[count:]
        return results[:count], results[count:]

    dtype = index_dtype(loop.length)
    start, stop = loop.span(Views(operands)) if loop.bounds else (0, loop.length)
    if 0 not in loop.extents and visits_all:
        # Under `vmap`, an array that a scan only captures would be transposed.
        rows = {n: operands[n].array for n, operand in enumerate(loop.operands) if operand.dims[-1] == 0}
        xs = jnp.arange(loop.length, dtype=dtype), rows
        if together > 1:
            stacked = lax.map(lambda x: visit([], *x)[1], xs, batch_size=together)
        else:
            state, stacked = lax.scan(lambda state, x: visit(state, *x), state, xs, reverse=loop.reverse)
    elif 0 not in loop.extents:
        position = (lambda n: stop - 1 - n) if loop.reverse else (lambda n: start + n)
        steps = stop - start if loop.bounds else dtype.type(loop.length)
        advance = lambda n, state: visit(state, position(n), {})[0]
        if until := loop.until:
            goes_on = lambda pair: (pair[0] < steps) & ~until(Views(operands), pair[1])[0]
            _, state = lax.while_loop(
                goes_on, lambda pair: (pair[0] + 1, advance(*pair)), (jnp.zeros((), dtype), state)
            )
        else:
            state = lax.fori_loop(dtype.type(0), steps, advance, state)

    tables = [Operand(leaf, leading(loop.keyed, len(loop.extents))) for leaf in from_bits(state)]

    def leave(at: Sequence[Operand]) -> Arrays:
        views = Views(at)
        return loop.leave(views, views[[table.handle for table in tables]])

    return over_axes(leave, [*operands, *tables], loop.keyed, loop.grid) + stacked


def _steps_together(loop: Loop) -> int:
    """Steps without a state can be taken many at once, which makes matrix products of their dots."""
    step = loop.part("step")
    if loop.state_avals or not step.out_avals or loop.key or loop.effects or has_control(step) or 0 in loop.extents:
        return 1
    largest = max([1, *(getattr(var.aval, "size", 0) for eqn in equations(step.jaxpr) for var in eqn.outvars)])
    most = max(1, TILE // (largest * math.prod(loop.grid)))
    return even_piece(loop.length, most)


def _when(
    conditions: Arrays, compute: Callable[[], list[jax.Array]], otherwise: list[jax.Array], branches: bool
) -> list[jax.Array]:
    if not conditions:
        return compute()
    live = functools.reduce(jnp.logical_and, conditions)
    if branches:
        return lax.cond(live, compute, lambda: otherwise)
    return [lax.select(live, new, old) for new, old in zip(compute(), otherwise)]
