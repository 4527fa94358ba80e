"""The layers of `jaxfold.nn`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal, wide

import jaxfold as jf

attention = functools.partial(jf.nn.dot_product_attention, **KERNEL)
QKV = normal(0, (2, 19, 4, 8), (2, 33, 2, 8), (2, 33, 2, 8))


@pytest.mark.parametrize(
    "options",
    [
        {},
        {"is_causal": True, "scale": 0.7},
        {"local_window_size": (jnp.int32(3), 9), "bias": normal(1, (4, 19, 33))},
        {"mask": coins(1, (2, 1, 19, 33)), "bias": normal(1, (2, 1, 1, 1))},
        {"query_seq_lengths": np.int32([19, 4]), "key_value_seq_lengths": np.int32([17, 33]), "local_window_size": 99},
    ],
    ids=" ".join,
)
def test_attention_replaces_that_of_jax(options):
    assert_close(attention(*QKV, **options), jax.nn.dot_product_attention(*QKV, **options))


@pytest.mark.parametrize(("queries", "keys", "size"), [(1, 129, 32), (65, 1, 3), (3, 0, 4), (0, 3, 4)])
def test_attention_without_a_batch_and_with_its_own_value_size(queries, keys, size):
    qkv = normal(2, (1, queries, 2, size), (1, keys, 1, size), (1, keys, 1, 5))
    actual = attention(*(array[0] for array in qkv), return_residual=True)
    assert_close(actual, [array[0] for array in oracles.attention(*qkv)])


def test_attention_with_score_and_mask_functions():
    slopes, documents = np.float32([0.5, 0.1, 0.2, 0]), np.sort(integers(3, 0, 3, (2, 33)))

    def score_mod(score, batch, head, q, kv):
        return 2 * jnp.tanh(score) - jnp.asarray(slopes)[head] * abs(q - kv)

    def mask_mod(batch, head, q, kv):
        return (jnp.asarray(documents)[batch, q] == jnp.asarray(documents)[batch, kv]) & (q != head)

    indices, rows = np.ogrid[:2, :4, :19, :33], coins(3, (19, 1), 0.9)
    expected = oracles.attention(*QKV, rows & mask_mod(*indices), lambda scores: score_mod(scores, *indices))
    actual = attention(*QKV, mask=2.0 * rows, score_mod=score_mod, mask_mod=mask_mod, return_residual=True)
    assert_close(actual, expected)


@pytest.mark.parametrize(("dtype", "tolerance"), [(jnp.bfloat16, 2**-7), (jnp.float16, 2**-10)])
@pytest.mark.usefixtures("default_precision")
def test_attention_in_16_bits(dtype, tolerance):
    qkv = normal(4, *[(1, 40, 2, 16)] * 3, dtype=dtype)
    output, residual = attention(*qkv, is_causal=True, return_residual=True)
    expected = oracles.attention(*qkv, np.tri(40, dtype=bool))
    assert (output.dtype, residual.dtype) == (dtype, np.float32)
    assert_close(output, expected[0], tolerance)
    assert_close(residual, expected[1])


def test_attention_gradients_ignore_unused_cache_slots():
    lengths = np.int32([7, 30])
    spoil = np.where(np.arange(33) < lengths[:, None], 0, np.nan).astype(np.float32)[..., None, None]
    options = {"is_causal": True, "key_value_seq_lengths": lengths}
    assert_gradients_close(
        lambda q, k, v, bias: attention(q, k + spoil, v + spoil, bias, **options),
        lambda q, k, v, bias: jax.nn.dot_product_attention(q, k, v, bias, **options),
        *QKV,
        normal(5, (4, 1, 33)),
    )


ADDITIVE = np.where(np.tri(19, 33), 0, -np.inf)
ADDITIVE_MASKS = {
    "-inf": ADDITIVE,
    "bfloat16": ADDITIVE.astype(jnp.bfloat16),
    "a JAX array": lambda: jnp.asarray(ADDITIVE).clip(-1e9),
    "NaN": np.float32([1] * 32 + [np.nan]),
    "int8": np.int8([[1]] * 18 + [[-1]]),
    "lost in 32 bits": np.int64([-(2**32)]),
    "a list": [1.0] * 32 + [-1.0],
    "a scalar": -1,
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", ADDITIVE_MASKS)
def test_an_additive_mask_with_known_values_is_an_error(name):
    mask = ADDITIVE_MASKS[name]() if callable(ADDITIVE_MASKS[name]) else ADDITIVE_MASKS[name]
    function = lambda *qkv: attention(*qkv, mask=mask, is_causal=True).sum()
    for transformed in function, jax.jit(function), jax.grad(function):
        with pytest.raises(ValueError, match=r"mask must be true or positive.*holds (-|nan).*as bias"):
            transformed(*QKV)


@pytest.mark.parametrize(
    ("shape", "place", "entry", "dtype"),
    [
        ((2, 4, 19, 33), (1, 2, 3, 1), -np.inf, np.float32),
        ((19, 33), (3, 30), np.nan, jnp.bfloat16),  # Causality skips this key,
        ((2, 1, 19, 1), (0, 0, 18, 0), -1, np.int8),  # and the lengths skip this query.
    ],
)
def test_a_traced_additive_mask_spoils_exactly_its_rows(shape, place, entry, dtype):
    mask, lengths = coins(1, shape).astype(dtype), np.int32([17, 19])
    mask[place] = entry
    options = {"is_causal": True, "query_seq_lengths": lengths, "return_residual": True}
    actual = jax.jit(lambda mask: attention(*QKV, mask=mask, **options))(mask)
    seen = (wide(mask) > 0) & np.tri(19, 33, dtype=bool) & (np.arange(19)[:, None] < lengths[:, None, None, None])
    output, residual = oracles.attention(*QKV, seen)
    marked = np.zeros(shape, bool)
    marked[place] = True
    rows = np.broadcast_to(marked.any(-1), (2, 4, 19)).transpose(0, 2, 1)
    output[rows] = residual[rows] = np.nan
    assert_close(actual, (output, residual))


@pytest.mark.cpu_only
def test_a_traced_mask_of_zeros_and_ones_has_finite_gradients():
    mask, (q, k, v) = np.where(np.tri(3), 1, -0.0).astype(np.float32), normal(1, *[(3, 1, 2)] * 3)
    assert_gradients_close(
        lambda q, mask: attention(q, k, v, mask=mask),
        lambda q, mask: jax.nn.dot_product_attention(q, k, v, mask=mask > 0),
        q,
        mask,
    )


@pytest.mark.cpu_only
def test_only_a_signed_mask_is_searched_and_a_complex_one_is_refused():
    names = lambda dtype: oracles.primitives(lambda mask: attention(*QKV, mask=mask), np.ones((19, 33), dtype))
    assert ["reduce_and" in names(dtype) for dtype in (bool, np.uint8, np.int8)] == [False, False, True]
    with pytest.raises(TypeError, match="mask must be boolean or real, got complex64"):
        names(np.complex64)


@pytest.mark.parametrize(
    ("shape", "axis", "mask_shape"),
    [((9, 257), -1, None), ((31, 17), 0, (17,)), ((2, 15, 5), 1, (2, 15, 1)), ((3, 4, 5), (0, 2), (4, 5))],
)
def test_softmax(shape, axis, mask_shape):
    x, where = 5 * normal(6, shape), mask_shape and coins(6, mask_shape)
    keep = True if where is None else where
    actual = jf.nn.softmax(np.where(keep, x, np.nan), axis, where, **KERNEL)
    assert_close(actual, oracles.softmax(x, axis, keep), 2e-6)


def test_softmax_of_extreme_logits():
    x = np.array([[-1e30, -1e30], [3e4, 3e4], [-np.inf, -np.inf], [-np.inf, 0], [np.nan, 0]], jnp.bfloat16)
    actual = jf.nn.softmax(x, **KERNEL)
    assert actual.dtype == jnp.bfloat16
    assert_close(actual, np.array([[0.5, 0.5], [0.5, 0.5], [0, 0], [0, 1], [np.nan, np.nan]]), 0)


def test_softmax_gradients():
    where = coins(7, (5, 33)) & (np.arange(5) > 0)[:, None]
    ours = lambda x: jf.nn.softmax(jnp.where(where, 0, np.nan) + x, where=where, **KERNEL)
    assert_gradients_close(ours, lambda x: jax.nn.softmax(x, where=where), normal(7, (5, 33)))


def test_segment_softmax_and_its_gradients():
    ids, where = integers(8, -1, 7, 50), coins(8, 50, 0.8)
    members = (ids == np.arange(6)[:, None]) & where
    spoil = np.where(members.any(0), 0, np.nan).astype(np.float32)[:, None]
    assert_gradients_close(
        lambda logits: jf.nn.segment_softmax(logits + spoil, ids, 6, where=where, **KERNEL),
        lambda logits: sum(jax.nn.softmax(logits, 0, member[:, None]) for member in members),
        normal(8, (50, 3)),
    )


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "left", "right", "offset"),
    [
        (dict(is_causal=True), 99, 0, 0),
        (dict(local_window_size=(3, 2)), 3, 2, 0),
        (dict(is_causal=True, local_window_size=4, query_offset=2), 4, 0, 2),
    ],
)
def test_bounded_attention_with_64_bit_integers(options, left, right, offset):
    qkv, ahead = normal(12, *[(1, 13, 2, 5)] * 3, dtype=np.float64), np.arange(13) - np.arange(13)[:, None] - offset
    with jax.enable_x64():
        actual = jf.nn.dot_product_attention(*qkv, **options, **KERNEL)
    assert_close(actual, oracles.attention(*qkv, seen=(-left <= ahead) & (ahead <= right))[0], 1e-12)


@pytest.mark.cpu_only
def test_segment_softmax_under_other_transformations():
    ids, (logits, tangent) = integers(9, 0, 4, 21), normal(9, (2, 21), (2, 21))
    logits[0, ids == 2] = -np.inf
    ours = lambda logits, ids: jf.nn.segment_softmax(logits, ids, 5, **KERNEL)
    seen = lambda logits, ids, segment: (ids == segment) & (logits > -np.inf)
    plain = lambda logits, ids: sum(jax.nn.softmax(logits, where=seen(logits, ids, n)) for n in range(4))

    def transformed(softmax):
        rows = lambda logits: jax.jit(jax.vmap(softmax))(logits, np.stack([ids, ids[::-1]]))
        return jax.jvp(jax.value_and_grad(lambda logits: (rows(logits) ** 2).sum()), (logits,), (tangent,))

    assert_close(jax.jit(lambda: transformed(ours))(), transformed(plain))


@pytest.mark.usefixtures("default_precision")
def test_cross_entropy():
    hidden, weight = normal(9, (2, 9, 16), (131, 16), dtype=jnp.bfloat16)
    labels = integers(9, 0, 131, (2, 9), np.int64)
    logits = wide(hidden) @ wide(weight).T
    expected = oracles.logsumexp(logits, -1) - np.take_along_axis(logits, labels[..., None], -1)[..., 0]
    labels[0, :4], expected[0, :4], hidden[0, 0] = (-1, -100, 131, 2**32), (0, 0, np.nan, np.nan), np.nan
    actual = jf.nn.linear_cross_entropy(hidden, weight, labels, **KERNEL)
    assert actual.dtype == np.float32
    assert_close(actual, expected)


@pytest.mark.cpu_only
def test_labels_need_not_be_sharded_like_the_hidden_states():
    (hidden, weight), labels = normal(11, (4, 3), (5, 3)), np.arange(4)
    with jax.set_mesh(jax.make_mesh((2,), ("data",), axis_types=(jax.sharding.AxisType.Explicit,))):
        actual = jf.nn.linear_cross_entropy(jax.device_put(hidden, jax.P("data")), weight, labels, **KERNEL)
    assert actual.sharding.spec == jax.P("data")
    assert_close(actual, -np.log(oracles.softmax(hidden @ weight.T))[labels, labels])


def test_cross_entropy_gradients():
    labels = integers(10, -9, 37, 17)
    assert_gradients_close(
        lambda hidden, weight, bias: jf.nn.linear_cross_entropy(hidden, weight, labels, bias=bias, **KERNEL),
        lambda hidden, weight, bias: (
            -(jax.nn.log_softmax(hidden @ weight.T + bias) * jax.nn.one_hot(labels, 37)).sum(1)
        ),
        *normal(10, (17, 9), (37, 9), (37,)),
    )


def test_a_decorator_may_change_what_a_mod_takes():
    causal = lambda q_index, kv_index: q_index >= kv_index
    mask_mod = functools.wraps(causal)(lambda batch, head, *indices: causal(*indices))
    q = normal(0, (1, 7, 2, 3))
    got = jf.nn.dot_product_attention(q, q, q, mask_mod=mask_mod, implementation="kernel")
    assert_close(got, jax.nn.dot_product_attention(q, q, q, is_causal=True))
