"""Shares the time out among a function's calls, and shows the progress."""

import contextlib
import math
import numbers
from collections.abc import Callable, Iterator, Sequence

import jax

from jaxfold._config.tuning import Tuning
from jaxfold._tuner.clock import Clock, OutOfTime
from jaxfold._tuner.recording import Recording, record
from jaxfold._tuner.search import Search
from jaxfold._types import Tree
from jaxfold._validation import check_fn


def autotune(fn: Callable[..., object], *args: Tree, seconds: float = 60) -> Tuning:
    """Times schedules on this device for each jaxfold call in `fn(*args)`, and returns the winners.

    A candidate wins only if it gives the default's results up to rounding, and is clearly faster. Plain XLA is a
    candidate where `implementation` is None. Use the result in a `with` statement, or save it with `dumps`.

    Args:
        fn: A function that `jax.jit` could trace. It may hold gradients. It runs once.
        args: Typical arguments. Their values matter where they are indices, masks or bounds.
        seconds: The most time to take, apart from a compilation or a run that is under way.
    """
    from tqdm.auto import tqdm  # Slow to import, and needed nowhere else.

    _check(fn, args, seconds)
    clock, layout = Clock(seconds), "{desc}: {percentage:3.0f}%|{bar}| {elapsed}{postfix}"
    with jax.disable_jit(False), tqdm(desc="jaxfold.autotune", total=seconds, bar_format=layout) as bar:
        recordings = record(fn, args)
        with jax.set_mesh(None):  # A recorded call is one device's part.
            searches = list(_started(recordings, args, clock))
            for tried, _ in enumerate(_in_turn(searches, clock), start=1):
                gain = sum(s.runs * s.default_seconds for s in searches) / sum(s.runs * s.seconds for s in searches)
                bar.n = min(clock.elapsed, seconds)
                bar.set_postfix_str(f"{tried} schedules tried, {gain:.2f}x as fast")
        bar.n = seconds
    return Tuning(search.entry for search in searches)


def _started(recordings: Sequence[Recording], args: Sequence[Tree], clock: Clock) -> Iterator[Search]:
    with contextlib.suppress(OutOfTime):
        for recording in recordings:
            clock.require(0)
            yield Search(recording, _device(recording.platform, args), clock)


def _in_turn(searches: Sequence[Search], clock: Clock) -> Iterator[None]:
    """Yields after each candidate. Each call gets time in proportion to what it costs the function."""
    spent = dict.fromkeys(searches, 0.0)
    while spent:
        search, before = min(spent, key=lambda s: spent[s] / (s.runs * s.seconds)), clock.elapsed
        with contextlib.suppress(OutOfTime):  # A quicker call may still have time.
            if search.advance():
                spent[search] += clock.elapsed - before
                yield
                continue
        del spent[search]


def _check(fn: object, args: Sequence[Tree], seconds: object) -> None:
    check_fn(fn)
    if not isinstance(seconds, numbers.Real) or isinstance(seconds, bool):
        raise TypeError(f"seconds must be a number, such as 60, got {seconds!r}")
    if not 0 < float(seconds) < math.inf:
        raise ValueError(f"seconds must be positive and finite, such as 60, got {seconds!r}")
    for leaf in jax.tree.leaves(args):
        if isinstance(leaf, jax.core.Tracer | jax.ShapeDtypeStruct):
            raise TypeError(
                f"args must hold real arrays, as the calls are run, got a {type(leaf).__name__}; "
                "call autotune outside jit, vmap and grad, with typical data"
            )


def _device(platform: str, args: Sequence[Tree]) -> jax.Device:
    """That of the arguments, if they have one."""
    local = jax.local_devices(backend=platform)
    given = (device for leaf in jax.tree.leaves(args) if isinstance(leaf, jax.Array) for device in leaf.devices())
    return next((device for device in given if device in local), local[0])
