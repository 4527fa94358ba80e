"""Which places of its operand a scatter addresses, and in what order."""

import functools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._frontend.arguments import (
    boolean_array,
    broadcasts_to,
    index_array,
    is_constant,
    resolve_axes,
    static_int,
)
from jaxfold._frontend.draft import Draft, Reader
from jaxfold._loop import meshless
from jaxfold._loop.dims import clamp, in_range, is_symbolic, view_shape
from jaxfold._loop.grouping import sorted_into_runs
from jaxfold._types import Arrays, Shape, Shaped

_FEW_PLACES = 64  # Going through this many costs less than comparing any positions.


class Places:
    def __init__(self, leaves: Arrays, indices: object, axis: int | Sequence[int], where: object) -> None:
        self._given = indices if isinstance(indices, tuple) else (indices,)
        if not self._given:
            raise ValueError("indices must be an int array or a tuple of them, got an empty tuple")
        self.indices = tuple(index_array("indices", index) for index in self._given)
        self.axes = _axes(axis, len(self.indices), leaves)
        self.grid = tuple(leaves[0].shape[number] for number in self.axes)
        shapes = [index.shape for index in self.indices]
        try:
            self.positions = jnp.broadcast_shapes(*shapes)
        except ValueError:
            raise ValueError(f"indices must broadcast together, got shapes {shapes}") from None
        self.where = None if where is None else boolean_array("where", where)
        if self.where is not None and not broadcasts_to(self.where.shape, self.positions):
            raise ValueError(
                f"where must broadcast to the positions of indices, {self.positions}; got shape {self.where.shape}"
            )
        # As in NumPy, the positions stand in for the indexed axes if those are adjacent, and lead otherwise.
        adjacent = max(self.axes) - min(self.axes) == len(self.axes) - 1
        self.first = min(self.axes) if adjacent else 0
        self.walked = range(self.first, self.first + len(self.positions))
        self.length, self.count = math.prod(self.positions), math.prod(self.grid)
        self.is_symbolic = is_symbolic(self.length) or is_symbolic(self.count)
        # Whether comparing all pairs of positions costs less than going through the places.
        self.are_few = not self.is_symbolic and self.length > 0 and self.count > max(_FEW_PLACES, self.length**2)

    def slice_shape(self, leaf: Shaped) -> Shape:
        return view_shape(leaf.shape, self.axes)

    def read_shape(self, leaf: Shaped, positions: Shape | None = None) -> Shape:
        """The shape that NumPy gives for reading these places of `leaf`."""
        rest = self.slice_shape(leaf)
        return rest[: self.first] + (self.positions if positions is None else positions) + rest[self.first :]

    def reader(self, draft: Draft, array: jax.Array) -> Reader:
        """Adds an array that broadcasts to the positions."""
        rank = len(self.positions)
        if 0 < array.ndim < rank:
            array = array.reshape((1,) * (rank - array.ndim) + array.shape)
        return draft.add(array, walked=range(array.ndim))

    def covers(self, promised: bool) -> bool:
        """Whether every place is certain to be hit. `promised` says that the indices are unique and in range."""
        if self.where is not None or self.is_symbolic or self.length < self.count:
            return False
        if not is_constant(self._given):
            return promised and self.length == self.count
        indices = np.broadcast_arrays(*map(np.asarray, self._given))
        valid = np.logical_and.reduce([(index >= 0) & (index < size) for index, size in zip(indices, self.grid)])
        hit = np.zeros(self.grid, bool)
        hit[tuple(index[valid].astype(np.intp) for index in indices)] = True
        return bool(hit.all())

    def _index(self, rank: int, indices: Arrays) -> tuple[jax.Array | slice, ...]:
        return tuple(dict(zip(self.axes, indices)).get(dim, slice(None)) for dim in range(rank))

    def _nearest(self) -> list[jax.Array]:
        return [
            jnp.broadcast_to(clamp(i, size - 1), self.positions).ravel() for i, size in zip(self.indices, self.grid)
        ]

    def gathered(self, leaf: jax.Array) -> jax.Array:
        """The slice nearest to each position's place, with the positions along one dimension."""
        return leaf[self._index(leaf.ndim, self._nearest())]

    def put(self, leaf: jax.Array, slices: jax.Array, leaders: jax.Array) -> jax.Array:
        """`leaf` with the `gathered` slices written back, each replaced by that of its place's leader if there is one.

        Dropping the others by an index out of range would fail `checkify`.
        """
        places, numbers = self._nearest(), jnp.arange(self.length)
        follows = _are_same(places) & (leaders.ravel() == numbers)
        sources = jnp.where(follows.any(1), follows.argmax(1), numbers)
        return leaf.at[self._index(leaf.ndim, places)].set(jnp.take(slices, sources, self.first, mode="clip"))

    def add(self, leaf: jax.Array, updates: jax.Array) -> jax.Array:
        """`leaf` with the updates added. A position that hits no place adds -0.0, which changes no float."""
        shape = self.read_shape(leaf)
        live = lax.broadcast_in_dim(self._live(), shape, self.walked)
        terms = jnp.where(live, updates.astype(leaf.dtype), -jnp.zeros((), leaf.dtype))
        nearest = [index.reshape(self.positions) for index in self._nearest()]
        return leaf.at[self._index(leaf.ndim, nearest)].add(terms)

    def _live(self) -> jax.Array:
        live = jnp.ones(self.positions, bool) if self.where is None else self.where
        for index, size in zip(self.indices, self.grid):
            live = live & in_range(index, size)
        return jnp.broadcast_to(live, self.positions)

    def leaders(self) -> jax.Array:
        """For each position, the first position that hits the same place, or -1 if it hits none."""
        live = self._live()
        keys = [jnp.where(live, clamp(index, size), -1).ravel() for index, size in zip(self.indices, self.grid)]
        if meshless.in_body() and self.are_few:  # A kernel cannot sort.
            return jnp.where(live, _are_same(keys).argmax(1).reshape(self.positions), -1)
        _, numbers, order, starts = sorted_into_runs(keys)
        leaders = order[lax.cummax(jnp.where(starts, numbers, 0))]
        return jnp.where(live, numbers.at[order].set(leaders, unique_indices=True).reshape(self.positions), -1)


def _are_same(indices: Arrays) -> jax.Array:
    """For each pair of positions, whether all their indices are equal."""
    return functools.reduce(jnp.logical_and, [index[:, None] == index for index in indices])


def _axes(axis: int | Sequence[int], count: int, leaves: Arrays) -> tuple[int, ...]:
    if isinstance(axis, tuple | list):
        if len(axis) != count:
            raise ValueError(f"axis={axis} must name one axis for each of the {count} arrays in indices")
        return resolve_axes(axis, "operand", leaves)
    (first,) = resolve_axes(static_int("axis", axis), "operand", leaves)
    if any(first + count > leaf.ndim for leaf in leaves):
        raise ValueError(
            f"indices address {count} axes from axis={axis}, but operand has shapes {[leaf.shape for leaf in leaves]}"
        )
    return resolve_axes(tuple(range(first, first + count)), "operand", leaves)
