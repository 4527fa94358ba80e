"""Facts about a kernel that do not depend on how it is spread over threads."""

import collections
import dataclasses
import math
from collections.abc import Iterator, Sequence

from jaxfold._ir.algebra import is_op, offset_terms
from jaxfold._ir.nodes import (
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    Index,
    Kernel,
    Load,
    Map,
    Statement,
    Store,
    While,
    axes_of,
    body_of,
    is_float,
    itemsize,
    nodes,
    operands,
    stores_of,
)

VECTOR_BYTES = 16
ANY_MULTIPLE = 1 << 16  # Stands for the divisors of zero.
_WHILE_TURNS = 4  # A guess.


def size_of(dtype: str, wide: bool) -> int:
    return 4 if dtype == "index" and not wide else itemsize(dtype)


def with_counts(expressions: Sequence[Expr]) -> list[Expr]:
    """Their nodes, and those of the counts of their axes."""
    found = nodes(expressions)
    axes = [getattr(node, "axis", node) for node in found]
    return list(dict.fromkeys(found + nodes(axis.count for axis in axes if isinstance(axis, Axis) and axis.count)))


def loads_of(expressions: Sequence[Expr]) -> list[Load]:
    return [node for node in with_counts(expressions) if isinstance(node, Load)]


def is_plain(buffer: Buffer, index: Index, dim: int) -> bool:
    """Whether this dimension is indexed by an axis that spans it and indexes no other."""
    axis = index[dim]
    others = axes_of(index[:dim] + index[dim + 1 :])
    return isinstance(axis, Axis) and axis.extent == buffer.shape[dim] and axis not in others


def exchanged(buffer: Buffer, index: Index, dim: int) -> Axis | None:
    """The axis along which this dimension is read at another point, if the axis is meant for that."""
    axes, others = index[dim].axes, axes_of(index[:dim] + index[dim + 1 :])
    if len(axes) != 1 or axes[0] is index[dim] or axes[0] in others:
        return None
    return axes[0] if axes[0].exchanges and axes[0].extent == buffer.shape[dim] else None


def copied(store: Store) -> Load | None:
    """The load whose value, perhaps cast, is all that is stored."""
    value = store.value.children[0] if is_op(store.value, "cast") else store.value
    return value if isinstance(value, Load) else None


@dataclasses.dataclass(frozen=True, eq=False)
class LookedUp(Buffer):
    """Holds values that follow from the inputs alone, and so can be had as early as a copy."""


def is_staging(store: Store) -> bool:
    """Whether it copies a tile of an input, or is as good as that."""
    is_copy = isinstance(store.value, Load) and store.value.buffer.kind == "input" and bool(store.value.axes)
    return is_copy or isinstance(store.buffer, LookedUp)


def _with_turns(body: Sequence[Statement], turns: float) -> Iterator[tuple[Statement, float]]:
    for statement in body:
        yield statement, turns
        repeats = statement.turns if isinstance(statement, For) else _WHILE_TURNS if isinstance(statement, While) else 1
        yield from _with_turns(body_of(statement), turns * repeats)


class Survey:
    def __init__(self, kernel: Kernel) -> None:
        self.lane = kernel.lane
        self.statements = list(_with_turns(kernel.body, 1))  # In program order, with how often each runs.
        self.stores: dict[Buffer, list[Store]] = collections.defaultdict(list)
        self.unrolled = {each.counter for each, _ in self.statements if isinstance(each, For) and each.unrolled}
        self._parents: dict[object, object] = {}
        self._multiples: dict[Expr | Buffer, int] = {}
        for statement, _ in self.statements:
            for store in stores_of(statement):
                self.stores[store.buffer].append(store)
            for access in self.accesses(statement):
                for dim, axis in enumerate(access.index if access.buffer.kind == "local" else ()):
                    if is_plain(access.buffer, access.index, dim):
                        self._parents[self.family(axis)] = self.family((access.buffer, dim))

    @staticmethod
    def accesses(statement: Statement) -> list[Load | Store]:
        return [*loads_of(operands(statement)), *stores_of(statement)]

    def staged_in_loops(self) -> set[Buffer]:
        """Those that hold copies of inputs' tiles, which are made again and again."""
        stores = (store for statement, turns in self.statements if turns > 1 for store in stores_of(statement))
        return {store.buffer for store in stores if is_staging(store)}

    def family(self, axis: object) -> object:
        """Axes that index the same dimension of a local buffer are one family, and should be spread alike."""
        while self._parents.get(axis, axis) != axis:
            axis = self._parents[axis]
        return axis

    def full_dims(self, buffer: Buffer) -> list[int]:
        """The dimensions of a local buffer along which every store can write every element."""
        full = set(range(len(buffer.shape)))
        for store in self.stores[buffer]:
            plain = {dim for dim in range(len(buffer.shape)) if is_plain(buffer, store.index, dim)}
            covers = store.mask is None and len(plain) == len(axes_of(store.expressions))
            full &= plain if covers else set()
        return sorted(full)

    def multiple(self, expr: Expr) -> int:
        """A power of two that divides every value of an integer."""
        if expr not in self._multiples:
            for node in nodes([expr], stop=Load):
                if node not in self._multiples:
                    self._multiples[node] = math.gcd(self._multiple(node), ANY_MULTIPLE)
        return self._multiples[expr]

    def _multiple(self, node: Expr) -> int:
        if is_float(node.dtype) or node.dtype == "bool":
            return 1
        if isinstance(node, Const):
            return node.value
        if isinstance(node, Load) and node.buffer.kind == "local":
            if node.buffer not in self._multiples:
                self._multiples[node.buffer] = 1  # For a buffer whose stores read it.
                values = [self.multiple(store.value) for store in self.stores[node.buffer]]
                self._multiples[node.buffer] = math.gcd(*values)
            return self._multiples[node.buffer]
        if isinstance(node, Map) and node.op in ("add", "sub", "min", "max", "select", "cast", "mul"):
            parts = [self._multiples[child] for child in node.children[node.op == "select" :]]
            return math.prod(parts) if node.op == "mul" else math.gcd(*parts)
        return 1

    def vector(self, access: Load | Store, axis: Axis) -> int:
        """How many neighbours along `axis` one aligned instruction can move."""
        terms = offset_terms(access.buffer, access.index)
        if terms.pop(axis, 0) != 1 or any(term is not None and axis in term.axes for term in terms):
            return 1
        multiples = [scale * (1 if term is None else self.multiple(term)) for term, scale in terms.items()]
        multiples += [self.multiple(axis.count)] if axis.count else []
        return math.gcd(VECTOR_BYTES // itemsize(access.buffer.dtype), axis.extent, *multiples)
