"""Decides which nodes become loops, by going backward from the results and noting which arrays are needed whole.

A loop may have computed an array that something earlier in the program turns out to need. And a loop may be turned
down, after which XLA needs its inputs. So the walk is repeated until nothing changes, which takes a few rounds.
"""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Sequence

from jaxfold._fuse.costs import objection, scan_objection
from jaxfold._fuse.folds import Fold
from jaxfold._fuse.hazards import hazard, recomputed_lengths
from jaxfold._fuse.order import Order, Step
from jaxfold._fuse.part import Fused, Stays
from jaxfold._fuse.peaks import peak_test
from jaxfold._fuse.program import PlainProgram, is_checkpoint, is_control, nodes_in, own_inputs, scopes_around
from jaxfold._fuse.prologue import Context
from jaxfold._fuse.scans import Scan, Stream, is_scan, latest_scans, streams_in
from jaxfold._fuse.scatters import COMBINERS, Scatter
from jaxfold._fuse.sinks import main_input, sink_of
from jaxfold._fuse.traits import Traits, is_sum
from jaxfold._jaxpr.equations import CUSTOM_RULES
from jaxfold._loop import meshless
from jaxfold._terms.graph import Callers, Operation, Scope, Wire
from jaxfold._terms.indexing import can_index, summed_shape
from jaxfold._types import Implementation

_COORDINATES = 32  # A large array of sums that are no longer is left to XLA, which takes them on the way.


class Fusion:
    """The parts of a program that are fused, and why the others are not."""

    def __init__(self, program: PlainProgram, implementation: Implementation) -> None:
        self.program, self.is_eager = program, implementation == "kernel"
        self.context, self._is_peak = Context(Traits(program.root)), peak_test(program)
        self.declined: dict[Operation, str] = {}
        self.needs: dict[Wire, Operation | None] = {}  # The first reader that needs each. None is the caller.
        self.steps: list[Step] = []
        self._made: dict[Operation, Fused] = {}
        self._join = functools.cache(lambda *folds: Fold([fold.sinks[0] for fold in folds]))  # To trace each once.
        self._takes_all = False

        scans = [node for node in nodes_in(program.root) if is_scan(node)]
        if any(map(is_control, scans)):
            self._settle([])
            # Loops over large arrays are what needs the cores and saves the memory. The scan around them stays.
            large = (part for part in self.parts if any(self.context.traits[w].is_large for w in part.computed))
            outer = {scope.owner for part in large for scope in scopes_around(part.node.scope)}
            scans = [node for node in scans if node not in outer]
        self._settle(scans)
        if self.is_eager and not self.parts:
            self._takes_all = True
            self._settle(scans)

    @property
    def parts(self) -> list[Fused]:
        return [step for step in self.steps if isinstance(step, Fused)]

    @property
    def opened_in_vain(self) -> set[Callers]:
        """The calls of JAX's own rules of which nothing is fused."""
        nodes = (node for part in self.parts for node in (*part.nodes, *(wire.node for wire in part.computed)))
        touched = {node.callers[:depth] for node in nodes if node for depth in range(len(node.callers) + 1)}
        return set(self.program.opened) - touched

    def _settle(self, scans: Sequence[Operation]) -> None:
        self.context.stored.clear()
        self._made.clear()
        while True:
            self._scans = {node for node in scans if node not in self.declined}
            self._latest = latest_scans(self.program.root, self._scans)
            self._streams = streams_in(self._scans, self._latest, self.context)
            self._walk()
            is_stale = any(w in self.needs and w not in self._streams for part in self.parts for w in part.computed)
            if not is_stale and self._scans.isdisjoint(self.declined) and not self._decline():
                return

    def _walk(self) -> None:
        self.needs, self.steps = {}, []
        self._following = defaultdict[Operation, dict[Wire, Stream]](dict)
        for wire, stream in self._streams.items():
            self._following[stream.node][wire] = stream
        self._need(self.program.root.outputs, None)
        self._backward(self.program.root)

    def _need(self, wires: Sequence[Wire], reader: Operation | None) -> None:
        for wire in wires:
            self.needs.setdefault(wire, reader)
            self.context.stored[wire] = None

    def _backward(self, scope: Scope) -> None:
        for node in sorted(scope.nodes, key=self._latest.__getitem__)[::-1]:
            outputs = [*node.outputs, *self._following.get(node, ())]
            if is_checkpoint(node):
                self.steps.append(node)
                self._backward(node.bodies[0])
            elif node.outputs and node.outputs[0] in self._streams and node not in self._scans:
                continue
            elif node.eqn.effects or any(wire in self.needs for wire in outputs):
                self._visit(node)

    def _visit(self, node: Operation) -> None:
        if part := self._fused(node):
            self.steps.append(part)
            self._need(part.inputs, node)
            return
        if is_control(node):
            count = len(self.steps)
            for body in node.bodies:
                self._need(body.outputs, node)
                self._backward(body)
            if any(isinstance(step, Fused) for step in self.steps[count:]):
                self.steps.append(node)
                self._need(own_inputs(node), node)
                return
            del self.steps[count:]
        self.steps.append(node)
        self._need(node.inputs, node)

    def _fused(self, node: Operation) -> Fused | None:
        if node in self.declined:
            return None
        try:
            if node in self._scans:
                streams = self._following[node]
                return Scan(node, self.context, streams, [wire for wire in streams if wire in self.needs])
            if not self._is_sink(node):
                return None
            if node not in self._made or any(wire in self.context.stored for wire in self._made[node].computed):
                is_scatter = node.name in COMBINERS
                self._made[node] = (
                    Scatter(node, self.context) if is_scatter else Fold([sink_of(node, self.context, self._is_peak)])
                )
        except Stays as reason:
            self.declined[node] = str(reason)
        else:
            return self._made[node] if self._is_worth_trying(self._made[node]) else None
        return None

    def _is_sink(self, node: Operation) -> bool:
        is_pick = node.name in ("slice", "dynamic_slice", "gather")
        if not all(wire.size for wire in (*node.inputs, *node.outputs)):
            return False
        if node.name not in (*COMBINERS, "top_k") and not (can_index(node) and (is_sum(node) or is_pick)):
            return False
        if node.name in COMBINERS:
            return True
        source, result = node.inputs[main_input(node, self.context)], node.outputs[0]
        trait = self.context.traits[source]
        if source in self.context.stored or source in self._streams:
            return False
        if is_pick:
            return trait.is_large and trait.is_removable and 2 * result.size <= source.size
        if is_sum(node) and self.context.traits[result].is_large and math.prod(summed_shape(node)) <= _COORDINATES:
            return self._takes_all
        return self._takes_all or (trait.is_removable and (self.is_eager or result.size < source.size))

    def _is_worth_trying(self, part: Fused) -> bool:
        if self._takes_all:
            return bool(part.computed)
        makers = [wire.node for wire in part.computed if wire.node]
        if isinstance(part, Scatter):
            return any(node.name == "gather" or self.context.traits[node.outputs[0]].is_large for node in makers)
        # What is computed from a stored array of its own size, XLA need not store either.
        sizes, traits = [wire.size for wire in part.computed], self.context.traits
        is_grown = max(sizes, default=0) > max((wire.size for wire in part.inputs), default=0)
        is_normalised = any(traits[wire].is_normalised and wire.size > part.outputs[0].size for wire in part.computed)
        return is_grown or is_normalised or any(map(is_sum, makers))

    def _objection(self, parts: Sequence[Fused]) -> str | None:
        """Tracing a loop and lowering it take time, so the cost rule comes first wherever it needs neither."""
        obstacles = filter(None, (part.obstacle for part in parts))
        if self.is_eager:
            return next(obstacles, None)
        return objection(parts) or next(obstacles, None) or next(filter(None, map(scan_objection, parts)), None)

    def _decline(self) -> bool:
        """Joins the sinks over the same rows, and turns down what is not worth it. Tells whether there was any."""
        self.steps, count = _joined(self.steps, self._join), len(self.declined)
        for parts in _clusters(self.parts, self.context.traits):
            lengths = recomputed_lengths(parts)
            for part in parts:
                part.recomputed = lengths
            if reason := hazard(parts, self.is_eager) or self._objection(parts):
                self.declined |= dict.fromkeys((node for part in parts for node in part.nodes), reason)
        return len(self.declined) > count


def _joined(steps: Sequence[Step], join: Callable[..., Fold]) -> list[Step]:
    """Folds with as many loops before them cannot depend on each other, so those over the same rows become one."""
    depths, groups = Order(steps).depths(), defaultdict(list)
    for step in reversed(steps):
        if isinstance(step, Fold):
            varying = meshless.varying_axes([step.outputs[0].aval])
            groups[step.node.scope, depths[step], step.sinks[0].key, varying].append(step)
    folds = [own[0] if len(own) == 1 else join(*own) for own in groups.values()]
    return [*(step for step in steps if not isinstance(step, Fold)), *folds]


def _clusters(parts: Sequence[Fused], traits: Traits) -> list[list[Fused]]:
    """An array is removed only if all its readers compute it, so those are taken or left together."""
    leaders = {part: part for part in parts}

    def leader(part: Fused) -> Fused:
        while leaders[part] is not part:
            leaders[part] = part = leaders[leaders[part]]
        return part

    first: dict[Wire, Fused] = {}
    for part in parts:
        # Layers that share only a mask have nothing to do with each other.
        for wire in (
            w
            for w in part.computed
            if traits[w].has_data or w.size >= part.size or (w.node and w.node.name in CUSTOM_RULES)
        ):
            leaders[leader(part)] = leader(first.setdefault(wire, part))
    clusters = defaultdict(list)
    for part in parts:
        clusters[leader(part)].append(part)
    return list(clusters.values())
