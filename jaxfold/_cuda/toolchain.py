"""Compiles a kernel's source to PTX with Numba-CUDA, and PTX to a cubin with nvJitLink. Neither needs a GPU.

Every use of numba-cuda, and every workaround for it, is here. It is imported at the first use, since it is optional.
`dialect` describes the source language.
"""

import ast
import contextlib
import dataclasses
import functools
import hashlib
import importlib.metadata
import re
import textwrap
import threading
import warnings
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from jax.extend.backend import register_backend_cache

from jaxfold._cuda import dialect
from jaxfold._errors import UnsupportedError

# All PTX is for the oldest GPU and for CUDA 12.0, so that any supported driver can compile it for any supported GPU.
# NVVM stamps its own version on it, which an older driver or assembler would refuse. Assembling proves the new stamp.
OLDEST_CAPABILITY = (8, 0)
_HEADER = ".version 8.0\n.target sm_{}{}\n".format(*OLDEST_CAPABILITY)
_ENTRY = "jaxfold_kernel"
_LONGEST_NAME = 96

_LIBDEVICE_TYPES = {"float32": "f32", "float64": "f64", "int16": "i16", "int32": "i32", "int64": "i64"}
_import_lock = threading.Lock()


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A compiled kernel, and what the assembler says that it uses.

    `shared_bytes` leaves out dynamic shared memory, and may count the 1024 bytes that the driver reserves.
    """

    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)
    registers: int
    spill_bytes: int
    local_bytes: int
    shared_bytes: int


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


@functools.lru_cache(maxsize=512)
def compile_kernel(source: str, threads: int, capability: tuple[int, int], name: str = "") -> Kernel:
    """Compiles one function, for blocks of at most `threads` threads.

    Profilers show the letters and digits of `name`, which may be any text, and a tag that tells kernels apart.
    """
    words = re.findall("[A-Za-z0-9]+", name[:_LONGEST_NAME])
    entry = "_".join(["jaxfold", *words, hashlib.sha256(source.encode()).hexdigest()[:6]])
    return assemble(compile_ptx(source, threads).replace(_ENTRY, entry), capability)


@functools.lru_cache(maxsize=512)
def compile_ptx(source: str, threads: int) -> str:
    """PTX that depends only on the arguments and the toolchain's version."""
    cuda = _numba_cuda()
    match ast.parse(source).body:
        case [ast.FunctionDef() as function]:
            kernel = _numba_kernel(function)
        case _:
            raise dialect.KernelSourceError("a kernel's source is one function")
    signature = (cuda.types.uint64,) * len(function.args.args)
    with _tools("numba-cuda could not compile it"):
        ptx, _ = cuda.compile_ptx(kernel, signature, cc=OLDEST_CAPABILITY, launch_bounds=(threads, 1))
    return _normalise(ptx)


register_backend_cache(compile_kernel, "jaxfold cubins")
register_backend_cache(compile_ptx, "jaxfold PTX")


def assemble(ptx: str, capability: tuple[int, int]) -> Kernel:
    from cuda.bindings import nvjitlink

    # A cached result would come without the assembler's report.
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-verbose", "-no-cache"]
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

    return Kernel(
        ptx,
        cubin,
        registers=max(reported("registers")),
        spill_bytes=max(reported("bytes spill stores")),
        local_bytes=max(reported("(?:bytes )?stack")),
        shared_bytes=max(reported("bytes smem"), default=0),
    )


def _failure(what: str, details: str) -> UnsupportedError:
    cause = textwrap.shorten(details, 300)  # A failed search for a library lists whole directories.
    return UnsupportedError(f"{what} ({cause}); {install_command()} installs tools that fit jax")


@contextlib.contextmanager
def _tools(what: str) -> Iterator[None]:
    """A missing or mismatched library surfaces as any of a dozen exceptions, which have no common base."""
    try:
        yield
    except (UnsupportedError, dialect.KernelSourceError):
        raise
    except Exception as error:
        raise _failure(what, f"{type(error).__name__}: {error}") from error


@functools.cache
def _numba_cuda() -> Any:
    with _import_lock, warnings.catch_warnings():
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


def _libdevice_signature(symbol: str) -> tuple[str, Sequence[str]]:
    from numba.cuda.libdevicefuncs import functions

    if symbol not in functions or any(parameter.is_ptr for parameter in functions[symbol][1]):
        raise dialect.KernelSourceError(f"libdevice has no function {symbol} with a single result")
    result, parameters = functions[symbol]
    return _LIBDEVICE_TYPES[str(result)], [_LIBDEVICE_TYPES[str(parameter.ty)] for parameter in parameters]


def _numba_kernel(function: ast.FunctionDef) -> Any:
    """A Python function with the same parameters, whose one statement is an intrinsic that expands to the body."""
    from numba.cuda.extending import intrinsic

    def generate(context: Any, builder: Any, signature: Any, arguments: Sequence[Any]) -> Any:
        dialect.translate(function, builder, arguments[0], _libdevice_signature)
        return context.get_dummy_value()

    def body(typing_context: Any, addresses: Any) -> Any:
        return _numba_cuda().types.none(addresses), generate

    names = "".join(f"address{position}, " for position in range(len(function.args.args)))
    namespace = {"__name__": __name__, "body": intrinsic(body)}
    exec(f"def kernel({names}): body(({names}))", namespace)
    return namespace["kernel"]


def _normalise(ptx: str) -> str:
    # Numba's names hold a process-wide counter, and it declares an environment pointer that nothing reads.
    ptx = re.sub(r"(?m)^(\.common .*NumbaEnv.*|\s*//.*)\n", "", ptx)
    ptx = ptx.replace(re.findall(r"\.entry (\S+?)\(", ptx)[0], _ENTRY)
    return _HEADER + re.sub(r"(?m)^\.(version|target) .*\n", "", ptx) + "\n"
