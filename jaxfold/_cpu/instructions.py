"""The IR's elementwise operations as LLVM instructions, on scalars or on vectors."""

import math
from collections.abc import Callable, Sequence

from llvmlite import ir

from jaxfold._ir.algebra import MATHS
from jaxfold._ir.nodes import Const, Map, is_float, is_signed, itemsize

I1, I8, I32, I64 = (ir.IntType(bits) for bits in (1, 8, 32, 64))
POINTER = ir.PointerType()

_COMPARISONS = {"lt": "<", "le": "<=", "eq": "==", "ne": "!="}
_FLOAT_METHODS = {"add": "fadd", "sub": "fsub", "mul": "fmul", "div": "fdiv", "rem": "frem", "neg": "fneg"}
_INT_METHODS = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor"}
# "fused" always rounds once, even where that is slow; "fma" does so only if the CPU can.
_INTRINSICS = {"abs": "fabs", "fma": "fmuladd", "fused": "fma", "rint": "roundeven", "popcount": "ctpop"}


def scalar_type(dtype: str) -> ir.Type:
    """Narrow floats are held as their bits."""
    floats = {"float32": ir.FloatType(), "float64": ir.DoubleType()}
    return I1 if dtype == "bool" else floats.get(dtype) or ir.IntType(8 * itemsize(dtype))


def like(value: ir.Value, element: ir.Type) -> ir.Type:
    return ir.VectorType(element, value.type.count) if isinstance(value.type, ir.VectorType) else element


class _Splat(ir.Constant):
    """A list of equal lanes takes long to print and to parse."""

    def __init__(self, kind: ir.VectorType, element: ir.Constant) -> None:
        self.type, self.constant = kind, [element] * kind.count

    def _get_reference(self) -> str:
        return f"splat ({self.constant[0]})"


def filled(kind: ir.Type, number: float | ir.Constant) -> ir.Constant:
    if isinstance(kind, ir.VectorType):
        return _Splat(kind, number if isinstance(number, ir.Constant) else kind.element(number))
    return ir.Constant(kind, number)


def constant(node: Const) -> ir.Constant:
    return ir.Constant(scalar_type(node.dtype), int(node.value) if node.dtype == "bool" else node.held)


def on_stack(builder: ir.IRBuilder, kind: ir.Type) -> ir.AllocaInstr:
    room = builder.alloca(kind)
    room.type = POINTER  # llvmlite's own names a pointee, and would refuse any other.
    return room


def mangled(kind: ir.Type) -> str:
    if isinstance(kind, ir.VectorType):
        return f"v{kind.count}{mangled(kind.element)}"
    return "p0" if isinstance(kind, ir.PointerType) else kind.intrinsic_name


def call(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    signature = ir.FunctionType(result, [argument.type for argument in arguments])
    return builder.call(builder.module.globals.get(name) or ir.Function(builder.module, signature, name), arguments)


def _out_of_line(
    builder: ir.IRBuilder, name: str, result: ir.Type, values: Sequence[ir.Value], emit: Callable[..., ir.Value]
) -> ir.Value:
    """`emit(builder, *values)` in a function of its own, which all the callers that give this name share."""
    if name not in builder.module.globals:
        wrapper = ir.Function(builder.module, ir.FunctionType(result, [value.type for value in values]), name)
        wrapper.attributes.add("noinline")
        inner = ir.IRBuilder(wrapper.append_basic_block())
        value = emit(inner, *wrapper.args)
        inner.ret_void() if isinstance(result, ir.VoidType) else inner.ret(value)
    return builder.call(builder.module.globals[name], values)


def call_out_of_line(builder: ir.IRBuilder, name: str, result: ir.Type, arguments: Sequence[ir.Value]) -> ir.Value:
    """`call`, for an intrinsic that expands to much code. Its one `i32` is a constant alignment."""

    def emit(inner: ir.IRBuilder, *passed: ir.Value) -> ir.Value:
        parameters = iter(passed)
        return call(inner, name, result, [a if a.type == I32 else next(parameters) for a in arguments])

    return _out_of_line(builder, f"wrapped.{name}", result, [a for a in arguments if a.type != I32], emit)


def intrinsic(builder: ir.IRBuilder, name: str, *arguments: ir.Value) -> ir.Value:
    return call(builder, f"llvm.{name}.{mangled(arguments[0].type)}", arguments[0].type, arguments)


def lane_bits(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    return builder.zext(builder.bitcast(flags, ir.IntType(flags.type.count)), I32)


def opaque(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    """The same booleans, of which LLVM knows nothing."""
    hidden = builder.asm(ir.FunctionType(I32, [I32]), "", "=r,0", [lane_bits(builder, flags)], side_effect=False)
    hidden.attributes.add("readnone")
    return builder.bitcast(builder.trunc(hidden, ir.IntType(flags.type.count)), flags.type)


def true_lanes(builder: ir.IRBuilder, flags: ir.Value) -> ir.Value:
    """Vectors of 16 lanes have an instruction for this, and narrower ones look the answer up."""
    width, kind = flags.type.count, like(flags, I32)
    if width > 8:
        return intrinsic(builder, "experimental.vector.compress", kind(list(range(width))), flags, kind(None))
    row, name = like(flags, I8), f"true_lanes.{width}"
    if name not in builder.module.globals:
        rows = [row(sorted(range(width), key=lambda lane: not bits >> lane & 1)) for bits in range(2**width)]
        table = ir.GlobalVariable(builder.module, ir.ArrayType(row, len(rows)), name)
        table.global_constant, table.initializer = True, table.value_type(rows)
    found = builder.gep(builder.module.globals[name], [I32(0), lane_bits(builder, flags)])
    return builder.zext(builder.load(found), kind)


def apply(builder: ir.IRBuilder, node: Map, values: Sequence[ir.Value]) -> ir.Value:
    """`values` are all scalars or all vectors, except that the condition of a select may be a scalar."""
    name, dtype = node.op, node.children[0].dtype
    if name == "select":
        return builder.select(*values)
    if name == "cast":
        return _cast(builder, values[0], dtype, node.dtype)
    if name == "bitcast":
        return builder.bitcast(values[0], like(values[0], scalar_type(node.dtype)))
    if not is_float(dtype):
        return _integer(builder, name, is_signed(dtype), values)
    if name in _COMPARISONS:
        return (builder.fcmp_unordered if name == "ne" else builder.fcmp_ordered)(_COMPARISONS[name], *values)
    if name in ("min", "max"):
        return _extreme(builder, node, *values)
    if name in MATHS:
        return _from_libm(builder, name, values)
    if name in _FLOAT_METHODS:
        return getattr(builder, _FLOAT_METHODS[name])(*values)
    return intrinsic(builder, _INTRINSICS.get(name, name), *values)


def _extreme(builder: ir.IRBuilder, node: Map, a: ir.Value, b: ir.Value) -> ir.Value:
    """Propagates NaN and puts -0 below 0, in fewer instructions than `llvm.maximum`."""
    width, is_max = 8 * itemsize(node.dtype), node.op == "max"
    known = [child.value if isinstance(child, Const) else math.nan for child in node.children]
    a, b, number = (a, b, known[0]) if math.isnan(known[1]) else (b, a, known[1])
    bits, beats = like(a, ir.IntType(width)), ">" if is_max else "<"

    def either(first: ir.Value, second: ir.Value) -> ir.Value:
        """One instruction, which gives `second` for a tie or a NaN."""
        return builder.select(builder.fcmp_ordered(beats, first, second), first, second)

    if number == 0 and (math.copysign(1, number) > 0) == is_max:  # The constant must win a tie.
        return builder.select(builder.fcmp_unordered(beats, b, a), b, a)
    if not math.isnan(number):
        return either(a, b)
    best = builder.bitcast(either(a, b), bits)
    if not is_max:  # Setting more bits keeps a NaN, and a minus sign.
        return builder.bitcast(builder.or_(best, builder.bitcast(either(b, a), bits)), a.type)
    sign = builder.or_(builder.bitcast(a, bits), filled(bits, 2 ** (width - 1) - 1))  # Minus only if both have it.
    spoiled = builder.sext(builder.fcmp_unordered("uno", a, b), bits)  # All ones is a NaN.
    return builder.bitcast(builder.or_(builder.and_(best, sign), spoiled), a.type)


def _from_libm(builder: ir.IRBuilder, name: str, values: Sequence[ir.Value]) -> ir.Value:
    kind = values[0].type
    element = getattr(kind, "element", kind)
    name += "f" * isinstance(element, ir.FloatType)
    if element is kind:
        return call(builder, name, kind, values)

    def each_lane(inner: ir.IRBuilder, *vectors: ir.Value) -> ir.Value:
        result = ir.Constant(kind, None)
        for lane in map(I32, range(kind.count)):
            scalar = call(inner, name, element, [inner.extract_element(vector, lane) for vector in vectors])
            result = inner.insert_element(result, scalar, lane)
        return result

    return _out_of_line(builder, f"{name}.{mangled(kind)}", kind, values, each_lane)


def checked(builder: ir.IRBuilder, name: str, fast: ir.Value, holds: ir.Value, *arguments: ir.Value) -> ir.Value:
    """`fast` where `holds`, and elsewhere the C library's answer, which is seldom asked for."""
    bits = builder.bitcast(holds, ir.IntType(getattr(holds.type, "count", 1)))
    before = builder.block
    with builder.if_then(builder.icmp_signed("!=", bits, bits.type(-1)), likely=False):
        mended, slow = builder.select(holds, fast, _from_libm(builder, name, arguments)), builder.block
    result = builder.phi(fast.type)
    result.add_incoming(fast, before)
    result.add_incoming(mended, slow)
    return result


def _integer(builder: ir.IRBuilder, name: str, signed: bool, values: Sequence[ir.Value]) -> ir.Value:
    a, b, kind = values[0], values[-1], values[0].type
    bits = getattr(kind, "element", kind).width

    def equals(value: ir.Value, number: int) -> ir.Value:
        return builder.icmp_signed("==", value, filled(kind, number))

    if name in _INT_METHODS:
        return getattr(builder, _INT_METHODS[name])(a, b)
    if name in _COMPARISONS:
        return (builder.icmp_signed if signed else builder.icmp_unsigned)(_COMPARISONS[name], a, b)
    match name:
        case "neg":
            return builder.sub(filled(kind, 0), a)
        case "not":
            return builder.xor(a, filled(kind, -1))
        case "min" | "max":
            return intrinsic(builder, "us"[signed] + name, a, b)
        case "abs":
            return intrinsic(builder, "abs", a, I1(0)) if signed else a
        case "clz":
            return intrinsic(builder, "ctlz", a, I1(0))
        case "div" | "rem":
            # The hardware traps where XLA has answers: x / 0 is -1, x % 0 is x, and the lowest / -1 wraps.
            traps = equals(b, 0)
            if signed:
                traps = builder.or_(traps, builder.and_(equals(b, -1), equals(a, -(1 << bits - 1))))
            result = getattr(builder, "us"[signed] + name)(a, builder.select(traps, filled(kind, 1), b))
            return builder.select(equals(b, 0), filled(kind, -1) if name == "div" else a, result)
        case "sar":
            return builder.ashr(a, intrinsic(builder, "umin", b, filled(kind, bits - 1)))
        case "shl" | "shr":
            shifted = (builder.shl if name == "shl" else builder.lshr)(a, b)
            return builder.select(builder.icmp_unsigned("<", b, filled(kind, bits)), shifted, filled(kind, 0))
    return intrinsic(builder, _INTRINSICS[name], a)


def _saturated(builder: ir.IRBuilder, value: ir.Value, kind: ir.Type, bits: int, signed: bool) -> ir.Value:
    """The nearest integer toward zero that fits, and 0 for a NaN. LLVM's own intrinsic goes lane by lane."""
    low, past = (-(1 << bits - 1), 1 << bits - 1) if signed else (0, 1 << bits)
    result = (builder.fptosi if signed else builder.fptoui)(value, kind)
    for test, edge, limit in ((">=", past, past - 1), ("<=", low, low)):
        is_beyond = builder.fcmp_ordered(test, value, filled(value.type, float(edge)))
        result = builder.select(is_beyond, filled(kind, limit), result)
    return builder.select(builder.fcmp_unordered("uno", value, value), filled(kind, 0), result)


def _cast(builder: ir.IRBuilder, value: ir.Value, source: str, target: str) -> ir.Value:
    kind, half = like(value, scalar_type(target)), like(value, ir.HalfType())
    if source == "float16":
        return builder.fpext(builder.bitcast(value, half), kind)
    if target == "float16":
        return builder.bitcast(builder.fptrunc(value, half), kind)
    grows = source == "bool" or itemsize(target) > itemsize(source)
    if is_float(source) and is_float(target):
        return (builder.fpext if grows else builder.fptrunc)(value, kind)
    if is_float(source):
        return _saturated(builder, value, kind, 8 * itemsize(target), is_signed(target))
    if is_float(target):
        return (builder.sitofp if is_signed(source) else builder.uitofp)(value, kind)
    if kind == value.type:
        return value
    return (builder.trunc if not grows else builder.sext if is_signed(source) else builder.zext)(value, kind)
