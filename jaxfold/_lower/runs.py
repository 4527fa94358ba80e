"""Shares the steps of a block among threads, in order, for any `combine`.

Each thread has a run of neighbouring steps. For a running sum of `1 2 | 3 4 | 5 6 | 7 8` that enters with 100:

    each run, from the identity              3      7     11     15
    a scan across the lanes, by doubling     3     10     21     36
    where each run starts                  100    103    110    121      and the state becomes 136
    each run again, for its outputs        101 103 | 106 110 | 115 121 | 128 136

With more runs than lanes, the totals of the warps are combined one after the other. The grouping is fixed.
"""

import dataclasses
from collections.abc import Callable, Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, ZERO, add, both, eq, le, lt, maximum, minimum, mul, new_axis, op, sub
from jaxfold._ir.nodes import INDEX, Axis, Const, Expr, axes_of
from jaxfold._ir.rewrite import substitution
from jaxfold._lower.translate import chosen
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block
from jaxfold._schedule.features import step_size
from jaxfold._schedule.space import at_least

_MOST_UNROLLED = 2048  # Operations in a run that is written out, and so can keep its elements in registers.

# Takes the steps of a block in order, given the views, the state and the stacked outputs.
Walk = Callable[[Block, Sequence[Value], Sequence[Place], Sequence[Place]], None]


def take_in_runs(block: Block, state: Sequence[Place], stacked: Sequence[Place], walk: Walk) -> None:
    runs, builder = _Runs(block, state), block.site.builder
    site = runs.block.site
    with builder.without(block.axis), builder.within([runs.warp, runs.lane, runs.block.axis]):
        views = site.loop.part("step").arguments(site.views("step"))
        builder.settle(views)

        def take(state: Sequence[Place], staged: Sequence[Place]) -> None:
            with builder.when(runs.is_full):
                results = list(map(runs.beside, staged))
                walk(runs.full, views, state, results)
                site.copy_out(staged, results)
            if runs.is_full is not TRUE:
                with builder.when(op("not", runs.is_full), is_rare=True):
                    walk(runs.block, views, state, staged)

        partial = runs.allocate(site.axes)
        runs.write(partial, [*site.at(position=None).call("identity"), *runs.ran])
        take(partial[: len(state)], [])
        with builder.without(runs.block.axis):
            runs.scan_lanes(partial)
            starts = runs.starts(partial)
        if stacked:
            places = [place.substituted(runs.moved).masked(site.inside) for place in stacked]
            staged = [site.staged(place) for place in places]
            take(starts, staged)
            site.copy_out(places, staged)


class _Runs:
    """A run's state has one more leaf if steps may be skipped: whether any ran. An empty one must not be combined."""

    def __init__(self, whole: Block, state: Sequence[Place]) -> None:
        site, self.builder, self.state = whole.site, whole.site.builder, state
        self.lanes = min(site.runs, self.builder.limits.lanes)
        self.warps, length = site.runs // self.lanes, at_least(whole.turns / site.runs)
        self.warp, self.lane, item = new_axis(self.warps), Axis(self.lanes, exchanges=True), new_axis(length)
        self.outer, self.reverse = site.axes, site.loop.reverse

        offset = add(mul(add(mul(self.warp, self.lanes), self.lane), length), item)
        exists = None if whole.count is Const(site.runs * length, INDEX) else lt(offset, whole.count)
        self.moved = substitution({whole.axis: offset})
        # The mask may be a stored tile, which ends with the block.
        live = substitution({whole.axis: minimum(offset, sub(whole.count, 1)) if exists else offset})(whole.live)
        inside = both(site.inside and self.moved(site.inside), exists)
        site = dataclasses.replace(site, axes=axes_of([*site.axes, self.warp, self.lane]))
        assert site.position is not None
        site = site.at(position=self.moved(site.position), inside=None if inside is TRUE else inside)
        count = minimum(whole.count, length)
        self.block = dataclasses.replace(whole, site=site, axis=item, count=count, live=both(live, exists))
        # Only the last block has steps that do not exist, so the others have a form without their masks.
        self.is_full = le(site.runs * length, whole.count) if site.runs * length == whole.turns else TRUE
        self.full = dataclasses.replace(
            self.block,
            count=Const(length, INDEX),
            live=self.block.live if self.is_full is TRUE else self.moved(whole.live),
            unrolled=length > 1 and length * step_size(site.loop) <= _MOST_UNROLLED,
        )
        if item in live.axes:
            ran = algebra.reduce("or", item, self.block.live)
        else:
            ran = substitution({item: ZERO})(self.block.live)
        self.ran = [] if ran is TRUE else [Value.of(ran)]

    def beside(self, place: Place) -> Place:
        """A copy of an output that can stay in registers, while the staged one follows global memory."""
        axes = [*self.block.site.axes, self.block.axis]
        return self.builder.allocate(place.shape, place.dtype, axes) if self.full.unrolled else place

    def allocate(self, axes: Sequence[Expr]) -> list[Place]:
        leaves = [self.builder.allocate(leaf.shape, leaf.dtype, axes) for leaf in self.state]
        return leaves + [self.builder.allocate((), "bool", axes) for _ in self.ran]

    def read(self, places: Sequence[Place], axis: Expr | None = None, index: Expr | None = None) -> list[Value]:
        there = substitution({axis: index} if axis and index else {})
        return [self.builder.read(place.substituted(there)) for place in places]

    def write(self, places: Sequence[Place], values: Sequence[Value]) -> None:
        self.builder.assign(list(zip(places, values, strict=True)))

    def scan_lanes(self, partial: Sequence[Place]) -> None:
        """Each lane gets the state of its own run and of the warp's earlier ones."""
        rounds = self.lanes.bit_length() - 1
        with self.builder.repeat(Const(rounds, INDEX), turns=rounds) as turn:
            earlier, exists = self._from_earlier_lane(partial, op("shl", 1, turn))
            own = self.read(partial)
            self.write(partial, [chosen(exists, *pair) for pair in zip(self._merged(earlier, own, exists), own)])

    def starts(self, partial: Sequence[Place]) -> list[Place]:
        """The state in which each run starts. It also brings the loop's state to the end of the block."""
        builder, totals = self.builder, self.allocate([*self.outer, self.warp])
        is_last = eq(self.lane, 0 if self.reverse else self.lanes - 1)
        self.write([place.masked(is_last) for place in totals], self.read(partial))
        is_scan = bool(self.block.site.loop.stacked_dims)
        starts = self.allocate(self.block.site.axes)[: len(self.state)] if is_scan else []
        self.write(starts, self.read(self.state[: len(starts)]))
        with builder.repeat(Const(self.warps, INDEX), turns=self.warps) as turn:
            warp = sub(self.warps - 1, turn) if self.reverse else turn
            self.write(self.state, self._merged(self.read(self.state), self.read(totals, self.warp, warp)))
            if self.warps > 1:
                is_later = lt(self.warp, warp) if self.reverse else lt(warp, self.warp)
                self.write([place.masked(is_later) for place in starts], self.read(self.state[: len(starts)]))
        if is_scan:
            (earlier, exists), own = self._from_earlier_lane(partial, Const(1, INDEX)), self.read(starts)
            self.write(starts, [chosen(exists, *pair) for pair in zip(self._merged(own, earlier, exists), own)])
        return starts

    def _from_earlier_lane(self, partial: Sequence[Place], distance: Expr) -> tuple[list[Value], Expr]:
        """The state of the lane that is so far before this one, and whether there is one."""
        if self.reverse:
            lane, exists = minimum(add(self.lane, distance), self.lanes - 1), lt(add(self.lane, distance), self.lanes)
        else:
            lane, exists = maximum(sub(self.lane, distance), 0), le(distance, self.lane)
        copy = self.allocate(self.block.site.axes)
        self.write(copy, self.read(partial, self.lane, lane))
        return self.read(copy), exists

    def _merged(self, first: Sequence[Value], second: Sequence[Value], wanted: Expr | None = None) -> list[Value]:
        """It has the last leaf only if `first` does."""
        count = len(self.state)
        ran = second[count].at() if self.ran else None
        with self.builder.within(active=both(wanted, ran)):
            merged = self.block.site.at(position=None).call("combine", first[:count], second[:count])
        flags = [Value.of(op("or", a.at(), b.at())) for a, b in zip(first[count:], second[count:])]
        return [*(chosen(ran, *pair) for pair in zip(merged, first)), *flags]
