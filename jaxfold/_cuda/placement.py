"""The pass that spreads a kernel over threads, and finds a place for each local buffer."""

import dataclasses
import itertools
from collections.abc import Collection

from jaxfold._cuda import storage
from jaxfold._cuda.accumulators import as_accumulation
from jaxfold._cuda.layout import Access, Layout, Spreads, is_copy
from jaxfold._cuda.registers import busiest, could_be_registers, local_uses
from jaxfold._cuda.rereads import without_copies
from jaxfold._cuda.routine import WORD_BYTES
from jaxfold._cuda.storage import Storage
from jaxfold._cuda.survey import Survey, loads_of, size_of
from jaxfold._ir.algebra import as_contraction
from jaxfold._ir.nodes import ASYNC, Buffer, Kernel, Reduce, Statement, axes_of, nodes, operands, reduces, stores_of

MOST_BLOCKS = 2**31 - 1
SCRATCH_BYTES = 256 << 20  # Blocks that need scratch take several tasks each, so that together they stay below this.
_BANK_BITS = 4  # The lowest bits of a lane, which decide the banks that it meets in one pass.


@dataclasses.dataclass(frozen=True, eq=False)
class Placed(Kernel):
    """Later passes may add barriers, but must keep every `Assign`: the layout knows them by identity."""

    storage: Storage
    is_cramped: bool  # Whether tensor cores will wait, for want of registers or of room to fetch ahead.
    split: frozenset[Statement] = frozenset()  # Those that need a barrier between their loads and their stores.
    started: frozenset[Statement] = frozenset()  # Those whose products only land by a later `Wait`.

    @property
    def blocks(self) -> int:
        scratch = self.storage.extent(shared=False)
        return min(self.tasks, max(1, SCRATCH_BYTES // scratch) if scratch else MOST_BLOCKS)

    def place_of(self, buffer: Buffer) -> str | None:
        if buffer in self.storage.memories:
            return "shared memory" if self.storage.memories[buffer].is_shared else "scratch"
        return "registers" if buffer in self.storage.registers else None


def place(kernel: Kernel) -> Placed:
    """The layout says which buffers can be registers, and those say which statements may follow global memory."""
    layout, wide = Layout(Survey(kernel), kernel.config.threads), kernel.wide
    registers, before = busiest(layout, wide, kernel.config.registers), None
    if kernel.config.stages > (1 if layout.has_products else 2):  # Only shared memory can be filled ahead.
        registers -= layout.survey.staged_in_loops()
    sums = {own.store.buffer for statement, _ in layout.survey.statements if (own := as_accumulation(statement))}
    is_cramped = layout.has_products and not _with_rows(layout, wide) <= registers
    while registers != before:
        layout = _coalesced(layout, registers, sums)
        registers, before = registers & set(could_be_registers(layout, wide)), registers
    found = storage.placed(layout, registers, kernel.limits.shared_bytes, wide)
    far = [layout.survey.stores[buffer] for buffer, memory in found.memories.items() if not memory.is_shared]
    if layout.has_products and (fewer := without_copies(kernel, [s[0] for s in far if len(s) == 1])) is not kernel:
        return place(fewer)
    # An asynchronous copy reads no wider than it writes, and narrow reads are only coalesced if lanes are adjacent.
    if narrow := [statement for statement, _ in layout.survey.statements if _is_narrow_copy(statement, found, wide)]:
        layout = layout.changed({each: layout.coalesced(each, most_bytes=WORD_BYTES) for each in narrow})
        found = storage.placed(
            layout, registers & set(could_be_registers(layout, wide)), kernel.limits.shared_bytes, wide
        )
    layout = layout.changed({each: _without_conflicts(each, found, wide) for each, _ in layout.survey.statements})
    return kernel.extended(Placed, storage=dataclasses.replace(found, layout=layout), is_cramped=is_cramped)


def _with_rows(layout: Layout, wide: bool) -> set[Buffer]:
    """The tiles that each thread computes for its own rows of the products."""
    uses, staged = local_uses(layout), layout.survey.staged_in_loops()
    own = ((buffer, uses[buffer][0][0]) for buffer in could_be_registers(layout, wide) if buffer not in staged)
    return {buffer for buffer, access in own if any(access.spreads[a] == layout.rows for a in axes_of(access.index))}


def _coalesced(layout: Layout, registers: Collection[Buffer], sums: Collection[Buffer]) -> Layout:
    """Lets statements follow global memory where that takes no busier buffer out of the registers."""
    heat = {buffer: max(turns for _, turns in uses) for buffer, uses in local_uses(layout).items()}
    changes = {}
    for statement, turns in layout.survey.statements:
        reductions = (node for node in nodes(operands(statement)) if isinstance(node, Reduce))
        if stores_of(statement) and all(_is_staged_sum(node) for node in reductions):
            held = [a.buffer for a in layout.accesses(statement) if a.buffer in registers and axes_of(a.index)]
            if not held or (is_copy(statement) and all(heat[b] <= turns and b not in sums for b in held)):
                changes[statement] = layout.coalesced(statement, only_if_better=bool(held))
    return layout.changed(changes)


def _is_staged_sum(node: Reduce) -> bool:
    """Whether it is one thread's, and has no product's layout to keep to."""
    is_staged = all(load.buffer.kind == "local" for load in loads_of([node]) if node.axis in load.axes)
    return node.ordered and is_staged and (found := as_contraction(node)) is not None and not found.rows + found.columns


def _is_narrow_copy(statement: Statement, found: Storage, wide: bool) -> bool:
    for store in stores_of(statement):
        if store.mode == ASYNC:
            access = Access(store, found.layout.spreads(statement))
            moved = storage.width(access, found.memories[store.buffer], size_of(store.buffer.dtype, wide))
            return moved < max(spread.vector for spread in access.spreads.values())
    return False


def _without_conflicts(statement: Statement, found: Storage, wide: bool) -> Spreads:
    """Where rows are short and padded for their readers, lanes that write together should take distant ones."""
    accesses, spreads = found.layout.accesses(statement), found.layout.spreads(statement)
    if reduces(operands(statement)) or any(a.buffer in found.registers and axes_of(a.index) for a in accesses):
        return spreads
    shared = [(a.source, found.memories[a.buffer]) for a in accesses if a.buffer in found.memories]

    def passes(option: Spreads) -> float:
        return sum(storage.passes(Access(a, option), m, size_of(m.dtype, wide)) for a, m in shared if m.is_shared)

    options = [
        {**spreads, axis: dataclasses.replace(spread, bits=low + spread.bits[_BANK_BITS:])}
        for axis, spread in spreads.items()
        if spread.vector == 1 and not spread.pairs and any(other.vector > 1 for other in spreads.values())
        for low in itertools.permutations(spread.bits[:_BANK_BITS])
    ]
    return min([spreads, *options], key=passes)
