"""16-bit contractions: their values, and that tensor cores compute them."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import ptxsim
import pytest
from oracles import KERNEL, ROUNDING, assert_close, coins, integers, normal, wide

import jaxfold as jf

pytestmark = [pytest.mark.cuda_only, pytest.mark.usefixtures("full_tiles", "default_precision")]


@contextlib.contextmanager
def tensor_cores(backend, products, most):
    """On the simulator, checks that between `products` and `most` times as many went through tensor cores."""
    if backend != "sim":
        yield
        return
    with ptxsim.counting() as counters:
        yield
    assert products <= counters.mma_products <= most * products
    assert counters.bank_conflicts == 0


def with_gradients(function, cotangent, *arrays):
    result, pullback = jax.vjp(function, *arrays)
    return result, *pullback(cotangent.astype(result.dtype))


def assert_matches_float64(function, reference, cotangent, *arrays):
    actual = wide(jax.jit(functools.partial(with_gradients, function))(cotangent, *arrays))
    with jax.enable_x64(True):
        expected = wide(jax.jit(functools.partial(with_gradients, reference))(*wide((cotangent, *arrays))))
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=ROUNDING[arrays[0].dtype.type] * np.abs(wanted).max())


def plain_attention(seen, change, query, key, value):
    key, value = (jnp.repeat(array, query.shape[2] // array.shape[2], 2) for array in (key, value))
    scores = change(jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[-1] ** 0.5)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores, where=seen), value)


def capped(score, *_):
    return 3 * jnp.tanh(score / 3)


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "options", "sees", "most"),
    [
        (jnp.bfloat16, 64, 1, dict(is_causal=True), lambda gap: gap >= 0, 2),
        (jnp.float16, 80, 2, dict(local_window_size=(70, 5)), lambda gap: (gap <= 70) & (gap >= -5), 3),
        (jnp.bfloat16, 128, 1, dict(score_mod=capped), np.isfinite, 1.5),
        (jnp.float16, 21, 1, dict(mask_mod=lambda b, h, i, j: (i - j) % 3 != 1), lambda gap: gap % 3 != 1, 3.5),
    ],
    ids=["causal", "grouped_window", "score_mod", "odd_size_and_mask_mod"],
)
def test_attention_and_its_gradients(backend, dtype, size, heads, options, sees, most):
    queries, keys = 117, 123
    cotangent, *arrays = normal(0, *[(1, queries, heads, size)] * 2, *[(1, keys, 1, size)] * 2, dtype=dtype)
    seen = sees(np.arange(queries)[:, None] - np.arange(keys))
    reference = functools.partial(plain_attention, seen, options.get("score_mod", lambda score: score))
    # Two products forward, three for the queries' gradient, and four for those of the keys and values.
    with tensor_cores(backend, 9 * seen.sum() * heads * size, most):
        ours = functools.partial(jf.nn.dot_product_attention, **options, **KERNEL)
        assert_matches_float64(ours, reference, cotangent, *arrays)


@pytest.mark.simulated
def test_causal_attention_skips_its_products(backend):
    tokens, size = 320, 32
    arrays = normal(1, *[(1, tokens, 1, size)] * 4, dtype=jnp.bfloat16)
    ours = functools.partial(jf.nn.dot_product_attention, is_causal=True, **KERNEL)
    with tensor_cores(backend, 9 * size * tokens * (tokens + 1) // 2, 1.25):
        jax.block_until_ready(jax.jit(functools.partial(with_gradients, ours))(*arrays))


@pytest.mark.parametrize(
    ("dtype", "width"),
    [pytest.param(jnp.bfloat16, 256, marks=pytest.mark.thorough), (jnp.float16, 48), (jnp.bfloat16, 600)],
)
def test_cross_entropy_and_its_gradients(backend, dtype, width):
    tokens, classes = 61, 187
    hidden, weight, cotangent = normal(2, (tokens, width), (classes, width), (tokens,), dtype=dtype)
    labels = integers(2, 0, classes, tokens)

    def reference(hidden, weight):
        return -jax.nn.log_softmax(hidden @ weight.T)[np.arange(tokens), labels]

    with tensor_cores(backend, 5 * tokens * classes * width, 1.25):
        ours = functools.partial(jf.nn.linear_cross_entropy, labels=labels, **KERNEL)
        assert_matches_float64(ours, reference, cotangent, hidden, (weight * width**-0.5).astype(dtype))


def weighted_by_similarity(x, y, values, where=None, **dot_options):
    """Not attention: a sum with no softmax, under `vmap`."""

    def at(row, where):
        term = lambda e: jnp.tanh(jnp.dot(row, e[0], preferred_element_type=jnp.float32, **dot_options)) * e[1]
        return jf.reduce(jf.reducers.sum, (y, values), prologue=term, where=where, **KERNEL)

    return jax.vmap(at)(x, where)


def test_a_nan_that_every_row_skips_reaches_no_result(backend):
    x, y, values = normal(3, (64, 32), (64, 32), (64, 48), dtype=jnp.bfloat16)
    where = coins(3, (64, 64)) & (np.arange(64) % 5 != 2)
    expected = np.where(where, np.tanh(wide(x) @ wide(y).T), 0) @ wide(values)
    y[2::5], values[2::5] = np.nan, np.nan
    with tensor_cores(backend, 64 * 64 * (32 + 48), 1):
        actual = wide(jax.jit(weighted_by_similarity)(x, y, values, where))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
def test_float32_dots_keep_their_precision(backend, dtype):
    x, (y, values) = normal(4, (64, 32)) / 8, normal(4, (70, 32), (70, 48), dtype=dtype)
    with tensor_cores(backend, 0, 1):
        assert_close(jax.jit(weighted_by_similarity)(x, y, values), np.tanh(wide(x) @ wide(y).T) @ wide(values))


def test_matrix_products_inside_a_sequential_step(backend):
    state, weights = normal(5, (32, 48), (5, 48, 48), dtype=jnp.bfloat16)
    step = lambda h, w: jnp.tanh(jnp.dot(h, w, preferred_element_type=jnp.float32) / 8).astype(h.dtype)
    expected = functools.reduce(lambda h, w: np.tanh(h @ w / 8), wide(weights), wide(state))
    with tensor_cores(backend, 5 * 32 * 48 * 48, 1):
        assert_close(jf.fold(step, state, weights, **KERNEL), expected, 2e-2)
