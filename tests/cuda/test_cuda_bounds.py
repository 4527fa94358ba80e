"""The model of bounds, against NVIDIA's disassembler and the simulator's counts."""

import importlib.util
import re
import subprocess
from pathlib import Path

import jax
import numpy as np
import ptxsim
import pytest
from benchmark_rows import ROWS, bounds, without_data

import jaxfold as jf
from jaxfold._cuda import machine_code, toolchain
from jaxfold._cuda.bounds import resident_blocks

pytestmark = pytest.mark.simulated


def all_loops(span):
    return {(loop.start, loop.stop) for loop in span.loops}.union(*map(all_loops, span.loops))


@pytest.mark.parametrize("capability", [(8, 0), (8, 9), (9, 0), (10, 0), (12, 0)])
def test_the_machine_code_reads_as_in_nvdisasm(capability, tmp_path):
    (kernel, *_) = bounds.compiled(without_data(ROWS["gpu_kernel_sum"].make, 100_000, 100_003))[1]
    cubin = toolchain.assemble(kernel.binary.ptx, capability).cubin
    (tmp_path / "kernel.cubin").write_bytes(cubin)
    tool = Path(importlib.util.find_spec("triton").origin).parent / "backends/nvidia/bin/nvdisasm"
    names, labels, stops = [], {}, {}
    for line in subprocess.check_output([tool, "-c", tmp_path / "kernel.cubin"], text=True).splitlines():
        if label := re.match(r"(\.L_x_\d+):", line):
            labels[label[1]] = len(names)
        elif instruction := re.match(r"\s+/\*[0-9a-f]+\*/\s+(?:@!?U?P\w+ )?(\w+)(?:.*(\.L_x_\d+))?", line):
            names.append(instruction[1])
            if instruction[1] == "BRA" and labels.get(instruction[2], len(names)) < len(names) - 1:
                stops[labels[instruction[2]]] = len(names)
    opcodes, whole = machine_code.decoded(cubin, capability)
    for name, opcode in dict(BRA="BRANCH", EXIT="EXIT", MUFU="SPECIAL", NOP="NOTHING").items():
        assert np.array_equal(opcodes == getattr(machine_code, opcode), np.array(names) == name)
    assert len(stops) > 1 and all_loops(whole) == set(stops.items())


@pytest.mark.parametrize(
    ("name", "sizes"),
    [
        ("softmax", (8, 4096)),
        ("cumsum", (8, 8192)),
        ("recurrence", (1, 512, 64)),
        ("selective_scan", (1, 256, 64, 16)),
        ("kernel_sum", (1024, 1024)),
        ("decode", (2, 1024, 4, 1, 128)),
    ],
)
def test_its_counts_follow_the_simulators(full_tiles, name, sizes):
    case = ROWS[f"gpu_{name}"].make(*sizes)
    with ptxsim.counting() as counters:
        jax.block_until_ready(jax.jit(case.ours)(*case.arguments))
    found = [kernel.bounds for kernel in bounds.compiled(case)[1]]
    # The simulator runs PTX, from which the assembler removes moves, conversions and the sums in addresses.
    assert 0.4 <= sum(each.issued.instructions for each in found) / counters.thread_instructions <= 1.1
    assert sum(each.moved for each in found) == pytest.approx(32 * counters.unique_sectors, rel=0.05)


@pytest.mark.parametrize(
    ("threads", "registers", "shared_bytes", "blocks"),
    [(128, 32, 0, 16), (32, 32, 0, 32), (128, 169, 0, 2), (256, 65, 0, 3), (32, 40, 76 << 10, 2)],
)
def test_what_limits_the_blocks_on_a_multiprocessor(threads, registers, shared_bytes, blocks):
    assert resident_blocks(threads, registers, shared_bytes) == blocks


def test_it_chooses_a_deeper_pipeline_only_where_too_little_is_in_flight():
    def stages(channels):
        case = without_data(ROWS["gpu_recurrence"].make, 8, 4096, channels)
        (decision,), (kernel,) = bounds.compiled(case)
        assert not kernel.bounds.is_starved
        return decision.made.schedule.parts[0].stages

    assert (stages(2048), stages(32768)) == (3, 2)


def test_explain_calls_it_a_bound():
    case = without_data(ROWS["gpu_row_sum"].make, 32768, 4096)
    # 537 MB at 3 TB/s.
    assert "bound, not measured: at least 179 µs, for memory" in str(
        jf.explain(case.ours, *case.arguments, platform="cuda")
    )


def test_without_a_gpu_the_benchmarks_print_bounds(capsys):
    bounds.run({"gpu_cumsum": ROWS["gpu_cumsum"]}, odd=False)
    assert re.search(r"bounds for an H100.*\ngpu_cumsum +>= +0.358 ms, +1 kernels, 1.00x", capsys.readouterr().out)
