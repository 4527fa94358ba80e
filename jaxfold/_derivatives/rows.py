"""Rows that the steps go through and the epilogue reads again, as in a softmax or a layer norm.

Such a row is two operands, each of which would get an array of cotangents, for XLA to add. One loop can do all three.
"""

import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp

from jaxfold._derivatives.calculus import Terms, pick, replaced
from jaxfold._derivatives.cotangents import lacking, operand_cotangents
from jaxfold._derivatives.sums import derived, indexed
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.blocks import nested_steps
from jaxfold._loop.dims import COUNT, mapped
from jaxfold._loop.inline import equations
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Function, Loop
from jaxfold._types import Arrays

# The number of an operand that is read whole, and that of the same array walked.
Row = tuple[int, int]


def rows_of(loop: Loop, moving: Sequence[int]) -> tuple[Row, ...]:
    """The rows among the moving operands, if the steps are so plain that a function may take them all at once."""
    pairs = [
        (whole, walked)
        for whole, walked in itertools.permutations(moving, 2)
        if loop.operands[whole].array_id is loop.operands[walked].array_id and mapped(loop.operands[walked].dims[-1:])
    ]
    if not pairs or not loop.share or loop.guard or loop.bounds or loop.key:
        return ()
    lift = loop.part("lift")
    largest = max((aval_of(var).size for eqn in equations(lift.jaxpr) for var in eqn.outvars), default=1)
    rows: list[Row] = []
    for whole, walked in pairs:
        dims, element = loop.operands[walked].dims, loop.operands[walked].view
        is_row = loop.operands[whole].dims == (*dims[:-1], None) and not lacking(loop, dims)
        is_plain = whole not in lift.uses and largest <= element.size and nested_steps(lift) == 1
        if is_row and is_plain and not any({whole, walked} & set(row) for row in rows):
            rows.append((whole, walked))
    return tuple(rows)


def row_cotangents(loop: Loop, rows: Sequence[Row], of_point: Sequence[Function], of_step: Sequence[Function]) -> Terms:
    """The cotangents of the rows, under their first numbers.

    `of_point` and `of_step` are each a function of the views, and one that gives the cotangents of its results.
    """
    wholes, grid = [whole for whole, _ in rows], range(len(loop.grid))
    point = derived(loop, length=1, operands=tuple(o.along((*o.dims[:-1], None)) for o in loop.operands))

    def over_steps(function: Function, views: Views) -> Arrays:
        arrays = replaced(views, [walked for _, walked in rows], pick(views, wholes))
        dims = [operand.dims[-1] for operand in indexed(loop.operands, views, grid)]
        arrays = [x + jnp.arange(loop.length, dtype=x.dtype) if dim == COUNT else x for x, dim in zip(arrays, dims)]
        at_step = lambda *arrays: function(Views(loop.operands, arrays))
        return jax.vmap(at_step, [0 if dim == COUNT else dim for dim in dims], axis_size=loop.length)(*arrays)

    def joined(which: int) -> Function:
        return lambda views: [*of_point[which](views), *over_steps(of_step[which], views)]

    return operand_cotangents(point, joined(0), joined(1), wholes)
