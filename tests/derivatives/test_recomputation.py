"""A backward pass is as accurate as plain JAX's at any size of logit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, normal, wide
from samples import LOGSUMEXP

import jaxfold as jf
from jaxfold import reducers as R
from jaxfold._derivatives import sums


def gradients(function, arguments):
    def pulled(*arguments):
        result, pull = jax.vjp(function, *arguments)
        return pull(jnp.ones_like(result))

    return wide(jax.jit(pulled)(*arguments))


def assert_as_accurate(ours, plain, *arguments, rounding=2e-6):
    with jax.enable_x64():
        exact = gradients(plain, wide(arguments))
    for got, usual, wanted in zip(gradients(ours, arguments), gradients(plain, arguments), exact):
        # XLA's own fusions sometimes recompute a logit, and give NaN.
        error, allowed = abs(got - wanted).max(), 4 * np.nan_to_num(abs(usual - wanted).max(), posinf=0)
        assert error <= allowed + rounding * max(abs(wanted).max(), 1)


def plain_attention(q, k, v, bias):
    k, v = (jnp.repeat(x, q.shape[1] // k.shape[1], 1) for x in (k, v))
    scores = jnp.einsum("thd,shd->hts", q, k, preferred_element_type=bias.dtype) * q.shape[-1] ** -0.5 + bias
    return jnp.einsum("hts,shd->thd", jax.nn.softmax(scores), v).astype(q.dtype)


SIZES = [(70, 70, 1, 1, 24, 1e4), (1, 133, 2, 1, 40, 1e4), (37, 5, 2, 1, 3, 1e9), (3, 40, 1, 1, 600, 1e4)]


@pytest.mark.parametrize(
    "implementation, queries, keys, heads, kv_heads, size, scale",
    [
        *(("kernel", *sizes) for sizes in SIZES),
        pytest.param("xla", *SIZES[0], marks=pytest.mark.cpu_only),
        *(pytest.param("xla", *sizes, marks=[pytest.mark.cpu_only, pytest.mark.thorough]) for sizes in SIZES[1:]),
    ],
)
def test_attention(implementation, queries, keys, heads, kv_heads, size, scale):
    q, k, v, bias = normal(0, (queries, heads, size), *[(keys, kv_heads, size)] * 2, (heads, queries, keys))
    ours = lambda *arrays: jf.nn.dot_product_attention(*arrays, implementation=implementation)
    assert_as_accurate(ours, plain_attention, q * np.float32(scale), k * np.float32(scale), v, bias)


@pytest.mark.cuda_only
@pytest.mark.parametrize("queries, keys, heads, kv_heads", [(3, 70, 1, 1), (37, 40, 4, 2)])
def test_tensor_cores_serve_all_the_kernels_or_none(
    queries, keys, heads, kv_heads, full_tiles, default_precision, monkeypatch
):
    monkeypatch.setattr(sums, "_PRIVATE_BYTES", 0)  # As at a real size, grouped heads make a nest of loops.
    q, k, v = normal(0, (queries, heads, 32), *[(keys, kv_heads, 32)] * 2, dtype=jnp.bfloat16)
    q, k, bias = q * jnp.bfloat16(1e4), k * jnp.bfloat16(1e4), normal(1, (queries, keys))
    ours = lambda v, bias: jf.nn.dot_product_attention(q, k, v, bias, **KERNEL)
    plain = lambda v, bias: plain_attention(q.astype(v.dtype), k.astype(v.dtype), v, bias)
    assert_as_accurate(ours, plain, v, bias, rounding=1e-2)


def test_equal_keys_share_the_weight():
    q, k, v = normal(0, (19, 1, 33), (9, 1, 33), (27, 1, 33))
    ours = lambda v: jf.nn.dot_product_attention(1e4 * q, 1e4 * np.tile(k, (3, 1, 1)), v, **KERNEL)
    winners = np.bincount((wide(q[:, 0]) @ k[:, 0].T).argmax(1), minlength=9)
    np.testing.assert_allclose(gradients(ours, [v])[0][:, 0, 0], np.tile(winners, 3) / 3, atol=1e-5)


LOGITS = {
    "distance": lambda p, q, w: (w - ((p - q) ** 2).sum()) / 3e-9,
    "elementwise": lambda p, q, w: p[0] * (q[0] * 1e9) + w * q[1] * 1e9,
    "capped": lambda p, q, w: 1e9 * jnp.tanh(p @ q / 9) + w,
}


@pytest.mark.parametrize(
    "reducer, logit, width",
    [
        (R.logsumexp, "distance", 4),
        (LOGSUMEXP, "distance", 5),
        (LOGSUMEXP, "elementwise", 2),
        (R.logsumexp, "capped", 21),
    ],
)
def test_any_logit_of_any_reducer(reducer, logit, width):
    def ours(x, y, w):
        return jax.vmap(lambda p: jf.reduce(reducer, (y, w), prologue=lambda e: LOGITS[logit](p, *e), **KERNEL))(x)

    def plain(x, y, w):
        return jax.vmap(lambda p: jax.nn.logsumexp(jax.vmap(LOGITS[logit], (None, 0, 0))(p, y, w)))(x)

    assert_as_accurate(ours, plain, *normal(0, (35, width), (77, width), 77), rounding=1e-5)


def test_a_logit_that_is_itself_a_reduction():
    def ours(x, y):
        logit = lambda p, q: 1e9 * jf.reduce(R.sum, (p, q), prologue=lambda e: e[0] * e[1], **KERNEL)
        return jax.vmap(lambda p: jf.reduce(R.logsumexp, y, prologue=lambda q: logit(p, q), **KERNEL))(x)

    assert_as_accurate(ours, lambda x, y: jax.nn.logsumexp(1e9 * (x @ y.T), 1), *normal(0, (9, 150), (41, 150)))


@pytest.mark.parametrize("width", [50, pytest.param(520, marks=pytest.mark.cuda_only)])  # CUDA cuts long dots.
def test_cross_entropy(width):
    hidden, weight, bias = normal(0, (21, width), (45, width), 45)
    labels = np.arange(21)

    def plain(hidden, weight, bias):
        return -jax.nn.log_softmax(hidden @ weight.T + bias)[np.arange(21), labels]

    ours = lambda hidden, weight, bias: jf.nn.linear_cross_entropy(hidden, weight, labels, bias=bias, **KERNEL)
    assert_as_accurate(ours, plain, hidden * np.float32(1e4), weight * np.float32(1e4), bias)
