"""Takes the steps of one block."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import (
    FALSE,
    TRUE,
    add,
    both,
    div,
    eq,
    is_op,
    minimum,
    mul,
    op,
    reduce_all,
    sub,
)
from jaxfold._ir.intervals import Interval, interval_of
from jaxfold._ir.nodes import INDEX, Axis, Const, Expr, Kept, Load
from jaxfold._ir.rewrite import Rewrite, on_loads, rewriter, substitution
from jaxfold._jaxpr.atoms import variables
from jaxfold._loop.blocks import has_windows, is_costly, nested_steps
from jaxfold._lower import patches
from jaxfold._lower.builder import COSTLY
from jaxfold._lower.runs import take_in_runs
from jaxfold._lower.shares import take_at_once
from jaxfold._lower.tails import Tails
from jaxfold._lower.translate import chosen, zeros
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block
from jaxfold._schedule.features import has_rounded_dot, may_keep_state, state_elements

_WORTH_A_TEST = 8  # A state of this many elements is left alone, not rewritten, by a step that changes nothing.
_GROUP = 8  # Steps that are tested together.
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

    tails = Tails(block, state)

    def stepped(now: Rewrite) -> tuple[list[Value], list[Value], Expr]:
        """The state, the step's results and whether it runs, where `now` moves the block's axis."""
        live, old = now(block.live), [builder.read(place) for place in state]
        known = {var: value.map(tails.remembering(now)) for var, value in ahead.items()}
        with builder.within(active=live):
            return (
                old,
                site.translator.finish(step.jaxpr, known | dict(zip(step.jaxpr.invars[len(views) :], old))),
                live,
            )

    with builder.without(block.axis), _turns(block, lambda now: _changes(*stepped(now))) as turn:
        now = substitution({block.axis: block.nth(turn)})
        old, results, live = stepped(now)
        serial = [leaf for leaf in range(len(state)) if not tails.defer(leaf, old[leaf], results[leaf])]
        writes = [(state[leaf], chosen(live, results[leaf], old[leaf])) for leaf in serial]
        writes += [
            (place.substituted(now), chosen(live, y, zeros(y))) for place, y in zip(stacked, results[len(old) :])
        ]
        writes += tails.records(now)
        changes = TRUE if len(writes) > len(serial) else _changes(old, results, live)
        with builder.when(changes, is_rare=True):
            patches.update(builder, writes)
    tails.catch_up()


@contextlib.contextmanager
def _turns(block: Block, changes: Callable[[Rewrite], Expr]) -> Iterator[Expr]:
    """Where steps seldom change the state, threads vote once for a group of them.

    If none would change the state as it is now, then none does, since each meets that same state.
    """
    builder, loop = block.site.builder, block.site.loop
    is_grouped = builder.limits.lanes > 1 and block.turns > _GROUP and block.site.runs == 1 and not loop.stacked_dims
    if not is_grouped or state_elements(loop) < _WORTH_A_TEST or not may_keep_state(loop):
        with builder.repeat(block.count, turns=block.turns, unrolled=block.unrolled) as turn:
            yield turn
        return
    with builder.repeat(div(add(block.count, _GROUP - 1), _GROUP), turns=block.turns / _GROUP) as group:
        first, is_even = mul(group, _GROUP), isinstance(block.count, Const) and block.count.value % _GROUP == 0
        count = Const(_GROUP, INDEX) if is_even else minimum(sub(block.count, first), _GROUP)
        member = algebra.new_axis(_GROUP, count)
        with builder.within([member]):
            test = changes(substitution({block.axis: block.nth(add(first, member))}))
        with builder.when(test, is_rare=True), builder.repeat(count, turns=_GROUP) as turn:
            yield add(first, turn)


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
    return value if builder.lane in value.outer_axes else builder.kept(value, COSTLY // 2)


def _changes(old: Sequence[Value], new: Sequence[Value], live: Expr) -> Expr:
    """A condition without which the step leaves a sizeable state as it is; true if there is none."""
    if sum(value.size for value in old) < _WORTH_A_TEST:
        return TRUE
    tests = set()
    for before, after in zip(old, new):
        tile = after.tile
        keeps = is_op(tile, "select") and tile.children[2] is before.at(after.own_axes)
        tests.add(tile.children[0] if keeps and not set(tile.children[0].axes) & set(after.own_axes) else TRUE)
    return both(live, tests.pop() if len(tests) == 1 else None)
