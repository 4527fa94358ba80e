"""What the compiler asks of a back end."""

import dataclasses
from collections.abc import Sequence
from typing import Protocol

from jaxfold._compiler.ir import Axis, Load
from jaxfold._loop.spec import Loop


class Schedule(Protocol):
    """How one loop, and the loops nested in it, are cut into tiles."""

    @property
    def tile(self) -> Sequence[int]:
        """The points that one task takes along each grid axis."""

    @property
    def lane(self) -> int | None:
        """The grid axis meant for lanes. It is the last dimension of every local buffer that has it."""

    @property
    def limits(self) -> "Limits":
        """When to unroll and when to store."""

    def block(self, loop: Loop, outer: Sequence[Axis]) -> int:
        """How many steps of `loop` form a tile, given the axes of the tiles around it and of its own grid."""

    def stages(self, access: Load, outer: Sequence[Axis], lane: Axis | None) -> bool:
        """Whether this tile of an operand or of an output goes through a local copy."""


@dataclasses.dataclass(frozen=True)
class Limits:
    unroll: int  # Arrays and reductions of at most this many elements become straight-line code.
    keep_bytes: int  # A larger tile is recomputed wherever it is used, not stored.
    specialise: bool  # Whether blocks in which no step is skipped get their own copy of the code.
