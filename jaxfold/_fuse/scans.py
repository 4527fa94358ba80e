"""`lax.scan` and `cumsum` with its kin, as loops that also do the work before and after each step."""

import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import NamedTuple

import jax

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
from jaxfold._terms.graph import Node, Scope, Wire
from jaxfold._terms.indexing import Position, can_index, interleaved, over_axes, stored, without
from jaxfold._terms.term import Term, new_axis, points_of
from jaxfold._types import Arrays

RUNNING = {f"cum{name}": getattr(reducers, name) for name in ("sum", "prod", "max", "min", "logsumexp")}


class Stream(NamedTuple):
    """An array whose slices along `dim` are made one by one, by the steps of `node`."""

    node: Node
    dim: int


def length_of(node: Node) -> int:
    return node.params["length"] if node.name == "scan" else node.inputs[0].shape[node.params["axis"]]


def is_scan(node: Node) -> bool:
    is_kind = (node.name == "scan" and is_control(node)) or node.name in RUNNING
    return is_kind and all(wire.size for wire in (*node.inputs, *node.outputs)) and length_of(node) > 1


def _stacked(node: Node) -> dict[Wire, Stream]:
    if node.name == "scan":
        return dict.fromkeys(node.outputs[scan_arity(node.params)[1] :], Stream(node, 0))
    return {node.outputs[0]: Stream(node, node.params["axis"])}


def latest_scans(root: Scope, scans: Collection[Node]) -> dict[Node, int]:
    """For each node, a position after which lies no scan that it depends on. Sorting by it keeps inputs first."""
    latest: dict[Node, int] = {}
    for node in nodes_in(root):
        is_barrier = node in scans or node.eqn.effects or is_control(node)
        latest[node] = node.position if is_barrier else max((_latest(w, node, latest) for w in node.inputs), default=0)
    return latest


def _latest(wire: Wire, reader: Node, latest: Mapping[Node, int]) -> int:
    return 0 if wire.node is None else latest[wire.node] if wire.node.scope is reader.scope else wire.node.position


def streams_in(scans: Collection[Node], latest: Mapping[Node, int], context: Context) -> dict[Wire, Stream]:
    """The stacked outputs of these scans, and what follows from them slice by slice without growing."""
    streams: dict[Wire, Stream] = {}
    for node in latest:
        known = [streams[wire].node for wire in node.inputs if wire in streams]
        if node in scans:
            streams |= _stacked(node)
        elif known and (scan := max(known, key=lambda each: each.position)).scope is node.scope:
            own = {wire: streams[wire].dim for wire in node.inputs if wire in streams and streams[wire].node is scan}
            is_ready = all(wire in own or _latest(wire, node, latest) < scan.position for wire in node.inputs)
            if (
                is_ready
                and _may_follow(node, own)
                and (dim := _followed_dim(node.outputs[0], own, context)) is not None
            ):
                streams[node.outputs[0]] = Stream(scan, dim)
    return streams


def _may_follow(node: Node, streams: Collection[Wire]) -> bool:
    """XLA multiplies matrices faster once all steps are done."""
    is_small = len(node.outputs) == 1 and node.outputs[0].size <= max(wire.size for wire in streams)
    return is_small and can_index(node) and not is_product(node) and node.name != "custom_vjp_call"


def _followed_dim(wire: Wire, dims: dict[Wire, int], context: Context) -> int | None:
    index = tuple(new_axis((wire, dim), size, may_split=False) for dim, size in enumerate(wire.shape))
    try:
        loads = loads_in([context.elements(wire, index, stored)])
    except Entangled:
        return None
    steps = {
        (load.args[dims[load.params[0]]], load.params[0].shape[dims[load.params[0]]])
        for load in loads
        if load.params[0] in dims
    }
    step, length = steps.pop() if len(steps) == 1 else (None, 0)
    return index.index(step) if step in index and wire.shape[index.index(step)] == length else None


class Scan(Fused):
    """Of its streams it stacks those that are `needed`."""

    kind = "a scan"

    def __init__(self, node: Node, context: Context, streams: Sequence[Wire], needed: dict[Wire, int]) -> None:
        self.node, self._walked = node, new_axis(node, length_of(node), may_split=False)
        self._own, self._followers, self._dims = _stacked(node), set(streams), list(needed.values())
        constants, carries = scan_arity(node.params) if node.name == "scan" else (0, 0)
        self._constants, self._carries = constants, carries
        self.outputs = [*node.outputs[:carries], *needed]
        if len({meshless.varying_axes([wire.aval]) for wire in self.outputs}) > 1:
            raise Stays("its results vary along different axes of the mesh")
        read = Prologue(context, self._walked, takes_products=False, following=self._followers - set(self._own))

        def sliced(wire: Wire, dim: int | None) -> tuple[Term, Position]:
            dims = [] if dim is None else [dim]
            at = lambda index: (
                read(wire, interleaved(index, dims, [self._walked] * len(dims))) if dims else stored(wire, index)
            )
            return over_axes((node, wire), without(wire.shape, dims), lambda index: (at(index), index))

        walked = node.params.get("axis", 0)
        self._inputs = [
            sliced(wire, walked if n >= constants + carries else None) for n, wire in enumerate(node.inputs)
        ]
        self._stacked = [sliced(wire, dim) for wire, dim in needed.items()]
        self.computed = {wire: None for wire in (*read.computed, *self._own) if wire not in needed}
        states = sum(wire.size for wire in node.outputs[:carries]) * length_of(node)
        self.size = max(states, *(wire.size for wire in (*node.inputs, *node.outputs)))
        self.visits, self.frame = read.visits, [self._walked]

    @property
    def terms(self) -> Sequence[Term]:
        return [term for term, _ in (*self._inputs, *self._stacked)]

    @functools.cached_property
    def inputs(self) -> Sequence[Wire]:
        return [wire for wire in super().inputs if wire not in self._own]

    def traced(self) -> Call:
        node, reads = self.node, Reads((), self._walked, self.terms, list(self._own))
        first, second = self._constants, self._constants + self._carries

        def stepping(views: Views, advance: Callable[[Arrays], tuple[Arrays, Arrays]]) -> list[jax.Array]:
            """`advance` takes the node's inputs at this step, but for the carry, and gives a state and its slices."""
            ys: dict[Wire, jax.Array] = {}

            def own(load: Term, evaluate: Evaluator) -> Labelled:
                return evaluate.loaded(ys[load.params[0]], without(load.args, [self._own[load.params[0]].dim]))

            evaluate = reads.evaluator(views, own)
            state, slices = advance(
                [evaluate.shaped(*pair) for pair in (*self._inputs[:first], *self._inputs[second:])]
            )
            ys |= zip(self._own, slices)
            return [*state, *(evaluate.shaped(*pair) for pair in self._stacked)]

        loop = reads.loop.replace(reverse=node.params["reverse"], stacked_dims=tuple((dim,) for dim in self._dims))
        if node.name == "scan":
            body = meshless.stripped(node.params["jaxpr"])

            def call(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
                results = meshless.evaluate(body.jaxpr, body.consts, *given[:first], *state, *given[first:])
                return results[: len(state)], results[len(state) :]

            enter = lambda views: [reads.evaluator(views).shaped(*pair) for pair in self._inputs[first:second]]
            step = lambda views, state: stepping(views, functools.partial(call, state))
            return reads.finished(loop.replace(enter=enter, step=step))

        ((element, index),) = self._inputs
        reducer = TracedReducer(RUNNING[node.name], Type([points_of(i.axes) for i in index], element.dtype))

        def accumulate(state: Arrays, given: Arrays) -> tuple[Arrays, Arrays]:
            state = reducer.update(state, given[0], None)
            return state, [reducer.finish(state).astype(element.dtype)]

        loop = loop.replace(
            enter=lambda views: reducer.identity(),
            identity=lambda views: reducer.identity(),
            combine=lambda views, first, second: reducer.combine(first, second),
            step=lambda views, state: stepping(views, functools.partial(accumulate, state)),
            leave=lambda views, state: [],
        )
        return reads.finished(loop)
