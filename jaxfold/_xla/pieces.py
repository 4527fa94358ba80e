"""Takes the pieces of a long, narrow loop side by side, so that XLA has about the square root of its steps to walk."""

import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.equations import rebind
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop import xla
from jaxfold._loop.blocks import has_control
from jaxfold._loop.dims import Dims, index_dtype
from jaxfold._loop.inline import flatten
from jaxfold._loop.rewrite import reindexed, with_guard
from jaxfold._loop.spec import Loop
from jaxfold._plan.split import split
from jaxfold._schedule.features import step_elements
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays

_LEAST_STEPS = 2**10
_NARROW = 2**14  # Elements in one step of the whole grid. With more, a step is worth its turn of XLA's loop.


def run(loop: Loop) -> Arrays:
    """The outputs of any traced loop. Pieces would walk all the steps that bounds skip."""
    is_long = loop.combine and loop.length >= _LEAST_STEPS and not (loop.key or loop.effects or loop.bounds)
    if not is_long or not 0 < math.prod(loop.grid) * step_elements(loop) <= _NARROW:
        return xla.run(loop)
    flat = flatten(loop, primal=True)
    if has_control(flat.part("step")):
        return xla.run(loop)

    def apply(eqn: JaxprEqn, inputs: Arrays) -> Arrays:
        return _walked(eqn.params["loop"].with_values(inputs)) if "loop" in eqn.params else rebind(eqn, inputs)

    closed = jax.make_jaxpr(lambda: split(Planned.of(flat), math.isqrt(loop.length)))()
    return replay(closed.jaxpr, closed.consts, (), apply)


def _walked(loop: Loop) -> Arrays:
    if not isinstance(loop, Planned) or (chunk := loop.chunk) is None:
        return xla.run(loop)
    along, length = len(loop.grid), loop.length
    counters = [loop.counter(axis, index_dtype(2 * length)) for axis in (along - 1, along)]
    position = lambda piece, offset: piece * chunk + offset
    moved = reindexed(loop, along, lambda *at: jnp.minimum(position(*at), length - 1), *counters)
    moved, at = moved.with_operands(counters)
    moved = with_guard(moved, lambda views: position(*views[at]) < length) if length % chunk else moved
    layouts = loop.out_dims[loop.final_count :]
    results = xla.run(moved.replace(length=chunk, chunk=None, stacked_dims=tuple(map(_in_two, layouts))).traced())
    joined = [
        lax.slice_in_dim(lax.collapse(array, dim, dim + 2), 0, length, axis=dim)
        for array, dim in zip(results[loop.final_count :], (dims[-1] or 0 for dims in layouts))
    ]
    return results[: loop.final_count] + joined


def _in_two(dims: Dims) -> Dims:
    """With the dimension of the steps as two: the pieces, and the steps of each."""
    steps = dims[-1] or 0
    return (*(dim if dim is None or dim < steps else dim + 1 for dim in dims[:-2]), steps, steps + 1)
