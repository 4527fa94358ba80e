"""Replays a routine as LLVM IR. Every call of llvmlite's builder is here, so that another can take its place."""

from collections.abc import Sequence

from llvmlite import ir

from jaxfold._cuda.routine import F32, F64, Op, PtxType, Routine
from jaxfold._cuda.swizzle import ALIGNMENT

# The builder's methods, by the letter of the operands' type and then by the operator.
_INTEGERS = {"+": "add", "-": "sub", "*": "mul", "<<": "shl", "&": "and_", "|": "or_", "^": "xor"}
_ARITHMETIC = {
    "s": _INTEGERS | {"//": "sdiv", "%": "srem", ">>": "ashr"},
    "u": _INTEGERS | {"//": "udiv", "%": "urem", ">>": "lshr"},
    "f": {"+": "fadd", "-": "fsub", "/": "fdiv"},
}
_SHARED_SPACE = 3  # NVVM's number for it.


def replay(routine: Routine, builder: ir.IRBuilder, addresses: ir.Value) -> None:
    """Leaves the builder where the routine ends. `addresses` is the tuple of its arguments."""
    _Replay(routine.kinds, builder, addresses).run(routine.ops)


def _type(kind: PtxType) -> ir.Type:
    return ir.FloatType() if kind == F32 else ir.DoubleType() if kind == F64 else ir.IntType(kind.bits)


def _constraint(kind: PtxType) -> str:
    return ({32: "f", 64: "d"} if kind.is_float else {16: "h", 32: "r", 64: "l"})[kind.bits]


def _conversion(source: PtxType, result: PtxType) -> str:
    if source.is_float and result.is_float:
        return "fpext" if result.bits > source.bits else "fptrunc"
    if source.is_float or result.is_float:
        return f"fpto{result.letter}i" if source.is_float else f"{source.letter}itofp"
    return "trunc" if result.bits < source.bits else "sext" if source.is_signed else "zext"


class _Replay:
    def __init__(self, kinds: Sequence[PtxType], builder: ir.IRBuilder, addresses: ir.Value) -> None:
        self.kinds, self.builder, self.addresses = kinds, builder, addresses
        self.values: dict[int, ir.Value] = {}

    def run(self, ops: Sequence[Op], loop_exit: ir.Block | None = None) -> None:
        builder = self.builder
        for op in ops:
            inputs = [self.values[number] for number in op.operands]
            match op.name:
                case "set":
                    builder.store(inputs[1], inputs[0])
                case "ptx" | "updating_ptx" | "pure_ptx":
                    self.values.update(zip(op.results, self._assembly(op, inputs)))
                case "if":
                    with builder.if_then(inputs[0]):
                        self.run(op.body)
                case "for":
                    self._for(op, *inputs)
                case "while":
                    head, after = builder.append_basic_block(), builder.append_basic_block()
                    builder.branch(head)
                    builder.position_at_end(head)
                    self.run(op.body, after)
                    builder.branch(head)
                    builder.position_at_end(after)
                case "leave_unless":
                    self._leave_unless(inputs[0], loop_exit)
                case _:
                    self.values[op.results[0]] = self._value(op, inputs)

    def _value(self, op: Op, inputs: Sequence[ir.Value]) -> ir.Value:
        builder, result = self.builder, self.kinds[op.results[0]]
        source = self.kinds[op.operands[0]] if op.operands else result
        match op.name:
            case "constant":
                return _type(result)(op.detail)
            case "parameter":
                return builder.extract_value(self.addresses, op.detail)
            case "special":
                return self._call(f"llvm.nvvm.read.ptx.sreg.{op.detail}", result, inputs)
            case "call":
                return self._call(str(op.detail), result, inputs)
            case "shared":
                unsized = ir.ArrayType(ir.IntType(8), 0)
                memory = ir.GlobalVariable(builder.module, unsized, "shared_memory", _SHARED_SPACE)
                memory.linkage, memory.align = "external", ALIGNMENT
                return builder.ptrtoint(memory, _type(result))
            case "cell":
                with builder.goto_entry_block():  # Only slots that are there become registers.
                    return builder.alloca(_type(result))
            case "get":
                return builder.load(*inputs)
            case "select":
                return builder.select(*inputs)
            case "cast":
                return getattr(builder, _conversion(source, result))(*inputs, _type(result))
            case "bitcast":
                return builder.bitcast(*inputs, _type(result))
            case "<" | "<=" | ">" | ">=" | "==" | "!=":
                return self._compare(op.name, source, *inputs)
        return getattr(builder, _ARITHMETIC[source.letter][op.name])(*inputs)

    def _compare(self, relation: str, kind: PtxType, left: ir.Value, right: ir.Value) -> ir.Value:
        builder = self.builder
        if kind.is_float:
            return (builder.fcmp_unordered if relation == "!=" else builder.fcmp_ordered)(relation, left, right)
        return (builder.icmp_signed if kind.is_signed else builder.icmp_unsigned)(relation, left, right)

    def _call(self, symbol: str, result: PtxType, inputs: Sequence[ir.Value]) -> ir.Value:
        module = self.builder.module
        if symbol not in module.globals:
            ir.Function(module, ir.FunctionType(_type(result), [value.type for value in inputs]), symbol)
        return self.builder.call(module.globals[symbol], inputs)

    def _assembly(self, op: Op, inputs: list[ir.Value]) -> list[ir.Value]:
        is_pure, results = op.name == "pure_ptx", [_type(self.kinds[number]) for number in op.results]
        constraints = [f"={_constraint(self.kinds[number])}" for number in op.results]
        constraints += [_constraint(self.kinds[number]) for number in op.operands]
        if op.name == "updating_ptx" and results:  # Each result is tied to one of the last operands.
            constraints[-len(results) :] = map(str, range(len(results)))
        constraints += [] if is_pure else ["~{memory}"]
        returned = ir.LiteralStructType(results) if len(results) > 1 else (results or [ir.VoidType()])[0]
        signature = ir.FunctionType(returned, [value.type for value in inputs])
        callee = ir.InlineAsm(signature, op.detail, ",".join(constraints), side_effect=not is_pure)
        call = self.builder.call(callee, inputs, attrs=("readnone" if is_pure else "convergent", "nounwind"))
        return [call] if len(results) == 1 else [self.builder.extract_value(call, n) for n in range(len(results))]

    def _for(self, op: Op, start: ir.Value, stop: ir.Value, step: ir.Value) -> None:
        builder, before = self.builder, self.builder.block
        head, after = builder.append_basic_block(), builder.append_basic_block()
        builder.branch(head)
        builder.position_at_end(head)
        counter = self.values[op.results[0]] = builder.phi(start.type)
        counter.add_incoming(start, before)
        self._leave_unless(self._compare("<", self.kinds[op.results[0]], counter, stop), after)
        self.run(op.body)
        counter.add_incoming(builder.add(counter, step), builder.block)
        back_edge = builder.branch(head)
        count = ["llvm.loop.unroll.count", ir.IntType(32)(op.copies)]
        hint = builder.module.add_metadata(count if op.copies > 1 else ["llvm.loop.unroll.disable"])
        loop = ir.MDValue(builder.module, [], name=str(len(builder.module.metadata)))
        loop.operands = (loop, hint)  # LLVM identifies a loop by a node that refers to itself.
        back_edge.set_metadata("llvm.loop", loop)
        builder.position_at_end(after)

    def _leave_unless(self, condition: ir.Value, loop_exit: ir.Block) -> None:
        rest = self.builder.append_basic_block()
        self.builder.cbranch(condition, rest, loop_exit)
        self.builder.position_at_end(rest)
