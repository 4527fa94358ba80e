"""What the tests of `jf.fuse` share. Their oracle is the same function without it."""

import functools

import jax
import jax.numpy as jnp
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe
from oracles import KERNEL, assert_gradients_close

import jaxfold as jf
from jaxfold._fuse.notes import listening

fused = functools.partial(jf.fuse, **KERNEL)


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def floats(*shapes, dtype=jnp.float32):
    return [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes]


def outside_kernels(function, *arguments):
    """The equations that are needed, at any depth."""

    def within(jaxpr):
        for eqn in jaxpr.eqns:
            yield eqn
            yield from (inner for body in jaxprs_in_params(eqn.params) for inner in within(body))

    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    return list(within(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))


def loops(function, *arguments):
    eqns = outside_kernels(function, *arguments)
    return [eqn.params["loop"] for eqn in eqns if eqn.primitive.name in ("jaxfold_fold", "jaxfold_scatter")]


def largest(function, *arguments):
    """The most elements of any array that it makes."""
    return max(getattr(var.aval, "size", 0) for eqn in outside_kernels(function, *arguments) for var in eqn.outvars)


def notes(function, *arguments):
    """What `explain` says of `fuse`, without the time that it takes to plan kernels."""
    with listening() as lines:
        jax.make_jaxpr(function)(*arguments)
    return "\n".join(lines)


def assert_fuses(function, *arguments, passes=1, tolerance=1e-4):
    assert len(loops(fused(function), *arguments)) == passes
    assert_gradients_close(fused(function), function, *arguments, tolerance=tolerance)
