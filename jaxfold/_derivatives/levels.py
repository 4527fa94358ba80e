"""The backward pass of a loop whose length is only a limit: it has bounds, and no array with a part for each step.

A fold of at most 10**9 steps may take 6. Its axis is cut into 16 windows, each of those into 16, and so on down to 64
steps. Only the windows that some point reaches are opened, so time follows the steps that were taken, and memory
holds 16 states for each level.
"""

from jaxfold._derivatives.calculus import Terms
from jaxfold._derivatives.offsets import backward_by_offsets
from jaxfold._derivatives.pieces import by_windows
from jaxfold._derivatives.reverse import Backward
from jaxfold._loop.dims import mapped

_WINDOWS = 16
_SHORTEST_WINDOW = 64  # It does not follow the grid's size, since a `vmap` around the gradient may widen that later.


def backward_in_levels(problem: Backward) -> Terms:
    loop = problem.loop
    is_walked = any(mapped(loop.operands[number].dims[-1:]) for number in loop.used_operands)
    if not loop.bounds or loop.key or loop.out_dims or is_walked or loop.length <= _SHORTEST_WINDOW:
        return backward_by_offsets(problem)
    window = max(_SHORTEST_WINDOW, -(-loop.length // _WINDOWS))
    return by_windows(problem, window, backward_in_levels)
