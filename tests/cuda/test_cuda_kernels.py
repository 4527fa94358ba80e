"""The CUDA back end's own choices: whole tiles, scatter strategies, scratch, lowering and the tools."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import ptxsim
import pytest
from deviceless import compile_for_h100
from oracles import KERNEL, assert_close, assert_same_bits, integers, normal, wide
from samples import causal, custom_scatter, nested, softmax

import jaxfold as jf
from jaxfold._cuda import placement
from jaxfold._lower import emit

pytestmark = pytest.mark.cuda_only
MATRIX_PRODUCT = jf.Reducer(functools.partial(jnp.matmul, precision="highest"), np.eye(2))


def outer_sum(x, bias):
    return jf.reduce(jf.reducers.sum, x, epilogue=lambda total: jnp.tanh(total / 16 + bias), **KERNEL)


def ordered_product(x):
    return jf.reduce(MATRIX_PRODUCT, jnp.eye(2) + x / 64, **KERNEL)


# A function, its oracle, and the shapes of its arguments.
CASES = {
    "softmax": (softmax, oracles.softmax, [(13, 2052)]),
    "short_rows": (softmax, oracles.softmax, [(700, 7)]),
    "outer_sum": (outer_sum, lambda x, bias: np.tanh(x.sum(0) / 16 + bias), [(301, 260), (260,)]),
    "nested": (nested, lambda x: np.logaddexp(0, oracles.logsumexp(x, (0, 1))), [(5, 33, 150)]),
    "causal": (causal, lambda q: oracles.attention(q, q, q, np.tri(150, dtype=bool))[0], [(1, 150, 1, 40)]),
    "custom_scatter": (
        custom_scatter,
        lambda table, updates: oracles.scatter(table, (np.arange(500) % 7,), updates, lambda a, b: 0.5 * a + b),
        [(9, 20), (500, 20)],
    ),
    "row_scan": (
        functools.partial(jf.accumulate, jf.reducers.max, axis=1, **KERNEL),
        lambda x: np.maximum.accumulate(x, 1),
        [(300, 77)],
    ),
    "ordered_product": (ordered_product, lambda x: functools.reduce(np.matmul, np.eye(2) + x / 64), [(3001, 2, 2)]),
}


def arguments(shapes):
    return [normal(seed, shape) for seed, shape in enumerate(shapes)]


@pytest.mark.parametrize("name", CASES)
def test_whole_tiles_give_the_same_bits_in_any_order_of_threads(full_tiles, backend, name):
    function, oracle, shapes = CASES[name]
    run, arrays = jax.jit(lambda *arrays: function(*arrays)), arguments(shapes)
    first = np.asarray(run(*arrays))
    assert_close(first, oracle(*wide(arrays)))
    for order in ptxsim.ORDERS[1:] if backend == "sim" else ():
        with ptxsim.order(order):
            assert_same_bits(run(*arrays), first)


@pytest.mark.simulated
@pytest.mark.parametrize("name", ["softmax", "outer_sum", "nested", "causal", "custom_scatter"])
def test_one_custom_call_that_the_gpu_plugin_compiles(name):
    function, _, shapes = CASES[name]
    text = jax.jit(function).trace(*arguments(shapes)).lower(lowering_platforms=("cuda",)).as_text()
    assert re.findall(r"custom_call @(\w+)", text) == ["jaxfold_cuda"]
    assert not re.search(r"stablehlo\.(while|reduce|scatter|exponential|tanh)", text)
    assert compile_for_h100(function, *arguments(shapes)).as_text().count('custom_call_target="jaxfold_cuda"') == 1


@pytest.mark.parametrize(
    ("combine", "dtype", "places", "options", "sorts", "is_atomic"),
    [
        ("add", np.float32, 2000, dict(unique_indices=True), False, False),
        ("add", np.float32, 500, {}, True, False),
        ("add", np.float32, 50, {}, False, False),
        ("add", np.float32, 3, {}, False, False),
        ("add", np.float32, 3, dict(deterministic=False), False, False),
        ("add", np.float32, 50, dict(deterministic=False), False, True),
        ("min", np.int32, 50, dict(deterministic=False), False, True),
        ("max", np.float32, 50, dict(deterministic=False), False, True),
        ("mul", np.int32, 50, dict(deterministic=False), False, True),
    ],
    ids=["direct", "grouped", "bins", "private", "private_in_any_order", "add", "min", "swapped_max", "swapped_mul"],
)
def test_scatter_strategies(backend, combine, dtype, places, options, sorts, is_atomic):
    table, updates = ((3 * array).astype(dtype) for array in normal(0, (places, 3), (900, 3)))
    updates += updates % 2 == 0 if combine == "mul" else 0  # Odd factors never wrap round to zero.
    ids = np.random.default_rng(0).permutation(places)[:900] if places > 900 else integers(0, -1, places + 1, 900)
    ids[::2] = ids[::2] if places > 900 else 1  # A hot place.
    function = functools.partial(jf.scatter, combine=combine, **options, **KERNEL)
    expected, valid = wide(table).copy(), (ids >= 0) & (ids < places)
    dict(add=np.add, min=np.minimum, max=np.maximum, mul=np.multiply)[combine].at(expected, ids[valid], updates[valid])
    lowered = jax.jit(function).lower(table, ids, updates)
    assert_close(lowered.compile()(table, ids, updates), expected, 1e-4)
    assert ("stablehlo.sort" in lowered.as_text()) == sorts
    assert bool(re.search(r"(atom|red)\.global", lowered.as_text())) == is_atomic


@pytest.mark.parametrize("length", [256, 257, 1031])
def test_a_prefetch_stops_at_the_end_of_the_last_piece(length):
    (x, y), keep = normal(0, (length, 5), length), oracles.coins(1, length)
    prologue = lambda element: element[0][-1] + element[1]
    got = jf.accumulate((jf.reducers.sum, jf.reducers.top_k(3)), (x, y), where=keep, prologue=prologue, **KERNEL)
    terms = wide(x[:, -1]) + y
    assert_close(got[0], np.cumsum(terms * keep))
    assert_close(got[1].values[-1], np.sort(terms[keep])[:-4:-1])


def test_a_state_too_large_for_shared_memory_goes_to_scratch(monkeypatch):
    monkeypatch.setattr(placement, "SCRATCH_BYTES", 1)  # One block takes all the tasks.
    start, shifts = normal(0, (2, 30_000)), np.array([3, 11, 7])
    function = jax.vmap(lambda row: jf.fold(lambda state, n: state[::-1] + n * state, row, shifts, **KERNEL))
    assert re.search(r"1 blocks.* [1-9]\d* scratch bytes", str(jf.explain(function, start, platform="cuda")))
    assert_close(jax.jit(function)(start), functools.reduce(lambda s, n: s[:, ::-1] + n * s, shifts, wide(start)), 1e-4)


def test_64_bit_indices(monkeypatch):
    monkeypatch.setattr(emit, "WIDE_FROM", 1)
    (q,) = arguments([(1, 70, 1, 24)])
    assert_close(causal(q), oracles.attention(q, q, q, np.tri(70, dtype=bool))[0])


@pytest.mark.simulated
def test_an_array_past_2_to_the_32_compiles_with_64_bit_offsets():
    report = jf.explain(softmax, jax.ShapeDtypeStruct((2**21, 2**12), jnp.float32), platform="cuda")
    assert "kernel, 1 custom call" in str(report) and re.search(
        r"(shl\.b64|mul\.wide\.[su]32).*(12|14|4096|16384);", report.code
    )


@pytest.mark.simulated
def test_only_the_threads_that_store_load_an_epilogues_inputs(full_tiles):
    x, bias = normal(0, (8, 1024), (8,))
    with ptxsim.counting() as counters:
        actual = np.asarray(jf.reduce(jf.reducers.sum, x, axis=1, epilogue=lambda total: total + bias, **KERNEL))
    assert_close(actual, wide(x).sum(1) + bias)
    assert counters.global_load_bytes == x.nbytes + bias.nbytes


def test_explain_gives_registers_and_shared_memory():
    report = jf.explain(causal, jax.ShapeDtypeStruct((1, 64, 1, 32), jnp.bfloat16), platform="cuda")
    assert re.search(r"\d+ registers, 0 spilled bytes, \d+ bytes of shared memory, .*tensor cores", str(report))
    assert "mma.sync.aligned" in report.code and "mma.sync.aligned" not in str(report)


def test_a_long_float32_product_and_its_gradients(full_tiles):
    hidden, weight = normal(0, (40, 530), (70, 530))
    labels = integers(0, 0, 70, 40)
    ours = lambda hidden, weight: jf.nn.linear_cross_entropy(hidden, weight / 23, labels, **KERNEL)
    plain = lambda hidden, weight: -jax.nn.log_softmax(hidden @ weight.T / 23)[np.arange(40), labels]
    oracles.assert_gradients_close(ours, plain, hidden, weight)
