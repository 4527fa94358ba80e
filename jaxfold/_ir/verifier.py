"""Checks the rules that every kernel must keep, whichever pass made it."""

from collections.abc import Iterator, Sequence

from jaxfold._ir.algebra import APPROXIMATE, COMPARISONS, MATHS
from jaxfold._ir.nodes import (
    ASYNC,
    INDEX,
    LIST,
    NARROW,
    PAIRS,
    Assign,
    Axis,
    Buffer,
    Const,
    Control,
    Expr,
    For,
    Kept,
    Kernel,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    Var,
    Wait,
    is_float,
    nodes,
    operands,
    statements,
    stores_of,
)
from jaxfold._ir.rounding import allowed_type, is_unfused

_REDUCTIONS = {"add", "mul", "min", "max", "and", "or", "xor"}
_ANY_NUMBER = {"add", "sub", "mul", "div", "rem", "neg", "abs", "min", "max", *COMPARISONS}
_INTEGERS = {"and", "or", "xor", "not", "shl", "shr", "sar", "popcount", "clz", "usually"}
_FLOATS = {"fma", "fused", "sqrt", "floor", "ceil", "rint", "copysign", "tf32", *APPROXIMATE, *MATHS}


class InvalidKernel(Exception):
    """A fault of the compiler's own."""


def verify(kernel: Kernel, stage: str) -> None:
    if fault := next(_Verifier(kernel).body(kernel.body, frozenset({kernel.task})), None):
        raise InvalidKernel(f"after {stage}, in the kernel of {kernel.name!r} with {kernel.config}: {fault}")


class _Verifier:
    def __init__(self, kernel: Kernel) -> None:
        self.kernel, every = kernel, list(statements(kernel.body))
        self.written = {store.buffer for statement in every for store in stores_of(statement)}
        self.waits = any(isinstance(statement, Wait) for statement in every)
        self.checked: set[Expr] = set()

    def body(self, body: Sequence[Statement], counters: frozenset[Var]) -> Iterator[str]:
        for statement in body:
            found = nodes(operands(statement))
            axes = [node.axis if isinstance(node, Reduce) else node for node in found]
            counts = [axis.count for axis in dict.fromkeys(axes) if isinstance(axis, Axis) and axis.count]
            if any(count.axes or count.dtype != INDEX for count in counts):
                yield "the count of an axis is not a uniform index"
            for node in (*found, *nodes(counts)):
                if isinstance(node, Var) and node not in counters:
                    yield "a counter is used outside its loop"
                if node not in self.checked:
                    self.checked.add(node)
                    yield from self.node(node)
            if isinstance(statement, Assign):
                yield from (fault for store in statement.stores for fault in self.store(store))
            elif isinstance(statement, Control):
                (test,) = operands(statement)
                if test.axes or test.dtype != (INDEX if isinstance(statement, For) else "bool"):
                    yield "control flow is not uniform over the tile, or has the wrong type"
                own = {statement.counter} if isinstance(statement, For) else set()
                yield from self.body(statement.body, counters | own)

    def store(self, store: Store) -> Iterator[str]:
        yield from _access(store.buffer, store.index, store.mask)
        if store.buffer.kind == "input":
            yield "an input is written"
        if store.mode != LIST and store.value.dtype != store.buffer.dtype:
            yield f"{store.value.dtype} is stored in a buffer of {store.buffer.dtype}"
        if store.mode not in ("set", LIST, ASYNC, *_REDUCTIONS) or (
            store.mode == LIST and not self.kernel.limits.lists
        ):
            yield f"the target has no store of mode {store.mode}"
        if store.mode == ASYNC and not self.waits:
            yield "an asynchronous store is never waited for"

    def node(self, node: Expr) -> Iterator[str]:
        rounding = self.kernel.rounding
        if node.dtype in PAIRS or isinstance(node, Kept):
            yield "a pair or a `Kept` has outlived lowering"
        elif isinstance(node, Load):
            yield from _access(node.buffer, node.index, node.mask)
            if node.buffer.kind == "local" and node.buffer not in self.written:
                yield "a local buffer is read but never written"
        elif isinstance(node, Map):
            yield from _operation(node)
            if is_unfused(node):
                yield "a product is added without being fused"
            if node.op.startswith("approximate_exp") and not rounding.approximates:
                yield "`exp` is approximate where the kernel's rounding forbids it"
        elif isinstance(node, Reduce):
            if node.op not in _REDUCTIONS or node.dtype in NARROW:
                yield f"there is no reduction by {node.op} of {node.dtype}"
            if node.ordered and not rounding.ordered:
                yield "a sum is ordered in a kernel that recomputes none"
            if node.precision and not rounding.narrows and node.precision != allowed_type(node):
                yield f"factors are rounded to {node.precision} where the kernel's rounding forbids it"


def _access(buffer: Buffer, index: Sequence[Expr], mask: Expr | None) -> Iterator[str]:
    if len(index) != len(buffer.shape) or any(component.dtype != INDEX for component in index):
        yield f"a buffer of shape {buffer.shape} is indexed by {[component.dtype for component in index]}"
    if mask is not None and mask.dtype != "bool":
        yield f"a mask has the type {mask.dtype}"
    for component, size in zip(index, buffer.shape) if mask is None else ():
        last = component.extent - 1 if isinstance(component, Axis) and not component.count else 0
        if not 0 <= (component.value if isinstance(component, Const) else last) < size:
            yield f"an access without a mask leaves a buffer of shape {buffer.shape}"


def _operation(node: Map) -> Iterator[str]:
    types = [child.dtype for child in node.children]
    if node.op == "select":
        fits = types == ["bool", node.dtype, node.dtype]
    elif node.op in ("cast", "bitcast"):
        fits = len(types) == 1
    else:
        known = node.op in _ANY_NUMBER or node.op in (_FLOATS if is_float(types[0]) else _INTEGERS)
        result = "bool" if node.op in COMPARISONS else types[0]
        fits = known and len(set(types)) == 1 and types[0] not in NARROW and node.dtype == result
    if not fits:
        yield f"there is no {node.op} from {types} to {node.dtype}"
