"""Runs PTX on the CPU, and checks it.

After `install()`, jaxfold's CUDA custom call works on the CPU platform: the real handler talks to a stand-in driver,
which interprets the PTX. `run` starts a kernel without JAX. These are faults:

- an out-of-bounds or misaligned access, or a write to an operand;
- a read of unwritten memory, or a result left unwritten (a last, one-dimensional uint8 result is taken for scratch);
- a shared-memory race, lanes of one warp included, or an access before the wait for an asynchronous copy;
- a `wgmma` without its fences, or a write to its registers or its factors before the wait; its sums are NaN until then;
- a barrier or warp instruction that some of its threads do not reach;
- an unknown instruction.

Blocks run one at a time, so a race on global memory shows only as a result that depends on `order`. Approximate
instructions are computed accurately. The C++ is built once, and cached in $PTXSIM_CACHE or ~/.cache/ptxsim.
"""

import contextlib
import ctypes
import fcntl
import functools
import hashlib
import os
import shutil
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import jax
import numpy as np

from jaxfold._cuda import devices, launch
from jaxfold._pipeline import decide
from jaxfold._runtime import library_path
from jaxfold._runtime.handler import VERSION

ORDERS = ("forward", "reverse", "shuffled")

_SOURCES = Path(__file__).parent
_COMPILER = os.environ.get("CXX", "c++")
_FLAGS = ["-std=c++17", "-O2", "-march=native", "-fPIC", "-ffp-contract=off", "-frounding-math", "-fno-math-errno"]


class Fault(Exception):
    """A kernel that `run` started went wrong. Under JAX, the same message comes as a `JaxRuntimeError`."""


class Counters(ctypes.Structure):
    """Totals over launches. An atomic counts as both a load and a store of its bytes."""

    _fields_ = tuple(
        (name, ctypes.c_uint64)
        for name in (
            "launches",
            "thread_instructions",
            "global_load_bytes",
            "global_store_bytes",
            "sectors",  # The 32-byte sectors of global memory in each warp's request.
            "unique_sectors",  # The distinct sectors that each launch loads, plus those that it stores.
            "local_bytes",
            "shared_requests",
            "bank_conflicts",  # The extra passes that shared-memory requests need.
            "atomics",  # For each thread.
            "mma_products",  # The multiplications that tensor cores did.
            "wgmma_products",  # Those of them that `wgmma` asked for.
        )
    )

    @property
    def global_bytes(self):
        return self.global_load_bytes + self.global_store_bytes

    def __repr__(self):
        return "Counters({})".format(", ".join(f"{name}={getattr(self, name)}" for name, _ in self._fields_))


class Settings(ctypes.Structure):
    """How the stand-in driver, and XLA around it, behave."""

    _fields_ = tuple(
        (name, ctypes.c_int)
        for name in (
            "driver_version",  # As the driver gives it, such as 12080.
            "alignment",  # Buffers are aligned to this and to no more. The default is the least that XLA allows.
            "context",  # That of the calls which start now: a positive number for each GPU.
            "capturing",  # Whether calls execute while their stream is being captured.
            "modules",  # How many are loaded.
            "stall",  # With 1, the next load of a module makes it 2, and waits until it changes again.
            "capability",  # The GPU's: 80, 86 or 90.
        )
    )


class _BufferView(ctypes.Structure):
    _fields_ = (
        ("data", ctypes.c_void_p),
        ("size", ctypes.c_uint64),
        ("writable", ctypes.c_bool),
        ("initialised", ctypes.c_bool),
    )


@functools.cache
def install():
    """Registers jaxfold's CUDA handler on the CPU platform, behind the simulator, and returns its library."""
    simulator = _library()
    # A private copy of the handler leaves the original free to drive a real GPU.
    with tempfile.TemporaryDirectory() as directory:
        handler = ctypes.CDLL(shutil.copy(library_path("cuda_launch"), directory))
    driver = ctypes.create_string_buffer(os.fsencode(simulator._name))
    ctypes.c_void_p.in_dll(handler, "jaxfold_cuda_driver").value = ctypes.addressof(driver)
    install.driver = driver  # The handler keeps only the address.
    for stage in "initialize", "execute":
        address = ctypes.cast(getattr(handler, f"{launch.TARGET}_{stage}"), ctypes.c_void_p)
        ctypes.c_void_p.in_dll(simulator, f"ptxsim_handler_{stage}").value = address.value
    handler.jaxfold_set_version(VERSION.encode())
    stages = {"instantiate": handler.jaxfold_cuda_instantiate, "execute": simulator.ptxsim_execute}
    jax.ffi.register_ffi_target(launch.TARGET, {name: jax.ffi.pycapsule(f) for name, f in stages.items()}, "cpu")
    return handler


def replace_cpu_kernels():
    """Makes every jaxfold call on the CPU platform a simulated CUDA kernel."""
    install()
    decide.TARGETS["cpu"] = lambda client: decide.TARGETS["cuda"](client and gpu())


def gpu():
    """The one that is simulated now."""
    return devices.Imagined(str(_library().ptxsim_settings().contents.capability / 10))


def run(ptx, *arguments, blocks=1, threads=32, shared_bytes=0):
    """Runs a module's one entry. NumPy arrays are passed by address and changed in place, NumPy scalars by value."""
    arrays = [np.asarray(argument) for argument in arguments]
    assert all(array.flags.c_contiguous for array in arrays)
    views = [
        _BufferView(array.ctypes.data, array.nbytes, isinstance(argument, np.ndarray), True)
        for argument, array in zip(arguments, arrays)
    ]
    grid, block = ((ctypes.c_uint * 3)(*(*np.atleast_1d(extent), 1, 1)[:3]) for extent in (blocks, threads))
    size = ctypes.c_size_t
    fault = _library().ptxsim_run(
        ptx.encode(), grid, block, size(shared_bytes), (_BufferView * len(views))(*views), size(len(views))
    )
    if fault:
        raise Fault(fault.decode())


@contextlib.contextmanager
def order(name):
    """Runs blocks, warps and lanes in one of ORDERS. Wait for JAX's results before leaving."""
    previous = _library().ptxsim_exchange_order(ORDERS.index(name))
    try:
        yield
    finally:
        _library().ptxsim_exchange_order(previous)


@contextlib.contextmanager
def configured(**changes):
    """Changes some Settings, and yields them all. Wait for JAX's results before leaving."""
    settings = _library().ptxsim_settings().contents
    before = {name: getattr(settings, name) for name in changes}
    try:
        for name, value in changes.items():
            setattr(settings, name, value)
        yield settings
    finally:
        for name, value in before.items():
            setattr(settings, name, value)


@contextlib.contextmanager
def counting():
    """Yields Counters, which on leaving hold what ran inside. Wait for JAX's results before leaving."""
    before, counters = Counters(), Counters()
    _library().ptxsim_read_counters(ctypes.byref(before))
    yield counters
    _library().ptxsim_read_counters(ctypes.byref(counters))
    for name, _ in Counters._fields_:
        setattr(counters, name, getattr(counters, name) - getattr(before, name))


@functools.cache
def _library():
    cache = Path(os.environ.get("PTXSIM_CACHE") or Path.home() / ".cache" / "ptxsim")
    cache.mkdir(parents=True, exist_ok=True)

    def build(command, contents, suffix):
        target = cache / (hashlib.sha256(contents).hexdigest()[:24] + suffix)
        if not target.exists():
            subprocess.run([_COMPILER, *command, "-o", target.with_suffix(".part")], check=True)
            target.with_suffix(".part").rename(target)
        return target

    def compile_source(source):
        command = [*_FLAGS, "-isystem", jax.ffi.include_dir(), source]
        # With its macros, the preprocessed text also identifies the compiler and the processor.
        text = subprocess.run([_COMPILER, *command, "-E", "-P", "-dD"], check=True, capture_output=True).stdout
        return build([*command, "-c"], text + repr(_FLAGS).encode(), ".o")

    with open(cache / "lock", "w") as lock, ThreadPoolExecutor(os.cpu_count()) as pool:
        fcntl.flock(lock, fcntl.LOCK_EX)
        objects = list(pool.map(compile_source, sorted(_SOURCES.glob("*.cc"))))
        # -Bsymbolic keeps the stand-in's functions apart from a real driver's.
        path = build(["-shared", "-pthread", "-Wl,-Bsymbolic", *objects], repr(objects).encode(), ".so")
    library = ctypes.CDLL(str(path))
    library.ptxsim_run.restype = ctypes.c_char_p
    library.ptxsim_settings.restype = ctypes.POINTER(Settings)
    return library
