"""`vmap` of a loop. As with `lax.scan`, the outputs that no batched operand reaches stay unbatched."""

from collections.abc import Callable, Collection, Sequence

import jax
import jax.numpy as jnp
from jax.interpreters import partial_eval as pe

from jaxfold._loop.dims import after_insert
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop, Operand, Part


def with_batch_axis(loop: Loop, values: Sequence[jax.Array], batch_dims: Sequence[int | None]) -> Loop:
    """Adds a first grid axis, which leads in every output. The functions are not touched."""
    size = next(value.shape[dim] for value, dim in zip(values, batch_dims) if dim is not None)
    operands = tuple(
        Operand(value, (dim, *(dims if dim is None else after_insert(dims, dim))))
        for (value, dims), dim in zip(loop.with_values(values).operands, batch_dims, strict=True)
    )
    return loop.replace(
        grid=(size, *loop.grid),
        operands=operands,
        keyed=tuple(axis + 1 for axis in loop.keyed),
        final_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.final_dims or ()),
        stacked_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.stacked_dims or ()),
    )


def varying_outputs(loop: Loop, operands: Collection[int]) -> list[bool]:
    """Which outputs depend on these operands."""
    loop, count = without_printing(loop), len(loop.state_avals)
    skips = (part.uses for name, part in loop.functions() if name in ("bounds", "guard", "key"))
    if loop.effects:  # They would be repeated.
        return [True] * len(loop.out_dims)
    steps_vary = any(number in operands for uses in skips for number in uses)

    def of_state(part: Part) -> Callable[[Sequence[bool]], list[bool]]:
        results = range(len(part.jaxpr.outvars))
        reads = [pe.dce_jaxpr(part.jaxpr, [other == result for other in results])[1] for result in results]
        views = [number in operands for number in part.uses]
        return lambda state: [any(a and b for a, b in zip(read, [*views, *state])) for read in reads]

    step, state = of_state(loop.part("step")), [steps_vary or leaf for leaf in of_state(loop.part("enter"))([])]
    while (grown := [old or new for old, new in zip(state, step(state))]) != state:
        state = grown
    return of_state(loop.part("leave"))(state) + [steps_vary or output for output in step(state)[count:]]


def batched_where_reached(
    run: Callable[[Sequence[bool], Sequence[jax.Array], bool], list[jax.Array]],
    varies: Sequence[bool],
    values: Sequence[jax.Array],
    dims: Sequence[int | None],
) -> tuple[list[jax.Array], list[int | None]]:
    """The result of a batching rule. `run(kept, values, is_batched)` gives some outputs, with any batch leading."""
    own, shared = iter(run(varies, values, True)), iter(list[jax.Array]())
    if not all(varies):
        # Only the state that these outputs do not need sees the zeros.
        alone = [
            value if dim is None else jnp.zeros(value.shape[:dim] + value.shape[dim + 1 :], value.dtype)
            for value, dim in zip(values, dims)
        ]
        shared = iter(run([not each for each in varies], alone, False))
    return [next(own if each else shared) for each in varies], [0 if each else None for each in varies]
