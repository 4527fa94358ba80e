"""Arrays while a kernel is built: formulas of their index, and places in memory."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfold._ir.algebra import both, cast, constant, joined, new_axis, parts
from jaxfold._ir.nodes import Axis, Buffer, Expr, Index, Load, Store, Var
from jaxfold._ir.rewrite import substitution


class Patch(NamedTuple):
    """Windows of an array that are updated one after the other. The array's dimensions of size 1 are left out."""

    combine: str | None  # None overwrites.
    starts: Sequence[Value]  # For each dimension, where each window starts.
    windows: Value  # The first dimension numbers them.
    live: Value  # Whether each is applied.

    def only_if(self, mask: Expr | None) -> Patch:
        return self._replace(live=self.live.map(lambda live: both(live, mask)))


class Value:
    """An array that is not stored: `at(index)` is the expression of one element."""

    def __init__(self, shape: Sequence[int], dtype: str, formula: Callable[[Index], Expr]) -> None:
        self.shape, self.dtype, self._formula = tuple(shape), dtype, formula
        self._elements: dict[Index, Expr] = {}
        self.own_axes: Index = tuple(new_axis(extent) for extent in shape)
        # The same array without a staging copy, for readers that want only a part of it.
        self.direct = self
        # The array is also what this place holds now, once these patches are applied.
        self.origin: Place | None = None
        self.patches: tuple[Patch, ...] = ()

    @staticmethod
    def of(expr: Expr, shape: Sequence[int] = ()) -> Value:
        return Value(shape, expr.dtype, lambda index: expr)

    def at(self, index: Sequence[Expr] = ()) -> Expr:
        index = tuple(index)
        if index not in self._elements:
            self._elements[index] = self._formula(index) if self.size else constant(0, self.dtype)
        return self._elements[index]

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def tile(self) -> Expr:
        """The whole array as one expression over `own_axes`."""
        return self.at(self.own_axes)

    @property
    def outer_axes(self) -> list[Axis]:
        """The axes of enclosing tiles along which the array varies."""
        return [axis for axis in self.tile.axes if axis not in self.own_axes]

    def patching(self, base: Value, *patches: Patch) -> Value:
        """Notes that this array equals `base` with some more patches, but for dimensions of size 1."""
        if base.origin is not None:
            self.origin, self.patches = base.origin, (*base.patches, *patches)
        return self

    def with_tile(self, tile: Expr) -> Value:
        """The array whose elements are those of `tile`, an expression over `own_axes`."""
        return Value(self.shape, tile.dtype, lambda index: substitution(dict(zip(self.own_axes, index)))(tile))

    def astype(self, dtype: str) -> Value:
        return self if dtype == self.dtype else Value(self.shape, dtype, lambda index: cast(self.at(index), dtype))

    def map(self, function: Callable[[Expr], Expr]) -> Value:
        mapped = Value(self.shape, self.dtype, lambda index: function(self.at(index)))
        if self.direct is not self:
            mapped.direct = self.direct.map(function)
        return mapped


class Place:
    """An array in memory. `locate(index)` gives a buffer and an index into it for each real part of an element."""

    def __init__(
        self,
        shape: Sequence[int],
        dtype: str,
        locate: Callable[[Index], list[tuple[Buffer, Index]]],
        mask: Expr | None = None,
    ) -> None:
        self.shape, self.dtype, self.locate, self.mask = tuple(shape), dtype, locate, mask

    def read(self, version: Var | None = None) -> Value:
        def element(index: Index) -> Expr:
            return joined([Load(buffer, where, self.mask, version) for buffer, where in self.locate(index)])

        value = Value(self.shape, self.dtype, element)
        value.origin = self
        return value

    def stores(self, index: Index, value: Expr) -> list[Store]:
        return [Store(*spot, piece, self.mask) for spot, piece in zip(self.locate(index), parts(value), strict=True)]

    def masked(self, mask: Expr | None) -> Place:
        return Place(self.shape, self.dtype, self.locate, mask)

    def substituted(self, substitute: Callable[[Expr], Expr]) -> Place:
        def locate(index: Index) -> list[tuple[Buffer, Index]]:
            return [(buffer, tuple(substitute(i) for i in where)) for buffer, where in self.locate(index)]

        return Place(self.shape, self.dtype, locate, self.mask and substitute(self.mask))
