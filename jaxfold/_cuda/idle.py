"""Finds plans that would leave a GPU so idle that plain XLA is faster.

A block runs a whole point, so 50 steps of a stencil on one 1024 x 1024 state are one block's work. XLA spreads each
step over the whole GPU, and pays for launching it. With a small state those launches cost more, and the kernel wins.
The constants are estimates, not measurements.
"""

import math
from collections.abc import Mapping
from typing import NamedTuple

from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import reduced_size
from jaxfold._loop.spec import Loop
from jaxfold._schedule.planned import Planned

_LAUNCH_SECONDS = 5e-6
_BLOCK_RATE = 3e10  # Operations a second: 128 threads at 1.8 GHz, each waiting about 8 clocks for the last result.
_IDLE_SHARE = 1 / 8  # Of the multiprocessors. A kernel with more blocks than this is not nearly idle.
_INDEXING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}  # These only change addresses.


class _Cost(NamedTuple):
    operations: float
    launches: float  # Those that plain XLA needs, one after another.


def loses_to_xla(loop: Planned, kernels: Mapping[Planned, int], multiprocessors: int) -> str | None:
    """`kernels` gives the blocks of each."""
    idle = [
        (blocks, _of_loop(k).operations) for k, blocks in kernels.items() if blocks <= _IDLE_SHARE * multiprocessors
    ]
    if not idle:
        return None
    whole = _of_loop(loop)
    xla_seconds = whole.launches * _LAUNCH_SECONDS + whole.operations / (multiprocessors * _BLOCK_RATE)
    if sum(operations / (blocks * _BLOCK_RATE) for blocks, operations in idle) <= xla_seconds:
        return None
    blocks, _ = max(idle, key=lambda pair: pair[1] / pair[0])
    return f"a kernel would leave all but {blocks} of {multiprocessors} multiprocessors idle, and XLA uses them all"


def _of_loop(loop: Planned) -> _Cost:
    points = math.prod(loop.grid)
    enter, step, leave = (_of_jaxpr(loop.part(name).jaxpr) for name in ("enter", "step", "leave"))
    ends = 0 if loop.in_place else points * (enter.operations + leave.operations)
    # Each step also has XLA test the loop's condition.
    launches = enter.launches + loop.length * (step.launches + 1) + leave.launches
    return _Cost(ends + loop.walkers * loop.expected_steps * step.operations, launches)


def _of_jaxpr(jaxpr: Jaxpr) -> _Cost:
    """All elementwise work is one launch, and each dot or reduction another. A `while` counts as one turn."""
    costs = [_Cost(sum(aval_of(atom).size for atom in jaxpr.outvars), 1)]
    for eqn in jaxpr.eqns:
        if isinstance(inner := eqn.params.get("loop"), Loop):
            costs.append(_of_loop(Planned.of(inner)))
        elif eqn.primitive.name in ("while", "cond"):
            costs += map(_of_jaxpr, jaxprs_in_params(eqn.params))
        elif eqn.primitive.name not in _INDEXING:
            size, terms = sum(getattr(var.aval, "size", 0) for var in eqn.outvars), reduced_size(eqn)
            costs.append(_Cost(size * terms, terms > 1))
    return _Cost(*map(sum, zip(*costs)))
