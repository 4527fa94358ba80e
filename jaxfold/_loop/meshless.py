"""Keeps meshes out of the functions of a loop.

A body describes one point on one device, so its types say nothing about sharding or varying axes. Those belong to the
operands (see `dispatch`). Otherwise the derivative of a body would sum a replicated capture over devices at each step.
"""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import cast

import jax
from jax import lax
from jax.core import AbstractValue, ShapedArray
from jax.extend import core, linear_util
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

from jaxfold._jaxpr.atoms import Atom, aval_of, variables
from jaxfold._types import Arrays, Shaped, Tree

NO_MESH = AbstractMesh((), ())

AxisName = Hashable
Typed = Shaped | AbstractValue  # An array, a ref, or the type of anything in a jaxpr.
LoweringRule = Callable[..., Sequence[mlir.ir.Value]]

# Gives a value the sharding and varying axes of `like`, without moving data. That is sound only inside a body.
retype_p = core.Primitive("jaxfold_retype")

_CASTS = {retype_p.name, "pvary", "reduced_vary_cast_p", "reshard", "mesh_cast", "sharding_constraint"}

# Part of the key of JAX's trace caches, since a call inside a body is staged differently.
_in_body = jax.make_user_context(False)


def in_body() -> bool:
    return _in_body.value


def as_body() -> contextlib.AbstractContextManager[object]:
    return _in_body(True)


def mesh_of(values: Iterable[Typed]) -> AbstractMesh | None:
    """The mesh in the types of these arrays or avals, if any."""
    meshes = (_type(value).sharding.mesh for value in values if isinstance(_type(value), ShapedArray))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def varying_axes(values: Iterable[Typed]) -> frozenset[AxisName]:
    return frozenset(axis for value in values for axis in _type(value).manual_axis_type.varying)


def sharded_dims(value: Typed) -> dict[int, tuple[AxisName, ...]]:
    """The Explicit mesh axes over which each sharded dimension is split."""
    spec = _type(value).sharding.spec
    return {dim: names if isinstance(names, tuple) else (names,) for dim, names in enumerate(spec) if names is not None}


def is_split(value: Typed) -> bool:
    """Whether its type says that devices hold different data."""
    return bool(mesh_of([value]) and (sharded_dims(value) or varying_axes([value])))


def collective_axes(effects: Iterable[core.Effect]) -> frozenset[AxisName]:
    return frozenset(getattr(effect, "name", None) for effect in effects if type(effect).__name__ == "NamedAxisEffect")


def vary(value: jax.Array, axes: Iterable[AxisName]) -> jax.Array:
    """`value`, typed as varying along those of `axes` that are manual."""
    wanted = frozenset(axes) - varying_axes([value])
    missing = tuple(axis for axis in get_abstract_mesh().manual_axes if axis in wanted)
    return lax.pcast(value, missing, to="varying") if missing else value


def alike(values: Arrays, axes: frozenset[AxisName] = frozenset()) -> list[jax.Array]:
    """The values, each cast to vary along the mesh axes of all, and along `axes`."""
    axes |= varying_axes(values)
    return [vary(value, axes) for value in values] if axes else list(values)


def result_types(results: Sequence[ShapedArray], operands: Sequence[ShapedArray]) -> list[ShapedArray]:
    """`results`, on the mesh of the operands and varying as they do."""
    if (mesh := mesh_of(operands)) is None:
        return list(results)
    varying = jax.sharding.ManualAxisType(varying=varying_axes(operands))
    return [aval.update(sharding=NamedSharding(mesh, PartitionSpec()), manual_axis_type=varying) for aval in results]


def forget(value: jax.Array) -> jax.Array:
    """`value` without a mesh in its type."""
    return retype(value, ShapedArray(value.shape, value.dtype)) if mesh_of([value]) else value


def trace(function: Callable[..., Tree], *examples: Tree) -> tuple[core.ClosedJaxpr, Tree]:
    """`jax.make_jaxpr` with `return_shape`, for a body. Only the captured values keep their types."""
    with _in_body(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    closed = _hoist_axis_indices(closed)
    has_mesh = not get_abstract_mesh().empty or bool(mesh_of(closed.consts))
    # A derivative rule of JAX's may give a constant the mesh under which its equation was first traced.
    has_mesh = has_mesh or any(eqn.primitive.name == "reshard" for eqn in closed.jaxpr.eqns)
    return stripped(closed) if has_mesh else closed, shapes


def trace_user(function: Callable[..., Tree], *examples: Tree) -> tuple[core.ClosedJaxpr, Tree]:
    """`trace` for code that may depend on types: a `jax.grad` in it would sum over the axes that an argument lacks."""
    axes = get_abstract_mesh().manual_axes
    if not axes:
        return trace(function, *examples)
    try:
        return trace(lambda *given: function(*jax.tree.map(lambda x: vary(x, axes), given)), *examples)
    except TypeError as error:
        # Its control flow may need arguments that do not vary, which is as good unless that brings in a collective.
        closed, shapes = trace(function, *examples)
        if collective_axes(closed.effects):
            raise error
        return closed, shapes


def can_evaluate(arguments: Iterable[Typed]) -> bool:
    return in_body() or not any(map(is_split, arguments))


def evaluate(jaxpr: core.Jaxpr, consts: Arrays, *arguments: jax.Array) -> list[jax.Array]:
    """`eval_jaxpr` of a body, if one `can_evaluate` it on these values."""
    return jax.core.eval_jaxpr(jaxpr, list(map(forget, consts)), *map(forget, arguments))


def lower_fun(function: Callable[..., Arrays]) -> LoweringRule:
    """`mlir.lower_fun` for a function of one device's arrays, which it sees without a mesh."""
    lower = mlir.lower_fun(function, multiple_results=True)

    def rule(context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, **params: object) -> Sequence[mlir.ir.Value]:
        bare = context.replace(avals_in=[_bare(aval) for aval in context.avals_in])
        with use_abstract_mesh(NO_MESH):
            results = lower(bare, *operands, **params)
        context.set_tokens_out(bare.tokens_out)
        return results

    return rule


def _type(value: Typed) -> ShapedArray:
    return cast(ShapedArray, value) if isinstance(value, AbstractValue) else jax.typeof(value)


def _bare(aval: AbstractValue) -> AbstractValue:
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type) if isinstance(aval, ShapedArray) else aval


def retype(value: jax.Array, like: ShapedArray) -> jax.Array:
    return retype_p.bind(value, sharding=like.sharding, manual_axis_type=like.manual_axis_type)


def _retype_batch(
    values: Arrays, dims: Sequence[int], *, sharding: NamedSharding, **params: object
) -> tuple[jax.Array, int]:
    spec = PartitionSpec(*sharding.spec[: dims[0]], None, *sharding.spec[dims[0] :])
    return retype_p.bind(*values, sharding=NamedSharding(sharding.mesh, spec), **params), dims[0]


retype_p.def_impl(lambda value, **params: value)
retype_p.def_abstract_eval(lambda aval, **params: aval.update(**params))
ad.deflinear2(retype_p, lambda cotangent, value, **params: [retype(cotangent, value.aval)])
batching.primitive_batchers[retype_p] = _retype_batch
mlir.register_lowering(retype_p, lambda context, value, **params: [value])


def stripped(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    return core.ClosedJaxpr(_strip(closed.jaxpr), closed.consts)


def _strip(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Without mesh types and the casts between them."""
    renamed: dict[core.Var, Atom] = {}

    def rename(atom: Atom) -> Atom:
        if isinstance(atom, core.Literal):
            return core.Literal(atom.val, _bare(atom.aval))
        if atom not in renamed:
            renamed[atom] = type(atom)(_bare(atom.aval)) if mesh_of([atom.aval]) else atom
        return renamed[atom]

    eqns = []
    for eqn in jaxpr.eqns:
        inputs = list(map(rename, eqn.invars))
        if eqn.primitive.name in _CASTS:
            renamed.update(zip(eqn.outvars, inputs))
        elif _needs_mesh(eqn):
            island = _island(eqn)
            given: dict[Atom, Atom] = dict(zip(island.invars, inputs))
            for inner in island.eqns:
                effects = eqn.effects if _takes_ref(inner) else inner.effects  # They name the ref's variable.
                eqns.append(inner.replace(invars=[given.get(var, var) for var in inner.invars], effects=effects))
            renamed.update(zip(eqn.outvars, island.outvars))
        else:
            params = {name: _strip_param(name, value, eqn) for name, value in eqn.params.items()}
            outputs = variables(map(rename, eqn.outvars))
            with eqn.ctx.manager, use_abstract_mesh(NO_MESH):
                eqns.append(core.new_jaxpr_eqn(inputs, outputs, eqn.primitive, params, eqn.effects, eqn.source_info))
    constvars, invars, outvars = (list(map(rename, atoms)) for atoms in (jaxpr.constvars, jaxpr.invars, jaxpr.outvars))
    return core.Jaxpr(variables(constvars), variables(invars), outvars, eqns, jaxpr.effects, jaxpr.debug_info)


def _needs_mesh(eqn: core.JaxprEqn) -> bool:
    is_call = "loop" in eqn.params or any(True for _ in core.jaxprs_in_params(eqn.params))
    is_collective = "axis_name" in eqn.params or (bool(collective_axes(eqn.effects)) and not is_call)
    return is_collective or (_takes_ref(eqn) and not is_call) or eqn.primitive.name == "shard_map"


def _takes_ref(eqn: core.JaxprEqn) -> bool:
    return any(isinstance(atom.aval, jax.ref.AbstractRef) for atom in eqn.invars)


def _island(eqn: core.JaxprEqn) -> core.Jaxpr:
    """A collective, or the use of a ref, between casts from and to bare types.

    Its results count as varying, like all else in a body.
    """

    def apply(*arguments: jax.Array) -> list[jax.Array]:
        typed = [x if isinstance(x, jax.Ref) else retype(x, aval_of(atom)) for x, atom in zip(arguments, eqn.invars)]
        results = eqn.primitive.bind(*typed, **eqn.primitive.get_bind_params(eqn.params))
        return [forget(vary(result, collective_axes(eqn.effects))) for result in jax.tree.leaves(results)]

    with eqn.ctx.manager:
        return jax.make_jaxpr(apply)(*(_bare(atom.aval) for atom in eqn.invars)).jaxpr


def _strip_param(name: str, value: object, eqn: core.JaxprEqn) -> object:
    if isinstance(value, NamedSharding):
        return None
    if isinstance(value, core.ClosedJaxpr):
        return stripped(value)
    if isinstance(value, core.Jaxpr):
        return _strip(value)
    if name == "branches":
        return tuple(map(stripped, eqn.params[name]))
    if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"):
        wrap, rule = _bare_backward if name == "bwd" else _bare_thunk, eqn.params[name]
        return linear_util.wrap_init(lambda *arguments: wrap(rule, eqn, arguments), debug_info=rule.debug_info)
    return value


@contextlib.contextmanager
def _as_when_traced(eqn: core.JaxprEqn) -> Iterator[None]:
    with eqn.ctx.manager, _in_body(True):
        yield


def _bare_thunk(thunk: linear_util.WrappedFun, eqn: core.JaxprEqn, arguments: Sequence[object]) -> tuple[object, ...]:
    """Custom derivative rules are traced at their first use, with the types of the original call."""
    with _as_when_traced(eqn):
        jaxpr, consts, *rest = thunk.call_wrapped(*arguments)
        return _strip(jaxpr), list(map(forget, consts)), *rest


def _bare_backward(
    backward: linear_util.WrappedFun, eqn: core.JaxprEqn, arguments: Sequence[object]
) -> Sequence[object]:
    """The backward rule of a `custom_vjp` must return the types of the original call."""
    types = [aval_of(atom) for atom in eqn.invars[eqn.params["num_consts"] :]]
    axes = varying_axes(types)
    if any(varying_axes([aval]) != axes for aval in types if jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact)):
        raise ValueError(
            f"inside a jaxfold call, the arguments of a custom_vjp function must vary along the same mesh axes, got "
            f"{', '.join(map(str, types))}; cast the replicated ones with jax.lax.pcast(..., to='varying')"
        )

    def on_arrays(function: Callable[[jax.Array], jax.Array], tree: Sequence[object]) -> Sequence[object]:
        return jax.tree.map(lambda leaf: function(leaf) if isinstance(leaf, jax.Array) else leaf, tree)

    with _as_when_traced(eqn):
        return on_arrays(forget, backward.call_wrapped(*on_arrays(lambda leaf: vary(leaf, axes), arguments)))


def _hoist_axis_indices(closed: core.ClosedJaxpr) -> core.ClosedJaxpr:
    """Turns `lax.axis_index` into a captured value, which a kernel can read."""
    jaxpr = closed.jaxpr
    hoisted = [eqn for eqn in jaxpr.eqns if eqn.primitive.name == "axis_index"]
    if not hoisted:
        return closed
    eqns = [eqn for eqn in jaxpr.eqns if eqn.primitive.name != "axis_index"]
    constvars = [*jaxpr.constvars, *(eqn.outvars[0] for eqn in hoisted)]
    effects = {effect for eqn in eqns for effect in eqn.effects}
    opened = core.Jaxpr(constvars, jaxpr.invars, jaxpr.outvars, eqns, effects, jaxpr.debug_info)
    indices = [lax.axis_index(eqn.params["axis_name"]) for eqn in hoisted]
    return core.ClosedJaxpr(opened, [*closed.consts, *indices])
