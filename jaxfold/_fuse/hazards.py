"""What can go wrong when several loops each compute the same array, or when a loop meets a mesh."""

from collections import defaultdict
from collections.abc import Sequence

from jaxfold._fuse.folds import Fold
from jaxfold._fuse.part import Fused
from jaxfold._fuse.reads import loads_in
from jaxfold._loop import meshless
from jaxfold._loop.spec import ADDITION
from jaxfold._terms.indexing import PICKS
from jaxfold._terms.term import COMPARISONS, axes_in, containing, digits, points_of, subterms

_KEEP_AN_ELEMENT = {"reduce_max", "reduce_min", "top_k", "scatter-max", "scatter-min", "cummax", "cummin", *PICKS}
_EXACT = {"load", "const", "select_n", "neg", "abs", "max", "min", "stop_gradient", "concat"}


def hazard(parts: Sequence[Fused], is_eager: bool) -> str | None:
    """Why these parts, which share what they compute, must be left to XLA."""
    return _split_cotangent(parts) or _compared_with_itself(parts) or _sharding(parts, is_eager)


def _passes_on_elements(parts: Sequence[Fused]) -> bool:
    """Whether one part may meet an element that another has computed, such as the largest."""
    return len(parts) > 1 and any(node.name in _KEEP_AN_ELEMENT for part in parts for node in part.nodes)


def recomputed_lengths(parts: Sequence[Fused]) -> tuple[int, ...]:
    """The sums that all must round alike. Else `exp(x - max(x))` is off by the exponential of a rounding of `x`."""
    if not _passes_on_elements(parts):
        return ()
    sums = (term for part in parts for term in subterms(part.terms) if term.op in ("dot", "reduce"))
    return tuple(sorted({ADDITION, *(points_of(term.bound) for term in sums)} - {1}))


def _compared_with_itself(parts: Sequence[Fused]) -> str | None:
    """`x == max(x)` would be false everywhere after the least difference in rounding."""
    is_rounded = containing(lambda term: term.is_float and term.op not in _EXACT)
    for part in parts if _passes_on_elements(parts) else ():
        for term in subterms(part.terms):
            if term.op in COMPARISONS and term.args[0].is_float and all(side.value is None for side in term.args):
                sides = [side for side in term.args if not part.frame or not set(part.frame).isdisjoint(side.axes)]
                if term.args[0] is not term.args[1] and any(map(is_rounded, sides)):
                    return "it is compared with what may be one of its own elements, which must be the very same float"
    return None


def _split_cotangent(parts: Sequence[Fused]) -> str | None:
    """A backward rule need not be linear, so it must get the whole cotangent of each element at once."""
    places = defaultdict(set)
    for part in parts:
        for wire, index in part.visits:
            if wire in part.computed and wire.node and wire.node.name == "custom_vjp_call":
                places[wire].add((part, index))
                if len(places[wire]) > 1 or None in map(digits, index) or not set(part.frame) <= set(axes_in(index)):
                    return f"the `custom_vjp` at {wire.node.line} would get its cotangent in pieces"
    return None


def _sharding(parts: Sequence[Fused], is_eager: bool) -> str | None:
    for part in parts:
        for load in loads_in(part.terms):
            aval = load.params[0].aval
            mesh, split = aval.sharding.mesh, meshless.sharded_dims(aval)
            if aval.manual_axis_type.unreduced or aval.manual_axis_type.reduced or aval.sharding.spec.unreduced:
                return "an input is a partial sum over devices"
            # The grid of a scan or a scatter is still to be found, among all the axes but the walked one.
            fits = lambda axis, part=part: (
                axis is not part.frame[-1] and (axis in part.frame or not isinstance(part, Fold))
            )
            if not all(
                load.args[dim].axes and digits(load.args[dim]) and fits(load.args[dim].axes[0]) for dim in split
            ):
                return "a kernel would gather an input that is sharded along its sums or steps"
            if not is_eager and any(mesh.shape[name] > 1 for name in mesh.auto_axes):
                return "on an Auto mesh a kernel gathers its inputs; use an Explicit one or shard_map"
    return None
