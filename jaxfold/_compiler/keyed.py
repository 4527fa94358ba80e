"""The steps of a loop with a key, each of which updates one place of the state's tables."""

from collections.abc import Mapping, Sequence

from jaxfold._compiler import algebra
from jaxfold._compiler.algebra import TRUE, ZERO, add, both, cast, clamped, in_range, le, sub, substitution
from jaxfold._compiler.ir import INDEX, Expr
from jaxfold._compiler.site import Site
from jaxfold._compiler.translate import chosen, zeros
from jaxfold._compiler.values import Place, Value
from jaxfold._compiler.walk import Block
from jaxfold._loop.blocks import step_operations
from jaxfold._loop.dims import Dims

# For each keyed axis, the first place that this task owns and how many it owns.
Owned = Mapping[int, tuple[Expr, int]]


def visit_places(block: Block, outputs: Sequence[tuple[Place, Dims]], owned: Owned) -> None:
    """`outputs` are a table for each leaf of the state, and then the stacked outputs."""
    site, builder = block.site.at(staging=False), block.site.builder
    live = both(block.live, _locate(site, block.live, owned)[1])

    def visit(index: Expr, live: Expr) -> None:
        now = substitution({block.axis: index})
        assert site.position is not None
        with builder.without(block.axis):
            _visit(site.at(position=now(site.position), inside=site.inside and now(site.inside)), outputs, now(live))

    skips_many = site.loop.guard or any(size < site.loop.grid[axis] for axis, (_, size) in owned.items())
    if not (skips_many and builder.limits.specialise and live.axes == (block.axis,) and not site.loop.stacked_dims):
        with builder.repeat(block.count, turns=block.turns) as turn:
            visit(block.nth(turn), live)
        return
    # Listing the steps that run takes no branch, where skipping them one by one would be mispredicted.
    listed, found = builder.allocate((), INDEX, [block.axis]), builder.allocate((), INDEX, ())
    flags = builder.allocate((), "bool", [block.axis])
    builder.assign([(found, Value.of(ZERO)), (flags, Value.of(live))])
    some = algebra.reduce("or", block.axis, builder.read(flags).at())
    with builder.when(some), builder.repeat(block.count, turns=block.turns) as turn:
        end, index = builder.read(found).at(), block.nth(turn)
        runs = builder.read(flags.substituted(substitution({block.axis: index}))).at()
        slot = listed.substituted(substitution({block.axis: end}))
        builder.assign([(slot, Value.of(index)), (found, Value.of(add(end, cast(runs, INDEX))))])
    with builder.repeat(builder.read(found).at(), turns=block.turns) as turn:
        visit(builder.read(listed.substituted(substitution({block.axis: turn}))).at(), TRUE)


def _locate(site: Site, live: Expr, owned: Owned) -> tuple[Site, Expr]:
    """The site of the place that the key names, and whether this task owns that."""
    loop, point, hits = site.loop, list(site.point), []
    with site.builder.within(active=live):
        keys = site.call("key")
    for axis, key in zip(loop.keyed, keys):
        point[axis] = clamped(key.at(), loop.grid[axis] - 1)
        hits.append(in_range(key.at(), loop.grid[axis]))
        if axis in owned and owned[axis][1] < loop.grid[axis]:
            hits.append(in_range(sub(point[axis], owned[axis][0]), owned[axis][1]))
    return site.at(point=tuple(point)), both(*hits)


def _visit(site: Site, outputs: Sequence[tuple[Place, Dims]], live: Expr) -> None:
    builder, loop = site.builder, site.loop
    site = _locate(site, live, {})[0]
    places, count = [site.place(*output) for output in outputs], len(loop.state_avals)
    tables, stacked = places[:count], places[count:]
    if not live.axes:
        if live is not TRUE and stacked:
            builder.assign([(place, zeros(place)) for place in stacked])
        with builder.when(live):
            _update(site, tables, stacked, None)
    else:
        with builder.within(active=live):
            _update(site, [table.masked(live) for table in tables], stacked, live)


def _update(site: Site, tables: Sequence[Place], stacked: Sequence[Place], live: Expr | None) -> None:
    builder = site.builder
    if site.loop.atomic:
        names = step_operations(site.loop) or []
        neutral = [Value.of(algebra.neutral(name, t.dtype), t.shape) for name, t in zip(names, tables, strict=True)]
        each_point = both(live, *(le(0, axis) for axis in site.axes))  # Points that agree in all else still count.
        for name, table, term in zip(names, tables, site.call("step", neutral)):
            builder.assign([(table.masked(each_point), term)], mode=name)
        return
    results = site.call("step", [zeros(table) if site.loop.covers else builder.read(table) for table in tables])
    shown = [(place, chosen(live, y, zeros(y))) for place, y in zip(stacked, results[len(tables) :])]
    builder.assign([*zip(tables, results), *shown])
