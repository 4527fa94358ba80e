"""Any valid schedule keeps the numerical rules, on calls that are larger than those of the property test.

JAXFOLD_SCHEDULE_SEEDS sets how many schedules each call gets.
"""

import functools
import os

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
import random_schedules
from oracles import KERNEL, assert_close, assert_gradients_close, integers, normal, wide
from samples import HASH, TEXTBOOK, nested, words

import jaxfold as jf

SEEDS = range(int(os.environ.get("JAXFOLD_SCHEDULE_SEEDS", "1")))


@pytest.fixture(autouse=True, params=SEEDS)
def schedules(request, full_tiles, default_precision):
    with random_schedules.drawn(f"{request.node.originalname} {request.param}"):
        yield


@pytest.mark.parametrize(
    ("precision", "tolerance"), [("highest", 1e-4), pytest.param(None, 5e-3, marks=pytest.mark.cuda_only, id="tf32")]
)
def test_attention_and_its_gradients(precision, tolerance):
    arrays = normal(0, (1, 75, 2, 24), *[(1, 75, 1, 24)] * 2)
    ours = functools.partial(jf.nn.dot_product_attention, is_causal=True, **KERNEL)
    plain = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    with jax.default_matmul_precision(precision):
        assert_gradients_close(ours, plain, *arrays, tolerance=tolerance)


def test_16_bit_logits_round_alike_in_both_passes():
    q, k, v = normal(0, (37, 1, 32), *[(40, 1, 32)] * 2, dtype=jnp.bfloat16)
    q, k = q * jnp.bfloat16(1e4), k * jnp.bfloat16(1e4)
    got = jax.jit(jax.grad(lambda v: jf.nn.dot_product_attention(q, k, v, **KERNEL).sum()))(v)
    assert_close(got[:, 0, 0], np.bincount((wide(q[:, 0]) @ wide(k[:, 0]).T).argmax(1), minlength=40), 1e-2)


def test_a_masked_nan_spoils_no_other_row():
    q, k, v = normal(0, *[(1, 70, 1, 16)] * 3, dtype=jnp.bfloat16)
    expected = oracles.attention(q, k, v, np.tri(70, dtype=bool))[0]
    v[0, 41] = np.nan
    got = wide(jf.nn.dot_product_attention(q, k, v, is_causal=True, **KERNEL))
    assert_close(got[:, :41], expected[:, :41], oracles.ROUNDING[jnp.bfloat16])
    assert np.isnan(got[:, 41:]).all()


@pytest.mark.parametrize("shape", [(100_003,), (30_011, 3)])
def test_long_sums_do_not_drift(shape):
    total = jf.reduce(jf.reducers.sum, np.full(shape, 0.1, np.float32), **KERNEL)
    np.testing.assert_allclose(total, shape[0] * float(np.float32(0.1)), rtol=1e-5)


def hashed(values):
    return functools.reduce(lambda total, word: (31 * total + int(word)) % 2**32, values, 0)


@pytest.mark.parametrize("is_sorted", [False, True])
def test_segments_keep_their_order(is_sorted):
    x, ids = words(0, (1501, 3)), integers(1, -1, 12, 1501)
    ids = np.sort(ids) if is_sorted else ids
    got = jf.segment_reduce(HASH, x, ids, 11, indices_are_sorted=is_sorted, **KERNEL)
    assert got.tolist() == [[hashed(column) for column in x[ids == number].T] for number in range(11)]


@pytest.mark.parametrize(
    "options", [{}, dict(deterministic=False), dict(unique_indices=True)], ids=["ordered", "any_order", "unique"]
)
def test_scatters(options):
    table, updates = normal(0, (401, 19), (333, 19))
    ids = np.random.default_rng(0).choice(420, 333, replace="unique_indices" not in options) - 9
    expected = oracles.scatter(wide(table), (ids,), wide(updates), np.add)
    assert_close(jf.scatter(table, ids, updates, "add", **options, **KERNEL), expected)


def test_masked_scans():
    x, keep = normal(0, (5, 1003)), oracles.coins(1, 1003) | (np.arange(1003) == 0)
    got = jf.accumulate(TEXTBOOK, x, axis=1, where=keep, **KERNEL)
    assert_close(got, np.logaddexp.accumulate(np.where(keep, wide(x), -np.inf), 1))


def test_a_call_inside_a_step():
    blocks = normal(0, (7, 37, 21))
    assert_close(nested(blocks), np.logaddexp(0, oracles.logsumexp(wide(blocks).reshape(-1, 21), 0)))
