"""Cutting a flat function of a loop in two at some of its variables."""

from collections.abc import Callable, Iterator, Mapping, Sequence

import jax
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxfold._derivatives.flow import result_sources
from jaxfold._jaxpr.atoms import Atom, aval_of, variables
from jaxfold._loop import meshless
from jaxfold._loop.spec import Part, plain


def upstream(part: Part, cut: Sequence[Atom]) -> Part:
    """The function of the views alone that computes `cut`."""
    eqns = [eqn for eqn in part.jaxpr.eqns if not part.stateful.reach(eqn.invars)]
    return part.rebuilt(part.jaxpr.invars[: len(part.uses)], cut, eqns)


def downstream(part: Part, cut: Sequence[Var]) -> Part:
    """`part` with the values of `cut` as one more state."""
    given = {var: Var(var.aval) for var in cut}
    eqns = [eqn.replace(invars=_renamed(eqn.invars, given)) for eqn in part.jaxpr.eqns]
    return part.rebuilt([*part.jaxpr.invars, *given.values()], _renamed(part.jaxpr.outvars, given), eqns)


def tapped(part: Part, cut: Sequence[Var], join: Callable[[jax.Array, jax.Array], jax.Array] = lax.add) -> Part:
    """`part` with one more state, which is joined to `cut`. If it is added, its cotangents are those of `cut`.

    What does not depend on the state reads them as they were, so no path is counted twice.
    """
    taps, sums = ({var: Var(var.aval) for var in cut} for _ in range(2))

    def additions(defined: Sequence[Var]) -> Iterator[JaxprEqn]:
        for var in (var for var in defined if var in taps):
            (eqn,) = meshless.trace(join, plain(aval_of(var)), plain(aval_of(var)))[0].eqns
            yield eqn.replace(invars=[var, taps[var]], outvars=[sums[var]])

    eqns = list(additions(part.jaxpr.invars))
    for eqn in part.jaxpr.eqns:
        eqns.append(eqn.replace(invars=_renamed(eqn.invars, sums)) if part.stateful.reach(eqn.outvars) else eqn)
        eqns += additions(eqn.outvars)
    return part.rebuilt([*part.jaxpr.invars, *taps.values()], _renamed(part.jaxpr.outvars, sums), eqns)


def _renamed(atoms: Sequence[Atom], names: Mapping[Var, Var]) -> list[Atom]:
    return [atom if isinstance(atom, Literal) else names.get(atom, atom) for atom in atoms]


def prologue_results(part: Part, operands: Sequence[int]) -> list[Var]:
    """The variables through which the derivatives of `operands` reach the results, or what depends on the state."""
    inputs = [atom for eqn in part.jaxpr.eqns if part.stateful.reach(eqn.outvars) for atom in eqn.invars]
    cut = [var for var in dict.fromkeys(variables([*inputs, *part.jaxpr.outvars])) if var not in part.stateful]
    return [var for var, sources in zip(cut, result_sources(upstream(part, cut))) if not sources.isdisjoint(operands)]
