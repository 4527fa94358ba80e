"""Joins the pieces of a loop that has a `combine`, be they chunks of its axis or the parts that devices hold.

Sound because `combine` is associative: the pieces are merged in order, and never one in which no step ran.
"""

from jaxfold._loop.dims import Dims
from jaxfold._loop.operands import Operand
from jaxfold._loop.rewrite import like
from jaxfold._loop.spec import Loop
from jaxfold._types import Arrays

_KEPT = ("enter", "leave", "identity", "combine", "share", "returns_state", "reverse", "final_dims")


def merging(loop: Loop, count: int, pieces: Arrays, dims: Dims, leaves: int, *, stacks_starts: bool = False) -> Loop:
    """The loop that walks `count` pieces, and has the finals of `loop`. It may stack the state in which each starts.

    `pieces` holds the `leaves` of the state that each reached from the identity. If steps may be skipped, one more
    array follows, which tells whether any ran. All have the same `dims`.
    """
    combine = loop.combine
    assert combine is not None
    merge = like(loop, length=count, **{name: getattr(loop, name) for name in _KEPT})
    merge, piece = merge.with_operands(Operand(leaf, dims) for leaf in pieces[:leaves])
    merge, ran = merge.with_operands(Operand(flag, dims) for flag in pieces[leaves:])
    return merge.replace(
        guard=(lambda views: views[ran]) if ran else None,
        step=lambda views, state: [*combine(views, state, views[piece]), *(state if stacks_starts else ())],
        lift=loop.share and (lambda views: views[piece]),
        stacked_dims=(dims,) * leaves * stacks_starts,
    )
