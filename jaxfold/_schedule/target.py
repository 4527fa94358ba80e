"""What the compiler asks of a back end."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol

import jax

from jaxfold._ir.nodes import Axis, Kernel, Load, Program
from jaxfold._loop.spec import Loop


class Client(Protocol):
    """One of JAX's back ends, whose own type has no public name."""

    def devices(self) -> Sequence[jax.Device]: ...


class Target(Protocol):
    """The loops that it is given are traced, flat and peeled. One has a `share` only if it folds whole blocks."""

    def loses_to_xla(self, loop: Loop, kernels: Sequence[Loop]) -> str | None:
        """Why plain XLA would run `loop` faster than the kernels that were planned for it, if it would."""

    def chunk(self, loop: Loop) -> int | None:
        """How many steps each piece gets, if this loop, which has a `combine` and no key, should be cut into pieces."""

    def keyed(self, loop: Loop) -> list[Any]:
        """The outputs of a loop with a key, by one of the rewrites in `_plan`. It has a `chunk` if `split` made it."""

    def kernel(self, loop: Loop, emit: Callable[[Schedule], Kernel]) -> Kernel:
        """The best kernel for the loop. It may try several schedules."""

    def call(
        self,
        key: str,
        build: Callable[[], Program],
        operands: Sequence[Any],
        results: Sequence[Any],
        aliases: Mapping[int, int],
    ) -> Sequence[Any]:
        """Runs the program as one custom call. `key` identifies it, so a cached one need not be built."""

    def describe(self, program: Program, code: bool) -> list[str]:
        """Lines for `explain`: the resources that the program takes, and its code if asked for."""


class Schedule(Protocol):
    """How one loop, and the loops nested in it, are cut into tiles."""

    @property
    def tile(self) -> Sequence[int]:
        """The points that one task takes along each grid axis. Along a keyed axis, it skips the steps of the others."""

    @property
    def lane(self) -> int | None:
        """The grid axis meant for lanes. It is the last dimension of every local buffer that has it."""

    @property
    def limits(self) -> Limits:
        """When to unroll and when to store."""

    def block(self, loop: Loop, outer: Sequence[Axis]) -> int:
        """How many steps of `loop` form a tile, given the axes of the tiles around it and of its own grid."""

    def stages(self, access: Load, outer: Sequence[Axis], lane: Axis | None, in_step: bool) -> bool:
        """Whether this tile of an operand or of an output goes through a local copy.

        `outer` holds the axes of the grids and blocks around it; the tile's other axes are those of the view.
        """


@dataclasses.dataclass(frozen=True)
class Limits:
    unroll: int  # Arrays and reductions of at most this many elements become straight-line code.
    keep_bytes: int  # A larger tile is recomputed wherever it is used, not stored.
    specialise: bool  # Whether costly blocks in which no step is skipped get their own copy of the code.
    keep_reduced_bytes: int = 0  # A tile that holds a reduction, and so is dear to recompute, may be this large.
    padding: int = 1  # The last dimension of a local buffer is rounded up to a multiple of this.
    lists: bool = False  # Whether stores may have the mode `LIST`.
    prefetches: bool = False  # Whether loads may start before their branch is taken, and so need their own masks.
    keep_widened: bool = True  # Whether a 16-bit factor of a contraction is stored again as float32.
