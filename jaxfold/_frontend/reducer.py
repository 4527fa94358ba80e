"""A pytree of reducers, traced for one type of element."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax

from jaxfold._frontend.arguments import taking
from jaxfold._frontend.shares import DerivedShare, derive
from jaxfold._frontend.tracing import Traced, Type, applied, fit, leaves_like, next_state, strong
from jaxfold._reducer import Reducer
from jaxfold._types import Arrays, Tree


class TracedReducer:
    """A pytree of reducers as one reducer, whose state is a flat list. `position` is None unless `positional`.

    The leaves of `state` come first in that list, and then those of the summaries that `regroup` asks for.
    """

    def __init__(self, reducer: Tree, element: Tree) -> None:
        reducers, self._nesting = jax.tree.flatten(reducer)
        if not reducers or not all(isinstance(leaf, Reducer) for leaf in reducers):
            raise TypeError(f"reducer must be a jaxfold.Reducer or a pytree of them, got {reducer!r}")
        self.positional = any(each.positional for each in reducers)
        self.has_update = any(each.update is not None for each in reducers)

        position = Type((), jax.dtypes.canonicalize_dtype(int)) if self.positional else None
        self._lift = Traced("lift", lambda *given: [_lifted(each, *given) for each in reducers], element, position)
        states = jax.tree.map(strong, self._lift.result)
        self._structure, self._count = jax.tree.structure(states), len(jax.tree.leaves(states))
        self.state = jax.tree.unflatten(self._nesting, states)

        self._members = [_Member(each, state, element, position) for each, state in zip(reducers, states)]
        self._summaries = [member.summary for member in self._members if member.summary is not None]
        self.types: list[Type] = jax.tree.leaves([states, [summary.types for summary in self._summaries]])
        # A wrong identity is reported first: it says more about a missing `lift` than an error inside `combine` does.
        self.identity: Callable[[], list[jax.Array]] = Traced("identity", self._identity)
        self._steps = [member.traced() for member in self._members]

    @functools.cached_property
    def _derived(self) -> list[DerivedShare | None]:
        """For each member that was given no `share`, the one that follows from its `combine`."""
        pairs = zip(self._members, self._steps)
        return [derive(steps.combine.closed) if member.may_derive else None for member, steps in pairs]

    @property
    def has_share(self) -> bool:
        return all(member.has_share or derived for member, derived in zip(self._members, self._derived))

    @property
    def derived_pivots(self) -> list[int]:
        """The leaves that a derived share holds fixed. Its derivatives are right only if the result ignores them."""
        numbers = map(jax.tree.leaves, self._split(range(self._count)))
        return [own[leaf] for own, derived in zip(numbers, self._derived) if derived for leaf in derived.pivots]

    def _identity(self) -> list[jax.Array]:
        leaves = [leaf for member in self._members for leaf in member.identity()]
        leaves += [leaf for summary in self._summaries for leaf in summary.identity()]
        return [fit("identity", leaf, target) for leaf, target in zip(leaves, self.types)]

    def _split(self, leaves: Sequence[object]) -> list[Tree]:
        """The state of each member."""
        return jax.tree.unflatten(self._structure, leaves[: self._count])

    def _summarised(self, leaves: Arrays) -> list[Arrays]:
        """The leaves of each member's summary."""
        rest = iter(leaves[self._count :])
        return [
            [] if member.summary is None else [next(rest) for _ in member.summary.types] for member in self._members
        ]

    def unflatten(self, leaves: Arrays) -> Tree:
        return jax.tree.unflatten(self._nesting, self._split(leaves))

    def lift(self, element: Tree, position: jax.Array | None) -> list[jax.Array]:
        parts = self._lift(element, position)
        pairs = zip(self._members, parts)
        summaries = [member.summary.lift(part, None) for member, part in pairs if member.summary is not None]
        return [leaf.astype(leaf.dtype) for leaf in jax.tree.leaves([parts, summaries])]

    def combine(self, first: Arrays, second: Arrays) -> list[jax.Array]:
        leaves: list[jax.Array] = []
        summaries: list[jax.Array] = []
        sides = zip(self._split(first), self._split(second), self._summarised(first), self._summarised(second))
        for member, steps, (a, b, of_a, of_b) in zip(self._members, self._steps, sides):
            leaves += steps.combine(a, b) if steps.merge is None else steps.merge(a, b, of_b)
            if member.summary is not None:
                summaries += member.summary.combine(of_a, of_b)
        return leaves + summaries

    def update(self, state: Arrays, element: Tree, position: jax.Array | None) -> list[jax.Array]:
        needs_lift = self._summaries or any(steps.update is None for steps in self._steps)
        parts = self._lift(element, position) if needs_lift else [None] * len(self._members)
        leaves: list[jax.Array] = []
        for steps, old, part in zip(self._steps, self._split(state), parts):
            leaves += steps.combine(old, part) if steps.update is None else steps.update(old, element, position)
        for member, old, part in zip(self._members, self._summarised(state), parts):
            if member.summary is not None:
                leaves += member.summary.update(old, part, None)
        return leaves

    def share(self, part: Arrays, total: Arrays) -> list[jax.Array]:
        sides = zip(self._members, self._derived, self._split(part), self._split(total))
        leaves = [leaf for member, derived, a, b in sides for leaf in (derived or member.share)(a, b)]
        return [fit("the result of share", leaf, target) for leaf, target in zip(leaves, self.types)]

    def finish(self, state: Arrays) -> Tree:
        results = [member.finish(final) for member, final in zip(self._members, self._split(state))]
        return jax.tree.unflatten(self._nesting, results)


class _Steps(NamedTuple):
    """The functions of one reducer that give the leaves of a new state."""

    combine: Traced
    merge: Traced | None
    update: Traced | None  # It is given the position even if it is not positional.


class _Member:
    """One reducer of the pytree, with the types of its state, of an element and of a position."""

    def __init__(self, reducer: Reducer, state: Tree, element: Tree, position: Type | None) -> None:
        self._reducer, self._state, self._element, self._position = reducer, state, element, position
        self.has_share, self.may_derive = reducer.share is not None, not reducer.share and not reducer.regroup
        self.summary = None if reducer.regroup is None else TracedReducer(reducer.regroup[0], state)

    def identity(self) -> list[object]:
        identity = self._reducer.identity
        if callable(identity):
            identity = taking("identity", identity, "types")(self._state)
        return leaves_like("identity", identity, "the state that lift returns", self._state)

    def traced(self) -> _Steps:
        reducer, state = self._reducer, self._state
        combine = self._trace("combine", taking("combine", reducer.combine, "a", "b"), state)
        merge = update = None
        if reducer.regroup is not None and self.summary is not None:
            regroup = taking("regroup", reducer.regroup[1], "a", "b", "summary")
            merge = self._trace("regroup", regroup, state, self.summary.state)
        if reducer.update is not None:
            function = _given_position(reducer, "update", reducer.update, "state", "element")
            update = self._trace("update", function, self._element, self._position)
        return _Steps(combine, merge, update)

    def _trace(self, name: str, function: Callable[..., Tree], *others: Tree) -> Traced:
        checked = lambda *given: next_state(name, function(*given), self._state, "lift sets the type of the state")
        return Traced(name, checked, self._state, *others)

    def share(self, part: Tree, total: Tree) -> list[object]:
        assert self._reducer.share is not None
        share = taking("share", self._reducer.share, "part", "total")(part, total)
        return leaves_like("the result of share", share, "the state", self._state)

    def finish(self, state: Tree) -> Tree:
        return state if self._reducer.finish is None else applied("finish", self._reducer.finish, state)


def _lifted(reducer: Reducer, element: Tree, position: jax.Array | None) -> Tree:
    if reducer.lift is None:
        return element
    return _given_position(reducer, "lift", reducer.lift, "element")(element, position)


def _given_position(
    reducer: Reducer, name: str, function: Callable[..., Tree], *parameters: str
) -> Callable[..., Tree]:
    """`function` with the position as a last argument, which reaches it only if the reducer is positional."""
    if reducer.positional:
        return taking(name, function, *parameters, "position")
    return lambda *arguments: taking(name, function, *parameters)(*arguments[:-1])
