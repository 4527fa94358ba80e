"""Whether fusing is worth it."""

from collections.abc import Sequence

from jaxfold._fuse.part import Fused
from jaxfold._fuse.traits import Traits

LEAST_SIZE = 2**15


def in_bytes(count: float) -> str:
    unit = next((n for n in (4, 3, 2, 1) if count >= 1000**n), 0)
    return f"{count / 1000**unit:.3g} {['bytes', 'kB', 'MB', 'GB', 'TB'][unit]}"


def objection(parts: Sequence[Fused], traits: Traits) -> str | None:
    return None
