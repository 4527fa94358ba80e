"""Finds plans that would leave a GPU so idle that plain XLA is faster.

A block runs a whole point, so 50 steps of a stencil on one 1024 x 1024 state are one block's work. XLA spreads each
step over the whole GPU, and pays for launching it. With a small state those launches cost more, and the kernel wins.
XLA is chosen where even the kernels' lower bound is above this estimate of its time.
"""

import math
from collections.abc import Callable
from typing import NamedTuple

from jax import lax
from jax.extend.core import Jaxpr, jaxprs_in_params

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import reduced_size
from jaxfold._loop.spec import Loop
from jaxfold._schedule.planned import Planned

_LAUNCH_SECONDS = 2.5e-6  # Measured on an H100, in the `while` loop of a recurrent layer.
_RATE = 3e10  # Operations a second on a multiprocessor, whose operands come from memory.
_PRODUCT_GAIN = 8  # A dot reuses them.
_LEAST_STEP = 2**14  # With fewer operations for each of XLA's launches, a single block is faster.
_INDEXING = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "slice", "rev"}  # These only change addresses.


class _Cost(NamedTuple):
    operations: float
    launches: float  # Those that plain XLA needs, one after another.


def loses_to_xla(loop: Planned, blocks: int, bound: Callable[[], float], multiprocessors: int) -> str | None:
    """`blocks` are those of the kernel that has fewest, and `bound` compiles the kernels for their least time."""
    whole = _of_loop(loop)
    if blocks >= multiprocessors or whole.operations < _LEAST_STEP * whole.launches:
        return None
    xla_seconds = whole.launches * _LAUNCH_SECONDS + whole.operations / (multiprocessors * _RATE)
    if (seconds := bound()) <= xla_seconds:
        return None
    return (
        f"a kernel would leave all but {blocks} of {multiprocessors} multiprocessors idle, and XLA uses them all: "
        f"its bound is {1e3 * seconds:.2g} ms, and XLA should take about {1e3 * xla_seconds:.2g}"
    )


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
            costs.append(_Cost(size * max(1, terms / _PRODUCT_GAIN ** (eqn.primitive is lax.dot_general_p)), terms > 1))
    return _Cost(*map(sum, zip(*costs)))
