"""What the built-in reducers share: mapping over pytrees, and widening elements."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold import Reducer
from jaxfold._types import Tree

State = TypeVar("State")


def leafwise(
    kind: type[State],
    combine: Callable[[State, State], State],
    identity: Callable[[State], State],
    lift: Callable[[jax.Array], State] | Callable[[jax.Array, jax.Array], State],
    finish: Callable[[State], object],
    *,
    positional: bool = False,
    update: Callable[[State, jax.Array, jax.Array], State] | None = None,
    share: Callable[[State, State], State] | None = None,
) -> Reducer:
    """A commutative reducer of pytrees, from the functions for one array, whose state is a `kind`."""

    def over_states(function: Callable[..., object]) -> Callable[..., Tree]:
        return lambda *trees: jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, kind))

    def lift_all(element: Tree, *position: jax.Array) -> Tree:
        return jax.tree.map(lambda x: lift(jnp.asarray(x), *position), element)

    def update_all(state: Tree, element: Tree, *position: jax.Array) -> Tree:
        assert update is not None
        return over_states(lambda old, x: update(old, jnp.asarray(x), *position))(state, element)

    # These capture nothing that changes, so an eager call need not trace them again.
    return Reducer(
        jax.jit(over_states(combine)),
        over_states(identity),
        jax.jit(lift_all),
        jax.jit(over_states(finish)),
        commutative=True,
        positional=positional,
        update=None if update is None else jax.jit(update_all),
        share=None if share is None else jax.jit(over_states(share)),
    )


def zeros(state: State) -> State:
    return jax.tree.map(lambda leaf: 0, state)


def inexact(x: jax.Array) -> jax.Array:
    """`x` as floats or complex numbers of at least 32 bits."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return x
    return x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def widened(x: jax.Array) -> jax.Array:
    """`x` in the dtype that `jnp.sum` returns, but at least float32 for floats."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return inexact(x)
    unsigned = jnp.issubdtype(x.dtype, jnp.unsignedinteger)
    return x.astype(jax.dtypes.canonicalize_dtype(np.uint64 if unsigned else np.int64))
