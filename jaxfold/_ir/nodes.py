"""The tile IR.

An expression is a pure scalar formula in some `Axis` variables: a tile over those axes, uniform along all others.
Shape operations only change index expressions. A statement runs for every point of its axes, in any order or at once;
the renderer decides which axes are serial, unrolled, or spread over lanes. Control flow is uniform over the tile.

Types are NumPy's names, plus "index" for addresses and counters, which is 32 bits wide unless `Program.wide`.
16-bit floats are only loaded, stored, selected and cast. Complex numbers never reach a statement.
"""

from __future__ import annotations

import dataclasses
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, Literal

import jax.numpy as jnp

INDEX = "index"
HALVES = ("float16", "bfloat16")
# A mode of stores. The value is an axis, whose points under the mask are listed in order from `buffer[index]` on.
# The index is a local scalar, and advances. The list needs room for all the points, rounded up to the padding.
LIST = "list"

_numbers = itertools.count()


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("in")


def itemsize(dtype: str) -> int:
    return 8 if dtype == INDEX else jnp.dtype(dtype).itemsize


@dataclasses.dataclass(frozen=True, eq=False)
class Buffer:
    """A row-major array. A local one belongs to a task; an input is never written."""

    shape: tuple[int, ...]
    dtype: str
    kind: Literal["input", "output", "local"]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def strides(self) -> list[int]:
        return [math.prod(self.shape[dim + 1 :]) for dim in range(len(self.shape))]


class Expr:
    """Equal expressions are one object, so `is` compares them and dictionaries share their work."""

    dtype: str
    children: tuple[Expr, ...] = ()
    axes: tuple[Axis, ...] = ()  # The free axes, oldest first.
    depth: int = 0  # How many scopes must be open for the value to exist.

    _interned: ClassVar[weakref.WeakValueDictionary[Any, Any]] = weakref.WeakValueDictionary()

    @classmethod
    def _make(cls, key: Any, dtype: str, children: Sequence[Expr] = (), **fields: Any) -> Any:
        node = Expr._interned.get((cls, key))
        if node is None:
            node = Expr._interned[cls, key] = object.__new__(cls)
            depth = max([fields.pop("depth", 0), *(child.depth for child in children)])
            node.__dict__.update(dtype=dtype, children=tuple(children), axes=axes_of(children), depth=depth)
            node.__dict__.update(fields)
        return node


def axes_of(expressions: Iterable[Expr]) -> tuple[Axis, ...]:
    return tuple(sorted({axis for expr in expressions for axis in expr.axes}, key=lambda axis: axis.number))


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


class Const(Expr):
    value: Any

    def __new__(cls, value: Any, dtype: str) -> Const:
        if is_float(dtype):
            value = float(jnp.dtype(dtype).type(value))
        else:
            value = bool(value) if dtype == "bool" else int(value)
        return cls._make((repr(value), dtype), dtype, value=value)


class Axis(Expr):
    """Runs over `range(extent)`, or over `range(count)` if the uniform `count`, from 1 to `extent`, is given."""

    def __init__(self, extent: int, count: Expr | None = None) -> None:
        self.dtype, self.extent, self.count, self.number = INDEX, extent, count, next(_numbers)
        self.axes, self.depth = (self,), count.depth if count else 0


class Var(Expr):
    """A uniform counter: that of a `For`, or the number of the task."""

    def __init__(self, depth: int) -> None:
        self.dtype, self.depth = INDEX, depth


Index = tuple[Expr, ...]


class Load(Expr):
    """`buffer[index]`, which is in bounds wherever `mask` holds; zero elsewhere.

    `version` tells apart loads of a buffer that is written in between.
    """

    buffer: Buffer
    index: Index
    mask: Expr | None
    version: Var | None

    def __new__(cls, buffer: Buffer, index: Index, mask: Expr | None = None, version: Var | None = None) -> Load:
        children = index if mask is None else (*index, mask)
        fields = dict(buffer=buffer, index=index, mask=mask, version=version, depth=version.depth if version else 0)
        return cls._make((buffer, index, mask, version), buffer.dtype, children, **fields)


class Map(Expr):
    """An elementwise operation, with XLA's meaning for every input; `algebra.py` lists them."""

    op: str

    def __new__(cls, op: str, children: Sequence[Expr], dtype: str) -> Map:
        return cls._make((op, tuple(children), dtype), dtype, children, op=op)


class Reduce(Expr):
    """Folds `body` along `axis` with `op`, in any fixed order. A sum of products is a contraction.

    If `ordered`, it goes through the axis in order, with one running result, and fuses each product into the sum.
    `precision` is None, or the type to which a back end has chosen to round the factors of a contraction.
    """

    op: str
    axis: Axis
    body: Expr
    precision: str | None
    ordered: bool

    def __new__(cls, op: str, axis: Axis, body: Expr, precision: str | None = None, ordered: bool = False) -> Reduce:
        axes = tuple(other for other in body.axes if other is not axis)
        fields = dict(op=op, axis=axis, body=body, precision=precision, ordered=ordered, axes=axes, depth=axis.depth)
        return cls._make((op, axis, body, precision, ordered), body.dtype, (body,), **fields)


class Kept(Expr):
    """Element `index` of the tile `definition`, which is computed once. The builder turns it into a local `Load`."""

    definition: Expr

    def __new__(cls, definition: Expr, index: Index) -> Kept:
        return cls._make((definition, index), definition.dtype, index, definition=definition, depth=definition.depth)


@dataclasses.dataclass(frozen=True)
class Store:
    """Writes `value` where `mask` holds. Another `mode` than "set" is that operation, done atomically, or `LIST`."""

    buffer: Buffer
    index: Index
    value: Expr
    mask: Expr | None = None
    mode: str = "set"

    @property
    def expressions(self) -> Index:
        return (*self.index, self.value) if self.mask is None else (*self.index, self.value, self.mask)


@dataclasses.dataclass(frozen=True)
class Assign:
    """At each point, computes all the values and then stores them. No point reads what another one writes."""

    stores: tuple[Store, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [expr for store in self.stores for expr in store.expressions]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.expressions)


@dataclasses.dataclass(frozen=True)
class For:
    counter: Var
    count: Expr  # Nothing runs if it is zero or negative.
    body: Sequence[Statement]
    turns: float  # The count to expect.


@dataclasses.dataclass(frozen=True)
class While:
    """Runs `body` for as long as `condition`, which is evaluated before each turn, holds."""

    condition: Expr
    body: Sequence[Statement]


@dataclasses.dataclass(frozen=True)
class If:
    condition: Expr
    body: Sequence[Statement]


Statement = Assign | For | While | If


@dataclasses.dataclass(frozen=True)
class Kernel:
    """`body` runs once for each `task` in `range(tasks)`, in any order. `lane` is the tile axis meant for lanes."""

    task: Var
    tasks: int
    lane: Axis | None
    body: Sequence[Statement]
    summary: str  # The grid, the tile and the block, for people.

    @property
    def buffers(self) -> list[Buffer]:
        found: dict[Buffer, None] = {}
        for statement in statements(self.body):
            found |= {node.buffer: None for node in nodes(operands(statement)) if isinstance(node, Load)}
            found |= {store.buffer: None for store in getattr(statement, "stores", ())}
        return list(found)


@dataclasses.dataclass(frozen=True)
class Program:
    """One custom call: kernels that run one after the other. An operand that is updated in place is also a result."""

    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    kernels: Sequence[Kernel]
    wide: bool


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    for statement in body:
        yield statement
        yield from statements(getattr(statement, "body", ()))


def rewritten(body: Sequence[Statement], change: Callable[[Statement], Sequence[Statement]]) -> list[Statement]:
    """Replaces each statement, inner ones first, by those that `change` returns."""
    result: list[Statement] = []
    for statement in body:
        if not isinstance(statement, Assign):
            statement = dataclasses.replace(statement, body=rewritten(statement.body, change))
        result += change(statement)
    return result


def operands(statement: Statement) -> list[Expr]:
    """The expressions that the statement itself evaluates."""
    if isinstance(statement, Assign):
        return statement.expressions
    return [statement.count if isinstance(statement, For) else statement.condition]


def nodes(roots: Iterable[Expr], stop: type | tuple[type, ...] = ()) -> list[Expr]:
    """Each node below `roots` once, children first, without looking inside those of type `stop`."""
    seen: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded or isinstance(node, stop):
            seen[node] = None
        elif node not in seen:
            pending += [(node, True), *((child, False) for child in reversed(node.children))]
    return list(seen)


def reduces(roots: Iterable[Expr]) -> bool:
    return any(isinstance(node, Reduce) for node in nodes(roots, stop=Reduce))
