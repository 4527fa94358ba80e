"""Local arrays whose rows are whole vectors."""

from jaxfold._ir.nodes import Axis, Buffer, Expr, Load


def local_for(tile: Expr, lane: Axis | None, width: int) -> Load:
    """Room for a tile, with `lane` as its last dimension."""
    axes = sorted(tile.axes, key=lambda axis: axis is lane)
    shape = [axis.extent for axis in axes[:-1]] + [-(-axis.extent // width) * width for axis in axes[-1:]]
    return Load(Buffer(tuple(shape), tile.dtype, "local"), tuple(axes))
