"""The CUDA FFI handler, run from jax.jit against the simulator's driver."""

import dataclasses
import gc
import time
from concurrent.futures import ThreadPoolExecutor

import jax
import numpy as np
import ptxsim
import pytest
from deviceless import compile_for_h100

from jaxfold._cuda import launch, toolchain
from jaxfold._cuda.code import Code
from jaxfold._cuda.routine import F32, U32, U64
from jaxfold._runtime import handler

pytestmark = pytest.mark.simulated


def reversing():
    """Each block of 64 threads reverses its values through the last bytes of 100 KB of shared memory, and adds one."""
    code = Code()
    source, target = code.parameter(), code.parameter()
    offset = ((code.block * 64 + code.thread) * 4).cast(U64)
    tile, own = code.shared + (100_000 - 256), code.thread.cast(U32) * 4
    code.ptx("st.shared.f32 [$0], $1;", [], tile + own, *code.ptx("ld.global.f32 $0, [$1];", [F32], source + offset))
    code.barrier()
    (value,) = code.ptx("ld.shared.f32 $0, [$1];", [F32], tile + 252 - own)
    code.ptx("st.global.f32 [$0], $1;", [], target + offset, value + 1)
    return code.finish()


X = np.random.default_rng(0).integers(100, size=128).astype(np.float32)
REVERSED = X.reshape(2, 64)[:, ::-1].ravel() + 1
SCRATCH = jax.ShapeDtypeStruct((1024,), np.uint8)


@pytest.fixture(autouse=True)
def simulator():
    ptxsim.install()
    with jax.default_device(jax.devices("cpu")[0]):
        yield


def reverse(source=(0, 0), target=(1, 0), name="", **changes):
    kernel = toolchain.compile_kernel(reversing(), 64, (9, 0), name)
    return dataclasses.replace(launch.Launch(kernel.ptx, kernel.cubin, 2, 64, 100_000, (source, target)), **changes)


def run(launches, results=(X,), aliases=None):
    return jax.block_until_ready(jax.jit(lambda x: launch.call(launches, [x], results, aliases))(X))[0]


@pytest.mark.parametrize("changes", [{}, {"cubin": b""}])
def test_one_launch(changes):
    np.testing.assert_array_equal(run([reverse(**changes)]), REVERSED)


def test_launches_run_in_order_through_scratch():
    launches = [reverse((0, 0), (2, 512)), reverse(blocks=0), reverse((2, 512), (2, 0)), reverse((2, 0), (1, 0))]
    with ptxsim.counting() as counters:
        np.testing.assert_array_equal(run(launches, [X, SCRATCH]), REVERSED + 2)
    assert counters.launches == 3


def test_an_aliased_result_starts_as_the_operand():
    result = run([reverse((1, 256), (1, 256), blocks=1)], aliases={0: 0})
    np.testing.assert_array_equal(result, np.concatenate([X[:64], REVERSED[64:]]))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"threads": 0}, "threads must be"),
        ({"blocks": 2**31}, "blocks must be"),
        ({"shared_bytes": -1}, "shared bytes"),
        ({"pointers": ((0, 0),)}, "do not match the kernel's parameters"),
        ({"source": (-1, 0)}, "negative"),
        ({"source": (2, 0)}, "names no buffer"),
        ({"source": (0, 513)}, "outside its buffer"),
        ({"shared_bytes": 300_000}, "cuFuncSetAttribute failed"),
        ({"threads": 128}, "cuLaunchKernel failed.*launch bounds"),
        ({"ptx": ".entry kernel() { bogus.b32; }", "pointers": ()}, "cuModuleLoadData failed.*unknown instruction"),
        ({"blocks": 1}, "unwritten result: byte 256"),
        ({"source": (1, 0)}, "read of unwritten global memory"),
        ({"target": (0, 0)}, "write to an operand"),
    ],
)
def test_failures_are_xla_errors(changes, message):
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        run([reverse(**changes)])
    np.testing.assert_array_equal(run([reverse()]), REVERSED)


def assert_refused(message, attributes):
    call = jax.ffi.ffi_call(launch.TARGET, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(jax.errors.JaxRuntimeError, match=message):
        jax.jit(lambda x: call(x, **attributes))(X).block_until_ready()


def unsealed():
    attributes = launch.attributes([reverse()], 1, {})
    return {name: value for name, value in attributes.items() if name not in ("version", "checksum")}


@pytest.mark.parametrize("name", ["ptx", "cubin", "digests", "plan", "aliases"])
def test_a_damaged_attribute_is_refused(name):
    whole = unsealed()
    assert_refused("malformed launch plan", handler.sealed(whole | {name: whole[name][:-1]}))
    changed = whole[name][:-1] + b"?" if isinstance(whole[name], bytes) else whole[name] ^ 1
    assert_refused("is damaged.*Export or compile it again", handler.sealed(whole) | {name: changed})


def test_another_versions_call_is_refused(monkeypatch):
    assert_refused("by jaxfold of an earlier version.*Export or compile it again", unsealed())
    monkeypatch.setattr(handler, "VERSION", "0.0.1")
    assert_refused("by jaxfold 0.0.1, but this is jaxfold .*Export or compile it again", handler.sealed(unsealed()))


def test_a_module_is_shared_and_goes_at_the_first_load_after_its_last_executable():
    def started(name, **changes):
        function = jax.jit(lambda x: launch.call([reverse(name=name, **changes)], [x], [X])[0]).lower(X).compile()
        np.testing.assert_array_equal(function(X), REVERSED)
        return function

    with ptxsim.configured(context=7) as settings:
        before = settings.modules
        kept, twin, dropped = started("kept"), started("kept"), started("dropped")
        assert settings.modules == before + 2
        with pytest.raises(jax.errors.JaxRuntimeError, match="cuFuncSetAttribute failed"):
            started("dropped", shared_bytes=300_000)
        del twin, dropped
        jax.clear_caches()
        gc.collect()
        started("next")
        assert settings.modules == before + 2
        np.testing.assert_array_equal(kept(X), REVERSED)


def run_with_other_aliases(launches, ours, xlas):
    """As under an XLA that does not keep the aliases that it was asked for."""
    call = jax.ffi.ffi_call(launch.TARGET, jax.ShapeDtypeStruct(X.shape, X.dtype), input_output_aliases=xlas)
    return np.asarray(jax.jit(lambda x: call(x, **launch.attributes(launches, 1, ours)))(X))


def test_the_operand_is_read_even_if_xla_drops_its_alias():
    result = run_with_other_aliases([reverse((1, 256), (1, 256), blocks=1)], {0: 0}, {})
    np.testing.assert_array_equal(result, np.concatenate([X[:64], REVERSED[64:]]))


def test_no_kernel_runs_on_a_result_that_is_an_operand_by_surprise():
    with pytest.raises(jax.errors.JaxRuntimeError, match="XLA passed a result that overlaps"):
        run_with_other_aliases([reverse()], {}, {0: 0})


def test_no_kernel_runs_on_a_misaligned_buffer():
    with ptxsim.configured(alignment=4), pytest.raises(jax.errors.JaxRuntimeError, match="XLA passed a misaligned"):
        run([reverse()])


def test_a_call_runs_while_its_stream_is_being_captured():
    with ptxsim.configured(capturing=True):
        np.testing.assert_array_equal(run([reverse(name="captured")]), REVERSED)


def test_a_load_that_waits_holds_up_neither_a_launch_nor_another_gpu():
    def on_device(number, kernel):
        with jax.default_device(jax.devices("cpu")[number]):
            return run([kernel])

    loaded, slow, fresh = (reverse(name=name) for name in ("loaded", "slow", "fresh"))
    holder = jax.jit(lambda x: launch.call([loaded], [x], [X]))  # Its executable keeps the module loaded.
    jax.block_until_ready(holder(X))
    with ThreadPoolExecutor(3) as pool, ptxsim.configured(stall=1) as settings:
        waiting = pool.submit(on_device, 1, slow)
        while settings.stall != 2 and not waiting.done():
            time.sleep(0.01)
        np.testing.assert_array_equal(pool.submit(on_device, 2, loaded).result(timeout=30), REVERSED)
        with ptxsim.configured(context=2):
            for kernel in fresh, loaded:  # Each context needs a module of its own.
                np.testing.assert_array_equal(pool.submit(on_device, 3, kernel).result(timeout=30), REVERSED)
        assert not waiting.done()
    np.testing.assert_array_equal(waiting.result(), REVERSED)


def test_the_gpu_plugin_compiles_the_call():
    launches = [reverse((0, 0), (2, 0)), reverse((2, 0), (1, 0))]
    compiled = compile_for_h100(lambda x: launch.call(launches, [x], [X, SCRATCH], {0: 0})[0], X, donate_argnums=0)
    assert compiled.as_text().count(f'custom_call_target="{launch.TARGET}"') == 1
    assert compiled.memory_analysis().alias_size_in_bytes == X.nbytes


def test_the_gpu_plugin_validates_the_plan_and_the_version(monkeypatch):
    with pytest.raises(jax.errors.JaxRuntimeError, match="threads must be"):
        compile_for_h100(lambda x: launch.call([reverse(threads=0)], [x], [X]), X)
    monkeypatch.setattr(handler, "VERSION", "0.0.1")
    with pytest.raises(jax.errors.JaxRuntimeError, match="compiled by jaxfold 0"):
        compile_for_h100(lambda x: launch.call([reverse()], [x], [X]), X)
