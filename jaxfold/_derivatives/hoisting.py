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
from jax.extend.core import JaxprEqn, Literal, Var

from jaxfold._derivatives.calculus import pick
from jaxfold._derivatives.cuts import downstream, upstream
from jaxfold._derivatives.reads import INDEXED_READS, SMALL_TABLE
from jaxfold._jaxpr.atoms import aval_of, holds_floats, variables
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._jaxpr.equations import rebind
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop.dims import leading
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import equations, has_backward_rule
from jaxfold._loop.rewrite import any_step, like
from jaxfold._loop.spec import Function, Loop, Operand, Part

_WITHOUT_FACTORS = frozenset(
    """add broadcast_in_dim concatenate convert_element_type copy dynamic_slice gather iota neg pad reduce_sum reshape
    rev select_n slice split squeeze stack sub transpose unstack""".split()  # noqa: SIM905
)


def _table_reads(part: Part) -> list[JaxprEqn]:
    reads = [eqn for eqn in part.jaxpr.eqns if eqn.primitive in INDEXED_READS]
    return [eqn for eqn in reads if holds_floats(eqn.invars[0]) and aval_of(eqn.invars[0]).size > SMALL_TABLE]


def reads_before_branches(loop: Loop) -> Loop:
    """Moves indexed reads out of the `cond`s of a flat loop. A read is clamped, so it is always safe.

    What computes the table goes with it, which is sound only if a cotangent of zero passes through that as zero.
    """
    parts = {name: part for name, part in loop.functions() if _reads_in_branches(part)}
    return loop.replace(**{name: functools.partial(_with_early_reads, part) for name, part in parts.items()}).traced()


def _may_run_early(part: Part) -> bool:
    return not part.jaxpr.effects and not any(eqn.primitive is lax.while_p for eqn in equations(part.jaxpr))


def _keeps_zeros(part: Part) -> bool:
    """Whether the derivative multiplies by nothing that could be a NaN or an infinity."""

    def is_harmless(eqn: JaxprEqn) -> bool:
        name, last = eqn.primitive.name, eqn.invars[-1] if eqn.invars else None
        if name in ("mul", "div") and isinstance(last, Literal) and np.all(np.isfinite(last.val) & (last.val != 0)):
            return True
        return name in _WITHOUT_FACTORS or not any(map(holds_floats, eqn.outvars))

    return _may_run_early(part) and all(map(is_harmless, part.jaxpr.eqns))


def _branches(eqn: JaxprEqn) -> list[Part]:
    branches = eqn.params["branches"] if eqn.primitive is lax.cond_p else ()
    return [Part(branch.jaxpr, tuple(range(len(branch.in_avals)))) for branch in branches]


def _reads_in_branches(part: Part) -> bool:
    return any(_table_reads(branch) for eqn in part.jaxpr.eqns for branch in _branches(eqn))


def _with_early_reads(part: Part, views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
    def prepared(branch: Part, inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        cut = [eqn.outvars[0] for eqn in _table_reads(branch) if _keeps_zeros(upstream(branch, eqn.outvars))]
        return functools.partial(downstream(branch, cut), inputs, upstream(branch, cut)(inputs))

    def apply(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
        branches = _branches(eqn)
        if any(map(_table_reads, branches)):
            return lax.switch(inputs[0], [prepared(branch, inputs[1:]) for branch in branches])
        return rebind(eqn, inputs)

    return replay(part.jaxpr, (), part.arguments(views, *states), apply)


def computed_tables(loop: Loop, name: str) -> list[Var]:
    """The tables that a function of a flat loop computes, the same at each step, and then indexes.

    Computing one beforehand sums its cotangents first, which is sound only if its derivative is linear.
    """
    part = loop.part(name)

    def is_computed(table: Var) -> bool:
        source = upstream(part, [table])
        axes, inputs = loop.axes_of(source), sum(value.size for value in pick(loop.values, source.uses))
        is_small = aval_of(table).size * math.prod(pick(loop.extents, axes)) <= inputs
        may_move = len(loop.grid) not in axes and _may_run_early(source) and not has_backward_rule(source.jaxpr.eqns)
        return may_move and is_small and not all(map(keeps_elements, source.jaxpr.eqns))

    tables = dict.fromkeys(variables(eqn.invars[0] for eqn in _table_reads(part)))
    return [table for table in tables if table not in part.stateful and is_computed(table)]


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
