"""A *sink* makes a small array of a large one: a reduction, a dot, a `top_k`, or a pick of a few elements."""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence

import jax.numpy as jnp

from jaxfold._fuse.part import Stays
from jaxfold._fuse.prologue import Context, Prologue
from jaxfold._fuse.totals import Merger, Total, result_of, totals_in
from jaxfold._loop.slicing import Entangled
from jaxfold._loop.spec import wide
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.indexing import (
    Position,
    filled,
    gather_starts,
    interleaved,
    operand_indices,
    summed_shape,
    unsplit,
    with_new_axes,
    without,
)
from jaxfold._terms.term import (
    BOOL,
    Term,
    axes_in,
    converted,
    digits,
    make,
    new_axis,
    points_of,
    select,
    substituting,
    subterms,
)

_FEW = 32  # A further axis of a sum is gone through at each step up to this length. A longer one is summed afterwards.
_WIDEST_STATE = 2**14  # Elements at one point.
_MOST_BEST = 64  # The time to compile a `top_k` grows as the square of k.

Build = Callable[[Prologue, Term], Term]  # From the prologue and the walked axis to a `reduce` over that.


@dataclasses.dataclass(frozen=True, eq=False)
class Sink:
    node: Operation
    source: Wire  # The large input.
    results: Sequence[Term]  # For each output. Sums in them have become totals.
    index: Position  # Into each output.
    later: Sequence[Term]  # Axes that are still to be reduced after the loop.
    grid: Sequence[Term]
    walked: Term | None
    key: Hashable  # Sinks that have the same one go through the same array in the same way.
    computed: Mapping[Wire, None]
    visits: Sequence[tuple[Wire, Position]]

    @property
    def axes(self) -> list[Term]:
        return [*axes_in(self.index), *self.later]

    @functools.cached_property
    def terms(self) -> list[Term]:
        return [*self.results, *(term for total in totals_in(self.results) for term in total.terms)]


def sink_of(node: Operation, context: Context, is_peak: Callable[[Operation], bool]) -> Sink:
    sinks = _Sinks(node, context, is_peak)
    if node.name == "top_k":
        return sinks.best()
    if node.name in ("slice", "dynamic_slice", "gather"):
        return with_new_axes(node.outputs[0], node.outputs[0].shape, sinks.picked)
    shape, inner = node.outputs[0].shape, summed_shape(node)
    build = lambda index: sinks.reduced(index[: len(shape)], index[len(shape) :])
    return with_new_axes(node.outputs[0], (*shape, *inner), build, [len(shape) + dim for dim in unsplit(node)])


def main_input(node: Operation, context: Context) -> int:
    """The number of the input that is worth removing."""
    ranks = [(context.traits[wire].is_removable and wire not in context.stored, wire.size) for wire in node.inputs]
    return ranks.index(max(ranks)) if node.name == "dot_general" else 0


@dataclasses.dataclass(frozen=True)
class _Sinks:
    node: Operation
    context: Context
    is_peak: Callable[[Operation], bool]

    def reduced(self, index: Position, inner: Position) -> Sink:
        node, summed, dtype = self.node, axes_in(inner), self.node.outputs[0].dtype
        indices, kind = operand_indices(node, index, inner), "sum" if node.name == "dot_general" else node.name
        kind = kind.removeprefix("reduce_")
        is_complex = any(jnp.issubdtype(wire.dtype, jnp.complexfloating) for wire in node.inputs)
        if (kind in ("and", "or")) != (dtype == BOOL) and kind not in ("max", "min"):
            raise Stays(f"no reducer takes the `{node.name}` of {dtype}")
        if not summed or (is_complex and kind != "sum"):
            raise Stays("its rows have one element" if not summed else "complex numbers are only summed")

        def attempt(walked: Term) -> Sink:
            others = [axis for axis in summed if axis is not walked]
            # Ties share a gradient evenly only if they are all counted together.
            nested = [axis for axis in others if points_of(others) <= _FEW and kind in ("sum", "and", "or")]
            later = [axis for axis in others if axis not in nested]
            own = wide(dtype) if kind in ("sum", "prod") else dtype

            def build(read: Prologue, walked: Term) -> Term:
                operands = list(map(read, node.inputs, indices))
                if node.name == "dot_general":
                    operands = [make("mul", *(converted(operand, own) for operand in operands))]
                if nested:
                    operands = [Term("reduce", [converted(operands[0], own)], (tuple(nested), kind), own)]
                return Term("reduce", operands, ((walked,), kind), own)

            frame = [axis for axis in axes_in(indices[main_input(node, self.context)]) if axis not in nested]
            return self._merged(build, walked, frame, index, later)

        # The longest axis is walked, unless the array is normalised along another.
        sinks = list(map(attempt, sorted(reversed(summed), key=lambda axis: -axis.extent)[:2]))
        return max(sinks, key=lambda sink: len(totals_in(sink.results)) > 1)

    def best(self) -> Sink:
        node, (source,) = self.node, self.node.inputs
        dim, count = node.params["axis"] % len(source.shape), node.params["k"]
        if count > _MOST_BEST or source.shape[dim] == 1:
            raise Stays(f"a kernel finds at most the {_MOST_BEST} best of a row, and of more than one")

        def sink(index: Position) -> Sink:
            slots = new_axis(node, count)
            build = lambda read, walked: Term("reduce", [read(source, index)], ((walked,), "top_k"), source.dtype)
            found = self._merged(build, index[dim], axes_in(index), interleaved(without(index, [dim]), [dim], [slots]))
            total = Total("top_k", totals_in(found.results)[0].element, slots=slots)
            assert found.walked is not None
            results = [result_of(total, found.walked, wire.dtype, n) for n, wire in enumerate(node.outputs)]
            return dataclasses.replace(found, results=results)

        return with_new_axes(node.outputs[0], source.shape, sink, [dim])

    def picked(self, index: Position) -> Sink:
        node, source = self.node, self.node.inputs[0]
        read = Prologue(self.context, None, axes_in(index))
        if node.name == "gather" and jnp.issubdtype(source.dtype, jnp.floating):
            place, inside = gather_starts(node, index, Prologue(self.context, new_axis(node, 2)))
            dims = [dim for dim, i in enumerate(place) if digits(i) is None]
            # One element of each row, such as a label's logit, joins the sums of that row and rounds as they do.
            if len(dims) == 1 and place[dims[0]].axes and set(axes_in(without(place, dims))) == set(axes_in(index)):
                walked = new_axis(node, source.shape[dims[0]], may_split=False)
                row = interleaved(without(place, dims), dims, [walked])

                def build(read: Prologue, walked: Term) -> Term:
                    summand = select(make("eq", walked, place[dims[0]]), read(source, row), 0)
                    return filled(node, inside, Term("reduce", [summand], ((walked,), "sum"), source.dtype))

                return self._merged(build, walked, axes_in(row), index)
        result, axes = self.context.elements(node.outputs[0], index, read), axes_in(index)
        return Sink(node, source, [result], index, (), axes, None, node, read.computed, read.visits)

    def _merged(
        self, build: Build, walked: Term, frame: Sequence[Term], index: Position, later: Sequence[Term] = ()
    ) -> Sink:
        """With as many of its siblings as the algebra allows. The earlier ones are loops of their own."""
        since: float = 0
        while True:
            read = Prologue(self.context, walked, frame, since=since)
            term = build(read, walked)
            with contextlib.suppress(Entangled):
                return self._sink(term, read, walked, frame, index, later)
            since = min(sibling.position for sibling in read.siblings.values()) + 1

    def _sink(
        self,
        term: Term,
        read: Prologue,
        walked: Term,
        frame: Sequence[Term],
        index: Position,
        later: Sequence[Term],
    ) -> Sink:
        axes = [*axes_in(index), *later]
        # Along an axis that some sum lacks, points would all repeat that sum. It becomes a dimension of the state.
        sums = [own for own in subterms([term]) if own in read.siblings or (own.bound and walked in own.axes)]
        grid = [a for a in axes if a in frame and all(a in own.axes for own in sums)]
        if points_of(axis for axis in axes if axis not in grid) > _WIDEST_STATE:
            if read.siblings:
                raise Entangled
            raise Stays("each row of its result is too wide to be kept while the rest is gone through")

        # Sinks over the same array name their axes after it, so that what they share is the same term.
        spanning = [
            (w, at) for w, at in read.visits if set(axes_in(at)) == {walked, *grid} and None not in map(digits, at)
        ]
        anchor, names = self.node.outputs[0], dict[Term, Term]()
        if spanning:
            anchor, at = min(spanning, key=lambda pair: pair[0].node.position if pair[0].node else math.inf)
            names = {a: new_axis((anchor, d, n), a.extent) for d, i in enumerate(at) for n, a in enumerate(i.axes)}
        renamed = substituting(names)
        extremes = {**read.siblings, **({} if later else {term: self.node})}
        peaks = {renamed(own) for own, node in extremes.items() if self.is_peak(node)}
        index, later, grid = tuple(map(renamed, index)), list(map(renamed, later)), list(map(renamed, grid))
        result = Merger(renamed(walked), grid, peaks).merged(renamed(term))
        key = anchor, renamed(walked), frozenset(grid)
        visits = [(wire, tuple(map(renamed, at))) for wire, at in read.visits]
        source = self.node.inputs[main_input(self.node, self.context)]
        return Sink(self.node, source, [result], index, later, grid, renamed(walked), key, read.computed, visits)
