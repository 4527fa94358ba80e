"""Sums over points that each have a window of positions, in time that follows the windows' total length.

For each position, `bounds.py` finds one run of points that holds all whose windows cover it. The run is tight if the
windows are in order. It holds nearly every point if they are shuffled, or if an early one is long. The points are
then sorted by their starts and taken in classes of like length, within each of which the runs are tight again.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.bounds import envelope
from jaxfold._derivatives.calculus import pick
from jaxfold._loop import meshless
from jaxfold._loop.blocks import has_windows
from jaxfold._loop.dims import clamp, index_dtype, leading, mapped, unravel
from jaxfold._loop.grid import tabulate
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import reindexed, with_reader
from jaxfold._loop.spec import Loop

FEW_PAIRS = 2**18  # Of a point and a position. Visiting them all costs less than a sort.
_WASTE = 4  # How many visits for each step that runs still count as tight.
_CLASS_BITS = 3  # The lengths within a class differ by less than this power of two.

Sum = Callable[[Loop, Sequence[int]], list[jax.Array]]


def in_any_order(summed: Sum, loop: Loop, axes: Sequence[int], inner: Sequence[int]) -> list[jax.Array]:
    """`summed(loop, axes)`, of which the grid axes `inner` are walked for each position."""
    if not has_windows(loop, inner) or meshless.in_body():  # A kernel cannot sort.
        return summed(loop, axes)
    bounds = loop.part("bounds")
    points = sorted((axis for axis in loop.axes_of(bounds) if axis in inner), key=lambda axis: -loop.grid[axis])
    count, read = math.prod(pick(loop.grid, points)), pick(loop.operands, loop.part("step").uses)
    holds_all_pairs = any(len(mapped([o.dims[points[0]], o.dims[-1]])) == 2 for o in read)
    if count * loop.length <= FEW_PAIRS or holds_all_pairs:
        return summed(loop, axes)

    others = [axis for axis in loop.axes_of(bounds) if axis not in points]
    tables = (clamp(table.array, loop.length) for table in tabulate(loop, bounds, [*others, *points]))
    start, stop = (table.reshape(*pick(loop.grid, others), count) for table in tables)
    low, high = envelope(loop, [*others, points[0]])
    runs = lax.cummax(high, high.ndim - 1) - lax.cummin(low, low.ndim - 1, reverse=True)
    total = lambda lengths: jnp.maximum(lengths, 0).sum(dtype=jnp.float32)
    is_tight = total(runs) * (count // loop.grid[points[0]]) <= _WASTE * (total(stop - start) + start.size)
    flagged, tight = loop.with_operand(loop.shared(is_tight))

    def if_tight(views: Views) -> list[jax.Array]:
        first, last = bounds(views)
        return [first, jnp.where(views[tight], last, 0)]

    def by_classes(totals: list[jax.Array]) -> list[jax.Array]:
        numbers = lax.broadcasted_iota(index_dtype(count), start.shape, len(others))
        starts, stops, order = lax.sort([start, jnp.where(is_tight, 0, stop), numbers], num_keys=1)
        classes = (jnp.iinfo(starts.dtype).bits - 1 - lax.clz(jnp.maximum(stops - starts, 0))) // _CLASS_BITS
        dims = leading([*others, points[0]], len(loop.extents))
        ordered = _permuted(loop.replace(bounds=None), points, Operand(order, dims))
        rest = [axis for axis in axes if axis not in points[1:]]

        def with_class(totals: list[jax.Array], members: jax.Array) -> list[jax.Array]:
            some, window = with_reader(ordered, [Operand(starts, dims), Operand(jnp.where(members, stops, 0), dims)])
            return list(map(jnp.add, totals, summed(some.replace(bounds=window).traced(), rest)))

        def visit(totals: list[jax.Array], number: jax.Array) -> tuple[list[jax.Array], None]:
            members = classes == number
            return lax.cond(members.any(), with_class, lambda totals, _: totals, totals, members), None

        return lax.scan(visit, totals, jnp.arange(-(-loop.length.bit_length() // _CLASS_BITS)))[0]

    totals = summed(flagged.replace(bounds=if_tight).traced(), axes)
    return lax.cond(is_tight, lambda totals: totals, by_classes, totals)


def _permuted(loop: Loop, points: Sequence[int], order: Operand) -> Loop:
    """The loop whose first of the axes `points` goes through all their points, numbered in row-major order."""
    sizes = pick(loop.grid, points)

    def coordinate(number: int, point: jax.Array) -> jax.Array:
        return unravel(point, sizes)[number]

    for number, axis in enumerate(points):
        loop = reindexed(loop, axis, functools.partial(coordinate, number), order)
    grid = [1 if axis in points else size for axis, size in enumerate(loop.grid)]
    grid[points[0]] = math.prod(sizes)
    return loop.replace(grid=tuple(grid))
