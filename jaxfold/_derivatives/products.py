"""Takes the cotangents of a recurrence's weights out of its backward walk.

For `h = tanh(h @ w + x)`, each step adds the outer product of `h` and the dot's cotangent to that of `w`. The walk only
stacks those two. Over all the steps and points they then make one matrix product, which is XLA's to compute.
"""

from collections.abc import Sequence
from typing import NamedTuple

import jax
from jax.extend.core import JaxprEqn, Var

from jaxfold._derivatives.calculus import Terms, pick, replaced
from jaxfold._derivatives.cuts import upstream
from jaxfold._derivatives.flow import any_result_sources, own_sources
from jaxfold._derivatives.widening import widely
from jaxfold._jaxpr.atoms import aval_of, variables
from jaxfold._jaxpr.equations import reduced_size
from jaxfold._loop import meshless
from jaxfold._loop.dims import Dims, leading
from jaxfold._loop.grid import over_axes
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.spec import Loop, Part, plain
from jaxfold._types import Arrays

_LEAST_TERMS, _LEAST_WEIGHTS = 8, 256  # Smaller weights are summed as well by a kernel.


class WeightedDot(NamedTuple):
    """A dot of a factor that depends on the state, and weights that are the same at each step."""

    eqn: JaxprEqn
    factor: Var
    weights: Var

    @property
    def result(self) -> Var:
        return self.eqn.outvars[0]


def products_of(loop: Loop, cut: Sequence[Var]) -> list[WeightedDot]:
    """Those whose weights are among the prologue's results `cut`, and are read by nothing else."""
    step, found = loop.part("step"), []
    for weights in cut if not loop.combine and not loop.key else ():
        readers = [
            eqn for eqn in step.jaxpr.eqns if weights in variables(eqn.invars) and eqn.outvars[0] in step.stateful
        ]
        are_dots = all(eqn.primitive.name == "dot_general" and reduced_size(eqn) >= _LEAST_TERMS for eqn in readers)
        is_fixed = len(loop.grid) not in loop.axes_of(upstream(step, [weights]))
        is_large = aval_of(weights).size >= _LEAST_WEIGHTS
        if are_dots and is_fixed and is_large and weights not in variables(step.jaxpr.outvars):
            found += [
                WeightedDot(e, next(v for v in variables(e.invars) if v is not weights), weights) for e in readers
            ]
    return found


def layout(loop: Loop) -> Dims:
    """Of the stacked factors and cotangents."""
    return leading([len(loop.grid), *range(len(loop.grid))], len(loop.extents))


def weight_cotangents(
    loop: Loop, products: Sequence[WeightedDot], factors: Arrays, seeds: Arrays, wanted: Sequence[int]
) -> Terms:
    """Both arrays of each product hold zeros where no step ran."""
    if not products:
        return []
    step, given = loop.part("step"), [Var(product.factor.aval) for product in products]
    eqns = [eqn for eqn in step.jaxpr.eqns if not step.stateful.reach(eqn.invars)]
    for (eqn, factor, _), var in zip(products, given):
        eqns.append(eqn.replace(invars=[var if atom is factor else atom for atom in eqn.invars]))
    dots = step.rebuilt([*step.jaxpr.invars[: len(step.uses)], *given], [each.result for each in products], eqns)
    wanted = [number for number in wanted if number in any_result_sources(dots, own_sources(len(given)))]
    operands = [*pick(loop.operands, dots.uses), *(Operand(factor, layout(loop)) for factor in factors)]
    moving, axes = list(map(dots.uses.index, wanted)), [len(loop.grid), *range(len(loop.grid))]

    def cotangents(arrays: Arrays, seeds: Arrays) -> list[jax.Array]:
        def everywhere(*weights: jax.Array) -> list[jax.Array]:
            held = [operand.holding(array) for operand, array in zip(operands, replaced(arrays, moving, weights))]
            return over_axes(lambda at: meshless.evaluate(dots.jaxpr, (), *Views(at)), held, axes, loop.extents)

        results, transposed = jax.vjp(everywhere, *pick(arrays, moving))
        return widely(lambda given: transposed(given), results, seeds)

    arrays = [operand.array for operand in operands]
    closed, _ = meshless.trace(cotangents, list(map(plain, arrays)), list(map(plain, seeds)))
    return list(zip(wanted, Part(closed.jaxpr, ())({}, arrays, seeds)))
