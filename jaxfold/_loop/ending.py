"""Turns a loop's `until` into bounds, by running it once to see where each point ends."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import index_dtype
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays


def with_known_end(loop: Loop) -> Loop:
    """The traced loop that takes the same steps and has no `until`. A small change of an operand moves no end."""
    if loop.until is None:
        return loop
    quiet, dtype = without_printing(loop), index_dtype(loop.length)
    search = quiet.with_values([lax.stop_gradient(value) for value in loop.values])
    search, position = search.with_operand(loop.counter(len(loop.grid), dtype))

    def step(views: Views, state: Arrays) -> list[jax.Array]:
        return [*quiet.part("step")(views, state[:-1]), views[position] + (0 if loop.reverse else 1)]

    search = search.replace(
        enter=lambda views: [*quiet.enter(views), jnp.asarray(loop.length if loop.reverse else 0, dtype)],
        until=lambda views, state: quiet.part("until")(views, state[:-1]),
        step=step,
        leave=lambda views, state: state[-1:],
        final_dims=None,
        derivative=True,
    )
    bounded, end = loop.with_operand(Operand(dispatch(search)[0], loop.grid_dims))

    def bounds(views: Views) -> list[jax.Array]:
        start, stop = loop.span(views)
        return [views[end], stop] if loop.reverse else [start, views[end]]

    return bounded.replace(until=None, bounds=bounds).traced()
