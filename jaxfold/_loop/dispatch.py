"""Runs a loop whose arrays or functions come from the user, and so may be more than `Loop.bind` takes.

Operands that are sharded on an Explicit mesh go to `jaxfold_sharded`, which stands for a `shard_map` over the loop's
sharded grid axes. So no other rule knows about meshes. What no primitive can stand for is expanded into plain JAX.
"""

import jax
from jax.extend.core import Primitive

from jaxfold._errors import fall_back
from jaxfold._loop import meshless, xla
from jaxfold._loop.dims import is_symbolic
from jaxfold._loop.inline import loop_equations
from jaxfold._loop.meshless import sharded_dims
from jaxfold._loop.opening import peel_through_calls
from jaxfold._loop.peel import peel
from jaxfold._loop.spec import Loop, is_ref

MeshAxes = tuple[meshless.AxisName, ...]
GridSharding = tuple[MeshAxes | None, ...]  # For each grid axis, the mesh axes over which it is split.

# Its parameters are `loop` and `grid_sharding`. A `shard_map` bound at once would nest under `vmap`, and JAX cannot
# differentiate nested ones.
sharded_p = Primitive("jaxfold_sharded")
sharded_p.multiple_results = True


def dispatch(loop: Loop) -> list[jax.Array]:
    """The finals, then the stacked outputs."""
    loop = loop.bindable()
    if reason := needs_plain_jax(loop):
        fall_back(reason, loop.implementation)
        return _as_plain_jax(loop)
    if meshless.in_body() or not any(map(sharded_dims, loop.values)):
        return loop.bind()
    with jax.sharding.use_abstract_mesh(meshless.NO_MESH):
        loop, sharding = _arranged(loop)
    return list(sharded_p.bind(*loop.values, loop=loop.abstract, grid_sharding=sharding))


def needs_plain_jax(loop: Loop) -> str | None:
    """Why the primitives cannot stand for this traced loop, if they cannot. JAX's own rules then transform it."""
    makes_refs = loop.effects and any(eqn.primitive.name.endswith("_ref") for eqn in loop_equations(loop))
    if makes_refs or any(map(is_ref, loop.values)):
        return "its functions use a jax.Ref"
    if names := meshless.collective_axes(loop.effects) - set(jax.sharding.get_abstract_mesh().axis_names):
        return f"its functions use the axes {sorted(map(str, names))} of a vmap around it"
    if any(is_symbolic(size) for array in loop.array_types for size in (*array.shape, loop.length)):
        return "its shapes are symbolic"
    return None


def _as_plain_jax(loop: Loop) -> list[jax.Array]:
    arrays = [value for value in loop.values if not is_ref(value)]
    if meshless.in_body() or meshless.mesh_of(arrays) is None:
        return xla.run(loop, transformable=True)
    arrays = meshless.alike(
        arrays, frozenset(jax.sharding.get_abstract_mesh().manual_axes) if loop.effects else frozenset()
    )
    bare = map(meshless.forget, arrays)
    with meshless.as_body():
        results = xla.run(loop.with_values([v if is_ref(v) else next(bare) for v in loop.values]), transformable=True)
    return list(map(meshless.retype, results, meshless.result_types(loop.out_avals, list(map(jax.typeof, arrays)))))


def _hidden_axes(loop: Loop) -> set[MeshAxes]:
    """The mesh axes that split some operand inside its view, and none along the grid."""
    splits = [(names, dim, o.dims) for o in loop.operands for dim, names in sharded_dims(o.value).items()]
    on_grid = {names for names, dim, dims in splits if dim in dims[:-1]}
    return {names for names, dim, dims in splits if dim not in dims} - on_grid


def _arranged(loop: Loop) -> tuple[Loop, GridSharding]:
    """Each grid axis that all outputs have takes the mesh axes of its first sharded operand, if they are still free."""
    # A body with a `shard_map` of its own needs the whole mesh.
    if any(eqn.primitive.name == "shard_map" for eqn in loop_equations(loop)):
        return loop, (None,) * len(loop.grid)
    for widen in (peel, peel_through_calls):
        if _hidden_axes(loop) and _hidden_axes(wider := widen(loop)) < _hidden_axes(loop):
            loop = wider
    sharding: list[MeshAxes | None] = []
    for axis in range(len(loop.grid)):
        taken = {name for names in sharding for name in names or ()}
        offers = [names for o in loop.operands for dim, names in sharded_dims(o.value).items() if dim == o.dims[axis]]
        can_split = all(dims[axis] is not None for dims in loop.out_dims)
        sharding.append(next((names for names in offers if can_split and taken.isdisjoint(names)), None))
    return loop, tuple(sharding)
