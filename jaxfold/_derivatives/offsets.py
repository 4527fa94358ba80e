"""The backward walk of points that each have a short window of a long axis.

It would stack a state for every point and position. If all windows turn out to be short, it walks the offsets within
them instead, and the elements become a table that each step indexes.
"""

import functools
import math
import operator

from jax import lax

from jaxfold._derivatives import windows
from jaxfold._derivatives.calculus import Terms
from jaxfold._derivatives.pieces import backward_in_pieces, totals_of
from jaxfold._derivatives.reverse import Backward
from jaxfold._loop import meshless
from jaxfold._loop.blocks import has_windows
from jaxfold._loop.dims import clamp, index_dtype
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import flatten
from jaxfold._loop.operands import Operand
from jaxfold._loop.rewrite import reindexed
from jaxfold._types import Arrays

LENGTHS = (32, 512)  # Each is compiled, if the axis is `_LEAST_GAIN` times as long.
_LEAST_GAIN = 8  # A smaller saving would not pay for reading the elements by index.


def backward_by_offsets(problem: Backward) -> Terms:
    loop, along = problem.loop, len(problem.loop.grid)
    lengths = [length for length in LENGTHS if length * _LEAST_GAIN <= loop.length]
    is_large = lengths and math.prod(loop.extents) > windows.FEW_PAIRS
    if not is_large or loop.out_dims or loop.key or not has_windows(loop, range(along)) or meshless.in_body():
        return backward_in_pieces(problem)
    tables = tabulate(loop, loop.part("bounds"))
    (start, stop), dims = (clamp(table.array, loop.length) for table in tables), tables[0].dims
    offset = loop.counter(along, index_dtype(loop.length))
    moved = reindexed(loop.replace(bounds=None), along, operator.add, Operand(start, dims), offset)
    moved, width = moved.with_operand(Operand(stop - start, dims))
    moved = flatten(moved.replace(bounds=lambda views: [0, views[width]]).traced())

    def cotangents(problem: Backward) -> Arrays:
        totals = totals_of(loop, problem.wanted, backward_in_pieces(problem))
        return meshless.alike(list(totals.values()), meshless.varying_axes(loop.values))

    problems = [*(problem._replace(loop=moved.replace(length=length)) for length in lengths), problem]
    choice = sum(((stop - start).max() > length).astype(int) for length in lengths)
    return list(zip(problem.wanted, lax.switch(choice, [functools.partial(cotangents, each) for each in problems])))
