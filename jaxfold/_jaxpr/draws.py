"""The one setting of JAX's that changes what an equation computes."""

import contextlib

import jax
from jax.extend.core import JaxprEqn


def is_partitionable(eqn: JaxprEqn) -> bool | None:
    """For one of `jax.random`'s, `jax_threefry_partitionable` as it was when traced. That decides the bits."""
    if not eqn.primitive.name.startswith("random_"):
        return None
    with eqn.ctx.manager:
        return jax.threefry_partitionable.value


def drawing_as(eqn: JaxprEqn) -> contextlib.AbstractContextManager[object]:
    setting = is_partitionable(eqn)
    return contextlib.nullcontext() if setting is None else jax.threefry_partitionable(setting)
