"""The rules of `jaxfold_sharded` that expand it into a `shard_map` of a plain loop."""

import functools
import math
from collections.abc import Callable, Iterable

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.extend.core import Effect
from jax.interpreters import ad, mlir
from jax.sharding import NamedSharding, PartitionSpec

from jaxfold._derivatives.calculus import jvp_of, nonzero, transpose_of, type_in_rule
from jaxfold._loop import meshless
from jaxfold._loop.dims import Dims, clamp, index_dtype
from jaxfold._loop.dispatch import GridSharding, sharded_p
from jaxfold._loop.inline import EXPANSIONS
from jaxfold._loop.operands import Views
from jaxfold._loop.rewrite import shifted
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays, Params


def _spec(rank: int, dims: Dims, grid_sharding: GridSharding) -> PartitionSpec:
    """How an operand or an output is sharded."""
    return PartitionSpec(*map(dict(zip(dims, grid_sharding)).get, range(rank)))


def _out_specs(loop: Loop, grid_sharding: GridSharding) -> list[PartitionSpec]:
    return [_spec(aval.ndim, dims, grid_sharding) for aval, dims in zip(loop.out_avals, loop.out_dims)]


def _abstract_eval(
    *operands: ShapedArray, loop: Loop, grid_sharding: GridSharding
) -> tuple[list[ShapedArray], frozenset[Effect]]:
    pairs = zip(meshless.result_types(loop.out_avals, operands), _out_specs(loop, grid_sharding))
    return [aval.update(sharding=NamedSharding(aval.sharding.mesh, wanted)) for aval, wanted in pairs], loop.effects


def _expand(*operands: jax.Array, loop: Loop, grid_sharding: GridSharding) -> list[jax.Array]:
    mesh = meshless.mesh_of(operands)
    assert mesh is not None
    # An array is passed once for each way in which its operands are sharded.
    specs = [_spec(operand.value.ndim, operand.dims, grid_sharding) for operand in loop.operands]
    loop = loop.with_values(operands).sharing(zip(loop.array_numbers, specs))
    splits = {axis: names for axis, names in enumerate(grid_sharding) if names}
    extents = {axis: loop.grid[axis] // math.prod(mesh.shape[name] for name in splits[axis]) for axis in splits}

    def on_shard(values: Arrays, starts: Arrays) -> list[jax.Array]:
        local = loop.with_values(values)
        for (axis, extent), start in zip(extents.items(), starts):
            local = _cut(local, axis, start.sum(), extent)
        return local.bind()

    # `vmap` can leave the `shard_map` only part of the mesh, where `lax.axis_index` does not lower.
    in_specs = loop.per_array(specs), [PartitionSpec(names) for names in splits.values()]
    with jax.sharding.use_abstract_mesh(mesh):
        starts = [jnp.arange(0, loop.grid[a], extents[a] or 1, index_dtype(loop.grid[a])) for a in splits]
        arguments = jax.sharding.reshard((loop.values, starts), in_specs)
        if not splits:
            return on_shard(*arguments)
        # Unused mesh axes are manual too: XLA's CPU compiler aborts on a bfloat16 `psum` over part of a mesh.
        return jax.shard_map(on_shard, in_specs=in_specs, out_specs=_out_specs(loop, grid_sharding))(*arguments)


def _cut(loop: Loop, axis: int, start: jax.Array, extent: int) -> Loop:
    """The loop over `extent` points of a grid axis from `start`, given operands that are already cut to them."""
    local = shifted(loop, axis, start).replace(grid=(*loop.grid[:axis], extent, *loop.grid[axis + 1 :]))
    if axis not in loop.keyed:
        return local
    local, first = local.with_operand(local.shared(start))

    def key(views: Views) -> list[jax.Array]:
        assert loop.key is not None
        keys, number = list(loop.key(views)), loop.keyed.index(axis)
        keys[number] = jnp.where(keys[number] < 0, -1, clamp(keys[number], loop.grid[axis])) - views[first]
        return keys

    return local.replace(key=key, covers=False)


def _expand_whole(*operands: jax.Array, loop: Loop, grid_sharding: GridSharding) -> list[jax.Array]:
    """The same outputs, from gathered operands."""
    results = _expand(*operands, loop=loop, grid_sharding=(None,) * len(grid_sharding))
    return jax.sharding.reshard(results, _out_specs(loop, grid_sharding))


def _to_differentiate(types: Iterable[ShapedArray], params: Params) -> Callable[[Arrays], Arrays]:
    """The expansion, for operands of these types."""
    # JAX gives wrong shapes to the residuals of a `shard_map` inside another, if they vary along the outer one's axes.
    expand = jax.jit(functools.partial(_expand_whole if meshless.varying_axes(types) else _expand, **params))

    def function(values: Arrays) -> Arrays:
        with jax.disable_jit(False):
            return expand(*values)

    return function


def _jvp(primals: Arrays, tangents: Arrays, **params: object) -> tuple[Arrays, Arrays]:
    return jvp_of(_to_differentiate(map(jax.typeof, primals), params), primals, nonzero(tangents))


def _transpose(cotangents: Arrays, *values: jax.Array, **params: object) -> list[jax.Array | None]:
    return transpose_of(_to_differentiate(map(type_in_rule, values), params), values, cotangents)


EXPANSIONS[sharded_p] = _expand
sharded_p.def_effectful_abstract_eval(_abstract_eval)
mlir.register_lowering(sharded_p, mlir.lower_fun(_expand, multiple_results=True))
ad.primitive_jvps[sharded_p] = _jvp
ad.primitive_transposes[sharded_p] = _transpose
