"""Chooses tiles, blocks and chunks from the shape of a loop."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any, Literal

from jaxfold._cuda.layout import bits_for
from jaxfold._cuda.storage import Budget
from jaxfold._cuda.strips import LONGEST
from jaxfold._ir.nodes import Axis, Load, points
from jaxfold._loop.blocks import expected_steps
from jaxfold._loop.dims import Dims, mapped
from jaxfold._loop.inline import aval_of, equations
from jaxfold._loop.spec import Loop
from jaxfold._schedule.target import Limits

THREADS = 128
TILE_ELEMENTS = 32 * THREADS  # Enough loads in flight to hide the latency of memory.
SHARED_BYTES = 96 << 10  # Every device from compute capability 8.0 on has this much for a block.
LIMITS = Limits(unroll=16, keep_bytes=64 << 10, specialise=True, prefetches=True, keep_widened=False)

_PRODUCT_TILE = 64
_SECTOR_ELEMENTS = 8
_READS = ("gather", "dynamic_slice")


def _at_least(count: float) -> int:
    return 1 << bits_for(math.ceil(count))


def _at_most(count: float) -> int:
    return 1 << max(int(count).bit_length() - 1, 0)


@dataclasses.dataclass(frozen=True)
class Profile:
    """What decides how a loop is best spread.

    Its `kind` says what neighbouring threads take: parts of a matrix "product", "points" of the grid, "steps" of a
    block, or "features" of one element.
    """

    kind: Literal["product", "points", "steps", "features"]
    order: Sequence[int]  # The grid axes, from the one that is best to tile.
    width: int  # The elements that one point works on in one step.
    is_serial: bool
    shares_steps: bool  # Whether the points of a tile read the same elements.
    crosses: bool = False  # Whether the rows and the columns of a product are both grid axes, the first two in `order`.


def profile(loop: Loop) -> Profile:
    along = len(loop.grid)
    arrays: list[tuple[Any, Dims]] = [*loop.operands, *zip(loop.out_avals, loop.out_dims)]
    arrays.sort(key=lambda array: -math.prod(array[0].shape) * array[0].dtype.itemsize)
    read = [loop.operands[number] for number in loop.part("step").uses]
    walked = [operand for operand in read if mapped(operand.dims[-1:])]
    free = [axis for axis in range(along) if axis not in loop.keyed and loop.grid[axis] > 1]
    is_serial = bool(loop.state_avals and not loop.share) or bool(loop.key)

    def distance(axis: int) -> float:
        steps = (math.prod(value.shape[dim + 1 :]) for value, dims in arrays for dim in mapped([dims[axis]]))
        return math.inf if loop.chunk and axis == along - 1 else next(steps, math.inf)

    def shared_size(axis: int) -> int:
        return sum(operand.view.size for operand in walked if operand.dims[axis] is None)

    width, total = _width(loop), sum(operand.view.size for operand in walked)
    order = sorted(free, key=distance)
    can_share = [] if loop.ragged or loop.key else [axis for axis in free if not (loop.chunk and axis == along - 1)]
    # Tensor cores round a sum in their own way, so each kernel that recomputes it must be tiled for them.
    if loop.recomputed and not is_serial and (crossing := _crossing(loop, can_share)):
        return Profile("product", crossing, width, is_serial, True, crosses=True)
    sharing = sorted((a for a in can_share if 2 * shared_size(a) > total), key=lambda axis: -loop.grid[axis])
    if sharing:
        has_rows = any(mapped([o.dims[sharing[0]]]) and o.view.size >= 8 for o in read) or width > LIMITS.unroll
        if has_rows and shared_size(sharing[0]) >= 8:
            return Profile("product", sharing, width, is_serial, True)
        return Profile("points", [*sharing, *(a for a in order if a not in sharing)], width, is_serial, True)
    if width > LIMITS.unroll:
        return Profile("features", order, width, is_serial, False)
    by_steps = not is_serial and loop.length > 1 and all(distance(along) < distance(axis) for axis in free)
    return Profile("steps" if by_steps else "points", order, width, is_serial, False)


def _crossing(loop: Loop, axes: Sequence[int]) -> Sequence[int]:
    """Two grid axes, along each of which the steps read rows that the points of the other share.

    There are none if the loop axis makes a larger product with one of them.
    """
    rows = [operand.dims for number in loop.part("step").uses if (operand := loop.operands[number]).view.size >= 8]

    def has_only(own: int, other: int) -> bool:
        return any(mapped([dims[own]]) and dims[other] is None for dims in rows)

    along, is_scalar = len(loop.grid), all(aval.size == 1 for aval in (*loop.state_avals, *loop.out_views))
    pairs = [(a, b) for a, b in itertools.combinations([*axes, along], 2) if has_only(a, b) and has_only(b, a)]
    best = max(pairs, key=lambda pair: (min(loop.extents[axis] for axis in pair), along in pair), default=())
    return best if is_scalar and along not in best else ()


def _width(loop: Loop) -> int:
    """The largest array that a step reads or carries; without steps, the largest result."""
    if not loop.length:
        return max([1, *(view.size for view in loop.out_views)])
    read = [loop.operands[number] for number in loop.part("step").uses]
    views = [operand.view for operand in read if mapped(operand.dims[-1:])]
    slices = [aval_of(eqn.outvars[0]) for eqn in equations(loop.part("step").jaxpr) if eqn.primitive.name in _READS]
    return max([1, *(aval.size for aval in (*views, *slices, *loop.state_avals, *loop.out_views[loop.final_count :]))])


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A `Schedule`."""

    profile: Profile
    tile: Sequence[int]
    lane: int | None
    steps: int
    budget: Budget
    loop: Loop
    limits: Limits = LIMITS

    def block(self, loop: Loop, outer: Sequence[Axis]) -> int:
        if loop is self.loop:
            return self.steps
        shape = profile(loop)
        if self.profile.kind == "product" and loop.recomputed and loop.share:  # Its steps are the product's columns.
            shape = dataclasses.replace(shape, kind="product", crosses=self.profile.crosses)
        return _steps(loop, shape, points(outer))

    def stages(self, access: Load, outer: Sequence[Axis], lane: Axis | None, in_step: bool) -> bool:
        # A larger array is a table, of which a step reads little.
        size = points(axis for axis in access.axes if axis not in outer)
        return in_step and bool(access.axes) and size <= max(self.profile.width, LIMITS.unroll)


def _steps(loop: Loop, shape: Profile, tile: int) -> int:
    if shape.kind == "product":
        if shape.crosses or (loop.recomputed and _holds_product(loop)):
            return 1
        most = min(_PRODUCT_TILE * (2 if tile < 16 else 1), _at_most(2 * TILE_ELEMENTS / shape.width))
        most = most if shape.width <= LONGEST else _PRODUCT_TILE
    else:
        # A serial block stages all that it reads and writes.
        streams = sum(bool(mapped(dims[-1:])) for dims in (*(o.dims for o in loop.operands), *loop.out_dims))
        load = 1 if shape.shares_steps and not loop.stacked_dims else shape.width * (streams if shape.is_serial else 1)
        most = _at_most(TILE_ELEMENTS / (tile * max(load, 1)))
        # Shorter rows would waste most of each sector.
        most = max(most, _SECTOR_ELEMENTS // _at_most(shape.width) if shape.is_serial else 1)
    return min(most, _at_least(max(expected_steps(loop), 1)))


def _holds_product(loop: Loop) -> bool:
    """Whether the steps that make the product are those of a loop inside this one's."""
    return any(eqn.params["loop"].recomputed for eqn in equations(loop.part("step").jaxpr) if "loop" in eqn.params)


def _tile_range(loop: Loop, shape: Profile) -> tuple[int, int]:
    """The fewest points that make an efficient tile, and the best number."""
    if shape.kind == "product":
        return 16, _PRODUCT_TILE
    if shape.kind == "features":
        return 1, max(1, _at_most(8 * THREADS / shape.width))
    if shape.kind == "steps":
        # Rows that the finals read again should still be in the cache by then.
        fewest = 1 if any(view.size >= loop.length for view in loop.out_views[: loop.final_count]) else 4
        return 1, max(fewest, TILE_ELEMENTS // _at_least(expected_steps(loop) * shape.width) // 2)
    is_light = not shape.shares_steps and shape.width == 1 and expected_steps(loop) < 32
    return _SECTOR_ELEMENTS, THREADS * (4 if is_light else 1)


def _tile(loop: Loop, shape: Profile, size: int) -> list[int]:
    tile = [extent if axis in loop.keyed else 1 for axis, extent in enumerate(loop.grid)]
    for axis in shape.order[: 1 + shape.crosses if shape.kind == "product" else None]:
        tile[axis] = min(size, loop.grid[axis])
        size //= 1 if shape.crosses else _at_least(tile[axis])
    return tile


def _tasks(loop: Loop, tile: Sequence[int]) -> int:
    return math.prod(-(-extent // size) for extent, size in zip(loop.grid, tile))


def block_count(loop: Loop, enough_tasks: int) -> int:
    """How many tasks the best tiling has."""
    return _tasks(loop, next(tilings(loop, enough_tasks)).tile)


def tilings(loop: Loop, enough_tasks: int) -> Iterator[Tiling]:
    """The best tiling, then ones that take fewer registers and less shared memory."""
    shape = profile(loop)
    least, size = _tile_range(loop, shape)
    while size > least and _tasks(loop, _tile(loop, shape, size)) < enough_tasks:
        size //= 2
    smaller = [(1, 1, 176), (1, 2, 176), (1, 2, 144), (2, 2, 144), (2, 4, 96), (4, 8, 48)]
    # No tile of such long products fits, and small ones would only read their factors more often.
    smaller = smaller[:1] if shape.kind == "product" and shape.width > LONGEST else smaller
    for fewer_points, fewer_steps, registers in smaller:
        tile = _tile(loop, shape, max(size // fewer_points, 1))
        held = math.prod(tile[axis] for axis in shape.order)
        steps = _steps(loop, shape, held * fewer_points)
        # Tensor cores take 16 steps at a time.
        steps = max(steps // fewer_steps, min(steps, 16) if shape.kind == "product" and fewer_points < 4 else 1)
        # Spare warps would only repeat the serial work of the first.
        serial_threads = _at_least(held * shape.width if shape.kind == "features" else held)
        threads = min(serial_threads, THREADS) if shape.is_serial and shape.kind != "product" else THREADS
        lane = shape.order[0] if shape.order else None
        yield Tiling(shape, tile, lane, steps, Budget(threads, registers, SHARED_BYTES), loop)


def chunk_for(loop: Loop, enough_tasks: int) -> int | None:
    """The length of the pieces that give a loop enough tasks, if it has too few."""
    shape = profile(loop)
    least, best = _tile_range(loop, shape)
    if shape.is_serial and shape.kind == "points":
        # Each piece is a thread's. A scan pays for its pieces with a second pass over its elements.
        threads = math.prod(loop.grid)
        if threads >= enough_tasks * (least if loop.stacked_dims else best // 2) * 0.9 or loop.length < 256:
            return None
        return max(64, _at_most(loop.length * threads / (2 * enough_tasks * THREADS)))
    tile = _tile(loop, shape, {"points": best if shape.shares_steps else 32, "product": best}.get(shape.kind, least))
    tasks, steps = _tasks(loop, tile), _steps(loop, shape, math.prod(tile))
    # Each piece writes a state, which should be small beside what it reads.
    shortest = max(steps, 256 if shape.shares_steps else 32)
    if tasks >= enough_tasks or loop.length < 2 * shortest:
        return None
    return max(shortest, loop.length // -(-enough_tasks // tasks) // steps * steps)
