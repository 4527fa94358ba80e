"""Compiles a routine to PTX with Numba-CUDA, and PTX to a cubin with nvJitLink. Neither needs a GPU.

Every use of numba-cuda, and every workaround for it, is here. It is imported at the first use, since it is optional.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import importlib.metadata
import re
import textwrap
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np
from jax.extend.backend import register_backend_cache

from jaxfold._cuda import llvm
from jaxfold._cuda.routine import Routine
from jaxfold._errors import UnsupportedError
from jaxfold._runtime import collector

if TYPE_CHECKING:
    from numba.cuda.target import CUDATargetContext

# All PTX is for the oldest GPU and for CUDA 12.0, so that any supported driver can compile it for any supported GPU.
# NVVM stamps its own version on it, which an older driver or assembler would refuse. Assembling proves the new stamp.
OLDEST_CAPABILITY = (8, 0)
HOPPER = (9, 0)  # The exception: PTX with a `wgmma` names this capability, and loads on no other.
_HEADER, _HOPPER_HEADER = ".version 8.0\n.target sm_{}{}\n".format(*OLDEST_CAPABILITY), ".version 8.0\n.target sm_90a\n"
_ENTRY = "jaxfold_kernel"
_LONGEST_NAME = 96
_TAG_DIGITS = 6
_LONGEST_CAUSE = 300  # A failed search for a library lists whole directories.
_REMEMBERED_KERNELS = 512

_import_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Binary:
    """A compiled kernel, and what the assembler says that it uses."""

    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)
    capability: tuple[int, int]  # Of the cubin.
    registers: int
    spill_bytes: int
    local_bytes: int
    serialised_by: str  # Why it waits for each `wgmma` before it starts the next, if it does.


@functools.cache
def cuda_major() -> int:
    """The major version of CUDA that cubins are made for. Raises `UnsupportedError` if a tool is missing."""
    with _tools("CUDA kernels need numba-cuda and NVIDIA's compilers"):
        _numba_cuda()
        versions()
        from cuda.bindings import nvjitlink

        return nvjitlink.version()[0]


def install_command(major: int | None = None) -> str:
    """Installs the tools for that version of CUDA, or else for the one that JAX's plugin has."""
    if major is None:
        plugins = [n for n in (12, 13) if any(importlib.metadata.distributions(name=f"jax-cuda{n}-plugin"))]
        major = max(plugins, default=13)
    return f"`pip install 'jaxfold[cuda{major}]'`"


@functools.cache
def versions() -> str:
    """Those of the tools that a compiled kernel depends on."""
    from cuda.bindings import nvjitlink
    from numba.cuda.cudadrv import nvvm

    return f"{importlib.metadata.version('numba-cuda')} {nvvm.NVVM().get_version()} {nvjitlink.version()}"


@functools.cache
def can_assemble(capability: tuple[int, int]) -> bool:
    """False for a GPU that is newer than the assembler."""
    try:
        assemble(f"{_HEADER}.address_size 64\n.visible .entry {_ENTRY}() {{ ret; }}\n", capability)
    except UnsupportedError:
        return False
    return True


@functools.lru_cache(maxsize=_REMEMBERED_KERNELS)
def compile_kernel(routine: Routine, threads: int, capability: tuple[int, int], name: str = "") -> Binary:
    """Compiles for blocks of at most `threads` threads.

    Profilers show the letters and digits of `name`, which may be any text, and a tag that tells kernels apart.
    """
    words = re.findall("[A-Za-z0-9]+", name[:_LONGEST_NAME])
    entry = "_".join(["jaxfold", *words, routine.digest[:_TAG_DIGITS]])
    binary = assemble(compile_ptx(routine, threads).replace(_ENTRY, entry), capability)
    if binary.spill_bytes and capability < HOPPER and "mma.sync" in binary.ptx:
        # For these GPUs nvJitLink 13 turns shuffles into calls, and spills around them. The driver's assembler, which
        # links nothing, does not. It gets the PTX if the cubin is another GPU's, whose figures then stand in.
        return min(binary, assemble(binary.ptx, HOPPER), key=lambda each: each.spill_bytes)
    return binary


@functools.lru_cache(maxsize=_REMEMBERED_KERNELS)
def compile_ptx(routine: Routine, threads: int) -> str:
    """PTX that depends only on the arguments and the toolchain's version."""
    cuda = _numba_cuda()
    # Numba passes each element of a tuple as a parameter of its own.
    kernel, signature = _numba_kernel(routine), (cuda.types.UniTuple(cuda.types.uint64, routine.parameters),)
    with _tools("numba-cuda could not compile it"):
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=OLDEST_CAPABILITY, launch_bounds=(threads, 1))
    return _normalise(ptx)


register_backend_cache(compile_kernel, "jaxfold cubins")
register_backend_cache(compile_ptx, "jaxfold PTX")


def assemble(ptx: str, capability: tuple[int, int]) -> Binary:
    from cuda.bindings import nvjitlink

    # A cached result would come without the assembler's report.
    options = [
        "-arch=sm_{}{}".format(*capability) + "a" * (".target sm_90a" in ptx),
        "-Xptxas=-v",
        "-verbose",
        "-no-cache",
    ]
    with _tools("the assembler could not start"):
        linker = nvjitlink.create(len(options), options)

    def read(what: str) -> bytes:
        contents = bytearray(getattr(nvjitlink, f"get_{what}_size")(linker))
        getattr(nvjitlink, f"get_{what}")(linker, contents)
        return bytes(contents)

    try:
        image = ptx.encode()
        nvjitlink.add_data(linker, nvjitlink.InputType.PTX, image, len(image), "kernel.ptx")
        nvjitlink.complete(linker)
        cubin, report = read("linked_cubin"), read("info_log").decode()
    except nvjitlink.nvJitLinkError as error:
        raise _failure("the assembler refused it", read("error_log").decode().rstrip("\0")) from error
    finally:
        nvjitlink.destroy(linker)

    def reported(what: str) -> list[int]:
        return [int(number) for number in re.findall(rf"(\d+) {what}", report)]

    return Binary(
        ptx,
        cubin,
        capability,
        registers=max(reported("registers")),
        spill_bytes=max(reported("bytes spill stores")),
        local_bytes=max(reported("(?:bytes )?stack")),
        serialised_by="".join(re.findall("instructions are serialized due to (.*?) in ", report)),
    )


def _failure(what: str, details: str) -> UnsupportedError:
    cause = textwrap.shorten(details, _LONGEST_CAUSE)
    return UnsupportedError(f"{what} ({cause}); {install_command()} installs tools that fit jax")


@contextlib.contextmanager
def _tools(what: str) -> Iterator[None]:
    """A missing or mismatched library surfaces as any of a dozen exceptions, which have no common base."""
    try:
        yield
    except UnsupportedError:
        raise
    except Exception as error:
        raise _failure(what, f"{type(error).__name__}: {error}") from error


@functools.cache
def _numba_cuda() -> ModuleType:
    with _import_lock, collector.paused(), warnings.catch_warnings():
        warnings.simplefilter("ignore", DeprecationWarning)  # About numba-cuda's own use of NumPy.
        # numba-cuda 0.30 overloads np.row_stack, which NumPy 2.5 removed, when it first loads its registries.
        missing = "row_stack" not in vars(np)
        if missing:
            vars(np)["row_stack"] = lambda arrays: np.vstack(arrays)
        try:
            import numba_cuda  # noqa: F401  Without it, the next line finds Numba's own outdated CUDA target.
            from numba import cuda

            if getattr(cuda.config, "ENABLE_CUDASIM", False):
                raise UnsupportedError("Numba's own CUDA simulator compiles nothing; unset NUMBA_ENABLE_CUDASIM")
            from numba.cuda.descriptor import cuda_target

            cuda_target.target_context.refresh()
        finally:
            if missing:
                del vars(np)["row_stack"]
    return cuda


def _numba_kernel(routine: Routine) -> Callable[[tuple[int, ...]], None]:
    """A function whose one statement is an intrinsic that expands to the routine.

    Numba's own front end takes milliseconds a statement, and widens 32-bit arithmetic to 64 bits.
    """
    from numba.cuda.extending import intrinsic

    def generate(
        context: CUDATargetContext, builder: llvm.ir.IRBuilder, signature: object, arguments: Sequence[llvm.ir.Value]
    ) -> llvm.ir.Value:
        llvm.replay(routine, builder, arguments[0])
        return context.get_dummy_value()

    def typed(typing_context: object, addresses: object) -> tuple[object, object]:
        return _numba_cuda().types.none(addresses), generate

    body: Callable[..., None] = intrinsic(typed)  # Numba supplies the typing context.

    def kernel(addresses: tuple[int, ...]) -> None:
        body(addresses)

    return kernel


def _normalise(ptx: str) -> str:
    # Numba's names hold a process-wide counter, and it declares an environment pointer that nothing reads.
    ptx = re.sub(r"(?m)^(\.common .*NumbaEnv.*|\s*//.*)\n", "", ptx)
    ptx = ptx.replace(re.findall(r"\.entry (\S+?)\(", ptx)[0], _ENTRY)
    return (_HOPPER_HEADER if "wgmma." in ptx else _HEADER) + re.sub(r"(?m)^\.(version|target) .*\n", "", ptx) + "\n"
