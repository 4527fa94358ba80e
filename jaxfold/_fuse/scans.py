"""`lax.scan` and `cumsum` with its kin, as loops that also do the work before and after each step."""

import contextlib
import functools
import operator
from collections.abc import Collection, Mapping, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp

from jaxfold import reducers
from jaxfold._compat import scan_arity
from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Type
from jaxfold._fuse.part import Fused, Stays
from jaxfold._fuse.program import is_control, nodes_in
from jaxfold._fuse.prologue import Context, Prologue, is_product
from jaxfold._fuse.reads import Call, Reads, loads_in
from jaxfold._loop import meshless
from jaxfold._loop.operands import Views
from jaxfold._loop.slicing import Entangled
from jaxfold._terms.evaluation import Evaluator, Labelled
from jaxfold._terms.graph import Operation, Scope, Wire
from jaxfold._terms.indexing import Position, can_index, element, interleaved, stored, with_new_axes, without
from jaxfold._terms.term import Term, make, new_axis, points_of, select
from jaxfold._types import Arrays

RUNNING = {f"cum{name}": getattr(reducers, name) for name in ("sum", "prod", "max", "min", "logsumexp")}
_SUMMARIES = {f"reduce_{name}": getattr(reducers, name) for name in ("sum", "max", "min")}


class Stream(NamedTuple):
    """An array whose slices along `dim` the steps of `node` make one by one. With no `dim`, it sums them up."""

    node: Operation
    dim: int | None


def length_of(node: Operation) -> int:
    return node.params["length"] if node.name == "scan" else node.inputs[0].shape[node.params["axis"]]


def is_scan(node: Operation) -> bool:
    is_kind = (node.name == "scan" and is_control(node)) or node.name in RUNNING
    return is_kind and all(wire.size for wire in (*node.inputs, *node.outputs)) and length_of(node) > 1


def _stacked(node: Operation) -> dict[Wire, Stream]:
    if node.name == "scan":
        return dict.fromkeys(node.outputs[scan_arity(node.params)[1] :], Stream(node, 0))
    return {node.outputs[0]: Stream(node, node.params["axis"])}


def latest_scans(root: Scope, scans: Collection[Operation]) -> dict[Operation, int]:
    """For each node, a position after which lies no scan that it depends on. Sorting by it keeps inputs first."""
    latest: dict[Operation, int] = {}
    for node in nodes_in(root):
        is_barrier = node in scans or node.eqn.effects or is_control(node)
        latest[node] = node.position if is_barrier else max((_latest(w, node, latest) for w in node.inputs), default=0)
    return latest


def _latest(wire: Wire, reader: Operation, latest: Mapping[Operation, int]) -> int:
    return 0 if wire.node is None else latest[wire.node] if wire.node.scope is reader.scope else wire.node.position


def streams_in(scans: Collection[Operation], latest: Mapping[Operation, int], context: Context) -> dict[Wire, Stream]:
    """The stacked outputs of these scans, and what follows from them slice by slice without growing."""
    streams: dict[Wire, Stream] = {}
    for node in latest:
        known = [streams[wire].node for wire in node.inputs if wire in streams]
        if node in scans:
            streams |= _stacked(node)
        elif known and (scan := max(known, key=lambda each: each.position)).scope is node.scope:
            own = {wire: streams[wire].dim for wire in node.inputs if wire in streams and streams[wire].node is scan}
            is_ready = all(wire in own or _latest(wire, node, latest) < scan.position for wire in node.inputs)
            if is_ready and None not in own.values() and _may_follow(node, own):
                with contextlib.suppress(Entangled):
                    streams[node.outputs[0]] = Stream(scan, _followed_dim(node, own, context))
    return streams


def _may_follow(node: Operation, streams: Collection[Wire]) -> bool:
    """XLA multiplies matrices faster once all steps are done."""
    is_small = len(node.outputs) == 1 and node.outputs[0].size <= max(wire.size for wire in streams)
    return is_small and can_index(node) and not is_product(node) and node.name != "custom_vjp_call"


def _followed_dim(node: Operation, dims: Mapping[Wire, int | None], context: Context) -> int | None:
    """The dimension of the result that goes with the steps. None if it is a sum of them, an extreme, or one of them."""
    (wire,), source = node.outputs, node.inputs[0]
    if list(dims) == [source] and jnp.issubdtype(wire.dtype, jnp.floating):
        if node.name in _SUMMARIES and tuple(node.params["axes"]) == (dims[source],):
            return None
        if node.name in ("slice", "dynamic_slice") and wire.shape[dims[source] or 0] == 1:
            return None
    index = tuple(new_axis((wire, dim), size, may_split=False) for dim, size in enumerate(wire.shape))
    loads = [(load.args, load.params[0]) for load in loads_in([context.elements(wire, index, stored)])]
    steps = {(at[dim], own.shape[dim]) for at, own in loads if (dim := dims.get(own)) is not None}
    found = [dim for dim, pair in enumerate(zip(index, wire.shape)) if steps == {pair}]
    if not found:
        raise Entangled
    return found[0]


class Scan(Fused):
    """Of the streams that follow from `node`, it makes those that are `needed`."""

    kind = "a scan"

    def __init__(
        self, node: Operation, context: Context, streams: Mapping[Wire, Stream], needed: Sequence[Wire]
    ) -> None:
        self.node, self._walked = node, new_axis(node, length_of(node), may_split=False)
        self._own, self._streams = _stacked(node), streams
        self._constants, self._carries = scan_arity(node.params) if node.name == "scan" else (0, 0)
        summaries, self._stacked = ([w for w in needed if (streams[w].dim is None) == kind] for kind in (True, False))
        self.outputs = [*node.outputs[: self._carries], *summaries, *self._stacked]
        if len({meshless.varying_axes([wire.aval]) for wire in self.outputs}) > 1:
            raise Stays("its results vary along different axes of the mesh")

        self._read = Prologue(context, self._walked, takes_products=False, following=set(streams) - set(self._own))
        dims = [None] * (self._constants + self._carries) + [node.params.get("axis", 0)] * len(node.inputs)
        self._inputs = list(map(self._slice, node.inputs, dims))
        self._slices = [self._slice(wire, streams[wire].dim) for wire in self._stacked]
        self._summands = {w: with_new_axes((node, w), w.shape, functools.partial(self._summand, w)) for w in summaries}
        self.computed = {wire: None for wire in (*self._read.computed, *self._own) if wire not in needed}
        states = sum(wire.size for wire in node.outputs[: self._carries]) * length_of(node)
        self.size = max(states, *(wire.size for wire in (*node.inputs, *node.outputs)))
        self.visits, self.frame = self._read.visits, [self._walked]

    def _slice(self, wire: Wire, dim: int | None) -> tuple[Term, Position]:
        """What one step has of an array: all of it, if there is no `dim`."""
        if dim is None:
            return with_new_axes((self.node, wire), wire.shape, lambda index: (stored(wire, index), index))
        at = lambda index: (self._read(wire, interleaved(index, [dim], [self._walked])), index)
        return with_new_axes((self.node, wire), without(wire.shape, [dim]), at)

    def _summand(self, wire: Wire, index: Position) -> tuple[Term, Position]:
        """What one step adds to a stream that has no `dim`."""
        assert wire.node is not None
        source = wire.node.inputs[0]
        dim = [self._streams[source].dim or 0]
        if wire.node.name in _SUMMARIES:
            return self._read(source, interleaved(index, dim, [self._walked])), index
        place = element(wire, index, lambda own, at: stored(own, at) if own is source else self._read(own, at)).args
        own = self._read(source, interleaved(without(place, dim), dim, [self._walked]))
        return select(make("eq", self._walked, place[dim[0]]), own, 0), index

    @property
    def terms(self) -> Sequence[Term]:
        return [term for term, _ in (*self._inputs, *self._slices, *self._summands.values())]

    @functools.cached_property
    def inputs(self) -> Sequence[Wire]:
        return [wire for wire in super().inputs if wire not in self._own]

    def traced(self) -> Call:
        reads = Reads((), self._walked, self.terms, list(self._own))
        first, second = self._constants, self._constants + self._carries
        dims = tuple((self._streams[wire].dim,) for wire in self._stacked)
        loop = reads.loop.replace(reverse=self.node.params["reverse"], stacked_dims=dims)
        kinds = [_SUMMARIES.get(wire.node.name, reducers.sum) for wire in self._summands if wire.node]
        members = [reducer.on(operator.itemgetter(n)) for n, reducer in enumerate(kinds)]
        summing = TracedReducer(members, [Type(w.shape, w.dtype) for w in self._summands]) if members else None
        count = len(summing.types) if summing else 0

        if self.node.name == "scan":
            body = meshless.stripped(self.node.params["jaxpr"])
            start = lambda views: [reads.evaluator(views).shaped(*pair) for pair in self._inputs[first:second]]

            def advance(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
                results = meshless.evaluate(body.jaxpr, body.consts, *given[:first], *state, *given[first:])
                return results[: len(state)], results[len(state) :]
        else:
            ((term, index),) = self._inputs
            running = TracedReducer(RUNNING[self.node.name], Type([points_of(i.axes) for i in index], term.dtype))
            start = lambda views: running.identity()
            if not summing:  # A piece of the axis cannot sum up results that it does not yet know.
                loop = loop.replace(identity=start, combine=lambda views, a, b: running.combine(a, b))

            def advance(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
                state = running.update(state, given[0], None)
                return state, [running.finish(state).astype(term.dtype)]

        def step(views: Views, state: Arrays) -> list[jax.Array]:
            def made(load: Term, evaluate: Evaluator) -> Labelled:
                wire = load.params[0]
                return evaluate.loaded(
                    slices[list(self._own).index(wire)], without(load.args, [self._own[wire].dim or 0])
                )

            evaluate = reads.evaluator(views, made)
            arrays = lambda pairs: [evaluate.shaped(*pair) for pair in pairs]
            own, slices = advance(state[count:], arrays([*self._inputs[:first], *self._inputs[second:]]))
            sums = summing.update(state[:count], arrays(self._summands.values()), None) if summing else []
            return [*sums, *own, *arrays(self._slices)]

        def leave(views: Views, state: Arrays) -> list[jax.Array]:
            sums = zip(summing.finish(state[:count]) if summing else (), self._summands)
            return [*state[count : count + self._carries], *(total.astype(wire.dtype) for total, wire in sums)]

        enter = lambda views: [*(summing.identity() if summing else ()), *start(views)]
        return reads.finished(loop.replace(enter=enter, step=step, leave=leave))
