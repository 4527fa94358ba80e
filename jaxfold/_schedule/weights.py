"""Finds the loops that sum long rows, each times a weight that takes a dot of its own."""

from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.copies import keeps_elements, producer, source
from jaxfold._jaxpr.equations import allows_tf32, is_default
from jaxfold._loop.blocks import is_costly, pivots
from jaxfold._loop.spec import Loop
from jaxfold._types import DType

_LONGEST_HELD = 256  # Sums of a longer row do not fit in the registers of the threads that share a point.


class Weighted(NamedTuple):
    """What a step adds to one leaf of the state."""

    weight: Atom  # A scalar of `lift`.
    row: int | None  # The operand whose view it multiplies, unless the leaf is a scalar.
    dtype: DType  # That the weight is stored in. Beside bfloat16 it may be rounded to that.


def panel_axis(loop: Loop) -> int:
    return loop.grid.index(max(loop.grid))


def weighted_rows(loop: Loop, axis: int) -> list[Weighted] | None:
    """One for each leaf, if the loop is of that kind and the points along this axis share the rows."""
    if not loop.share or pivots(loop) or not is_costly(lift := loop.part("lift")):
        return None
    terms = [term for result in lift.jaxpr.outvars if (term := _weighted(loop, axis, result))]
    is_long = any(aval.size > _LONGEST_HELD for aval in loop.state_avals)
    return terms if is_long and len(terms) == len(loop.state_avals) else None


def _weighted(loop: Loop, axis: int, result: Atom) -> Weighted | None:
    lift, aval = loop.part("lift"), aval_of(result)
    if not aval.shape:
        return Weighted(result, None, aval.dtype)
    dot = producer(lift.jaxpr, source(lift.jaxpr, result))
    if not dot or dot.primitive is not lax.dot_general_p or aval.dtype != np.float32 or not allows_tf32(dot.params):
        return None
    weight, factor = sorted(dot.invars, key=lambda atom: aval_of(atom).ndim)
    view = source(lift.jaxpr, factor, keeps_elements)
    row = next((number for number, var in zip(lift.uses, lift.jaxpr.invars) if var is view), None)
    if row is None or aval_of(weight).shape or aval_of(view).shape != aval.shape:
        return None
    is_narrow = aval_of(view).dtype == jnp.bfloat16 and is_default(dot.params)
    is_shared = loop.operands[row].dims[axis] is None
    return Weighted(weight, row, np.dtype(jnp.bfloat16 if is_narrow else np.float32)) if is_shared else None
