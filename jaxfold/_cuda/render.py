"""Renders a kernel as source in the dialect. A block of threads runs one task."""

import contextlib
import dataclasses
from collections.abc import Sequence

from jaxfold._cuda import reductions, scalars, tensor_cores
from jaxfold._cuda.code import TRUE, Code, Linear
from jaxfold._cuda.layout import bits_of
from jaxfold._cuda.memory import Mover, Spot
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.storage import Memory
from jaxfold._cuda.tiles import Point, Tiles, all_points, unrolled
from jaxfold._ir.nodes import (
    ASYNC,
    Assign,
    Barrier,
    Buffer,
    Control,
    For,
    If,
    Load,
    Statement,
    Store,
    Wait,
)


@dataclasses.dataclass(frozen=True)
class Rendering:
    source: str
    buffers: Sequence[Buffer]  # The parameters, before the scratch if there is any.
    blocks: int
    threads: int
    shared_bytes: int
    scratch_bytes: int


def render(kernel: Placed) -> Rendering:
    return _Renderer(kernel).run()


class _Renderer:
    def __init__(self, kernel: Placed) -> None:
        storage = kernel.storage
        self.kernel, self.storage, self.layout, self.code = kernel, storage, storage.layout, Code(kernel.wide)
        buffers = [buffer for buffer in kernel.buffers if buffer.kind != "local"]
        self.pointers = {buffer: f"array{number}" for number, buffer in enumerate(buffers)}
        written = {buffer for buffer, stores in self.layout.survey.stores.items() if stores}
        self.mover = Mover(self.code, self.pointers, written)
        self.tiles = Tiles(storage, self.mover, reductions.reduce)
        self.scratch = storage.extent(shared=False)
        self.blocks = kernel.blocks

    def run(self) -> Rendering:
        code, parameters, first = self.code, list(self.pointers.values()), f"{self.code.index}(block_index())"
        if self.scratch:
            parameters.append("spare")
            code.prelude.append(f"scratch = spare + u64(block_index()) * {self.scratch}")
        self.tiles.counters[self.kernel.task] = Linear((("task", 1),))
        if self.blocks < self.kernel.tasks:
            with code.block(f"for task in rolled({first}, {self.kernel.tasks}, {self.blocks})"):
                self._body(self.kernel.body)
        else:
            code.line(f"task = {first}")
            self._body(self.kernel.body)
        resources = self.layout.threads, self.storage.extent(shared=True), self.scratch * self.blocks
        return Rendering(code.source(parameters), list(self.pointers), self.blocks, *resources)

    def _body(self, body: Sequence[Statement]) -> None:
        code, tiles = self.code, self.tiles
        for statement in body:
            code.forget()
            if isinstance(statement, Wait):
                code.ptx("cp.async.wait_all;", [])
            elif isinstance(statement, Barrier):
                code.barrier()
            elif isinstance(statement, Assign):
                self._assign(statement)
            if not isinstance(statement, Control):
                continue
            if isinstance(statement, For):
                # The assembler may unroll a loop of straight-line code.
                kind = "range" if all(isinstance(inner, Assign | Barrier) for inner in statement.body) else "rolled"
                tiles.counters[statement.counter] = Linear(((turn := code.name(), 1),))
                header = f"for {turn} in {kind}({tiles.text(statement.count, {})})"
            else:
                header = f"if {tiles.text(statement.condition, {})}" if isinstance(statement, If) else "while True"
            with code.block(header):
                if not isinstance(statement, For | If):
                    with code.block(f"if not {tiles.text(statement.condition, {})}"):
                        code.line("break")
                self._body(statement.body)

    def _assign(self, statement: Assign) -> None:
        code, tiles, registers = self.code, self.tiles, self.storage.registers
        spreads = self.layout.spreads(statement)
        # Of the threads that compute the same values, the first one stores them.
        is_first = code.are_zero(set(self.layout.bits) - bits_of(spreads))
        kept = [Load(store.buffer, store.index) for store in statement.stores if store.buffer in registers]
        reach = {axis: end for store in statement.stores for axis, end in tiles.padded(store).items()}
        roots = [*statement.expressions, *kept]
        with contextlib.ExitStack() as scopes:
            if is_exclusive := self.layout.is_exclusive(statement, registers):
                scopes.enter_context(code.block(f"if {is_first}"))
                is_first = TRUE
            held = scopes.enter_context(tiles.sweep(spreads, roots, min(32, unrolled(roots)), reach))
            scopes.enter_context(tensor_cores.rows_kept_apart(tiles, roots, held))
            points = all_points(held)
            if statement.stores[0].mode == ASYNC:
                self._start_copy(statement.stores[0], points)
                return
            assigned: dict[str, str] = {}
            stored: dict[tuple[Buffer, str], list[tuple[Spot, str]]] = {}
            for point in points:
                for store in statement.stores:
                    if store.buffer in registers:
                        self._to_register(store, point, assigned)
                    else:
                        stored.setdefault((store.buffer, store.mode), []).append(
                            self._to_memory(store, point, is_first)
                        )
            if not is_exclusive and statement in self.kernel.split:
                code.barrier()
            for (buffer, mode), pairs in stored.items():
                if mode == "set":
                    self.mover.store(tiles.memory(buffer), dict(pairs))
                for spot, value in pairs if mode != "set" else ():
                    self.mover.update(buffer, spot, mode, value)
            if assigned:
                code.line(f"{', '.join(assigned)} = {', '.join(assigned.values())}")

    def _to_register(self, store: Store, point: Point, assigned: dict[str, str]) -> None:
        tiles = self.tiles
        # Past a count, an axis names spare registers, but a computed index could name any.
        conditions = [tiles.exists([axis for axis in point if axis not in store.index], point), tiles.has_turn(point)]
        conditions += [tiles.text(store.mask, point)] if store.mask else []
        name = tiles.register(store, point)
        assigned[name] = self.code.choose(
            self.code.both(conditions), tiles.text(store.value, point), assigned.get(name, name)
        )

    def _to_memory(self, store: Store, point: Point, is_first: str) -> tuple[Spot, str]:
        code, tiles, memory = self.code, self.tiles, self.tiles.memory(store.buffer)
        value, (offset, when) = tiles.text(store.value, point), tiles.spot(store, point)
        if isinstance(memory, Memory) and memory.zeroed:
            value = code.choose(tiles.exists(point, point), value, scalars.literal(0, memory.dtype, code.index))
        return Spot(offset, code.both([when, is_first, tiles.has_turn(point)])), value

    def _start_copy(self, store: Store, points: Sequence[Point]) -> None:
        source = store.value
        assert isinstance(source, Load)
        pairs = [(self.tiles.spot(store, point), self.tiles.spot(source, point)) for point in points]
        self.mover.start_copies(self.tiles.memory(store.buffer), source.buffer, pairs)
