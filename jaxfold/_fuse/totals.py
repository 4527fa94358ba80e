"""Turns sums that depend on their siblings into totals that one pass can keep.

In `sum(exp(x - max(x)) / l * v)` the difference becomes a *gap*, the distance of `x` from the peak so far. The summand
is then `v * exp(gap)` times `1 / l`. The first is a total that can be repaired when the peak moves, and the second
multiplies it at the end.
"""

import functools
from collections.abc import Callable, Collection
from typing import NamedTuple

import numpy as np

from jaxfold._loop.slicing import Entangled
from jaxfold._loop.spec import wide
from jaxfold._terms.factoring import Basis, Expansion, are_equal, times
from jaxfold._terms.term import (
    BOOL,
    FALSE,
    TRUE,
    Term,
    axes_in,
    constant,
    containing,
    converted,
    make,
    select,
    subterms,
    term_rewriter,
)
from jaxfold._types import DType


class Peak(NamedTuple):
    """What sums are measured from, and no derivative needs to flow through."""

    kind: str  # "max" or "min" of the element, or its "scale": the largest size, but at least `worst`.
    element: Term

    @property
    def worst(self) -> float:
        return {"max": -np.inf, "min": np.inf, "scale": 2.0**-100}[self.kind]


class Total(NamedTuple):
    """What a loop keeps. A sum may be of `element * gap * exp(rate * gap + ...)`, with gaps from peaks.

    With a `scale` it is of `element / scale`, and the element is the scale's own, or that times another factor.
    """

    kind: str  # That of a `reduce` term, or "peak", "top_k", or "squares" of the distances from the mean.
    element: Term
    rates: tuple[tuple[Peak, Term], ...] = ()
    gap: Peak | None = None
    scale: Peak | None = None
    slots: Term | None = None  # The axis of the k best.

    @property
    def peaks(self) -> list[Peak]:
        return [*(peak for peak, _ in self.rates), *filter(None, [self.gap, self.scale])]

    @property
    def terms(self) -> list[Term]:
        return [self.element, *(rate for _, rate in self.rates), *(peak.element for peak in self.peaks)]

    def map(self, function: Callable[[Term], Term]) -> "Total":
        peak = lambda own: own._replace(element=function(own.element))
        rates = tuple((peak(own), rate) for own, rate in self.rates)
        gap, scale = (own and peak(own) for own in (self.gap, self.scale))
        return self._replace(element=function(self.element), rates=rates, gap=gap, scale=scale)


def result_of(total: Total, walked: Term, dtype: DType, number: int = 0) -> Term:
    """The term for the final value of a total, or for one of several."""
    axes = [axis for axis in axes_in(total.terms) if axis is not walked]
    return Term("total", [*axes, *(total.slots.axes if total.slots else ())], (total, number), dtype)


def peak_total(peak: Peak) -> Total:
    return Total("peak", peak.element, gap=peak)


def totals_in(terms: Collection[Term]) -> list[Total]:
    return list(dict.fromkeys(term.params[0] for term in subterms(terms) if term.op == "total"))


def _unwidened(term: Term) -> Term:
    is_cast = term.op == "convert" and term.is_float and term.args[0].is_float
    return _unwidened(term.args[0]) if is_cast and term.dtype.itemsize > term.args[0].dtype.itemsize else term


class Merger:
    """Rewrites the `reduce` terms over `walked`. `are_peaks` holds those whose derivative is not needed."""

    def __init__(self, walked: Term, grid: Collection[Term], are_peaks: Collection[Term]) -> None:
        self._walked, self._grid, self._are_peaks = walked, set(grid), are_peaks
        self._has_total = containing(lambda term: term.op == "total")
        self._gaps: dict[Term, tuple[Total, Term]] = {}  # The total that each is measured from, and its mask.
        self._offsets: set[Term] = set()
        self.merged = functools.cache(self._merged)

    def _merged(self, term: Term) -> Term:
        if term.op != "reduce" or term.bound != (self._walked,):
            return term.with_args(list(map(self.merged, term.args)))
        kind, body = term.params[1], self.merged(term.args[0])
        if self._has_total(body):
            if kind != "sum" or not body.is_float:
                raise Entangled
            return converted(self._dependent_sum(body), term.dtype)
        if term in self._are_peaks and set(term.axes) <= self._grid:
            return converted(self._final(peak_total(Peak(kind, _unwidened(body)))), term.dtype)
        if kind in ("sum", "prod") and body.is_float:
            return converted(self._final(Total(kind, body)), term.dtype)
        return result_of(Total(kind, body), self._walked, term.dtype)

    def _final(self, total: Total) -> Term:
        return result_of(total, self._walked, wide(total.element.dtype))

    def _is_outside(self, term: Term) -> bool:
        return self._walked not in term.axes and self._has_total(term)

    def _dependent_sum(self, body: Term) -> Term:
        is_double = any(term.dtype == np.float64 for term in subterms([body]))
        dtype = np.dtype(np.float64 if is_double else np.float32)
        body = term_rewriter(self._with_gap)(body)
        given = {gap: {Basis((gap,)): constant(1, dtype)} for gap in self._gaps}
        series = Expansion(dtype, given, self._is_outside)(body)
        summands = [self._summand(basis, coefficient) for basis, coefficient in series.items()]
        return functools.reduce(functools.partial(make, "add"), summands) if summands else constant(0, dtype)

    def _with_gap(self, term: Term) -> Term:
        """`x - r`, where `r` follows from the peak `m` or the mean `m` of `x`, becomes `gap + (m - r)`."""
        if term.op not in ("add", "sub") or not term.is_float or sum(map(self._is_outside, term.args)) != 1:
            return term
        side = int(self._is_outside(term.args[0]))
        own, row = term.args[side], term.args[1 - side]
        for total in totals_in([row]) if not self._has_total(own) else ():
            for x, mask in _spellings(total):
                if (scaled := _as_multiple(own, x, self._walked)) is None:
                    continue
                centre, dtype = self._final(total), wide(term.dtype)
                centre = centre if total.kind == "peak" else make("div", centre, self._walked.extent)
                gap = Term("gap", [self._walked], (total, mask), centre.dtype)
                self._gaps[gap] = total, mask
                sides = [converted(scaled(centre), dtype), converted(row, dtype)][:: 1 - 2 * side]
                moving = converted(scaled(gap), dtype)
                moving = make("neg", moving) if side and term.op == "sub" else moving
                if are_equal(
                    _undecorated(sides[0]), _undecorated(make("neg", sides[1]) if term.op == "add" else sides[1])
                ):
                    return Term("convert", [moving], (), term.dtype)
                if total.kind == "peak":
                    # A row with no finite peak has totals of 0 or inf, which no offset may turn into NaN.
                    offset = select(make("is_finite", centre), make(term.op, *sides), 0)
                    self._offsets.add(offset)
                    return Term("convert", [make("add", moving, offset)], (), term.dtype)
        return term

    def _summand(self, basis: Basis, element: Term) -> Term:
        gaps = [*basis.powers, *(gap for gap, _ in basis.rates)]
        if not gaps and basis.outside and not self._is_moderate(basis.outside):
            return self._weighted_mean(element, basis.outside)
        centres = [self._gaps[gap][0] for gap in gaps]
        for mask in (self._gaps[gap][1] for gap in gaps):
            if mask is not TRUE and assuming(mask, False)(element).value != 0:
                raise Entangled
        if any(centre.kind == "sum" for centre in centres):
            if basis.rates or basis.powers != (gaps[0],) * 2 or element.value is None:
                raise Entangled
            squares = self._final(Total("squares", _unwidened(centres[0].element)))
            found = times(converted(squares, element.dtype), element)
        else:
            peaks = [centre.gap for centre in centres if centre.gap]
            rates = tuple(zip(peaks[len(basis.powers) :], (rate for _, rate in basis.rates)))
            if len(basis.powers) > 1 or any(not _may_scale(peak, rate, self._grid) for peak, rate in rates):
                raise Entangled
            found = self._final(Total("sum", element, rates, peaks[0] if basis.powers else None))
        if basis.outside is None:
            return found
        if not self._is_moderate(basis.outside):
            raise Entangled
        return make("mul", found, term_rewriter(_guarded)(basis.outside))

    def _weighted_mean(self, element: Term, factor: Term) -> Term:
        """`sum(w / sum(w) * v)`. `w * v` could overflow, so the weights are divided by the largest one on the way."""
        divisor, sums = factor.args[-1], totals_in([factor])
        is_sum = all(
            term.op in ("total", "add", "max", "convert", "const")
            for term in subterms([divisor], lambda t: t.op == "total")
        )
        if (
            factor.op != "div"
            or factor.args[0].value != 1
            or not is_sum
            or len(sums) != 1
            or sums[0] != Total("sum", sums[0].element)
        ):
            raise Entangled
        weight = converted(_unwidened(sums[0].element), element.dtype)
        is_factor = element is weight or (element.op == "mul" and weight in element.args)
        if not is_factor or not set(weight.axes) <= {self._walked, *self._grid}:
            raise Entangled
        peak = Peak("scale", weight)
        return make(
            "mul", self._final(Total("sum", element, scale=peak)), make("div", self._final(peak_total(peak)), divisor)
        )

    def _is_moderate(self, factor: Term) -> bool:
        """Whether it may leave a sum with no harm to the range. A sum of weights of at most 1 lies in [1, length]."""

        def is_known(term: Term) -> bool:
            return term in self._offsets or term.op == "exp"

        inside = [term for term in subterms([factor], is_known) if term.op == "total"]
        is_mass = lambda total: total.rates and not total.gap and _is_indicator(total.element)
        return all(is_mass(term.params[0]) for term in inside)


def _spellings(total: Total) -> list[tuple[Term, Term]]:
    """What a gap from this total may be taken of, and where that is right."""
    is_mean = total.kind == "sum" and not total.peaks and total.element.is_float
    if not is_mean and not (total.kind == "peak" and total.peaks[0].kind != "scale"):
        return []
    x = _unwidened(total.element)
    if total.gap and x.op == "select_n" and x.args[0].dtype == BOOL and x.args[1].value == total.gap.worst:
        return [(x, TRUE), (_unwidened(x.args[2]), x.args[0])]
    return [(x, TRUE)]


def _as_multiple(term: Term, x: Term, walked: Term) -> Callable[[Term], Term] | None:
    """If the term is `x` times factors that do not change along the walk: the same product of another term."""
    if term is x:
        return lambda other: other
    if term.op not in ("mul", "div", "neg", "convert") or not term.args[0].is_float:
        return None
    side = int(term.op == "mul" and walked not in term.args[0].axes)
    others = [arg for n, arg in enumerate(term.args) if n != side]
    if any(walked in arg.axes for arg in others) or (inner := _as_multiple(term.args[side], x, walked)) is None:
        return None

    def scaled(other: Term) -> Term:
        own = converted(inner(other), wide(term.dtype))
        return own if term.op == "convert" else make(term.op, own, *(converted(arg, own.dtype) for arg in others))

    return scaled


def _undecorated(term: Term) -> Term:
    """A row's value without what changes nothing where the peak is finite."""

    def bare(own: Term) -> Term:
        if (
            own.op == "select_n"
            and own.args[0].op == "is_finite"
            and _unwidened(own.args[0].args[0]) is _unwidened(own.args[2])
        ):
            return own.args[2]
        is_peak = own.op == "stop_gradient" and all(total.kind == "peak" for total in totals_in([own]))
        return own.args[0] if is_peak and not any(each.op == "load" for each in subterms([own])) else own

    return term_rewriter(bare)(term)


def _may_scale(peak: Peak, rate: Term, grid: set[Term]) -> bool:
    """Whether `exp(rate * gap)` is one factor for a whole state, and is at most 1 as far as can be known."""
    return set(rate.axes) <= grid and (rate.value is None or (rate.value > 0) == (peak.kind == "max"))


def _is_indicator(term: Term) -> bool:
    if term.op in ("select_n", "mul"):
        return all(map(_is_indicator, term.args[term.op == "select_n" :]))
    return term.value in (0, 1) if term.op != "convert" else term.args[0].dtype == bool or _is_indicator(term.args[0])


def _guarded(term: Term) -> Term:
    """A sum of weights is 0 only in a row that is all masked, whose other totals are 0 too and must stay so."""
    if term.op not in ("div", "log") or not totals_in([term.args[-1]]):
        return term
    return term.with_args([*term.args[:-1], select(make("eq", term.args[-1], 0), 1, term.args[-1])])


def assuming(condition: Term, holds: bool) -> Callable[[Term], Term]:
    """Simplifies terms for the elements at which a mask is true, or false. In those, a NaN may vanish."""

    def absorbed(term: Term) -> Term:
        if holds or not term.is_float or term.op not in ("add", "sub", "mul", "div"):
            return term
        for side, arg in enumerate(term.args):
            if term.op in ("mul", "div") and arg.value == 0 and (term.op == "mul" or side == 0):
                return arg
            if term.op in ("add", "sub") and arg.value is not None and np.isinf(arg.value):
                return make("neg", arg) if term.op == "sub" and side else arg
        return term

    is_negated = condition.op == "not"
    return term_rewriter(
        absorbed, {condition.args[0] if is_negated else condition: TRUE if holds != is_negated else FALSE}
    )
