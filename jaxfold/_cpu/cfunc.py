"""Makes a kernel's LLVM IR with Numba. Importing Numba is slow, so only a cache miss imports this module."""

from collections.abc import Callable
from typing import Any

import numba
from numba import types
from numba.core import codegen, compiler
from numba.extending import intrinsic

_SIGNATURE = types.void(types.CPointer(types.voidptr), types.voidptr, types.int64, types.int64, types.int64)


class _Collector(codegen.CPUCodeLibrary):
    """Keeps the modules as text. Numba's own library optimises three times and runs the auto-vectorisers."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.modules: list[str] = []

    def add_ir_module(self, ir_module: Any) -> None:
        self.modules.append(str(ir_module))

    def finalize(self) -> None:
        pass

    def get_pointer_to_function(self, name: str) -> int:
        return 0


class _Pipeline(compiler.Compiler):
    def __init__(self, typing_context: Any, target_context: Any, library: Any, *rest: Any) -> None:
        super().__init__(typing_context, target_context, _Collector(target_context.codegen(), "jaxfold"), *rest)


def modules(emit: Callable[..., None]) -> tuple[list[str], str]:
    """The unoptimised modules of a cfunc whose body is what `emit` builds, and the name of its C entry point."""

    @intrinsic
    def body(typing_context: Any, buffers: Any, scratch: Any, phase: Any, begin: Any, end: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            emit(builder, *arguments)
            return context.get_dummy_value()

        return _SIGNATURE, generate

    def kernel(buffers: Any, scratch: Any, phase: Any, begin: Any, end: Any) -> None:
        body(buffers, scratch, phase, begin, end)  # type: ignore[call-arg]

    function = numba.cfunc(_SIGNATURE, pipeline_class=_Pipeline, error_model="numpy", _nrt=False, debug=False)(kernel)
    return function._library.modules, function.native_name
