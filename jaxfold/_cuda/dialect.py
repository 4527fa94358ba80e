"""The statically typed subset of Python that CUDA kernels are written in, and its translation to LLVM IR.

Numba's type inference takes milliseconds a statement, and widens 32-bit arithmetic to 64 bits. So a kernel's whole
body is expanded by one intrinsic, which applies these rules instead.

Types       bool, i8 to i64, u8 to u64, f32, f64. Parameters are u64 addresses. 16-bit floats travel as u16.
Literals    Numbers, `inf` and `nan` take the other operand's type, and are i32 or f32 on their own. Nothing else
            converts implicitly. `f32(x)` converts as C does, and `bitcast(x, u32)` keeps the bits.
Operators   All but `**` and `@`, and `min` and `max` of integers. `//` and `%` truncate as in C. `and`, `or` and
            `a if c else b` evaluate both sides.
Variables   Keep the type of their first assignment. One that is assigned once is visible only inside its block.
Control     `if`, `while`, `break`, `continue`, `return`, and `for` over `range` (the step is positive) or over
            `rolled`, which is a `range` that is never unrolled.
Position    `thread_index()`, `block_index()`, `block_count()`, all i32.
Memory      `shared_base()` is the u32 address of dynamic shared memory. `local_base(size)` reserves bytes in each
            thread, and is their u64 address for `ld.local` and `st.local`. `syncthreads()` is the block's barrier.
Maths       `libdevice.expf(x)`, `libdevice.pow(x, y)` and the rest of libdevice.
PTX         `a, b = ptx("ld.global.v2.f32 {$0, $1}, [$2+8];", (f32, f32), address, when=inside, otherwise=0)`
            The results, one type or a tuple or None, are numbered before the operands. Where `when` is false a single
            instruction is skipped, and its results are `otherwise`: one value or a tuple, by default zero. Operands
            are bool or at least 16 bits wide. `pure_ptx` is for instructions that may be moved, merged or dropped.
"""

import ast
import collections
import math
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from llvmlite import ir

TYPES: dict[str, ir.Type] = {"bool": ir.IntType(1), "f32": ir.FloatType(), "f64": ir.DoubleType()}
TYPES |= {f"{sign}{bits}": ir.IntType(bits) for sign in "iu" for bits in (8, 16, 32, 64)}

_CONSTRAINTS = {"i16": "h", "u16": "h", "i32": "r", "u32": "r", "i64": "l", "u64": "l"}
_CONSTRAINTS |= {"f32": "f", "f64": "d"}
_NAMED_LITERALS = {"inf": math.inf, "nan": math.nan}
_SPECIAL_REGISTERS = {"thread_index": "tid.x", "block_index": "ctaid.x", "block_count": "nctaid.x"}
_COMPARISONS = {ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">="}
# The builder's method for signed, unsigned and floating-point operands.
_OPERATORS: dict[type, tuple[str | None, str | None, str | None]] = {
    ast.Add: ("add", "add", "fadd"),
    ast.Sub: ("sub", "sub", "fsub"),
    ast.Mult: ("mul", "mul", "fmul"),
    ast.Div: (None, None, "fdiv"),
    ast.FloorDiv: ("sdiv", "udiv", None),
    ast.Mod: ("srem", "urem", None),
    ast.LShift: ("shl", "shl", None),
    ast.RShift: ("ashr", "lshr", None),
    ast.BitAnd: ("and_", "and_", None),
    ast.BitOr: ("or_", "or_", None),
    ast.BitXor: ("xor", "xor", None),
    ast.And: (None, "and_", None),
    ast.Or: (None, "or_", None),
}


class Value(NamedTuple):
    type: str
    llvm: Any


Operand = Value | int | float
# Gives a libdevice function's result type and parameter types.
Signatures = Callable[[str], tuple[str, Sequence[str]]]


class KernelSourceError(Exception):
    """The source of a kernel breaks the dialect's rules."""


def translate(function: ast.FunctionDef, builder: ir.IRBuilder, addresses: ir.Value, maths: Signatures) -> None:
    """Emits the function's body, and leaves the builder where it ends. `addresses` is the tuple of its arguments."""
    _Translator(function, builder, maths).run(addresses)


def _typed(operand: Operand, expected: str | None = None) -> Value:
    if isinstance(operand, Value):
        if expected not in (None, operand.type):
            raise KernelSourceError(f"expected {expected}, got {operand.type}")
        return operand
    name = expected or {bool: "bool", int: "i32", float: "f32"}[type(operand)]
    if name[0] == "f":
        return Value(name, TYPES[name](float(operand)))
    bits = TYPES[name].width
    if isinstance(operand, float) or not -(2 ** (bits - 1)) <= operand < 2**bits:
        raise KernelSourceError(f"{operand} is no {name}")
    return Value(name, TYPES[name](int(operand)))


def _unified(*operands: Operand) -> list[Value]:
    name = next((operand.type for operand in operands if isinstance(operand, Value)), None)
    return [_typed(operand, name or _typed(operands[0]).type) for operand in operands]


def _type_name(node: ast.expr) -> str:
    if not isinstance(node, ast.Name) or node.id not in TYPES:
        raise KernelSourceError(f"{ast.unparse(node)} is not a type")
    return node.id


def _with_predicates(text: str, kinds: Sequence[str], results: int, results_are_read: bool) -> str:
    """NVVM passes no predicates to inline PTX, so they cross as words. The assembler removes the conversions."""
    for position in (position for position, kind in enumerate(kinds) if kind == "bool"):
        name, is_result = f"flag{position}", position < results
        read = f"setp.ne.u32 {name}, ${position}, 0; " if results_are_read or not is_result else ""
        write = f" selp.u32 ${position}, 1, 0, {name};" if is_result else ""
        text = re.sub(rf"\${position}\b", name, text)
        text = f"{{ .reg .pred {name}; {read}{text}{write} }}"
    return text


class _Translator(ast.NodeVisitor):
    def __init__(self, function: ast.FunctionDef, builder: ir.IRBuilder, maths: Signatures) -> None:
        self.function = function
        self.builder = builder
        self.maths = maths
        self.assignments = collections.Counter(argument.arg for argument in function.args.args)
        self.count_assignments(function.body)
        # Names that are assigned once need no stack slot, which keeps the IR of unrolled code small.
        self.values: collections.ChainMap[str, Value] = collections.ChainMap()
        self.slots: dict[str, Value] = {}
        self.loops: list[tuple[ir.Block, ir.Block]] = []
        self.exit = builder.append_basic_block()
        self.entry = ir.IRBuilder(builder.function.entry_basic_block)

    def count_assignments(self, statements: Sequence[ast.stmt]) -> None:
        for node in statements:
            for target in getattr(node, "targets", [getattr(node, "target", None)]):
                names = getattr(target, "elts", [target] if target else [])
                self.assignments.update(ast.unparse(name) for name in names)
            self.count_assignments(getattr(node, "body", []) + getattr(node, "orelse", []))

    def run(self, addresses: ir.Value) -> None:
        for position, argument in enumerate(self.function.args.args):
            self.assign(argument.arg, Value("u64", self.builder.extract_value(addresses, position)))
        self.block(self.function.body, self.exit)
        self.builder.position_at_end(self.exit)

    def generic_visit(self, node: ast.AST) -> Any:
        raise KernelSourceError(f"{type(node).__name__} is not supported")

    # Statements

    def block(self, statements: Sequence[ast.stmt], successor: ir.Block) -> None:
        self.values = self.values.new_child()
        for statement in statements:
            try:
                self.visit(statement)
            except KernelSourceError as error:
                error.add_note(f"line {statement.lineno}: {ast.unparse(statement).splitlines()[0]}")
                raise
            if self.builder.block.is_terminated:
                break
        else:
            self.builder.branch(successor)
        self.values = self.values.parents

    def reserve(self, kind: ir.Type) -> Any:
        self.entry.position_at_start(self.entry.block)
        slot = self.entry.alloca(kind)
        self.builder.position_at_end(self.builder.block)
        return slot

    def assign(self, name: str, operand: Operand) -> None:
        if self.assignments[name] == 1:
            self.values[name] = _typed(operand)
            return
        if name not in self.slots:
            kind = _typed(operand).type
            self.slots[name] = Value(kind, self.reserve(TYPES[kind]))
        slot = self.slots[name]
        self.builder.store(_typed(operand, slot.type).llvm, slot.llvm)

    def visit_Assign(self, node: ast.Assign) -> None:
        result = self.visit(node.value)
        operands = result if isinstance(result, list) else [result]
        for target in node.targets:
            names = getattr(target, "elts", [target])
            if len(names) != len(operands) or not all(isinstance(name, ast.Name) for name in names):
                raise KernelSourceError(f"expected {len(operands)} names to assign to")
            for name, operand in zip(names, operands):
                self.assign(name.id, operand)

    def visit_AugAssign(self, node: ast.AugAssign) -> None:
        self.assign(ast.unparse(node.target), self.operate(node.op, self.visit(node.target), self.visit(node.value)))

    def visit_Expr(self, node: ast.Expr) -> None:
        self.visit(node.value)

    def visit_Pass(self, node: ast.Pass) -> None:
        pass

    def visit_Return(self, node: ast.Return) -> None:
        self.builder.branch(self.exit)

    def visit_Continue(self, node: ast.Continue) -> None:
        self.builder.branch(self.loops[-1][0])

    def visit_Break(self, node: ast.Break) -> None:
        self.builder.branch(self.loops[-1][1])

    def visit_If(self, node: ast.If) -> None:
        then, otherwise, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.cbranch(_typed(self.visit(node.test), "bool").llvm, then, otherwise)
        for start, statements in (then, node.body), (otherwise, node.orelse):
            self.builder.position_at_end(start)
            self.block(statements, after)
        self.builder.position_at_end(after)

    def visit_While(self, node: ast.While) -> None:
        head, body, after = (self.builder.append_basic_block() for _ in range(3))
        self.builder.branch(head)
        self.builder.position_at_end(head)
        self.builder.cbranch(_typed(self.visit(node.test), "bool").llvm, body, after)
        self.loop_body(node.body, body, head, after)
        self.builder.position_at_end(after)

    def visit_For(self, node: ast.For) -> None:
        if not isinstance(node.iter, ast.Call) or ast.unparse(node.iter.func) not in ("range", "rolled"):
            raise KernelSourceError("a loop runs over range or rolled")
        bounds = [self.visit(argument) for argument in node.iter.args]
        start, stop, step = _unified(*([0, *bounds, 1] if len(bounds) == 1 else [*bounds, 1][:3]))
        builder, before = self.builder, self.builder.block
        head, body, latch, after = (builder.append_basic_block() for _ in range(4))
        builder.branch(head)
        builder.position_at_end(head)
        index = Value(start.type, builder.phi(TYPES[start.type]))
        index.llvm.add_incoming(start.llvm, before)
        self.assign(ast.unparse(node.target), index)
        builder.cbranch(self.compare("<", index, stop).llvm, body, after)
        self.loop_body(node.body, body, latch, after)
        builder.position_at_end(latch)
        index.llvm.add_incoming(builder.add(index.llvm, step.llvm), latch)
        back_edge = builder.branch(head)
        if ast.unparse(node.iter.func) == "rolled":
            back_edge.set_metadata("llvm.loop", self.no_unrolling())
        builder.position_at_end(after)

    def loop_body(self, statements: Sequence[ast.stmt], start: ir.Block, again: ir.Block, after: ir.Block) -> None:
        self.builder.position_at_end(start)
        self.loops.append((again, after))
        self.block(statements, again)
        self.loops.pop()

    def no_unrolling(self) -> ir.MDValue:
        module = self.builder.module
        hint = module.add_metadata(["llvm.loop.unroll.disable"])
        loop = ir.MDValue(module, [], name=str(len(module.metadata)))
        loop.operands = (loop, hint)  # LLVM identifies a loop by a node that refers to itself.
        return loop

    # Expressions

    def visit_Constant(self, node: ast.Constant) -> Operand:
        if not isinstance(node.value, int | float):
            raise KernelSourceError(f"{node.value!r} is not a number")
        return node.value

    def visit_Name(self, node: ast.Name) -> Operand:
        if node.id in self.slots:
            slot = self.slots[node.id]
            return Value(slot.type, self.builder.load(slot.llvm))
        value = self.values.get(node.id, _NAMED_LITERALS.get(node.id))
        if value is None:
            raise KernelSourceError(f"{node.id} is not assigned before this block or in it")
        return value

    def visit_Tuple(self, node: ast.Tuple) -> list[Operand]:
        return [self.visit(element) for element in node.elts]

    def operate(self, operator: ast.AST, left: Operand, right: Operand) -> Value:
        a, b = _unified(left, right)
        method = _OPERATORS.get(type(operator), (None,) * 3)[{"i": 0, "f": 2}.get(a.type[0], 1)]
        if method is None:
            raise KernelSourceError(f"{type(operator).__name__} is not defined for {a.type}")
        return Value(a.type, getattr(self.builder, method)(a.llvm, b.llvm))

    def visit_BinOp(self, node: ast.BinOp) -> Value:
        return self.operate(node.op, self.visit(node.left), self.visit(node.right))

    def visit_BoolOp(self, node: ast.BoolOp) -> Value:
        result = _typed(self.visit(node.values[0]), "bool")
        for operand in node.values[1:]:
            result = self.operate(node.op, result, self.visit(operand))
        return result

    def visit_UnaryOp(self, node: ast.UnaryOp) -> Operand:
        operand = self.visit(node.operand)
        if isinstance(node.op, ast.UAdd):
            return operand
        if isinstance(node.op, ast.USub):
            if not isinstance(operand, Value):
                return -operand
            return self.operate(ast.Sub(), -0.0 if operand.type[0] == "f" else 0, operand)
        value = _typed(operand, "bool" if isinstance(node.op, ast.Not) else None)
        return self.operate(ast.BitXor(), value, -1)

    def compare(self, relation: str, left: Operand, right: Operand) -> Value:
        a, b = _unified(left, right)
        if a.type[0] == "f":
            method = self.builder.fcmp_unordered if relation == "!=" else self.builder.fcmp_ordered
        else:
            method = self.builder.icmp_signed if a.type[0] == "i" else self.builder.icmp_unsigned
        return Value("bool", method(relation, a.llvm, b.llvm))

    def visit_Compare(self, node: ast.Compare) -> Value:
        if len(node.ops) != 1 or type(node.ops[0]) not in _COMPARISONS:
            raise KernelSourceError("a comparison orders two operands")
        return self.compare(_COMPARISONS[type(node.ops[0])], self.visit(node.left), self.visit(node.comparators[0]))

    def select(self, condition: Operand, then: Operand, otherwise: Operand) -> Value:
        a, b = _unified(then, otherwise)
        return Value(a.type, self.builder.select(_typed(condition, "bool").llvm, a.llvm, b.llvm))

    def visit_IfExp(self, node: ast.IfExp) -> Value:
        return self.select(self.visit(node.test), self.visit(node.body), self.visit(node.orelse))

    def convert(self, operand: Operand, name: str) -> Value:
        if not isinstance(operand, Value) or operand.type == name:
            return _typed(operand, name)
        if name == "bool":
            return self.compare("!=", operand, 0)
        if operand.type[0] == "f":
            method = {"i": "fptosi", "u": "fptoui"}.get(name[0], "fpext" if name == "f64" else "fptrunc")
        elif name[0] == "f":
            method = "sitofp" if operand.type[0] == "i" else "uitofp"
        elif TYPES[name].width < TYPES[operand.type].width:
            method = "trunc"
        else:
            method = "sext" if operand.type[0] == "i" else "zext"
        return Value(name, getattr(self.builder, method)(operand.llvm, TYPES[name]))

    # Calls

    def visit_Call(self, node: ast.Call) -> Value | list[Value]:
        name = node.func.id if isinstance(node.func, ast.Name) else ast.unparse(node.func)
        if name in ("ptx", "pure_ptx"):
            return self.instruction(node, pure=name == "pure_ptx")
        if name == "bitcast":
            source, target = _typed(self.visit(node.args[0])), _type_name(node.args[1])
            if source.type[1:] != target[1:]:
                raise KernelSourceError(f"{source.type} and {target} differ in width")
            return Value(target, self.builder.bitcast(source.llvm, TYPES[target]))
        match name, [self.visit(argument) for argument in node.args]:
            case _, [operand] if name in TYPES:
                return self.convert(operand, name)
            case "min" | "max", [a, b]:
                if _unified(a, b)[0].type[0] == "f":
                    raise KernelSourceError(f"{name} takes integers; choose a rule for NaN with libdevice or ptx")
                return self.select(self.compare("<" if name == "min" else ">", a, b), a, b)
            case _, [] if name in _SPECIAL_REGISTERS:
                return self.external(f"llvm.nvvm.read.ptx.sreg.{_SPECIAL_REGISTERS[name]}", "i32", [])
            case "syncthreads", []:
                return self.assembly("bar.sync 0;", [], [])
            case "shared_base", []:
                return self.shared_base()
            case "local_base", [int(size)]:
                slot = self.reserve(ir.ArrayType(TYPES["u8"], size))
                slot.align = 16
                generic = Value("u64", self.builder.ptrtoint(slot, TYPES["u64"]))
                return self.assembly("cvta.to.local.u64 $0, $1;", ["u64"], [generic])[0]
            case _, operands if name.startswith("libdevice."):
                symbol = name.replace("libdevice.", "__nv_")
                result, parameters = self.maths(symbol)
                if len(parameters) == len(operands):
                    return self.external(symbol, result, [_typed(*pair) for pair in zip(operands, parameters)])
        raise KernelSourceError(f"no function {name} takes these arguments")

    def external(self, symbol: str, result: str, operands: Sequence[Value]) -> Value:
        module = self.builder.module
        if symbol not in module.globals:
            ir.Function(module, ir.FunctionType(TYPES[result], [TYPES[value.type] for value in operands]), symbol)
        return Value(result, self.builder.call(module.globals[symbol], [value.llvm for value in operands]))

    def shared_base(self) -> Value:
        module = self.builder.module
        if "shared_memory" not in module.globals:
            memory = ir.GlobalVariable(module, ir.ArrayType(TYPES["u8"], 0), "shared_memory", addrspace=3)
            memory.linkage, memory.align = "external", 128
        return Value("u32", self.builder.ptrtoint(module.globals["shared_memory"], TYPES["u32"]))

    def instruction(self, node: ast.Call, pure: bool) -> Value | list[Value]:
        template, types, *arguments = node.args
        text = ast.literal_eval(template)
        kinds = [] if isinstance(types, ast.Constant) else [_type_name(t) for t in getattr(types, "elts", [types])]
        operands = [_typed(self.visit(argument)) for argument in arguments]
        options = {keyword.arg: self.visit(keyword.value) for keyword in node.keywords}
        if options.keys() - {"when", "otherwise"}:
            raise KernelSourceError("ptx takes only the keywords when and otherwise")
        initial: list[Value] = []
        if "when" in options:
            text = f"@${len(kinds) + len(operands)} {text}"
            operands.append(_typed(options["when"], "bool"))
            otherwise = options.get("otherwise", 0)
            fills = otherwise if isinstance(otherwise, list) else [otherwise] * len(kinds)
            initial = [_typed(fill, kind) for fill, kind in zip(fills, kinds, strict=True)]
        text = _with_predicates(text, kinds + [value.type for value in operands], len(kinds), bool(initial))
        operands, initial = [self.widened(value) for value in operands], [self.widened(value) for value in initial]
        words = self.assembly(text, ["u32" if kind == "bool" else kind for kind in kinds], operands, initial, pure)
        results = [self.convert(word, kind) for word, kind in zip(words, kinds)]
        return results[0] if isinstance(types, ast.Name) else results

    def widened(self, value: Value) -> Value:
        return self.convert(value, "u32") if value.type == "bool" else value

    def assembly(
        self, text: str, kinds: list[str], operands: list[Value], initial: Sequence[Value] = (), pure: bool = False
    ) -> list[Value]:
        if {*kinds, *(value.type for value in operands)} - _CONSTRAINTS.keys():
            raise KernelSourceError("PTX has no 8-bit registers; use 16 bits")
        constraints = [f"={_CONSTRAINTS[kind]}" for kind in kinds] + [_CONSTRAINTS[value.type] for value in operands]
        constraints += [str(position) for position in range(len(initial))] + ([] if pure else ["~{memory}"])
        members = [TYPES[kind] for kind in kinds]
        returned = ir.LiteralStructType(members) if len(kinds) > 1 else (members or [ir.VoidType()])[0]
        inputs = [value.llvm for value in (*operands, *initial)]
        signature = ir.FunctionType(returned, [value.type for value in inputs])
        escaped = text.replace("\n", " ").replace("\\", "\\5C").replace('"', "\\22")
        callee = ir.InlineAsm(signature, escaped, ",".join(constraints), side_effect=not pure)
        call = self.builder.call(callee, inputs, attrs=("readnone" if pure else "convergent", "nounwind"))
        if len(kinds) == 1:
            return [Value(kinds[0], call)]
        return [Value(kind, self.builder.extract_value(call, position)) for position, kind in enumerate(kinds)]
