"""A `Term` is one element of an array, as a formula in axes. Equal formulas are the same object.

For `p = jnp.exp(x @ y.T)`, the element `p[i, j]` is `exp(dot[k](load x[i, k], load y[j, k]))`.

| op | args | params |
| --- | --- | --- |
| `const` | | its bytes |
| `axis` | | what it belongs to, its extent, and whether it may be split |
| `load` | an index for each dimension | the `Wire` |
| `ravel` | axes, which count in row-major order | their extents |
| `reduce`, `dot` | the summand, or its two factors | the axes that it binds, then the operation or the precision |
| `concat` | an index, then the pieces | the axis that each piece runs along |
| an elementwise primitive | its operands | none if it is in `PLAIN`; else how to bind it, and which result |
"""

from __future__ import annotations

import functools
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.typing import ArrayLike, DTypeLike

from jaxfold._types import DType, Tree

INT, BOOL = np.dtype(np.int32), np.dtype(bool)
COMPARISONS = {"lt": operator.lt, "le": operator.le, "gt": operator.gt, "ge": operator.ge}
COMPARISONS |= {"eq": operator.eq, "ne": operator.ne}
# The operations that the algebra knows, as JAX computes them.
PLAIN: dict[str, Callable[..., jax.Array]] = {
    name: getattr(lax, name)
    for name in (*COMPARISONS, "abs", "add", "div", "exp", "is_finite", "log", "max", "min", "mul", "neg", "rem", "sub")
}
PLAIN |= {"and": lax.bitwise_and, "or": lax.bitwise_or, "not": lax.bitwise_not}
PLAIN |= {"select_n": lax.select_n, "stop_gradient": lax.stop_gradient}
_ON_CONSTANTS: dict[str, Callable[..., ArrayLike]] = {
    **COMPARISONS,
    **{"abs": np.abs, "add": np.add, "is_finite": np.isfinite, "max": np.maximum, "min": np.minimum},
    **{"mul": np.multiply, "neg": np.negative, "sub": np.subtract, "stop_gradient": np.copy},
    **{"and": np.bitwise_and, "or": np.bitwise_or, "not": np.invert},
}
_ON_FLOATS: dict[str, Callable[..., ArrayLike]] = {"div": np.divide, "exp": np.exp, "log": np.log}

Span = tuple[int, int]  # The least and the greatest value.


class Term:
    op: str
    args: tuple[Term, ...]
    params: tuple[Tree, ...]
    dtype: DType
    axes: tuple[Term, ...]  # Those that it varies along, in the order in which they first occur.
    serial: int

    _made: weakref.WeakValueDictionary[Hashable, Term] = weakref.WeakValueDictionary()  # noqa: RUF012
    _serials = itertools.count()

    def __new__(cls, op: str, args: Sequence[Term], params: tuple[Hashable, ...], dtype: DType) -> Term:
        key = op, tuple(arg.serial for arg in args), params, dtype
        if (term := cls._made.get(key)) is None:
            term = super().__new__(cls)
            term.op, term.args, term.params, term.dtype, term.serial = (
                op,
                tuple(args),
                params,
                dtype,
                next(cls._serials),
            )
            term.axes = (term,) if op == "axis" else tuple(axis for axis in axes_in(args) if axis not in term.bound)
            cls._made[key] = term
        return term

    @property
    def bound(self) -> tuple[Term, ...]:
        return self.params[0] if self.op in ("reduce", "dot", "concat") else ()

    @property
    def extent(self) -> int:
        """Of an axis."""
        return self.params[1]

    @functools.cached_property
    def value(self) -> np.floating | None:
        """Of a constant. It is a scalar of the term's own type, which need not be a float."""
        return np.frombuffer(self.params[0], self.dtype)[0] if self.op == "const" else None

    @property
    def is_float(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.floating)

    @property
    def is_integer(self) -> bool:
        return jnp.issubdtype(self.dtype, jnp.integer)

    @functools.cached_property
    def exact_span(self) -> Span | None:
        """Of an integer, if it is sure not to have wrapped round in its last operation."""
        found, limits = _span(self), jnp.iinfo(self.dtype)
        return found if found and limits.min <= found[0] and found[1] <= limits.max else None

    @property
    def span(self) -> Span:
        return self.exact_span or (int(jnp.iinfo(self.dtype).min), int(jnp.iinfo(self.dtype).max))

    def with_args(self, args: Sequence[Term]) -> Term:
        if tuple(args) == self.args:
            return self
        if self.op == "convert":
            return converted(args[0], self.dtype)
        return (
            make(self.op, *args)
            if self.op in PLAIN and not self.params
            else Term(self.op, args, self.params, self.dtype)
        )

    def __repr__(self) -> str:
        if self.op in ("const", "axis"):
            return str(self.value) if self.op == "const" else f"i{self.serial}"
        return f"{self.op}({', '.join(map(repr, self.args))})"


def axes_in(terms: Iterable[Term]) -> tuple[Term, ...]:
    return tuple(dict.fromkeys(axis for term in terms for axis in term.axes))


def points_of(axes: Iterable[Term]) -> int:
    return math.prod(axis.extent for axis in axes)


def constant(value: ArrayLike, dtype: DTypeLike) -> Term:
    with np.errstate(all="ignore"):
        array = np.asarray(value).astype(dtype)
    return Term("const", (), (array.tobytes(),), array.dtype)


TRUE, FALSE, ZERO = constant(True, BOOL), constant(False, BOOL), constant(0, INT)


def new_axis(owner: Hashable, extent: int, *, may_split: bool = True) -> Term:
    """An axis of one point is the constant 0."""
    return ZERO if extent == 1 else Term("axis", (), (owner, extent, may_split), INT)


def ravelled(axes: Sequence[Term]) -> Term:
    return Term("ravel", axes, tuple(axis.extent for axis in axes), INT) if len(axes) > 1 else axes[0] if axes else ZERO


def digits(index: Term) -> tuple[Term, ...] | None:
    """The axes of an index that does nothing but count through them."""
    if index.op == "ravel" and all(axis.op == "axis" for axis in index.args):
        return index.args
    return index.axes if index.op == "axis" or index is ZERO else None


def converted(term: Term, dtype: DTypeLike) -> Term:
    dtype = np.dtype(dtype)
    if term.dtype == dtype:
        return term
    is_real = not jnp.issubdtype(term.dtype, jnp.complexfloating)
    if term.value is not None and is_real and not (term.is_float and jnp.issubdtype(dtype, jnp.integer)):
        return constant(term.value, dtype)
    return make("ne", term, 0) if dtype == BOOL else Term("convert", (term,), (), dtype)


def select(condition: Term, yes: Term | float, no: Term | float) -> Term:
    return make("select_n", condition, no, yes)


def all_of(conditions: Iterable[Term]) -> Term:
    return functools.reduce(functools.partial(make, "and"), conditions, TRUE)


def make(op: str, *operands: Term | float) -> Term:
    """An operation of `PLAIN`, simplified in ways that change no result. Numbers take the type of the last term."""
    dtype = [operand for operand in operands if isinstance(operand, Term)][-1].dtype
    args = [operand if isinstance(operand, Term) else constant(operand, dtype) for operand in operands]
    dtype = BOOL if op in COMPARISONS or op == "is_finite" else dtype
    return _simplified(op, args, dtype) or Term(op, args, (), dtype)


def _simplified(op: str, args: list[Term], dtype: DType) -> Term | None:
    a, b = args[0], args[-1]
    if op == "select_n":
        if a.value is not None or len(set(args[1:])) == 1:
            return args[1 + min(max(int(a.value or 0), 0), len(args) - 2)]
        if a.dtype == dtype == BOOL and (args[1].value is not None or b.value is not None):
            return (
                make("or", make("and", a, b), make("and", make("not", a), args[1]))
                if b is not TRUE
                else make("or", a, args[1])
            )
        return None
    rule = _ON_CONSTANTS.get(op) or (_ON_FLOATS.get(op) if a.is_float else None)
    if rule and all(arg.value is not None for arg in args) and a.dtype.kind != "c":
        with np.errstate(all="ignore"):
            return constant(rule(*(arg.value for arg in args)), dtype)
    if op in COMPARISONS and b.value is not None and (choice := _choice_of_constants(a)):
        return select(choice[0], make(op, choice[1], b), make(op, choice[2], b))
    if op == "not" and a.op == "not":
        return a.args[0]
    for one, other in ((a, b), (b, a)) if len(args) == 2 else ():
        if op in ("and", "or") and dtype == BOOL and other.value is not None:
            return one if bool(other.value) == (op == "and") else other
        if op in ("max", "min") and a.is_float and other.value == (-np.inf if op == "max" else np.inf):
            return one
    return _of_integers(op, a, b) if a.is_integer and len(args) == 2 else None


def _choice_of_constants(term: Term) -> tuple[Term, Term, Term] | None:
    """A condition and the two numbers that it chooses between, as in a mask of floats."""
    if term.op == "convert" and term.args[0].dtype == BOOL:
        return term.args[0], constant(1, term.dtype), constant(0, term.dtype)
    if term.op == "select_n" and term.args[0].dtype == BOOL and all(arg.value is not None for arg in term.args[1:]):
        return term.args[0], term.args[2], term.args[1]
    if term.op == "convert" and (choice := _choice_of_constants(term.args[0])):
        return choice[0], converted(choice[1], term.dtype), converted(choice[2], term.dtype)
    if term.op == "mul" and all(arg.op == "convert" and arg.args[0].dtype == BOOL for arg in term.args):
        return all_of(arg.args[0] for arg in term.args), constant(1, term.dtype), constant(0, term.dtype)
    return None


def _of_integers(op: str, a: Term, b: Term) -> Term | None:
    (low, high), (other_low, other_high) = a.span, b.span
    if op in ("lt", "le", "gt", "ge"):
        outcomes = {COMPARISONS[op](low, other_high), COMPARISONS[op](high, other_low)}
        return constant(outcomes.pop(), BOOL) if len(outcomes) == 1 else None
    if op in ("min", "max") and (high <= other_low or other_high <= low):
        return a if (high <= other_low) == (op == "min") else b
    if b.value is not None and b.value == {"add": 0, "sub": 0, "mul": 1, "div": 1}.get(op):
        return a
    if a.value is not None and a.value == {"add": 0, "mul": 1}.get(op):
        return b
    if op in ("div", "rem") and b.value is not None and low >= 0 and high < other_low:
        return constant(0, a.dtype) if op == "div" else a
    return None


def _span(term: Term) -> Span | None:
    if term.value is not None:
        return int(term.value), int(term.value)
    if term.op in ("axis", "ravel"):
        return (0, points_of(term.axes) - 1) if digits(term) else None
    operands = term.args[1:] if term.op == "select_n" else term.args
    if term.op not in (*PLAIN, "convert") or not all(arg.is_integer for arg in operands):
        return None
    spans = [arg.span for arg in operands]
    (low, high), (other_low, other_high) = spans[0], spans[-1]
    match term.op:
        case "add" | "sub" | "mul" | "min" | "max":
            function = {"min": min, "max": max}.get(term.op) or getattr(operator, term.op)
            corners = [function(a, b) for a in spans[0] for b in spans[1]]
            return min(corners), max(corners)
        case "convert" | "select_n":
            return min(low for low, _ in spans), max(high for _, high in spans)
        case "neg":
            return -high, -low
        case "abs":
            return max(low, -high, 0), max(high, -low)
        case "div" | "rem" if low >= 0 and other_low > 0:
            return (low // other_high, high // other_low) if term.op == "div" else (0, other_high - 1)
    return None


def subterms(roots: Iterable[Term], stop: Callable[[Term], bool] = lambda term: False) -> Iterator[Term]:
    """Each once, and before its operands. Those of a term for which `stop` holds are left out."""
    seen, pending = set(), list(roots)[::-1]
    while pending:
        if (term := pending.pop()) not in seen:
            seen.add(term)
            yield term
            pending += () if stop(term) else term.args[::-1]


def term_rewriter(rule: Callable[[Term], Term], given: Mapping[Term, Term] | None = None) -> Callable[[Term], Term]:
    """Replaces the terms in `given`, and applies `rule` to each other one once its operands are rewritten."""
    done = dict(given or {})

    def rewrite(term: Term) -> Term:
        if term not in done:
            done[term] = rule(term.with_args(list(map(rewrite, term.args))))
        return done[term]

    return rewrite


def substituting(given: Mapping[Term, Term]) -> Callable[[Term], Term]:
    """An axis that a reduction binds may only be replaced by another axis."""

    def rebound(term: Term) -> Term:
        if not any(axis in given for axis in term.bound):
            return term
        return Term(
            term.op, term.args, (tuple(given.get(axis, axis) for axis in term.bound), *term.params[1:]), term.dtype
        )

    return term_rewriter(rebound, given)


def containing(is_wanted: Callable[[Term], bool], beyond: Collection[str] = ()) -> Callable[[Term], bool]:
    """Tells whether a term has such a one inside, not counting what lies within the operations `beyond`."""

    @functools.cache
    def contains(term: Term) -> bool:
        return is_wanted(term) or (term.op not in beyond and any(map(contains, term.args)))

    return contains
