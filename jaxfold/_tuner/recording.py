"""Runs a function once, and keeps the arrays that each of its calls got. Indices and bounds decide what is fast."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import jax
import numpy as np
from numpy.typing import NDArray

from jaxfold._loop.decompositions.randomness import without_keys
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.spec import Loop
from jaxfold._primitives.lowering import observer
from jaxfold._types import Shaped, Tree


@dataclasses.dataclass
class Recording:
    loop: Loop
    platform: str
    arrays: Sequence[NDArray[np.generic]] = ()  # Of its first run, with the words of keys.
    runs: int = 0

    def note(self, types: Sequence[Shaped], *arrays: jax.Array) -> None:
        if not self.runs:
            # The callback's thread may not share the caller's `enable_x64`.
            self.arrays = [np.array(array, kind.dtype) for array, kind in zip(arrays, types)]
        self.runs += 1


def record(fn: Callable[..., object], args: Sequence[Tree]) -> list[Recording]:
    """One for each distinct call that ran and could be a kernel."""
    recordings: dict[str, Recording] = {}

    def observe(loop: Loop, platform: str) -> None:
        recording = recordings.setdefault(fingerprint(loop.abstract), Recording(loop.abstract, platform))
        arrays = without_keys(recording.loop.per_array(loop.operand_values))
        jax.debug.callback(functools.partial(recording.note, list(map(jax.typeof, arrays))), *arrays)

    token = observer.set(observe)
    try:
        jax.block_until_ready(jax.jit(lambda *arrays: fn(*arrays))(*args))  # JAX has cached nothing for a new lambda.
        jax.effects_barrier()
    finally:
        observer.reset(token)
    return [recording for recording in recordings.values() if recording.runs]
