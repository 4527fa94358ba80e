"""Which GPUs the code is for, and what happens where it cannot be built or loaded."""

import functools
import importlib.metadata
import re
import subprocess
import sys
import types

import jax
import processes
import ptxsim
import pytest
from deviceless import gpu, lower_for
from oracles import KERNEL, assert_close, normal, wide

import jaxfold as jf
from jaxfold._cuda import devices, launch, toolchain
from jaxfold._cuda.target import Cuda
from jaxfold._pipeline import decide
from jaxfold._runtime import cache
from jaxfold._runtime.handler import Handler

pytestmark = pytest.mark.simulated
X = normal(0, (7, 13))


def total(x, **options):
    return jf.reduce(jf.reducers.sum, x, **options)


@pytest.fixture
def launches(monkeypatch):
    """Those of the calls that are lowered."""
    found, call = [], launch.call
    monkeypatch.setattr(launch, "call", lambda launches, *rest: found.extend(launches) or call(launches, *rest))
    return found


@pytest.fixture
def machine(monkeypatch):
    """Pretends that the simulator is a local client with GPUs of these capabilities, behind the stand-in driver."""

    def attach(*capabilities):
        gpus = [
            types.SimpleNamespace(compute_capability=name, core_count=84 + n) for n, name in enumerate(capabilities)
        ]
        client = types.SimpleNamespace(devices=lambda: gpus)
        monkeypatch.setattr(launch.handler, "library", ptxsim.install())
        monkeypatch.setattr(devices, "backends", lambda: {"cuda": client})
        monkeypatch.setitem(decide.TARGETS, "cpu", lambda _: devices.target_for(client))
        return client

    return attach


@pytest.fixture
def fresh_tools(monkeypatch):
    """Nothing that an earlier test found or compiled is remembered."""
    monkeypatch.setattr(cache, "lookup", lambda key: None)
    for name in "cuda_major", "versions", "compile_kernel", "compile_ptx":
        monkeypatch.setattr(toolchain, name, getattr(toolchain, name).__wrapped__)


def assert_falls_back(cure):
    with pytest.warns(jf.FallbackWarning, match=cure) as warned:
        assert_close(jax.jit(lambda x: total(x))(X), wide(X).sum(0))
    assert len(warned) == 1
    with pytest.raises(jf.UnsupportedError, match=cure):
        jax.jit(functools.partial(total, **KERNEL))(X)


def assert_runs():
    assert_close(jax.jit(functools.partial(total, **KERNEL))(X), wide(X).sum(0))


def assembled_for(kernel):
    """The capability is a byte of the ELF header's flags, which moved with version 8 of NVIDIA's format."""
    return kernel.cubin[48 + (kernel.cubin[8] >= 8)]


def assert_loads_anywhere(kernel):
    assert re.findall(r"(?m)^\.(?:version|target) (.*)", kernel.ptx) == ["8.0", "sm_80"]


# The code


@pytest.mark.parametrize(("major", "minor"), [(8, 0), (8, 9), (9, 0), (12, 0)])
def test_a_topology_gets_code_for_its_gpu(launches, major, minor):
    lower_for(gpu(major, minor), functools.partial(total, **KERNEL), X)
    assert [assembled_for(kernel) for kernel in launches] == [10 * major + minor]
    assert_loads_anywhere(launches[0])


def test_a_topology_needs_no_driver_and_gives_its_size():
    assert devices.target_for(gpu(8, 0, cores=108).client) == Cuda((8, 0), 108)


def test_an_export_loads_on_any_gpu(launches):
    allowed = [jax.export.DisabledSafetyCheck.custom_call(launch.TARGET)]
    function = jax.jit(functools.partial(total, **KERNEL))
    exported = jax.export.export(function, platforms=["cuda", "cpu"], disabled_checks=allowed)(X)
    assert len(launches) == 2
    assert_loads_anywhere(launches[0])
    assert_close(jax.export.deserialize(exported.serialize()).call(X), wide(X).sum(0))


def test_a_mixed_host_gets_the_oldest_gpus_cubin(machine):
    assert devices.target_for(machine("9.0", "8.6", "10.0")) == Cuda((8, 6), 84, is_exact=False)


@pytest.mark.parametrize(
    ("capabilities", "shared_kilobytes"),
    [(["9.0"], 227), (["9.0", "10.0"], 99), (["8.0"], 163), (["8.6"], 99), (["12.0"], 99), ([], 99)],
)
def test_wgmma_and_more_shared_memory_only_where_every_gpu_has_them(
    machine, launches, default_precision, capabilities, shared_kilobytes
):
    machine(*capabilities)
    x = jax.ShapeDtypeStruct((4, 1024, 8, 128), jax.numpy.bfloat16)
    jax.jit(lambda x: jf.nn.dot_product_attention(x, x, x, **KERNEL)).lower(x)
    (kernel,) = launches
    assert kernel.shared_bytes <= shared_kilobytes << 10
    if capabilities == ["9.0"]:
        assert "wgmma" in kernel.ptx and ".target sm_90a" in kernel.ptx
    else:
        assert "mma.sync" in kernel.ptx
        assert_loads_anywhere(kernel)


@pytest.mark.parametrize(("capability", "majors"), [("10.7", {10}), ("10.9", {10}), ("19.0", {8})])
def test_a_gpu_that_is_newer_than_the_tools(machine, launches, capability, majors):
    machine(capability)
    assert_runs()
    assert {assembled_for(kernel) // 10 for kernel in launches} == majors
    assert_loads_anywhere(launches[0])


def test_an_assembler_that_is_older_than_nvvm(monkeypatch, fresh_tools):
    cuda = toolchain._numba_cuda()
    real = cuda.compile_ptx
    newer = lambda *arguments, **options: (
        re.sub(r"\.version \S+", ".version 19.9", real(*arguments, **options)[0]),
        None,
    )
    monkeypatch.setattr(cuda, "compile_ptx", newer)
    assert_runs()


# Fallbacks


def test_an_old_gpu(machine):
    machine("9.0", "7.5")
    assert_falls_back(r"compute capability 8\.0, but a GPU has 7\.5.*CUDA_VISIBLE_DEVICES")


@pytest.mark.parametrize(
    ("version", "cure"),
    [
        (12080, r"driver is for CUDA 12\.8.*CUDA 13 compilers.*uninstall nvidia-nvjitlink.*'jaxfold\[cuda12\]'"),
        (11080, r"driver for CUDA 12 or later, but this one is for CUDA 11\.8"),
        (0, "libcuda.so.1 cannot be loaded"),
    ],
)
def test_a_driver_that_is_older_than_the_tools(machine, monkeypatch, version, cure):
    machine("9.0")
    monkeypatch.setattr(toolchain, "cuda_major", lambda: 13)
    with ptxsim.configured(driver_version=version):
        assert_falls_back(cure)


def test_the_first_driver_of_the_tools_version_is_enough(machine):
    machine("9.0")
    with ptxsim.configured(driver_version=1000 * toolchain.cuda_major()):
        assert_runs()


@pytest.mark.parametrize(("plugin", "extra"), [("jax-cuda12-plugin", 12), ("jax-cuda13-plugin", 13), (None, 13)])
def test_without_the_extra_the_cure_matches_jaxs_plugin(monkeypatch, fresh_tools, plugin, extra):
    monkeypatch.setitem(sys.modules, "numba_cuda", None)
    monkeypatch.setattr(toolchain, "_numba_cuda", toolchain._numba_cuda.__wrapped__)
    monkeypatch.setattr(importlib.metadata, "distributions", lambda name: [name] * (name == plugin))
    assert_falls_back(rf"need numba-cuda.*pip install 'jaxfold\[cuda{extra}\]'")


@pytest.mark.parametrize(
    ("library", "function"),
    [
        ("cuda.bindings.nvjitlink", "version"),
        ("cuda.bindings.nvjitlink", "create"),
        ("numba.cuda.cudadrv.nvvm", "NVVM"),
        ("numba.cuda.cudadrv.nvvm", "compile_ir"),
        ("numba.cuda.cudadrv.nvrtc", "get_supported_ccs"),
    ],
)
def test_a_library_that_fails(monkeypatch, fresh_tools, library, function):
    def missing(*arguments, **options):
        raise OSError("no such library")

    toolchain.cuda_major()
    monkeypatch.setattr(importlib.import_module(library), function, missing)
    assert_falls_back(r"no such library.*pip install 'jaxfold\[cuda1[23]\]'")


def test_a_kernel_that_the_assembler_refuses(monkeypatch, fresh_tools):
    monkeypatch.setattr(toolchain, "_HEADER", ".version 19.9\n.target sm_80\n")
    assert_falls_back(r"assembler refused.*19\.9.*pip install")


def fall_back_under_numbas_simulator():
    ptxsim.replace_cpu_kernels()
    assert_falls_back("^(?!.*pip install).*unset NUMBA_ENABLE_CUDASIM")


def test_numbas_own_simulator_is_named_as_the_cause():
    processes.call(fall_back_under_numbas_simulator, NUMBA_ENABLE_CUDASIM=1)


OLD_HANDLER = """
#include "xla/ffi/api/c_api.h"
extern "C" XLA_FFI_Error* old_execute(XLA_FFI_CallFrame* frame) {
  auto& version = reinterpret_cast<XLA_FFI_Metadata_Extension*>(frame->extension_start)->metadata->api_version;
  version.major_version = version.minor_version = 0;
  return nullptr;
}
"""


def test_a_handler_whose_headers_xla_no_longer_supports(monkeypatch, tmp_path):
    command = ["c++", "-shared", "-fPIC", "-isystem", jax.ffi.include_dir(), "-xc++", "-", "-o", tmp_path / "old.so"]
    subprocess.run(command, input=OLD_HANDLER, text=True, check=True)
    monkeypatch.setattr(launch, "handler", Handler(tmp_path / "old.so", "old", ["execute"], "CUDA"))
    assert_falls_back("refuses this build of jaxfold.*API version.*upgrade jaxfold")
