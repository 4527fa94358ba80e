"""`reduce` and `segment_reduce`."""

from collections.abc import Callable, Hashable

import jax
from jax.typing import ArrayLike

from jaxfold._frontend.arguments import Axes, index_array, static_size, taking
from jaxfold._frontend.epilogue import bind_with_epilogue
from jaxfold._frontend.names import call_name
from jaxfold._frontend.reduction import Reduction
from jaxfold._frontend.shares import ignores_pivots
from jaxfold._frontend.tracing import Flattener, applied
from jaxfold._frontend.walk import Walk
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Implementation, Tree
from jaxfold._validation import check_flags, check_function


def reduce(
    reducer: Tree,
    xs: Tree,
    *,
    axis: Axes = 0,
    prologue: Callable[[Tree], Tree] | None = None,
    where: object = None,
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    epilogue: Callable[[Tree], Tree] | None = None,
    init: Tree = None,
    return_state: bool = False,
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> Tree:
    """Combines `lift(prologue(x))` over the elements of `xs` and returns `epilogue(finish(state))`.

    Args:
        reducer: A `Reducer`, or a pytree of them, which run in one pass and give that pytree of results.
        xs: A pytree of arrays. An element is `xs` with `axis` removed.
        axis: An axis, a tuple of axes (walked in row-major order), or None for all.
        prologue: A function of the element. What it computes is not stored, but for small arrays of wide dots.
        where: Which elements count: booleans shaped like the folded axes, or a function of the element. Without a
            prologue it may also have the rank of the lowest-rank leaf of `xs`, which masks each row separately.
        start: The first position that counts; a scalar, traced or not.
        stop: The position before which to stop. Neither bound wraps.
        epilogue: A function of the result, fused into the same kernel. It may close over anything.
        init: A state to start from in place of the identity.
        return_state: Whether to return `(result, final state)`, to resume from.
        axis_name: Inside `shard_map`, the mesh axis over which the folded axis is split.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    check_function("epilogue", epilogue, optional=True)
    check_flags(return_state=return_state)
    name = call_name("reduce", prologue, epilogue, reducer=reducer)
    # Under `axis_name`, positions go on from device to device.
    walk = Walk(name, xs, axis, implementation, {"where": where}, allow_rows=prologue is None, counts=axis_name is None)
    bounds = walk.bounds(start, stop)
    reduction = Reduction(reducer, walk, prologue, init)
    outputs = Flattener()

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        result = reduction.reducer.finish(state)
        final = reduction.reducer.unflatten(state) if return_state else None
        if epilogue is None or walk.rows:
            return outputs.flatten("finish", (result, final))
        return outputs.flatten("epilogue", (applied("epilogue", epilogue, result), final))

    loop = reduction.loop().replace(bounds=bounds, leave=leave, returns_state=bool(return_state))
    of_all = None
    # With a mask per row, a point of the loop holds one row of the result, but the epilogue takes all of it.
    if epilogue is not None and walk.rows:
        of_all = lambda pair: (taking("epilogue", epilogue, "result")(pair[0]), pair[1])
    result, state = _run(reduction, loop, axis_name, outputs, of_all)
    return (result, state) if return_state else result


def segment_reduce(
    reducer: Tree,
    xs: Tree,
    segment_ids: object,
    num_segments: int,
    *,
    prologue: Callable[[Tree], Tree] | None = None,
    where: object = None,
    epilogue: Callable[[Tree], Tree] | None = None,
    indices_are_sorted: bool = False,
    axis_name: Hashable | None = None,
    implementation: Implementation = None,
) -> Tree:
    """`reduce` over axis 0 for each id in `range(num_segments)`, stacked on axis 0.

    `segment_ids` holds one integer for each element; elements with other ids are dropped. `indices_are_sorted`
    promises that the ids never decrease. `epilogue` takes the stacked result, and is fused unless it mixes segments.
    The rest is as in `reduce`.
    """
    check_function("epilogue", epilogue, optional=True)
    check_flags(indices_are_sorted=indices_are_sorted)
    count = static_size("num_segments", num_segments)
    name = call_name("segment_reduce", prologue, epilogue, reducer=reducer)
    walk = Walk(name, xs, 0, implementation, {"where": where}, segments=count)
    ids = index_array("segment_ids", segment_ids)
    if ids.shape != walk.positions:
        raise ValueError(
            f"segment_ids must be 1-D with one id for each element of xs, shape {walk.positions}; got {ids.shape}"
        )
    segment = walk.add(ids, walked=[0])
    reduction = Reduction(reducer, walk, prologue)
    result = Flattener()
    loop = reduction.loop().replace(
        key=lambda views: [segment(views)],
        keyed=(0,),
        sorted=bool(indices_are_sorted),
        leave=lambda views, state: result.flatten("finish", reduction.reducer.finish(state)),
    )
    of_all = None if epilogue is None else taking("epilogue", epilogue, "result")
    return _run(reduction, loop, axis_name, result, of_all)


def _run(
    reduction: Reduction,
    loop: Loop,
    axis_name: Hashable | None,
    outputs: Flattener,
    epilogue: Callable[[Tree], Tree] | None,
) -> Tree:
    """Binds the loop and applies an epilogue that takes the outputs of all its points."""
    if loop.share and not loop.returns_state and (pivots := reduction.reducer.derived_pivots):
        loop = loop.traced()
        loop = loop.replace(returns_state=not ignores_pivots(loop, pivots))
    if epilogue is not None and axis_name is None:
        return bind_with_epilogue(loop, lambda results: epilogue(outputs.unflatten(results)))
    result = outputs.unflatten(reduction.bind(loop, axis_name))
    return result if epilogue is None else epilogue(result)
