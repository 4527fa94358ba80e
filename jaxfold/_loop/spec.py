"""`Loop`, the one parameter of both primitives. At every point of its grid it means:

    state = enter(views)
    start, stop = bounds(views)
    for position in range(max(start, 0), min(stop, length)):      # backwards if `reverse`
        if until(views, state): break
        if guard(views) and key(views) == this point's indices along `keyed`:
            *state, *stacked[position] = step(views, state)
    finals = leave(views, state)

`views` holds each operand indexed at the point and the position. Stacked outputs are zero where no step ran.
A loop with a key is a scatter: each step visits the one point that its key names, and none if that is out of range.
"""

from __future__ import annotations

import collections
import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Effect, Jaxpr, JaxprEqn, Primitive, Var
from jax.interpreters import partial_eval as pe
from jax.typing import DTypeLike

from jaxfold._config.tuning import Tuning, entered
from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.dependencies import Dependencies, dependents, inputs_read
from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, Dims, clamp, full_shape, index_dtype, leading
from jaxfold._loop.operands import ArrayId, Handle, Numbered, Operand, Views
from jaxfold._types import Arrays, DType, Implementation, Shape, Shaped

fold_p = Primitive("jaxfold_fold")
scatter_p = Primitive("jaxfold_scatter")
fold_p.multiple_results = scatter_p.multiple_results = True

# `function(views, *states)` returns a flat sequence of arrays; each state is a flat sequence too.
# It may be any JAX function until the loop is traced, and is a `Part` from then on.
Function = Callable[..., Arrays]

T = TypeVar("T")

ADDITION = 2  # In `Loop.recomputed`: a sum of two terms.
_LONGEST_NAME = 80  # A title fits on a line.

# How many states each function takes.
STATE_COUNTS = dict(enter=0, bounds=0, until=1, guard=0, key=0, step=1, leave=1, identity=0, combine=2, lift=0, share=2)


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A traced function of a loop. The jaxpr takes the views numbered in `uses`, then the states."""

    jaxpr: Jaxpr
    uses: tuple[int, ...]

    def arguments(self, views: Numbered[T], *states: Sequence[T]) -> list[T]:
        return [views[number] for number in self.uses] + [leaf for state in states for leaf in state]

    def __call__(self, views: Numbered[jax.Array], *states: Arrays) -> list[jax.Array]:
        arguments = self.arguments(views, *states)
        if meshless.can_evaluate(arguments):
            return [jnp.asarray(result) for result in meshless.evaluate(self.jaxpr, (), *arguments)]
        # The jaxpr knows no mesh, but a loop of no steps gives its results their types.
        operands = tuple(Operand(jnp.asarray(argument), (None,)) for argument in arguments)
        leave = Part(self.jaxpr, tuple(range(len(operands))))
        return Loop(grid=(), length=0, operands=operands, leave=leave, implementation="xla").bind()

    @property
    def out_avals(self) -> list[ShapedArray]:
        return [plain(aval_of(var)) for var in self.jaxpr.outvars]

    @functools.cached_property
    def stateful(self) -> Dependencies:
        """Holds the variables that depend on the states in any way."""
        return dependents(self.jaxpr, self.jaxpr.invars[len(self.uses) :])

    def only(self, kept: Sequence[bool]) -> Part:
        """This function with fewer results, reading only the views that those need."""
        count = len(self.uses)
        is_state = [number >= count for number in range(len(self.jaxpr.invars))]
        jaxpr, used = pe.dce_jaxpr(self.jaxpr, list(kept), instantiate=is_state)
        return Part(jaxpr, tuple(number for number, is_used in zip(self.uses, used) if is_used))

    def rebuilt(self, inputs: Sequence[Var], results: Sequence[Atom], eqns: Sequence[JaxprEqn]) -> Part:
        effects = {effect for eqn in eqns for effect in eqn.effects}
        jaxpr = Jaxpr([], inputs, results, eqns, effects, self.jaxpr.debug_info.with_unknown_names())
        return Part(jaxpr, self.uses).only([True] * len(results))

    def after(self, last: Part) -> Part:
        """This function with the results of `last`, a function of the views, for its last state."""
        kept = len(self.jaxpr.invars) - len(last.jaxpr.outvars)
        given = dict(zip(map(id, self.jaxpr.invars[kept:]), last.jaxpr.outvars))
        eqns = [eqn.replace(invars=[given.get(id(atom), atom) for atom in eqn.invars]) for eqn in self.jaxpr.eqns]
        results = [given.get(id(atom), atom) for atom in self.jaxpr.outvars]
        inputs = [*last.jaxpr.invars, *self.jaxpr.invars[:kept]]
        return Part(self.jaxpr, last.uses + self.uses).rebuilt(inputs, results, [*last.jaxpr.eqns, *eqns])

    def reads(self, results: Sequence[bool]) -> list[bool]:
        """For each state leaf that it takes, whether the chosen results depend on it."""
        return inputs_read(self.jaxpr, results)[len(self.uses) :]


def no_state(views: Views) -> list[jax.Array]:
    return []


def keep_state(views: Views, state: Arrays) -> list[jax.Array]:
    return list(state)


@dataclasses.dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class Loop:
    grid: Shape
    length: int
    operands: tuple[Operand, ...]

    # Only `guard`, `key`, `step` and `lift` may read operands that vary along the loop axis,
    # and `bounds`, `guard` and `key` may not read operands that vary along a keyed axis.
    enter: Function = no_state
    bounds: Function | None = None
    until: Function | None = None  # Only without a key, a `combine` and stacked outputs.
    guard: Function | None = None
    key: Function | None = None
    step: Function | None = keep_state  # None means `combine(views, state, lift(views))`, and holds `lift` only once.
    leave: Function = keep_state
    keyed: tuple[int, ...] = ()
    reverse: bool = False

    # Where the outputs' views go. By default their leading dimensions are the grid (for stacked outputs, without its
    # keyed axes), then the position. An output lacks an axis only if its points agree or just one of them writes.
    final_dims: tuple[Dims, ...] | None = None
    stacked_dims: tuple[Dims, ...] | None = None

    # Present if the loop may be cut into pieces: running some steps from `state` equals `combine(views, state, b)`,
    # where `b` comes from running those steps, at least one, from `identity(views)`.
    identity: Function | None = None
    combine: Function | None = None
    # Present only without stacked outputs, if `step` is `combine(views, state, lift(views))` and the final state
    # follows from each `share(views, part, total)`, where a part is a lifted element or the entered state:
    # - The leaves of `total` that `share` does not read are the sums of the shares. So are those that it reads, if
    #   their shares depend on the part and not on themselves.
    # - The tangent of the final state, as far as `leave` can tell, is the sum of the shares' tangents, `total` fixed.
    #   With `returns_state` that is promised only for some of the finals.
    lift: Function | None = None
    share: Function | None = None
    returns_state: bool = False

    # The lengths of sums that a loop and its derivatives all compute, and must round alike.
    recomputed: tuple[int, ...] = ()

    # Promises about the keys of the steps that run. Breaking one may give wrong values but never a wild access.
    unique: bool = False
    sorted: bool = False
    covers: bool = False  # Every point is visited and `step` ignores the entered state.
    deterministic: bool = True

    implementation: Implementation = None
    name: str = ""  # For people. It holds the user's text.
    derivative: bool = False  # For people too.
    note: str = dataclasses.field(default="", compare=False)  # For `explain`.
    tuning: Tuning | None = dataclasses.field(default_factory=entered, compare=False)  # That it was traced under.

    def replace(self, **changes: object) -> Self:
        if self.step is None and "step" not in changes and changes.get("lift", self.lift) is None:
            changes["step"] = self.part("step")
        with_fields: Callable[..., Self] = dataclasses.replace
        return with_fields(self, **changes)

    def with_operands(self, operands: Iterable[Operand]) -> tuple[Self, list[Handle]]:
        """Appends operands, under new handles. Parts that are already traced stay valid."""
        new = [Operand(operand.value, operand.dims) for operand in operands]
        return self.replace(operands=(*self.operands, *new)), [operand.handle for operand in new]

    def with_operand(self, operand: Operand) -> tuple[Self, Handle]:
        loop, (handle,) = self.with_operands([operand])
        return loop, handle

    def number_of(self, handle: Handle) -> int:
        return [operand.handle for operand in self.operands].index(handle)

    def operand(self, handle: Handle) -> Operand:
        return self.operands[self.number_of(handle)]

    @property
    def operand_values(self) -> list[jax.Array]:
        return [operand.array for operand in self.operands]

    def with_operand_values(self, values: Iterable[Shaped]) -> Self:
        return self.replace(operands=tuple(o.holding(value) for o, value in zip(self.operands, values, strict=True)))

    # Several operands may hold one array, as when an epilogue reads what the steps walk. A primitive takes it once.

    @functools.cached_property
    def array_numbers(self) -> tuple[int, ...]:
        """For each operand, which of `values` it holds."""
        numbers: dict[ArrayId, int] = {}
        return tuple(numbers.setdefault(operand.array_id, len(numbers)) for operand in self.operands)

    def per_operand(self, per_array: Sequence[T]) -> list[T]:
        return [per_array[number] for number in self.array_numbers]

    def per_array(self, per_operand: Iterable[T]) -> list[T]:
        return list(dict(zip(self.array_numbers, per_operand, strict=True)).values())

    @property
    def values(self) -> list[jax.Array]:
        """What the primitive takes."""
        return self.per_array(self.operand_values)

    def with_values(self, values: Sequence[Shaped]) -> Self:
        # A jaxpr's literal reaches the rules as a Python number.
        arrays = [value if hasattr(value, "shape") else jnp.asarray(value) for value in values]
        assert len(arrays) == len(set(self.array_numbers))
        pairs = zip(self.operands, self.per_operand(arrays))
        return self.replace(operands=tuple(Operand(array, o.dims, o.handle, o.array_id) for o, array in pairs))

    def sharing(self, keys: Iterable[Hashable]) -> Self:
        """The operands with equal keys, which must hold equal values, count as one array, and no others do."""
        ids = collections.defaultdict[Hashable, ArrayId](ArrayId)
        pairs = zip(self.operands, keys, strict=True)
        return self.replace(operands=tuple(Operand(o.value, o.dims, o.handle, ids[key]) for o, key in pairs))

    def unshared(self) -> Self:
        """With one of `values` for each operand."""
        return self.sharing(range(len(self.operands)))

    def without_combine(self) -> Self:
        return self.replace(identity=None, combine=None, lift=None, share=None)

    def without_key(self) -> Self:
        return self.replace(key=None, keyed=(), sorted=False, unique=False, covers=False)

    def counter(self, axis: int, dtype: DTypeLike) -> Operand:
        """An operand whose view is the index along `axis`; `len(grid)` is the loop axis."""
        return Operand(jnp.zeros((), dtype), tuple(COUNT if a == axis else None for a in range(len(self.extents))))

    def shared(self, value: Shaped) -> Operand:
        return Operand(value, (None,) * len(self.extents))

    @property
    def extents(self) -> Shape:
        return (*self.grid, self.length)

    @property
    def places(self) -> int:
        """How many its key can name."""
        return math.prod(self.grid[axis] for axis in self.keyed)

    @property
    def grid_without_places(self) -> Shape:
        return tuple(1 if axis in self.keyed else extent for axis, extent in enumerate(self.grid))

    @property
    def grid_dims(self) -> Dims:
        """Those of an array that has a part for each point, and whose first dimensions are the grid."""
        return leading(range(len(self.grid)), len(self.extents))

    @property
    def abstract(self) -> Self:
        """The loop as a primitive's parameter: it holds no arrays."""
        return self.with_values([plain(value) for value in self.values])

    # What follows, up to `traced`, needs a traced loop.

    def functions(self) -> Iterator[tuple[str, Part]]:
        return ((name, self.part(name)) for name in STATE_COUNTS if getattr(self, name) is not None)

    def part(self, name: str) -> Part:
        part = self._combining_step if name == "step" and self.step is None else getattr(self, name)
        assert isinstance(part, Part), f"{name} is not traced"
        return part

    @functools.cached_property
    def _combining_step(self) -> Part:
        return self.part("combine").after(self.part("lift"))

    def span(self, views: Views) -> list[jax.Array]:
        """The start and the stop, each from 0 to `length`. Without bounds they are those two."""
        if self.bounds:
            return [clamp(bound, self.length) for bound in self.bounds(views)]
        return [jnp.asarray(edge, index_dtype(self.length)) for edge in (0, self.length)]

    def bound_axes(self) -> list[set[int]]:
        """The axes along which the start varies, and those of the stop."""
        return [set(self.axes_of(self.part("bounds").only([is_start, not is_start]))) for is_start in (True, False)]

    def axes_of(self, part: Part) -> list[int]:
        """The axes along which the views that `part` reads vary."""
        axes = range(len(self.extents))
        return [axis for axis in axes if any(self.operands[number].dims[axis] is not None for number in part.uses)]

    @property
    def state_avals(self) -> list[ShapedArray]:
        return self.part("enter").out_avals

    @property
    def final_count(self) -> int:
        return len(self.part("leave").jaxpr.outvars)

    @property
    def out_views(self) -> list[ShapedArray]:
        """The types of the finals, then of the stacked outputs, at one point."""
        return self.part("leave").out_avals + self.part("step").out_avals[len(self.state_avals) :]

    @property
    def out_dims(self) -> tuple[Dims, ...]:
        assert self.final_dims is not None and self.stacked_dims is not None
        return self.final_dims + self.stacked_dims

    @property
    def out_avals(self) -> list[ShapedArray]:
        pairs = zip(self.out_views, self.out_dims, strict=True)
        return [ShapedArray(full_shape(view.shape, dims, self.extents), view.dtype) for view, dims in pairs]

    @property
    def array_types(self) -> list[Shaped]:
        """Of all that it takes and gives."""
        return [*self.values, *self.out_avals]

    @property
    def effects(self) -> frozenset[Effect]:
        return frozenset(effect for _, part in self.functions() for effect in part.jaxpr.effects)

    def only(self, kept: Sequence[bool]) -> Self:
        """The same loop with fewer outputs. Its state stays whole, since a derivative may still need it."""
        finals, stacked = kept[: self.final_count], kept[self.final_count :]
        return self.replace(
            leave=self.part("leave").only(finals),
            step=self.step and self.part("step").only([True] * len(self.state_avals) + list(stacked)),
            final_dims=tuple(dims for dims, keep in zip(self.final_dims or (), finals) if keep),
            stacked_dims=tuple(dims for dims, keep in zip(self.stacked_dims or (), stacked) if keep),
        )

    @property
    def used_operands(self) -> list[int]:
        return sorted({number for _, part in self.functions() for number in part.uses})

    def pruned(self) -> Self:
        """Drops the operands that nothing reads, which renumbers the others."""
        used = self.used_operands
        parts = {name: Part(p.jaxpr, tuple(map(used.index, p.uses))) for name, p in self.functions()}
        return self.replace(operands=tuple(self.operands[number] for number in used), **parts)

    def traced(self) -> Self:
        """Turns every function into a `Part`. What they capture is appended to the operands."""
        loop = self
        for name, states in STATE_COUNTS.items():
            if name == "identity" and self.identity is self.enter:
                loop = loop.replace(identity=loop.enter)
            elif not isinstance(function := getattr(self, name), Part | None):
                loop = loop._trace(name, function, [loop.state_avals for _ in range(states)])
        count = len(loop.extents)
        if loop.final_dims is None:
            loop = loop.replace(final_dims=(loop.grid_dims,) * loop.final_count)
        if loop.stacked_dims is None:
            dims = leading([axis for axis in range(count) if axis not in loop.keyed], count)
            loop = loop.replace(stacked_dims=(dims,) * (len(loop.out_views) - loop.final_count))
        return loop

    def _trace(self, name: str, function: Function, states: list[list[ShapedArray]]) -> Self:
        # A ref cannot be an example, so it is captured each time.
        views = {number: operand.view for number, operand in enumerate(self.operands) if not is_ref(operand.value)}

        def of_arrays(given: dict[int, jax.Array], *states: Arrays) -> list[jax.Array]:
            arrays = [given.get(number, value) for number, value in enumerate(self.operand_values)]
            return list(function(Views(self.operands, arrays), *states))

        closed, _ = meshless.trace(of_arrays, views, *states)
        jaxpr, loop, captured = closed.jaxpr, self, []
        for value in closed.consts:
            known = (n for n, o in enumerate(loop.operands) if o.value is value and o.dims == loop.shared(value).dims)
            captured.append(next(known, len(loop.operands)))
            if captured[-1] == len(loop.operands):
                loop, _ = loop.with_operand(loop.shared(value))
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        info = jaxpr.debug_info.with_unknown_names()
        opened = Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)
        part = Part(opened, (*captured, *views))
        return loop.replace(**{name: part.only([True] * len(jaxpr.outvars))})

    @property
    def primitive(self) -> Primitive:
        return scatter_p if self.key is not None else fold_p

    def bindable(self) -> Self:
        """Traced, with only the operands that it reads, and with each of their arrays once among `values`."""
        loop = self.traced().pruned()
        return loop.sharing(map(id, loop.operand_values))

    def bind(self) -> list[jax.Array]:
        """The finals, then the stacked outputs, from one device's arrays. `dispatch` takes any arrays.

        Inside `shard_map`, the operands are cast to vary along the same axes; the transposes of those casts sum the
        gradients of replicated values, once.
        """
        loop = self.bindable()
        values = loop.values
        if meshless.in_body() and any(map(meshless.sharded_dims, values)):
            values = list(map(meshless.forget, values))
        values = meshless.alike(values, meshless.collective_axes(loop.effects))
        return list(loop.primitive.bind(*values, loop=loop.abstract))

    @property
    def title(self) -> str:
        """Safe to print and to store."""
        return "".join(filter(str.isprintable, self.name[:_LONGEST_NAME])) + " derivative" * self.derivative

    def __repr__(self) -> str:
        return f"Loop(grid={self.grid}, length={self.length})"


L = TypeVar("L", bound=Loop)  # A rewrite keeps the kind of loop that it is given.


def is_narrow_float(dtype: DType) -> bool:
    return jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4


def wide(dtype: DType) -> DType:
    """The dtype in which values of `dtype` are summed."""
    return np.dtype(np.float32) if is_narrow_float(dtype) else dtype


def is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref)


def plain(array: Shaped) -> ShapedArray:
    """The shape and dtype of an array or of its type, without weakness or sharding."""
    return ShapedArray(array.shape, array.dtype)
