"""Whether any derivative needs to flow through a maximum. In `exp(x - m) / sum(exp(x - m))` none does."""

import functools
from collections import defaultdict
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np

from jaxfold._fuse.program import PlainProgram, is_checkpoint, is_control, nodes_in, own_inputs
from jaxfold._jaxpr.equations import CUSTOM_RULES
from jaxfold._loop.slicing import Entangled
from jaxfold._terms.factoring import STILL, Basis, Expansion
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.indexing import Position, can_index, element, stored, with_new_axes
from jaxfold._terms.term import Term, constant, subterms

_FURTHEST = 64  # Operations that are followed before giving up.


def peak_test(program: PlainProgram) -> Callable[[Operation], bool]:
    """Tells whether a node is a maximum or minimum of floats whose every move cancels out further on."""
    readers, escapes = defaultdict[Wire, list[Operation]](list), set(program.root.outputs)
    for node in nodes_in(program.root):
        for wire in own_inputs(node) if is_control(node) else node.inputs:
            readers[wire].append(node)
        if is_control(node) and not is_checkpoint(node):
            escapes.update(wire for body in node.bodies for wire in body.outputs)

    @functools.cache
    def is_peak(node: Operation) -> bool:
        peak = node.outputs[0]
        if node.name not in ("reduce_max", "reduce_min") or not jnp.issubdtype(peak.dtype, jnp.floating):
            return False
        moving, pending = {peak}, {reader.position: reader for reader in readers[peak]}
        while pending and len(moving) < _FURTHEST and escapes.isdisjoint(moving):
            reader = pending.pop(min(pending))
            if not can_index(reader):
                return False
            for wire in reader.outputs:
                if not _stands_still(wire, peak, moving):
                    moving.add(wire)
                    pending |= {later.position: later for later in readers[wire]}
        return not pending and escapes.isdisjoint(moving)

    return is_peak


def _stands_still(wire: Wire, peak: Wire, moving: set[Wire]) -> bool:
    @functools.cache
    def at(own: Wire, index: Position) -> Term:
        is_view = own.node and own.node.name in ("broadcast_in_dim", "convert_element_type") and can_index(own.node)
        if own is peak or not (own in moving or own is wire or is_view):
            return stored(own, index)
        if own.node and own.node.name in CUSTOM_RULES:
            raise Entangled
        return element(own, index, at)

    try:
        term = with_new_axes(wire, wire.shape, lambda index: at(wire, index))
    except Entangled:
        return False
    dtype = np.dtype(np.float64 if peak.dtype == np.float64 else np.float32)
    loads = (load for load in subterms([term]) if load.op == "load" and load.params[0] is peak)
    given = {load: {STILL: load, Basis((load,)): constant(1, dtype)} for load in loads}
    return Expansion(dtype, given, positive=_is_positive).stands_still(term)


def _is_positive(term: Term) -> bool:
    """Or zero."""
    if term.op in ("reduce", "select_n", "add", "mul", "convert"):
        return all(arg.dtype == bool or _is_positive(arg) for arg in term.args[term.op == "select_n" :])
    return term.op in ("exp", "exp2", "abs") or bool(term.value is not None and term.value >= 0)
