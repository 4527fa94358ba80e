"""How a term responds when one of the values in it moves. Online passes and derived shares both rest on this.

Write `d` for the move. A term is expanded into a sum of `coefficient * outside * d**n * exp(rate * d)`, where only
the coefficient may be any formula that does not move. In a softmax with a running maximum `m` and a sum `l`:

| term | with | is | so |
| --- | --- | --- | --- |
| `exp(x - m) / l * v` | `x - m` as `d`, and `l` outside | `v * (1 / l) * exp(d)` | its sum is repaired when `m` grows |
| `a.l * exp(a.m - m)` | `m + d` for `m` | `... * exp(-d)` | `l` shrinks by that factor as `m` moves |
| `m + log(l)` | both of those | `m + d + log(l) - d` | no derivative needs to follow `m` |
"""

import functools
import math
from collections.abc import Callable, Mapping
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np

from jaxfold._loop.slicing import Entangled
from jaxfold._loop.spec import wide
from jaxfold._terms.term import BOOL, Term, axes_in, constant, containing, converted, make, select
from jaxfold._types import DType

_MOST_SUMMANDS = 16
_SCALES = np.array([1, 1, 1, 1, 1e-40, 1e-15, 1e15, 1e40])  # Of the samples. At one of them, any added constant shows.
_ARITHMETIC: dict[str, Callable[..., np.ndarray]] = {"add": np.add, "sub": np.subtract, "neg": np.negative}
_ARITHMETIC |= {"mul": np.multiply, "div": np.divide, "convert": np.copy}
_POWERS = {"square": 2.0, "sqrt": 0.5, "rsqrt": -0.5, "abs": 1.0}


class Basis(NamedTuple):
    """All of a summand but its coefficient. A move is named by a term."""

    powers: tuple[Term, ...] = ()
    rates: tuple[tuple[Term, Term], ...] = ()  # Each move in the exponent, with its factor.
    outside: Term | None = None


STILL = Basis()
Series = dict[Basis, Term]


def times(a: Term, b: Term) -> Term:
    return b if a.value == 1 else a if b.value == 1 else make("mul", a, b)


def _samples(root: Term) -> np.ndarray:
    """Its values if each part that is no arithmetic had random ones. Formulas with equal samples are equal."""

    @functools.cache
    def of(term: Term) -> np.ndarray:
        if term.value is not None:
            return np.full(len(_SCALES), term.value.real, np.float64)
        if term.op not in _ARITHMETIC or not term.args[0].is_float:
            return np.random.default_rng(term.serial).uniform(1, 2, len(_SCALES)) * _SCALES
        return _ARITHMETIC[term.op](*map(of, term.args))

    with np.errstate(all="ignore"):
        return of(root)


def are_equal(a: Term, b: Term) -> bool:
    """As formulas, up to the rounding of their constants."""
    return a is b or np.allclose(_samples(a), _samples(b), rtol=4 * float(jnp.finfo(wide(a.dtype)).eps), atol=0)


class Expansion:
    """Expands terms in the moves of `given`, with coefficients of one float type. What it cannot is `Entangled`.

    With `is_outside`, the series equals the term, and what that function accepts is kept apart. Without it, the series
    only has the term's derivatives along the moves, so integers and `stop_gradient` stand still.
    """

    def __init__(
        self,
        dtype: DType,
        given: Mapping[Term, Series],
        is_outside: Callable[[Term], bool] | None = None,
        positive: Callable[[Term], bool] = lambda term: False,
    ) -> None:
        self._dtype, self._known, self._is_outside, self._positive = dtype, dict(given), is_outside, positive
        self._moves = containing(lambda term: term in given or bool(is_outside and is_outside(term)))
        self._one, self._rates, self._axes = constant(1, dtype), list[Term](), set(axes_in(given))

    def __call__(self, term: Term) -> Series:
        if term not in self._known:
            self._known[term] = self._expand(term)
            if len(self._known[term]) > _MOST_SUMMANDS:
                raise Entangled
        return self._known[term]

    def stands_still(self, term: Term) -> bool:
        try:
            return set(self(term)) <= {STILL}
        except Entangled:
            return False

    def _expand(self, term: Term) -> Series:
        own = lambda: converted(term, self._dtype)
        if not self._moves(term):
            return {} if term.value == 0 else {STILL: own()}
        if self._is_outside and self._is_outside(term) and term.is_float:
            return {Basis(outside=own()): self._one}
        if not self._is_outside and (term.op == "stop_gradient" or not jnp.issubdtype(term.dtype, jnp.inexact)):
            return {STILL: own()}
        if not term.is_float:
            raise Entangled
        if term.op == "select_n" and term.args[0].dtype == BOOL:
            return self._chosen(*term.args)
        if not self._is_outside and all(map(self.stands_still, term.args)):
            return {STILL: own()}
        first, last = self(term.args[0]), self(term.args[-1])
        match term.op:
            case "convert":
                return first
            case "neg":
                return {basis: make("neg", coefficient) for basis, coefficient in first.items()}
            case "add" | "sub":
                return self._sum(first, last, term.op)
            case "mul":
                return self._product(first, last)
            case "div":
                basis, divisor = self._single(last)
                quotients = {own: c if divisor.value == 1 else make("div", c, divisor) for own, c in first.items()}
                return self._product(quotients, {self._power(basis, -1): self._one})
            case "exp" | "exp2":
                return self._exponential(first, 1 if term.op == "exp" else math.log(2))
            case "square" | "integer_pow" if dict(term.params[1]).get("y", 2) == 2:
                return self._product(first, first)
        if self._is_outside:
            raise Entangled
        return self._response(term, first, last)

    def _response(self, term: Term, first: Series, last: Series) -> Series:
        """The rules in which a coefficient is not the term's value, or not for sure."""
        own = converted(term, self._dtype)
        if term.op in ("max", "min"):
            return self._chosen(make("gt" if term.op == "max" else "lt", *term.args), *term.args[::-1])
        basis, _ = self._single(self._product(first, last) if term.op == "dot" else first)
        if term.op in ("log", "log2"):
            scale = constant(1 if term.op == "log" else 1 / math.log(2), self._dtype)
            return {STILL: own} | {Basis((move,)): times(rate, scale) for move, rate in basis.rates}
        if term.op in _POWERS or term.op == "integer_pow":
            return {self._power(basis, _POWERS.get(term.op) or dict(term.params[1])["y"]): own}
        is_linear = term.op == "dot" or (term.op == "reduce" and term.params[1] in ("sum", "max", "min"))
        if is_linear and set(term.bound).isdisjoint(axes_in(each for pair in basis.rates for each in pair)):
            return {basis: own}
        raise Entangled

    def _single(self, series: Series) -> tuple[Basis, Term]:
        if len(series) != 1 or next(iter(series)).powers:
            raise Entangled
        return next(iter(series.items()))

    def _sum(self, first: Series, second: Series, op: str = "add") -> Series:
        total = dict(first)
        for basis, coefficient in second.items():
            negated = make("neg", coefficient)
            if basis not in total:
                total[basis] = coefficient if op == "add" else negated
            elif basis.powers and are_equal(total[basis], negated if op == "add" else coefficient):
                del total[basis]
            else:
                total[basis] = make(op, total[basis], coefficient)
        return total

    def _with_rates(self, *rates: tuple[Term, Term]) -> tuple[tuple[Term, Term], ...]:
        """Adds up the rates of each move. Equal ones become the same term."""
        total: Series = functools.reduce(self._sum, ({Basis((move,)): rate} for move, rate in rates), {})
        found = []
        for basis, rate in total.items():
            self._rates.append(rate)
            found.append((basis.powers[0], next(known for known in self._rates if are_equal(known, rate))))
        return tuple(sorted(found, key=lambda pair: pair[0].serial))

    def _product(self, first: Series, second: Series) -> Series:
        total: Series = {}
        for a, left in first.items():
            for b, right in second.items():
                outside = times(a.outside, b.outside) if a.outside and b.outside else a.outside or b.outside
                powers = tuple(sorted([*a.powers, *b.powers], key=lambda move: move.serial))
                total = self._sum(
                    total, {Basis(powers, self._with_rates(*a.rates, *b.rates), outside): times(left, right)}
                )
        return total

    def _power(self, basis: Basis, exponent: float) -> Basis:
        """Of a basis with an outside factor, only the reciprocal is taken."""
        rates = ((move, times(rate, constant(exponent, self._dtype))) for move, rate in basis.rates)
        return Basis((), self._with_rates(*rates), basis.outside and make("div", 1, basis.outside))

    def _exponential(self, series: Series, scale: float) -> Series:
        rates, outside, own = [], [], self._one
        for basis, coefficient in series.items():
            factor = times(coefficient, constant(scale, self._dtype))
            if basis.rates or len(basis.powers) + bool(basis.outside) > 1:
                raise Entangled
            if basis.powers:
                rates.append((basis.powers[0], factor))
            elif not self._is_outside:
                own = make("exp", factor)
            # Apart from the rest of the exponent, an element's own part could overflow.
            elif self._is_outside(whole := times(factor, basis.outside or self._one)) or whole.value is not None:
                outside.append(whole)
            else:
                raise Entangled
        exponent = functools.reduce(functools.partial(make, "add"), outside) if outside else None
        return {Basis((), self._with_rates(*rates), exponent and make("exp", exponent)): own}

    def _chosen(self, condition: Term, no: Term, yes: Term) -> Series:
        if self._moves(condition):
            if self._is_outside:
                raise Entangled
            is_of_row = set(condition.axes) <= self._axes
            if (
                is_of_row
                and (usual := self._usually(condition)) is not None
                and self.stands_still(no if usual else yes)
            ):
                return self(yes if usual else no)
        zero = constant(0, self._dtype)
        bases = dict.fromkeys([*self(yes), *self(no)])
        return {basis: select(condition, self(yes).get(basis, zero), self(no).get(basis, zero)) for basis in bases}

    def _usually(self, condition: Term) -> bool | None:
        """The outcome of a guard against an empty or infinite row, in every other row."""
        if condition.op == "is_finite" or (condition.op in ("eq", "ne") and len(set(condition.args)) == 1):
            return condition.op != "ne"
        if condition.op == "not":
            return None if (inner := self._usually(condition.args[0])) is None else not inner
        if condition.op not in ("eq", "ne", "gt", "le") or (limit := condition.args[1].value) is None:
            return None
        tested, is_equality = condition.args[0], condition.op in ("eq", "ne")
        if not tested.is_float:
            return None
        is_scaled = limit == 0 and all(basis.rates for basis in self(tested))
        if (
            limit == -np.inf
            or (is_equality and (limit == np.inf or is_scaled))
            or (is_scaled and self._positive(tested))
        ):
            return condition.op in ("ne", "gt")
        return None
