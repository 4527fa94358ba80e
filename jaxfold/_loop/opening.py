"""Peeling through `cond` and `custom_jvp` calls, in a way that keeps their derivatives.

`peel` stops at both, and a sharded dimension behind one would be gathered. Where all branches, or the function and
its rule, treat dimensions independently, the call becomes a nested loop over those, which `peel` can follow.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import ClosedJaxpr, JaxprEqn, jaxpr_as_fun

from jaxfold._jaxpr.atoms import holds_floats
from jaxfold._jaxpr.equations import rebind
from jaxfold._jaxpr.interpreter import replay
from jaxfold._loop.dims import index_dtype
from jaxfold._loop.inline import flatten
from jaxfold._loop.operands import Operand, Views
from jaxfold._loop.peel import peel_flat
from jaxfold._loop.slicing import Dim, Entangled, Slice
from jaxfold._loop.spec import Function, Loop, Part, plain
from jaxfold._types import Arrays, Shape


def peel_through_calls(loop: Loop) -> Loop:
    return peel_flat(_opened(loop))


def _opened(loop: Loop) -> Loop:
    flat = flatten(loop, nested=peel_through_calls)
    return flat.replace(**{name: _with_loops(part) for name, part in flat.functions()}).traced()


def _with_loops(part: Part) -> Function:
    return lambda views, *states: replay(part.jaxpr, (), part.arguments(views, *states), _as_loop_if_possible)


def _as_loop_if_possible(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    if eqn.primitive.name in _OPENERS and not eqn.effects:
        with contextlib.suppress(Entangled):
            return _OPENERS[eqn.primitive.name](eqn, list(map(jnp.asarray, inputs)))
    return rebind(eqn, inputs)


class _Callee(NamedTuple):
    """A function of arguments that are shaped like the call's inputs numbered `owners`, and then of grid indices."""

    function: Callable[..., Arrays]
    owners: Sequence[int]


@dataclasses.dataclass(frozen=True)
class _Cut:
    """One grid axis of the nested loop. It runs along `dim` of the results, and `dims` of the inputs."""

    dim: int
    extent: int
    inputs: Sequence[ShapedArray]  # Their types after the earlier cuts, which leave dimensions of size 1.
    indices: Sequence[ShapedArray]
    dims: dict[int, Dim]

    def apply(self, callee: _Callee, prepare: Callable[[Loop], Loop]) -> _Callee:
        """The function that gives one slice of the results, at one more index. Adds what it needs to `dims`."""
        operands = tuple(Operand(aval, (None,)) for aval in (*(self.inputs[n] for n in callee.owners), *self.indices))
        count, given = len(operands), [operand.handle for operand in operands]
        loop = Loop(grid=(), length=0, operands=operands, leave=lambda views, _: callee.function(*views[given]))
        loop = prepare(loop.traced())
        part = loop.part("leave")
        work = Slice(part.jaxpr, dict.fromkeys(range(loop.final_count), self.dim))
        for number, needed in zip(part.uses, work.inputs):
            is_input = number < len(callee.owners)
            if any(dim != (self.dims.setdefault(callee.owners[number], dim) if is_input else None) for dim in needed):
                raise Entangled

        def function(*arguments: jax.Array) -> list[jax.Array]:
            values = [*arguments[:count], *loop.operand_values[count:]]
            return work(lambda number, dim: values[part.uses[number]], arguments[count])

        return _Callee(function, callee.owners)

    @property
    def slices(self) -> list[ShapedArray]:
        return [
            ShapedArray([1 if dim == self.dims.get(n) else size for dim, size in enumerate(aval.shape)], aval.dtype)
            for n, aval in enumerate(self.inputs)
        ]


def _cut(
    callees: list[_Callee], inputs: Arrays, shape: Shape, prepare: Callable[[Loop], Loop]
) -> tuple[list[_Callee], list[_Cut]]:
    """Cuts functions whose results all have `shape` along each dimension that all of them allow."""
    cuts: list[_Cut] = []
    for dim, extent in enumerate(shape):
        if extent > 1:
            indices = [ShapedArray((), index_dtype(cut.extent)) for cut in cuts]
            cut = _Cut(dim, extent, cuts[-1].slices if cuts else list(map(plain, inputs)), indices, {})
            with contextlib.suppress(Entangled):
                callees = [cut.apply(callee, prepare) for callee in callees]
                cuts.append(cut)
    return callees, cuts


def _over_cuts(
    function: Callable[[Arrays, Arrays], Arrays], inputs: Arrays, cuts: Sequence[_Cut], count: int
) -> list[jax.Array]:
    """The `count` results of the loop that calls `function(slices of the inputs, indices)` at each point."""
    if not cuts:
        return list(function(inputs, []))
    dims = [cut.dim for cut in cuts]
    loop = Loop(grid=tuple(cut.extent for cut in cuts), length=0, operands=(), final_dims=((*dims, None),) * count)
    loop, given = loop.with_operands(
        Operand(value, (*(cut.dims.get(n) for cut in cuts), None)) for n, value in enumerate(inputs)
    )
    loop, indices = loop.with_operands(loop.counter(axis, index_dtype(n)) for axis, n in enumerate(loop.grid))

    def leave(views: Views, state: Arrays) -> list[jax.Array]:
        slices = [view.reshape(aval.shape) for view, aval in zip(views[given], cuts[-1].slices)]
        return [lax.squeeze(result, dims) for result in function(slices, views[indices])]

    return loop.replace(leave=leave).bind()


def _open_cond(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    """Makes one loop for the results of each shape."""
    branches = eqn.params["branches"]
    shapes = [aval.shape for aval in branches[0].out_avals]
    if eqn.params.get("branches_platforms") is not None or all(size == 1 for shape in shapes for size in shape):
        raise Entangled

    def results_of(shape: Shape) -> list[jax.Array]:
        def chosen(branch: ClosedJaxpr) -> _Callee:
            function = lambda *values: [r for r in jaxpr_as_fun(branch)(*values) if jnp.shape(r) == shape]
            return _Callee(function, range(1, len(inputs)))

        callees, cuts = _cut(list(map(chosen, branches)), inputs, shape, _opened)
        switch = lambda values, indices: lax.switch(values[0], [c.function for c in callees], *values[1:], *indices)
        return _over_cuts(switch, inputs, cuts, shapes.count(shape))

    groups = {shape: iter(results_of(shape)) for shape in dict.fromkeys(shapes)}
    return [next(groups[shape]) for shape in shapes]


def _open_custom_jvp(eqn: JaxprEqn, inputs: list[jax.Array]) -> list[jax.Array]:
    outputs, count = eqn.params["call_jaxpr"].out_avals, len(inputs)
    # Looking into the rule of a call that was made here would make another such call, without end.
    is_done = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "jaxfold_slice"
    if is_done or len({aval.shape for aval in outputs}) != 1 or not all(map(holds_floats, eqn.outvars)):
        raise Entangled
    moving = [n for n in range(eqn.params["num_consts"], count) if holds_floats(eqn.invars[n])]

    def with_tangents(*values: jax.Array) -> list[jax.Array]:
        of_moving = lambda *moved: rebind(eqn, [dict(zip(moving, moved)).get(n, values[n]) for n in range(count)])
        results, tangents = jax.jvp(of_moving, tuple(values[n] for n in moving), values[count:])
        return [*results, *tangents]

    call, rule = (
        _Callee(lambda *values: rebind(eqn, values), range(count)),
        _Callee(with_tangents, [*range(count), *moving]),
    )
    (call, _), cuts = _cut([call, rule], inputs, outputs[0].shape, functools.partial(flatten, primal=True))
    if not cuts:
        raise Entangled

    @jax.custom_jvp
    def jaxfold_slice(values: Arrays, indices: Arrays) -> Arrays:
        return call.function(*values, *indices)

    @jaxfold_slice.defjvp
    def _rule(primals: Sequence[Arrays], tangents: Sequence[Arrays]) -> tuple[Arrays, Arrays]:
        # Cut again, keeping the rules inside the rule, for higher derivatives.
        kept = functools.reduce(lambda callee, cut: cut.apply(callee, _opened), cuts, rule)
        results = kept.function(*primals[0], *(tangents[0][n] for n in moving), *primals[1])
        return results[: len(outputs)], results[len(outputs) :]

    return _over_cuts(jaxfold_slice, inputs, cuts, len(outputs))


_OPENERS = {"cond": _open_cond, "custom_jvp_call": _open_custom_jvp}
