"""Says in words why a plan leaves most of a device idle."""

from collections.abc import Mapping

from jaxfold._schedule.features import work
from jaxfold._schedule.planned import Planned

_LITTLE_WORK = 2**16  # Elements.


def idleness(tasks: Mapping[Planned, int], workers: int, noun: str) -> str | None:
    """About the kernel that takes longest, given how many tasks each has."""
    loop = max(tasks, key=lambda loop: work(loop) / min(tasks[loop], workers), default=None)
    if loop is None or 2 * tasks[loop] > workers:
        return None
    return f"idle: it has work for only {tasks[loop]} of {workers} {noun}, because {_reason(loop, tasks[loop])}"


def _reason(loop: Planned, tasks: int) -> str:
    points = f"{loop.walkers} independent point{'s' * (loop.walkers != 1)}"
    if work(loop) < _LITTLE_WORK:
        return "there is too little work to share"
    if loop.key:
        return "its updates may hit any place and go in order; unique or sorted indices would free them"
    if loop.length > 1 and loop.state_avals and not loop.combine and loop.chunk is None:
        return f"it has {points} and its steps must run in order; vmap over more rows, or use a Reducer if you can"
    if loop.walkers > tasks:
        return f"its {points} fill only so many tiles; jaxfold.autotune tries smaller ones, and splitting the steps"
    return f"it has {points}, and one task does all the work of a point; vmap over more rows"
