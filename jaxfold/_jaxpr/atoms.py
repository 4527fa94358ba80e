"""The variables and literals of a jaxpr."""

from collections.abc import Iterable
from typing import TypeAlias, cast

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Literal, Var

Atom: TypeAlias = Var | Literal


def aval_of(atom: Atom) -> ShapedArray:
    """The type of an array in a jaxpr, which JAX declares without its shape and dtype."""
    return cast(ShapedArray, atom.aval)


def variables(atoms: Iterable[Atom]) -> list[Var]:
    """Only these can be hashed."""
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def holds_floats(atom: Atom) -> bool:
    """Whether it is a real or complex array. A token has no dtype."""
    return hasattr(atom.aval, "dtype") and jnp.issubdtype(aval_of(atom).dtype, jnp.inexact)


def as_array(literal: Literal) -> jax.Array:
    return jnp.asarray(literal.val, aval_of(literal).dtype)
