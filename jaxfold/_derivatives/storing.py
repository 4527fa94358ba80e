"""Stores the wide dots of a small loop that is about to be differentiated, as plain JAX would.

The gradient of `logsumexp(x @ y.T)` takes three matrix products if the logits are kept, and five if each backward loop
computes them again. That is a fair price for memory, but only where there is much to save.
"""

import math

from jax.extend.core import Var

from jaxfold._derivatives.calculus import pick, size_in_bytes
from jaxfold._derivatives.cotangents import stateless
from jaxfold._derivatives.cuts import downstream, upstream
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import MATRIX_SIDE, reduced_size
from jaxfold._loop import meshless
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Operand
from jaxfold._loop.spec import Loop

_LEAST_TERMS = 96  # A narrower dot is computed again sooner than it is read back.
_MOST_BYTES, _MOST_GROWTH = 2**25, 8  # What is stored, and how many times its factors' bytes that may be.


def dots_worth_storing(loop: Loop) -> list[Var]:
    """Of the `lift` of a flat loop."""
    is_free = loop.implementation is None and not loop.effects and not meshless.in_body()
    if not is_free or not loop.share or loop.step or loop.key:
        return []
    lift = loop.part("lift")
    dots = [eqn.outvars[0] for eqn in lift.jaxpr.eqns if reduced_size(eqn) >= _LEAST_TERMS]
    dots = [var for var in dots if sum(reduced_size(eqn) > 1 for eqn in upstream(lift, [var]).jaxpr.eqns) == 1]
    avals = list(map(aval_of, dots))
    if not dots or any(aval.dtype not in ("float32", "float64") for aval in avals):
        return []
    # A leaf that is larger than the dots is a product too, as in attention, and then fusing wins at any size.
    is_light = max(aval.size for aval in loop.state_avals) <= max(aval.size for aval in avals)
    factors = {id(array): array for array in pick(loop.operand_values, upstream(lift, dots).uses)}
    most = min(_MOST_BYTES, _MOST_GROWTH * size_in_bytes(list(factors.values())))
    is_small = 0 < math.prod(loop.extents) * size_in_bytes(avals) <= most
    return dots if is_light and is_small and _is_product(loop, dots) else []


def _is_product(loop: Loop, dots: list[Var]) -> bool:
    """Whether the dots make a matrix product. Otherwise reading their factors takes longer than multiplying them."""
    source = upstream(loop.part("lift"), dots)
    terms = math.prod(loop.extents) * max(aval_of(eqn.outvars[0]).size * reduced_size(eqn) for eqn in source.jaxpr.eqns)
    return all(MATRIX_SIDE * array.size <= terms for array in pick(loop.operand_values, source.uses))


def with_dots_stored(loop: Loop, dots: list[Var]) -> Loop:
    lift, note = loop.part("lift"), "its results are stored for the derivative: that is faster, and they are small"
    first = stateless(loop, upstream(lift, dots)).replace(note=note)
    loop, stored = loop.with_operands(map(Operand, dispatch(first), first.out_dims))
    return loop.replace(lift=lambda views: downstream(lift, dots)(views, views[stored]))
