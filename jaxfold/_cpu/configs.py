"""The model of tiles and blocks for CPUs. No size that affects rounding depends on the number of threads."""

import functools
import itertools
import math
import os
from collections.abc import Sequence

from jaxfold._config.schedule import Config
from jaxfold._cpu.axes import (
    SMALL_VIEW,
    contiguous_axis,
    crossing_axis,
    folds_shared_rows,
    free_axes,
    lane_options,
    width_for,
)
from jaxfold._cpu.toolchain import Host
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import is_matrix_product
from jaxfold._loop.blocks import has_windows, nested_steps, pivots
from jaxfold._loop.dims import mapped
from jaxfold._loop.inline import equations
from jaxfold._loop.reach import varying_leaves
from jaxfold._schedule.features import (
    has_dot,
    is_shared,
    may_keep_state,
    read_by_step,
    state_elements,
    step_elements,
    streamed,
    stride_along,
    walked,
    work,
)
from jaxfold._schedule.planned import Planned, inner_loops
from jaxfold._schedule.space import Space, at_most

ENOUGH_TASKS = 8
PARALLEL_WORK = 2**16  # Fewer elements are not worth a second thread.
_LONG_RUN = 4096  # Bytes that a stream should read in one piece.
_LOCAL_TABLES = 2**23  # Bytes. A thread keeps this much scratch memory from call to call.
_MOST_TILE_ELEMENTS = 2**18  # In one step of a tile. Far more than a cache holds.

_KEYED_BLOCK = 8192  # Even a small share of the steps should make a list long enough to prefetch along.
_REPEATED_BLOCK = 1024  # Its elements, keys and terms stay in the nearest cache.
_PRODUCT_BLOCK = 64  # Enough for a contraction to keep its sums in registers.
_SHORTEST_BLOCK = 8
_MERGED_BLOCK = 16  # The least where merging a block into the state is dear.
_LANE_BLOCK = 128  # Sums that run down the lanes stay accurate, and streams few, only in blocks this short.
_SCALAR_BLOCK = 1024  # The lanes share out a block of scalars, so it may be longer.

_PRODUCT_VECTORS, _PRODUCT_ROWS, _FEWEST_ROWS = 8, 128, 8  # The tile of a product of two grid axes.
_SHARING_POINTS = 4  # So many that share each load are worth having fewer tasks.
_POINTS_WITHOUT_LANES = 16
_NARROW_ROWS = 64
_SHORT_ROW = 96  # Elements. Going through several longer ones at once confuses the prefetcher.
_LONG_STEP, _LARGE_STATE, _SMALL_STATE = 100, 32, 3  # Operations and elements, at which fewer vectors fit in registers.
_SHARED_STEP_POINTS = 64
_GUARDED_STATE = 16  # Elements. Updating fewer is so cheap that a wider tile wins.
# Short runs defeat the hardware's prefetcher. For up to so many tasks, a stream may be cut to so many vectors.
_STREAM_CUTS = ((ENOUGH_TASKS, 128), (4, 32), (2, 8))
_OWNERS_RANGE = 8  # Each owner of places reads all the keys, so a config has at most this many times the model's.


def threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def space(loop: Planned, host: Host) -> Space:
    """The shortlist has a config for each promising lane axis."""
    modelled, free = functools.partial(_config, loop, host), free_axes(loop)
    shortlist = [modelled(_tile(loop, lane, host), lane) for lane in lane_options(loop, width_for(loop, host))]

    def sizes(axis: int) -> range:
        extent = loop.grid[axis]
        if axis == _owned_axis(loop):
            return range(-(-shortlist[0].tile[axis] // _OWNERS_RANGE), extent + 1)
        return range(extent if axis in loop.keyed else 1, (extent if axis in (*free, *loop.keyed) else 1) + 1)

    return Space(
        loop,
        shortlist,
        modelled,
        tiles=list(map(sizes, range(len(loop.grid)))),
        most_points=max(1, _MOST_TILE_ELEMENTS // step_elements(loop)),
        lanes=[None, *(axis for axis in free if loop.grid[axis] > 1)],
        stagings=("strided", "none"),
    )


def _config(loop: Planned, host: Host, tile: tuple[int, ...], lane: int | None) -> Config:
    points = loop.tile_points(tile)
    block = max(1, min(_block(loop, points, lane, host), loop.most_steps))
    inner = inner_loops(loop, points, block, lambda inner, around: _block(inner, around, None, host))
    return Config(tile, lane, block, tuple(each.block for each in inner.values()), "strided")


def _block(loop: Planned, around: int, lane: int | None, host: Host) -> int:
    """A power of two, for steps that are each taken at `around` points. A block should stay in the cache."""
    if loop.key:
        return _REPEATED_BLOCK if loop.repeats else _KEYED_BLOCK
    if lane is None and not loop.combine and _multiplies_matrices(loop):
        return 1
    elements, widest = step_elements(loop), max([1, *(array.view.size for array in walked(loop))])
    if has_dot(loop):
        if not loop.combine or nested_steps(loop.part("step")) > 1:  # Each step stores arrays of its own.
            elements *= 4 * around
        elif loop.share:  # The state is updated once for the whole block.
            elements = widest
        return at_most(min(_PRODUCT_BLOCK, host.l2_bytes // 16 // max(around, elements)))
    if crossing_axis(loop, lane) is not None or folds_shared_rows(loop, lane):
        return _PRODUCT_BLOCK
    # Rows that are transposed on the way in and out are streams only if each turn takes a long run of them.
    is_transposed = loop.stacked_dims and lane is not None and contiguous_axis(loop) != lane
    room = host.l2_bytes // 16 if is_transposed else host.l1_bytes // 8
    least = 1 if elements > _LONG_RUN else _MERGED_BLOCK if loop.share and pivots(loop) else _SHORTEST_BLOCK
    most = _SCALAR_BLOCK if around * elements == 1 else _LANE_BLOCK
    return at_most(min(max(room // (around * widest), least), most))


def _multiplies_matrices(loop: Planned) -> bool:
    """Whether one step at one point fills the vectors and the nearest cache by itself."""
    dots = (eqn for eqn in loop.part("step").jaxpr.eqns if eqn.primitive.name == "dot_general")
    return any(is_matrix_product([aval_of(atom).shape for atom in dot.invars], dot.params) for dot in dots)


def lane_tile(loop: Planned, lane: int, host: Host) -> int:
    """How many points of the lane axis one task would best take, were there enough tasks."""
    width, state = width_for(loop, host), state_elements(loop)
    if has_dot(loop):
        # A second panel of registers finds the block in the cache, where the first has to wait for it.
        # But a tile walks all its points' windows, so a wider one wastes more.
        panels = 6 if host.registers < 32 else 8 if loop.share and not has_windows(loop, [lane]) else 4
        sizes = (array.view.size for array in streamed(loop) if loop.length > 1 or array.dims[lane] is not None)
        elements = max([1, *sizes, *(aval.size for aval in loop.state_avals)])
        vectors = min(panels, host.l2_bytes // 4 // host.vector_bytes // elements)
    elif lane == contiguous_axis(loop):
        vectors = min(2 * _LONG_RUN, host.l1_bytes // 2 // max(state, 1)) // host.vector_bytes
    elif folds_shared_rows(loop, lane):
        vectors = 4
    elif state >= _GUARDED_STATE and may_keep_state(loop):
        vectors = 1  # The update is skipped only if no point of the tile needs it.
    else:
        operations = sum(1 for _ in equations(loop.part("step").jaxpr))
        streams = any(mapped([array.dims[lane]]) for array in walked(loop))
        vectors = 1 if operations > _LONG_STEP or state > _LARGE_STATE else 2 if streams or state > _SMALL_STATE else 4
        own = varying_leaves(loop, [n for n, operand in enumerate(loop.operands) if operand.dims[lane] is not None])
        if not loop.chunk and 2 * sum(aval.size for aval in itertools.compress(loop.state_avals, own)) < state:
            vectors = _SHARED_STEP_POINTS // width  # Most of a step is the same for all lanes, and is done once.
    return max(1, vectors) * width


def product_tiles(loop: Planned, host: Host) -> int | None:
    """How many full tiles the grid makes, if it is a matrix product's."""
    lane, width = contiguous_axis(loop), width_for(loop, host)
    if lane is None or (crossing := crossing_axis(loop, lane)) is None:
        return None
    return loop.tasks(_product_tile(loop, lane, crossing, width))


def _product_tile(loop: Planned, lane: int, crossing: int, width: int) -> list[int]:
    sides = {axis: loop.grid[axis] for axis in loop.keyed} | {lane: _PRODUCT_VECTORS * width, crossing: _PRODUCT_ROWS}
    return [min(extent, sides.get(axis, 1)) for axis, extent in enumerate(loop.grid)]


def _tile(loop: Planned, lane: int | None, host: Host) -> tuple[int, ...]:
    """The best tile, made smaller until there are enough tasks."""
    tile = [extent if axis in loop.keyed else 1 for axis, extent in enumerate(loop.grid)]
    width, crossing = width_for(loop, host), crossing_axis(loop, lane)
    wanted = 1 if loop.key or work(loop) < PARALLEL_WORK else ENOUGH_TASKS
    if lane is not None and crossing is not None:
        tile = _product_tile(loop, lane, crossing, width)
        while loop.tasks(tile) < wanted and tile[crossing] > _FEWEST_ROWS:
            tile[crossing] = -(-tile[crossing] // 2)
    elif lane is not None:
        tile[lane] = min(lane_tile(loop, lane, host), loop.grid[lane])
        is_stream = lane == contiguous_axis(loop) and not has_dot(loop)
        for enough, least in _STREAM_CUTS if is_stream else [(wanted, 1)]:
            while loop.tasks(tile) < min(enough, wanted) and tile[lane] >= 2 * least * width:
                tile[lane] = -(-tile[lane] // (2 * width)) * width
    for axis in sorted((a for a in free_axes(loop) if a not in (lane, crossing)), key=lambda a: loop.grid[a]):
        tile[axis], shares = _beside_lanes(loop, axis, lane, host)
        few_tasks = min(wanted, 2, loop.grid[axis] // _SHARING_POINTS)
        while tile[axis] > 1 and loop.tasks(tile) < (few_tasks if shares and tile[axis] <= _SHARING_POINTS else wanted):
            tile[axis] = -(-tile[axis] // 2)
    if (owned := _owned_axis(loop)) is not None:
        tile[owned] = -(-loop.grid[owned] // _owners(loop, tile, lane, host))
    return tuple(tile)


def _beside_lanes(loop: Planned, axis: int, lane: int | None, host: Host) -> tuple[int, bool]:
    """How many points of another axis join the tile, and whether they share what the steps read.

    They join if they share it, or if it lies between two steps in memory.
    """
    if loop.chunk and axis == len(loop.grid) - 1:  # Pieces share no steps, and uneven ones would mask every load.
        return 1, False
    through = streamed(loop)
    large = [operand for operand in read_by_step(loop) if operand.view.size >= SMALL_VIEW and has_dot(loop)]
    shares = is_shared([*large, *(array for array in through if 4 * array.view.size >= step_elements(loop))], axis)
    if lane is not None and not loop.key and not has_dot(loop) and (rows := _narrow_rows(loop, axis, lane, host)):
        return min(loop.grid[axis], rows), shares
    along = -1 if loop.length > 1 else lane or 0
    between = any(0 < stride_along(array, axis) < stride_along(array, along) for array in through)
    size = min(loop.grid[axis], _POINTS_WITHOUT_LANES if lane is None else _SHARING_POINTS)
    # One short row would leave the core waiting for each of its reductions in turn.
    is_short = bool(loop.share) and not loop.key and not loop.ragged and loop.length * step_elements(loop) <= _SHORT_ROW
    joins = (
        (between or shares or is_short) if lane is None else size == loop.grid[axis] and (shares or not has_dot(loop))
    )
    return size if joins and state_elements(loop) <= host.l2_bytes // 32 else 1, shares


def _narrow_rows(loop: Planned, axis: int, lane: int, host: Host) -> int:
    """A tile takes narrow rows whole, so that it uses all of each cache line. Without steps it takes many of them."""
    contiguous, width = contiguous_axis(loop), width_for(loop, host)
    if contiguous is None or loop.grid[contiguous] * step_elements(loop) >= width or loop.ragged:
        return 0
    if lane != contiguous:
        return width * (axis == contiguous)
    is_next = any(stride_along(array, axis) == loop.grid[lane] for array in streamed(loop))
    return _NARROW_ROWS * (is_next and loop.length <= 1)


def _owned_axis(loop: Planned) -> int | None:
    """The keyed axis whose places the tasks may share out."""
    can_share = loop.keyed and not loop.stacked_dims and loop.chunk is None
    return max(loop.keyed, key=lambda axis: loop.grid[axis]) if can_share else None


def _owners(loop: Planned, tile: Sequence[int], lane: int | None, host: Host) -> int:
    """How many tasks share out the places. Each one's local tables should fit the cache."""
    spare = max(1, ENOUGH_TASKS // loop.tasks(tile)) if work(loop) >= PARALLEL_WORK else 1
    if loop.in_place:  # Owners then change only which steps a task skips, so their number may follow the threads.
        return min(spare, max(1, threads() // loop.tasks(tile)))
    size = _table_bytes(loop, tile, lane, host)
    if loop.sorted:
        return max(spare, size // (2 * host.l1_bytes))
    # Each owner reads all the keys, which must stay a small part of the work.
    most = 4 * (1 + size // loop.places // 32) + size // (8 * loop.length)
    least = at_most(min(spare, most // 2))
    return least * max(1, min(-(-size // host.l2_bytes), most) // least)


def _table_bytes(loop: Planned, tile: Sequence[int], lane: int | None, host: Host) -> int:
    """Of the local tables of one tile."""
    padding = host.vector_bytes // 4
    places = math.prod(-(-size // padding) * padding if axis == lane else size for axis, size in enumerate(tile))
    return places * sum(aval.size * aval.dtype.itemsize for aval in loop.state_avals) * (1 + loop.widened)


def tables_fit(loop: Planned, host: Host) -> bool:
    """Whether a loop with a key can keep its tables local."""
    lanes = lane_options(loop, width_for(loop, host))
    return all(_table_bytes(loop, _tile(loop, lane, host), lane, host) <= _LOCAL_TABLES for lane in lanes)
