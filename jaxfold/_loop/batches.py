"""`vmap` of a loop. As with `lax.scan`, the outputs that no batched operand reaches stay unbatched."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxfold._loop.dims import after_insert
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays


def with_batch_axis(loop: Loop, values: Arrays, batch_dims: Sequence[int | None]) -> Loop:
    """Adds a first grid axis, which leads in every output. The functions are not touched."""
    size = next(value.shape[dim] for value, dim in zip(values, batch_dims) if dim is not None)
    operands = tuple(
        operand.along((dim, *(operand.dims if dim is None else after_insert(operand.dims, dim))))
        for operand, dim in zip(loop.with_values(values).operands, loop.per_operand(batch_dims))
    )
    return loop.replace(
        grid=(size, *loop.grid),
        operands=operands,
        keyed=tuple(axis + 1 for axis in loop.keyed),
        final_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.final_dims or ()),
        stacked_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.stacked_dims or ()),
    )


def batched_where_reached(
    run: Callable[[Sequence[bool], Arrays, bool], list[jax.Array]],
    varies: Sequence[bool],
    values: Arrays,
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
