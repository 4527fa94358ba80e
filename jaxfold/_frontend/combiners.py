"""The named combiners of `scatter` other than "set", for one leaf of the operand."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._frontend.tracing import Type, cast
from jaxfold._loop.spec import is_narrow_float
from jaxfold._reducer import Reducer
from jaxfold._types import Shaped, Tree
from jaxfold.reducers import _ties as ties
from jaxfold.reducers._scaled import Gain

OPERATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "set": lambda old, update: update,
    "add": jnp.add,
    "mul": jnp.multiply,
    "min": jnp.minimum,
    "max": jnp.maximum,
}
NEUTRAL = {"add": 0, "mul": 1}


class Combiner(NamedTuple):
    reducer: Reducer  # Its elements are slices of the updates.
    enter: Callable[[jax.Array], Tree]  # From the old slice to a state.
    leave: Callable[[jax.Array, Tree], jax.Array]  # From the old slice and the final state to the new slice.


def is_float_product(name: str, leaf: Shaped) -> bool:
    return name == "mul" and jnp.issubdtype(leaf.dtype, jnp.inexact)


def is_associative(name: str, leaf: Shaped, update: Shaped) -> bool:
    """Whether casting each result to the operand's dtype is the same as casting each update first."""
    if name == "set":
        return False
    if jnp.issubdtype(leaf.dtype, jnp.inexact) or (name in NEUTRAL and leaf.dtype != bool):
        return True
    return update.dtype == leaf.dtype or np.can_cast(update.dtype, leaf.dtype)


def named_combiner(name: str, old: Type, *, round_each_update: bool, keep_range: bool) -> Combiner:
    """`keep_range` makes a product of floats safe to cut into pieces."""
    spread = lambda update, dtype: jnp.broadcast_to(cast(update, dtype), old.shape)
    if name not in NEUTRAL:
        reducer = Reducer(
            functools.partial(ties.combine, largest=name == "max"),
            functools.partial(ties.identity, largest=name == "max"),
            lambda update: ties.lift(spread(update, old.dtype)),
            commutative=True,
            share=ties.share,
        )
        return Combiner(reducer, ties.lift, lambda old, state: state.value)

    operation, narrow = OPERATIONS[name], is_narrow_float(old.dtype)
    share = (lambda part, total: part) if name == "add" and old.dtype != bool else None
    # Sound: the product of a piece's updates never leaves its range, and then meets the value that came before it.
    scales = keep_range and is_float_product(name, old)
    factors = lambda value: Reducer(Gain.times, Gain.unit, lambda state: Gain.of(value(state)))
    if not narrow or round_each_update:
        widely = lambda state, update: operation(cast(state, np.float32), cast(update, np.float32)).astype(old.dtype)
        lift = lambda update: spread(update, old.dtype)
        reducer = Reducer(
            operation,
            NEUTRAL[name],
            lift,
            commutative=True,
            update=widely if narrow else None,
            share=share,
            regroup=(factors(lambda state: state), lambda a, b, factor: factor.applied(a)) if scales else None,
        )
        return Combiner(reducer, lambda old: old, lambda old, state: state)

    # The state is a float32 value and a count of hits: a round trip through float32 could change a NaN's bits.
    reducer = Reducer(
        lambda a, b: (operation(a[0], b[0]), a[1] + b[1]),
        (NEUTRAL[name], 0),
        lambda update: (spread(update, np.float32), np.int32(1)),
        commutative=True,
        share=share,
        regroup=(factors(lambda state: state[0]), lambda a, b, factor: (factor.applied(a[0]), a[1] + b[1]))
        if scales
        else None,
    )
    return Combiner(
        reducer,
        lambda old: (cast(old, np.float32), np.int32(0)),
        lambda old, state: jax.lax.select(state[1] != 0, cast(state[0], old.dtype), old),
    )
