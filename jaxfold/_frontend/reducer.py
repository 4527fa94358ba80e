"""`Reducer`, and a pytree of reducers traced for one type of element."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxfold._frontend.arguments import check_flags, check_function, taking
from jaxfold._frontend.tracing import Traced, Type, applied, fit, leaves_like, next_state, strong

Leaves = Sequence[Any]


@dataclasses.dataclass(frozen=True, eq=False)
class Reducer:
    """An associative way to summarise elements: `finish(combine(... combine(identity, lift(x0)) ..., lift(xn)))`.

    Attributes:
        combine: Merges two states, the earlier one first. It must be associative. The second state always holds at
            least one element.
        identity: The neutral state. Its leaves are broadcast and cast to the state's. It may also be a function from
            the state's `jax.ShapeDtypeStruct`s to such a pytree.
        lift: From an element to a state, which fixes the state's shapes and dtypes. By default the element itself.
        finish: From a state to the result. By default the state itself.
        commutative: Whether `combine` may take states out of order.
        positional: Whether `lift` and `update` take the element's position as their last argument.
        update: `update(state, element)`, a faster equivalent of `combine(state, lift(element))`.
        share: `share(part, total)`, what the state `part` contributes to a state `total` that includes it, as a state.
            The leaves of `total` that it does not read must be the sums of the shares of all the parts, and the
            derivative of the result must follow from summing the shares' derivatives with `total` held fixed.
            So must a leaf that it reads, if that leaf's share depends on `part` and not on the leaf itself.
            Kernels then fold whole blocks at once, and gradients store no states.
        regroup: `(summary, merge)`, for a state that cannot hold all that a long run of elements does to an earlier
            state. `summary` is a reducer whose elements are this one's lifted elements, and `merge(a, b, state)` equals
            `combine(a, b)`, given the state of `summary` over the elements of `b`. Only a kernel that cuts the axis
            into pieces pays for them, and `init` and `return_state` leave the summary out. It excludes `share`.

    `jaxfold.check_reducer` tries these laws on sample elements.
    """

    combine: Callable[[Any, Any], Any]
    identity: Any
    lift: Callable[..., Any] | None = None
    finish: Callable[[Any], Any] | None = None
    _: dataclasses.KW_ONLY
    commutative: bool = False
    positional: bool = False
    update: Callable[..., Any] | None = None
    share: Callable[[Any, Any], Any] | None = None
    regroup: "tuple[Reducer, Callable[[Any, Any, Any], Any]] | None" = None

    def __post_init__(self) -> None:
        check_function("combine", self.combine)
        for name in ("lift", "finish", "update", "share"):
            check_function(name, getattr(self, name), optional=True)
        check_flags(commutative=self.commutative, positional=self.positional)
        if self.positional and self.lift is None:
            raise ValueError("positional=True needs a lift(element, position)")
        match self.regroup:
            case None:
                pass
            case (Reducer(positional=False, regroup=None), merge) if callable(merge):
                if self.share:
                    raise ValueError("regroup and share exclude each other")
            case _:
                raise TypeError(
                    "regroup must be a pair of a Reducer, not positional and without regroup, and a function; "
                    f"got {self.regroup!r}"
                )


class TracedReducer:
    """A pytree of reducers as one reducer, whose state is a flat list. `position` is None unless `positional`.

    The leaves of `state` come first in that list, and then those of the summaries that `regroup` asks for.
    """

    def __init__(self, reducer: Any, element: Any) -> None:
        self._reducers, self._nesting = jax.tree.flatten(reducer)
        if not self._reducers or not all(isinstance(leaf, Reducer) for leaf in self._reducers):
            raise TypeError(f"reducer must be a jaxfold.Reducer or a pytree of them, got {reducer!r}")
        self.commutative = all(member.commutative for member in self._reducers)
        self.positional = any(member.positional for member in self._reducers)
        self.has_share = all(member.share for member in self._reducers)

        position = Type((), jax.dtypes.canonicalize_dtype(int)) if self.positional else None
        self._lift = Traced("lift", self._lift_each, element, position)
        self._states = jax.tree.map(strong, self._lift.result)
        self.state = jax.tree.unflatten(self._nesting, self._states)
        self._count = len(jax.tree.leaves(self._states))
        self._summaries = [
            member.regroup and TracedReducer(member.regroup[0], state)
            for member, state in zip(self._reducers, self._states)
        ]
        self.types: list[Type] = jax.tree.leaves(
            [self._states, [summary and summary.types for summary in self._summaries]]
        )
        self.identity = Traced("identity", self._identity_each)
        self._combines = [
            Traced("combine", _checked("combine", member.combine, state, "a", "b"), state, state)
            for member, state in zip(self._reducers, self._states)
        ]
        self._merges = [
            member.regroup
            and summary
            and Traced(
                "regroup",
                _checked("regroup", member.regroup[1], state, "a", "b", "summary"),
                state,
                state,
                summary.state,
            )
            for member, state, summary in zip(self._reducers, self._states, self._summaries)
        ]
        self._updates = [
            member.update
            and Traced(
                "update",
                _checked("update", member.update, state, "state", "element", *_extra(member, "position")),
                state,
                element,
                *_extra(member, position),
            )
            for member, state in zip(self._reducers, self._states)
        ]

    def _lift_each(self, element: Any, position: Any) -> list[Any]:
        return [_lifted(member, element, position) for member in self._reducers]

    def _identity_each(self) -> list[Any]:
        leaves = []
        for member, state in zip(self._reducers, self._states):
            identity = (
                taking("identity", member.identity, "types")(state) if callable(member.identity) else member.identity
            )
            leaves += leaves_like("identity", identity, "the state that lift returns", state)
        leaves += [leaf for summary in self._summaries if summary for leaf in summary.identity()]
        return [fit("identity", leaf, target) for leaf, target in zip(leaves, self.types)]

    def _split(self, leaves: Leaves) -> list[Any]:
        return jax.tree.unflatten(jax.tree.structure(self._states), leaves[: self._count])

    def _summarised(self, leaves: Leaves) -> list[Leaves]:
        """The leaves of each member's summary."""
        rest = iter(leaves[self._count :])
        return [[next(rest) for _ in summary.types] if summary else [] for summary in self._summaries]

    def unflatten(self, leaves: Leaves) -> Any:
        return jax.tree.unflatten(self._nesting, self._split(leaves))

    def lift(self, element: Any, position: Any) -> list[Any]:
        parts = self._lift(element, position)
        summaries = [summary and summary.lift(part, None) for summary, part in zip(self._summaries, parts)]
        return [leaf.astype(leaf.dtype) for leaf in jax.tree.leaves([parts, summaries])]

    def combine(self, first: Leaves, second: Leaves) -> list[Any]:
        leaves: list[jax.Array] = []
        summaries: list[jax.Array] = []
        sides = self._split(first), self._split(second), self._summarised(first), self._summarised(second)
        for combine, merge, summary, a, b, of_a, of_b in zip(self._combines, self._merges, self._summaries, *sides):
            leaves += merge(a, b, of_b) if merge else combine(a, b)
            summaries += summary.combine(of_a, of_b) if summary else []
        return leaves + summaries

    def update(self, state: Leaves, element: Any, position: Any) -> list[Any]:
        states = self._split(state)
        lifted = states if all(self._updates) and not any(self._summaries) else self._lift(element, position)
        leaves = []
        for member, combine, update, old, part in zip(self._reducers, self._combines, self._updates, states, lifted):
            leaves += update(old, element, *_extra(member, position)) if update else combine(old, part)
        for summary, old, part in zip(self._summaries, self._summarised(state), lifted):
            leaves += summary.update(old, part, None) if summary else []
        return leaves

    def share(self, part: Leaves, total: Leaves) -> list[Any]:
        leaves = []
        for member, state, a, b in zip(self._reducers, self._states, self._split(part), self._split(total)):
            leaves += leaves_like(
                "the result of share", taking("share", member.share, "part", "total")(a, b), "the state", state
            )
        return [fit("the result of share", leaf, target) for leaf, target in zip(leaves, self.types)]

    def finish(self, state: Leaves) -> Any:
        pairs = zip(self._reducers, self._split(state))
        results = [applied("finish", member.finish, final) if member.finish else final for member, final in pairs]
        return jax.tree.unflatten(self._nesting, results)


def _lifted(reducer: Reducer, element: object, position: object) -> object:
    if reducer.lift is None:
        return element
    return taking("lift", reducer.lift, "element", *_extra(reducer, "position"))(element, *_extra(reducer, position))


def _extra(reducer: Reducer, position: Any) -> tuple[Any, ...]:
    return (position,) if reducer.positional else ()


def _checked(name: str, function: Callable[..., Any], state: Any, *parameters: str) -> Callable[..., list[Any]]:
    function = taking(name, function, *parameters)
    return lambda *arguments: next_state(name, function(*arguments), state, "lift sets the type of the state")
