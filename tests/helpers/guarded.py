"""Runs CPU kernels on buffers that end, and then begin, at an inaccessible page. A stray access kills the process."""

import ctypes
import math
import mmap

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._cpu import launch, loader, toolchain

GUARD_BYTES = 1 << 36  # Farther than any 32-bit index reaches.

libc = ctypes.CDLL(None)
libc.mprotect.argtypes = [ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int]
Kernel = ctypes.CFUNCTYPE(None, ctypes.c_void_p, ctypes.c_void_p, *[ctypes.c_int64] * 3)

runs = []


class Buffer:
    def __init__(self, size, at_end, contents=None, writable=True):
        pages = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.memory = mmap.mmap(-1, pages + 2 * GUARD_BYTES, flags=mmap.MAP_PRIVATE, prot=mmap.PROT_READ)
        start = np.frombuffer(self.memory, np.uint8).ctypes.data + GUARD_BYTES
        assert libc.mprotect(start - GUARD_BYTES, pages + 2 * GUARD_BYTES, 0) == 0
        assert libc.mprotect(start, pages, mmap.PROT_READ | mmap.PROT_WRITE) == 0
        self.size, self.address = size, start + (pages - size) * at_end
        ctypes.memset(start, 0xA5 if at_end else 0x7F, pages)
        if contents is not None:
            ctypes.memmove(self.address, np.asarray(contents).tobytes(), size)
        assert writable or libc.mprotect(start, pages, mmap.PROT_READ) == 0


def call(key, build, operands, results, aliases):
    """Stands in for `launch.call`."""
    image = build()
    address, engine = loader.load(toolchain.object_code(image))
    engine.detach()  # Executables may run the code for as long as they live.
    kernel = Kernel(address)
    # Arrays travel as bytes: the callback may run on a thread without `enable_x64`, which would narrow them.
    types = [jax.ShapeDtypeStruct((math.prod(kind.shape) * kind.dtype.itemsize,), np.uint8) for kind in results]

    def run(arrays, at_end):
        inputs = [Buffer(array.nbytes, at_end, array, n in aliases) for n, array in enumerate(arrays)]
        outputs = [Buffer(kind.size, at_end) for kind in types]
        for operand, result in aliases.items():
            outputs[result] = inputs[operand]
        scratch = Buffer(-(-image.scratch_bytes // 64) * 64, at_end)
        pointers = (ctypes.c_void_p * len(inputs + outputs))(*(buffer.address for buffer in inputs + outputs))
        for phase, (tasks, _) in enumerate(image.phases):
            for task in range(tasks)[:: 1 if at_end else -1]:
                kernel(pointers, scratch.address, phase, task, task + 1)
        return [np.frombuffer(ctypes.string_at(buffer.address, buffer.size), np.uint8) for buffer in outputs]

    def run_both_ways(*arrays):
        runs.append(key)
        run(arrays, at_end=False)
        return run(arrays, at_end=True)

    outputs = jax.pure_callback(run_both_ways, types, *(jnp.ravel(array).view(np.uint8) for array in operands))
    return [data.view(kind.dtype).reshape(kind.shape) for data, kind in zip(outputs, results)]


def install():
    launch.call = call


def pytest_configure():
    """With `pytest -p guarded`, every kernel runs this way."""
    install()


def pytest_terminal_summary(terminalreporter):
    terminalreporter.write_line(f"{len(runs)} kernel runs between guard pages")
