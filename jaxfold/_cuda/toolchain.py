"""Compiles a kernel's source to PTX with Numba-CUDA, and PTX to a cubin with nvJitLink. Neither needs a GPU.

Every use of numba-cuda, and every workaround for it, is here. It is imported at the first use, since it is optional.
`dialect` describes the source language.
"""

import ast
import dataclasses
import functools
import importlib.metadata
import re
import threading
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from jaxfold._cuda import dialect

# NVVM stamps its own version on PTX, and a driver refuses a stamp newer than itself. This is CUDA 13.0's.
_NEWEST_PTX = (9, 0)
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
def is_available() -> bool:
    """Whether numba-cuda, NVVM and nvJitLink are all installed."""
    try:
        _numba_cuda()
        from cuda.bindings import nvjitlink
        from numba.cuda.cudadrv import nvvm

        nvjitlink.version()
        return bool(nvvm.is_available())
    except (ImportError, OSError, RuntimeError):
        return False


@functools.cache
def versions() -> str:
    """Those of the tools that a compiled kernel depends on."""
    from cuda.bindings import nvjitlink
    from numba.cuda.cudadrv import nvvm

    return f"{importlib.metadata.version('numba-cuda')} {nvvm.NVVM().get_version()} {nvjitlink.version()}"


@functools.lru_cache(maxsize=512)
def compile_kernel(source: str, threads: int, capability: tuple[int, int], min_blocks: int = 1) -> Kernel:
    """Compiles one function, for blocks of at most `threads` threads of which `min_blocks` share a multiprocessor."""
    return assemble(compile_ptx(source, threads, capability, min_blocks), capability)


def compile_ptx(source: str, threads: int, capability: tuple[int, int], min_blocks: int = 1) -> str:
    """PTX that depends only on the arguments and the toolchain's version. Its entry is named `kernel`."""
    cuda = _numba_cuda()
    match ast.parse(source).body:
        case [ast.FunctionDef() as function]:
            kernel = _numba_kernel(function)
        case _:
            raise dialect.KernelSourceError("a kernel's source is one function")
    signature = (cuda.types.uint64,) * len(function.args.args)
    ptx, _ = cuda.compile_ptx(kernel, signature, cc=capability, launch_bounds=(threads, min_blocks))
    return _normalise(ptx)


def assemble(ptx: str, capability: tuple[int, int]) -> Kernel:
    from cuda.bindings import nvjitlink

    # A cached result would come without the assembler's report.
    options = ["-arch=sm_{}{}".format(*capability), "-Xptxas=-v", "-verbose", "-no-cache"]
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
        raise RuntimeError("The assembler refused a kernel:\n" + read("error_log").decode().rstrip("\0")) from error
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
        addresses = [builder.extract_value(arguments[0], position) for position in range(len(function.args.args))]
        dialect.translate(function, builder, addresses, _libdevice_signature)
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
    ptx = ptx.replace(re.findall(r"\.entry (\S+?)\(", ptx)[0], "kernel")
    major, minor = re.findall(r"\.version (\d+)\.(\d+)", ptx)[0]
    version = min((int(major), int(minor)), _NEWEST_PTX)
    return ptx.replace(f".version {major}.{minor}", ".version {}.{}".format(*version), 1) + "\n"
