"""Which grid axes of a loop suit vectors."""

import itertools

from jaxfold._cpu.toolchain import Host
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.dependencies import dependents
from jaxfold._loop.blocks import is_costly_equation
from jaxfold._schedule.features import (
    arrays,
    crosses,
    has_dot,
    is_shared,
    is_walked,
    read_by_step,
    state_elements,
    step_elements,
    streamed,
    stride_along,
    sums_outer_products,
    walked,
)
from jaxfold._schedule.planned import Planned

SMALL_VIEW = 256  # Elements.
_SHORTEST_ROW = 8  # A shorter one makes no matrix product.
_FEW = 4  # So many points, or scalars of state, fit in registers beside anything.


def width_for(loop: Planned, host: Host) -> int:
    """The lanes of a vector."""
    doubles = any(array.value.dtype.name in ("float64", "complex128") for array in arrays(loop) if array.value.size > 1)
    return host.vector_bytes // (8 if doubles or loop.widened else 4)


def free_axes(loop: Planned) -> list[int]:
    """The grid axes whose neighbouring points walk together."""
    apart = {*loop.keyed, *(loop.axes_of(loop.part("key")) if loop.key else ())}
    apart |= set(loop.axes_of(loop.part("bounds")) if loop.ragged and loop.bounds else ())
    apart |= {len(loop.grid) - 1} if loop.chunk and (loop.key or not loop.state_avals) else set()
    return [axis for axis in range(len(loop.grid)) if axis not in apart]


def contiguous_axis(loop: Planned) -> int | None:
    """The grid axis along which the largest of the arrays that the steps go through lies in memory."""
    through = arrays(loop) if loop.key or loop.ragged else streamed(loop)
    axes = [axis for axis in free_axes(loop) if loop.grid[axis] > 1]
    found = [(array.value.size, axis) for array in through for axis in axes if stride_along(array, axis) == 1]
    return max(found)[1] if found else None


def lane_options(loop: Planned, width: int) -> list[int | None]:
    """The axes worth trying in lanes: the contiguous one, a long one that shares its steps' operands, and none."""

    def promise(axis: int) -> tuple[int, bool, int]:
        is_piece = loop.chunk is not None and axis == len(loop.grid) - 1  # Its lanes must each transpose their steps.
        return (
            min(loop.grid[axis], width // 2 if is_piece else 2 * width),
            is_shared(walked(loop), axis),
            loop.grid[axis],
        )

    contiguous = contiguous_axis(loop)
    # Any other axis would use a part of each cache line, which counting instructions does not show.
    if contiguous is not None and loop.grid[contiguous] >= width and not has_dot(loop):
        return [contiguous]
    longest = max((axis for axis in free_axes(loop) if loop.grid[axis] > 1), key=promise, default=None)
    return list(dict.fromkeys([contiguous, longest, None]))


def folds_shared_rows(loop: Planned, lane: int | None) -> bool:
    """Whether all lanes weigh the same short rows into their states."""
    all_shared = lane is not None and all(array.dims[lane] is None for array in walked(loop))
    return all_shared and loop.share is not None and _SHORTEST_ROW <= step_elements(loop) <= SMALL_VIEW


def crossing_axis(loop: Planned, lane: int | None) -> int | None:
    """The longest axis that `crosses` the lanes, where each point of the product needs only a few scalars."""
    updates_seldom = loop.share is not None or (not loop.combine and has_dot(loop))  # Once a block, or once a dot.
    updates_seldom = sums_outer_products(loop) if loop.key else updates_seldom
    if lane is None or loop.ragged or state_elements(loop) > _FEW * updates_seldom:
        return None
    step = loop.part("step")
    read = [operand for operand in read_by_step(loop) if is_walked(operand) or loop.length == 1 < operand.view.size]

    def stores_arrays(axis: int) -> bool:
        own = [var for var, number in zip(step.jaxpr.invars, step.uses) if loop.operands[number].dims[axis] is not None]
        reached = dependents(step.jaxpr, own)
        results = (var for eqn in step.jaxpr.eqns if is_costly_equation(eqn) for var in eqn.outvars)
        return any(var in reached and aval_of(var).size > _FEW for var in results)

    found = (axis for axis in free_axes(loop) if crosses(read, axis, lane) and loop.grid[axis] > _FEW)
    return max(itertools.filterfalse(stores_arrays, found), key=lambda axis: loop.grid[axis], default=None)
