"""Finds the sums that a derivative must compute again with the very same rounding.

A softmax saves its largest logit, and the backward pass takes `exp(logit - saved)` of logits that it computes again.
Near 1e8 floats lie 8 apart, so a dot whose terms were added in another order would be off by a factor of `exp(8)`.
"""

from collections.abc import Iterator

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import reduced_size
from jaxfold._loop.decompositions import decomposition
from jaxfold._loop.inline import equations, within
from jaxfold._loop.spec import ADDITION, Loop

_ORDERINGS = {"max", "min", "lt", "le", "gt", "ge"}
_SUMS = {"dot_general", "reduce_sum", "reduce_prod"}


def recomputed_sums(loop: Loop) -> tuple[int, ...]:
    """`Loop.recomputed` for a flat loop: the sums of its prologue, if its `combine` ranks floats."""
    merges = equations(loop.part("combine").jaxpr) if loop.combine else ()
    ranked = (aval_of(eqn.invars[0]).dtype for eqn in merges if eqn.primitive.name in _ORDERINGS)
    if not any(jnp.issubdtype(dtype, jnp.floating) for dtype in ranked):
        return loop.recomputed
    step = loop.part("step")
    prologue = [inner for eqn in step.jaxpr.eqns if not step.stateful.reach(eqn.outvars) for inner in _as_run(eqn)]
    lengths = {reduced_size(eqn) for eqn in prologue if eqn.primitive.name in _SUMS}
    lengths |= {eqn.params["loop"].length for eqn in prologue if "loop" in eqn.params}
    if lengths - {1}:
        # Where one element has all the weight, its sum over a leaf's cotangent then cancels the total's exactly.
        lengths |= {aval.size for aval in loop.state_avals}
    return tuple(sorted({ADDITION, *lengths, *loop.recomputed} - {1}))


def _as_run(eqn: JaxprEqn) -> Iterator[JaxprEqn]:
    """The equations within `eqn`, and those that a kernel will have in their place: a convolution holds sums too."""
    for inner in within(eqn):
        yield inner
        if simpler := decomposition(inner):
            for part in jax.make_jaxpr(simpler)(*map(aval_of, inner.invars)).eqns:
                yield from _as_run(part)
