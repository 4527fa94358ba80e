"""Indexed reads of an operand, whose cotangent is that of the slice read, added back at the same place."""

import dataclasses
import functools
import math

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import JaxprEqn

from jaxfold._derivatives.cuts import downstream, upstream
from jaxfold._jaxpr.atoms import aval_of, variables
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._jaxpr.equations import INDEXED_READS
from jaxfold._loop.dims import clamp, in_range, index_dtype
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Part
from jaxfold._types import Shape

# Constant indices into a table of up to this many elements only unpack it, which is not worth a loop for each read.
SMALL_TABLE = 64


@dataclasses.dataclass(frozen=True)
class Read:
    """A `gather` or `dynamic_slice` equation of `part`."""

    part: Part
    eqn: JaxprEqn

    @functools.cached_property
    def value(self) -> Part:
        """Computes the slice."""
        return upstream(self.part, self.eqn.outvars)

    @functools.cached_property
    def indices(self) -> Part:
        return upstream(self.part, self.eqn.invars[1:])

    @functools.cached_property
    def rest(self) -> Part:
        """`part` with the slice as its state."""
        return downstream(self.part, self.eqn.outvars)

    @property
    def table(self) -> Shape:
        return aval_of(self.eqn.invars[0]).shape

    @property
    def numbers(self) -> lax.GatherDimensionNumbers:
        every = tuple(range(len(self.table)))
        return self.eqn.params.get("dimension_numbers") or lax.GatherDimensionNumbers(every, (), every)

    @property
    def keyed(self) -> list[int]:
        """The dimensions of the table that are not read whole."""
        return [dim for dim, size in enumerate(self.eqn.params["slice_sizes"]) if size != self.table[dim]]

    def keyed_in(self, view: Shape) -> list[int]:
        """`keyed` as dimensions of the operand's view, which differs from the table only in dimensions of size 1."""
        ours, theirs = ([dim for dim, size in enumerate(shape) if size != 1] for shape in (self.table, view))
        return [theirs[ours.index(dim)] for dim in self.keyed]

    @property
    def row(self) -> Shape:
        """The shape of one place of the table."""
        return tuple(size for dim, size in enumerate(self.table) if dim not in self.keyed)

    @property
    def _windows(self) -> dict[int, int]:
        """The dimension of the slice that runs along each dimension of the table that has one."""
        absent = self.numbers.collapsed_slice_dims + self.numbers.operand_batching_dims
        return dict(zip((dim for dim in range(len(self.table)) if dim not in absent), self.numbers.offset_dims))

    @property
    def _row_dims(self) -> list[int]:
        return [window for dim, window in self._windows.items() if dim not in self.keyed]

    @property
    def places(self) -> Shape:
        """The shape of the slice, with 1 along the dimensions of a row."""
        return tuple(1 if dim in self._row_dims else size for dim, size in enumerate(self.value.out_avals[0].shape))

    def as_rows(self, value: jax.Array) -> jax.Array:
        """Something shaped like the slice, with one row for each place read."""
        last = range(value.ndim - len(self._row_dims), value.ndim)
        return jnp.moveaxis(value, self._row_dims, last).reshape(math.prod(self.places), *self.row)

    def keys(self, views: Views) -> list[jax.Array]:
        """For each keyed dimension, the index of each place read; -1 where a fill value was read instead."""
        numbers, starts = self.numbers, self.indices(views)
        batch = [dim for dim in range(len(self.places)) if dim not in numbers.offset_dims]
        if self.eqn.primitive is lax.gather_p:
            starts = [starts[0][..., column] for column in range(len(numbers.start_index_map))]
        starts = [lax.broadcast_in_dim(start, self.places, batch) for start in starts]
        start_of = dict(zip(numbers.start_index_map, starts))
        last_start = [extent - size for extent, size in zip(self.table, self.eqn.params["slice_sizes"])]
        paired = zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)
        running = self._windows | {dim: batch[source] for dim, source in paired}

        def key(dim: int) -> jax.Array:
            dtype = index_dtype(self.table[dim])
            index = (
                lax.broadcasted_iota(dtype, self.places, running[dim])
                if dim in running
                else jnp.zeros(self.places, dtype)
            )
            return index + clamp(start_of[dim], last_start[dim]) if dim in start_of else index

        keys = [key(dim) for dim in self.keyed]
        if self.eqn.params.get("mode") == lax.GatherScatterMode.FILL_OR_DROP:
            for dim, start in start_of.items():
                keys[0] = jnp.where(in_range(start, last_start[dim] + 1), keys[0], -1)
        return [key.reshape(-1) for key in keys]


def reads_of(part: Part, operand: int) -> list[Read]:
    """The indexed reads of an operand in a flat function of the views, or none if it has any other use."""
    tables = {var for var, number in zip(part.jaxpr.invars, part.uses) if number == operand}
    reads = []
    for eqn in part.jaxpr.eqns:
        if tables.intersection(variables(eqn.invars)):
            if eqn.primitive in INDEXED_READS:
                reads.append(Read(part, eqn))
            elif keeps_elements(eqn):
                tables.update(eqn.outvars)
            else:
                return []
    only_unpacks = all(math.prod(read.table) <= SMALL_TABLE and not read.indices.uses for read in reads)
    is_result = tables.intersection(variables(part.jaxpr.outvars))
    return [] if only_unpacks or is_result or not all(read.keyed for read in reads) else reads
