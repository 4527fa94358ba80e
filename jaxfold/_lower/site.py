"""A loop at one tile of its grid: how its operands are read and its outputs written there."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import TypedDict, Unpack

from jaxfold._ir import algebra
from jaxfold._ir.algebra import ZERO, add, cast
from jaxfold._ir.nodes import Axis, Expr, Index, Load
from jaxfold._loop.dims import COUNT, Dims, view_shape
from jaxfold._loop.reach import varying_leaves
from jaxfold._lower.builder import Builder
from jaxfold._lower.shapes import inserted
from jaxfold._lower.translate import Translator
from jaxfold._lower.values import Place, Value
from jaxfold._schedule.features import looked_up_matrices
from jaxfold._schedule.planned import Planned


class _Moves(TypedDict, total=False):
    point: Index
    position: Expr | None
    inside: Expr | None
    staging: bool
    given: Mapping[int, Value]


@dataclasses.dataclass(frozen=True)
class Site:
    translator: Translator
    loop: Planned
    block: int  # The steps that are taken together.
    operands: Sequence[Value]
    point: Index  # The index along each grid axis.
    axes: tuple[Axis, ...]  # The tile axes along which the state may vary, those of enclosing loops included.
    runs: int = 1  # The threads that share the steps of a block.
    position: Expr | None = None
    inside: Expr | None = None  # Where `position` is below the loop's length, if not everywhere.
    staging: bool = True
    given: Mapping[int, Value] = dataclasses.field(default_factory=dict)  # Views that are known already.
    _seen: dict[object, Value] = dataclasses.field(default_factory=dict)  # So that no view is staged twice.

    @property
    def builder(self) -> Builder:
        return self.translator.builder

    def at(self, **changes: Unpack[_Moves]) -> "Site":
        return dataclasses.replace(self, **changes)

    def views(self, name: str) -> dict[int, Value]:
        """The views that one function of the loop reads."""
        found = {}
        for number in self.loop.part(name).uses:
            is_walked = self.loop.operands[number].dims[-1] is not None
            key = number, self.point, self.staging, (self.position, self.inside) if is_walked else self.position is None
            if number not in self.given and key not in self._seen:
                self._seen[key] = self._view(number)
            found[number] = self.given.get(number) or self._seen[key]
        return found

    def call(self, name: str, *states: Sequence[Value]) -> list[Value]:
        return self.translator.call(self.loop.part(name), self.views(name), *states)

    def state_axes(self) -> list[list[Axis]]:
        """For each leaf of the state, the tile axes along which it varies. Along the others it is held just once."""

        def varying(axis: Axis) -> list[bool]:
            if self.loop.chunk:
                return [True] * len(self.loop.state_avals)
            own = [number for number, index in enumerate(self.point) if axis in index.axes]
            pairs = enumerate(zip(self.operands, self.loop.operands))
            return varying_leaves(
                self.loop,
                {n for n, (v, o) in pairs if any(o.dims[a] is not None for a in own) or axis in v.outer_axes},
            )

        found = {axis: varying(axis) for axis in self.axes}
        return [[axis for axis in self.axes if found[axis][leaf]] for leaf in range(len(self.loop.state_avals))]

    def _fixed(self, dims: Dims) -> dict[int, Expr]:
        indices = (*self.point, self.position or ZERO)
        return {dim: index for dim, index in zip(dims, indices) if dim is not None and dim != COUNT}

    def _view(self, number: int) -> Value:
        whole, dims = self.operands[number], self.loop.operands[number].dims
        fixed, inside = self._fixed(dims), self.inside if dims[-1] is not None else None
        counted = [index for dim, index in zip(dims, (*self.point, self.position or ZERO)) if dim == COUNT]
        source = whole.direct if dims[-1] is not None else whole

        def element(index: Index) -> Expr:
            found = source.at(inserted(index, fixed))
            if inside is not None and not counted:
                found = algebra.joined([_masked(piece, inside) for piece in algebra.parts(found)])
            for offset in counted:
                found = add(found, cast(offset, found.dtype))
            return found

        view = Value(view_shape(whole.shape, dims), whole.dtype, element)
        if source.direct is not source:
            view.direct = Value(view.shape, view.dtype, lambda index: source.direct.at(inserted(index, fixed)))
        if self.staging and self.builder.stages(view, in_step=self.position is not None):
            # Vectors would copy a whole table of matrices, of which a tile reads few.
            is_table = self.builder.limits.lanes == 1 and number in looked_up_matrices(self.loop)
            return view if is_table else self.builder.kept(view)
        return view

    def place(self, whole: Place, dims: Dims) -> Place:
        """The part of an output that belongs to this point and position."""
        fixed = self._fixed(dims)
        locate = lambda index: whole.locate(inserted(index, fixed))
        return Place(view_shape(whole.shape, dims), whole.dtype, locate, self.inside if dims[-1] is not None else None)

    def staged(self, place: Place) -> Place:
        """`place`, or a local one if the config wants it written by way of a copy."""
        view = place.read()
        if self.staging and self.builder.stages(view, in_step=self.position is not None):
            return self.builder.allocate(place.shape, place.dtype, view.outer_axes)
        return place

    def copy_out(self, places: Sequence[Place], staged: Sequence[Place]) -> None:
        for place, local in zip(places, staged):
            if local is not place:
                self.builder.assign([(place, self.builder.read(local))], unroll=False)


def _masked(expr: Expr, mask: Expr) -> Expr:
    """Only the outermost loop walks past its length, and its operands are plain loads or constants."""
    return Load(expr.buffer, expr.index, mask, expr.version) if isinstance(expr, Load) else expr
