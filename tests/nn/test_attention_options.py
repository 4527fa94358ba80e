"""Attention's documents, offsets, sinks, batch dimensions and dropout."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax.extend.random import threefry_2x32
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal

import jaxfold as jf
from jaxfold.nn._dropout import Dropout

attention = functools.partial(jf.nn.dot_product_attention, **KERNEL)


def plain(q, k, v, seen=True, change=lambda scores: scores, sinks=-np.inf, factors=1):
    """The output and the residual, in plain JAX. A row that sees nothing gives 0 for both."""
    k, v = (jnp.repeat(x, q.shape[-2] // x.shape[-2], -2) for x in (k, v))
    scores = jnp.where(seen, change(jnp.einsum("...thd,...shd->...hts", q, k) / q.shape[-1] ** 0.5), -jnp.inf)
    sinks = jnp.broadcast_to(jnp.reshape(sinks, (-1, 1, 1)), (*scores.shape[:-1], 1))
    is_empty = ~jnp.any(scores > -jnp.inf, -1, keepdims=True) & (sinks == -jnp.inf)
    scores = jnp.concatenate([scores, jnp.where(is_empty, 0, sinks)], -1)
    output = jnp.einsum("...hts,...shd->...thd", jax.nn.softmax(scores)[..., :-1] * factors, v)
    return output, jax.nn.logsumexp(scores, -1).swapaxes(-1, -2)


def test_all_options_together_with_their_derivatives():
    qkv, key = normal(0, (2, 2, 37, 4, 8), (2, 2, 75, 2, 8), (2, 2, 75, 2, 5)), jax.random.key(3)
    ids, offsets = np.sort(integers(1, -1, 2, (2, 2, 75))), np.int32([[38, 0], [-3, 20]])
    positions = offsets[..., None] + np.arange(37)
    own_ids, ages = np.take_along_axis(ids, positions.clip(0), -1), (positions[..., None] - np.arange(75))[:, :, None]
    seen = (own_ids[..., None] == ids[..., None, :])[:, :, None] & (ages >= 0) & (ages <= 30)
    factors = jax.random.bernoulli(key, 0.7, (2, 2, 4, 37, 75)) / 0.7
    slopes = np.arange(4).reshape(2, 2, 1, 1, 1) / 30

    def ours(q, k, v, bias, sinks):
        output, residual = attention(
            *(q, k, v, bias),
            is_causal=True,
            local_window_size=30,
            score_mod=lambda score, batch, head, i, j: score - batch / 30 * (i - j),
            segment_ids=(own_ids, ids),
            query_offset=offsets,
            sinks=sinks,
            dropout_rate=0.3,
            dropout_rng=key,
            broadcast_dropout=False,
            return_residual=True,
        )
        return output, jnp.where(residual == -jnp.inf, 0, residual)

    def theirs(q, k, v, bias, sinks):
        return plain(q, k, v, seen, lambda scores: scores + bias - slopes * ages, sinks, factors)

    arguments = (*qkv, normal(1, (2, 1, 1, 75)), np.float32([0.5, -np.inf, 3, -1]))
    assert_gradients_close(ours, theirs, *arguments)
    tangents = tuple(normal(2, *(x.shape for x in arguments)))
    assert_close(*(jax.jit(functools.partial(jax.jvp, f))(arguments, tangents) for f in (ours, theirs)), 1e-4)


def test_documents_in_any_order_keep_their_nans_to_themselves(full_tiles):
    q, k, v = normal(3, *[(141, 1, 8)] * 3)
    attend, draw = jax.jit(lambda v, ids: attention(q, k, v, segment_ids=ids)), np.random.default_rng(0)
    labels = np.int32([0, 283, -283, 2**31 - 1, -(2**31), 7])  # The first two share a bucket.
    for ids in np.sort(draw.choice(labels, 141)), np.repeat(labels[[1, 5, 1]], 47), draw.choice(labels, 141):
        expected = oracles.attention(q[None], k[None], v[None], ids[:, None] == ids)[0][0]
        is_spoiled = (ids == ids[70])[:, None, None]
        assert_close(attend(np.where(is_spoiled, np.nan, v), ids), np.where(is_spoiled, np.nan, expected))


@pytest.mark.cpu_only
def test_offsets_and_windows_of_any_size_do_not_wrap():
    qkv = normal(4, (1, 5, 1, 4), (1, 9, 1, 4), (1, 9, 1, 4))
    attend = jax.jit(lambda offset, *window: attention(*qkv, query_offset=offset, local_window_size=window))
    top = 2**31 - 1
    for offset, left, right in (4, 1, 0), (top - 4, top - 6, top), (-top, top, top), (top, 0, 0), (2, -1, 3):
        ages = offset + np.arange(5)[:, None] - np.arange(9)
        assert_close(attend(offset, left, right), oracles.attention(*qkv, (ages <= left) & (-ages <= right))[0])


@pytest.mark.cpu_only
@pytest.mark.parametrize("partitionable", [True, False])
@pytest.mark.parametrize("x64", [False, True])
def test_the_dropout_mask_is_that_of_bernoulli(partitionable, x64):
    with jax.threefry_partitionable(partitionable), jax.enable_x64(x64):
        key = jax.random.PRNGKey(5)
        # Equal weights and a value for each key show the mask itself.
        q, v = np.zeros((3, 7, 3, 1), np.float32), np.broadcast_to(np.eye(7, dtype=np.float32)[:, None], (3, 7, 3, 7))
        output = attention(q, q, v, dropout_rate=0.4, dropout_rng=key, broadcast_dropout=False)
        assert_close(output.swapaxes(1, 2), jax.random.bernoulli(key, 0.6, (3, 3, 7, 7)) / (0.6 * 7))


@pytest.mark.cpu_only
def test_the_dropout_mask_does_not_repeat_after_2_to_the_32_entries():
    key, keys = jax.random.key(6), 99_991
    for row in 2**32 // keys, 2**31 - 1:
        index = row * keys + np.arange(keys)
        words = threefry_2x32(jax.random.key_data(key), np.uint32([index >> 32, index % 2**32]))
        expected = (np.asarray(words[0] ^ words[1]) >> 9) < 2**22
        assert_close(Dropout(0.5, key, (2**31, keys)).row(row)(jnp.arange(keys)), expected)


@pytest.mark.cpu_only
def test_dropout_with_another_kind_of_key_and_traced_options():
    q, v = np.zeros((64, 1, 1), np.float32), np.eye(64, dtype=np.float32)[:, None]

    @jax.jit
    def weights(seed, rate, deterministic):
        options = dict(dropout_rate=rate, deterministic=deterministic, dropout_rng=jax.random.key(seed, impl="rbg"))
        return 64 * attention(q, q, v, **options)

    first = weights(0, 0.25, False)
    assert_close(np.unique(first), np.array([0, 4 / 3]))
    assert abs((first == 0).mean() - 0.25) < 0.03 and (first != weights(1, 0.25, False)).any()
    assert (weights(0, 0.25, True) == 1).all() and (weights(0, 1.0, False) == 0).all()


@pytest.mark.parametrize("dtype", [pytest.param(np.float32, marks=pytest.mark.cpu_only), jnp.bfloat16])
@pytest.mark.usefixtures("default_precision")
def test_dropouts_gradient_at_large_logits(dtype, full_tiles, default_precision):
    (q, k, v), key = normal(7, *[(1, 70, 1, 16)] * 3, dtype=dtype), jax.random.key(8)
    q, k, keep = q * dtype(4096), k * dtype(4096), np.asarray(jax.random.bernoulli(key, 0.5, (70, 70)))
    total = lambda *qkv: attention(*qkv, dropout_rate=0.5, dropout_rng=key).astype(np.float32).sum()
    of_q, of_k, of_v = jax.jit(jax.grad(total, (0, 1, 2)))(q, k, v)
    best = (np.float64(q[0, :, 0]) @ np.float64(k[0, :, 0]).T).argmax(1)
    assert_close(of_v[0, :, 0, 0], np.bincount(best, 2.0 * keep[np.arange(70), best], 70), 1e-6)
    if dtype == np.float32:
        assert not of_q.any() and not of_k.any()


@pytest.mark.cpu_only
def test_lengths_and_masks_follow_several_batch_dimensions():
    qkv, mask = normal(9, *[(2, 3, 5, 2, 4)] * 3), coins(9, (3, 1, 5, 5))
    lengths = integers(9, 0, 6, (2, 3))
    seen = mask & (np.arange(5) < lengths[..., None, None, None])
    assert_close(attention(*qkv, mask=mask, key_value_seq_lengths=lengths), plain(*qkv, seen)[0])
