"""Abstract evaluation, eager evaluation, batching and dead-code elimination."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Primitive
from jax.interpreters import batching
from jax.interpreters import partial_eval as pe

from jaxfold._compat import dce_rule
from jaxfold._loop import binding, meshless
from jaxfold._loop.dims import after_insert
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.spec import Loop, Operand, fold_p, scatter_p
from jaxfold._primitives.sharding import sharded_p


def _abstract_eval(*operands: ShapedArray, loop: Loop) -> tuple[list[ShapedArray], frozenset[Any]]:
    return binding.result_types(loop.out_avals, operands), loop.effects


class _ByStructure:
    """Makes loops that compute the same thing one cache key."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.digest = loop, fingerprint(loop)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByStructure) and self.digest == other.digest


@functools.lru_cache(maxsize=1024)
def _jitted(primitive: Primitive, key: _ByStructure, **params: Any) -> Callable[..., Any]:
    def jaxfold_call(*operands: Any) -> Any:
        return primitive.bind(*operands, loop=key.loop, **params)

    return jax.jit(jaxfold_call)


def _impl(primitive: Primitive, *operands: Any, loop: Loop, **params: Any) -> Any:
    # Each of these settings would make `jit` run the primitive eagerly, which is this function again.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = _jitted(primitive, _ByStructure(loop), **params)(*operands)
    for kind, test in (("nan", jnp.isnan), ("inf", jnp.isinf)):
        inexact = (result for result in results if jnp.issubdtype(result.dtype, jnp.inexact))
        if getattr(jax.config, f"jax_debug_{kind}s") and any(test(result).any() for result in inexact):
            raise FloatingPointError(f"invalid value ({kind}) encountered in {loop.primitive.name}")
    return results


def with_batch_axis(loop: Loop, values: Sequence[Any], batch_dims: Sequence[int | None]) -> Loop:
    """Adds a first grid axis, which leads in every output. The functions are not touched."""
    size = next(value.shape[dim] for value, dim in zip(values, batch_dims) if dim is not None)
    operands = tuple(
        Operand(value, (dim, *(dims if dim is None else after_insert(dims, dim))))
        for (value, dims), dim in zip(loop.with_values(values).operands, batch_dims, strict=True)
    )
    return loop.replace(
        grid=(size, *loop.grid),
        operands=operands,
        keyed=tuple(axis + 1 for axis in loop.keyed),
        final_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.final_dims or ()),
        stacked_dims=tuple((0, *after_insert(dims, 0)) for dims in loop.stacked_dims or ()),
    )


def _batch(
    values: Sequence[Any], batch_dims: Sequence[int | None], *, loop: Loop, **_: Any
) -> tuple[list[Any], list[int]]:
    results = with_batch_axis(loop, values, batch_dims).bind()
    return results, [0] * len(results)


def _dce(used_outputs: Sequence[bool], eqn: JaxprEqn) -> tuple[list[bool], JaxprEqn | None]:
    if not any(used_outputs) and not eqn.effects:
        return [False] * len(eqn.invars), None
    if all(used_outputs):
        return [True] * len(eqn.invars), eqn
    loop = eqn.params["loop"].only(used_outputs)
    used = loop.used_operands
    types = [atom.aval for atom in eqn.invars]
    if any(map(meshless.is_split, types)) and not any(meshless.is_split(types[number]) for number in used):
        return [True] * len(eqn.invars), eqn  # The outputs take their types from the operands that would go.
    smaller = eqn.replace(
        invars=[eqn.invars[number] for number in used],
        outvars=[var for var, is_used in zip(eqn.outvars, used_outputs) if is_used],
        params={**eqn.params, "loop": loop.pruned()},
    )
    return [number in used for number in range(len(eqn.invars))], smaller


for _primitive in (fold_p, scatter_p):
    _primitive.def_effectful_abstract_eval(_abstract_eval)
for _primitive in (fold_p, scatter_p, sharded_p):
    _primitive.def_impl(functools.partial(_impl, _primitive))
    batching.primitive_batchers[_primitive] = _batch
    pe.dce_rules[_primitive] = dce_rule(_dce)
