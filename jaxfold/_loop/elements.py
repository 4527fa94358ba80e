"""One element of an array that a function computes, without computing the others."""

import contextlib
import dataclasses
import functools
from collections.abc import Iterator, Sequence

import jax
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn

from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._loop import meshless
from jaxfold._loop.blocks import is_costly_equation
from jaxfold._loop.operands import Numbered
from jaxfold._loop.slicing import Entangled, Slice
from jaxfold._loop.spec import Part, plain
from jaxfold._types import Arrays


@dataclasses.dataclass(frozen=True)
class Elements:
    """The value `atom` of a flat jaxpr, indexed along `dims`."""

    jaxpr: Jaxpr
    atom: Atom
    dims: Sequence[int] = ()

    @functools.cached_property
    def _part(self) -> Part:
        inputs = self.jaxpr.invars
        return Part(self.jaxpr, tuple(range(len(inputs)))).rebuilt(inputs, [self.atom], self.jaxpr.eqns)

    @property
    def are_separate(self) -> bool:
        """Whether one costs only its own share of the whole."""
        slices = (_slice(self._part.jaxpr, dim) for dim in self.dims if aval_of(self.atom).shape[dim] > 1)
        return all(work is not None and not any(map(is_costly_equation, _shared(work))) for work in slices)

    def __call__(self, inputs: Numbered[jax.Array], indices: Arrays = ()) -> jax.Array:
        """`inputs` are those of the jaxpr. Only the ones that the value depends on are looked up."""
        jaxpr, arguments = self._part.jaxpr, self._part.arguments(inputs)
        for dim, index in zip(self.dims, indices, strict=True):
            if aval_of(self.atom).shape[dim] > 1:
                arguments = [*arguments, index]
                jaxpr = meshless.trace(functools.partial(_one, jaxpr, dim), *map(plain, arguments))[0].jaxpr
        return lax.squeeze(meshless.evaluate(jaxpr, (), *arguments)[0], self.dims)


def _slice(jaxpr: Jaxpr, dim: int) -> Slice | None:
    with contextlib.suppress(Entangled):
        return Slice(jaxpr, {0: dim})
    return None


def _shared(work: Slice) -> Iterator[JaxprEqn]:
    """What each slice would compute again."""
    return (eqn for eqn, (_, dims) in work.uses if set(dims) == {None})


def _one(jaxpr: Jaxpr, dim: int, *arguments: jax.Array) -> list[jax.Array]:
    """The result of `jaxpr` with size 1 along `dim`, at the index that is the last argument."""
    *inputs, index = arguments

    def cut(array: jax.Array, dim: int | None) -> jax.Array:
        return array if dim is None else lax.dynamic_slice_in_dim(array, index, 1, dim, allow_negative_indices=False)

    if work := _slice(jaxpr, dim):
        return work(lambda number, dim: cut(inputs[number], dim), index)
    return [cut(meshless.evaluate(jaxpr, (), *inputs)[0], dim)]
