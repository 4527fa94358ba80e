"""Derivatives at the edges: skipped NaNs, ties, narrow floats, empty axes, and JAX's less common transformations."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_cases import TEXTBOOK_SOFTMAX, accumulate, fold, random_like, reduce, scan, scatter, segment_reduce
from jax import lax
from numpy.testing import assert_allclose, assert_array_equal
from oracles import KERNEL, assert_close, assert_gradients_close, normal, quick_jit

import jaxfold as jf
from jaxfold import reducers


@pytest.mark.parametrize("reducer", [reducers.softmax_mean, TEXTBOOK_SOFTMAX], ids=["share", "general"])
def test_skipped_nans_reach_no_gradient(reducer):
    q, k, v = random_like((5, 3), 0), random_like((9, 3), 1), random_like((9, 3), 2)
    seen = np.array([0, 1, 3, 4, 5])

    def ours(q, k, v):
        row = lambda q: reduce(reducer, (k, v), prologue=lambda x: (q @ x[0], x[1]), where=np.arange(9) != 2, stop=6)
        return jnp.sin(jax.vmap(row)(q)[0]).sum()

    plain = lambda q, k, v: jnp.sin(jax.nn.softmax(q @ k[seen].T) @ v[seen]).sum()
    expected = quick_jit(jax.grad(plain, (0, 1, 2)))(q, k, v)
    k[2], v[2], k[6:], v[6:] = np.nan, np.inf, np.inf, np.nan
    for got, wanted in zip(jax.jit(jax.grad(ours, (0, 1, 2)))(q, k, v), expected):
        assert_allclose(got, wanted, atol=1e-5, equal_nan=False)


def test_an_unused_output_adds_no_nan():
    step = lambda total, x: (total + x, jnp.sqrt(x))
    assert_array_equal(jax.grad(lambda x: scan(step, 0.0, x)[0])(jnp.zeros(3)), 1)


def test_computed_ties_lose_no_gradient():
    rows, w = np.tile(random_like((1, 37), 0), (6, 1)), random_like((37,), 1)
    largest = lambda w: reduce(reducers.max, rows, prologue=lambda row: row @ w)
    assert_allclose(jax.jit(jax.grad(largest))(w), rows[0], rtol=1e-5)


def test_16_bit_cotangents_are_summed_in_float32():
    ones, rows = jnp.ones(1024, jnp.bfloat16), np.zeros(1024, np.int32)

    def total(scale, table):
        return reduce(reducers.sum, (ones, rows), prologue=lambda x: x[0] * scale * table[x[1]])

    of_scale, of_table = jax.jit(jax.grad(total, (0, 1)))(ones[0], ones[:2])
    assert of_scale.dtype == of_table.dtype == jnp.bfloat16
    assert (of_scale, *of_table) == (1024, 1024, 0)


def test_empty_axes():
    total = lambda first, x: fold(lambda h, x: h * x, first, x, epilogue=lambda h: 3 * h).sum()
    of_first, of_x = jax.grad(total, (0, 1))(jnp.ones(2), jnp.ones((0, 2)))
    assert of_first.tolist() == [3, 3] and of_x.shape == (0, 2)
    assert_array_equal(jax.grad(lambda x: segment_reduce(reducers.sum, x, np.arange(3), 0).sum())(jnp.ones(3)), 0)
    assert_array_equal(jax.grad(lambda x: scatter(x, np.zeros(0, int), jnp.ones(0)).sum())(jnp.ones(3)), 1)


def test_a_linear_call_transposes():
    running = lambda x: accumulate(reducers.sum, x)
    assert_array_equal(jax.linear_transpose(running, jnp.ones(4))(jnp.arange(4.0))[0], [6, 6, 5, 3])


def test_tangents_batched_inside_a_custom_rule_transpose():
    logsumexp = lambda x: reduce(reducers.logsumexp, x)
    wrapped = jax.custom_jvp(logsumexp)
    wrapped.defjvp(lambda primals, tangents: jax.jvp(logsumexp, primals, tangents))
    x = random_like((3, 5), 0)
    assert_allclose(jax.jit(jax.grad(lambda x: jax.vmap(wrapped)(x).sum()))(x), jax.nn.softmax(x), rtol=1e-5)


def test_one_array_as_two_operands_of_which_one_moves():
    x = jnp.arange(6.0).reshape(3, 2)
    product = lambda a: reduce(reducers.sum, (a, x), prologue=lambda pair: pair[0] * pair[1]).sum()
    assert_array_equal(jax.grad(product)(x), x)


def test_forward_mode_through_a_while_loop():
    def step(total, x):
        return total + lax.while_loop(lambda y: y < 8, lambda y: 2 * y, x)

    assert jax.jvp(lambda x: fold(step, 0.0, x), (jnp.array([1.0, 3.0]),), (jnp.ones(2),)) == (20, 12)


@pytest.mark.cpu_only
def test_printing_is_not_repeated():
    seen = []

    def step(h, x):
        jax.debug.callback(seen.append, x)
        return jnp.sin(h * x)

    jax.grad(lambda x: fold(step, 1.0, x, implementation="xla"))(jnp.arange(3.0)).block_until_ready()
    jax.effects_barrier()
    assert len(seen) == 3


@pytest.mark.parametrize(
    ("steps", "batch", "width"), [(19, 11, 37), pytest.param(150, 1, 35, marks=pytest.mark.thorough)]
)
def test_the_weights_of_a_gated_network(steps, batch, width):
    def network(scan):
        def run(weights, bias, xs):
            def step(state, x):
                keep, write, show, new = jnp.split(jnp.matmul(state[0], weights, precision="highest") + bias, 4, -1)
                cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(write) * jnp.tanh(new + x)
                hidden = jax.nn.sigmoid(show) * jnp.tanh(cell)
                return (hidden, cell), hidden

            return scan(step, (xs[0], xs[1]), xs)[1]

        return run

    weights, bias, xs = normal(8, (width, 4 * width), (4 * width,), (steps, batch, width))
    assert_gradients_close(network(functools.partial(jf.scan, **KERNEL)), network(jax.lax.scan), weights / 8, bias, xs)


@pytest.mark.parametrize("shape", [(37, 5), pytest.param((3, 131, 4), marks=pytest.mark.thorough)])
def test_an_epilogue_that_reads_the_row_again(shape):
    weighted = jf.Reducer(jnp.add, 0, lambda x, at: x * jnp.cos(at), positional=True, share=lambda part, total: part)

    def ours(x, again, gain):
        scaled = lambda both: (again - both[0].mean) * gain * lax.rsqrt(both[0].variance) + both[1] * again[::-1]
        return reduce((reducers.moments, weighted), x, prologue=lambda e: e * gain, epilogue=scaled)

    def plain(x, again, gain):
        total = jnp.tensordot(jnp.cos(jnp.arange(len(x))), x * gain, 1, precision="highest")
        return (again - (x * gain).mean(0)) * gain / (x * gain).std(0) + total * again[::-1]

    x, gain = jnp.asarray(normal(9, shape)), jnp.float32(1.3)
    two = [jax.vmap(function, (0, 0, None)) for function in (ours, plain)]
    one = [lambda x, gain, function=function: function(x, x, gain) for function in two]
    assert_gradients_close(*one, x, gain)
    twice = [lambda x, f=f: jax.grad(lambda x: jnp.sin(f(x, gain) / 9).sum())(x) for f in one]
    assert_gradients_close(*twice, x)
    # Equal arrays are not one array.
    actual, expected = (jax.grad(lambda *xs, f=f: (f(*xs, gain) * x).mean(), (0, 1)) for f in two)
    assert_close(actual(x, x), quick_jit(expected)(x, x))


def test_a_first_state_that_the_step_also_captures():
    def states(scan, first, table):
        step = lambda h, _: (jnp.tanh(h * jax.nn.sigmoid(first + table[0]) - table[0]),) * 2
        return scan(step, first, length=5)[1]

    ours, plain = (functools.partial(states, scan) for scan in (functools.partial(jf.scan, **KERNEL), lax.scan))
    assert_gradients_close(ours, plain, *normal(0, (10, 4), (31, 4)))
