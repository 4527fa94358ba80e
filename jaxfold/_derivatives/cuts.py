"""Cutting a flat function of a loop in two at some of its variables."""

from collections.abc import Sequence
from typing import Any

from jax.extend.core import Literal, Var

from jaxfold._derivatives.flow import result_sources
from jaxfold._loop.spec import Part


def follows_state(part: Part) -> set[Any]:
    """The variables that depend on the state in any way."""
    found = set(part.jaxpr.invars[len(part.uses) :])
    for eqn in part.jaxpr.eqns:
        if not found.isdisjoint(variables(eqn.invars)):
            found.update(eqn.outvars)
    return found


def variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def upstream(part: Part, cut: Sequence[Any]) -> Part:
    """The function of the views alone that computes `cut`."""
    stateful = follows_state(part)
    eqns = [eqn for eqn in part.jaxpr.eqns if stateful.isdisjoint(variables(eqn.invars))]
    return part.rebuilt(part.jaxpr.invars[: len(part.uses)], cut, eqns)


def downstream(part: Part, cut: Sequence[Any]) -> Part:
    """`part` with the values of `cut` as one more state."""
    given = {var: Var(var.aval) for var in cut}

    def renamed(atoms: Sequence[Any]) -> list[Any]:
        return [atom if isinstance(atom, Literal) else given.get(atom, atom) for atom in atoms]

    eqns = [eqn.replace(invars=renamed(eqn.invars)) for eqn in part.jaxpr.eqns]
    return part.rebuilt([*part.jaxpr.invars, *given.values()], renamed(part.jaxpr.outvars), eqns)


def prologue_results(part: Part, operands: Sequence[int]) -> list[Any]:
    """The variables through which the derivatives of `operands` reach the results, or what depends on the state."""
    stateful = follows_state(part)
    inputs = [atom for eqn in part.jaxpr.eqns if not stateful.isdisjoint(eqn.outvars) for atom in eqn.invars]
    cut = [var for var in dict.fromkeys(variables([*inputs, *part.jaxpr.outvars])) if var not in stateful]
    return [var for var, sources in zip(cut, result_sources(upstream(part, cut))) if not sources.isdisjoint(operands)]
