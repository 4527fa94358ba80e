"""Backward passes that read a row once, leave a recurrence's weights to one product, or meet regrouped states."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, coins, normal, wide
from samples import TEXTBOOK, merge

import jaxfold as jf


def layer_norm(x, gain, shift, residual):
    scaled = lambda moments: (x - moments.mean) * jax.lax.rsqrt(moments.variance + 1e-3) * gain + shift + residual
    return jf.reduce(jf.reducers.moments, x, epilogue=scaled, **KERNEL)


def plain_layer_norm(x, gain, shift, residual):
    return (x - x.mean()) * jax.lax.rsqrt(x.var() + 1e-3) * gain + shift + residual


def derivative_calls(function, *arguments):
    gradient = jax.grad(lambda *arrays: jnp.sin(function(*arrays)).sum(), range(len(arguments)))
    return sum("(derivative)" in title for title, _ in jf.explain(gradient, *arguments).calls)


@pytest.mark.parametrize(
    ("shape", "calls"),
    [((63, 64), 2), ((64, 63), 2), ((64, 64), 1), ((3, 131, 77), 1), ((64, 4096), 1), ((64, 4097), 2), ((2, 4097), 3)],
)
def test_a_norm_gets_all_its_gradients_from_one_pass(shape, calls):
    ours, plain = layer_norm, plain_layer_norm
    for _ in shape[:-1]:
        ours, plain = (jax.vmap(function, (0, None, None, 0)) for function in (ours, plain))
    arrays = normal(0, shape, shape[-1], shape[-1], shape)
    assert derivative_calls(ours, *arrays) == calls
    assert_gradients_close(ours, plain, *arrays)


def test_a_gain_for_each_head_and_a_second_derivative():
    def curvature(norm):
        mapped = jax.vmap(jax.vmap(norm), (0, None, None, 0))
        return jax.grad(lambda *arrays: jnp.sin(mapped(*arrays)).sum(), 1)

    arrays = normal(0, (70, 2, 131), (2, 131), (2, 131), (70, 2, 131))
    assert_gradients_close(curvature(layer_norm), curvature(plain_layer_norm), *arrays, tolerance=2e-4)


def gated(h, x, gates, candidate, bias):
    """The second product needs the first. Its weights are computed, and used twice."""
    reset, keep = jnp.split(jax.nn.sigmoid(h @ gates / 4 + bias), 2, -1)
    weights = candidate.T / 4
    return keep * h + (1 - keep) * jnp.tanh(x + (reset * h) @ weights) + 0.1 * (h @ weights)


def by_scan(scan, xs, *weights):
    return scan(lambda h, x: (gated(h, x, *weights),) * 2, xs[0], xs)[1]


OURS, PLAIN = functools.partial(by_scan, functools.partial(jf.scan, **KERNEL)), functools.partial(by_scan, jax.lax.scan)


def weights_of(width, *batch):
    return normal(1, (*batch, width, 2 * width), (*batch, width, width), (*batch, 2 * width))


def products_outside_loops(function, *arguments):
    gradient = jax.grad(lambda *arrays: function(*arrays).sum(), (1, 2))
    return jax.jit(gradient).lower(*arguments).as_text().count("stablehlo.dot_general")


@pytest.mark.parametrize(("width", "products"), [(11, 0), (17, 3)])
def test_large_weights_get_their_gradients_from_products_over_all_steps(width, products):
    arrays = normal(0, (13, 5, width)), *weights_of(width)
    assert products_outside_loops(OURS, *arrays) == products
    assert_gradients_close(OURS, PLAIN, *arrays)


def test_weights_for_each_sequence():
    assert_gradients_close(jax.vmap(OURS), jax.vmap(PLAIN), normal(0, (3, 7, 17)), *weights_of(17, 3))


def test_a_skipped_nan_reaches_no_weight():
    xs, keep, weights = normal(0, (11, 17)), coins(2, 11), weights_of(17)
    xs[~keep] = np.nan
    ours = lambda *w: jf.fold(lambda h, x: gated(h, x, *w), jnp.ones(17), xs, where=keep, **KERNEL)
    plain = lambda *w: functools.reduce(lambda h, x: gated(h, x, *w), xs[keep], jnp.ones(17))
    assert_gradients_close(ours, plain, *weights)


def test_second_derivatives_through_the_products():
    def of_weights(scan):
        return jax.grad(lambda weights, xs: scan(lambda h, x: (jnp.tanh(h @ weights / 4 + x), h), xs[0], xs)[1].sum())

    arrays = normal(0, (16, 16), (5, 16))
    assert_gradients_close(of_weights(functools.partial(jf.scan, **KERNEL)), of_weights(jax.lax.scan), *arrays)


@pytest.mark.usefixtures("default_precision")
def test_float32_weights_of_a_float16_layer_are_summed_in_float32():
    def loss(weights, xs):
        step = lambda h, x: (x + 0 * h, h @ weights.astype(jnp.float16))
        return 1024 * jf.scan(step, xs[0], xs, **KERNEL)[1].astype(jnp.float32).sum()

    got = jax.grad(loss)(jnp.zeros((16, 16)), jnp.ones((100, 16), jnp.float16))
    assert_close(got, np.full((16, 16), 102_400.0))  # Past the largest float16.


@pytest.mark.cpu_only
def test_the_products_inside_shard_map():
    xs, weights = normal(0, (6, 8, 17)), weights_of(17)
    mesh = jax.sharding.Mesh(jax.devices()[:4], "batch")
    specs = dict(in_specs=(jax.P(None, "batch"), *[jax.P()] * 3), out_specs=jax.P(None, "batch"))
    assert_gradients_close(jax.shard_map(OURS, mesh=mesh, **specs), PLAIN, xs, *weights)


def test_the_products_of_a_recurrence_inside_a_step():
    def twice(scan, rounds, *weights):
        return scan(lambda total, xs: (total + by_scan(scan, xs, *weights)[-1], None), jnp.zeros(17), rounds)[0]

    ours, plain = functools.partial(twice, functools.partial(jf.scan, **KERNEL)), functools.partial(twice, jax.lax.scan)
    assert_gradients_close(ours, plain, normal(0, (2, 4, 17)), *weights_of(17))


LAST_TOO = jf.Reducer(
    lambda a, b: (*merge(a, b), b[2]), (-jnp.inf, 0, 0), lambda x: (x, 1.0, x), lambda s: s[0] + jnp.log(s[1]) + s[2]
)


@pytest.mark.parametrize("length", [65, 40_001])
@pytest.mark.parametrize("call", ["accumulate", "reduce", "without_share"])
def test_second_derivatives_at_ties_do_not_depend_on_the_grouping(length, call):
    x, direction = np.round(normal(0, length)), normal(1, length)
    # The Hessian of a logsumexp is `diag(p) - outer(p, p)`.
    weights = np.exp(wide(x)) / np.exp(wide(x)).sum()
    function = {
        "accumulate": lambda x: jf.accumulate(TEXTBOOK, x, **KERNEL)[-1],
        "reduce": functools.partial(jf.reduce, TEXTBOOK, **KERNEL),
        "without_share": functools.partial(jf.reduce, LAST_TOO, **KERNEL),
    }[call]
    forward_over_reverse = lambda x: jax.jvp(jax.grad(function), (x,), (direction,))[1]
    reverse_over_forward = jax.grad(lambda x: jax.jvp(function, (x,), (direction,))[1])
    for product in forward_over_reverse, reverse_over_forward:
        assert_close(jax.jit(product)(x), weights * (direction - weights @ direction), 1e-3)
