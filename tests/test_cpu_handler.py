"""The CPU toolchain and handler, on kernels whose LLVM IR is written here."""

import concurrent.futures
import dataclasses
import re
import resource
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from llvmlite import ir

from jaxfold._cpu import launch, toolchain

pytestmark = pytest.mark.cpu_only

I64, I32, F32 = ir.IntType(64), ir.IntType(32), ir.FloatType()
MUCH_WORK = 10**9


def image(task, kind, phases, scratch_bytes=0):
    """A kernel that runs `task(builder, at, phase, scratch)`; `at(n)` points to the task's element of buffer `n`."""

    def emit(builder, buffers, scratch, phase, begin, end):
        from numba.core import cgutils

        with cgutils.for_range(builder, end, start=begin) as loop:

            def at(number):
                start = builder.load(builder.gep(buffers, [I64(number)]))
                return builder.gep(builder.bitcast(start, kind.as_pointer()), [loop.index])

            task(builder, at, phase, scratch)

    return toolchain.Image(emit, phases, scratch_bytes)


def run(key, kernel, x, aliases=None):
    return jax.jit(lambda x: launch.call(key, lambda: kernel, [x], [x], aliases or {})[0])(x)


def halve(builder, at, phase, scratch):
    builder.store(builder.fmul(builder.load(at(0)), F32(0.5)), at(1))


def append_phase(builder, at, phase, scratch):
    builder.store(builder.add(builder.mul(builder.load(at(1)), I32(10)), builder.trunc(phase, I32)), at(1))


def test_each_task_runs_once_and_phases_run_in_order():
    phases = [(0, MUCH_WORK), (100_003, MUCH_WORK), (5, 1), (70_001, MUCH_WORK), (2, MUCH_WORK)]
    expected, start = np.full(100_003, 7), jnp.full(100_003, 7)
    for phase, (tasks, _) in enumerate(phases):
        expected[:tasks] = expected[:tasks] * 10 + phase
    function = jax.jit(lambda x: launch.call("phases", lambda: image(append_phase, I32, phases), [x], [x], {0: 0})[0])
    # More callers than the pool has threads, so that helpers start late or not at all.
    with concurrent.futures.ThreadPoolExecutor(8) as callers:
        assert all(callers.map(lambda _: np.array_equal(function(start), expected), range(400)))
    assert (start == 7).all()


def test_scratch_is_aligned_and_private():
    def through_scratch(builder, at, phase, scratch):
        slot = builder.bitcast(builder.gep(scratch, [I64(96)]), I32.as_pointer())
        builder.store_atomic(builder.load(at(0)), slot, "seq_cst", 4)
        misalignment = builder.trunc(builder.and_(builder.ptrtoint(scratch, I64), I64(63)), I32)
        builder.store(builder.add(builder.atomic_rmw("xchg", slot, I32(0), "seq_cst"), misalignment), at(1))

    x = np.arange(1_000_000, dtype=np.int32)
    np.testing.assert_array_equal(run("scratch", image(through_scratch, I32, [(x.size, MUCH_WORK)], 100), x), x)


def test_subnormals_are_flushed_on_every_thread_and_only_in_kernels():
    x = np.full(1_000_000, np.finfo(np.float32).tiny)
    assert not np.asarray(run("halve", image(halve, F32, [(x.size, MUCH_WORK)]), x)).view(np.int32).any()
    assert x[0] / 2 > 0


def test_scratch_that_cannot_be_allocated_is_an_error():
    x = np.ones(3, np.float32)
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=r"cannot allocate \d+ bytes of scratch"):
        run("huge scratch", image(halve, F32, [(3, 3)], 2**70), x).block_until_ready()
    np.testing.assert_array_equal(run("halve", image(halve, F32, [(3, 3)]), x), x / 2)


def test_buffers_must_be_those_that_the_kernel_was_built_for():
    x = np.ones(3, np.float32)
    jaxpr = jax.make_jaxpr(lambda x: launch.call("halve", lambda: image(halve, F32, [(3, 3)]), [x], [x], {}))(x)
    name = re.search("[0-9a-f]{64}", str(jaxpr))[0]
    for operands, result, kernel, message in [
        ([x[:2]], x, name, "built for 12 bytes in buffer 0, but got 8"),
        ([x], x.astype(np.int8), name, "built for 12 bytes in buffer 1, but got 3"),
        ([x, x], x, name, "built for 1 operands and 1 results, but got 2 and 1"),
        ([x], x, "0" * 64, "neither in this process nor in the disk cache"),
        ([x], x, "../\xff", "neither in this process nor in the disk cache"),
    ]:
        with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
            jax.ffi.ffi_call(launch.TARGET, result)(*operands, kernel=kernel).block_until_ready()


def calling(symbol):
    def task(builder, at, phase, scratch):
        function = ir.Function(builder.module, ir.FunctionType(F32, [F32]), symbol)
        builder.store(builder.call(function, [builder.load(at(0))]), at(1))

    return image(task, F32, [(3, 3)])


def test_kernels_may_call_libm_and_an_unknown_symbol_is_an_error():
    x = np.array([8, 27, 64], np.float32)
    np.testing.assert_allclose(run("cbrtf", calling("cbrtf"), x), [2, 3, 4], 1e-6)
    with pytest.raises(RuntimeError):
        run("unknown", calling("jaxfold_no_such_function"), x)


def wide_kernel():
    kind = ir.VectorType(F32, 16)
    square = lambda builder, at, *_: builder.store(builder.fmul(*[builder.load(at(0))] * 2), at(1))
    host = toolchain.host()
    print(host.vector_bytes, host.registers, toolchain.assembly(image(square, kind, [(1, 1)])))


@pytest.mark.skipif(not toolchain.host().triple.startswith("x86"), reason="names an x86 CPU")
def test_512_bit_vectors_stay_whole_on_a_named_cpu():
    output = processes.call(wide_kernel, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="")
    assert output.startswith("64 32") and "%zmm" in output and "%ymm" not in output and "Py" not in output


def test_a_kernel_for_another_cpu_has_another_name(monkeypatch):
    kernel, x = image(halve, F32, [(3, 3)]), np.ones(3, np.float32)
    jaxpr = lambda: str(jax.make_jaxpr(lambda x: launch.call("halve", lambda: kernel, [x], [x], {}))(x))
    here, other = jaxpr(), dataclasses.replace(toolchain.host(), l2_bytes=1)
    assert jaxpr() == here
    monkeypatch.setattr(toolchain, "host", lambda: other)
    assert jaxpr() != here


def test_large_results_get_huge_pages():
    setting = Path("/sys/kernel/mm/transparent_hugepage/enabled")
    if not setting.exists() or "[never]" in setting.read_text():
        pytest.skip("no transparent huge pages")
    kernel, x = image(halve, F32, [(1 << 25, 1 << 25)]), jnp.ones(1 << 25).block_until_ready()
    function = jax.jit(lambda x: launch.call("halve", lambda: kernel, [x], [x], {})[0]).lower(x).compile()
    refusals = lambda: re.findall(r"thp_fault_fallback \d+", Path("/proc/vmstat").read_text())
    refused, before = refusals(), resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    function(x).block_until_ready()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    if refusals() != refused:
        pytest.skip("the system ran out of huge pages")
    assert faults < x.nbytes // 4096 // 4
