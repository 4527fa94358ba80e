"""Which pieces a loop's axis may be cut into, on any target."""

import math
from collections.abc import Iterator

from jaxfold._config.schedule import Strategy
from jaxfold._schedule.features import state_elements
from jaxfold._schedule.planned import Planned

PARTIAL_ELEMENTS = 2**22  # In the states of all the pieces together.
STEPS_PER_PLACE = 8


def can_split(loop: Planned) -> bool:
    return loop.combine is not None and not loop.ragged and not (loop.key and loop.stacked_dims)


def crowds(loop: Planned, piece: int) -> bool:
    """Whether a piece of a loop with a key visits each place so often that tables of its own pay."""
    return can_split(loop) and STEPS_PER_PLACE * loop.places <= piece * loop.visits


def pieces_near(loop: Planned, piece: int) -> list[int]:
    """Lengths to try, from `piece` outward."""
    return [n for n in dict.fromkeys([piece, 2 * piece, piece // 2, 4 * piece, piece // 4]) if 0 < n < loop.length]


def splits_near(loop: Planned, piece: int) -> Iterator[Strategy]:
    for length in pieces_near(loop, piece) if can_split(loop) else ():
        if length > 1 and -(-loop.length // length) * math.prod(loop.grid) * state_elements(loop) <= PARTIAL_ELEMENTS:
            yield Strategy("split", length)
