"""What calls lower to: one custom call, or plain XLA with a reason."""

import dataclasses
import re
import warnings

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import KERNEL, integers, normal
from samples import causal, custom_scatter, nested, softmax

import jaxfold as jf
from jaxfold._cpu import target, toolchain
from jaxfold._pipeline import decide


def outer_sum(x, bias):
    return jf.reduce(jf.reducers.sum, x, epilogue=lambda total: jax.nn.gelu(total + bias), **KERNEL)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "function, shapes",
    [
        (softmax, [(300, 1000)]),
        (softmax, [(1, 300_000)]),
        (outer_sum, [(1000, 300), (300,)]),
        (outer_sum, [(100_000, 5), (5,)]),
        (nested, [(10, 32, 50)]),
        (causal, [(2, 256, 4, 64)]),
        (custom_scatter, [(9, 20), (500, 20)]),
    ],
)
def test_one_custom_call_and_no_loop_or_float_arithmetic(function, shapes):
    text = jax.jit(function).lower(*(normal(0, shape) for shape in shapes)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["jaxfold_cpu"]
    floats = [line for line in text.splitlines() if "f32>" in line and "stablehlo." in line]
    assert {re.search(r"stablehlo\.(\w+)", line)[1] for line in floats} <= {
        "custom_call",
        "constant",
        "broadcast_in_dim",
        "reshape",
    }
    assert not re.search(r"stablehlo\.(while|reduce|scatter|sort)", text)


def sorting_fold(xs, **options):
    return jf.fold(lambda state, x: state + jnp.sort(x), jnp.zeros(65), xs, **options)


def test_an_unsupported_operation_falls_back_with_one_warning_that_names_it_and_the_line():
    xs = normal(0, (3, 4, 65))
    with pytest.warns(jf.FallbackWarning, match=r"test_lowering\.py:\d+.*`sort`") as caught:
        result = jax.jit(lambda xs: jf.fold(lambda state, x: state + sorting_fold(x), jnp.zeros(65), xs))(xs)
    assert len(caught) == 1
    np.testing.assert_allclose(result, np.sort(xs).sum((0, 1)), rtol=1e-5, atol=1e-6)
    with pytest.raises(jf.UnsupportedError, match="`sort`"):
        sorting_fold(xs[0], **KERNEL)


def test_a_librarys_function_has_no_line_to_name():
    report = jf.explain(lambda x: jf.reduce(jf.reducers.sum, x, prologue=jnp.fft.fft), normal(0, (3, 5)))
    assert re.search(r"test_lowering\.py:\d+.*the operation `fft` has no kernel", str(report))


@pytest.mark.cpu_only
def test_other_platforms_get_plain_xla_without_a_warning():
    def text(**options):
        traced = jax.jit(lambda x: jf.reduce(jf.reducers.sum, x, **options)).trace(normal(0, 4))
        return traced.lower(lowering_platforms=("tpu",)).as_text()

    with warnings.catch_warnings(action="error"):
        assert "custom_call" not in text()
    with pytest.raises(jf.UnsupportedError, match="CPU and CUDA"):
        text(**KERNEL)


@pytest.mark.cpu_only
def test_the_default_leaves_a_scan_of_large_products_to_xla_and_says_why():
    def recurrent(weights, xs, **options):
        return jf.scan(lambda h, x: (jnp.tanh(h @ weights + x),) * 2, xs[0], xs, **options)[1]

    shapes = [jax.ShapeDtypeStruct(shape, jnp.float32) for shape in [(4096, 4096), (5, 4096)]]
    with warnings.catch_warnings(action="error"):
        assert "custom_call" not in jax.jit(recurrent).lower(*shapes).as_text()
    assert "plain XLA, because each step multiplies" in str(jf.explain(recurrent, *shapes))
    assert "kernel, 1 custom call" in str(jf.explain(lambda *arrays: recurrent(*arrays, **KERNEL), *shapes))


def test_plain_xla_keeps_the_bits_of_16_bit_places_that_are_not_hit():
    bits = np.array([0x8000, 0x7F81, 0x4000, 0x0001], np.uint16)
    result = jf.scatter(jnp.asarray(bits).view(jnp.bfloat16), np.array([2]), 4, "max", implementation="xla")
    assert np.asarray(result).view(np.uint16).tolist() == [0x8000, 0x7F81, 0x4080, 0x0001]


def test_updates_of_a_single_place_all_count_without_determinism():
    result = jf.scatter(jnp.zeros(1), np.zeros(100, np.int32), 1.0, "add", deterministic=False, **KERNEL)
    assert result.tolist() == [100]


@pytest.mark.cpu_only
def test_bodies_past_the_limits_are_refused():
    def long_step(state, x):
        for _ in range(10_001):
            state = lax.add(state, x)
        return state

    def deep(x):
        return jf.fold(lambda state, row: state + (deep(row) if row.ndim else row), 0.0, x, **KERNEL)

    with pytest.raises(jf.UnsupportedError, match="at most 10000"):
        jf.fold(long_step, jnp.zeros(()), jnp.ones(2), **KERNEL)
    with pytest.raises(jf.UnsupportedError, match="nest more than 8"):
        deep(jnp.ones((2,) * 10))


def test_a_long_chain_of_operations_compiles():
    def step(state, x):
        for _ in range(500):
            state = state * 0.5 + x
        return state

    np.testing.assert_allclose(jf.fold(step, jnp.zeros(3), jnp.ones((2, 3)), **KERNEL), 2.0)


def test_a_donated_operand_that_is_also_read_keeps_its_old_values_for_the_readers():
    x = np.arange(40, dtype=np.float32)
    reverse = jax.jit(lambda x: jf.scatter(x, np.arange(40)[::-1], x, "add", **KERNEL), donate_argnums=0)
    np.testing.assert_array_equal(reverse(jnp.asarray(x)), x + x[::-1])
    shift = lambda x: jf.scatter(x, np.arange(1, 40), np.arange(39), lambda old, i: old + x[i], **KERNEL)
    np.testing.assert_array_equal(jax.jit(lambda x: shift(x + 1))(x)[1:], (x + 1)[1:] + (x + 1)[:-1])


def test_a_while_loop_in_a_nested_fold_runs_even_if_the_first_row_is_skipped():
    def step(state, x):
        halvings = lambda v: lax.while_loop(lambda v: v > 1, lambda v: v / 2, v)
        return state + x * jf.fold(lambda total, v: total + halvings(v), 0.0, jnp.array([8.0, 6.0]))

    xs, mask = normal(0, (19, 3)), np.arange(19 * 3).reshape(19, 3) > 2
    result = jax.vmap(lambda x, where: jf.fold(step, 0.0, x, where=where, **KERNEL))(xs, mask)
    np.testing.assert_allclose(result, 1.75 * (xs * mask).sum(1), rtol=1e-5, atol=1e-6)


@pytest.mark.cpu_only
@pytest.mark.parametrize("vector_bytes", [16, 32, 64])
def test_schedules_for_other_vector_widths_give_the_same_results(vector_bytes, monkeypatch):
    """LLVM splits or joins vectors that the host lacks, so the code for NEON's and AVX-512's widths can run here."""
    host = dataclasses.replace(toolchain.host(), vector_bytes=vector_bytes, registers=16 if vector_bytes == 32 else 32)
    monkeypatch.setitem(decide.TARGETS, "cpu", lambda client: target.Cpu(host))
    x, q, ids = *normal(0, (37, 131), (1, 101, 2, 24)), integers(1, 0, 9, 37)

    def everything(implementation):
        options = dict(implementation=implementation)
        return [
            jf.accumulate(jf.reducers.logsumexp, x, axis=1, reverse=True, **options),
            jf.reduce(jf.reducers.max, x, axis=1, **options),
            jf.segment_reduce(jf.reducers.sum, x, ids, 9, **options),
            jf.nn.dot_product_attention(q, q, q, is_causal=True, **options),
        ]

    for got, expected in zip(*(jax.jit(lambda name=name: everything(name))() for name in ("kernel", "xla"))):
        np.testing.assert_allclose(got, expected, rtol=1e-5, atol=1e-5)
