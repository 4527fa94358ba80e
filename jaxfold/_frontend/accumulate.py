"""`accumulate`, the running form of `reduce`."""

from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfold._frontend.arguments import static_int, taking
from jaxfold._frontend.names import call_name
from jaxfold._frontend.reduction import Reduction
from jaxfold._frontend.tracing import Traced
from jaxfold._frontend.walk import Walk, stacked_at
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Implementation, Tree
from jaxfold._validation import check_flags, check_function


def accumulate(
    reducer: Tree,
    xs: Tree,
    *,
    axis: int = 0,
    prologue: Callable[[Tree], Tree] | None = None,
    where: object = None,
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    restart: object = None,
    reverse: bool = False,
    exclusive: bool = False,
    output: Callable[[Tree, Tree], Tree] | None = None,
    init: Tree = None,
    return_state: bool = False,
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> Tree:
    """Stacks the reducer's result after each element of `xs`, at `axis`.

    Args:
        reducer: A `Reducer`, or a pytree of them.
        xs: A pytree of arrays. An element is `xs` with `axis` removed.
        axis: The one axis to walk.
        prologue: A function of the element, applied before `lift`.
        where: Which elements count, as in `reduce`. A skipped element repeats the result so far.
        start: The elements before this position are skipped; a scalar, traced or not.
        stop: So are those from this position on. Neither bound wraps.
        restart: Booleans shaped like `where`. At each true one the state goes back to the identity, skipped or not.
        reverse: Whether to walk from the end. Results stay at their elements' positions.
        exclusive: Whether to stack the result before each element instead of after it.
        output: Stacks `output(result, x)` instead, with `x` as before the prologue, and zeros for a skipped element.
        init: A state to start from in place of the identity.
        return_state: Whether to return `(stacked results, final state)`, to resume from.
        axis_name: Inside `shard_map`, the mesh axis over which the folded axis is split.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    check_function("output", output, optional=True)
    check_flags(reverse=reverse, exclusive=exclusive, return_state=return_state)
    flags = {"where": where, "restart": restart}
    name, allow_rows = call_name("accumulate", prologue, output, reducer=reducer), prologue is None and output is None
    walk = Walk(name, xs, static_int("axis", axis), implementation, flags, allow_rows=allow_rows)
    walk.mask_outside(start, stop)
    reduction = Reduction(reducer, walk, prologue, init)
    running = _Running(reduction, output, bool(exclusive))
    count = len(jax.tree.leaves(reduction.reducer.state)) if return_state else 0
    loop = running.loop().replace(leave=lambda views, state: state[:count], reverse=bool(reverse))
    results = reduction.bind(loop, axis_name)
    stacked = jax.tree.unflatten(jax.tree.structure(running.show.result), results[count:])
    return (stacked, reduction.reducer.unflatten(results[:count])) if return_state else stacked


class _Running:
    """The functions of the loop.

    Skipped positions have outputs too, so the mask is part of the step. The loop's state is the reducer's, then one
    boolean for `where` and one for `restart`, where given: whether that flag was ever true. With those, a piece of
    the loop can be merged into what came before it.
    """

    def __init__(self, reduction: Reduction, output: Callable[[Tree, Tree], Tree] | None, exclusive: bool) -> None:
        self.reduction, self.reducer, self.walk = reduction, reduction.reducer, reduction.walk
        self.flags, self.exclusive = self.walk.flags, exclusive
        self.name = "finish" if output is None else "output"
        self.zero_when_skipped = output is not None

        def show(state: Arrays, element: Tree) -> Tree:
            result = self.reducer.finish(state)
            return result if output is None else taking("output", output, "result", "element")(result, element)

        self.show = Traced(self.name, show, self.reducer.types, self.walk.element_type)

    def loop(self) -> Loop:
        unset = [False] * len(self.flags)
        return self.walk.loop.replace(
            enter=lambda views: [*self.reduction.enter(views), *unset],
            identity=lambda views: [*self.reducer.identity(), *unset],
            step=self.step,
            combine=self.combine,
            stacked_dims=stacked_at(self.walk.axes[0], self.walk.row_dims, self.name, self.show.result),
        )

    def split(self, leaves: Arrays) -> tuple[list[jax.Array], dict[str, jax.Array]]:
        count = len(self.reducer.types)
        return list(leaves[:count]), dict(zip(self.flags, leaves[count:]))

    def step(self, views: Views, leaves: Arrays) -> list[jax.Array]:
        before, ever = self.split(leaves)
        now = {name: read(views) for name, read in self.flags.items()}
        if "restart" in now:
            before = _select(now["restart"], self.reducer.identity(), before)

        def show(state: Arrays) -> list[jax.Array]:
            return jax.tree.leaves(self.show(state, self.walk.element(views)))

        def visit() -> tuple[list[jax.Array], list[jax.Array]]:
            after = self.reduction.step(views, before)
            return after, show(before if self.exclusive else after)

        # `cond`, not a select, so that a skipped NaN reaches no gradient.
        if "where" not in now:
            after, shown = visit()
        elif self.zero_when_skipped:
            zeros = [jnp.zeros(leaf.shape, leaf.dtype) for leaf in jax.tree.leaves(self.show.result)]
            after, shown = lax.cond(now["where"], visit, lambda: (before, zeros))
        else:
            after = lax.cond(now["where"], lambda: self.reduction.step(views, before), lambda: before)
            shown = show(before if self.exclusive else after)
        return [*after, *(ever[name] | now[name] for name in self.flags), *shown]

    def combine(self, views: Views, first: Arrays, second: Arrays) -> list[jax.Array]:
        (earlier, ever_earlier), (later, ever_later) = self.split(first), self.split(second)
        if not self.flags:
            return self.reducer.combine(earlier, later)
        seen, restarted = ever_later.get("where", True), ever_later.get("restart", False)
        merged = lax.cond(
            seen & jnp.logical_not(restarted),
            lambda: self.reducer.combine(earlier, later),
            lambda: _select(restarted, later, earlier),
        )
        return [*merged, *(ever_earlier[name] | ever_later[name] for name in self.flags)]


def _select(condition: ArrayLike, chosen: Arrays, otherwise: Arrays) -> list[jax.Array]:
    return [lax.select(condition, a, b) for a, b in zip(chosen, otherwise)]
