"""A program as LLVM IR: one function for each kernel, which runs a range of its tasks."""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from jaxfold._cpu.instructions import I1, I8, I64, POINTER, call, on_stack
from jaxfold._cpu.toolchain import Host, Image
from jaxfold._cpu.values import Values
from jaxfold._cpu.vectorise import Vectorised
from jaxfold._errors import UnsupportedError
from jaxfold._ir.nodes import Assign, Axis, Buffer, For, If, Kernel, Program, Statement, Var, While, itemsize

MOST_SCRATCH_BYTES = 2**32
_ALIGNMENT = 64
_REGISTER_BYTES = 1024  # Smaller local arrays go on the stack, from where LLVM can move them to registers.
_MOST_STACK_BYTES = 2**17


def _bytes(buffer: Buffer) -> int:
    return -(-buffer.size * itemsize(buffer.dtype) // _ALIGNMENT) * _ALIGNMENT


class _Phase:
    def __init__(self, kernel: Kernel, host: Host) -> None:
        assert isinstance(kernel, Vectorised)
        self.kernel, self.host = kernel, host
        buffers = self.kernel.buffers
        self.shared = [buffer for buffer in buffers if buffer.kind != "local"]
        self.small: list[Buffer] = []
        self.offsets: dict[Buffer, int] = {}
        self.scratch_bytes = stack_bytes = 0
        for buffer in (buffer for buffer in buffers if buffer.kind == "local"):
            if _bytes(buffer) <= min(_REGISTER_BYTES, _MOST_STACK_BYTES - stack_bytes):
                self.small.append(buffer)
                stack_bytes += _bytes(buffer)
            else:
                self.offsets[buffer] = self.scratch_bytes
                self.scratch_bytes += _bytes(buffer)

    def function(self, module: ir.Module) -> ir.Function:
        """Takes the first task, the end, and a pointer to each array, so that LLVM knows that none overlap."""
        passed = [*self.shared, *self.offsets]
        signature = ir.FunctionType(ir.VoidType(), [I64, I64, *[POINTER] * len(passed)])
        function = ir.Function(module, signature, module.get_unique_name("phase"))
        function.attributes.add("noinline")
        for pointer in function.args[2:]:
            pointer.add_attribute("noalias")
        builder = ir.IRBuilder(function.append_basic_block())
        memory = dict(zip(passed, function.args[2:]))
        for buffer in self.small:
            kind = ir.ArrayType(I8, _bytes(buffer))
            memory[buffer] = on_stack(builder, kind)
            memory[buffer].align = _ALIGNMENT
            # Lanes past an edge read it, and LLVM may assume anything of undefined values.
            call(builder, "llvm.memset.p0.i64", ir.VoidType(), [memory[buffer], I8(0), I64(kind.count), I1(0)])
        assert self.kernel.lane is not None
        writer = _Writer(builder, self.kernel.lane, memory, self.host)
        with writer.counting(self.kernel.task, *function.args[:2]):
            writer.write(self.kernel.body)
        builder.ret_void()
        return function


class _Writer:
    def __init__(self, builder: ir.IRBuilder, lane: Axis, memory: dict[Buffer, ir.Value], host: Host) -> None:
        self.builder, self.counters = builder, dict[Var, ir.Value]()
        self.values = lambda: Values(builder, lane, memory, self.counters, host)

    def write(self, body: Sequence[Statement]) -> None:
        for statement in body:
            match statement:
                case Assign(stores):
                    values = self.values()
                    values.prepare([store.value for store in stores])
                    values.prepare([expr for store in stores for expr in store.expressions])
                    for store in stores:
                        values.store(store)
                case For(counter, count, inner):
                    with self.counting(counter, I64(0), self.values()[count]):
                        self.write(inner)
                case If(condition, inner):
                    with self.builder.if_then(self.values()[condition]):
                        self.write(inner)
                case While(condition, inner):
                    with self._loop() as leave_unless:
                        leave_unless(self.values()[condition])
                        self.write(inner)

    @contextlib.contextmanager
    def _loop(self) -> Iterator[Callable[[ir.Value], None]]:
        builder = self.builder
        head, body, after = (builder.append_basic_block() for _ in range(3))

        def leave_unless(condition: ir.Value) -> None:
            builder.cbranch(condition, body, after)
            builder.position_at_end(body)

        builder.branch(head)
        builder.position_at_end(head)
        yield leave_unless
        builder.branch(head)
        builder.position_at_end(after)

    @contextlib.contextmanager
    def counting(self, counter: Var, start: ir.Value, stop: ir.Value) -> Iterator[None]:
        builder, before = self.builder, self.builder.block
        with self._loop() as leave_unless:
            index = self.counters[counter] = builder.phi(I64)
            index.add_incoming(start, before)
            leave_unless(builder.icmp_signed("<", index, stop))
            yield
            index.add_incoming(builder.add(index, I64(1), flags=["nsw"]), builder.block)
            del self.counters[counter]


def render(program: Program, host: Host) -> Image:
    phases = [_Phase(kernel, host) for kernel in program.kernels]
    numbers = {buffer: number for number, buffer in enumerate((*program.operands, *program.results))}
    scratch_bytes = max(phase.scratch_bytes for phase in phases)
    if scratch_bytes > MOST_SCRATCH_BYTES:
        raise UnsupportedError(f"one task needs {scratch_bytes} bytes of state, and a kernel has {MOST_SCRATCH_BYTES}")

    def emit(
        builder: ir.IRBuilder, buffers: ir.Value, scratch: ir.Value, chosen: ir.Value, begin: ir.Value, end: ir.Value
    ) -> None:
        for number, phase in enumerate(phases):
            with builder.if_then(builder.icmp_signed("==", chosen, I64(number))):
                pointers = [builder.load(builder.gep(buffers, [I64(numbers[buffer])])) for buffer in phase.shared]
                pointers += [builder.gep(scratch, [I64(offset)]) for offset in phase.offsets.values()]
                builder.call(phase.function(builder.module), [begin, end, *pointers])

    return Image(emit, [(phase.kernel.tasks, phase.kernel.work) for phase in phases], scratch_bytes)
