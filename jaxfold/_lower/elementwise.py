"""JAX's elementwise primitives in terms of the IR's few operations."""

import functools
import math
import statistics
from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import lax

from jaxfold._ir.algebra import (
    MATHS,
    add,
    bitcast,
    cast,
    constant,
    div,
    eq,
    fitted,
    le,
    lt,
    mul,
    op,
    pair,
    parts,
    polynomial,
    select,
    sub,
)
from jaxfold._ir.nodes import KEY, NARROW, Const, Expr, is_complex, is_float
from jaxfold._lower import complex_rules
from jaxfold._lower.values import Value
from jaxfold._types import Params

Rule = Callable[..., Expr]


def _sign(x: Expr) -> Expr:
    if x.dtype.startswith("u"):
        return op("min", x, 1)
    return select(lt(0, x), 1, select(lt(x, 0), -1, x))


def _round(x: Expr, rounding_method: lax.RoundingMethod) -> Expr:
    if rounding_method.name == "TO_NEAREST_EVEN":
        return op("rint", x)
    below = op("floor", op("abs", x))
    return op("copysign", select(le(0.5, sub(op("abs", x), below)), add(below, 1), below), x)


def _integer_pow(x: Expr, y: int) -> Expr:
    one = constant(1, x.dtype)
    if y < 0:
        # A complex power that overflows has NaN parts, and no inverse.
        return _integer_pow(apply("div", one, x), -y) if is_complex(x.dtype) else div(one, _integer_pow(x, -y))
    if y < 2:
        return x if y else one
    even = apply("square", _integer_pow(x, y // 2))
    return apply("mul", even, x) if y % 2 else even


def _convert(x: Expr, dtype: str) -> Expr:
    real = parts(x)[0]
    if real.dtype != "float64" or dtype not in NARROW or isinstance(real, Const):
        return cast(x, dtype)
    # The cast goes through float32. Rounding to odd on the way there keeps it from making a tie of what was none.
    bits, dropped = bitcast(real, "int64"), 2**29 - 1
    odd = op("and", op("or", bits, add(op("and", bits, dropped), dropped)), ~dropped)
    return cast(bitcast(odd, "float64"), dtype)


def nibble(x: Expr, dtype: str) -> Expr:
    """`x` cast to an integer of 4 bits, in a byte. As for wider ones, floats saturate and integers wrap."""
    byte, info = dtype.replace("4", "8"), jnp.iinfo(dtype)
    if is_float(x.dtype):
        return op("min", op("max", cast(x, byte), int(info.min)), int(info.max))
    return op("sar" if info.min else "shr", op("shl", cast(x, byte), 4), 4)


def _reduce_precision(x: Expr, exponent_bits: int, mantissa_bits: int) -> Expr:
    """Rounds to even, in a format without subnormal numbers."""
    info, result = jnp.finfo(x.dtype), x
    if (spare := info.nmant - mantissa_bits) > 0:
        bits = bitcast(x, f"int{info.bits}")
        raised = add(bits, add(op("and", op("shr", bits, spare), 1), 2 ** (spare - 1) - 1))
        result = select(eq(x, x), bitcast(op("and", raised, -(2**spare)), x.dtype), x)
    if exponent_bits < info.nexp:
        size, highest = op("abs", result), 2 ** (exponent_bits - 1)
        result = select(lt(size, 2.0 ** (2 - highest)), op("copysign", 0, x), result)
        result = select(le(2.0**highest, size), op("copysign", math.inf, x), result)
    return result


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


def _erf_inv_ratio(t: float) -> float:
    """`erf_inv(x) / x` where `t = sqrt(4 - log(1 - x * x)) - 3`. For float32, `t` lies between -1 and 1.47."""
    x = math.sqrt(-math.expm1(4 - (t + 3) ** 2))
    return -statistics.NormalDist().inv_cdf((1 - x) / 2) / math.sqrt(2) / x


def _erf_inv(x: Expr) -> Expr:
    if x.dtype == "float32":  # Every normal draw comes here.
        t = sub(op("sqrt", sub(4, op("log", mul(sub(1, x), add(x, 1))))), 3)
        return mul(select(eq(op("abs", x), 1), math.inf, polynomial(t, fitted(_erf_inv_ratio, -1, 1.47, 13))), x)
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


_SAME = MATHS | {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", "lt", "le", "eq", "ne", "and", "or"}
_SAME |= {"xor", "not", "clz", "sqrt", "floor", "ceil"}
_RENAMED = dict(shift_left="shl", shift_right_logical="shr", shift_right_arithmetic="sar", population_count="popcount")

# Rules in terms of other primitives. They serve complex numbers too, unless those have a rule of their own.
_GENERIC: dict[str, Rule] = {
    "add_any": lambda x, y: apply("add", x, y),
    "square": lambda x: apply("mul", x, x),
    "one_minus_square": lambda x: apply("mul", *(apply(name, constant(1, x.dtype), x) for name in ("add", "sub"))),
    "integer_pow": _integer_pow,
    "fmuladd": _multiply_add,
    "polynomial": lambda x, *terms: functools.reduce(lambda total, c: _multiply_add(total, x, c), reversed(terms)),
}

_REAL: dict[str, Rule] = {
    **{name: functools.partial(op, name) for name in _SAME},
    **{name: functools.partial(op, short) for name, short in _RENAMED.items()},
    "gt": lambda x, y: lt(y, x),
    "ge": lambda x, y: le(y, x),
    "pow": lambda x, y: op("pow", x, cast(y, x.dtype)),
    "clamp": lambda low, x, high: op("min", op("max", x, low), high),
    # LLVM would test `< inf` in integer registers.
    "is_finite": lambda x: le(op("abs", x), float(jnp.finfo(x.dtype).max)),
    "log2": lambda x: div(op("log", x), math.log(2)),
    "rsqrt": lambda x: div(1, op("sqrt", x)),
    "logistic": lambda x: div(1, add(1, op("exp", op("neg", x)))),
    "sign": _sign,
    "round": _round,
    "digamma": _digamma,
    "erf_inv": _erf_inv,
    "complex": pair,
}

_PARAMETERS = {"integer_pow": "y", "round": "rounding_method"}


def apply(name: str, *arguments: Expr, extra: Sequence[object] = ()) -> Expr:
    """One element of the primitive `name`. `extra` holds the parameter that its rule takes, if any."""
    dtype = arguments[0].dtype
    if dtype in NARROW and name not in ("neg", "abs", "nextafter"):
        result = apply(name, *(cast(x, "float32") for x in arguments), extra=extra)
        return cast(result, dtype) if is_float(result.dtype) else result
    if is_complex(dtype) and name in complex_rules.RULES:
        return complex_rules.RULES[name](*(piece for argument in arguments for piece in parts(argument)))
    return (_GENERIC.get(name) or _REAL[name])(*arguments, *extra)


def combined(name: str, first: Value, second: Value) -> Value:
    return Value(first.shape, first.dtype, lambda index: apply(name, first.at(index), second.at(index)))


def rule(name: str, params: Params, dtypes: list[str], result: str) -> Rule | None:
    """The function from elements of the inputs to an element of the result, if the primitive has one."""
    if name == "convert_element_type":
        return lambda x: _convert(x, result)
    if name == "bitcast_convert_type":
        return lambda x: bitcast(x, result)
    if name == "select_n":
        return _choose
    if KEY in dtypes:  # Keys are compared as complex numbers are, by both parts.
        return (lambda x, y: complex_rules.RULES[name](*parts(x), *parts(y))) if name in ("eq", "ne") else None
    if name == "reduce_precision":
        return lambda x: _reduce_precision(x, params["exponent_bits"], params["mantissa_bits"])
    if not dtypes or name not in _GENERIC | (complex_rules.RULES if is_complex(dtypes[0]) else _REAL):
        return None
    if (name == "nextafter" and result in NARROW) or (name in ("exp2", "pow") and not is_float(result)):
        return None
    extra = [params[_PARAMETERS[name]]] if name in _PARAMETERS else []
    if params.get("out_dtype") is not None:
        return lambda *elements: apply(name, *(cast(element, result) for element in elements))
    return lambda *elements: apply(name, *elements, extra=extra)


def _choose(which: Expr, *cases: Expr) -> Expr:
    if len(cases) == 2:
        return select(cast(which, "bool"), cases[1], cases[0])
    result = cases[0]
    for number, case in enumerate(cases[1:], start=1):
        result = select(le(number, which), case, result)
    return result
