"""JAX's elementwise primitives in terms of the IR's few operations."""

import functools
import math
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp

from jaxfold._compiler import algebra
from jaxfold._compiler.algebra import MATHS, add, both, cast, constant, div, eq, le, lt, mul, op, pair, select, sub
from jaxfold._compiler.ir import HALVES, Expr, is_complex, is_float

Rule = Callable[..., Expr]


def _sign(x: Expr) -> Expr:
    if x.dtype.startswith("u"):
        return op("min", x, 1)
    return select(lt(0, x), 1, select(lt(x, 0), -1, x))


def _round(x: Expr, rounding_method: Any) -> Expr:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return op("rint", x)
    below = op("floor", op("abs", x))
    return op("copysign", select(le(0.5, sub(op("abs", x), below)), add(below, 1), below), x)


def _integer_pow(x: Expr, y: int) -> Expr:
    if y < 0:
        return apply("div", constant(1, x.dtype), _integer_pow(x, -y))
    if y < 2:
        return x if y else constant(1, x.dtype)
    half = _integer_pow(x, y // 2)
    return apply("mul", apply("mul", half, half), x) if y % 2 else apply("mul", half, half)


def _multiply_add(x: Expr, y: Expr, z: Expr) -> Expr:
    return apply("add", apply("mul", x, y), z)


def _digamma(x: Expr) -> Expr:
    # Reflect to the positive side, step up by 10, and use the asymptotic series there.
    negative = lt(x, 0.5)
    start = select(negative, sub(1, x), x)
    far = add(start, 10)
    series = polynomial(div(1, mul(far, far)), [0, 1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12])
    result = sub(sub(op("log", far), div(0.5, far)), series)
    result = functools.reduce(sub, [div(1, add(start, n)) for n in range(10)], result)
    fraction = sub(x, op("rint", x))
    reflected = select(eq(fraction, 0), math.nan, sub(result, div(math.pi, op("tan", mul(fraction, math.pi)))))
    return select(negative, reflected, result)


def _erf_inv(x: Expr) -> Expr:
    # Winitzki's estimate, then Halley's iteration: on erf near zero and on erfc in the tails.
    size = op("abs", x)
    log = add(op("log1p", size), op("log1p", op("neg", size)))
    shift = add(mul(log, 0.5), 2 / (math.pi * 0.147))
    y = op("sqrt", op("abs", sub(op("sqrt", sub(mul(shift, shift), div(log, 0.147))), shift)))
    for _ in range(3):
        error = select(lt(size, 0.5), sub(op("erf", y), size), sub(sub(1, size), op("erfc", y)))
        newton = mul(mul(error, math.sqrt(math.pi) / 2), op("exp", mul(y, y)))
        y = sub(y, div(newton, add(mul(y, newton), 1)))
    return op("copysign", select(eq(size, 1), math.inf, select(eq(size, 0), size, y)), x)


def polynomial(x: Expr, coefficients: list[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = op("fma", result, x, coefficient)
    return result


_SAME = MATHS | {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "lt", "le", "eq", "ne", "and", "or"}
_SAME |= {"xor", "not", "clz", "sqrt", "floor", "ceil"}
_RENAMED = dict(shift_left="shl", shift_right_logical="shr", shift_right_arithmetic="sar", population_count="popcount")

# Rules that hold for real and complex numbers alike.
_GENERIC: dict[str, Rule] = {
    "add_any": lambda x, y: apply("add", x, y),
    "square": lambda x: apply("mul", x, x),
    "one_minus_square": lambda x: apply("mul", *(apply(name, constant(1, x.dtype), x) for name in ("add", "sub"))),
    "integer_pow": _integer_pow,
    "fmuladd": _multiply_add,
    "polynomial": lambda x, *terms: functools.reduce(lambda total, c: _multiply_add(total, x, c), reversed(terms)),
    "rsqrt": lambda x: apply("div", constant(1, x.dtype), apply("sqrt", x)),
    "logistic": lambda x: _integer_pow(apply("add", constant(1, x.dtype), apply("exp", apply("neg", x))), -1),
}

_REAL: dict[str, Rule] = {
    **{name: functools.partial(op, name) for name in _SAME},
    **{name: functools.partial(op, short) for name, short in _RENAMED.items()},
    "gt": lambda x, y: lt(y, x),
    "ge": lambda x, y: le(y, x),
    "pow": lambda x, y: op("pow", x, cast(y, x.dtype)),
    "clamp": lambda low, x, high: op("min", op("max", x, low), high),
    "is_finite": lambda x: le(op("abs", x), jnp.finfo(x.dtype).max),  # LLVM would test `< inf` in integer registers.
    "log2": lambda x: div(op("log", x), math.log(2)),
    "sign": _sign,
    "round": _round,
    "digamma": _digamma,
    "erf_inv": _erf_inv,
    "complex": pair,
}


def _modulus(a: Expr, b: Expr) -> Expr:
    large, small = (op(name, op("abs", a), op("abs", b)) for name in ("max", "min"))
    ratio = select(eq(large, small), 1, div(small, large))
    return mul(large, op("sqrt", add(mul(ratio, ratio), 1)))


def _complex_div(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    scale = op("max", op("abs", c), op("abs", d))  # Keeps the squares from overflowing.
    c, d = div(c, scale), div(d, scale)
    norm = mul(add(mul(c, c), mul(d, d)), scale)
    return pair(div(add(mul(a, c), mul(b, d)), norm), div(sub(mul(b, c), mul(a, d)), norm))


def _complex_sqrt(a: Expr, b: Expr) -> Expr:
    large = op("sqrt", mul(add(_modulus(a, b), op("abs", a)), 0.5))
    small = select(eq(large, 0), large, div(op("abs", b), mul(large, 2)))
    return pair(select(le(0, a), large, small), op("copysign", select(le(0, a), small, large), b))


def _complex_tanh(a: Expr, b: Expr) -> Expr:
    t, sine, cosine = op("tanh", a), op("sin", b), op("cos", b)
    return _complex_div(mul(t, cosine), sine, cosine, mul(t, sine))


def _complex_exp(a: Expr, b: Expr) -> Expr:
    return pair(mul(op("exp", a), op("cos", b)), select(eq(b, 0), b, mul(op("exp", a), op("sin", b))))


# These take the real and imaginary parts of their arguments.
_COMPLEX: dict[str, Rule] = {
    "real": lambda a, b: a,
    "imag": lambda a, b: b,
    "conj": lambda a, b: pair(a, op("neg", b)),
    "neg": lambda a, b: pair(op("neg", a), op("neg", b)),
    "abs": _modulus,
    "add": lambda a, b, c, d: pair(add(a, c), add(b, d)),
    "sub": lambda a, b, c, d: pair(sub(a, c), sub(b, d)),
    "mul": lambda a, b, c, d: pair(sub(mul(a, c), mul(b, d)), add(mul(a, d), mul(b, c))),
    "div": _complex_div,
    "eq": lambda a, b, c, d: both(eq(a, c), eq(b, d)),
    "ne": lambda a, b, c, d: op("not", both(eq(a, c), eq(b, d))),
    "exp": _complex_exp,
    "log": lambda a, b: pair(op("log", _modulus(a, b)), op("atan2", b, a)),
    "sqrt": _complex_sqrt,
    "sin": lambda a, b: pair(mul(op("sin", a), op("cosh", b)), mul(op("cos", a), op("sinh", b))),
    "cos": lambda a, b: pair(mul(op("cos", a), op("cosh", b)), op("neg", mul(op("sin", a), op("sinh", b)))),
    "tanh": _complex_tanh,
}

_PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}


def apply(name: str, *arguments: Any) -> Expr:
    """One element of the primitive `name`."""
    dtype = arguments[0].dtype
    if dtype in HALVES and name not in ("neg", "abs", "nextafter"):
        result = apply(name, *(cast(x, "float32") if isinstance(x, Expr) else x for x in arguments))
        return cast(result, dtype) if is_float(result.dtype) else result
    if name in _GENERIC:
        return _GENERIC[name](*arguments)
    if is_complex(dtype):
        return _COMPLEX[name](*(piece for argument in arguments for piece in algebra.parts(argument)))
    return _REAL[name](*arguments)


def rule(name: str, params: dict[str, Any], dtypes: list[str], result: str) -> Rule | None:
    """The function from elements of the inputs to an element of the result, if the primitive has one."""
    if name == "convert_element_type":
        return lambda x: cast(x, result)
    if name == "bitcast_convert_type":
        same_size = jnp.dtype(result).itemsize == jnp.dtype(dtypes[0]).itemsize
        return (lambda x: algebra.bitcast(x, result)) if same_size else None
    if name == "select_n":
        return _choose
    if name == "reduce_precision":
        formats = {(5, 10): "float16", (8, 7): "bfloat16", (8, 23): "float32", (11, 52): "float64"}
        narrow = formats.get((params["exponent_bits"], params["mantissa_bits"]))
        return (lambda x: cast(cast(x, narrow), result)) if narrow else None
    if not dtypes or name not in _GENERIC | (_COMPLEX if is_complex(dtypes[0]) else _REAL):
        return None
    if (name == "nextafter" and result in HALVES) or (name in ("exp2", "pow") and not is_float(result)):
        return None
    extra = [params[_PARAMETERS[name]]] if name in _PARAMETERS else []
    if params.get("out_dtype") is not None:
        return lambda *elements: apply(name, *(cast(element, result) for element in elements))
    return lambda *elements: apply(name, *elements, *extra)


def _choose(which: Expr, *cases: Expr) -> Expr:
    if len(cases) == 2:
        return select(cast(which, "bool"), cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = select(le(number, which), case, result)
    return result
