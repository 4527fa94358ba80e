"""Which operands and state leaves a derivative can flow from."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax.extend.core import Jaxpr, JaxprEqn, Literal

from jaxfold._derivatives.calculus import is_inexact
from jaxfold._loop.spec import Loop, Part

# Operand `n` is the source `n`, and state leaf `n` is the source `~n`.
Sources = frozenset[int]


def trace_sources(part: Part, *states: Sequence[Sources], stops: Sequence[str] = ()) -> Callable[[Any], Sources]:
    """Maps each variable of `part` to the sources that reach it through floats alone, and not through `stops`."""
    inputs = [frozenset({number}) for number in part.uses] + [leaf for state in states for leaf in state]
    return _traced(part.jaxpr, inputs, stops)


def _traced(jaxpr: Jaxpr, inputs: Sequence[Sources], stops: Sequence[str]) -> Callable[[Any], Sources]:
    found: dict[Any, Sources] = defaultdict(frozenset, zip(jaxpr.invars, inputs, strict=True))

    def sources_of(atom: Any) -> Sources:
        is_float = not isinstance(atom, Literal) and hasattr(atom.aval, "dtype") and is_inexact(atom.aval)
        return found[atom] if is_float else frozenset()

    for eqn in jaxpr.eqns:
        if eqn.primitive.name == "cond":  # A masked step does not mix the leaves of the state.
            for branch in eqn.params["branches"]:
                inner = _traced(branch.jaxpr, list(map(sources_of, eqn.invars[1:])), stops)
                for var, result in zip(eqn.outvars, branch.jaxpr.outvars):
                    found[var] |= inner(result)
        elif eqn.primitive.name not in stops:
            found.update(dict.fromkeys(eqn.outvars, frozenset().union(*map(sources_of, eqn.invars))))
    return sources_of


def result_sources(part: Part, *states: Sequence[Sources]) -> list[Sources]:
    return list(map(trace_sources(part, *states, stops=["stop_gradient"]), part.jaxpr.outvars))


def any_result_sources(part: Part, *states: Sequence[Sources]) -> Sources:
    return frozenset().union(*result_sources(part, *states))


def own_sources(count: int, first: int = 0) -> list[Sources]:
    """The sources of a state before any step."""
    return [frozenset({~leaf}) for leaf in range(first, first + count)]


class Flow(NamedTuple):
    state: list[Sources]
    outputs: list[Sources]


def flow_of(loop: Loop) -> Flow:
    """What reaches each state leaf and each output, after any number of steps."""
    count = len(loop.state_avals)
    state = [own | entered for own, entered in zip(own_sources(count), result_sources(loop.part("enter")))]
    while True:
        results = result_sources(loop.part("step"), state)
        grown = [old | new for old, new in zip(state, results)]
        if grown == state:
            return Flow(state, result_sources(loop.part("leave"), state) + results[count:])
        state = grown


def reached(sources: Sequence[Sources], moving: Sequence[int]) -> list[int]:
    """The numbers of the entries that one of the operands in `moving` reaches."""
    return [number for number, found in enumerate(sources) if not found.isdisjoint(moving)]


def keeps_elements(eqn: JaxprEqn) -> bool:
    """Whether the equation only adds or removes dimensions of size 1, or casts to a float at least as precise."""
    name = eqn.primitive.name
    if name not in ("convert_element_type", "broadcast_in_dim", "reshape", "squeeze", "reduce_sum", "copy"):
        return False
    before: Any = eqn.invars[0].aval
    after: Any = eqn.outvars[0].aval
    if name == "convert_element_type":
        return before.dtype == after.dtype or (
            _is_real(before) and _is_real(after) and after.dtype.itemsize > before.dtype.itemsize
        )
    order = eqn.params.get("dimensions" if name == "reshape" else "broadcast_dimensions") or ()
    return list(order) == sorted(order) and [n for n in before.shape if n != 1] == [n for n in after.shape if n != 1]


def copy_among(part: Part, atom: Any, candidates: Sequence[Any]) -> int | None:
    """The number of a candidate that is sure to equal `atom`. All are variables of `part`."""
    origins: dict[Any, Any] = {}
    for eqn in filter(keeps_elements, part.jaxpr.eqns):
        if not isinstance(eqn.invars[0], Literal):
            origins[eqn.outvars[0]] = origins.get(eqn.invars[0], eqn.invars[0])

    def identity(var: Any) -> Any:
        return object() if isinstance(var, Literal) else (origins.get(var, var), var.aval.shape, var.aval.dtype)

    return next((number for number, var in enumerate(candidates) if identity(var) == identity(atom)), None)


def _is_real(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.floating)
