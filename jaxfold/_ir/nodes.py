"""The tile IR.

An expression is a pure scalar formula in some `Axis` variables: a tile over those axes, uniform along all others.
Shape operations only change index expressions. A statement runs for every point of its axes, in any order or at once;
the renderer decides which axes are serial, unrolled, or spread over lanes. Control flow is uniform over the tile.

Types are NumPy's names, plus "index" for addresses and counters, which is 32 bits wide unless `Kernel.wide`.
Floats of 8 and 16 bits are only loaded, stored, selected and cast. Complex numbers and random keys are pairs, and
only their parts reach a statement.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
import weakref
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import ClassVar, Literal, Self, TypeVar, cast

import jax.numpy as jnp
import numpy as np

from jaxfold._config.schedule import Config, Limits

INDEX = "index"
HALVES = ("float16", "bfloat16")
_FORMATS = ("e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu")
FLOAT8 = tuple(f"float8_{name}" for name in _FORMATS)
NARROW = (*HALVES, *FLOAT8)  # Arithmetic on these is done in float32, and targets hold them as their bits.
KEY = "key<fry>"
PAIRS = {"complex64": "float32", "complex128": "float64", KEY: "uint32"}  # With the type of their parts.
# A mode of stores. The value is an axis, whose points under the mask are listed in order from `buffer[index]` on.
# The index is a local scalar, and advances. The list needs room for all the points, rounded up to the padding.
LIST = "list"
ASYNC = "async"  # A mode of stores. The value comes from global memory, and may land only by a later `Wait`.

_numbers = itertools.count()
K = TypeVar("K")


def is_float(dtype: str) -> bool:
    return "float" in dtype


def is_complex(dtype: str) -> bool:
    return dtype.startswith("complex")


def is_signed(dtype: str) -> bool:
    return dtype.startswith("in")


def itemsize(dtype: str) -> int:
    return 8 if dtype in (INDEX, KEY) else jnp.dtype(dtype).itemsize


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

    _interned: ClassVar[weakref.WeakValueDictionary[object, Expr]] = weakref.WeakValueDictionary()

    @classmethod
    def _make(cls, key: object, dtype: str, children: Sequence[Expr] = (), depth: int = 0, **fields: object) -> Self:
        node = Expr._interned.get((cls, key))
        if node is None:
            node = Expr._interned[cls, key] = object.__new__(cls)
            depth = max([depth, *(child.depth for child in children)])
            node.__dict__.update(dtype=dtype, children=tuple(children), axes=axes_of(children), depth=depth)
            node.__dict__.update(fields)
        return cast(Self, node)


def axes_of(expressions: Iterable[Expr]) -> tuple[Axis, ...]:
    return tuple(sorted({axis for expr in expressions for axis in expr.axes}, key=lambda axis: axis.number))


def points(axes: Iterable[Axis]) -> int:
    return math.prod(axis.extent for axis in axes)


class Const(Expr):
    value: int  # A float, if the type is.

    def __new__(cls, value: float, dtype: str) -> Const:
        if is_float(dtype):
            value = float(jnp.dtype(dtype).type(value))
        else:
            value = bool(value) if dtype == "bool" else int(value)
        return cls._make((repr(value), dtype), dtype, value=value)

    @property
    def held(self) -> int:
        """The value as a target holds it."""
        if self.dtype not in NARROW:
            return self.value
        return int(np.array(self.value, jnp.dtype(self.dtype)).view(f"u{itemsize(self.dtype)}"))


class Axis(Expr):
    """Runs over `range(extent)`, or over `range(count)` if the uniform `count`, from 1 to `extent`, is given.

    If it `exchanges`, its points read each other's values, so it should lie along the lanes of a warp.
    """

    def __init__(self, extent: int, count: Expr | None = None, *, exchanges: bool = False) -> None:
        self.exchanges = exchanges
        self.dtype, self.extent, self.count, self.number = INDEX, extent, count, next(_numbers)
        self.axes, self.depth = (self,), count.depth if count else 0

    @property
    def stop(self) -> Expr:
        return self.count or Const(self.extent, INDEX)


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
        key, depth = (buffer, index, mask, version), version.depth if version else 0
        return cls._make(key, buffer.dtype, children, depth, buffer=buffer, index=index, mask=mask, version=version)


class Map(Expr):
    """An elementwise operation, with XLA's meaning for every input; `algebra.py` lists them.

    With `allows_tf32`, it is a product in a dot whose `precision` lets its factors be rounded so.
    """

    op: str
    allows_tf32: bool

    def __new__(cls, op: str, children: Sequence[Expr], dtype: str, allows_tf32: bool = False) -> Map:
        return cls._make((op, tuple(children), dtype, allows_tf32), dtype, children, op=op, allows_tf32=allows_tf32)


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
        fields = dict(op=op, axis=axis, body=body, precision=precision, ordered=ordered, axes=axes)
        return cls._make((op, axis, body, precision, ordered), body.dtype, (body,), axis.depth, **fields)


class Kept(Expr):
    """Element `index` of the tile `definition`, which is computed once. The builder turns it into a local `Load`."""

    definition: Expr

    def __new__(cls, definition: Expr, index: Index) -> Kept:
        return cls._make((definition, index), definition.dtype, index, definition.depth, definition=definition)


class Intrinsic(Expr):
    """An operation that one back end's passes bring in and its renderer knows. With `is_scalar` it has no axes."""

    name: str
    detail: tuple[int | str, ...]

    def __new__(
        cls, name: str, children: Index, dtype: str, detail: tuple[int | str, ...] = (), is_scalar: bool = False
    ) -> Intrinsic:
        axes = () if is_scalar else axes_of(children)
        return cls._make((name, children, detail), dtype, children, name=name, detail=detail, axes=axes)


@dataclasses.dataclass(frozen=True)
class Store:
    """Writes `value` where `mask` holds. Another `mode` than "set" is that operation, done atomically, or as above."""

    buffer: Buffer
    index: Index
    value: Expr
    mask: Expr | None = None
    mode: str = "set"

    @property
    def expressions(self) -> Index:
        return (*self.index, self.value) if self.mask is None else (*self.index, self.value, self.mask)


@dataclasses.dataclass(frozen=True, eq=False)
class Assign:
    """At each point, computes all the values and then stores them. No point reads what another one writes."""

    stores: tuple[Store, ...]

    @property
    def expressions(self) -> list[Expr]:
        return [expr for store in self.stores for expr in store.expressions]

    @property
    def axes(self) -> tuple[Axis, ...]:
        return axes_of(self.expressions)


@dataclasses.dataclass(frozen=True, eq=False)
class For:
    counter: Var
    count: Expr  # Nothing runs if it is zero or negative.
    body: Sequence[Statement]
    turns: float  # The count to expect.
    unrolled: bool = False  # Whether each turn is written out, so that the counter may choose among registers.


@dataclasses.dataclass(frozen=True, eq=False)
class While:
    """Runs `body` for as long as `condition`, which is evaluated before each turn, holds."""

    condition: Expr
    body: Sequence[Statement]


@dataclasses.dataclass(frozen=True, eq=False)
class If:
    condition: Expr
    body: Sequence[Statement]
    is_rare: bool = False  # For models of time.
    full: Index = ()  # Counts of the form `min(left, size)` that equal their size wherever the condition holds.


class Commit:
    """Closes a group, which holds the thread's asynchronous stores since the last one."""


@dataclasses.dataclass(frozen=True, eq=False)
class Wait:
    """Waits for the thread's groups of asynchronous stores, or else of `products`, but for the latest `pending`."""

    pending: int
    products: bool = False


class Barrier:
    """Waits until all the threads of the task have come this far, and makes their stores visible."""


Control = For | While | If
Statement = Assign | Control | Commit | Wait | Barrier


@dataclasses.dataclass(frozen=True)
class Rounding:
    """What a kernel may and must do to its numbers. It follows from the loop alone; `rounding.py` has the rules."""

    ordered: frozenset[int]  # The lengths of the sums that must round as in other kernels.
    narrows: bool  # Whether a computed factor of a product with 16-bit data may be rounded.
    approximates: bool  # Whether `exp` may be off by about `abs(x)` units in the last place.


@dataclasses.dataclass(frozen=True, eq=False)
class Kernel:
    """`body` runs once for each `task` in `range(tasks)`, in any order. `lane` is the tile axis meant for lanes."""

    task: Var
    tasks: int
    lane: Axis | None
    body: Sequence[Statement]
    name: str  # For people. It holds the user's text.
    config: Config
    limits: Limits
    rounding: Rounding
    wide: bool

    @functools.cached_property
    def buffers(self) -> list[Buffer]:
        found: dict[Buffer, None] = {}
        for statement in statements(self.body):
            found |= {node.buffer: None for node in nodes(operands(statement)) if isinstance(node, Load)}
            found |= {store.buffer: None for store in stores_of(statement)}
        return list(found)

    @property
    def expressions(self) -> list[Expr]:
        return [expr for statement in statements(self.body) for expr in operands(statement)]

    def extended(self, kind: Callable[..., K], **more: object) -> K:
        """This kernel as a back end's own kind, which has `more` fields."""
        return kind(**{field.name: getattr(self, field.name) for field in dataclasses.fields(Kernel)} | more)

    def place_of(self, buffer: Buffer) -> str | None:
        """Where a local buffer lies, in words, once a back end has decided that."""
        return None


@dataclasses.dataclass(frozen=True)
class Program:
    """One custom call: kernels that run one after the other. An operand that is updated in place is also a result."""

    operands: Sequence[Buffer]
    results: Sequence[Buffer]
    kernels: Sequence[Kernel]


def body_of(statement: Statement) -> Sequence[Statement]:
    return statement.body if isinstance(statement, Control) else ()


def stores_of(statement: Statement) -> tuple[Store, ...]:
    return statement.stores if isinstance(statement, Assign) else ()


def statements(body: Sequence[Statement]) -> Iterator[Statement]:
    """At any depth, in program order."""
    for statement in body:
        yield statement
        yield from statements(body_of(statement))


def operands(statement: Statement) -> list[Expr]:
    """The expressions that the statement itself evaluates."""
    if isinstance(statement, Assign):
        return statement.expressions
    if isinstance(statement, For):
        return [statement.count]
    return [statement.condition] if isinstance(statement, Control) else []


def nodes(
    roots: Iterable[Expr], stop: type | tuple[type, ...] = (), until: Callable[[Expr], bool] | None = None
) -> list[Expr]:
    """Each node below `roots` once, children first. It does not look inside a `stop`, nor where `until` holds."""
    seen: dict[Expr, None] = {}
    pending = [(root, False) for root in reversed(list(roots))]
    while pending:
        node, expanded = pending.pop()
        if expanded or isinstance(node, stop) or (until and until(node)):
            seen[node] = None
        elif node not in seen:
            pending += [(node, True), *((child, False) for child in reversed(node.children))]
    return list(seen)


def reduces(roots: Iterable[Expr]) -> bool:
    return any(isinstance(node, Reduce) for node in nodes(roots, stop=Reduce))
