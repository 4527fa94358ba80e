"""Walks the loop axis in blocks, and works out which steps of a block run."""

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import NamedTuple

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, ZERO, add, both, cast, clamped, div, le, lt, maximum, minimum, mul, sub
from jaxfold._ir.nodes import INDEX, Axis, Const, Expr, Load, nodes
from jaxfold._loop.dims import index_dtype
from jaxfold._lower.site import Site
from jaxfold._lower.values import Value

_COSTLY_MASK = 4  # Operations. A mask is read several times, so a dearer one is stored.


@dataclasses.dataclass(frozen=True)
class Block:
    site: Site  # Its position varies along `axis`.
    axis: Expr  # Runs through the block in the order of memory. A block of one step has the constant 0.
    count: Expr
    live: Expr
    some: Expr  # Whether a point takes any step of the block.
    every: Expr  # Whether it takes them all. Without a guard, whether all the points do.
    unrolled: bool = False  # Whether steps that go one by one are written out.

    def nth(self, turn: Expr, *, backward: bool = False) -> Expr:
        """The index along `axis` of the step that comes at this turn."""
        return sub(sub(self.count, 1), turn) if self.site.loop.reverse != backward else turn

    @property
    def turns(self) -> int:
        return self.axis.extent if isinstance(self.axis, Axis) else 1


class Run(NamedTuple):
    """The positions outside which a task has nothing to do."""

    start: Expr
    stop: Expr
    fraction: float  # The part of the loop axis to expect.


@dataclasses.dataclass(frozen=True)
class _Range:
    """Each point takes the steps at `origin + offset`, for offsets from `start` up to `stop`."""

    origin: Expr
    start: Expr
    stop: Expr
    room: Expr  # The offset at which the loop axis, or this point's chunk, ends.


def _range(site: Site) -> _Range:
    loop = site.loop
    stop: Expr = Const(loop.length, INDEX)
    origin, start, room = ZERO, ZERO, stop
    if loop.chunk is not None:
        origin, room = mul(site.point[-1], loop.chunk), Const(loop.chunk, INDEX)
        room = minimum(sub(stop, origin), room) if loop.length % loop.chunk else room
    if loop.bounds is None:
        return _Range(origin, start, room, room)
    start, stop = (clamped(bound.at(), loop.length) for bound in site.call("bounds"))
    if loop.chunk is not None:
        start, stop = maximum(sub(start, origin), 0), minimum(sub(stop, origin), room)
    if loop.ragged:
        origin = add(origin, start)
        origin, start, stop = (
            algebra.keep(origin) if origin.axes else site.builder.uniform(origin),
            ZERO,
            sub(stop, start),
        )
        room = stop
    return _Range(origin, start, stop, room)


def _gathers(expr: Expr, axis: Expr) -> bool:
    return any(isinstance(n, Load) and algebra.stride(n.buffer, n.index, axis) is None for n in nodes([expr]))


@contextlib.contextmanager
def blocks(site: Site, run: Run | None = None) -> Iterator[Block]:
    """Emits the loop over the blocks in which some point of the tile may take a step or has an output to write."""
    builder, loop, span = site.builder, site.loop, _range(site)
    longest = loop.most_steps
    first, last = (ZERO, span.room) if loop.stacked_dims else (span.start, span.stop)
    if first.axes or last.axes:
        some = lt(first, last)
        first = algebra.reduce_all("min", some.axes, algebra.select(some, first, longest)) if first.axes else first
        last = algebra.reduce_all("max", some.axes, algebra.select(some, last, 0)) if last.axes else last
    # Offsets fit a narrower type than addresses do, and more of them fit a vector.
    narrow = index_dtype(longest).name
    start, stop, room = (algebra.keep(cast(limit, narrow)) for limit in (span.start, span.stop, span.room))
    starts_late, stops_early = span.start is not first, span.stop is not last
    expected = loop.expected_steps * (run.fraction if run else 1)
    if run:
        first, last = maximum(first, sub(run.start, span.origin)), minimum(last, sub(run.stop, span.origin))
    first, last = builder.uniform(first), builder.uniform(last)
    steps = maximum(sub(last, first), 0)
    size = max(1, min(site.block, longest))

    with builder.repeat(div(add(steps, size - 1), size), turns=max(1.0, expected / size)) as turn:
        count: Expr = Const(size, INDEX)
        if size > 1 and not (isinstance(steps, Const) and steps.value % size == 0):
            count = minimum(sub(steps, mul(turn, size)), size)
        base = sub(sub(last, mul(turn, size)), count) if loop.reverse else add(first, mul(turn, size))
        axis = algebra.new_axis(size, count)
        offset = add(base, axis)
        compared = cast(offset, narrow)
        inside = lt(compared, room) if span.room.axes else None
        live = both(le(start, compared) if starts_late else None, lt(compared, stop) if stops_early else None)
        low, high = cast(base, narrow), cast(add(base, count), narrow)
        some = both(lt(start, high) if starts_late else None, lt(low, stop) if stops_early else None)
        some = both(some, lt(start, stop) if starts_late else None)
        latest, earliest = (algebra.keep(algebra.reduce_all(n, x.axes, x)) for n, x in (("max", start), ("min", stop)))
        every = both(le(latest, low) if starts_late else None, le(high, earliest) if stops_early else None)
        here = site.at(position=add(span.origin, offset), inside=inside)
        with builder.within([axis]):
            if loop.guard:
                with builder.within(active=live):
                    live = both(live, *(flag.at() for flag in here.call("guard")))
                if size > 1 and live is not TRUE:
                    live = builder.kept(Value.of(live), 0 if _gathers(live, axis) else _COSTLY_MASK).at()
                some, every = (algebra.reduce(name, axis, live) for name in ("or", "and"))
            yield Block(here, axis, count, live, some, every)
