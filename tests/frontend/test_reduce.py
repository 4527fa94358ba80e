"""`reduce`, with users' own reducers."""

import dataclasses
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, coins, normal, primitives
from samples import HASH, TEXTBOOK, words

import jaxfold as jf
from jaxfold import reducers


def hashed(xs, axis=0, **options):
    zeros = np.zeros(np.shape(xs.sum(axis)), np.int64)
    return oracles.fold(lambda h, x: (h * 31 + x) % 2**32, zeros, xs, axis, **options)


@pytest.mark.parametrize(
    ("shape", "axis"),
    [
        ((0,), 0),
        ((1,), 0),
        ((7, 9), 1),
        ((8, 32), 1),
        ((3, 255), 1),
        ((65, 17), 0),
        ((16, 257), 0),
        ((2, 127, 3), 1),
        ((5, 3, 13), (0, 2)),
        ((20_011,), 0),
    ],
)
def test_order_is_kept(shape, axis):
    xs = words(0, shape)
    assert_close(jf.reduce(HASH, xs, axis=axis, **KERNEL), hashed(xs, axis))


@pytest.mark.parametrize(("shape", "axis"), [((5, 3), 1), ((3, 129), 1), ((31, 33), 0), ((9, 1111), None)])
def test_textbook_logsumexp(shape, axis):
    xs = 30 * normal(1, shape)
    assert_close(jf.reduce(TEXTBOOK, xs, axis=axis, **KERNEL), oracles.logsumexp(xs, axis))


def test_an_empty_piece_is_never_merged():
    xs, where = normal(2, (3, 20_011)), np.zeros((3, 20_011), bool)
    where[0, -1] = where[1, 4000] = where[2, [0, 8000]] = True
    actual = jf.reduce(TEXTBOOK, np.where(where, xs, np.nan), axis=1, where=where, **KERNEL)
    assert_close(actual, oracles.logsumexp(np.where(where, xs, -np.inf), 1))


def test_identity_as_a_function_of_the_state():
    product = jf.Reducer(jnp.matmul, lambda state: jnp.eye(len(state)))
    xs = np.eye(3, dtype=np.float32) + 0.1 * normal(3, (70, 3, 3))
    assert_close(jf.reduce(product, xs, **KERNEL), oracles.fold(np.matmul, np.eye(3), xs), 1e-4)


def test_an_infinite_identity_is_the_limit_of_an_integer_type():
    extremes = jf.Reducer(jnp.minimum, jnp.inf), jf.Reducer(jnp.maximum, -jnp.inf)
    actual = jax.vmap(lambda stop: jf.reduce(extremes, np.int16([7, -3]), stop=stop, **KERNEL))(np.array([0, 2]))
    assert_close(actual, (np.array([32767, -3]), np.array([-32768, 7])))


def test_ragged_rows_with_a_mask():
    xs, where, edges = words(4, 700), coins(4, 700), np.array([0, 0, 1, 9, 73, 73, 400, 690, 700, 900])
    run = jax.vmap(lambda start, stop: jf.reduce(HASH, xs, where=where, start=start, stop=stop, **KERNEL))
    expected = [hashed(xs, where=where, start=start, stop=stop) for start, stop in itertools.pairwise(edges)]
    assert_close(run(edges[:-1], edges[1:]), np.stack(expected))


def test_positions_index_xs_and_where_sees_the_element_before_the_prologue():
    weighted = jf.Reducer(jnp.add, 0, lambda x, position: x * position, commutative=True, positional=True)
    xs = normal(5, (6, 11))
    actual = jf.reduce(weighted, xs, axis=(1, 0), prologue=jnp.negative, where=lambda x: x > 0, start=9, **KERNEL)
    assert_close(actual, (-xs.clip(0).ravel() * np.arange(66.0))[9:].sum())


def test_a_pytree_of_reducers_resumes_from_its_state():
    both, xs = {"hash": HASH, "extremes": (reducers.min, reducers.max)}, words(6, (80, 5))
    _, state = jf.reduce(both, xs[:40], epilogue=lambda result: None, return_state=True, **KERNEL)
    actual = jf.reduce(both, xs[40:], init=state, **KERNEL)
    assert_close(actual, {"hash": hashed(xs), "extremes": (xs.min(0), xs.max(0))})


def test_init_is_counted_once():
    xs = oracles.integers(7, -9, 9, (20_011, 2))
    assert_close(jf.reduce(jf.Reducer(jnp.add, 0, commutative=True), xs, init=1000, **KERNEL), xs.sum(0) + 1000)


def test_a_mask_per_row_leads_in_other_leaves_and_in_init():
    a, b, h = normal(8, (3, 17), (3, 17, 5), (3, 5))
    where = coins(8, (3, 17))
    actual = jf.reduce(reducers.affine, (a, b), axis=1, where=where, init=(1, h), **KERNEL)
    rows = [oracles.fold(lambda h, x: x[0] * h + x[1], h[n], (a[n], b[n]), where=where[n]) for n in range(3)]
    assert_close(actual, np.stack(rows))


def test_an_array_shaped_like_the_folded_axes_is_not_broadcast_as_in_numpy():
    xs, where = normal(9, (4, 4)), np.array([True, False, False, True])
    assert_close(jf.reduce(reducers.sum, xs, where=where, **KERNEL), xs[0] + xs[3])


@pytest.mark.parametrize(("shape", "axis"), [((33, 65), 1), ((65, 33), 0)])
def test_bias_and_activation_as_an_epilogue(shape, axis):
    xs, bias = normal(10, shape, (33,))
    run = lambda xs, bias: jf.reduce(reducers.sum, xs, axis=axis, epilogue=lambda s: jnp.tanh(s / 9 + bias), **KERNEL)
    assert primitives(run, xs, bias) == ["jaxfold_fold"]
    assert_close(run(xs, bias), np.tanh(oracles.wide(xs).sum(axis) / 9 + bias))


@pytest.mark.parametrize("axis", [0, 1])
def test_layer_norm_as_an_epilogue(axis):
    def run(xs, gain):
        spread = lambda leaf: jnp.expand_dims(leaf, axis)
        normalise = lambda m: (xs - spread(m.mean)) * jax.lax.rsqrt(spread(m.variance)) * gain
        return jf.reduce(reducers.moments, xs, axis=axis, epilogue=normalise, **KERNEL)

    xs, gain = normal(11, (17, 63), (63,))
    assert primitives(run, xs, gain) == ["jaxfold_fold"]
    assert_close(run(xs, gain), (xs - xs.mean(axis, keepdims=True)) / xs.std(axis, keepdims=True) * gain)


def test_an_epilogue_that_mixes_the_results():
    xs, matrix = normal(12, (15, 9), (9, 4))
    actual = jf.reduce(reducers.max, xs, epilogue=lambda m: ((m - m.mean()) @ matrix, m.min()), **KERNEL)
    assert_close(actual, ((xs.max(0) - xs.max(0).mean()) @ matrix, xs.max(0).min()))


def test_the_epilogue_takes_all_rows_of_a_mask_per_row():
    xs, where = normal(13, (3, 20, 9)), coins(13, (3, 20, 1))

    def run(xs, epilogue):
        return jf.reduce(reducers.sum, xs, axis=1, where=where, epilogue=epilogue, **KERNEL)

    scale, expected = lambda sums: sums * jnp.arange(3.0)[:, None], (xs * where).sum(1)
    assert set(primitives(lambda xs: run(xs, scale), xs)) <= {"jaxfold_fold", "reshape"}
    assert_close(run(xs, scale), scale(expected))
    assert_close(run(xs, lambda sums: sums - sums[::-1]), expected - expected[::-1])


def test_pairwise_sums_without_vmap():
    targets, sources, weights = normal(14, (37, 3), (129, 3), (129,))
    gaussian = lambda x: x[1] * jnp.exp(-((targets - x[0]) ** 2).sum(-1))
    expected = np.exp(-((oracles.wide(targets)[:, None] - sources) ** 2).sum(-1)) @ weights
    assert_close(jf.reduce(reducers.sum, (sources, weights), prologue=gaussian, **KERNEL), expected)


def test_gradients_through_prologue_and_epilogue():
    def ours(xs, gain):
        return jf.reduce(TEXTBOOK, xs, prologue=lambda x: x * gain, epilogue=lambda r: jnp.exp(xs - r), **KERNEL)

    plain = lambda xs, gain: jnp.exp(xs - jax.nn.logsumexp(xs * gain, 0))
    assert_gradients_close(ours, plain, *normal(15, (19, 7), (7,)))


def test_a_reducer_is_frozen_and_can_be_static():
    with pytest.raises(dataclasses.FrozenInstanceError):
        HASH.commutative = True
    assert {HASH: 1, reducers.top_k(2): 2}[reducers.top_k(2)] == 2


@pytest.mark.parametrize(("rows", "inner", "columns"), [(139, 150, 131), (7, 70, 21)])
def test_folds_with_the_shape_of_a_matrix_product(rows, inner, columns):
    a, b = normal(11, (rows, inner), (inner, columns))

    def products(row):
        total = jf.reduce(reducers.sum, (row, b), prologue=lambda x: x[0] * x[1], **KERNEL)
        weighted = jf.reduce(reducers.sum, b, prologue=lambda x: jnp.cos(x[:3] @ row[:3]) * x, **KERNEL)
        return total, weighted, jf.reduce(reducers.min, (row, b), prologue=lambda x: x[0] + x[1], **KERNEL)

    left, right = a.astype(np.float64), b.astype(np.float64)
    expected = left @ right, np.cos(left[:, :3] @ right[:, :3].T) @ right, (left[:, :, None] + right).min(1)
    assert_close(jax.vmap(products)(a), expected)


@pytest.mark.parametrize("index", [np.arange(37), np.arange(1, 38), np.arange(37)[::-1], np.arange(37, dtype=np.int8)])
def test_positions_from_numpy_are_counted_and_other_integers_are_loaded(index):
    x = normal(0, (37, 3))
    options = dict(prologue=lambda e: e[0] * e[1], where=lambda e: e[1] % 3 != 1, start=2)
    ours = lambda x: jf.reduce(reducers.sum, (x, index), **options, **KERNEL)
    weights = (index * (index % 3 != 1) * (np.arange(37) >= 2)).astype(np.float32)
    oracles.assert_gradients_close(ours, lambda x: weights @ x, x)
    is_loaded = any(np.shape(constant) == (37,) for constant in jax.make_jaxpr(ours)(x).consts)
    assert is_loaded == (index[0] != 0 or index.dtype == np.int8)
