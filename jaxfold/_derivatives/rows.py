"""Rows that the steps go through and the epilogue reads again, as in a softmax or a layer norm.

Such a row is two operands, each of which would get an array of cotangents, for XLA to add. One loop can do all three.
"""

import itertools
import math
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._derivatives.calculus import Terms, pick, replaced
from jaxfold._derivatives.cotangents import lacking, operand_cotangents
from jaxfold._derivatives.sums import derived, indexed
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.blocks import nested_steps
from jaxfold._loop.dims import COUNT, mapped
from jaxfold._loop.inline import equations
from jaxfold._loop.operands import Views
from jaxfold._loop.peel import MANY_ROWS
from jaxfold._loop.spec import Function, Loop

# The number of an operand that is read whole, and that of the same array walked.
Row = tuple[int, int]
_SHORT_ROW = 2**12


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


def keeps_busy(loop: Loop) -> bool:
    """Whether one task for each point is enough, with none to share a row."""
    return math.prod(loop.grid) >= MANY_ROWS or loop.length <= _SHORT_ROW


def row_cotangents(
    loop: Loop,
    rows: Sequence[Row],
    of_point: Sequence[Function],
    shares: Function,
    of_state: Function,
    beside: Sequence[int],
) -> Terms:
    """The cotangents of the rows, under their first numbers, and of the operands `beside`, which no step reads.

    `of_point` is a function of the views, and one that gives the cotangents of its results. Each step's `shares` have
    the cotangents `of_state`.
    """
    wholes, grid = [whole for whole, _ in rows], range(len(loop.grid))
    point = derived(loop, length=1, operands=tuple(o.along((*o.dims[:-1], None)) for o in loop.operands))

    def results(views: Views) -> list[jax.Array]:
        arrays = replaced(views, [walked for _, walked in rows], pick(views, wholes))
        dims = [operand.dims[-1] for operand in indexed(loop.operands, views, grid)]
        arrays = [x + jnp.arange(loop.length, dtype=x.dtype) if dim == COUNT else x for x, dim in zip(arrays, dims)]
        at_step = lambda *arrays: shares(Views(loop.operands, arrays))
        of_steps = jax.vmap(at_step, [0 if dim == COUNT else dim for dim in dims], axis_size=loop.length)(*arrays)
        return [*of_point[0](views), *of_steps]

    def seeds(views: Views) -> list[jax.Array]:
        return [*of_point[1](views), *(lax.broadcast(leaf, [loop.length]) for leaf in of_state(views))]

    return operand_cotangents(point, results, seeds, [*wholes, *beside], in_one_pass=True)
