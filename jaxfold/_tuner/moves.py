"""The schedules that differ from one in a single choice."""

import dataclasses
import itertools
from collections.abc import Iterable, Iterator, Sequence

from jaxfold._config.schedule import Config, Schedule
from jaxfold._plan.planner import Node
from jaxfold._schedule.features import work
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.target import Target

_NEGLIGIBLE = 1 / 64  # A part with less than this share of the work, such as a merge, is left as it is.


def moves(node: Node, schedule: Schedule, target: Target) -> Iterator[Schedule]:
    """`schedule` has every part of `node`. The parts take turns, so that a short search reaches them all."""

    def of_part(number: int) -> Iterator[Schedule]:
        part, own = node.parts[number], schedule.parts[number]
        others: Iterable[Schedule | Config]
        if isinstance(part, Node) and isinstance(own, Schedule):
            others = moves(part, own, target)
        else:
            assert isinstance(part, Planned) and isinstance(own, Config)
            others = target.space(part).neighbours(own)
        for other in others:
            yield dataclasses.replace(schedule, parts=(*schedule.parts[:number], other, *schedule.parts[number + 1 :]))

    weights = [sum(map(work, part.kernels if isinstance(part, Node) else [part])) for part in node.parts]
    heavy = [of_part(number) for number, weight in enumerate(weights) if weight >= _NEGLIGIBLE * sum(weights)]
    strategies = (Schedule(strategy) for strategy in dict.fromkeys(node.options()) if strategy != node.strategy)
    return _in_turn([*heavy, strategies])


def _in_turn(streams: Sequence[Iterator[Schedule]]) -> Iterator[Schedule]:
    return filter(None, itertools.chain.from_iterable(itertools.zip_longest(*streams)))
