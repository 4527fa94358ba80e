"""Lets XLA take the recomputed dots of a block as matrix products, wherever their rounding cannot matter.

XLA may add a dot's terms in another order in each loop of a derivative, and at large logits that spoils
`exp(logit - saved peak)`. So what enters each exponential is also computed from dots that are moved up and down by
more than such an error. If that shows, the block is taken again with its sums in a fixed order.
"""

import functools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.dependencies import Dependencies, Sources, mixing
from jaxfold._jaxpr.equations import MATRIX_SIDE, rebind, reduced_size
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop.operands import Views
from jaxfold._loop.ordering import in_fixed_order
from jaxfold._loop.spec import Part, wide
from jaxfold._types import Arrays

_EXPONENTIALS = {"exp", "exp2", "expm1", "logistic", "pow"}
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge"}
_ERROR = 2  # Of a dot, in units of the last place of its factors' norms.
_HARMLESS = 2**12  # Units of the last place of 1. Standard attention reaches it where |q| |k| is 1000 after scaling.
_UNDERFLOW = -1100  # The exponential of anything below this is 0.


class Rounder:
    """Evaluates the functions of a loop whose `recomputed` sums have these lengths, and whose shares are `terms`."""

    def __init__(self, lengths: Sequence[int], terms: Part) -> None:
        self._lengths = lengths

        def rule(eqn: JaxprEqn, inputs: Sequence[Sources]) -> list[Sources]:
            return [frozenset({0})] if self._is_long_dot(eqn) else mixing(eqn, inputs)

        moved = Dependencies(terms.jaxpr, [frozenset()] * len(terms.jaxpr.invars), rule)
        reached = [eqn for eqn in terms.jaxpr.eqns if moved.reach(eqn.invars)]
        watched = [eqn.invars[-1] for eqn in reached if eqn.primitive.name in _EXPONENTIALS]
        self.has_products = bool(watched)
        watched += [eqn.outvars[0] for eqn in reached if eqn.primitive.name in _COMPARISONS]
        self._watched = terms.rebuilt(terms.jaxpr.invars, watched, terms.jaxpr.eqns)

    def _is_long_dot(self, eqn: JaxprEqn) -> bool:
        is_real = eqn.primitive is lax.dot_general_p and jnp.issubdtype(aval_of(eqn.outvars[0]).dtype, jnp.floating)
        return is_real and reduced_size(eqn) in self._lengths and reduced_size(eqn) >= MATRIX_SIDE

    def stored_terms(self, eqn: JaxprEqn) -> int:
        """For each element of the equation's result."""
        is_ordered = reduced_size(eqn) in self._lengths and not (self.has_products and self._is_long_dot(eqn))
        return reduced_size(eqn) if is_ordered else 1

    def call(self, part: Part, views: Views, *states: Arrays, shift: int = 0) -> list[jax.Array]:
        def apply(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
            if self.has_products and self._is_long_dot(eqn):
                return [_shifted_dot(eqn, inputs, shift)]
            return in_fixed_order(self._lengths, eqn, inputs) if self._lengths else rebind(eqn, inputs)

        return list(map(jnp.asarray, replay(part.jaxpr, (), part.arguments(views, *states), apply)))

    def matters(self, views: Views, total: Arrays) -> jax.Array:
        """Whether the rounding of this step's dots could show."""
        pairs = zip(*(self.call(self._watched, views, total, shift=shift) for shift in (-1, 1)))
        return functools.reduce(jnp.logical_or, (_differ(*pair).any() for pair in pairs))


def _shifted_dot(eqn: JaxprEqn, inputs: Arrays, shift: int) -> jax.Array:
    dtype, summed = aval_of(eqn.outvars[0]).dtype, eqn.params["dimension_numbers"][0]
    factors = [factor.astype(wide(dtype)) for factor in inputs]
    dot = functools.partial(rebind, eqn, precision=(lax.Precision.HIGHEST,) * 2, preferred_element_type=wide(dtype))
    (result,) = dot(factors)
    if shift:
        norms = [jnp.sqrt((factor**2).sum(dims, keepdims=True)) for factor, dims in zip(factors, summed)]
        result += shift * _ERROR * jnp.finfo(result.dtype).eps * dot(norms)[0]
    return result.astype(dtype)


def _differ(low: jax.Array, high: jax.Array) -> jax.Array:
    if not jnp.issubdtype(low.dtype, jnp.floating):
        return low != high
    gap = jnp.maximum(high, _UNDERFLOW) - jnp.maximum(low, _UNDERFLOW)
    return abs(gap) > _HARMLESS * jnp.finfo(wide(low.dtype)).eps
