"""Binds a loop's primitive so that it sees one device's arrays, all of one type.

Inside `shard_map`, the operands are cast to vary along the same axes; the transposes of those casts sum the gradients
of replicated values, once. On an Explicit mesh, the loop is wrapped in a `shard_map` over its sharded grid axes. So no
other rule knows about meshes.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import NamedSharding, PartitionSpec

from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, Dims, clamp, index_dtype, mapped
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.inline import equations
from jaxfold._loop.meshless import sharded_dims
from jaxfold._loop.peel import peel
from jaxfold._loop.spec import Loop, Operand

Layout = dict[int, tuple[Any, ...]]  # The mesh axes over which each sharded grid axis is split.


def bind(loop: Loop) -> list[Any]:
    """The outputs of a traced loop."""
    if not any(map(sharded_dims, loop.values)):
        return _bind_local(loop)
    if meshless.in_body():
        return _bind_local(loop.with_values([meshless.forget(value) for value in loop.values]))
    # Loops of equal structure may differ in their derivative rules, so only constants can share a function.
    traced = any(isinstance(value, jax.core.Tracer) for value in loop.values)
    with jax.disable_jit(False):
        return (_jit if traced else jitted)(loop.abstract)(*loop.values)


def alike(values: Sequence[Any], axes: frozenset[Any] = frozenset()) -> list[Any]:
    """The values, each cast to vary along the mesh axes of all, and along `axes`."""
    axes |= meshless.varying_axes(values)
    return [meshless.vary(value, axes) for value in values] if axes else list(values)


def result_types(results: Sequence[ShapedArray], operands: Sequence[ShapedArray]) -> list[ShapedArray]:
    """`results`, on the mesh of the operands and varying as they do."""
    if (mesh := meshless.mesh_of(operands)) is None:
        return list(results)
    varying = jax.sharding.ManualAxisType(varying=meshless.varying_axes(operands))
    return [aval.update(sharding=NamedSharding(mesh, PartitionSpec()), manual_axis_type=varying) for aval in results]


def shifted(loop: Loop, axis: int, offset: Any) -> Loop:
    """The loop whose counters along `axis` start from `offset`."""
    counts = [operand.dims[axis] == COUNT for operand in loop.operands]
    return loop.with_values([v + offset.astype(v.dtype) if count else v for v, count in zip(loop.values, counts)])


class _ByStructure:
    """Makes loops that compute the same thing one cache key."""

    def __init__(self, loop: Loop) -> None:
        self.loop, self.digest = loop, fingerprint(loop)

    def __hash__(self) -> int:
        return hash(self.digest)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _ByStructure) and self.digest == other.digest


def jitted(loop: Loop) -> Callable[..., list[Any]]:
    """An abstract loop as a function of its operands, compiled once for all loops of the same structure."""
    return _jit_by_structure(_ByStructure(loop))


@functools.lru_cache(maxsize=1024)
def _jit_by_structure(key: _ByStructure) -> Callable[..., list[Any]]:
    return _jit(key.loop)


def _jit(loop: Loop) -> Callable[..., list[Any]]:
    def jaxfold_call(*values: Any) -> list[Any]:
        return (_bind_shards if any(map(sharded_dims, values)) else _bind_local)(loop.with_values(values))

    return jax.jit(jaxfold_call)


def _bind_local(loop: Loop) -> list[Any]:
    values = alike(loop.values, meshless.collective_axes(loop.effects))
    return list(loop.primitive.bind(*values, loop=loop.abstract))


def _layout(loop: Loop) -> Layout:
    """Each grid axis that all outputs have takes the mesh axes of its first sharded operand, if they are still free."""
    layout: Layout = {}
    for axis in range(len(loop.grid)):
        taken = {name for names in layout.values() for name in names}
        offers = [sharded_dims(value).get(dims[axis]) for value, dims in loop.operands]  # type: ignore[arg-type]
        names = next((names for names in offers if names and taken.isdisjoint(names)), None)
        if names and all(dims[axis] is not None for dims in loop.out_dims):
            layout[axis] = names
    return layout


def _bind_shards(loop: Loop) -> list[Any]:
    mesh = meshless.mesh_of(value for value in loop.values if sharded_dims(value))
    assert mesh is not None
    with jax.sharding.use_abstract_mesh(mesh):
        # A body with a `shard_map` of its own needs the whole mesh.
        names = {eqn.primitive.name for _, part in loop.functions() for eqn in equations(part.jaxpr)}
        if any(dim not in mapped(dims) for value, dims in loop.operands for dim in sharded_dims(value)):
            loop = peel(loop)
        layout = {} if "shard_map" in names else _layout(loop)

        def spec(rank: int, dims: Dims) -> PartitionSpec:
            by_dim = {dims[axis]: names for axis, names in layout.items()}
            return PartitionSpec(*map(by_dim.get, range(rank)))

        in_specs = [spec(value.ndim, dims) for value, dims in loop.operands]
        values = jax.sharding.reshard(loop.values, in_specs)
        if not layout:
            return _bind_local(loop.with_values(values))
        # `lax.axis_index` does not lower in a `shard_map` over part of a mesh, so each shard is handed its offsets.
        extents = {axis: loop.grid[axis] // math.prod(mesh.shape[n] for n in names) for axis, names in layout.items()}
        starts = [jnp.arange(0, loop.grid[a], extents[a] or 1, index_dtype(loop.grid[a])) for a in layout]
        start_specs = [PartitionSpec(names) for names in layout.values()]
        abstract = loop.abstract

        def on_shard(values: Sequence[Any], starts: Sequence[Any]) -> list[Any]:
            local = abstract.with_values(values)
            for (axis, extent), start in zip(extents.items(), starts):
                local = _slice_grid(local, axis, start.sum(), extent)
            return local.bind()

        return jax.shard_map(
            on_shard,
            in_specs=(in_specs, start_specs),
            out_specs=[spec(aval.ndim, dims) for aval, dims in zip(loop.out_avals, loop.out_dims)],
            axis_names={name for names in layout.values() for name in names},
        )(values, jax.sharding.reshard(starts, start_specs))


def _slice_grid(loop: Loop, axis: int, start: Any, extent: int) -> Loop:
    """The loop over `extent` points of a grid axis from `start`, given operands that are already cut to them."""
    local = shifted(loop, axis, start).replace(grid=(*loop.grid[:axis], extent, *loop.grid[axis + 1 :]))
    if axis not in loop.keyed:
        return local

    def key(views: Sequence[Any]) -> list[Any]:
        keys, number = loop.part("key")(views), loop.keyed.index(axis)
        keys[number] = jnp.where(keys[number] < 0, -1, clamp(keys[number], loop.grid[axis])) - views[len(loop.operands)]
        return keys

    return local.with_operands(Operand(start, (None,) * len(loop.extents))).replace(key=key, covers=False)
