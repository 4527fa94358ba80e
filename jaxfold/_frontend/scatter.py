"""`scatter`."""

import dataclasses
import operator
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._frontend.arguments import as_array, as_array_for, as_arrays, broadcasts_to, taking
from jaxfold._frontend.combiners import (
    NEUTRAL,
    OPERATIONS,
    is_associative,
    is_float_product,
    named_combiner,
)
from jaxfold._frontend.draft import Draft, Reader, tree_reader
from jaxfold._frontend.names import call_name
from jaxfold._frontend.places import Places
from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Traced, Type, describe, fit, leaves_like, type_of
from jaxfold._loop import meshless
from jaxfold._loop.dims import view_shape
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Loop, is_narrow_float
from jaxfold._types import Arrays, Implementation, Tree
from jaxfold._validation import check_flags

# A float32 copy of a 16-bit operand costs more than sorting the updates once there are this many places for each
# update, unless the operand is so small that neither matters.
_PLACES_PER_SORTED_UPDATE = 8
_SMALL_OPERAND = 2**15


def scatter(
    operand: Tree,
    indices: object,
    updates: Tree,
    combine: str | Callable[[Tree, Tree], Tree] = "set",
    *,
    axis: int | Sequence[int] = 0,
    where: object = None,
    unique_indices: bool = False,
    promise_in_bounds: bool = False,
    deterministic: bool = True,
    implementation: Implementation = None,
) -> Tree:
    """Runs `result[indices[i]] = combine(result[indices[i]], updates[i])` for each position `i`, in row-major order.

    Args:
        operand: A pytree of arrays. Places that are not hit keep their bits. It is updated in place if donated.
        indices: An int array, or a tuple of them that broadcast together. Negative or too large ones are dropped.
        updates: Each leaf is a scalar, or has the dimensions of the positions where NumPy's indexing puts them.
        combine: "set", "add", "mul", "min", "max", or any function from the old slice and an update to the new slice.
        axis: The first of the consecutive axes that `indices` address, or a tuple with one axis for each.
        where: Booleans that broadcast to the positions; false ones are dropped.
        unique_indices: A promise that no place is hit twice.
        promise_in_bounds: A promise that every index is in range.
        deterministic: False allows any order and rounding at each update, for an associative, commutative combiner.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    check_flags(unique_indices=unique_indices, promise_in_bounds=promise_in_bounds, deterministic=deterministic)
    leaves, structure = jax.tree.flatten(as_arrays("operand", operand))
    if not leaves:
        raise ValueError(f"operand must hold at least one array, got {operand!r}")
    places = Places(leaves, indices, axis, where)
    if meshless.in_body() and places.are_few and combine == "add" and all(map(_adds_exactly, leaves)):
        pairs = zip(leaves, leaves_like("updates", updates, "operand", operand))
        return jax.tree.unflatten(structure, [places.add(leaf, _named_update(places, leaf, u)) for leaf, u in pairs])
    if meshless.in_body() and places.are_few:
        # Inside a step, the whole operand would be copied. JAX's own indexing costs only what it touches.
        touched = jax.tree.unflatten(structure, list(map(places.gathered, leaves)))
        leaders = places.leaders()
        scattered = scatter(
            touched,
            leaders,
            updates,
            combine,
            axis=places.first,
            deterministic=deterministic,
            implementation=implementation,
        )
        new = jax.tree.leaves(scattered)
        return jax.tree.unflatten(structure, [places.put(*pair, leaders) for pair in zip(leaves, new)])
    name = f"scatter {combine}" if isinstance(combine, str) else call_name("scatter", combine)
    flags = map(bool, (unique_indices, promise_in_bounds, deterministic))
    call = _Scatter(name, leaves, places, implementation, *flags)
    if callable(combine):

        def flat(old: Arrays, update: Tree) -> list[object]:
            new = taking("combine", combine, "old", "update")(jax.tree.unflatten(structure, old), update)
            return leaves_like("the result of combine", new, "operand", operand)

        return jax.tree.unflatten(structure, call.with_function(flat, as_arrays("updates", updates)))
    if not isinstance(combine, str) or combine not in OPERATIONS:
        kind = ValueError if isinstance(combine, str) else TypeError
        raise kind(f"combine must be one of {list(OPERATIONS)} or a function, got {combine!r}")
    pairs = zip(leaves, leaves_like("updates", updates, "operand", operand))
    return jax.tree.unflatten(structure, call.with_name(combine, [_named_update(places, *pair) for pair in pairs]))


def _adds_exactly(leaf: jax.Array) -> bool:
    """Whether JAX's own indexed add means the same. In that form, a fold sees that its step only adds."""
    return leaf.dtype != bool and not is_narrow_float(leaf.dtype)


def _named_update(places: Places, leaf: jax.Array, value: object) -> jax.Array:
    update = as_array("updates", value) if leaf.dtype == bool else as_array_for("updates", value, leaf.dtype)
    for kind in (jnp.inexact, jnp.complexfloating):
        if jnp.issubdtype(update.dtype, kind) and not jnp.issubdtype(leaf.dtype, kind):
            raise TypeError(f"updates of dtype {update.dtype} do not fit an operand of dtype {leaf.dtype}; cast them")
    expected = places.read_shape(leaf)
    if update.ndim and (update.ndim != len(expected) or not broadcasts_to(update.shape, expected)):
        raise ValueError(
            f"updates must be a scalar, or have the rank of {expected} and broadcast to it, for an operand of shape "
            f"{leaf.shape} and indices of shape {places.positions}; got shape {update.shape}"
        )
    return update


@dataclasses.dataclass(frozen=True)
class _Scatter:
    call_name: str
    leaves: list[jax.Array]
    places: Places
    implementation: Implementation
    unique: bool
    in_bounds: bool
    deterministic: bool

    @property
    def slices(self) -> list[Type]:
        return [Type(self.places.slice_shape(leaf), leaf.dtype) for leaf in self.leaves]

    def with_function(self, combine: Callable[[Arrays, Tree], Sequence[object]], updates: Tree) -> list[jax.Array]:
        loop, old, update, update_type = self._loop(updates)

        def fitted(old: Arrays, update: Tree) -> list[jax.Array]:
            return [fit("the result of combine", *pair) for pair in zip(combine(old, update), self.slices)]

        step = Traced("combine", fitted, self.slices, update_type)
        covers = not any(step.reads()[: len(self.leaves)]) and self.places.covers(self.unique and self.in_bounds)
        blank = lambda views: [jnp.zeros(piece.shape, piece.dtype) for piece in self.slices]
        loop = loop.replace(
            enter=blank if covers else old, step=lambda views, state: step(state, update(views)), covers=covers
        )
        return dispatch(loop)

    def with_name(self, name: str, updates: list[jax.Array]) -> list[jax.Array]:
        if not all(is_associative(name, *pair) for pair in zip(self.leaves, updates)):
            return self._with_casts(name, updates)
        narrow = [leaf.size for leaf in self.leaves if is_narrow_float(leaf.dtype)] if name in NEUTRAL else []
        few = (
            not self.places.is_symbolic
            and sum(narrow) > _SMALL_OPERAND
            and self.places.length * _PLACES_PER_SORTED_UPDATE < self.places.count
        )
        round_each_update = self.unique or (few and (not self.deterministic or self.places.length < 2))
        if few and not round_each_update:
            return self._by_groups(name, updates)

        loop, old, update, update_type = self._loop(updates)
        # A product that keeps its range needs tables besides the operand, so with few updates it goes in order instead.
        in_order = self.deterministic and not self.unique and any(is_float_product(name, leaf) for leaf in self.leaves)
        keep_range = (
            in_order
            and not self.places.is_symbolic
            and self.places.length >= self.places.count
            and not round_each_update
        )
        combiners = [
            named_combiner(name, piece, round_each_update=round_each_update, keep_range=keep_range)
            for piece in self.slices
        ]
        reducers = [combiner.reducer.on(operator.itemgetter(n)) for n, combiner in enumerate(combiners)]
        reducer = TracedReducer(reducers, update_type)

        def enter(views: Views) -> list[jax.Array]:
            state = jax.tree.leaves([combiner.enter(piece) for combiner, piece in zip(combiners, old(views))])
            return state + reducer.identity()[len(state) :]

        def leave(views: Views, state: Arrays) -> list[jax.Array]:
            finals = zip(combiners, old(views), reducer.unflatten(state))
            return [combiner.leave(piece, final) for combiner, piece, final in finals]

        if reducer.has_share:
            loop = loop.replace(
                lift=lambda views: reducer.lift(update(views), None),
                share=lambda views, part, total: reducer.share(part, total),
            )
        if keep_range or not in_order:
            loop = loop.replace(
                identity=lambda views: reducer.identity(),
                combine=lambda views, first, second: reducer.combine(first, second),
            )
        loop = loop.replace(
            enter=enter, step=lambda views, state: reducer.update(state, update(views), None), leave=leave
        )
        return dispatch(loop)

    def _with_casts(self, name: str, updates: list[jax.Array]) -> list[jax.Array]:
        """Applies the operation, then the cast, one update at a time, to the leaves that need such care."""
        if name == "set" or len(updates) == 1:
            return self.with_function(lambda old, update: list(map(OPERATIONS[name], old, update)), updates)
        calls = (dataclasses.replace(self, leaves=[leaf]) for leaf in self.leaves)
        return [call.with_name(name, [update])[0] for call, update in zip(calls, updates)]

    def _by_groups(self, name: str, updates: list[jax.Array]) -> list[jax.Array]:
        """Applies the updates of each place in float32, at the first of them, and stores only those."""
        places, leaders = self.places, self.places.leaders()

        def start(leaf: jax.Array) -> jax.Array:
            """A sum may be regrouped, but a product keeps its range only if it starts from the old value."""
            shape = places.read_shape(leaf, (places.length,))
            dtype = np.float32 if is_narrow_float(leaf.dtype) else leaf.dtype
            if name == "add":
                return jnp.zeros(shape, dtype)
            return places.gathered(leaf).astype(dtype)

        starts = list(map(start, self.leaves))
        totals = scatter(starts, leaders, updates, name, axis=places.first, implementation=self.implementation)
        return scatter(
            self.leaves,
            places.indices,
            [total.reshape(places.read_shape(leaf)) for total, leaf in zip(totals, self.leaves)],
            "add" if name == "add" else "set",
            axis=places.axes,
            where=leaders == jnp.arange(places.length).reshape(places.positions),
            unique_indices=True,
            implementation=self.implementation,
        )

    def _loop(self, updates: Tree) -> tuple[Loop, Reader, Reader, Tree]:
        """The loop without its step, readers of the old slices and of an update, and the type of an update."""
        places = self.places
        draft = Draft(self.call_name, places.grid, places.positions, self.implementation)
        old = [draft.add(leaf, grid=places.axes) for leaf in self.leaves]
        keys = [places.reader(draft, index) for index in places.indices]
        where = None if places.where is None else places.reader(draft, places.where)
        leaves, structure = jax.tree.flatten(updates)
        for leaf in leaves:
            sizes = leaf.shape[places.walked.start : places.walked.stop]
            if leaf.ndim and (len(sizes) < len(places.positions) or not broadcasts_to(sizes, places.positions)):
                raise ValueError(
                    f"each leaf of updates must be a scalar or have the positions of indices, {places.positions}, "
                    f"from dimension {places.first} on; got {describe(leaf)}"
                )
        update = tree_reader(structure, [draft.add(leaf, walked=places.walked if leaf.ndim else ()) for leaf in leaves])
        update_type = jax.tree.unflatten(
            structure, [type_of(leaf, view_shape(leaf.shape, (*places.walked,))) for leaf in leaves]
        )
        loop = draft.loop.replace(
            key=lambda views: [read(views) for read in keys],
            guard=None if where is None else lambda views: [where(views)],
            keyed=tuple(range(len(places.axes))),
            final_dims=((*places.axes, None),) * len(self.leaves),
            unique=self.unique,
            deterministic=self.deterministic,
        )
        return loop, lambda views: [read(views) for read in old], update, update_type
