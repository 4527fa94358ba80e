"""Whether a loop has a kernel, found by lowering it once with the plainest config. `fuse` makes no other loop."""

import contextlib
import functools

import jax
from jax.extend.core import JaxprEqn

from jaxfold._config.schedule import Config, Limits
from jaxfold._derivatives.calculus import pullback
from jaxfold._errors import UnsupportedError
from jaxfold._jaxpr.atoms import aval_of, holds_floats
from jaxfold._jaxpr.equations import CUSTOM_RULES, at_line_of, rebind
from jaxfold._loop.dispatch import needs_plain_jax
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop, plain
from jaxfold._lower.arguments import buffer_for
from jaxfold._lower.emit import lower
from jaxfold._pipeline.build import room_to_build
from jaxfold._plan.simplify import check_limits, simplified
from jaxfold._schedule.planned import inner_loops
from jaxfold._types import Arrays

_NO_TARGET = Limits(vector_bytes=4, registers=0, unroll=1, keep_bytes=2**62)
# The derivative of any other operation that has a kernel has one too.
_OPEN_DERIVATIVES = CUSTOM_RULES | {"digamma"}


def obstacle(loop: Loop) -> str | None:
    """Why no kernel can be made of a traced loop or of its derivative, if none can."""
    if reason := needs_plain_jax(loop) or _refusal(loop):
        return reason
    ruled = (eqn for eqn in loop_equations(loop) if eqn.primitive.name in _OPEN_DERIVATIVES)
    reasons = map(_refusal, filter(None, map(_derivative, ruled)))
    return next((f"in its derivative, {reason}" for reason in reasons if reason), None)


def _refusal(loop: Loop) -> str | None:
    try:
        check_limits(loop)
        flat = simplified(loop.abstract.without_combine())
        inner_blocks = (1,) * len(inner_loops(flat, 1, 1, lambda *_: 1))
        config = Config((1,) * len(flat.grid), None, 1, inner_blocks, "none")
        inputs = [buffer_for(operand.value, "input") for operand in flat.operands]
        with room_to_build():
            lower(flat, config, _NO_TARGET, inputs, [buffer_for(aval, "output") for aval in flat.out_avals])
    except UnsupportedError as error:
        return str(error)
    return None


def _derivative(eqn: JaxprEqn) -> Loop | None:
    """A loop of no steps that applies the equation's rule."""
    empty = Loop(grid=(), length=0, operands=())
    given, _ = empty.with_operands(empty.shared(plain(aval_of(atom))) for atom in eqn.invars)
    # A user's rule may raise anything. It will do so again if the function is ever differentiated.
    with contextlib.suppress(Exception), at_line_of(eqn):
        return given.replace(leave=functools.partial(_pulled_back, eqn)).traced()
    return None


def _pulled_back(eqn: JaxprEqn, views: Views, state: Arrays) -> Arrays:
    def floats(inputs: Arrays) -> list[jax.Array]:
        return [result for var, result in zip(eqn.outvars, rebind(eqn, inputs)) if holds_floats(var)]

    inputs, captured = list(views), eqn.params.get("num_consts", 0)
    moving = [number for number, atom in enumerate(eqn.invars) if number >= captured and holds_floats(atom)]
    return pullback(floats, [inputs], [moving])(floats(inputs))[0]
