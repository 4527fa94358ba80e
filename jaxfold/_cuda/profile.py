"""What neighbouring threads should take of a loop."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Literal

from jaxfold._loop.dims import mapped
from jaxfold._loop.operands import Operand
from jaxfold._schedule.features import (
    arrays,
    crosses,
    has_rounded_dot,
    is_walked,
    read_by_step,
    stride_along,
    walked,
    widest_row,
)
from jaxfold._schedule.planned import Planned

UNROLL = 16  # One thread takes a whole row of up to this many elements.
_LONG_PIECE = 4096  # One fills a block.
_SHORTEST_ROW = 8  # A shorter one makes no matrix product.


@dataclasses.dataclass(frozen=True)
class Profile:
    """Its `kind` says what neighbouring threads take: parts of a matrix "product", "points" of the grid, "steps" of a
    block, "runs" of such steps, or "features" of one element.
    """

    kind: Literal["product", "points", "steps", "runs", "features"]
    order: Sequence[int]  # The grid axes, from the one that is best to tile.
    width: int  # The elements that one point works on in one step.
    is_serial: bool
    shares_steps: bool  # Whether the points of a tile read the same elements.
    crosses: bool = False  # Whether the rows and the columns of a product are both grid axes, the first two in `order`.
    is_across: bool = False  # Whether neighbouring points, and not a point's features, lie side by side in memory.


def profile(loop: Planned) -> Profile:
    along = len(loop.grid)
    pieces = along - 1 if loop.chunk else None
    largest_first = sorted(arrays(loop), key=lambda array: -array.value.size * array.value.dtype.itemsize)
    read = read_by_step(loop)
    stepped = list(filter(is_walked, read))
    free = [axis for axis in range(along) if axis not in loop.keyed and loop.grid[axis] > 1]
    is_serial = bool(loop.state_avals and not loop.share) or bool(loop.key)

    def distance(axis: int) -> float:
        strides = (stride_along(array, axis) for array in largest_first if mapped([array.dims[axis]]))
        return math.inf if axis == pieces else next(strides, math.inf)

    def shared_size(axis: int) -> int:
        return sum(operand.view.size for operand in stepped if operand.dims[axis] is None)

    width, total = widest_row(loop), sum(operand.view.size for operand in stepped)
    order = sorted(free, key=distance)
    if loop.in_runs:
        return Profile("runs", [axis for axis in order if axis != pieces], width, is_serial, shares_steps=False)
    can_share = [] if loop.ragged or loop.key else [axis for axis in free if axis != pieces]
    # Tensor cores round a sum in their own way, so each kernel that recomputes it must be tiled for them.
    if loop.recomputed and not is_serial and (crossing := _crossing(loop, can_share)):
        return Profile("product", crossing, width, is_serial, shares_steps=True, crosses=True)
    if width == 1 and loop.share and has_rounded_dot(loop) and (pair := _outer_product(loop, stepped, can_share)):
        return Profile("product", pair, width, is_serial, shares_steps=True, crosses=True)
    sharing = sorted((a for a in can_share if 2 * shared_size(a) > total), key=lambda axis: -loop.grid[axis])
    if sharing:
        has_rows = any(mapped([o.dims[sharing[0]]]) and o.view.size >= _SHORTEST_ROW for o in read) or width > UNROLL
        is_recurrence = is_serial and width <= UNROLL and not loop.recomputed  # Each thread has a whole state.
        if has_rows and not is_recurrence and shared_size(sharing[0]) >= _SHORTEST_ROW:
            return Profile("product", sharing, width, is_serial, shares_steps=True)
        order = [*sharing, *(axis for axis in order if axis not in sharing)]
        return Profile("points", order, width, is_serial, shares_steps=True)
    if width > UNROLL:
        return Profile("features", order, width, is_serial, False, is_across=bool(order) and distance(order[0]) == 1)
    by_steps = not is_serial and loop.length > 1 and all(distance(along) < distance(axis) for axis in free)
    order = [axis for axis in order if axis != pieces or not by_steps or loop.expected_steps < _LONG_PIECE]
    return Profile("steps" if by_steps else "points", order, width, is_serial, shares_steps=False)


def step_bytes(loop: Planned) -> int:
    """What one point reads and writes in one step."""
    return max(1, sum(array.view.size * array.value.dtype.itemsize for array in walked(loop)))


def step_distance(loop: Planned) -> int:
    """How many elements apart the steps lie in the largest array that has them."""
    largest = max(filter(is_walked, arrays(loop)), key=lambda array: array.value.size, default=None)
    return stride_along(largest, len(loop.grid)) if largest else 0


def _outer_product(loop: Planned, stepped: Sequence[Operand], axes: Sequence[int]) -> Sequence[int]:
    """The rows and the columns of a product whose terms are the steps."""
    pairs = (pair for pair in itertools.combinations(axes, 2) if crosses(stepped, *pair))
    best = max(pairs, key=lambda pair: min(loop.grid[axis] for axis in pair), default=())
    return best if best and min(loop.length, *(loop.grid[axis] for axis in best)) >= _SHORTEST_ROW else ()


def _crossing(loop: Planned, axes: Sequence[int]) -> Sequence[int]:
    """Two grid axes that cross, unless the loop axis makes a larger product with one of them."""
    rows = [operand for operand in read_by_step(loop) if operand.view.size >= _SHORTEST_ROW]
    along, is_scalar = len(loop.grid), all(aval.size == 1 for aval in (*loop.state_avals, *loop.out_views))
    pairs = [pair for pair in itertools.combinations([*axes, along], 2) if crosses(rows, *pair)]
    best = max(pairs, key=lambda pair: (min(loop.extents[axis] for axis in pair), along in pair), default=())
    return best if is_scalar and along not in best else ()
