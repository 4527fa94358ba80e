"""Puts a barrier before each statement that must wait until every thread has finished with some memory."""

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxfold._cuda.layout import Access, bits_of
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.storage import Storage
from jaxfold._ir.algebra import is_op
from jaxfold._ir.nodes import (
    ASYNC,
    Axis,
    Barrier,
    Buffer,
    Control,
    For,
    If,
    Kernel,
    Statement,
    Store,
    While,
    body_of,
    statements,
)


class _Use(NamedTuple):
    buffer: Buffer
    mode: str  # "read", or a store's mode.
    owners: object  # Uses with equal owners, not None, touch an element from the same single thread.


def add_barriers(kernel: Kernel) -> Placed:
    assert isinstance(kernel, Placed)
    hazards = _Hazards(kernel.storage, kernel.body, repeats=kernel.blocks < kernel.tasks)

    def with_barriers(body: Sequence[Statement]) -> Iterator[Statement]:
        for statement in body:
            yield from [Barrier()] * (statement in hazards.before)
            if isinstance(statement, Control):
                last = [Barrier()] * (statement in hazards.at_end)
                statement = dataclasses.replace(statement, body=[*with_barriers(statement.body), *last])
            yield statement

    split = frozenset(filter(hazards.splits, statements(kernel.body)))
    return dataclasses.replace(kernel, body=list(with_barriers(kernel.body)), split=split)


class _Hazards:
    def __init__(self, storage: Storage, body: Sequence[Statement], repeats: bool) -> None:
        self._storage, self._layout = storage, storage.layout
        self._uses = {statement: self._find_uses(statement) for statement in statements(body)}
        self.before: set[Statement] = set()
        self.at_end: set[Statement] = set()
        pending = self._walk(body, set())
        if repeats:
            self._walk(body, pending)

    def splits(self, statement: Statement) -> bool:
        """Whether a thread stores what another may still have to read within the statement."""
        uses = self._uses[statement]
        reads = {use for use in uses if use.mode == "read"}
        return self._clash(reads, uses - reads)

    def _walk(self, body: Sequence[Statement], pending: set[_Use]) -> set[_Use]:
        """`pending` holds the uses since the last barrier."""
        for statement in body:
            inside = (use for inner in statements([statement]) for use in self._uses[inner])
            # Waiting before a loop saves waiting in each turn.
            if self._clash(pending, inside):
                self.before.add(statement)
            if statement in self.before or isinstance(statement, Barrier):
                pending = set()
            pending = pending | self._uses[statement]
            for _ in range(1 + isinstance(statement, For | While)):
                inner = self._walk(body_of(statement), pending)
                # A rare branch that waits anyway does so once more, which spares the usual path.
                if (
                    isinstance(statement, If)
                    and statement.is_rare
                    and not self.before.isdisjoint(statements(statement.body))
                ):
                    self.at_end.add(statement)
                else:
                    pending = pending | inner
        return pending

    def _clash(self, earlier: Iterable[_Use], later: Iterable[_Use]) -> bool:
        memories = self._storage.memories
        for b in set(later):
            for a in earlier:
                if a.mode == b.mode != "set":
                    continue
                if a.buffer is b.buffer:
                    if a.owners is None or a.owners != b.owners:
                        return True
                elif a.buffer in memories and b.buffer in memories and memories[a.buffer].overlaps(memories[b.buffer]):
                    return True
        return False

    def _find_uses(self, statement: Statement) -> set[_Use]:
        exclusive = self._layout.is_exclusive(statement, self._storage.registers)
        busy = bits_of(self._layout.spreads(statement))
        uses = set()
        for access in self._layout.accesses(statement):
            mode = access.source.mode if isinstance(access.source, Store) else "read"
            # Asynchronous copies come with their own waits.
            if access.buffer not in self._storage.registers and access.buffer.kind != "input" and mode != ASYNC:
                bits = busy if exclusive or mode != "read" else set(self._layout.bits)
                uses.add(_Use(access.buffer, mode, _owners(access, bits)))
        return uses


def _owners(access: Access, bits: set[int]) -> object:
    """How an element's index fixes those `bits` of the thread that touches it, if it does."""
    found = []
    for dim, component in enumerate(access.index):
        origin, axis = component.children if is_op(component, "add") else (None, component)
        if (
            isinstance(axis, Axis)
            and access.spreads[axis].bits
            and (origin is None or not (origin.axes or origin.depth))
        ):
            found.append((dim, origin, access.spreads[axis]))
    covered = {bit for *_, spread in found for bit in spread.bits}
    return tuple(found) if covered >= bits and not access.fragments else None
