"""The one fold that stands for some sinks over the same rows."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Type
from jaxfold._fuse.masks import Skipping, skipping
from jaxfold._fuse.online import Online
from jaxfold._fuse.part import Fused
from jaxfold._fuse.reads import Call, Reads, loads_in
from jaxfold._fuse.reducing import reducer_of
from jaxfold._fuse.sinks import Sink
from jaxfold._fuse.totals import Total, result_of, totals_in
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop, wide
from jaxfold._terms.evaluation import REDUCE, Evaluator, Labelled
from jaxfold._terms.graph import Operation
from jaxfold._terms.term import INT, ZERO, Term, digits, points_of
from jaxfold._types import Arrays


class Fold(Fused):
    def __init__(self, sinks: Sequence[Sink]) -> None:
        self.sinks, self.node, self.walked = sinks, sinks[-1].node, sinks[0].walked
        self.outputs = [wire for sink in sinks for wire in sink.node.outputs]
        self.computed = {wire: None for sink in sinks for wire in sink.computed}
        self.visits = [visit for sink in sinks for visit in sink.visits]
        self.size = max(sink.source.size for sink in sinks)
        self.frame = [*sinks[0].grid, *filter(None, [self.walked])]
        self.totals = totals_in([result for sink in sinks for result in sink.results])

    @property
    def nodes(self) -> list[Operation]:
        return [sink.node for sink in self.sinks]

    @property
    def terms(self) -> list[Term]:
        return [term for sink in self.sinks for term in sink.terms]

    @functools.cached_property
    def skips(self) -> Skipping:
        return skipping(self.totals, self.walked, self.sinks[0].grid) if self.walked else Skipping([])

    @property
    def kind(self) -> str:
        if not self.walked:
            return "a loop that computes only the elements that are read"
        kind = "an online fold" if any(total.peaks or total.kind == "squares" for total in self.totals) else "a fold"
        return kind + " that skips masked elements" * bool(self.skips.terms)

    @functools.cached_property
    def _grid(self) -> list[Term]:
        """In the order of the input that has most of it, with its dimensions of size 1, as a user's `vmap`s are."""
        grid = self.sinks[0].grid
        loads = (load for load in loads_in(self.terms) if self.walked not in load.axes)
        rows = (load.args for load in loads if None not in map(digits, load.args))
        lead = max(rows, key=lambda index: points_of(a for i in index for a in i.axes if a in grid), default=())
        own = [axis for i in lead for axis in i.axes or [ZERO] if axis in grid or axis is ZERO]
        has_each_once = all(own.count(axis) == 1 for axis in grid)
        return own if has_each_once else list(grid)

    def _results(self, sink: Sink) -> Sequence[Term]:
        """Extremes that are reduced further come with their numbers of ties."""
        if not (sink.later and sink.node.name in ("reduce_max", "reduce_min") and sink.results[0].is_float):
            return sink.results
        assert self.walked is not None
        return [*sink.results, result_of(totals_in(sink.results)[0], self.walked, INT, 1)]

    def traced(self) -> Call:
        totals, grid = dict(zip(self.totals, self.skips.totals)), self._grid
        results = [(term, sink) for sink in self.sinks for term in self._results(sink)]
        steps = [term for total in totals.values() for term in total.terms]
        reads = Reads(grid, self.walked, [*steps, *self.skips.terms, *(term for term, _ in results)])
        kept = _Kept(list(dict.fromkeys(totals.values())), reads)

        def leave(views: Views, state: Arrays) -> list[jax.Array]:
            finals = kept.finals(state)

            def final(term: Term, _: Evaluator) -> Labelled:
                array, axes = finals[totals[term.params[0]]][term.params[1]]
                return Labelled(array.astype(term.dtype), axes)

            evaluate = reads.evaluator(views, final)
            inner = lambda sink: [axis for axis in sink.axes if axis not in grid]
            return [evaluate(term).along(inner(sink)) for term, sink in results]

        loop = reads.loop.replace(enter=lambda views: kept.identity(), leave=leave)
        if self.walked:
            loop = kept.folding(loop)
        if bounds := self.skips.bounds:
            loop = loop.replace(bounds=lambda views: list(map(reads.evaluator(views).array, bounds)))
        if guard := self.skips.guard:
            loop = loop.replace(guard=lambda views: [reads.evaluator(views).array(guard)])
        return reads.finished(loop)

    def finished(self, results: Arrays) -> Arrays:
        given, outputs, grid = iter(results), [], [axis for axis in self._grid if axis is not ZERO]
        for sink in self.sinks:
            axes, wires = [*grid, *(axis for axis in sink.axes if axis not in grid)], sink.node.outputs
            wanted = [*(axis for i in sink.index for axis in i.axes or [ZERO]), *sink.later]
            own = [_transposed(next(given), axes, wanted) for _ in self._results(sink)]
            if later := tuple(range(len(wanted) - len(sink.later), len(wanted))):
                kind = "sum" if sink.node.name == "dot_general" else sink.node.name.removeprefix("reduce_")
                own = [_best(kind, later, *own) if len(own) > 1 else REDUCE[kind](own[0], later)]
            outputs += [array.reshape(wire.shape).astype(wire.dtype) for array, wire in zip(own, wires)]
        return outputs


def _transposed(array: jax.Array, axes: Sequence[Term], wanted: Sequence[Term]) -> jax.Array:
    """Dimensions of size 1 are added first, as XLA joins this with a later transpose only if they are adjacent."""
    units = iter(range(len(axes), len(wanted)))
    order = [next(units) if axis is ZERO else axes.index(axis) for axis in wanted]
    return lax.transpose(array.reshape([axis.extent for axis in axes] + [1] * wanted.count(ZERO)), order)


@functools.partial(jax.custom_jvp, nondiff_argnums=(0, 1))
def _best(kind: str, dims: Sequence[int], rows: jax.Array, ties: jax.Array) -> jax.Array:
    """The extreme of the rows' extremes. Its gradient is shared evenly by the ties of all rows."""
    return REDUCE[kind](rows, dims)


@_best.defjvp
def _best_jvp(kind: str, dims: Sequence[int], primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
    best, (rows, ties) = _best(kind, dims, *primals), primals
    weights = jnp.where(rows == lax.expand_dims(best, dims), ties, 0).astype(wide(rows.dtype))
    return best, ((tangents[0] * weights).sum(dims) / weights.sum(dims)).astype(rows.dtype)


class _Kept:
    """The state of the loop: that of the online totals, then that of the built-in reducers of the others."""

    def __init__(self, totals: Sequence[Total], reads: Reads) -> None:
        self._reads, self._online = reads, Online([total for total in totals if total.peaks], reads.axes)
        self._plain = [total for total in totals if not total.peaks]
        self._axes = [tuple(axis for axis in total.element.axes if axis not in reads.axes) for total in self._plain]
        types = [Type([a.extent for a in axes], total.element.dtype) for total, axes in zip(self._plain, self._axes)]
        members = [reducer_of(total).on(operator.itemgetter(n)) for n, total in enumerate(self._plain)]
        self._reducer = TracedReducer(members, types) if members else None

    def identity(self) -> list[jax.Array]:
        return self._online.identity() + (self._reducer.identity() if self._reducer else [])

    def _element(self, evaluate: Evaluator) -> tuple[list[jax.Array], jax.Array | None]:
        assert self._reducer is not None
        position = evaluate.array(self._reads.axes[-1]).astype(int) if self._reducer.positional else None
        return [evaluate.array(total.element) for total in self._plain], position

    def folding(self, loop: Loop) -> Loop:
        online, reducer, evaluator, count = self._online, self._reducer, self._reads.evaluator, self._online.count

        def lift(views: Views) -> list[jax.Array]:
            evaluate = evaluator(views)
            return online.lift(evaluate) + (reducer.lift(*self._element(evaluate)) if reducer else [])

        def of_two(name: str, views: Views, first: Arrays, second: Arrays) -> list[jax.Array]:
            own = getattr(online, name)(evaluator(views), first[:count], second[:count])
            return own + (getattr(reducer, name)(first[count:], second[count:]) if reducer else [])

        def step(views: Views, state: Arrays) -> list[jax.Array]:
            evaluate = evaluator(views)
            own = online.combine(evaluate, state[:count], online.lift(evaluate))
            return own + (reducer.update(state[count:], *self._element(evaluate)) if reducer else [])

        loop = loop.replace(identity=loop.enter, combine=functools.partial(of_two, "combine"), step=step)
        if reducer and not reducer.has_share:
            return loop
        own_step = step if reducer and reducer.has_update else None
        return loop.replace(lift=lift, share=functools.partial(of_two, "share"), step=own_step)

    def finals(self, state: Arrays) -> dict[Total, list[Labelled]]:
        found = {total: [final] for total, final in self._online.finals(state[: self._online.count]).items()}
        results = self._reducer.finish(state[self._online.count :]) if self._reducer else []
        for total, axes, result in zip(self._plain, self._axes, results):
            axes = (*axes, *(total.slots.axes if total.slots else ()))
            found[total] = [Labelled(leaf.reshape([a.extent for a in axes]), axes) for leaf in jax.tree.leaves(result)]
        return found
