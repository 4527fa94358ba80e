"""Primitives that kernels compute by way of simpler ones, once JAX's own rules have given their derivatives."""

import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn, jaxpr_as_fun

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.decompositions import convolution, matrices, sorting
from jaxfold._types import Arrays, Params, Shape

Decomposition = Callable[..., Arrays]  # From the inputs of an equation to its results.


def _linear_solve(*inputs: jax.Array, **params: Params) -> Arrays:
    """The inputs are what each of four functions captures, and then the right-hand side."""
    matvec, vecmat, solve, transpose_solve = map(int, params["const_lengths"])
    first = matvec + vecmat
    _, _, solver, _ = params["jaxprs"]
    return jaxpr_as_fun(solver)(*inputs[first : first + solve], *inputs[first + solve + transpose_solve :])


def _scatter_sub(
    operand: jax.Array,
    indices: jax.Array,
    updates: jax.Array,
    *,
    dimension_numbers: lax.ScatterDimensionNumbers,
    mode: lax.GatherScatterMode,
    **_: object,
) -> Arrays:
    return [lax.scatter_add(operand, indices, -updates, dimension_numbers, mode=mode)]


# Each takes the inputs and the parameters.
_RULES: dict[str, Callable[..., Arrays]] = {
    "triangular_solve": matrices.triangular_solve,
    "lu": matrices.lu,
    "lu_pivots_to_permutation": matrices.permutation,
    "cholesky": matrices.cholesky,
    "custom_linear_solve": _linear_solve,
    "sort": sorting.sort,
    "top_k": sorting.top_k,
    **{f"{name}_to": functools.partial(sorting.compare, name) for name in ("lt", "le", "eq")},
    "scatter-sub": _scatter_sub,
    "conv_general_dilated": convolution.convolve,
}


def decomposition(eqn: JaxprEqn) -> Decomposition | None:
    """None if the primitive has none, or none at this size."""
    name, params = eqn.primitive.name, eqn.params
    if name == "call_hi_primitive":  # JAX's own decomposition, as of `searchsorted` since jax 0.11.
        return functools.partial(eqn.primitive.to_lojax, **params)
    if name in ("cond", "platform_index"):
        return _without_mosaic(eqn)
    if name not in _RULES or excess(eqn):
        return None
    if not any(aval_of(var).size for var in eqn.outvars):
        return lambda *_: [jnp.zeros(aval.shape, aval.dtype) for aval in map(aval_of, eqn.outvars)]
    return functools.partial(_RULES[name], **params)


def excess(eqn: JaxprEqn) -> str:
    """Says how an equation is too large to be decomposed, if it is. Beyond these sizes XLA's libraries do better."""
    shapes: list[Shape] = [getattr(atom.aval, "shape", ()) for atom in eqn.invars]
    match eqn.primitive.name:
        case "triangular_solve":
            size, limit, unit = shapes[0][-1], 64, "rows"
        case "lu" | "cholesky":
            size, limit, unit = max(shapes[0][-2:]), 16, "rows" if shapes[0][-2] >= shapes[0][-1] else "columns"
        case "lu_pivots_to_permutation":
            size, limit, unit = eqn.params["permutation_size"], 16, "rows"
        case "sort" | "top_k":
            size, limit, unit = shapes[0][eqn.params["axis" if "axis" in eqn.params else "dimension"]], 64, "items"
        case "conv_general_dilated":
            _, taps, positions = eqn.params["dimension_numbers"]
            size, limit, unit = math.prod(shapes[1][dim] for dim in taps[2:]), 64, "taps"
            # A filter's gradient has the signal for its taps, and a position for each tap of the filter.
            if math.prod(aval_of(eqn.outvars[0]).shape[dim] for dim in positions[2:]) <= limit:
                return ""
        case _:
            return ""
    return f" for {size} {unit}, as the limit is {limit}" if size > limit else ""


def _without_mosaic(eqn: JaxprEqn) -> Decomposition | None:
    """`jnp.diagonal`, and so `det`, has a branch for Pallas alone. Every platform takes the other one."""
    platforms = eqn.params.get("branches_platforms") or eqn.params.get("platforms") or ()
    if set(platforms) != {("mosaic",), None}:
        return None
    default = platforms.index(None)
    if eqn.primitive.name == "platform_index":
        return lambda: [jnp.int32(default)]
    return lambda index, *inputs: jaxpr_as_fun(eqn.params["branches"][default])(*inputs)
