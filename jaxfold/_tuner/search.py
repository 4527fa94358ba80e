"""The search for one call: try each move from the best schedule so far, and start again from any that wins."""

import contextlib
import functools
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr
from numpy.typing import NDArray

from jaxfold._config.schedule import PLAIN_XLA, Schedule
from jaxfold._config.stored import Entry
from jaxfold._errors import UnsupportedError
from jaxfold._loop.decompositions.randomness import with_keys, without_keys
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.spec import Loop, wide
from jaxfold._pipeline.build import Lowered, lowered
from jaxfold._pipeline.decide import TARGETS, compiled, may_run_as_xla, operand_types, outputs, scheduled
from jaxfold._plan.planner import plan
from jaxfold._schedule.space import Unfit
from jaxfold._tuner.clock import Clock, OutOfTime, Timed
from jaxfold._tuner.moves import moves
from jaxfold._tuner.recording import Recording
from jaxfold._types import Arrays

_TRIAL_ROUNDS, _FINAL_ROUNDS = 3, 12
_LEAST_GAIN = 1.04  # In the median. A winner must also be ahead in `_LEAST_WINS` of the final's rounds.
_LEAST_WINS = 0.8
_HOPELESS = 3  # A candidate that is this many times slower in one run gets no other.
_HEADROOM = 10  # A run cannot be stopped, so a candidate starts only if there is time for so many of the best.
_PROBE_STEPS = 256
_RESIDUE_UNITS = 4  # In the last place of the largest result of the same type.


class Search:
    def __init__(self, recording: Recording, device: jax.Device, clock: Clock) -> None:
        self.loop, self.clock, self.runs, self.platform = recording.loop, clock, recording.runs, recording.platform
        self.target, self.arrays = TARGETS[recording.platform](device.client), jax.device_put(recording.arrays, device)
        self.device = device
        function = scheduled(self.loop, self.target, None, compiled).made
        self.default = self.best = Timed(self._executable(self.loop, function))
        with contextlib.suppress(OutOfTime):  # The first run was a cold one.
            clock.race([self.default], _TRIAL_ROUNDS)
        self.default_seconds = self.seconds = self.default.seconds
        self.winner: Schedule | None = None
        self._is_xla = function is None
        self._tried: set[Schedule] = set()
        self._candidates = self._from_default()

    @property
    def entry(self) -> Entry:
        call = self.loop.title, operand_types(self.loop), fingerprint(self.loop), self.target.device
        return Entry(*call, self.default_seconds, self.seconds, self.winner)

    def advance(self) -> bool:
        """Tries one more candidate, if there is one."""
        self.clock.require(_HEADROOM * self.seconds)
        schedule = next((each for each in self._candidates if each not in self._tried), None)
        if schedule is None:
            return False
        self._tried.add(schedule)
        if (candidate := self._compiled(schedule)) and self._is_promising(candidate) and self._agrees(candidate):
            self._final(schedule, candidate)
        return True

    def _from_default(self) -> Iterator[Schedule]:
        try:
            made = self._lowered(None)
        except UnsupportedError:  # The default was XLA for its speed, before a kernel was tried.
            return
        yield from [made.schedule] * self._is_xla
        yield from self._around(made)

    def _around(self, made: Lowered) -> Iterator[Schedule]:
        self._tried.add(made.schedule)
        yield from moves(made.plan.root, made.schedule, self.target)
        yield from [PLAIN_XLA] * (may_run_as_xla(self.loop) and not self._is_xla)

    def _lowered(self, schedule: Schedule | None) -> Lowered:
        return lowered(plan(self.loop, self.target, schedule), self.target)

    def _executable(self, loop: Loop, function: ClosedJaxpr | None) -> Callable[[], Arrays]:
        def run(*arrays: jax.Array) -> Arrays:
            return without_keys(outputs(loop.with_values(with_keys(arrays, loop.values)), function, [self.platform]))

        with jax.default_device(self.device):  # For a call without operands.
            return functools.partial(jax.jit(run).lower(*self.arrays).compile(), *self.arrays)

    def _compiled(self, schedule: Schedule) -> Timed | None:
        try:
            if schedule == PLAIN_XLA and self._xla_estimate() > _HOPELESS * self.seconds:
                return None
            executable = self._executable(self.loop, scheduled(self.loop, self.target, schedule, compiled).made)
            self.clock.require(_HEADROOM * self.seconds)
            return Timed(executable)
        except (Unfit, UnsupportedError):
            return None
        except jax.errors.JaxRuntimeError as error:
            if "RESOURCE_EXHAUSTED" not in str(error):
                raise
            return None

    def _xla_estimate(self) -> float:
        """XLA takes the steps one by one, which can last a thousand times longer. So a few of them go first."""
        steps = min(self.loop.length // _HEADROOM, _PROBE_STEPS)
        if not steps:
            return 0
        probe = Timed(self._executable(self.loop.replace(length=steps, bounds=None), None))
        return probe.sample() * self.loop.length / steps

    def _is_promising(self, candidate: Timed) -> bool:
        self.clock.require(candidate.seconds)
        if candidate.sample() > _HOPELESS * self.seconds:
            return False
        best, own = self.clock.race([self.best, candidate], _TRIAL_ROUNDS)
        return bool(np.median(best / own) > _LEAST_GAIN)

    def _agrees(self, candidate: Timed) -> bool:
        self.clock.require(candidate.seconds + self.default.seconds)
        return _are_close(candidate.function(), self.default.function())

    def _final(self, schedule: Schedule, candidate: Timed) -> None:
        """New rounds, since the trial's were chosen for being good."""
        runners = list(dict.fromkeys([self.default, self.best]))
        *rivals, own = self.clock.race([*runners, candidate], _FINAL_ROUNDS)
        if all(np.median(rival / own) > _LEAST_GAIN and np.mean(own < rival) >= _LEAST_WINS for rival in rivals):
            self.best, self.winner, self._candidates = candidate, schedule, iter(())
            if schedule != PLAIN_XLA:  # With every part spelled out, the winner outlives a change of the defaults.
                made = self._lowered(schedule)
                self.winner, self._candidates = made.schedule, self._around(made)
            self.default_seconds = float(np.median(rivals[0]))
            self.seconds = self.default_seconds / float(np.median(rivals[0] / own))


def _are_close(got: Arrays, wanted: Arrays) -> bool:
    """Two schedules share nothing of what rounding drops from a result, which a compensated sum returns as another."""

    def is_residue(first: jax.Array, second: jax.Array) -> bool:
        if not jnp.issubdtype(second.dtype, jnp.inexact):
            return False
        scale = max(_scale(other) for other in wanted if (other.shape, other.dtype) == (second.shape, second.dtype))
        most = _RESIDUE_UNITS * float(jnp.finfo(second.dtype).eps) * scale
        return all((np.abs(_widened(array)) <= most).all() for array in (first, second))

    return all(_is_close(*pair) or is_residue(*pair) for pair in zip(got, wanted))


def _is_close(got: jax.Array, wanted: jax.Array) -> bool:
    """Up to the regrouping of sums, beside the largest finite value."""
    if not jnp.issubdtype(wanted.dtype, jnp.inexact):
        return np.array_equal(got, wanted)
    epsilon = float(jnp.finfo(wanted.dtype).eps)
    tolerance = max(4 * epsilon, epsilon**0.5 / 4) * _scale(wanted)
    return np.allclose(_widened(got), _widened(wanted), 0, tolerance, equal_nan=True)


def _scale(array: jax.Array) -> float:
    sizes = np.abs(_widened(array))
    return float(sizes.max(where=np.isfinite(sizes), initial=0))


def _widened(array: jax.Array) -> NDArray[np.inexact]:
    return np.asarray(array, wide(array.dtype))
