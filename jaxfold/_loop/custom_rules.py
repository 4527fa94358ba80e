"""Peeling through `custom_jvp` calls, which keeps their rules.

`peel` stops at such a call, whose rule is traced for the whole shape. Where the function and its rule both treat a
dimension independently, the call becomes a nested loop over it, which `peel` can follow.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.core import ShapedArray
from jax.extend.core import JaxprEqn, Literal

from jaxfold._loop.dims import index_dtype
from jaxfold._loop.inline import flatten, rebind
from jaxfold._loop.peel import peel_flat
from jaxfold._loop.slicing import Dim, Entangled, Slice
from jaxfold._loop.spec import Function, Loop, Operand, Part, plain


def peel_through_rules(loop: Loop) -> Loop:
    return peel_flat(_opened(loop))


def _opened(loop: Loop) -> Loop:
    flat = flatten(loop, nested=peel_through_rules)
    return flat.replace(**{name: _with_loops(part) for name, part in flat.functions()}).traced()


def _with_loops(part: Part) -> Function:
    def function(views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
        values = dict(zip(part.jaxpr.invars, part.arguments(views, *states)))
        read = lambda atom: atom.val if isinstance(atom, Literal) else values[atom]
        for eqn in part.jaxpr.eqns:
            apply = _as_loop if eqn.primitive.name == "custom_jvp_call" else rebind
            values.update(zip(eqn.outvars, apply(eqn, list(map(read, eqn.invars)))))
        return [jnp.asarray(read(atom)) for atom in part.jaxpr.outvars]

    return function


class _Cut(NamedTuple):
    """A function of the call's inputs, or of their tangents too, and then of the indices of the slices cut so far."""

    function: Callable[..., list[Any]]
    owners: Sequence[int]  # For each argument before the indices, the input that it is shaped like.

    def along(
        self, dim: int, inputs: Sequence[Any], indices: Sequence[Any], dims: dict[int, Dim], prepare: Any
    ) -> "_Cut":
        """The function that gives one slice of the results, of extent 1. Adds to `dims` how it slices the inputs."""
        operands = tuple(Operand(aval, (None,)) for aval in (*(inputs[n] for n in self.owners), *indices))
        count = len(operands)
        loop = Loop(grid=(), length=0, operands=operands, leave=lambda views, _: self.function(*views[:count]))
        loop = prepare(loop.traced())
        part = loop.part("leave")
        work = Slice(part.jaxpr, dict.fromkeys(range(loop.final_count), dim))
        for number, needed in zip(part.uses, work.inputs):
            is_input = number < len(self.owners)
            if any(d != (dims.setdefault(self.owners[number], d) if is_input else None) for d in needed):
                raise Entangled

        def function(*arguments: Any) -> list[Any]:
            values = [*arguments[:count], *loop.values[count:]]
            return work(lambda number, dim: values[part.uses[number]], arguments[count])

        return _Cut(function, self.owners)


def _as_loop(eqn: JaxprEqn, inputs: list[Any]) -> list[Any]:
    outputs: list[Any] = [var.aval for var in eqn.outvars]
    # Looking into the rule of a call that was made here would make another such call, without end.
    is_done = eqn.params["call_jaxpr"].jaxpr.debug_info.func_name == "jaxfold_slice"
    if is_done or eqn.effects or len({aval.shape for aval in outputs}) != 1 or not all(map(_is_inexact, outputs)):
        return rebind(eqn, inputs)
    inputs = [jnp.asarray(value) for value in inputs]
    count, types = len(inputs), list(map(plain, inputs))
    moving = [n for n in range(eqn.params["num_consts"], count) if _is_inexact(types[n])]
    owners = [*range(count), *moving]

    def whole_rule(*values: Any) -> list[Any]:
        of_moving = lambda *moved: rebind(eqn, [dict(zip(moving, moved)).get(n, values[n]) for n in range(count)])
        results, tangents = jax.jvp(of_moving, tuple(values[n] for n in moving), values[count:])
        return [*results, *tangents]

    primal, rule = _Cut(lambda *values: rebind(eqn, values), range(count)), _Cut(whole_rule, owners)
    primal_only = functools.partial(flatten, primal=True)
    extents: dict[int, int] = {}
    cuts: list[tuple[int, list[ShapedArray], list[ShapedArray], dict[int, Dim]]] = []
    for dim, extent in enumerate(outputs[0].shape):
        if extent > 1:
            cut = (dim, types, [ShapedArray((), index_dtype(n)) for n in extents.values()], dict[int, Dim]())
            with contextlib.suppress(Entangled):
                primal, rule = primal.along(*cut, primal_only), rule.along(*cut, primal_only)
                types, extents[dim] = [_unit(aval, cut[-1].get(n)) for n, aval in enumerate(types)], extent
                cuts.append(cut)
    if not extents:
        return rebind(eqn, inputs)

    @jax.custom_jvp
    def jaxfold_slice(values: Sequence[Any], indices: Sequence[Any]) -> list[Any]:
        return primal.function(*values, *indices)

    @jaxfold_slice.defjvp
    def _(primals: Any, tangents: Any) -> tuple[list[Any], list[Any]]:
        # Cut again, keeping the rules inside the rule, for higher derivatives.
        kept = functools.reduce(lambda rule, cut: rule.along(*cut, _opened), cuts, _Cut(whole_rule, owners))
        results = kept.function(*primals[0], *(tangents[0][n] for n in moving), *primals[1])
        return results[: len(outputs)], results[len(outputs) :]

    def leave(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
        values = [view.reshape(aval.shape) for view, aval in zip(views[:count], types)]
        return [lax.squeeze(result, list(extents)) for result in jaxfold_slice(values, views[count:])]

    loop = Loop(
        grid=tuple(extents.values()),
        length=0,
        operands=tuple(Operand(value, (*(cut[-1].get(n) for cut in cuts), None)) for n, value in enumerate(inputs)),
        leave=leave,
        final_dims=((*extents, None),) * len(outputs),
    )
    return loop.with_operands(*(loop.counter(axis, index_dtype(n)) for axis, n in enumerate(loop.grid))).bind()


def _unit(aval: ShapedArray, dim: Dim) -> ShapedArray:
    return ShapedArray([1 if d == dim else size for d, size in enumerate(aval.shape)], aval.dtype)


def _is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)
