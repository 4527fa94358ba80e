"""Estimates cycles, to choose each statement's vector axis and register blocking, and each loop's schedule."""

import collections
import itertools
import math
from collections.abc import Sequence
from typing import NamedTuple

from jaxfold._cpu.maths import has_formula
from jaxfold._ir.algebra import MATHS, as_contraction, div, is_op, mul, offset_terms, rem, stride
from jaxfold._ir.nodes import (
    INDEX,
    LIST,
    Assign,
    Axis,
    Expr,
    For,
    Intrinsic,
    Kernel,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    Var,
    body_of,
    nodes,
    points,
)
from jaxfold._ir.rewrite import substitution

_SIMPLE = 0.5  # Two simple operations, or two loads, start in each cycle.
_LATENCY = 4
_TRANSPOSED = 0.45  # For each element.
_GATHERED = 1.25  # For each lane.
_DIVISION, _FORMULA, _LIBRARY_CALL = 3, 7, 30
_FORMULA_INSTRUCTIONS = 14
_CHAINS = 4  # Independent ones, which keep a core busy.
SHUFFLED_ROW = 4  # Vectors. A row of up to so many is unrolled, and shuffled where it would be gathered.
_MOST_COPIES = 8  # Along one axis.
_SHORT = 32  # A row of fewer elements wastes too much of its last vector.
_MOST_UNROLLED = 600  # Operations in one straight run of code.


class Machine(NamedTuple):
    width: int
    registers: int


def machine_for(kernel: Kernel) -> Machine:
    doubles = any(buffer.dtype == "float64" and buffer.size > 1 for buffer in kernel.buffers)
    return Machine(kernel.limits.vector_bytes // (8 if doubles else 4), kernel.limits.registers)


def target_of(store: Store) -> Load:
    return Load(store.buffer, store.index, store.mask)


def accesses(statement: Assign) -> list[Expr]:
    """Each store as its target and then its value."""
    return [expr for store in statement.stores for expr in (target_of(store), store.value)]


def outer_reductions(roots: Sequence[Expr]) -> list[Reduce]:
    return [node for node in nodes(roots, stop=Reduce) if isinstance(node, Reduce)]


def flattened(statement: Assign) -> Assign:
    """A plain copy with a short axis merged into the next one out, where both its arrays lie that way."""
    store = statement.stores[0]
    if len(statement.stores) > 1 or not isinstance(store.value, Load):
        return statement
    arrays = [target_of(store), store.value]
    for outer, inner in itertools.permutations(statement.axes, 2):
        spans = [[stride(array.buffer, array.index, axis) or 0 for axis in (outer, inner)] for array in arrays]
        if (
            inner.count is None
            and inner.extent < _SHORT
            and all(far == near * inner.extent != 0 for far, near in spans)
        ):
            merged = Axis(outer.extent * inner.extent, outer.count and mul(outer.count, inner.extent))
            there = substitution({outer: div(merged, inner.extent), inner: rem(merged, inner.extent)})
            target, source = map(there, arrays)
            assert isinstance(target, Load)
            return flattened(Assign((Store(target.buffer, target.index, source, target.mask),)))
    return statement


class Transposition(NamedTuple):
    """A plain copy whose source and target are contiguous along different axes."""

    source: Axis
    target: Axis
    short: Axis | None  # One of the two, if its rows are so short and so close that a vector holds several.


def transposition(statement: Assign, width: int) -> Transposition | None:
    store = statement.stores[0]
    if len(statement.stores) > 1 or not isinstance(store.value, Load):
        return None
    arrays = store.value, target_of(store)
    found = [[axis for axis in statement.axes if stride(array.buffer, array.index, axis) == 1] for array in arrays]
    if not all(found) or (source := found[0][0]) is (target := found[1][0]):
        return None
    for array, short, long in zip(arrays, (source, target), (target, source)):
        is_packed = short.count is None and stride(array.buffer, array.index, long) == short.extent
        if is_packed and 2 * long.extent > width and short.extent * (short.extent - 1) < width * math.log2(width):
            return Transposition(source, target, short)
    return Transposition(source, target, None) if 2 * min(source.extent, target.extent) > width else None


def is_known(expr: Expr) -> bool:
    """Whether it is a formula in axes alone."""
    return not any(isinstance(node, Load | Var | Intrinsic) for node in nodes([expr]))


def most_windows(width: int) -> int:
    """So many vectors are loaded and shuffled faster than one is gathered."""
    return width // 2


def is_permuted(access: Load, axis: Axis, width: int) -> bool:
    """Whether it goes through a short row in an irregular order that is known beforehand."""
    terms = [term for term in offset_terms(access.buffer, access.index) if term and axis in term.axes]
    is_short = axis.count is None and axis.extent <= SHUFFLED_ROW * width
    return is_short and any(t is not axis for t in terms) and all(t.axes == (axis,) and is_known(t) for t in terms)


def _access(access: Load, vector: Axis, width: int) -> float:
    step = abs(stride(access.buffer, access.index, vector) or 0)
    if step == 1:
        return _SIMPLE
    windows = 2 if is_permuted(access, vector, width) else step
    return 2 * _SIMPLE * windows if 0 < windows <= most_windows(width) else _GATHERED * width


def evaluation(roots: Sequence[Expr], vector: Axis | None, width: int) -> float:
    """The cycles for one point, or for one vector of points."""
    total = 0.0
    for node in nodes(roots, stop=Reduce):
        along = vector if vector in node.axes else None
        if isinstance(node, Reduce):
            total += min(_reduction(node, along, width).values())
        elif isinstance(node, Load):
            total += _SIMPLE if along is None else _access(node, along, width)
        elif isinstance(node, Map) and node.op in MATHS:
            total += _FORMULA if has_formula(node) else _LIBRARY_CALL * (width if along else 1)
        elif isinstance(node, Map) and node.dtype != INDEX:
            total += _DIVISION if node.op in ("div", "sqrt") else _SIMPLE * _operations(node)
    return total


def _reduction(node: Reduce, vector: Axis | None, width: int) -> dict[bool, float]:
    """The cycles without and, if no other axis fills the vectors, with vectors along the reduced axis."""
    options = {False: node.axis.extent * (evaluation([node.body], vector, width) + _SIMPLE)}
    if vector is None and not node.ordered:
        vectors = math.ceil(node.axis.extent / width)
        options[True] = vectors * (evaluation([node.body], node.axis, width) + _SIMPLE) + 2 * math.log2(width)
    return options


def reduces_in_vectors(node: Reduce, width: int) -> bool:
    options = _reduction(node, None, width)
    return options.get(True, math.inf) < options[False]


def vector_axis(statement: Assign, width: int) -> tuple[Axis | None, float]:
    """The best axis to put in vectors, and the cycles that the statement then takes."""
    roots, size = accesses(statement), points(statement.axes)
    options: dict[Axis | None, float] = {None: size * evaluation(roots, None, width)}
    for axis in statement.axes:
        options[axis] = size / axis.extent * math.ceil(axis.extent / width) * evaluation(roots, axis, width)
    return min(options.items(), key=lambda option: option[1])


def cycles(body: Sequence[Statement], width: int) -> float:
    total = 0.0
    for statement in body:
        if isinstance(statement, For):
            total += statement.turns * max(cycles(statement.body, width), _LATENCY)
        elif not isinstance(statement, Assign):
            total += cycles(body_of(statement), width)
        elif (store := statement.stores[0]).mode == LIST and store.mask is not None:
            (axis,) = statement.axes
            total += math.ceil(axis.extent / width) * (evaluation([store.mask], axis, width) + 2)
        elif found := transposition(flattened(statement), width):
            axes = (axis for axis in (found.source, found.target) if axis is not found.short)
            padded = math.prod(math.ceil(axis.extent / width) * width / axis.extent for axis in axes)
            total += _TRANSPOSED * points(statement.axes) * padded
        else:
            total += vector_axis(statement, width)[1]
    return total


def size(roots: Sequence[Expr]) -> int:
    """Roughly how many instructions the expressions become."""
    return sum(map(_instructions, nodes(roots)))


def _instructions(node: Expr) -> int:
    if node.dtype == INDEX or not isinstance(node, Map | Load | Reduce):
        return 0
    return _FORMULA_INSTRUCTIONS if isinstance(node, Map) and node.op in MATHS else _operations(node)


def _operations(node: Expr) -> int:
    return 2 if is_op(node, "fma") else 1


def copies(statement: Assign, vector: Axis | None, machine: Machine) -> dict[Axis, int]:
    """How many points, or vectors, along some axes are computed together, so that they share loads in registers."""
    roots = accesses(statement)
    units = {axis: math.ceil(axis.extent / (machine.width if axis is vector else 1)) for axis in statement.axes}
    most = max(1, _MOST_UNROLLED // (size(roots) + 1))
    reductions = outer_reductions(roots)
    if not reductions:
        # A short axis is unrolled whole: constant indices let small local arrays live in registers.
        usual = min(_CHAINS if size(roots) >= _FORMULA_INSTRUCTIONS else 2, most)
        if vector is None:
            return {}
        permutes = any(isinstance(node, Load) and is_permuted(node, vector, machine.width) for node in nodes(roots))
        return {vector: units[vector] if permutes or units[vector] <= min(_CHAINS, most) else usual}

    fused = {node.body.children[1] if pair.mask else node.body for node in reductions if (pair := as_contraction(node))}
    inner = {node.axis for node in reductions}
    work: collections.Counter[tuple[bool, tuple[Axis, ...]]] = collections.Counter()
    for node in [*nodes([node.body for node in reductions]), *reductions]:
        repeats = isinstance(node, Reduce) or not inner.isdisjoint(node.axes)
        if repeats and node not in fused:
            work[isinstance(node, Load), node.axes] += _instructions(node)

    def group_cycles(group: dict[Axis, int]) -> float:
        counts = [0, 0]
        for (is_load, axes), number in work.items():
            counts[is_load] += number * math.prod(group.get(axis, 1) for axis in axes)
        return max(max(counts) * _SIMPLE, _LATENCY) + 0.05 * sum(counts)

    def total_cycles(group: dict[Axis, int]) -> float:
        runs = [[(units[axis] // n, n), (1, units[axis] % n)] for axis, n in group.items()]
        per_group = sum(
            math.prod(times for times, _ in run) * group_cycles({axis: n for axis, (_, n) in zip(group, run)})
            for run in itertools.product(*runs)
            if all(n for _, n in run)
        )
        return per_group / math.prod(units[axis] for axis in group)

    options: list[dict[Axis, int]] = [{}]
    for axes in itertools.combinations(statement.axes, min(2, len(statement.axes))):
        for numbers in itertools.product(*(range(1, min(units[axis], _MOST_COPIES) + 1) for axis in axes)):
            held = len(reductions) * math.prod(numbers) + (min(numbers) if len(numbers) > 1 else 0) + 1
            if held <= machine.registers and math.prod(numbers) <= most:
                options.append(dict(zip(axes, numbers)))
    return min(options, key=total_cycles)


def accumulators(reductions: Sequence[Reduce]) -> int:
    """How many partial results each of these reductions, which share a loop, needs to hide the latency."""
    if any(node.ordered for node in reductions):
        return 1
    return max(
        1, min(_CHAINS // len(reductions), _MOST_UNROLLED // _CHAINS // (size([node.body for node in reductions]) + 1))
    )
