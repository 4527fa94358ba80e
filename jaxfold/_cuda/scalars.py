"""The IR's elementwise operations on a thread's values, with XLA's results for every input."""

import functools
import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from jaxfold._cuda.code import Code, Scalar, Term
from jaxfold._cuda.routine import F32, PRED, U16, U32, PtxType, unsigned
from jaxfold._ir.algebra import MATHS
from jaxfold._ir.nodes import HALVES, INDEX, NARROW, Const, Map, is_float, is_signed, itemsize

PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}

_OPERATORS: dict[str, Callable[..., Scalar]] = {"eq": Scalar.eq, "ne": Scalar.ne, "select": Scalar.select}
_OPERATORS |= {name: getattr(operator, name) for name in ("add", "sub", "mul", "neg", "xor", "lt", "le")}
_OPERATORS |= {"and": operator.and_, "or": operator.or_, "not": operator.invert, "usually": lambda test: test}
_LIBDEVICE = {name: name for name in (*MATHS, "sqrt", "floor", "ceil", "rint", "copysign", "fma")}
_LIBDEVICE |= {"abs": "fabs", "rem": "fmod"}
_FAR = 2.0**64


def kind_of(dtype: str, index: PtxType) -> PtxType:
    if dtype in (INDEX, "bool", *NARROW):
        return {INDEX: index, "bool": PRED}.get(dtype) or unsigned(8 * itemsize(dtype))
    return PtxType("f" if is_float(dtype) else "s" if is_signed(dtype) else "u", 8 * itemsize(dtype))


def literal(code: Code, node: Const, index: PtxType) -> Scalar:
    return code.typed(node.held, kind_of(node.dtype, index))


def mapped(node: Map, arguments: Sequence[Scalar], index: PtxType) -> Scalar:
    """The node's value, given those of its children."""
    if node.op == "bitcast":
        return arguments[0].bitcast(kind_of(node.dtype, index))
    if node.op == "cast":
        return _cast(arguments[0], node.children[0].dtype, node.dtype, kind_of(node.dtype, index))
    if node.dtype == INDEX and node.op in ("div", "rem"):
        a, b = (argument.cast(unsigned(index.bits)) for argument in arguments)
        return (a // _greater(b, 1) if node.op == "div" else a % _greater(b, 1)).cast(index)
    return apply(node.op, *arguments)


def apply(name: str, *arguments: Scalar) -> Scalar:
    """Does every operation but the conversions."""
    if name in _OPERATORS:
        return _OPERATORS[name](*arguments)
    return (_of_floats if arguments[0].kind.is_float else _of_integers)(name, arguments)


def added_if(condition: Scalar, total: Scalar, left: Scalar, right: Scalar) -> Scalar:
    """`total + left * right`, or else `total`, in one instruction."""
    if condition is total.code.true:
        return apply("fma", left, right, total)
    template = f"mov.{total.kind} $0, $3; @$4 fma.rn.{total.kind} $0, $1, $2, $0;"
    return total.code.pure_ptx(template, total.kind, left, right, total, condition)


def from_half(x: Scalar, dtype: str) -> Scalar:
    if dtype == "bfloat16":
        return (x.cast(U32) << 16).bitcast(F32)
    return x.code.pure_ptx("cvt.f32.f16 $0, $1;", F32, x)


def to_half(x: Scalar, dtype: str) -> Scalar:
    half = x.code.pure_ptx(f"cvt.rn.{PTX_HALVES[dtype]}.f32 $0, $1;", U16, x)
    x.code.unrounded[half] = x, PTX_HALVES[dtype]
    return half


def packed(parts: Sequence[Scalar]) -> Scalar:
    """A word of narrow values, the lowest first. One quick instruction rounds two floats, and a slow one each."""
    code, bits = parts[0].code, U32.bits // len(parts)
    if all(part in code.unrounded for part in parts):
        (low, kind), (high, _) = (code.unrounded[part] for part in parts)
        return code.pure_ptx(f"cvt.rn.{kind}x2.f32 $0, $1, $2;", U32, high, low)
    return functools.reduce(operator.or_, (x.cast(unsigned(bits)).cast(U32) << bits * n for n, x in enumerate(parts)))


def _cast(x: Scalar, source: str, result: str, kind: PtxType) -> Scalar:
    if source in HALVES:
        return from_half(x, source)
    if result in HALVES:
        return to_half(x, result)
    if not x.kind.is_float or kind.is_float:
        return x.cast(kind)
    # The instruction saturates, but only to 32 or 64 bits, and not every form turns a NaN into zero.
    word = PtxType(kind.letter, max(kind.bits, U32.bits))
    value = x.code.pure_ptx(f"cvt.rzi.{word}.{x.kind} $0, $1;", word, x)
    if word != kind:
        value = _greater(_lesser(value, np.iinfo(result).max), np.iinfo(result).min)
    return x.eq(x).select(value.cast(kind), 0)


def _of_floats(name: str, arguments: Sequence[Scalar]) -> Scalar:
    a, b, code = arguments[0], arguments[-1], arguments[0].code
    if name in ("div", "sqrt") and a.kind == F32 and code.avoids_calls:
        return _quotient(a, b) if name == "div" else _root(a)
    if name == "div":
        return a / b
    if name == "approximate_exp":
        # Two instructions, with a relative error of about `abs(a)` units in the last place.
        return apply("approximate_exp2", a * math.log2(math.e))
    if name == "approximate_exp2":
        return code.pure_ptx("ex2.approx.ftz.f32 $0, $1;", F32, a)
    if name == "approximate_div":
        scale = _scale_for(b)  # Two products, if a row shares the divisor.
        return a * scale * _reciprocal(b * scale)
    if name == "tf32":
        return code.pure_ptx("cvt.rna.tf32.f32 $0, $1;", U32, a).bitcast(F32)
    if name == "exp" and a.kind == F32:
        return _exp(a)
    if name in ("min", "max"):
        if a.kind == F32:
            return code.pure_ptx(f"{name}.NaN.f32 $0, $1, $2;", F32, a, b)
        return (a.eq(a) & b.eq(b)).select(code.libdevice(f"f{name}", a, b), math.nan)
    return code.libdevice(_LIBDEVICE[name], *arguments)


def _scale_for(divisor: Scalar) -> Scalar:
    """A power of two that keeps the reciprocal in range."""
    size = apply("abs", divisor)
    return (size > _FAR).select(1 / _FAR, (size < 1 / _FAR).select(_FAR, divisor.code.typed(1, F32)))


def _reciprocal(x: Scalar) -> Scalar:
    return x.code.pure_ptx("rcp.approx.ftz.f32 $0, $1;", F32, x)


def _corrected(guess: Scalar, rest: Scalar, slope: Scalar) -> Scalar:
    """One step of Newton's, which rounds correctly unless `rest` underflows. Zeros and infinities stay."""
    better = apply("fma", rest, slope, guess)
    return (rest.ne(0) & better.eq(better)).select(better, guess)


def _quotient(a: Scalar, b: Scalar) -> Scalar:
    if b.constant is not None and 1 / _FAR < abs(b.constant) < _FAR:
        inverse = a.code.typed(1 / b.constant, F32)
    else:
        a, b = a * _scale_for(b), b * _scale_for(b)
        inverse = _corrected(rough := _reciprocal(b), apply("fma", -b, rough, a.code.typed(1, F32)), rough)
    return _corrected(a * inverse, apply("fma", -b, a * inverse, a), inverse)


def _root(x: Scalar) -> Scalar:
    guess = x.code.pure_ptx("sqrt.approx.f32 $0, $1;", F32, x)
    return _corrected(guess, apply("fma", -guess, guess, x), _reciprocal(guess) * 0.5)


def _exp(x: Scalar) -> Scalar:
    """`2**t * (1 + rest)`, where `x = t * log(2) + rest`. It takes five instructions, and libdevice's takes eight.

    As `t` is rounded toward zero, it never overflows and `rest` has the sign of `x`, so inf and 0 stay as they are.
    The minimum only replaces the NaN that an infinite `x` leaves.
    """
    code = x.code
    t = code.pure_ptx("mul.rz.f32 $0, $1, $2;", F32, x, code.typed(math.log2(math.e), F32))
    rest = code.libdevice("fmin", code.libdevice("fma", t, code.typed(-math.log(2), F32), x), code.typed(1, F32))
    power = apply("approximate_exp2", t)
    return code.libdevice("fma", power, rest, power)


def _of_integers(name: str, arguments: Sequence[Scalar]) -> Scalar:
    a, b, code, kind = arguments[0], arguments[-1], arguments[0].code, arguments[0].kind
    if name in ("div", "rem"):
        # Dividing by zero, or the lowest integer by -1, is undefined in LLVM.
        by_zero, by_minus_one = b.eq(0), b.eq(-1) if kind.is_signed else code.false
        safe = (by_zero | by_minus_one).select(1, b)
        if name == "div":
            return by_zero.select(-1, by_minus_one.select(-a, a // safe))
        return by_zero.select(a, by_minus_one.select(0, a % safe))
    if name in ("min", "max"):
        return _lesser(a, b) if name == "min" else _greater(a, b)
    if name == "abs":
        return _greater(a, -a) if kind.is_signed else a
    pattern, amount = a.cast(unsigned(kind.bits)), b.cast(unsigned(kind.bits))
    if name in ("popcount", "clz"):
        word = unsigned(max(kind.bits, U32.bits))
        count = code.pure_ptx(f"{'clz' if name == 'clz' else 'popc'}.b{word.bits} $0, $1;", U32, pattern.cast(word))
        return (count - (word.bits - kind.bits) if name == "clz" else count).cast(kind)
    # Shifting by the width or more is undefined in LLVM.
    safe = _lesser(amount, kind.bits - 1)
    if name == "sar":
        signed = PtxType("s", kind.bits)
        return (a.cast(signed) >> safe.cast(signed)).cast(kind)
    shift = {"shl": operator.lshift, "shr": operator.rshift}[name]
    return (amount < kind.bits).select(shift(pattern, safe).cast(kind), 0)


def _lesser(a: Scalar, b: Term) -> Scalar:
    return (a < b).select(a, b)


def _greater(a: Scalar, b: Term) -> Scalar:
    return (a > b).select(a, b)
