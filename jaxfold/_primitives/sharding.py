"""The rules of `jaxfold_sharded` that expand it into a `shard_map` of a plain loop."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxfold._loop import meshless
from jaxfold._loop.binding import Layout, result_types, sharded_p, shifted, spec
from jaxfold._loop.dims import clamp, index_dtype
from jaxfold._loop.inline import EXPANSIONS
from jaxfold._loop.spec import Loop


def _out_specs(loop: Loop, layout: Layout) -> list[PartitionSpec]:
    return [spec(aval.ndim, dims, layout) for aval, dims in zip(loop.out_avals, loop.out_dims)]


def _abstract_eval(*operands: ShapedArray, loop: Loop, layout: Layout) -> tuple[list[ShapedArray], frozenset[Any]]:
    pairs = zip(result_types(loop.out_avals, operands), _out_specs(loop, layout))
    return [aval.update(sharding=NamedSharding(aval.sharding.mesh, wanted)) for aval, wanted in pairs], loop.effects


def _expand(*operands: Any, loop: Loop, layout: Layout) -> list[Any]:
    mesh = meshless.mesh_of(operands)
    assert mesh is not None
    splits = {axis: names for axis, names in enumerate(layout) if names}
    extents = {axis: loop.grid[axis] // math.prod(mesh.shape[name] for name in splits[axis]) for axis in splits}

    def on_shard(values: Sequence[Any], starts: Sequence[Any]) -> list[Any]:
        local = loop.with_values(values)
        for (axis, extent), start in zip(extents.items(), starts):
            local = _cut(local, axis, start.sum(), extent)
        return local.bind()

    # `vmap` can leave the `shard_map` only part of the mesh, where `lax.axis_index` does not lower.
    in_specs = (
        [spec(value.ndim, dims, layout) for value, dims in loop.operands],
        [PartitionSpec(names) for names in splits.values()],
    )
    with jax.sharding.use_abstract_mesh(mesh):
        starts = [jnp.arange(0, loop.grid[a], extents[a] or 1, index_dtype(loop.grid[a])) for a in splits]
        arguments = jax.sharding.reshard((list(operands), starts), in_specs)
        if not splits:
            return on_shard(*arguments)
        # Unused mesh axes are manual too: XLA's CPU compiler aborts on a bfloat16 `psum` over part of a mesh.
        return jax.shard_map(on_shard, in_specs=in_specs, out_specs=_out_specs(loop, layout))(*arguments)


def _cut(loop: Loop, axis: int, start: Any, extent: int) -> Loop:
    """The loop over `extent` points of a grid axis from `start`, given operands that are already cut to them."""
    local = shifted(loop, axis, start).replace(grid=(*loop.grid[:axis], extent, *loop.grid[axis + 1 :]))
    if axis not in loop.keyed:
        return local

    def key(views: Sequence[Any]) -> list[Any]:
        assert loop.key is not None
        keys, number = list(loop.key(views)), loop.keyed.index(axis)
        keys[number] = jnp.where(keys[number] < 0, -1, clamp(keys[number], loop.grid[axis])) - views[len(loop.operands)]
        return keys

    return local.with_operands(local.shared(start)).replace(key=key, covers=False)


def _expand_whole(*operands: Any, loop: Loop, layout: Layout) -> list[Any]:
    """The same outputs, from gathered operands."""
    results = _expand(*operands, loop=loop, layout=(None,) * len(layout))
    return jax.sharding.reshard(results, _out_specs(loop, layout))


def _of_some(values: Sequence[Any], numbers: Sequence[int], params: dict[str, Any]) -> Any:
    """The expansion as a function of some operands, to differentiate."""
    # JAX gives wrong shapes to the residuals of a `shard_map` inside another, if they vary along the outer one's axes.
    is_nested = meshless.varying_axes(value.aval if ad.is_undefined_primal(value) else value for value in values)
    expand = jax.jit(functools.partial(_expand_whole if is_nested else _expand, **params))

    def function(*chosen: Any) -> list[Any]:
        changes = dict(zip(numbers, chosen))
        with jax.disable_jit(False):
            return expand(*(changes.get(number, value) for number, value in enumerate(values)))

    return function


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], **params: Any) -> Any:
    moving = [
        n for n, t in enumerate(tangents) if not isinstance(t, ad.Zero) and jax.typeof(t).dtype != jax.dtypes.float0
    ]
    return jax.jvp(_of_some(primals, moving, params), [primals[n] for n in moving], [tangents[n] for n in moving])


def _transpose(cotangents: Sequence[Any], *values: Any, **params: Any) -> list[Any]:
    unknown = [number for number, value in enumerate(values) if ad.is_undefined_primal(value)]
    zeros = [ad.instantiate_zeros(ad.Zero(values[number].aval)) for number in unknown]
    results = jax.vjp(_of_some(values, unknown, params), *zeros)[1](list(map(ad.instantiate_zeros, cotangents)))
    return [dict(zip(unknown, results)).get(number) for number in range(len(values))]


EXPANSIONS[sharded_p] = _expand
sharded_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(sharded_p, mlir.lower_fun(_expand, multiple_results=True))
ad.primitive_jvps[sharded_p] = _jvp
ad.primitive_transposes[sharded_p] = _transpose
