"""Formulas for the functions that should run in vectors. The others call the C library, a lane at a time.

They are good to a few units in the last place, and treat subnormal numbers as zero, as XLA does.
"""

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxfold._compiler.algebra import add, bitcast, both, cast, div, eq, lt, maximum, minimum, mul, op, select, sub
from jaxfold._compiler.elementwise import polynomial
from jaxfold._compiler.ir import Const, Expr, Map

_LN2_HIGH = {"float32": 0.693359375, "float64": 0.6931471803691238}  # Few enough bits to be multiplied exactly.
_LN2_LOW = {"float32": -2.1219444005469057e-4, "float64": 1.9082149292705877e-10}
_INTEGER = {"float32": "int32", "float64": "int64"}
_HALF_LN2 = 0.3466


@functools.cache
def _fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through `function` at the Chebyshev points."""
    fit: Any = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.tolist()


def _expm1_ratio(x: float) -> float:
    return math.expm1(x) / x if x else 1.0


def _exp_series(dtype: str) -> list[float]:
    """Of `expm1(r) / r`, up to half of `log(2)`."""
    if dtype == "float32":
        return _fitted(_expm1_ratio, -_HALF_LN2, _HALF_LN2, 4)
    return [1 / math.factorial(n) for n in range(1, 14)]


def _exp(x: Expr) -> Expr:
    info = np.finfo(x.dtype)
    x = minimum(maximum(x, info.minexp * math.log(2)), (info.maxexp + 0.25) * math.log(2))
    # Adding `magic` rounds to an integer n, and leaves the exponent field of 2**(n - 1) in the low bits.
    magic = 1.5 * 2**info.nmant + info.maxexp - 2
    shifted = op("fma", x, 1 / math.log(2), magic)
    n = sub(shifted, magic)
    if x.dtype == "float32":  # Its `log(2)` happens to be off by only 2e-9.
        rest = op("fma", n, -math.log(2), x)
    else:
        rest = op("fma", n, -_LN2_LOW[x.dtype], op("fma", n, -_LN2_HIGH[x.dtype], x))
    half_power = bitcast(op("shl", bitcast(shifted, _INTEGER[x.dtype]), info.nmant), x.dtype)
    return mul(polynomial(rest, [2, *(2 * c for c in _exp_series(x.dtype))]), half_power)


def _expm1(x: Expr) -> Expr:
    return select(lt(op("abs", x), _HALF_LN2), mul(x, polynomial(x, _exp_series(x.dtype))), sub(_exp(x), 1))


def _log(x: Expr) -> Expr:
    info, integer = np.finfo(x.dtype), _INTEGER[x.dtype]
    bits = bitcast(x, integer)
    exponent = op("sar", sub(bits, int(np.array(math.sqrt(0.5), x.dtype).view(integer))), info.nmant)
    near_one = bitcast(sub(bits, op("shl", exponent, info.nmant)), x.dtype)
    s = div(sub(near_one, 1), add(near_one, 1))
    series = polynomial(mul(s, s), [2 / n for n in range(1, 11 if x.dtype == "float32" else 23, 2)])
    n = cast(cast(exponent, "int32"), x.dtype)
    result = op("fma", n, _LN2_HIGH[x.dtype], op("fma", s, series, mul(n, _LN2_LOW[x.dtype])))
    outside = select(lt(x, 0), math.nan, Const(-math.inf, x.dtype))
    return select(lt(x, float(info.tiny)), outside, select(lt(x, math.inf), result, x))


def _log1p(x: Expr) -> Expr:
    rounded = add(x, 1)
    lost = select(both(lt(0, rounded), lt(rounded, math.inf)), div(sub(x, sub(rounded, 1)), rounded), 0)
    return select(eq(rounded, 1), x, add(_log(rounded), lost))


def _tanh(x: Expr) -> Expr:
    grown = _expm1(mul(minimum(op("abs", x), 20), 2))
    return op("copysign", div(grown, add(grown, 2)), x)


def _erfc_ratio(t: float) -> float:
    x = 2 / (t + 0.5) - 2
    return math.erfc(x) * math.exp(x * x) / (t + 0.5)


def _erf_ratio(square: float) -> float:
    return math.erf(math.sqrt(square)) / math.sqrt(square)


def _erfc(x: Expr) -> Expr:
    size = minimum(op("abs", x), 10)
    t, square = div(2, add(size, 2)), mul(size, size)
    gauss = mul(_exp(op("neg", square)), sub(1, op("fma", size, size, op("neg", square))))
    tail = mul(mul(polynomial(sub(t, 0.5), _fitted(_erfc_ratio, 1 / 6 - 0.5, 0.5, 10)), t), gauss)
    return select(lt(x, 0), sub(2, tail), tail)


def _erf(x: Expr) -> Expr:
    near = mul(x, polynomial(mul(x, x), _fitted(_erf_ratio, 0, 1, 6)))
    return select(lt(op("abs", x), 1), near, op("copysign", sub(1, _erfc(op("abs", x))), x))


_FORMULAS = {"exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "tanh": _tanh, "erf": _erf, "erfc": _erfc}


def has_formula(node: Map) -> bool:
    return node.op in _FORMULAS and (node.dtype == "float32" or not node.op.startswith("erf"))


@functools.lru_cache(maxsize=256)
def formula(node: Map) -> Expr | None:
    """`node` in simpler operations, if it has such a form."""
    x = node.children[0]
    if has_formula(node):
        return _FORMULAS[node.op](x)
    if node.op == "cast" and x.dtype == "bfloat16":
        return bitcast(op("shl", cast(bitcast(x, "uint16"), "uint32"), 16), "float32")
    if node.op == "cast" and node.dtype == "bfloat16":
        bits = bitcast(x, "uint32")
        high = op("shr", bits, 16)
        to_even = op("shr", add(bits, add(op("and", high, 1), 0x7FFF)), 16)
        return bitcast(cast(select(eq(x, x), to_even, op("or", high, 0x40)), "uint16"), "bfloat16")
    return None
