"""The steps of a loop with an `until`. A tile takes them one at a time, for as long as any of its points goes on."""

from collections.abc import Sequence

from jaxfold._ir.algebra import TRUE, ZERO, add, both, cast, clamped, keep, le, lt, op, reduce_all, select, sub
from jaxfold._ir.nodes import INDEX, Const, Expr, axes_of
from jaxfold._loop.dims import index_dtype
from jaxfold._lower import patches
from jaxfold._lower.site import Site
from jaxfold._lower.translate import chosen
from jaxfold._lower.values import Place, Value


def walk_until(site: Site, state: Sequence[Place]) -> None:
    builder, loop = site.builder, site.loop
    start, stop = _turns(site)
    axes = axes_of(axis for own in site.state_axes() for axis in own)
    # Points whose results are discarded may hold anything, and must not keep the loop going.
    active = patches.active_along(builder, axes)
    turn, any_running = builder.allocate((), INDEX, ()), builder.allocate((), "bool", ())
    running = builder.allocate((), "bool", axes)

    def test() -> None:
        going = both(active, lt(cast(builder.read(turn).at(), stop.dtype), stop))
        with builder.within(active=going):
            (done,) = site.call("until", [builder.read(place) for place in state])
        builder.assign([(running, Value.of(both(going, op("not", done.at()))))])
        builder.assign([(any_running, Value.of(reduce_all("or", axes, builder.read(running).at())))])

    first = reduce_all("min", axes, select(lt(start, stop), start, loop.length)) if start.axes else start
    builder.assign([(turn, Value.of(cast(first, INDEX)))])
    test()
    with builder.repeat_while(any_running):
        now = builder.read(turn).at()
        here = site.at(position=sub(loop.length - 1, now) if loop.reverse else now)
        live = both(builder.read(running).at(), le(start, cast(now, start.dtype)) if start.axes else None)
        if loop.guard:
            with builder.within(active=live):
                live = builder.kept(Value.of(both(live, here.call("guard")[0].at()))).at()
        old = [builder.read(place) for place in state]
        with builder.when(live if loop.guard else TRUE), builder.within(active=live):
            new = here.call("step", old)
            patches.update(builder, [(place, chosen(live, *choices)) for place, *choices in zip(state, new, old)])
        builder.assign([(turn, Value.of(add(now, 1)))])
        test()


def _turns(site: Site) -> list[Expr]:
    """Each point's bounds, counted from the end at which the walk starts."""
    loop = site.loop
    whole: list[Expr] = [ZERO, Const(loop.length, INDEX)]
    bounds = [clamped(bound.at(), loop.length) for bound in site.call("bounds")] if loop.bounds else whole
    bounds = [sub(loop.length, bound) for bound in reversed(bounds)] if loop.reverse else bounds
    return [keep(cast(bound, index_dtype(loop.length).name)) for bound in bounds]
