"""Whether some loops are worth it: they must be no slower than XLA, gradients included, or save a huge array."""

import dataclasses
import math
from collections.abc import Sequence

import jax

from jaxfold._fuse.folds import Fold
from jaxfold._fuse.part import Fused
from jaxfold._fuse.program import trips
from jaxfold._fuse.prologue import is_product
from jaxfold._fuse.scans import Scan
from jaxfold._fuse.scatters import Scatter
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.inline import equations
from jaxfold._plan.simplify import simplified
from jaxfold._schedule.features import step_size
from jaxfold._terms.graph import Operation
from jaxfold._terms.indexing import VIEWS, summed_shape
from jaxfold._terms.term import PLAIN, Term, points_of, subterms

LEAST_SIZE = 2**15  # Elements. Below it a call takes microseconds, and compiling a kernel takes seconds.
HUGE_BYTES = 2**28
_CACHED_BYTES = 2**25  # A larger temporary is fresh memory in each call, and page faults add to its price.
_LARGEST_STATE, _LARGEST_STEP = 256, 2**14  # Elements at one point of a scan that a kernel runs faster.
_LONG_STEP = 32  # Operations of a running total, as in a product that keeps its exponent apart.
_CHEAP = {*PLAIN, "convert", "integer_pow", "square"} - {"exp", "log"}
_HASH = 8  # A random draw costs as much as so many exponentials.


@dataclasses.dataclass(frozen=True)
class Prices:
    """For one element, in both passes together. Only their ratios matter."""

    stored: float  # XLA writes an intermediate array, or its cotangent, and reads it back.
    summed: float  # XLA reads it once more.
    ranked: float  # XLA's `top_k` goes through it.
    scattered: float  # XLA gathers or scatters it.
    own_scattered: float  # A kernel does both.
    product: float  # A multiply-add of XLA's matrix product.
    own_product: float  # One in a kernel, which computes some products twice.
    operation: float
    function: float  # Such as `exp`, in a kernel or in XLA.
    scalar: float  # A step of a scatter whose rows are too short for vectors.


# The CPU's are nanoseconds, fitted to `python -m benchmarks --sweep fused`. The GPU's are picoseconds, from a few rows
# on an H100. There a 16-bit product counts as no cheaper, until its kernels are timed (docs/cuda.md).
PRICES = {
    "cpu": Prices(0.8, 0.7, 2, 3.5, 1.75, 0.03, 0.047, 0.1, 0.35, 14),
    "gpu": Prices(1.2, 1.5, 30, 3, 12, 0.012, 0.45, 0.5, 1.5, 100),
}


def in_bytes(count: float) -> str:
    unit = next((n for n in (4, 3, 2, 1) if count >= 1000**n), 0)
    return f"{count / 1000**unit:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][unit]}"


def objection(parts: Sequence[Fused]) -> str | None:
    """Why these parts, which share what they compute, are better left to XLA."""
    saved = max((part.saved.nbytes for part in parts if part.saved), default=0)
    if saved >= HUGE_BYTES:
        return None
    if max(part.size for part in parts) < LEAST_SIZE:
        return "it is too small to repay a kernel"
    unless = f", and {in_bytes(saved)} is not huge" * bool(saved)
    if (prices := PRICES.get(jax.default_backend())) is None:
        return f"there are no kernels for this platform{unless}"
    if len(parts) == 1 and isinstance(parts[0], Scan):
        return None
    own = sum(trips(part.node.scope) * _in_kernel(part, prices) for part in parts)
    nodes = {wire.node: None for part in parts for wire in part.computed if wire.node}
    plain = sum(trips(node.scope) * _in_xla(node, prices, saved) for node in nodes)
    plain += sum(trips(part.node.scope) * _of_sinks(part, prices, saved) for part in parts)
    if all(isinstance(part, Fold) and not part.walked for part in parts):
        return f"XLA itself computes little more than the elements that are read{unless}"
    return None if own <= plain else f"computing it in kernels would take about {own / plain:.1f} times as long{unless}"


def scan_objection(part: Fused) -> str | None:
    """The same for a scan that has a kernel. What counts is how little there is to do at each of its points."""
    if not isinstance(part, Scan) or (part.saved and part.saved.nbytes >= HUGE_BYTES):
        return None
    loop = simplified(part.call.loop.abstract)
    if part.node.name != "scan":
        return "XLA is faster for the gradient of so long a step" if step_size(loop) > _LONG_STEP else None
    made = (aval_of(atom) for eqn in equations(loop.part("step").jaxpr) for atom in (*eqn.invars, *eqn.outvars))
    largest = max((getattr(aval, "size", 0) for aval in made), default=0)
    is_slow = sum(aval.size for aval in loop.state_avals) > _LARGEST_STATE or largest > _LARGEST_STEP
    return "XLA is faster for a state or for steps of this size" if is_slow else None


def _memory(saved: int) -> float:
    return 1.1 if saved > _CACHED_BYTES else 0.7


def _in_xla(node: Operation, prices: Prices, saved: int) -> float:
    size, stored = node.outputs[0].size, prices.stored * _memory(saved)
    if node.name == "dot_general":
        return size * (3 * stored + prices.product * math.prod(summed_shape(node)))
    if node.name == "gather":
        return size * prices.scattered
    if node.name in VIEWS or node.spelled:
        return 0
    return size * (stored + _work(node.name, prices) * (node.name not in _CHEAP))


def _of_sinks(part: Fused, prices: Prices, saved: int) -> float:
    """What XLA pays for the last operations, and for the siblings that a fold takes along."""
    if not isinstance(part, Fold):
        return part.size * prices.scattered
    sums = sum(total.kind != "peak" for total in part.totals)
    peaks = len({peak for total in part.totals for peak in total.peaks})
    total = part.size * prices.summed * _memory(saved) * (sums + peaks)
    for node in part.nodes:
        if node.name == "dot_general":
            total += node.outputs[0].size * math.prod(summed_shape(node)) * prices.product
            total += part.size * 3 * prices.stored * _memory(saved) * is_product(node)
        total += part.size * prices.ranked * (node.name == "top_k")
    return total


def _work(op: str, prices: Prices) -> float:
    return prices.function * _HASH if op == "threefry2x32" else prices.operation if op in _CHEAP else prices.function


def _in_kernel(part: Fused, prices: Prices) -> float:
    def price(term: Term) -> float:
        own = points_of(axis for axis in (*term.axes, *term.bound) if axis not in part.frame)
        if part.frame[-1] not in term.axes or term.op in ("axis", "load", "ravel"):
            return 0
        if term.op == "dot":
            return own * prices.own_product * (4 if isinstance(part, Scatter) else 1)
        return own * _work("add" if term.bound else term.op, prices) * (0.6 if own > 1 else 1)

    steps = points_of(part.frame)
    if not isinstance(part, Fold):
        terms = list(subterms(part.terms))
        # No tile of steps shares the matrix of a dot, as the steps of a scatter go to different places.
        is_scalar = isinstance(part, Scatter) and (part.size < 4 * steps or any(term.op == "dot" for term in terms))
        return steps * sum(map(price, terms)) + part.size * (prices.scalar if is_scalar else prices.own_scattered)
    if not part.walked:
        return 0
    totals = part.skips.totals
    products = {total.element for total in totals if total.kind == "sum" and set(total.element.axes) - set(part.frame)}
    terms = list(subterms(term for total in totals for term in total.terms))
    each = sum(price(term) for term in terms if term not in products or term.op != "mul")
    each += sum(1.15 * prices.own_product * points_of(set(term.axes) - set(part.frame)) for term in products)
    each += sum(prices.function * bool(total.rates) + 2 * prices.operation for total in totals)
    each += sum(prices.operation / 4 * points_of(total.slots.axes) ** 2 for total in totals if total.slots)
    return steps * each * (0.6 if part.skips.bounds else 1)
