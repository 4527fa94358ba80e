"""Keeps meshes out of the functions of a loop.

A body describes one point on one device, so its types say nothing about sharding or varying axes. Those belong to the
operands (see `binding`). Otherwise the derivative of a body would sum a replicated capture over devices at each step.
"""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax import lax
from jax.core import ShapedArray
from jax.extend import core, linear_util
from jax.interpreters import ad, batching, mlir
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec, get_abstract_mesh, use_abstract_mesh

NO_MESH = AbstractMesh((), ())

# Gives a value the sharding and varying axes of `like`, without moving data. That is sound only inside a body.
retype_p = core.Primitive("jaxfold_retype")

_CASTS = {retype_p.name, "pvary", "reduced_vary_cast_p", "reshard", "mesh_cast", "sharding_constraint"}

# Part of the key of JAX's trace caches, since a call inside a body is staged differently.
_in_body = jax.make_user_context(False)


def in_body() -> bool:
    return _in_body.value


def as_body() -> contextlib.AbstractContextManager[object]:
    return _in_body(True)


def mesh_of(values: Iterable[Any]) -> AbstractMesh | None:
    """The mesh in the types of these arrays or avals, if any."""
    meshes = (_type(value).sharding.mesh for value in values if isinstance(_type(value), ShapedArray))
    return next((mesh for mesh in meshes if not mesh.empty), None)


def varying_axes(values: Iterable[Any]) -> frozenset[Any]:
    return frozenset(axis for value in values for axis in _type(value).manual_axis_type.varying)


def sharded_dims(value: Any) -> dict[int, tuple[Any, ...]]:
    """The Explicit mesh axes over which each sharded dimension is split."""
    spec = _type(value).sharding.spec
    return {dim: names if isinstance(names, tuple) else (names,) for dim, names in enumerate(spec) if names is not None}


def is_split(value: Any) -> bool:
    """Whether its type says that devices hold different data."""
    return bool(mesh_of([value]) and (sharded_dims(value) or varying_axes([value])))


def collective_axes(effects: Iterable[Any]) -> frozenset[Any]:
    return frozenset(effect.name for effect in effects if type(effect).__name__ == "NamedAxisEffect")


def vary(value: Any, axes: Iterable[Any]) -> Any:
    """`value`, typed as varying along those of `axes` that are manual."""
    wanted = frozenset(axes) - varying_axes([value])
    missing = tuple(axis for axis in get_abstract_mesh().manual_axes if axis in wanted)
    return lax.pcast(value, missing, to="varying") if missing else value


def forget(value: Any) -> Any:
    """`value` without a mesh in its type."""
    return retype(value, _bare(_type(value))) if mesh_of([value]) else value


def trace(function: Callable[..., Any], *examples: Any) -> tuple[core.ClosedJaxpr, Any]:
    """`jax.make_jaxpr` with `return_shape`, for a body. Only the captured values keep their types."""
    with _in_body(True):
        closed, shapes = jax.make_jaxpr(function, return_shape=True)(*examples)
    closed = _hoist_axis_indices(closed)
    has_mesh = not get_abstract_mesh().empty or mesh_of(closed.consts)
    return _strip(closed) if has_mesh else closed, shapes


def trace_user(function: Callable[..., Any], *examples: Any) -> tuple[core.ClosedJaxpr, Any]:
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


def evaluate(jaxpr: core.Jaxpr, consts: Sequence[Any], *arguments: Any) -> list[Any]:
    """`eval_jaxpr` of a body. Outside another body, no value may be `is_split`."""
    return jax.core.eval_jaxpr(jaxpr, list(map(forget, consts)), *map(forget, arguments))


def lower_fun(function: Callable[..., Sequence[Any]]) -> Callable[..., Any]:
    """`mlir.lower_fun` for a function of one device's arrays, which it sees without a mesh."""
    lower = mlir.lower_fun(function, multiple_results=True)

    def rule(context: Any, *operands: Any, **params: Any) -> Any:
        bare = context.replace(avals_in=[_bare(aval) for aval in context.avals_in])
        with use_abstract_mesh(NO_MESH):
            results = lower(bare, *operands, **params)
        context.set_tokens_out(bare.tokens_out)
        return results

    return rule


def _type(value: Any) -> Any:
    return value if isinstance(value, jax.core.AbstractValue) else jax.typeof(value)


def _bare(aval: Any) -> Any:
    return ShapedArray(aval.shape, aval.dtype, aval.weak_type) if isinstance(aval, ShapedArray) else aval


def retype(value: Any, like: Any) -> Any:
    return retype_p.bind(value, sharding=like.sharding, manual_axis_type=like.manual_axis_type)


def _retype_batch(values: Sequence[Any], dims: Sequence[int], *, sharding: Any, **params: Any) -> tuple[Any, int]:
    spec = PartitionSpec(*sharding.spec[: dims[0]], None, *sharding.spec[dims[0] :])
    return retype_p.bind(*values, sharding=NamedSharding(sharding.mesh, spec), **params), dims[0]


retype_p.def_impl(lambda value, **params: value)
retype_p.def_abstract_eval(lambda aval, **params: aval.update(**params))
ad.deflinear2(retype_p, lambda cotangent, value, **params: [retype(cotangent, value.aval)])
batching.primitive_batchers[retype_p] = _retype_batch
mlir.register_lowering(retype_p, lambda context, value, **params: [value])


def _strip(callee: Any) -> Any:
    """A jaxpr, closed or not, without mesh types and the casts between them."""
    jaxpr = getattr(callee, "jaxpr", callee)
    renamed: dict[Any, Any] = {}

    def rename(atom: Any) -> Any:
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
            given: dict[Any, Any] = dict(zip(island.invars, inputs))
            for inner in island.eqns:
                effects = eqn.effects if _takes_ref(inner) else inner.effects  # They name the ref's variable.
                eqns.append(inner.replace(invars=[given.get(var, var) for var in inner.invars], effects=effects))
            renamed.update(zip(eqn.outvars, island.outvars))
        else:
            params = {name: _strip_param(name, value, eqn) for name, value in eqn.params.items()}
            outputs = list(map(rename, eqn.outvars))
            with eqn.ctx.manager, use_abstract_mesh(NO_MESH):
                eqns.append(core.new_jaxpr_eqn(inputs, outputs, eqn.primitive, params, eqn.effects, eqn.source_info))
    constvars, invars, outvars = (list(map(rename, atoms)) for atoms in (jaxpr.constvars, jaxpr.invars, jaxpr.outvars))
    stripped = core.Jaxpr(constvars, invars, outvars, eqns, jaxpr.effects, jaxpr.debug_info)
    return core.ClosedJaxpr(stripped, callee.consts) if isinstance(callee, core.ClosedJaxpr) else stripped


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

    def apply(*arguments: Any) -> list[Any]:
        typed = [x if isinstance(x, jax.Ref) else retype(x, atom.aval) for x, atom in zip(arguments, eqn.invars)]
        results = eqn.primitive.bind(*typed, **eqn.primitive.get_bind_params(eqn.params))
        return [forget(vary(result, collective_axes(eqn.effects))) for result in jax.tree.leaves(results)]

    with eqn.ctx.manager:
        return jax.make_jaxpr(apply)(*(_bare(atom.aval) for atom in eqn.invars)).jaxpr


def _strip_param(name: str, value: Any, eqn: core.JaxprEqn) -> Any:
    if isinstance(value, NamedSharding):
        return None
    if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
        return _strip(value)
    if name == "branches":
        return tuple(map(_strip, value))
    if name in ("jvp_jaxpr_fun", "fwd_jaxpr_thunk", "bwd"):
        wrap = _bare_backward if name == "bwd" else _bare_thunk
        return linear_util.wrap_init(lambda *arguments: wrap(value, eqn, arguments), debug_info=value.debug_info)
    return value


@contextlib.contextmanager
def _as_when_traced(eqn: core.JaxprEqn) -> Iterator[None]:
    with eqn.ctx.manager, _in_body(True):
        yield


def _bare_thunk(thunk: Any, eqn: core.JaxprEqn, arguments: Sequence[Any]) -> tuple[Any, ...]:
    """Custom derivative rules are traced at their first use, with the types of the original call."""
    with _as_when_traced(eqn):
        jaxpr, consts, *rest = thunk.call_wrapped(*arguments)
        return _strip(jaxpr), list(map(forget, consts)), *rest


def _bare_backward(backward: Any, eqn: core.JaxprEqn, arguments: Sequence[Any]) -> Any:
    """The backward rule of a `custom_vjp` must return the types of the original call."""
    types: list[Any] = [atom.aval for atom in eqn.invars[eqn.params["num_consts"] :]]
    axes = varying_axes(types)
    if any(varying_axes([aval]) != axes for aval in types if jax.dtypes.issubdtype(aval.dtype, jax.numpy.inexact)):
        raise ValueError(
            f"inside a jaxfold call, the arguments of a custom_vjp function must vary along the same mesh axes, got "
            f"{', '.join(map(str, types))}; cast the replicated ones with jax.lax.pcast(..., to='varying')"
        )

    def on_arrays(function: Callable[[Any], Any], tree: Any) -> Any:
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
