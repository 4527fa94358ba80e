"""Spells out the sums in `Loop.recomputed`, so that XLA rounds them alike in every loop."""

from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.equations import rebind, reduced_size
from jaxfold._loop.spec import wide
from jaxfold._types import Arrays


def in_fixed_order(lengths: Collection[int], eqn: JaxprEqn, inputs: Arrays) -> list[jax.Array]:
    """`rebind`, with no product fused into a sum, and with the sums of these lengths as trees."""
    name, length = eqn.primitive.name, reduced_size(eqn)
    if len(eqn.outvars) != 1 or not jnp.issubdtype(dtype := aval_of(eqn.outvars[0]).dtype, jnp.floating):
        return rebind(eqn, inputs)
    if name in ("mul", "square", "integer_pow"):
        return [_rounded(*rebind(eqn, inputs))]
    if name not in ("dot_general", "reduce_sum") or length not in lengths:
        return rebind(eqn, inputs)
    summed, batches = eqn.params.get("dimension_numbers") or ([eqn.params["axes"]], [()])

    def terms_first(x: jax.Array, dims: Sequence[int], batch: Sequence[int]) -> jax.Array:
        moved = jnp.moveaxis(x.astype(wide(dtype)), [*dims, *batch], range(len(dims) + len(batch)))
        return moved.reshape(length, *moved.shape[len(dims) :])

    terms, *others = map(terms_first, inputs, summed, batches)
    for right in others:
        shared = 1 + len(batches[0])
        left = lax.expand_dims(terms, range(terms.ndim, terms.ndim + right.ndim - shared))
        terms = _rounded(left * lax.expand_dims(right, range(shared, terms.ndim)))
    return [_tree_sum(terms).astype(dtype)]


def _rounded(product: jax.Array) -> jax.Array:
    """The same numbers, behind a test that no compiler fuses through."""
    return jnp.where(product != product, jnp.nan, product)


def _tree_sum(terms: jax.Array) -> jax.Array:
    half, is_odd = divmod(len(terms), 2)
    if not half:
        return terms[0]
    total = _tree_sum(terms[:half] + terms[half : 2 * half])
    return total + terms[-1] if is_odd else total
