"""What the three kinds of fused parts have in common."""

import abc
import functools
from collections.abc import Callable, Mapping, Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._fuse.feasible import obstacle
from jaxfold._fuse.reads import Call, loads_in
from jaxfold._loop import meshless
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.indexing import Position
from jaxfold._terms.term import Term
from jaxfold._types import Arrays, Implementation


class Stays(Exception):
    """The node is left to XLA. The argument ends the sentence "it stays, because"."""


class Fused(abc.ABC):
    """One loop, which stands for `node` and makes `outputs`."""

    node: Operation
    outputs: Sequence[Wire]
    computed: Mapping[Wire, None]  # The arrays that it computes piece by piece, and so does not read.
    visits: Sequence[tuple[Wire, Position]]  # Where it computes or reads each.
    frame: Sequence[Term]  # The axes of the grid, and the walked one.
    recomputed: tuple[int, ...] = ()  # As in `Loop`. It depends on the other parts.
    size: int  # The elements that go into its sums, its scatter or its scan.

    @property
    def saved(self) -> Wire | None:
        """The largest array that it computes. One that only goes into a shorter sum, XLA may not store either."""
        removed = (wire for wire in self.computed if wire.size <= self.size)
        return max(removed, key=lambda wire: wire.nbytes, default=None)

    @property
    def nodes(self) -> Sequence[Operation]:
        return [self.node]

    @property
    @abc.abstractmethod
    def kind(self) -> str:
        """For people."""

    @property
    @abc.abstractmethod
    def terms(self) -> Sequence[Term]:
        """All that it computes."""

    @functools.cached_property
    def inputs(self) -> Sequence[Wire]:
        return list(dict.fromkeys(load.params[0] for load in loads_in(self.terms)))

    @functools.cached_property
    def call(self) -> Call:
        with self.node.eqn.ctx.manager:
            return self.traced()

    @functools.cached_property
    def obstacle(self) -> str | None:
        """Why it has no kernel, if it has none."""
        try:
            with self.node.eqn.ctx.manager:
                if any(meshless.sharded_dims(wire.aval) for wire in self.inputs):  # JAX cannot shard every reshape.
                    on_arrays = lambda *given: self(dict(zip(self.inputs, given)).__getitem__, None, "")
                    jax.make_jaxpr(on_arrays)(*(wire.aval for wire in self.inputs))
                return obstacle(self.call.loop)
        except Exception as error:  # The equations that it would replace are still there, and right.
            return f"its loop cannot be traced: {error!r}"

    def __call__(self, array_of: Callable[[Wire], jax.Array], implementation: Implementation, name: str) -> Arrays:
        """The arrays of `outputs`, with their very types."""
        results = self.call(array_of, implementation=implementation, name=name, recomputed=self.recomputed)
        return list(map(_typed_like, self.finished(results), self.outputs))

    @abc.abstractmethod
    def traced(self) -> Call: ...

    def finished(self, results: Arrays) -> Arrays:
        """`outputs`, from those of the loop."""
        return results


def _typed_like(array: jax.Array, wire: Wire) -> jax.Array:
    aval = wire.aval
    array = meshless.vary(array, meshless.varying_axes([aval]))
    if meshless.sharded_dims(aval) != meshless.sharded_dims(array):
        array = jax.sharding.reshard(array, aval.sharding)
    if aval.weak_type != jax.typeof(array).weak_type:
        array = lax.convert_element_type_p.bind(array, new_dtype=aval.dtype, weak_type=aval.weak_type, sharding=None)
    return jnp.asarray(array)
