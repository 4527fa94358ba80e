"""Computes the finals of a loop in loops of their own, where together they would have too few points."""

import math
from collections.abc import Callable

from jaxfold._loop.peel import peel_flat
from jaxfold._loop.rewrite import leave_of, without_leave
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays

_AMPLE_POINTS = 1024  # With this many, no part of a loop needs parallelism of its own.
_LARGE_VIEW = 2**15  # Elements that are worth a kernel of their own.
_HEAVY = 8  # Finals that are this many times the size of the state are most of the work.


def apart(loop: Loop) -> Callable[[], Arrays] | None:
    """The rewrite, if the finals hide parallel axes of the steps or have more themselves."""
    largest, count = _largest_final(loop), loop.final_count
    if math.prod(loop.grid) >= _AMPLE_POINTS:
        return None
    if not loop.state_avals:
        if loop.stacked_dims or len({view.shape for view in loop.out_views}) < 2 or largest < _LARGE_VIEW:
            return None
        return lambda: [loop.only([other == number for other in range(count)]).bind()[0] for number in range(count)]
    states = [aval.size for aval in loop.state_avals]
    if not count or (max(states) == 1 and (largest < _LARGE_VIEW or math.prod(loop.grid) >= _AMPLE_POINTS // 2)):
        return None
    bare = peel_flat(without_leave(loop))
    if len(bare.grid) == len(loop.grid) and largest < max(_LARGE_VIEW, 2 * max(states)):
        return None
    return lambda: _then_leave(loop, bare)


def before_heavy_finals(loop: Loop) -> Arrays | None:
    """The outputs of a loop to be split, if the merge of its pieces would have too few points for its finals."""
    is_heavy = _largest_final(loop) > _HEAVY * max([1, *(aval.size for aval in loop.state_avals)])
    return _then_leave(loop, without_leave(loop)) if is_heavy and loop.state_avals and not loop.key else None


def _largest_final(loop: Loop) -> int:
    return max((view.size for view in loop.out_views[: loop.final_count]), default=0)


def _then_leave(loop: Loop, bare: Loop) -> Arrays:
    """The outputs of `loop`, from those of `bare`, whose finals are its state."""
    results, count = bare.bind(), len(loop.state_avals)
    return leave_of(loop, results[:count]).bind() + results[count:]
