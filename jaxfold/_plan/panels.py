"""Sums of long rows times costly weights, as in the gradient of a cross-entropy, a panel of points at a time.

Take `sum(softmax(h @ w.T)[j] * w[j] for j)`, with 2048 elements in each `w[j]`. No task can hold those sums for many
points, and one that took a part of the row would compute every logit again. So a first kernel stores the weights of a
few hundred points, and a second is a plain matrix product, whose tiles fit in registers.
"""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._loop.dims import COUNT, index_dtype, leading
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import no_state
from jaxfold._plan.calls import repeated
from jaxfold._schedule.planned import Planned
from jaxfold._schedule.weights import panel_axis, weighted_rows
from jaxfold._types import Arrays


def in_panels(loop: Planned, points: int) -> Arrays:
    """The last panel overlaps the one before it, and writes the same values again."""
    axis = panel_axis(loop)
    if points >= (extent := loop.grid[axis]):
        return _by_table(loop, axis)

    def part(operand: Operand, start: jax.Array) -> Operand:
        if (dim := operand.dims[axis]) == COUNT:
            return operand.holding(operand.array + start.astype(operand.value.dtype))
        return operand if dim is None else operand.holding(lax.dynamic_slice_in_dim(operand.array, start, points, dim))

    def fill(number: jax.Array, outputs: Arrays) -> Arrays:
        start = jnp.minimum(number.astype(index_dtype(extent + points)) * points, extent - points)
        grid = (*loop.grid[:axis], points, *loop.grid[axis + 1 :])
        panel = loop.replace(grid=grid, operands=tuple(part(operand, start) for operand in loop.operands))
        return [
            own if (dim := dims[axis]) is None else lax.dynamic_update_slice_in_dim(whole, own, start, dim)
            for whole, own, dims in zip(outputs, _by_table(panel, axis), loop.out_dims)
        ]

    return repeated(-(-extent // points), fill, [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals])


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
