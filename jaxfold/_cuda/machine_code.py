"""Counts the instructions that a thread issues: the assembler's, as often as the routine expects its loops to turn.

NVIDIA does not document the encoding. The little that is read here holds from sm_80 to sm_120, and a test compares it
with `nvdisasm`. On a GPU that differs, only the estimates would be off.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from jaxfold._cuda.routine import Op, Routine

BRANCH, EXIT, SPECIAL, NOTHING = 0x147, 0x14D, 0x108, 0x118  # BRA, EXIT, MUFU and NOP.
_OPCODE_BITS = 0x1FF
_ALWAYS = 7  # The predicate of an instruction that has none.
_INSTRUCTION_BYTES = 16
_EXECUTABLE = 4  # A flag of an ELF section.


class Issued(NamedTuple):
    instructions: float
    special: float  # Those of them that take the unit for `ex2`, reciprocals and their kin.


class Span(NamedTuple):
    """A whole kernel or one of its loops, by the numbers of its instructions."""

    start: int
    stop: int
    loops: list[Span]


def decoded(cubin: bytes, capability: tuple[int, int]) -> tuple[NDArray[np.uint64], Span]:
    """The opcodes and the loops. What follows the last exit is for rare cases, such as a division of huge numbers."""
    (table,), (size, count) = struct.unpack_from("<Q", cubin, 0x28), struct.unpack_from("<HH", cubin, 0x3A)
    sections = (struct.unpack_from("<8xQ8xQQ", cubin, table + size * number) for number in range(count))
    length, start = max((length, start) for flags, start, length in sections if flags & _EXECUTABLE)
    words = np.frombuffer(cubin, "<u8", length // 8, start)[::2]
    opcodes = words & _OPCODE_BITS
    last_exit = np.flatnonzero(opcodes == EXIT).max(initial=0)
    leaves = np.isin(opcodes, (BRANCH, EXIT)) & (words >> 12 & 0xF == _ALWAYS)
    whole = Span(0, int(last_exit + leaves[last_exit:].argmax()) + 1, [])
    stops = {}
    for number in np.flatnonzero(opcodes[: whole.stop] == BRANCH).tolist():
        word = int(words[number])
        high = (word >> 34) - (word >> 63 << 30)
        distance = 4 * (high << 8 | word >> 16 & 0xFF if capability >= (9, 0) else high)
        if distance < 0:
            stops[max(0, number + 1 + distance // _INSTRUCTION_BYTES)] = number + 1
    for start, stop in sorted(stops.items()):
        around = whole
        while around.loops and start < around.loops[-1].stop:
            around = around.loops[-1]
        around.loops.append(Span(start, min(stop, around.stop), []))
    return opcodes, whole


def issued(routine: Routine, cubin: bytes, capability: tuple[int, int]) -> Issued:
    opcodes, whole = decoded(cubin, capability)

    def counts(span: Span) -> NDArray[np.float64]:
        own = opcodes[span.start : span.stop]
        return np.array([(own != NOTHING).sum(), (own == SPECIAL).sum()], float)

    def of_body(ops: Sequence[Op], span: Span) -> NDArray[np.float64]:
        """What is not in a loop of the machine code is taken to run as often as it does on average in the routine."""
        total, left, written, run = np.zeros(2), span.loops, 0.0, 0.0
        flat = list(_outside_loops(ops, 1))
        waiting = sum(bool(op.body) for op, _ in flat)
        for op, turns in flat:
            if op.body and left:
                # The compilers add loops of their own: copies, remainders, and those of libdevice.
                choices = left[: max(1, len(left) - waiting + 1)]
                own = min(choices, key=lambda loop: abs(math.log((loop.stop - loop.start) / op.size)))
                left, waiting = left[left.index(own) + 1 :], waiting - 1
                total += turns * op.turns / op.copies * of_body(op.body, own)
            else:
                written, run = written + op.size, run + turns * op.size * op.turns / op.copies
        return total + (counts(span) - sum(map(counts, span.loops))) * run / max(written, 1)

    return Issued(*of_body(routine.ops, whole).tolist())


def _outside_loops(ops: Sequence[Op], turns: float) -> Iterator[tuple[Op, float]]:
    for op in ops:
        if op.name == "if":
            yield from _outside_loops(op.body, turns * op.turns)
        elif op.body and 1 < op.copies >= op.turns:  # All its turns are written out.
            yield from _outside_loops(op.body * op.copies, turns)
        else:
            yield op, turns
