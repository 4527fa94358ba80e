"""Runs a function once, and keeps the arrays that each of its calls got. Indices and bounds decide what is fast."""

import dataclasses
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxfold._loop.decompositions.randomness import without_keys
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.spec import Loop
from jaxfold._primitives.lowering import observer
from jaxfold._types import Arrays, Tree


@dataclasses.dataclass
class Recording:
    loop: Loop
    platform: str
    first_run: Arrays = ()
    runs: int = 0

    def note(self, *arrays: jax.Array) -> None:
        """Must not read the arrays: their copies may wait for a thread of XLA's, and callbacks may hold all those."""
        self.first_run = self.first_run or arrays
        self.runs += 1

    @property
    def arrays(self) -> list[NDArray[np.generic]]:
        """With the words of keys. The callback's thread may not have shared the caller's `enable_x64`."""
        types = jax.eval_shape(without_keys, self.loop.values)
        return [np.array(array, kind.dtype) for array, kind in zip(self.first_run, types)]


def record(fn: Callable[..., object], args: Sequence[Tree]) -> list[Recording]:
    """One for each distinct call that ran and could be a kernel."""
    recordings: dict[str, Recording] = {}

    def observe(loop: Loop, platform: str) -> None:
        recording = recordings.setdefault(fingerprint(loop.abstract), Recording(loop.abstract, platform))
        arrays = without_keys(recording.loop.per_array(loop.operand_values))
        jax.debug.callback(recording.note, *arrays)

    token = observer.set(observe)
    try:
        jax.block_until_ready(jax.jit(lambda *arrays: fn(*arrays))(*args))  # JAX has cached nothing for a new lambda.
        jax.effects_barrier()
    finally:
        observer.reset(token)
    return [recording for recording in recordings.values() if recording.runs]
