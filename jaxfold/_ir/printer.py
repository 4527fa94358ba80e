"""Prints kernels for people. docs/architecture.md explains the notation."""

import collections
from collections.abc import Iterator, Sequence

from jaxfold._ir.nodes import (
    INDEX,
    Assign,
    Axis,
    Buffer,
    Const,
    Expr,
    For,
    If,
    Intrinsic,
    Kernel,
    Load,
    Map,
    Reduce,
    Statement,
    Store,
    Var,
    Wait,
    While,
    nodes,
    operands,
)

_INFIX = {"add": "+", "sub": "-", "mul": "*", "div": "/", "rem": "%", "and": "&", "or": "|", "xor": "^"}
_INFIX |= {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_PREFIXES = {"input": "in", "output": "out", "local": "local"}
_LONGEST = 72  # A longer formula gets a name.


class Printer:
    """One printer gives a buffer or an axis the same name in each version of a kernel."""

    def __init__(self) -> None:
        self._names: dict[object, str] = {}
        self._counts: collections.Counter[str] = collections.Counter()

    def text(self, kernel: Kernel) -> str:
        self._names[kernel.task] = "task"
        lines = [f"for task < {kernel.tasks}, in parallel:"]
        for buffer in sorted(kernel.buffers, key=lambda buffer: list(_PREFIXES).index(buffer.kind)):
            place = kernel.place_of(buffer)
            lines.append(f"  {self._name(buffer)}: {buffer.dtype}{list(buffer.shape)}{f' in {place}' if place else ''}")
        return "\n".join([*lines, *self._body(kernel.body)])

    def _name(self, thing: Buffer | Axis | Var) -> str:
        if thing not in self._names:
            prefix = _PREFIXES[thing.kind] if isinstance(thing, Buffer) else "i" if isinstance(thing, Axis) else "n"
            self._names[thing] = f"{prefix}{self._counts[prefix]}"
            self._counts[prefix] += 1
        return self._names[thing]

    def _body(self, body: Sequence[Statement]) -> Iterator[str]:
        return (f"  {line}" for statement in body for line in self._statement(statement))

    def _statement(self, statement: Statement) -> Iterator[str]:
        texts, definitions = self._formulas(operands(statement))
        if isinstance(statement, Assign):
            lines = [*definitions, *(self._store(store, texts) for store in statement.stores)]
            ranges = ", ".join(map(self._range, statement.axes))
            if len(lines) == 1:
                yield f"each {ranges}: {lines[0]}" if ranges else lines[0]
            else:
                yield from [f"each {ranges}:" if ranges else "at once:", *(f"  {line}" for line in lines)]
            return
        yield from definitions
        match statement:
            case For(counter, count, body):
                yield from [f"for {self._name(counter)} < {texts[count]}:", *self._body(body)]
            case While(condition, body) | If(condition, body):
                yield from [f"{type(statement).__name__.lower()} {texts[condition]}:", *self._body(body)]
            case Wait(pending, products):
                yield f"wait until {pending}{' products' * products} pending"
            case _:
                yield type(statement).__name__.lower()

    def _store(self, store: Store, texts: dict[Expr, str]) -> str:
        sign = "=" if store.mode == "set" else f"={store.mode}="
        target = f"{self._name(store.buffer)}[{', '.join(texts[index] for index in store.index)}]"
        return f"{target} {sign} {texts[store.value]}" + (f" if {texts[store.mask]}" if store.mask else "")

    def _range(self, axis: Axis) -> str:
        if axis.count is None:
            return f"{self._name(axis)} < {axis.extent}"
        return f"{self._name(axis)} < {self._formulas([axis.count], names=False)[0][axis.count]}"

    def _formulas(self, roots: Sequence[Expr], names: bool = True) -> tuple[dict[Expr, str], list[str]]:
        """The text of each node, and the lines that define those which are long, or costly and used twice."""
        order, texts, definitions = nodes(roots), dict[Expr, str](), list[str]()
        uses = collections.Counter([*roots, *(child for node in order for child in node.children)])
        bare: set[Expr] = set()  # Those whose text needs no brackets.
        for node in order:
            parts = [texts[child] for child in node.children]
            if isinstance(node, Map) and node.op in _INFIX:
                sides = (text if child in bare else f"({text})" for child, text in zip(node.children, parts))
                texts[node] = f" {_INFIX[node.op]} ".join(sides)
            else:
                texts[node] = self._formula(node, parts)
                bare.add(node)
            is_shared = uses[node] > 1 and node.dtype != INDEX and isinstance(node, Map | Reduce | Intrinsic)
            if names and (is_shared or (len(texts[node]) > _LONGEST and node not in roots)):
                name = f"t{len(definitions)}"
                definitions.append(f"{name} = {texts[node]}")
                texts[node] = name
                bare.add(node)
        return texts, definitions

    def _formula(self, node: Expr, parts: Sequence[str]) -> str:
        listed = ", ".join(parts)
        match node:
            case Const():
                return f"{node.value:.9g}" if node.dtype == "float32" else repr(node.value)
            case Axis() | Var():
                return self._name(node)
            case Load():
                access = f"{self._name(node.buffer)}[{', '.join(parts[: len(node.index)])}]"
                return f"({access} if {parts[-1]})" if node.mask else access
            case Map(op="cast"):
                return f"{node.dtype}({listed})"
            case Map(op="bitcast"):
                return f"bitcast({listed}, {node.dtype})"
            case Map():
                return f"{node.op}({listed})"
            case Reduce():
                notes = ", in order" * node.ordered + (f", in {node.precision}" if node.precision else "")
                return f"{node.op}({listed} for {self._range(node.axis)}{notes})"
        assert isinstance(node, Intrinsic), node
        return f"{node.name}({', '.join([*parts, *map(str, node.detail)])})"
