"""What the three kinds of fused parts have in common."""

import abc
import functools
from collections.abc import Mapping, Sequence

from jaxfold._fuse.reads import Call, loads_in
from jaxfold._terms.graph import Node, Wire
from jaxfold._terms.indexing import Position
from jaxfold._terms.term import Term
from jaxfold._types import Arrays


class Stays(Exception):
    """The node is left to XLA. The argument ends the sentence "it stays, because"."""


class Fused(abc.ABC):
    """One loop, which stands for `node` and makes `outputs`."""

    kind: str  # For people.
    node: Node
    outputs: Sequence[Wire]
    computed: Mapping[Wire, None]  # The arrays that it computes piece by piece, and so does not read.
    visits: Sequence[tuple[Wire, Position]]  # Where it computes or reads each.
    frame: Sequence[Term]  # The axes of the grid, and the walked one.

    @property
    def nodes(self) -> Sequence[Node]:
        return [self.node]

    @property
    @abc.abstractmethod
    def terms(self) -> Sequence[Term]:
        """All that it computes."""

    @functools.cached_property
    def inputs(self) -> Sequence[Wire]:
        return list(dict.fromkeys(load.params[0] for load in loads_in(self.terms)))

    @functools.cached_property
    def call(self) -> Call:
        return self.traced()

    @abc.abstractmethod
    def traced(self) -> Call: ...

    def finished(self, results: Arrays) -> Arrays:
        """`outputs`, from those of the loop."""
        return results
