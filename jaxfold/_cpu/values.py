"""Expressions and memory accesses of a vectorised kernel, as LLVM IR."""

from collections.abc import Mapping, Sequence

from llvmlite import ir

from jaxfold._cpu import instructions
from jaxfold._cpu.instructions import I1, I8, I32, I64, POINTER, call, filled, intrinsic, like, mangled, scalar_type
from jaxfold._cpu.toolchain import Host
from jaxfold._ir.algebra import offset_terms, stride
from jaxfold._ir.nodes import (
    Axis,
    Buffer,
    Const,
    Expr,
    Index,
    Intrinsic,
    Load,
    Map,
    Store,
    Var,
    itemsize,
    nodes,
)

_LINE = 64
_STEPS_AHEAD = 32  # Enough to cover the latency of memory at a few nanoseconds a step.
_IN_STEP = 4

_Terms = tuple[tuple[Expr, int], ...]  # Each with its coefficient.


def _inputs(node: Expr) -> Index:
    return () if isinstance(node, Load) else node.children


def _held(buffer: Buffer) -> ir.Type:
    return I8 if buffer.dtype == "bool" else scalar_type(buffer.dtype)


def _split(buffer: Buffer, index: Index, without: Axis | None = None) -> tuple[_Terms, int]:
    """The parts of an offset that vary, and its constant."""
    terms = offset_terms(buffer, index)
    return tuple((term, n) for term, n in terms.items() if term is not None and term is not without), terms.get(None, 0)


class Values:
    """Evaluates the expressions of one statement, each node once."""

    def __init__(
        self,
        builder: ir.IRBuilder,
        lane: Axis,
        memory: Mapping[Buffer, ir.Value],
        counters: Mapping[Var, ir.Value],
        host: Host,
    ) -> None:
        """`counters` has the innermost last."""
        self.builder, self.lane, self.memory, self.counters, self.host = builder, lane, memory, counters, host
        self._known: dict[Expr, ir.Value] = {counter: value for counter, value in counters.items()}
        self._ahead: dict[Var, Values] = {}
        self._lines: set[object] = set()
        self._starts: dict[tuple[Buffer, _Terms], ir.Value] = {}
        self._splats: dict[int, ir.Value] = {}

    def __getitem__(self, expr: Expr) -> ir.Value:
        if expr not in self._known:
            self._known[expr] = self._evaluate(expr)
        return self._known[expr]

    def prepare(self, exprs: Sequence[Expr]) -> None:
        """Evaluates alike expressions in step with each other: a core overlaps only instructions that lie close."""
        alike: dict[object, list[Expr]] = {}
        for expr in dict.fromkeys(exprs):
            if expr not in self._known:
                alike.setdefault((type(expr), getattr(expr, "op", None), len(_inputs(expr))), []).append(expr)
        for group in alike.values():
            for start in range(0, len(group), _IN_STEP):
                some = group[start : start + _IN_STEP]
                for column in zip(*[_inputs(expr) for expr in some]):
                    self.prepare(column)
                for expr in some:
                    self[expr]

    def _vector(self, value: ir.Value) -> ir.Value:
        if isinstance(value.type, ir.VectorType):
            return value
        kind = ir.VectorType(value.type, self.lane.extent)
        if isinstance(value, ir.Constant):
            return filled(kind, value)
        if id(value) not in self._splats:
            first = self.builder.insert_element(kind(ir.Undefined), value, I32(0))
            self._splats[id(value)] = self.builder.shuffle_vector(first, first, filled(like(first, I32), 0))
        return self._splats[id(value)]

    def _shuffle(self, first: ir.Value, second: ir.Value | None = None, *, pattern: Sequence[int | str]) -> ir.Value:
        return self.builder.shuffle_vector(first, second or first, ir.VectorType(I32, len(pattern))(list(pattern)))

    def _operands(self, node: Expr, children: Index) -> list[ir.Value]:
        return [self._vector(self[child]) if node.axes else self[child] for child in children]

    def _evaluate(self, node: Expr) -> ir.Value:
        match node:
            case Const():
                return instructions.constant(node)
            case Axis():
                return ir.VectorType(I64, node.extent)(list(range(node.extent)))
            case Load():
                return self._load(node)
            case Intrinsic(name="checked"):
                return instructions.checked(self.builder, str(node.detail[0]), *self._operands(node, node.children))
            case Intrinsic(name="lane_bits"):
                return instructions.lane_bits(self.builder, self._vector(self[node.children[0]]))
            case Intrinsic(name="true_lanes"):
                return instructions.true_lanes(self.builder, self._vector(self[node.children[0]]))
            case Intrinsic(name="shuffle", detail=[lane]):
                return self.builder.extract_element(self._vector(self[node.children[0]]), I32(lane))
            case Intrinsic(name="shuffle"):
                return self._shuffle(*(self._vector(self[child]) for child in node.children), pattern=node.detail)
        assert isinstance(node, Map), node
        return instructions.apply(self.builder, node, self._operands(node, node.children))

    # Memory

    def _offset(self, terms: _Terms) -> ir.Value:
        total = None
        for term, scale in terms:
            scaled = self[term] if scale == 1 else self.builder.mul(self[term], filled(self[term].type, scale))
            if total is not None and total.type != scaled.type:
                total, scaled = self._vector(total), self._vector(scaled)
            total = scaled if total is None else self.builder.add(total, scaled)
        return I64(0) if total is None else total

    def _element(self, buffer: Buffer, start: ir.Value, offset: ir.Value) -> ir.Value:
        return self.builder.gep(start, [offset], source_etype=_held(buffer))

    def _address(self, buffer: Buffer, index: Index, shift: int = 0) -> ir.Value:
        """Of the first lane. Accesses that differ by a constant share the rest of their address."""
        terms, constant = _split(buffer, index, self.lane)
        if (buffer, terms) not in self._starts:
            self._starts[buffer, terms] = self._element(buffer, self.memory[buffer], self._offset(terms))
        start = self._starts[buffer, terms]
        return self._element(buffer, start, I64(constant + shift)) if constant + shift else start

    def _access(
        self, buffer: Buffer, index: Index, mask: Expr | None, value: ir.Value | None, is_vector: bool
    ) -> ir.Value:
        """Stores `value`, or loads if it is None."""
        builder, width, size = self.builder, self.lane.extent, itemsize(buffer.dtype)
        kind = ir.VectorType(_held(buffer), width) if is_vector else _held(buffer)
        step = stride(buffer, index, self.lane) if is_vector else 1
        flags = None if mask is None else self._vector(self[mask]) if is_vector else self[mask]

        def flipped(vector: ir.Value) -> ir.Value:
            return vector if step != -1 or vector is None else self._shuffle(vector, pattern=range(width)[::-1])

        if step in (1, -1):
            if is_vector:  # The core itself looks far enough ahead in a loop over scalars.
                self._prefetch(buffer, index)
            where = self._address(buffer, index, 0 if step == 1 else 1 - width)
            flags, value = flipped(flags), flipped(value)
            if flags is None and value is None:
                return flipped(builder.load(where, align=size, typ=kind))
            if flags is None:
                return builder.store(value, where, size)
            name = "load" if value is None else "store"
        else:
            terms, constant = _split(buffer, index)
            offsets = self._vector(self._offset(terms))
            if buffer.size + abs(constant) < 2**31:  # One instruction takes twice as many narrow offsets.
                offsets = builder.trunc(offsets, like(offsets, I32))
            where = self._element(buffer, self._element(buffer, self.memory[buffer], I64(constant)), offsets)
            where.type = ir.VectorType(POINTER, width)
            name, flags = "gather" if value is None else "scatter", flags or filled(ir.VectorType(I1, width), 1)
        if not is_vector:  # A masked scalar goes to a spare place instead.
            with builder.goto_entry_block():
                spare = instructions.on_stack(builder, kind)
            builder.store(kind(None), spare)
            where = builder.select(flags, where, spare)
            return builder.load(where, typ=kind) if value is None else builder.store(value, where)
        name = f"llvm.masked.{name}.{mangled(kind)}.{mangled(where.type)}"
        has_masks = self.host.vector_bytes == 64 and step in (1, -1)
        if has_masks and value is not None:
            # Given a mask that it knows to have one lane, LLVM 22 forgets to narrow the value (its issue 179489).
            flags = instructions.opaque(builder, flags)
        # Few CPUs mask elements this narrow, so LLVM branches on each lane unless it knows the mask.
        branches = size < 4 and mask is not None and any(isinstance(node, Var | Load) for node in nodes([mask]))
        emit = instructions.call_out_of_line if branches and not has_masks else call
        if value is None:
            return flipped(emit(builder, name, kind, [where, I32(size), flags, kind(None)]))
        return emit(builder, name, ir.VoidType(), [value, where, I32(size), flags])

    def _load(self, node: Load) -> ir.Value:
        value = self._access(node.buffer, node.index, node.mask, None, bool(node.axes))
        return self.builder.icmp_unsigned("!=", value, value.type(None)) if node.dtype == "bool" else value

    def store(self, store: Store) -> None:
        is_vector = any(expr.axes for expr in store.expressions)
        value = self._vector(self[store.value]) if is_vector else self[store.value]
        value = self.builder.zext(value, like(value, I8)) if store.buffer.dtype == "bool" else value
        self._access(store.buffer, store.index, store.mask, value, is_vector)

    def _prefetch(self, buffer: Buffer, index: Index) -> None:
        """The hardware cannot guess an address that is read from memory, so this fetches that of a later step."""
        if buffer.kind == "local" or buffer.size * itemsize(buffer.dtype) <= self.host.l2_bytes:
            return
        lookups = [node for node in nodes(index) if isinstance(node, Load)]
        sources = set(nodes(lookups))
        counter = next((counter for counter in reversed(list(self.counters)) if counter in sources), None)
        terms = offset_terms(buffer, index)
        line = buffer, terms.pop(None, 0) * itemsize(buffer.dtype) // _LINE, frozenset(terms.items())
        if counter is None or line in self._lines:
            return
        self._lines.add(line)
        if counter not in self._ahead:
            later = {**self.counters, counter: self.builder.add(self.counters[counter], I64(_STEPS_AHEAD))}
            self._ahead[counter] = _Guesses(self.builder, self.lane, self.memory, later, self.host)
        where = self._ahead[counter]._address(buffer, index)
        level = 2 if buffer.kind == "input" else 3  # More lines can be on their way to L2 than to L1.
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [where, I32(0), I32(level), I32(1)])


class _Guesses(Values):
    """The values at a step that may never come: each load is kept inside its array."""

    def _address(self, buffer: Buffer, index: Index, shift: int = 0) -> ir.Value:
        terms, constant = _split(buffer, index, self.lane)
        offset = self.builder.add(self._offset(terms), I64(constant))
        return self._element(buffer, self.memory[buffer], intrinsic(self.builder, "umin", offset, I64(buffer.size - 1)))

    def _prefetch(self, buffer: Buffer, index: Index) -> None:
        pass
