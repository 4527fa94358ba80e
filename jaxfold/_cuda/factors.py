"""Stores the factors of matrix products as tensor cores read them."""

import collections
import dataclasses
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfold._cuda.survey import Survey, is_plain, loads_of
from jaxfold._ir.algebra import cast, is_op, op, stride
from jaxfold._ir.nodes import Assign, Axis, Buffer, Expr, Index, Kernel, Load, Statement, Store, nodes, reduces
from jaxfold._ir.rewrite import pattern, with_assignments, with_expressions
from jaxfold._ir.rounding import TF32, narrowed, rounded


@dataclasses.dataclass(frozen=True, eq=False)
class Factor(Buffer):
    """A matrix in its last two dimensions, with zeros past the counts of its axes. `swizzle.py` has its layout.

    One of float32 holds TF32, and has the terms of the sum along its rows.
    """


class _Twin(NamedTuple):
    """A local buffer once more, as a factor."""

    buffer: Factor
    dims: tuple[int, ...]
    precision: str

    def at(self, index: Index) -> Index:
        return tuple(index[dim] for dim in self.dims)


class Factors:
    """A factor that is a whole local buffer gets a twin, written where that is. Others are copied at each use."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._twins = collections.defaultdict[Buffer, list[_Twin]](list)

    def stored(self, factor: Expr, summed: Axis, side: Axis, precision: str, copies: list[Statement]) -> Expr:
        """The same as a load of a `Factor`, perhaps after more `copies`."""
        value, ends = narrowed(factor), (side, summed)
        if precision != TF32 and self._runs_along(value, side):
            ends = (summed, side)
        if isinstance(value, Load) and self._is_whole(value):
            twin = self._twin(value.buffer, [value.index.index(axis) for axis in ends], precision)
            return cast(Load(twin.buffer, twin.at(value.index), None, value.version), factor.dtype)
        index, value = (*(axis for axis in factor.axes if axis not in ends), *ends), _converted(factor, precision)
        buffer = Factor(tuple(axis.extent for axis in index), value.dtype, "local")
        copies.append(Assign((Store(buffer, index, value),)))
        return cast(Load(buffer, index), factor.dtype)

    def is_data(self, factor: Expr) -> bool:
        """Whether it is a whole local buffer that follows from the inputs element by element."""
        value = narrowed(factor)
        return isinstance(value, Load) and self._is_whole(value) and not self._holds_sums(value.buffer, set())

    def _holds_sums(self, buffer: Buffer, seen: set[Buffer]) -> bool:
        values = [store.value for store in self._survey.stores[buffer]]
        sources = {load.buffer for load in loads_of(values) if load.axes} - seen
        return reduces(values) or any(self._holds_sums(source, seen | sources) for source in sources)

    def _is_whole(self, load: Load) -> bool:
        """Whether one statement writes all that it reads, and with the same counts."""
        buffer, stores = load.buffer, self._survey.stores[load.buffer]
        dims = [dim for dim, extent in enumerate(buffer.shape) if extent > 1]
        if buffer.kind != "local" or load.mask or len(stores) != 1 or self._survey.full_dims(buffer) != dims:
            return False
        counts = ([axis.count for axis in index if isinstance(axis, Axis)] for index in (load.index, stores[0].index))
        return all(is_plain(buffer, load.index, dim) for dim in dims) and next(counts) == next(counts)

    def _runs_along(self, value: Expr, axis: Axis) -> bool:
        """Whether it comes from an array whose neighbouring elements lie along this axis."""
        for load in (load for load in nodes([value], stop=Load) if isinstance(load, Load) and len(load.axes) > 1):
            if load.buffer.kind != "local" and stride(load.buffer, load.index, axis) == 1:
                return True
            if axis in load.index and self._is_whole(load):
                (store,) = self._survey.stores[load.buffer]
                own = store.index[load.index.index(axis)]
                if isinstance(own, Axis) and not reduces([store.value]) and self._runs_along(store.value, own):
                    return True
        return False

    def _twin(self, buffer: Buffer, ends: Sequence[int], precision: str) -> _Twin:
        for twin in self._twins[buffer]:
            can_turn = precision != TF32 and twin.dims[-2:] == (ends[1], ends[0])
            if twin.precision == precision and (can_turn or twin.dims[-2:] == tuple(ends)):
                return twin
        dims = (*(dim for dim in range(len(buffer.shape)) if dim not in ends), *ends)
        dtype = "float32" if precision == TF32 else precision
        twin = _Twin(Factor(tuple(buffer.shape[dim] for dim in dims), dtype, "local"), dims, precision)
        self._twins[buffer].append(twin)
        return twin

    def with_twins(self, kernel: Kernel) -> Kernel:
        """A twin that changes no value takes its buffer's place. So do those whose buffer serves nothing else."""
        homes = {b: twin for b, twins in self._twins.items() for twin in reversed(twins) if twin.precision == b.dtype}
        needed = {load.buffer for load in loads_of(kernel.expressions)}
        needed |= self._survey.staged_in_loops()  # Only a plain copy can start early.

        def at_home(node: Expr) -> Expr:
            if isinstance(node, Load) and (home := homes.get(node.buffer)):
                return Load(home.buffer, home.at(node.index), node.mask, node.version)
            return node

        def change(statement: Assign) -> list[Statement]:
            stores, later = [], list[Statement]()
            for store in statement.stores:
                twins, home = self._twins[store.buffer], homes.get(store.buffer)
                is_simple = len(statement.stores) == 1 and not reduces([store.value])
                is_repeated = bool(twins) and not home and store.buffer not in needed and is_simple
                home = twins[0] if is_repeated else home
                stores.append(_to_twin(home, store.index, store.value) if home else store)
                source = store.value if is_repeated else Load(stores[-1].buffer, stores[-1].index)
                later += [Assign((_to_twin(twin, store.index, source),)) for twin in twins if twin is not home]
            return [Assign(tuple(stores)), *later]

        return _without_repeats(with_assignments(with_expressions(kernel, at_home), change))


def _to_twin(twin: _Twin, index: Index, value: Expr) -> Store:
    return Store(twin.buffer, twin.at(index), _converted(cast(value, "float32"), twin.precision))


def _converted(value: Expr, precision: str) -> Expr:
    if is_op(value, "div"):
        value = op("approximate_div", *value.children)
    return rounded(value, precision)


def _without_repeats(kernel: Kernel) -> Kernel:
    """The forms of a block for masked and for whole steps may each have stored one factor before the loop."""
    stand_ins, firsts, repeats = dict[object, Axis](), dict[Index, Buffer](), dict[Buffer, Buffer]()

    def first_ones() -> Iterator[Statement]:
        for statement in kernel.body:
            if isinstance(statement, Assign) and len(statement.stores) == 1:
                (store,) = statement.stores
                if isinstance(store.buffer, Factor) and not reduces([store.value]):
                    first = firsts.setdefault(pattern(store.expressions, stand_ins), store.buffer)
                    if first is not store.buffer:
                        repeats[store.buffer] = first
                        continue
            yield statement

    def shared(node: Expr) -> Expr:
        if isinstance(node, Load) and node.buffer in repeats:
            return Load(repeats[node.buffer], node.index, node.mask, node.version)
        return node

    return with_expressions(dataclasses.replace(kernel, body=list(first_ones())), shared)
