"""Turns a kernel into one XLA custom call, served by cuda_src/cpu_launch.cc."""

import atexit
import ctypes
import json
import math
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfold._cpu import toolchain
from jaxfold._runtime import cache, library_path
from jaxfold._runtime.handler import Handler

TARGET = "jaxfold_cpu"

_INT64_MAX = 2**63 - 1

# Registered at import, because an exported function reaches the handler without any call into jaxfold.
handler = Handler(library_path("cpu_launch"), TARGET, ("instantiate", "execute"), "cpu")
_lock = threading.Lock()
_loaded: set[str] = set()


def call(
    key: str,
    build: Callable[[], toolchain.Image],
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: Mapping[int, int],
) -> Sequence[jax.Array]:
    """Runs a kernel on row-major buffers. `key` must determine what `build` returns; only a cache miss calls it.

    `results` have a shape and a dtype. `aliases` maps an operand's position to that of the result which starts with
    its contents.
    """
    sizes = [math.prod(array.shape) * np.dtype(array.dtype).itemsize for array in (*operands, *results)]
    name = cache.digest(repr((key, toolchain.host(), len(operands), sizes, sorted(aliases.items()))))

    def compile_entry() -> bytes:
        image = build()
        phases = [number for phase in image.phases for number in phase]
        plan = [image.scratch_bytes, len(operands), len(results), len(image.phases), *sizes, *phases]
        header = json.dumps([min(int(number), _INT64_MAX) for number in plan])
        return header.encode() + b"\n" + toolchain.object_code(image)

    if name not in _loaded:
        _load(name, cache.cached(_cache_key(name), compile_entry))
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    return jax.ffi.ffi_call(TARGET, types, input_output_aliases=dict(aliases))(*operands, kernel=name)


def _cache_key(name: str) -> str:
    # An exported call may name a kernel that another CPU put in a shared directory.
    return f"{TARGET} {toolchain.host()} {name}"


def _load(name: str, entry: bytes) -> None:
    header, code = entry.split(b"\n", 1)
    plan = json.loads(header)
    with _lock:
        if name not in _loaded:
            address = ctypes.c_void_p(toolchain.load(code))
            handler.library.jaxfold_cpu_register(name.encode(), address, (ctypes.c_int64 * len(plan))(*plan))
            _loaded.add(name)


@ctypes.CFUNCTYPE(None, ctypes.c_char_p)
def _resolve(encoded: bytes) -> None:
    """Loads a kernel that was lowered in another process. If it stays unknown, the handler reports that."""
    name = encoded.decode(errors="replace")
    if (entry := cache.lookup(_cache_key(name))) is not None:
        _load(name, entry)


handler.library.jaxfold_cpu_set_resolver(_resolve)
atexit.register(handler.library.jaxfold_cpu_set_resolver, None)
