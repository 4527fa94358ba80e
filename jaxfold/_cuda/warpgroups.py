"""Contractions by `wgmma`, on capability 9.0. Four warps start a product of 64 rows together, and later wait for it.

The sums, and a left factor in registers, are spread as for `mma.sync`. A stored factor is named by a descriptor: where
its step begins, how far apart its panels and its groups of 8 rows lie, and how wide a panel is. See `swizzle.py`.
"""

import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxfold._cuda import lanes, swizzle, tensor_cores
from jaxfold._cuda.accumulators import as_accumulation
from jaxfold._cuda.code import Cell, Scalar
from jaxfold._cuda.indices import Affine
from jaxfold._cuda.layout import COLUMNS, GROUP_BITS, WARP
from jaxfold._cuda.placement import Placed
from jaxfold._cuda.points import Point, all_points
from jaxfold._cuda.products import Product
from jaxfold._cuda.routine import F32, S32, U32
from jaxfold._cuda.survey import VECTOR_BYTES, Survey
from jaxfold._cuda.tiles import Tiles
from jaxfold._ir.algebra import TRUE
from jaxfold._ir.nodes import Assign, Axis, Buffer, Control, Kernel, Load, Statement, Wait, itemsize, statements
from jaxfold._ir.rounding import TF32

_ROWS, _MOST_COLUMNS = 64, 256
_MODES = {128: 1, 64: 2, 32: 3}  # By the width of a panel.
_FIELD = 0x3FFF  # An address or a distance, in chunks.


def use_warpgroups(kernel: Kernel) -> Kernel:
    """Chooses the products, and waits for each just before it is needed, or else before a barrier or a branch."""
    assert isinstance(kernel, Placed)
    started = frozenset(each for each in statements(kernel.body) if kernel.limits.warpgroups and _suits(each, kernel))

    def with_waits(body: Sequence[Statement]) -> Iterator[Statement]:
        pending: list[Buffer] = []
        for statement in body:
            touched = {access.buffer for access in Survey.accesses(statement)}
            needed = [n + 1 for n, sums in enumerate(pending) if sums in touched or not isinstance(statement, Assign)]
            if needed:
                pending = pending[needed[-1] :]
                yield Wait(len(pending), products=True)
            if isinstance(statement, Control):
                statement = dataclasses.replace(statement, body=list(with_waits(statement.body)))
            elif isinstance(statement, Assign) and statement in started:
                pending.append(statement.stores[0].buffer)
            yield statement
        yield from [Wait(0, products=True)] * bool(pending)

    return dataclasses.replace(kernel, body=list(with_waits(kernel.body)), started=started) if started else kernel


def _suits(statement: Statement, kernel: Placed) -> bool:
    layout, own = kernel.storage.layout, as_accumulation(statement)
    if not own or own.store.buffer not in kernel.storage.registers or len(layout.bits) < GROUP_BITS:
        return False
    product = layout.product(own.product, layout.spreads(statement))
    return product is not None and product.mask is TRUE and product.columns.extent <= _MOST_COLUMNS


def start(tiles: Tiles, statement: Statement) -> list[Cell]:
    """Starts the statement's product as one group, and returns the registers of its sums."""
    own, spreads = as_accumulation(statement), tiles.layout.spreads(statement)
    product = own and tiles.layout.product(own.product, spreads)
    assert own and product
    sums: list[Cell] = []
    writer = _Writer(tiles, product)
    with tiles.sweep({**spreads, product.summed: COLUMNS}, [own.product], limit=None) as held:
        rows, columns, parts = held[product.rows], held[product.columns], []
        others = {axis: held[axis] for axis in spreads if axis not in (product.rows, product.columns)}
        for outer, two in itertools.product(all_points(others), zip(rows[::2], rows[1::2])):
            point = {**outer, product.rows: two[0], product.columns: columns[0]}
            pairs = zip(columns[::2], columns[1::2])
            ats = [{**point, product.rows: row, product.columns: c} for pair in pairs for row in two for c in pair]
            parts.append((range(len(sums), len(sums) + len(ats)), point, two))
            sums += [tiles.register(own.store, at) for at in ats]
        for number, step in enumerate(tensor_cores.steps(product, held[product.summed])):
            for numbers, point, two in parts:
                writer.step(numbers, {**point, product.summed: step[0][0]}, two, step, bool(number or own.start))
    template = writer.template(len(sums))
    if own.start:
        results = tiles.code.updating(template, [cell.get() for cell in sums], *writer.operands)
    else:
        results = tiles.code.ptx(template, [F32] * len(sums), *writer.operands)
    for cell, result in zip(sums, results):
        cell.set(result)
    return sums


def wait(tiles: Tiles, pending: int, sums: Sequence[Cell]) -> None:
    """The sums pass through the instruction, so that LLVM reads none of them earlier."""
    landed = tiles.code.updating(f"wgmma.wait_group.sync.aligned {pending};", [cell.get() for cell in sums])
    for cell, value in zip(sums, landed):
        cell.set(value)


class _Writer:
    """The fence, the steps and the commit are one piece of PTX, so that LLVM moves nothing in between."""

    def __init__(self, tiles: Tiles, product: Product) -> None:
        self._tiles, self._product, self._lines = tiles, product, list[str]()
        self._latest: dict[str, str] = {}  # What each descriptor was set by.
        self.operands: dict[Scalar, int] = {}

    def template(self, sums: int) -> str:
        body = " ".join(self._lines)
        for number in self.operands.values():
            body = body.replace(f"<{number}>", f"${sums + number}")
        return f"{{ .reg .b32 low; .reg .b64 a, b; wgmma.fence.sync.aligned; {body} wgmma.commit_group.sync.aligned; }}"

    def step(self, sums: range, point: Point, rows: Sequence, step: tensor_cores.Step, adds: bool) -> None:
        tiles, product, stored = self._tiles, self._product, self._product.stored_left
        covered = tiles.layout.rows.offset(len(rows[0].peers))
        if stored and product.left_mask is TRUE and tiles.padded(stored)[product.rows] >= covered:
            left, turned = "a", [self._describe("a", stored, product.rows, point)]
        else:
            words = tensor_cores.left_words(tiles, product, point, rows, step)
            left, turned = "{" + ", ".join(map(self._name, words)) + "}", []
        turned.append(self._describe("b", product.right, product.columns, point))
        flags = "".join(f", {flag:d}" for flag in turned if product.precision != TF32)
        self._lines.append(
            f"wgmma.mma_async.sync.aligned.{tensor_cores.shape_and_types(product, _ROWS, 2 * len(sums))} "
            f"{{{', '.join(f'${number}' for number in sums)}}}, {left}, b, {adds:d}, 1, 1{flags};"
        )

    def _name(self, value: Scalar) -> str:
        return f"<{self.operands.setdefault(value, len(self.operands))}>"

    def _describe(self, register: str, load: Load, side: Axis, point: Point) -> bool:
        """Sets the register to a descriptor. Returns whether the terms lie across the factor's rows."""
        tiles, memory = self._tiles, self._tiles.storage.memories[load.buffer]
        origins = {self._product.summed: point[self._product.summed].origin, side: point[side].origin}
        if side is self._product.rows:
            origins[side] = origins[side].plus(self._group(), _ROWS)
        index = [origins[each] if each in origins else tiles.affine(each, point) for each in load.index]
        terms, constant = swizzle.offset(tiles.indexer, memory, index)
        each = VECTOR_BYTES // itemsize(memory.dtype)
        width, is_turned = swizzle.panel_bytes(memory.shape[-1], memory.dtype), load.index[-1] is side
        panels = memory.shape[-2] * width // VECTOR_BYTES if is_turned else 1
        with tiles.code.at_start():
            first = tiles.code.shared // VECTOR_BYTES & _FIELD
        moving = first + tiles.indexer.scalar(Affine(tuple((x, scale // each) for x, scale in terms))).cast(U32)
        low = memory.start // VECTOR_BYTES + constant // each + (panels << 16)
        high = swizzle.ROWS * width // VECTOR_BYTES + (_MODES[width] << 30)
        line = f"add.u32 low, {self._name(moving)}, {low}; mov.b64 {register}, {{low, {high:#x}}};"
        self._lines += [line] * (line != self._latest.get(register))
        self._latest[register] = line
        return is_turned

    def _group(self) -> Affine:
        """The shuffle tells the assembler that a warp agrees on it, so that descriptors stay in uniform registers."""
        code, indexer = self._tiles.code, self._tiles.indexer
        if len(self._tiles.layout.bits) == GROUP_BITS:
            return Affine()
        with code.at_start():
            group = code.pure_ptx(
                f"shfl.sync.idx.b32 $0, $1, 0, {WARP - 1}, {lanes.ALL_LANES:#x};", S32, code.thread >> GROUP_BITS
            )
            return Affine.of(group.cast(indexer.kind))
