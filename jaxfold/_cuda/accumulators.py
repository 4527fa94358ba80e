"""Gives each product of the tensor cores a statement of its own, in which it sets a local array or adds to one."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfold._cuda.factors import Factor
from jaxfold._cuda.products import as_product, summed, uses_tensor_cores
from jaxfold._cuda.survey import Survey, is_plain, is_staging, loads_of
from jaxfold._ir.algebra import TRUE, Contraction, add, as_contraction, both, cast, is_op, lt, op, reduce_all, select
from jaxfold._ir.nodes import (
    HALVES,
    Assign,
    Axis,
    Buffer,
    Const,
    Control,
    Expr,
    For,
    If,
    Index,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    points,
    statements,
    stores_of,
)
from jaxfold._ir.rewrite import in_order, rewriter, rewritten, set_aside, with_assignments, with_stores
from jaxfold._ir.rounding import narrowed

_MOST_HELD = 128  # Elements of one tile, in each thread.


class Accumulation(NamedTuple):
    store: Store
    product: Reduce
    start: Load | None  # What the store's place held before, if the product is added to that.


def as_accumulation(statement: Statement) -> Accumulation | None:
    if len(stores := stores_of(statement)) != 1 or not _is_whole(store := stores[0]):
        return None
    start, product = store.value.children if is_op(store.value, "add") else (None, store.value)
    if not isinstance(product, Reduce) or not product.precision or set(product.axes) != set(store.index):
        return None
    if (start is not None and not _is_own(start, store)) or store.buffer in {n.buffer for n in loads_of([product])}:
        return None
    assert start is None or isinstance(start, Load)
    return Accumulation(store, product, start)


def _is_whole(store: Store) -> bool:
    is_local = store.buffer.kind == "local" and store.mask is None
    return is_local and all(is_plain(store.buffer, store.index, dim) for dim in range(len(store.index)))


def _is_own(node: Expr, store: Store) -> bool:
    return isinstance(node, Load) and (node.buffer, node.index, node.mask) == (store.buffer, store.index, None)


def accumulate_in_place(kernel: Kernel) -> Kernel:
    if not uses_tensor_cores(kernel):
        return kernel
    kernel = with_assignments(kernel, lambda statement: _apart(statement, _MOST_HELD * kernel.config.threads))
    kernel = with_assignments(kernel, _with_narrow_outputs_staged)
    body = list(_unmasked(rewritten(kernel.body, _without_partial_sums)))
    return dataclasses.replace(kernel, body=_started_early(body, kernel.lane) if kernel.limits.warpgroups else body)


def _apart(statement: Assign, most_points: int) -> list[Statement]:
    before: list[Statement] = []

    def stored(_: Expr, node: Expr) -> Expr:
        is_held = isinstance(node, Reduce) and node.precision and points(node.axes) <= most_points
        if not isinstance(node, Reduce) or not is_held:
            return node
        tile = set_aside(node, before)
        if (found := as_contraction(node)) and found.mask:  # `_unmasked` serves only those that add.
            before[-1:] = (
                Assign((Store(tile.buffer, tile.index, x),)) for x in (Const(0, node.dtype), add(tile, node))
            )
        return tile

    if (own := as_accumulation(statement)) and (own.start or not is_op(own.product.body, "select")):
        return [statement]
    changed = with_stores(statement, rewriter(after=stored))
    return [*before, changed]


def _with_narrow_outputs_staged(statement: Assign) -> list[Statement]:
    """A row's four threads hold 8 columns side by side, which in 16 bits would fill half a sector."""
    before, later, others = list[Statement](), list[Statement](), list[Store]()
    for store in statement.stores:
        has_tile = any(load.buffer.kind == "local" and len(load.axes) > 1 for load in loads_of([store.value]))
        is_narrow = store.buffer.kind == "output" and store.buffer.dtype in HALVES and not isinstance(store.value, Load)
        if has_tile and is_narrow and store.value.axes == statement.axes:
            later.append(Assign((dataclasses.replace(store, value=set_aside(store.value, before)),)))
        else:
            others.append(store)
    return [*before, *[Assign(tuple(others))] * bool(others), *later]


def _without_partial_sums(loop: Statement) -> list[Statement]:
    """Where each turn sums products from zero and then adds those sums to totals, they can go there directly."""
    if not isinstance(loop, For) or len(loop.body) < 3:
        return [loop]
    first, *middle, last = loop.body
    totals = {part: store.buffer for store in stores_of(last) if (part := _added_to(store))}
    zeroed = {store.buffer for store in stores_of(first) if store.value is Const(0, "float32") and _is_whole(store)}
    if not totals or zeroed != set(totals) or {len(stores_of(first)), len(stores_of(last))} != {len(totals)}:
        return [loop]
    for statement in statements(middle):
        own = as_accumulation(statement)
        touched = {access.buffer for access in Survey.accesses(statement)} & {*totals, *totals.values()}
        if touched and not (own and own.start and touched == {own.store.buffer} <= zeroed):
            return [loop]

    def moved(statement: Statement) -> list[Statement]:
        if not (own := as_accumulation(statement)) or (total := totals.get(own.store.buffer)) is None:
            return [statement]
        return [Assign((Store(total, own.store.index, add(Load(total, own.store.index), own.product)),))]

    return [dataclasses.replace(loop, body=rewritten(middle, moved))]


def _added_to(store: Store) -> Buffer | None:
    """The array that the store adds to its own, element by element."""
    if not is_op(store.value, "add") or not _is_whole(store) or not _is_own(store.value.children[0], store):
        return None
    part = store.value.children[1]
    return part.buffer if isinstance(part, Load) and part.index == store.index and not part.mask else None


def _unmasked(body: Sequence[Statement]) -> Iterator[Statement]:
    """Zeros in the left factor do the work of a mask, unless the right one holds a NaN or an inf.

    Neighbours share the test and the slow statement, in which their left factors then take half the registers.
    """

    def masked_index(statement: Statement) -> Index | None:
        found = (own := as_accumulation(statement)) and as_contraction(own.product)
        return own.store.index if own and own.start and found and found.mask else None

    for index, group in itertools.groupby(body, masked_index):
        run = [dataclasses.replace(s, body=list(_unmasked(s.body))) if isinstance(s, Control) else s for s in group]
        if index is None:
            yield from run
            continue
        is_finite, usual, before = TRUE, list[Statement](), list[Statement]()
        for own in filter(None, map(as_accumulation, run)):
            found = as_contraction(own.product)
            assert found and own.start
            left, right, mask = found
            is_finite = both(is_finite, reduce_all("and", in_order([right]), lt(op("abs", right), math.inf)))
            zeroed = Contraction(cast(select(mask, narrowed(left), 0), left.dtype), right, None)
            value = add(own.start, summed(own.product, zeroed, own.product.precision))
            usual.append(Assign((dataclasses.replace(own.store, value=value),)))
        is_finite, slow = set_aside(is_finite, before), Assign(tuple(s for each in run for s in stores_of(each)))
        yield from [*before, If(is_finite, usual), If(op("not", is_finite), [slow], is_rare=True)]


def _started_early(body: Sequence[Statement], lane: Axis | None) -> list[Statement]:
    """Factors are stored while the last product runs, and their product starts at once, to run beside the rest."""

    def is_early(statement: Statement) -> bool:
        product = (own := as_accumulation(statement)) and as_product(own.product, lane)
        feeds = (isinstance(store.buffer, Factor) or is_staging(store) for store in stores_of(statement))
        return bool(product and product.stored_left) or any(feeds)

    def may_pass(later: Statement, earlier: Statement) -> bool:
        if not isinstance(earlier, Assign) or is_early(earlier) or as_accumulation(earlier):
            return False
        written = [{store.buffer for store in stores_of(each)} for each in (later, earlier)]
        touched = [{access.buffer for access in Survey.accesses(each)} for each in (earlier, later)]
        return all(map(set.isdisjoint, written, touched))

    result: list[Statement] = []
    for statement in body:
        if isinstance(statement, Control) and not (isinstance(statement, If) and statement.is_rare):
            statement = dataclasses.replace(statement, body=_started_early(statement.body, lane))
        place = len(result)
        while place and is_early(statement) and may_pass(statement, result[place - 1]):
            place -= 1
        result.insert(place, statement)
    return result
