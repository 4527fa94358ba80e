"""The candidates for a kernel's tiles and blocks on GPUs. `bounds.py` judges them once they are compiled."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxfold._config.schedule import Config
from jaxfold._cuda.layout import WARP
from jaxfold._cuda.products import FRAGMENT, LEAST_EXTENT
from jaxfold._cuda.profile import Profile, profile, step_bytes, step_distance
from jaxfold._cuda.rows import STAGED_ELEMENTS, STAGED_ROW
from jaxfold._cuda.strips import LONGEST
from jaxfold._loop.blocks import pivots
from jaxfold._loop.inline import equations
from jaxfold._schedule.features import has_rounded_dot, may_keep_state, read_by_step, state_elements, walked
from jaxfold._schedule.planned import Planned, inner_loops
from jaxfold._schedule.space import Space, at_least, at_most

THREADS = 128
_TILE_ELEMENTS = 32 * THREADS  # Enough loads in flight to hide the latency of memory.
_PRODUCT_TILE = 64
_ONE_WAVE = 0.45  # Of the tasks that are enough, which are two for each multiprocessor.
# Rows, threads and steps. The best gives each warp 32 rows, so that two blocks can take turns on a multiprocessor.
_PRODUCT_SHAPES = [(128, 128, 128), (128, 128, 64)]
_PRODUCT_SHAPES += [(rows, 2 * rows, steps) for rows in (128, 64) for steps in (128, 64, 32)]
_HELD_WORDS = 196, 136  # Of sums and products in each thread, if its warp has 16 rows, and 32.
_PRODUCT_REGISTERS = 224
SECTOR_ELEMENTS = 8
_LONGEST_RUN, _RUN_BYTES = 32, 256
_MOST_THREADS = 512
_ROW_SHARE, _FEATURE_SHARE = 40, 20  # The most elements for each thread, while there are threads to add.
_LONGEST_ROW = 2**15  # Elements that one block's registers hold.
_BIN_BYTES = 76 << 10  # The rest of the shared memory stages the steps.
_PAIRED_POINTS, _PAIRED_BLOCK = 4, 256
_SHORT_WALK = 32  # With fewer steps of scalars, each thread takes several points.


class _Retreat(NamedTuple):
    """A config that takes fewer registers and less shared memory than the best one."""

    fewer_points: int  # Divides the tile.
    fewer_steps: int  # Divides the block.
    registers: int  # The rest of a thread's 255 are left for temporaries.


_RETREATS = (
    _Retreat(fewer_points=1, fewer_steps=1, registers=176),
    _Retreat(fewer_points=1, fewer_steps=2, registers=176),
    _Retreat(fewer_points=1, fewer_steps=2, registers=144),
    _Retreat(fewer_points=2, fewer_steps=2, registers=144),
    _Retreat(fewer_points=2, fewer_steps=4, registers=96),
    _Retreat(fewer_points=4, fewer_steps=8, registers=48),
)


class TileRange(NamedTuple):
    fewest: int  # Points that make an efficient tile.
    best: int


def space(loop: Planned, enough_tasks: int) -> Space:
    """The shortlist has the best config, the same with a deeper pipeline, and then its retreats."""
    shape = profile(loop)
    return Space(
        loop,
        list(dict.fromkeys([*_for_tensor_cores(loop, shape, enough_tasks), *_shortlist(loop, shape, enough_tasks)])),
        functools.partial(_config, loop, shape, _RETREATS[0]),
        tiles=[range(extent if axis in loop.keyed else 1, extent + 1) for axis, extent in enumerate(loop.grid)],
        most_points=4 * tile_range(loop, shape).best ** (1 + shape.crosses),
        lanes=[None, *(axis for axis, extent in enumerate(loop.grid) if extent > 1 and axis not in loop.keyed)],
        stagings=("steps", "none"),
        threads=(WARP, 2 * WARP, THREADS, 2 * THREADS, *[_MOST_THREADS] * (shape.kind != "product")),
        registers=sorted({_PRODUCT_REGISTERS, *(retreat.registers for retreat in _RETREATS)}),
        stages=(1, 2, 3, 4),
    )


def _shortlist(loop: Planned, shape: Profile, enough_tasks: int) -> Iterator[Config]:
    if shape.kind == "runs":
        yield from _in_runs(loop, shape, enough_tasks)
        return
    fewest, size = tile_range(loop, shape)
    while size > fewest and loop.tasks(tile_of(loop, shape, size)) < enough_tasks:
        size //= 2
    # No tile of such long products fits, and small ones would only read their factors more often.
    for retreat in _RETREATS[:1] if shape.kind == "product" and shape.width > LONGEST else _RETREATS:
        tile = tile_of(loop, shape, max(size // retreat.fewer_points, 1))
        yield (config := _config(loop, shape, retreat, tile, shape.order[0] if shape.order else None))
        if retreat is _RETREATS[0] and shape.kind != "product":
            yield dataclasses.replace(config, stages=3)
            longer = min(2 * config.block, loop.most_steps)
            yield from [dataclasses.replace(config, block=longer, stages=3)] * (shape.is_serial and longer > 0)


def _for_tensor_cores(loop: Planned, shape: Profile, enough_tasks: int) -> Iterator[Config]:
    if shape.kind != "product" or shape.is_serial or not has_rounded_dot(loop):
        return
    is_long, sums_steps = shape.width > LONGEST, shape.crosses and shape.width == 1
    for rows, threads, steps in _PRODUCT_SHAPES:
        tile, is_large = tile_of(loop, shape, rows), rows > _PRODUCT_TILE
        if 2 * tile[shape.order[0]] <= rows or loop.tasks(tile) < (_ONE_WAVE if is_large else 1) * enough_tasks:
            continue
        # The sums and the products of one row. A derivative has a cotangent beside each product.
        state = rows if shape.crosses else 0 if is_long else state_elements(loop)
        words = state + (0 if shape.crosses else steps * (2 if loop.derivative and state > 1 else 1))
        if rows * words > _HELD_WORDS[rows == threads] * threads or (sums_steps and steps > _PRODUCT_TILE):
            continue
        if is_long and rows == threads > steps:  # Its rows are loaded again for each block.
            continue
        usual = _config(loop, shape, _RETREATS[0], tile, shape.order[0])
        inner = inner_loops(loop, 1, 1, lambda *_, steps=steps: steps).values()
        blocks = tuple(each.block if old > 1 else 1 for each, old in zip(inner, usual.inner_blocks))
        block = min(steps, loop.most_steps) if usual.block > 1 else 1
        stages = 3 if block > 1 and (is_long or sums_steps) else 2
        yield Config(tile, usual.lane, block, blocks, "steps", threads, _PRODUCT_REGISTERS, stages)


def _in_runs(loop: Planned, shape: Profile, enough_tasks: int) -> Iterator[Config]:
    """A warp for each point needs the fewest combines. Few points get several warps, and short ones share one."""
    runs = at_least(loop.expected_steps / run_length(loop))
    points, fewest = THREADS // max(2, min(runs, WARP)), min(2 * SECTOR_ELEMENTS, step_distance(loop) // shape.width)
    points = max(points, at_most(fewest))  # Points that lie side by side stay together, to fill sectors.
    while (
        points > max(1, fewest)
        and runs > THREADS // points
        and loop.tasks(tile_of(loop, shape, points)) < 2 * enough_tasks
    ):
        points //= 2
    best = _config(loop, shape, _RETREATS[0], tile_of(loop, shape, points), None)
    return (dataclasses.replace(best, block=max(1, best.block // fewer)) for fewer in (1, 2, 4, 16))


def run_length(loop: Planned) -> int:
    """Long runs make up for the combines between them, and must fit in registers."""
    return min(_LONGEST_RUN, at_most(_RUN_BYTES / step_bytes(loop)))


def _config(loop: Planned, shape: Profile, retreat: _Retreat, tile: tuple[int, ...], lane: int | None) -> Config:
    held = math.prod(size for axis, size in enumerate(tile) if axis not in loop.keyed)
    if shape.kind == "runs":
        block = min(at_most(THREADS / held) * run_length(loop), at_least(loop.expected_steps), loop.most_steps)
        stages = 2 if step_distance(loop) <= shape.width else 1  # A copy that transposes goes through registers.
        return Config(tile, lane, max(block, 1), (), "steps", THREADS, retreat.registers, stages)
    steps = block_of(loop, shape, held * retreat.fewer_points)
    keeps_fragments = retreat is not _RETREATS[-1] or (loop.recomputed and has_rounded_dot(loop))
    shortest = min(steps, FRAGMENT) if shape.kind == "product" and keeps_fragments else 1
    block = max(1, min(max(steps // retreat.fewer_steps, shortest), loop.most_steps))
    threads = _threads(loop, shape, held, block)

    def inner_block(inner: Planned, around: int) -> int:
        own = profile(inner)
        if shape.kind == "product" and inner.recomputed and inner.share:  # Its steps are the product's columns.
            own = dataclasses.replace(own, kind="product", crosses=shape.crosses)
        return block_of(inner, own, around)

    inner_blocks = tuple(each.block for each in inner_loops(loop, loop.tile_points(tile), block, inner_block).values())
    streams = shape.kind == "product" and held < LEAST_EXTENT  # With so few rows, a product waits for memory.
    return Config(tile, lane, block, inner_blocks, "steps", threads, retreat.registers, stages=2 + streams)


def _threads(loop: Planned, shape: Profile, points: int, block: int) -> int:
    if shape.kind == "steps":
        return max(THREADS, min(at_least(points * block * shape.width / _ROW_SHARE), _MOST_THREADS))
    if shape.kind == "features" and shape.is_serial and shape.width > THREADS and _has_weights(loop, shape):
        return 2 * THREADS  # Its blocks are few, and each step waits for the weights.
    if shape.kind == "features" and shape.width > _FEATURE_SHARE * THREADS:
        return min(at_least(shape.width / _FEATURE_SHARE), _MOST_THREADS)
    if _seldom_changes(loop, shape):
        return WARP
    if shape.is_serial and shape.kind != "product":  # Spare warps would only repeat the work of the first.
        return max(WARP, min(at_least(points * shape.width if shape.kind == "features" else points), THREADS))
    # Each element that all points read is loaded once for several of them.
    return max(WARP, min(at_least(points / _PAIRED_POINTS), THREADS)) if is_all_pairs(loop, shape) else THREADS


def is_all_pairs(loop: Planned, shape: Profile) -> bool:
    if shape.kind != "points" or not shape.shares_steps or loop.share is None or loop.walkers < THREADS:
        return False
    return all(array.dims[shape.order[0]] is None for array in walked(loop))


def _has_weights(loop: Planned, shape: Profile) -> bool:
    return any(operand.view.size > WARP * shape.width for operand in read_by_step(loop))


def _seldom_changes(loop: Planned, shape: Profile) -> bool:
    return shape.kind == "points" and shape.is_serial and shape.shares_steps and may_keep_state(loop)


def binning_threads(loop: Planned) -> int:
    """How many threads can each have a table of all the places, with their flags, in one block's shared memory."""
    table = loop.places * ((loop.chunk is None) + sum(aval.size * aval.dtype.itemsize for aval in loop.state_avals))
    return min(_MOST_THREADS, at_most(_BIN_BYTES / max(table, 1)))


def _is_reread(loop: Planned) -> bool:
    """Whether the finals are as long as the walk, and so probably read its row again."""
    return any(view.size >= loop.length for view in loop.out_views[: loop.final_count])


def block_of(loop: Planned, shape: Profile, points: int) -> int:
    """The steps of a block, for a tile of so many points."""
    if shape.kind == "product":
        if (shape.crosses and shape.width > 1) or (loop.recomputed and _holds_recomputation(loop)):
            return 1
        most = min(_PRODUCT_TILE * (2 if points < FRAGMENT else 1), at_most(2 * _TILE_ELEMENTS / shape.width))
        most = most if shape.width <= LONGEST else _PRODUCT_TILE
    elif shape.kind == "steps" and _is_reread(loop) and loop.most_steps * shape.width * points <= _LONGEST_ROW:
        most = at_least(loop.most_steps)
    elif is_all_pairs(loop, shape):
        most = at_most(_PAIRED_BLOCK / shape.width / (4 if pivots(loop) else 1))  # A pivot's terms stay in registers.
    else:
        load = 1 if shape.shares_steps and not loop.stacked_dims else shape.width
        if shape.is_serial:  # Its block stages all that it reads and writes.
            own = [a for a in walked(loop) if not (shape.shares_steps and a.dims[shape.order[0]] is None)]
            load = sum(array.view.size for array in own) if shape.shares_steps else shape.width * len(own)
        most = at_most(_TILE_ELEMENTS / (points * max(load, 1)))
        # Shorter rows would waste most of each sector.
        most = max(most, SECTOR_ELEMENTS // at_most(shape.width) if shape.is_serial else 1)
    return min(most, at_least(loop.expected_steps))


def _holds_recomputation(loop: Planned) -> bool:
    """Whether the steps that make the product are those of a loop inside this one's."""
    return any(eqn.params["loop"].recomputed for eqn in equations(loop.part("step").jaxpr) if "loop" in eqn.params)


def tile_range(loop: Planned, shape: Profile) -> TileRange:
    if shape.kind == "product":
        return TileRange(FRAGMENT, _PRODUCT_TILE)
    if shape.kind == "runs":
        return TileRange(1, THREADS // 2)
    if not loop.length and (row := max(loop.recomputed, default=0)) >= STAGED_ROW:
        return TileRange(1, at_most(STAGED_ELEMENTS / row))
    if shape.kind == "features" and shape.is_across and not loop.state_avals:
        return TileRange(SECTOR_ELEMENTS, WARP)
    if shape.kind == "features":
        return TileRange(1, at_most(SECTOR_ELEMENTS * THREADS * (1 if loop.state_avals else 2) / shape.width))
    if shape.kind == "steps":
        rows = 1 if _is_reread(loop) else THREADS // WARP
        return TileRange(1, max(rows, _TILE_ELEMENTS // at_least(loop.expected_steps * shape.width) // 2))
    if _seldom_changes(loop, shape):  # One point's change costs its whole tile.
        return TileRange(SECTOR_ELEMENTS, 2 * WARP)
    if is_all_pairs(loop, shape):
        return TileRange(WARP, THREADS * _PAIRED_POINTS)
    if loop.key and not loop.in_place and binning_threads(loop) >= SECTOR_ELEMENTS:
        return TileRange(SECTOR_ELEMENTS, min(THREADS, binning_threads(loop)))
    # Neighbours that take the same steps can share a vector.
    is_lockstep = bool(shape.order) and not (loop.bounds and shape.order[0] in loop.axes_of(loop.part("bounds")))
    is_light = (not shape.is_serial and is_lockstep) or loop.expected_steps < _SHORT_WALK
    return TileRange(SECTOR_ELEMENTS, THREADS * (4 if is_light and not shape.shares_steps and shape.width == 1 else 1))


def tile_of(loop: Planned, shape: Profile, points: int) -> tuple[int, ...]:
    """A tile of about so many points; for crossing axes, so many along each."""
    tile = [extent if axis in loop.keyed else 1 for axis, extent in enumerate(loop.grid)]
    for axis in shape.order[: 1 + shape.crosses if shape.kind == "product" else None]:
        tile[axis] = min(points, loop.grid[axis])
        points //= 1 if shape.crosses else at_least(tile[axis])
    return tuple(tile)
