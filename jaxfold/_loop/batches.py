"""`vmap` of a loop. As with `lax.scan`, the outputs that no batched operand reaches stay unbatched."""

import itertools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxfold._loop.dims import after_insert
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays


def batch_places(loop: Loop, batch_dims: Sequence[int | None]) -> list[int]:
    """The dimension at which each output gets the batch.

    It leads, unless a stacked output lies as a batched operand does. Then it goes where that has it, so that
    `vmap(scan, 1, 1)` transposes nothing.
    """
    pairs = zip(loop.operands, loop.per_operand(batch_dims))
    found = {(o.value.shape, o.dims): dim for o, dim in pairs if dim is not None and o.dims[-1] is not None}
    return [found.get((aval.shape, dims), 0) for aval, dims in zip(loop.out_avals, loop.out_dims)]


def with_batch_axis(loop: Loop, values: Arrays, batch_dims: Sequence[int | None], places: Sequence[int] = ()) -> Loop:
    """Adds a first grid axis, which is at `places` in the outputs, or else leads. The functions are not touched."""
    size = next(value.shape[dim] for value, dim in zip(values, batch_dims) if dim is not None)
    operands = tuple(
        operand.along((dim, *(operand.dims if dim is None else after_insert(operand.dims, dim))))
        for operand, dim in zip(loop.with_values(values).operands, loop.per_operand(batch_dims))
    )
    placed = tuple((at, *after_insert(dims, at)) for dims, at in zip(loop.out_dims, places or itertools.repeat(0)))
    return loop.replace(
        grid=(size, *loop.grid),
        operands=operands,
        keyed=tuple(axis + 1 for axis in loop.keyed),
        final_dims=placed[: loop.final_count],
        stacked_dims=placed[loop.final_count :],
    )


def batched_where_reached(
    run: Callable[[Sequence[bool], Arrays, bool], list[jax.Array]],
    varies: Sequence[bool],
    values: Arrays,
    dims: Sequence[int | None],
    places: Sequence[int] = (),
) -> tuple[list[jax.Array], list[int | None]]:
    """The result of a batching rule. `run(kept, values, is_batched)` gives some outputs, batched at `places`."""
    own, shared = iter(run(varies, values, True)), iter(list[jax.Array]())
    if not all(varies):
        # Only the state that these outputs do not need sees the zeros.
        alone = [
            value if dim is None else jnp.zeros(value.shape[:dim] + value.shape[dim + 1 :], value.dtype)
            for value, dim in zip(values, dims)
        ]
        shared = iter(run([not each for each in varies], alone, False))
    out_dims = [at if each else None for each, at in zip(varies, places or itertools.repeat(0))]
    return [next(own if each else shared) for each in varies], out_dims
