"""Chooses the rewrites for a loop, and then for the loops that they bind, until all can be emitted."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import ClosedJaxpr
from jax.interpreters import partial_eval as pe

from jaxfold._loop.inline import read, rebind
from jaxfold._loop.peel import peel_flat
from jaxfold._loop.rewrite import leave_of, without_leave
from jaxfold._loop.spec import Loop, fold_p, no_state, scatter_p
from jaxfold._plan.calls import as_kernel, kernel_p
from jaxfold._plan.simplify import check_limits, is_ragged, sequential, simplified
from jaxfold._plan.split import split
from jaxfold._plan.tables import walked
from jaxfold._schedule.target import Target

_AMPLE_POINTS = 1024  # With this many, no part of a loop needs parallelism of its own.
_LARGE_VIEW = 2**15


class SlowerThanXla(Exception):
    """A kernel could be made, but none was asked for and the target expects it to lose."""


def plan(loop: Loop, target: Target) -> ClosedJaxpr:
    """A function from the loop's operands to its outputs, made of kernels and at most a few XLA operations."""
    check_limits(loop)

    def planned(*values: Any) -> list[Any]:
        simple = simplified(loop.with_values(values))
        kernels: list[Loop] = []
        outputs = _expanded(simple, target, kernels)
        # XLA would round a recomputed sum in another way than the kernels of the same derivative.
        if loop.implementation is None and not loop.recomputed and (reason := target.loses_to_xla(simple, kernels)):
            raise SlowerThanXla(reason)
        return outputs

    return jax.make_jaxpr(planned)(*loop.abstract.values)


def _expanded(loop: Loop, target: Target, kernels: list[Loop]) -> list[Any]:
    """The loop's outputs. The loops that become its kernels are appended to `kernels`."""
    closed = jax.make_jaxpr(lambda: _rewritten(loop, target))()
    jaxpr = closed.jaxpr
    needed = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    values = dict(zip([*jaxpr.constvars, *jaxpr.invars], closed.consts))
    for eqn in needed.eqns:
        inputs = [read(values, atom) for atom in eqn.invars]
        if eqn.primitive in (fold_p, scatter_p):
            results = _expanded(simplified(eqn.params["loop"].with_values(inputs)), target, kernels)
        else:
            results = rebind(eqn, inputs)
            kernels += [eqn.params["loop"]] if eqn.primitive is kernel_p else []
        values.update(zip(eqn.outvars, results))
    return [read(values, atom) for atom in needed.outvars]


def _rewritten(loop: Loop, target: Target) -> Sequence[Any]:
    if 0 in loop.grid or not any(aval.size for aval in loop.out_avals):
        return [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals]
    if loop.key:
        return target.keyed(loop) if loop.length else walked(loop)
    if loop.chunk is not None:
        return as_kernel(sequential(loop))
    if math.prod(loop.grid) < _AMPLE_POINTS and (outputs := _with_separate_leave(loop)) is not None:
        return outputs
    if not loop.state_avals and loop.stacked_dims:
        loop = loop.replace(identity=no_state, combine=lambda views, first, second: []).traced()
    loop = loop.replace(ragged=loop.ragged or is_ragged(loop))
    if loop.combine and not loop.ragged and (chunk := target.chunk(loop)) and chunk < loop.length:
        # The merge has few points, too few for finals much larger than the state.
        is_heavy = _largest_final(loop) > 8 * max([1, *(aval.size for aval in loop.state_avals)])
        return _then_leave(loop, without_leave(loop)) if is_heavy and loop.state_avals else split(loop, chunk)
    return as_kernel(sequential(loop))


def _with_separate_leave(loop: Loop) -> Sequence[Any] | None:
    """Computes the finals in loops of their own, if they hide parallel axes of the steps or have more themselves."""
    largest, count = _largest_final(loop), loop.final_count
    if not loop.state_avals:
        shapes = [view.shape for view in loop.out_views]
        if loop.stacked_dims or len(set(shapes)) < 2 or largest < _LARGE_VIEW:
            return None
        return [loop.only([other == number for other in range(count)]).bind()[0] for number in range(count)]
    states = [aval.size for aval in loop.state_avals]
    if not count or (max(states) == 1 and largest < _LARGE_VIEW):
        return None
    bare = peel_flat(without_leave(loop))
    if len(bare.grid) == len(loop.grid) and largest < max(_LARGE_VIEW, 2 * max(states)):
        return None
    return _then_leave(loop, bare)


def _largest_final(loop: Loop) -> int:
    return max((view.size for view in loop.out_views[: loop.final_count]), default=0)


def _then_leave(loop: Loop, bare: Loop) -> Sequence[Any]:
    """The outputs of `loop`, from those of `bare`, whose finals are its state."""
    results, count = bare.bind(), len(loop.state_avals)
    return leave_of(loop, results[:count]).bind() + results[count:]
