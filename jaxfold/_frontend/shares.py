"""The `share` that follows from a `combine`, and whether derivatives may use it.

    m = maximum(a.m, b.m);  l = a.l * exp(a.m - m) + b.l * exp(b.m - m)

Here `m` is a pivot, and `l` is `f(a, m) + f(b, m)` for one `f` that is linear in the sums. As `combine` is associative,
rescaling twice equals rescaling once. So the final `l` is the sum of `f(part, final m)` over all parts, their shares.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr

from jaxfold._loop.slicing import Entangled
from jaxfold._loop.spec import Loop, wide
from jaxfold._terms.evaluation import Evaluator
from jaxfold._terms.factoring import STILL, Basis, Expansion, Series
from jaxfold._terms.graph import Graph, Scope, Wire
from jaxfold._terms.indexing import Position
from jaxfold._terms.rules import Elementwise
from jaxfold._terms.term import Term, constant, make, new_axis, select, substituting, subterms, term_rewriter
from jaxfold._types import DType, Tree

_CHOICES = ("max", "min", "and", "or")


@dataclasses.dataclass(frozen=True)
class DerivedShare:
    wires: Sequence[Wire]  # The leaves of the part, then of the total.
    leaves: Sequence[tuple[Term, Position]]
    pivots: Sequence[int]

    def __call__(self, part: Tree, total: Tree) -> list[jax.Array]:
        arrays = dict(zip(self.wires, jax.tree.leaves([part, total]), strict=True))
        array_of = lambda wire: jnp.asarray(arrays.get(wire, wire.constant))
        evaluate = Evaluator((), lambda load, own: own.loaded(array_of(load.params[0]), load.args))
        return [evaluate.shaped(term, index) for term, index in self.leaves]


def _index(wire: Wire) -> Position:
    """Leaves of one shape get the same axes, so that they share what they compute."""
    return tuple(new_axis(("state", dim), size, may_split=False) for dim, size in enumerate(wire.shape))


def _loads(terms: Sequence[Term], wires: Collection[Wire]) -> list[Term]:
    return [term for term in subterms(terms) if term.op == "load" and term.params[0] in wires]


def _moved(term: Term, sources: Sequence[Wire], targets: Sequence[Wire]) -> Term:
    """The same formula in other arrays."""
    others = dict(zip(sources, targets))
    load = lambda old: Term("load", old.args, (others[old.params[0]],), old.dtype)
    return substituting({old: load(old) for old in _loads([term], others)})(term)


def _in_order(term: Term) -> Term:
    is_commutative = term.op in ("add", "mul", "eq", "ne", *_CHOICES) and not term.params
    return term.with_args(sorted(term.args, key=lambda arg: arg.serial)) if is_commutative else term


def _as_choice(term: Term) -> tuple[str, Sequence[Term]]:
    """The operation and its operands, if it is one of `_CHOICES` or a `where` that spells one out."""
    if (
        term.op == "select_n"
        and (test := term.args[0]).op in ("gt", "ge", "lt", "le")
        and set(test.args) == set(term.args[1:])
    ):
        return "max" if (test.args[0] is term.args[2]) == (test.op in ("gt", "ge")) else "min", test.args
    return term.op, term.args if term.op in _CHOICES else ()


def _precision(wires: Sequence[Wire]) -> DType:
    return np.dtype(np.float64 if any(wire.dtype == np.float64 for wire in wires) else np.float32)


def derive(combine: ClosedJaxpr) -> DerivedShare | None:
    """None unless each leaf is a pivot or a rescaled sum."""
    inputs = list(map(Wire, combine.in_avals))
    if inputs and all(wire.size for wire in inputs) and not combine.effects:
        with contextlib.suppress(Entangled, RecursionError):
            return _derive(inputs, Graph().trace(combine, inputs, Scope()))
    return None


def _derive(inputs: Sequence[Wire], outputs: Sequence[Wire]) -> DerivedShare:
    first, second, at = inputs[: len(outputs)], inputs[len(outputs) :], Elementwise(checks_rules=False).everywhere()
    total, terms = [Wire(wire.kind) for wire in first], [at(wire, _index(wire)) for wire in outputs]
    # A rule would see other arguments, and what `at` cannot look through may hide anything.
    if any(term.op == "rule" or (term.op == "load" and term.params[0].node) for term in subterms(terms)):
        raise Entangled

    def chosen(term: Term) -> tuple[int, str, Position] | None:
        """A leaf, an operation and an index, if the term chooses between that element in both states."""
        op, sides = _as_choice(term)
        if not sides or any(side.op != "load" or side.args != sides[0].args for side in sides):
            return None
        wires = {side.params[0] for side in sides}
        return next(((n, op, sides[0].args) for n, pair in enumerate(zip(first, second)) if wires == set(pair)), None)

    bare = [term.args[0] if term.op == "stop_gradient" else term for term in terms]
    pivots = {n: own[1] for n, own in enumerate(map(chosen, bare)) if own and (own[0], own[2]) == (n, _index(first[n]))}

    def from_total(term: Term) -> Term:
        own = chosen(term)
        return at(total[own[0]], own[2]) if own and pivots.get(own[0]) == own[1] else term

    shares = list(map(term_rewriter(from_total), bare))
    sums = [wire for n, wire in enumerate(first) if n not in pivots]
    for leaf in (leaf for leaf in range(len(terms)) if leaf not in pivots):
        sides = shares[leaf].args if terms[leaf].op == "add" else ()
        own = next((side for side in sides if not _loads([side], second)), None)
        if own is None or _loads([other := sides[sides[0] is own]], first):
            raise Entangled
        if term_rewriter(_in_order)(_moved(own, first, second)) is not term_rewriter(_in_order)(other):
            raise Entangled
        shares[leaf] = own if own is at(first[leaf], _index(first[leaf])) else _rescaling(own, sums, first, total)
    return DerivedShare([*first, *total], list(zip(shares, map(_index, first))), list(pivots))


def _rescaling(share: Term, sums: Sequence[Wire], first: Sequence[Wire], total: Sequence[Wire]) -> Term:
    """Checks that it is linear in the sums, and mends it for parts that all have the identity's pivot.

    In the loop, a run of -inf logits meets a finite state. A block of them alone would take `exp(-inf - -inf)`.
    """
    dtype = wide(share.dtype)
    if not share.is_float:
        raise Entangled
    series = Expansion(dtype, {load: {Basis((load,)): constant(1, dtype)} for load in _loads([share], sums)})(share)
    if (
        not series
        or any(len(basis.powers) != 1 or basis.rates for basis in series)
        or _loads(list(series.values()), sums)
    ):
        raise Entangled
    at_total = (_moved(factor, first, total) for factor in series.values())
    is_lost = functools.reduce(functools.partial(make, "or"), (make("ne", factor, factor) for factor in at_total))
    if not set(is_lost.axes) <= set(share.axes):
        raise Entangled
    return substituting({load: select(is_lost, 1, load) for load in _loads([share], total) if load.is_float})(share)


def ignores_pivots(loop: Loop, pivots: Sequence[int]) -> bool:
    """Whether the finals of a traced loop stay as they are when a pivot moves and the sums are rescaled to match."""
    views = [Wire(operand.view) for operand in loop.operands]
    part, total = (list(map(Wire, loop.state_avals)) for _ in range(2))

    def results(name: str, *states: Sequence[Wire]) -> list[Wire]:
        function = loop.part(name)
        return Graph().trace(ClosedJaxpr(function.jaxpr, ()), function.arguments(views, *states), Scope())

    shares, lifted, at = results("share", part, total), results("lift"), Elementwise(checks_rules=False).everywhere()
    finals, dtype = [wire for wire in results("leave", total) if wire.size], _precision(total)
    one = constant(1, dtype)

    def is_positive(term: Term) -> bool:
        is_leaf = term.op == "load" and term.params[0] in total
        return is_leaf and bool((at(lifted[total.index(term.params[0])], term.args).value or 0) > 0)

    def stand_still(pivot: Wire, is_scale: bool) -> bool:
        def moving(load: Term) -> Series:
            return {Basis(rates=((load, one),)): load} if is_scale else {STILL: load, Basis((load,)): one}

        def rescaled(load: Term) -> Series:
            if load.params[0] is pivot:
                return moving(load)
            share = at(shares[total.index(load.params[0])], load.args)
            series = Expansion(dtype, {each: moving(each) for each in _loads([share], [pivot])})(share)
            rates = [rate for basis in series for _, rate in basis.rates]
            if len(series) > 1 or any(basis.powers for basis in series) or _loads(rates, [*part, *total]):
                raise Entangled
            return dict.fromkeys(series, load)

        terms = [at(wire, _index(wire)) for wire in finals]
        # What `at` cannot look through may depend on the state in any way.
        if any(term.op == "load" and _depends(term.params[0], total) for term in subterms(terms)):
            return False
        given = {load: rescaled(load) for load in _loads(terms, total) if jnp.issubdtype(load.dtype, jnp.inexact)}
        return all(map(Expansion(dtype, given, positive=is_positive).stands_still, terms))

    def is_ignored(pivot: Wire) -> bool:
        for is_scale in (False, True):
            with contextlib.suppress(Entangled, RecursionError):
                if stand_still(pivot, is_scale):
                    return True
        return False

    return all(is_ignored(total[leaf]) for leaf in pivots if jnp.issubdtype(total[leaf].dtype, jnp.inexact))


def _depends(wire: Wire, sources: Collection[Wire]) -> bool:
    """Whether it is computed from one of these."""
    seen, pending = set(), list(wire.node.inputs if wire.node else ())
    while pending:
        if (wire := pending.pop()) not in seen:
            seen.add(wire)
            pending += wire.node.inputs if wire.node else ()
    return not seen.isdisjoint(sources)
