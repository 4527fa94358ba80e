"""Rewrites after which a table is an operand that the step itself indexes, so that `reads` finds it.

Otherwise its cotangent would be a whole table at each step.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal

from jaxfold._derivatives.calculus import is_inexact, pick
from jaxfold._derivatives.cuts import downstream, follows_state, upstream
from jaxfold._derivatives.flow import keeps_elements
from jaxfold._derivatives.reads import INDEXED_READS, SMALL_TABLE
from jaxfold._loop.grid import tabulate
from jaxfold._loop.inline import equations, rebind
from jaxfold._loop.spec import Function, Loop, Part


def _table_reads(part: Part) -> list[JaxprEqn]:
    reads: list[Any] = [eqn for eqn in part.jaxpr.eqns if eqn.primitive in INDEXED_READS]
    return [eqn for eqn in reads if is_inexact(table := eqn.invars[0].aval) and table.size > SMALL_TABLE]


def reads_before_branches(loop: Loop) -> Loop:
    """Moves indexed reads out of the `cond`s of a flat loop. A read is clamped, so it is always safe."""
    parts = {name: part for name, part in loop.functions() if any(_table_reads(b) for _, b in _branches(part))}
    return loop.replace(**{name: functools.partial(_with_early_reads, part) for name, part in parts.items()}).traced()


def _branches(part: Part) -> list[tuple[JaxprEqn, Part]]:
    conds = [eqn for eqn in part.jaxpr.eqns if eqn.primitive is lax.cond_p]
    return [(eqn, Part(b.jaxpr, tuple(range(len(b.in_avals))))) for eqn in conds for b in eqn.params["branches"]]


def _with_early_reads(part: Part, views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
    values = dict(zip(part.jaxpr.invars, part.arguments(views, *states)))
    read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]

    def prepared(branch: Part, inputs: Sequence[Any]) -> Callable[[], list[Any]]:
        cut = [eqn.outvars[0] for eqn in _table_reads(branch)]
        reads = upstream(branch, cut)
        if reads.jaxpr.effects or any(eqn.primitive is lax.while_p for eqn in equations(reads.jaxpr)):
            return functools.partial(branch, inputs)
        return functools.partial(downstream(branch, cut), inputs, reads(inputs))

    branches = _branches(part)
    for eqn in part.jaxpr.eqns:
        inputs, own = list(map(read, eqn.invars)), [branch for cond, branch in branches if cond is eqn]
        if any(map(_table_reads, own)):
            values.update(zip(eqn.outvars, lax.switch(inputs[0], [prepared(branch, inputs[1:]) for branch in own])))
        else:
            values.update(zip(eqn.outvars, rebind(eqn, inputs)))
    return list(map(read, part.jaxpr.outvars))


def computed_tables(loop: Loop, name: str) -> list[Any]:
    """The tables that a function of a flat loop computes, the same at each step, and then indexes."""
    part = loop.part(name)
    stateful = follows_state(part)

    def is_computed(table: Any) -> bool:
        source = upstream(part, [table])
        axes, inputs = loop.axes_of(source), sum(value.size for value in pick(loop.values, source.uses))
        is_small = table.aval.size * math.prod(pick(loop.extents, axes)) <= inputs
        return len(loop.grid) not in axes and is_small and not all(map(keeps_elements, source.jaxpr.eqns))

    tables = dict.fromkeys(eqn.invars[0] for eqn in _table_reads(part))
    return [table for table in tables if table not in stateful and is_computed(table)]


def with_tables_as_operands(loop: Loop, names: Sequence[str]) -> Loop:
    """Computes the `computed_tables` of some functions beforehand, in plain JAX."""

    def reading(rest: Part, numbers: slice) -> Function:
        return lambda views, *states: rest(views, *states, views[numbers])

    for name in names:
        part, tables, first = loop.part(name), computed_tables(loop, name), len(loop.operands)
        loop = loop.with_operands(*(tabulate(loop, upstream(part, [table]))[0] for table in tables))
        loop = loop.replace(**{name: reading(downstream(part, tables), slice(first, len(loop.operands)))}).traced()
    return loop
