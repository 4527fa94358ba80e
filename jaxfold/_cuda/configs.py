"""The model of tiles and blocks for GPUs. Its sizes are estimates, not measurements."""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxfold._config.schedule import Config
from jaxfold._cuda.products import FRAGMENT
from jaxfold._cuda.profile import Profile, profile
from jaxfold._cuda.strips import LONGEST
from jaxfold._loop.inline import equations
from jaxfold._schedule.features import arrays, is_walked
from jaxfold._schedule.planned import Planned, inner_loops
from jaxfold._schedule.space import Space, at_least, at_most

THREADS = 128
_WARP = 32
_TILE_ELEMENTS = 32 * THREADS  # Enough loads in flight to hide the latency of memory.
_PRODUCT_TILE = 64
_SECTOR_ELEMENTS = 8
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
    """The shortlist has the best config, and then its retreats."""
    shape = profile(loop)
    return Space(
        loop,
        list(dict.fromkeys(_shortlist(loop, shape, enough_tasks))),
        functools.partial(_config, loop, shape, _RETREATS[0]),
        tiles=[range(extent if axis in loop.keyed else 1, extent + 1) for axis, extent in enumerate(loop.grid)],
        most_points=4 * tile_range(loop, shape).best ** (1 + shape.crosses),
        lanes=[None, *(axis for axis, extent in enumerate(loop.grid) if extent > 1 and axis not in loop.keyed)],
        stagings=("steps", "none"),
        threads=(_WARP, 2 * _WARP, THREADS, 2 * THREADS),
        registers=sorted({retreat.registers for retreat in _RETREATS}),
        stages=(1, 2),
    )


def _shortlist(loop: Planned, shape: Profile, enough_tasks: int) -> Iterator[Config]:
    fewest, size = tile_range(loop, shape)
    while size > fewest and loop.tasks(tile_of(loop, shape, size)) < enough_tasks:
        size //= 2
    # No tile of such long products fits, and small ones would only read their factors more often.
    for retreat in _RETREATS[:1] if shape.kind == "product" and shape.width > LONGEST else _RETREATS:
        tile = tile_of(loop, shape, max(size // retreat.fewer_points, 1))
        yield _config(loop, shape, retreat, tile, shape.order[0] if shape.order else None)


def _config(loop: Planned, shape: Profile, retreat: _Retreat, tile: tuple[int, ...], lane: int | None) -> Config:
    held = math.prod(size for axis, size in enumerate(tile) if axis not in loop.keyed)
    steps = block_of(loop, shape, held * retreat.fewer_points)
    shortest = min(steps, FRAGMENT) if shape.kind == "product" and retreat is not _RETREATS[-1] else 1
    block = max(1, min(max(steps // retreat.fewer_steps, shortest), loop.most_steps))
    # Spare warps would only repeat the serial work of the first.
    busy = at_least(held * shape.width if shape.kind == "features" else held)
    threads = max(_WARP, min(busy, THREADS)) if shape.is_serial and shape.kind != "product" else THREADS

    def inner_block(inner: Planned, around: int) -> int:
        own = profile(inner)
        if shape.kind == "product" and inner.recomputed and inner.share:  # Its steps are the product's columns.
            own = dataclasses.replace(own, kind="product", crosses=shape.crosses)
        return block_of(inner, own, around)

    inner_blocks = tuple(each.block for each in inner_loops(loop, loop.tile_points(tile), block, inner_block).values())
    return Config(tile, lane, block, inner_blocks, "steps", threads, retreat.registers, stages=2)


def block_of(loop: Planned, shape: Profile, points: int) -> int:
    """The steps of a block, for a tile of so many points."""
    if shape.kind == "product":
        if shape.crosses or (loop.recomputed and _holds_recomputation(loop)):
            return 1
        most = min(_PRODUCT_TILE * (2 if points < FRAGMENT else 1), at_most(2 * _TILE_ELEMENTS / shape.width))
        most = most if shape.width <= LONGEST else _PRODUCT_TILE
    else:
        # A serial block stages all that it reads and writes.
        streams = sum(map(is_walked, arrays(loop))) if shape.is_serial else 1
        load = 1 if shape.shares_steps and not loop.stacked_dims else shape.width * streams
        most = at_most(_TILE_ELEMENTS / (points * max(load, 1)))
        # Shorter rows would waste most of each sector.
        most = max(most, _SECTOR_ELEMENTS // at_most(shape.width) if shape.is_serial else 1)
    return min(most, at_least(loop.expected_steps))


def _holds_recomputation(loop: Planned) -> bool:
    """Whether the steps that make the product are those of a loop inside this one's."""
    return any(eqn.params["loop"].recomputed for eqn in equations(loop.part("step").jaxpr) if "loop" in eqn.params)


def tile_range(loop: Planned, shape: Profile) -> TileRange:
    if shape.kind == "product":
        return TileRange(FRAGMENT, _PRODUCT_TILE)
    if shape.kind == "features":
        return TileRange(1, at_most(_SECTOR_ELEMENTS * THREADS / shape.width))
    if shape.kind == "steps":
        # Rows that the finals read again should still be in the cache by then.
        rows = 1 if any(view.size >= loop.length for view in loop.out_views[: loop.final_count]) else THREADS // _WARP
        return TileRange(1, max(rows, _TILE_ELEMENTS // at_least(loop.expected_steps * shape.width) // 2))
    is_light = not shape.shares_steps and shape.width == 1 and loop.expected_steps < _SHORT_WALK
    return TileRange(_SECTOR_ELEMENTS, THREADS * (4 if is_light else 1))


def tile_of(loop: Planned, shape: Profile, points: int) -> tuple[int, ...]:
    """A tile of about so many points; for crossing axes, so many along each."""
    tile = [extent if axis in loop.keyed else 1 for axis, extent in enumerate(loop.grid)]
    for axis in shape.order[: 1 + shape.crosses if shape.kind == "product" else None]:
        tile[axis] = min(points, loop.grid[axis])
        points //= 1 if shape.crosses else at_least(tile[axis])
    return tuple(tile)
