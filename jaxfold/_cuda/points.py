"""The points of a tile that one thread holds."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Iterable, Mapping, Sequence

from jaxfold._cuda.indices import Affine
from jaxfold._cuda.layout import Spread
from jaxfold._ir.nodes import INDEX, Axis, Expr, nodes

# Straight-line code is limited, to keep compiling quick and values in registers.
_MOST_OPERATIONS = 1024
_MOST_POINTS = 32
_OPERATIONS_TO_ADDRESS = 4  # What a point costs besides its values.


@dataclasses.dataclass(eq=False)
class Coordinate:
    """One of a thread's places along an axis."""

    spread: Spread
    slot: int
    origin: Affine  # The place of the first thread.
    value: Affine
    peers: Sequence[Coordinate] = ()  # All those that the thread takes in this turn.


Point = Mapping[Axis, Coordinate]
Held = Mapping[Axis, Sequence[Coordinate]]


def all_points(held: Held) -> list[Point]:
    """Short axes run fastest, which keeps few values alive."""
    axes = sorted(held, key=lambda axis: -len(held[axis]))
    return [dict(zip(axes, coordinates)) for coordinates in itertools.product(*(held[axis] for axis in axes))]


def around(point: Point, axes: Iterable[Axis]) -> Held:
    return {axis: point[axis].peers for axis in axes}


def unrolled(roots: Sequence[Expr], copies: int = 1) -> int:
    """At how many points these expressions are worth writing out, if each point needs so many copies of them."""
    operations = _OPERATIONS_TO_ADDRESS + sum(node.dtype != INDEX for node in nodes(roots))
    return min(_MOST_POINTS, _MOST_OPERATIONS // operations // copies)


def key(node: Expr, point: Point) -> tuple[Expr | Coordinate, ...]:
    """Equal at the points where the node has one value."""
    return (node, *(point[axis] for axis in node.axes))
