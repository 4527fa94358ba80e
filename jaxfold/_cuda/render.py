"""Renders a kernel as a routine for each thread. A block of threads runs one task."""

import collections
import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxfold._cuda import edges, lanes, reductions, tensor_cores, warpgroups
from jaxfold._cuda.accumulators import Accumulation, as_accumulation
from jaxfold._cuda.code import Cell, Code, Scalar
from jaxfold._cuda.indices import Affine, Indexer
from jaxfold._cuda.layout import bits_of
from jaxfold._cuda.memory import Mover, Spot
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.points import Point, all_points, unrolled
from jaxfold._cuda.routine import U64, Routine
from jaxfold._cuda.storage import Memory
from jaxfold._cuda.tiles import Tiles
from jaxfold._ir.algebra import eq, is_op
from jaxfold._ir.nodes import (
    ASYNC,
    Assign,
    Barrier,
    Buffer,
    Commit,
    Const,
    Expr,
    For,
    If,
    Load,
    Statement,
    Store,
    Wait,
    While,
)

_HOT_TURNS = 4
_COPIED_POINTS = 128  # Of a factor, in one turn.


@dataclasses.dataclass(frozen=True)
class Rendering:
    routine: Routine
    buffers: Sequence[Buffer]  # The parameters, before the scratch if there is any.
    blocks: int
    threads: int
    shared_bytes: int
    scratch_bytes: int


class _Where(NamedTuple):
    turns: float  # How often a task comes here; 0 if seldom.
    counters: set[Expr]


def render(kernel: Placed) -> Rendering:
    return _Renderer(kernel).run()


class _Renderer:
    def __init__(self, kernel: Placed) -> None:
        self.kernel, self.storage, self.layout = kernel, kernel.storage, kernel.storage.layout
        self.code = Code(avoids_calls=bool(kernel.started))
        self.buffers = [buffer for buffer in kernel.buffers if buffer.kind != "local"]
        pointers = {buffer: self.code.parameter() for buffer in self.buffers}
        self.scratch = self.storage.extent(shared=False)  # For each block.
        if self.scratch:
            own = self.code.parameter() + self.code.block.cast(U64) * self.scratch
            pointers |= {memory: own for memory in self.storage.memories.values() if not memory.is_shared}
        written = {buffer for buffer, stores in self.layout.survey.stores.items() if stores}
        self.indexer = Indexer(self.code, kernel.wide)
        self.mover = Mover(self.indexer, pointers, written)
        self.tiles = Tiles(self.storage, self.mover, reductions.reduce)
        self.started = collections.deque[list[Cell]]()  # The sums of each product that has not landed.

    def run(self) -> Rendering:
        code, kernel, task = self.code, self.kernel, self.code.block.cast(self.indexer.kind)
        with contextlib.ExitStack() as loops:
            if kernel.blocks < kernel.tasks:
                tasks, turns = code.typed(kernel.tasks, task.kind), kernel.tasks / kernel.blocks
                task = loops.enter_context(code.for_(tasks, start=task, step=kernel.blocks, turns=turns))
            self.tiles.counters[kernel.task] = Affine.of(task)
            self._body(kernel.body, _Where(1, {kernel.task}))
        resources = self.layout.threads, self.storage.extent(shared=True), self.scratch * kernel.blocks
        return Rendering(code.finish(), self.buffers, kernel.blocks, *resources)

    def _body(self, body: Sequence[Statement], where: _Where) -> None:
        """In a long loop, statements come in two forms, so that only the edges pay for their counts."""
        code, tiles = self.code, self.tiles
        for stretch, counts in (
            edges.stretches(body, where.counters) if where.turns >= _HOT_TURNS else [(list(body), [])]
        ):
            if not (counts := [count for count in counts if count not in tiles.full]):
                self._statements(stretch, where)
                continue
            tiles.forget()
            is_full = code.all(tiles.scalar(eq(count, count.children[1]), {}) for count in counts)
            with code.if_(is_full), self._with_full(counts):
                self._statements(stretch, where._replace(counters=set()))
            with code.if_(~is_full, is_rare=True):
                self._statements(stretch, where._replace(turns=0))

    @contextlib.contextmanager
    def _with_full(self, counts: Sequence[Expr]) -> Iterator[None]:
        before = self.tiles.full
        self.tiles.full = before | {count: self.tiles.affine(count.children[1], {}) for count in counts}
        yield
        self.tiles.full = before

    def _statements(self, body: Sequence[Statement], where: _Where) -> None:
        for statement in body:
            self.tiles.forget()
            self._statement(statement, where)

    def _statement(self, statement: Statement, where: _Where) -> None:
        code, tiles = self.code, self.tiles
        match statement:
            case Commit():
                code.ptx("cp.async.commit_group;", [])
            case Wait(pending, products=True):
                landing = [self.started.popleft() for _ in range(len(self.started) - pending)]
                warpgroups.wait(tiles, pending, list(itertools.chain(*landing)))
            case Wait(pending):
                code.ptx(f"cp.async.wait_group {pending};", [])
            case Barrier():
                if self.kernel.started:  # `wgmma` reads shared memory by another route than ordinary stores take.
                    code.ptx("fence.proxy.async.shared::cta;", [])
                code.barrier()
            case Assign() if statement in self.kernel.started:
                self.started.append(warpgroups.start(tiles, statement))
            case Assign():
                self._assign(statement)
            case For(counter, Const(value=turns), body, unrolled=True):
                for number in range(turns):
                    tiles.counters[counter] = Affine((), number)
                    self._statements(body, where)
            case For(counter, count, body, turns):
                is_straight = where.turns > 0 and all(isinstance(inner, Assign | Barrier) for inner in body)
                with code.for_(tiles.scalar(count, {}), turns=turns, may_unroll=is_straight) as turn:
                    tiles.counters[counter] = Affine.of(turn)
                    self._body(body, _Where(where.turns * turns, {*where.counters, counter}))
            case If(condition, body, is_rare, full):
                with code.if_(tiles.scalar(condition, {}), is_rare=is_rare), self._with_full(full):
                    self._body(body, where._replace(turns=0) if is_rare else where)
            case While(condition, body):
                with code.while_(lambda: tiles.scalar(condition, {})):
                    self._body(body, where)

    def _assign(self, statement: Assign) -> None:
        code, tiles, registers = self.code, self.tiles, self.storage.registers
        spreads = self.layout.spreads(statement)
        # Of the threads that compute the same values, the first one stores them.
        is_first = self.indexer.are_zero(set(self.layout.bits) - bits_of(spreads))
        kept = [Load(store.buffer, store.index) for store in statement.stores if store.buffer in registers]
        reach = {axis: end for store in statement.stores for axis, end in tiles.padded(store).items()}
        roots = [*statement.expressions, *kept]
        with contextlib.ExitStack() as scopes:
            is_copy = statement.stores[0].mode == ASYNC and isinstance(statement.stores[0].value, Load)
            if (
                is_exclusive := self.layout.is_exclusive(statement, registers)
                and not is_copy
                and is_first is not code.true
            ):
                scopes.enter_context(code.if_(is_first))
                is_first = code.true
            limit = (
                _COPIED_POINTS
                if is_copy and reach and self.kernel.storage.memories[statement.stores[0].buffer].is_factor
                else unrolled(roots)
            )
            held = scopes.enter_context(tiles.sweep(spreads, roots, limit, reach))
            scopes.enter_context(tensor_cores.rows_kept_apart(tiles, roots, held))
            points, stores = all_points(held), statement.stores
            waits = statement in self.kernel.split and not self.layout.is_exclusive(statement, registers)
            if is_copy:
                self._start_copy(stores[0], points, is_first)
            elif sums := self._accumulations(statement):
                tiles.starts = {own.product: own.start for own in sums}
                self._store(
                    [dataclasses.replace(own.store, value=own.product) for own in sums], points, is_first, waits
                )
                tiles.starts = {}
            elif (test := _usual_case(stores)) and not waits:
                is_usual = code.all(tiles.scalar(test, point) for point in points)
                is_usual = is_usual if is_exclusive else lanes.all_of_warp(is_usual)
                _, usual, other = stores[0].value.children
                with code.if_(is_usual):
                    self._store([dataclasses.replace(stores[0], value=usual)], points, is_first)
                with code.if_(~is_usual, is_rare=True):
                    self._store([dataclasses.replace(stores[0], value=other)], points, is_first)
            else:
                self._store(stores, points, is_first, waits)

    def _accumulations(self, statement: Assign) -> list[Accumulation]:
        """One for each store, if all of them are products of the tensor cores."""
        found = filter(None, (as_accumulation(Assign((store,))) for store in statement.stores))
        sums = [own for own in found if self.layout.product(own.product, self.layout.spreads(statement))]
        return sums if len(sums) == len(statement.stores) else []

    def _store(self, stores: Sequence[Store], points: Sequence[Point], is_first: Scalar, waits: bool = False) -> None:
        """With `waits`, a barrier lies between all the values and the first store."""
        assigned: dict[Cell, Scalar] = {}
        stored: dict[tuple[Buffer, str], list[tuple[Spot, Scalar]]] = {}
        for point, store in itertools.product(points, stores):
            if store.buffer in self.storage.registers:
                self._to_register(store, point, assigned)
            else:
                stored.setdefault((store.buffer, store.mode), []).append(self._to_memory(store, point, is_first))
        if waits:
            self.code.barrier()
        for (buffer, mode), pairs in stored.items():
            if mode in ("set", ASYNC):
                self.mover.store(self.tiles.memory(buffer), dict(pairs))
                continue
            for spot, value in pairs:
                self.mover.update(buffer, spot, mode, value)
        for register, value in assigned.items():
            register.set(value)

    def _to_register(self, store: Store, point: Point, assigned: dict[Cell, Scalar]) -> None:
        tiles, register = self.tiles, self.tiles.register(store, point)
        # Past a count, an axis names spare registers, but a computed index could name any.
        exists = tiles.exists([axis for axis in point if axis not in store.index], point)
        when = exists & tiles.has_turn(point) & tiles.holds(store.mask, point)
        assigned[register] = when.select(tiles.scalar(store.value, point), assigned.get(register, register.get()))

    def _to_memory(self, store: Store, point: Point, is_first: Scalar) -> tuple[Spot, Scalar]:
        tiles, memory = self.tiles, self.tiles.memory(store.buffer)
        value, (offset, when) = tiles.scalar(store.value, point), tiles.spot(store, point)
        if isinstance(memory, Memory) and memory.is_factor:
            value = tiles.exists(point, point).select(value, 0)
        return Spot(offset, when & is_first & tiles.has_turn(point)), value

    def _start_copy(self, store: Store, points: Sequence[Point], is_first: Scalar) -> None:
        source = store.value
        assert isinstance(source, Load)
        spots = ((self.tiles.spot(store, point), self.tiles.spot(source, point)) for point in points)
        pairs = [(Spot(to.offset, to.when & is_first), origin) for to, origin in spots]
        self.mover.start_copies(self.tiles.memory(store.buffer), source.buffer, pairs)


def _usual_case(stores: Sequence[Store]) -> Expr | None:
    """The condition of a lone `select` that seldom fails. Its second side is right even where that holds."""
    is_choice = len(stores) == 1 and is_op(stores[0].value, "select")
    return test if is_choice and is_op(test := stores[0].value.children[0], "usually") else None
