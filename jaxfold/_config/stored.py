"""The file format of tunings, which docs/tuning.md describes. Every version that was released must stay readable.

Decoding checks only the form. Whether a schedule fits its call is checked each time that it is used.
"""

import dataclasses
import json
import reprlib
from collections.abc import Iterable
from typing import NamedTuple, TypeVar

from jaxfold._config.schedule import Config, Schedule, Strategy

FORMAT = "jaxfold-tuning"
VERSION = 1
_DEEPEST = 32  # No plan comes near it.

T = TypeVar("T")


class Entry(NamedTuple):
    """One call on one kind of device."""

    call: str
    operands: str
    digest: str  # Of all that the call computes.
    device: str
    default_seconds: float
    seconds: float
    schedule: Schedule | None  # None if the default won.


def encode(entries: Iterable[Entry]) -> str:
    rows = [entry._asdict() | {"schedule": entry.schedule and _encoded(entry.schedule)} for entry in entries]
    return json.dumps({"format": FORMAT, "version": VERSION, "entries": rows}, indent=1) + "\n"


def _encoded(part: Schedule | Config) -> dict[str, object]:
    if isinstance(part, Config):
        return dataclasses.asdict(part)
    return {"strategy": part.strategy.name, "piece": part.strategy.piece, "parts": list(map(_encoded, part.parts))}


def decode(text: str | bytes) -> list[Entry]:
    try:
        document = json.loads(text)
        if _field(document, "format", str) != FORMAT:
            raise ValueError(f'"format" must be "{FORMAT}"')
        if (version := _field(document, "version", int)) == VERSION:
            return list(map(_entry, _field(document, "entries", list)))
    except (ValueError, RecursionError) as error:
        raise ValueError(f"the tuning is damaged ({error}); save it again with Tuning.dumps, or tune again") from None
    raise ValueError(f"the tuning has version {version}, and this jaxfold reads {VERSION}; upgrade it, or tune again")


def _value(row: object, name: str) -> object:
    if not isinstance(row, dict) or name not in row:
        raise ValueError(f'expected an object with "{name}", got {reprlib.repr(row)}')
    return row[name]


def _typed(value: object, name: str, kind: type[T]) -> T:
    if not isinstance(value, kind) or isinstance(value, bool):
        raise ValueError(f'"{name}" must hold {kind.__name__}, got {reprlib.repr(value)}')
    if isinstance(value, str) and not value.isprintable():
        raise ValueError(f'"{name}" must be printable, got {reprlib.repr(value)}')
    return value


def _field(row: object, name: str, kind: type[T]) -> T:
    return _typed(_value(row, name), name, kind)


def _optional(row: object, name: str) -> int | None:
    return None if _value(row, name) is None else _field(row, name, int)


def _sizes(row: object, name: str) -> tuple[int, ...]:
    return tuple(_typed(size, name, int) for size in _field(row, name, list))


def _seconds(row: object, name: str) -> float:
    seconds = _value(row, name)
    if not isinstance(seconds, int | float) or not 0 < seconds < 2**64:
        raise ValueError(f'"{name}" must be a positive number, got {reprlib.repr(seconds)}')
    return float(seconds)


def _entry(row: object) -> Entry:
    call, operands, digest, device = (_field(row, name, str) for name in ("call", "operands", "digest", "device"))
    schedule = None if _value(row, "schedule") is None else _schedule(_value(row, "schedule"))
    return Entry(call, operands, digest, device, _seconds(row, "default_seconds"), _seconds(row, "seconds"), schedule)


def _schedule(row: object, depth: int = 0) -> Schedule:
    if depth > _DEEPEST:
        raise ValueError(f"a schedule nests more than {_DEEPEST} deep")
    parts = [_typed(part, "parts", dict) for part in _field(row, "parts", list)]
    return Schedule(
        Strategy(_field(row, "strategy", str), _optional(row, "piece")),
        tuple(_schedule(part, depth + 1) if "strategy" in part else _config(part) for part in parts),
    )


def _config(row: object) -> Config:
    return Config(
        tile=_sizes(row, "tile"),
        lane=_optional(row, "lane"),
        block=_field(row, "block", int),
        inner_blocks=_sizes(row, "inner_blocks"),
        staging=_field(row, "staging", str),
        threads=_field(row, "threads", int),
        registers=_field(row, "registers", int),
        stages=_field(row, "stages", int),
    )
