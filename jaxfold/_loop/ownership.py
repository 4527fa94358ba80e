"""Which parts of its own state a step hands to a loop or a branch for good, so that they need no copy."""

from jax import lax
from jax.extend.core import JaxprEqn, Var

from jaxfold._jaxpr.atoms import Atom, variables
from jaxfold._jaxpr.copies import copy_among, relabels
from jaxfold._loop.spec import Part, fold_p

_CONTROL = (lax.cond_p, lax.while_p)


def handed_on(step: Part) -> set[Var]:
    """The inputs of its loops and branches that are a leaf of its state, perhaps updated, which no other reads."""
    takers = (eqn for eqn in step.jaxpr.eqns if eqn.primitive in (fold_p, *_CONTROL))
    return {var for eqn in takers for var in variables(eqn.invars) if var in step.stateful and _is_handed_on(step, var)}


def leaves_taken_over(eqn: JaxprEqn, spent: set[Var]) -> list[int]:
    """The leaves of an inner loop that start as one of `spent`."""
    starts = (_start(eqn, leaf) for leaf in range(len(eqn.params["loop"].state_avals)))
    return [leaf for leaf, start in enumerate(starts) if isinstance(start, Var) and start in spent]


def _start(eqn: JaxprEqn, leaf: int) -> Atom | None:
    """The input that this leaf of an inner fold starts as, if the fold reads it for nothing else."""
    loop = eqn.params["loop"]
    enter = loop.part("enter")
    argument = copy_among(enter.jaxpr, enter.jaxpr.outvars[leaf], enter.jaxpr.invars)
    if loop.grid or argument is None:
        return None
    others = [part for name, part in loop.functions() if name != "enter"]
    others.append(enter.only([other != leaf for other in range(len(loop.state_avals))]))
    array = loop.array_numbers[enter.uses[argument]]
    is_read = any(loop.array_numbers[number] == array for part in others for number in part.uses)
    return None if is_read else eqn.invars[array]


def _is_handed_on(step: Part, atom: Atom) -> bool:
    """Whether `atom` comes from a leaf of the state by updates alone, and each link of that chain has one reader."""
    jaxpr = step.jaxpr
    if sum(each is atom for each in (*jaxpr.outvars, *(each for eqn in jaxpr.eqns for each in eqn.invars))) > 1:
        return False
    eqn = next((eqn for eqn in jaxpr.eqns if any(var is atom for var in eqn.outvars)), None)
    if eqn is None:
        return any(var is atom for var in jaxpr.invars[len(step.uses) :])
    if eqn.primitive in _CONTROL:  # Its results lie in places that are its own, or that it took over.
        return True
    if eqn.primitive is not fold_p:
        is_update = eqn.primitive.name.startswith("scatter") or eqn.primitive is lax.dynamic_update_slice_p
        return (is_update or relabels(eqn)) and _is_handed_on(step, eqn.invars[0])
    leave = eqn.params["loop"].part("leave")
    finals = [var is atom for var in eqn.outvars[: len(leave.jaxpr.outvars)]]
    leaves = [leaf for leaf, is_read in enumerate(leave.reads(finals)) if is_read]
    if len(leaves) != 1 or leave.reads([not own for own in finals])[leaves[0]]:
        return False
    return (start := _start(eqn, leaves[0])) is not None and _is_handed_on(step, start)
