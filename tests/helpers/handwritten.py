"""CPU kernels whose LLVM IR is written by hand."""

import jax
from llvmlite import ir

from jaxfold._cpu import launch, toolchain

I64, I32, F32 = ir.IntType(64), ir.IntType(32), ir.FloatType()


MUCH_WORK = 10**9


def image(task, kind, phases, scratch_bytes=0):
    """A kernel that runs `task(builder, at, phase, scratch)`; `at(n)` points to the task's element of buffer `n`."""

    def emit(builder, buffers, scratch, phase, begin, end):
        from numba.core import cgutils

        with cgutils.for_range(builder, end, start=begin) as loop:

            def at(number):
                start = builder.load(builder.gep(buffers, [I64(number)]))
                return builder.gep(builder.bitcast(start, kind.as_pointer()), [loop.index])

            task(builder, at, phase, scratch)

    return toolchain.Image(emit, phases, scratch_bytes)


def run(key, kernel, x, aliases=None):
    return jax.jit(lambda x: launch.call(key, lambda: kernel, [x], [x], aliases or {})[0])(x)


def halve(builder, at, phase, scratch):
    builder.store(builder.fmul(builder.load(at(0)), F32(0.5)), at(1))


def scaling(factor, tasks=3):
    """A new function with code of its own."""
    scale = lambda builder, at, *_: builder.store(builder.fmul(builder.load(at(0)), F32(factor)), at(1))
    build = lambda: image(scale, F32, [(tasks, MUCH_WORK)])
    return jax.jit(lambda x: launch.call(f"scale by {factor}", build, [x], [x], {})[0])
