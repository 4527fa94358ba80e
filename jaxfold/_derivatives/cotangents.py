"""The cotangents of the operands of a stateless loop. Every reverse-mode derivative ends here.

The steps are independent, so each operand gets a loop over the axes that it has, which sums over those that it lacks.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp

from jaxfold._derivatives.bounds import with_guard
from jaxfold._derivatives.calculus import pick, pullback, size_in_bytes
from jaxfold._derivatives.flow import any_result_sources, own_sources
from jaxfold._derivatives.reads import Read, reads_of
from jaxfold._derivatives.sums import as_views, derived, index_axes, nest, summed
from jaxfold._derivatives.tangent import expanded
from jaxfold._loop.dims import Dims, in_range, index_dtype, leading, view_dimensions
from jaxfold._loop.slicing import ELEMENTWISE
from jaxfold._loop.spec import Function, Loop, Operand
from jaxfold._primitives import xla

# Several points add to tables of their own, which are summed afterwards, while those take at most this many bytes.
_PRIVATE_BYTES = 2**24


def stateless(loop: Loop, function: Function) -> Loop:
    """The loop that computes `function(views)` wherever `loop` takes a step."""
    where = {name: getattr(loop, name) for name in ("length", "bounds", "guard", "key", "keyed")}
    return derived(loop, step=lambda views, _: function(views), **where).traced()


def operand_cotangents(loop: Loop, cotangents: Sequence[Operand], wanted: Sequence[int]) -> list[tuple[int, Any]]:
    """Terms of the cotangents of the operands `wanted`, given those of the results of a stateless `loop`."""
    sources = any_result_sources(loop.part("step"))
    wanted = [number for number in wanted if number in sources and loop.operands[number].value.size]
    if 0 in loop.extents or not wanted:
        return []
    given = range(len(loop.operands), len(loop.operands) + len(cotangents))
    loop = loop.with_operands(*cotangents)
    if loop.key:
        loop, given = _without_key(loop, given)
    step, results = loop.part("step"), functools.partial(_cotangents_at, given)
    terms, groups = [], defaultdict(list)
    for number in wanted:
        lacking = tuple(_lacking(loop, loop.operands[number].dims))
        reads = reads_of(step, number) if lacking else []
        if not reads:
            groups[lacking].append(number)
        for read in reads:
            if math.prod(read.places) and ~0 in any_result_sources(read.rest, own_sources(1)):
                terms.append((number, _table_cotangent(loop, loop.operands[number], read, results)))
    for lacking, group in groups.items():
        terms += zip(group, _group_cotangents(loop, group, lacking, results))
    return terms
