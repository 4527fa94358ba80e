"""`Tuning`: the schedules that won on a device, and which of them are in force."""

from __future__ import annotations

import contextlib
import functools
import os
import threading
from collections.abc import Iterable
from pathlib import Path

import jax

from jaxfold._config import stored
from jaxfold._config.stored import Entry

_entered = jax.make_user_context(None)  # Part of the key of JAX's caches.


class _Open(threading.local):
    def __init__(self) -> None:
        self.contexts: list[contextlib.ExitStack] = []


_open = _Open()


class Tuning:
    """The schedules that `jaxfold.autotune` chose. Print it to see the times.

    Calls that are traced or compiled inside `with tuning:` use them. `a | b` has the entries of both, and those of `b`
    where both have one for a call.
    """

    def __init__(self, entries: Iterable[Entry] = ()) -> None:
        self._entries = {(entry.device, entry.digest): entry for entry in entries}
        self._hash = hash(frozenset(self._entries.values()))

    def dumps(self) -> str:
        """JSON, which every later release of jaxfold can load."""
        return stored.encode(self._entries.values())

    @classmethod
    def loads(cls, text: str | bytes) -> Tuning:
        """The inverse of `dumps`. Raises `ValueError` if the text is damaged."""
        if not isinstance(text, str | bytes):
            raise TypeError(f"text must be a str or bytes, got {type(text).__name__}; read the file first")
        return cls(stored.decode(text))

    def __or__(self, other: Tuning) -> Tuning:
        return Tuning(entries_of(self) + entries_of(other)) if isinstance(other, Tuning) else NotImplemented

    def __enter__(self) -> Tuning:
        _open.contexts.append(stack := contextlib.ExitStack())
        stack.enter_context(_entered(merged(_entered.value, self)))
        return self

    def __exit__(self, *exception: object) -> None:
        _open.contexts.pop().close()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tuning) and self._entries == other._entries

    def __hash__(self) -> int:
        return self._hash

    def __reduce__(self) -> tuple[object, tuple[str]]:
        return Tuning.loads, (self.dumps(),)  # The hash of a string differs between processes.

    def __repr__(self) -> str:
        lines = [f"Tuning of {len(self._entries)} call{'s' * (len(self._entries) != 1)}"]
        for entry in entries_of(self):
            lines.append(f"{entry.call} of {entry.operands}, on {entry.device}")
            lines.append(f"  default {entry.default_seconds * 1e3:.3f} ms, winner {entry.seconds * 1e3:.3f} ms")
            gain = f"{entry.default_seconds / entry.seconds:.2f}x as fast: {entry.schedule}"
            lines.append(f"  {gain if entry.schedule else 'the default won'}")
        return "\n".join(lines)


Tuning.__module__ = "jaxfold"


def entries_of(tuning: Tuning | None) -> list[Entry]:
    return [] if tuning is None else list(tuning._entries.values())


def merged(first: Tuning | None, second: Tuning | None) -> Tuning | None:
    return first | second if first and second and first is not second else first or second


def entered() -> Tuning | None:
    """What the `with` statements around this point hold."""
    return _entered.value


def in_force(traced_under: Tuning | None) -> Tuning | None:
    """For a call that is being compiled. Its surroundings now count most, and JAXFOLD_TUNING least."""
    return merged(_from_file(os.environ.get("JAXFOLD_TUNING", "")), merged(traced_under, entered()))


@functools.cache
def _from_file(path: str) -> Tuning | None:
    try:
        return Tuning.loads(Path(path).expanduser().read_bytes()) if path else None
    except (OSError, ValueError) as error:
        raise ValueError(
            f"JAXFOLD_TUNING must name a file that holds Tuning.dumps(), or be unset, but {path!r} fails: {error}"
        ) from None
