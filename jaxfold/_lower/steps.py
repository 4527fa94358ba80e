"""Takes the steps of one block."""

import dataclasses
import functools
from collections.abc import Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import FALSE, TRUE, both, eq, op, reduce_all
from jaxfold._ir.intervals import Interval, interval_of
from jaxfold._ir.nodes import Axis, Const, Expr, Kept, Load
from jaxfold._ir.rewrite import Rewrite, on_loads, rewriter
from jaxfold._jaxpr.atoms import variables
from jaxfold._loop.blocks import has_windows, is_costly, nested_steps
from jaxfold._lower import patches, seldom
from jaxfold._lower.builder import COSTLY
from jaxfold._lower.runs import take_in_runs
from jaxfold._lower.shares import take_at_once
from jaxfold._lower.tails import Tails
from jaxfold._lower.translate import chosen, zeros
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block
from jaxfold._schedule.features import has_rounded_dot

_LONG_BLOCK = 64  # So many cheap steps are worth the intervals that may rule them out.


def take_steps(block: Block, state: Sequence[Place], stacked: Sequence[Place]) -> None:
    """`stacked` are the outputs' parts for this block. Blocks and steps that are wholly skipped cost little."""
    builder, loop, live = block.site.builder, block.site.loop, block.live
    masks_stores = bool(stacked) and block.site.inside is not None
    # The windows of a tile may lie far apart, with nothing to do between them.
    is_sparse = not loop.ragged and has_windows(loop, range(len(loop.grid)))
    is_tested = not live.axes or masks_stores or is_sparse or is_costly(loop.part("step"))
    is_tested |= builder.limits.tensor_cores and has_rounded_dot(loop)
    is_foreseen = loop.guard and block.axis in live.axes and (is_tested or block.turns >= _LONG_BLOCK)
    all_live, may_be_live, _ = (
        interval_of(live) if is_foreseen else Interval(FALSE if loop.guard else block.every, TRUE)
    )
    if live is TRUE or not (is_tested or may_be_live is not TRUE):
        _take(block, state, stacked)
        return
    # Two copies of a step that holds loops would double the code with each level.
    has_whole_form = is_tested and (not live.axes or nested_steps(loop.part("step")) == 1)
    # Threads would pay for a short block's count at each of their points, so that block counts as partly masked.
    full = (block.count,) * (builder.limits.lanes > 1 and bool(live.axes) and not isinstance(block.count, Const))
    is_full = both(*(eq(count, block.turns) for count in full)) if has_whole_form else FALSE
    some, every = builder.uniform(may_be_live), builder.uniform(both(is_full, all_live))
    flags = [builder.allocate((), "bool", ()) for _ in range(2)] if some is not TRUE or every is not FALSE else []
    builder.assign(list(zip(flags, map(Value.of, (some, every)))))
    with builder.when(some):
        with builder.when(op("not", every), is_rare=every is not FALSE):
            some = builder.uniform(reduce_all("or", block.some.axes, block.some)) if is_tested else TRUE
            every = both(is_full, reduce_all("and", block.every.axes, block.every) if loop.guard else FALSE)
            every = builder.uniform(every)
            builder.assign(list(zip(flags, map(Value.of, (some, every)))))
            if live.axes:
                with builder.when(both(some, op("not", every)), is_rare=has_whole_form):
                    _take(block, state, stacked)
        if has_whole_form:
            site = block.site if builder.limits.prefetches else block.site.at(inside=None)
            with builder.when(builder.read(flags[1]).at() if flags else every, full=full):
                whole = dataclasses.replace(block, site=site, live=TRUE)
                _take(whole, state, [place.masked(None) for place in stacked])
    if stacked:
        with builder.when(op("not", builder.read(flags[0]).at() if flags else some), is_rare=True):
            builder.assign([(place, zeros(place)) for place in stacked])


def _take(block: Block, state: Sequence[Place], stacked: Sequence[Place]) -> None:
    site = block.site
    if site.runs > 1 and isinstance(block.axis, Axis):
        take_in_runs(block, state, stacked, _one_by_one)
        return
    staged = [site.staged(place) for place in stacked]
    if not state:
        with site.builder.within(active=block.live):
            results = site.call("step", [])
        site.builder.assign([(place, chosen(block.live, y, zeros(y))) for place, y in zip(staged, results)])
    elif site.loop.share and isinstance(block.axis, Axis):
        take_at_once(block, state)
    else:
        _one_by_one(block, site.loop.part("step").arguments(site.views("step")), state, staged)
    site.copy_out(stacked, staged)


def _one_by_one(block: Block, views: Sequence[Value], state: Sequence[Place], stacked: Sequence[Place]) -> None:
    """Computes what does not depend on the state for the whole block, and the rest step by step."""
    site, builder, step = block.site, block.site.builder, block.site.loop.part("step")
    with builder.within(active=block.live):
        ahead = site.translator.advance(step.jaxpr, dict(zip(step.jaxpr.invars, views)))
    waiting = [eqn for eqn in step.jaxpr.eqns if eqn.outvars and eqn.outvars[0] not in ahead]
    passed_on = step.jaxpr.outvars if builder.limits.lanes > 1 else ()
    for var in dict.fromkeys(variables([*(atom for eqn in waiting for atom in eqn.invars), *passed_on])):
        if var in ahead and block.axis in ahead[var].outer_axes:
            ahead[var] = _for_block(ahead[var], block)

    tails, by_points = Tails(block, state), seldom.goes_by_points(site)
    # A patch is known by its place, so that is made once.
    places = functools.cache(lambda now: [place.substituted(now) for place in state] if by_points else state)

    def stepped(now: Rewrite) -> tuple[list[Value], list[Value], Expr]:
        """The state, the step's results and whether it runs, where `now` moves the block's axis."""
        live, old = now(block.live), [builder.read(place) for place in places(now)]
        known = {var: value.map(tails.remembering(now)) for var, value in ahead.items()}
        with builder.within(active=live):
            return (
                old,
                site.translator.finish(step.jaxpr, known | dict(zip(step.jaxpr.invars[len(views) :], old))),
                live,
            )

    with builder.without(block.axis), seldom.turns(block, lambda now: seldom.changes(*stepped(now))) as now:
        old, results, live = stepped(now)
        serial = [leaf for leaf in range(len(state)) if by_points or not tails.defer(leaf, old[leaf], results[leaf])]
        writes = [(places(now)[leaf], chosen(live, results[leaf], old[leaf])) for leaf in serial]
        writes += [
            (place.substituted(now), chosen(live, y, zeros(y))) for place, y in zip(stacked, results[len(old) :])
        ]
        writes += tails.records(now)
        changes = TRUE if len(writes) > len(serial) else seldom.changes(old, results, live)
        with builder.when(changes, is_rare=True):
            patches.update(builder, writes)
    tails.catch_up()


def _for_block(value: Value, block: Block) -> Value:
    """What the steps need of a value that does not depend on the state, as far as that is better had all at once."""
    builder = block.site.builder

    def staged(load: Load) -> Expr:
        is_wanted = block.axis in load.axes and builder.stages(Value.of(load), in_step=True)
        return algebra.keep(load) if is_wanted else load

    def held(_: Expr, node: Expr) -> Expr:
        """A second copy can stay in registers, while the staged one follows global memory."""
        if isinstance(node, Kept) and isinstance(tile := node.definition, Load) and block.axis in tile.axes:
            return Kept(Kept(tile, tile.axes), node.children)
        return node

    if builder.limits.lanes > 1 and block.site.staging:  # A thread would wait for each gather in its turn.
        value = value.with_tile(on_loads(staged)(value.tile))
    if block.site.runs > 1:
        return value.with_tile(rewriter(after=held)(value.tile)) if block.unrolled else value
    # With no lanes to fill, the steps of the block fill them.
    is_in_lanes = builder.lane in value.outer_axes and not seldom.goes_by_points(block.site)
    return value if is_in_lanes else builder.kept(value, COSTLY // 2)
