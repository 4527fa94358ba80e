"""What the strategy of a fold that only adds to places depends on, on any target."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxfold._config.schedule import Strategy
from jaxfold._schedule.features import state_elements
from jaxfold._schedule.pieces import PARTIAL_ELEMENTS, pieces_near
from jaxfold._schedule.planned import Planned

SCATTERS = Strategy("scatters")
_MOST_UPDATES = 64
_TOLERABLE_WASTE = 16  # Elements for each that is touched. Vectors go through so many as fast.


class Traffic(NamedTuple):
    """Of one step at one point."""

    updates: int  # The additions to one leaf. Each visit of a scatter computes them all, and picks one.
    visits: int
    touched: int  # Elements.
    is_wasteful: bool  # Whether the step as it is written would go through far more than that.
    can_scatter: bool


def traffic(loop: Planned) -> Traffic | None:
    if loop.additions is None:
        return None
    found = [addition for own in loop.additions for addition in own]
    visits = sum(addition.count for addition in found if addition.keyed)
    touched, waste = sum(addition.touched for addition in found), sum(addition.waste for addition in found)
    updates = max(map(len, loop.additions))
    can_scatter = updates <= _MOST_UPDATES and all(addition.are_separate for addition in found)
    return Traffic(updates, visits, touched, waste > _TOLERABLE_WASTE * touched, can_scatter)


def private_states(loop: Planned, pieces: int) -> Iterator[Strategy]:
    """With about so many pieces, the nearest first, as far as their states fit."""
    most = max(2, PARTIAL_ELEMENTS // (math.prod(loop.grid) * state_elements(loop)))
    lengths = pieces_near(loop, -(-loop.length // max(2, min(pieces, most))))
    return (Strategy("private_states", length) for length in lengths if -(-loop.length // length) <= most)
