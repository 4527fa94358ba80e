"""Takes a whole block of steps at once: first its pivots, and then the sums of its shares."""

from collections.abc import Sequence

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, as_contraction
from jaxfold._ir.nodes import Expr, Kept, Reduce, is_float
from jaxfold._ir.rewrite import rewriter
from jaxfold._loop.blocks import pivots
from jaxfold._loop.spec import Loop
from jaxfold._lower.builder import COSTLY, Builder
from jaxfold._lower.elementwise import combined
from jaxfold._lower.translate import chosen, zeros
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block
from jaxfold._schedule.features import has_rounded_dot

_COSTLY_SCALAR = 8 * COSTLY  # Operations, as in a hash. Repeating so many would bloat the code.
_COSTLY_PIVOT = 3  # Operations. A pivot's part is read again by the shares, and a store and a load cost two.


def take_at_once(block: Block, state: Sequence[Place]) -> None:
    """The block is reduced to a state of its own, for `combine`, unless its sums can go straight into the old one.

    For that, the pivots are those of the block and the state together, and the state is one more part with a share.
    In a softmax, the old sums are rescaled to the new peak, and the block's weights are measured from there.
    """
    site, builder, live = block.site, block.site.builder, None if block.live is TRUE else block.live
    operations, old = pivots(site.loop) or {}, [builder.read(place) for place in state]
    goes_on = builder.limits.tensor_cores and _adds_in_place(site.loop)

    def reduced(name: str, value: Value) -> Value:
        return Value(value.shape, value.dtype, lambda index: algebra.reduce(name, block.axis, value.at(index), live))

    with builder.within(active=live):
        parts = site.call("lift")
        total = [zeros(part) for part in parts]
        for leaf, name in operations.items():
            if name is None:
                own = reduced("add", site.call("share", parts, total)[leaf])
            else:
                is_read_again = len(operations) < len(parts)
                parts[leaf] = builder.kept(parts[leaf], _COSTLY_PIVOT) if is_read_again else parts[leaf]
                own = reduced(name, parts[leaf])
            if goes_on:
                before = old if name else site.at(position=None).call("share", old, total)
                own = combined(name or "add", before[leaf], own)
            total[leaf] = builder.kept(own)
        shares = [_with_scalars_kept(share, builder) for share in site.call("share", parts, total)]
    sums = {leaf: reduced("add", share) for leaf, share in enumerate(shares) if leaf not in operations}
    seen = None if live is None else algebra.keep(block.some)
    with builder.within(active=seen):
        if goes_on:
            rescaled = site.at(position=None).call("share", old, total)
        else:
            new = site.at(position=None).call("combine", old, [sums.get(n, own) for n, own in enumerate(total)])
    products = {leaf: own for leaf, own in sums.items() if goes_on and _is_product(own.tile)}
    if goes_on:
        new = [
            total[leaf] if leaf in operations else own if leaf in products else combined("add", own, sums[leaf])
            for leaf, own in enumerate(rescaled)
        ]
    # The weights are needed twice, and must be had before the state changes.
    builder.settle([builder.kept(factor, COSTLY) for own in products.values() for factor in _weights(own)])
    builder.assign([(place, chosen(seen, *choices)) for place, *choices in zip(state, new, old)])
    builder.assign([(state[leaf], combined("add", builder.read(state[leaf]), own)) for leaf, own in products.items()])


def _adds_in_place(loop: Loop) -> bool:
    """Only tensor cores gain. A sum that another leaf reads, as a compensation does, needs its `combine`."""
    combine, leaves = loop.part("combine"), range(len(loop.state_avals))
    sums = [n for n in leaves if n not in (pivots(loop) or {}) and is_float(str(loop.state_avals[n].dtype))]
    is_read = (combine.reads([other != leaf for other in leaves])[leaf] for leaf in sums)
    is_plain = all(aval.dtype == "float32" or aval.dtype.kind in "bi" for aval in loop.state_avals)
    return has_rounded_dot(loop) and is_plain and not any(is_read)


def _is_product(tile: Expr) -> bool:
    return (contraction := as_contraction(tile)) is not None and contraction.reuse > 1


def _weights(product: Value) -> list[Value]:
    """The factors that are the same for all the elements of a leaf."""
    factors = (as_contraction(product.tile) or ())[:2]
    return [Value.of(factor) for factor in factors if set(factor.axes).isdisjoint(product.own_axes)]


def _with_scalars_kept(term: Value, builder: Builder) -> Value:
    """Each element of a small array gets a reduction of its own, so what they share would be emitted for each."""

    def kept(node: Expr) -> Expr | None:
        if set(node.axes).isdisjoint(term.own_axes):
            return algebra.keep(node) if builder.cost(node) >= _COSTLY_SCALAR and builder.fits(node) else node
        return node if isinstance(node, Reduce | Kept) else None

    return term.with_tile(rewriter(kept)(term.tile)) if 1 < term.size <= builder.limits.unroll else term
