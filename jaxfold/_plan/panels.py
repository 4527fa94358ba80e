"""Sums of long rows times costly weights, as in the gradient of a cross-entropy, a panel of points at a time.

Take `sum(softmax(h @ w.T)[j] * w[j] for j)`, with 2048 elements in each `w[j]`. No task can hold those sums for many
points, and one that took a part of the row would compute every logit again. So a first kernel stores the weights of a
few hundred points, and a second is a plain matrix product, whose tiles fit in registers.
"""

import functools

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import leading
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.rewrite import by_panels
from jaxfold._loop.spec import no_state
from jaxfold._plan.calls import repeated
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.weights import panel_axis, weighted_rows
from jaxfold._types import Arrays


def in_panels(loop: Planned, points: int) -> Arrays:
    run = functools.partial(_by_table, axis=(axis := panel_axis(loop)))
    return run(loop) if points >= loop.grid[axis] else by_panels(loop, axis, points, run, repeated)


def _by_table(loop: Planned, axis: int) -> Arrays:
    lift, terms = loop.part("lift"), weighted_rows(loop, axis)
    assert terms is not None
    weights = lift.rebuilt(lift.jaxpr.invars, [term.weight for term in terms], lift.jaxpr.eqns)
    # The points lie side by side, since a tile's steps may start anywhere.
    dims = leading(sorted(range(len(loop.extents)), key=lambda n: n == axis), len(loop.extents))
    stacking = loop.without_combine().replace(
        enter=no_state,
        step=lambda views, _: [weight.astype(term.dtype) for weight, term in zip(weights(views), terms)],
        leave=lambda views, _: [],
        final_dims=(),
        stacked_dims=(dims,) * len(terms),
    )
    # A kernel fetches ahead only what no kernel of its own call writes.
    summing, tables = loop.with_operands(Operand(table, dims) for table in lax.optimization_barrier(stacking.bind()))

    def products(views: Views) -> list[jax.Array]:
        outer = lambda weight, row: lax.dot_general(
            weight, row, (((), ()), ((), ())), lax.Precision.DEFAULT, jnp.float32
        )
        pairs = zip(views[tables], terms)
        return [w if term.row is None else outer(w, views[term.row].astype(term.dtype)) for w, term in pairs]

    summing = summing.replace(step=None, lift=products, recomputed=()).traced()
    finals = range(loop.final_count)
    return [summing.only([other == number for other in finals]).bind()[0] for number in finals]
