"""Casts from and to 8-bit floats as arithmetic on their bits, so that no target needs an instruction for them.

They round to even and keep subnormal numbers. As in XLA, nothing saturates: what is too large becomes an infinity, or
a NaN in a format that has none.
"""

import math

import jax.numpy as jnp
import numpy as np

from jaxfold._ir.algebra import add, bitcast, both, cast, eq, is_op, le, lt, maximum, minimum, op, select, sub
from jaxfold._ir.nodes import FLOAT8, Expr, Kernel
from jaxfold._ir.rewrite import with_expressions

_POWERS = "float8_e8m0fnu"  # Only an exponent: it has no sign and no zero.
_SIGN, _MAGNITUDE = 0x80, 0x7F
_MANTISSA, _BIAS, _INFINITY = 23, 127, 0x7F800000  # Those of float32.


def expand_float8(kernel: Kernel) -> Kernel:
    def expanded(node: Expr) -> Expr:
        if not is_op(node, "cast"):
            return node
        (x,) = node.children
        if node.dtype in FLOAT8:
            code = _power_code(x) if node.dtype == _POWERS else _code(x, node.dtype)
            return bitcast(cast(code, "uint8"), node.dtype)
        return _widened(x, node.dtype) if x.dtype in FLOAT8 else node

    return with_expressions(kernel, expanded)


def _code_of(value: float, dtype: str) -> int:
    return int(np.array(value, jnp.dtype(dtype)).view(np.uint8))


def _widened(x: Expr, dtype: str) -> Expr:
    if dtype == "bfloat16":  # It holds every value, so nothing is rounded.
        return bitcast(cast(op("shr", bitcast(_widened(x, "float32"), "uint32"), 16), "uint16"), dtype)
    if x.dtype == "float8_e5m2":  # The upper half of a float16.
        return cast(bitcast(op("shl", cast(bitcast(x, "uint8"), "uint16"), 8), "float16"), dtype)
    return cast(_power(x) if x.dtype == _POWERS else _value(x), dtype)


def _value(x: Expr) -> Expr:
    info, signed = jnp.finfo(x.dtype), cast(bitcast(x, "int8"), "int32")
    code = op("and", signed, _MAGNITUDE)
    normal = add(op("shl", code, _MANTISSA - info.nmant), (_BIAS - 1 + info.minexp) << _MANTISSA)
    # Read as a subnormal number, the code has no leading one and twice the scale. The right reading is the lesser.
    subnormal = op("fma", bitcast(normal, "float32"), 2, -float(info.tiny))
    size = bitcast(minimum(normal, bitcast(subnormal, "int32")), "float32")
    nan, beyond = _code_of(math.nan, x.dtype), _code_of(math.inf, x.dtype)
    if beyond != nan:
        size = select(eq(code, beyond), math.inf, size)
    is_nan = eq(signed, -_SIGN) if nan == _SIGN else eq(code, nan) if nan == beyond else lt(beyond, code)
    return op("copysign", select(is_nan, math.nan, size), bitcast(signed, "float32"))


def _code(x: Expr, dtype: str) -> Expr:
    info, bits = jnp.finfo(dtype), bitcast(x, "uint32")
    size, spare = op("and", bits, 2**31 - 1), _MANTISSA - info.nmant
    raised = add(size, add(op("and", op("shr", size, spare), 1), 2 ** (spare - 1) - 1))
    normal = sub(op("shr", raised, spare), (_BIAS - 1 + info.minexp) << info.nmant)
    # The last place of `magic` is the least subnormal number, so adding it rounds to those and counts them.
    magic = np.float32(float(info.smallest_subnormal) * 2**_MANTISSA)
    subnormal = sub(bitcast(add(op("abs", x), float(magic)), "uint32"), int(magic.view(np.uint32)))
    nan, beyond = _code_of(math.nan, dtype), _code_of(math.inf, dtype)
    code = minimum(select(lt(op("abs", x), float(info.tiny)), subnormal, normal), beyond)
    code = code if nan == beyond else select(eq(x, x), code, nan)
    signed = op("or", code, op("and", op("shr", bits, 24), _SIGN))
    return select(eq(code, 0), code, signed) if nan == _SIGN else signed  # There the NaN has the place of -0.


def _power(x: Expr) -> Expr:
    code = cast(bitcast(x, "uint8"), "uint32")
    bits = maximum(op("shl", code, _MANTISSA), 1 << _MANTISSA - 1)  # The least is subnormal in float32.
    return select(eq(code, 0xFF), math.nan, bitcast(bits, "float32"))


def _power_code(x: Expr) -> Expr:
    """A tie goes up."""
    bits, least = bitcast(x, "uint32"), 1 << _MANTISSA - 1
    code = select(le(bits, least), 0, op("shr", add(bits, least), _MANTISSA))
    return select(both(lt(0, bits), lt(bits, _INFINITY)), code, 0xFF)
