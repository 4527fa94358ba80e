"""`checkify`: a loop carries its first error in its state, so a skipped step raises none."""

import functools
import math

import jax
import jax.numpy as jnp
from jax.experimental import checkify
from jax.experimental.checkify import Error
from jax.extend.core import jaxpr_as_fun

from jaxfold._compat import register_checkify_rule
from jaxfold._derivatives.jvp import linear_p
from jaxfold._loop.dispatch import dispatch, sharded_p
from jaxfold._loop.ending import with_known_end
from jaxfold._loop.inline import EXPANSIONS
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import like
from jaxfold._loop.spec import STATE_COUNTS, Loop, fold_p, scatter_p
from jaxfold._types import Arrays

Kinds = frozenset[checkify.ErrorCategory]


class _Checked:
    """A function of a loop that also returns the leaves of its error. It is traced once, so their codes stay."""

    def __init__(self, loop: Loop, name: str, kinds: Kinds) -> None:
        self.part = loop.part(name)
        examples = self.part.arguments([o.view for o in loop.operands], *[loop.state_avals] * STATE_COUNTS[name])
        function = checkify.checkify(functools.partial(jax.core.eval_jaxpr, self.part.jaxpr, ()), kinds)
        self._closed, (error, _) = jax.make_jaxpr(function, return_shape=True)(*examples)
        self.types = jax.tree.leaves(error)
        self.error = functools.partial(jax.tree.unflatten, jax.tree.structure(error))

    def __call__(self, views: Views, *states: Arrays) -> tuple[Arrays, Arrays]:
        results = [jnp.asarray(leaf) for leaf in jaxpr_as_fun(self._closed)(*self.part.arguments(views, *states))]
        return results[: len(self.types)], results[len(self.types) :]

    def none(self) -> list[jax.Array]:
        return [jnp.zeros(leaf.shape, leaf.dtype) for leaf in self.types]

    def first(self, earlier: Arrays, later: Arrays) -> list[jax.Array]:
        """For each kind of error, the earlier one if that has failed."""
        # An error is three dictionaries by kind: whether it has failed, its code and its payload.
        old, new = (self.error(leaves).tree_flatten()[0] for leaves in (earlier, later))
        choose = lambda failed, *both: jax.tree.map(functools.partial(jnp.where, failed), *both)
        return jax.tree.leaves(jax.tree.map(choose, (old[0],) * len(old), old, new))

    def among_points(self, loop: Loop, leaves: Arrays) -> Error:
        """The first of the errors that the points of `loop` left."""
        if loop.grid and leaves:
            points = math.prod(loop.grid)
            walk = like(loop, grid=(), length=points, operands=(), enter=lambda _: self.none())
            walk, rows = walk.with_operands(
                Operand(x.reshape(points, *t.shape), (0,)) for x, t in zip(leaves, self.types)
            )
            leaves = dispatch(walk.replace(step=lambda views, state: self.first(state, views[rows])))
        return self.error(leaves)


def _loop_rule(kinds: Kinds, *values: jax.Array, loop: Loop, **_: object) -> tuple[list[Error], Arrays]:
    loop = loop.with_values(values)
    serial = loop.without_combine()
    checked = {name: _Checked(serial, name, kinds) for name, _ in serial.functions()}
    if 0 in loop.grid or not any(function.types for function in checked.values()):
        return [], dispatch(loop)
    quiet = serial.replace(**{name: lambda *given, f=f: f(*given)[1] for name, f in checked.items()}).traced()
    quiet = with_known_end(quiet)
    step, leave, count, errors = checked["step"], checked["leave"], len(loop.state_avals), []

    if (guard := checked.get("guard")) and guard.types:
        found = like(
            quiet,
            length=loop.length,
            bounds=quiet.bounds,
            enter=lambda views: guard.none(),
            step=lambda views, state: guard.first(state, guard(views)[0]),
        )
        errors.append(guard.among_points(loop, dispatch(found)))

    def checked_step(views: Views, state: Arrays) -> Arrays:
        failed, results = step(views, state[:count])
        return [*results[:count], *step.first(state[count:], failed), *results[count:]]

    def checked_leave(views: Views, state: Arrays) -> Arrays:
        failed, finals = leave(views, state[:count])
        return [*state[count:], *failed, *finals]

    middle, end = len(step.types), len(step.types) + len(leave.types)
    carrying = quiet.replace(
        enter=lambda views: [*quiet.enter(views), *step.none()],
        step=checked_step,
        leave=checked_leave,
        final_dims=(loop.grid_dims,) * end + loop.out_dims[: loop.final_count],
        covers=False,
    )
    outputs = dispatch(carrying)
    errors += [step.among_points(loop, outputs[:middle]), leave.among_points(loop, outputs[middle:end])]
    return errors, outputs[end:]


def _linear_rule(kinds: Kinds, *values: jax.Array, **params: object) -> tuple[list[Error], Arrays]:
    found, outputs = checkify.checkify(functools.partial(EXPANSIONS[linear_p], **params), kinds)(*values)
    return [found], outputs


register_checkify_rule(linear_p, _linear_rule)
for _primitive in (fold_p, scatter_p, sharded_p):
    register_checkify_rule(_primitive, _loop_rule)
