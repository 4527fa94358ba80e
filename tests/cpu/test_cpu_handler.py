"""The CPU toolchain and handler, on kernels whose LLVM IR is written here."""

import concurrent.futures
import ctypes
import dataclasses
import gc
import re
import resource
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from handwritten import F32, I32, I64, MUCH_WORK, halve, image, run, scaling
from llvmlite import binding, ir

from jaxfold._cpu import launch, loader, processor, symbols, toolchain
from jaxfold._runtime import handler

pytestmark = pytest.mark.cpu_only

X = np.float32([2, 4, 6])

x86_only = pytest.mark.skipif(not toolchain.host().triple.startswith("x86"), reason="names an x86 CPU")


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


def halving():
    """The attributes of a call that halves X, before they are sealed."""
    jaxpr = jax.make_jaxpr(lambda x: launch.call("halve", lambda: image(halve, F32, [(3, 3)]), [x], [x], {}))(X)
    attributes = dict(jaxpr.eqns[0].params["attributes"])
    return {"code": attributes["code"], "needs": attributes["needs"], "plan": np.int64([0, 1, 1, 12, 12, 3, 3])}


def run_attributes(attributes, operands=(X,), result=X):
    return np.asarray(jax.jit(lambda *xs: jax.ffi.ffi_call(launch.TARGET, result)(*xs, **attributes))(*operands))


def assert_refused(message, *arguments):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=message):
        run_attributes(*arguments)


def test_buffers_must_be_those_that_the_kernel_was_built_for():
    attributes = handler.sealed(halving())
    np.testing.assert_array_equal(run_attributes(attributes), X / 2)
    assert_refused("built for 12 bytes in buffer 0, but got 8", attributes, [X[:2]])
    assert_refused("built for 12 bytes in buffer 1, but got 3", attributes, [X], X.astype(np.int8))
    assert_refused("built for 1 operands and 1 results, but got 2 and 1", attributes, [X, X])


def test_another_versions_call_is_refused(monkeypatch):
    remedy = f", but this is jaxfold {re.escape(handler.VERSION)}. Export or compile it again"
    assert_refused("by jaxfold of an earlier version" + remedy, {"kernel": "0" * 64})
    assert_refused(r"by jaxfold 9\?" + remedy, {"version": b"9\xff", "other": np.float32(1)})
    release, source = handler.VERSION.split(" ", 1)
    for version in f"0.0.1 {source}", f"{release} (source 000000000000)":
        monkeypatch.setattr(handler, "VERSION", version)
        assert_refused(f"by jaxfold {re.escape(version)}{remedy}", handler.sealed(halving()))


@pytest.mark.parametrize("name", ["code", "needs", "plan", "checksum"])
def test_a_damaged_attribute_is_refused(name):
    others = handler.sealed(halving())
    value = others.pop(name)
    flipped = value ^ 1 if name == "plan" else value[:1] + bytes([value[1] ^ 1]) + value[2:]
    for damage in {name: value[:-1]}, {name: flipped}, {name: np.float32(1)}, {}:
        assert_refused("is damaged.*Export or compile it again", others | damage)


@pytest.mark.parametrize("plan", [[0, 1], [0, 1, 1, 12], [0, 1, 1, 12, 12, 3], [0, -1, 1], [0, 2**63 - 1, 2**63 - 1]])
def test_a_malformed_plan_is_refused(plan):
    assert_refused("plan is malformed", handler.sealed(halving() | {"plan": np.int64(plan)}))


def compile_for(monkeypatch, cpu, features):
    monkeypatch.setenv("NUMBA_CPU_NAME", cpu)
    monkeypatch.setenv("NUMBA_CPU_FEATURES", features)
    other = toolchain.host.__wrapped__()
    monkeypatch.setattr(toolchain, "host", lambda: other)


def pretend_to_have(monkeypatch, *features):
    found = {name: name in features for name in processor.detected()}
    monkeypatch.setattr(processor, "detected", lambda: found)


SSE2 = ("64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2")


@x86_only
@pytest.mark.parametrize(
    ("cpu", "features", "lacking"),
    [("skylake-avx512", "", "avx512f"), ("haswell", "", "avx2"), ("x86-64", "+fma", "avx, fma"), ("k8", "+bmi", "bmi")],
)
def test_a_processor_that_lacks_a_feature_runs_nothing(monkeypatch, cpu, features, lacking):
    compile_for(monkeypatch, cpu, features)
    pretend_to_have(monkeypatch, *SSE2)
    assert_refused(f"processor with .*{lacking}.*which this one lacks.*export it again", handler.sealed(halving()))


@x86_only
@pytest.mark.parametrize(
    ("cpu", "features"), [("generic", ""), ("znver3", "-sse3,-bmi,-bmi2,-crc32,-lzcnt,-movbe,-popcnt")]
)
def test_another_processor_needs_only_what_kernels_use(monkeypatch, cpu, features):
    compile_for(monkeypatch, cpu, features)
    pretend_to_have(monkeypatch, *SSE2)
    np.testing.assert_array_equal(run_attributes(handler.sealed(halving())), X / 2)


def test_another_architecture_runs_nothing():
    assert_refused("riscv64-linux, which this one lacks", handler.sealed(halving() | {"needs": b"riscv64-linux"}))


def calling(symbol):
    def task(builder, at, phase, scratch):
        function = ir.Function(builder.module, ir.FunctionType(F32, [F32]), symbol)
        builder.store(builder.call(function, [builder.load(at(0))]), at(1))

    return image(task, F32, [(3, 3)])


def test_kernels_may_call_libm_and_an_unknown_symbol_is_an_error():
    x = np.array([8, 27, 64], np.float32)
    np.testing.assert_allclose(run("cbrtf", calling("cbrtf"), x), [2, 3, 4], 1e-6)
    with pytest.raises(jax.errors.JaxRuntimeError, match="calls jaxfold_no_such_function, which this system"):
        run("unknown", calling("jaxfold_no_such_function"), x)


@pytest.mark.parametrize("system", ["unknown-linux-gnu", "apple-macosx11.0.0"])
def test_imports_are_read_from_each_systems_object_code(system):
    triple = f"{toolchain.host().triple.partition('-')[0]}-{system}"
    module = binding.parse_assembly(f"""
        target triple = "{triple}"
        {loader.PADDING}
        declare void @first(ptr)
        declare void @_second()
        declare void @unused()
        define void @own() {{ call void @first(ptr @jaxfold_padding) call void @_second() ret void }}
    """)
    code = binding.Target.from_triple(triple).create_target_machine(reloc="pic", codemodel="small").emit_object(module)
    assert sorted(symbols.imports(code)) == ["_second", "first"]


def wide_kernel():
    kind = ir.VectorType(F32, 16)
    square = lambda builder, at, *_: builder.store(builder.fmul(*[builder.load(at(0))] * 2), at(1))
    host = toolchain.host()
    print(host.vector_bytes, host.registers, toolchain.assembly(image(square, kind, [(1, 1)])))


@x86_only
def test_512_bit_vectors_stay_whole_on_a_named_cpu():
    output = processes.call(wide_kernel, NUMBA_CPU_NAME="skylake-avx512", NUMBA_CPU_FEATURES="")
    assert output.startswith("64 32") and "%zmm" in output and "%ymm" not in output and "Py" not in output


def test_a_kernel_compiles_to_the_same_bytes_each_time():
    assert toolchain.object_code(calling("sinf")) == toolchain.object_code(calling("sinf"))


def test_a_kernel_for_another_cpu_is_built_again(monkeypatch):
    built = []
    build = lambda: built.append(1) or image(halve, F32, [(3, 3)])
    for host in toolchain.host(), toolchain.host(), dataclasses.replace(toolchain.host(), l2_bytes=1):
        monkeypatch.setattr(toolchain, "host", lambda host=host: host)
        jax.make_jaxpr(lambda x: launch.call("built again", build, [x], [x], {}))(X)
    assert len(built) == 2


@pytest.fixture
def loads(monkeypatch):
    """The addresses of the kernels that are loaded from now on."""
    addresses, load = [], loader.load

    def record(code):
        address, engine = load(code)
        addresses.append(address)
        return address, engine

    monkeypatch.setattr(loader, "load", record)
    return addresses


def executable_among(addresses):
    spans = re.findall(r"(?m)^(\w+)-(\w+) r-xp", Path("/proc/self/maps").read_text())
    return [address for address in addresses if any(int(low, 16) <= address < int(high, 16) for low, high in spans)]


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_code_is_shared_and_stays_as_long_as_an_executable_can_call_it(loads):
    first, second = (scaling(11.0).lower(X).compile() for _ in range(2))
    functions = [scaling(factor) for factor in (12.0, 13.0)]
    for function in functions:
        function(X).block_until_ready()
    assert len(executable_among(loads)) == 3
    del first
    jax.clear_caches()
    gc.collect()
    np.testing.assert_array_equal(second(X), 11 * X)
    assert executable_among(loads) == loads[:1]
    del second
    gc.collect()
    assert not executable_among(loads)
    np.testing.assert_array_equal(functions[0](X), 12 * X)


def test_threads_load_run_and_drop_kernels_at_once():
    def check(number):
        # The function is dropped while its call may still be running.
        return np.array_equal(scaling(number % 3 + 0.25, x.size)(x), x * (number % 3 + 0.25))

    x = np.arange(100_000, dtype=np.float32)
    with concurrent.futures.ThreadPoolExecutor(4) as callers:
        assert all(callers.map(check, range(48)))


def test_compiling_and_loading_leave_little_on_the_heap():
    class Statistics(ctypes.Structure):
        _fields_ = (("before", ctypes.c_size_t * 7), ("in_use", ctypes.c_size_t), ("after", ctypes.c_size_t * 2))

    if not (statistics := getattr(ctypes.CDLL(None), "mallinfo2", None)):
        pytest.skip("needs glibc's mallinfo2")
    statistics.restype, sizes = Statistics, []
    for _ in range(2):
        for _ in range(5):
            loader.load(toolchain.object_code(calling("sinf")))
        gc.collect()
        sizes.append(statistics().in_use)
    assert sizes[1] - sizes[0] < 5 * 20_000


AT_EXIT = """
import atexit
atexit.register(lambda: print(scaling(5.0)(np.float32([2, 4, 6]))))
import numpy as np
from handwritten import scaling
running = scaling(3.0, 1 << 24)(np.ones(1 << 24, np.float32))
"""


def test_a_process_may_exit_during_a_call_and_compile_as_it_exits():
    assert processes.python("-c", AT_EXIT) == "[10. 20. 30.]\n"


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
