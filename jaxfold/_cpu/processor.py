"""What a kernel's code needs of a processor, and whether this one has it."""

import platform
import sys
from collections.abc import Sequence

import llvmlite.binding as llvm

# The arithmetic of x86-64-v4. Any other extension would tie an export to fewer processors, for little gain.
_X86_FEATURES = [
    *["64bit", "cmov", "cx8", "fxsr", "mmx", "sse", "sse2"],
    *["crc32", "popcnt", "sse3", "sse4.1", "sse4.2", "ssse3"],
    *["avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe"],
    *["avx512bw", "avx512cd", "avx512dq", "avx512f", "avx512vl"],
]

_IS_X86 = platform.machine() == "x86_64"
_SYSTEM = f"{platform.machine()}-{sys.platform}"


def detected() -> dict[str, bool]:
    """The features that LLVM can detect, and whether this processor has each."""
    try:
        return dict(llvm.get_host_cpu_features())
    except RuntimeError:
        return {}


def allowed(features: str | None) -> str:
    """An LLVM feature string, by default this processor's, with all that kernels should not use turned off."""
    found = detected()
    own = ",".join(f"{'-+'[has]}{name}" for name, has in sorted(found.items()))
    unused = [f"-{name}" for name in sorted(found) if _IS_X86 and name not in _X86_FEATURES]
    return ",".join(filter(None, [own if features is None else features, *unused]))


def needs(machine: llvm.TargetMachine, cpu: str, features: str) -> list[str]:
    """What code for this CPU and these features may rely on."""
    if _IS_X86:
        return [_SYSTEM, *_enabled(machine, cpu, features, _X86_FEATURES)]
    # Elsewhere a CPU's name implies features that LLVM cannot detect, so only the same model is sure to have them.
    listed = [feature[1:] for feature in features.split(",") if feature.startswith("+")]
    return [_SYSTEM, *([] if cpu == "generic" else [cpu]), *listed]


def lacking(needed: Sequence[str]) -> list[str]:
    present = {_SYSTEM, llvm.get_host_cpu_name(), *(name for name, has in detected().items() if has)}
    return [need for need in needed if need not in present]


def _enabled(machine: llvm.TargetMachine, cpu: str, features: str, candidates: Sequence[str]) -> list[str]:
    """Names and features imply others. LLVM does not list them, but it inlines only a function that adds none."""

    def function(name: str, extra: str, body: str) -> str:
        target = f'"target-cpu"="{cpu}" "target-features"="{features}{extra}"'
        return f'define void @"{name}"(ptr %p) {target} {{ {body} ret void }}'

    callees = [function(name, f",+{name}", "store volatile i8 0, ptr %p") for name in candidates]
    caller = function("caller", "", " ".join(f'call void @"{name}"(ptr %p)' for name in candidates))
    module = llvm.parse_assembly("\n".join([*callees, caller]), llvm.create_context())
    module.triple = machine.triple
    passes = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    passes.getModulePassManager().run(module, passes)
    (block,) = module.get_function("caller").blocks
    called = {operand.name for instruction in block.instructions for operand in instruction.operands}
    return [name for name in candidates if name not in called]
