"""Primitives that kernels compute by way of simpler ones."""

from collections.abc import Callable

from jax.extend.core import JaxprEqn

from jaxfold._types import Arrays

Decomposition = Callable[..., Arrays]  # From the inputs of an equation to its results.
_RULES: dict[str, Callable[[JaxprEqn], Decomposition | None]] = {}


def decomposition(eqn: JaxprEqn) -> Decomposition | None:
    """None if the primitive has none, or none at this size."""
    rule = _RULES.get(eqn.primitive.name)
    return rule(eqn) if rule else None
