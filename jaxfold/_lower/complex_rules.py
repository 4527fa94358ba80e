"""Elementwise primitives of complex numbers, from their real and imaginary parts.

A part overflows only if the exact one does. Infinities, NaNs and the signs of zeros follow C99.
"""

import functools
import math
from collections.abc import Callable

import numpy as np

from jaxfold._ir.algebra import add, both, constant, div, eq, le, lt, mul, op, pair, select, sub
from jaxfold._ir.nodes import Const, Expr


def _is_inf(x: Expr) -> Expr:
    return lt(float(np.finfo(x.dtype).max), op("abs", x))


def _is_finite(x: Expr) -> Expr:
    return le(op("abs", x), float(np.finfo(x.dtype).max))


def _is_nan(x: Expr) -> Expr:
    return op("ne", x, x)


def _sum(sign: int, a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    """`add` drops a constant 0, as XLA does for reals. Here `-0 + 0` must be 0: it picks the side of a branch cut."""
    is_zero = lambda x: isinstance(x, Const) and x.value == 0
    drops = (is_zero(a) and is_zero(b)) or (is_zero(c) and is_zero(d))
    plain = add if sign > 0 else sub
    part = lambda x, y: op("fma", y, sign, x) if not drops and (is_zero(x) or is_zero(y)) else plain(x, y)
    return pair(part(a, c), part(b, d))


def _polar(a: Expr, b: Expr) -> tuple[Expr, Expr]:
    """The size of the larger part, and the square of the other's ratio to it. An infinite part wins over a NaN."""
    x, y = op("abs", a), op("abs", b)
    swaps = op("or", lt(x, y), _is_inf(b))
    large, small = select(swaps, y, x), select(swaps, x, y)
    ratio = select(op("or", eq(small, 0), _is_inf(large)), 0, div(small, large))
    return large, mul(ratio, ratio)


def _abs(a: Expr, b: Expr) -> Expr:
    large, square = _polar(a, b)
    return mul(large, op("sqrt", add(square, 1)))


def _log(a: Expr, b: Expr) -> Expr:
    large, square = _polar(a, b)
    return pair(add(op("log", large), mul(op("log1p", square), 0.5)), op("atan2", b, a))


def _scale(a: Expr, b: Expr, power: float = 1) -> Expr:
    """A power of the factor that takes a number away from the ends of the range, and is 1 elsewhere."""
    info, size = np.finfo(a.dtype), add(op("abs", a), op("abs", b))
    up = select(lt(size, float(info.tiny / info.eps)), constant(4.0 ** (info.nmant * power), a.dtype), 1)
    return select(lt(float(info.max) / 4, size), 0.25**power, up)


def _div(a: Expr, b: Expr, c: Expr, d: Expr) -> Expr:
    # Smith's method, which squares nothing.
    p, q, r, s = (mul(x, _scale(*number)) for number in ((a, b), (c, d)) for x in number)
    swaps = lt(op("abs", c), op("abs", d))
    large, small = select(swaps, s, r), select(swaps, r, s)
    ratio = div(small, large)
    norm, back = add(large, mul(small, ratio)), mul(_scale(c, d), _scale(a, b, -1))
    real = select(swaps, add(mul(p, ratio), q), add(mul(q, ratio), p))
    imag = select(swaps, sub(mul(q, ratio), p), sub(q, mul(p, ratio)))
    real, imag = (mul(div(x, norm), back) for x in (real, imag))

    # Where that gives only NaNs, the quotient may still be an infinity or a zero.
    by_zero, by_inf = both(eq(c, 0), eq(d, 0)), op("or", _is_inf(c), _is_inf(d))
    of_inf, one, inf = op("or", _is_inf(a), _is_inf(b)), constant(1, a.dtype), constant(math.inf, a.dtype)
    direction = lambda x: op("copysign", select(_is_inf(x), one, 0), x)
    p, q, r, s = (select(flag, direction(x), x) for flag, xs in ((of_inf, (a, b)), (by_inf, (c, d))) for x in xs)
    size = select(of_inf, select(by_inf, math.nan, inf), select(by_inf, 0, constant(math.nan, a.dtype)))
    p, q = (select(by_inf, mul(x, 0.5), x) for x in (p, q))
    limit = pair(mul(add(mul(p, r), mul(q, s)), size), mul(sub(mul(q, r), mul(p, s)), size))
    pole = pair(*(mul(op("copysign", inf, c), x) for x in (a, b)))
    return select(both(_is_nan(real), _is_nan(imag)), select(by_zero, pole, limit), pair(real, imag))


def _square(a: Expr, b: Expr) -> Expr:
    is_diagonal = both(eq(op("abs", a), op("abs", b)), _is_finite(a))  # The sum or the difference may overflow.
    return pair(select(is_diagonal, 0, mul(sub(a, b), add(a, b))), mul(mul(a, b), 2))


def _sqrt(a: Expr, b: Expr) -> Expr:
    x, y = (mul(op("abs", part), _scale(a, b)) for part in (a, b))
    large = mul(op("sqrt", mul(add(_abs(x, y), x), 0.5)), _scale(a, b, -0.5))
    small = select(eq(large, 0), large, div(op("abs", b), mul(large, 2)))
    large, small = (select(_is_inf(b), math.inf, part) for part in (large, small))
    return pair(select(lt(a, 0), small, large), op("copysign", select(lt(a, 0), large, small), b))


def _rsqrt(a: Expr, b: Expr) -> Expr:
    p, q = _sqrt(a, b).children
    size = _abs(p, q)
    real, imag = (select(_is_inf(size), op("copysign", 0, x), div(div(x, size), size)) for x in (p, op("neg", q)))
    return pair(select(eq(size, 0), math.inf, real), imag)


def _halved(x: Expr) -> tuple[Expr, Expr]:
    """Whether `exp(x)` is near overflow, and `x`, halved if so: a sine or cosine goes between the two factors."""
    is_large = lt(math.log(np.finfo(x.dtype).max) - 1, x)
    return is_large, select(is_large, mul(x, 0.5), x)


def _exp(a: Expr, b: Expr) -> Expr:
    is_large, x = _halved(a)
    size = op("exp", x)
    real, imag = (mul(mul(size, op(name, b)), select(is_large, size, 1)) for name in ("cos", "sin"))
    has_no_angle = both(_is_inf(a), op("not", _is_finite(b)))
    imag = select(both(has_no_angle, lt(a, 0)), op("copysign", 0, b), imag)
    return pair(select(has_no_angle, size, real), select(eq(b, 0), b, imag))


def _hyperbolic(x: Expr, p: Expr, q: Expr) -> Expr:
    """`p * cosh(x)` and `q * sinh(x)`, where a factor of 0 wins over inf and NaN."""
    is_large, size = _halved(op("abs", x))
    less_one = op("expm1", size)
    grown = add(less_one, 1)
    cosh = mul(add(grown, div(1, grown)), 0.5)
    sinh = mul(select(is_large, grown, add(less_one, div(less_one, grown))), 0.5)
    rest, sign = select(is_large, grown, 1), op("copysign", 1, x)
    real = select(eq(p, 0), p, mul(mul(p, cosh), rest))
    imag = select(eq(q, 0), q, select(both(eq(x, 0), _is_nan(q)), 0, mul(mul(q, sinh), rest)))
    return pair(real, mul(imag, sign))


def _tanh(a: Expr, b: Expr) -> Expr:
    exponent, sine, cosine = mul(op("abs", a), -2), op("sin", b), op("cos", b)
    decay, gap = op("exp", exponent), op("neg", op("expm1", exponent))
    weight = mul(mul(decay, 4), cosine)
    norm = add(mul(gap, gap), mul(weight, cosine))
    real = select(_is_inf(a), 1, div(mul(gap, add(decay, 1)), norm))
    is_real = op("or", eq(b, 0), both(_is_inf(a), op("not", _is_finite(b))))
    return pair(op("copysign", real, a), select(is_real, op("copysign", 0, b), mul(div(weight, norm), sine)))


def _logistic(a: Expr, b: Expr) -> Expr:
    is_low = lt(a, 0)
    p, q = _exp(op("neg", op("abs", a)), select(is_low, b, op("neg", b))).children
    real, imag = _div(select(is_low, p, 1), select(is_low, q, 0), add(p, 1), q).children
    return pair(real, select(both(is_low, op("ne", b, 0)), op("copysign", imag, q), imag))


RULES: dict[str, Callable[..., Expr]] = {
    "real": lambda a, b: a,
    "imag": lambda a, b: b,
    "conj": lambda a, b: pair(a, op("neg", b)),
    "neg": lambda a, b: pair(op("neg", a), op("neg", b)),
    "abs": _abs,
    "add": functools.partial(_sum, 1),
    "sub": functools.partial(_sum, -1),
    "mul": lambda a, b, c, d: pair(sub(mul(a, c), mul(b, d)), add(mul(a, d), mul(b, c))),
    "div": _div,
    "eq": lambda a, b, c, d: both(eq(a, c), eq(b, d)),
    "ne": lambda a, b, c, d: op("not", both(eq(a, c), eq(b, d))),
    "square": _square,
    "sqrt": _sqrt,
    "rsqrt": _rsqrt,
    "exp": _exp,
    "log": _log,
    "sin": lambda a, b: _hyperbolic(b, op("sin", a), op("cos", a)),
    "cos": lambda a, b: _hyperbolic(b, op("cos", a), op("neg", op("sin", a))),
    "tanh": _tanh,
    "logistic": _logistic,
}
