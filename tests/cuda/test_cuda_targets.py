"""What can be known of the benchmarks' speed without a GPU: the assembler's reports and the simulator's counts."""

import functools
import math
import types

import jax
import jax.numpy as jnp
import ptxsim
import pytest
from benchmark_rows import ROWS, bounds, without_data
from oracles import assert_close

import jaxfold as jf
from jaxfold._cuda.target import Cuda
from jaxfold._pipeline import decide

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("default_precision")]

# The gradient rows hold the kernels of these.
FORWARD = {"attention_causal", "attention_bf16_causal", "recurrence"}
# Linear attention has one block for each head, which docs/cuda.md lists as a limit.
NARROW = {"linear_attention_grad", "linear_attention_delta_grad"}
# These have targets only for CPUs, and at those sizes too few blocks for a GPU.
SMALL = {"contrastive_two_folds", "gated_recurrence_grad", "grouped_matmul_grad", "top_256", "top_2048"}
# The state of its gradient is a whole matrix, which docs/cuda.md lists as a limit too.
SPILLING = {"contrastive_grad"}
LIKE_OTHERS = {"attention_grad_other", "segment_softmax_heads", *SMALL}
FITTED = [name for name in ROWS if name not in FORWARD | NARROW | SPILLING and not name.startswith("gpu_")]


def assert_fit(kernels, blocks=2 * 132):
    for rendering, binary, found in kernels:
        assert (binary.spill_bytes, binary.local_bytes, rendering.scratch_bytes) == (0, 0, 0)
        assert ".f64" not in binary.ptx
        # Kernels that merge a few partial results have too little work to fill it.
        # One block of 8 warps on tensor cores takes a multiprocessor as two others would.
        is_double = rendering.threads == 256 and "mma" in binary.ptx
        assert rendering.blocks << is_double >= blocks or found.moved < 2**21


@pytest.mark.parametrize("name", [pytest.param(n, marks=[pytest.mark.thorough] * (n in LIKE_OTHERS)) for n in FITTED])
@pytest.mark.parametrize("major", [pytest.param(8, marks=pytest.mark.thorough), 9])
def test_kernels_fit_and_fill_the_gpu(monkeypatch, name, major):
    monkeypatch.setitem(decide.TARGETS, "cuda", lambda client: Cuda((major, 0)))
    decisions, kernels = bounds.compiled(without_data(ROWS[name].make, *ROWS[name].sizes))
    assert decisions and all(decision.made for decision in decisions)
    assert_fit(kernels, 0 if name in SMALL else 2 * 132)


# The rows of benchmarks/gpu.py, at their full sizes.


@pytest.fixture(params=["usual", "odd"])
def row(request):
    def compiled(name, launches):
        sizes = ROWS[f"gpu_{name}"].odd_sizes if request.param == "odd" else ROWS[f"gpu_{name}"].sizes
        case = without_data(ROWS[f"gpu_{name}"].make, *sizes)
        decisions, kernels = bounds.compiled(case)
        assert 0 < len(kernels) <= launches
        plans = [decision.made for decision in decisions if decision.made]
        heavy = [each.bounds for each in kernels if each.bounds.seconds > 0.1 * sum(k.bounds.seconds for k in kernels)]
        moved = sum(each.bounds.moved for each in kernels) / bounds.least_bytes(case)
        return types.SimpleNamespace(sizes=sizes, plans=plans, kernels=kernels, heavy=heavy, moved=moved)

    return compiled


def assert_streams(found, most_moved=1.2, in_flight=32):
    assert_fit(found.kernels)
    assert found.moved <= most_moved
    for each in found.heavy:
        assert round(each.in_flight / 1024) >= in_flight
        assert each.issued.instructions <= 6.5 * each.requested
        assert each.limit == "memory"


ROW_KERNELS = [f"{name}{kind}" for name in ("softmax", "rms_norm") for kind in ("", "_bf16", "_short")]


@pytest.mark.parametrize(
    ("name", "launches"),
    [
        *((name, 1) for name in ROW_KERNELS),
        ("softmax_grad", 2),
        ("softmax_bf16_grad", 2),
        ("rms_norm_grad", 3),
        ("rms_norm_bf16_grad", 3),
        ("row_sum", 1),
        ("column_sum", 2),
        ("total_sum", 2),
        ("user_logsumexp", 1),
        ("ordered_logsumexp", 1),
        ("cumsum", 1),
        ("affine_rows", 1),
        ("recurrence", 1),
        ("recurrence_grad", 2),
        *((f"{paged}decode{long}", 2) for paged in ("", "paged_") for long in ("", "_long")),
    ],
)
def test_the_memory_rules(row, name, launches):
    found = row(name, launches)
    # Rows of 16 bits that start inside a word cannot be fetched ahead, and this kernel has one block at a time.
    assert_streams(found, in_flight=14 if (name, found.sizes[-1] % 2) == ("rms_norm_bf16_grad", 1) else 32)
    # Only an RMS norm's gain, which the cache keeps, is asked for again.
    assert all(each.requested <= (1.55 if "rms" in name else 1.1) * each.moved for each in found.heavy)
    if name in ("cumsum", "affine_rows", "ordered_logsumexp"):
        assert "shfl.sync.idx" in found.kernels[0].binary.ptx


@pytest.mark.parametrize(
    ("name", "launches"), [("softmax_long", 1), ("softmax_long_grad", 2), ("rms_norm_long_grad", 3), ("long_scan", 3)]
)
def test_what_no_block_can_hold_is_read_twice(row, name, launches):
    assert_streams(row(name, launches), most_moved=1.51)


@pytest.mark.parametrize(("name", "launches"), [("softmax_short_grad", 2), ("rms_norm_short_grad", 3)])
def test_the_gradients_of_short_rows(row, name, launches):
    found = row(name, launches)
    assert_fit(found.kernels)
    assert found.moved <= 1.2


def test_the_selective_scan(row):
    found = row("selective_scan", 1)
    assert_fit(found.kernels)
    assert found.moved <= 1.2 and found.heavy[0].issued.instructions <= 12 * math.prod(found.sizes)


def test_a_recurrent_layer_leaves_its_weights_to_one_product(row):
    found = row("gru_grad", 2)
    assert all(
        kernel.rendering.blocks == found.sizes[1] and not kernel.rendering.scratch_bytes for kernel in found.kernels
    )


@pytest.mark.parametrize(
    ("name", "key_bytes"),
    [("scatter_few", set()), ("scatter_zipf", {2}), ("scatter_rows", {2, 1}), ("scatter_many", {2, 1})],
)
def test_scatters_sort_only_the_bytes_that_they_need(row, name, key_bytes):
    found = row(name, 6)
    assert_fit(found.kernels, 256 if name == "scatter_zipf" else 264)  # It joins the tails of 2048 columns, 8 a block.
    assert found.moved <= 1.2  # Beside the sort.
    sorts = [eqn for eqn in found.plans[0].plan.function.eqns if eqn.primitive.name == "sort"]
    assert {eqn.invars[0].aval.dtype.itemsize for eqn in sorts} == key_bytes
    assert all(len(eqn.invars) == 2 for eqn in sorts)  # XLA gives only pairs to CUB.


@pytest.mark.parametrize(("name", "launches"), [("message_passing", 6), ("message_passing_grad", 13)])
def test_gathers_keep_enough_in_flight(row, name, launches):
    found = row(name, launches)
    assert_fit(found.kernels)
    for each in found.heavy:  # Their rows come from the cache many times, so the rules go by what they ask for.
        assert each.latency <= each.requested / 132 * 0.7e-6 / (32 * 1024)
        assert each.issued.instructions <= 6.5 * each.requested


# Sinkhorn's logit and its gradient take more arithmetic than 14 instructions by themselves.
@pytest.mark.parametrize(
    ("name", "launches", "instructions"),
    [("kernel_sum", 2, 14), ("nearest_neighbours", 1, 14), ("sinkhorn_grad", 7, 24)],
)
def test_all_pairs(row, name, launches, instructions):
    found = row(name, launches)
    assert_fit(found.kernels)
    assert all(each.issued.instructions <= instructions * math.prod(found.sizes) for each in found.heavy)


# The same rows and others, at sizes that the simulator can run.


def counted(function, *arguments, has_bins=False):
    with ptxsim.counting() as counters:
        results = jax.block_until_ready(jax.jit(lambda *arrays: function(*arrays))(*arguments))
    assert has_bins or counters.bank_conflicts == 0  # Where a key falls in a table is up to the data.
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


# A row that starts inside a sector shares it with the next request, and so each uses 4 of 5 sectors, or 2 of 3.
@pytest.mark.parametrize(
    ("name", "sizes", "used"),
    [
        ("softmax_grad", (64, 1024), 0.9),
        ("softmax_bf16", (3, 4099), 0.64),
        ("softmax_short", (67, 125), 0.75),
        ("rms_norm", (3, 4099), 0.78),
        ("rms_norm_bf16_grad", (256, 512), 0.9),
        ("column_sum", (2048, 256), 0.9),
        ("total_sum", (61, 4099), 0.9),
        ("ordered_logsumexp", (9, 4099), 0.78),
        ("affine_rows", (1, 9, 2048), 0.9),
        ("recurrence_grad", (1, 253, 67), 0.75),
        ("selective_scan", (1, 200, 64, 16), 0.9),
        ("scatter_few", (2**18, 256), 0.9),
        ("decode", (1, 1000, 4, 1, 128), 0.9),
        ("paged_decode", (1, 1024, 4, 1, 128), 0.9),
    ],
)
def test_the_rows_of_a_gpu_use_their_sectors(full_tiles, name, sizes, used):
    case = ROWS[f"gpu_{name}"].make(*sizes)
    results, counters = counted(case.ours, *case.arguments, has_bins=name == "scatter_few")
    assert_close(results, jax.jit(case.plain[0])(*case.arguments), case.tolerance)
    assert 32 * counters.unique_sectors <= 1.2 * bounds.least_bytes(case)
    assert counters.global_bytes >= used * 32 * counters.sectors


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("selective_scan_grad", (2, 40, 19, 16)),
        ("gru_grad", (9, 3, 24)),
        ("scatter_zipf", (3000, 1500, 9)),
        ("message_passing_grad", (3000, 1200, 9)),
        ("kernel_sum", (600, 700)),
        ("sinkhorn_grad", (520, 300)),
        ("nearest_neighbours", (70, 500)),
    ],
)
def test_the_other_rows_of_a_gpu_agree_with_their_rivals(full_tiles, name, sizes):
    case = ROWS[f"gpu_{name}"].make(*sizes)
    with jax.default_matmul_precision("highest"):
        results = jax.jit(case.ours)(*case.arguments)
    for rival in [*case.plain, *case.on_gpu.values()]:
        assert_close(results, rival(*case.arguments), 2e-4)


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
    with jax.default_matmul_precision("highest"):  # test_cuda_product_targets.py has those that use tensor cores.
        results, counters = counted(case.ours, *case.arguments)
    assert_close(results, case.plain[0](*case.arguments), 2e-4)
    assert counters.shared_requests
