"""The options of `linear_cross_entropy`, against optax in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from oracles import KERNEL, assert_close, integers, normal, quick_jit, wide

import jaxfold as jf

CLASSES = 75
HIDDEN, WEIGHT, BIAS = normal(0, (2, 9, 13), (CLASSES, 13), (CLASSES,))
LABELS = np.where(np.arange(9) % 4 == 3, -1, integers(1, 5, CLASSES, (2, 9)))


def ours(hidden, weight, bias, cap, smoothing, **options):
    logit_mod = None if cap is None else lambda logit: cap * jnp.tanh(logit / cap)
    options |= dict(bias=bias, logit_mod=logit_mod, label_smoothing=smoothing, return_residual=True)
    return jf.nn.linear_cross_entropy(hidden, weight, LABELS, **options)


def reference(hidden, weight, bias, cap, smoothing):
    logits = hidden @ weight.T + bias
    logits = logits if cap is None else cap * jnp.tanh(logits / cap)
    targets = optax.smooth_labels(jax.nn.one_hot(LABELS, CLASSES, dtype=logits.dtype), smoothing)
    results = optax.safe_softmax_cross_entropy(logits, targets), jax.nn.logsumexp(logits, -1)
    return tuple(jnp.where(LABELS < 0, 0, result) for result in results)


def with_gradients(function, *arguments):
    def total(arguments):
        loss, residual = function(*arguments)
        return (loss + 0.1 * residual**2).sum(), (loss, residual)

    return jax.grad(total, has_aux=True)(arguments)


def expected(*arguments):
    with jax.enable_x64():
        return wide(quick_jit(functools.partial(with_gradients, reference))(*wide(arguments)))


@pytest.mark.large
def test_gradients_reach_a_captured_cap_and_a_traced_smoothing():
    function = jax.jit(functools.partial(with_gradients, functools.partial(ours, **KERNEL)))
    spoiled = np.where(LABELS[..., None] < 0, np.nan, HIDDEN)
    for smoothing in np.float32([0, 0.1, 1]):
        rest = WEIGHT, BIAS, np.float32(3), smoothing
        assert_close(function(spoiled, *rest), expected(HIDDEN, *rest), 1e-4)


def test_a_ruled_out_class_counts_only_if_it_is_a_target():
    bias = np.where(np.arange(CLASSES) < 5, -np.inf, BIAS)

    @jax.jit
    def function(smoothing):
        return with_gradients(lambda bias: ours(HIDDEN, WEIGHT, bias, None, smoothing, **KERNEL), bias)

    gradients, results = expected(HIDDEN, WEIGHT, np.maximum(bias, -1e4), None, 0.0)
    assert_close(function(0.0), (gradients[2], results), 1e-4)
    assert_close(function(0.1)[1], (np.where(LABELS < 0, 0, np.inf), results[1]))


@pytest.mark.usefixtures("default_precision")
def test_a_known_smoothing_of_16_bit_data():
    arrays = [jnp.asarray(array, jnp.bfloat16) for array in (HIDDEN, WEIGHT, BIAS)]
    results = jax.jit(lambda *arrays: ours(*arrays, None, 0.2, **KERNEL))(*arrays)
    assert [result.dtype for result in results] == [jnp.float32] * 2
    assert_close(results, expected(*arrays, None, 0.2)[1])


@pytest.mark.cpu_only
def test_no_logits_are_stored():
    tokens, classes = 2048, 32768

    def total(hidden, weight, cap, smoothing, labels):
        options = dict(logit_mod=lambda logit: cap * jnp.tanh(logit / cap), label_smoothing=smoothing)
        loss, residual = jf.nn.linear_cross_entropy(hidden, weight, labels, return_residual=True, **options, **KERNEL)
        return (loss + residual**2).sum()

    floats = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(tokens, 16), (classes, 16), (), ()]]
    traced = jax.make_jaxpr(jax.grad(total, (0, 1, 2, 3)))(*floats, jax.ShapeDtypeStruct((tokens,), jnp.int32))
    assert max(var.aval.size for eqn in traced.eqns for var in eqn.outvars) < tokens * classes / 8


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(logit_mod=30.0), TypeError, "logit_mod must be a function"),
        (dict(logit_mod=lambda logit, label: logit), TypeError, r"logit_mod must take \(logit\)"),
        (dict(logit_mod=lambda logit: logit * jnp.ones(2)), ValueError, "logit_mod must return a scalar"),
        (dict(label_smoothing=1.5), ValueError, "label_smoothing must lie between 0 and 1"),
        (dict(label_smoothing=np.nan), ValueError, "label_smoothing must lie between 0 and 1"),
        (dict(label_smoothing=np.zeros(CLASSES)), ValueError, "label_smoothing must be a scalar"),
        (dict(label_smoothing="a little"), TypeError, "label_smoothing must be an array"),
    ],
)
def test_bad_options_are_named(options, error, message):
    with pytest.raises(error, match=message):
        jf.nn.linear_cross_entropy(HIDDEN, WEIGHT, LABELS, **options)
