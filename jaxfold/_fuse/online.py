"""The reducer that keeps some peaks, and sums that are measured from them."""

import functools
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._fuse.totals import Peak, Total, peak_total
from jaxfold._loop.spec import wide
from jaxfold._terms.evaluation import Evaluator, Labelled
from jaxfold._terms.term import Term, axes_in, constant
from jaxfold._types import Arrays


class _State(NamedTuple):
    peaks: Arrays
    sums: Arrays
    # An element's sum is its vector times its weight. Scaling the weight alone keeps a matrix product of the vectors.
    weights: Arrays
    is_element: Arrays


class Online:
    """Its functions take and give flat states, and compute rates with the evaluator that they are given."""

    def __init__(self, totals: Sequence[Total], outer: Sequence[Term]) -> None:
        self.peaks = list(dict.fromkeys(peak for total in totals for peak in total.peaks))
        sums = [total for total in totals if total.kind == "sum"]
        # Moving the peak adds to a sum of gaps a multiple of the same sum without them.
        self.sums = list(dict.fromkeys([*sums, *(total._replace(gap=None) for total in sums)]))
        self._axes = {total: tuple(a for a in axes_in(total.terms) if a not in outer) for total in self.sums}
        self._factors = {total: pair for total in self.sums if not total.gap and (pair := _factors(total, outer))}
        self.count = len(self.peaks) + len(self.sums) + len(self._factors) + bool(self._factors)

    def _split(self, leaves: Arrays) -> _State:
        first, second = len(self.peaks), len(self.peaks) + len(self.sums)
        third = second + len(self._factors)
        return _State(leaves[:first], leaves[first:second], leaves[second:third], leaves[third:])

    def _merged(self, peaks: Arrays, sums: Arrays) -> list[jax.Array]:
        weights = [jnp.zeros((), total.element.dtype) for total in self._factors]
        return [*peaks, *sums, *weights, *[jnp.zeros((), bool)] * bool(weights)]

    def identity(self) -> list[jax.Array]:
        peaks = [jnp.full((), peak.worst, wide(peak.element.dtype)) for peak in self.peaks]
        shapes = ([axis.extent for axis in self._axes[total]] for total in self.sums)
        return self._merged(peaks, [jnp.zeros(shape, total.element.dtype) for total, shape in zip(self.sums, shapes)])

    def lift(self, evaluate: Evaluator) -> list[jax.Array]:
        peaks = [_lifted(peak, evaluate.array(peak.element).astype(wide(peak.element.dtype))) for peak in self.peaks]
        own = (self._factors.get(total, (None, total.element))[1] for total in self.sums)
        sums = [evaluate(term).along(self._axes[total]) for term, total in zip(own, self.sums)]
        sums = [jnp.zeros_like(array) if total.gap else array for array, total in zip(sums, self.sums)]
        weights = [evaluate.array(weight) for weight, _ in self._factors.values()]
        return [*peaks, *sums, *weights, *[jnp.ones((), bool)] * bool(weights)]

    def combine(self, evaluate: Evaluator, first: Arrays, second: Arrays) -> list[jax.Array]:
        a, b = self._split(first), self._split(second)
        peaks = [
            lax.stop_gradient((lax.min if own.kind == "min" else lax.max)(*pair))
            for own, *pair in zip(self.peaks, a.peaks, b.peaks)
        ]
        return self._merged(peaks, list(map(lax.add, self._from(evaluate, a, peaks), self._from(evaluate, b, peaks))))

    def share(self, evaluate: Evaluator, part: Arrays, total: Arrays) -> list[jax.Array]:
        peaks = self._split(total).peaks
        return self._merged(peaks, self._from(evaluate, self._split(part), peaks))

    def _from(self, evaluate: Evaluator, state: _State, peaks: Arrays) -> list[jax.Array]:
        """The sums of a state, measured from peaks that are at least as good as its own."""
        olds, sums = dict(zip(self.peaks, state.peaks)), dict(zip(self.sums, state.sums))
        weights = dict(zip(self._factors, state.weights))
        news = dict(zip(self.peaks, peaks))
        gaps = {own: olds[own] - jnp.where(jnp.isfinite(new), new, 0) for own, new in news.items()}

        @functools.cache
        def scale(rates: tuple[tuple[Peak, Term], ...]) -> jax.Array:
            # A rate that is not known may be 0, or have a derivative. Neither may meet the gap of an empty state.
            empty = {peak: olds[peak] == peak.worst for peak, rate in rates if rate.value is None}
            own = (jnp.where(empty[peak], 0, gaps[peak]) if peak in empty else gaps[peak] for peak, _ in rates)
            scaled = (gap if rate.value == 1 else gap * evaluate.array(rate) for gap, (_, rate) in zip(own, rates))
            factor = jnp.exp(functools.reduce(jnp.add, scaled))
            return jnp.where(functools.reduce(jnp.logical_or, empty.values()), 0, factor) if empty else factor

        moved = {}
        for total, amount in sums.items():
            factors = [scale(total.rates)] if total.rates else []
            if total in weights:
                factors.append(jnp.where(state.is_element[0], weights[total], olds[total.scale] if total.scale else 1))
            factors += [1 / news[total.scale]] if total.scale else []
            moved[total] = amount * functools.reduce(jnp.multiply, factors).astype(amount.dtype) if factors else amount
        for total in self.sums:
            if total.gap:
                base, gap = total._replace(gap=None), gaps[total.gap]
                # An infinite gap adds nothing where there is no weight.
                weightless = [sums[base] == 0, *(olds[peak] == peak.worst for peak, _ in total.rates)]
                weightless += [state.is_element[0] & (weights[base] == 0)] if base in weights else []
                gap = jnp.where(functools.reduce(jnp.logical_or, weightless) & ~jnp.isfinite(gap), 0, gap)
                moved[total] += moved[base] * gap.astype(moved[base].dtype)
        return list(moved.values())

    def finals(self, leaves: Arrays) -> dict[Total, Labelled]:
        state = self._split(leaves)
        peaks = {peak_total(own): Labelled(array) for own, array in zip(self.peaks, state.peaks)}
        return peaks | {total: Labelled(array, self._axes[total]) for total, array in zip(self.sums, state.sums)}


def _lifted(peak: Peak, element: jax.Array) -> jax.Array:
    return lax.stop_gradient(jnp.clip(abs(element), peak.worst, 1 / peak.worst)) if peak.kind == "scale" else element


def _factors(total: Total, outer: Sequence[Term]) -> tuple[Term, Term] | None:
    """A scalar weight and a vector whose product is the element."""
    if total.scale:
        weight, sides = total.scale.element, total.element.args
        return weight, constant(1, weight.dtype) if total.element is weight else sides[sides[0] is weight]
    is_scalar = [set(arg.axes) <= set(outer) for arg in total.element.args]
    if total.element.op != "mul" or sum(is_scalar) != 1:
        return None
    return total.element.args[is_scalar[1]], total.element.args[is_scalar[0]]
