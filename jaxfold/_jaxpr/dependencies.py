"""What each variable of a jaxpr is computed from.

The caller labels each input with a set of sources, and the interpreter carries those sets forward.
"""

import itertools
from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var
from jax.interpreters import partial_eval as pe

from jaxfold._jaxpr.atoms import Atom, holds_floats
from jaxfold._jaxpr.interpreter import Apply, advance

Sources = frozenset[int]
NO_SOURCES: Sources = frozenset()

Growing = TypeVar("Growing", bool, Sources)


def union(sources: Iterable[Sources]) -> Sources:
    return NO_SOURCES.union(*sources)


def mixing(eqn: JaxprEqn, inputs: Sequence[Sources]) -> list[Sources]:
    """The plainest rule: each result of an equation depends on all its inputs."""
    return [union(inputs)] * len(eqn.outvars)


class Dependencies:
    """The sources of each variable, given those of the inputs. `atom in dependencies` says that it has some."""

    def __init__(self, jaxpr: Jaxpr, inputs: Sequence[Sources], rule: Apply[Sources] = mixing) -> None:
        known = dict.fromkeys(jaxpr.constvars, NO_SOURCES) | dict(zip(jaxpr.invars, inputs, strict=True))
        self._sources = advance(jaxpr, known, rule, lambda literal: NO_SOURCES)
        self.results = [self[atom] for atom in jaxpr.outvars]

    def __getitem__(self, atom: Atom) -> Sources:
        return NO_SOURCES if isinstance(atom, Literal) else self._sources[atom]

    def __contains__(self, atom: Atom) -> bool:
        return bool(self[atom])

    def reach(self, atoms: Iterable[Atom]) -> bool:
        return any(atom in self for atom in atoms)


def dependents(jaxpr: Jaxpr, inputs: Iterable[Var], rule: Apply[Sources] = mixing) -> Dependencies:
    """Holds these inputs of `jaxpr`, and all that is computed from them."""
    chosen = set(inputs)
    return Dependencies(jaxpr, [frozenset({0}) if var in chosen else NO_SOURCES for var in jaxpr.invars], rule)


def through_floats(jaxpr: Jaxpr, inputs: Sequence[Sources], stops: Sequence[str] = ()) -> Dependencies:
    """Follows only real and complex values, and none through the primitives named in `stops`."""

    def of_floats(atoms: Sequence[Atom], sources: Sequence[Sources]) -> list[Sources]:
        return [each if holds_floats(atom) else NO_SOURCES for atom, each in zip(atoms, sources, strict=True)]

    def rule(eqn: JaxprEqn, inputs: Sequence[Sources]) -> list[Sources]:
        if eqn.primitive.name == "cond":  # A masked step does not mix the leaves of the state.
            branches = [through_floats(branch.jaxpr, inputs[1:], stops).results for branch in eqn.params["branches"]]
            return list(map(union, zip(*branches)))
        return of_floats(eqn.outvars, mixing(eqn, [] if eqn.primitive.name in stops else inputs))

    return Dependencies(jaxpr, of_floats(jaxpr.invars, inputs), rule)


def inputs_read(jaxpr: Jaxpr, results: Sequence[bool]) -> list[bool]:
    """Which inputs the chosen results need. JAX's own rules look inside calls and control flow."""
    return pe.dce_jaxpr(jaxpr, list(results))[1]


def needed_sources(jaxpr: Jaxpr, inputs: Sequence[Sources]) -> list[Sources]:
    """The sources of each result by `inputs_read`, for a jaxpr whose calls would make `mixing` too coarse."""
    results = range(len(jaxpr.outvars))
    return [union(itertools.compress(inputs, inputs_read(jaxpr, [n == own for n in results]))) for own in results]


def fixed_point(step: Callable[[list[Growing]], Sequence[Growing]], start: Sequence[Growing]) -> list[Growing]:
    """Adds the first results of `step` to its arguments until they stop growing."""
    current = list(start)
    while (grown := [old | new for old, new in zip(current, step(current))]) != current:
        current = grown
    return current
