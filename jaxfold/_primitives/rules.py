"""Abstract evaluation, eager evaluation, batching and dead-code elimination."""

import functools
from collections.abc import Hashable, Sequence

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend import source_info_util
from jax.extend.core import Effect, JaxprEqn, Primitive
from jax.interpreters import batching
from jax.interpreters import partial_eval as pe

from jaxfold._compat import Pruned, dce_rule
from jaxfold._loop import meshless
from jaxfold._loop.batches import batch_places, batched_where_reached, with_batch_axis
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.reach import varying_outputs
from jaxfold._loop.rewrite import without_printing
from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._primitives.sharding import sharded_p
from jaxfold._types import Arrays


def _abstract_eval(*operands: ShapedArray, loop: Loop) -> tuple[list[ShapedArray], frozenset[Effect]]:
    return meshless.result_types(loop.out_avals, operands), loop.effects


class _ByStructure:
    """Makes loops that compute the same thing one cache key."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.key = loop, (fingerprint(loop), loop.array_numbers)
        self.traceback = source_info_util.current().traceback  # `jit` hides the frames around it.

    def __hash__(self) -> int:
        return hash(self.key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByStructure) and (self.key, self.loop.tuning) == (other.key, other.loop.tuning)


@functools.partial(jax.jit, static_argnums=(0, 1, 2))
def _jaxfold_call(
    primitive: Primitive, key: _ByStructure, params: tuple[tuple[str, Hashable], ...], *operands: jax.Array
) -> list[jax.Array]:
    with source_info_util.user_context(key.traceback):
        return primitive.bind(*operands, loop=key.loop, **dict(params))


def _impl(primitive: Primitive, *operands: jax.Array, loop: Loop, **params: Hashable) -> list[jax.Array]:
    # Each of these settings would make `jit` run the primitive eagerly, which is this function again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jaxfold_call(primitive, _ByStructure(loop), tuple(params.items()), *operands)
    for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        inexact = (result for result in results if jnp.issubdtype(result.dtype, jnp.inexact))
        if getattr(jax.config, f"jax_debug_{kind}s") and any(test(result).any() for result in inexact):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {loop.primitive.name}")
    return results


def _batch(
    values: Arrays, batch_dims: Sequence[int | None], *, loop: Loop, **_: object
) -> tuple[list[jax.Array], list[int | None]]:
    def run(kept: Sequence[bool], values: Arrays, is_batched: bool) -> list[jax.Array]:
        if is_batched:
            chosen = loop if all(kept) else loop.only(kept)
            return dispatch(with_batch_axis(chosen, values, batch_dims, batch_places(chosen, batch_dims)))
        return dispatch(without_printing(loop).only(kept).with_values(values))

    varies = varying_outputs(loop, [n for n, dim in enumerate(loop.per_operand(batch_dims)) if dim is not None])
    return batched_where_reached(run, varies, values, batch_dims, batch_places(loop, batch_dims))


def _dce(used_outputs: Sequence[bool], eqn: JaxprEqn) -> Pruned:
    if not any(used_outputs) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if all(used_outputs):
        return [True] * len(eqn.invars), eqn
    loop = eqn.params["loop"].only(used_outputs)
    smaller = loop.pruned()
    used = smaller.per_array(loop.array_numbers[number] for number in loop.used_operands)
    types = [atom.aval for atom in eqn.invars]
    if any(map(meshless.is_split, types)) and not any(meshless.is_split(types[number]) for number in used):
        return [True] * len(eqn.invars), eqn  # The outputs take their types from the operands that would go.
    return [number in used for number in range(len(eqn.invars))], eqn.replace(
        invars=[eqn.invars[number] for number in used],
        outvars=[var for var, is_used in zip(eqn.outvars, used_outputs) if is_used],
        params={**eqn.params, "loop": smaller},
    )


for _primitive in (fold_p, scatter_p):
    _primitive.def_effectful_abstract_eval(_abstract_eval)
for _primitive in (fold_p, scatter_p, sharded_p):
    _primitive.def_impl(functools.partial(_impl, _primitive))
    batching.primitive_batchers[_primitive] = _batch
    pe.dce_rules[_primitive] = dce_rule(_dce)
