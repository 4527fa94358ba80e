"""The strategies for GPUs, the model's choice first."""

import math
from collections.abc import Iterator

from jaxfold._config.schedule import KERNEL, Strategy
from jaxfold._cuda.configs import (
    SECTOR_ELEMENTS,
    THREADS,
    binning_threads,
    block_of,
    is_all_pairs,
    run_length,
    tile_of,
    tile_range,
)
from jaxfold._cuda.layout import WARP
from jaxfold._cuda.products import FRAGMENT, LEAST_EXTENT
from jaxfold._cuda.profile import UNROLL, profile, step_distance
from jaxfold._loop.blocks import step_operations
from jaxfold._loop.inline import loop_equations
from jaxfold._schedule.adding import SCATTERS, Traffic, private_states, traffic
from jaxfold._schedule.features import (
    has_ranges,
    is_scan,
    may_keep_state,
    state_elements,
    visits_few_places,
    walked,
    widest_row,
    work,
)
from jaxfold._schedule.pieces import PARTIAL_ELEMENTS, STEPS_PER_PLACE, can_split, crowds, pieces_near, splits_near
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import at_most
from jaxfold._schedule.weights import panel_axis, weighted_rows

_SHORT_WALK = 64  # So few updates are quicker to walk in order than to sort.
_LONGEST_WALK = 4096  # With more, that is not even worth a try.
# A longer range of one place is cut, so that one block does not keep the others waiting. A large job can wait longer.
_HOT_RANGE, _HOTTEST_RANGE, _MOST_CUTS = 256, 2048, 4096
_SHORTEST_PIECE, _SHORTEST_SERIAL_PIECE, _SHORTEST_SHARED_PIECE = 32, 64, 256  # Each piece writes a state.
_FEW_PIECES = 8
_STREAMING_WAVES, _FULL_WAVE = 4, 0.9
_THREAD_STATE = 64  # Elements that fit in a thread's registers.
_MOST_SORTED = 2**28
_SHORTEST_IN_RUNS, _SMALL_JOB = 64, 2**16  # Steps of one point, and of all.
_CACHED_JOB = 2**23  # Elements.
_PANEL_BYTES, _PANEL_TILE = (64 << 20, 32 << 20, 128 << 20), 128

RUNS = Strategy("runs")


def strategies(loop: Planned, enough_tasks: int) -> Iterator[Strategy]:
    if loop.key:
        yield from _keyed(loop, enough_tasks)
        return
    runs = [RUNS] * _can_take_runs(loop)
    wants_runs = bool(runs) and _wants_runs(loop, enough_tasks)
    whole = [*runs, KERNEL] if wants_runs else [KERNEL, *runs]
    if loop.chunk is not None:
        yield from whole
        return
    if found := traffic(loop):
        yield from _adding(loop, found, enough_tasks)
        return
    yield from _panels(loop)
    piece = (_piece_in_runs if wants_runs else _piece)(loop, enough_tasks) if can_split(loop) else None
    yield Strategy("split", piece) if piece and piece < loop.length else whole[0]
    # Other pieces could take a recomputed sum off the tensor cores, which round it in their own way.
    if max(loop.recomputed, default=0) < LEAST_EXTENT:
        yield from whole
        yield from splits_near(loop, piece or -(-loop.length // _FEW_PIECES))


def _panels(loop: Planned) -> Iterator[Strategy]:
    """Even panels of whole tiles, whose tables take a bounded amount of memory."""
    if (
        not loop.grid
        or not (terms := weighted_rows(loop, panel_axis(loop)))
        or (extent := max(loop.grid)) < FRAGMENT
        or loop.length < FRAGMENT
    ):
        return
    each = sum(term.dtype.itemsize for term in terms) * math.prod(loop.extents) // extent
    for most_bytes in _PANEL_BYTES:
        if tiles := most_bytes // each // _PANEL_TILE:
            count = -(-extent // (tiles * _PANEL_TILE))
            yield Strategy("panels", min(extent, -(-extent // (count * _PANEL_TILE)) * _PANEL_TILE))


def _can_take_runs(loop: Planned) -> bool:
    """Each thread needs several copies of the state in its registers."""
    if loop.combine is None or loop.share or loop.length < 2 or not 0 < state_elements(loop) <= _THREAD_STATE:
        return False
    has_loops = any("loop" in eqn.params for eqn in loop_equations(loop))
    return widest_row(loop) <= UNROLL and not has_loops and max(loop.recomputed, default=0) < LEAST_EXTENT


def _wants_runs(loop: Planned, enough_tasks: int) -> bool:
    """If neighbouring steps lie side by side. A long loop also if they lie near, or if its job is worth one launch."""
    if loop.expected_steps < _SHORTEST_IN_RUNS or may_keep_state(loop):
        return False
    points = math.prod(loop.grid)
    if points * loop.expected_steps > WARP * max((array.value.size for array in walked(loop)), default=math.inf):
        return False  # Many points share each element, as in all pairs.
    if step_distance(loop) <= widest_row(loop):
        return True
    is_small = points < enough_tasks * SECTOR_ELEMENTS and points * loop.expected_steps <= _SMALL_JOB
    return loop.length >= 4 * _SHORTEST_IN_RUNS and (is_small or step_distance(loop) < WARP * widest_row(loop))


def _piece_in_runs(loop: Planned, enough_tasks: int) -> int | None:
    """A scan pays for its pieces with a second pass over its elements, so it makes do with fewer blocks."""
    points, block = math.prod(loop.grid), THREADS * run_length(loop)
    if points >= enough_tasks / (3 if loop.stacked_dims else 1) or loop.length < _FEW_PIECES * block:
        return None
    return -(-loop.length * points // (_FEW_PIECES * enough_tasks * block)) * block


def _piece(loop: Planned, enough_tasks: int) -> int | None:
    """The length of the pieces that give a loop enough tasks, if it has too few."""
    shape = profile(loop)
    fewest, best = tile_range(loop, shape)
    if shape.is_serial and shape.kind == "points":
        # Each piece is a thread's. A scan pays for its pieces with a second pass over its elements.
        threads, enough = math.prod(loop.grid), 0.9 * enough_tasks * (fewest if is_scan(loop) else THREADS // 2)
        if threads >= enough or loop.length < 4 * _SHORTEST_SERIAL_PIECE:
            return None
        return max(_SHORTEST_SERIAL_PIECE, at_most(loop.length * threads / (2 * enough_tasks * THREADS)))
    points = {"points": best if shape.shares_steps else THREADS // 4, "product": best}.get(shape.kind, fewest)
    tile = tile_of(loop, shape, points)
    tasks, steps = loop.tasks(tile), block_of(loop, shape, math.prod(tile))
    shortest = _SHORTEST_PIECE // (4 if shape.width > THREADS else 1)
    shortest = max(steps, _SHORTEST_SHARED_PIECE if shape.shares_steps else shortest)
    is_small = not shape.shares_steps and work(loop) <= _CACHED_JOB  # A launch would cost more than idleness.
    is_brief = not shape.is_serial and loop.length <= 4 * block_of(loop, shape, fewest)
    if is_small and (is_brief or loop.tasks(tile_of(loop, shape, fewest)) >= enough_tasks // 2):
        return None
    if is_all_pairs(loop, shape):  # Its multiprocessors must all finish together, so blocks should be many.
        enough_tasks *= _STREAMING_WAVES
    if tasks >= enough_tasks or loop.length < 4 * shortest:
        return None
    # Blocks that only stream need company on their multiprocessor. Those of a product should come in whole waves.
    pieces = -(-enough_tasks // tasks)
    if shape.kind != "product" and not is_scan(loop) and not shape.shares_steps:
        fitting = 2 * PARTIAL_ELEMENTS // max(1, math.prod(loop.grid) * state_elements(loop))
        pieces = max(pieces, min(_STREAMING_WAVES * pieces, loop.length // (_FEW_PIECES * steps), fitting))
    elif shape.kind == "product":
        fills = lambda count: count * tasks >= _FULL_WAVE * enough_tasks * -(-count * tasks // enough_tasks)
        pieces, steps = next(filter(fills, range(pieces, 2 * pieces + 2)), pieces), min(steps, FRAGMENT)
    longer = -(-loop.length // (pieces * steps)) * steps
    return max(shortest, longer if -(-loop.length // longer) >= pieces else longer - steps)


def _adding(loop: Planned, step: Traffic, enough_tasks: int) -> Iterator[Strategy]:
    """The step as it is written makes its visits one after the other, on one thread for each point."""
    points, state, visits = math.prod(loop.grid), state_elements(loop), loop.length * step.visits
    is_served = visits <= _SHORT_WALK or (points >= enough_tasks * THREADS // 4 and state <= _THREAD_STATE)
    # Unless each thread's visits crowd its places, a scatter stores and sorts all its keys.
    is_crowded = STEPS_PER_PLACE * state * enough_tasks * THREADS <= points * visits
    can_scatter = step.can_scatter and (is_crowded or points * visits <= _MOST_SORTED)
    yield from [KERNEL] * (is_served and not step.is_wasteful)
    yield from [SCATTERS] * can_scatter
    yield from private_states(loop, -(-enough_tasks * THREADS // points)) if visits > state else ()
    yield KERNEL


def _keyed(loop: Planned, enough_tasks: int) -> Iterator[Strategy]:
    if loop.chunk is not None:
        yield from [Strategy("local_tables")] * (binning_threads(loop) >= SECTOR_ELEMENTS and not loop.stacked_dims)
        yield Strategy("tables")
        return
    if loop.unique or not loop.state_avals:
        yield from (Strategy("shared_tables", piece) for piece in (1, *pieces_near(loop, 4)))
        return
    piece = max(_SHORT_WALK, loop.length * loop.walkers // (enough_tasks * THREADS))
    # Large bins leave room for few threads. That beats sorting scalars, but not sorting one key for each long row.
    threads = binning_threads(loop)
    if has_bins := can_split(loop) and threads >= (SECTOR_ELEMENTS if loop.walkers < SECTOR_ELEMENTS else THREADS):
        sectors = -(-loop.length * loop.walkers // (enough_tasks * threads * SECTOR_ELEMENTS))
        piece = max(_SHORT_WALK, 2 * loop.places, sectors * SECTOR_ELEMENTS)
    is_crowded = (has_bins or crowds(loop, piece)) and piece < loop.length
    hot = min(max(_HOT_RANGE, at_most(loop.length / _MOST_CUTS)), _HOTTEST_RANGE)
    is_atomic = not loop.deterministic and _has_atomics(loop)
    is_ranged = has_ranges(loop) and not visits_few_places(loop)
    yield from [Strategy("atomics", 1)] * (is_atomic and not (is_crowded and crowds(loop, piece)))
    yield from [Strategy("tables")] * (loop.length <= _SHORT_WALK)
    yield from [Strategy("ranges", hot)] * is_ranged
    yield from [Strategy("split", piece)] * is_crowded
    yield Strategy("sort", hot)
    yield from [Strategy("atomics", 1)] * is_atomic
    yield from [Strategy("tables")] * (loop.length <= _LONGEST_WALK)
    for cut in pieces_near(loop, hot) if loop.combine else ():
        yield Strategy("ranges" if is_ranged else "sort", cut)
    yield from splits_near(loop, piece) if loop.places <= loop.length else ()


def _has_atomics(loop: Planned) -> bool:
    is_word = all(aval.dtype.itemsize >= 4 and aval.dtype.kind != "c" for aval in loop.state_avals)
    return is_word and not loop.stacked_dims and not loop.covers and step_operations(loop) is not None
