"""How a loop goes through memory, which is what its schedule depends on."""

import itertools
import math

from jaxfold._loop.blocks import dependents, is_costly, is_costly_equation, looked_up
from jaxfold._loop.dims import mapped
from jaxfold._loop.inline import aval_of
from jaxfold._loop.spec import Loop, Operand

SMALL_VIEW = 256  # Elements.


def arrays(loop: Loop) -> list[Operand]:
    return [*loop.operands, *map(Operand, loop.out_avals, loop.out_dims)]


def walked(loop: Loop) -> list[Operand]:
    """The operands and outputs that have a part for each step, which it goes through whole."""
    tables = looked_up(loop.part("step"))
    return [array for number, array in enumerate(arrays(loop)) if mapped(array.dims[-1:]) and number not in tables]


def streamed(loop: Loop) -> list[Operand]:
    """The arrays that account for most of the memory traffic."""
    return walked(loop) if loop.length > 1 else arrays(loop)


def step_elements(loop: Loop) -> int:
    """Roughly how many elements one step touches at one point."""
    return max([1, *(array.view.size for array in streamed(loop)), *(aval.size for aval in loop.state_avals)])


def state_elements(loop: Loop) -> int:
    return sum(aval.size for aval in loop.state_avals)


def stride_along(array: Operand, axis: int) -> int:
    return sum(math.prod(array.value.shape[dim + 1 :]) for dim in mapped([array.dims[axis]]))


def contiguous_axis(loop: Loop) -> int | None:
    """The grid axis along which the largest of the arrays that the steps go through lies in memory."""
    through = arrays(loop) if loop.key or loop.ragged else streamed(loop)
    axes = [axis for axis in free_axes(loop) if loop.grid[axis] > 1]
    found = [(array.value.size, axis) for array in through for axis in axes if stride_along(array, axis) == 1]
    return max(found)[1] if found else None


def free_axes(loop: Loop) -> list[int]:
    """The grid axes whose neighbouring points walk together."""
    apart = {*loop.keyed, *(loop.axes_of(loop.part("key")) if loop.key else ())}
    apart |= set(loop.axes_of(loop.part("bounds")) if loop.ragged and loop.bounds else ())
    apart |= {len(loop.grid) - 1} if loop.chunk and (loop.key or not loop.state_avals) else set()
    return [axis for axis in range(len(loop.grid)) if axis not in apart]


def has_dot(loop: Loop) -> bool:
    return is_costly(loop.part("step" if loop.length else "leave")) and step_elements(loop) >= 16


def folds_shared_rows(loop: Loop, lane: int | None) -> bool:
    """Whether all lanes weigh the same short rows into their states, which is a matrix product in all but name."""
    is_shared = lane is not None and all(array.dims[lane] is None for array in walked(loop))
    return is_shared and loop.share is not None and 8 <= step_elements(loop) <= SMALL_VIEW


def crossing_axis(loop: Loop, lane: int | None) -> int | None:
    """The axis that makes the loop a matrix product with `lane`: the points of each share what the other's read."""
    if lane is None or loop.key or loop.ragged or state_elements(loop) > 4 * bool(loop.share):
        return None
    step = loop.part("step")
    read = [loop.operands[number] for number in step.uses]
    read = [operand for operand in read if mapped(operand.dims[-1:]) or loop.length == 1 < operand.view.size]

    def stores_arrays(axis: int) -> bool:
        own = [var for var, number in zip(step.jaxpr.invars, step.uses) if loop.operands[number].dims[axis] is not None]
        reached = dependents(step, own)
        results = (var for eqn in step.jaxpr.eqns if is_costly_equation(eqn) for var in eqn.outvars)
        return any(id(var) in reached and aval_of(var).size > 4 for var in results)

    def has_only(own: int, other: int) -> bool:
        return any(mapped([operand.dims[own]]) and operand.dims[other] is None for operand in read)

    found = (axis for axis in free_axes(loop) if has_only(axis, lane) and has_only(lane, axis) and loop.grid[axis] > 4)
    return max(itertools.filterfalse(stores_arrays, found), key=lambda axis: loop.grid[axis], default=None)
