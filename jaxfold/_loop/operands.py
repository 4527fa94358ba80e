"""The operands of a loop, and how its functions find their views.

    loop, table = loop.with_operand(Operand(array, dims))
    loop.replace(step=lambda views, state: [state[0] + views[table]])

A handle follows its operand through `bind`, and through rewrites that add, drop or index operands.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Iterator, Sequence
from typing import Protocol, TypeVar, cast, overload

import jax
from jax.core import ShapedArray

from jaxfold._loop.dims import Dims, view_shape
from jaxfold._types import Arrays, Shaped

T_co = TypeVar("T_co", covariant=True)


class Numbered(Protocol[T_co]):
    """A list, a dictionary or `Views`."""

    def __getitem__(self, number: int, /) -> T_co: ...


class Handle:
    """Names an operand, and holds no array."""


class ArrayId:
    """Operands that have the same one hold the same array, even once they hold only its type."""


@dataclasses.dataclass(frozen=True, eq=False)
class Operand:
    value: Shaped  # An array; only its type once the loop is a primitive's parameter.
    dims: Dims
    handle: Handle = dataclasses.field(default_factory=Handle, compare=False)
    array_id: ArrayId = dataclasses.field(default_factory=ArrayId, compare=False)

    @property
    def array(self) -> jax.Array:
        """`value`, in a loop that holds its arrays."""
        return cast(jax.Array, self.value)

    @property
    def view(self) -> ShapedArray:
        return ShapedArray(view_shape(self.value.shape, self.dims), self.value.dtype)

    def along(self, dims: Dims) -> Operand:
        """This operand, indexed in another way."""
        return Operand(self.value, dims, self.handle, self.array_id)

    def holding(self, value: Shaped, dims: Dims | None = None) -> Operand:
        """This operand, with another array."""
        return Operand(value, self.dims if dims is None else dims, self.handle)

    def also_along(self, dims: Dims) -> Operand:
        """Another operand with this array."""
        return Operand(self.value, dims, array_id=self.array_id)


class Views:
    """Each operand at one point and position: `views[handle]`, `views[handles]`, or by its number for a `Part`."""

    def __init__(self, operands: Sequence[Operand], arrays: Iterable[jax.Array] | None = None) -> None:
        """By default the operands are indexed already, and their arrays are the views."""
        self._operands = operands
        self._arrays = [operand.array for operand in operands] if arrays is None else list(arrays)
        self._numbers = {operand.handle: number for number, operand in enumerate(operands)}

    @overload
    def __getitem__(self, key: Handle | int, /) -> jax.Array: ...

    @overload
    def __getitem__(self, key: Sequence[Handle], /) -> list[jax.Array]: ...

    def __getitem__(self, key: Handle | int | Sequence[Handle], /) -> jax.Array | list[jax.Array]:
        if isinstance(key, int):
            return self._arrays[key]
        return self._arrays[self._numbers[key]] if isinstance(key, Handle) else [self[handle] for handle in key]

    def __iter__(self) -> Iterator[jax.Array]:
        return iter(self._arrays)

    def holding(self, arrays: Arrays) -> Views:
        """Other views of the same operands."""
        return Views(self._operands, arrays)
