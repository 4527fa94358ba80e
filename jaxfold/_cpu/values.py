"""Expressions and memory accesses of a vectorised kernel, as LLVM IR."""

from collections.abc import Mapping, Sequence

from llvmlite import ir

from jaxfold._cpu import instructions
from jaxfold._cpu.instructions import I1, I8, I32, I64, call, filled, intrinsic, like, mangled, scalar_type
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
_POINTER = I8.as_pointer()


def _inputs(node: Expr) -> Index:
    return () if isinstance(node, Load) else node.children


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
        return self._shuffle(self.builder.insert_element(kind(ir.Undefined), value, I32(0)), pattern=[0] * kind.count)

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

    def _offset(self, buffer: Buffer, index: Index, first_lane: bool) -> ir.Value:
        """Without its constant part, which is best left to the addressing mode."""
        total = I64(0)
        for term, scale in offset_terms(buffer, index).items():
            if term is not None and not (first_lane and term is self.lane):
                scaled = self.builder.mul(self[term], filled(self[term].type, scale))
                pair = (total, scaled) if total.type == scaled.type else (self._vector(total), self._vector(scaled))
                total = self.builder.add(*pair)
        return total

    def _address(self, buffer: Buffer, index: Index, shift: int = 0) -> ir.Value:
        """Of the first lane."""
        kind = I8 if buffer.dtype == "bool" else scalar_type(buffer.dtype)
        start = self.builder.gep(
            self.builder.bitcast(self.memory[buffer], kind.as_pointer()), [self._offset(buffer, index, True)]
        )
        return self.builder.gep(start, [I64(offset_terms(buffer, index).get(None, 0) + shift)])

    def _access(
        self, buffer: Buffer, index: Index, mask: Expr | None, value: ir.Value | None, is_vector: bool
    ) -> ir.Value:
        """Stores `value`, or loads if it is None."""
        builder, width, size = self.builder, self.lane.extent, itemsize(buffer.dtype)
        element = I8 if buffer.dtype == "bool" else scalar_type(buffer.dtype)
        kind = ir.VectorType(element, width) if is_vector else element
        step = stride(buffer, index, self.lane) if is_vector else 1
        flags = None if mask is None else self._vector(self[mask]) if is_vector else self[mask]

        def flipped(vector: ir.Value) -> ir.Value:
            return vector if step != -1 or vector is None else self._shuffle(vector, pattern=range(width)[::-1])

        if step in (1, -1):
            if is_vector:  # The core itself looks far enough ahead in a loop over scalars.
                self._prefetch(buffer, index)
            where = builder.bitcast(self._address(buffer, index, 0 if step == 1 else 1 - width), kind.as_pointer())
            flags, value = flipped(flags), flipped(value)
            if flags is None:
                return flipped(builder.load(where, align=size)) if value is None else builder.store(value, where, size)
            name = "load" if value is None else "store"
        else:
            base = builder.add(
                builder.ptrtoint(self.memory[buffer], I64), I64(size * offset_terms(buffer, index).get(None, 0))
            )
            offsets = self._vector(self._offset(buffer, index, False))
            where = builder.add(self._vector(base), builder.mul(offsets, filled(offsets.type, size)))
            where = builder.inttoptr(where, ir.VectorType(element.as_pointer(), width))
            name, flags = "gather" if value is None else "scatter", flags or filled(ir.VectorType(I1, width), 1)
        if not is_vector:  # A masked scalar goes to a spare place instead.
            with builder.goto_entry_block():
                spare = builder.alloca(kind)
            builder.store(kind(None), spare)
            where = builder.select(flags, where, spare)
            return builder.load(where) if value is None else builder.store(value, where)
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
        where = self.builder.bitcast(self._ahead[counter]._address(buffer, index), _POINTER)
        level = 2 if buffer.kind == "input" else 3  # More lines can be on their way to L2 than to L1.
        call(self.builder, "llvm.prefetch.p0", ir.VoidType(), [where, I32(0), I32(level), I32(1)])


class _Guesses(Values):
    """The values at a step that may never come: each load is kept inside its array."""

    def _address(self, buffer: Buffer, index: Index, shift: int = 0) -> ir.Value:
        kind = I8 if buffer.dtype == "bool" else scalar_type(buffer.dtype)
        offset = self.builder.add(self._offset(buffer, index, True), I64(offset_terms(buffer, index).get(None, 0)))
        offset = intrinsic(self.builder, "umin", offset, I64(buffer.size - 1))
        return self.builder.gep(self.builder.bitcast(self.memory[buffer], kind.as_pointer()), [offset])

    def _prefetch(self, buffer: Buffer, index: Index) -> None:
        pass
