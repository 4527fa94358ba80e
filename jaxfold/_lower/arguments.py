"""A kernel's operands and outputs as buffers. Complex numbers and keys are pairs along a last dimension."""

from typing import Literal

from jaxfold._ir.algebra import part_dtypes
from jaxfold._ir.nodes import INDEX, Buffer, Const, Index
from jaxfold._lower.translate import dtype_name
from jaxfold._lower.values import Place
from jaxfold._types import Shaped


def buffer_for(array: Shaped, kind: Literal["input", "output"]) -> Buffer:
    dtypes = part_dtypes(dtype_name(array))
    return Buffer((*array.shape, *[2] * (len(dtypes) - 1)), dtypes[0], kind)


def place_in(buffer: Buffer, array: Shaped) -> Place:
    def locate(index: Index) -> list[tuple[Buffer, Index]]:
        if len(buffer.shape) == len(index):
            return [(buffer, index)]
        return [(buffer, (*index, Const(part, INDEX))) for part in range(2)]

    return Place(array.shape, dtype_name(array), locate)
