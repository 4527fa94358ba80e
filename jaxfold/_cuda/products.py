"""Chooses the contractions that tensor cores compute, and rewrites them into the form that those take.

A kernel uses them if it has a contraction of two float16 or two bfloat16 factors. Its other contractions
follow where the kernel's `Rounding` allows. Sums are always float32.
"""

import collections
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

from jaxfold._cuda.survey import Survey, is_plain
from jaxfold._ir.algebra import TRUE, Contraction, as_contraction, bitcast, cast, mul, op, select
from jaxfold._ir.nodes import (
    HALVES,
    Assign,
    Axis,
    Buffer,
    Expr,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    axes_of,
    nodes,
    operands,
    points,
)
from jaxfold._ir.rewrite import rewriter, with_assignments, with_stores
from jaxfold._ir.rounding import TF32, exact_type, narrowed, rounded_type

FRAGMENT = 16  # Tensor cores read squares of this size.
LEAST_EXTENT = 8
MOST_FACTOR_BYTES = 48 << 10


class Product(NamedTuple):
    """The sum of `left * right` where `mask` holds. Only `left` and `mask` have rows, and only `right` has columns."""

    left: Expr
    right: Sequence[Load]  # One 16-bit array, or the high and the low bits of a float32 one.
    mask: Expr
    rows: Axis
    columns: Axis
    summed: Axis
    precision: str


class _Choice(NamedTuple):
    left: Expr
    right: Expr
    mask: Expr | None
    precision: str


def as_product(node: Reduce, lane: Axis | None) -> Product | None:
    """`use_tensor_cores` marks a contraction by giving it a precision."""
    if node.precision is None or not (contraction := as_contraction(node)):
        return None
    left, right, mask = contraction
    pieces = [load for load in nodes([right], stop=Load) if isinstance(load, Load)]
    rows, columns = _main(contraction.rows, lane), _main(contraction.columns, lane)
    assert rows and columns
    return Product(left, pieces, mask or TRUE, rows, columns, node.axis, node.precision)


def uses_tensor_cores(kernel: Kernel) -> bool:
    return any(isinstance(node, Reduce) and node.precision for node in nodes(kernel.expressions))


def _main(axes: Sequence[Axis], lane: Axis | None) -> Axis | None:
    """The one of a factor's own axes that the tensor cores take."""
    return max((a for a in axes if a.extent >= LEAST_EXTENT), key=lambda a: (a is lane, a.extent), default=None)


def _sides(node: Expr, lane: Axis | None) -> Contraction | None:
    """The contraction with its factors in order, if its shapes suit tensor cores."""
    if not isinstance(node, Reduce) or node.dtype != "float32" or not (contraction := as_contraction(node)):
        return None
    # The left factor comes from registers: it is the one that was computed, or else the one that changes less often.
    left, right, mask = product = min(
        [contraction, contraction.swapped],
        key=lambda c: (lane not in c.left.axes, narrowed(c.left) is not c.left, c.left.depth),
    )
    rows, columns = _main(product.rows, lane), _main(product.columns, lane)
    if (
        not rows
        or not columns
        or node.axis.extent < LEAST_EXTENT
        or any(node.axis not in f.axes for f in (left, right))
    ):
        return None
    return None if (mask and columns in mask.axes) or 2 * points(right.axes) > MOST_FACTOR_BYTES else product


def _choose(kernel: Kernel, survey: Survey) -> dict[Expr, _Choice]:
    found = nodes(kernel.expressions)
    sides = {node: product for node in found if (product := _sides(node, kernel.lane))}
    if not any(map(exact_type, sides)):
        return {}
    nested = set(nodes(node.body for node in found if isinstance(node, Reduce)))
    chosen = {}
    for node, product in sides.items():
        left, right, mask = product
        precision = exact_type(node) or (
            rounded_type([left, right], survey.stores) if kernel.rounding.narrows else None
        )
        # `tensor_cores.rows_kept_apart` repeats a whole statement, so it cannot serve a product inside a reduction.
        if precision and not (node in nested and mask and _main(product.rows, kernel.lane) in mask.axes):
            chosen[node] = _Choice(left, right, mask, precision)
    return chosen


def _pieces(factor: Expr, precision: str) -> list[Expr]:
    """What is stored for `ldmatrix`, which reads 16 bits at a time."""
    if precision != TF32:
        return [cast(factor, precision)]
    bits = bitcast(factor, "uint32")
    return [cast(op("shr", bits, 16), "uint16"), cast(bits, "uint16")]


def _joined(pieces: Sequence[Expr]) -> Expr:
    if len(pieces) == 1:
        return cast(pieces[0], "float32")
    high, low = (cast(piece, "uint32") for piece in pieces)
    return bitcast(op("or", op("shl", high, 16), low), "float32")


def use_tensor_cores(kernel: Kernel) -> Kernel:
    survey = Survey(kernel)
    if not (chosen := _choose(kernel, survey)):
        return kernel
    precisions = _only_factors(survey, chosen)
    twins = {
        buffer: [dataclasses.replace(buffer, dtype=piece.dtype) for piece in _pieces(Load(buffer, ()), precision)]
        for buffer, precision in precisions.items()
    }

    def from_twins(load: Load) -> list[Expr]:
        return [Load(twin, load.index, load.mask, load.version) for twin in twins[load.buffer]]

    def to_twins(store: Store) -> list[Store]:
        pairs = zip(twins[store.buffer], _pieces(store.value, precisions[store.buffer]), strict=True)
        return [dataclasses.replace(store, buffer=twin, value=piece) for twin, piece in pairs]

    def change(statement: Assign) -> list[Statement]:
        copies: list[Statement] = []

        def product(node: Reduce, choice: _Choice) -> Expr:
            left, right, mask = rewrite(choice.left), rewrite(choice.right), choice.mask and rewrite(choice.mask)
            columns = _main(Contraction(left, right, mask).columns, kernel.lane)
            assert columns is not None
            if not _is_fragment_source(choice.right, (node.axis, columns), survey, twins):
                pieces = [narrowed(right)] if narrowed(right) is not right else _pieces(right, choice.precision)
                ends = axes_of([node.axis, columns])
                order = (*(axis for axis in right.axes if axis not in ends), *ends)
                shape = tuple(axis.extent for axis in order)
                stores = tuple(Store(Buffer(shape, piece.dtype, "local"), order, piece) for piece in pieces)
                copies.append(Assign(stores))
                right = _joined([Load(store.buffer, order) for store in stores])
            return Reduce("add", node.axis, select(mask, mul(left, right), 0), choice.precision, node.ordered)

        def replace(old: Expr, node: Expr) -> Expr:
            if isinstance(node, Load) and node.buffer in twins:
                return _joined(from_twins(node))
            return product(old, chosen[old]) if isinstance(old, Reduce) and old in chosen else node

        rewrite = rewriter(after=replace)
        stores = with_stores(statement, rewrite).stores
        return [
            *copies,
            Assign(tuple(s for store in stores for s in (to_twins(store) if store.buffer in twins else [store]))),
        ]

    return with_assignments(kernel, change)


def _only_factors(survey: Survey, chosen: Mapping[Expr, _Choice]) -> dict[Buffer, str]:
    """The local float32 buffers that can be stored as `_pieces`, as all their readers want those of one precision."""
    wanted: dict[Buffer, set[str | None]] = collections.defaultdict(set)
    pending = [expr for statement, _ in survey.statements for expr in operands(statement)]
    while pending:
        found, pending = nodes(pending, stop=Reduce), []
        for node in found:
            if isinstance(node, Load):
                wanted[node.buffer].add(None)
            elif isinstance(node, Reduce) and node not in chosen:
                pending.append(node.body)
            elif isinstance(node, Reduce):
                left, right, mask, precision = chosen[node]
                pending += [mask] if mask else []
                for factor in left, right:
                    # A left factor in TF32 stays in registers as it is.
                    if isinstance(factor, Load) and (factor is right or precision != TF32):
                        wanted[factor.buffer].add(precision)
                        pending += factor.children
                    else:
                        pending.append(factor)
    alone = {buffer: kinds.pop() for buffer, kinds in wanted.items() if buffer.kind == "local" and len(kinds) == 1}
    return {buffer: precision for buffer, precision in alone.items() if precision}


def _is_fragment_source(factor: Expr, ends: Sequence[Axis], survey: Survey, twinned: Collection[Buffer]) -> bool:
    """Whether `ldmatrix` can read the factor where it is: all of it is written, with zeros past the axes' counts."""
    factor = narrowed(factor)
    if not isinstance(factor, Load) or factor.buffer.kind != "local" or factor.mask or factor.index[-1] not in ends:
        return False
    buffer = factor.buffer
    if buffer.dtype not in HALVES and buffer not in twinned:
        return False
    dims = [dim for dim, extent in enumerate(buffer.shape) if extent > 1]
    if survey.full_dims(buffer) != dims or not all(is_plain(buffer, factor.index, dim) for dim in dims):
        return False
    indices = [factor.index, *(store.index for store in survey.stores[buffer])]
    return len({tuple(axis.count for axis in index if isinstance(axis, Axis)) for index in indices}) == 1
