"""Times compiled functions against each other, until a deadline."""

import math
import time
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxfold._types import Arrays

_SHORTEST_SAMPLE = 2e-3  # Seconds. A quicker function is called several times, which also hides a GPU's latency.


class OutOfTime(Exception):
    pass


class Timed:
    """A function that has run once."""

    def __init__(self, function: Callable[[], Arrays]) -> None:
        self.function, self.seconds = function, _SHORTEST_SAMPLE
        self.sample()

    def sample(self) -> float:
        repeats, start = math.ceil(_SHORTEST_SAMPLE / self.seconds), time.perf_counter()
        for _ in range(repeats - 1):
            self.function()
        jax.block_until_ready(self.function())
        self.seconds = (time.perf_counter() - start) / repeats
        return self.seconds


class Clock:
    def __init__(self, seconds: float) -> None:
        self._start, self._seconds = time.perf_counter(), seconds

    @property
    def elapsed(self) -> float:
        return time.perf_counter() - self._start

    def require(self, seconds: float) -> None:
        """Raises `OutOfTime` unless so much is left."""
        if self.elapsed + seconds > self._seconds:
            raise OutOfTime

    def race(self, runners: Sequence[Timed], rounds: int) -> NDArray[np.float64]:
        """The seconds of each runner in each round. The order alternates, since each leaves its mark on the next."""
        times = np.zeros((len(runners), rounds))
        for turn in range(rounds):
            for number in range(len(runners))[:: -1 if turn % 2 else 1]:
                self.require(max(runners[number].seconds, _SHORTEST_SAMPLE))
                times[number, turn] = runners[number].sample()
        return times
