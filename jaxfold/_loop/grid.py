"""Evaluating a function at every point of some axes of a loop, with plain JAX."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp

from jaxfold._loop.dims import COUNT, after_remove, index_dtype, leading, take
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Loop, Part
from jaxfold._types import Arrays, Shape


def over_axes(
    function: Callable[[Sequence[Operand]], Arrays],
    operands: Sequence[Operand],
    axes: Sequence[int],
    extents: Shape,
) -> list[jax.Array]:
    """Calls `function` on the operands indexed along `axes`. Those axes lead in the results, in that order."""
    if not axes:
        return list(function(operands))
    axis = axes[0]

    def at_index(index: jax.Array, values: Arrays) -> list[jax.Array]:
        indexed = []
        for value, operand in zip(values, operands):
            dims = operand.dims
            counted = take(value, (COUNT,), [index]) if dims[axis] == COUNT else value
            indexed.append(operand.holding(counted, after_remove((*dims[:axis], None, *dims[axis + 1 :]), dims[axis])))
        return over_axes(function, indexed, axes[1:], extents)

    in_axes = [None if operand.dims[axis] == COUNT else operand.dims[axis] for operand in operands]
    indices = jnp.arange(extents[axis], dtype=index_dtype(extents[axis]))
    return jax.vmap(at_index, (0, in_axes))(indices, [operand.array for operand in operands])


def tabulate(loop: Loop, part: Part, axes: Sequence[int] | None = None) -> list[Operand]:
    """The results of a stateless function of `loop` along `axes`, by default those that it varies along."""
    axes = loop.axes_of(part) if axes is None else axes
    results = over_axes(lambda at: part(Views(at)), loop.operands, axes, loop.extents)
    return [Operand(result, leading(axes, len(loop.extents))) for result in results]
