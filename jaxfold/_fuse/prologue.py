"""Which of the arrays behind a sum are computed inside its loop, and which it reads from memory."""

import math
from collections.abc import Collection

from jaxfold._fuse.part import Stays
from jaxfold._fuse.traits import Traits, is_sum
from jaxfold._jaxpr.equations import is_matrix_product
from jaxfold._loop.slicing import Entangled
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.indexing import Position, can_index, operand_indices, stored, summed_shape
from jaxfold._terms.rules import Elementwise
from jaxfold._terms.term import ZERO, Term, axes_in, digits, points_of, subterms

_SHORT_SUM = 256  # A sum of a small array is taken inside a loop only up to this length.
_FEW_REPEATS = 32  # A heavy array is computed at most so often, as for each of a few bandwidths.
_DEEPEST = 24  # Operations on arrays that are not large. Going further back would make tracing quadratic in the layers.
_MOST_TERMS = 2000  # Each stencil in a chain of them multiplies the elements that one result needs.
_DEEPEST_SIBLING = 3  # A sum that needs a sum that needs a maximum.


class Context:
    """What all loops of a program share."""

    def __init__(self, traits: Traits) -> None:
        self.traits, self.elements = traits, Elementwise()
        self.stored: dict[Wire, None] = {}  # Something needs these whole, so no loop computes them again.


class Prologue:
    """The terms of one loop, which walks the axis `walked` at each point of the other axes in `frame`.

    A *sibling* is an earlier reduction of the same rows, as the maximum is to a softmax. Those from position `since` on
    become `reduce` terms over `walked` itself. The arrays `following` come from the loop's own steps.
    """

    def __init__(
        self,
        context: Context,
        walked: Term | None,
        frame: Collection[Term] = (),
        *,
        since: float = math.inf,
        takes_products: bool = True,
        following: Collection[Wire] = (),
    ) -> None:
        self._context, self._walked, self._frame, self._since = context, walked, frame, since
        self._takes_products, self._following = takes_products, following
        self._terms: dict[tuple[Wire, Position], Term] = {}
        self._depth = self._sibling_depth = 0
        self.visits: list[tuple[Wire, Position]] = []  # Of the arrays that vary along the walked axis.
        self.computed: dict[Wire, None] = {}  # Those of them that are not read, free ones aside.
        self.siblings: dict[Term, Operation] = {}

    def __call__(self, wire: Wire, index: Position) -> Term:
        if len(self._terms) > _MOST_TERMS:
            raise Stays("too many operations lead to it")
        if (wire, index) not in self._terms:
            self._terms[wire, index] = self._term(wire, index)
        return self._terms[wire, index]

    def _term(self, wire: Wire, index: Position) -> Term:
        trait, node = self._context.traits[wire], wire.node
        is_walked = self._walked is None or self._walked in axes_in(index)
        if is_walked and not trait.is_free:
            self.visits.append((wire, index))
        if node is None or not can_index(node):
            return stored(wire, index)
        if wire in self._following:
            return self._computed(wire, index)
        try:
            if trait.is_free:
                return self._element(wire, index)
            if not is_walked:
                return self._of_row(wire, node, index)
            return self._computed(wire, index) if self._is_computed(wire, node, index) else stored(wire, index)
        except Entangled:
            return stored(wire, index)

    def _element(self, wire: Wire, index: Position) -> Term:
        return self._context.elements(wire, index, self, [*self._frame, *filter(None, [self._walked])])

    def _computed(self, wire: Wire, index: Position) -> Term:
        step = not self._context.traits[wire].is_large
        self._depth += step
        try:
            term = self._element(wire, index)
        finally:
            self._depth -= step
        self.computed[wire] = None
        return term

    def _is_computed(self, wire: Wire, node: Operation, index: Position) -> bool:
        trait, own = self._context.traits[wire], axes_in(index)
        repeats = points_of(axis for axis in self._frame if axis not in own)
        if wire in self._context.stored:
            return False
        if not self._takes_products and is_product(node):
            return False
        is_gathered = any(term.op == "load" for term in subterms(index))
        if is_gathered and (not trait.is_large or repeats * points_of(own) > wire.size):
            return False
        if trait.is_large:
            # A mask is computed again for each head. Keys are not for each query: they span only one long axis.
            spans = sorted([1, 1, *(axis.extent for axis in own if axis in self._frame)])
            is_pairwise = all(axis in own or axis.extent < spans[-2] for axis in self._frame)
            return repeats <= _FEW_REPEATS or (is_pairwise and not trait.is_heavy)
        if repeats > 1 or self._walked is None or self._depth >= _DEEPEST:
            return False
        # Under `vmap`, a backward rule in a loop would get the cotangent of each entry of the batch apart.
        if node.name == "custom_vjp_call":
            return False
        if is_sum(node):
            is_second = any(self._context.traits[each].is_normalised for each in node.inputs)
            return math.prod(summed_shape(node)) <= _SHORT_SUM and not is_second
        return node.name != "reshape" or self._reshapes_work(node)

    def _reshapes_work(self, node: Operation) -> bool:
        source = node.inputs[0]
        return bool(source.node) and source not in self._context.stored and not self._context.traits[source].is_free

    def _of_row(self, wire: Wire, node: Operation, index: Position) -> Term:
        """What is the same at all steps is computed beforehand, unless it follows from a sibling."""
        summary = self._context.traits[wire].summary
        if not summary or self._walked is None or summary.position < self._since:
            return stored(wire, index)
        rows = [size for size in summed_shape(summary) if size > 1]
        if rows != [self._walked.extent] or self._sibling_depth >= _DEEPEST_SIBLING or summary.name.startswith("arg"):
            return stored(wire, index)
        if node is not summary:
            found = self._element(wire, index)
            return found if any(term in self.siblings for term in subterms([found])) else stored(wire, index)
        if any(digits(i) is None for i in index) or not set(axes_in(index)) <= set(self._frame):
            return stored(wire, index)
        inner = tuple(self._walked if size > 1 else ZERO for size in summed_shape(node))
        self._sibling_depth += 1
        try:
            operand = self(node.inputs[0], *operand_indices(node, index, inner))
        finally:
            self._sibling_depth -= 1
        term = Term("reduce", [operand], ((self._walked,), node.name.removeprefix("reduce_")), wire.dtype)
        self.siblings[term] = node
        return term


def is_product(node: Operation) -> bool:
    return node.name == "dot_general" and is_matrix_product([wire.shape for wire in node.inputs], node.params)
