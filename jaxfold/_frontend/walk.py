"""The arguments that all folds share: `xs`, `axis`, masks and bounds."""

import math
from collections.abc import Callable, Mapping

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._frontend.arguments import (
    Axes,
    as_arrays,
    boolean_array,
    broadcasts_to,
    index_array,
    resolve_axes,
    static_size,
    taking,
)
from jaxfold._frontend.draft import Draft, Reader, check_positions, tree_reader
from jaxfold._frontend.tracing import Traced, describe, type_of
from jaxfold._loop.dims import Dims, clamp, index_dtype
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Function
from jaxfold._types import Implementation, Shape, Tree


class Walk(Draft):
    """A loop over the elements of `xs`.

    `flags` holds `where` and `restart`. If one of them is given per row, the rows become the grid.
    With `counts`, a leaf that is known to hold the positions is never loaded, so a mask of it is known in advance.
    """

    def __init__(
        self,
        call_name: str,
        xs: Tree,
        axis: Axes,
        implementation: Implementation,
        flags: Mapping[str, object],
        *,
        allow_rows: bool = False,
        segments: int | None = None,
        length: int | None = None,
        counts: bool = False,
    ) -> None:
        leaves, structure = jax.tree.flatten(as_arrays("xs", xs))
        length = None if length is None else static_size("length", length)
        if leaves:
            self.axes = tuple(sorted(resolve_axes(axis, "xs", leaves)))
            positions = tuple(leaves[0].shape[number] for number in self.axes)
            if length not in (None, math.prod(positions)):
                raise ValueError(f"length={length} disagrees with xs, which has {math.prod(positions)} elements")
        elif length is None:
            raise ValueError(f"xs must hold at least one array, got {xs!r}; only fold and scan take a length instead")
        elif not isinstance(axis, int) or axis < 0:
            raise ValueError(f"axis={axis} cannot be resolved when xs holds no arrays; count axes from the front")
        else:
            self.axes, positions = (axis,), (length,)
            check_positions("length asks for", length, int)

        self.row_dims: tuple[int, ...] = ()
        self.rows: Shape = ()
        given = {name: flag for name, flag in flags.items() if flag is not None}
        arrays = {name: boolean_array(name, f) for name, f in given.items() if name != "where" or not callable(f)}
        for name, array in arrays.items():
            if array.shape != positions:
                self._find_rows(name, array.shape, positions, [leaf.shape for leaf in leaves], allow_rows)
        super().__init__(call_name, self.rows if segments is None else (segments,), positions, implementation)

        gone = self.axes + self.row_dims
        self.element_type = jax.tree.unflatten(
            structure,
            [type_of(leaf, [size for dim, size in enumerate(leaf.shape) if dim not in gone]) for leaf in leaves],
        )
        readers = [
            self.position(leaf.dtype)
            if counts and _holds_positions(own, positions)
            else self.add(leaf, grid=self.row_dims, walked=self.axes)
            for leaf, own in zip(leaves, jax.tree.leaves(xs))
        ]
        self.element = tree_reader(structure, readers)
        self.flags = {name: self._flag_reader(array) for name, array in arrays.items()}
        if callable(where := given.get("where")):
            test = predicate("where", where, "element", self.element_type)
            self.flags["where"] = lambda views: test(self.element(views))

    def _find_rows(self, name: str, shape: Shape, positions: Shape, shapes: list[Shape], allow_rows: bool) -> None:
        rank = min(map(len, shapes))
        leading = [leaf[:rank] for leaf in shapes]
        full = tuple(next((size for size in sizes if size != 1), 1) for sizes in zip(*leading))
        if not (allow_rows and len(shape) == rank and all(broadcasts_to(s, full) for s in (shape, *leading))):
            per_row = f", or have the rank of the lowest-rank leaf of xs {shapes} and broadcast to it" * allow_rows
            raise ValueError(
                f"{name} must have the shape of the folded axes, {positions}{per_row}; got {shape}. "
                "For a separate flag in each row, use jax.vmap"
            )
        self.row_dims = tuple(dim for dim in range(rank) if dim not in self.axes)
        self.rows = tuple(full[dim] for dim in self.row_dims)

    def _flag_reader(self, array: jax.Array) -> Reader:
        if array.shape == self.positions:
            return self.add(array, walked=range(array.ndim))
        return self.add(array, grid=self.row_dims, walked=self.axes)

    @property
    def guard(self) -> Function | None:
        where = self.flags.get("where")
        return None if where is None else lambda views: [where(views)]

    def bounds(self, start: object, stop: object) -> Function | None:
        if start is None and stop is None:
            return None
        readers = self._bound("start", start, 0), self._bound("stop", stop, self.loop.length)
        return lambda views: [read(views) for read in readers]

    def mask_outside(self, start: object, stop: object) -> None:
        """Makes bounds a part of `where`, for a loop that has results outside them too."""
        if start is None and stop is None:
            return
        # Under `axis_name`, positions go past the length of this device's piece.
        position, where = self.position(int), self.flags.get("where", lambda views: True)
        highest = np.iinfo(jax.dtypes.canonicalize_dtype(int)).max
        readers = self._bound("start", start, 0), self._bound("stop", stop, highest)

        def counts(views: Views) -> jax.Array:
            low, high = (clamp(read(views), highest) for read in readers)
            return (low <= position(views)) & (position(views) < high) & where(views)

        self.flags["where"] = counts

    def _bound(self, name: str, value: object, default: int) -> Reader:
        if value is None:
            return lambda views: jnp.asarray(default, index_dtype(default))
        array = index_array(name, value)
        if array.shape:
            raise ValueError(f"{name} must be a scalar, got shape {array.shape}. For bounds per row, use jax.vmap")
        return self.add(array)


def _holds_positions(leaf: object, positions: Shape) -> bool:
    is_candidate = isinstance(leaf, np.ndarray) and leaf.dtype in (np.int32, np.int64) and leaf.shape == positions
    return is_candidate and np.array_equal(np.asarray(leaf), np.arange(positions[0]))


def predicate(name: str, function: Callable[[Tree], object], parameter: str, argument: Tree) -> Traced:
    """A user's function that must return one boolean."""
    traced = Traced(name, taking(name, function, parameter), argument)
    result = traced.result
    if not isinstance(result, jax.ShapeDtypeStruct):
        raise TypeError(f"{name} must return one boolean scalar, got a {type(result).__name__}")
    if result.dtype != bool:
        raise TypeError(f"{name} must return a boolean scalar, got {describe(result)}")
    if result.shape:
        raise ValueError(f"{name} must return a scalar, got shape {result.shape}. For one in each row, use jax.vmap")
    return traced


def stacked_at(axis: int, row_dims: tuple[int, ...], name: str, outputs: Tree) -> tuple[Dims, ...]:
    """Dims that put the position at `axis` in each of the outputs, and the rows where they are in `xs`."""
    leaves = jax.tree.leaves(outputs)
    for leaf in leaves:
        if len(leaf.shape) + len(row_dims) < axis:
            raise ValueError(
                f"{name} gives {describe(leaf)} for each element, which has too few dimensions to stack at axis={axis}"
            )
    return ((*row_dims, axis),) * len(leaves)
