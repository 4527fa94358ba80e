"""Double buffering: while a loop works on one block's tiles in shared memory, `cp.async` fetches the next block's."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxfold._cuda.placement import Placed, place
from jaxfold._cuda.survey import Survey, loads_of
from jaxfold._ir.algebra import ZERO, add, lt, rem
from jaxfold._ir.nodes import (
    ASYNC,
    Assign,
    Axis,
    Barrier,
    Buffer,
    Expr,
    For,
    If,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    Var,
    Wait,
    nodes,
    statements,
    stores_of,
)
from jaxfold._ir.rewrite import rewriter, rewritten, substitution, with_operands


def prefetch(kernel: Kernel) -> Kernel:
    """Doubles the buffers only if they still fit where they are."""
    assert isinstance(kernel, Placed)
    before, shared = kernel.storage, [buffer for buffer, memory in kernel.storage.memories.items() if memory.is_shared]
    body = _doubled(kernel.body, before.layout.survey, shared) if kernel.config.stages > 1 else ()
    if not any(isinstance(statement, Wait) for statement in statements(body)):
        return kernel
    ahead = place(dataclasses.replace(kernel, body=body))
    fits = ahead.storage.extent(shared=True) <= kernel.limits.shared_bytes
    return ahead if fits and ahead.storage.extent(shared=False) <= before.extent(shared=False) else kernel


def _doubled(body: Sequence[Statement], survey: Survey, shared: Collection[Buffer]) -> list[Statement]:
    def change(loop: Statement) -> list[Statement]:
        if not isinstance(loop, For) or loop.turns <= 1:
            return [loop]
        changing = {store.buffer for statement in statements(loop.body) for store in stores_of(statement)}
        doubled: dict[Buffer, Buffer] = {}
        copies: list[Store] = []
        for store in _lone_stores(loop.body):
            if store.buffer in shared and store.value.axes and _can_start_early(store, survey, changing):
                # The branches of a loop often stage the same tile.
                twin = next((copy for copy in copies if _is_same(copy, store)), None)
                copies += [] if twin else [store]
                fresh = dataclasses.replace(store.buffer, shape=(2, *store.buffer.shape))
                doubled[store.buffer] = doubled[twin.buffer] if twin else fresh
        if not copies:
            return [loop]

        def fetch(turn: Expr) -> Statement:
            started = []
            for store in copies:
                at = _at_turn(loop.counter, turn)
                index = (rem(turn, 2), *map(at, store.index))
                started.append(Assign((Store(doubled[store.buffer], index, at(store.value), mode=ASYNC),)))
            return If(lt(turn, loop.count), started)

        def read_doubled(_: Expr, new: Expr) -> Expr:
            if isinstance(new, Load) and new.buffer in doubled:
                return Load(doubled[new.buffer], (rem(loop.counter, 2), *new.index), new.mask, new.version)
            return new

        def use(statement: Statement) -> list[Statement]:
            if any(store.buffer in doubled for store in stores_of(statement)):
                return []
            return [with_operands(statement, rewriter(after=read_doubled))]

        body = [Wait(), Barrier(), fetch(add(loop.counter, 1)), *rewritten(loop.body, use)]
        return [Wait(), Barrier(), fetch(ZERO), dataclasses.replace(loop, body=body)]

    return rewritten(body, change)


def _lone_stores(body: Sequence[Statement]) -> Iterator[Store]:
    """Those of a loop's body and of its branches, but not of inner loops.

    Sound because a load's own mask keeps it in bounds, whether or not its branch is taken: see `Limits.prefetches`.
    """
    for statement in body:
        if isinstance(statement, If):
            yield from _lone_stores(statement.body)
        elif len(stores_of(statement)) == 1:
            yield stores_of(statement)[0]


def _can_start_early(store: Store, survey: Survey, changing: set[Buffer]) -> bool:
    source = store.value
    if not isinstance(source, Load) or source.buffer.kind != "input" or store.mask or store.mode != "set":
        return False
    if len(survey.stores[store.buffer]) > 1 or any(isinstance(node, Reduce) for node in nodes([source])):
        return False
    return changing.isdisjoint(load.buffer for load in loads_of(store.expressions))


def _is_same(first: Store, second: Store) -> bool:
    if first.buffer.shape != second.buffer.shape:
        return False
    pairs = [(a, b) for a, b in zip(first.index, second.index) if a is not b]
    alike = all(isinstance(a, Axis) and isinstance(b, Axis) and a.count is b.count for a, b in pairs)
    return alike and substitution(dict(pairs))(first.value) is second.value


def _at_turn(counter: Var, turn: Expr) -> Callable[[Expr], Expr]:
    """A function that moves an expression, and the counts of its axes, to another turn of a loop."""

    def moved(node: Expr) -> Expr | None:
        if isinstance(node, Axis) and node.count and move(node.count) is not node.count:
            return Axis(node.extent, move(node.count))
        return turn if node is counter else None

    move = rewriter(moved)
    return move
