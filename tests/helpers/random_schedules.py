"""Gives every call a random valid schedule, by the route that a tuning's takes."""

import contextlib
import math
import random
import unittest.mock

import jaxfold as jf
from jaxfold._config.stored import Entry
from jaxfold._pipeline import decide
from jaxfold._plan.planner import plan

DEEPEST = 4  # After so many random strategies the rest are defaults, so that splitting ends.


class _Shuffled:
    def __init__(self, target, rng):
        self.target, self.rng, self.draws = target, rng, 0

    def strategies(self, loop):
        options, self.draws = list(dict.fromkeys(self.target.strategies(loop))), self.draws + 1
        name = self.rng.choice(sorted({option.name for option in options}))
        yield self.rng.choice([each for each in options if each.name == name]) if self.draws <= DEEPEST else options[0]


def _option(options, rng):
    """Sizes are even on a log scale, and half of them are powers of two."""
    if not isinstance(options, range):
        return rng.choice(options)
    size = 2 ** rng.uniform(math.log2(options[0]), math.log2(options[-1]) + 1)
    return min(max(int(size) if rng.random() < 0.5 else 1 << int(math.log2(size)), options[0]), options[-1])


def config(space, rng):
    drawn = rng.choice(space.shortlist)
    for field in rng.sample(space.shape_fields(), len(space.shape_fields())):
        moved = field.changed(drawn, _option(field.options, rng))
        drawn = drawn if "points" in (space.fault(moved) or "") else moved
    for field in space.other_fields(drawn):
        drawn = field.changed(drawn, _option(field.options, rng))
    return space.shortlist[0] if "points" in (space.fault(drawn) or "") else drawn


def schedule(loop, target, rng):
    root = plan(loop, _Shuffled(target, rng)).root
    drawn = root.schedule({kernel: config(target.space(kernel), rng) for kernel in root.kernels})
    plan(loop, target, drawn)  # It raises if the schedule is not valid.
    return drawn


@contextlib.contextmanager
def drawn(seed):
    """The default takes over only from a schedule that turns out to lack memory, or to round a sum in another way."""
    rng, scheduled = random.Random(seed), decide.scheduled

    def noted(loop, target, schedule, make):
        print("schedule:", schedule or "the default")
        return scheduled(loop, target, schedule, make)

    looked_up = lambda namesakes, loop, target: (schedule(loop, target, rng), "")
    apart = jf.Tuning([Entry("", "", str(seed), "", 1, 1, None)])  # Gives each seed its own part of JAX's caches.
    with apart, unittest.mock.patch.multiple(decide, _looked_up=looked_up, scheduled=noted):
        yield
