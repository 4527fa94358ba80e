"""`Planned`, a loop with what planning has decided about it, and the loops inside one."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jax.extend.core import JaxprEqn, jaxprs_in_params

from jaxfold._jaxpr.dependencies import dependents
from jaxfold._loop.additions import Addition, additions
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.spec import Loop, is_narrow_float


class Repeats(NamedTuple):
    """Each step of a sum with a key is taken so many `times`. The counters along `axis`, of extent 1, number those."""

    axis: int
    times: int


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Planned(Loop):
    """A flat loop that will no longer be differentiated. It has a `share` only if it folds whole blocks."""

    chunk: int | None = None  # Point `c` of the last grid axis walks positions `c * chunk` up to `(c + 1) * chunk`.
    ragged: bool = False  # The bounds of neighbouring points overlap little, so each should walk its own range.
    typical: int | None = None  # The steps that a point takes on average, if the bounds do not tell.
    in_place: bool = False  # The finals are the state's tables, already entered and updated where they lie.
    atomic: bool = False  # Several points may visit one keyed place at once.
    widened: bool = False  # Each step only adds to its place, whose local tables hold float32 as float64.
    in_runs: bool = False  # The threads of a task share each block of steps, and `combine` their states.
    repeats: Repeats | None = None

    @staticmethod
    def of(loop: Loop) -> Planned:
        if isinstance(loop, Planned):
            return loop
        return Planned(**{field.name: getattr(loop, field.name) for field in dataclasses.fields(loop)})

    @functools.cached_property
    def additions(self) -> list[list[Addition]] | None:
        """If its steps may be regrouped as sums. A narrow float is rounded at each step, which decides its value."""
        is_narrow = any(is_narrow_float(aval.dtype) for aval in self.state_avals)
        return None if is_narrow or not self.length else additions(self)

    @property
    def most_steps(self) -> int:
        """That one point takes."""
        return self.chunk or self.length

    @property
    def visits(self) -> int:
        """How often each step is taken."""
        return self.repeats.times if self.repeats else 1

    @property
    def expected_steps(self) -> int:
        """That one point takes, on average."""
        if self.typical:
            return self.typical
        if self.ragged and self.bounds:
            return -(-self.length // math.prod(self.grid[axis] for axis in self.axes_of(self.part("bounds"))))
        return self.most_steps

    @property
    def walkers(self) -> int:
        """The points that each go through the steps, where all the places of a key count as one."""
        return math.prod(extent for axis, extent in enumerate(self.grid) if axis not in self.keyed)

    def tasks(self, tile: Sequence[int]) -> int:
        return math.prod(-(-extent // size) for extent, size in zip(self.grid, tile, strict=True))

    def tile_points(self, tile: Sequence[int]) -> int:
        """How many a task holds at once. Places that are updated where they lie are not held."""
        return math.prod(size for axis, size in enumerate(tile) if not (self.in_place and axis in self.keyed))


def ordered_lengths(loop: Loop) -> frozenset[int]:
    """`Loop.recomputed` for a whole kernel."""
    inner = [eqn.params["loop"] for eqn in loop_equations(loop) if "loop" in eqn.params]
    return frozenset(length for each in (loop, *inner) for length in each.recomputed)


class Inner(NamedTuple):
    loop: Planned
    block: int


def inner_loops(loop: Planned, points: int, block: int, choose: Callable[[Planned, int], int]) -> dict[Loop, Inner]:
    """Each loop inside the functions of `loop`, in the order of `Config.inner_blocks`, as it is lowered.

    The tile of `loop` has so many `points`, and its `block` so many steps. `choose(inner, around)` gives the block of
    an inner loop whose steps are each taken at `around` points at once.
    """
    ordered, found = ordered_lengths(loop), dict[Loop, Inner]()

    def visit(loop: Planned, points: int, block: int) -> None:
        for given, in_block in _directly_inside(loop):
            if given not in found:
                # The blocks of a sum differ between kernels, so one that must round alike goes step by step.
                inner = Planned.of(given.without_combine() if given.length in ordered else given)
                around = points * (block if in_block else 1) * math.prod(inner.grid)
                found[given] = Inner(inner, max(1, min(choose(inner, max(around, 1)), inner.most_steps)))
                visit(inner, around, found[given].block)

    visit(loop, points, block)
    return found


def _directly_inside(loop: Planned) -> Iterator[tuple[Loop, bool]]:
    """Each with whether it runs for all the steps of a block at once."""
    of_blocks = ("lift", "share", "combine") * bool(loop.share)
    for name in ("enter", "bounds", "until", "guard", "key", *of_blocks, "step", "leave"):
        if name == "step" or getattr(loop, name):
            part = loop.part(name)
            serial = dependents(part.jaxpr, part.jaxpr.invars[len(part.uses) :] if name == "step" else [])
            is_blocked = name not in ("enter", "bounds", "leave") and not loop.key and not loop.until
            for eqn in part.jaxpr.eqns:
                yield from ((inner, is_blocked and not serial.reach(eqn.invars)) for inner in _loops_of(eqn))


def _loops_of(eqn: JaxprEqn) -> Iterator[Loop]:
    if "loop" in eqn.params:
        yield eqn.params["loop"]
    for body in jaxprs_in_params(eqn.params):
        yield from (loop for inner in body.eqns for loop in _loops_of(inner))
