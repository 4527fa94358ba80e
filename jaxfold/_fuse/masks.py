"""Finds the elements that cannot count in any total of a loop, and turns their masks into bounds and a guard.

`where(j <= i, s, -inf)` before a softmax becomes `stop = i + 1`, and the `where` goes. With a finite fill such as -1e9
the masked elements do count in a row whose other logits are as low. So a row skips them only once one of its logits,
the *witness*, is seen to be so much higher that their weights are exactly 0. Other rows take every step, as written.
"""

import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jaxfold._fuse.totals import Peak, Total, assuming
from jaxfold._loop.spec import wide
from jaxfold._terms.indexing import clipped
from jaxfold._terms.term import (
    BOOL,
    INT,
    ZERO,
    Term,
    all_of,
    constant,
    containing,
    converted,
    make,
    select,
    substituting,
    subterms,
)

_NEUTRAL = {"sum": 0, "prod": 1, "or": False, "and": True, "max": -np.inf, "min": np.inf}
_FLIPPED = {"lt": "gt", "le": "ge", "gt": "lt", "ge": "le"}
_NEGATED = {"lt": "ge", "le": "gt", "gt": "le", "ge": "lt"}
_UNDERFLOW = {4: 110, 8: 750}  # For floats of so many bytes, `exp` of less than minus this is 0.
_SLACK = 1 / 16  # Of the fill. The loop may round the witness in another way.

Needs = list[tuple[Peak, float]]  # Each of these must have an element that is better than that number.


class Skipping(NamedTuple):
    totals: Sequence[Total]  # For the steps that are left.
    bounds: tuple[Term, Term] | None = None
    guard: Term | None = None

    @property
    def terms(self) -> list[Term]:
        return [*(self.bounds or ()), *filter(None, [self.guard])]


def skipping(totals: Sequence[Total], walked: Term, grid: Sequence[Term]) -> Skipping:
    exact, witnessed, needs = list[Term](), list[Term](), Needs()
    for mask in _masks(totals, walked, grid):
        found = [_needs(total.map(assuming(mask, False)), total) for total in totals]
        if None in found:
            continue
        if own := [need for each in found for need in each or ()]:
            witnessed += _conjuncts(mask)
            needs += own
        else:
            exact += _conjuncts(mask)
            totals = [total.map(assuming(mask, True)) for total in totals]
            needs = [(peak._replace(element=assuming(mask, True)(peak.element)), limit) for peak, limit in needs]
    sure, both = _Range(exact, walked), _Range([*exact, *witnessed], walked)
    start, stop, guard = sure.start, sure.stop, all_of(sure.rest)
    if witnessed:
        places = [both.start, *[make("sub", both.stop, 1)] * bool(both.rest)]
        is_safe = all_of(_has_witness(*need, all_of(exact), places, walked) for need in dict.fromkeys(needs))
        start, stop = select(is_safe, both.start, start), select(is_safe, both.stop, stop)
        guard = make("and", guard, make("or", all_of(c for c in both.rest if c not in sure.rest), make("not", is_safe)))
    is_whole = (start.value, stop.value) == (0, walked.extent)
    return Skipping(totals, None if is_whole else (start, stop), None if guard.value else guard)


def _masks(totals: Sequence[Total], walked: Term, grid: Sequence[Term]) -> list[Term]:
    """The conditions that cost next to nothing beside the elements, each both ways round."""
    is_cheap = lambda t: (
        t.op in ("load", "convert", "select_n", "mul") or not (t.is_float or t.bound or t.op == "threefry2x32")
    )
    is_work = containing(lambda term: walked in term.axes and not is_cheap(term))
    terms = subterms(term for total in totals for term in total.terms)
    tests = dict.fromkeys(t.args[0] for t in terms if t.op in ("select_n", "convert") and t.args[0].dtype == BOOL)
    own = [test for test in tests if set(test.axes) <= {walked, *grid} and not is_work(test)]
    return [mask for test in own for mask in (test, make("not", test))]


def _needs(masked: Total, total: Total) -> Needs | None:
    """What it takes for a masked element, whose terms are those of `masked`, to change nothing. None if it may."""
    if total.kind in ("argmax", "argmin", "peak", "max", "min") and total.element.is_float:
        peak = total.gap or Peak(total.kind.removeprefix("arg"), total.element)
        return _beaten(peak, masked.element, 0, must_lose=total.kind.startswith("arg"))
    peaks = [_beaten(own, other.element, 0) for own, other in zip(total.peaks, masked.peaks)]
    if None in peaks or total.kind not in _NEUTRAL:
        return None
    if masked.element.value == _NEUTRAL[total.kind]:
        return [need for each in peaks for need in each or ()]
    for (peak, rate), (fill, _) in zip(total.rates, masked.rates):
        if rate.value is not None or fill.element.value == peak.worst:
            margin = _UNDERFLOW[rate.dtype.itemsize] / abs(float(rate.value or 1))
            if (found := _beaten(peak, fill.element, margin)) is not None:
                return [*found, *(need for each in peaks for need in each or ())]
    return None


def _beaten(peak: Peak, fill: Term, margin: float, *, must_lose: bool = False) -> Needs | None:
    if peak.kind == "scale":
        return [] if fill.value == 0 else None
    sign = 1 if peak.kind == "max" else -1
    if not (best := _highest(fill, sign)) < np.inf:
        return None
    if best == -np.inf:
        return [(peak, peak.worst)] * must_lose
    return [(peak, sign * (best + _SLACK * abs(best) + margin))]


def _highest(term: Term, sign: int) -> float:
    """An upper bound of `sign * term`, which is inf unless the term is a choice among constants."""
    if term.op == "select_n":
        return np.max([_highest(case, sign) for case in term.args[1:]])
    return np.inf if term.value is None else sign * float(term.value)


def _has_witness(peak: Peak, limit: float, counts: Term, places: Sequence[Term], walked: Term) -> Term:
    element = converted(peak.element, wide(peak.element.dtype))
    beats = make("and", counts, make("gt" if peak.kind == "max" else "lt", element, limit))
    found = (substituting({walked: clipped(place, walked.extent)})(beats) for place in places)
    return functools.reduce(functools.partial(make, "or"), found)


def _conjuncts(mask: Term) -> Iterator[Term]:
    inner = mask.args[0] if mask.op == "not" else None
    if mask.op == "and":
        parts = list(mask.args)
    elif inner and inner.op == "or":
        parts = [make("not", arg) for arg in inner.args]
    elif inner and inner.op in _NEGATED and inner.args[0].is_integer:
        parts = [make(_NEGATED[inner.op], *inner.args)]
    elif mask.op in ("lt", "le") and (size := mask.args[0]).op == "abs" and size.is_integer and size.exact_span:
        parts = [make(mask.op, side, mask.args[1]) for side in (size.args[0], make("neg", size.args[0]))]
    else:
        yield mask
        return
    yield from (conjunct for part in parts for conjunct in _conjuncts(part))


class _Range:
    """The bounds that some conditions imply, and the conditions that are still to be tested within those."""

    def __init__(self, conditions: Sequence[Term], walked: Term) -> None:
        self.start, self.stop, self.rest = ZERO, constant(walked.extent, INT), list[Term]()
        for condition in dict.fromkeys(conditions):
            if walked not in condition.axes:
                self.stop = select(condition, self.stop, 0)
            elif (found := _bound(condition, walked)) is None:
                self.rest.append(condition)
            elif found[0]:
                self.stop = make("min", self.stop, found[1])
            else:
                self.start = make("max", self.start, found[1])


def _bound(condition: Term, walked: Term) -> tuple[bool, Term] | None:
    """Whether it is a stop, and not a start, and where. Nothing here may wrap round where the user's code does not."""
    if condition.op not in _FLIPPED or condition.args[0].dtype.kind != "i" or condition.args[0].dtype.itemsize < 4:
        return None
    side = int(walked in condition.args[1].axes)
    own, limit, op = condition.args[side], condition.args[1 - side], _FLIPPED[condition.op] if side else condition.op
    if walked in limit.axes or not (slope := _slope(own, walked)) or max(map(abs, own.span)) >= 2**29:
        return None
    origin = substituting({walked: ZERO})(own)
    room = converted(make("sub", make("min", make("max", limit, own.span[0] - 1), own.span[1] + 1), origin), INT)
    if slope < 0:
        room, op = make("neg", room), _FLIPPED[op]
    # Now it is `walked * abs(slope)` against `room`. The first position that is not below it, or else above it:
    first = make("max", make("add", room, abs(slope) - (op in ("lt", "ge"))), 0)
    return op in ("lt", "le"), make("div", first, abs(slope))


def _slope(term: Term, walked: Term) -> int | None:
    """By how much an integer grows with each step, if that is a constant."""
    if term is walked or walked not in term.axes:
        return int(term is walked)
    if not term.is_integer or not term.exact_span or None in (slopes := [_slope(arg, walked) for arg in term.args]):
        return None
    first, last = slopes[0] or 0, slopes[-1] or 0
    if term.op == "mul" and (factor := term.args[bool(first)].value) is not None:
        return (first or last) * int(factor)
    return {"add": first + last, "sub": first - last, "neg": -first, "convert": first}.get(term.op)
