"""Each rewrite that moves, drops or regroups work, on both sides of the condition under which it is sound."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal, wide
from samples import LOGSUMEXP, clip_cotangent, merge

import jaxfold as jf
from jaxfold import reducers as R

reduce, fold, scan = (functools.partial(call, **KERNEL) for call in (jf.reduce, jf.fold, jf.scan))
TABLE_SIZES = [64, 65]  # Reads of a larger table are moved.


def with_slope(slope):
    identity = jax.custom_jvp(lambda x: x)
    identity.defjvp(lambda primals, tangents: (primals[0], slope * tangents[0]))
    return identity


def assert_relatively_close(actual, expected, tolerance=2e-5):
    np.testing.assert_allclose(wide(actual), expected, rtol=tolerance)


# Epilogues


def test_results_of_one_type_stay_apart_in_an_epilogue():
    x, ids = np.float32([1, 3, 5]), np.int32([0, 0, 1])
    both = jf.segment_reduce((R.max, R.sum), x, ids, 2, epilogue=lambda r: r, **KERNEL)
    assert_close(both, (np.float32([3, 5]), np.float32([4, 5])))
    variance = jf.segment_reduce(R.moments, x, ids, 2, epilogue=lambda r: r.variance - 10 * r.mean, **KERNEL)
    assert_close(variance, np.float32([-19, -50]))
    rows, keep, shift = normal(0, (5, 7)), coins(1, (5, 7)) | np.eye(5, 7, dtype=bool), normal(2, (5,))
    spread = lambda r: (r["high"] - r["low"] + shift, r["low"])
    result = reduce({"high": R.max, "low": R.min}, rows, axis=1, where=keep, epilogue=spread)
    extremes = {"high": rows.max(1, where=keep, initial=-9), "low": rows.min(1, where=keep, initial=9)}
    assert_close(result, spread(extremes))


# Factors of a sum


@pytest.mark.parametrize("size", [4, 5, 64])
@pytest.mark.parametrize("scale", [1e-22, 1e22])
def test_a_term_is_formed_as_written(size, scale):
    p, q = np.float32(scale * np.random.default_rng(0).uniform(1, 2, (2, 3, size)))

    def step(carry, pair):
        p, q = pair
        outer = (p[:, None] / scale) * q[None, :] * np.float32(1 / scale)
        return carry, (((p / p.sum()) * (q / q.sum())).sum(), (p * (1 / scale)) @ (q * (1 / scale)), outer.sum(0))

    expected = [step(0, pair)[1] for pair in zip(wide(p), wide(q))]
    for got, wanted in zip(scan(step, 0, (p, q))[1], zip(*expected)):
        assert_relatively_close(got, np.stack(wanted))


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_a_factor_stays_inside_the_sum_over_the_elements(scale):
    a, b = np.float32(scale * np.random.default_rng(0).uniform(1, 2, (2, 70, 19)))
    weights = np.float32(np.linspace(1, 2, 21) / scale)
    total = lambda w, a: reduce(R.sum, (a, b), prologue=lambda e: (w * e[0]) * e[1])
    results, pull = jax.vjp(lambda a: jax.vmap(total, (0, None))(weights, a), a)
    assert_relatively_close(results, wide(weights)[:, None] * (wide(a) * b).sum(0))
    assert_relatively_close(pull(jnp.ones_like(results))[0], wide(weights).sum() * b)


@pytest.mark.parametrize("width", [16, 17])
@pytest.mark.parametrize("decay, start", [(0.9, 1.0), (10.0, 1e-35), (0.1, 1e35)])
def test_the_decays_of_a_large_leaf_stay_in_range(width, decay, start):
    decayed = jf.Reducer(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1.0, 0.0))
    options = dict(prologue=lambda e: (e[0].mean(), e[1]), init=(1.0, start), return_state=True)
    elements = np.full((60, 8), decay, np.float32), np.zeros((60, width), np.float32)
    assert_relatively_close(jax.jit(lambda xs: reduce(decayed, xs, **options)[1])(elements)[1], start * decay**60)


def test_a_huge_divisor_does_not_become_a_factor_of_zero():
    x = np.full((3, 40), 1e38, np.float32)
    assert_relatively_close(scan(lambda c, x: (c, (x / (3 * x[0])).sum()), 0, x)[1], 40 / 3)


@pytest.mark.parametrize("dtype", [np.int32, np.uint8, np.float32])
def test_a_mask_leaves_a_product_of_any_type(dtype):
    a, b, mask = integers(0, 0, 4, (64, 100), dtype), integers(1, 0, 4, (100, 64), dtype), coins(2, (64, 100))
    row = lambda a, keep: reduce(R.sum, (a, b), prologue=lambda e: e[0] * e[1], where=keep)
    assert_close(jax.vmap(row)(a, mask), (a * mask).astype(int) @ b.astype(int))


# Custom rules


@pytest.mark.parametrize("size", TABLE_SIZES)
@pytest.mark.parametrize(
    "read",
    [
        lambda table, i: clip_cotangent(table)[0],
        lambda table, i: (3 * clip_cotangent(2 * table))[i],
        lambda table, i: lax.cond(i > 0, lambda: jax.jit(clip_cotangent)(table)[i] * 5, lambda: 0.0),
        lambda table, i: with_slope(7.0)(table)[i],
    ],
)
def test_a_rule_on_a_table_applies_at_each_step(size, read):
    indices = integers(0, 0, 2, 10)
    run = lambda scan: jax.grad(lambda table: scan(lambda c, i: (c + read(table, i), None), 0.0, indices)[0])
    assert_close(run(scan)(normal(1, size)), run(lax.scan)(normal(1, size)))


def test_a_rule_gets_the_whole_cotangent_of_a_value_that_all_columns_share():
    def run(scan, w, xs):
        return scan(lambda c, x: (c + clip_cotangent(w) * x, c), jnp.zeros(9), xs)[0]

    assert_gradients_close(functools.partial(run, scan), functools.partial(run, lax.scan), *normal(0, (), (5, 9)))


@pytest.mark.parametrize("place", ["prologue", "epilogue"])
def test_a_rule_beside_an_epilogue_of_all_segments_under_vmap(place):
    options = {"epilogue": lambda r: r, place: clip_cotangent, **KERNEL}
    total = lambda x, w: jf.segment_reduce(R.sum, x * w, np.int32([0, 2]), 3, **options)
    gradient = jax.jit(jax.grad(lambda x, w: 5 * jax.vmap(total, (0, None))(x, w).sum(), (0, 1)))(jnp.ones((3, 2)), 2.0)
    assert_close(gradient, (np.full((3, 2), 2.0), 6.0))


@pytest.mark.large
def test_a_backward_walk_through_a_rule_is_not_cut_into_pieces():
    clipped = jf.Reducer(lambda a, b: clip_cotangent(a + b), 0.0)
    gradient = jax.grad(lambda x: jf.accumulate(clipped, x, **KERNEL).sum())(normal(0, 100_001))
    assert_close(gradient, np.ones(100_001))


def test_an_eager_call_sees_a_changed_rule():
    def tangent(slope):
        inner = lambda x: reduce(R.sum, x, prologue=with_slope(slope))
        step = lambda c, x: c + jax.jvp(inner, (x,), (jnp.ones(4),))[1]
        outer = lambda x: fold(lambda c, _: c + inner(x), 0.0, jnp.zeros(1))
        return jax.jvp(outer, (jnp.ones(4),), (jnp.ones(4),))[1], fold(step, 0.0, jnp.ones((1, 4)))

    assert_close([tangent(1.0), tangent(5.0)], [(4.0, 4.0), (20.0, 20.0)])


# Masks


@pytest.mark.parametrize("size", TABLE_SIZES)
def test_a_skipped_row_that_makes_a_table_reaches_no_gradient(size):
    rows = np.float32([np.ones(size), np.full(size, np.nan)])

    def last(w):
        options = dict(prologue=lambda e: (e[0] * w)[e[1]], where=np.array([True, False]), **KERNEL)
        return jf.accumulate(R.sum, (rows, np.int32([3, 3])), **options)[-1]

    def branched(w):
        step = lambda c, e: c + lax.cond(e[1], lambda: jnp.sqrt(e[0] * w * w)[3], lambda: 0.0)
        return fold(step, 0.0, (rows, np.array([True, False])))

    assert_close([jax.grad(last)(1.0), jax.grad(branched)(1.0)], [1.0, 1.0])


@pytest.mark.parametrize("size", TABLE_SIZES)
@pytest.mark.parametrize("skip", ["where", "stop", "ids"])
def test_a_table_that_no_step_reads_reaches_no_gradient(size, skip):
    tables, indices = np.float32([np.ones(size), np.full(size, np.nan)]), np.int32([3, 4, 3])

    def total(w, table, is_read):
        options = dict(prologue=lambda i: (table * w)[i], **KERNEL)
        if skip == "ids":
            return jf.segment_reduce(R.sum, indices, jnp.full(3, is_read - 1), 1, **options)
        return jf.reduce(R.sum, indices, **options, **{skip: jnp.full(3, is_read) if skip == "where" else 3 * is_read})

    assert_close(jax.grad(lambda w: jax.vmap(total, (None, 0, 0))(w, tables, np.array([True, False])).sum())(2.0), 3.0)
    assert_close(jax.grad(lambda w: total(w, tables[1], jnp.array(False)).sum())(2.0), 0.0)


# `share`


@pytest.mark.parametrize("init", [None, (0.5, 2.0)])
def test_a_returned_state_has_the_derivatives_of_the_loop(init):
    ours = lambda x: reduce(LOGSUMEXP, x, init=init, return_state=True)[1]
    loop = lambda x: lax.scan(lambda state, x: (merge(state, (x, 1.0)), None), init or (x[0], 0.0), x)[0]
    x, direction = normal(0, 37, 37)
    assert_gradients_close(ours, loop, x)
    assert_close(jax.jvp(ours, (x,), (direction,)), jax.jvp(loop, (x,), (direction,)))
    assert_close(jax.grad(lambda x: ours(x)[0])(np.float32([3, 4])), np.float32([0, 1]))


@pytest.mark.cpu_only
def test_a_returned_state_whose_share_is_exact_still_stores_no_steps():
    resumable = lambda x: reduce(R.softmax_mean, (x, x), return_state=True)[0].mean
    jaxpr = jax.make_jaxpr(jax.grad(resumable))(jnp.ones(1000)).jaxpr
    assert not any(eqn.params["loop"].reverse for eqn in jaxpr.eqns if "loop" in eqn.params)


# 16-bit values


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.usefixtures("default_precision")
def test_running_results_inside_a_step_accumulate_in_float32(dtype):
    def step(carry, x):
        return carry, (
            jnp.cumsum(x),
            lax.cumsum(x, reverse=True),
            lax.cumlogsumexp(0 * x),
            jnp.cumprod(1 + x / 128)[:99],
        )

    counts = np.arange(1.0, 4097)
    expected = counts, counts[::-1], np.log(counts), (1 + 1 / 128) ** counts[:99]
    for got, wanted in zip(scan(step, 0, jnp.ones((1, 4096), dtype))[1], expected):
        assert_relatively_close(got[0], wanted, float(jnp.finfo(dtype).eps))


def dot32(a, b):
    return jnp.dot(a, b, preferred_element_type=np.float32)


@pytest.mark.parametrize(
    "loss",
    [
        lambda q, keys: reduce(R.sum, keys, prologue=lambda k: dot32(q, k)),
        lambda q, keys: fold(lambda c, k: c + (q.astype(float) * k.astype(float)).sum(), 0.0, keys),
        lambda q, keys: reduce(R.sum, keys, prologue=lambda k: (q * k).sum()),
        lambda q, keys: reduce(R.sum, keys, prologue=lambda k: lax.cond(k[0] > 0, dot32, lambda *_: 0.0, q, k)),
        lambda q, keys: jf.accumulate(R.sum, keys, prologue=lambda k: dot32(q, k), where=keys[:, 0] > 0, **KERNEL)[-1],
        lambda q, keys: sum(
            reduce(R.sum, (keys, np.full(4096, n)), prologue=lambda e: dot32(q[e[1]], e[0][0])) for n in range(2)
        ),
    ],
)
@pytest.mark.usefixtures("default_precision")
def test_the_terms_of_a_float16_gradient_do_not_underflow(loss):
    q, keys = jnp.ones(2, jnp.float16), jnp.full((4096, 2), 2.0**-6, jnp.float16)
    assert_relatively_close(jax.grad(lambda q: 2.0**-20 * loss(q, keys))(q), 2.0**-14)


def relative_error(actual, expected):
    return np.linalg.norm(wide(actual) - expected) / np.linalg.norm(expected)


@pytest.mark.usefixtures("default_precision")
def test_float16_gradients_are_as_good_as_plain_jax_at_any_loss_scale():
    (hidden, weight), labels = normal(0, (64, 16), (256, 16), dtype=np.float16), integers(1, 0, 256, 64)

    def plain(hidden, weight):
        logits = jnp.dot(hidden, weight.T, preferred_element_type=jnp.promote_types(hidden.dtype, np.float32))
        return jax.nn.logsumexp(logits, 1) - logits[np.arange(64), labels]

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(losses, scale, *arrays):
        return jax.grad(lambda *arrays: scale * losses(*arrays).sum(), (0, 1))(*arrays)

    ours = lambda hidden, weight: jf.nn.linear_cross_entropy(hidden, weight, labels, **KERNEL)
    for scale in (2.0**-20, 2.0**-14, 1.0, 2.0**10):
        with jax.enable_x64():
            exact = wide(gradients(plain, scale, *wide((hidden, weight))))
        for got, usual, wanted in zip(*(gradients(f, scale, hidden, weight) for f in (ours, plain)), exact):
            assert relative_error(got, wanted) <= 2 * relative_error(usual, wanted)
