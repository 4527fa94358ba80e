"""The differentiation rules, and `jaxfold_linear`, the primitive that stands for a loop's tangents.

It is lowered, batched and differentiated by expanding it into the tangent loop. It exists to be transposed, and so
that a `custom_vjp` inside a loop never meets forward mode.
"""

import functools
import itertools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import ad, batching, mlir
from jax.interpreters import partial_eval as pe

from jaxfold._compat import dce_rule
from jaxfold._derivatives.calculus import added, leaves_read, pick, push, replaced, selected, zeros
from jaxfold._derivatives.flow import flow_of, reached
from jaxfold._derivatives.hoisting import computed_tables, reads_before_branches, with_tables_as_operands
from jaxfold._derivatives.linear import Linear
from jaxfold._derivatives.prepare import can_use_share, peeled, with_forward_rules
from jaxfold._derivatives.recomputed import recomputed_sums
from jaxfold._derivatives.rows import rows_of
from jaxfold._derivatives.tangent import output_tangents
from jaxfold._derivatives.transpose import operand_terms
from jaxfold._jaxpr.copies import copy_among
from jaxfold._loop import binding, meshless
from jaxfold._loop.batches import batched_where_reached, with_batch_axis
from jaxfold._loop.dims import leading
from jaxfold._loop.inline import EXPANSIONS, flatten, has_backward_rule
from jaxfold._loop.peel import peel
from jaxfold._loop.reach import varying_outputs
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop, Operand, fold_p, scatter_p
from jaxfold._primitives.checks import check_as

# Takes the operands of the loop in `Linear`, then the tangents. Its parameters are the fields of `Linear`.
linear_p = Primitive("jaxfold_linear")
linear_p.multiple_results = True


def _loop_jvp(primals: Sequence[Any], tangents: Sequence[Any], *, loop: Loop) -> tuple[list[Any], list[Any]]:
    twins = loop.twins
    loop = reads_before_branches(flatten(loop.with_values([jnp.asarray(primal) for primal in primals]), nested=peel))
    given = {number: tangent for number, tangent in enumerate(tangents) if not _is_zero(tangent)}
    if names := [name for name in ("step", "lift") if getattr(loop, name) and computed_tables(loop, name)]:
        hoisted = lambda values: with_tables_as_operands(loop.with_values(values), names).bind()
        return push(hoisted, [loop.values], [list(given)], [list(given.values())])
    loop, origins = peeled(loop)
    given = {number: given[origin] for number, origin in enumerate(origins) if origin in given}
    moving = list(given)
    results = reached(flow_of(loop).outputs, moving)
    outputs, linear = _linearize(loop, moving, results)
    moved = [_zero_tangent(output) for output in outputs]
    if results:
        pairs = [(a, b) for a in moving for b in moving if (origins[a], origins[b]) in twins]
        parameters = linear._replace(loop=linear.loop.abstract, rows=rows_of(linear.loop, pairs))._asdict()
        moved = replaced(moved, results, linear_p.bind(*linear.loop.values, *pick(given, moving), **parameters))
    return outputs, moved


def _linearize(loop: Loop, moving: Sequence[int], results: Sequence[int]) -> tuple[list[Any], Linear]:
    """Runs the loop, keeping what its derivative needs of the final state."""
    loop = loop.replace(recomputed=recomputed_sums(loop))
    avals, finals = loop.state_avals, loop.final_count
    kept = without_printing(loop if can_use_share(loop, moving) else loop.replace(lift=None, share=None))
    kept = kept.replace(derivative=True)
    linear = Linear(kept, tuple(moving), tuple(results), (), ())
    leave, step, live = loop.part("leave"), loop.part("step"), linear.moving_leaves

    def leave_tangents(views: Sequence[Any], tangents: Sequence[Sequence[Any]], state: Sequence[Any]) -> list[Any]:
        return push(selected(leave, linear.finals), [views, state], [moving, live], tangents)[1]

    views = [operand.view for operand in loop.operands]
    needed = set(leaves_read(leave_tangents, views, [pick(views, moving), pick(avals, live)], avals))
    if kept.share:
        needed |= set(leaves_read(selected(kept.share, live), views, avals, avals))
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

    primal = with_forward_rules(loop, moving)
    grid_dims = leading(range(len(loop.grid)), len(loop.extents))
    wider = primal.replace(
        leave=lambda views, state: [*primal.leave(views, state), *pick(state, extra)],
        final_dims=(*loop.out_dims[:finals], *[grid_dims] * len(extra)),
    )
    outputs = wider.bind()
    saved = [output for output in (*totals.values(), *history.values()) if output is not None]
    numbers: dict[Any, int] = {output: len(loop.operands) + number for number, output in enumerate(saved)}
    return outputs[:finals] + outputs[finals + len(extra) :], linear._replace(
        loop=kept.with_operands(*(Operand(outputs[output], wider.out_dims[output]) for output in saved)),
        totals=tuple(numbers.get(totals.get(leaf)) for leaf in range(len(avals))),
        history=tuple(numbers.get(history.get(leaf)) for leaf in range(len(avals))),
    )


def _loop_transpose(cotangents: Sequence[Any], *values: Any, loop: Loop) -> list[Any]:
    """A loop that is linear in some operands, as in a `custom_jvp` rule, is its own derivative at zero."""
    unknown = [number for number, value in enumerate(values) if ad.is_undefined_primal(value)]
    at_zero = binding.alike(
        zeros(values[n].aval for n in unknown), meshless.varying_axes(values[n].aval for n in unknown)
    )
    _, transposed = jax.vjp(lambda *chosen: loop.with_values(replaced(values, unknown, chosen)).bind(), *at_zero)
    return replaced([None] * len(values), unknown, transposed(list(map(ad.instantiate_zeros, cotangents))))


def _is_zero(tangent: Any) -> bool:
    return isinstance(tangent, ad.Zero) or jax.typeof(tangent).dtype == jax.dtypes.float0


def _zero_tangent(value: Any) -> Any:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _unpack(values: Sequence[Any], parameters: dict[str, Any]) -> tuple[Linear, Sequence[Any]]:
    linear = Linear(**parameters)
    count = len(linear.loop.operands)
    values = [value if ad.is_undefined_primal(value) else jnp.asarray(value) for value in values]
    return linear._replace(loop=linear.loop.with_values(values[:count])), values[count:]


def _expand(*values: Any, **parameters: Any) -> list[Any]:
    return output_tangents(*_unpack(values, parameters))


def _abstract_eval(*operands: Any, loop: Loop, results: Sequence[int], **_: Any) -> tuple[list[Any], frozenset[Any]]:
    return binding.result_types(pick(loop.out_avals, results), operands), loop.effects


def _batch(
    values: Sequence[jax.Array], dims: Sequence[int | None], *, results: Sequence[int], **parameters: Any
) -> tuple[list[jax.Array], list[int | None]]:
    def run(kept: Sequence[bool], values: Sequence[jax.Array], is_batched: bool) -> list[jax.Array]:
        chosen = {**parameters, "results": tuple(itertools.compress(results, kept))}
        if not any(kept) or not is_batched:
            return linear_p.bind(*values, **chosen) if any(kept) else []
        if has_backward_rule(eqn for _, part in parameters["loop"].functions() for eqn in part.jaxpr.eqns):
            return _with_batch_axis(Linear(**chosen), values, dims)
        return jax.vmap(functools.partial(_expand, **chosen), tuple(dims))(*values)

    owners = [*range(len(parameters["loop"].operands)), *parameters["moving"]]
    varies = varying_outputs(parameters["loop"], [owner for owner, dim in zip(owners, dims) if dim is not None])
    return batched_where_reached(run, pick(varies, results), values, dims)


def _with_batch_axis(linear: Linear, values: Sequence[jax.Array], dims: Sequence[int | None]) -> list[jax.Array]:
    """Stays transposable, at the cost of giving an operand and its tangent the batch if either has it."""
    size = next(value.shape[dim] for value, dim in zip(values, dims) if dim is not None)
    values, dims, count = list(values), list(dims), len(linear.loop.operands)
    for pair in zip(linear.moving, range(count, len(values))):
        for number in pair if pick(dims, pair) != [None, None] else ():
            values[number], dims[number] = batching.bdim_at_front(values[number], dims[number], size), 0
    loop = with_batch_axis(linear.loop, values[:count], dims[:count])
    return linear_p.bind(*values, **linear._replace(loop=loop.abstract, rows=())._asdict())


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **parameters: Any) -> Any:
    moving = [number for number, tangent in enumerate(tangents) if not _is_zero(tangent)]
    return push(lambda values: _expand(*values, **parameters), [primals], [moving], [pick(tangents, moving)])


def _transpose(cotangents: Sequence[Any], *values: Any, **parameters: Any) -> list[Any]:
    linear, tangents = _unpack(values, parameters)
    given = {result: jnp.asarray(value) for result, value in zip(linear.results, cotangents) if not _is_zero(value)}
    unknown = [number for number, tangent in zip(linear.moving, tangents) if ad.is_undefined_primal(tangent)]
    narrowed = linear._replace(moving=tuple(unknown), results=tuple(given))
    totals = added(operand_terms(narrowed, list(given.values()))) if given else {}
    dtypes = [value.dtype for value in linear.loop.values]
    return [None] * len(dtypes) + [totals[n].astype(dtypes[n]) if n in totals else None for n in linear.moving]


def _dce(used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    kept = [number for number, is_used in enumerate(used_outputs) if is_used]
    if not kept:
        return [False] * len(eqn.invars), None
    parameters = {**eqn.params, "results": tuple(pick(eqn.params["results"], kept))}
    return [True] * len(eqn.invars), eqn.replace(outvars=pick(eqn.outvars, kept), params=parameters)


EXPANSIONS[linear_p] = _expand
check_as(linear_p, _expand)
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
