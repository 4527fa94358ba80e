"""From object code to an address. Each kernel has an MCJIT engine of its own, so that it can be unloaded."""

import contextlib
import ctypes
import functools
from pathlib import Path

import llvmlite.binding as llvm
from llvmlite.utils import get_library_name

from jaxfold._cpu.symbols import imports

ENTRY = "jaxfold_kernel"

# The engine reserves one block for a kernel, which keeps it within reach of short addresses. It leaves out the table of
# the functions that the kernel calls, so each kernel has a writable byte, on whose page that table fits.
PADDING = "@jaxfold_padding = global i8 0"


@functools.cache
def _target() -> llvm.Target:
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    # LLVM turns some operations into calls to these libraries, which Python may not have made visible.
    for library in ("libm.so.6", "libgcc_s.so.1"):
        with contextlib.suppress(RuntimeError):
            llvm.load_library_permanently(library)
    return llvm.Target.from_triple(llvm.get_process_triple())


def load(code: bytes) -> tuple[int, llvm.ExecutionEngine]:
    """The address of the kernel in `code`, and the engine that it lasts as long as."""
    machine, module = _target().create_target_machine(), llvm.parse_assembly("", llvm.create_context())
    engine = llvm.create_mcjit_compiler(module, machine, use_lmm=True)
    engine.remove_module(module)  # The engine then shares nothing with Python, and any thread may dispose of it.
    # The engine would leave an unknown symbol unresolved, or end the process.
    if unknown := [name for name in imports(code) if not llvm.address_of_symbol(name)]:
        raise RuntimeError(
            f"it calls {', '.join(unknown)}, which this system's libraries lack. "
            'Export it again on this system, or with implementation="xla".'
        )
    engine.add_object_file(llvm.ObjectFileRef.from_data(code))
    engine.finalize_object()
    return engine.get_function_address(ENTRY), engine


def hand_over(engine: llvm.ExecutionEngine) -> tuple[ctypes.c_void_p, ctypes.c_void_p]:
    """Gives up an engine. Returns its pointer, and the C function that disposes of it."""
    pointer = ctypes.cast(engine._as_parameter_, ctypes.c_void_p)
    engine.detach()
    return pointer, _dispose()


@functools.cache
def _dispose() -> ctypes.c_void_p:
    library = ctypes.CDLL(str(Path(llvm.__file__).with_name(get_library_name())))
    return ctypes.cast(library.LLVMPY_DisposeExecutionEngine, ctypes.c_void_p)
