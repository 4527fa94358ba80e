"""Moves work out of the steps of a loop that is about to be differentiated.

A table must be an operand that the step itself indexes, so that `reads` finds it. Otherwise its cotangent would be a
whole table at each step.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn, Literal, Var

from jaxfold._derivatives.calculus import pick
from jaxfold._derivatives.cuts import downstream, upstream
from jaxfold._derivatives.reads import SMALL_TABLE
from jaxfold._jaxpr.atoms import aval_of, holds_floats, variables
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._jaxpr.dependencies import dependents
from jaxfold._jaxpr.equations import INDEXED_READS, rebind
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop.blocks import is_costly
from jaxfold._loop.dims import leading
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import equations, has_backward_rule
from jaxfold._loop.operands import Handle, Operand, Views
from jaxfold._loop.rewrite import any_step, like
from jaxfold._loop.spec import Function, Loop, Part
from jaxfold._types import Arrays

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


def _with_early_reads(part: Part, views: Views, *states: Arrays) -> list[jax.Array]:
    def prepared(branch: Part, inputs: Arrays) -> Callable[[], list[jax.Array]]:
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
        axes, inputs = loop.axes_of(source), sum(value.size for value in pick(loop.operand_values, source.uses))
        is_small = aval_of(table).size * math.prod(pick(loop.extents, axes)) <= inputs
        may_move = len(loop.grid) not in axes and _may_run_early(source) and not has_backward_rule(source.jaxpr.eqns)
        return may_move and is_small and not all(map(keeps_elements, source.jaxpr.eqns))

    tables = dict.fromkeys(variables(eqn.invars[0] for eqn in _table_reads(part)))
    return [table for table in tables if table not in part.stateful and is_computed(table)]


def with_tables_as_operands(loop: Loop, names: Sequence[str]) -> Loop:
    """Computes the `computed_tables` of some functions beforehand, in plain JAX."""
    for name in names:
        part, tables = loop.part(name), computed_tables(loop, name)
        loop, stored = loop.with_operands([_tabulated(loop, upstream(part, [table])) for table in tables])
        loop = loop.replace(**{name: _reading(downstream(part, tables), stored)}).traced()
    return loop


def _tabulated(loop: Loop, source: Part) -> Operand:
    """The table at each point. Where no step reads it, a NaN in what it is made from must reach no gradient."""
    if not (loop.guard or loop.bounds or loop.key) and 0 not in loop.extents:
        return tabulate(loop, source)[0]
    axes = loop.axes_of(source)
    fixed = loop.with_values([lax.stop_gradient(value) for value in loop.values])
    (stepped,) = any_step(fixed).replace(derivative=True).bind()
    is_read = stepped.any([axis for axis in range(len(loop.grid)) if axis not in axes])
    flagged, flag = like(loop).with_operand(Operand(is_read, leading(axes, len(loop.extents))))

    def where_read(views: Views, state: Arrays) -> list[jax.Array]:
        return source({n: jnp.where(views[flag], views[n], lax.stop_gradient(views[n])) for n in source.uses})

    flagged = flagged.replace(leave=where_read).traced()
    return tabulate(flagged, flagged.part("leave"), axes)[0]


def with_limits_stored(loop: Loop) -> Loop:
    """Computes beforehand what is costly in the bounds and the guard of a flat loop, and the same at every step.

    A derivative walks the grid too, and would compute it again for each block of positions.
    """
    for name in ("bounds", "guard"):
        if not getattr(loop, name) or loop.key or 0 in loop.extents or not is_costly(part := loop.part(name)):
            continue
        walked = [
            var for var, number in zip(part.jaxpr.invars, part.uses) if loop.operands[number].dims[-1] is not None
        ]
        varying = dependents(part.jaxpr, walked)
        read = [atom for eqn in part.jaxpr.eqns if varying.reach(eqn.invars) for atom in eqn.invars]
        fixed = [var for var in dict.fromkeys(variables([*read, *part.jaxpr.outvars])) if var not in varying]
        fixed = [var for var in fixed if not holds_floats(var) and aval_of(var).size == 1]
        if fixed := [var for var in fixed if is_costly(own := upstream(part, [var])) and _may_run_early(own)]:
            source = upstream(part, fixed)
            rows = like(loop, leave=lambda views, _, source=source: source(views), derivative=True)
            arrays = dispatch(rows.with_values([lax.stop_gradient(value) for value in rows.values]))
            loop, stored = loop.with_operands(Operand(array, loop.grid_dims) for array in arrays)
            loop = loop.replace(**{name: _reading(downstream(part, fixed), stored)}).traced()
    return loop


def _reading(rest: Part, tables: Sequence[Handle]) -> Function:
    return lambda views, *states: rest(views, *states, views[tables])
