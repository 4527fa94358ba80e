"""Attention as Flax's `attention_fn`: each of Flax's options is honoured or refused."""

import functools
import inspect
import types
import unittest.mock

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from flax import linen
from oracles import KERNEL, assert_close, assert_gradients_close, normal

import jaxfold as jf

pytestmark = pytest.mark.cpu_only

attention = functools.partial(jf.nn.dot_product_attention, **KERNEL)
X, QKV = normal(0, (2, 7, 8)), normal(1, *[(2, 7, 2, 4)] * 3)
MASK = np.tri(7, dtype=np.float32)[None, None]


def with_linen(attention_fn=linen.dot_product_attention, x=X, weights=None, sow_weights=False, **options):
    """`weights` scale the initial ones, so as to take their gradients."""
    init = lambda *arguments: initial(*arguments) * (1 if weights is None else weights.reshape(arguments[1]))
    layer = linen.MultiHeadDotProductAttention(2, attention_fn=attention_fn, kernel_init=init, **options)
    keys = {"params": jax.random.key(0), "dropout": jax.random.key(1)}
    return layer.init_with_output(keys, x, mask=MASK, sow_weights=sow_weights)[0]


def with_nnx(attention_fn=None, x=X, weights=None, sow_weights=False, **options):
    # NNX imports internals of JAX, so its releases can lag: that of Flax 0.12.12 fails on jax 0.12.2.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)
    attention_fn = attention_fn or nnx.dot_product_attention
    init = lambda *arguments: initial(*arguments) * (1 if weights is None else weights.reshape(arguments[1]))
    options |= {"attention_fn": attention_fn, "kernel_init": init, "decode": False, "rngs": nnx.Rngs(0)}
    return nnx.MultiHeadAttention(2, 8, **options)(x, mask=MASK, sow_weights=sow_weights)


def initial(key, shape, dtype):
    return jnp.asarray(normal(2, shape) / 3, dtype)


@pytest.mark.parametrize("layer", [with_linen, with_nnx])
@pytest.mark.parametrize(
    "options", [{}, {"dropout_rate": 0.5, "deterministic": True, "broadcast_dropout": False, "precision": "highest"}]
)
def test_modules_work_while_dropout_is_off(layer, options):
    assert_close(jax.jit(lambda: layer(attention, **options))(), jax.jit(lambda: layer(**options))())


@pytest.mark.parametrize("layer", [with_linen, with_nnx])
@pytest.mark.parametrize("broadcast_dropout", [True, False])
def test_modules_give_their_own_results_and_gradients_with_dropout(layer, broadcast_dropout):
    layer = functools.partial(layer, dropout_rate=0.3, deterministic=False, broadcast_dropout=broadcast_dropout)
    ours, theirs = (lambda x, weights: layer(attention, x, weights)), lambda x, weights: layer(x=x, weights=weights)
    assert_gradients_close(ours, theirs, X, 1 + normal(3, (64,)) / 3)


@pytest.mark.parametrize("layer", [with_linen, with_nnx])
def test_sowing_is_an_error(layer):
    with pytest.raises(NotImplementedError, match=r"module must be None.*sow_weights"):
        jax.eval_shape(lambda: layer(attention, sow_weights=True))


@pytest.mark.parametrize("name", ["qk_attn_weights_einsum", "attn_weights_value_einsum"])
def test_linens_einsums_are_errors(name):
    with pytest.raises(NotImplementedError, match=f"{name} must be None.*{name}_cls"):
        jax.eval_shape(lambda: with_linen(attention, **{f"{name}_cls": lambda: jnp.einsum}))


def test_linen_drops_no_keyword():
    passed = {}

    class Everything:
        def __contains__(self, name):
            passed[name] = name in inspect.signature(attention).parameters
            return passed[name]

    spy = types.SimpleNamespace(signature=lambda _: types.SimpleNamespace(parameters=Everything()))
    with unittest.mock.patch.object(linen.attention, "inspect", spy):
        jax.eval_shape(lambda: with_linen(attention))
    assert passed and all(passed.values()), passed


def test_dropout_needs_a_key_and_a_rate():
    for key in None, 0, jax.random.split(jax.random.key(0)), np.zeros(3, np.uint32):
        with pytest.raises(TypeError, match="dropout_rng must be one key"):
            attention(*QKV, dropout_rate=0.1, dropout_rng=key)
    for rate in -0.1, 2, np.nan, None, "0", np.zeros(2):
        with pytest.raises(ValueError, match="dropout_rate must be a number from 0 to 1"):
            attention(*QKV, dropout_rate=rate)


@pytest.mark.parametrize("is_forced", [False, True])
def test_dtype_rounds_the_inputs(is_forced):
    options = {"dtype": jnp.bfloat16, "force_fp32_for_softmax": is_forced}
    actual = attention(*QKV, **options)
    assert actual.dtype == jax.eval_shape(lambda: linen.dot_product_attention(*QKV, **options)).dtype
    expected = oracles.attention(*(array.astype(jnp.bfloat16) for array in QKV))[0]
    assert_close(actual, expected, 2e-5 if is_forced else 2**-7)


def test_dtype_must_be_a_float():
    for dtype in np.int32, np.complex64, "half a float":
        with pytest.raises(TypeError, match="dtype must be a real floating type"):
            attention(*QKV, dtype=dtype)


def test_precision_reaches_the_product():
    lowered = lambda **options: jax.jit(functools.partial(attention, implementation="xla", **options)).lower(*QKV)
    assert "HIGHEST" in lowered(precision="highest").as_text() and "HIGHEST" not in lowered().as_text()
    with pytest.raises(ValueError, match=r"(?i)precision"):
        attention(*QKV, precision="utmost")
