"""What is worth knowing of each array before any loop is made: above all, whether it is larger than its sources."""

import dataclasses
import math

import jax.numpy as jnp

from jaxfold._fuse.program import nodes_in
from jaxfold._terms.graph import Node, Scope, Wire
from jaxfold._terms.indexing import JOINS, POINTWISE, REDUCTIONS, VIEWS, can_index, summed_shape

FEW_TERMS = 4  # A sum over the coordinates of a point costs no more than other arithmetic.
_MOST_JOINED = 3  # Biases and masks. With more, it is a residual stream, which no loop should compute from its start.


@dataclasses.dataclass(frozen=True)
class Trait:
    base: int  # The size of the largest array that it is computed from, if it is large or free. Else its own.
    is_large: bool = False  # Whether it is larger than that.
    is_free: bool = False  # Whether it only repeats or counts, or is a mask of positions, so that XLA never stores it.
    has_data: bool = False  # Whether arrays of floats go into it, and not only positions and keys.
    is_heavy: bool = False  # Whether there is a long sum in what it is computed by.
    joined: int = 0  # How many stored arrays of its own size go into it.
    summary: Node | None = None  # The latest reduction that it follows from, element by element.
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

    def _of_result(self, node: Node, wire: Wire) -> Trait:
        inputs, size = [(each, self[each]) for each in node.inputs], wire.size
        sums, is_view = is_sum(node), node.name in VIEWS
        # A large array stays so when a stored one of its size, such as a bias, is added to it.
        grown = [own for each, own in inputs if own.is_large and own.has_data and not own.is_free and each.size == size]
        joins = [each for each, own in inputs if grown and not sums and own.base >= size]
        base = max((own.base for each, own in inputs if each not in joins), default=1)
        if node.name in JOINS and not any(own.is_removable for _, own in inputs):
            base = size
        joined = max((own.joined for _, own in inputs), default=0) + len(joins)
        is_large = size > base and joined <= _MOST_JOINED
        if sums and any(own.is_large and not own.is_free for _, own in inputs):
            is_large &= size >= 2 * base

        keeps_rows = is_view or node.name in POINTWISE or node.name in JOINS
        summaries = [own.summary for _, own in inputs if own.summary and keeps_rows]
        meets = [each for each in summaries if node.name in POINTWISE and each.inputs[0].shape == wire.shape]
        is_normalised = keeps_rows and any(own.is_normalised and each.size <= size for each, own in inputs)
        is_normalised |= bool(meets) and any(each.size == size and not own.is_free for each, own in inputs)
        summary = node if node.name in REDUCTIONS else max(summaries, key=lambda each: each.position, default=None)

        is_plain = lambda each, own: own.is_free or not (own.is_large or own.is_normalised)
        has_data = any(own.has_data for _, own in inputs)
        counts = node.name in ("iota", "iota_2x32_shape") or (
            node.name in POINTWISE and not has_data and _is_positional(node, wire)
        )
        is_free = (
            (is_view or counts)
            and all(is_plain(*pair) for pair in inputs)
            and (is_large or not is_view or size == 1 or inputs[0][1].is_free or node.name != "reshape")
        )
        if not is_large and not is_free:
            own = self.__missing__(wire)
            return dataclasses.replace(own, summary=None if is_normalised else summary, is_normalised=is_normalised)
        is_heavy = (sums and math.prod(summed_shape(node)) > FEW_TERMS) or any(own.is_heavy for _, own in inputs)
        return Trait(
            min(base, size),
            is_large,
            is_free,
            has_data,
            is_heavy,
            joined,
            None if is_normalised else summary,
            is_normalised,
        )


def is_sum(node: Node) -> bool:
    return node.name in REDUCTIONS or node.name == "dot_general"


def _is_positional(node: Node, wire: Wire) -> bool:
    """Whether it is integer or boolean arithmetic, or turns a mask into numbers."""
    if node.name in ("convert_element_type", "select_n", "mul"):
        return True
    return not jnp.issubdtype(wire.dtype, jnp.inexact) and node.name != "threefry2x32"
