"""Reduces a block of steps at one point: first its pivots, and then the sums of its shares."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxfold._ir import algebra
from jaxfold._ir.nodes import Const
from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.copies import is_zero, keeps_elements, producer, source, spreads
from jaxfold._jaxpr.dependencies import NO_SOURCES, Dependencies
from jaxfold._jaxpr.equations import reduced_size
from jaxfold._loop.blocks import nonzero_results, pivots, step_shares
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop, Part
from jaxfold._types import Arrays, DType
from jaxfold._xla.rounding import Rounder

_OPERATIONS: dict[str, Callable[[jax.Array, jax.Array], jax.Array]] = {
    "add": lax.add,
    "mul": lax.mul,
    "max": lax.max,
    "min": lax.min,
    "and": lax.bitwise_and,
    "or": lax.bitwise_or,
}
_OWN = -1  # Stands for the dimensions of a view, beside the axes of the loop.

# Applies a function of the views to each step of the block.
OverSteps = Callable[[Callable[[Views], Arrays]], Arrays]


def neutral(name: str, dtype: DType) -> jax.Array:
    real = algebra.parts(algebra.neutral(name, str(dtype)))[0]
    assert isinstance(real, Const)
    return jnp.asarray(np.asarray(real.value, dtype))


def _masked(live: jax.Array | None, terms: jax.Array, fill: jax.Array) -> jax.Array:
    return terms if live is None else jnp.where(lax.expand_dims(live, range(1, terms.ndim)), terms, fill)


def _reduced(name: str, terms: jax.Array, live: jax.Array | None) -> jax.Array:
    name = algebra.OF_BOOLEANS.get(name, name) if terms.dtype.kind == "b" else name
    empty = neutral(name, terms.dtype)
    return lax.reduce(_masked(live, terms, empty), empty, _OPERATIONS[name], (0,))


class _Product(NamedTuple):
    """A term that is a scalar weight times an array, each shared along some axis. Its sum is a matrix product."""

    weight: Atom
    array: Atom
    precision: lax.PrecisionLike


class Shares:
    """How the steps of a flat loop with a `share` are summed."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.pivots = loop, pivots(loop) or {}
        count, self.terms = len(loop.state_avals), step_shares(loop)
        self.rounder, axes = Rounder(loop.recomputed, self.terms), range(len(loop.extents))
        own = [
            {a for a in axes if loop.operands[n].dims[a] is not None and loop.extents[a] > 1} for n in self.terms.uses
        ]
        grid = frozenset(axis for axis in axes[:-1] if loop.grid[axis] > 1)
        self._axes = Dependencies(self.terms.jaxpr, [*map(frozenset, own), *[grid] * count])
        summed = (leaf for leaf in range(count) if not self.pivots.get(leaf))
        self._products = {leaf: found for leaf in summed if (found := self._product(self.terms.jaxpr.outvars[leaf]))}

    @property
    def has_products(self) -> bool:
        return bool(self._products) or self.rounder.has_products

    def is_plain_product(self, side: int) -> bool:
        """Whether all that the loop sums is one matrix product of scalars, with so many rows and columns at least."""
        loop, summed = self.loop, nonzero_results(self.terms)
        if loop.key or loop.guard or loop.bounds or self.pivots or len(summed) != 1 or summed != [*self._products]:
            return False
        weight, array = (self._axes[atom] for atom in self._products[summed[0]][:2])
        are_long = (any(loop.extents[axis] >= side for axis in own) for own in (weight - array, array - weight))
        return all(are_long) and all(loop.operands[number].view.size == 1 for number in self.terms.uses)

    def elements(self, grid: Sequence[int]) -> int:
        """Of the largest array that one step makes over such a grid."""
        factors = [atom for product in self._products.values() for atom in product[:2]]
        results = [atom for leaf, atom in enumerate(self.terms.jaxpr.outvars) if leaf not in self._products]
        made = self._only([*factors, *results]).jaxpr
        arrays = [(var, self.rounder.stored_terms(eqn)) for eqn in made.eqns for var in eqn.outvars]

        def size(atom: Atom, terms: int) -> int:
            points = math.prod(extent for axis, extent in enumerate(grid) if axis in self._axes[atom])
            return aval_of(atom).size * terms * points * (len(grid) in self._axes[atom])

        return max([1, *(size(*each) for each in arrays), *(size(atom, 1) for atom in made.outvars)])

    def _only(self, atoms: Sequence[Atom]) -> Part:
        return self.terms.rebuilt(self.terms.jaxpr.invars, atoms, self.terms.jaxpr.eqns)

    def _product(self, result: Atom) -> _Product | None:
        jaxpr, aval = self.terms.jaxpr, aval_of(result)
        eqn = _last_operation(jaxpr, result)
        if eqn is None or not _multiplies(eqn) or aval.dtype not in (jnp.float32, jnp.float64):
            return None
        weight, array = sorted((source(jaxpr, atom, spreads) for atom in eqn.invars), key=lambda a: aval_of(a).size)
        along = [self._axes[atom] | ({_OWN} if aval_of(atom).size > 1 else NO_SOURCES) for atom in (weight, array)]
        crosses = along[0] - along[1] and along[1] - along[0] and len(self.loop.grid) in along[0] & along[1]
        fits = aval_of(weight).size == 1 and aval_of(array).size == aval.size
        return _Product(weight, array, eqn.params.get("precision", "highest")) if crosses and fits else None

    def of_block(self, over_steps: OverSteps, live: jax.Array | None) -> tuple[list[jax.Array], jax.Array]:
        """Its state, and whether that is in doubt: for its rounding, or since a masked weight may have met a NaN."""
        parts = over_steps(functools.partial(self.rounder.call, self.loop.part("lift")))
        total = [jnp.zeros(aval.shape, aval.dtype) for aval in self.loop.state_avals]
        for leaf, name in self.pivots.items():
            total[leaf] = _reduced(name, parts[leaf], live) if name else self._sum(leaf, over_steps, total, live)
        rest = {leaf: self._sum(leaf, over_steps, total, live) for leaf in range(len(total)) if leaf not in self.pivots}
        state = [rest.get(leaf, own) for leaf, own in enumerate(total)]
        doubts = [jnp.isnan(state[leaf]).any() for leaf in self._products if live is not None]
        if self.rounder.has_products:
            doubts.append(_reduced("or", over_steps(lambda views: [self.rounder.matters(views, total)])[0], live))
        return state, functools.reduce(jnp.logical_or, doubts, jnp.zeros((), bool))

    def _sum(self, leaf: int, over_steps: OverSteps, total: Arrays, live: jax.Array | None) -> jax.Array:
        product, aval = self._products.get(leaf), self.loop.state_avals[leaf]
        wanted = self._only(product[:2] if product else [self.terms.jaxpr.outvars[leaf]])
        values = over_steps(lambda views: self.rounder.call(wanted, views, total))
        if product is None:
            return _reduced("add", values[0], live)
        weights, rows = (value.reshape(len(value), -1).astype(aval.dtype) for value in values)
        weights = _masked(live, weights[:, 0], jnp.zeros((), aval.dtype))
        return jnp.dot(weights, rows, precision=product.precision).reshape(aval.shape)


def _last_operation(jaxpr: Jaxpr, atom: Atom) -> JaxprEqn | None:
    """Adding a zero, such as the compensation of a single term, is none."""
    eqn = producer(jaxpr, source(jaxpr, atom, keeps_elements))
    if eqn is not None and eqn.primitive is lax.add_p:
        for term, other in eqn.invars, eqn.invars[::-1]:
            if is_zero(jaxpr, other):
                return _last_operation(jaxpr, term)
    return eqn


def _multiplies(eqn: JaxprEqn) -> bool:
    return eqn.primitive is lax.mul_p or (eqn.primitive is lax.dot_general_p and reduced_size(eqn) == 1)
