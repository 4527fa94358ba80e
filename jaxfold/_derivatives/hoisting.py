"""Rewrites after which a table is an operand that the step itself indexes, so that `reads` finds it.

Otherwise its cotangent would be a whole table at each step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxfold._derivatives.calculus import is_inexact, pick
from jaxfold._derivatives.cuts import downstream, follows_state, upstream
from jaxfold._derivatives.flow import keeps_elements
from jaxfold._derivatives.reads import INDEXED_READS, SMALL_TABLE
from jaxfold._loop.dims import leading
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import equations, has_backward_rule, rebind
from jaxfold._loop.rewrite import any_step, like
from jaxfold._loop.spec import Function, Loop, Operand, Part

_WITHOUT_FACTORS = frozenset(
    """add broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather iota neg pad reduce_sum reshape
    rev select_n slice split squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)


def _table_reads(part: Part) -> list[JaxprEqn]:
    reads: list[Any] = [eqn for eqn in part.jaxpr.eqns if eqn.primitive in INDEXED_READS]
    return [eqn for eqn in reads if is_inexact(table := eqn.invars[0].aval) and table.size > SMALL_TABLE]


def reads_before_branches(loop: Loop) -> Loop:
    """Moves indexed reads out of the `cond`s of a flat loop. A read is clamped, so it is always safe.

    What computes the table goes with it, which is sound only if a cotangent of zero passes through that as zero.
    """
    parts = {name: part for name, part in loop.functions() if any(_table_reads(b) for _, b in _branches(part))}
    return loop.replace(**{name: functools.partial(_with_early_reads, part) for name, part in parts.items()}).traced()


def _may_run_early(part: Part) -> bool:
    return not part.jaxpr.effects and not any(eqn.primitive is lax.while_p for eqn in equations(part.jaxpr))


def _keeps_zeros(part: Part) -> bool:
    """Whether the derivative multiplies by nothing that could be a NaN or an infinity."""

    def is_harmless(eqn: JaxprEqn) -> bool:
        name, last = eqn.primitive.name, eqn.invars[-1] if eqn.invars else None
        if name in ("mul", "div") and isinstance(last, Literal) and np.all(np.isfinite(last.val) & (last.val != 0)):
            return True
        return name in _WITHOUT_FACTORS or not any(is_inexact(var.aval) for var in eqn.outvars)

    return _may_run_early(part) and all(map(is_harmless, part.jaxpr.eqns))


def _branches(part: Part) -> list[tuple[JaxprEqn, Part]]:
    conds = [eqn for eqn in part.jaxpr.eqns if eqn.primitive is lax.cond_p]
    return [(eqn, Part(b.jaxpr, tuple(range(len(b.in_avals))))) for eqn in conds for b in eqn.params["branches"]]


def _with_early_reads(part: Part, views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
    values = dict(zip(part.jaxpr.invars, part.arguments(views, *states)))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]

    def prepared(branch: Part, inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        cut = [eqn.outvars[0] for eqn in _table_reads(branch) if _keeps_zeros(upstream(branch, eqn.outvars))]
        return functools.partial(downstream(branch, cut), inputs, upstream(branch, cut)(inputs))

    branches = _branches(part)
    for eqn in part.jaxpr.eqns:
        inputs, own = list(map(read, eqn.invars)), [branch for cond, branch in branches if cond is eqn]
        if any(map(_table_reads, own)):
            values.update(zip(eqn.outvars, lax.switch(inputs[0], [prepared(branch, inputs[1:]) for branch in own])))
        else:
            values.update(zip(eqn.outvars, rebind(eqn, inputs)))
    return list(map(read, part.jaxpr.outvars))


def computed_tables(loop: Loop, name: str) -> list[Any]:
    """The tables that a function of a flat loop computes, the same at each step, and then indexes.

    Computing one beforehand sums its cotangents first, which is sound only if its derivative is linear.
    """
    part = loop.part(name)
    stateful = follows_state(part)

    def is_computed(table: Any) -> bool:
        source = upstream(part, [table])
        axes, inputs = loop.axes_of(source), sum(value.size for value in pick(loop.values, source.uses))
        is_small = table.aval.size * math.prod(pick(loop.extents, axes)) <= inputs
        may_move = len(loop.grid) not in axes and _may_run_early(source) and not has_backward_rule(source.jaxpr.eqns)
        return may_move and is_small and not all(map(keeps_elements, source.jaxpr.eqns))

    tables = dict.fromkeys(eqn.invars[0] for eqn in _table_reads(part))
    return [table for table in tables if table not in stateful and is_computed(table)]


def with_tables_as_operands(loop: Loop, names: Sequence[str]) -> Loop:
    """Computes the `computed_tables` of some functions beforehand, in plain JAX."""

    def reading(rest: Part, numbers: slice) -> Function:
        return lambda views, *states: rest(views, *states, views[numbers])

    for name in names:
        part, tables, first = loop.part(name), computed_tables(loop, name), len(loop.operands)
        loop = loop.with_operands(*(_tabulated(loop, upstream(part, [table])) for table in tables))
        loop = loop.replace(**{name: reading(downstream(part, tables), slice(first, len(loop.operands)))}).traced()
    return loop


def _tabulated(loop: Loop, source: Part) -> Operand:
    """The table at each point. Where no step reads it, a NaN in what it is made from must reach no gradient."""
    if not (loop.guard or loop.bounds or loop.key) and 0 not in loop.extents:
        return tabulate(loop, source)[0]
    axes, first = loop.axes_of(source), len(loop.operands)
    (stepped,) = any_step(loop.with_values([lax.stop_gradient(value) for value in loop.values])).bind()
    is_read = stepped.any([axis for axis in range(len(loop.grid)) if axis not in axes])

    def where_read(views: Sequence[jax.Array], state: Sequence[jax.Array]) -> list[jax.Array]:
        return source([jnp.where(views[first], view, lax.stop_gradient(view)) for view in views[:first]])

    flagged = like(
        loop, operands=(*loop.operands, Operand(is_read, leading(axes, len(loop.extents)))), leave=where_read
    )
    flagged = flagged.traced()
    return tabulate(flagged, flagged.part("leave"), axes)[0]
