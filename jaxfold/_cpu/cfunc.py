"""Makes a kernel's LLVM IR as a Numba cfunc. Importing Numba is slow, so only a cache miss imports this module.

The cfunc is one call of an intrinsic, so it is compiled in contexts that know nothing else: Numba's own take over a
second to load their implementations of NumPy and SciPy.
"""

from collections.abc import Callable, Sequence

from llvmlite import ir
from numba import types
from numba.core import ccallback, codegen, compiler, cpu, imputils, registry, typing
from numba.core.compiler_lock import global_compiler_lock
from numba.core.typing import templates

_SIGNATURE = types.void(types.CPointer(types.voidptr), types.voidptr, types.int64, types.int64, types.int64)

_lowerings = imputils.Registry("jaxfold")
for _kind in (types.NoneType, types.Function):
    _lowerings.lower_constant(_kind)(lambda context, *_: context.get_dummy_value())


def _body(*arguments: object) -> None:
    """Stands for the emitted code."""


def _kernel(buffers: int, scratch: int, phase: int, begin: int, end: int) -> None:
    _body(buffers, scratch, phase, begin, end)


@_lowerings.lower(_body, *_SIGNATURE.args)
def _lower_body(
    context: cpu.CPUContext, builder: ir.IRBuilder, signature: templates.Signature, arguments: Sequence[ir.Value]
) -> ir.Value:
    context.active_code_library.emit(builder, *arguments)
    return context.get_dummy_value()


class _TypingContext(typing.BaseContext):
    def init(self) -> None:
        self.insert_global(_body, types.Function(templates.make_concrete_template("body", _body, [_SIGNATURE])))

    def refresh(self) -> None:
        pass


class _TargetContext(cpu.CPUContext):
    def refresh(self) -> None:
        self.install_registry(_lowerings)

    def post_lowering(self, module: ir.Module, library: codegen.CodeLibrary) -> None:
        """Links nothing: kernels do not use the Numba runtime."""


class _Target(registry.CPUTarget):
    typing_context = _TypingContext()
    target_context = _TargetContext(typing_context)


class _CFunc(ccallback.CFunc):
    _targetdescr = _Target("cpu")


class _Collector(codegen.CPUCodeLibrary):
    """Keeps the modules as text. Numba's own library optimises three times and runs the auto-vectorisers."""

    def __init__(self, emit: Callable[..., None]) -> None:
        super().__init__(_Target.target_context.codegen(), "jaxfold")
        self.emit = emit
        self.modules: list[str] = []

    def add_ir_module(self, ir_module: ir.Module) -> None:
        self.modules.append(str(ir_module))

    def finalize(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        return 0


@global_compiler_lock
def modules(emit: Callable[..., None]) -> tuple[list[str], str]:
    """The unoptimised modules of a cfunc whose body is what `emit` builds, and the name of its C entry point."""
    collector = _Collector(emit)

    class Pipeline(compiler.Compiler):
        def __init__(self, typing_context: object, target_context: object, library: object, *rest: object) -> None:
            super().__init__(typing_context, target_context, collector, *rest)

    options = dict(error_model="numpy", _nrt=False, debug=False, no_rewrites=True)
    function = _CFunc(_kernel, (_SIGNATURE.args, types.void), {}, options, pipeline_class=Pipeline)
    function.compile()
    return collector.modules, function.native_name
