"""Linear attention against its token loop in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import KERNEL, ROUNDING, assert_close, coins, normal, quick_jit, wide

import jaxfold as jf


def ours(query, key, value, log_decay, beta, state, **options):
    options = KERNEL | options
    return jf.nn.linear_attention(query, key, value, log_decay, beta, initial_state=state, return_state=True, **options)


def token_loop(query, key, value, log_decay, beta, state, scale=None):
    key, value = (rows.repeat(query.shape[-2] // key.shape[-2], -2) for rows in (key, value))
    by_channel, axis = log_decay is not None and log_decay.ndim == query.ndim, query.ndim - 3

    def step(state, token):
        q, k, v, log_decay, beta = token
        if log_decay is not None:
            state *= jnp.exp(log_decay[..., None] if by_channel else log_decay[..., None, None])
        if beta is not None:
            v = beta[..., None] * (v - (k[..., None] * state).sum(-2))
        state += k[..., None] * v[..., None, :]
        return state, (q[..., None] * state).sum(-2) * (q.shape[-1] ** -0.5 if scale is None else scale)

    tokens = jax.tree.map(lambda rows: jnp.moveaxis(rows, axis, 0), (query, key, value, log_decay, beta))
    state, output = lax.scan(step, state, tokens)
    return jnp.moveaxis(output, 0, axis), state


def in_float64(function, *arguments):
    with jax.enable_x64(True):
        return wide(quick_jit(function)(*wide(arguments)))


def with_gradients(function, arguments, cotangents):
    results, pull = jax.vjp(function, *arguments)
    return results, pull(cotangents)


def inputs(tokens, decay, delta, batch=(), heads=2, kv_heads=2, size=20, value_size=11):
    rows, kv_rows = (*batch, tokens, heads), (*batch, tokens, kv_heads)
    shapes = (*rows, size), (*kv_rows, size), (*kv_rows, value_size), rows, (*batch, heads, size, value_size)
    query, key, value, rate, state = normal(0, *shapes)
    log_decay = decay and -np.abs(normal(1, (*rows, size) if decay == "channel" else rows)) / 20
    key /= np.linalg.norm(key, axis=-1, keepdims=True)
    return [query, key, value, log_decay, 1 + np.tanh(rate) if delta else None, state]


@pytest.mark.parametrize(("decay", "delta"), [("head", True), pytest.param("channel", False, marks=pytest.mark.large)])
def test_values_gradients_and_causality(decay, delta):
    """The later cases reuse the kernels of the first."""
    arguments = inputs(50, decay, delta)
    cotangents = normal(2, arguments[2].shape, arguments[-1].shape)
    both, exactly = (functools.partial(with_gradients, function) for function in (ours, token_loop))
    both = jax.jit(both)
    assert_close(both(arguments, cotangents), in_float64(exactly, arguments, cotangents))

    # A running sum would lose the weak decays beside the strong ones, and a ratio of decays overflow.
    strong = np.resize(np.float32([-1e4, -np.inf, -30, -3e38, -np.inf]), arguments[3].shape)
    arguments[3] = np.where(coins(3, strong.shape, 0.1), strong, np.float32(-1e-3))
    assert_close(both(arguments, cotangents), in_float64(exactly, arguments, cotangents))

    (clean, _), _ = both(arguments, cotangents)
    for number in (number for number, rows in enumerate(arguments[:-1]) if rows is not None):
        for bad in np.nan, np.inf:
            spoilt = jax.tree.map(np.copy, arguments)
            spoilt[number][45, 0] = bad
            (output, _), _ = both(spoilt, cotangents)
            np.testing.assert_array_equal(output[:45], clean[:45])
            np.testing.assert_array_equal(output[:, 1], clean[:, 1])
            assert not np.isfinite(output[45, 0]).any()


@pytest.mark.parametrize(("decay", "delta"), [(None, False), ("channel", True)])
@pytest.mark.usefixtures("default_precision")
def test_batches_groups_and_16_bits(decay, delta):
    arguments = inputs(37, decay, delta, batch=(2, 1), heads=4, size=9, value_size=5)
    arguments[:3] = [rows.astype(jnp.bfloat16) for rows in arguments[:3]]
    output, state = jax.jit(ours)(*arguments, scale=0.7)
    assert (output.dtype, state.dtype) == (jnp.bfloat16, jnp.float32)
    assert_close((output, state), in_float64(token_loop, *arguments, 0.7), 3 * ROUNDING[jnp.bfloat16])


@pytest.mark.parametrize("decay", ["head", "channel"])
def test_decoding_resumes_from_the_state(decay):
    *tokens, state = arguments = inputs(4, decay, True, batch=(1,))
    outputs, call = [], jax.jit(ours)
    for start, stop in (0, 0), (0, 1), (1, 2), (2, 3), (3, 4):
        output, state = call(*(rows[:, start:stop] for rows in tokens), state)
        outputs.append(output)
    assert_close((np.concatenate(outputs, 1), state), in_float64(token_loop, *arguments))


def test_forward_mode_under_vmap():
    arguments = inputs(2, "head", True, size=4, value_size=3)

    def tangents(function, scales, *arguments):
        along = lambda scale: jax.jvp(lambda *a: function(*a[1:], scale=a[0]), *[(scale, *arguments)] * 2)
        return jax.vmap(along)(scales)

    scales = np.float32([0.5, 2])
    expected = in_float64(functools.partial(tangents, token_loop), scales, *arguments)
    assert_close(jax.jit(functools.partial(tangents, ours))(scales, *arguments), expected)


@pytest.mark.cpu_only
def test_plain_xla_from_an_empty_state():
    *tokens, state = inputs(37, "channel", True)
    tokens[2][20, 0] = np.nan
    output = quick_jit(functools.partial(jf.nn.linear_attention, implementation="xla"))(*tokens)
    assert_close(output, in_float64(token_loop, *tokens, 0 * state)[0])


@pytest.mark.cpu_only
def test_gradients_keep_a_state_for_each_chunk_and_copy_nothing():
    rows = jax.ShapeDtypeStruct((1, 1024, 8, 64), np.float32)
    both = lambda *arrays: with_gradients(jf.nn.linear_attention, arrays[:3], arrays[3])
    extra = jax.jit(both).lower(*[rows] * 4).compile().memory_analysis().temp_size_in_bytes
    assert extra <= 1.1 * (1024 // 32) * 8 * 64 * 64 * 4


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (dict(query=np.ones((5, 3))), ValueError, r"must be \[\*batch, tokens, heads, size\]"),
        (dict(value=np.ones((4, 2, 3))), ValueError, "key and value must agree"),
        (dict(query=np.ones((4, 2, 3))), ValueError, "query and key must agree"),
        (dict(query=np.ones((5, 3, 3))), ValueError, "must be a multiple"),
        (dict(log_decay=np.zeros(2)), ValueError, r"log_decay must have shape \(5, 2\) or \(5, 2, 3\), got \(2,\)"),
        (dict(beta=np.ones((5, 2, 3))), ValueError, r"beta must have shape \(5, 2\)"),
        (dict(beta=np.ones((5, 2), complex)), TypeError, "beta must be real"),
        (dict(initial_state=np.ones((3, 3))), ValueError, r"initial_state must have shape \(2, 3, 3\)"),
        (dict(scale=np.ones(2)), ValueError, "scale must be a scalar"),
        (dict(implementation="fast"), ValueError, "implementation"),
    ],
)
def test_misuse(change, error, message):
    with pytest.raises(error, match=message):
        jf.nn.linear_attention(**dict.fromkeys(["query", "key", "value"], np.ones((5, 2, 3))) | change)
