"""Turns a list of kernel launches into one XLA custom call, served by cuda_src/cuda_launch.cc."""

import ctypes
import dataclasses
import hashlib
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import numpy as np

from jaxfold._runtime import library_path

TARGET = "jaxfold_cuda"
STAGES = ("instantiate", "initialize", "execute")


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


def _register() -> None:
    """Registers the handler for the CUDA platform. This needs neither a GPU nor a driver."""
    library = ctypes.CDLL(str(library_path("cuda_launch")))
    stages = {stage: jax.ffi.pycapsule(getattr(library, f"{TARGET}_{stage}")) for stage in STAGES}
    jax.ffi.register_ffi_target(TARGET, stages, platform="CUDA")


def attributes(launches: Sequence[Launch]) -> dict[str, Any]:
    """The custom call's attributes, in the format that the handler documents."""
    images = [launch.ptx.encode() for launch in launches]
    plan: list[int] = []
    for launch, ptx in zip(launches, images):
        plan += [len(ptx), len(launch.cubin), launch.blocks, launch.threads, launch.shared_bytes, len(launch.pointers)]
        for pointer in launch.pointers:
            plan += pointer
    return {
        "ptx": b"".join(images),
        "cubin": b"".join(launch.cubin for launch in launches),
        "digests": "".join(hashlib.sha256(ptx + launch.cubin).hexdigest() for launch, ptx in zip(launches, images)),
        "plan": np.array(plan, np.int64),
    }


def call(
    launches: Sequence[Launch],
    operands: Sequence[Any],
    results: Sequence[Any],
    aliases: Mapping[int, int] | None = None,
) -> Sequence[jax.Array]:
    """Runs the launches in order on row-major buffers.

    `results` have a shape and a dtype; scratch memory is a last `uint8` result. `aliases` maps an operand's position
    to that of the result which starts with its contents.
    """
    types = [jax.ShapeDtypeStruct(result.shape, result.dtype) for result in results]
    run = jax.ffi.ffi_call(TARGET, types, input_output_aliases=dict(aliases or {}))
    return run(*operands, **attributes(launches))


# An exported function reaches the handler without any call into jaxfold.
_register()
