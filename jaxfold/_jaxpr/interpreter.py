"""Evaluates a jaxpr on values of any kind.

`apply(eqn, inputs)` gives the results of one equation, and `literal(atom)` the value of a literal.
"""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfold._jaxpr.atoms import Atom, as_array, variables
from jaxfold._types import Arrays

T = TypeVar("T")
Apply = Callable[[JaxprEqn, list[T]], Sequence[T]]


def interpret(
    jaxpr: Jaxpr, consts: Sequence[T], arguments: Sequence[T], apply: Apply[T], literal: Callable[[Literal], T]
) -> list[T]:
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*consts, *arguments], strict=True))
    return read(advance(jaxpr, known, apply, literal), jaxpr.outvars, literal)


def advance(jaxpr: Jaxpr, known: Mapping[Var, T], apply: Apply[T], literal: Callable[[Literal], T]) -> dict[Var, T]:
    """`known`, and the results of the equations that it lacks and whose inputs can be had."""
    values = dict(known)
    for eqn in jaxpr.eqns:
        is_done = eqn.outvars and eqn.outvars[0] in known
        if not is_done and all(var in values for var in variables(eqn.invars)):
            values.update(zip(eqn.outvars, apply(eqn, read(values, eqn.invars, literal)), strict=True))
    return values


def read(values: Mapping[Var, T], atoms: Iterable[Atom], literal: Callable[[Literal], T]) -> list[T]:
    return [literal(atom) if isinstance(atom, Literal) else values[atom] for atom in atoms]


def replay(jaxpr: Jaxpr, consts: Arrays, arguments: Arrays, apply: Apply[jax.Array]) -> list[jax.Array]:
    """`interpret` on arrays. `apply` gets a literal as the number that it is, so it stays one, and stays weak."""
    results = interpret(jaxpr, consts, arguments, apply, lambda atom: atom.val)
    return [as_array(atom) if isinstance(atom, Literal) else result for atom, result in zip(jaxpr.outvars, results)]
