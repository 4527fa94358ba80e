"""Random plain functions give the same values, types, derivatives and effects under `jf.fuse`, and really are fused.

JAXFOLD_PROPERTY_CASES sets how many seeds run, and JAXFOLD_PROPERTY_FIRST the first of them. A test's name lists the
features of its seed, and a failure prints its source.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe
from oracles import normal, quick_jit, wide
from random_programs import KINDS, Program

import jaxfold as jf

FIRST = int(os.environ.get("JAXFOLD_PROPERTY_FIRST", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXFOLD_PROPERTY_CASES", 2 * len(KINDS))))


def is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def pulled_back(function):
    """The results, and the gradients for a fixed cotangent. What is not finite gets none."""

    def both(floats, rest):
        def loss(floats):
            results = function(floats, rest)
            leaves = filter(is_float, jax.tree.leaves(results))
            weights = lambda leaf: normal(0, leaf.shape, dtype=np.float16).astype(leaf.dtype)
            return sum(
                ((jnp.where(jnp.isfinite(leaf), leaf, 0) * weights(leaf)).sum() for leaf in leaves), 0.0
            ), results

        return jax.grad(loss, has_aux=True)(floats)[::-1]

    return both


def pushed_forward(function):
    def both(floats, rest):
        tangents = [jnp.asarray(normal(n, leaf.shape, dtype=np.float16), leaf.dtype) for n, leaf in enumerate(floats)]
        results, moved = jax.jvp(lambda floats: function(floats, rest), [floats], [tangents])
        return results, list(filter(is_float, jax.tree.leaves(moved)))

    return both


def batched(function):
    def over_two(floats, rest):
        (x, *others), (ids, *more) = floats, rest
        return jax.vmap(lambda x, ids: function([x, *others], [ids, *more]))(jnp.stack([x, -x]), jnp.stack([ids, ~ids]))

    return over_two


def transformed(program, fuse, seen):
    """A function of the floats and the other arguments."""
    plain = program.defined(seen)
    flat = lambda floats, rest: plain(*floats, *rest)
    if program.outside == "fuse_of_gradient":
        return fuse(pulled_back(flat))
    transforms = {
        "gradient": [pulled_back],
        "tangent": [pushed_forward],
        "batched": [batched],
        "batched_gradient": [batched, pulled_back],
        "checkpointed_gradient": [jax.checkpoint, pulled_back],
        "second_order": [pulled_back, pushed_forward],
    }
    return functools.reduce(lambda f, transform: transform(f), transforms.get(program.outside, []), fuse(flat))


def run(program, fuse, arguments):
    """The leaves of the results, and what the effect saw."""
    seen = []
    function = transformed(program, fuse, seen)
    compiled = function if program.outside == "eager" else quick_jit(function)
    results = jax.tree.leaves(compiled(*jax.tree.map(jnp.asarray, arguments)))
    jax.block_until_ready(results)
    jax.effects_barrier()
    return results, np.sort(np.array(seen, float).ravel())


def outside_kernels(jaxpr):
    for eqn in jaxpr.eqns:
        yield eqn
        yield from (inner for body in jaxprs_in_params(eqn.params) for inner in outside_kernels(body))


def what_stayed(program, function, arguments):
    """The operations outside kernels that the program's row of the table should have removed."""
    jaxpr = jax.make_jaxpr(function)(*arguments).jaxpr
    eqns = list(outside_kernels(pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]))
    if program.kind in ("scan", "cumulative"):
        is_own = lambda eqn: eqn.primitive.name == "scan" and eqn.params["length"] != 2  # `lax.map` has two steps.
        return [eqn for eqn in eqns if is_own(eqn) or eqn.primitive.name.startswith("cum")]
    large = {program.sizes["M"], program.sizes["D" if program.kind == "scatter" else "N"]}
    if program.kind == "scatter":  # `y` is as large as the messages, and so is its gradient.
        return [eqn for eqn in eqns if eqn.primitive.name == "gather" and large <= set(eqn.outvars[0].aval.shape)]
    return [eqn for eqn in eqns if any(large <= set(getattr(var.aval, "shape", ())) for var in eqn.outvars)]


def error(got, wanted):
    """The largest difference where `wanted` is finite."""
    got, wanted = wide((got, wanted))
    with np.errstate(invalid="ignore"):
        differences = abs(got.astype(float) - wanted)[np.isfinite(wanted)]
    return np.nan_to_num(differences, nan=np.inf).max(initial=0)


def tolerance(program, wanted):
    """A few roundings of the result's own scale, and of terms of the order of 1 that may have cancelled in it."""
    if not is_float(wanted):
        return 0
    rounding = max(2 * jnp.finfo(program.dtype).eps, 32 * jnp.finfo(jnp.promote_types(program.dtype, "float32")).eps)
    return float(rounding) * (abs(wide(wanted)).max(where=np.isfinite(wide(wanted)), initial=0) + 1)


def own_errors(program, arguments, results):
    """How far the unfused results are from those in float64. That of float64 is float32's, less its 29 further bits."""

    def in_dtype(dtype):
        with jax.enable_x64():
            return run(program, lambda f: f, ([leaf.astype(dtype) for leaf in arguments[0]], arguments[1]))[0]

    rough, scale = (in_dtype(np.float32), 2.0**-29) if program.dtype == "float64" else (results, 1)
    return [scale * error(*pair) if is_float(pair[0]) else 0 for pair in zip(rough, in_dtype(np.float64))]


@pytest.fixture(autouse=True)
def flat_memory(seed):
    yield
    if seed % 50 == 49:
        jax.clear_caches()


@pytest.mark.parametrize("seed", SEEDS, ids=lambda seed: "-".join([str(seed), *Program(seed).features]))
def test_fused_programs_agree_with_unfused_ones(seed):
    program = Program(seed)
    print(f"# random_programs.Program({seed}): {program.features}, {program.sizes}\n{program.source}")
    arguments, fuse = program.arguments(), functools.partial(jf.fuse, implementation="kernel")
    with jax.enable_x64(program.dtype == "float64"):
        expected, effects = run(program, lambda f: f, arguments)
        try:
            stayed = what_stayed(program, transformed(program, fuse, []), arguments)
        except jf.UnsupportedError:
            if not program.may_stay:
                raise
            stayed, fuse = [], jf.fuse
        assert program.may_stay or not stayed
        results, own_effects = run(program, fuse, arguments)

    types = lambda leaves: [(leaf.shape, leaf.dtype, leaf.weak_type) for leaf in leaves]
    assert types(results) == types(expected)
    np.testing.assert_allclose(own_effects, effects, atol=4 * tolerance(program, effects))
    slack = None
    for number, (got, wanted) in enumerate(zip(results, expected)):
        message = f"result {number}:\n{got}\nshould be\n{wanted}"
        if program.outside in ("plain", "batched", "eager") and program.kind != "masked":
            is_special = ~np.isfinite(wide(wanted))
            np.testing.assert_array_equal(wide(got)[is_special], wide(wanted)[is_special], message)
        if error(got, wanted) > tolerance(program, wanted):
            slack = slack or own_errors(program, arguments, expected)
            assert error(got, wanted) <= tolerance(program, wanted) + 4 * slack[number], message
