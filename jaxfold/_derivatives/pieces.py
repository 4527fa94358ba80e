"""Checkpointing: a backward pass too large to store runs on one block of the grid and one window of steps at a time."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.bounds import overall_bounds
from jaxfold._derivatives.calculus import Terms, added, pick, selected, size_in_bytes
from jaxfold._derivatives.cotangents import once, operand_cotangents
from jaxfold._derivatives.prepare import with_forward_rules
from jaxfold._derivatives.reverse import Backward, backward
from jaxfold._loop import binding, meshless
from jaxfold._loop.dims import COUNT, Dims, clamp, index_dtype, leading
from jaxfold._loop.rewrite import like, with_guard, without_leave
from jaxfold._loop.spec import Loop, Operand, wide

# What one piece may store: this many bytes, or a quarter of what the loop reads along its axis if that is more.
STORED_BYTES = 2**24

Totals = dict[int, Any]


def backward_in_pieces(problem: Backward) -> Terms:
    loop, needed = problem.loop, problem.needed()
    avals, relayed = loop.state_avals, problem.relayed_avals()
    unsaved = [leaf for leaf in needed if problem.history[leaf] is None]
    stored = size_in_bytes(pick(avals, unsaved) + relayed) * math.prod(loop.extents)
    walked = size_in_bytes(value for value, dims in loop.operands if dims[-1] is not None)
    budget = max(STORED_BYTES, walked // 4)
    if loop.key or stored <= max(budget, 2 * walked):
        return backward(problem, needed)

    problem = problem._replace(history=[None] * len(avals))
    per_step = size_in_bytes(pick(avals, needed) + relayed)
    window = max(math.isqrt(loop.length), budget // (2 * per_step * math.prod(loop.grid)))
    points = budget // (window * per_step + loop.length // window * size_in_bytes(avals))
    block: list[int] = []
    for extent in reversed(loop.grid):
        block.insert(0, _even(extent, max(points // math.prod(block), 1)))
    return _by_blocks(problem, needed, block, _even(loop.length, window))


def _even(extent: int, most: int) -> int:
    """The size of equal pieces, of at most `most`, that cover `extent`. Powers of two fill whole tiles."""
    return extent if extent <= most else -(-extent // -(-extent // 2 ** (most.bit_length() - 1)))


class _Piece:
    """The part of a backward pass that starts at `firsts` along some axes.

    A piece that would pass the end of an axis is moved back, and skips what it then shares with its neighbour.
    """

    def __init__(self, problem: Backward, sizes: Sequence[int], firsts: dict[int, Any]) -> None:
        loop, along = problem.loop, len(problem.loop.grid)
        self.sizes = sizes
        self.starts = {axis: jnp.minimum(first, loop.extents[axis] - sizes[axis]) for axis, first in firsts.items()}
        piece = loop.replace(grid=tuple(sizes[:-1]), length=sizes[-1])
        piece = piece.with_values([self._cut(*operand) for operand in loop.operands])
        final = problem.final
        if loop.bounds and along in firsts:
            bounds, start = loop.bounds, len(piece.operands)
            piece = piece.with_operands(piece.shared(self.starts[along]))
            piece = piece.replace(bounds=lambda views: [clamp(b, loop.length) - views[start] for b in bounds(views)])
        for axis in (axis for axis in firsts if loop.extents[axis] % sizes[axis]):
            number, counter = len(piece.operands), piece.counter(axis, firsts[axis].dtype)
            piece = piece.with_operands(Operand(self.starts[axis] - firsts[axis], counter.dims))
            piece = with_guard(piece, lambda views, number=number: views[number] >= 0)
            final = final if axis == along else functools.partial(_unless_negative, number, final)
        self.problem = problem._replace(loop=piece.traced(), final=final)

    def _box(self, shape: Sequence[int], dims: Dims) -> tuple[list[Any], list[int]]:
        corner, sizes = list[Any]([0] * len(shape)), list(shape)
        for axis, start in self.starts.items():
            if (dim := dims[axis]) is not None and dim != COUNT:
                corner[dim], sizes[dim] = start, self.sizes[axis]
        dtype = jnp.result_type(*self.starts.values())
        return [jnp.asarray(index, dtype) for index in corner], sizes

    def _cut(self, value: Any, dims: Dims) -> Any:
        corner, sizes = self._box(value.shape, dims)
        value = value if tuple(sizes) == value.shape else lax.dynamic_slice(value, corner, sizes)
        return sum((start.astype(value.dtype) for axis, start in self.starts.items() if dims[axis] == COUNT), value)

    def added_to(self, totals: Totals, terms: Totals) -> Totals:
        def add(total: Any, term: Any, dims: Dims) -> Any:
            corner, sizes = self._box(total.shape, dims)
            return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, sizes) + term, corner)

        return {n: add(total, terms[n], self.problem.loop.operands[n].dims) for n, total in totals.items()}


def _unless_negative(number: int, function: Any, views: Sequence[Any]) -> list[Any]:
    return [jnp.where(views[number] >= 0, result, 0) for result in function(views)]


def totals_of(loop: Loop, numbers: Sequence[int], terms: Terms) -> Totals:
    """The cotangents of the operands `numbers`, in at least float32, and zero where there is no term."""
    found, values = added(terms), dict(zip(numbers, pick(loop.values, numbers)))
    return {n: (found[n] if n in found else jnp.zeros_like(v)).astype(wide(v.dtype)) for n, v in values.items()}


def _by_blocks(problem: Backward, needed: Sequence[int], block: Sequence[int], window: int) -> Terms:
    loop = problem.loop
    counts = {axis: -(-extent // size) for axis, (extent, size) in enumerate(zip(loop.grid, block)) if size < extent}
    if not counts:
        return _by_windows(problem, needed, window)

    def visit(totals: Totals, index: Any) -> tuple[Totals, None]:
        indices = jnp.unravel_index(index, tuple(counts.values()))
        piece = _Piece(problem, (*block, loop.length), {axis: n * block[axis] for axis, n in zip(counts, indices)})
        terms = totals_of(piece.problem.loop, problem.wanted, _by_windows(piece.problem, needed, window))
        return piece.added_to(totals, terms), None

    indices = jnp.arange(math.prod(counts.values()), dtype=index_dtype(math.prod(loop.grid)))
    totals, _ = lax.scan(jax.checkpoint(visit, prevent_cse=False), totals_of(loop, problem.wanted, []), indices)
    return list(totals.items())


def _by_windows(problem: Backward, needed: Sequence[int], window: int) -> Terms:
    loop, live = problem.loop, problem.live
    count, dims = len(loop.state_avals), leading(range(len(loop.grid)), len(loop.extents))
    stepped = [number for numbers in problem.operands_in("step") for number in numbers]
    start, stop = overall_bounds(loop) if loop.bounds else (0, loop.length)

    def resumed(piece: Loop, state: Sequence[Any], after: Sequence[Any]) -> Loop:
        first = len(piece.operands)
        piece = piece.with_operands(*(Operand(leaf, dims) for leaf in (*state, *after)))
        return piece.replace(enter=lambda views: views[first : first + count]).traced()

    def forward(state: list[Any], first: Any) -> tuple[list[Any], list[Any]]:
        piece = resumed(_Piece(problem, (*loop.grid, window), {len(loop.grid): first}).problem.loop, state, [])
        piece = with_forward_rules(piece.only([False] * len(piece.out_dims)), problem.wanted)
        return without_leave(piece).bind(), state

    def back(carry: tuple[list[Any], Totals], checkpoint: tuple[Any, list[Any]]) -> tuple[Any, None]:
        (after, totals), (first, state) = carry, checkpoint
        piece = _Piece(problem, (*loop.grid, window), {len(loop.grid): first})
        number = len(piece.problem.loop.operands)
        inner, entered = resumed(piece.problem.loop, state, after), [number + leaf for leaf in live]

        def visit() -> tuple[list[Any], Totals]:
            final = lambda views: views[number + count : number + count + len(live)]
            terms = backward(piece.problem._replace(loop=inner, wanted=[*stepped, *entered], final=final), needed)
            earlier = pick(totals_of(inner, entered, terms), entered)
            return [new.astype(old.dtype) for new, old in zip(earlier, after)], totals_of(inner, stepped, terms)

        is_visited = (first < stop) & (start < first + window)
        earlier, terms = (
            lax.cond(is_visited, visit, lambda: (after, totals_of(inner, stepped, []))) if loop.bounds else visit()
        )
        return (earlier, piece.added_to(totals, terms)), None

    firsts = jnp.arange(0, loop.length, window, dtype=index_dtype(loop.length))
    ends = like(loop, leave=lambda views, _: [*loop.enter(views), *problem.final(views)]).bind()
    ends = binding.alike(ends, meshless.varying_axes(loop.values))
    _, checkpoints = lax.scan(jax.checkpoint(forward, prevent_cse=False), ends[:count], firsts, reverse=loop.reverse)
    carry = ends[count:], totals_of(loop, stepped, [])
    (entered, totals), _ = lax.scan(
        jax.checkpoint(back, prevent_cse=False), carry, (firsts, checkpoints), reverse=not loop.reverse
    )
    entering = once(loop.with_operands(*(Operand(leaf, dims) for leaf in entered)))
    seeds = lambda views: views[len(loop.operands) : len(loop.operands) + len(live)]
    return [*totals.items(), *operand_cotangents(entering, selected(loop.enter, live), seeds, problem.wanted)]
