"""Goes through the steps of a block, where most of them may leave the state as it is, as with a list of the best.

If no step would change the state as it is now, then none does, since each meets that same state. So many steps are
tested at once.
"""

import contextlib
from collections.abc import Callable, Iterator, Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, add, both, div, is_op, minimum, mul, sub
from jaxfold._ir.nodes import INDEX, Const, Expr
from jaxfold._ir.rewrite import Rewrite, substitution
from jaxfold._lower.site import Site
from jaxfold._lower.values import Value
from jaxfold._lower.walk import Block
from jaxfold._schedule.features import LONG_LIST, keeps_lists, may_keep_state, state_elements

_WORTH_A_TEST = 8  # A state of this many elements is left alone, not rewritten, by a step that changes nothing.
_GROUP = 8  # Steps that threads test together.

Test = Callable[[Rewrite], Expr]  # Whether a step changes the state, given what moves the block's axis to it.


def _is_seldom(site: Site) -> bool:
    loop = site.loop
    return not loop.stacked_dims and state_elements(loop) >= _WORTH_A_TEST and may_keep_state(loop)


def goes_by_points(site: Site) -> bool:
    """Whether vectors should update one point at a time. Some point of a tile changes at nearly every step."""
    loop, builder = site.loop, site.builder
    if builder.limits.lanes > 1 or loop.key or loop.until or loop.share or not _is_seldom(site):
        return False
    is_large = builder.lane is None or state_elements(loop) >= LONG_LIST
    return is_large and keeps_lists(loop) and all(len(axes) == len(site.axes) for axes in site.state_axes())


@contextlib.contextmanager
def turns(block: Block, changes: Test) -> Iterator[Rewrite]:
    """Opens the loops over the steps, and gives what moves an expression to the current one."""
    site, builder = block.site, block.site.builder
    at = lambda turn: substitution({block.axis: block.nth(turn)})
    if goes_by_points(site):
        with _by_points(block, changes) as now:
            yield now
    elif builder.limits.lanes > 1 and block.turns > _GROUP and site.runs == 1 and _is_seldom(site):
        with builder.repeat(div(add(block.count, _GROUP - 1), _GROUP), turns=block.turns / _GROUP) as group:
            first, is_even = mul(group, _GROUP), isinstance(block.count, Const) and block.count.value % _GROUP == 0
            count = Const(_GROUP, INDEX) if is_even else minimum(sub(block.count, first), _GROUP)
            member = algebra.new_axis(_GROUP, count)
            with builder.within([member]):
                test = changes(at(add(first, member)))
            with builder.when(test, is_rare=True), builder.repeat(count, turns=_GROUP) as turn:
                yield at(add(first, turn))
    else:
        with builder.repeat(block.count, turns=block.turns, unrolled=block.unrolled) as turn:
            yield at(turn)


@contextlib.contextmanager
def _by_points(block: Block, changes: Test) -> Iterator[Rewrite]:
    builder, point = block.site.builder, dict[Expr, Expr]()
    with builder.within([block.axis]):
        some = Value.of(algebra.keep(algebra.reduce("or", block.axis, changes(lambda expr: expr))))
    builder.settle([some])
    with contextlib.ExitStack() as scopes:
        for axis in block.site.axes:
            scopes.enter_context(builder.without(axis))
            point[axis] = scopes.enter_context(builder.repeat(axis.stop, axis.extent))
        with builder.when(substitution(point)(some.at()), is_rare=True), builder.repeat(block.count, block.turns) as n:
            yield substitution(point | {block.axis: block.nth(n)})


def changes(old: Sequence[Value], new: Sequence[Value], live: Expr) -> Expr:
    """A condition without which the step leaves a sizeable state as it is; true if there is none."""
    if sum(value.size for value in old) < _WORTH_A_TEST:
        return TRUE
    tests = set()
    for before, after in zip(old, new):
        tile = after.tile
        keeps = is_op(tile, "select") and tile.children[2] is before.at(after.own_axes)
        tests.add(tile.children[0] if keeps and not set(tile.children[0].axes) & set(after.own_axes) else TRUE)
    return both(live, tests.pop() if len(tests) == 1 else None)
