"""Which reductions share one pass, whatever their spelling, and that no rewrite costs range or accuracy."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import assert_fuses, distances, fused, largest, loops
from jax import lax
from jax.nn import log_softmax, logsumexp, softmax
from oracles import assert_close, assert_gradients_close, integers, normal, wide

import jaxfold as jf

X, Y, V = normal(0, (37, 4), (131, 4), (131, 9))
LABELS = integers(1, -131, 131, 37)
thorough = lambda *values: pytest.param(*values, marks=pytest.mark.thorough)


def by_hand(s, v, peak=lambda s: s.max(1, keepdims=True), weigh=lambda s, m: jnp.exp(s - m)):
    weights = weigh(s, peak(s))
    return weights @ v / weights.sum(1)[:, None]


def with_sink(s, v):
    peak = jnp.maximum(s.max(1, keepdims=True), v[0, 0])
    weights = jnp.exp(s - peak)
    return weights / (weights.sum(1, keepdims=True) + jnp.exp(v[0, 0] - peak)) @ v


def flattened_loss(s, v):
    logits = s[:36].reshape(4, 9, -1).reshape(36, -1)
    return -log_softmax(logits)[jnp.arange(36), LABELS[:36]].mean()


ONE_PASS = {
    "softmax": lambda s, v: softmax(s) @ v,
    "maximum with a derivative": by_hand,
    "temperature after the maximum": lambda s, v: by_hand(s, v, weigh=lambda s, m: jnp.exp((s - m) / 0.7)),
    "learned temperature": lambda s, v: by_hand(s, v, weigh=lambda s, m: jnp.exp((s - m) * v[0, 0] ** 2)),
    "base 2": lambda s, v: by_hand(s, v, weigh=lambda s, m: jnp.exp2(s * 1.5 - m * 1.5)),
    "minimum": lambda s, v: by_hand(s, v, lambda s: s.min(1, keepdims=True), lambda s, m: jnp.exp(m - s)),
    "sink": with_sink,
    "broadcast product": lambda s, v: (softmax(s)[..., None] * v).sum(1),
    "through logsumexp": lambda s, v: jnp.exp(s - logsumexp(s, 1, keepdims=True)) @ v,
    "columns": lambda s, v: v[:37].T @ softmax(s, 0),
    "weights thinned": lambda s, v: jnp.where(jnp.sin(9 * s) > 0, softmax(s), 0) @ v,
    "weights over their sum": lambda s, v: (k := jax.nn.relu(s)) / (k.sum(1, keepdims=True) + 1e-3) @ v,
    "masked weights over their sum": lambda s, v: (
        (k := jnp.where(jnp.tri(37, 131, dtype=bool), s * s + 1, 0)) / k.sum(1, keepdims=True) * v[:, 0]
    ).sum(1),
    "label": lambda s, v: logsumexp(s, 1) - jnp.take_along_axis(s, LABELS[:, None], 1)[:, 0],
    "label of a flattened batch": flattened_loss,
    "soft labels": lambda s, v: -(softmax(v[:, 0]) * log_softmax(s)).sum(),
    "entropy": lambda s, v: -(softmax(s) * log_softmax(s)).sum(1),
    "divergence": lambda s, v: (softmax(s) * (log_softmax(s) - log_softmax(s * v[:, 0]))).sum(1),
    "expected score": lambda s, v: (softmax(s) * s).sum(1),
    "mean and variance": lambda s, v: (s.mean(1), s.var(1, ddof=1)),
}
SEVERAL_PASSES = {
    "standardised": (lambda s, v: jnp.tanh(s - s.mean(1, keepdims=True)) @ v, 2),
    "confidence": (lambda s, v: softmax(s).max(1), 2),
    "maximum that counts": (lambda s, v: jnp.exp(s - s.max(1, keepdims=True)) @ v, 2),
    "a temperature for each column": (
        lambda s, v: (jnp.exp(lax.stop_gradient(s - s.max(1)[:, None])[..., None] * v[0] ** 2) * v).sum(1),
        2,
    ),
    "both axes": (lambda s, v: (logsumexp(s, 0), logsumexp(s, 1)), 2),
    "softmax of a softmax": (lambda s, v: softmax(9 * softmax(s)) @ v, 2),
}
PROGRAMS = {name: (function, 1) for name, function in ONE_PASS.items()} | SEVERAL_PASSES
QUICK = {"maximum with a derivative", "divergence", "mean and variance", "maximum that counts"}


def of_points(name):
    return lambda x, y, v: PROGRAMS[name][0](x @ y.T, v)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", PROGRAMS)
def test_passes(name):
    assert len(loops(fused(of_points(name)), X, Y, V)) == PROGRAMS[name][1]
    if name != "learned temperature":  # A rate with a derivative needs the states.
        loss = lambda *arrays: sum(leaf.sum() for leaf in jax.tree.leaves(fused(of_points(name))(*arrays)))
        assert largest(jax.grad(loss, (0, 1, 2)), X, Y, V) < 36 * 131


@pytest.mark.parametrize("name", [name if name in QUICK else thorough(name) for name in PROGRAMS])
def test_values_and_gradients(name):
    assert_gradients_close(fused(of_points(name)), of_points(name), X, Y, V)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "name", [name if name == "label" else thorough(name) for name in ("softmax", "label", "entropy")]
)
def test_huge_logits(name):
    """One logit has all the weight, so a loss of its label is exactly 0 and no gradient is large."""
    function, x = of_points(name), X * 1e7
    loss = lambda f: jax.jit(jax.value_and_grad(lambda x: f(x, Y, V).sum()))(x)
    assert_close(loss(fused(function)), loss(function))


@pytest.mark.cpu_only
@pytest.mark.parametrize("exponent, size", [(80, 1e6), (-70, 1e-12)])
def test_dividing_by_a_sum_at_the_end_keeps_the_range(exponent, size):
    def smoothed(x, y, v, exponent):
        weights = jnp.exp(exponent - distances(x, y))
        return weights / weights.sum(1, keepdims=True) @ v

    arguments = X, Y, V * size, np.float32(exponent)
    assert_close(jax.jit(fused(smoothed))(*arguments) / size, smoothed(*arguments) / size)


@pytest.mark.cpu_only
def test_a_maximum_with_no_derivative_may_be_a_loop_by_itself():
    shifted = lambda x, y: jnp.tanh(x @ y.T - lax.stop_gradient((x @ y.T).max(1))[:, None]).sum(1)
    assert_fuses(shifted, X, Y, passes=2)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "count",
    [
        lambda s: (s == s.max(1, keepdims=True)).sum(0),
        lambda s: (s >= lax.top_k(s, 3)[0][:, 2:]).sum(0),
        lambda s: (s > jnp.take_along_axis(s, LABELS[:, None], 1)).sum(1),
    ],
)
def test_an_array_that_is_compared_with_its_own_elements_stays(count):
    with pytest.raises(jf.UnsupportedError, match="one of its own elements"):
        fused(lambda x, y: count(x @ y.T))(X, Y)


@pytest.mark.cpu_only
def test_passes_along_two_axes_round_huge_logits_alike():
    x, y = normal(2, (137, 33), (131, 33))
    totals = jax.jit(fused(lambda x, y: softmax(x @ y.T, 1).sum(0)))(x * 1e7, y)
    assert_close(totals, np.bincount((wide(x) @ wide(y).T).argmax(1), minlength=131).astype(float))


@pytest.mark.cpu_only
def test_a_variance_far_from_zero():
    variance = lambda x, y: (x[:, :1] * y[:, 0] + 1e4).var(1)
    assert_close(jax.jit(fused(variance))(X, Y), (wide(X[:, :1] * Y[:, 0] + np.float32(1e4))).var(1), 1e-3)


@pytest.mark.cpu_only
@pytest.mark.parametrize("axis", [1, None])
def test_ties_share_a_gradient_evenly(axis):
    x, y = np.round(X), np.round(Y)
    assert_fuses(lambda x, y: distances(x, y).min(axis), x, y)


SHAPED = {
    "shifted": lambda s, v: (s[1:, 2:] - s[:-1, :-2]) ** 2 @ v[2:],
    "strided and reversed": lambda s, v: s[::2, ::-1].sum(1),
    "repeated": lambda s, v: jnp.repeat(s, 2, 0).max(1) + jnp.tile(s, (2, 1)).max(1),
    "split rows": lambda s, v: softmax(s[:36].reshape(3, 12, 131)) @ v,
    "first of merged rows": lambda s, v: s[:36].reshape(4, 9, 131).swapaxes(0, 1).reshape(36, 131)[:30].sum(1),
    "joined columns": lambda s, v: logsumexp(jnp.concatenate([s, jnp.tanh(s), v[:37]], 1), 1),
    "padded": lambda s, v: jnp.pad(s, ((1, 0), (2, 3)), constant_values=1.5).var(1),
    "flattened position": lambda s, v: s.ravel()[s.ravel().argmax()],
    "diagonal": lambda s, v: logsumexp(s, 1) - jnp.diagonal(s),
    "window": lambda s, v: lax.dynamic_slice(s, (3, jnp.argmax(v[:, 0])), (30, 100)).sum(1),
    "complex": lambda s, v: jnp.exp(1j * s) @ v,
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", SHAPED)
def test_shape_operations_only_change_indices(name):
    function = lambda x, y, v: SHAPED[name](x @ y.T, v)
    assert largest(fused(function), X, Y, V) < 18 * 131
    assert_close(jax.jit(fused(function))(X, Y, V), jax.jit(function)(X, Y, V), 1e-4)
