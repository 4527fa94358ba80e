"""Checkpointing: a backward pass too large to store runs on one block of the grid and one window of steps at a time."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._derivatives.calculus import Terms, added, pick, replaced, selected, size_in_bytes
from jaxfold._derivatives.cotangents import once, operand_cotangents
from jaxfold._derivatives.prepare import with_forward_rules
from jaxfold._derivatives.reverse import Backward, backward
from jaxfold._derivatives.skipping import only_if
from jaxfold._jaxpr.dependencies import fixed_point
from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, Dims, even_piece, index_dtype
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Handle, Operand, Views
from jaxfold._loop.rewrite import like, resumed, with_guard, with_reader, without_leave
from jaxfold._loop.spec import Function, Loop, wide
from jaxfold._types import Arrays

# What one piece may store: this many bytes, or a part of what the loop reads along its axis if that is more.
STORED_BYTES = 2**24
_PARTS_OF_WALKED = 4  # So that a piece adds little to the memory that the arrays take anyway.
_WALKED_AT_ONCE = 2  # Storing up to this many times what is read costs less than walking the steps again.

Totals = dict[int, jax.Array]


def backward_in_pieces(problem: Backward) -> Terms:
    loop, needed = problem.loop, problem.needed()
    avals, relayed = loop.state_avals, problem.relayed_avals()
    stored = problem.stacked_bytes([leaf for leaf in needed if problem.history[leaf] is None])
    walked = size_in_bytes(operand.value for operand in loop.operands if operand.dims[-1] is not None)
    budget = max(STORED_BYTES, walked // _PARTS_OF_WALKED)
    if loop.key or stored <= max(budget, _WALKED_AT_ONCE * walked):
        return backward(problem, needed)

    problem = problem._replace(history=[None] * len(avals))
    per_step = size_in_bytes(pick(avals, needed) + relayed)
    # A window takes at most half the budget, which leaves the rest to the checkpoints.
    window = max(math.isqrt(loop.length), budget // (2 * per_step * math.prod(loop.grid)))
    points = budget // (window * per_step + loop.length // window * size_in_bytes(pick(avals, _kept(problem))))
    block: list[int] = []
    for extent in reversed(loop.grid):
        block.insert(0, _even(extent, max(points // math.prod(block), 1)))
    return _by_blocks(problem, needed, block, _even(loop.length, window))


def _kept(problem: Backward) -> list[int]:
    """The state leaves that a checkpoint holds: those that the backward walk reads, and those that they follow from."""
    loop, needed = with_forward_rules(problem.loop, problem.wanted), problem.needed()
    stacked = [False] * (len(loop.out_views) - loop.final_count)

    def with_sources(kept: list[bool]) -> list[bool]:
        return [a or b for a, b in zip(kept, loop.part("step").reads(kept + stacked))]

    return np.flatnonzero(fixed_point(with_sources, [n in needed for n in range(len(loop.state_avals))])).tolist()


def _even(extent: int, most: int) -> int:
    """The size of equal pieces, of at most `most`, that cover `extent`. Powers of two fill whole tiles."""
    return extent if extent <= most else even_piece(extent, 2 ** (most.bit_length() - 1))


class _Piece:
    """The part of a backward pass that starts at `firsts` along some axes.

    A piece that would pass the end of an axis is moved back, and skips what it then shares with its neighbour.
    """

    def __init__(self, problem: Backward, sizes: Sequence[int], firsts: dict[int, jax.Array]) -> None:
        loop, along = problem.loop, len(problem.loop.grid)
        self.sizes = sizes
        self.starts = {axis: jnp.minimum(first, loop.extents[axis] - sizes[axis]) for axis, first in firsts.items()}
        piece = loop.replace(grid=tuple(sizes[:-1]), length=sizes[-1])
        piece = piece.with_operand_values(self._cut(operand.array, operand.dims) for operand in loop.operands)
        final = problem.final
        overlapping = [axis for axis in firsts if loop.extents[axis] % sizes[axis]]
        if loop.bounds and along in firsts:
            piece, edges = piece.with_operands(map(piece.shared, (self.starts[along], firsts[along])))
            piece = piece.replace(bounds=functools.partial(_own_bounds, loop, edges))
            overlapping = [axis for axis in overlapping if axis != along]
        for axis in overlapping:
            counter = piece.counter(axis, firsts[axis].dtype)
            piece, past_first = piece.with_operand(counter.holding(self.starts[axis] - firsts[axis]))
            piece = with_guard(piece, functools.partial(_is_own, past_first))
            final = final if axis == along else functools.partial(_where_own, past_first, final)
        self.problem = problem._replace(loop=piece.traced(), final=final)

    def _box(self, shape: Sequence[int], dims: Dims) -> tuple[list[jax.Array], list[int]]:
        corner, sizes = list[jax.Array | int]([0] * len(shape)), list(shape)
        for axis, start in self.starts.items():
            if (dim := dims[axis]) is not None and dim != COUNT:
                corner[dim], sizes[dim] = start, self.sizes[axis]
        dtype = jnp.result_type(*self.starts.values())
        return [jnp.asarray(index, dtype) for index in corner], sizes

    def _cut(self, value: jax.Array, dims: Dims) -> jax.Array:
        corner, sizes = self._box(value.shape, dims)
        value = value if tuple(sizes) == value.shape else lax.dynamic_slice(value, corner, sizes)
        return sum((start.astype(value.dtype) for axis, start in self.starts.items() if dims[axis] == COUNT), value)

    def added_to(self, totals: Totals, terms: Totals) -> Totals:
        def add(total: jax.Array, term: jax.Array, dims: Dims) -> jax.Array:
            corner, sizes = self._box(total.shape, dims)
            return lax.dynamic_update_slice(total, lax.dynamic_slice(total, corner, sizes) + term, corner)

        return {n: add(total, terms[n], self.problem.loop.operands[n].dims) for n, total in totals.items()}


def _own_bounds(whole: Loop, edges: Sequence[Handle], views: Views) -> list[jax.Array]:
    origin, first = views[edges]
    return [jnp.maximum(bound, first) - origin for bound in whole.span(views)]


def _is_own(past_first: Handle, views: Views) -> jax.Array:
    return views[past_first] >= 0


def _where_own(past_first: Handle, function: Function, views: Views) -> list[jax.Array]:
    return [jnp.where(_is_own(past_first, views), result, 0) for result in function(views)]


def totals_of(loop: Loop, numbers: Sequence[int], terms: Terms) -> Totals:
    """The cotangents of the operands `numbers`, in at least float32, and zero where there is no term."""
    found, values = added(terms), dict(zip(numbers, pick(loop.operand_values, numbers)))
    return {n: (found[n] if n in found else jnp.zeros_like(v)).astype(wide(v.dtype)) for n, v in values.items()}


def _by_blocks(problem: Backward, needed: Sequence[int], block: Sequence[int], window: int) -> Terms:
    loop = problem.loop
    counts = {axis: -(-extent // size) for axis, (extent, size) in enumerate(zip(loop.grid, block)) if size < extent}
    windowed = functools.partial(by_windows, window=window, solve=lambda piece: backward(piece, needed))
    if not counts:
        return windowed(problem)

    def visit(totals: Totals, index: jax.Array) -> tuple[Totals, None]:
        indices = jnp.unravel_index(index, tuple(counts.values()))
        piece = _Piece(problem, (*block, loop.length), {axis: n * block[axis] for axis, n in zip(counts, indices)})
        terms = totals_of(piece.problem.loop, problem.wanted, windowed(piece.problem))
        return piece.added_to(totals, terms), None

    indices = jnp.arange(math.prod(counts.values()), dtype=index_dtype(math.prod(loop.grid)))
    totals, _ = lax.scan(jax.checkpoint(visit, prevent_cse=False), totals_of(loop, problem.wanted, []), indices)
    return list(totals.items())


def _overall_bounds(loop: Loop) -> list[jax.Array]:
    """A start and a stop outside which no point takes a step."""
    start, stop = dispatch(like(loop, leave=lambda views, _: loop.span(views)))
    return [jnp.where(start < stop, start, loop.length).min(), jnp.where(start < stop, stop, 0).max()]


def by_windows(problem: Backward, window: int, solve: Callable[[Backward], Terms]) -> Terms:
    """Keeps the state before each window, and goes back through them with `solve`."""
    loop, live = problem.loop, problem.live
    count, dims = len(loop.state_avals), loop.grid_dims
    stepped = [number for numbers in problem.operands_in("step") for number in numbers]
    start, stop = _overall_bounds(loop) if loop.bounds else (0, loop.length)

    kept = _kept(problem)

    def stored(leaves: Arrays) -> list[Operand]:
        return [Operand(leaf, dims) for leaf in leaves]

    def restored(checkpoint: Arrays) -> list[Operand]:
        return stored(replaced(ends[:count], kept, checkpoint))

    def is_visited(first: jax.Array) -> jax.Array:
        return (first < stop) & (start - first < window)

    def forward(state: list[jax.Array], first: jax.Array) -> tuple[list[jax.Array], list[jax.Array]]:
        def visit() -> list[jax.Array]:
            piece = _Piece(problem, (*loop.grid, window), {len(loop.grid): first}).problem.loop
            piece = resumed(piece, restored(state)).traced()
            piece = with_forward_rules(piece.only([False] * len(piece.out_dims)), problem.wanted)
            return dispatch(without_leave(piece).only([leaf in kept for leaf in range(count)]))

        is_followed = start < first if loop.reverse else window < stop - first
        return only_if(is_visited(first) & is_followed, visit, lambda: state) if loop.bounds else visit(), state

    def back(
        carry: tuple[list[jax.Array], Totals], checkpoint: tuple[jax.Array, Arrays]
    ) -> tuple[tuple[list[jax.Array], Totals], None]:
        (after, totals), (first, state) = carry, checkpoint
        piece = _Piece(problem, (*loop.grid, window), {len(loop.grid): first})
        inner, saved = piece.problem.loop.with_operands(restored(state))
        inner, final = with_reader(inner.replace(enter=lambda views: views[saved]).traced(), stored(after))
        entered = [inner.number_of(saved[leaf]) for leaf in live]

        def visit() -> tuple[list[jax.Array], Totals]:
            terms = solve(piece.problem._replace(loop=inner, wanted=[*stepped, *entered], final=final))
            earlier = pick(totals_of(inner, entered, terms), entered)
            return [new.astype(old.dtype) for new, old in zip(earlier, after)], totals_of(inner, stepped, terms)

        skip = lambda: (after, totals_of(inner, stepped, []))
        earlier, terms = only_if(is_visited(first), visit, skip) if loop.bounds else visit()
        return (earlier, piece.added_to(totals, terms)), None

    firsts = jnp.arange(0, loop.length, window, dtype=index_dtype(loop.length))
    ends = dispatch(like(loop, leave=lambda views, _: [*loop.enter(views), *problem.final(views)]))
    ends = meshless.alike(ends, meshless.varying_axes(loop.values))
    _, checkpoints = lax.scan(
        jax.checkpoint(forward, prevent_cse=False), pick(ends, kept), firsts, reverse=loop.reverse
    )
    carry = ends[count:], totals_of(loop, stepped, [])
    (entered, totals), _ = lax.scan(
        jax.checkpoint(back, prevent_cse=False), carry, (firsts, checkpoints), reverse=not loop.reverse
    )
    entering, seeds = with_reader(loop, stored(entered))
    return [*totals.items(), *operand_cotangents(once(entering), selected(loop.enter, live), seeds, problem.wanted)]
