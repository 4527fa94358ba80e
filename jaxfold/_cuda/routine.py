"""A kernel's code for one thread, as plain data. `code` records it, and `llvm` replays it."""

from __future__ import annotations

import dataclasses
from typing import Literal, NamedTuple


class PtxType(NamedTuple):
    """Prints as in PTX. 16-bit floats travel as `U16`."""

    letter: Literal["s", "u", "f"]
    bits: int

    def __repr__(self) -> str:
        return "pred" if self == PRED else f"{self.letter}{self.bits}"

    @property
    def is_float(self) -> bool:
        return self.letter == "f"

    @property
    def is_signed(self) -> bool:
        return self.letter == "s"


def unsigned(bits: int) -> PtxType:
    return PtxType("u", bits)


PRED, U16, U32, U64 = map(unsigned, (1, 16, 32, 64))
S32, S64, F32, F64 = PtxType("s", 32), PtxType("s", 64), PtxType("f", 32), PtxType("f", 64)
WORD_BYTES = U32.bits // 8
_FREE = ("constant", "cell", "get", "set", "bitcast", "cast")
Detail = str | float  # A constant, a parameter's position, a name or a PTX template.


class Op(NamedTuple):
    """Results and operands are the numbers of values. `llvm._Replay` has a case for each name."""

    name: str
    results: tuple[int, ...]
    operands: tuple[int, ...]
    detail: Detail
    body: tuple[Op, ...] = ()
    turns: float = 1  # How often to expect the body to run.
    copies: int = 1  # How many turns of a loop are written out.

    @property
    def size(self) -> int:
        """About how many instructions it becomes."""
        return (self.name not in _FREE) + self.copies * sum(op.size for op in self.body)


@dataclasses.dataclass(frozen=True)
class Routine:
    digest: str  # Of the rest, so that caches need not compare that.
    parameters: int = dataclasses.field(compare=False)  # How many addresses it takes.
    kinds: tuple[PtxType, ...] = dataclasses.field(compare=False, repr=False)  # Of each value.
    ops: tuple[Op, ...] = dataclasses.field(compare=False, repr=False)
