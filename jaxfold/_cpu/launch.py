"""Turns a kernel into one XLA custom call, served by cuda_src/cpu_launch.cc."""

import atexit
import ctypes
import json
import math
from collections.abc import Callable, Mapping, Sequence

import jax
import numpy as np

from jaxfold._cpu import loader, processor, toolchain
from jaxfold._runtime import cache, library_path
from jaxfold._runtime.handler import Handler, sealed
from jaxfold._types import Arrays, Shaped

TARGET = "jaxfold_cpu"

_INT64_MAX = 2**63 - 1
_ERROR_BYTES = 1024

# Registered at import, because an exported function reaches the handler without any call into jaxfold.
handler = Handler(library_path("cpu_launch"), TARGET, ("instantiate", "execute"), "cpu")


def call(
    key: str,
    build: Callable[[], toolchain.Image],
    operands: Arrays,
    results: Sequence[Shaped],
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """Runs a kernel on row-major buffers. `key` must determine what `build` returns; only a cache miss calls it.

    `aliases` maps an operand's position to that of the result which starts with its contents.
    """
    sizes = [math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in (*operands, *results)]

    def compile_entry() -> bytes:
        image = build()
        phases = [number for phase in image.phases for number in phase]
        numbers = [image.scratch_bytes, len(operands), len(results), *sizes, *phases]
        plan = [min(int(number), _INT64_MAX) for number in numbers]
        header = json.dumps([plan, " ".join(toolchain.needs(toolchain.host()))])
        return header.encode() + b"\n" + toolchain.object_code(image)

    whole_key = repr((TARGET, key, toolchain.host(), len(operands), sizes, sorted(aliases.items())))
    header, code = cache.cached(whole_key, compile_entry).split(b"\n", 1)
    plan, needs = json.loads(header)
    attributes = sealed({"code": code, "needs": needs.encode(), "plan": np.array(plan, np.int64)})
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return jax.ffi.ffi_call(TARGET, types, input_output_aliases=dict(aliases))(*operands, **attributes)


class _Loaded(ctypes.Structure):
    _fields_ = (
        ("run", ctypes.c_void_p),
        ("engine", ctypes.c_void_p),
        ("dispose", ctypes.c_void_p),
        ("error", ctypes.c_char * _ERROR_BYTES),
    )


@ctypes.CFUNCTYPE(None, ctypes.c_char_p, ctypes.c_void_p, ctypes.c_size_t, ctypes.c_void_p)
def _load(needs: bytes, code: int, size: int, answer: int) -> None:
    """The handler calls this when an executable is compiled or loaded, for code that no other one holds."""
    loaded = _Loaded.from_address(answer)
    try:
        if lacking := processor.lacking(needs.decode().split()):
            raise RuntimeError(
                f"it was compiled for a processor with {', '.join(lacking)}, which this one lacks. Compile or export "
                "it again on this machine, with NUMBA_CPU_NAME and NUMBA_CPU_FEATURES unset or naming what it has."
            )
        run, engine = loader.load(ctypes.string_at(code, size))
        loaded.engine, loaded.dispose = loader.hand_over(engine)
        loaded.run = run
    except Exception as error:  # It cannot be raised through XLA.
        loaded.error = str(error).encode()[: _ERROR_BYTES - 1]


handler.library.jaxfold_cpu_set_loader(_load)
# The handler has only the address, and may be called for as long as the interpreter runs.
ctypes.pythonapi.Py_IncRef(ctypes.py_object(_load))
atexit.register(handler.library.jaxfold_cpu_exit)
