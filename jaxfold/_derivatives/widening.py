"""Keeps 16-bit cotangents in float32 on their way into a sum.

JAX gives the cotangent of a float16 value that dtype. Each of 4096 terms of 2**-26 would then be 0, though their sum
is a fine float16. What is computed from the primal values alone stays as it is, since it must repeat the forward pass.
"""

import functools
import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxfold._derivatives.calculus import widen
from jaxfold._jaxpr.atoms import as_array, aval_of, holds_floats
from jaxfold._jaxpr.dependencies import Sources, dependents, union
from jaxfold._jaxpr.equations import CALLS, callee_of, rebind
from jaxfold._jaxpr.interpreter import interpret
from jaxfold._loop import meshless
from jaxfold._loop.inline import equations
from jaxfold._loop.spec import is_narrow_float, plain, wide
from jaxfold._types import Arrays, Shaped

_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "out_dtype")


def widely(transposed: Callable[[list[jax.Array]], Arrays], types: Sequence[Shaped], seeds: Arrays) -> list[jax.Array]:
    """`transposed(seeds)`, with all that follows from the seeds in float32 at least. They may be wider than `types`."""
    closed, _ = meshless.trace(transposed, list(map(plain, types)))
    arrays = [*types, *(aval_of(var) for eqn in equations(closed.jaxpr) for var in eqn.outvars)]
    if not any(is_narrow_float(aval.dtype) for aval in arrays if hasattr(aval, "dtype")):
        return meshless.evaluate(closed.jaxpr, closed.consts, *seeds)
    return _call(closed, [True] * len(seeds), *seeds)


def _call(closed: ClosedJaxpr, seeded: Sequence[bool], *arguments: jax.Array) -> list[jax.Array]:
    cotangents = dependents(closed.jaxpr, itertools.compress(closed.jaxpr.invars, seeded), _into_floats)

    def apply(eqn: JaxprEqn, inputs: Arrays) -> list[jax.Array]:
        follows = [atom in cotangents for atom in eqn.invars]
        return _apply(eqn, inputs, follows) if any(follows) else rebind(eqn, inputs)

    return widen(interpret(closed.jaxpr, closed.consts, arguments, apply, as_array))


def _into_floats(eqn: JaxprEqn, inputs: Sequence[Sources]) -> list[Sources]:
    return [union(inputs if holds_floats(var) else ()) for var in eqn.outvars]


def _apply(eqn: JaxprEqn, inputs: Arrays, seeded: Sequence[bool]) -> list[jax.Array]:
    name, params = eqn.primitive.name, eqn.params
    if name in CALLS:
        return _call(callee_of(eqn), seeded, *inputs)
    if name == "cond":
        return lax.switch(inputs[0], [functools.partial(_call, b, seeded[1:]) for b in params["branches"]], *inputs[1:])
    if name == "scatter-add":  # Its parameters hold an addition in the old dtype.
        operand, indices, updates = widen(inputs)
        return [lax.scatter_add(operand, indices, updates, params["dimension_numbers"], mode=params["mode"])]
    if "loop" in params or name == "bitcast_convert_type" or any(True for _ in jaxprs_in_params(params)):
        return rebind(eqn, [jnp.asarray(x, aval_of(atom).dtype) for x, atom in zip(inputs, eqn.invars)])
    dtypes = {key: wide(jnp.dtype(params[key])) for key in _DTYPE_PARAMS if params.get(key) is not None}
    return rebind(eqn, widen(inputs), **dtypes)
