"""Checks of elements and of sizes. Every error names the argument."""

import operator
from typing import SupportsIndex

import jax
import jax.numpy as jnp

from jaxfold._types import Tree


def real(name: str, x: jax.Array) -> jax.Array:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"reducer {name} needs real elements, but xs or the prologue gives {x.dtype}")
    return x


def pair(name: str, fields: str, element: Tree) -> tuple[Tree, Tree]:
    if not isinstance(element, tuple | list) or len(element) != 2:
        raise TypeError(
            f"reducer {name} needs each element to be a pair {fields}, but xs or the prologue gives "
            f"{jax.tree.structure(element)}"
        )
    return element[0], element[1]


def static_int(name: str, value: object, *, least: int | None = None) -> int:
    try:
        number = operator.index(value) if isinstance(value, SupportsIndex) else None
    except TypeError:
        number = None
    if number is None or isinstance(value, bool):
        raise TypeError(f"{name} must be an int that is known while tracing (static under jit), got {value!r}")
    if least is not None and number < least:
        raise ValueError(f"{name} must be at least {least}, got {number}")
    return number
