"""An order in which the steps of a fused program can run, in each of its scopes."""

import graphlib
import itertools
from collections import defaultdict
from collections.abc import Sequence

from jaxfold._fuse.part import Fused
from jaxfold._fuse.program import is_checkpoint, own_inputs, scopes_around
from jaxfold._terms.graph import Operation, Scope, Wire

Step = Operation | Fused


def node_of(step: Step) -> Operation:
    return step.node if isinstance(step, Fused) else step


class Order:
    def __init__(self, steps: Sequence[Step]) -> None:
        steps = sorted(steps, key=lambda step: node_of(step).position)
        # The control flow that gets new bodies. All other nodes run as they are.
        self.rebuilt = {scope.owner for step in steps for scope in scopes_around(node_of(step).scope)}
        self.exports = defaultdict[Scope, dict[Wire, None]](dict)  # What each checkpoint must return.
        self._makers = {wire: step for step in steps for wire in step.outputs}
        self._before: dict[Scope, dict[Step, dict[Step, None]]] = defaultdict(dict)
        for step in steps:
            self._before[node_of(step).scope][step] = {}
        for step in steps:
            if isinstance(step, Fused) or step not in self.rebuilt:
                self.read(step.inputs, node_of(step).scope, step)
            elif not is_checkpoint(step):
                self.read(own_inputs(step), step.scope, step)
                for body in step.bodies:
                    self.read(body.outputs, body)
        for before in self._before.values():
            for first, second in itertools.pairwise(step for step in before if node_of(step).eqn.effects):
                before[second][first] = None

    def read(self, wires: Sequence[Wire], scope: Scope, reader: Step | None = None) -> None:
        """Notes that a step of the scope, or else its end, needs these. They may be made in any scope around it."""
        own = scopes_around(scope)
        for wire in (wire for wire in wires if wire in self._makers):
            maker = self._makers[wire]
            theirs = scopes_around(node_of(maker).scope)
            common = sum(a is b for a, b in zip(own, theirs))
            for checkpoint in theirs[common:]:
                self.exports[checkpoint][wire] = None
            # In the innermost scope that holds both, each is stood for by the control flow around it.
            first = theirs[common].owner if common < len(theirs) else maker
            second = own[common].owner if common < len(own) else reader
            if first and second:
                self._before[own[common - 1]][second][first] = None

    def of(self, scope: Scope) -> list[Step]:
        return list(graphlib.TopologicalSorter(self._before[scope]).static_order())

    def depths(self) -> dict[Step, int]:
        """The most loops of its scope that each step waits for, one after the other."""
        depths: dict[Step, int] = {}
        for scope, before in self._before.items():
            for step in self.of(scope):
                depths[step] = max((depths[each] + isinstance(each, Fused) for each in before[step]), default=0)
        return depths
