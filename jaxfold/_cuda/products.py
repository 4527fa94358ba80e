"""Chooses the contractions that tensor cores compute, and rewrites them into the form that those take.

A kernel uses them if it has a contraction of two float16 or two bfloat16 factors. The float32 factors of its other
contractions, such as softmax weights and cotangents, are then rounded to that type too. The exception is a dot of two
float32 arrays whose own precision does not allow that. Sums are always float32.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

from jaxfold._compiler.algebra import TRUE, as_contraction, cast, is_op, mul, rebuilt, select
from jaxfold._compiler.ir import (
    HALVES,
    Assign,
    Axis,
    Buffer,
    Expr,
    Kernel,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    axes_of,
    nodes,
    operands,
    points,
    rewritten,
)
from jaxfold._cuda.survey import Survey, is_plain, replaced, stores_of

LEAST_EXTENT = 8
MOST_FACTOR_BYTES = 48 << 10


class Product(NamedTuple):
    """The sum of `left * right` where `mask` holds. Only `left` and `mask` have rows, and only `right` has columns."""

    left: Expr
    right: Load
    mask: Expr
    rows: Axis
    columns: Axis
    summed: Axis


def as_product(node: Reduce, lane: Axis | None) -> Product | None:
    """`with_products` marks a contraction by giving it a 16-bit dtype as its precision."""
    if node.precision not in HALVES or not (contraction := as_contraction(node)):
        return None
    left, right, mask = contraction
    load = right.children[0]
    assert isinstance(load, Load)
    return Product(left, load, mask or TRUE, _own_axis(left, right, lane), _own_axis(right, left, lane), node.axis)  # type: ignore[arg-type]


def _own_axis(factor: Expr, other: Expr, lane: Axis | None) -> Axis | None:
    own = [axis for axis in factor.axes if axis not in other.axes and axis.extent >= LEAST_EXTENT]
    return max(own, key=lambda axis: (axis is lane, axis.extent), default=None)


def narrowed(factor: Expr) -> Expr:
    """The 16-bit value that `factor` widens, or else `factor`."""
    return factor.children[0] if is_op(factor, "cast") and factor.children[0].dtype in HALVES else factor


def _sides(node: Expr, lane: Axis | None) -> tuple[Expr, Expr, Expr | None] | None:
    """The left factor, the right one and the mask, if the shapes suit tensor cores."""
    if not isinstance(node, Reduce) or node.dtype != "float32" or not (contraction := as_contraction(node)):
        return None
    *factors, mask = contraction
    # The left factor comes from registers: it is the one that was computed, or else the one that changes less often.
    factors.sort(key=lambda factor: (lane not in factor.axes, narrowed(factor) is not factor, factor.depth))
    left, right = factors
    rows, columns = _own_axis(left, right, lane), _own_axis(right, left, lane)
    if not rows or not columns or node.axis.extent < LEAST_EXTENT or any(node.axis not in f.axes for f in factors):
        return None
    if (mask and columns in mask.axes) or 2 * points(right.axes) > MOST_FACTOR_BYTES:
        return None
    return left, right, mask


def with_products(kernel: Kernel) -> Kernel:
    survey = Survey(kernel)
    found = nodes(expr for statement, _ in survey.statements for expr in operands(statement))
    sides = {node: pair for node in found if (pair := _sides(node, kernel.lane))}
    dtypes = {node: {narrowed(factor).dtype for factor in pair[:2]} for node, pair in sides.items()}
    half = next((name for name in HALVES if {name} in dtypes.values()), None)
    if half is None:
        return kernel
    sides = {
        node: pair
        for node, pair in sides.items()
        if dtypes[node] <= {half, "float32"} and (half in dtypes[node] or node.precision != "full")  # type: ignore[attr-defined]
    }
    rounded = _only_factors(survey, sides, half)

    def change(statement: Statement) -> list[Statement]:
        copies: list[Statement] = []

        def replace(node: Expr, children: list[Expr]) -> Expr:
            if isinstance(node, Load) and node.buffer in rounded:
                load = rebuilt(node, children)
                return cast(Load(rounded[node.buffer], load.index, load.mask, load.version), node.dtype)  # type: ignore[attr-defined]
            if node in sides:
                assert isinstance(node, Reduce)
                left, right, mask = as_contraction(Reduce("add", node.axis, children[0]))  # type: ignore[misc]
                if as_contraction(node)[0] is not sides[node][0]:  # type: ignore[index]
                    left, right = right, left
                right, ends = cast(right, half), (node.axis, _own_axis(right, left, kernel.lane))
                if not _is_fragment_source(right, ends, survey, rounded):
                    order = (*(axis for axis in right.axes if axis not in ends), *axes_of(ends))  # type: ignore[arg-type]
                    buffer = Buffer(tuple(axis.extent for axis in order), half, "local")
                    copies.append(Assign((Store(buffer, order, right),)))
                    right = Load(buffer, order)
                return Reduce("add", node.axis, select(mask, mul(left, Map("cast", [right], "float32")), 0), half)
            return rebuilt(node, children)

        statement = replaced(statement, replace)
        if stores_of(statement):
            stores = [
                dataclasses.replace(store, buffer=rounded[store.buffer], value=cast(store.value, half))
                if store.buffer in rounded
                else store
                for store in stores_of(statement)
            ]
            statement = Assign(tuple(stores))
        return [*copies, statement]

    return dataclasses.replace(kernel, body=rewritten(kernel.body, change))


def _only_factors(survey: Survey, sides: dict[Expr, tuple[Expr, Expr, Expr | None]], half: str) -> dict[Buffer, Buffer]:
    """A 16-bit twin for each local float32 buffer that is only read to be rounded."""
    factors: list[Expr] = []
    pending = [expr for statement, _ in survey.statements for expr in operands(statement)]
    others: set[Buffer] = set()
    while pending:
        found, pending = nodes(pending, stop=Reduce), []
        others |= {node.buffer for node in found if isinstance(node, Load)}
        for node in (node for node in found if isinstance(node, Reduce)):
            if node not in sides:
                pending.append(node.body)
                continue
            *pair, mask = sides[node]
            factors += pair
            pending += [part for f in pair for part in (f.children if isinstance(f, Load) else [f])]
            pending += [mask] if mask else []
    buffers = [factor.buffer for factor in factors if isinstance(factor, Load) and factor.buffer.kind == "local"]
    return {buffer: dataclasses.replace(buffer, dtype=half) for buffer in buffers if buffer not in others}


def _is_fragment_source(
    factor: Expr, ends: Sequence[Axis | None], survey: Survey, rounded: dict[Buffer, Buffer]
) -> bool:
    """Whether `ldmatrix` can read the factor where it is: all of it is written, with zeros past the axes' counts."""
    if not isinstance(factor, Load) or factor.buffer.kind != "local" or factor.mask or factor.index[-1] not in ends:
        return False
    buffer = next((old for old, new in rounded.items() if new is factor.buffer), factor.buffer)
    dims = [dim for dim, extent in enumerate(buffer.shape) if extent > 1]
    if survey.full_dims(buffer) != dims or not all(is_plain(buffer, factor.index, dim) for dim in dims):
        return False
    indices = [factor.index, *(store.index for store in survey.stores[buffer])]
    return len({tuple(axis.count for axis in index if isinstance(axis, Axis)) for index in indices}) == 1
