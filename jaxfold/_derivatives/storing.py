"""Stores the wide dots of a small loop that is about to be differentiated, as plain JAX would.

The gradient of `logsumexp(x @ y.T)` takes three matrix products if the logits are kept, and five if each backward loop
computes them again. That is a fair price for memory, but only where there is much to save. The same goes for the dots
of a recurrence's state with its weights.
"""

import math

import jax
from jax import lax
from jax.extend.core import Var

from jaxfold._derivatives.calculus import pick, size_in_bytes
from jaxfold._derivatives.cotangents import stateless
from jaxfold._derivatives.cuts import downstream, tapped, upstream
from jaxfold._derivatives.products import layout
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import MATRIX_SIDE, reduced_size
from jaxfold._loop import meshless
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Operand
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays

_LEAST_TERMS = 48  # A narrower dot is computed again sooner than it is read back.
_MOST_BYTES, _MOST_GROWTH = 2**25, 8  # What is stored, and how many times its factors' bytes that may be.


def _may_store(loop: Loop) -> bool:
    return loop.implementation is None and not loop.effects and not meshless.in_body()


def dots_worth_storing(loop: Loop) -> list[Var]:
    """Of the `lift` of a flat loop."""
    if not _may_store(loop) or not loop.share or loop.step or loop.key:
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


def dots_worth_stacking(loop: Loop) -> list[Var]:
    """Those in the step of a flat recurrence that depend on its state."""
    if not _may_store(loop) or loop.combine or loop.key:
        return []
    step = loop.part("step")
    long = (eqn for eqn in step.jaxpr.eqns if eqn.primitive is lax.dot_general_p and reduced_size(eqn) >= _LEAST_TERMS)
    dots = [var for eqn in long for var in eqn.outvars if var in step.stateful]
    size = math.prod(loop.extents) * size_in_bytes(map(aval_of, dots))
    return dots if 0 < size <= _MOST_BYTES and all(aval_of(dot).dtype.kind == "f" for dot in dots) else []


def stacking(loop: Loop, dots: list[Var]) -> Loop:
    """The loop with `dots` as its last outputs."""
    step = loop.part("step")
    return loop.replace(
        step=step.rebuilt(step.jaxpr.invars, [*step.jaxpr.outvars, *dots], step.jaxpr.eqns),
        stacked_dims=(*loop.out_dims[loop.final_count :], *[layout(loop)] * len(dots)),
        note="the dots of its state are stored for the derivative: that is faster, and they are small",
    )


def recalling(loop: Loop, dots: list[Var], stacked: Arrays) -> Loop:
    """The loop that reads the values of `dots`, and computes only their derivatives."""
    step = tapped(loop.part("step"), dots, _recalled)
    loop, given = loop.with_operands(Operand(array, layout(loop)) for array in stacked)
    return loop.replace(step=lambda views, state: step(views, state, views[given])).traced()


@jax.custom_jvp
def _recalled(computed: jax.Array, stored: jax.Array) -> jax.Array:
    return stored


_recalled.defjvp(lambda primals, tangents: (primals[1], tangents[0]))
