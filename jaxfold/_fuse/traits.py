"""What is worth knowing of each array before any loop is made: above all, whether it is larger than its sources."""

import dataclasses
import math

import jax.numpy as jnp

from jaxfold._fuse.program import nodes_in
from jaxfold._jaxpr.equations import CUSTOM_RULES, FEW_TERMS
from jaxfold._terms.graph import Operation, Scope, Wire
from jaxfold._terms.indexing import JOINS, POINTWISE, REDUCTIONS, VIEWS, can_index, summed_shape

_FEATURES = 512
_MOST_JOINED = 3  # Biases and masks. With more, it is a residual stream, which no loop should compute from its start.


@dataclasses.dataclass(frozen=True)
class Trait:
    base: int  # The size of the largest array that it is computed from, if it is large or free. Else its own.
    is_large: bool = False  # Whether it is larger than that.
    is_free: bool = False  # Whether it only repeats or counts, or is a mask of positions, so that XLA never stores it.
    has_data: bool = False  # Whether arrays of floats go into it, and not only positions and keys.
    is_heavy: bool = False  # Whether there is a long sum in what it is computed by.
    joined: int = 0  # How many stored arrays of its own size go into it.
    summary: Operation | None = None  # The latest reduction that it follows from, element by element.
    is_normalised: bool = False  # Whether each row has met a summary of a whole row.

    @property
    def is_removable(self) -> bool:
        return (self.is_large or self.is_normalised) and not self.is_free


class Traits(dict[Wire, Trait]):
    def __init__(self, scope: Scope) -> None:
        for node in nodes_in(scope):
            if can_index(node):
                self.update((wire, self._of_result(node, wire)) for wire in node.outputs)

    def __missing__(self, wire: Wire) -> Trait:
        return Trait(wire.size, has_data=wire.size > 1 and jnp.issubdtype(wire.dtype, jnp.inexact))

    def _of_result(self, node: Operation, wire: Wire) -> Trait:
        inputs, own = [self[each] for each in node.inputs], self.__missing__(wire)
        summary, is_normalised = self._rows(node, wire)
        base, joined = self._sources(node, wire)
        is_large, is_free = wire.size > base, self._is_free(node, wire, base)
        if not is_large and not is_free:
            return dataclasses.replace(own, summary=summary, is_normalised=is_normalised)
        is_heavy = is_sum(node) and math.prod(summed_shape(node)) > FEW_TERMS
        is_heavy |= any(each.is_heavy for each in inputs) and not _is_lookup(node)
        has_data = any(each.has_data for each in inputs)
        return Trait(min(base, wire.size), is_large, is_free, has_data, is_heavy, joined, summary, is_normalised)

    def _sources(self, node: Operation, wire: Wire) -> tuple[int, int]:
        """`base` and `joined`. The first is the array's own size if it is better stored."""
        inputs, size = {each: self[each] for each in node.inputs}, wire.size
        removable = [each for each, own in inputs.items() if own.is_removable]
        if _is_lookup(node):
            return max(node.inputs[0].size, inputs[node.inputs[1]].base), 0
        # A large array stays so when a stored one of its size, such as a bias, is added to it.
        has_grown = any(inputs[each].is_large and inputs[each].has_data and each.size == size for each in removable)
        joins = [each for each, own in inputs.items() if has_grown and not is_sum(node) and own.base >= size]
        base = max((own.base for each, own in inputs.items() if each not in joins), default=1)
        joined = max((own.joined for own in inputs.values()), default=0) + len(joins)
        if is_sum(node) and any(inputs[each].is_large and each.size >= size for each in removable):
            # Only a short sum, as over features, is taken anew for each element of a loop. Others are loops themselves.
            is_short = math.prod(summed_shape(node)) <= _FEATURES and not any(
                own.is_normalised for own in inputs.values()
            )
            base = base if is_short and size >= 2 * base else size
        return size if joined > _MOST_JOINED or (node.name in JOINS and not removable) else base, joined

    def _rows(self, node: Operation, wire: Wire) -> tuple[Operation | None, bool]:
        """`summary` and `is_normalised`."""
        if node.name not in (*VIEWS, *POINTWISE, *JOINS):
            return node if node.name in REDUCTIONS else None, False
        inputs = {each: self[each] for each in node.inputs}
        summaries = [own.summary for own in inputs.values() if own.summary]
        has_rows = node.name in POINTWISE and any(
            each.size == wire.size and not own.is_free for each, own in inputs.items()
        )
        if any(own.is_normalised for own in inputs.values()):
            return None, True
        if has_rows and any(summary.inputs[0].shape == wire.shape for summary in summaries):
            return None, True
        return max(summaries, key=lambda summary: summary.position, default=None), False

    def _is_free(self, node: Operation, wire: Wire, base: int) -> bool:
        inputs = [self[each] for each in node.inputs]
        if any(own.is_removable for own in inputs):
            return False
        if node.name in VIEWS:
            # A loop reads a reshaped array as it lies, and takes the order of its own axes from that.
            return node.name != "reshape" or inputs[0].is_free or wire.size == 1
        if node.name.startswith("iota"):
            return True
        if node.name not in (*POINTWISE, *JOINS) or node.name in ("threefry2x32", *CUSTOM_RULES):
            return False
        # A large array of numbers, such as a one-hot matrix, may be stored for a dot or a sum.
        is_position = jnp.issubdtype(wire.dtype, jnp.integer) and base in (1, wire.size)
        return (wire.dtype == bool or is_position or wire.size == 1) and not any(own.has_data for own in inputs)


def is_sum(node: Operation) -> bool:
    return node.name in REDUCTIONS or node.name == "dot_general"


def _is_lookup(node: Operation) -> bool:
    """Whether it reads the elements of a table several times each, so that the table is stored."""
    return node.name == "gather" and node.outputs[0].size > node.inputs[0].size
