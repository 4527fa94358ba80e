"""Lowers tiles to loops over vectors. What is left has no reductions, and at most the one axis `lane`."""

import collections
import contextlib
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence

from jaxfold._cpu import costs
from jaxfold._cpu.costs import Machine
from jaxfold._cpu.shuffles import across, lane_bits, picked, transposed, true_lanes
from jaxfold._ir import algebra
from jaxfold._ir.algebra import ZERO, add, both, cast, div, eq, lt, mul, op, rem, stride, sub
from jaxfold._ir.nodes import (
    INDEX,
    LIST,
    Assign,
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    Var,
    While,
    nodes,
    statements,
    stores_of,
)
from jaxfold._ir.rewrite import rewriter, substitution

Exprs = list[Expr]
_OPERATIONS_PER_CYCLE = 4
_FAR = 64  # How much more a stride counts in a global array than in a local one, which is in the cache.


@dataclasses.dataclass(frozen=True, eq=False)
class Vectorised(Kernel):
    work: int  # Roughly how many scalar operations all its tasks take.


def vectorise(kernel: Kernel) -> Vectorised:
    vectoriser = _Vectoriser(costs.machine_for(kernel), _row_ends(kernel))
    work = int(kernel.tasks * costs.cycles(kernel.body, vectoriser.width) * _OPERATIONS_PER_CYCLE)
    return kernel.extended(Vectorised, body=vectoriser.lowered(kernel.body), lane=vectoriser.lane, work=work)


def _row_ends(kernel: Kernel) -> collections.Counter[Buffer]:
    """Where the padding of each array starts. One that is patched at computed places was first written whole."""
    ends = collections.Counter[Buffer]()
    for store in (store for statement in statements(kernel.body) for store in stores_of(statement) if store.index):
        terms = store.index[-1].children if algebra.is_op(store.index[-1], "add") else store.index[-1:]
        last = sum(t.extent - 1 if isinstance(t, Axis) else t.value if isinstance(t, Const) else 0 for t in terms)
        ends[store.buffer] = max(ends[store.buffer], last + 1)
    return ends


class _Vectoriser:
    def __init__(self, machine: Machine, row_ends: Mapping[Buffer, int]) -> None:
        self._row_ends = row_ends
        self.machine, self.width, self.lane = machine, machine.width, Axis(machine.width)
        self._body: list[Statement] = []

    def lowered(self, body: Sequence[Statement]) -> list[Statement]:
        with self._nested() as result:
            for statement in body:
                match statement:
                    case Assign([Store(mode=mode) as store]) if mode == LIST:
                        self._list(store)
                    case Assign():
                        self._assign(costs.flattened(statement))
                    case For(counter, count, inner, turns):
                        result.append(For(counter, count, self.lowered(inner), turns))
                    case While(condition, inner) | If(condition, inner):
                        result.append(type(statement)(condition, self.lowered(inner)))
        return result

    @contextlib.contextmanager
    def _nested(self) -> Iterator[list[Statement]]:
        outer, self._body = self._body, []
        yield self._body
        self._body = outer

    @contextlib.contextmanager
    def _repeat(self, count: Expr) -> Iterator[Expr]:
        if isinstance(count, Const) and count.value == 1:
            yield ZERO
            return
        counter = Var(0)
        with self._nested() as body:
            yield counter
        self._body.append(For(counter, count, body, 1))

    @contextlib.contextmanager
    def _when(self, condition: Expr) -> Iterator[None]:
        with self._nested() as body:
            yield
        self._body.append(If(condition, body))

    # Cutting an axis into groups

    def _groups(
        self, axis: Axis, copies: int, unit: int, roots: Exprs, *, exact: bool = False
    ) -> Iterator[list[tuple[Expr, bool]]]:
        """Opens each loop that `axis` needs, and yields where its copies start and whether each may pass the end.

        Unless `exact`, the points past the end may be computed if they only touch the padding of local arrays.
        """
        step, count = copies * unit, axis.stop
        harmless = unit > 1 and all(self._is_padded(load, axis) for load in _loads_along(roots, axis))
        if harmless and not exact:
            whole = math.ceil(axis.extent / unit) * unit
            rounds_up = whole % step == 0 and whole > step
            count = mul(div(add(count, step - 1), step), step) if rounds_up else Const(whole, INDEX)
            if not isinstance(count, Const):
                with self._repeat(div(count, step)) as turn:
                    yield [(add(mul(turn, step), start), False) for start in range(0, step, unit)]
                return
        if not isinstance(count, Const) and unit > 1 and axis.extent <= step:
            starts = range(0, axis.extent, unit)
            if not harmless:
                with self._when(eq(count, axis.extent)):
                    yield [(Const(start, INDEX), start + unit > axis.extent) for start in starts]
            with self._when(lt(count, axis.extent)) if not harmless else contextlib.nullcontext():
                yield [(Const(start, INDEX), True) for start in starts]
            return
        full = div(count, step)
        if full is not ZERO:
            with self._repeat(full) as turn:
                yield [(add(mul(turn, step), start), False) for start in range(0, step, unit)]
        done = mul(full, step)
        if isinstance(count, Const) and isinstance(done, Const):
            if starts := range(done.value, count.value, unit):
                yield [(Const(start, INDEX), start + unit > count.value) for start in starts]
        elif step > 1:
            with self._repeat(div(add(sub(count, done), unit - 1), unit)) as turn:
                yield [(add(done, mul(turn, unit)), unit > 1)]

    def _is_padded(self, load: Load, axis: Axis) -> bool:
        if load.buffer.kind != "local" or not load.index or load.buffer.shape[-1] % self.width:
            return False
        is_whole_row = load.index[-1] is axis and axis.extent >= self._row_ends[load.buffer]
        return is_whole_row and all(axis not in index.axes for index in load.index[:-1])

    def _guarded(self, roots: Exprs, axis: Axis) -> Exprs:
        """`roots`, touching no foreign memory at points past the end of `axis`."""
        inside = _inside(axis)

        def guard(_: Expr, node: Expr) -> Expr:
            if isinstance(node, Load) and axis in node.axes and not self._is_padded(node, axis):
                return Load(node.buffer, node.index, both(node.mask, inside), node.version)
            return node

        return list(map(rewriter(after=guard), roots))

    def _copy(self, roots: Exprs, axis: Axis, start: Expr, is_vector: bool, overhangs: bool) -> Exprs:
        there = substitution({axis: add(start, self.lane) if is_vector else start})
        return [there(root) for root in (self._guarded(roots, axis) if overhangs else roots)]

    # Statements

    def _assign(self, statement: Assign) -> None:
        roots = costs.accesses(statement)
        pair = costs.transposition(statement, self.width)
        vector = None if pair else costs.vector_axis(statement, self.width)[0]
        copies = {} if pair else costs.copies(statement, vector, self.machine)
        loads = [node for node in nodes(roots, stop=Reduce) if isinstance(node, Load)]
        # A blocked reduction keeps one panel of vectors in the cache while the other operand streams past.
        panel = vector if costs.outer_reductions(roots) and len(statement.axes) > 1 else None

        def depth(axis: Axis) -> tuple[bool, bool, float]:
            spans = ((load, stride(load.buffer, load.index, axis)) for load in loads)
            distance = sum((1 if load.buffer.kind == "local" else _FAR) * abs(span or 0) for load, span in spans)
            return axis in (pair or ()) or (panel is not None and axis in copies), axis is not panel, -distance

        def nest(axes: Sequence[Axis], roots: Exprs) -> None:
            if pair and pair.short and len(axes) == 2:
                self._deal(roots, pair.short, axes[axes[0] is pair.short], pair.short is pair.source)
            elif pair and len(axes) == 2:
                self._transpose(roots, axes, pair.source, pair.target)
            elif not axes:
                self._store(self._without_reductions(roots))
            else:
                axis, is_vector = axes[0], axes[0] is vector
                for group in self._groups(axis, copies.get(axis, 1), self.width if is_vector else 1, roots):
                    nest(
                        axes[1:], [e for start, over in group for e in self._copy(roots, axis, start, is_vector, over)]
                    )

        nest(sorted(statement.axes, key=depth), roots)

    def _store(self, roots: Sequence[Expr]) -> None:
        stores = []
        for to, value in zip(roots[::2], roots[1::2]):
            assert isinstance(to, Load)
            stores.append(Store(to.buffer, to.index, value, to.mask))
        self._body.append(Assign(tuple(stores)))

    def _list(self, store: Store) -> None:
        axis, (end,) = store.value, store.index
        assert isinstance(axis, Axis) and store.mask is not None
        for ((start, overhangs),) in self._groups(axis, 1, self.width, [store.mask], exact=True):
            wanted = both(store.mask, _inside(axis) if overhangs else None)
            (flags,) = self._without_reductions(self._copy([wanted], axis, start, True, overhangs))
            more = cast(op("popcount", lane_bits(flags)), INDEX)
            slots = Load(store.buffer, (add(end, self.lane),))
            self._store([slots, add(true_lanes(flags), cast(start, "int32")), end, add(end, more)])

    def _transpose(self, roots: Exprs, order: Sequence[Axis], source_axis: Axis, target_axis: Axis) -> None:
        """Copies square blocks: rows are loaded, exchanged in registers, and stored as columns."""
        for first in self._groups(order[0], 1, self.width, roots):
            for second in self._groups(order[1], 1, self.width, roots):
                starts = {axis: self._overlapping(axis, *group[0]) for axis, group in zip(order, (first, second))}

                def lines(
                    access: Expr, along: Axis, other: Axis, starts: dict[Axis, tuple[Expr, bool]] = starts
                ) -> Exprs:
                    (line,) = self._copy([access], along, starts[along][0], True, starts[along][1])
                    start, overhangs = starts[other]
                    return [self._line(line, other, add(start, n), overhangs) for n in range(self.width)]

                columns = transposed(lines(roots[1], source_axis, target_axis))
                self._store([e for pair in zip(lines(roots[0], target_axis, source_axis), columns) for e in pair])

    def _line(self, access: Expr, axis: Axis, number: Expr, overhangs: bool) -> Expr:
        """One that lies past the end keeps the last one's address: even masked, a page that is not there is slow."""
        if not overhangs or axis.count is None:
            return self._copy([access], axis, number, False, overhangs)[0]
        held = substitution({axis: algebra.minimum(number, sub(axis.count, 1))})(access)
        assert isinstance(held, Load)
        return Load(held.buffer, held.index, both(held.mask, substitution({axis: number})(_inside(axis))), held.version)

    def _overlapping(self, axis: Axis, start: Expr, overhangs: bool) -> tuple[Expr, bool]:
        """Copying some elements twice is faster than masking the last vector."""
        moves = overhangs and axis.count is None and axis.extent >= self.width
        return (Const(axis.extent - self.width, INDEX), False) if moves else (start, overhangs)

    def _deal(self, roots: Exprs, short: Axis, long: Axis, from_rows: bool) -> None:
        """Copies between short rows that follow each other and a vector for each of their columns."""
        width, size = self.width, short.extent
        for ((start, overhangs),) in self._groups(long, 1, width, roots):
            target, source = self._guarded(roots, long) if overhangs else roots
            packed, spread = (source, target) if from_rows else (target, source)
            flats = [add(self.lane, number * width) for number in range(size)]
            rows = [substitution({long: add(start, div(n, size)), short: rem(n, size)})(packed) for n in flats]
            columns = [substitution({long: add(start, self.lane), short: Const(n, INDEX)})(spread) for n in range(size)]
            order = [lane * size + column for column in range(size) for lane in range(width)]
            if not from_rows:
                rows, columns, order = columns, rows, sorted(range(len(order)), key=order.__getitem__)
            values = [picked(rows, order[first : first + width]) for first in range(0, len(order), width)]
            self._store([expr for pair in zip(columns, values) for expr in pair])

    # Reductions

    def _without_reductions(self, roots: Exprs) -> Exprs:
        """Emits a loop for the reductions along each axis, and returns `roots` reading their results."""
        together: dict[tuple[Axis, bool, bool], list[Reduce]] = {}
        for found in costs.outer_reductions(roots):
            together.setdefault((found.axis, bool(found.axes), found.ordered), []).append(found)
        if not together:
            return roots
        done: dict[Expr, Expr] = {}
        for (axis, has_lanes, _), group in together.items():
            is_vector = not has_lanes and costs.reduces_in_vectors(group[0], self.width)
            done.update(zip(group, self._reduce(group, axis, is_vector, has_lanes or is_vector)))
        return list(map(rewriter(done.get), roots))

    def _register(self, dtype: str, is_vector: bool) -> Load:
        return Load(Buffer((self.width,) * is_vector, dtype, "local"), (self.lane,) * is_vector)

    def _reduce(self, group: Sequence[Reduce], axis: Axis, along_axis: bool, in_vectors: bool) -> Exprs:
        unit = self.width if along_axis else 1
        copies = min(costs.accumulators(group), math.ceil(axis.extent / unit))
        partials = [[self._register(node.dtype, in_vectors) for node in group] for _ in range(copies)]
        empties = [algebra.neutral(node.op, node.dtype) for node in group]
        self._store([expr for row in partials for pair in zip(row, empties) for expr in pair])
        bodies: Exprs = [node.body for node in group]
        for starts in self._groups(axis, copies, unit, bodies, exact=True):
            terms = []
            for start, overhangs in starts:
                limited = [algebra.select(_inside(axis) if overhangs else None, *pair) for pair in zip(bodies, empties)]
                terms += self._copy(limited, axis, start, along_axis, overhangs)
            held = [partial for row in partials for partial in row]
            updates = zip(held, [node.op for node in group] * copies, self._without_reductions(terms))
            self._store([expr for partial, name, term in updates for expr in (partial, _absorbed(name, partial, term))])
        results = [functools.reduce(functools.partial(op, n.op), column) for n, column in zip(group, zip(*partials))]
        for kind in dict.fromkeys((node.op, node.dtype) for node in group if along_axis):
            alike = [number for number, node in enumerate(group) if (node.op, node.dtype) == kind]
            totals = across(kind[0], [results[number] for number in alike], self.width)
            for number in alike:
                results[number] = self._register(kind[1], False)
            self._store([expr for number, total in zip(alike, totals) for expr in (results[number], total)])
        return results


def _inside(axis: Axis) -> Expr:
    narrow = "int32" if axis.extent < 2**30 else INDEX
    return lt(cast(axis, narrow), cast(axis.stop, narrow))


def _loads_along(roots: Exprs, axis: Axis) -> list[Load]:
    return [node for node in nodes(roots) if isinstance(node, Load) and axis in node.axes]


def _absorbed(name: str, partial: Expr, term: Expr) -> Expr:
    """`op(name, partial, term)`. A masked product is still fused with its sum."""
    if name == "add" and algebra.is_op(term, "select") and term.children[2] is algebra.neutral(name, term.dtype):
        return algebra.select(term.children[0], add(partial, term.children[1]), partial)
    return op(name, partial, term)
