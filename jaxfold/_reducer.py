"""`Reducer`."""

import dataclasses
from collections.abc import Callable

from jaxfold._types import Tree
from jaxfold._validation import check_flags, check_function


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

    combine: Callable[[Tree, Tree], Tree]
    identity: Tree
    lift: Callable[..., Tree] | None = None
    finish: Callable[[Tree], Tree] | None = None
    _: dataclasses.KW_ONLY
    commutative: bool = False
    positional: bool = False
    update: Callable[..., Tree] | None = None
    share: Callable[[Tree, Tree], Tree] | None = None
    regroup: "tuple[Reducer, Callable[[Tree, Tree, Tree], Tree]] | None" = None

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

    def on(self, fn: Callable[[Tree], Tree]) -> "Reducer":
        """The reducer that takes `fn(element)`, so that the members of a pytree can read different things."""
        check_function("fn", fn)
        lift, update = self.lift or (lambda element: element), self.update
        return dataclasses.replace(
            self,
            lift=lambda element, *position: lift(fn(element), *position),
            update=update and (lambda state, element, *position: update(state, fn(element), *position)),
        )
