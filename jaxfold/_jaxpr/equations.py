"""What one equation does, and applying it again."""

import contextlib
import math
from collections.abc import Sequence

import jax
from jax import lax
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.draws import drawing_as
from jaxfold._types import Arrays, Params, Shape

CALLS = {"jit", "closed_call", "core_call", "eval_jaxpr", "remat2", "checkpoint"}
CUSTOM_RULES = {"custom_jvp_call", "custom_vjp_call"}
INDEXED_READS = (lax.gather_p, lax.dynamic_slice_p)
FEW_TERMS = 4  # A sum over the coordinates of a point costs no more than other arithmetic.
MATRIX_SIDE = 8  # With fewer rows or columns, a product uses each element too seldom to be worth preparing.


def callee_of(eqn: JaxprEqn) -> ClosedJaxpr:
    callee = eqn.params["call_jaxpr" if "call_jaxpr" in eqn.params else "jaxpr"]
    return callee if isinstance(callee, ClosedJaxpr) else ClosedJaxpr(callee, ())


def reduced_size(eqn: JaxprEqn) -> int:
    """How many terms go into each element of the result of a dot or a reduction; 1 for other equations."""
    name = eqn.primitive.name
    dims = eqn.params["dimension_numbers"][0][0] if name == "dot_general" else ()
    dims = eqn.params.get("axes", ()) if name.startswith(("reduce_", "arg")) else dims
    return math.prod(aval_of(eqn.invars[0]).shape[dim] for dim in dims)


def is_matrix_product(shapes: Sequence[Shape], params: Params) -> bool:
    """Whether a `dot_general` of these shapes has rows and columns of its own, beside the axes of any tile."""
    sides = zip(shapes, *params["dimension_numbers"])
    free = ([size for dim, size in enumerate(shape) if dim not in (*summed, *batch)] for shape, summed, batch in sides)
    return min(map(math.prod, free)) >= MATRIX_SIDE


def is_default(params: Params) -> bool:
    """Whether a `dot_general` with these parameters asks for no precision."""
    return params["precision"] in (None, (lax.Precision.DEFAULT,) * 2, lax.DotAlgorithmPreset.DEFAULT)


def allows_tf32(params: Params) -> bool:
    """Whether XLA would let a GPU round the float32 factors of a `dot_general` with these parameters."""
    if isinstance(precision := params["precision"], tuple) and not isinstance(precision, lax.DotAlgorithm):
        return lax.Precision.HIGHEST not in precision
    return is_default(params) or precision == lax.DotAlgorithmPreset.TF32_TF32_F32


def rebind(eqn: JaxprEqn, arguments: Arrays, **changes: object) -> list[jax.Array]:
    """Applies the equation's primitive again, keeping the user's source line."""
    with at_line_of(eqn), drawing_as(eqn):
        results = eqn.primitive.bind(*arguments, **eqn.primitive.get_bind_params({**eqn.params, **changes}))
    return list(results) if eqn.primitive.multiple_results else [results]


def at_line_of(eqn: JaxprEqn) -> contextlib.AbstractContextManager[None]:
    """What a library's `jit` holds has no line of the user's, so it keeps that of the call."""
    has_line = source_info_util.summarize(eqn.source_info)
    return source_info_util.user_context(eqn.source_info.traceback if has_line else None)
