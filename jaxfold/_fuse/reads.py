"""The operands of a loop that computes terms, and the evaluation of those terms in its functions."""

import dataclasses
from collections.abc import Callable, Iterable, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray

from jaxfold._loop.dims import COUNT, Dims
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Handle, Operand, Views
from jaxfold._loop.spec import Loop
from jaxfold._terms.evaluation import Evaluator, Labelled, LoadPlan
from jaxfold._terms.graph import Wire
from jaxfold._terms.term import INT, ZERO, Term, subterms
from jaxfold._types import Arrays


def loads_in(terms: Iterable[Term]) -> list[Term]:
    return [term for term in subterms(terms) if term.op == "load"]


class Reads:
    """The grid runs along `grid`, where `ZERO` is an axis of one point. The arrays `given` are made inside the loop."""

    def __init__(
        self, grid: Sequence[Term], walked: Term | None, terms: Iterable[Term], given: Sequence[Wire] = ()
    ) -> None:
        self.axes = (*grid, walked or ZERO)
        self.loop = Loop(grid=tuple(axis.extent if axis.axes else 1 for axis in grid), length=0, operands=())
        self.loop = self.loop.replace(length=walked.extent) if walked else self.loop
        self._counters: dict[Term, Handle] = {}
        for number, axis in enumerate(self.axes):
            dims = tuple(COUNT if other == number else None for other in range(len(self.axes)))
            self.loop, self._counters[axis] = self.loop.with_operand(Operand(np.zeros((), INT), dims))
        self._arrays: dict[tuple[Wire, LoadPlan, Dims], Handle] = {}
        self._loads = {load: self._operand(load) for load in loads_in(terms) if load.params[0] not in given}

    def _operand(self, load: Term) -> tuple[Handle, list[Term]]:
        """Its handle, and the index into its view."""
        wire = load.params[0]
        access = LoadPlan.of(wire.shape, load.args)
        dims = tuple(access.terms.index(axis) if axis in access.terms and axis.axes else None for axis in self.axes)
        if (key := (wire, access._replace(terms=()), dims)) not in self._arrays:
            self.loop, self._arrays[key] = self.loop.with_operand(Operand(ShapedArray(access.shape, wire.dtype), dims))
        return self._arrays[key], [i for dim, i in enumerate(access.terms) if dim not in dims]

    def evaluator(self, views: Views, own: Callable[[Term, Evaluator], Labelled] | None = None) -> Evaluator:
        """`own` gives the totals, and the loads of the given arrays."""

        def leaf(term: Term, evaluate: Evaluator) -> Labelled:
            if term.op == "axis":
                return Labelled(views[self._counters[term]])
            if term in self._loads:
                return evaluate.indexed(views[self._loads[term][0]], self._loads[term][1])
            assert own is not None
            return own(term, evaluate)

        return Evaluator(self.axes, leaf)

    def finished(self, loop: Loop) -> "Call":
        traced = loop.traced().pruned()
        handles = {operand.handle for operand in traced.operands}
        return Call(traced, {handle: key[:2] for key, handle in self._arrays.items() if handle in handles})


@dataclasses.dataclass(frozen=True)
class Call:
    """A traced loop, and the arrays of the program that its operands stand for."""

    loop: Loop
    sources: Mapping[Handle, tuple[Wire, LoadPlan]]

    def __call__(self, array_of: Callable[[Wire], jax.Array], **fields: object) -> Arrays:
        arrays = {source: source[1].prepared(jnp.asarray(array_of(source[0]))) for source in self.sources.values()}
        given = (
            arrays[self.sources[o.handle]] if o.handle in self.sources else jnp.asarray(o.value)
            for o in self.loop.operands
        )
        return dispatch(self.loop.with_operand_values(given).replace(**fields))
