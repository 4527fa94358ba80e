"""Binds a loop's primitive so that it sees one device's arrays, all of one type.

Inside `shard_map`, the operands are cast to vary along the same axes; the transposes of those casts sum the gradients
of replicated values, once. Operands that are sharded on an Explicit mesh go to `jaxfold_sharded` instead, which stands
for a `shard_map` over the loop's sharded grid axes. So no other rule knows about meshes.
"""

from collections.abc import Sequence
from typing import Any

import jax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.sharding import NamedSharding, PartitionSpec

from jaxfold._errors import fall_back
from jaxfold._loop import meshless, xla
from jaxfold._loop.dims import COUNT, Dims, is_symbolic, mapped
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.meshless import sharded_dims
from jaxfold._loop.opening import peel_through_calls
from jaxfold._loop.peel import peel
from jaxfold._loop.spec import Loop, is_ref

Layout = tuple[tuple[Any, ...] | None, ...]  # For each grid axis, the mesh axes over which it is split.

# Its parameters are `loop` and `layout`. A `shard_map` bound at once would nest under `vmap`, and JAX cannot
# differentiate nested ones.
sharded_p = Primitive("jaxfold_sharded")
sharded_p.multiple_results = True


def bind(loop: Loop) -> list[Any]:
    """The outputs of a traced loop."""
    if reason := needs_plain_jax(loop):
        fall_back(reason, loop.implementation)
        return _as_plain_jax(loop)
    if any(map(sharded_dims, loop.values)):
        if not meshless.in_body():
            with jax.sharding.use_abstract_mesh(meshless.NO_MESH):
                loop, layout = _arranged(loop)
            return list(sharded_p.bind(*loop.values, loop=loop.abstract, layout=layout))
        loop = loop.with_values([meshless.forget(value) for value in loop.values])
    values = alike(loop.values, meshless.collective_axes(loop.effects))
    walked = [(number, value) for number, (value, dims) in enumerate(loop.operands) if mapped(dims[-1:])]
    twins = tuple(
        (n, other) for n, value in enumerate(loop.values) for other, same in walked if same is value and n != other
    )
    return list(loop.primitive.bind(*values, loop=loop.abstract.replace(twins=twins)))


def needs_plain_jax(loop: Loop) -> str | None:
    """Why the primitives cannot stand for this traced loop, if they cannot. JAX's own rules then transform it."""
    makes_refs = loop.effects and any(eqn.primitive.name.endswith("_ref") for eqn in loop_equations(loop))
    if makes_refs or any(map(is_ref, loop.values)):
        return "its functions use a jax.Ref"
    if names := meshless.collective_axes(loop.effects) - set(jax.sharding.get_abstract_mesh().axis_names):
        return f"its functions use the axes {sorted(map(str, names))} of a vmap around it"
    if any(is_symbolic(size) for array in (*loop.values, *loop.out_avals) for size in (*array.shape, loop.length)):
        return "its shapes are symbolic"
    return None


def _as_plain_jax(loop: Loop) -> list[jax.Array]:
    arrays = [value for value in loop.values if not is_ref(value)]
    if meshless.in_body() or meshless.mesh_of(arrays) is None:
        return xla.run(loop, transformable=True)
    arrays = alike(arrays, frozenset(jax.sharding.get_abstract_mesh().manual_axes) if loop.effects else frozenset())
    bare = map(meshless.forget, arrays)
    with meshless.as_body():
        results = xla.run(loop.with_values([v if is_ref(v) else next(bare) for v in loop.values]), transformable=True)
    return list(map(meshless.retype, results, result_types(loop.out_avals, list(map(jax.typeof, arrays)))))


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


def spec(rank: int, dims: Dims, layout: Layout) -> PartitionSpec:
    """How an operand or output of a loop with this layout is sharded."""
    return PartitionSpec(*map(dict(zip(dims, layout)).get, range(rank)))


def _hidden_axes(loop: Loop) -> set[Any]:
    """The mesh axes that split some operand inside its view, and none along the grid."""
    splits = [(names, dim, dims) for value, dims in loop.operands for dim, names in sharded_dims(value).items()]
    on_grid = {names for names, dim, dims in splits if dim in dims[:-1]}
    return {names for names, dim, dims in splits if dim not in dims} - on_grid


def _arranged(loop: Loop) -> tuple[Loop, Layout]:
    """Each grid axis that all outputs have takes the mesh axes of its first sharded operand, if they are still free."""
    # A body with a `shard_map` of its own needs the whole mesh.
    if any(eqn.primitive.name == "shard_map" for eqn in loop_equations(loop)):
        return loop, (None,) * len(loop.grid)
    for widen in (peel, peel_through_calls):
        if _hidden_axes(loop) and _hidden_axes(wider := widen(loop)) < _hidden_axes(loop):
            loop = wider
    layout: list[tuple[Any, ...] | None] = []
    for axis in range(len(loop.grid)):
        taken = {name for names in layout for name in names or ()}
        offers = [names for v, dims in loop.operands for dim, names in sharded_dims(v).items() if dim == dims[axis]]
        can_split = all(dims[axis] is not None for dims in loop.out_dims)
        layout.append(next((names for names in offers if can_split and taken.isdisjoint(names)), None))
    return loop, tuple(layout)
