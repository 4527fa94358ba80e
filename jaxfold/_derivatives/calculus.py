"""Differentiating one function of a loop with respect to some of its arguments."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad

from jaxfold._jaxpr.dependencies import inputs_read
from jaxfold._loop import meshless
from jaxfold._loop.operands import Numbered, Views
from jaxfold._loop.spec import Function, Loop, wide
from jaxfold._types import Arrays, Shaped

T = TypeVar("T")
# One entry for each argument of a function, `views` first: some of that argument's leaves, by number.
Chosen = Sequence[Sequence[int]]
# Arrays that add up to the cotangents of the operands with those numbers.
Terms = list[tuple[int, jax.Array]]
Arguments = Sequence[Views | Arrays]


def pick(items: Numbered[T], numbers: Iterable[int]) -> list[T]:
    return [items[number] for number in numbers]


def replaced(items: Iterable[T], numbers: Iterable[int], others: Iterable[T]) -> list[T]:
    changes = dict(zip(numbers, others, strict=True))
    return [changes.get(number, item) for number, item in enumerate(items)]


def zeros(avals: Iterable[Shaped]) -> list[jax.Array]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def size_in_bytes(avals: Iterable[Shaped]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


def widen(values: Iterable[jax.Array]) -> list[jax.Array]:
    return [value.astype(wide(value.dtype)) for value in values]


def added(terms: Iterable[tuple[int, jax.Array]]) -> dict[int, jax.Array]:
    totals: dict[int, jax.Array] = {}
    for number, term in terms:
        totals[number] = jnp.add(*widen([totals[number], term])) if number in totals else term
    return totals


def selected(function: Function, results: Sequence[int]) -> Function:
    return lambda *arguments: pick(function(*arguments), results)


def leaves_read(function: Callable[..., object], loop: Loop, *types: Sequence[Shaped]) -> list[int]:
    """Which leaves of its last argument a function of the views reads, given the types of its other arguments."""
    of_arrays = lambda views, *others: function(Views(loop.operands, views), *others)
    jaxpr = meshless.trace(of_arrays, [operand.view for operand in loop.operands], *types)[0].jaxpr
    used = inputs_read(jaxpr, [True] * len(jaxpr.outvars))
    return [leaf for leaf, is_used in enumerate(used[len(used) - len(types[-1]) :]) if is_used]


def push(
    function: Function, arguments: Arguments, chosen: Chosen, tangents: Sequence[Arrays]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results of `function` and their tangents."""
    primals = tuple(map(pick, arguments, chosen))
    return jax.jvp(_of_chosen(function, arguments, chosen), primals, tuple(map(list, tangents)))


def pullback(
    function: Function, arguments: Arguments, chosen: Chosen
) -> Callable[[list[jax.Array]], Sequence[list[jax.Array]]]:
    """Maps the cotangents of the results of `function` to those of the chosen leaves, one list for each argument."""
    return jax.vjp(_of_chosen(function, arguments, chosen), *map(pick, arguments, chosen))[1]


def primal(function: Function, arguments: Arguments, chosen: Chosen) -> Arrays:
    """The results of `function` as JAX computes them while differentiating: a `custom_vjp` runs its forward rule."""
    return jax.vjp(_of_chosen(function, arguments, chosen), *map(pick, arguments, chosen))[0]


def _of_chosen(function: Function, arguments: Arguments, chosen: Chosen) -> Function:
    def changed(argument: Views | Arrays, numbers: Sequence[int], leaves: Arrays) -> Views | Arrays:
        arrays = replaced(argument, numbers, leaves)
        return argument.holding(arrays) if isinstance(argument, Views) else arrays

    return lambda *leaves: list(function(*map(changed, arguments, chosen, leaves)))


# What follows serves the rules of primitives, which JAX also gives symbolic zeros and undefined primals.


def nonzero(tangents: Arrays) -> dict[int, jax.Array]:
    """The tangents or cotangents that may differ from zero, by number."""
    pairs = ((number, tangent) for number, tangent in enumerate(tangents) if not isinstance(tangent, ad.Zero))
    return {number: tangent for number, tangent in pairs if jax.typeof(tangent).dtype != jax.dtypes.float0}


def type_in_rule(value: jax.Array) -> ShapedArray:
    return value.aval if ad.is_undefined_primal(value) else jax.typeof(value)


def jvp_of(
    function: Callable[[Arrays], Arrays], primals: Arrays, tangents: Mapping[int, jax.Array]
) -> tuple[list[jax.Array], list[jax.Array]]:
    """The results of `function(primals)` and their tangents, given the tangents of some primals."""
    return push(function, [primals], [list(tangents)], [list(tangents.values())])


def transpose_of(function: Callable[[Arrays], Arrays], values: Arrays, cotangents: Arrays) -> list[jax.Array | None]:
    """A function that is linear in the undefined ones among `values` is its own derivative at zero."""
    unknown = [number for number, value in enumerate(values) if ad.is_undefined_primal(value)]
    at_zero = [ad.instantiate_zeros(ad.Zero(type_in_rule(values[number]))) for number in unknown]
    transposed = pullback(function, [replaced(values, unknown, at_zero)], [unknown])
    (found,) = transposed(list(map(ad.instantiate_zeros, cotangents)))
    return list(map(dict(zip(unknown, found)).get, range(len(values))))
