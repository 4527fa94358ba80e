"""Turns a list of kernel launches into one XLA custom call, served by cuda_src/cuda_launch.cc."""

import dataclasses
import hashlib
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax import lax

from jaxfold._runtime import library_path
from jaxfold._runtime.handler import Attribute, Handler, sealed
from jaxfold._types import Arrays, Shaped

TARGET = "jaxfold_cuda"

# Registered at import, because an exported function reaches the handler without any call into jaxfold.
handler = Handler(library_path("cuda_launch"), TARGET, ("instantiate", "initialize", "execute"), "CUDA")


@dataclasses.dataclass(frozen=True)
class Launch:
    """One kernel on a one-dimensional grid. With no blocks, it is skipped.

    `pointers` are the kernel's arguments, each a buffer and a byte offset into it. Buffers are numbered through the
    call's operands and then its results.
    """

    ptx: str = dataclasses.field(repr=False)
    cubin: bytes = dataclasses.field(repr=False)
    blocks: int
    threads: int
    shared_bytes: int
    pointers: tuple[tuple[int, int], ...]


def driver_version() -> tuple[int, int]:
    """The newest CUDA that this machine's driver supports; (0, 0) if it has none."""
    major, rest = divmod(handler.library.jaxfold_cuda_driver_version(), 1000)
    return major, rest // 10


def attributes(launches: Sequence[Launch], result_count: int, aliases: Mapping[int, int]) -> dict[str, Attribute]:
    """The custom call's attributes, in the format that the handler documents."""
    images = [launch.ptx.encode() for launch in launches]
    plan: list[int] = []
    for launch, ptx in zip(launches, images):
        plan += [len(ptx), len(launch.cubin), launch.blocks, launch.threads, launch.shared_bytes, len(launch.pointers)]
        for pointer in launch.pointers:
            plan += pointer
    sources = {result: operand for operand, result in aliases.items()}
    digests = (hashlib.sha256(ptx + launch.cubin).hexdigest() for launch, ptx in zip(launches, images))
    return sealed(
        {
            "ptx": b"".join(images),
            "cubin": b"".join(launch.cubin for launch in launches),
            "digests": "".join(digests).encode(),
            "plan": np.array(plan, np.int64),
            "aliases": np.array([sources.get(result, -1) for result in range(result_count)], np.int64),
        }
    )


def call(
    launches: Sequence[Launch],
    operands: Arrays,
    results: Sequence[Shaped],
    aliases: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Runs the launches in order on row-major buffers.

    `results` have a shape and a dtype; scratch memory is a last `uint8` result. `aliases` maps an operand's position
    to that of the result which starts with its contents.
    """
    types, aliases = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results], dict(aliases or {})
    run = jax.ffi.ffi_call(TARGET, types, input_output_aliases=aliases)
    return _whole(run(*_whole(operands), **attributes(launches, len(results), aliases)))


def _whole(arrays: Sequence[jax.Array]) -> list[jax.Array]:
    """Keeps XLA's dynamic-slice fusion from replacing the arrays by windows of the buffers around the call.

    A window may be misaligned, may be both an operand and a result, and loses its alias. Each array has a barrier of
    its own, since that pass can look through the barrier of a tuple. A barrier copies nothing.
    """
    return [lax.optimization_barrier(array) for array in arrays]
