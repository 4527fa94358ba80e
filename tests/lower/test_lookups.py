"""Steps that look up matrices, biases and scalars in tables, and their gradients."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, assert_gradients_right, coins, integers, normal, wide

import jaxfold as jf
from jaxfold._derivatives import cotangents

PLAIN_SUM = jf.Reducer(jnp.add, 0, commutative=True)


def grouped(x, weights, ids):
    return jf.scan(lambda _, row: (None, row[0] @ weights[row[1]]), None, (x, ids), **KERNEL)[1]


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("rows", "groups", "inputs", "outputs", "order"),
    [(701, 3, 37, 150, np.sort), (203, 40, 131, 9, np.sort), (203, 5, 19, 21, np.copy), (203, 5, 7, 7, np.sort)],
)
def test_rows_times_the_matrices_of_their_groups(rows, groups, inputs, outputs, order):
    ids, arrays = order(integers(0, -1, groups, rows)), normal(0, (rows, inputs), (groups, inputs, outputs))
    ours = lambda x, weights: grouped(x, weights, ids)
    assert_gradients_right(ours, lambda x, weights: jnp.einsum("ri,rio->ro", x, weights[ids]), *arrays)
    report = jf.explain(jax.grad(lambda *arrays: (ours(*arrays) ** 2).sum(), (0, 1)), *arrays).ir
    assert (report.count("after group_rows:\n") >= 2) == (inputs >= 8)


@pytest.mark.cpu_only
@pytest.mark.parametrize("is_sorted", [False, True])
def test_outer_products_summed_into_segments(is_sorted):
    (x, y), ids, keep = normal(1, (1001, 33), (1001, 70)), np.sort(integers(1, -2, 302, 1001)), coins(1, 1001, 0.9)
    expected, live = np.zeros((300, 33, 70)), keep & (ids >= 0) & (ids < 300)
    np.add.at(expected, ids[live], np.einsum("ri,ro->rio", wide(x), wide(y))[live])
    options = dict(prologue=lambda pair: jnp.outer(*pair), where=keep, indices_are_sorted=is_sorted, **KERNEL)
    assert_close(jf.segment_reduce(PLAIN_SUM, (np.where(live[:, None], x, np.nan), y), ids, 300, **options), expected)


@pytest.mark.cpu_only
def test_groups_that_follow_from_the_position():
    def ours(x, weights):
        step = lambda _, pair: (None, pair[0] @ weights[pair[1] // 11])
        return jf.scan(step, None, (x, np.arange(75)), **KERNEL)[1]

    plain = lambda x, weights: jnp.einsum("ri,rio->ro", x, weights[np.arange(75) // 11])
    assert_gradients_right(ours, plain, *normal(2, (75, 17), (7, 17, 19)))


@pytest.mark.parametrize(
    ("queries", "stored", "is_causal"),
    [
        pytest.param(31, 2**24, False, marks=pytest.mark.thorough),
        pytest.param(64, 2**12, False, marks=pytest.mark.thorough),
        pytest.param(45, 2**24, True, marks=pytest.mark.cpu_only),
        (75, 2**12, True),
    ],
)
def test_the_gradient_of_a_learned_bias_in_panels(monkeypatch, queries, stored, is_causal):
    monkeypatch.setattr(cotangents, "_STORED_BYTES", stored)
    bucket = lambda distance: jnp.log2(1.5 + abs(distance) ** 2).astype(np.int32) + 13 * (distance < 0)
    distances = np.arange(queries, dtype=np.int32)[:, None] - np.arange(41, dtype=np.int32)
    buckets = np.asarray(bucket(distances))
    q, k, v, table = normal(3, (1, queries, 3, 9), (1, 41, 3, 9), (1, 41, 3, 9), (3, 26))

    def ours(table):
        biased = lambda score, batch, head, i, j: score + table[head, bucket(i - j)]
        return jf.nn.dot_product_attention(q, k, v, score_mod=biased, is_causal=is_causal, **KERNEL)

    def plain(table):
        scores = jnp.einsum("bqhd,bkhd->bhqk", wide(q), wide(k)) / 3 + table[:, buckets]
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=(distances >= 0) | (not is_causal)), wide(v))

    assert_gradients_right(ours, plain, table)


@pytest.mark.cpu_only
def test_a_masked_nan_reaches_no_entry_of_a_learned_bias(monkeypatch):
    monkeypatch.setattr(cotangents, "_STORED_BYTES", 2**12)
    keep, (q, k, v, table) = coins(5, 41), normal(5, (1, 75, 1, 9), (1, 41, 1, 9), (1, 41, 1, 9), (115,))
    spoil = np.where(keep, 0, np.nan).astype(np.float32)[:, None, None]

    def ours(table):
        options = dict(score_mod=lambda score, b, h, i, j: score + table[i - j + 40], mask=keep[None, None, None])
        return jf.nn.dot_product_attention(q, k + spoil, v + spoil, **options, **KERNEL)

    def plain(table):
        scores = (
            jnp.einsum("bqhd,bkhd->bhqk", wide(q), wide(k)) / 3 + table[np.arange(75)[:, None] - np.arange(41) + 40]
        )
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores, where=keep), wide(v))

    assert_gradients_right(ours, plain, table)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("rows", "gap"), [(4, 0), (203, 0), (203, 5)])
def test_a_function_of_the_distance(rows, gap):
    """A gap in the positions leaves some tiles with diagonals that differ along their length."""
    left, right = (np.arange(n, dtype=np.int32) + gap * (np.arange(n) > 70).astype(np.int32) for n in (rows, 131))
    (x, y, table), spot = normal(6, (rows, 17), (131, 17), (90,)), lambda distance: abs(distance + 3) // 3

    def ours(x, left, right):
        logit = lambda p, i, key: p @ key[0] + table_of[spot(i - key[1])] * jnp.cos(i - key[1])
        row = lambda p, i: jf.reduce(jf.reducers.logsumexp, (y, right), prologue=lambda e: logit(p, i, e), **KERNEL)
        return jax.vmap(row)(x, left)

    table_of, distances = jnp.asarray(table), left[:, None] - right
    assert ("after share_diagonals:\n" in jf.explain(ours, x, left, right).ir) == (rows > 4)
    logits = wide(x) @ wide(y).T + table[spot(distances)] * np.cos(distances)
    assert_close(jax.jit(ours)(x, left, right), np.logaddexp.reduce(logits, 1))


@pytest.mark.cpu_only
@pytest.mark.parametrize("width", [(), (2,), (5,), (9,)])
@pytest.mark.parametrize("count", [701, 30_011, 50_021])
def test_costly_terms_summed_into_tables_that_pieces_share_or_not(count, width):
    xs, ids = normal(4, (140_009, *width)), integers(4, -1, count + 1, 140_009)
    expected, live = np.zeros((count, *width)), (ids >= 0) & (ids < count)
    np.add.at(expected, ids[live], np.exp(wide(xs))[live])
    assert_close(jf.segment_reduce(PLAIN_SUM, xs, ids, count, prologue=jnp.exp, **KERNEL), expected)
