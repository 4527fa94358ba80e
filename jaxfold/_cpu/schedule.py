"""Tile sizes for CPUs. None that affects rounding depends on the number of threads."""

import dataclasses
import itertools
import math
import os
from collections.abc import Sequence

from jaxfold._cpu.costs import Machine
from jaxfold._cpu.toolchain import Host
from jaxfold._cpu.traits import (
    SMALL_VIEW,
    arrays,
    contiguous_axis,
    crossing_axis,
    folds_shared_rows,
    free_axes,
    has_dot,
    state_elements,
    step_elements,
    streamed,
    stride_along,
    walked,
)
from jaxfold._ir.algebra import stride
from jaxfold._ir.nodes import Axis, Kernel, Load, points
from jaxfold._loop.blocks import nested_steps, pivots, varying_leaves
from jaxfold._loop.dims import mapped
from jaxfold._loop.inline import equations
from jaxfold._loop.spec import Loop
from jaxfold._schedule.target import Limits

ENOUGH_TASKS = 8
PARALLEL_WORK = 2**16  # Fewer elements are not worth a second thread.
LARGE_STATE = 2**12  # Elements.
_LONG_RUN = 4096  # Bytes that a stream should read in one piece.
_LOCAL_TABLES = 2**23  # Bytes. A thread keeps this much scratch memory from call to call.


def threads() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def machine_for(kernel: Kernel, host: Host) -> Machine:
    doubles = any(buffer.dtype == "float64" and buffer.size > 1 for buffer in kernel.buffers)
    return Machine(host.vector_bytes // (8 if doubles else 4), host.registers)


@dataclasses.dataclass(frozen=True)
class Schedule:
    tile: Sequence[int]
    lane: int | None
    loop: Loop
    limits: Limits
    host: Host

    def block(self, loop: Loop, outer: Sequence[Axis]) -> int:
        if loop.key:
            return 8192  # Even a small share of the steps should make a list long enough to prefetch along.
        around, elements = points(outer), step_elements(loop)
        widest = max([1, *(array.view.size for array in walked(loop))])
        lane = self.lane if loop is self.loop else None  # A nested loop numbers its own axes.
        if not has_dot(loop) and (crossing_axis(loop, lane) is not None or folds_shared_rows(loop, lane)):
            return 64  # Enough for a contraction to keep its sums in registers.
        if has_dot(loop):
            if not loop.combine or nested_steps(loop.part("step")) > 1:  # Each step stores arrays of its own.
                elements *= 4 * around
            elif loop.share:  # The state is updated once for the whole block.
                elements = widest
            return _power_of_two(min(64, self.host.l2_bytes // 16 // max(around, elements)))
        # Rows that are transposed on the way in and out are streams only if each turn takes a long run of them.
        is_transposed = loop.stacked_dims and lane is not None and contiguous_axis(loop) != lane
        room = self.host.l2_bytes // 16 if is_transposed else self.host.l1_bytes // 8
        steps = room // (around * widest)
        steps = max(steps, 16) if loop.share and pivots(loop) and elements <= _LONG_RUN else steps  # A merge is dear.
        # Sums that run down the lanes stay accurate, and streams few, only in short blocks.
        return _power_of_two(
            min(max(steps, 8 if elements <= _LONG_RUN else 1), 1024 if around * elements == 1 else 128)
        )

    def stages(self, access: Load, outer: Sequence[Axis], lane: Axis | None, in_step: bool) -> bool:
        view = points(axis for axis in access.axes if axis not in outer)
        if lane in access.axes and lane is not None:
            has_rows = len(access.axes) > 1 and view <= SMALL_VIEW
            return stride(access.buffer, access.index, lane) != 1 and (in_step or has_rows)
        # Rows that lie far apart fall into few cache sets, so those that many lanes share are packed.
        spans = [stride(access.buffer, access.index, axis) or 0 for axis in access.axes]
        shared = points(axis for axis in outer if axis not in access.axes) >= self.host.vector_bytes
        return in_step and shared and view >= 16 and max(spans) > max(view, 128)


def _power_of_two(most: int) -> int:
    return 1 << max(most, 1).bit_length() - 1


def lane_options(loop: Loop, width: int) -> list[int | None]:
    """The axes worth trying in lanes: the contiguous one, a long one that shares its steps' operands, and none."""

    def promise(axis: int) -> tuple[int, bool, int]:
        shares = any(array.dims[axis] is None for array in walked(loop))
        return min(loop.grid[axis], 2 * width), shares, loop.grid[axis]

    contiguous = contiguous_axis(loop)
    # Any other axis would use a part of each cache line, which counting instructions does not show.
    if contiguous is not None and loop.grid[contiguous] >= width and not has_dot(loop):
        return [contiguous]
    longest = max((axis for axis in free_axes(loop) if loop.grid[axis] > 1), key=promise, default=None)
    return list(dict.fromkeys([contiguous, longest, None]))


def width_for(loop: Loop, host: Host) -> int:
    doubles = any(array.value.dtype.name in ("float64", "complex128") for array in arrays(loop) if array.value.size > 1)
    return host.vector_bytes // (8 if doubles else 4)


def lane_tile(loop: Loop, lane: int, host: Host) -> int:
    """How many points of the lane axis one task would best take, were there enough tasks."""
    width, state = width_for(loop, host), state_elements(loop)
    size = host.vector_bytes // width
    if has_dot(loop):
        # A second panel of registers finds the block in the cache, where the first has to wait for it.
        most = 6 if host.registers < 32 else 8 if loop.share else 4
        vectors = min(most, host.l2_bytes // 4 // host.vector_bytes // step_elements(loop))
    elif lane == contiguous_axis(loop):
        vectors = min(2 * _LONG_RUN, host.l1_bytes // 2 // max(state, 1)) // (size * width)
    elif folds_shared_rows(loop, lane):
        vectors = 4
    else:
        operations = sum(1 for _ in equations(loop.part("step").jaxpr))
        streams = any(mapped([array.dims[lane]]) for array in walked(loop))
        vectors = 1 if operations > 100 or state > 32 else 2 if streams or state > 3 else 4
        own = varying_leaves(loop, [n for n, operand in enumerate(loop.operands) if operand.dims[lane] is not None])
        if 2 * sum(aval.size for aval in itertools.compress(loop.state_avals, own)) < state:
            vectors = 64 // width  # Most of a step is the same for all the lanes, and is done once for the tile.
    return max(1, vectors) * width


def _table_bytes(loop: Loop, tile: Sequence[int], lane: int | None, host: Host) -> int:
    """Of the local tables of one tile."""
    padding = host.vector_bytes // 4
    places = math.prod(-(-size // padding) * padding if axis == lane else size for axis, size in enumerate(tile))
    return places * sum(aval.size * aval.dtype.itemsize for aval in loop.state_avals)


def _local_owners(loop: Loop, size: int, host: Host, most_threads: int) -> int:
    """How many tasks share out the places, if local tables take `size` bytes in all. Each part should fit the cache."""
    places = math.prod(loop.grid[axis] for axis in loop.keyed)
    if loop.sorted:
        return max(most_threads, size // (2 * host.l1_bytes))
    # Each owner reads all the keys, which must stay a small part of the work.
    most = 4 * (1 + size // places // 32) + size // (8 * loop.length)
    least = _power_of_two(min(most_threads, most // 2))
    return least * max(1, min(-(-size // host.l2_bytes), most) // least)


def tables_fit(loop: Loop, host: Host) -> bool:
    """Whether a loop with a key can keep its tables local."""
    lanes = lane_options(loop, width_for(loop, host))
    return all(_table_bytes(loop, schedule_for(loop, lane, host).tile, lane, host) <= _LOCAL_TABLES for lane in lanes)


def schedule_for(loop: Loop, lane: int | None, host: Host) -> Schedule:
    width, tile = width_for(loop, host), [1] * len(loop.grid)
    free, crossing = free_axes(loop), crossing_axis(loop, lane)

    def tasks() -> int:
        return math.prod(-(-loop.grid[axis] // tile[axis]) for axis in range(len(tile)) if axis not in loop.keyed)

    work = math.prod(n for axis, n in enumerate(loop.grid) if axis not in loop.keyed) * step_elements(loop)
    work *= max(1, loop.chunk or loop.length)
    wanted = 1 if loop.key or work < PARALLEL_WORK else ENOUGH_TASKS
    if lane is not None and crossing is not None:
        tile[lane], tile[crossing] = min(loop.grid[lane], 8 * width), min(loop.grid[crossing], 128)
        while tasks() < wanted and tile[crossing] > 8:
            tile[crossing] = -(-tile[crossing] // 2)
    elif lane is not None:
        tile[lane] = min(lane_tile(loop, lane, host), loop.grid[lane])
        # Short runs defeat the hardware's prefetcher, so a stream is halved only for the first few tasks.
        is_stream = lane == contiguous_axis(loop) and not has_dot(loop)
        for enough, least in [(wanted, 128), (min(wanted, 4), 32), (min(wanted, 2), 8)] if is_stream else [(wanted, 1)]:
            while tasks() < enough and tile[lane] >= 2 * least * width:
                tile[lane] = -(-tile[lane] // (2 * width)) * width
    # Short axes join the tile if their points share what the steps read, or if that lies between two steps in memory.
    for axis in sorted((axis for axis in free if axis not in (lane, crossing)), key=lambda axis: loop.grid[axis]):
        through = streamed(loop)
        large = [loop.operands[n] for n in loop.part("step").uses if loop.operands[n].view.size >= SMALL_VIEW]
        sizeable = [array for array in through if 4 * array.view.size >= step_elements(loop)]
        shares = any(array.dims[axis] is None for array in (*sizeable, *large * has_dot(loop)))
        between = any(
            0 < stride_along(array, axis) < stride_along(array, -1 if loop.length > 1 else lane or 0)
            for array in through
        )
        size = min(loop.grid[axis], 16 if lane is None else 4)
        if (between or shares) if lane is None else size == loop.grid[axis] and (shares or not has_dot(loop)):
            tile[axis] = size = 1 if state_elements(loop) > host.l2_bytes // 32 else size
            # Four points that share each load are worth having fewer tasks.
            while size > 1 and tasks() < (wanted if size > 4 or not shares else min(wanted, 2, loop.grid[axis] // 4)):
                tile[axis] = size = -(-size // 2)
    for axis in loop.keyed:
        tile[axis] = loop.grid[axis]
    if loop.keyed and not loop.stacked_dims and loop.chunk is None:
        spare = max(1, ENOUGH_TASKS // tasks()) if work >= PARALLEL_WORK else 1
        if loop.in_place:  # Owners then change only which steps a task skips, so their number may follow the threads.
            owners = min(spare, max(1, threads() // tasks()))
        else:
            owners = _local_owners(loop, _table_bytes(loop, tile, lane, host), host, spare)
        longest = max(loop.keyed, key=lambda axis: loop.grid[axis])
        tile[longest] = -(-loop.grid[longest] // owners)
    limits = Limits(
        unroll=16,
        keep_bytes=8 * host.l2_bytes,
        specialise=True,
        lists=True,
        keep_reduced_bytes=2**30,
        padding=host.vector_bytes // 4,
    )
    return Schedule(tile, lane, loop, limits, host)
