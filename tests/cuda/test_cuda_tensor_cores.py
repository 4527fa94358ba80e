"""Contractions in 16 bits and in TF32: their values, and that tensor cores compute them."""

import contextlib
import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import ptxsim
import pytest
from oracles import KERNEL, ROUNDING, assert_close, coins, integers, normal, wide

import jaxfold as jf
from jaxfold._cuda import strategies
from jaxfold._derivatives import sums

pytestmark = [pytest.mark.cuda_only, pytest.mark.usefixtures("full_tiles", "default_precision")]
TOLERANCES = ROUNDING | {np.float32: ROUNDING[jnp.float16]}  # TF32 has the mantissa of float16.


@contextlib.contextmanager
def tensor_cores(backend, products, most=100, capability=None, may_conflict=False):
    """On the simulator, checks that between `products` and `most` times as many went through tensor cores."""
    if backend != "sim":
        yield
        return
    with ptxsim.counting() as counters:
        yield
    assert products <= counters.mma_products <= most * products
    assert capability is None or counters.wgmma_products == (counters.mma_products if capability == 90 else 0)
    assert counters.bank_conflicts <= may_conflict * 0.2 * counters.shared_requests


def widens_short_rows(dtype, size):
    """Turning float16 into TF32 reads 32 elements of a row at once, which share banks if panels are narrower."""
    return dtype == jnp.float16 and size % 32 != 0


def with_gradients(function, cotangent, *arrays):
    result, pullback = jax.vjp(function, *arrays)
    return result, *pullback(cotangent.astype(result.dtype))


def assert_matches_float64(function, reference, cotangent, *arrays):
    actual = wide(jax.jit(functools.partial(with_gradients, function))(cotangent, *arrays))
    with jax.enable_x64(True):
        expected = wide(jax.jit(functools.partial(with_gradients, reference))(*wide((cotangent, *arrays))))
    for got, wanted in zip(actual, expected, strict=True):
        np.testing.assert_allclose(got, wanted, rtol=0, atol=TOLERANCES[arrays[0].dtype.type] * np.abs(wanted).max())


def plain_attention(seen, change, query, key, value):
    key, value = (jnp.repeat(array, query.shape[2] // array.shape[2], 2) for array in (key, value))
    scores = change(jnp.einsum("bthd,bshd->bhts", query, key) / query.shape[-1] ** 0.5)
    return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores, where=seen), value)


def capped(score, *_):
    return 3 * jnp.tanh(score / 3)


QUERIES, KEYS = 181, 203
ROWS, COLUMNS = np.arange(QUERIES)[:, None], np.arange(KEYS)
DOCUMENTS = np.repeat(np.arange(4), [21, 9, 140, 33])
SCATTERED = coins(0, (QUERIES, KEYS)) | (ROWS == COLUMNS)
BIAS = normal(0, (QUERIES, KEYS))
# The options, which keys each query sees, and what becomes of the scores.
MASKS = {
    "causal": (dict(is_causal=True), COLUMNS <= ROWS, None),
    "window": (dict(local_window_size=(70, 5)), (ROWS - COLUMNS <= 70) & (COLUMNS - ROWS <= 5), None),
    "score_mod": (dict(score_mod=capped), np.ones_like(SCATTERED), capped),
    "mask_mod": (dict(mask_mod=lambda b, h, i, j: (i - j) % 3 != 1), (ROWS - COLUMNS) % 3 != 1, None),
    "documents": (dict(segment_ids=(DOCUMENTS[None, :QUERIES], DOCUMENTS[None])), DOCUMENTS[ROWS] == DOCUMENTS, None),
    "array": (dict(mask=SCATTERED, bias=BIAS), SCATTERED, lambda scores: scores + BIAS),
    "lengths": (
        dict(query_seq_lengths=np.int32([170]), key_value_seq_lengths=np.int32([131])),
        (ROWS < 170) & (COLUMNS < 131),
        None,
    ),
    "offset_alibi": (
        dict(is_causal=True, query_offset=22, score_mod=lambda score, b, h, i, j: score + (j - i) / 32),
        COLUMNS <= ROWS + 22,
        lambda scores: scores + (COLUMNS - ROWS - 22) / 32,
    ),
}
KINDS = [(jnp.bfloat16, 64, 2), (jnp.float16, 80, 1), (jnp.bfloat16, 128, 1), (jnp.bfloat16, 256, 1)]
KINDS += [(np.float32, 64, 1), (jnp.float16, 21, 2), (np.float32, 80, 2), (jnp.float16, 128, 2)]


def attention_cases():
    """Each mask meets each kind on both GPUs. Without --thorough it meets one, and each usual size meets both GPUs."""
    for (m, mask), (k, (dtype, size, heads)), gpu in itertools.product(enumerate(MASKS), enumerate(KINDS), (80, 90)):
        is_usual = (k, gpu) == (m % 4, 90 if m < 4 else 80) or (m, k) == (0, 4) or (m, k, gpu) == (3, 5, 90)
        name = f"{mask}-{np.dtype(dtype)}-{size}-sm_{gpu}"
        yield pytest.param(mask, dtype, size, heads, gpu, marks=[pytest.mark.thorough] * (not is_usual), id=name)


@pytest.mark.parametrize(
    ("mask", "dtype", "size", "heads", "capability"), [*attention_cases()], indirect=["capability"]
)
def test_attention_and_its_gradients(backend, capability, mask, dtype, size, heads):
    cotangent, *arrays = normal(0, *[(1, QUERIES, heads, size)] * 2, *[(1, KEYS, 1, size)] * 2, dtype=dtype)
    options, seen, change = MASKS[mask]
    reference = functools.partial(plain_attention, seen, change or (lambda scores: scores))
    # Two products forward, three for the queries' gradient, and four for those of the keys and values.
    checks = dict(
        capability=capability if size <= 128 else None, may_conflict=widens_short_rows(dtype, size) or mask == "array"
    )
    with tensor_cores(backend, 9 * seen.sum() * heads * size, **checks):
        ours = functools.partial(jf.nn.dot_product_attention, **options, **KERNEL)
        assert_matches_float64(ours, reference, cotangent, *arrays)


@pytest.mark.simulated
def test_causal_attention_skips_its_products(backend):
    tokens, size = 1024, 32
    arrays = normal(1, *[(1, tokens, 1, size)] * 4, dtype=jnp.bfloat16)
    ours = functools.partial(jf.nn.dot_product_attention, is_causal=True, **KERNEL)
    with tensor_cores(backend, 9 * size * tokens * (tokens + 1) // 2, 1.25):
        jax.block_until_ready(jax.jit(functools.partial(with_gradients, ours))(*arrays))


BLOCKS = np.arange(64).reshape(8, 8) % 5 == 0


@pytest.mark.simulated
@pytest.mark.parametrize(
    "sees",
    [
        lambda b, h, i, j: (j < 128) | (j >= 896),
        lambda b, h, i, j: (j <= i) | (j - i >= 896),
        lambda b, h, i, j: jnp.asarray(BLOCKS)[i // 128, j // 128],
    ],
    ids=["keys", "pairs", "table"],
)
def test_blocks_that_a_mask_rules_out_are_not_fetched(sees):
    q, k, v = normal(1, (1, 128, 1, 64), *[(1, 1024, 1, 64)] * 2, dtype=jnp.bfloat16)
    with ptxsim.counting() as counters:
        actual = wide(jf.nn.dot_product_attention(q, k, v, mask_mod=sees, **KERNEL))
    expected, _ = oracles.attention(q, k, v, sees(0, 0, *np.ogrid[:128, :1024]))
    assert_close(actual, expected, ROUNDING[jnp.bfloat16])
    assert counters.global_load_bytes < q.nbytes + 0.4 * (k.nbytes + v.nbytes)


def test_a_textbook_reducer_with_grouped_heads(backend, capability, monkeypatch):
    monkeypatch.setattr(sums, "_PRIVATE_BYTES", 0)  # As at a real size, grouped heads make a nest of loops.

    def merge(a, b):
        peak = jnp.maximum(a[0], b[0])
        return peak, *(a[n] * jnp.exp(a[0] - peak) + b[n] * jnp.exp(b[0] - peak) for n in (1, 2))

    def ours(q, k, v):
        reducer = jf.Reducer(merge, (-jnp.inf, 0, 0), lambda e: (e[0], 1.0, e[1]), lambda s: s[2] / s[1])
        score = lambda q: lambda e: (jnp.dot(q, e[0], preferred_element_type=jnp.float32) / 8, e[1].astype(jnp.float32))
        one = lambda q, stop: jf.reduce(reducer, (k[0, :, 0], v[0, :, 0]), prologue=score(q), stop=stop, **KERNEL)
        return jax.vmap(jax.vmap(one, (0, None)))(q[0], jnp.arange(QUERIES) + 1)[None]

    cotangent, *arrays = normal(0, *[(1, QUERIES, 2, 64)] * 2, *[(1, KEYS, 1, 64)] * 2, dtype=jnp.bfloat16)
    with tensor_cores(backend, 9 * (COLUMNS <= ROWS).sum() * 2 * 64, capability=capability):
        reference = functools.partial(plain_attention, COLUMNS <= ROWS, lambda scores: scores)
        assert_matches_float64(ours, reference, cotangent, *arrays)


def test_paged_prefill(backend, capability):
    q, *pools = normal(0, (QUERIES, 2, 64), *[(15, 16, 1, 64)] * 2, dtype=jnp.bfloat16)
    table, seen = np.random.default_rng(0).permutation(15)[None, :13], COLUMNS <= ROWS + KEYS - QUERIES
    k, v = (pool[table].reshape(1, -1, 1, 64)[:, :KEYS] for pool in pools)
    attend = jax.jit(functools.partial(jf.nn.paged_attention, query_starts=np.int32([0, QUERIES]), **KERNEL))
    with tensor_cores(backend, 2 * seen.sum() * 2 * 64):
        actual = wide(attend(q, *pools, table, np.int32([KEYS])))
    assert_close(actual, oracles.attention(q[None], k, v, seen)[0][0], ROUNDING[jnp.bfloat16])
    table[0, 9] = 15
    spoilt, is_read = wide(attend(q, *pools, table, np.int32([KEYS]))), seen[:, 9 * 16]
    assert np.isnan(spoilt[is_read]).all() and (spoilt[~is_read] == actual[~is_read]).all()


@pytest.mark.parametrize(
    ("dtype", "width", "panel_bytes", "capability"),
    [
        (jnp.float16, 48, None, 80),
        (jnp.bfloat16, 256, None, 90),  # The longest rows whose sums are held.
        (jnp.bfloat16, 264, 200_000, 90),  # Both gradients take several panels, and the last one overlaps.
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in itertools.product(TOLERANCES, [257, 600], [None, 300_000], [80, 90])
        ),
    ],
    indirect=["capability"],
)
def test_cross_entropy_and_its_gradients(backend, capability, monkeypatch, dtype, width, panel_bytes):
    if panel_bytes:
        monkeypatch.setattr(strategies, "_PANEL_BYTES", [panel_bytes])
    tokens, classes = 251, 507
    hidden, weight, bias, cotangent = normal(2, (tokens, width), (classes, width), classes, tokens, dtype=dtype)
    labels = np.where(np.arange(tokens) % 50 == 7, -1, integers(2, 0, classes, tokens))

    def reference(hidden, weight, bias):
        return jnp.where(labels < 0, 0, -jax.nn.log_softmax(hidden @ weight.T + bias)[np.arange(tokens), labels])

    ours = lambda hidden, weight, bias: jf.nn.linear_cross_entropy(hidden, weight, labels, bias=bias, **KERNEL)
    has_odd_table = width > 256 and not panel_bytes
    with tensor_cores(
        backend, 5 * tokens * classes * width, 1.5, None, has_odd_table or widens_short_rows(dtype, width)
    ):
        assert_matches_float64(ours, reference, cotangent, hidden, (weight * width**-0.5).astype(dtype), bias)


@pytest.mark.parametrize(
    ("delta", "capability"),
    [
        (False, 86),  # Its shared memory is too small for some of the products.
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in [(False, 90), (True, 80), (True, 86), (True, 90)]
        ),
    ],
    indirect=["capability"],
)
def test_linear_attention_and_its_gradients(backend, capability, delta):
    cotangent, q, k, v = normal(0, *[(1, 151, 1, 128)] * 4, dtype=jnp.bfloat16)
    decay, beta = -abs(normal(1, (1, 151, 1))) / 8, coins(1, (1, 151, 1)) * np.float32(0.5) + np.float32(0.25)

    def reference(q, k, v, decay, beta):
        def step(state, token):
            q, k, v, decay, beta = token
            state *= jnp.exp(decay)
            state += jnp.outer(k, beta * (v - k @ state) if delta else v)
            return state, q @ state / 128**0.5

        return jax.lax.scan(step, jnp.zeros((128, 128)), [x[0, :, 0] for x in (q, k, v, decay, beta)])[1][None, :, None]

    def ours(q, k, v, decay, beta):
        return jf.nn.linear_attention(q, k, v, log_decay=decay, beta=beta if delta else None, **KERNEL)

    with tensor_cores(backend, 6 * 151 * 128 * 128, may_conflict=True):
        assert_matches_float64(ours, reference, cotangent, q, (k / 12).astype(k.dtype), v, decay, beta)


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
    with tensor_cores(backend, 64 * 64 * (32 + 48), 16):  # Rows take turns in a block with a NaN.
        actual = wide(jax.jit(weighted_by_similarity)(x, y, values, where))
    np.testing.assert_allclose(actual, expected, rtol=0, atol=1e-2 * np.abs(expected).max())


@pytest.mark.parametrize("dtype", [jnp.float32, jnp.bfloat16])
@pytest.mark.parametrize("precision", ["highest", "F32_F32_F32"])
def test_float32_dots_keep_the_precision_that_they_ask_for(backend, dtype, precision):
    x, (y, values) = normal(4, (64, 32)) / 8, normal(4, (70, 32), (70, 48), dtype=dtype)
    with tensor_cores(backend, 0, 1):
        actual = jax.jit(functools.partial(weighted_by_similarity, precision=precision))(x, y, values)
        assert_close(actual, np.tanh(wide(x) @ wide(y).T) @ wide(values))


@pytest.mark.parametrize("precision", [None, "high", "TF32_TF32_F32"])
def test_a_dot_that_allows_tf32_is_rounded_to_the_nearest_and_nothing_else_is(backend, capability, precision):
    def in_tf32(x):
        mantissa, exponent = np.frexp(wide(x))
        return np.ldexp(np.trunc(mantissa * 2**11 + np.sign(x) / 2), exponent - 11)

    x, y, values = normal(4, (128, 32), (64, 32), (64, 48))
    x, y = x * np.float32(2**-103), y * np.float32(2**100)  # The range stays that of float32.
    x.view(np.uint32)[5, 3], x[6, 4] = 0x7FFFFFFF, np.inf  # Adding to this NaN's bits would make it -0.
    with tensor_cores(backend, 128 * 64 * 32, 1, capability), np.errstate(invalid="ignore"):
        actual = jax.jit(functools.partial(weighted_by_similarity, precision=precision))(x, y, values)
        assert_close(actual, np.tanh(in_tf32(x) @ in_tf32(y).T) @ wide(values))


def test_matrix_products_inside_a_sequential_step(backend):
    state, weights = normal(5, (32, 48), (5, 48, 48), dtype=jnp.bfloat16)
    step = lambda h, w: jnp.tanh(jnp.dot(h, w, preferred_element_type=jnp.float32) / 8).astype(h.dtype)
    expected = functools.reduce(lambda h, w: np.tanh(h @ w / 8), wide(weights), wide(state))
    with tensor_cores(backend, 5 * 32 * 48 * 48, 1):
        assert_close(jf.fold(step, state, weights, **KERNEL), expected, 2e-2)
