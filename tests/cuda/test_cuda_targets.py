"""What can be known of the benchmarks' speed without a GPU: the assembler's reports and the simulator's counts."""

import functools
import importlib.util
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import ptxsim
import pytest
from oracles import assert_close

import jaxfold as jf
from jaxfold._cuda.target import Cuda
from jaxfold._pipeline import decide

pytestmark = pytest.mark.simulated

# Putting the checkout on the path would also hide an installed jaxfold behind its unbuilt sources.
_spec = importlib.util.spec_from_file_location("benchmarks", Path(__file__).parents[2] / "benchmarks" / "__init__.py")
sys.modules.setdefault("benchmarks", importlib.util.module_from_spec(_spec))
ROWS = importlib.import_module("benchmarks.table").ROWS
MODULES = [module for name, module in sys.modules.items() if name.startswith("benchmarks.")]
# The gradient rows hold the kernels of these.
FORWARD = {"attention_causal", "attention_bf16_causal", "recurrence"}
# Linear attention has one block for each head, which docs/cuda.md lists as a limit.
NARROW = {"linear_attention_grad", "linear_attention_delta_grad"}


@pytest.mark.parametrize("name", [name for name in ROWS if name not in FORWARD | NARROW])
@pytest.mark.parametrize("major", [pytest.param(8, marks=pytest.mark.thorough), 9])
def test_kernels_fit_and_fill_the_gpu(monkeypatch, name, major):
    for module in MODULES:
        monkeypatch.setattr(module, "normal", lambda *shape, dtype=jnp.float32: jnp.zeros(shape, dtype), raising=False)
        monkeypatch.setattr(module, "integers", lambda high, *shape: jnp.zeros(shape, jnp.int32), raising=False)
    cases = []
    types = jax.eval_shape(lambda: cases.append(ROWS[name].make(*ROWS[name].sizes)) or cases[0].arguments)
    target = Cuda((major, 0))
    monkeypatch.setitem(decide.TARGETS, "cuda", lambda client: target)
    decisions = [decision for _, decision in jf.explain(cases[0].ours, *types, platform="cuda").calls]
    assert decisions and all(decision.made for decision in decisions)
    for kernels in (decision.made.kernels.values() for decision in decisions):
        for rendering, compiled in map(target.compile, kernels):
            assert (compiled.spill_bytes, compiled.local_bytes, rendering.scratch_bytes) == (0, 0, 0)
            assert ".f64" not in compiled.ptx
            # Kernels that merge a few partial results have too little work to fill it.
            assert rendering.blocks >= 2 * 132 or max(buffer.size for buffer in rendering.buffers) < 2**17


def counted(function, *arguments):
    with ptxsim.counting() as counters:
        results = jax.block_until_ready(jax.jit(lambda *arrays: function(*arrays))(*arguments))
    assert counters.bank_conflicts == 0
    return results, counters


def size_of(tree):
    return sum(array.nbytes for array in jax.tree.leaves(tree))


EDGES = (2560, 256, 64)
ROW_BYTES = 4 * 64


# `again` is what no algorithm can avoid moving beyond each argument and result once.
@pytest.mark.parametrize(
    ("name", "sizes", "again"),
    [
        ("recurrence", (1, 256, 32), 0),
        ("recurrence_grad", (1, 256, 32), 2 * 4 * 256 * 32),  # The backward pass reads the decays and the states.
        ("cumsum", (16, 1024), 0),
        ("softmax", (8, 4096), 0),
        ("user_logsumexp", (8, 4096), 0),
        ("inner_epilogue", (16, 2048), 0),
        ("outer_epilogue", (512, 128), 0),
        ("attention_decode", (1, 1024, 4, 1, 64), 0),
        ("scatter_add", EDGES, 0),
        ("segment_max", EDGES, 0),
        ("segment_max_grad", EDGES, (2560 + 256) * ROW_BYTES),  # The backward pass reads the values and the maxima.
        ("message_passing", (40960, 4096, 16), 0),
    ],
)
def test_memory_bound_rows_move_few_bytes(full_tiles, name, sizes, again):
    case = ROWS[name].make(*sizes)
    results, counters = counted(case.ours, *case.arguments)
    assert_close(results, case.plain[0](*case.arguments), 1e-4)
    # A sector that a launch touches twice counts once, as it would with a cache.
    assert 32 * counters.unique_sectors <= 1.2 * (size_of((case.arguments, results)) + again)
    assert counters.global_bytes >= 0.9 * 32 * counters.sectors


def test_one_long_scan_moves_few_bytes(full_tiles):
    x = jnp.arange(2**16, dtype=jnp.int32) % 7
    result, counters = counted(functools.partial(jf.accumulate, jf.reducers.sum, implementation="kernel"), x)
    assert_close(result, jnp.cumsum(x))
    assert 32 * counters.sectors <= 1.7 * 2 * x.nbytes
    assert counters.global_bytes >= 0.9 * 32 * counters.sectors


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention_grad", (1, 128, 1, 64)),
        ("attention_user_reducer", (1, 128, 64)),
        ("sinkhorn_grad", (256, 128)),
        ("nearest_neighbours", (256, 128)),
        ("batched_filter", (64, 32)),
    ],
)
def test_staged_tiles_have_no_bank_conflicts(full_tiles, name, sizes):
    case = ROWS[name].make(*sizes)
    results, counters = counted(case.ours, *case.arguments)
    assert_close(results, case.plain[0](*case.arguments), 2e-4)
    assert counters.shared_requests
