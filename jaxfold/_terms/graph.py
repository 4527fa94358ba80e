"""A jaxpr as a graph with its `jit` calls opened, in which each array knows what makes it."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import os
import sysconfig
from collections.abc import Sequence
from pathlib import Path
from typing import cast

import jax
import numpy as np
from jax.core import AbstractValue, ShapedArray
from jax.extend import source_info_util
from jax.extend.core import ClosedJaxpr, Jaxpr, JaxprEqn

from jaxfold._compat import has_compute_type
from jaxfold._jaxpr.equations import callee_of
from jaxfold._jaxpr.interpreter import interpret
from jaxfold._loop.decompositions.randomness import of_random
from jaxfold._loop.dims import is_symbolic
from jaxfold._types import DType, Params, Shape, Tree

Callers = tuple[JaxprEqn, ...]  # The calls around an equation, outermost first.


@dataclasses.dataclass(eq=False)
class Wire:
    """An array of the program: a result of `node`, a constant, or else an input."""

    kind: AbstractValue
    node: Operation | None = None
    constant: object = None

    @property
    def aval(self) -> ShapedArray:
        return cast(ShapedArray, self.kind)

    @property
    def shape(self) -> Shape:
        return self.aval.shape

    @property
    def dtype(self) -> DType:
        return self.aval.dtype

    @property
    def size(self) -> int:
        """0 for what has no elements to index: a token, a ref, or an array of symbolic shape."""
        return math.prod(self.shape) if isinstance(self.kind, ShapedArray) and not self.is_symbolic else 0

    @property
    def is_symbolic(self) -> bool:
        return any(map(is_symbolic, getattr(self.kind, "shape", ())))

    @property
    def nbytes(self) -> int:
        return self.size and self.size * self.dtype.itemsize

    @property
    def known(self) -> np.ndarray | None:
        """Its elements, if they are part of the program's text. A `jax.Array` is data, which another call changes."""
        return None if self.constant is None or isinstance(self.constant, jax.Array) else np.asarray(self.constant)


@dataclasses.dataclass(eq=False)
class Scope:
    """The whole program, or a body of the node `owner`."""

    owner: Operation | None = None
    nodes: list[Operation] = dataclasses.field(default_factory=list)
    inputs: list[Wire] = dataclasses.field(default_factory=list)
    outputs: list[Wire] = dataclasses.field(default_factory=list)


@dataclasses.dataclass(eq=False)
class Operation:
    eqn: JaxprEqn
    inputs: Sequence[Wire]
    scope: Scope
    position: int  # In the order of the program.
    callers: Callers
    spelled: Sequence[Wire]  # For a draw: its results again, as hashes of each element's number.
    outputs: Sequence[Wire] = ()
    bodies: list[Scope] = dataclasses.field(default_factory=list)

    @property
    def name(self) -> str:
        return self.eqn.primitive.name

    @property
    def params(self) -> Params:
        return self.eqn.params

    @property
    def located(self) -> JaxprEqn:
        """The innermost equation that has a line of the user's. What a library's `jit` holds has none."""
        around = (self.eqn, *reversed(self.callers))
        return next((eqn for eqn in around if source_info_util.summarize(eqn.source_info)), self.eqn)

    @property
    def line(self) -> str:
        """Where it was traced. If that is in an installed library, the user's call of that comes first."""
        own = source_info_util.summarize(self.located.source_info)
        if not _is_installed(own):
            return own
        tracebacks: list[Tree] = [eqn.source_info.traceback for eqn in (self.eqn, *reversed(self.callers))]
        frames = (frame for traceback in tracebacks if traceback for frame in traceback.frames)
        user = next((frame for frame in frames if not _is_installed(frame.file_name)), None)
        return f"{user.file_name}:{user.line_num} ({user.function_name}), in {Path(own).name}" if user else own


def _is_installed(place: str) -> bool:
    homes = (sysconfig.get_path("stdlib"), str(Path(__file__).parents[1]) + os.sep)
    return place.startswith(homes) or not {"site-packages", "dist-packages"}.isdisjoint(Path(place).parts)


class Graph:
    def __init__(self) -> None:
        self.count = 0

    def trace(self, closed: ClosedJaxpr, inputs: Sequence[Wire], scope: Scope, callers: Callers = ()) -> list[Wire]:
        """Appends the equations to `scope`, and gives their results."""
        constants = [Wire(var.aval, constant=value) for var, value in zip(closed.jaxpr.constvars, closed.consts)]
        return self.trace_open(closed.jaxpr, constants, inputs, scope, callers)

    def trace_open(
        self, jaxpr: Jaxpr, constants: Sequence[Wire], inputs: Sequence[Wire], scope: Scope, callers: Callers = ()
    ) -> list[Wire]:
        apply = lambda eqn, given: self.apply(eqn, given, scope, callers)
        return interpret(jaxpr, constants, inputs, apply, lambda atom: Wire(atom.aval, constant=atom.val))

    def apply(self, eqn: JaxprEqn, inputs: list[Wire], scope: Scope, callers: Callers) -> Sequence[Wire]:
        if _is_plain_call(eqn):
            return self.trace(callee_of(eqn), inputs, scope, (*callers, eqn))
        spelled: Sequence[Wire] = ()
        if eqn.primitive.name in ("random_bits", "iota_2x32_shape") and (simpler := of_random(eqn, primal=False)):
            # On a mesh, JAX may be unable to type these operations. The draw then stays whole.
            with contextlib.suppress(Exception), eqn.ctx.manager:
                closed = jax.make_jaxpr(simpler)(*(wire.aval for wire in inputs))
                spelled = self.trace(closed, inputs, scope, (*callers, eqn))
        self.count += 1
        node = Operation(eqn, inputs, scope, self.count, callers, spelled)
        node.outputs = [Wire(var.aval, node) for var in eqn.outvars]
        scope.nodes.append(node)
        return node.outputs


def _is_plain_call(eqn: JaxprEqn) -> bool:
    """Whether it is a call that says nothing about where or how its work is done."""
    if eqn.primitive.name != "jit":
        return eqn.primitive.name in ("closed_call", "core_call")
    shardings = (*eqn.params["in_shardings"], *eqn.params["out_shardings"])
    layouts = (*eqn.params["in_layouts"], *eqn.params["out_layouts"])
    is_free = all(type(each).__name__ == "UnspecifiedValue" for each in shardings) and not any(layouts)
    return is_free and not eqn.params["compiler_options_kvs"] and not has_compute_type(eqn)
