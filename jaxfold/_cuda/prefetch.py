"""Pipelines: while a loop works on one block's tiles in shared memory, `cp.async` fetches those of the next blocks.

The tiles lie in a ring. With 3 stages, turn `n` waits for group `n`, which leaves group `n + 1` pending, and then
starts group `n + 2` in the place that turn `n - 1` read. A group past the end is empty, so that the count holds.
"""

import dataclasses
from collections.abc import Callable, Collection, Iterator, Sequence

from jaxfold._cuda.placement import Placed, place
from jaxfold._cuda.products import uses_tensor_cores
from jaxfold._cuda.survey import Survey, is_staging, loads_of
from jaxfold._ir.algebra import TRUE, ZERO, add, lt, rem, stride
from jaxfold._ir.nodes import (
    ASYNC,
    INDEX,
    Assign,
    Axis,
    Barrier,
    Buffer,
    Commit,
    Const,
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
    """Takes as many of the config's stages as still fit where the buffers are."""
    assert isinstance(kernel, Placed)
    before, shared = kernel.storage, [buffer for buffer, memory in kernel.storage.memories.items() if memory.is_shared]
    for stages in range(kernel.config.stages, 1, -1):
        body = _in_rings(kernel.body, before.layout.survey, shared, stages)
        if not any(isinstance(statement, Wait) for statement in statements(body)):
            return kernel
        ahead = place(dataclasses.replace(kernel, body=body))
        fits = ahead.storage.extent(shared=True) <= kernel.limits.shared_bytes
        if fits and ahead.storage.extent(shared=False) <= before.extent(shared=False):
            return ahead
    return (
        dataclasses.replace(kernel, is_cramped=True)
        if kernel.config.stages > 1 and uses_tensor_cores(kernel)
        else kernel
    )


def _in_rings(body: Sequence[Statement], survey: Survey, shared: Collection[Buffer], stages: int) -> list[Statement]:
    def change(loop: Statement) -> list[Statement]:
        if not isinstance(loop, For) or loop.turns <= 1:
            return [loop]
        changing = {store.buffer for statement in statements(loop.body) for store in stores_of(statement)}
        rings: dict[Buffer, Buffer] = {}
        copies: list[Store] = []
        stores = _from_inputs(list(_lone_stores(loop.body)), survey)
        early = [s for s in stores if s.buffer in shared and s.value.axes and _can_start_early(s, survey, changing)]
        usual = {store.buffer for store in _lone_stores(loop.body, even_rare=False)}
        for store in early:
            # A thread waits for each element that it gathers, which is not worth it for a branch that is seldom taken.
            if not _gathers_elements(store) or any(each.buffer in usual and _is_same(each, store) for each in early):
                # The branches of a loop often stage the same tile.
                twin = next((copy for copy in copies if _is_same(copy, store)), None)
                copies += [] if twin else [store]
                fresh = dataclasses.replace(store.buffer, shape=(stages, *store.buffer.shape))
                rings[store.buffer] = rings[twin.buffer] if twin else fresh
        if not copies:
            return [loop]
        test = _test_for(rings, loop, survey, changing)

        def fetch(turn: Expr, is_rare: bool = False) -> list[Statement]:
            started: list[Statement] = []
            for store in copies:
                at = _at_turn(loop.counter, turn)
                index = (rem(turn, stages), *map(at, store.index))
                started.append(Assign((Store(rings[store.buffer], index, at(store.value), mode=ASYNC),)))
            if test is not TRUE:
                flag = Buffer((), "bool", "local")
                started = [Assign((Store(flag, (), _at_turn(loop.counter, turn)(test)),)), If(Load(flag, ()), started)]
            return [If(lt(turn, loop.count), started, is_rare), Commit()]

        def read_ring(_: Expr, new: Expr) -> Expr:
            if isinstance(new, Load) and new.buffer in rings:
                return Load(rings[new.buffer], (rem(loop.counter, stages), *new.index), new.mask, new.version)
            return new

        def use(statement: Statement) -> list[Statement]:
            if any(store.buffer in rings for store in stores_of(statement)):
                return []
            return [with_operands(statement, rewriter(after=read_ring))]

        body = [Wait(stages - 2), Barrier(), *fetch(add(loop.counter, stages - 1)), *rewritten(loop.body, use)]
        # The last turns fetch nothing, so a model that counts theirs must not count these.
        turn = Var(loop.counter.depth)
        ahead = For(turn, Const(stages - 1, INDEX), fetch(turn, is_rare=True), stages - 1)
        first = [ahead] if stages > 2 else fetch(ZERO, is_rare=True)
        return [Wait(0), Barrier(), *first, dataclasses.replace(loop, body=body)]

    return rewritten(body, change)


def _test_for(tiles: Collection[Buffer], loop: For, survey: Survey, changing: set[Buffer]) -> Expr:
    """A condition without which a turn reads none of the tiles, if it can be had without the work of that turn."""
    users = [
        outer
        for outer in loop.body
        if any(access.buffer in tiles for inner in statements([outer]) for access in survey.accesses(inner))
    ]
    if len(users) != 1 or not isinstance(branch := users[0], If):
        return TRUE
    own = (store for statement in loop.body for store in stores_of(statement))
    scalars = {s.buffer: s.value for s in own if not s.index and not s.mask and len(survey.stores[s.buffer]) == 1}
    inlined = rewriter(lambda n: inlined(scalars[n.buffer]) if isinstance(n, Load) and n.buffer in scalars else None)
    test = inlined(branch.condition)
    return test if changing.isdisjoint(load.buffer for load in loads_of([test])) else TRUE


def _lone_stores(body: Sequence[Statement], even_rare: bool = True) -> Iterator[Store]:
    """Those of a loop's body and of its branches, but not of inner loops.

    Sound because a load's own mask keeps it in bounds, whether or not its branch is taken: see `Limits.prefetches`.
    """
    for statement in body:
        if isinstance(statement, If):
            yield from _lone_stores(statement.body, even_rare) if even_rare or not statement.is_rare else ()
        elif len(stores_of(statement)) == 1:
            yield stores_of(statement)[0]


def _from_inputs(stores: Sequence[Store], survey: Survey) -> Iterator[Store]:
    """A load's indices and mask may be stored tiles too, but not yet for a later turn. So it works them out itself."""
    sources: dict[Buffer, Store] = {}

    def unstaged(_: Expr, node: Expr) -> Expr:
        if not isinstance(node, Load) or (copy := sources.get(node.buffer)) is None or node.mask:
            return node
        pairs = list(zip(copy.index, node.index))
        # Past its count, an axis reads zeros from the copy but has no mask for the source.
        if all(isinstance(a, Axis) and isinstance(b, Axis) and a.count is b.count for a, b in pairs):
            return substitution(dict(pairs))(copy.value)
        return node

    for store in stores:
        rewrite = rewriter(after=unstaged)
        if is_staging(store):
            yield dataclasses.replace(store, value=rewrite(store.value))
        if store.buffer.kind == "local" and len(survey.stores[store.buffer]) == 1 and not store.mask:
            sources[store.buffer] = dataclasses.replace(store, value=rewrite(store.value))


def _can_start_early(store: Store, survey: Survey, changing: set[Buffer]) -> bool:
    source = store.value
    if store.mask or store.mode != "set":
        return False
    if len(survey.stores[store.buffer]) > 1 or any(isinstance(node, Reduce) for node in nodes([source])):
        return False
    return changing.isdisjoint(load.buffer for load in loads_of(store.expressions))


def _gathers_elements(store: Store) -> bool:
    load = store.value
    return isinstance(load, Load) and all(stride(load.buffer, load.index, axis) is None for axis in load.axes)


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
        if isinstance(node, Reduce) and isinstance(axis := move(node.axis), Axis):
            return Reduce(node.op, axis, move(node.body), node.precision, node.ordered)
        return turn if node is counter else None

    move = rewriter(moved)
    return move
