"""Registers a built FFI handler with XLA."""

import ctypes
from collections.abc import Sequence
from pathlib import Path

import jax

from jaxfold._errors import UnsupportedError


class Handler:
    """The functions `<target>_<stage>` of a library. Registering them needs neither a device nor its driver."""

    def __init__(self, path: Path, target: str, stages: Sequence[str], platform: str) -> None:
        self.library = ctypes.CDLL(str(path))
        self._refusal: str | None = None
        capsules = {stage: jax.ffi.pycapsule(getattr(self.library, f"{target}_{stage}")) for stage in stages}
        try:
            # XLA refuses a handler whose headers are over a year old. The CPU says so at once, while a GPU's plugin
            # would fail later, as it starts, and take the GPU away from the whole process.
            jax.ffi.register_ffi_target(f"{target}_trial", capsules, platform="cpu")
        except jax.errors.JaxRuntimeError as error:
            self._refusal = str(error)
        else:
            jax.ffi.register_ffi_target(target, capsules, platform=platform)

    def check(self) -> None:
        if self._refusal is not None:
            raise UnsupportedError(
                f"jax {jax.__version__} refuses this build of jaxfold ({self._refusal}); "
                "upgrade jaxfold, or install an older jax"
            )
