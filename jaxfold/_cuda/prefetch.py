"""Double buffering: while a loop works on one block's tiles in shared memory, `cp.async` fetches the next block's."""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxfold._cuda.survey import Survey, loads_of, replaced, stores_of
from jaxfold._ir.algebra import ZERO, add, lt, rebuilt, rem, substitution
from jaxfold._ir.nodes import (
    Assign,
    Axis,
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
    nodes,
    rewritten,
    statements,
)

ASYNC = "async"  # The mode of a store whose value is a load from global memory, and lands by the next `Wait`.


@dataclasses.dataclass(frozen=True)
class Wait(Assign):
    """Waits for the copies of every thread, which makes it a barrier too."""

    stores: tuple[Store, ...] = ()


def with_prefetch(kernel: Kernel, shared: Collection[Buffer]) -> Kernel:
    survey = Survey(kernel)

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

        def read_doubled(node: Expr, children: list[Expr]) -> Expr:
            new = rebuilt(node, children)
            if isinstance(new, Load) and new.buffer in doubled:
                return Load(doubled[new.buffer], (rem(loop.counter, 2), *new.index), new.mask, new.version)
            return new

        def use(statement: Statement) -> list[Statement]:
            if any(store.buffer in doubled for store in stores_of(statement)):
                return []
            return [replaced(statement, read_doubled)]

        body = [Wait(), fetch(add(loop.counter, 1)), *rewritten(loop.body, use)]
        return [Wait(), fetch(ZERO), dataclasses.replace(loop, body=body)]

    body = rewritten(kernel.body, change)
    return dataclasses.replace(kernel, body=body) if any(isinstance(s, Wait) for s in statements(body)) else kernel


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
    new: dict[Expr, Expr] = {counter: turn}

    def move(expr: Expr) -> Expr:
        for node in nodes([expr]):
            if node in new:
                continue
            if isinstance(node, Axis) and node.count and move(node.count) is not node.count:
                new[node] = Axis(node.extent, new[node.count])
            else:
                new[node] = rebuilt(node, [new[child] for child in node.children])
        return new[expr]

    return move
