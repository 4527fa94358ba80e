"""Cutting a flat function of a loop in two at some of its variables."""

from collections.abc import Sequence

from jax.extend.core import Literal, Var

from jaxfold._derivatives.flow import result_sources
from jaxfold._jaxpr.atoms import Atom, variables
from jaxfold._loop.spec import Part


def upstream(part: Part, cut: Sequence[Atom]) -> Part:
    """The function of the views alone that computes `cut`."""
    eqns = [eqn for eqn in part.jaxpr.eqns if not part.stateful.reach(eqn.invars)]
    return part.rebuilt(part.jaxpr.invars[: len(part.uses)], cut, eqns)


def downstream(part: Part, cut: Sequence[Var]) -> Part:
    """`part` with the values of `cut` as one more state."""
    given = {var: Var(var.aval) for var in cut}

    def renamed(atoms: Sequence[Atom]) -> list[Atom]:
        return [atom if isinstance(atom, Literal) else given.get(atom, atom) for atom in atoms]

    eqns = [eqn.replace(invars=renamed(eqn.invars)) for eqn in part.jaxpr.eqns]
    return part.rebuilt([*part.jaxpr.invars, *given.values()], renamed(part.jaxpr.outvars), eqns)


def prologue_results(part: Part, operands: Sequence[int]) -> list[Var]:
    """The variables through which the derivatives of `operands` reach the results, or what depends on the state."""
    inputs = [atom for eqn in part.jaxpr.eqns if part.stateful.reach(eqn.outvars) for atom in eqn.invars]
    cut = [var for var in dict.fromkeys(variables([*inputs, *part.jaxpr.outvars])) if var not in part.stateful]
    return [var for var, sources in zip(cut, result_sources(upstream(part, cut))) if not sources.isdisjoint(operands)]
