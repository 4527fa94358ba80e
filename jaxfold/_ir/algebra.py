"""Builds IR expressions, simplifying as it goes. These are the operations that a renderer must know:

any number   add sub mul div rem neg abs min max lt le eq ne, select, cast, bitcast
integers     and or xor not (booleans too), shl shr sar popcount clz
floats       fma sqrt floor ceil rint copysign, and those in `MATHS`

A pass may bring in `fused`, an `fma` that rounds once even where that is slow; `tf32`, which rounds to that; those in
`APPROXIMATE`; and `usually`, a condition as it is, with the hint that it seldom fails.
"""

import functools
import math
import operator
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from jaxfold._ir.nodes import (
    FLOAT8,
    HALVES,
    INDEX,
    NARROW,
    PAIRS,
    Axis,
    Buffer,
    Const,
    Expr,
    Index,
    Kept,
    Load,
    Map,
    Reduce,
    is_complex,
    is_float,
    points,
)

# Named as in C's math library.
MATHS = frozenset(
    "acos acosh asin asinh atan atan2 atanh cbrt cos cosh erf erfc exp exp2 expm1 lgamma log log1p nextafter pow sin "  # noqa: SIM905
    "sinh tan tanh".split()
)
APPROXIMATE = frozenset({"approximate_exp", "approximate_exp2", "approximate_div"})
TRUE: Expr = Const(True, "bool")
FALSE: Expr = Const(False, "bool")
ZERO: Expr = Const(0, INDEX)

OF_BOOLEANS = {"add": "or", "max": "or", "mul": "and", "min": "and"}
COMPARISONS = {"lt": operator.lt, "le": operator.le, "eq": operator.eq, "ne": operator.ne}
_EXACT: dict[str, Callable[..., int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "min": min,
    "max": max,
}
_INDEX_ONLY = {"div": operator.floordiv, "rem": operator.mod}  # Indices that are divided are never negative.


def op(name: str, *arguments: Expr | float) -> Expr:
    """Applies an operation to arguments of one type; Python numbers take that type."""
    dtype = next((argument.dtype for argument in arguments if isinstance(argument, Expr)), INDEX)
    args = [argument if isinstance(argument, Expr) else Const(argument, dtype) for argument in arguments]
    if dtype in NARROW:
        result = op(name, *[cast(argument, "float32") for argument in args])
        return result if name in COMPARISONS else cast(result, dtype)
    if dtype == "bool":
        name = OF_BOOLEANS.get(name, name)
    if (simpler := _simplified(name, args, dtype)) is not None:
        return simpler
    if name == "add" and is_float(dtype):  # The first rule of `rounding.py`.
        for other, product in args, args[::-1]:
            if is_op(product, "mul"):
                return Map("fma", (*product.children, other), dtype)
    return Map(name, args, "bool" if name in COMPARISONS else dtype)


add, sub, mul, div, rem = (functools.partial(op, name) for name in ("add", "sub", "mul", "div", "rem"))
minimum, maximum, lt, le, eq = (functools.partial(op, name) for name in ("min", "max", "lt", "le", "eq"))


def _simplified(name: str, args: list[Expr], dtype: str) -> Expr | None:
    values = [arg.value if isinstance(arg, Const) else None for arg in args]
    if len(known := [value for value in values if value is not None]) == len(args):
        if name in COMPARISONS:
            return Const(COMPARISONS[name](*known), "bool")
        if dtype == INDEX and name in _EXACT | _INDEX_ONLY:
            return Const((_EXACT | _INDEX_ONLY)[name](*known), dtype)
        if name in _EXACT and "int" in dtype and _holds(dtype, exact := _EXACT[name](*known)):
            return Const(exact, dtype)
        if dtype == "bool" and name == "not":
            return Const(not known[0], dtype)
    if len(args) != 2:
        return None
    if name == "sub" and dtype == INDEX and is_op(args[0], "add") and args[0].children[0] is args[1]:
        return args[0].children[1]
    for (same, value), other in zip(zip(args, values), reversed(args)):
        if value is None:
            continue
        if dtype == "bool" and name in ("and", "or"):
            return other if value == (name == "and") else same
        if (name, value) in (("add", 0), ("mul", 1)) or (same is args[1] and (name, value) in (("sub", 0), ("div", 1))):
            return other
        if (name, value) == ("and", 0):
            return same
        if is_float(dtype) and (name, value) in (("max", -math.inf), ("min", math.inf)):
            return other
        if dtype == INDEX and ((name, value) == ("mul", 0) or (same is args[1] and (name, value) == ("rem", 1))):
            return ZERO
    return None


def _holds(dtype: str, value: int) -> bool:
    limits = np.iinfo("int32" if dtype == INDEX else dtype)
    return limits.min <= value <= limits.max


def both(*masks: Expr | None) -> Expr:
    return functools.reduce(functools.partial(op, "and"), [mask for mask in masks if mask is not None], TRUE)


def is_op(expr: Expr, name: str) -> bool:
    return isinstance(expr, Map) and expr.op == name


def pair(first: Expr, second: Expr) -> Expr:
    return Map("pair", (first, second), next(dtype for dtype, part in PAIRS.items() if part == first.dtype))


def parts(expr: Expr) -> Index:
    """The real and the imaginary part of a complex number, the two words of a key, or else just `expr`."""
    return expr.children if expr.dtype in PAIRS else (expr,)


def joined(pieces: Sequence[Expr]) -> Expr:
    return pair(*pieces) if len(pieces) == 2 else pieces[0]


def part_dtypes(dtype: str) -> list[str]:
    return [PAIRS[dtype]] * 2 if dtype in PAIRS else [dtype]


def constant(value: complex, dtype: str) -> Expr:
    pieces = (complex(value).real, complex(value).imag) if dtype in PAIRS else (value.real,)
    return joined([Const(piece, kind) for piece, kind in zip(pieces, part_dtypes(dtype))])


def select(mask: Expr | None, yes: Expr | float, no: Expr | float) -> Expr:
    dtype = next(choice.dtype for choice in (yes, no) if isinstance(choice, Expr))
    yes, no = (choice if isinstance(choice, Expr) else constant(choice, dtype) for choice in (yes, no))
    if mask is None or mask is TRUE or yes is no:
        return yes
    if mask is FALSE:
        return no
    if dtype in PAIRS:
        return joined([select(mask, *choices) for choices in zip(parts(yes), parts(no))])
    return Map("select", (mask, yes, no), dtype)


def cast(expr: Expr, dtype: str) -> Expr:
    if expr.dtype == dtype:
        return expr
    if is_complex(dtype):
        return joined([cast(*piece) for piece in zip((*parts(expr), ZERO), part_dtypes(dtype))])
    if dtype == "bool":
        if is_op(expr, "cast") and expr.children[0].dtype == "bool":
            return expr.children[0]
        return functools.reduce(add, [op("ne", piece, 0) for piece in parts(expr)])
    expr = parts(expr)[0]
    if isinstance(expr, Const) and (is_float(dtype) or (not is_float(expr.dtype) and _holds(dtype, expr.value))):
        with np.errstate(over="ignore"):
            return Const(expr.value, dtype)
    if is_op(expr, "cast") and expr.dtype == "float32" and expr.children[0].dtype == dtype and dtype in NARROW:
        return expr.children[0]
    is_direct = "float32" in (expr.dtype, dtype) or (expr.dtype in FLOAT8 and dtype in HALVES)
    if not is_direct and (expr.dtype in NARROW or dtype in NARROW):
        expr = cast(expr, "float32")
    return expr if expr.dtype == dtype else Map("cast", (expr,), dtype)


def bitcast(expr: Expr, dtype: str) -> Expr:
    return expr if expr.dtype == dtype else Map("bitcast", (expr,), dtype)


def clamped(index: Expr, highest: int) -> Expr:
    """The nearest of `0, ..., highest` to an integer of any type, as an index."""
    if highest == 0:
        return ZERO
    if index.dtype == INDEX or highest < np.iinfo(index.dtype).max:
        index = minimum(index, highest)
    return cast(index if index.dtype.startswith("u") else maximum(index, 0), INDEX)


def in_range(index: Expr, extent: int) -> Expr:
    fits = index.dtype == INDEX or extent <= np.iinfo(index.dtype).max
    return both(le(0, index), lt(index, extent) if fits else None)


def neutral(name: str, dtype: str) -> Expr:
    """The identity of a reduction."""
    if name in ("add", "or", "xor", "mul") or dtype == "bool":
        return constant(name in ("mul", "and", "min"), dtype)
    if is_float(dtype):
        return Const(math.inf if name == "min" else -math.inf, dtype)
    limits = np.iinfo("int32" if dtype == INDEX else dtype)
    return Const({"min": limits.max, "max": limits.min, "and": -1 if limits.min else limits.max}[name], dtype)


def new_axis(extent: int, count: Expr | None = None) -> Expr:
    if isinstance(count, Const):
        extent, count = count.value, None
    return Axis(extent, count) if extent != 1 else ZERO


def reduce(name: str, axis: Expr, body: Expr, mask: Expr | None = None, *, ordered: bool = False) -> Expr:
    """Reduces `body` over the points of `axis` where `mask` holds.

    The terms may be regrouped, but each is formed as written: `(p / p.sum()) * q` is in range where `p * q` is not.
    """
    if is_complex(body.dtype):
        return joined([reduce(name, axis, piece, mask, ordered=ordered) for piece in parts(body)])
    if body.dtype in NARROW:
        return cast(reduce(name, axis, cast(body, "float32"), mask, ordered=ordered), body.dtype)
    if body.dtype == "bool":
        name = OF_BOOLEANS.get(name, name)
    if name == "add" and is_op(body, "neg") and is_op(product := body.children[0], "mul"):  # So that it can be fused.
        body = mul(op("neg", product.children[0]), product.children[1])
    empty = neutral(name, body.dtype)
    masked = select(mask, body, empty)
    if not isinstance(axis, Axis) or masked is empty:
        return masked
    if axis not in masked.axes and (name in ("min", "max", "and", "or")):
        return masked
    return Reduce(name, axis, select(mask, _unrounded(body), empty) if name == "add" else masked, ordered=ordered)


def _unrounded(term: Expr) -> Expr:
    """An outer product that is rounded to 16 bits only to be summed keeps its precision, as XLA allows."""
    if is_op(term, "cast") and is_op(rounded := term.children[0], "cast") and rounded.dtype in HALVES:
        exact = rounded.children[0]
        if exact.dtype == term.dtype and is_op(exact, "mul") and all(f.axes != exact.axes for f in exact.children):
            return exact
    return term


def reduce_all(name: str, axes: Sequence[Expr], body: Expr, mask: Expr | None = None) -> Expr:
    for axis in reversed(axes):
        body, mask = reduce(name, axis, body, mask), None
    return body


def keep(expr: Expr) -> Expr:
    """The same tile, computed once and stored."""
    if expr.dtype in PAIRS:
        return joined([keep(piece) for piece in parts(expr)])
    return Kept(expr, expr.axes) if isinstance(expr, Map | Reduce | Load) else expr


def polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Horner's rule; the constant term comes first."""
    result = constant(coefficients[-1], x.dtype)
    for coefficient in reversed(coefficients[:-1]):
        result = op("fma", result, x, coefficient)
    return result


@functools.cache
def fitted(function: Callable[[float], float], low: float, high: float, degree: int) -> list[float]:
    """The polynomial through `function` at the Chebyshev points."""
    fit = np.polynomial.Chebyshev.interpolate(np.vectorize(function), degree, (low, high))
    return fit.convert(kind=np.polynomial.Polynomial).coef.astype(float).tolist()


def offset_terms(buffer: Buffer, index: Index) -> dict[Expr | None, int]:
    """The offset of `buffer[index]` in elements, as a coefficient for each term; the key None holds the constant."""
    terms: dict[Expr | None, int] = {}

    def collect(expr: Expr, scale: int) -> None:
        if isinstance(expr, Const):
            terms[None] = terms.get(None, 0) + scale * expr.value
        elif is_op(expr, "add") or is_op(expr, "sub"):
            collect(expr.children[0], scale)
            collect(expr.children[1], scale if is_op(expr, "add") else -scale)
        elif is_op(expr, "mul") and isinstance(expr.children[1], Const):
            collect(expr.children[0], scale * expr.children[1].value)
        else:
            terms[expr] = terms.get(expr, 0) + scale

    for component, stride in zip(index, buffer.strides, strict=True):
        collect(component, stride)
    # A reshape splits an index into a quotient and a remainder, which the strides often put together again.
    for term in list(terms):
        if term is not None and is_op(term, "rem") and isinstance(divisor := term.children[1], Const):
            quotient = div(*term.children)
            if terms.get(quotient) == terms[term] * divisor.value:
                del terms[quotient]
                collect(term.children[0], terms.pop(term))
    return {term: scale for term, scale in terms.items() if scale}


def stride(buffer: Buffer, index: Index, axis: Expr) -> int | None:
    """How many elements apart neighbours along `axis` are, or None if that varies."""
    terms = offset_terms(buffer, index)
    irregular = any(term is not None and term is not axis and axis in term.axes for term in terms)
    return None if irregular else terms.get(axis, 0)


class Contraction(NamedTuple):
    """The sum of `left * right` where `mask` holds."""

    left: Expr
    right: Expr
    mask: Expr | None

    @property
    def rows(self) -> list[Axis]:
        return [axis for axis in self.left.axes if axis not in self.right.axes]

    @property
    def columns(self) -> list[Axis]:
        return self.swapped.rows

    @property
    def swapped(self) -> "Contraction":
        return Contraction(self.right, self.left, self.mask)

    @property
    def reuse(self) -> int:
        """How many products each element of the larger factor takes part in. Above 1, this is a matrix product."""
        return min(points(self.rows), points(self.columns))


def as_contraction(node: Expr) -> Contraction | None:
    if not isinstance(node, Reduce) or node.op != "add":
        return None
    body, mask = node.body, None
    if is_op(body, "select") and body.children[2] is neutral(node.op, node.dtype):
        mask, body, _ = body.children
    return Contraction(body.children[0], body.children[1], mask) if is_op(body, "mul") else None
