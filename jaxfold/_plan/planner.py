"""Applies a strategy to a loop, and then to the loops that it binds, until only kernels are left."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr, JaxprEqn
from jax.interpreters import partial_eval as pe

from jaxfold._config.schedule import Config, Schedule, Strategy
from jaxfold._jaxpr.equations import rebind
from jaxfold._loop.spec import Loop, fold_p, no_state, scatter_p
from jaxfold._plan import adding, finals, panels, ranges, tables
from jaxfold._plan.calls import (
    CustomCall,
    as_kernel,
    call_p,
    evaluated,
    in_order,
    kernel_p,
    repeated,
    with_custom_calls,
)
from jaxfold._plan.simplify import check_limits, is_ragged, sequential, simplified
from jaxfold._plan.split import split
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.space import Unfit
from jaxfold._schedule.target import Target
from jaxfold._types import Arrays

# Each takes the loop, and the steps in a piece if the strategy has them. A target says which are right for a loop.
STRATEGIES: Mapping[str, Callable[..., Arrays]] = {
    "kernel": lambda loop: as_kernel(sequential(loop)),
    "runs": lambda loop: as_kernel(loop.replace(in_runs=True)),
    "split": lambda loop, piece: finals.before_heavy_finals(loop) or split(loop, piece),
    "panels": panels.in_panels,
    "scatters": adding.as_scatters,
    "block_scatters": lambda loop: adding.as_scatters(loop, adding.block_by_block),
    "private_states": adding.in_private_states,
    "guard": tables.as_guard,
    "local_tables": tables.in_local_tables,
    "wide_tables": tables.in_wide_tables,
    "tables": tables.in_tables,
    "shared_tables": tables.in_shared_tables,
    "atomics": lambda loop, piece: tables.in_shared_tables(loop.replace(atomic=True), piece),
    "ranges": ranges.as_ranges,
    "sort": ranges.grouped,
}


class Node(NamedTuple):
    """A loop with the strategy that it got. Its parts are the loops that this bound, and the loops of its kernels."""

    loop: Planned
    strategy: Strategy
    options: Callable[[], Iterator[Strategy]]
    parts: list[Node | Planned]

    @property
    def kernels(self) -> list[Planned]:
        return [loop for part in self.parts for loop in (part.kernels if isinstance(part, Node) else [part])]

    def schedule(self, configs: Mapping[Planned, Config]) -> Schedule:
        parts = (part.schedule(configs) if isinstance(part, Node) else configs[part] for part in self.parts)
        return Schedule(self.strategy, tuple(parts))


class Plan(NamedTuple):
    function: ClosedJaxpr  # From the loop's arrays to its outputs, by custom calls and at most a few XLA operations.
    root: Node

    @property
    def calls(self) -> list[CustomCall]:
        return [eqn.params["call"] for eqn in in_order(self.function.jaxpr) if eqn.primitive is call_p]


def plan(loop: Loop, target: Target, schedule: Schedule | None = None) -> Plan:
    """Raises `Unfit` unless every choice in `schedule` is one that the target offers at that point."""
    check_limits(loop)
    roots: list[Node | Planned] = []
    function = jax.make_jaxpr(lambda *values: _expanded(loop.with_values(values), target, schedule, roots))
    closed = function(*loop.abstract.values)
    assert isinstance(roots[0], Node)
    return Plan(ClosedJaxpr(with_custom_calls(closed.jaxpr), closed.consts), roots[0])


def _expanded(given: Loop, target: Target, schedule: Schedule | None, siblings: list[Node | Planned]) -> Arrays:
    """The loop's outputs. Its node is appended to `siblings`."""
    loop = simplified(given)
    strategy, rewrite = _forced(loop) or (None, None)
    loop = loop if strategy else _prepared(loop)
    options = functools.partial(iter, [strategy]) if strategy else functools.partial(target.strategies, loop.abstract)
    if schedule and schedule.strategy not in options():
        raise Unfit(f"the strategy {schedule.strategy} is not among the options for its loop")
    node = Node(loop.abstract, schedule.strategy if schedule else next(options()), options, [])
    siblings.append(node)
    name, piece = node.strategy
    closed = jax.make_jaxpr(rewrite or functools.partial(STRATEGIES[name], loop, *[piece] * (piece is not None)))()
    needed = pe.dce_jaxpr(closed.jaxpr, [True] * len(closed.jaxpr.outvars), instantiate=True)[0]
    wanted = schedule.parts if schedule else ()
    kinds = [Config if eqn.primitive is kernel_p else Schedule for eqn in in_order(needed) if "loop" in eqn.params]
    if wanted and list(map(type, wanted)) != kinds:
        raise Unfit(f"the strategy {node.strategy} makes other parts of this loop")

    def apply(eqn: JaxprEqn, inputs: Arrays) -> Arrays:
        if eqn.primitive not in (fold_p, scatter_p, kernel_p):
            return rebind(eqn, inputs)
        inner, part = eqn.params["loop"], wanted[len(node.parts)] if wanted else None
        if isinstance(part, Config) and (fault := target.space(inner).fault(part)):
            raise Unfit(fault)
        if eqn.primitive is kernel_p:
            node.parts.append(inner)
            return rebind(eqn, inputs, config=part)
        assert not isinstance(part, Config)
        return _expanded(inner.with_values(inputs), target, part, node.parts)

    return evaluated(needed, closed.consts, (), apply, repeated)


def _forced(loop: Planned) -> tuple[Strategy, Callable[[], Arrays]] | None:
    """The rewrite of a loop that leaves no choice, on any target."""
    if 0 in loop.grid or not any(aval.size for aval in loop.out_avals):
        return Strategy("zeros"), lambda: [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals]
    if loop.key:
        return None if loop.length else (Strategy("tables"), lambda: tables.in_tables(loop))
    rewrite = finals.apart(loop) if loop.chunk is None else None
    return rewrite and (Strategy("finals_apart"), rewrite)


def _prepared(loop: Planned) -> Planned:
    """With what the strategies go by. Steps that have no state can always be cut into pieces."""
    if loop.key or loop.chunk is not None:
        return loop
    if not loop.state_avals and loop.stacked_dims:
        loop = loop.replace(identity=no_state, combine=lambda views, first, second: []).traced()
    return loop.replace(ragged=loop.ragged or is_ragged(loop))
