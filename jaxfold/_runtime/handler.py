"""Registers a built FFI handler with XLA, and seals the calls that it serves. cuda_src/handler.h is the other side."""

import ctypes
import importlib.metadata
import zlib
from collections.abc import Mapping, Sequence
from pathlib import Path

import jax
import numpy as np
from numpy.typing import NDArray

from jaxfold._errors import UnsupportedError
from jaxfold._runtime import cache

Attribute = bytes | NDArray[np.int64]


def _version() -> str:
    try:
        release = importlib.metadata.version("jaxfold")
    except importlib.metadata.PackageNotFoundError:
        release = "unreleased"
    # Builds between two releases share a number, though their calls may differ in format.
    return f"{release} (source {cache.SOURCE[:12]})"


VERSION = _version()


def sealed(attributes: Mapping[str, Attribute]) -> dict[str, Attribute]:
    """A call's attributes, with the two by which a handler refuses another version's call and a damaged one."""
    whole, checksum = {**attributes, "version": VERSION.encode()}, 0
    for name in sorted(whole):
        checksum = zlib.crc32(name.encode() + bytes(whole[name]), checksum)
    return {**whole, "checksum": b"%d" % checksum}


class Handler:
    """The functions `<target>_<stage>` of a library. Registering them needs neither a device nor its driver."""

    def __init__(self, path: Path, target: str, stages: Sequence[str], platform: str) -> None:
        self.library = ctypes.CDLL(str(path))
        self._refusal: str | None = None
        capsules = {stage: jax.ffi.pycapsule(getattr(self.library, f"{target}_{stage}")) for stage in stages}
        try:
            # XLA refuses a handler whose headers are over a year old. The CPU says so at once, while a GPU's plugin
            # would fail later, as it starts, and take the GPU away from the whole process.
            # The instantiate stage takes no part, as it ties itself to the first XLA that calls it.
            jax.ffi.register_ffi_target(f"{target}_trial", capsules["execute"], platform="cpu")
        except jax.errors.JaxRuntimeError as error:
            self._refusal = str(error)
        else:
            self.library.jaxfold_set_version(VERSION.encode())
            jax.ffi.register_ffi_target(target, capsules, platform=platform)

    def check(self) -> None:
        if self._refusal is not None:
            raise UnsupportedError(
                f"jax {jax.__version__} refuses this build of jaxfold ({self._refusal}); "
                "upgrade jaxfold, or install an older jax"
            )
