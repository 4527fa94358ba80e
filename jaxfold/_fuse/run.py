"""Binds the steps of a fused program."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import cast

import jax
from jax.extend import source_info_util

from jaxfold._fuse.order import Order, Step, node_of
from jaxfold._fuse.part import Fused
from jaxfold._fuse.plan import Fusion
from jaxfold._fuse.program import control, is_checkpoint, own_inputs
from jaxfold._jaxpr.equations import rebind
from jaxfold._terms.graph import Operation, Scope, Wire
from jaxfold._types import Arrays, Implementation


class Binder:
    def __init__(self, fusion: Fusion, implementation: Implementation, name: str) -> None:
        self._root, self._implementation, self._name = fusion.program.root, implementation, name
        self._order, self._arrays = Order(fusion.steps), dict[Wire, jax.Array]()
        self._order.read(self._root.outputs, self._root)

    def __call__(self, arrays: Arrays) -> list[jax.Array]:
        return self._body(self._root, *arrays)

    def _array(self, wire: Wire) -> jax.Array:
        return self._arrays[wire] if wire.constant is None else cast(jax.Array, wire.constant)

    def _outputs(self, scope: Scope) -> Sequence[Wire]:
        return list(self._order.exports[scope]) if scope.owner and is_checkpoint(scope.owner) else scope.outputs

    def _body(self, scope: Scope, *inputs: jax.Array) -> list[jax.Array]:
        self._arrays |= zip(scope.inputs, inputs, strict=True)
        for step in self._order.of(scope):
            with _as_traced(node_of(step)):
                self._take(step)
        return list(map(self._array, self._outputs(scope)))

    def _take(self, step: Step) -> None:
        outputs: Sequence[Wire] = step.outputs
        if isinstance(step, Fused):
            results = step(self._array, self._implementation, self._name)
        elif step in self._order.rebuilt:
            bodies = [functools.partial(self._body, body) for body in step.bodies]
            results = control(step, bodies, list(map(self._array, own_inputs(step))))
            outputs = self._outputs(step.bodies[0]) if is_checkpoint(step) else outputs
        elif is_checkpoint(step):
            return
        else:
            results = rebind(step.eqn, list(map(self._array, step.inputs)))
        self._arrays |= zip(outputs, results, strict=True)


@contextlib.contextmanager
def _as_traced(node: Operation) -> Iterator[None]:
    """The user's line, named scopes and settings."""
    names = source_info_util.current_name_stack()
    around = next((n for n, eqn in enumerate(node.callers) if node.scope.owner and eqn is node.scope.owner.eqn), -1)
    for eqn in (*node.callers[around + 1 :], node.eqn):
        names += eqn.source_info.name_stack
    with source_info_util.user_context(node.located.source_info.traceback, name_stack=names), node.eqn.ctx.manager:
        yield
