"""Finds the GPUs that a program is lowered for, and checks that kernels can be built for them and loaded."""

from collections.abc import Sequence
from typing import NamedTuple

from jax.extend.backend import backends

from jaxfold._cuda import launch, toolchain
from jaxfold._cuda.target import Cuda
from jaxfold._errors import UnsupportedError
from jaxfold._schedule.target import Client

_OLDEST_CUDA = 12


class Imagined(NamedTuple):
    """A GPU that is its own client."""

    compute_capability: str = "9.0"
    core_count: int = 132

    def devices(self) -> Sequence["Imagined"]:
        return [self]


def target_for(client: Client | None) -> Cuda:
    """The target for the client's oldest GPU, real or from a topology. With none, it suits an H100 and runs on any.

    JAX reuses a lowering for all the devices of a client, so no single one can be assumed.
    """
    launch.handler.check()
    # A program may be lowered for CUDA by another platform's client. AMD's capabilities read like "gfx90a".
    devices = [d for d in (client.devices() if client else []) if getattr(d, "compute_capability", "")[:1].isdigit()]
    if not devices:
        toolchain.cuda_major()
        return Cuda(is_exact=False)
    capabilities = {tuple(map(int, device.compute_capability.split("."))) for device in devices}
    major, minor = min(capabilities)
    if (major, minor) < toolchain.OLDEST_CAPABILITY:
        raise UnsupportedError(
            f"CUDA kernels need compute capability 8.0, but a GPU has {major}.{minor}; "
            "if there are newer ones, name only those in CUDA_VISIBLE_DEVICES"
        )
    tools = toolchain.cuda_major()
    if client in backends().values():
        _check_driver(tools)
    # A cubin also loads on later minor versions. Past those, the driver compiles the PTX.
    known = ((major, lower) for lower in range(minor, -1, -1) if toolchain.can_assemble((major, lower)))
    capability = next(known, toolchain.OLDEST_CAPABILITY)
    return Cuda(capability, min(device.core_count for device in devices), is_exact=capabilities == {capability})


def _check_driver(tools: int) -> None:
    """A driver loads the cubins of any toolkit of its own major version, or of an earlier one."""
    major, minor = launch.driver_version()
    if major < _OLDEST_CUDA:
        found = f"this one is for CUDA {major}.{minor}" if major else "libcuda.so.1 cannot be loaded"
        raise UnsupportedError(f"CUDA kernels need an NVIDIA driver for CUDA {_OLDEST_CUDA} or later, but {found}")
    if major < tools:
        # The packages of both versions can stand side by side, and then the newer assembler is the one that loads.
        raise UnsupportedError(
            f"the NVIDIA driver is for CUDA {major}.{minor}, and cannot load what the installed CUDA {tools} compilers "
            f"make; run `pip uninstall nvidia-nvjitlink` and {toolchain.install_command(major)}, or update the driver"
        )
