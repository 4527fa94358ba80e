"""The rows of benchmarks/products.py: what their machine code shows at full size, and the simulator at a small one."""

import functools
import re

import jax
import ptxsim
import pytest
from benchmark_rows import ROWS, bounds, inner_loops, without_data
from oracles import assert_close

from jaxfold._cuda.target import Cuda
from jaxfold._pipeline import decide

pytestmark = [pytest.mark.simulated, pytest.mark.usefixtures("default_precision")]
thorough = functools.partial(pytest.param, marks=pytest.mark.thorough)


@pytest.fixture(params=["usual", thorough("odd")])
def row(request):
    """Gives the binaries of a row that use `wgmma`. The others have under a tenth of the work."""

    def compiled(name, most_moved=1.2, has_scratch=False):
        found = ROWS[f"gpu_{name}"]
        case = without_data(found.make, *(found.odd_sizes if request.param == "odd" else found.sizes))
        _, kernels = bounds.compiled(case)
        for rendering, binary, _ in kernels:
            assert (binary.spill_bytes, binary.local_bytes, binary.serialised_by) == (0, 0, "")
            assert ".f64" not in binary.ptx and (has_scratch or not rendering.scratch_bytes)
        others = [each.bounds.seconds for each in kernels if "wgmma" not in each.binary.ptx]
        assert sum(others) < 0.1 * sum(each.bounds.seconds for each in kernels)
        assert sum(each.bounds.moved for each in kernels) <= most_moved * bounds.least_bytes(case)
        return [each.binary for each in kernels if "wgmma" in each.binary.ptx]

    return compiled


def products(binary):
    """The columns and the type of each `wgmma`."""
    return {(int(n), kind) for n, kind in re.findall(r"wgmma\.mma_async\S*\.m64n(\d+)k\d+\.f32\.(\w+)", binary.ptx)}


@pytest.mark.parametrize("name", ["64", "64_causal", "128", "128_causal", "alibi", "reducer", "paged", "cap"])
def test_attention(request, row, name):
    # The pages' row also has a kernel for short sequences, whose bytes the model counts though it has no work here.
    (binary,) = row(f"attention_{name}", most_moved=1.25 if name == "paged" else 1.2)
    turn = inner_loops.cheapest_turn(binary.cubin)
    misses = {"usual-cap": 15.5, "odd-cap": 16, "odd-alibi": 12.3}  # As docs/cuda.md lists them.
    assert turn.instructions <= misses.get(request.node.callspec.id, 12) * turn.exponentials


@pytest.mark.parametrize("name", [*map(thorough, inner_loops.ROWS_COMPARED[:-1]), inner_loops.ROWS_COMPARED[-1]])
def test_the_inner_loop_against_tritons(name):
    _, ours, flex, bare = inner_loops.compared(name)
    assert ours.products == flex.products == bare.products
    assert ours.instructions <= flex.instructions and ours.instructions <= 1.1 * bare.instructions


@pytest.mark.parametrize(
    "name", ["grouped", "reducer", "64_causal", thorough("64"), thorough("128"), thorough("128_causal")]
)
def test_the_gradient_of_attention(row, name):
    # Both backward kernels read all the inputs, and write float32.
    assert len(row(f"attention_{name}_grad", most_moved=3.2)) == 3


@pytest.mark.parametrize("name", ["attention_float32", "k_means"])
def test_float32_rows_use_tf32(row, name):
    (binary,) = row(name)
    assert {kind for _, kind in products(binary)} == {"tf32"}


@pytest.mark.parametrize(("name", "count", "most_moved"), [("cross_entropy", 1, 1.2), ("cross_entropy_grad", 5, 2.2)])
def test_cross_entropy(row, name, count, most_moved):
    binaries = row(name, most_moved)
    assert len(binaries) == count
    for binary in binaries:
        assert products(binary) == {(128, "bf16")}


@pytest.mark.parametrize("name", ["mamba_2_grad", thorough("gated_delta_grad")])
def test_linear_attention(row, name):
    assert len(row(name, most_moved=3.7, has_scratch="delta" in name)) == 3


@pytest.mark.parametrize(
    "name",
    ["attention_128_causal", *map(thorough, ["attention_64_grad", "attention_grouped_grad", "cross_entropy_grad"])],
)
def test_other_gpus_use_mma_sync(monkeypatch, name):
    monkeypatch.setitem(decide.TARGETS, "cuda", lambda client: Cuda((8, 0), 108))
    _, kernels = bounds.compiled(without_data(ROWS[f"gpu_{name}"].make, *ROWS[f"gpu_{name}"].sizes))
    assert not any(each.binary.spill_bytes or each.rendering.scratch_bytes for each in kernels)
    assert all("mma.sync" in each.binary.ptx for each in kernels if each.bounds.seconds > 3e-4)


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("attention_alibi", (1, 256, 2, 2, 128)),
        ("attention_float32", (1, 256, 1, 1, 64)),
        ("k_means", (251, 201, 120)),
        thorough("attention_cap", (1, 201, 1, 1, 128)),
        thorough("attention_paged", (1, 1024, 2, 1, 128)),
        thorough("attention_grouped_grad", (1, 201, 2, 1, 128)),
        thorough("attention_reducer_grad", (1, 256, 1, 1, 128)),
        thorough("cross_entropy_grad", (256, 512, 1024)),
    ],
)
def test_sectors_and_banks(full_tiles, name, sizes):
    case = ROWS[f"gpu_{name}"].make(*sizes)
    with ptxsim.counting() as counters:
        results = jax.block_until_ready(jax.jit(case.ours)(*case.arguments))
    assert_close(results, jax.jit(case.plain[0])(*case.arguments), case.tolerance)
    assert counters.bank_conflicts == 0 and counters.global_bytes >= 0.9 * 32 * counters.sectors
    assert counters.wgmma_products == counters.mma_products > 0
