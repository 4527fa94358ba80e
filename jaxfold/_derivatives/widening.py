"""Keeps 16-bit cotangents in float32 on their way into a sum.

JAX gives the cotangent of a float16 value that dtype. Each of 4096 terms of 2**-26 would then be 0, though their sum
is a fine float16. What is computed from the primal values alone stays as it is, since it must repeat the forward pass.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxprs_in_params

from jaxfold._derivatives.calculus import is_inexact, widen
from jaxfold._loop import meshless
from jaxfold._loop.inline import CALLS, aval_of, callee_of, equations, read, rebind
from jaxfold._loop.spec import plain, wide

Arrays = Sequence[jax.Array]
Types = Sequence[jax.Array | jax.core.ShapedArray]
_DTYPE_PARAMS = ("new_dtype", "preferred_element_type", "out_dtype")


def widely(transposed: Callable[[list[jax.Array]], Arrays], types: Types, seeds: Arrays) -> list[jax.Array]:
    """`transposed(seeds)`, with all that follows from the seeds in float32 at least. They may be wider than `types`."""
    closed, _ = meshless.trace(transposed, list(map(plain, types)))
    arrays = [*types, *(aval_of(var) for eqn in equations(closed.jaxpr) for var in eqn.outvars)]
    if not any(_is_narrow(aval) for aval in arrays if hasattr(aval, "dtype")):
        return meshless.evaluate(closed.jaxpr, closed.consts, *seeds)
    return _call(closed, [True] * len(seeds), *seeds)


def _is_narrow(aval: jax.Array | jax.core.ShapedArray) -> bool:
    return wide(aval.dtype) != aval.dtype


def _call(closed: ClosedJaxpr, seeded: Sequence[bool], *arguments: jax.Array) -> list[jax.Array]:
    jaxpr = closed.jaxpr
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *arguments], strict=True))
    cotangents = {id(var) for var, is_seeded in zip(jaxpr.invars, seeded) if is_seeded}
    for eqn in jaxpr.eqns:
        inputs, follows = [read(values, atom) for atom in eqn.invars], [id(atom) in cotangents for atom in eqn.invars]
        values.update(zip(eqn.outvars, _apply(eqn, inputs, follows) if any(follows) else rebind(eqn, inputs)))
        cotangents.update(id(var) for var in eqn.outvars if any(follows) and is_inexact(var.aval))
    return widen(read(values, atom) for atom in jaxpr.outvars)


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
