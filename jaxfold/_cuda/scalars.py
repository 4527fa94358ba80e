"""The IR's elementwise operations in the kernel dialect, with XLA's results for every input."""

import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np

from jaxfold._ir.algebra import MATHS
from jaxfold._ir.nodes import HALVES, INDEX, is_float

PTX_HALVES = {"float16": "f16", "bfloat16": "bf16"}

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_LIBDEVICE = {name: name for name in (*MATHS, "sqrt", "floor", "ceil", "rint", "copysign", "fma")}
_LIBDEVICE |= {"abs": "fabs", "rem": "fmod"}


def kind_of(dtype: str, index: str) -> str:
    """The dialect's type for a dtype."""
    if dtype in (INDEX, "bool", *HALVES):
        return {INDEX: index, "bool": "bool"}.get(dtype, "u16")
    return dtype[0] + str(8 * np.dtype(dtype).itemsize)


def literal(value: Any, dtype: str, index: str) -> str:
    if dtype in HALVES:
        value = int(np.array(value, jnp.dtype(dtype)).view(np.uint16))
    return str(bool(value)) if dtype == "bool" else f"{kind_of(dtype, index)}({value!r})"


def pure(text: str, kind: str, *operands: str) -> str:
    return f"pure_ptx({text!r}, {kind}, {', '.join(operands)})"


def operation(name: str, arguments: Sequence[str], source: str, result: str, index: str) -> str:
    """`source` is the dtype of the last argument."""
    kind = kind_of(source, index)
    if name == "select":
        return "{1} if {0} else {2}".format(*arguments)
    if name == "bitcast":
        return f"bitcast({arguments[0]}, {kind_of(result, index)})"
    if name == "cast":
        return _cast(arguments[0], source, result, index)
    if is_float(source):
        return _of_floats(name, arguments, kind)
    if source == INDEX and name in ("div", "rem"):
        a, b = (f"u{kind[1:]}({argument})" for argument in arguments)
        return f"{kind}({a} {'//' if name == 'div' else '%'} max({b}, 1))"
    return _of_integers(name, arguments, kind)


def _cast(x: str, source: str, result: str, index: str) -> str:
    kind = kind_of(result, index)
    if source == "bfloat16":
        return f"bitcast(u32({x}) << 16, f32)"
    if source == "float16":
        return pure("cvt.f32.f16 $0, $1;", kind, x)
    if result in HALVES:
        return pure(f"cvt.rn.{PTX_HALVES[result]}.f32 $0, $1;", kind, x)
    if not is_float(source) or is_float(result):
        return f"{kind}({x})"
    # The instruction saturates, but only to 32 or 64 bits, and not every form turns a NaN into zero.
    bits, signed = int(kind[1:]), kind[0] == "i"
    word = kind[0] + str(max(bits, 32))
    value = pure(f"cvt.rzi.{word.replace('i', 's')}.{kind_of(source, index)} $0, $1;", word, x)
    if bits < 32:
        value = f"max(min({value}, {2 ** (bits - signed) - 1}), {-signed * 2 ** (bits - 1)})"
    return f"{kind}({value}) if {x} == {x} else 0"


def _of_floats(name: str, arguments: Sequence[str], kind: str) -> str:
    a, b = arguments[0], arguments[-1]
    if name == "mul":
        # A product that was fused into an addition in one place only would break `x - max(x) <= 0`, and ties.
        return pure(f"mul.rn.{kind} $0, $1, $2;", kind, a, b)
    if name == "approximate_exp":
        # Two instructions, with a relative error of about `abs(a)` units in the last place.
        return pure("ex2.approx.ftz.f32 $0, $1;", kind, f"{a} * {math.log2(math.e)}")
    if name in ("min", "max"):
        if kind == "f32":
            return pure(f"{name}.NaN.f32 $0, $1, $2;", kind, a, b)
        return f"libdevice.f{name}({a}, {b}) if {a} == {a} and {b} == {b} else nan"
    if name in _LIBDEVICE:
        return f"libdevice.{_LIBDEVICE[name]}{'f' * (kind == 'f32')}({', '.join(arguments)})"
    return f"-{a}" if name == "neg" else f"{a} {_INFIX[name]} {b}"


def _of_integers(name: str, arguments: Sequence[str], kind: str) -> str:
    a, b = arguments[0], arguments[-1]
    if name in ("div", "rem"):
        # Dividing by zero, or the lowest integer by -1, is undefined in LLVM.
        by_minus_one = f"{b} == -1" if kind[0] == "i" else "False"
        ordinary = f"{a} {'//' if name == 'div' else '%'} (1 if {b} == 0 or {by_minus_one} else {b})"
        by_zero, negated = (f"{kind}(-1)", f"-{a}") if name == "div" else (a, "0")
        return f"{by_zero} if {b} == 0 else {negated} if {by_minus_one} else {ordinary}"
    if name in _INFIX:
        return f"{a} {_INFIX[name]} {b}"
    if name in ("min", "max"):
        return f"{name}({a}, {b})"
    if name in ("neg", "not", "abs"):
        return {"neg": f"-{a}", "not": f"~{a}", "abs": f"max({a}, -{a})" if kind[0] == "i" else a}[name]
    bits = int(kind[1:])
    unsigned, word = f"u{bits}", max(bits, 32)
    if name in ("popcount", "clz"):
        count = pure(f"{name[:4]}.b{word} $0, $1;", "u32", f"u{word}({unsigned}({a}))")
        return f"{kind}({count} - {word - bits if name == 'clz' else 0})"
    amount = f"min({unsigned}({b}), {bits - 1})"
    if name == "sar":
        return f"{kind}(i{bits}({a}) >> i{bits}({amount}))"
    return f"{kind}({unsigned}({a}) {'<<' if name == 'shl' else '>>'} {amount}) if {unsigned}({b}) < {bits} else 0"
