"""Computes terms in JAX. Some axes are outer ones, of a loop around them. The others become dimensions of arrays."""

import math
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._loop.dims import take
from jaxfold._terms.term import PLAIN, Term, axes_in, digits, points_of
from jaxfold._types import Shape

REDUCE: dict[str, Callable[[jax.Array, Sequence[int]], jax.Array]] = {
    name: getattr(lax, f"reduce_{name}") for name in ("and", "max", "min", "or", "prod", "sum")
}


class Labelled(NamedTuple):
    """An array whose dimensions run along these axes."""

    array: jax.Array
    axes: tuple[Term, ...] = ()

    def along(self, axes: Sequence[Term]) -> jax.Array:
        """The array with the dimensions `axes`, among which are its own."""
        own = [axis for axis in axes if axis in self.axes]
        order = [self.axes.index(axis) for axis in own]
        array = self.array if order == sorted(order) else lax.transpose(self.array, order)
        shape = [axis.extent for axis in axes]
        return array if len(own) == len(axes) else lax.broadcast_in_dim(array, shape, list(map(axes.index, own)))


class LoadPlan(NamedTuple):
    """How to read an array at an index: cut it, reshape it, and then index each dimension by one term."""

    starts: Shape
    stops: Shape
    shape: Shape
    terms: tuple[Term, ...]

    @staticmethod
    def of(shape: Shape, index: Sequence[Term]) -> "LoadPlan":
        starts, stops, dims = [], [], list[tuple[Term, int]]()
        for size, i in zip(shape, index, strict=True):
            shifted = i.op == "add" and i.args[1].value is not None and i.args[1].span[0] >= 0
            start, axes = (i.args[1].span[0], digits(i.args[0])) if shifted else (0, digits(i))
            if i.value is not None:
                start, axes = i.span[0], ()
            start = 0 if axes is None else start
            starts.append(start)
            stops.append(size if axes is None else start + points_of(axes))
            dims += [(i, size)] if axes is None else [(axis, axis.extent) for axis in axes]
        return LoadPlan(tuple(starts), tuple(stops), tuple(size for _, size in dims), tuple(i for i, _ in dims))

    def prepared(self, array: jax.Array) -> jax.Array:
        if any(self.starts) or self.stops != array.shape:
            array = lax.slice(array, self.starts, self.stops)
        return array if array.shape == self.shape else array.reshape(self.shape)


class Evaluator:
    """`leaf(term, self)` gives an outer axis, a load, or a term of the caller's own."""

    def __init__(self, outer: Collection[Term], leaf: Callable[[Term, "Evaluator"], Labelled]) -> None:
        self.outer, self._leaf, self.known = outer, leaf, dict[Term, Labelled]()

    def inner(self, term: Term) -> tuple[Term, ...]:
        return tuple(axis for axis in term.axes if axis not in self.outer)

    def __call__(self, term: Term) -> Labelled:
        if term not in self.known:
            self.known[term] = self._compute(term)
        return self.known[term]

    def array(self, term: Term) -> jax.Array:
        return self(term).along(self.inner(term))

    def shaped(self, term: Term, index: Sequence[Term]) -> jax.Array:
        """The array whose element at `index`, which counts through inner axes, is the term."""
        array, shape = self(term).along(axes_in(index)), tuple(points_of(i.axes) for i in index)
        return array if array.shape == shape else array.reshape(shape)

    def _compute(self, term: Term) -> Labelled:
        axes = self.inner(term)
        match term.op:
            case "const":
                return Labelled(jnp.asarray(term.value))
            case "axis" if axes:
                return Labelled(lax.iota(term.dtype, term.extent), axes)
            case "axis" | "load" | "total":
                return self._leaf(term, self)
            case "reduce":
                return self._reduction(term, axes)
            case "dot":
                return self._dot(term)
            case "concat":
                rest = tuple(axis for piece in term.args[1:] for axis in self.inner(piece) if axis not in term.bound)
                rest = tuple(dict.fromkeys(rest))
                pieces = [self._with_last(piece, rest, axis) for piece, axis in zip(term.args[1:], term.bound)]
                return self.indexed(lax.concatenate(pieces, len(rest)), (*rest, term.args[0]))
        args = [self(arg).along(axes) for arg in term.args]
        if term.op == "ravel":
            strides = (math.prod(term.params[n + 1 :]) for n in range(len(args)))
            return Labelled(sum(map(jnp.multiply, args, strides), jnp.zeros((), term.dtype)), axes)
        if term.op == "convert":
            return Labelled(lax.convert_element_type(args[0], term.dtype), axes)
        if term.op == "rule":
            return Labelled(term.params[0](*args)[term.params[1]], axes)
        if not term.params:
            return Labelled(PLAIN[term.op](*args), axes)
        primitive, params, number = term.params
        results = primitive.bind(*args, **dict(params))
        return Labelled(results[number] if primitive.multiple_results else results, axes)

    def _with_last(self, term: Term, rest: Sequence[Term], last: Term) -> jax.Array:
        return self(term).along([*rest, last]) if last.axes else self(term).along(rest)[..., None]

    def _reduction(self, term: Term, axes: tuple[Term, ...]) -> Labelled:
        operand, name = self(term.args[0]).along([*axes, *term.bound]), term.params[1]
        if name in REDUCE:
            return Labelled(REDUCE[name](operand, range(len(axes), operand.ndim)), axes)
        return Labelled(getattr(lax, name)(operand, len(axes), term.dtype), axes)

    def _dot(self, term: Term) -> Labelled:
        summed = term.bound
        left, right = ([axis for axis in self.inner(arg) if axis not in summed] for arg in term.args)
        batch = [axis for axis in left if axis in right]
        # Each factor keeps its order, so that a load stays a plain view.
        orders = [(*self(arg).axes, *(axis for axis in summed if axis not in arg.axes)) for arg in term.args]
        a, b = (self(arg).along(order) for arg, order in zip(term.args, orders))
        sums, batches = ([list(map(order.index, axes)) for order in orders] for axes in (summed, batch))
        numbers = (sums[0], sums[1]), (batches[0], batches[1])
        free = [axis for order in orders for axis in order if axis not in (*summed, *batch)]
        return Labelled(lax.dot_general(a, b, numbers, term.params[1], term.dtype), (*batch, *free))

    def loaded(self, array: jax.Array, index: Sequence[Term]) -> Labelled:
        """`array[index]`, with slices and reshapes where they will do."""
        access = LoadPlan.of(array.shape, index)
        return self.indexed(access.prepared(array), access.terms)

    def indexed(self, array: jax.Array, index: Sequence[Term]) -> Labelled:
        """`array[index]`, which is in range."""
        scalars = [dim for dim, i in enumerate(index) if not self.inner(i)]
        array = take(array, tuple(scalars), [self(index[dim]).array for dim in scalars])
        index = [i for i in index if self.inner(i)]
        is_plain = lambda i: i.op == "axis" and sum(i in other.axes for other in index) == 1
        kept, gathered = ([dim for dim, i in enumerate(index) if is_plain(i) == kind] for kind in (True, False))
        if not gathered:
            return Labelled(array, tuple(index))
        axes = tuple(dict.fromkeys(axis for dim in gathered for axis in self.inner(index[dim])))
        starts = jnp.stack([self(index[dim]).along(axes) for dim in gathered], -1)
        numbers = lax.GatherDimensionNumbers(tuple(len(axes) + np.arange(len(kept))), tuple(gathered), tuple(gathered))
        sizes = [size if dim in kept else 1 for dim, size in enumerate(array.shape)]
        found = lax.gather(array, starts, numbers, sizes, mode="clip")
        return Labelled(found, (*axes, *(index[dim] for dim in kept)))
