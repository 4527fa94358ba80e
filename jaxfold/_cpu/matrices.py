"""Lays out the matrices of statements that have no lanes, so that one of their own axes can fill the vectors.

In `c[i, j] = add(a[i, k] * b[j, k] for k)`, vectors along `j` need `b` to lie as `[k, j]`, and vectors along `i` need
both `a` and `c` turned. A local array is turned for good if that leaves fewer elements to transpose in all. What still
lies crosswise goes through a copy.
"""

import collections
import dataclasses
import functools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxfold._cpu import costs
from jaxfold._cpu.locals import local_for
from jaxfold._ir.algebra import as_contraction, stride
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Buffer,
    Expr,
    For,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    body_of,
    itemsize,
    nodes,
    points,
)
from jaxfold._ir.rewrite import rewriter, with_assignments, with_expressions
from jaxfold._jaxpr.equations import MATRIX_SIDE


class _Turn(NamedTuple):
    dim: int  # It becomes the last.
    buffer: Buffer


_Turns = Mapping[Buffer, _Turn | None]


class _Use:
    """What a statement reads and writes, and the axes that could fill its vectors."""

    def __init__(self, statement: Assign, lane: Axis | None, width: int) -> None:
        found = nodes(costs.accesses(statement), stop=Load)
        self.accesses = [node for node in found if isinstance(node, Load)]
        self.is_product = any(pair.reuse >= MATRIX_SIDE for pair in map(as_contraction, found) if pair)
        reduced = [node.axis for node in found if isinstance(node, Reduce) and not (self.is_product or node.ordered)]
        long = [axis for axis in (*reversed(statement.axes), *reduced) if 2 * axis.extent > width]
        self.options = [axis for axis in statement.axes if axis is lane] or long
        self._is_crosswise = functools.cache(_is_crosswise)

    def crosswise(self, vector: Axis, turns: _Turns) -> list[Load]:
        return [access for access in self.accesses if self._is_crosswise(access, vector, turns.get(access.buffer))]

    def best(self, turns: _Turns) -> tuple[Axis | None, int]:
        """The axis that leaves the fewest elements to transpose, and their number."""
        moved = {axis: sum(points(access.axes) for access in self.crosswise(axis, turns)) for axis in self.options}
        return min(moved.items(), key=lambda option: option[1], default=(None, 0))


def arrange_matrices(kernel: Kernel) -> Kernel:
    # A product of a tile and a block is for lanes. Arranged, it would look as cheap, but its tile shares fewer loads.
    if kernel.config.block > 1 and math.prod(kernel.config.tile) > 1:
        return kernel
    width = costs.machine_for(kernel).width
    uses = [(_Use(statement, kernel.lane, width), times) for statement, times in _assignments(kernel.body)]
    if all(len(use.options) < 2 for use, _ in uses):
        return kernel
    turns = _best_turns(uses, width)

    def arranged(statement: Assign) -> Sequence[Statement]:
        targets = [(store, _turned(costs.target_of(store), turns.get(store.buffer))) for store in statement.stores]
        stores = (dataclasses.replace(store, buffer=to.buffer, index=to.index) for store, to in targets)
        return _through_copies(Assign(tuple(stores)), kernel, width)

    loading = with_expressions(
        kernel, lambda node: _turned(node, turns.get(node.buffer)) if isinstance(node, Load) else node
    )
    return with_assignments(loading, arranged)


def _assignments(body: Sequence[Statement], times: float = 1) -> Iterator[tuple[Assign, float]]:
    """Each with how often it runs."""
    for statement in body:
        if isinstance(statement, Assign):
            yield statement, times
        yield from _assignments(body_of(statement), times * (statement.turns if isinstance(statement, For) else 1))


def _local(shape: Sequence[int], last: int, dtype: str, width: int) -> Buffer:
    return Buffer((*shape[:last], *shape[last + 1 :], math.ceil(shape[last] / width) * width), dtype, "local")


def _is_crosswise(access: Load, vector: Axis, turn: _Turn | None) -> bool:
    turned = _turned(access, turn)
    return vector in access.axes and stride(turned.buffer, turned.index, vector) not in (0, 1, -1)


def _turned(access: Load, turn: _Turn | None) -> Load:
    if turn is None:
        return access
    index = (*access.index[: turn.dim], *access.index[turn.dim + 1 :], access.index[turn.dim])
    return Load(turn.buffer, index, access.mask, access.version)


def _best_turns(uses: Sequence[tuple[_Use, float]], width: int) -> _Turns:
    """Turns one array at a time, for as long as that gains anything."""
    users, turns = collections.defaultdict(list), dict[Buffer, _Turn | None]()
    for use, times in uses:
        for buffer in dict.fromkeys(access.buffer for access in use.accesses if access.buffer.kind == "local"):
            users[buffer].append((use, times))

    def moved(buffer: Buffer, turn: _Turn | None) -> float:
        return sum(times * use.best({**turns, buffer: turn})[1] for use, times in users[buffer])

    def others(buffer: Buffer) -> list[_Turn]:
        dims = (dim for dim, size in enumerate(buffer.shape[:-1]) if 2 * size > width)
        return [_Turn(dim, _local(buffer.shape, dim, buffer.dtype, width)) for dim in dims]

    choices = {buffer: found for buffer in users if (found := others(buffer))}
    while True:
        before = dict(turns)
        for buffer, found in choices.items():
            turns[buffer] = min([turns.get(buffer), None, *found], key=functools.partial(moved, buffer))
        if turns == before:
            return turns


def _through_copies(statement: Assign, kernel: Kernel, width: int) -> Sequence[Statement]:
    use = _Use(statement, kernel.lane, width)
    vector, _ = use.best({})
    if len(use.options) < 2 or vector not in statement.axes or any(store.mode != "set" for store in statement.stores):
        return [statement]
    # A product reads its rows of vectors again and again, and those that lie far apart fall into few cache sets.
    far = [access for access in use.accesses if use.is_product and vector in access.axes and _has_gaps(access)]
    copies: dict[Expr, Load] = {
        access: local_for(access, vector, width)
        for access in (*use.crosswise(vector, {}), *far)
        if len(access.axes) > 1 and points(access.axes) * itemsize(access.dtype) <= kernel.limits.keep_bytes
    }
    read = nodes([store.value for store in statement.stores], stop=Load)
    before = [Assign((Store(copy.buffer, copy.index, access),)) for access, copy in copies.items() if access in read]
    loading = rewriter(lambda node: copies.get(node, node) if isinstance(node, Load) else None)
    stores, after = [], []
    for store in statement.stores:
        if (copy := copies.get(costs.target_of(store))) is None:
            stores.append(dataclasses.replace(store, value=loading(store.value)))
        else:
            stores.append(Store(copy.buffer, copy.index, loading(store.value)))
            after.append(Assign((dataclasses.replace(store, value=copy),)))
    changed = [*before, Assign(tuple(stores)), *after]
    gains = copies and (use.is_product or costs.cycles(changed, width) < costs.cycles([statement], width))
    return changed if gains else [statement]


def _has_gaps(access: Load) -> bool:
    """Whether it is a part of an input that takes less than half of the memory that it spans."""
    spans = (abs(stride(access.buffer, access.index, axis) or 0) * axis.extent for axis in access.axes)
    return access.buffer.kind == "input" and max(spans) > 2 * points(access.axes)
