"""What becomes of a loop's bounds when its axes are walked in another order."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import clamp, index_dtype, leading
from jaxfold._loop.grid import tabulate
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import search, with_guard, with_reader
from jaxfold._loop.spec import Function, Loop


def with_level_bounds(
    loop: Loop, kept: Sequence[int], private: Sequence[int], levels: Sequence[tuple[int, ...]]
) -> tuple[Loop, dict[tuple[int, ...], Function]]:
    """Bounds for each level of a nest that can skip work, and `loop` with a guard wherever those let too much run."""
    if loop.bounds is None:
        return loop, {}
    bounds, along = loop.part("bounds"), len(loop.grid)
    varying, known = loop.axes_of(bounds), {*kept, *private}
    found: dict[tuple[int, ...], Function] = {}
    for level in levels:
        if level == (along,) and known.issuperset(varying):
            return loop, {level: bounds}
        tables = None
        if level == (along,):
            axes = [axis for axis in varying if axis in known]
            tables = [Operand(table, leading(axes, along + 1)) for table in envelope(loop, axes)]
        elif len(level) == 1 and level[0] in varying and along in known:
            tables = _inverted(loop, [axis for axis in varying if axis in kept], level[0])
        if tables:
            loop, found[level] = with_reader(loop, tables)
        known.update(level)
    loop, position = loop.with_operand(loop.counter(along, index_dtype(loop.length)))

    def is_inside(views: Views) -> jax.Array:
        start, stop = loop.span(views)
        return (start <= views[position]) & (views[position] < stop)

    return with_guard(loop, is_inside), found


def envelope(loop: Loop, axes: Sequence[int]) -> list[jax.Array]:
    """Tables along `axes` of the lowest start and the highest stop over the other axes. Empty ranges do not count."""
    others = [axis for axis in loop.axes_of(loop.part("bounds")) if axis not in axes]
    start, stop = (clamp(table.array, loop.length) for table in tabulate(loop, loop.part("bounds"), [*others, *axes]))
    reduced = tuple(range(len(others)))
    return [jnp.where(start < stop, start, loop.length).min(reduced), jnp.where(start < stop, stop, 0).max(reduced)]


def _inverted(loop: Loop, axes: Sequence[int], walked: int) -> list[Operand]:
    """For each position, a range along grid axis `walked` that holds every point that takes a step there."""
    positions = jnp.arange(loop.length, dtype=index_dtype(loop.length))

    def invert(start: jax.Array, stop: jax.Array) -> list[jax.Array]:
        ascending = jnp.stack([lax.cummax(stop), lax.cummin(start, reverse=True)])
        return list(jax.vmap(lambda row: search(loop, row, positions, side="right"))(ascending))

    for _ in axes:
        invert = jax.vmap(invert)
    dims = leading([*axes, len(loop.grid)], len(loop.extents))
    return [Operand(table, dims) for table in invert(*envelope(loop, [*axes, walked]))]
