"""Evaluates a flat jaxpr on `Value`s."""

from __future__ import annotations

import collections
import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn, Literal, Var

from jaxfold._errors import UnsupportedError
from jaxfold._ir import algebra
from jaxfold._ir.nodes import KEY, NARROW, Expr, Index, axes_of, is_complex, reduces
from jaxfold._jaxpr.atoms import aval_of, variables
from jaxfold._jaxpr.interpreter import advance, read
from jaxfold._loop.blocks import is_costly_equation
from jaxfold._loop.decompositions import excess
from jaxfold._loop.inline import within
from jaxfold._loop.ownership import leaves_taken_over
from jaxfold._loop.spec import Loop, Part, fold_p, scatter_p
from jaxfold._lower import elementwise, patches, reductions, shapes, threefry
from jaxfold._lower.builder import COSTLY, Builder
from jaxfold._lower.values import Place, Value
from jaxfold._types import Params, Shaped

_DTYPES = frozenset(
    ["bool", *NARROW, "float32", "float64", "complex64", "complex128", KEY]
    + [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]
)
# Integers of 4 bits are held in bytes, between the cast that makes them and the one that widens them.
_NIBBLES = {"int4": "int8", "uint4": "uint8"}
_MOVES = {name for name in shapes.RULES if not name.startswith(("iota", "scatter-"))} | {"select_n"}
_FEW_TAPS = 3
_LIGHT_BRANCH = 128  # Operations.
_MOST_COMPLEX_FACTORS = 256  # A complex product is unrolled, so its code grows with its length.


def dtype_name(aval: Shaped) -> str:
    if str(aval.dtype) not in _DTYPES:
        raise UnsupportedError(f"the dtype {aval.dtype} has no kernel")
    return str(aval.dtype)


def refusal(eqn: JaxprEqn, outer: JaxprEqn | None = None) -> UnsupportedError:
    """An equation in a library's `jit` has no line of the user's, but the `outer` one around it does."""
    place = source_info_util.summarize(eqn.source_info) or source_info_util.summarize((outer or eqn).source_info)
    why = f" for the dtype {kinds[0]}" if (kinds := _other_keys(eqn)) else excess(eqn)
    return UnsupportedError(f"the operation `{eqn.primitive.name}`{f' at {place}' if place else ''} has no kernel{why}")


def _other_keys(eqn: JaxprEqn) -> list[str]:
    dtypes = (str(getattr(atom.aval, "dtype", "")) for atom in (*eqn.invars, *eqn.outvars))
    return [dtype for dtype in dtypes if dtype.startswith("key<") and dtype != KEY]


def check_types(loop: Loop) -> None:
    """Keys of another kind than threefry are blamed on the first operation that uses one, if there is any."""
    for outer in (eqn for _, part in loop.functions() for eqn in part.jaxpr.eqns):
        for eqn in within(outer):
            if eqn.primitive.name.startswith("random_") and _other_keys(eqn):
                raise refusal(eqn, outer)
    for aval in loop.array_types:
        dtype_name(aval)


def literal(atom: Literal) -> Value:
    aval = aval_of(atom)
    elements = np.asarray(atom.val, aval.dtype).reshape(-1)
    if len(set(map(bytes, elements[:, None].view(np.uint8)))) > 1:
        raise UnsupportedError("an array literal has no kernel")
    return Value.of(algebra.constant(elements[0] if elements.size else 0, dtype_name(aval)), aval.shape)


class Translator:
    """`nested(loop, operands, leaves)` emits a loop inside a body and returns its outputs.

    The one reader of a variable in `spent` may overwrite the place that it lies in. `leaves` start as such variables.
    """

    def __init__(
        self, builder: Builder, nested: Callable[[Loop, Sequence[Value], Sequence[int]], list[Value]], spent: set[Var]
    ) -> None:
        self.builder, self.nested, self.spent = builder, nested, spent

    def call(self, part: Part, views: Mapping[int, Value], *states: Sequence[Value]) -> list[Value]:
        return self.evaluate(part.jaxpr, part.arguments(views, *states))

    def evaluate(self, jaxpr: Jaxpr, arguments: Sequence[Value]) -> list[Value]:
        return self.finish(jaxpr, dict(zip(jaxpr.invars, arguments, strict=True)))

    def finish(self, jaxpr: Jaxpr, known: Mapping[Var, Value]) -> list[Value]:
        return read(self.advance(jaxpr, known), jaxpr.outvars, literal)

    def advance(self, jaxpr: Jaxpr, known: Mapping[Var, Value]) -> dict[Var, Value]:
        """Adds to `known` the results of all the equations whose inputs can be had."""
        readers = collections.Counter(var for eqn in jaxpr.eqns for var in set(variables(eqn.invars)))
        limits = self.builder.limits
        # A reduction is a statement of its own, and threads load the inputs of each statement anew.
        summed = {
            var for eqn in jaxpr.eqns if limits.lanes > 1 and is_costly_equation(eqn) for var in variables(eqn.invars)
        }
        returned = set(variables(jaxpr.outvars))

        def kept_if_shared(eqn: JaxprEqn, var: Var, value: Value) -> Value:
            # Each reader has its own axes, so it would compute an array that they share again.
            is_shared = readers[var] > 1 and value.size > limits.unroll
            is_shared |= var in summed and readers[var] + (var in returned) > 1
            # The taps of a stencil would each read a padded array through clamped indices, and so not in runs.
            is_stencil = eqn.primitive.name == "pad" and readers[var] > _FEW_TAPS
            return self.builder.kept(value, 1 if is_stencil else COSTLY) if is_shared else value

        def apply(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
            return [kept_if_shared(eqn, *result) for result in zip(eqn.outvars, self._equation(eqn, inputs))]

        return advance(jaxpr, known, apply, literal)

    def _equation(self, eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
        name, params = eqn.primitive.name, eqn.params
        if not eqn.effects:
            if eqn.primitive in (fold_p, scatter_p):
                return self.nested(
                    params["loop"], params["loop"].per_operand(inputs), leaves_taken_over(eqn, self.spent)
                )
            are_spent = [isinstance(atom, Var) and atom in self.spent for atom in eqn.invars]
            if name == "while":
                return self._while(params, inputs, are_spent)
            if name == "cond":
                return self._cond(params["branches"], inputs[0].at(), inputs[1:], are_spent[1:])
            if name in ("split", "unstack", "threefry2x32"):
                formula = functools.partial(_one_of_several, name, params, inputs)
                return [
                    Value(aval_of(var).shape, inputs[0].dtype, functools.partial(formula, number))
                    for number, var in enumerate(eqn.outvars)
                ]
            if len(eqn.outvars) == 1 and (value := self._array(name, params, inputs, aval_of(eqn.outvars[0]))):
                return [value]
        raise refusal(eqn)

    def _array(self, name: str, params: Params, inputs: list[Value], aval: Shaped) -> Value | None:
        shape, dtype, builder = getattr(aval, "shape", ()), str(getattr(aval, "dtype", None)), self.builder
        if dtype in _NIBBLES and name == "convert_element_type":
            return Value(shape, _NIBBLES[dtype], lambda index: elementwise.nibble(inputs[0].at(index), dtype))
        if dtype in _NIBBLES and name in _MOVES:
            dtype = _NIBBLES[dtype]
        if dtype not in _DTYPES:
            return None
        if name in threefry.KEY_RULES:
            return Value(shape, dtype, functools.partial(threefry.KEY_RULES[name], inputs[0]))
        if name in ("empty", "empty2"):
            return zeros(aval)
        rule = elementwise.rule(name, params, [value.dtype for value in inputs], dtype)
        if rule:
            value = Value(shape, dtype, lambda index: rule(*[shapes.broadcast_at(value, index) for value in inputs]))
            return patches.with_patches(name, params, inputs, value)
        if is_complex(dtype) and name in ("reduce_max", "reduce_min", "scatter-max", "scatter-min", "scatter-mul"):
            return None
        if name in shapes.RULES and not (name == "scatter" and params["update_jaxpr"] is not None):
            value = Value(shape, dtype, lambda index: shapes.RULES[name](shape, index, *inputs, **params))
            value = patches.with_patches(name, params, inputs, value)
            return self._stored(value) if name.startswith("scatter") else value
        if name == "dot_general":
            return self._stored(
                Value(shape, dtype, lambda i: reductions.dot(inputs[0], inputs[1], params, dtype, i, builder))
            )
        if name in reductions.OPERATIONS:
            if name == "reduce_prod" and is_complex(dtype) and inputs[0].size > _MOST_COMPLEX_FACTORS * aval.size:
                return None
            return self._reduction(reductions.OPERATIONS[name], inputs[0], params["axes"])
        if name in ("argmax", "argmin"):
            best = self._reduction(name.removeprefix("arg"), inputs[0], params["axes"])

            def position(index: Index) -> Expr:
                return algebra.cast(reductions.position_of(best, inputs[0], params["axes"][0], index, builder), dtype)

            return self._stored(Value(shape, dtype, position))
        return None

    def _reduction(self, name: str, x: Value, dims: Sequence[int]) -> Value:
        formula = functools.partial(reductions.reduction, name, x, dims, builder=self.builder)
        return self._stored(Value(shapes.without(x.shape, dims), x.dtype, formula))

    def _stored(self, value: Value) -> Value:
        return self.builder.kept(value) if value.size and reduces([value.tile]) else value

    def _cond(
        self, branches: Sequence[ClosedJaxpr], which: Expr, inputs: list[Value], are_spent: Sequence[bool]
    ) -> list[Value]:
        builder = self.builder
        axes = axes_of([which, *(axis for value in inputs for axis in value.outer_axes)])
        results = [builder.allocate(aval.shape, dtype_name(aval), axes) for aval in branches[0].out_avals]
        targets, sources = list(results), dict[int, int]()
        # A spent input gives its place to the first result of its type.
        for n, value in itertools.compress(enumerate(inputs), are_spent):
            fits = (k for k, place in enumerate(results) if (place.shape, place.dtype) == (value.shape, value.dtype))
            k = next((k for k in fits if k not in sources.values()), None)
            if k is not None and value.origin and (place := patches.take_over(builder, value, axes)):
                results[k], targets[k], sources[n] = value.origin, place, k
        for number, branch in enumerate(branches):
            taken = algebra.eq(algebra.clamped(which, len(branches) - 1), number)
            places = [place.masked(algebra.both(place.mask, taken)) if taken.axes else place for place in targets]
            # A vote among threads costs more than a few operations under a mask.
            is_masked = builder.limits.lanes > 1 and bool(taken.axes) and _is_light(branch.jaxpr)
            with builder.when(algebra.TRUE if is_masked else taken), builder.within(active=taken):
                given = [builder.read(places[sources[n]]) if n in sources else v for n, v in enumerate(inputs)]
                patches.update(builder, list(zip(places, self.evaluate(branch.jaxpr, given))))
        return [builder.read(place) for place in results]

    def _while(self, params: Params, inputs: list[Value], are_spent: Sequence[bool]) -> list[Value]:
        builder = self.builder
        first, second = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        axes = axes_of(axis for value in inputs for axis in value.outer_axes)
        active = patches.active_along(builder, axes)
        own = [builder.allocate(value.shape, value.dtype, axes) for value in inputs[second:]]
        spent = [leaf for leaf in range(len(own)) if are_spent[second + leaf]]
        carry, results = patches.entered(builder, own, inputs[second:], spent, axes)
        running, any_running = builder.allocate((), "bool", axes), builder.allocate((), "bool", ())

        def test() -> None:
            arguments = [*inputs[:first], *map(builder.read, carry)]
            goes_on = self.evaluate(params["cond_jaxpr"].jaxpr, arguments)[0].at()
            # Points whose results are discarded may hold anything, and must not keep the loop going.
            builder.assign([(running, Value.of(algebra.both(active, goes_on)))])
            builder.assign([(any_running, Value.of(algebra.reduce_all("or", axes, builder.read(running).at())))])

        test()
        with builder.repeat_while(any_running):
            mask = builder.read(running).at()
            with builder.within(active=mask):
                old = [builder.read(place) for place in carry]
                new = self.evaluate(params["body_jaxpr"].jaxpr, [*inputs[first:second], *old])
            patches.update(builder, [(place, chosen(mask, *choices)) for place, *choices in zip(carry, new, old)])
            test()
        return [builder.read(place) for place in results]


def _is_light(jaxpr: Jaxpr) -> bool:
    sizes = (aval_of(var).size for eqn in jaxpr.eqns for var in eqn.outvars)
    return not any(map(is_costly_equation, jaxpr.eqns)) and sum(sizes) <= _LIGHT_BRANCH


def _one_of_several(name: str, params: Params, inputs: list[Value], number: int, index: Index) -> Expr:
    """An element of result `number` of a primitive that has several."""
    if name == "threefry2x32":
        return threefry.encrypted(*(shapes.broadcast_at(value, index) for value in inputs))[number]
    return shapes.piece(name, number, index, inputs[0], params)


def chosen(mask: Expr | None, yes: Value, no: Value) -> Value:
    result = Value(yes.shape, yes.dtype, lambda index: algebra.select(mask, yes.at(index), no.at(index)))
    return patches.either(mask, yes, no, result)


def zeros(aval: Shaped | Value | Place) -> Value:
    return Value.of(algebra.constant(0, str(aval.dtype)), aval.shape)
