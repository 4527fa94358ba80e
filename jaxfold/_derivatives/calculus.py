"""Differentiating one function of a loop with respect to some of its arguments."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp

from jaxfold._jaxpr.dependencies import inputs_read
from jaxfold._loop import meshless
from jaxfold._loop.spec import Function, wide

T = TypeVar("T")
# One entry for each argument of a function, `views` first: some of that argument's leaves, by number.
Chosen = Sequence[Sequence[int]]
# Arrays that add up to the cotangents of the operands with those numbers.
Terms = list[tuple[int, Any]]


def pick(items: Sequence[T] | Mapping[int, T], numbers: Iterable[int]) -> list[T]:
    return [items[number] for number in numbers]


def replaced(items: Sequence[T], numbers: Iterable[int], others: Iterable[T]) -> list[T]:
    changes = dict(zip(numbers, others, strict=True))
    return [changes.get(number, item) for number, item in enumerate(items)]


def zeros(avals: Iterable[Any]) -> list[Any]:
    return [jnp.zeros(aval.shape, aval.dtype) for aval in avals]


def size_in_bytes(avals: Iterable[Any]) -> int:
    return sum(math.prod(aval.shape) * aval.dtype.itemsize for aval in avals)


def is_inexact(aval: Any) -> bool:
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def widen(values: Iterable[Any]) -> list[Any]:
    return [value.astype(wide(value.dtype)) for value in values]


def added(terms: Terms) -> dict[int, Any]:
    totals: dict[int, Any] = {}
    for number, term in terms:
        totals[number] = jnp.add(*widen([totals[number], term])) if number in totals else term
    return totals


def selected(function: Function, results: Sequence[int]) -> Function:
    return lambda *arguments: pick(function(*arguments), results)


def leaves_read(function: Function, *arguments: Sequence[Any]) -> list[int]:
    """Which leaves of its last argument `function` reads, given the types of all of them."""
    jaxpr = meshless.trace(function, *arguments)[0].jaxpr
    used = inputs_read(jaxpr, [True] * len(jaxpr.outvars))
    return [leaf for leaf, is_used in enumerate(used[len(used) - len(arguments[-1]) :]) if is_used]


def push(
    function: Function, arguments: Sequence[Sequence[Any]], chosen: Chosen, tangents: Sequence[Sequence[Any]]
) -> tuple[list[Any], list[Any]]:
    """The results of `function` and their tangents."""
    primals = tuple(map(pick, arguments, chosen))
    return jax.jvp(_of_chosen(function, arguments, chosen), primals, tuple(map(list, tangents)))


def pullback(function: Function, arguments: Sequence[Sequence[Any]], chosen: Chosen) -> Callable[[list[Any]], Any]:
    """Maps the cotangents of the results of `function` to those of the chosen leaves, one list for each argument."""
    return jax.vjp(_of_chosen(function, arguments, chosen), *map(pick, arguments, chosen))[1]


def primal(function: Function, arguments: Sequence[Sequence[Any]], chosen: Chosen) -> Sequence[Any]:
    """The results of `function` as JAX computes them while differentiating: a `custom_vjp` runs its forward rule."""
    return jax.vjp(_of_chosen(function, arguments, chosen), *map(pick, arguments, chosen))[0]


def _of_chosen(function: Function, arguments: Sequence[Sequence[Any]], chosen: Chosen) -> Function:
    return lambda *leaves: list(function(*map(replaced, arguments, chosen, leaves)))
