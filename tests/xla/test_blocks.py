"""`implementation="xla"` in blocks of steps and panels of points."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import assert_close, assert_gradients_right, coins, integers, normal, wide

import jaxfold as jf
from jaxfold import reducers
from jaxfold._loop import xla
from jaxfold._xla import blocks, places, rounding

pytestmark = pytest.mark.cpu_only
XLA = dict(implementation="xla")
attend = functools.partial(jf.nn.dot_product_attention, **XLA)


@pytest.fixture
def small_tiles(monkeypatch):
    monkeypatch.setattr(xla, "TILE", 2**9)
    monkeypatch.setattr(blocks, "_PRODUCT_SIDE", 8)
    monkeypatch.setattr(places, "_LEAST_BLOCK", 16)


def plain_attention(q, k, v, seen):
    scores = jnp.einsum("bqhd,bkhd->bhqk", q, k) * q.shape[-1] ** -0.5
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=seen), v)


@pytest.mark.parametrize(("tokens", "window"), [(7, None), (53, None), (53, (9, 0))])
def test_causal_attention(small_tiles, tokens, window):
    distance = np.arange(tokens)[:, None] - np.arange(tokens)
    seen = (distance >= 0) & (distance <= (window or [tokens])[0])
    ours = functools.partial(attend, is_causal=True, local_window_size=window)
    assert_gradients_right(ours, functools.partial(plain_attention, seen=seen), *normal(0, *[(1, tokens, 2, 9)] * 3))


@pytest.mark.parametrize("tokens", [15, 23])
def test_panels_of_whole_heads(small_tiles, tokens):
    """Two heads of 15 tokens fill a tile, and one of 23 is too large."""
    plain = functools.partial(plain_attention, seen=np.tri(tokens, dtype=bool))
    assert_gradients_right(functools.partial(attend, is_causal=True), plain, *normal(0, *[(1, tokens, 5, 9)] * 3))


def test_a_masked_nan_reaches_no_result_and_no_gradient(small_tiles):
    keep = coins(1, 45)
    spoil = np.where(keep, 0, np.nan).astype(np.float32)[:, None, None]
    assert_gradients_right(
        lambda q, k, v: attend(q, k + spoil, v + spoil, mask=keep[None, None, None]),
        functools.partial(plain_attention, seen=keep),
        *normal(1, (1, 37, 1, 9), (1, 45, 1, 9), (1, 45, 1, 9)),
    )


@pytest.mark.parametrize("spelling", ["large factors", "a large scale", "a large bias"])
def test_gradients_at_large_logits_sum_to_one(monkeypatch, spelling):
    """Recomputed weights must still be a softmax, if each loop's matrix product adds its terms in another order."""
    loops, run, dot = [], blocks.run, rounding._shifted_dot
    rolled = lambda eqn, inputs, shift: dot(eqn, [jnp.roll(factor, 77 * len(loops)) for factor in inputs], shift)
    monkeypatch.setattr(blocks, "run", lambda loop, **options: (loops.append(loop), run(loop, **options))[1])
    monkeypatch.setattr(rounding, "_shifted_dot", rolled)
    x, y = normal(2, (300, 300), (131, 300))
    logit = {
        "large factors": lambda p, q, shift: (1e4 * p) @ (1e3 * q) + shift,
        "a large scale": lambda p, q, shift: 1e7 * (p @ q) + shift,
        "a large bias": lambda p, q, shift: p @ q + shift + 1e7,
    }[spelling]

    def total(shifts, y):
        row = lambda p, shift: jf.reduce(reducers.logsumexp, y, prologue=lambda q: logit(p, q, shift), **XLA)
        return jax.vmap(row)(x, shifts).sum()

    of_rows, of_columns = jax.jit(jax.grad(total, (0, 1)))(np.zeros(300, np.float32), y)
    assert_close(of_rows, np.ones(300), 1e-4)
    scale = 1 if spelling == "a large bias" else 1e7
    assert_close(wide(of_columns).sum(0) / scale, wide(x).sum(0), 1e-3)


def test_attention_takes_matrix_products_and_linear_memory():
    def compiled(tokens):
        x = jax.ShapeDtypeStruct((1, tokens, 2, 32), np.float32)
        return jax.jit(jax.grad(lambda *qkv: attend(*qkv).sum(), (0, 1, 2))).lower(x, x, x).compile()

    short, long = compiled(2048), compiled(20480)
    assert long.as_text().count(" dot(") >= 9
    assert long.memory_analysis().temp_size_in_bytes < 10 * short.memory_analysis().temp_size_in_bytes < 2**28


@pytest.mark.parametrize("length", [7, 8, 1001])
def test_reducers_with_masks_bounds_and_a_start(small_tiles, length):
    xs, keep = normal(3, (41, length)), coins(3, length)
    stops = np.arange(41) * length // 40
    live = keep & (np.arange(length) >= 1) & (np.arange(length) < stops[:, None])
    every = (reducers.sum, reducers.min, reducers.logsumexp, reducers.argmax, reducers.count)
    row = lambda row, stop: jf.reduce(every, row, where=keep, start=1, stop=stop, **XLA)
    lowest = np.where(live, wide(xs), -np.inf)
    expected = (
        np.where(live, wide(xs), 0).sum(1),
        np.where(live, xs, np.inf).min(1),
        oracles.logsumexp(lowest, 1),
        np.where(live.any(1), lowest.argmax(1), -1),
        live.sum(1),
    )
    assert_close(jax.vmap(row)(np.where(live, xs, np.nan), stops), expected, 1e-4)
    for reducer, wanted in zip(every, expected):
        row = lambda row, stop, reducer=reducer: jf.reduce(reducer, row, where=keep, start=1, stop=stop, **XLA)
        assert_close(jax.vmap(row)(np.where(live, xs, np.nan), stops), wanted, 1e-4)
    _, state = jf.reduce(reducers.sum, xs, axis=1, return_state=True, **XLA)
    assert_close(jf.reduce(reducers.sum, xs, axis=1, init=state, **XLA), 2 * wide(xs).sum(1), 1e-4)


@pytest.mark.parametrize("count", [5, 50, 404, 405])
def test_segments(small_tiles, count):
    xs, ids, keep = normal(4, (101, 3)), integers(4, -1, count + 1, 101), coins(4, 101, 0.8)
    members = ((ids == np.arange(count)[:, None]) & keep)[..., None]
    spoiled = np.where(members.any(0), xs, np.nan)
    segments = functools.partial(jf.segment_reduce, xs=spoiled, segment_ids=ids, num_segments=count, where=keep, **XLA)
    assert_close(segments(reducers.sum), (members * wide(xs)).sum(1))
    assert_close(segments(reducers.max), np.where(members, xs, -np.inf).max(1))
    assert_close(segments(reducers.logsumexp), oracles.logsumexp(np.where(members, wide(xs), -np.inf), 1))
    table = normal(5, (count, 3))
    assert_close(jf.scatter(table, ids, spoiled, "add", where=keep, **XLA), table + (members * wide(xs)).sum(1))


def test_a_gpu_gets_no_atomic_scatter_unless_that_is_allowed():
    def windows(platform, deterministic):
        add = lambda ids, xs: jf.scatter(jnp.zeros(9), ids, xs, "add", deterministic=deterministic, **XLA)
        text = jax.jit(add).trace(np.zeros(99, int), np.zeros(99)).lower(lowering_platforms=(platform,)).as_text()
        return "tensor<99x1xi32>, tensor<99xf32>) -> tensor<9xf32>" in text

    assert [windows("tpu", True), windows("cuda", False), windows("cuda", True)] == [True, True, False]
