"""Collects the operands of a loop whose positions run, in row-major order, through a shape."""

import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxfold._frontend.arguments import check_implementation
from jaxfold._loop.dims import index_dtype, is_symbolic, take
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Loop
from jaxfold._types import Implementation, Shape, Tree

Reader = Callable[[Views], Tree]  # Picks one of the user's arguments out of all the views.


class Draft:
    def __init__(self, name: str, grid: Shape, positions: Shape, implementation: Implementation) -> None:
        check_implementation(implementation)
        self.positions = positions
        self.loop = Loop(grid=grid, length=math.prod(positions), operands=(), implementation=implementation, name=name)

    def add(self, array: jax.Array, *, grid: Sequence[int] = (), walked: Sequence[int] = ()) -> Reader:
        """Adds an array whose dimensions `grid` follow the grid and `walked` the positions.

        Any of them may have size 1 instead; nothing is broadcast in memory.
        """
        sizes = array.shape
        extents = dict(zip(grid, self.loop.grid)) | dict(zip(walked, self.positions))
        kept = [dim for dim in range(array.ndim) if extents.get(dim, sizes[dim]) == sizes[dim]]
        varying = [dim for dim in walked if dim in kept]
        loop_dim = walked[0] if walked and len(varying) == len(walked) else None
        if loop_dim is not None:
            order = sorted(range(array.ndim), key=lambda dim: loop_dim if dim in walked else dim)
            array = array if order == sorted(order) else lax.transpose(array, order)
            kept = [dim for dim in kept if dim not in walked[1:]]
        shape = tuple(self.loop.length if dim == loop_dim else sizes[dim] for dim in kept)
        followed = [*grid, *[None] * (len(self.loop.grid) - len(grid)), loop_dim]
        dims = tuple(kept.index(dim) if dim in kept else None for dim in followed)
        read = self._append(Operand(array if shape == array.shape else array.reshape(shape), dims))
        if loop_dim is not None or not varying:
            return read
        in_view = [dim for dim in kept if dim not in grid]
        return self._indexed(read, tuple(in_view.index(dim) if dim in varying else None for dim in walked))

    def _indexed(self, read: Reader, dims: tuple[int | None, ...]) -> Reader:
        """Reads a view that has only some of the dimensions of the positions, at the current position."""
        position = self.position(index_dtype(self.loop.length))

        def read_at_position(views: Views) -> jax.Array:
            view, rest, coordinates = read(views), position(views), list[jax.Array]()
            if self.loop.length == 0:
                return jnp.zeros([size for dim, size in enumerate(view.shape) if dim not in dims], view.dtype)
            for size in (jnp.asarray(size, rest.dtype) for size in reversed(self.positions)):
                coordinates.insert(0, lax.rem(rest, size))
                rest = lax.div(rest, size)
            return take(view, dims, coordinates)

        return read_at_position

    def position(self, dtype: DTypeLike) -> Reader:
        check_positions("the axis of xs has", self.loop.length, dtype)
        return self._append(self.loop.counter(len(self.loop.grid), jax.dtypes.canonicalize_dtype(dtype)))

    def _append(self, operand: Operand) -> Reader:
        self.loop, handle = self.loop.with_operand(operand)
        return lambda views: views[handle]


def check_positions(subject: str, length: int, dtype: DTypeLike) -> None:
    dtype = jax.dtypes.canonicalize_dtype(dtype)
    if not is_symbolic(length) and length > np.iinfo(dtype).max:
        raise ValueError(
            f"{subject} {length} elements, more positions than {dtype} holds; "
            "enable jax_enable_x64, or fold it in pieces"
        )


def tree_reader(structure: PyTreeDef, readers: Sequence[Reader]) -> Reader:
    return lambda views: jax.tree.unflatten(structure, [read(views) for read in readers])
