"""`Loop`, the one parameter of both primitives. At every point of its grid it means:

    state = enter(views)
    start, stop = bounds(views)
    for position in range(max(start, 0), min(stop, length)):      # backwards if `reverse`
        if guard(views) and key(views) == this point's indices along `keyed`:
            *state, *stacked[position] = step(views, state)
    finals = leave(views, state)

`views` holds each operand indexed at the point and the position. Stacked outputs are zero where no step ran.
A loop with a key is a scatter: each step visits the one point that its key names, and none if that is out of range.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal, NamedTuple, Self, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Jaxpr, JaxprEqn, Primitive
from jax.interpreters import partial_eval as pe

from jaxfold._config.tuning import Tuning, entered
from jaxfold._jaxpr.dependencies import Dependencies, dependents, inputs_read
from jaxfold._loop import meshless
from jaxfold._loop.dims import COUNT, Dims, full_shape, leading, view_shape
from jaxfold._types import Shape

fold_p = Primitive("jaxfold_fold")
scatter_p = Primitive("jaxfold_scatter")
fold_p.multiple_results = scatter_p.multiple_results = True

# `function(views, *states)` returns a flat sequence of arrays; `views` and each state are flat sequences too.
# It may be any JAX function until the loop is traced, and is a `Part` from then on.
Function = Callable[..., Sequence[Any]]

T = TypeVar("T")

_LONGEST_NAME = 80

# How many states each function takes.
STATE_COUNTS = dict(enter=0, bounds=0, guard=0, key=0, step=1, leave=1, identity=0, combine=2, lift=0, share=2)


@dataclasses.dataclass(frozen=True, eq=False)
class Part:
    """A traced function of a loop. The jaxpr takes the views numbered in `uses`, then the states."""

    jaxpr: Jaxpr
    uses: tuple[int, ...]

    def arguments(self, views: Sequence[T] | Mapping[int, T], *states: Sequence[T]) -> list[T]:
        return [views[number] for number in self.uses] + [leaf for state in states for leaf in state]

    def __call__(self, views: Sequence[Any], *states: Sequence[Any]) -> list[Any]:
        arguments = self.arguments(views, *states)
        if meshless.in_body() or not any(map(meshless.is_split, arguments)):
            return [jnp.asarray(result) for result in meshless.evaluate(self.jaxpr, (), *arguments)]
        # The jaxpr knows no mesh, but a loop of no steps gives its results their types.
        operands = tuple(Operand(jnp.asarray(argument), (None,)) for argument in arguments)
        leave = Part(self.jaxpr, tuple(range(len(operands))))
        return Loop(grid=(), length=0, operands=operands, leave=leave, implementation="xla").bind()

    @property
    def out_avals(self) -> list[ShapedArray]:
        return [plain(var.aval) for var in self.jaxpr.outvars]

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

    def rebuilt(self, inputs: Sequence[Any], results: Sequence[Any], eqns: Sequence[JaxprEqn]) -> Part:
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


class Operand(NamedTuple):
    value: Any  # An array; only its type once the loop is a primitive's parameter.
    dims: Dims

    @property
    def view(self) -> ShapedArray:
        return ShapedArray(view_shape(self.value.shape, self.dims), self.value.dtype)


def no_state(views: Sequence[Any]) -> list[Any]:
    return []


def keep_state(views: Sequence[Any], state: Sequence[Any]) -> list[Any]:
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

    # The lengths of sums that a loop and its derivatives all compute, and must round alike; 2 stands for an addition.
    recomputed: tuple[int, ...] = ()

    # Promises about the keys of the steps that run. Breaking one may give wrong values but never a wild access.
    unique: bool = False
    sorted: bool = False
    covers: bool = False  # Every point is visited and `step` ignores the entered state.
    deterministic: bool = True

    implementation: Literal["kernel", "xla"] | None = None
    name: str = ""  # For people. It holds the user's text.
    derivative: bool = False  # For people too.
    tuning: Tuning | None = dataclasses.field(default_factory=entered, compare=False)  # That it was traced under.

    # Set only while binding, and lost with any change: each operand that is the same array as a walked one, with it.
    twins: tuple[tuple[int, int], ...] = ()

    def replace(self, **changes: Any) -> Self:
        if self.step is None and "step" not in changes and changes.get("lift", self.lift) is None:
            changes["step"] = self.part("step")
        return dataclasses.replace(self, **{"twins": (), **changes})

    def with_values(self, values: Sequence[Any]) -> Self:
        # A jaxpr's literal reaches the rules as a Python number.
        arrays = [value if hasattr(value, "shape") else jnp.asarray(value) for value in values]
        return self.replace(operands=tuple(Operand(a, o.dims) for a, o in zip(arrays, self.operands, strict=True)))

    def with_operands(self, *operands: Operand) -> Self:
        """Appends operands. Parts that are already traced stay valid."""
        return self.replace(operands=self.operands + operands)

    def without_combine(self) -> Self:
        return self.replace(identity=None, combine=None, lift=None, share=None)

    def without_key(self) -> Self:
        return self.replace(key=None, keyed=(), sorted=False, unique=False, covers=False)

    def counter(self, axis: int, dtype: Any) -> Operand:
        """An operand whose view is the index along `axis`; `len(grid)` is the loop axis."""
        return Operand(jnp.zeros((), dtype), tuple(COUNT if a == axis else None for a in range(len(self.extents))))

    def shared(self, value: Any) -> Operand:
        return Operand(value, (None,) * len(self.extents))

    @property
    def extents(self) -> Shape:
        return (*self.grid, self.length)

    @property
    def values(self) -> list[Any]:
        return [operand.value for operand in self.operands]

    @property
    def abstract(self) -> Self:
        """The loop as a primitive's parameter: it holds no arrays."""
        return self.with_values([plain(value) for value in self.values])

    def functions(self) -> Iterator[tuple[str, Any]]:
        return ((name, getattr(self, name)) for name in STATE_COUNTS if getattr(self, name) is not None)

    # What follows, up to `traced`, needs a traced loop.

    def part(self, name: str) -> Part:
        part = self._combining_step if name == "step" and self.step is None else getattr(self, name)
        assert isinstance(part, Part), f"{name} is not traced"
        return part

    @functools.cached_property
    def _combining_step(self) -> Part:
        return self.part("combine").after(self.part("lift"))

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
    def effects(self) -> frozenset[Any]:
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
        for name, function in self.functions():
            if not isinstance(function, Part):
                states = [loop.state_avals for _ in range(STATE_COUNTS[name])]
                loop = loop._trace(name, function, states)
        count = len(loop.extents)
        if loop.final_dims is None:
            loop = loop.replace(final_dims=(leading(range(count - 1), count),) * loop.final_count)
        if loop.stacked_dims is None:
            dims = leading([axis for axis in range(count) if axis not in loop.keyed], count)
            loop = loop.replace(stacked_dims=(dims,) * (len(loop.out_views) - loop.final_count))
        return loop

    def _trace(self, name: str, function: Function, states: list[list[ShapedArray]]) -> Self:
        # A ref cannot be an example, so it is captured each time.
        views = {number: operand.view for number, operand in enumerate(self.operands) if not is_ref(operand.value)}

        def of_arrays(given: dict[int, jax.Array], *states: Sequence[jax.Array]) -> list[jax.Array]:
            return list(function([given.get(number, value) for number, value in enumerate(self.values)], *states))

        closed, _ = meshless.trace(of_arrays, views, *states)
        jaxpr, loop, captured = closed.jaxpr, self, []
        for value in closed.consts:
            known = (n for n, o in enumerate(loop.operands) if o.value is value and o.dims == loop.shared(value).dims)
            captured.append(next(known, len(loop.operands)))
            if captured[-1] == len(loop.operands):
                loop = loop.with_operands(loop.shared(value))
        inputs = [*jaxpr.constvars, *jaxpr.invars]
        info = jaxpr.debug_info.with_unknown_names()
        opened = Jaxpr([], inputs, jaxpr.outvars, jaxpr.eqns, jaxpr.effects, info)
        part = Part(opened, (*captured, *views))
        return loop.replace(**{name: part.only([True] * len(jaxpr.outvars))})

    @property
    def primitive(self) -> Primitive:
        return scatter_p if self.key is not None else fold_p

    def bind(self) -> list[Any]:
        """Applies the loop to its operands and returns the finals, then the stacked outputs."""
        from jaxfold._loop import binding  # It needs the rewrites, which bind nested loops.

        return binding.bind(self.traced().pruned())

    @property
    def title(self) -> str:
        """Safe to print and to store."""
        return "".join(filter(str.isprintable, self.name[:_LONGEST_NAME])) + " derivative" * self.derivative

    def __repr__(self) -> str:
        return f"Loop(grid={self.grid}, length={self.length})"


L = TypeVar("L", bound=Loop)  # A rewrite keeps the kind of loop that it is given.


def wide(dtype: np.dtype[np.generic]) -> np.dtype[np.generic]:
    """The dtype in which values of `dtype` are summed."""
    return np.dtype(np.float32) if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4 else dtype


def stand_ins(arrays: Iterable[ShapedArray]) -> list[jax.ShapeDtypeStruct]:
    """A new object for each, to follow operands through a rewrite by `id`. Equal types may be one object."""
    return [jax.ShapeDtypeStruct(array.shape, array.dtype) for array in arrays]


def is_ref(value: object) -> bool:
    return isinstance(value, jax.Ref)


def plain(array: Any) -> ShapedArray:
    """The shape and dtype of an array or of its type, without weakness or sharding."""
    return ShapedArray(array.shape, array.dtype)
