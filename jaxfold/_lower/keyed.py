"""The steps of a loop with a key, each of which updates one place of the state's tables."""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

from jax.extend.core import Var

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, ZERO, add, both, cast, clamped, le, lt, minimum, sub
from jaxfold._ir.nodes import INDEX, LIST, Axis, Buffer, Const, Expr, Index, axes_of, itemsize
from jaxfold._ir.rewrite import substitution
from jaxfold._jaxpr.atoms import variables
from jaxfold._loop.blocks import is_costly, step_operations
from jaxfold._loop.dims import Dims
from jaxfold._lower import elementwise, patches
from jaxfold._lower.builder import COSTLY
from jaxfold._lower.seldom import goes_by_points
from jaxfold._lower.site import Site
from jaxfold._lower.translate import chosen, zeros
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block, Run, blocks
from jaxfold._schedule.features import sums_outer_products
from jaxfold._schedule.planned import Repeats

# For each keyed axis that tasks share out, the first place that this one owns and how many it owns.
Owned = Mapping[int, tuple[Expr, int]]
Substitution = Callable[[Expr], Expr]


def visit_places(site: Site, outputs: Sequence[tuple[Place, Dims]], owned: Owned) -> None:
    """`outputs` are a table for each leaf of the state, and then the stacked outputs."""
    loop = site.loop
    is_run = bool(owned) and loop.sorted and len(loop.keyed) == 1
    with blocks(site, _own_run(site, *owned[loop.keyed[0]]) if is_run else None) as block:
        if loop.repeats:
            _repeat_block(block, outputs, owned, loop.repeats)
        elif site.builder.limits.lanes == 1 and isinstance(block.axis, Axis) and sums_outer_products(loop):
            _add_block(block, outputs[0], owned)
        else:
            _visit_block(block, outputs, owned, skips_many=loop.guard is not None or (bool(owned) and not is_run))


def local_tables(site: Site, leaves: Sequence[Value], owned: Owned) -> list[Place]:
    """Room for each leaf of the state, with any keyed axes leading. Only the places that this task owns exist."""
    loop, keyed = site.loop, axes_of(site.point[axis] for axis in site.loop.keyed)
    parts = [owned.get(axis, (ZERO, loop.grid[axis])) for axis in loop.keyed]
    origins, sizes = [origin for origin, _ in parts], [size for _, size in parts]
    free = [[axis for axis in axes if axis not in keyed] for axes in site.state_axes()]
    extents = [loop.grid[axis] for axis in loop.keyed]
    # The scalars of a place that is visited at random lie side by side, so that a visit takes one cache line.
    are_scattered = loop.keyed and not loop.sorted and not any(free)
    records: dict[str | int, list[int]] = {}
    for number, leaf in enumerate(leaves):
        records.setdefault(leaf.dtype if are_scattered and not leaf.shape else number, []).append(number)

    def locate(whole: Place, slot: Index, index: Index) -> list[tuple[Buffer, Index]]:
        return whole.locate((*map(sub, index, origins), *index[len(origins) :], *slot))

    tables = {}
    for numbers in records.values():
        leaf, record = leaves[numbers[0]], [len(numbers)] * (len(numbers) > 1)
        shape = (*sizes, *leaf.shape, *record)
        is_padded = not (are_scattered and leaf.size <= site.builder.limits.unroll)  # Those go element by element.
        whole = site.builder.allocate(shape, leaf.dtype, free[numbers[0]], is_padded, not goes_by_points(site))
        for slot, number in enumerate(numbers):
            within = (Const(slot, INDEX),) * len(record)
            tables[number] = Place((*extents, *leaf.shape), leaf.dtype, functools.partial(locate, whole, within))
    return [tables[number] for number in range(len(leaves))]


def _own_run(site: Site, origin: Expr, size: int) -> Run:
    """Where the steps of these places lie among sorted keys."""
    builder, loop = site.builder, site.loop
    places = loop.grid[loop.keyed[0]]
    edges, bits = [origin, minimum(add(origin, size), places)], loop.length.bit_length()
    before = [builder.allocate((), INDEX, ()) for _ in edges]
    builder.assign([(count, Value.of(ZERO)) for count in before])

    def advanced(count: Expr, stride: Expr, edge: Expr) -> Value:
        further = add(count, stride)
        (key,) = site.at(position=sub(minimum(further, loop.length), 1), staging=False).call("key")
        is_before = both(le(further, loop.length), lt(clamped(key.at(), places), edge))
        return Value.of(algebra.select(is_before, further, count))

    with builder.repeat(Const(bits, INDEX), turns=bits) as turn:
        stride = algebra.op("shr", 1 << bits - 1, turn)
        builder.assign([(n, advanced(builder.read(n).at(), stride, edge)) for n, edge in zip(before, edges)])
    start, stop = (builder.read(count).at() for count in before)
    return Run(start, stop, size / places)


def _visit_block(block: Block, outputs: Sequence[tuple[Place, Dims]], owned: Owned, skips_many: bool) -> None:
    site, given = block.site.at(staging=False), dict[int, Value]()
    if site.builder.limits.lanes > 1 and isinstance(block.axis, Axis) and not site.loop.in_place:
        # Threads that each walk a piece would otherwise wait for every load, and use little of each sector.
        views = block.site.views("key") | block.site.views("step")
        dims = [operand.dims for operand in site.loop.operands]
        given = {
            n: view
            for n, view in views.items()
            if dims[n][-1] is not None and not any(dims[n][axis] is not None for axis in site.loop.keyed)
        }
        site.builder.settle(list(given.values()))
        site = site.at(given=given)

    with site.builder.within(active=block.live):
        ahead = _ahead(block, site)

    def visit(now: Substitution, live: Expr) -> None:
        assert site.position is not None
        moved = {number: view.map(now) for number, view in given.items()}
        there = site.at(position=now(site.position), inside=site.inside and now(site.inside), given=moved)
        _visit(there, outputs, live, ahead.moved(now))

    _in_turn(block, both(block.live, _locate(site, block.live, owned, ahead)[1]), owned, skips_many, visit)


class _Ahead(NamedTuple):
    """What has been computed for a whole block: perhaps the keys, and some variables of the step."""

    keys: Sequence[Value] = ()
    known: Mapping[Var, Value] = {}

    def moved(self, now: Substitution) -> "_Ahead":
        return _Ahead([key.map(now) for key in self.keys], {var: value.map(now) for var, value in self.known.items()})


def _ahead(block: Block, site: Site) -> _Ahead:
    """Visits go one by one, so the costly scalars that need no table are computed before them, in vectors."""
    builder, loop, step = site.builder, site.loop, site.loop.part("step")
    if builder.limits.lanes > 1 or is_costly(step) or is_costly(loop.part("key")):
        return _Ahead()

    def is_worthwhile(value: Value) -> bool:
        return not value.shape and value.outer_axes == [block.axis] and builder.cost(value.tile) >= COSTLY

    def stored(value: Value) -> Value:
        place = builder.allocate((), value.dtype, [block.axis])
        builder.assign([(place, value)])
        return builder.read(place)

    views, is_free = site.views("step"), lambda n: all(loop.operands[n].dims[axis] is None for axis in loop.keyed)
    free = {var: views[number] for var, number in zip(step.jaxpr.invars, step.uses) if is_free(number)}
    values, keys = site.translator.advance(step.jaxpr, free), site.call("key")
    waiting = [atom for eqn in step.jaxpr.eqns if not all(var in values for var in eqn.outvars) for atom in eqn.invars]
    needed = {var: values[var] for var in variables([*waiting, *step.jaxpr.outvars]) if var in values}
    known = {var: stored(value) for var, value in needed.items() if is_worthwhile(value)}
    keys = [stored(key) if is_worthwhile(key) else key for key in keys] if any(map(is_worthwhile, keys)) else []
    return _Ahead(keys, known)


def _repeat_block(block: Block, outputs: Sequence[tuple[Place, Dims]], owned: Owned, repeats: Repeats) -> None:
    """For each repeat, computes the keys and the terms of the whole block in vectors, and then adds those in turn."""
    site, builder, lane = block.site, block.site.builder, block.site.builder.lane
    builder.lane = block.axis if lane is None and isinstance(block.axis, Axis) else lane

    with builder.repeat(Const(repeats.times, INDEX), turns=repeats.times) as repeat:
        repeated = site.at(point=(*site.point[: repeats.axis], repeat, *site.point[repeats.axis + 1 :]))
        with builder.within(active=block.live):
            values = [*repeated.call("key"), *repeated.call("step", list(map(zeros, site.loop.state_avals)))]
        # One statement stores them all, so that they share their work. What fills vectors by itself can wait.
        stored = {
            value: builder.allocate((), value.dtype, value.outer_axes)
            for value in values
            if not value.shape and block.axis in value.outer_axes and lane not in value.outer_axes
        }
        builder.assign([(place, value) for value, place in stored.items()])
        values = [builder.read(stored[value]) if value in stored else value for value in values]
        keys, terms = values[: len(site.loop.keyed)], values[len(site.loop.keyed) :]
        found, is_owned = _place_of(site, keys, owned)

        def visit(now: Substitution, live: Expr) -> None:
            tables = [site.at(point=tuple(map(now, found.point))).place(*output) for output in outputs]
            sums = [
                elementwise.combined("add", builder.read(table), term.map(now)) for table, term in zip(tables, terms)
            ]
            with builder.when(live):
                builder.assign([(table.masked(live if live.axes else None), new) for table, new in zip(tables, sums)])

        _in_turn(block, both(block.live, is_owned), owned, True, visit)
    builder.lane = lane


def _add_block(block: Block, output: tuple[Place, Dims], owned: Owned) -> None:
    """One store of mode "add" for all the steps, which a pass turns into a product for each run of equal keys."""
    site, builder = block.site, block.site.builder
    found, is_owned = _locate(site, block.live, owned, _Ahead())
    live = both(block.live, is_owned)
    with builder.within(active=live):
        (term,) = found.call("step", list(map(zeros, site.loop.state_avals)))
    builder.assign([(found.place(*output).masked(live), term)], mode="add", unroll=False)


def _in_turn(
    block: Block, live: Expr, owned: Owned, skips_many: bool, take: Callable[[Substitution, Expr], None]
) -> None:
    """Calls `take` for each step of the block, with what moves an expression there and whether the step is live."""
    site, builder = block.site, block.site.builder

    def visit(index: Expr, live: Expr) -> None:
        now = substitution({block.axis: index})
        with builder.without(block.axis):
            take(now, now(live))

    if not (skips_many and builder.limits.lists and live.axes == (block.axis,) and not site.loop.stacked_dims):
        with builder.repeat(block.count, turns=block.turns) as turn:
            visit(block.nth(turn), live)
        return
    # Listing the steps that run takes no branch, where skipping them one by one would be mispredicted.
    listed, found = builder.allocate((block.turns,), "int32", ()), builder.allocate((), INDEX, ())
    builder.assign([(found, Value.of(ZERO))])
    end = Place((), "int32", lambda _: listed.locate((builder.read(found).at(),)), live)
    builder.assign([(end, Value.of(block.axis))], mode=LIST)
    runs = dataclasses.replace(block, count=builder.read(found).at())
    fraction = math.prod(size / site.loop.grid[axis] for axis, (_, size) in owned.items())
    with builder.repeat(runs.count, turns=block.turns * fraction) as turn:
        visit(cast(builder.read(listed).at((runs.nth(turn),)), INDEX), TRUE)


def _locate(site: Site, live: Expr, owned: Owned, ahead: _Ahead) -> tuple[Site, Expr]:
    """The site of the place that the key names, and whether this task owns that."""
    with site.builder.within(active=live):
        return _place_of(site, ahead.keys or site.call("key"), owned)


def _place_of(site: Site, keys: Sequence[Value], owned: Owned) -> tuple[Site, Expr]:
    loop, point, hits = site.loop, list(site.point), []
    for axis, value in zip(loop.keyed, keys):
        # Without its sign, a key that lies before a range is far past it, which saves a comparison.
        places = loop.grid[axis]
        key = cast(value.at(), "uint32" if itemsize(value.dtype) <= 4 and places < 2**31 else "uint64")
        point[axis] = cast(minimum(key, places - 1), INDEX) if places > 1 else ZERO
        origin, size = owned.get(axis, (ZERO, places))
        hits.append(lt(sub(key, cast(origin, key.dtype)), cast(minimum(sub(places, origin), size), key.dtype)))
    return site.at(point=tuple(point)), both(*hits)


def _visit(site: Site, outputs: Sequence[tuple[Place, Dims]], live: Expr, ahead: _Ahead) -> None:
    builder, loop = site.builder, site.loop
    site = _locate(site, live, {}, ahead)[0]
    places, count = [site.place(*output) for output in outputs], len(loop.state_avals)
    tables, stacked = places[:count], places[count:]
    if not live.axes:
        if live is not TRUE and stacked:
            builder.assign([(place, zeros(place)) for place in stacked])
        with builder.when(live):
            _update(site, tables, stacked, None, ahead)
    else:
        with builder.within(active=live):
            _update(site, [table.masked(live) for table in tables], stacked, live, ahead)


def _update(site: Site, tables: Sequence[Place], stacked: Sequence[Place], live: Expr | None, ahead: _Ahead) -> None:
    builder, step = site.builder, site.loop.part("step")
    if site.loop.atomic:
        names = step_operations(site.loop) or []
        neutral = [Value.of(algebra.neutral(name, t.dtype), t.shape) for name, t in zip(names, tables, strict=True)]
        each_point = both(live, *(le(0, axis) for axis in site.axes))  # Points that agree in all else still count.
        for name, table, term in zip(names, tables, site.call("step", neutral)):
            builder.assign([(table.masked(each_point), term)], mode=name)
        return
    is_fresh = site.loop.covers or site.loop.widened
    old = list(map(zeros, site.loop.state_avals) if is_fresh else map(builder.read, tables))
    arguments = dict(zip(step.jaxpr.invars, step.arguments(site.views("step"), old)))
    results = site.translator.finish(step.jaxpr, arguments | dict(ahead.known))
    if site.loop.widened:
        results = [
            elementwise.combined("add", builder.read(table), term.astype(table.dtype))
            for table, term in zip(tables, results)
        ]
    shown = [(place, chosen(live, y, zeros(y))) for place, y in zip(stacked, results[len(tables) :])]
    patches.update(builder, [*zip(tables, results), *shown])
