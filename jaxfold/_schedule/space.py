"""The configs that a loop may have on a target. A stored one is checked against them, and the tuner moves in them."""

import dataclasses
import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from jaxfold._config.schedule import Config
from jaxfold._schedule.planned import Planned, inner_loops

_BLOCK_FACTOR = 4  # How much longer than the model's a block may be. That bounds the memory of a task.
_LONGEST_SUM = 256  # A block may be summed one term after the other, and a longer one would drift.


class Unfit(Exception):
    """A schedule does not suit the call or the target. The message says why."""


class Field(NamedTuple):
    """One choice in a `Config`: the field `name`, or entry `number` of it."""

    name: str
    number: int | None
    options: Sequence[int | str | None]

    def value(self, config: Config) -> int | str | None:
        whole = getattr(config, self.name)
        return whole if self.number is None else whole[self.number]

    def changed(self, config: Config, value: int | str | None) -> Config:
        if self.number is None:
            return dataclasses.replace(config, **{self.name: value})  # type: ignore[arg-type]
        entries = [value if number == self.number else old for number, old in enumerate(getattr(config, self.name))]
        return dataclasses.replace(config, **{self.name: tuple(entries)})  # type: ignore[arg-type]


@dataclasses.dataclass(frozen=True)
class Space:
    loop: Planned
    shortlist: Sequence[Config]  # The model's candidates. The target selects the default among their kernels.
    modelled: Callable[[tuple[int, ...], int | None], Config]  # What the model would add to a tile and a lane.
    tiles: Sequence[range]
    most_points: int  # In a tile, apart from its keyed axes.
    lanes: Sequence[int | None]
    stagings: Sequence[str]
    threads: Sequence[int] = (1,)
    registers: Sequence[int] = (0,)
    stages: Sequence[int] = (1,)

    def shape_fields(self) -> list[Field]:
        return [*(Field("tile", axis, sizes) for axis, sizes in enumerate(self.tiles)), Field("lane", None, self.lanes)]

    def other_fields(self, config: Config) -> list[Field]:
        """Their options depend on the tile and the lane of `config`."""
        usual = self.modelled(config.tile, config.lane)
        inner = inner_loops(self.loop, 1, 1, lambda inner, around: 1).values()
        blocks = [_blocks(each.loop, block) for each, block in zip(inner, usual.inner_blocks, strict=True)]
        return [
            Field("block", None, _blocks(self.loop, usual.block)),
            *(Field("inner_blocks", number, sizes) for number, sizes in enumerate(blocks)),
            Field("staging", None, self.stagings),
            Field("threads", None, self.threads),
            Field("registers", None, self.registers),
            Field("stages", None, self.stages),
        ]

    def fault(self, config: Config) -> str | None:
        """What keeps `config` out of this space."""
        if config in self.shortlist:
            return None
        if len(config.tile) != len(self.tiles) or len(config.inner_blocks) != len(self.shortlist[0].inner_blocks):
            return f"{config} is for a loop with other axes"
        if math.prod(n for axis, n in enumerate(config.tile) if axis not in self.loop.keyed) > self.most_points:
            return f"the tile {config.tile} has more than {self.most_points} points"
        return _outside(config, self.shape_fields()) or _outside(config, self.other_fields(config))

    def neighbours(self, config: Config) -> Iterator[Config]:
        """The valid configs one move away, the most promising first. Another tile gets the blocks that suit it."""

        def moves(fields: Sequence[Field]) -> Iterator[Config]:
            return (field.changed(config, value) for field in fields for value in _next_to(field, config))

        def refitted(moved: Config) -> Config:
            usual = self.modelled(moved.tile, moved.lane)
            return dataclasses.replace(moved, block=usual.block, inner_blocks=usual.inner_blocks)

        shapes = sorted(self.shape_fields(), key=lambda field: field.number != config.lane)
        blocks, *others = self.other_fields(config)
        found = [*map(refitted, moves(shapes[:1])), *moves([blocks]), *self.shortlist]
        found += [*map(refitted, moves(shapes[1:])), *moves(others)]
        return (other for other in dict.fromkeys(found) if other != config and not self.fault(other))


def at_most(count: float) -> int:
    """The nearest power of two below, or 1."""
    return 1 << max(int(count).bit_length() - 1, 0)


def at_least(count: float) -> int:
    return 1 << bits_for(math.ceil(count))


def bits_for(count: int) -> int:
    return max(count - 1, 0).bit_length()


def _blocks(loop: Planned, usual: int) -> range:
    longest = min(_BLOCK_FACTOR * usual, max(usual, _LONGEST_SUM)) if loop.combine else _BLOCK_FACTOR * usual
    return range(1, max(1, min(longest, loop.most_steps)) + 1)


def _outside(config: Config, fields: Sequence[Field]) -> str | None:
    wrong = next((field for field in fields if field.value(config) not in field.options), None)
    return wrong and f"{wrong.name}={getattr(config, wrong.name)!r} is not among the options for its loop"


def _next_to(field: Field, config: Config) -> Sequence[int | str | None]:
    value, options = field.value(config), field.options
    if isinstance(options, range) and isinstance(value, int):
        return [min(2 * value, options[-1]), max(-(-value // 2), options[0])]
    return options
