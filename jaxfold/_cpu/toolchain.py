"""From emitted LLVM IR to object code for this CPU."""

import contextlib
import dataclasses
import functools
import os
from collections.abc import Callable, Sequence
from pathlib import Path

import llvmlite.binding as llvm

from jaxfold._cpu import loader, processor

_WIDE_ADD = "define void @f(ptr %p) { %x = load <16 x float>, ptr %p  %y = fadd <16 x float> %x, %x  \
store <16 x float> %y, ptr %p  ret void }"


@dataclasses.dataclass(frozen=True)
class Host:
    triple: str
    cpu: str
    features: str
    vector_bytes: int
    registers: int
    l1_bytes: int
    l2_bytes: int


@dataclasses.dataclass(frozen=True)
class Image:
    """A kernel before it is compiled.

    `emit(builder, buffers: i8**, scratch: i8*, phase: i64, begin: i64, end: i64)` builds code that runs the tasks from
    `begin` up to `end` of one phase, and leaves the builder in an open block. `buffers` points to the operands, then
    the results. `scratch` is 64-byte aligned, private to the thread, and holds nothing from one run to the next.
    Phases run in order; each is its number of tasks and the rough number of scalar operations in all of them.
    """

    emit: Callable[..., None]
    phases: Sequence[tuple[int, int]]
    scratch_bytes: int


@functools.cache
def host() -> Host:
    """The CPU that kernels are made for: this one, unless NUMBA_CPU_NAME or NUMBA_CPU_FEATURES say otherwise."""
    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu = llvm.get_process_triple(), os.environ.get("NUMBA_CPU_NAME") or llvm.get_host_cpu_name()
    features = processor.allowed(os.environ.get("NUMBA_CPU_FEATURES", "" if cpu == "generic" else None))
    # A CPU's name implies features that the string does not list, so LLVM is asked which registers it would use.
    probe = _machine(triple, cpu, features).emit_assembly(llvm.parse_assembly(_WIDE_ADD))
    vector_bytes = 64 if "%zmm" in probe else 32 if "%ymm" in probe else 16
    registers = 16 if triple.startswith("x86") and vector_bytes < 64 else 32
    return Host(triple, cpu, features, vector_bytes, registers, _cache_bytes(1, 32 << 10), _cache_bytes(2, 512 << 10))


@functools.cache
def needs(target: Host) -> list[str]:
    """What a processor must have to run the code that is made for `target`."""
    return processor.needs(_machine(target.triple, target.cpu, target.features), target.cpu, target.features)


def _cache_bytes(level: int, default: int) -> int:
    for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*")):
        with contextlib.suppress(OSError, ValueError):
            found, kind, size = ((cache / name).read_text().strip() for name in ("level", "type", "size"))
            if int(found) == level and kind != "Instruction":
                return int(size.removesuffix("K")) << 10 or default
    return default


def _machine(triple: str, cpu: str, features: str) -> llvm.TargetMachine:
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=2, reloc="pic", codemodel="small")


def _optimised(image: Image) -> tuple[llvm.TargetMachine, llvm.ModuleRef]:
    from jaxfold._cpu import cfunc

    machine = _machine(host().triple, host().cpu, host().features)
    texts, entry = cfunc.modules(image.emit)
    context = llvm.create_context()
    module, *others = (llvm.parse_assembly(text, context) for text in texts)
    for other in others:
        module.link_in(other)
    module.verify()
    # With one visible symbol, Numba's error path is proven dead, and with it every reference to Python.
    for number, symbol in enumerate((*module.functions, *module.global_variables)):
        if symbol.name == entry:
            symbol.name = loader.ENTRY
        elif not symbol.is_declaration:
            # Numba's names count its compilations. JAX's persistent cache needs the same bytes in every process.
            symbol.name, symbol.linkage = f"jaxfold_{number}", "internal"
    module.link_in(llvm.parse_assembly(loader.PADDING, context))
    # The IR is already vectorised and unrolled. Loops that ask for unrolling in their metadata still get it.
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_interleaving = options.loop_unrolling = False
    passes = llvm.create_pass_builder(machine, options)
    manager = passes.getModulePassManager()
    manager.run(module, passes)
    # llvmlite's `close` reaches an empty `_dispose` of another base class, and so leaks 100 KB or more.
    llvm.NewPassManager._dispose(manager)
    manager.detach()
    return machine, module


def assembly(image: Image) -> str:
    machine, module = _optimised(image)
    return machine.emit_assembly(module)


def object_code(image: Image) -> bytes:
    machine, module = _optimised(image)
    return machine.emit_object(module)
