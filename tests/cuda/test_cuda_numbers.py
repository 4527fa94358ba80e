"""Tensor cores change no rule: a NaN stays with the rows that read it, and no data or range is narrowed."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, ROUNDING, assert_same_bits, coins, normal, wide

import jaxfold as jf

pytestmark = [pytest.mark.cuda_only, pytest.mark.usefixtures("full_tiles", "default_precision", "capability")]
R = jf.reducers
HALVES = [jnp.bfloat16, jnp.float16]


def dot(a, b, **options):
    return jnp.dot(a, b, preferred_element_type=jnp.float32, **options)


def run(function, *arrays):
    """The results, of kernels that have tiles of 64 rows or more and use tensor cores."""
    report = str(jf.explain(function, *arrays, platform="cuda"))
    assert "tensor cores" in report and re.search(r"tiles of .*(64|1\d\d).*\)", report), report
    return wide(jax.jit(function)(*arrays))


def assert_near(actual, expected, tolerance):
    """NaN and inf must be where they are expected."""
    np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * np.abs(expected[np.isfinite(expected)]).max())


def masked_product(seen, weights, values):
    with np.errstate(invalid="ignore"):
        return np.where(seen[..., None], weights[..., None] * values, 0).sum(1)


def rows_summed(term, rows, elements):
    return jax.vmap(lambda row: jf.reduce(R.sum, elements, prologue=lambda e: term(row, *e), **KERNEL))(rows)


# One row never spoils another


@pytest.mark.parametrize(("dtype", "poison"), [(jnp.bfloat16, np.nan), (jnp.float16, np.inf)])
def test_a_nan_in_the_last_value_reaches_only_the_last_row(dtype, poison):
    q, k, v = normal(0, *[(1, 64, 2, 32)] * 3, dtype=dtype)
    attend = functools.partial(jf.nn.dot_product_attention, is_causal=True, **KERNEL)
    expected = run(attend, q, k, v)
    assert_near(expected, oracles.attention(q, k, v, np.tri(64, dtype=bool))[0], ROUNDING[dtype])
    v[0, -1, 0, 5] = expected[0, -1, 0, 5] = poison
    np.testing.assert_array_equal(run(attend, q, k, v), expected)  # The others even keep their bits.


@pytest.mark.parametrize(("dtype", "size"), [(jnp.bfloat16, 40), (jnp.float16, 32)])
def test_a_nan_in_one_document_spoils_no_result_or_gradient_of_another(dtype, size):
    documents = np.repeat(np.arange(4), [21, 9, 50, 37])
    same = documents[:, None] == documents

    @jax.jit
    def with_gradients(cotangent, *arrays):
        result, pull = jax.vjp(functools.partial(jf.nn.dot_product_attention, mask=same, **KERNEL), *arrays)
        return result, *pull(cotangent)

    arrays = normal(1, *[(1, len(documents), 2, size)] * 4, dtype=dtype)
    clean = run(with_gradients, *arrays)
    assert_near(clean[0], oracles.attention(*arrays[1:], same)[0], ROUNDING[dtype])
    for number, poison in enumerate([np.nan, np.inf, np.nan, -np.inf]):  # The cotangent, queries, keys and values.
        spoilt = [array.copy() for array in arrays]
        spoilt[number][0, 25, 0, 3] = poison
        results = wide(with_gradients(*spoilt))
        assert not np.isfinite(results[2][0, documents == 1, 0]).all()
        for actual, expected in zip(results, clean):
            assert_same_bits(actual[0, documents != 1], expected[0, documents != 1])
            assert_same_bits(actual[:, :, 1], expected[:, :, 1])


@pytest.mark.parametrize("how", ["where", "bounds", "whole_rows", "in_the_prologue", "in_a_step"])
def test_a_users_masked_product_gives_each_row_its_own_nan_and_inf(how):
    x, y, values = normal(2, (123, 32), (77, 32), (77, 24), dtype=jnp.bfloat16)
    values[3, 0], values[40, 1], values[41, 1], values[76, 23] = np.nan, np.inf, -np.inf, np.inf
    starts, positions = np.arange(123) // 2, np.arange(77)
    seen = {
        "bounds": (starts[:, None] <= positions) & (positions < starts[:, None] + 30),
        "whole_rows": np.broadcast_to(coins(2, (123, 1)), (123, 77)),
    }.get(how, coins(2, (123, 77)))

    def of_row(row, start, mask):
        term = lambda e: jnp.tanh(dot(row, e[0])) * e[1]
        if how == "in_a_step":
            terms = lambda e: jnp.where(e[2][:, None], jnp.tanh(dot(e[0], row))[:, None] * e[1], 0)
            return jf.fold(
                lambda s, e: s + terms(e).sum(0), jnp.zeros(24), (y[None], values[None], mask[None]), **KERNEL
            )
        options = {
            "where": dict(prologue=term, where=mask),
            "bounds": dict(prologue=term, start=start, stop=start + 30),
            "whole_rows": dict(prologue=term, where=lambda e: mask[0]),
            "in_the_prologue": dict(prologue=lambda e: jnp.where(e[2], term(e), 0)),
        }
        return jf.reduce(R.sum, (y, values, mask), **options[how], **KERNEL)

    expected = masked_product(seen, np.tanh(wide(x) @ wide(y).T), wide(values))
    assert_near(run(jax.vmap(of_row), x, starts, seen), expected, 1e-2)


@pytest.mark.parametrize("width", [48, 600])  # The second is cut into strips.
def test_a_nan_in_a_skipped_token_reaches_no_gradient(width):
    hidden, weight = (array / 8 for array in normal(12, (128, width), (70, width), dtype=jnp.bfloat16))
    labels = np.where(np.arange(128) % 9 == 4, -1, np.arange(128) % 70)
    gradients = jax.jit(jax.grad(lambda *a: jf.nn.linear_cross_entropy(*a, labels, **KERNEL).sum(), (0, 1)))
    errors = (oracles.softmax(wide(hidden) @ wide(weight).T) - np.eye(70)[labels]) * (labels[:, None] >= 0)
    expected = errors @ wide(weight), errors.T @ wide(hidden)
    hidden[labels < 0] = np.nan
    for actual, wanted in zip(wide(gradients(hidden, weight)), expected):
        assert_near(actual, wanted, ROUNDING[jnp.bfloat16])


# Float32 data keeps its bits


@pytest.mark.parametrize("change", [lambda v: v, lambda v: 2 * v + 1, lambda v: jnp.where(v > 0, v, 0)])
def test_float32_values_beside_16_bit_dots(change):
    q, k = normal(3, (128, 32), (70, 32), dtype=jnp.bfloat16)
    v = 1000 + normal(3, (70, 32))

    def attend(row):
        return jf.reduce(R.softmax_mean, (k, v), prologue=lambda e: (dot(row, e[0]), change(e[1])), **KERNEL).mean

    assert_near(run(jax.vmap(attend), q), oracles.softmax(wide(q) @ wide(k).T) @ wide(change(v)), 2e-6)


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("data", [np.float32, np.int32])
def test_wide_data_in_a_sum_of_products_with_16_bit_data(dtype, data):
    x, y = normal(4, (128, 32), (70, 32), dtype=dtype)
    exact = (100_000 * normal(4, (128, 32))).astype(data)
    term = lambda row, y: jnp.square(dot(row[0], y)) + jnp.abs((row[1].astype(jnp.float32) * y).sum())
    expected = ((wide(x) @ wide(y).T) ** 2 + np.abs(wide(exact) @ wide(y).T)).sum(1)
    assert_near(run(lambda *rows: rows_summed(term, rows, (y,)), x, exact), expected, 2e-6)


def test_a_float32_state_that_starts_as_data():
    state, (x, weights) = 1000 + normal(5, (64, 48)), normal(5, (64, 48), (1, 48, 48), dtype=jnp.bfloat16)
    step = lambda h, w: (h[..., None] * w).sum(1) + dot(x, w)
    actual = wide(jf.fold(step, state, np.concatenate([weights, np.eye(48, dtype=weights.dtype)[None]]), **KERNEL))
    assert_near(actual, (wide(state) + wide(x)) @ wide(weights[0]) + wide(x), 2e-6)


# A computed factor keeps its range


@pytest.mark.parametrize("shift", [0, -70, 50])
def test_weights_beyond_the_range_of_float16(shift):
    x, y, v = normal(6, (128, 32), (70, 32), (70, 32), dtype=jnp.float16)
    term = lambda row, y, v: jnp.exp(dot(row, y) + shift) * v
    weights = np.exp(wide(x) @ wide(y).T + shift)
    error = run(lambda x: rows_summed(term, x, (y, v)), x) - weights @ wide(v)
    assert (np.abs(error) <= 2**-10 * weights @ np.abs(wide(v))).all()


@pytest.mark.parametrize("shift", [-40, 40])
def test_a_computed_factor_that_rows_share_beyond_the_range_of_float16(shift):
    x, y = normal(7, (128, 32), (70, 32), dtype=jnp.float16)
    term = lambda row, y: (jnp.abs(dot(row, y)), jnp.abs(dot(row, jnp.exp(y.astype(jnp.float32) + shift))))
    expected = np.abs(wide(x) @ np.exp(wide(y) + shift).T).sum(1)
    assert_near(run(lambda x: rows_summed(term, x, (y,)), x)[1], expected, 2**-11)


def test_float16_attention_at_a_small_loss_scale():
    """Each `cotangent / mass` is subnormal in float16, but their sum over the queries is not."""
    q, k, v = (array / 8 for array in normal(8, *[(1, 256, 1, 32)] * 3, dtype=jnp.float16))
    cotangent = (2**-14 * (1 + np.abs(normal(9, q.shape)))).astype(jnp.float16)
    gradient = lambda v: jax.vjp(lambda v: jf.nn.dot_product_attention(q, k, v, **KERNEL), v)[1](cotangent)[0]
    weights = oracles.softmax(wide(q)[0, :, 0] @ wide(k)[0, :, 0].T / 32**0.5)
    assert_near(run(gradient, v)[0, :, 0], weights.T @ wide(cotangent)[0, :, 0], 1e-3)


# Precision is obeyed


@pytest.mark.parametrize(
    ("dtype", "precision"), [(jnp.float32, "high"), (jnp.float16, "highest"), (jnp.float32, None), (jnp.float16, None)]
)
def test_a_float32_dot_beside_a_float16_dot(dtype, precision):
    x, y = np.zeros((128, 32), jnp.float16), np.zeros((64, 32), jnp.float16)
    large, small = np.full((128, 32), 102_400, np.float32), np.full((64, 32), 2**-11, dtype)
    term = lambda row, y, small: dot(row[0], y) + dot(row[1], small, precision=precision)
    assert (run(lambda *rows: rows_summed(term, rows, (y, small)), x, large) == 102_400).all()


@pytest.mark.parametrize("precision", ["highest", ("default", "highest"), "F32_F32_F32"])
def test_a_computed_factor_of_a_dot_with_a_precision_is_not_rounded(precision):
    x, y = normal(10, (128, 32), (70, 32), dtype=jnp.bfloat16)
    term = lambda row, y: jnp.abs(dot(row, y)) + jnp.abs(dot(jnp.tanh(row.astype(jnp.float32)), y, precision=precision))
    expected = (np.abs(wide(x) @ wide(y).T) + np.abs(np.tanh(wide(x)) @ wide(y).T)).sum(1)
    assert_near(run(lambda x: rows_summed(term, x, (y,)), x), expected, 2e-6)


def test_a_precision_reaches_the_weights_and_exp_of_the_whole_kernel():
    """The logits are exact and near 70, where the approximate `exp` is off by 3e-6."""
    q, k, v = (np.round(array).astype(jnp.bfloat16) for array in normal(11, (128, 32), (70, 32), (70, 32)))
    term = lambda row, k, v: jnp.exp(dot(row, k) / 16 + 70) * jnp.abs(v)
    with jax.default_matmul_precision("highest"):
        actual = run(lambda q: rows_summed(term, q, (k, v)), q)
    np.testing.assert_allclose(actual, np.exp(wide(q) @ wide(k).T / 16 + 70) @ np.abs(wide(v)), rtol=6e-7)


# Shortcuts in the arithmetic


@pytest.mark.parametrize("dtype", [jnp.bfloat16, np.float32])
def test_peaks_on_both_sides_of_where_scales_are_folded(dtype):
    """Row `n` has the logits `peaks[n] - gaps`, exactly. The rows of a warp lie on both sides."""
    peaks = np.resize([0, 127, 128, 129, -127, -128, -129, 3e4, -1e6], 130).astype(jnp.bfloat16)
    peaks[:64] = np.resize([127, -127], 64)
    gaps = (np.arange(150)[::-1] // 4 / 8).astype(jnp.bfloat16)
    q, k = np.zeros((1, 130, 1, 16), dtype), np.zeros((1, 150, 1, 16), dtype)
    q[0, :, 0, 0], q[..., 1], k[..., 0], k[0, :, 0, 1] = 4 * peaks, 4, 1, -gaps
    v = normal(0, k.shape, dtype=dtype)
    actual = run(functools.partial(jf.nn.dot_product_attention, return_residual=True, **KERNEL), q, k, v)
    mean, logsumexp = oracles.attention(q, k, v)
    assert_near(actual[0], mean, ROUNDING[jnp.bfloat16])
    np.testing.assert_allclose(actual[1], logsumexp, rtol=3e-7, atol=2e-5)


@pytest.mark.parametrize(
    ("dtype", "size", "capability"),
    [
        (jnp.bfloat16, 32, 90),
        (np.float32, 256, 86),  # Only the smallest tiles fit, and longer rows are cut into strips.
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in itertools.product([*HALVES, np.float32], [33, 257, 512], [86, 90])
        ),
    ],
    indirect=["capability"],
)
def test_gradients_at_large_logits(dtype, size):
    q, k, v, cotangent = normal(0, *[(1, 130, 1, size)] * 4, dtype=jnp.bfloat16)
    q, k, v, cotangent = (array.astype(dtype) for array in (q * 2**13, k * 2**13, v, cotangent))
    pulled = lambda *arrays: jax.vjp(functools.partial(jf.nn.dot_product_attention, **KERNEL), *arrays)[1](cotangent)
    winners = np.eye(130)[(wide(q[0, :, 0]) @ wide(k[0, :, 0]).T).argmax(1)]
    of_q, of_k, of_v = wide(jax.jit(pulled)(q, k, v))
    assert_near(of_v[0, :, 0], winners.T @ wide(cotangent[0, :, 0]), ROUNDING[jnp.bfloat16])
    # They should be 0. What is left is the rounding of a float32 sum, times a key or a query.
    assert max(abs(of_q).max(), abs(of_k).max()) <= 1e-5 * 2**13


def test_quotients_and_roots_beside_products():
    """Kernels with `wgmma` have their own, since the assembler's would call a function."""
    special = np.float32([0, -0.0, np.inf, -np.inf, np.nan, 3e38, -2e-38, 1e-30, 1e30, 3, -7])
    drawn = normal(0, (2, 135)) * np.exp(15 * normal(1, (2, 135)))
    a, b = np.concatenate([np.reshape(np.meshgrid(special, special), (2, -1)), drawn], 1)
    x, y = normal(2, (256, 16), (16, 16), dtype=jnp.bfloat16)

    def of_row(row, a, b):
        finish = lambda peak: (peak, a / b, a / 30, jnp.sqrt(a))
        return jf.reduce(R.max, y, prologue=lambda e: dot(row, e), epilogue=finish, **KERNEL)

    with np.errstate(all="ignore"):
        for actual, expected in zip(run(jax.vmap(of_row), x, a, b)[1:], (a / b, a / np.float32(30), np.sqrt(a))):
            np.testing.assert_allclose(actual, expected, rtol=1.2e-7, atol=1.2e-38)
            assert (np.signbit(actual) == np.signbit(expected))[~np.isnan(expected)].all()
