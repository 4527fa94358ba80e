"""Finds plans that would leave a GPU so idle that plain XLA is faster.

A block runs a whole point, so 50 steps of a stencil on one 1024 x 1024 state are one block's work. XLA spreads each
step over the whole GPU, and pays for launching it. With a small state those launches cost more, and the kernel wins.
The constants are estimates, not measurements.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxfold._cuda import schedule
from jaxfold._loop.blocks import expected_steps, reduced_size
from jaxfold._loop.inline import aval_of
from jaxfold._loop.spec import Loop

_LAUNCH_SECONDS = 5e-6
_BLOCK_RATE = 3e10  # Operations a second: 128 threads at 1.8 GHz, each waiting about 8 clocks for the last result.
_IDLE_SHARE = 1 / 8  # Of the multiprocessors. A kernel with more blocks than this is not nearly idle.
_INDEXING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}  # These only change addresses.


class _Cost(NamedTuple):
    operations: float
    launches: float  # Those that plain XLA needs, one after another.


def loses_to_xla(loop: Loop, kernels: Sequence[Loop], multiprocessors: int) -> str | None:
    counts = [(schedule.block_count(kernel, 2 * multiprocessors), kernel) for kernel in kernels]
    idle = [(blocks, _of_loop(k).operations) for blocks, k in counts if blocks <= _IDLE_SHARE * multiprocessors]
    if not idle:
        return None
    whole = _of_loop(loop)
    xla_seconds = whole.launches * _LAUNCH_SECONDS + whole.operations / (multiprocessors * _BLOCK_RATE)
    if sum(operations / (blocks * _BLOCK_RATE) for blocks, operations in idle) <= xla_seconds:
        return None
    blocks, _ = max(idle, key=lambda pair: pair[1] / pair[0])
    return f"a kernel would leave all but {blocks} of {multiprocessors} multiprocessors idle, and XLA uses them all"


def _of_loop(loop: Loop) -> _Cost:
    points = math.prod(loop.grid)
    walkers = math.prod(extent for axis, extent in enumerate(loop.grid) if axis not in loop.keyed)
    enter, step, leave = (_of_jaxpr(loop.part(name).jaxpr) for name in ("enter", "step", "leave"))
    ends = 0 if loop.in_place else points * (enter.operations + leave.operations)
    # Each step also has XLA test the loop's condition.
    launches = enter.launches + loop.length * (step.launches + 1) + leave.launches
    return _Cost(ends + walkers * expected_steps(loop) * step.operations, launches)


def _of_jaxpr(jaxpr: Jaxpr) -> _Cost:
    """All elementwise work is one launch, and each dot or reduction another. A `while` counts as one turn."""
    costs = [_Cost(sum(aval_of(atom).size for atom in jaxpr.outvars), 1)]
    for eqn in jaxpr.eqns:
        if isinstance(inner := eqn.params.get("loop"), Loop):
            costs.append(_of_loop(inner))
        elif eqn.primitive.name in ("while", "cond"):
            costs += map(_of_jaxpr, jaxprs_in_params(eqn.params))
        elif eqn.primitive.name not in _INDEXING:
            size, terms = sum(getattr(var.aval, "size", 0) for var in eqn.outvars), reduced_size(eqn)
            costs.append(_Cost(size * terms, terms > 1))
    return _Cost(*map(sum, zip(*costs)))
