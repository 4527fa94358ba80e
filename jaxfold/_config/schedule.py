"""Every choice that is made for a call, as plain, hashable, printable data.

A long sum that is cut into pieces of 4096 steps, whose states a second kernel merges, has this schedule:

    split(4096) [kernel [tile=(1,) block=1024 ...], kernel [tile=() block=16 ...]]
"""

from __future__ import annotations

import dataclasses
from typing import NamedTuple


@dataclasses.dataclass(frozen=True)
class Config:
    """How one kernel cuts its loop into tiles."""

    tile: tuple[int, ...]  # The points that a task takes along each grid axis. It skips the steps of others' places.
    lane: int | None  # The grid axis meant for lanes. It is the last dimension of every local buffer that has it.
    block: int  # The steps that are taken together, as one more axis of the tile.
    inner_blocks: tuple[int, ...]  # The same for each loop inside the functions, outer ones first.
    staging: str  # Which tiles of global arrays go through a local copy: a rule of `_lower/staging.py`.
    threads: int = 1  # The most that share a task.
    registers: int = 0  # How many each of those threads may spend on local buffers, if the back end places them.
    stages: int = 1  # The tiles of `stages - 1` later blocks are being fetched while one is worked on.

    def __str__(self) -> str:
        own = (field.name for field in dataclasses.fields(self) if getattr(self, field.name) != field.default)
        return " ".join(f"{name}={getattr(self, name)}" for name in own if getattr(self, name) not in (None, ()))


class Strategy(NamedTuple):
    """A rewrite of one loop into kernels and further loops. `_plan/planner.py` lists them."""

    name: str
    piece: int | None = None  # The steps in each piece, if it cuts the loop axis.

    def __str__(self) -> str:
        return self.name if self.piece is None else f"{self.name}({self.piece})"


@dataclasses.dataclass(frozen=True)
class Schedule:
    """A strategy, with a part for each loop and each kernel that it makes. With no parts, those get their defaults."""

    strategy: Strategy
    parts: tuple[Schedule | Config, ...] = ()

    def __str__(self) -> str:
        return f"{self.strategy} [{', '.join(map(str, self.parts))}]" if self.parts else str(self.strategy)


KERNEL = Strategy("kernel")
PLAIN_XLA = Schedule(Strategy("xla"))


@dataclasses.dataclass(frozen=True)
class Limits:
    """What a target allows and prefers, under any `Config`."""

    vector_bytes: int  # The most that one instruction moves.
    registers: int  # Of a thread.
    unroll: int  # Arrays and reductions of at most this many elements become straight-line code.
    keep_bytes: int  # A larger tile is recomputed wherever it is used, not stored.
    keep_reduced_bytes: int = 0  # A tile that holds a reduction, and so is dear to recompute, may be this large.
    lanes: int = 1  # The threads of a task that can read each other's registers.
    shared_bytes: int = 0  # The memory that the threads of a task share.
    padding: int = 1  # The last dimension of a local buffer is rounded up to a multiple of this.
    lists: bool = False  # Whether stores may have the mode `LIST`.
    prefetches: bool = False  # Whether loads may start before their branch is taken, and so need their own masks.
    tensor_cores: bool = False  # They take 16-bit factors as they are, and round sums in their own way.
    warpgroups: bool = False  # Whether four warps can start a product together, and read its factors in shared memory.
    factor_bytes: int = 0  # What takes the place of `shared_bytes` in a kernel that uses tensor cores.
