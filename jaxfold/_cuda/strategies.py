"""The strategies for GPUs, the model's choice first."""

import math
from collections.abc import Iterator

from jaxfold._config.schedule import KERNEL, Strategy
from jaxfold._cuda.configs import THREADS, block_of, tile_of, tile_range
from jaxfold._cuda.products import LEAST_EXTENT
from jaxfold._cuda.profile import profile
from jaxfold._loop.blocks import step_operations
from jaxfold._schedule.adding import SCATTERS, Traffic, private_states, traffic
from jaxfold._schedule.features import has_ranges, state_elements, visits_few_places
from jaxfold._schedule.pieces import STEPS_PER_PLACE, can_split, crowds, pieces_near, splits_near
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import at_most

_SHORT_WALK = 64  # So few updates are quicker to walk in order than to sort.
_LONGEST_WALK = 4096  # With more, that is not even worth a try.
_HOT_RANGE = 256  # A longer range of one place is cut, so that one block does not keep the others waiting.
_SHORTEST_PIECE, _SHORTEST_SERIAL_PIECE, _SHORTEST_SHARED_PIECE = 32, 64, 256  # Each piece writes a state.
_FEW_PIECES = 8
_THREAD_STATE = 64  # Elements that fit in a thread's registers.
_MOST_SORTED = 2**28


def strategies(loop: Planned, enough_tasks: int) -> Iterator[Strategy]:
    if loop.key:
        yield from _keyed(loop, enough_tasks)
        return
    if found := traffic(loop):
        yield from _adding(loop, found, enough_tasks)
        return
    piece = _piece(loop, enough_tasks) if can_split(loop) else None
    yield Strategy("split", piece) if piece and piece < loop.length else KERNEL
    # Other pieces could take a recomputed sum off the tensor cores, which round it in their own way.
    if max(loop.recomputed, default=0) < LEAST_EXTENT:
        yield KERNEL
        yield from splits_near(loop, piece or -(-loop.length // _FEW_PIECES))


def _piece(loop: Planned, enough_tasks: int) -> int | None:
    """The length of the pieces that give a loop enough tasks, if it has too few."""
    shape = profile(loop)
    fewest, best = tile_range(loop, shape)
    if shape.is_serial and shape.kind == "points":
        # Each piece is a thread's. A scan pays for its pieces with a second pass over its elements.
        threads, enough = math.prod(loop.grid), 0.9 * enough_tasks * (fewest if loop.stacked_dims else best // 2)
        if threads >= enough or loop.length < 4 * _SHORTEST_SERIAL_PIECE:
            return None
        return max(_SHORTEST_SERIAL_PIECE, at_most(loop.length * threads / (2 * enough_tasks * THREADS)))
    points = {"points": best if shape.shares_steps else THREADS // 4, "product": best}.get(shape.kind, fewest)
    tile = tile_of(loop, shape, points)
    tasks, steps = loop.tasks(tile), block_of(loop, shape, math.prod(tile))
    shortest = max(steps, _SHORTEST_SHARED_PIECE if shape.shares_steps else _SHORTEST_PIECE)
    if tasks >= enough_tasks or loop.length < 2 * shortest:
        return None
    return max(shortest, loop.length // -(-enough_tasks // tasks) // steps * steps)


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
        yield Strategy("tables")
        return
    if loop.unique or not loop.state_avals:
        yield from (Strategy("shared_tables", piece) for piece in (1, *pieces_near(loop, 4)))
        return
    piece = max(_SHORT_WALK, loop.length * loop.walkers // (enough_tasks * THREADS))
    is_crowded = crowds(loop, piece) and piece < loop.length
    is_atomic = not loop.deterministic and _has_atomics(loop)
    is_ranged = has_ranges(loop) and not visits_few_places(loop)
    yield from [Strategy("atomics", 1)] * (is_atomic and not is_crowded)
    yield from [Strategy("tables")] * (loop.length <= _SHORT_WALK)
    yield from [Strategy("ranges", _HOT_RANGE)] * is_ranged
    yield from [Strategy("split", piece)] * is_crowded
    yield Strategy("sort", _HOT_RANGE)
    yield from [Strategy("atomics", 1)] * is_atomic
    yield from [Strategy("tables")] * (loop.length <= _LONGEST_WALK)
    for cut in pieces_near(loop, _HOT_RANGE) if loop.combine else ():
        yield Strategy("ranges" if is_ranged else "sort", cut)
    yield from splits_near(loop, piece) if loop.places <= loop.length else ()


def _has_atomics(loop: Planned) -> bool:
    is_word = all(aval.dtype.itemsize >= 4 and aval.dtype.kind != "c" for aval in loop.state_avals)
    return is_word and not loop.stacked_dims and not loop.covers and step_operations(loop) is not None
