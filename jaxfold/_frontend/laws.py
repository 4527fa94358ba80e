"""`check_reducer`: tries the laws that kernels rely on, on sample elements."""

import dataclasses
import functools
import itertools
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Traced
from jaxfold._frontend.walk import Walk
from jaxfold._reducer import Reducer
from jaxfold._types import Arrays, Shaped, Tree

_MOST_SAMPLES = 8


def check_reducer(reducer: Tree, xs: Tree) -> None:
    """Tries a reducer's identity, associativity, declared commutativity and optional fields.

    The samples are up to eight elements spread along axis 0 of `xs`, which must not be traced. Two states count as
    equal if they give the same results up to rounding, both as they are and after one more element.

    Raises:
        ValueError: A law fails. The message gives a counterexample.
    """
    walk = Walk("check_reducer", xs, 0, None, {})
    if walk.loop.length == 0:
        raise ValueError("xs must hold at least one sample element along axis 0, got none")
    if any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(xs)):
        raise TypeError("xs must hold concrete arrays; call check_reducer outside jit, vmap and grad")
    TracedReducer(reducer, walk.element_type)  # Reports wrong types before any wrong values.
    numbers = np.linspace(0, walk.loop.length - 1, np.clip(walk.loop.length, 4, _MOST_SAMPLES)).round().astype(int)
    elements = [jax.tree.map(lambda leaf, number=number: jnp.asarray(leaf)[number], xs) for number in numbers]
    for path, member in jax.tree.leaves_with_path(reducer):
        name = f"reducer{jax.tree_util.keystr(path)}"
        laws = _Laws(name, dataclasses.replace(member, regroup=None), walk.element_type, elements)
        laws.check_combine()
        if member.regroup:
            _Laws(name, member, walk.element_type, elements).check_regroup(laws)
        if member.update:
            laws.check_update()
        if member.share:
            laws.check_share()


class _Laws:
    def __init__(self, name: str, member: Reducer, element_type: Tree, elements: list[Tree]) -> None:
        self.name, self.elements, self.is_commutative = name, elements, member.commutative
        self.reducer = reducer = TracedReducer(member, element_type)
        self.positions = [jnp.asarray(n, int) if member.positional else None for n in range(len(elements))]
        self.combine, self.finish = jax.jit(reducer.combine), jax.jit(reducer.finish)
        self._lift, self.identity = jax.jit(reducer.lift), jax.jit(reducer.identity)()
        self.parts = self.lift(elements)
        self.part_results = [jax.tree.leaves(self.finish(part)) for part in self.parts]

    def lift(self, elements: Sequence[Tree]) -> list[Arrays]:
        return list(map(self._lift, elements, self.positions))

    def samples(self, count: int) -> Iterator[tuple[int, ...]]:
        # The last element is kept back, to follow the states that are compared.
        return itertools.combinations(range(len(self.parts) - 1), count)

    def check_combine(self) -> None:
        combine, parts = self.combine, self.parts
        for (a,) in self.samples(1):
            sides = {"combine(identity, a)": combine(self.identity, parts[a]), "a": parts[a]}
            self.same_states("has an identity that is not neutral", sides, a)
        for a, b, c in self.samples(3):
            sides = {
                "combine(combine(a, b), c)": combine(combine(parts[a], parts[b]), parts[c]),
                "combine(a, combine(b, c))": combine(parts[a], combine(parts[b], parts[c])),
            }
            self.same_states("is not associative", sides, a, b, c)
        for a, b in self.samples(2) if self.is_commutative else ():
            sides = {"combine(a, b)": combine(parts[a], parts[b]), "combine(b, a)": combine(parts[b], parts[a])}
            self.same_states("is declared commutative but is not", sides, a, b)

    def check_regroup(self, plain: "_Laws") -> None:
        combine, parts = self.combine, self.parts
        for a, b, c in self.samples(3):
            later = combine(combine(self.identity, parts[b]), parts[c])
            sides = {
                "merging a with b and c": combine(parts[a], later)[: len(plain.identity)],
                "combining them": functools.reduce(plain.combine, [plain.parts[n] for n in (a, b, c)]),
            }
            plain.same_states("has a regroup that differs from combine", sides, a, b, c)

    def check_update(self) -> None:
        state, update = self.identity, jax.jit(self.reducer.update)
        for (a,) in self.samples(1):
            updated = update(state, self.elements[a], self.positions[a])
            sides = {"update(state, element)": updated, "combine(state, a)": self.combine(state, self.parts[a])}
            self.same_states(f"has an update that is wrong from the state {_show(state)}", sides, a)
            state = updated

    def check_share(self) -> None:
        types = self.reducer.types
        share, count = Traced("share", self.reducer.share, types, types), len(types)
        needs = [share.reads(leaf) for leaf in range(count)]
        is_given = [
            is_read and (own[count + leaf] or not any(own[:count]))
            for leaf, (is_read, own) in enumerate(zip(share.reads()[count:], needs))
        ]
        floats = [n for n, leaf in enumerate(types) if jnp.issubdtype(leaf.dtype, jnp.inexact)]

        @jax.jit
        def folded(elements: Sequence[Tree]) -> Arrays:
            return functools.reduce(self.combine, self.lift(elements), self.identity)

        @jax.jit
        def summed(elements: Sequence[Tree]) -> list[jax.Array]:
            first, second, *rest = self.lift(elements)
            shares = [self.reducer.share(part, total) for part in (self.identity, self.combine(first, second), *rest)]
            return [functools.reduce(jnp.add, leaves) for leaves in zip(*shares)]

        total = folded(self.elements)
        rebuilt = [old if given else new for old, new, given in zip(total, summed(self.elements), is_given)]
        sides = {"combining": self.finish(total), "summing the shares": self.finish(rebuilt)}
        self.same_results("has a share that does not add up", sides, range(len(self.parts)))

        random = np.random.default_rng(0)
        direction = jax.tree.map(lambda leaf: _tangent(leaf, random.standard_normal(leaf.shape)), self.elements)
        sides = {}
        for side, function in (("combining", folded), ("summing the shares", summed)):
            moves = jax.jvp(function, (self.elements,), (direction,))[1]
            moves = [moves[n] if n in floats else _tangent(leaf, 0) for n, leaf in enumerate(total)]
            changes = jax.tree.leaves(jax.jvp(self.finish, (list(total),), (moves,))[1])
            sides[side] = [0 if change.dtype == jax.dtypes.float0 else change for change in changes]
        self.same_results("has a share with the wrong derivative", sides, range(len(self.parts)))

    def same_states(self, fault: str, sides: dict[str, Arrays], *numbers: int) -> None:
        self.same_results(fault, {side: self.finish(state) for side, state in sides.items()}, numbers)
        later = {
            f"{side}, then one more element,": self.combine(state, self.parts[-1]) for side, state in sides.items()
        }
        self.same_results(fault, {side: self.finish(state) for side, state in later.items()}, numbers)

    def same_results(self, fault: str, sides: dict[str, Tree], numbers: Sequence[int]) -> None:
        for leaf, (first, second) in enumerate(zip(*map(jax.tree.leaves, sides.values()))):
            inputs = [self.part_results[number][leaf] for number in numbers]
            if not _close(jnp.asarray(first), jnp.asarray(second), inputs, self.reducer.types):
                names = ", ".join(f"{name} = lift({_show(self.elements[n])})" for name, n in zip("abcdefgh", numbers))
                results = " but ".join(f"{side} gives {_show(result)}" for side, result in sides.items())
                raise ValueError(f"{self.name} {fault}: with {names}, {results}")


def _tangent(primal: Shaped, value: ArrayLike) -> jax.Array | np.ndarray:
    if jnp.issubdtype(primal.dtype, jnp.inexact):
        return jnp.full(primal.shape, value, primal.dtype)
    return np.zeros(primal.shape, jax.dtypes.float0)


def _close(first: jax.Array, second: jax.Array, inputs: Arrays, state: Sequence[Shaped]) -> bool:
    """Equality up to rounding, which follows the coarsest float involved and the largest finite value."""
    if not jnp.issubdtype(first.dtype, jnp.inexact):
        return np.array_equal(first, second)
    epsilon = max(float(jnp.finfo(x.dtype).eps) for x in (first, *state) if jnp.issubdtype(x.dtype, jnp.inexact))
    wide = np.complex128 if jnp.iscomplexobj(first) else np.float64
    arrays = np.abs(np.array([first, second, *inputs], wide))
    tolerance = epsilon**0.5 / 4 * arrays.max(where=np.isfinite(arrays), initial=0)
    return np.allclose(np.array(first, wide), np.array(second, wide), 0, tolerance, equal_nan=True)


def _show(tree: Tree) -> str:
    leaves = [np.array2string(np.asarray(leaf), threshold=16, separator=", ") for leaf in jax.tree.leaves(tree)]
    return " ".join((leaves[0] if len(leaves) == 1 else f"({', '.join(leaves)})").split())
