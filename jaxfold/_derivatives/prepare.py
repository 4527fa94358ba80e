"""Brings a loop to the form in which it is differentiated."""

from collections.abc import Sequence

from jax.extend.core import JaxprEqn

from jaxfold._derivatives.calculus import primal
from jaxfold._derivatives.flow import flow_of, own_sources, reached, result_sources
from jaxfold._jaxpr.atoms import holds_floats
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._jaxpr.dependencies import through_floats, union
from jaxfold._loop.inline import equations, has_backward_rule, within
from jaxfold._loop.reach import input_sources
from jaxfold._loop.spec import Function, Loop, Part

_EXTREMES = {"max", "min", "reduce_max", "reduce_min", "clamp"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "eq_to", "lt_to", "le_to"}
# These give the same floats in every kernel.
_EXACT = frozenset(
    """abs broadcast_in_dim concatenate dynamic_slice gather max min neg pad reduce_max reduce_min reshape rev select_n
    slice split stack stop_gradient transpose unstack""".split()  # noqa: SIM905
)


def can_use_share(loop: Loop, moving: Sequence[int]) -> bool:
    """Whether derivatives may follow from `share`."""
    if loop.share is None or not set(moving).isdisjoint(loop.part("combine").uses + loop.part("share").uses):
        return False
    count = len(loop.state_avals)
    share, parts = loop.part("share"), union(own_sources(count))
    # Holding the total fixed is sound for the result. For the state itself, what `share` reads must really be fixed.
    if loop.returns_state:
        merged = result_sources(loop.part("combine"), own_sources(count), own_sources(count))
        if any(sources and is_read for sources, is_read in zip(merged, share.reads([True] * count)[count:])):
            return False
    # A float that is computed again may round differently, and then equal nothing in the saved total.
    floats = through_floats(share.jaxpr, input_sources(share, own_sources(count), own_sources(count, count)))
    for eqn in share.jaxpr.eqns:
        inner = {inner.primitive.name for inner in within(eqn)}
        sources = union(floats[atom] for atom in eqn.invars)
        if inner & _COMPARISONS and sources & parts and sources - parts:
            return _is_exact(loop.part("lift")) and _is_exact(loop.part("enter"))
    return True


def splits_ties(loop: Loop) -> bool:
    """Whether the tangents of its states depend on how the steps are grouped, as that of `max(max(a, b), c)` does.

    Each such tangent is valid. But a second derivative goes back through stored states step by step, and is right only
    if the tangent of each follows from that of the one before.
    """
    eqns = list(equations(loop.part("combine").jaxpr)) if loop.combine else []
    stopped = {id(eqn.invars[0]) for eqn in eqns if eqn.primitive.name == "stop_gradient"}
    read = {id(atom) for eqn in eqns if eqn.primitive.name != "stop_gradient" for atom in eqn.invars}
    extremes = (eqn.outvars[0] for eqn in eqns if eqn.primitive.name in _EXTREMES)
    return any(holds_floats(var) and id(var) not in stopped - read for var in extremes)


def _is_exact(part: Part) -> bool:
    def is_rounded(eqn: JaxprEqn) -> bool:
        makes_floats = any(map(holds_floats, eqn.outvars))
        return makes_floats and eqn.primitive.name not in _EXACT and not keeps_elements(eqn)

    return not any(map(is_rounded, part.jaxpr.eqns))


def with_forward_rules(loop: Loop, moving: Sequence[int]) -> Loop:
    """Runs the forward rule of each `custom_vjp` that is being differentiated in its place, as JAX does."""

    def forward(part: Part) -> Function:
        live = reached(flow_of(loop).state, moving)
        return lambda views, *states: primal(part, [views, *states], [moving, *[live] * len(states)])

    ruled = {name: forward(part) for name, part in loop.functions() if has_backward_rule(part.jaxpr.eqns)}
    return loop.replace(**ruled).traced()
