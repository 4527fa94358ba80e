"""Brings a loop to the form that targets and the lowering expect."""

from jaxfold._errors import UnsupportedError
from jaxfold._loop.blocks import with_block_form
from jaxfold._loop.dims import mapped
from jaxfold._loop.inline import flatten, loop_equations
from jaxfold._loop.peel import peel_flat
from jaxfold._loop.rewrite import without_dead_state
from jaxfold._loop.spec import Loop
from jaxfold._lower.translate import check_types
from jaxfold._schedule.features import read_by_step
from jaxfold._schedule.planned import Planned

MOST_OPERATIONS = 10_000  # These two keep the time to compile a kernel within reason.
MOST_NESTING = 8
_LONG_ROW = 8  # Elements. Fewer are coordinates or weights, and no dot that a tile would share.


def check_limits(loop: Loop) -> None:
    check_types(loop)
    if loop.effects:
        raise UnsupportedError(f"its functions have the side effects {sorted(map(str, loop.effects))}")
    size = sum(1 for _ in loop_equations(loop))
    if size > MOST_OPERATIONS:
        raise UnsupportedError(f"its functions hold {size} operations, and a kernel at most {MOST_OPERATIONS}")


def simplified(given: Loop, depth: int = 0) -> Planned:
    """A flat loop with no dead state and as many grid axes as can be found. It may no longer be differentiated."""
    if depth > MOST_NESTING:
        raise UnsupportedError(f"its loops nest more than {MOST_NESTING} deep")
    loop = flatten(Planned.of(given), primal=True, nested=lambda inner: sequential(simplified(inner, depth + 1)))
    loop = with_block_form(without_dead_state(loop).pruned())
    return loop if loop.chunk is not None else peel_flat(loop)


def sequential(loop: Planned) -> Planned:
    """For a loop that will not be cut into pieces: drops the state that only `combine` needs."""
    if loop.combine is None or (loop.share and not loop.key):
        return loop
    leaner = without_dead_state(loop.without_combine())
    return leaner.pruned() if len(leaner.state_avals) < len(loop.state_avals) else loop


def is_ragged(loop: Loop) -> bool:
    """Guesses whether points have ranges of their own, as the rows of a sparse matrix do.

    Points that each bring a long row to the steps, like queries to keys, are taken to overlap and gain from a tile.
    """
    if loop.bounds is None or loop.stacked_dims or loop.key:
        return False
    start, stop = loop.bound_axes()
    read = read_by_step(loop)
    walked = [operand for operand in read if operand.dims[-1] is not None]
    shared = [axis for axis in start & stop if not any(mapped([operand.dims[axis]]) for operand in walked)]
    own = [operand for operand in read if any(operand.dims[axis] is not None for axis in shared)]
    return bool(shared) and all(operand.view.size < _LONG_ROW for operand in own)
