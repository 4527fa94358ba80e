"""The typed builder and the toolchain, checked by running their PTX in the simulator."""

import math
import re
from pathlib import Path

import numpy as np
import ptxsim
import pytest

import jaxfold as jf
from jaxfold._cuda import toolchain
from jaxfold._cuda.code import Code
from jaxfold._cuda.routine import F32, F64, PRED, S32, U32, U64, PtxType

pytestmark = pytest.mark.simulated


S8, U8 = PtxType("s", 8), PtxType("u", 8)


def routine(body):
    """A kernel in which each thread t turns x = data[t] into body(code, t, x)."""
    code = Code()
    address = code.parameter() + code.thread.cast(U64) * 4
    (x,) = code.ptx("ld.global.f32 $0, [$1];", [F32], address)
    code.ptx("st.global.f32 [$0], $1;", [], address, body(code, code.thread, x).cast(F32))
    return code.finish()


def loops(code, t, x):
    odd, power = code.cell(code.typed(0, S32)), code.cell(code.typed(1, S32))
    with code.for_(t, start=1, step=2) as i, code.if_(i.ne(5)):
        odd.set(odd.get() + i)
    with code.while_(lambda: power.get() < t):
        power.set(power.get() * 2)
    with code.for_(code.typed(3, S32), may_unroll=True):
        power.set(power.get() + odd.get())
    return power.get()


def reads_that_outlive_a_write(code, t, x):
    cell = code.cell(t)
    before = cell.get()
    with code.if_(t < 4):
        cell.set(t * 100)
    return cell.get() - before + t * 100


def first_asked_for_in_a_branch(code, t, x):
    with code.if_(t < 4), code.at_start():
        tripled = t * 3
    return tripled


def shuffle(code, t, x):
    other, valid = code.ptx("shfl.sync.down.b32 $0|$1, $2, 3, 31, -1;", [S32, PRED], t)
    return (valid & ~t.eq(2)).select(other, -1)


CASES = [
    (loops, lambda t, x: 2 ** max(t - 1, 0).bit_length() + 3 * sum(i for i in range(1, t, 2) if i != 5)),
    (reads_that_outlive_a_write, lambda t, x: 199 * t if t < 4 else 100 * t),
    (first_asked_for_in_a_branch, lambda t, x: 3 * t),
    (shuffle, lambda t, x: t + 3 if t < 29 and t != 2 else -1),
    (lambda code, t, x: (t - 9) // 4 * 10 + (t - 9) % 4, lambda t, x: int((t - 9) / 4) * 10 + math.fmod(t - 9, 4)),
    (
        lambda code, t, x: ((t * 9).cast(S8) >> 1).cast(S32) + ((~t).cast(U8) >> 1).cast(S32),
        lambda t, x: ((t * 9 + 128) % 256 - 128 >> 1) + (255 - t >> 1),
    ),
    (lambda code, t, x: ((t - 4).cast(U32) < 7) ^ (t - 4 < 2), lambda t, x: (4 <= t < 11) ^ (t < 6)),
    (lambda code, t, x: ((-x).bitcast(U32) & 0x7FFFFFFF).bitcast(F32) / 2, lambda t, x: abs(x) / 2),
    (
        lambda code, t, x: (
            code.libdevice("pow", t.cast(F64), code.typed(1.5, F64)) * code.libdevice("erf", x).cast(F64)
        ),
        lambda t, x: t**1.5 * math.erf(x),
    ),
    (lambda code, t, x: code.ptx("ex2.approx.f32 $0, $1;", [F32], x, when=t < 7)[0], lambda t, x: 2**x * (t < 7)),
    (lambda code, t, x: code.ptx("setp.lt.s32 $0, $1, 9;", [PRED], t, when=t > 3)[0], lambda t, x: 3 < t < 9),
    (lambda code, t, x: x.ne(math.nan) & ~(x <= math.nan), lambda t, x: 1),
    (lambda code, t, x: code.typed(1, F32) / (t < 4).select(code.typed(0, F32), -0.0) > 0, lambda t, x: t < 4),
]


@pytest.mark.parametrize(("body", "oracle"), CASES, ids=range(len(CASES)))
def test_what_the_builder_records(body, oracle):
    data = np.random.default_rng(0).normal(size=32).astype(np.float32)
    expected = [oracle(t, x) for t, x in enumerate(data.tolist())]
    ptxsim.run(toolchain.compile_kernel(routine(body), 32, (8, 0)).ptx, data)
    np.testing.assert_allclose(data, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (lambda code, t, x: x + t, "expected f32, got s32"),
        (lambda code, t, x: t + 0.5, "0.5 is no s32"),
        (lambda code, t, x: t + 2**32, "is no s32"),
        (lambda code, t, x: x << 1, "<< is not defined for f32"),
        (lambda code, t, x: x.bitcast(U64), "differ in width"),
        (lambda code, t, x: t.select(x, x), "expected pred, got s32"),
        (lambda code, t, x: code.cell(x).set(t), "expected f32, got s32"),
        (lambda code, t, x: x if t < 3 else -x, "known only when the kernel runs"),
        (lambda code, t, x: code.libdevice("exp", x, x), "exp does not take"),
        (lambda code, t, x: code.ptx("mov.b16 $0, $1;", [U8], t), "no u8 registers"),
        (lambda code, t, x: code.ptx("trap;", [], when=t), "expected pred, got s32"),
    ],
)
def test_a_mismatch_is_refused_where_it_is_made(body, message):
    with pytest.raises(TypeError, match=message):
        routine(body)


def test_pure_values_are_shared_until_their_region_ends():
    code = Code()
    outer = code.thread + 1
    with code.if_(outer > 0):
        inner = code.thread + 2
        assert code.thread + 1 is outer and code.thread + 2 is inner
    assert code.thread + 2 is not inner
    with pytest.raises(ValueError, match="outside the region"):
        inner + 1


def test_constant_conditions_fold():
    code = Code()
    low = code.thread < 3
    assert code.all([code.true, low, low]) is code.any([code.false, low]) is low
    assert low & code.false is code.false and low | code.true is code.true
    assert code.false.select(0, code.thread) is code.thread


def test_products_are_not_fused():
    ptx = toolchain.compile_ptx(routine(lambda code, t, x: x * x + 1), 32)
    assert "mul.rn.f32" in ptx and "fma" not in ptx


def test_the_assemblers_complaint_is_shown():
    with pytest.raises(jf.UnsupportedError, match="bogus"):
        toolchain.compile_kernel(routine(lambda code, t, x: code.ptx("bogus.f32 $0;", [F32])[0]), 32, (8, 0))


def test_only_two_modules_know_numba_cuda():
    """Its successor gives extensions another builder, so a port should touch nothing else."""
    sources = {path.name: path.read_text() for path in Path(toolchain.__file__).parent.glob("*.py")}
    users = lambda pattern: [name for name, text in sources.items() if re.search(pattern, text)]
    assert users(r"(from|import) llvmlite|\bbuilder\.\w+\(") == ["llvm.py"]
    assert users(r"(from|import) (numba|cuda)") == ["toolchain.py"]


def sine(code, t, x):
    return code.libdevice("sin", x.cast(F64))


def test_ptx_is_deterministic():
    first, second = (toolchain.compile_ptx.__wrapped__(routine(sine), 32) for _ in range(2))
    assert first == second


def test_equal_routines_are_compiled_once():
    assert toolchain.compile_kernel(routine(sine), 32, (8, 0)) is toolchain.compile_kernel(routine(sine), 32, (8, 0))
    assert routine(lambda code, t, x: x + 0.0) != routine(lambda code, t, x: x + -0.0)


def test_resources_are_reported():
    code = Code()
    address = code.parameter()
    values = [code.ptx(f"ld.volatile.global.f32 $0, [$1+{4 * i}];", [F32], address)[0] for i in range(96)]
    for value in values:
        code.ptx("st.volatile.global.f32 [$0], $1;", [], address, value)
    roomy, tight = (toolchain.compile_kernel(code.finish(), threads, (8, 0)) for threads in (32, 1024))
    assert roomy.registers > 96 and roomy.spill_bytes == roomy.local_bytes == 0
    assert tight.registers <= 64 and tight.spill_bytes > 0 and tight.local_bytes > 0
