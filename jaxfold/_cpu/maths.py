"""Formulas for the functions that should run in vectors. The others call the C library, a lane at a time.

They are good to a few units in the last place, and treat subnormal numbers as zero, as XLA does.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxfold._ir.algebra import (
    add,
    bitcast,
    both,
    cast,
    div,
    eq,
    fitted,
    lt,
    maximum,
    minimum,
    mul,
    op,
    polynomial,
    select,
    sub,
)
from jaxfold._ir.nodes import Const, Expr, Intrinsic, Kernel, Map
from jaxfold._ir.rewrite import with_expressions

_LN2_HIGH = {"float32": 0.693359375, "float64": 0.6931471803691238}  # Few enough bits to be multiplied exactly.
_LN2_LOW = {"float32": -2.1219444005469057e-4, "float64": 1.9082149292705877e-10}
_INTEGER = {"float32": "int32", "float64": "int64"}
_HALF_LN2 = 0.3466
_HALF_PI = {  # Each term is what the ones before leave over.
    "float32": (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15),
    "float64": (1.5707963267948966, 6.123233995736766e-17, -1.4973849048591698e-33),
}


def expand_maths(kernel: Kernel) -> Kernel:
    return with_expressions(kernel, lambda node: (isinstance(node, Map) and _formula(node)) or node)


def _checked(fast: Expr, holds: Expr, function: str, *arguments: Expr) -> Expr:
    """`fast` where `holds`, and elsewhere the C library's `function` of the arguments."""
    return Intrinsic("checked", (fast, holds, *arguments), fast.dtype, (function,))


@functools.cache
def _shortened(series: tuple[float, ...], low: float, high: float, degree: int) -> list[float]:
    """A polynomial of lower degree that is nearly the same on this range."""
    whole = np.polynomial.Polynomial(series).convert(kind=np.polynomial.Chebyshev, domain=(low, high))
    dropped = (whole - whole.truncate(degree + 1)).convert(kind=np.polynomial.Polynomial).coef
    return (np.array(series) - np.pad(dropped, (0, len(series) - len(dropped))))[: degree + 1].tolist()


def _exp_series(degree: int) -> list[float]:
    """Of `expm1(r) / r`, up to half of `log(2)`."""
    return _shortened(tuple(1 / math.factorial(n) for n in range(1, 15)), -_HALF_LN2, _HALF_LN2, degree)


def _octaves(x: Expr) -> tuple[Expr, Expr]:
    """`r` and `2**(n - 1)`, where `x = n * log(2) + r`."""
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
    return rest, bitcast(op("shl", bitcast(shifted, _INTEGER[x.dtype]), info.nmant), x.dtype)


def _exp(x: Expr) -> Expr:
    rest, half_power = _octaves(x)
    return mul(polynomial(rest, [2, *(2 * c for c in _exp_series(4 if x.dtype == "float32" else 10))]), half_power)


def _expm1(x: Expr) -> Expr:
    rest, half_power = _octaves(x)
    near = mul(rest, polynomial(rest, _exp_series(5 if x.dtype == "float32" else 10)))
    return select(eq(half_power, 0.5), near, mul(op("fma", half_power, near, sub(half_power, 0.5)), 2))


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
    tail = mul(mul(polynomial(sub(t, 0.5), fitted(_erfc_ratio, 1 / 6 - 0.5, 0.5, 10)), t), gauss)
    return select(lt(x, 0), sub(2, tail), tail)


def _erf(x: Expr) -> Expr:
    near = mul(x, polynomial(mul(x, x), fitted(_erf_ratio, 0, 1, 6)))
    return select(lt(op("abs", x), 1), near, op("copysign", sub(1, _erfc(op("abs", x))), x))


def _sine_and_cosine(x: Expr) -> tuple[Expr, Expr, Expr]:
    """The third result says where they are good: far from zero, three terms of pi are too few."""
    integer, bits, size = _INTEGER[x.dtype], 8 * np.dtype(x.dtype).itemsize, op("abs", x)
    magic = 1.5 * 2 ** np.finfo(x.dtype).nmant
    shifted = op("fma", size, 2 / math.pi, magic)
    quadrant, rest = bitcast(shifted, integer), size
    for term in _HALF_PI[x.dtype]:
        rest = op("fused", sub(shifted, magic), -term, rest)
    square, degree = mul(rest, rest), 2 if bits == 32 else 5
    odd, even = (tuple((-1) ** (n // 2) / math.factorial(n) for n in range(first, 22, 2)) for first in (3, 4))
    sine = op("fma", mul(rest, square), polynomial(square, _shortened(odd, 0, 0.63, degree)), rest)
    cosine = polynomial(square, [1, -0.5, *_shortened(even, 0, 0.63, degree)])
    swaps = op("ne", op("and", quadrant, 1), 0)

    def signed(value: Expr, top: Expr) -> Expr:
        return bitcast(op("xor", bitcast(value, integer), op("and", top, -(1 << bits - 1))), x.dtype)

    return (
        signed(select(swaps, cosine, sine), op("xor", op("shl", quadrant, bits - 2), bitcast(x, integer))),
        signed(select(swaps, sine, cosine), op("shl", add(quadrant, 1), bits - 2)),
        lt(size, 2.0 ** (17 if bits == 32 else 40)),
    )


def _circular(name: str, x: Expr) -> Expr:
    sine, cosine, holds = _sine_and_cosine(x)
    return _checked({"sin": sine, "cos": cosine, "tan": div(sine, cosine)}[name], holds, name, x)


def _atan2(y: Expr, x: Expr) -> Expr:
    height, width, info = op("abs", y), op("abs", x), np.finfo(x.dtype)
    is_steep = lt(width, height)
    small, large = select(is_steep, width, height), select(is_steep, height, width)
    # Turning by an eighth leaves an angle of at most a sixteenth of a turn.
    turns = lt(mul(large, math.sqrt(2) - 1), small)
    ratio = div(select(turns, sub(small, large), small), select(turns, add(small, large), large))
    series = _shortened(tuple((-1) ** n / (2 * n + 1) for n in range(1, 23)), 0, 0.172, 3 if info.bits == 32 else 10)
    square = mul(ratio, ratio)
    angle = op("fma", mul(ratio, square), polynomial(square, series), ratio)
    angle = select(turns, add(angle, math.pi / 4), angle)
    angle = select(is_steep, sub(math.pi / 2, angle), angle)
    angle = op("copysign", select(lt(x, 0), sub(math.pi, angle), angle), y)
    # Near the ends of the range, a difference could be subnormal or a sum infinite.
    return _checked(angle, both(lt(float(info.tiny / info.eps), large), lt(large, info.max / 2)), "atan2", y, x)


def _pow(x: Expr, y: Expr) -> Expr:
    power = cast(_exp(mul(_log(cast(x, "float64")), cast(y, "float64"))), x.dtype)
    holds = both(lt(-1, bitcast(x, "int32")), op("ne", y, 0), lt(op("abs", y), math.inf))
    return _checked(power, holds, "pow", x, y)


_FORMULAS: dict[str, Callable[..., Expr]] = {
    **{"exp": _exp, "expm1": _expm1, "log": _log, "log1p": _log1p, "tanh": _tanh, "atan2": _atan2},
    **{name: functools.partial(_circular, name) for name in ("sin", "cos", "tan")},
    "atan": lambda x: _atan2(x, Const(1, x.dtype)),
}
_FLOAT32_FORMULAS: dict[str, Callable[..., Expr]] = {**_FORMULAS, "erf": _erf, "erfc": _erfc, "pow": _pow}


def has_formula(node: Map) -> bool:
    return node.op in (_FLOAT32_FORMULAS if node.dtype == "float32" else _FORMULAS)


def _formula(node: Map) -> Expr | None:
    """`node` in simpler operations, if it has such a form."""
    x = node.children[0]
    if has_formula(node):
        return _FLOAT32_FORMULAS[node.op](*node.children)
    if node.op == "cast" and x.dtype == "bfloat16":
        return bitcast(op("shl", cast(bitcast(x, "uint16"), "uint32"), 16), "float32")
    if node.op == "cast" and node.dtype == "bfloat16":
        bits = bitcast(x, "uint32")
        high = op("shr", bits, 16)
        to_even = op("shr", add(bits, add(op("and", high, 1), 0x7FFF)), 16)
        return bitcast(cast(select(eq(x, x), to_even, op("or", high, 0x40)), "uint16"), "bfloat16")
    return None
