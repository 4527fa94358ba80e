"""What one equation does, and applying it again."""

import contextlib
import math

import jax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._types import Arrays

CALLS = {"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}


def callee_of(eqn: JaxprEqn) -> ClosedJaxpr:
    callee = eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]
    return callee if isinstance(callee, ClosedJaxpr) else ClosedJaxpr(callee, ())


def reduced_size(eqn: JaxprEqn) -> int:
    """How many terms go into each element of the result of a dot or a reduction; 1 for other equations."""
    name = eqn.primitive.name
    dims = eqn.params["dimension_numbers"][0][0] if name == "dot_general" else ()
    dims = eqn.params.get("axes", ()) if name.startswith(("reduce_", "arg")) else dims
    return math.prod(aval_of(eqn.invars[0]).shape[dim] for dim in dims)


def rebind(eqn: JaxprEqn, arguments: Arrays, **changes: object) -> list[jax.Array]:
    """Applies the equation's primitive again, keeping the user's source line."""
    with at_line_of(eqn):
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(results) if eqn.primitive.multiple_results else [results]


def at_line_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """What a library's `jit` holds has no line of the user's, so it keeps that of the call."""
    has_line = source_info_util.summarize(eqn.source_info)
    return source_info_util.user_context(eqn.source_info.traceback if has_line else None)
