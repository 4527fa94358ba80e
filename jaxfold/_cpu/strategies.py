"""The strategies for CPUs, the model's choice first."""

import math
from collections.abc import Iterator

from jaxfold._config.schedule import KERNEL, Strategy
from jaxfold._cpu.axes import contiguous_axis, width_for
from jaxfold._cpu.configs import ENOUGH_TASKS, PARALLEL_WORK, lane_tile, product_tiles, tables_fit
from jaxfold._cpu.toolchain import Host
from jaxfold._loop.blocks import nested_steps, step_operations, sums_shares
from jaxfold._loop.rewrite import without_dead_state
from jaxfold._schedule.adding import SCATTERS, Traffic, private_states, traffic
from jaxfold._schedule.features import (
    LONG_LIST,
    has_dot,
    has_ranges,
    is_in_place,
    is_scan,
    keeps_lists,
    state_elements,
    step_elements,
    sums_outer_products,
    walked,
    work,
)
from jaxfold._schedule.pieces import PARTIAL_ELEMENTS, can_split, crowds, pieces_near, splits_near
from jaxfold._schedule.planned import Planned

_LARGE_STATE = 2**12  # Elements. Such a state fills the vectors by itself.
_SHORTEST_PIECE, _SHORTEST_SERIAL_PIECE = 128, 256  # Steps that repay a piece's start and its merge.
_SHORTEST_PRODUCT = 512
_STEPS_PER_ENTRY = 1024  # Of a list, in each piece.
_GRAIN = 64  # Pieces are multiples of this, so that their blocks are whole.
_HOT_RANGE = 2**14  # A place with more steps than this would keep one thread busy while the others wait.
_LONGEST_SUM = 4096  # A longer one in order would drift.
_RANGE_COST = 32  # In elements. Very short ranges of small elements do not repay it.
_SHORTEST_RANGE, _LIGHT_RANGE = 8, 20  # Steps that repay it in any case, and if each is one addition.
_WIDE_ROW = 48  # Elements. Adding fewer to a table costs less than the branch that ends a range.
_VECTOR_STEPS = 16  # Fewer leave a block's vectors partly empty.
_FEW_UPDATES = 16  # With more, computing all of them for each visit costs what vectors gain.
_VECTOR_POINTS, _VECTOR_STATE = 64, 16  # So many points, each with so few places, are best updated side by side.
_BLOCK_SCATTERS, _WIDE_TABLES = Strategy("block_scatters"), Strategy("wide_tables")
_GUARDED_PLACES = 6  # So few may each go through all the steps.


def strategies(loop: Planned, host: Host) -> Iterator[Strategy]:
    if loop.chunk is not None:
        yield from [_WIDE_TABLES] * _may_widen(loop)
        yield KERNEL  # With a key, each piece's tables are in its thread's own scratch.
    elif loop.key:
        options = list(_keyed(loop, host))
        yield from (strategy for strategy, is_favoured in options if is_favoured)
        yield from _walks(loop, host)
        yield from (strategy for strategy, _ in options)
    elif found := traffic(loop):
        yield from _adding(loop, found)
    else:
        piece = _piece(loop, host) if can_split(loop) else None
        yield from [Strategy("split", piece)] if piece and piece < loop.length else []
        yield KERNEL
        yield from splits_near(loop, piece or -(-loop.length // ENOUGH_TASKS))


def _piece(loop: Planned, host: Host) -> int | None:
    """How many steps each piece gets, if the grid has too few points for the threads and the lanes."""
    points, width, state = math.prod(loop.grid), width_for(loop, host), state_elements(loop)
    if work(loop) < PARALLEL_WORK // 4:
        return None
    if state >= LONG_LIST and keeps_lists(loop):
        return _list_piece(loop, width)
    if loop.share and (terms := _product_piece(loop, host)):
        return terms
    if state >= _LARGE_STATE and not is_scan(loop):
        pieces = min(-(-ENOUGH_TASKS // points), max(2, PARTIAL_ELEMENTS // (points * state)))
        return max(-(-loop.length // pieces), -(-_GRAIN // nested_steps(loop.part("step"))))
    if loop.state_avals and loop.stacked_dims and not is_scan(loop) and step_elements(loop) >= width:
        # Its rows fill the vectors, so each task needs just one piece.
        return None if points >= ENOUGH_TASKS else min(-(-loop.length * points // ENOUGH_TASKS), _LONGEST_SUM)
    # Without whole blocks or arrays to fill the vectors, the points must.
    needs_lanes = not loop.share and bool(loop.state_avals) and step_elements(loop) < width
    tile = 2 * width if needs_lanes or has_dot(loop) else 1
    if (contiguous := contiguous_axis(loop)) is not None:
        tile = min(lane_tile(loop, contiguous, host), loop.grid[contiguous])
    if is_scan(loop) and (points >= width or not needs_lanes):
        return None  # A second pass over the elements costs more than threads gain.
    if points >= ENOUGH_TASKS * tile:
        return None
    pieces = -(-2 * ENOUGH_TASKS * max(tile, 2 * width * needs_lanes) // points)
    shortest = _SHORTEST_SERIAL_PIECE if needs_lanes else PARALLEL_WORK // 16 // (tile * step_elements(loop))
    return -(-max(-(-loop.length // pieces), shortest, _SHORTEST_PIECE) // _GRAIN) * _GRAIN


def _list_piece(loop: Planned, width: int) -> int | None:
    """Each piece must first fill a list of its own, which counts for less beside wide dots. Points share those."""
    tiles, vectors = math.prod(loop.grid), 1
    if has_dot(loop):
        tiles, vectors = -(-tiles // (2 * width)), -(-max([1, *(row.view.size for row in walked(loop))]) // width)
    piece = max(-(-loop.length * tiles // ENOUGH_TASKS), _STEPS_PER_ENTRY * state_elements(loop) // vectors)
    return None if tiles >= ENOUGH_TASKS // 2 else piece


def _product_piece(loop: Planned, host: Host) -> int | None:
    """For a matrix product of few tiles. Smaller tiles would each read the other factor again."""
    if (tiles := product_tiles(loop, host)) is None or tiles > ENOUGH_TASKS // 2:
        return None
    terms = max(-(-loop.length // -(-ENOUGH_TASKS // tiles)), _SHORTEST_PRODUCT)
    return -(-terms // _GRAIN) * _GRAIN if 2 * terms <= loop.length else None


def _adding(loop: Planned, step: Traffic) -> Iterator[Strategy]:
    """A scatter fills vectors with the keys of a block of steps. The step as it is written has only its own."""
    points, touched = math.prod(loop.grid), loop.length * step.touched
    is_long = loop.length >= _VECTOR_STEPS and points * touched >= PARALLEL_WORK
    fills_vectors = points >= _VECTOR_POINTS and state_elements(loop) <= _VECTOR_STATE
    pieces = min(-(-ENOUGH_TASKS // points), touched // state_elements(loop))
    gains = is_long and not fills_vectors and (step.updates <= _FEW_UPDATES or pieces < 2)
    yield from [_BLOCK_SCATTERS] * (step.can_scatter and (step.is_wasteful or gains))
    yield from private_states(loop, pieces) if pieces > 1 and points * touched >= PARALLEL_WORK else ()
    yield KERNEL
    yield from [_BLOCK_SCATTERS, SCATTERS] * step.can_scatter
    yield from private_states(loop, ENOUGH_TASKS)


def _keyed(loop: Planned, host: Host) -> Iterator[tuple[Strategy, bool]]:
    """The strategies that need more than a key, each with whether the model favours it over a plain walk."""
    places, piece = loop.places, max(-(-loop.length // ENOUGH_TASKS), _VECTOR_STEPS if loop.repeats else 1)
    is_parallel = work(loop) >= PARALLEL_WORK and piece > 1
    row, width = loop.walkers * step_elements(loop), width_for(loop, host)
    fills_a_vector = places <= _GUARDED_PLACES and places * row <= width
    is_narrow = places == 1 or bool(loop.share and fills_a_vector and not loop.sorted)
    if not (loop.stacked_dims or loop.repeats) and (is_narrow or places <= min(loop.length, host.vector_bytes)):
        yield Strategy("guard"), is_narrow
    if has_ranges(loop):
        is_light = row < _WIDE_ROW and (_may_widen(loop) or step_operations(loop))
        is_long = loop.length >= (_LIGHT_RANGE if is_light else min(_RANGE_COST / row, _SHORTEST_RANGE)) * places
        cut = _HOT_RANGE if loop.length >= 4 * _HOT_RANGE else None
        yield from [(Strategy("ranges", cut), is_long)] * (is_long or places <= loop.length)
    if loop.unique or not loop.state_avals:
        yield from ((Strategy("shared_tables", n), is_parallel and n == piece) for n in pieces_near(loop, piece))
    if is_parallel and not sums_outer_products(loop):  # The rows and columns of those give tasks enough.
        yield from ((Strategy("split", length), True) for length in _crowded_pieces(loop, piece, host))
    if places <= loop.length * loop.visits:
        yield from ((strategy, False) for strategy in splits_near(loop, 2 * piece))


def _crowded_pieces(loop: Planned, piece: int, host: Host) -> Iterator[int]:
    """A visit that fills no vector costs more than merging a place does, so fewer and emptier pieces still pay."""
    if crowds(loop, piece):
        yield piece
    elif can_split(loop) and not loop.sorted and step_elements(loop) * loop.walkers < width_for(loop, host):
        fits = math.prod(loop.grid) * state_elements(loop) * 4 <= host.l2_bytes
        lengths = (-(-loop.length // count) for count in (ENOUGH_TASKS, 4, 2))
        yield from (length for length in lengths if fits and length >= 4 * loop.places)


def _walks(loop: Planned, host: Host) -> Iterator[Strategy]:
    """Tables that the caller does not supply are best kept in the cache of the task that owns them."""
    if not (loop.stacked_dims or loop.covers or is_in_place(loop)):
        local = without_dead_state(loop.without_combine()).pruned()
        if tables_fit(local, host):
            yield from [_WIDE_TABLES] * _may_widen(loop)
            yield Strategy("local_tables")
    yield Strategy("tables")


def _may_widen(loop: Planned) -> bool:
    """Plain sums need not, and sums of float64 cannot."""
    are_narrow = all(aval.dtype == "float32" or aval.dtype.kind in "iu" for aval in loop.state_avals)
    return bool(loop.key) and are_narrow and not loop.repeats and sums_shares(loop) and not step_operations(loop)
