"""Takes the large leaves of a reducer's state out of the serial part of a block.

Such a leaf often follows `leaf = a * leaf + b * x`, where only the scalars `a` and `b` depend on the rest of the state.
The steps then just record `a` and `b`, and one contraction with `x` brings the leaf up to date.
"""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfold._ir import algebra
from jaxfold._ir.algebra import TRUE, add, div, is_op, lt, mul, op, select
from jaxfold._ir.nodes import Axis, Const, Expr, Index, Map
from jaxfold._ir.rewrite import substitution
from jaxfold._jaxpr.copies import RELABELLINGS
from jaxfold._jaxpr.dependencies import dependents
from jaxfold._lower.values import Place, Value
from jaxfold._lower.walk import Block

_LINEAR = {"add", "add_any", "sub", "neg", "mul", "div"}
_LEAST_PRODUCT = 2.0**-100


class _NotLinear(Exception):
    pass


class _Tail(NamedTuple):
    leaf: int
    axes: Index
    decay: Expr
    terms: list[tuple[Expr, Expr]]  # Each `b` at the current step, with its `x` over the whole block.
    history: list[Place]  # Of the decay, then of each `b`.


class Tails:
    def __init__(self, block: Block, state: Sequence[Place]) -> None:
        self.block, self.state = block, state
        self._tails: list[_Tail] = []
        self._over_block: dict[Expr, Expr] = {}

    def remembering(self, now: Callable[[Expr], Expr]) -> Callable[[Expr], Expr]:
        """`now`, which narrows a tile to the current step, but noting which tile each result came from."""

        def narrow(expr: Expr) -> Expr:
            self._over_block[now(expr)] = expr
            return now(expr)

        return narrow

    def _is_candidate(self, leaf: int, new: Value) -> bool:
        site, step = self.block.site, self.block.site.loop.part("step")
        # Only a `combine` allows the steps to be regrouped.
        if not site.loop.combine or not isinstance(self.block.axis, Axis):
            return False
        if new.size <= site.builder.limits.unroll or new.dtype not in ("float32", "float64"):
            return False
        reached = dependents(step.jaxpr, [step.jaxpr.invars[len(step.uses) + leaf]])
        names = {eqn.primitive.name for eqn in step.jaxpr.eqns if reached.reach(eqn.invars)}
        others = [atom for number, atom in enumerate(step.jaxpr.outvars) if number != leaf]
        return names <= _LINEAR | RELABELLINGS and not reached.reach(others)

    def defer(self, leaf: int, old: Value, new: Value) -> bool:
        """Whether this leaf will be left to `catch_up`."""
        if not self._is_candidate(leaf, new):
            return False
        before = old.at(new.own_axes)
        try:
            terms = self._terms(new.tile, before, set(new.own_axes))
        except _NotLinear:
            return False
        decay = functools.reduce(add, [b for b, x in terms if x is before], algebra.constant(0, new.dtype))
        terms = [(b, x) for b, x in terms if x is not before]
        site = self.block.site
        history = [site.builder.allocate((), new.dtype, (*site.axes, self.block.axis)) for _ in range(len(terms) + 1)]
        self._tails.append(_Tail(leaf, new.own_axes, decay, terms, history))
        return True

    def _terms(self, expr: Expr, old: Expr, own: set[Expr]) -> list[tuple[Expr, Expr]]:
        """`expr` as a sum of products `b * x`, where `b` lacks the axes `own` and `x` is `old` or known beforehand."""
        one = Const(1, expr.dtype)
        if own.isdisjoint(expr.axes):
            return [(expr, one)]
        if expr is old or expr in self._over_block:
            return [(one, self._over_block.get(expr, old))]
        if is_op(expr, "fma"):
            return self._terms(mul(*expr.children[:2]), old, own) + self._terms(expr.children[2], old, own)
        if not isinstance(expr, Map) or expr.op not in _LINEAR:
            raise _NotLinear
        first, *rest = (self._terms(child, old, own) for child in expr.children)
        if expr.op in ("add", "sub", "neg"):
            kept, negated = ([], first) if expr.op == "neg" else (first, rest[0])
            return kept + [(b if expr.op == "add" else op("neg", b), x) for b, x in negated]
        if own.isdisjoint(expr.children[1].axes):
            return [((mul if expr.op == "mul" else div)(b, expr.children[1]), x) for b, x in first]
        if expr.op == "mul" and own.isdisjoint(expr.children[0].axes):
            return [(mul(expr.children[0], b), x) for b, x in rest[0]]
        raise _NotLinear

    def records(self, now: Callable[[Expr], Expr]) -> list[tuple[Place, Value]]:
        """What the current step must store."""
        writes = []
        for tail in self._tails:
            factors = [select(now(self.block.live), tail.decay, 1), *(b for b, _ in tail.terms)]
            writes += [(place.substituted(now), Value.of(factor)) for place, factor in zip(tail.history, factors)]
        return writes

    def catch_up(self) -> None:
        builder = self.block.site.builder
        for tail in self._tails:
            # A contraction multiplies the decays first, which is sound only while their product stays in range.
            decay = op("abs", builder.read(tail.history[0]).at())
            product = algebra.reduce("mul", self.block.axis, select(op("eq", decay, 0), 1, decay))
            leaves_range = op("or", algebra.reduce("or", self.block.axis, lt(1, decay)), lt(product, _LEAST_PRODUCT))
            in_turn = builder.uniform(algebra.reduce_all("or", leaves_range.axes, leaves_range))
            with builder.when(in_turn, is_rare=True):
                self._in_turn(tail)
            with builder.when(op("not", in_turn)):
                self._at_once(tail)

    def _in_turn(self, tail: _Tail) -> None:
        block, builder = self.block, self.block.site.builder
        with builder.repeat(block.count, turns=0) as turn, builder.without(block.axis):
            old = builder.read(self.state[tail.leaf]).at(tail.axes)
            factors = zip(tail.history, [old, *(x for _, x in tail.terms)])
            new = functools.reduce(add, [mul(builder.read(place).at(), x) for place, x in factors])
            self._assign(tail, substitution({block.axis: block.nth(turn)})(select(block.live, new, old)))

    def _at_once(self, tail: _Tail) -> None:
        block, builder = self.block, self.block.site.builder
        dtype, (decays, *weights) = tail.decay.dtype, tail.history
        later = builder.allocate((), dtype, block.site.axes)  # The product of the decays of the later steps.
        builder.assign([(later, Value.of(Const(1, dtype)))])
        with builder.repeat(block.count, turns=block.turns) as turn:
            now = substitution({block.axis: block.nth(turn, backward=True)})
            factor = builder.read(later).at()
            pairs = [(place.substituted(now),) * 2 for place in weights] + [(later, decays.substituted(now))]
            builder.assign([(to, Value.of(mul(builder.read(source).at(), factor))) for to, source in pairs])
        total = mul(builder.read(self.state[tail.leaf]).at(tail.axes), builder.read(later).at())
        for place, (_, x) in zip(weights, tail.terms):
            live = None if block.live is TRUE else block.live
            total = add(total, algebra.reduce("add", block.axis, mul(builder.read(place).at(), x), live))
        self._assign(tail, total)

    def _assign(self, tail: _Tail, tile: Expr) -> None:
        place = self.state[tail.leaf]
        value = Value(place.shape, place.dtype, lambda index: substitution(dict(zip(tail.axes, index)))(tile))
        self.block.site.builder.assign([(place, value)])
