"""What the built-in reducers share: mapping over pytrees, and checking and widening elements."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._frontend.reducer import Reducer


def leafwise(
    kind: type,
    combine: Callable[..., Any],
    identity: Callable[..., Any],
    lift: Callable[..., Any],
    finish: Callable[..., Any],
    *,
    positional: bool = False,
    update: Callable[..., Any] | None = None,
    share: Callable[..., Any] | None = None,
) -> Reducer:
    """A commutative reducer of pytrees, from the functions for one array, whose state is a `kind`."""

    def over_states(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *trees: jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, kind))

    def lift_all(element: Any, *position: Any) -> Any:
        return jax.tree.map(lambda x: lift(jnp.asarray(x), *position), element)

    def update_all(state: Any, element: Any, *position: Any) -> Any:
        assert update is not None
        return over_states(lambda old, x: update(old, jnp.asarray(x), *position))(state, element)

    return Reducer(
        over_states(combine),
        over_states(identity),
        lift_all,
        over_states(finish),
        commutative=True,
        positional=positional,
        update=update and update_all,
        share=share and over_states(share),
    )


def zeros(state: Any) -> Any:
    return jax.tree.map(lambda leaf: 0, state)


def inexact(x: Any) -> Any:
    """`x` as floats or complex numbers of at least 32 bits."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return x
    return x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def widened(x: Any) -> Any:
    """`x` in the dtype that `jnp.sum` returns, but at least float32 for floats."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return inexact(x)
    unsigned = jnp.issubdtype(x.dtype, jnp.unsignedinteger)
    return x.astype(jax.dtypes.canonicalize_dtype(np.uint64 if unsigned else np.int64))


def real(name: str, x: Any) -> Any:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"reducer {name} needs real elements, but xs or the prologue gives {x.dtype}")
    return x


def pair(name: str, fields: str, element: Any) -> tuple[Any, Any]:
    if not isinstance(element, tuple | list) or len(element) != 2:
        raise TypeError(
            f"reducer {name} needs each element to be a pair {fields}, but xs or the prologue gives "
            f"{jax.tree.structure(element)}"
        )
    return element[0], element[1]
