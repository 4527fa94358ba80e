"""The differentiation rules, and `jaxfold_linear`, the primitive that stands for a loop's tangents.

It is lowered, batched and differentiated by expanding it into the tangent loop. It exists to be transposed, and so
that a `custom_vjp` inside a loop never meets forward mode.
"""

import functools
import itertools
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Effect, JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxfold._compat import Pruned, dce_rule
from jaxfold._derivatives.calculus import (
    added,
    jvp_of,
    leaves_read,
    nonzero,
    pick,
    push,
    replaced,
    selected,
    transpose_of,
)
from jaxfold._derivatives.flow import flow_of, reached
from jaxfold._derivatives.hoisting import (
    computed_tables,
    reads_before_branches,
    with_limits_stored,
    with_tables_as_operands,
)
from jaxfold._derivatives.linear import Linear
from jaxfold._derivatives.prepare import can_use_share, splits_ties, with_forward_rules
from jaxfold._derivatives.recomputed import recomputed_sums
from jaxfold._derivatives.storing import dots_worth_stacking, dots_worth_storing, recalling, stacking, with_dots_stored
from jaxfold._derivatives.tangent import output_tangents
from jaxfold._derivatives.transpose import operand_terms
from jaxfold._jaxpr.copies import copy_among
from jaxfold._loop import meshless
from jaxfold._loop.batches import batched_where_reached, with_batch_axis
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.ending import with_known_end
from jaxfold._loop.inline import EXPANSIONS, flatten, has_backward_rule
from jaxfold._loop.operands import Handle, Operand, Views
from jaxfold._loop.peel import peel, peel_flat
from jaxfold._loop.reach import varying_outputs
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._types import Arrays, Params

# Its parameters are the fields of `Linear`. It takes the loop's values, then the tangents of `moving_arrays`.
linear_p = Primitive("jaxfold_linear")
linear_p.multiple_results = True


def _loop_jvp(primals: Arrays, tangents: Arrays, *, loop: Loop) -> tuple[Arrays, Sequence[jax.Array | ad.Zero]]:
    given = nonzero(tangents)
    tangent_of = {o.array_id: given[number] for o, number in zip(loop.operands, loop.array_numbers) if number in given}
    loop = loop.with_values([jnp.asarray(primal) for primal in primals])
    loop = reads_before_branches(flatten(with_known_end(loop), nested=peel))
    if names := [name for name in ("step", "lift") if getattr(loop, name) and computed_tables(loop, name)]:
        hoisted = lambda values: dispatch(with_tables_as_operands(loop.with_values(values), names))
        return jvp_of(hoisted, loop.values, given)
    if dots := dots_worth_storing(loop):
        return jvp_of(lambda values: dispatch(with_dots_stored(loop.with_values(values), dots)), loop.values, given)
    loop = peel_flat(with_limits_stored(loop))
    moving = [number for number, operand in enumerate(loop.operands) if operand.array_id in tangent_of]
    results = reached(flow_of(loop).outputs, moving)
    outputs, linear = _linearize(loop, moving, results)
    moved: list[jax.Array | ad.Zero] = [ad.Zero(jax.typeof(output).to_tangent_aval()) for output in outputs]
    if results:
        ids = pick(loop.per_array(operand.array_id for operand in loop.operands), linear.moving_arrays)
        moved = replaced(moved, results, _bind(linear, [*linear.loop.values, *(tangent_of[each] for each in ids)]))
    return outputs, moved


def _bind(linear: Linear, values: Arrays) -> list[jax.Array]:
    return linear_p.bind(*values, **linear._replace(loop=linear.loop.abstract)._asdict())


def _linearize(loop: Loop, moving: Sequence[int], results: Sequence[int]) -> tuple[list[jax.Array], Linear]:
    """Runs the loop, keeping what its derivative needs of the final state."""
    is_second, uses_share = bool(loop.recomputed), can_use_share(loop, moving)
    loop = loop.replace(recomputed=recomputed_sums(loop))
    if is_second and not uses_share and splits_ties(loop):
        loop = loop.without_combine()
    avals, finals = loop.state_avals, loop.final_count
    kept = without_printing(loop if uses_share else loop.replace(lift=None, share=None))
    kept = kept.replace(derivative=True, note="")
    linear = Linear(kept, tuple(moving), tuple(results), (), ())
    leave, step, live = loop.part("leave"), loop.part("step"), linear.moving_leaves

    def leave_tangents(views: Views, of_views: Arrays, of_state: Arrays, state: Arrays) -> list[jax.Array]:
        return push(selected(leave, linear.finals), [views, state], [moving, live], [of_views, of_state])[1]

    moving_views = [loop.operands[number].view for number in moving]
    needed = set(leaves_read(leave_tangents, loop, moving_views, pick(avals, live), avals))
    if kept.share:
        needed |= set(leaves_read(selected(kept.share, live), loop, avals, avals))
    state = leave.jaxpr.invars[len(leave.uses) :]
    totals = {leaf: copy_among(leave.jaxpr, state[leaf], leave.jaxpr.outvars) for leaf in sorted(needed)}
    extra = [leaf for leaf, output in totals.items() if output is None]
    totals |= {leaf: finals + number for number, leaf in enumerate(extra)}

    # A stacked output that is a state leaf need not be stacked again, if no step is skipped.
    history = {}
    if not (loop.guard or loop.bounds or loop.key):
        for leaf, var in enumerate(step.jaxpr.outvars[: len(avals)]):
            if (output := copy_among(step.jaxpr, var, step.jaxpr.outvars[len(avals) :])) is not None:
                history[leaf] = finals + len(extra) + output

    dots = dots_worth_stacking(loop) if results else []
    primal = with_forward_rules(stacking(loop, dots) if dots else loop, moving)
    wider = primal.replace(
        leave=lambda views, state: [*primal.leave(views, state), *pick(state, extra)],
        final_dims=(*loop.out_dims[:finals], *[loop.grid_dims] * len(extra)),
    )
    outputs = dispatch(wider)
    if dots:
        outputs, kept = outputs[: -len(dots)], recalling(kept, dots, outputs[-len(dots) :])
    saved = list(dict.fromkeys(output for output in (*totals.values(), *history.values()) if output is not None))
    kept, handles = kept.with_operands(Operand(outputs[output], wider.out_dims[output]) for output in saved)
    handle_of: dict[int | None, Handle] = dict(zip(saved, handles))
    return outputs[:finals] + outputs[finals + len(extra) :], linear._replace(
        loop=kept,
        totals=tuple(handle_of.get(totals.get(leaf)) for leaf in range(len(avals))),
        history=tuple(handle_of.get(history.get(leaf)) for leaf in range(len(avals))),
    )


def _loop_transpose(cotangents: Arrays, *values: jax.Array, loop: Loop) -> list[jax.Array | None]:
    """For a loop that is linear in some operands, as in a `custom_jvp` rule."""
    return transpose_of(lambda arrays: loop.with_values(arrays).bind(), values, cotangents)


def _linear(params: Params) -> Linear:
    return Linear(**params)


def _unpack(values: Arrays, params: Params) -> tuple[Linear, dict[int, jax.Array]]:
    """The map with its arrays, and the tangent of each moving operand."""
    linear = _linear(params)
    count = len(linear.loop.values)
    values = [value if ad.is_undefined_primal(value) else jnp.asarray(value) for value in values]
    of_arrays = dict(zip(linear.moving_arrays, values[count:], strict=True))
    tangents = {number: of_arrays[linear.loop.array_numbers[number]] for number in linear.moving}
    return linear._replace(loop=linear.loop.with_values(values[:count])), tangents


def _expand(*values: jax.Array, **params: object) -> list[jax.Array]:
    linear, tangents = _unpack(values, params)
    return output_tangents(linear, pick(tangents, linear.moving))


def _abstract_eval(
    *operands: ShapedArray, loop: Loop, results: Sequence[int], **_: object
) -> tuple[list[ShapedArray], frozenset[Effect]]:
    return meshless.result_types(pick(loop.out_avals, results), operands), loop.effects


def _batch(values: Arrays, dims: Sequence[int | None], **params: object) -> tuple[list[jax.Array], list[int | None]]:
    linear = _linear(params)
    loop = linear.loop

    def run(kept: Sequence[bool], values: Arrays, is_batched: bool) -> list[jax.Array]:
        chosen = linear._replace(results=tuple(itertools.compress(linear.results, kept)))
        if not any(kept) or not is_batched:
            return _bind(chosen, values) if any(kept) else []
        if has_backward_rule(eqn for _, part in loop.functions() for eqn in part.jaxpr.eqns):
            return _with_batch_axis(chosen, values, dims)
        return jax.vmap(functools.partial(_expand, **chosen._asdict()), tuple(dims))(*values)

    owners = [*range(len(loop.values)), *linear.moving_arrays]
    batched = {owner for owner, dim in zip(owners, dims) if dim is not None}
    varies = varying_outputs(loop, [number for number, array in enumerate(loop.array_numbers) if array in batched])
    return batched_where_reached(run, pick(varies, linear.results), values, dims)


def _with_batch_axis(linear: Linear, values: Arrays, dims: Sequence[int | None]) -> list[jax.Array]:
    """Stays transposable, at the cost of giving an array and its tangent the batch if either has it."""
    size = next(value.shape[dim] for value, dim in zip(values, dims) if dim is not None)
    values, dims, count = list(values), list(dims), len(linear.loop.values)
    for pair in zip(linear.moving_arrays, range(count, len(values))):
        for number in pair if pick(dims, pair) != [None, None] else ():
            values[number], dims[number] = batching.bdim_at_front(values[number], dims[number], size), 0
    return _bind(linear._replace(loop=with_batch_axis(linear.loop, values[:count], dims[:count])), values)


def _jvp(primals: Arrays, tangents: Arrays, **params: object) -> tuple[Arrays, Arrays]:
    return jvp_of(lambda values: _expand(*values, **params), primals, nonzero(tangents))


def _transpose(cotangents: Arrays, *values: jax.Array, **params: object) -> list[jax.Array | None]:
    linear, tangents = _unpack(values, params)
    given = {linear.results[number]: jnp.asarray(value) for number, value in nonzero(cotangents).items()}
    unknown = [number for number, tangent in tangents.items() if ad.is_undefined_primal(tangent)]
    narrowed = linear._replace(moving=tuple(unknown), results=tuple(given))
    terms = operand_terms(narrowed, list(given.values())) if given else []
    totals = added((linear.loop.array_numbers[number], term) for number, term in terms)
    dtypes = [value.dtype for value in linear.loop.values]
    return [None] * len(dtypes) + [totals[n].astype(dtypes[n]) if n in totals else None for n in linear.moving_arrays]


def _dce(used_outputs: Sequence[bool], eqn: JaxprEqn) -> Pruned:
    kept = [number for number, is_used in enumerate(used_outputs) if is_used]
    if not kept:
        return [False] * len(eqn.invars), None
    parameters = {**eqn.params, "results": tuple(pick(eqn.params["results"], kept))}
    return [True] * len(eqn.invars), eqn.replace(outvars=pick(eqn.outvars, kept), params=parameters)


EXPANSIONS[linear_p] = _expand
linear_p.def_impl(_expand)
linear_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(linear_p, meshless.lower_fun(_expand))
batching.primitive_batchers[linear_p] = _batch
ad.primitive_jvps[linear_p] = _jvp
ad.primitive_transposes[linear_p] = _transpose
pe.dce_rules[linear_p] = dce_rule(_dce)
for _primitive in (fold_p, scatter_p):
    ad.primitive_jvps[_primitive] = _loop_jvp
    ad.primitive_transposes[_primitive] = _loop_transpose
