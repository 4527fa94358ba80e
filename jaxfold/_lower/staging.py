"""The rules that `Config.staging` names. Each says whether a tile of a global array goes through a local copy."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfold._config.schedule import Limits
from jaxfold._ir.algebra import stride
from jaxfold._ir.nodes import Axis, Load, points

_SMALL_VIEW = 256  # Elements. Rows up to this size are worth transposing even if they are used only once.
_PACKED_VIEW = 16  # Shorter rows are not worth packing.
_NEAR = 128  # Nor are rows that lie fewer elements apart.


class Tile(NamedTuple):
    access: Load
    outer: Sequence[Axis]  # The axes of the grids and blocks around it. Its other axes are those of the view.
    lane: Axis | None
    in_step: bool
    widest_row: int  # Of the kernel's loop.

    @property
    def view(self) -> int:
        return points(axis for axis in self.access.axes if axis not in self.outer)


def _strided(tile: Tile, limits: Limits) -> bool:
    """For vectors: what is not contiguous along the lanes is transposed, and rows that many lanes share are packed."""
    access = tile.access
    if tile.lane is not None and tile.lane in access.axes:
        has_rows = len(access.axes) > 1 and tile.view <= _SMALL_VIEW
        return stride(access.buffer, access.index, tile.lane) != 1 and (tile.in_step or has_rows)
    # Rows that lie far apart fall into few cache sets.
    spans = [stride(access.buffer, access.index, axis) or 0 for axis in access.axes]
    shared = points(axis for axis in tile.outer if axis not in access.axes) >= limits.vector_bytes
    return tile.in_step and shared and tile.view >= _PACKED_VIEW and max(spans) > max(tile.view, _NEAR)


def _steps(tile: Tile, limits: Limits) -> bool:
    """For threads: all that a block reads or writes. A larger array is a table, of which a step reads little."""
    return tile.in_step and bool(tile.access.axes) and tile.view <= max(tile.widest_row, limits.unroll)


RULES: dict[str, Callable[[Tile, Limits], bool]] = {"none": lambda *_: False, "strided": _strided, "steps": _steps}
