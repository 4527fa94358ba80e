"""The sequential folds, `fold` and `scan`."""

from collections.abc import Callable
from typing import TypeVar

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from jaxfold._frontend.arguments import Axes, as_arrays, resolve_axes, static_int, taking
from jaxfold._frontend.names import call_name
from jaxfold._frontend.tracing import Flattener, Traced, Type, applied, fit, leaves_like, next_state, type_of
from jaxfold._frontend.walk import Walk, predicate, stacked_at
from jaxfold._loop.dispatch import dispatch
from jaxfold._loop.operands import Views
from jaxfold._loop.spec import Function, is_ref
from jaxfold._types import Arrays, Implementation, Tree
from jaxfold._validation import check_flags, check_function

T = TypeVar("T")
U = TypeVar("U")


def fold(
    step: Callable[[Tree, Tree], Tree],
    init: Tree,
    xs: Tree = None,
    *,
    axis: Axes = 0,
    length: int | None = None,
    until: Callable[[Tree], ArrayLike] | None = None,
    where: object = None,
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    reverse: bool = False,
    epilogue: Callable[[Tree], Tree] | None = None,
    implementation: Implementation = None,
) -> Tree:
    """Runs `state = step(state, x)` over the elements of `xs`, in order, and returns `epilogue(state)`.

    Args:
        step: Any JAX function that keeps the structure, shapes and dtypes of the state.
        init: The first state. A Python scalar in it takes the shape and dtype that `step` gives it.
        xs: A pytree of arrays. An element is `xs` with `axis` removed.
        axis: An axis, a tuple of axes (walked in row-major order), or None for all.
        length: The number of elements, which is needed if `xs` is None.
        until: A function of the state that returns a boolean scalar, and is tested before each step. Once it is true
            the fold ends, and the steps left cost nothing.
        where: Which elements to visit: booleans shaped like the folded axes, or a function of the element.
        start: The first position to visit; a scalar, traced or not.
        stop: The position before which to stop. Neither bound wraps.
        reverse: Whether to walk from the end.
        epilogue: A function of the final state, fused into the same kernel.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    check_function("step", step)
    check_function("until", until, optional=True)
    check_function("epilogue", epilogue, optional=True)
    check_flags(reverse=reverse)
    walk = Walk(call_name("fold", step), xs, axis, implementation, {"where": where}, length=length)
    if not jax.tree.leaves(xs) and axis != 0:
        raise ValueError(f"axis={axis} means nothing when xs holds no arrays; leave it out")
    bounds = walk.bounds(start, stop)
    checked = taking("step", step, "state", "element")
    body = _Body("step", lambda state, x: (checked(state, x), None), init, walk.element_type, broadcast=True)
    result = Flattener()

    def leave(views: Views, leaves: Arrays) -> list[jax.Array]:
        state = jax.tree.unflatten(body.structure, leaves)
        return result.flatten("epilogue", state if epilogue is None else applied("epilogue", epilogue, state))

    enter, advance = body.functions(walk)
    loop = walk.loop.replace(
        enter=enter, step=advance, bounds=bounds, guard=walk.guard, leave=leave, reverse=bool(reverse)
    )
    if until is not None:
        is_done = predicate("until", until, "state", body.state)
        loop = loop.replace(until=lambda views, state: [is_done(state)])
    return result.unflatten(dispatch(loop))


def scan(
    f: Callable[[Tree, Tree], tuple[Tree, Tree]],
    init: Tree,
    xs: Tree = None,
    length: int | None = None,
    reverse: bool = False,
    unroll: int | bool = 1,
    *,
    axis: int = 0,
    start: ArrayLike | None = None,
    stop: ArrayLike | None = None,
    implementation: Implementation = None,
) -> tuple[Tree, Tree]:
    """`lax.scan` as one kernel: runs `carry, y = f(carry, x)` and returns the last carry and the stacked `y`s.

    `xs` is walked along `axis`, and the `y`s are stacked there. `unroll` is a hint that changes no result.
    Only the positions from `start` up to `stop` are visited, as in `fold`; the other `y`s are zeros.
    """
    check_function("f", f)
    check_flags(reverse=reverse)
    if not isinstance(unroll, bool):
        static_int("unroll", unroll, least=0)
    axis = static_int("axis", axis)
    name = call_name("scan", f)
    if any(map(is_ref, jax.tree.leaves(xs))):
        f, xs = _over_refs(f, xs, axis)
    walk = Walk(name, xs, axis, implementation, {}, length=length)
    bounds = walk.bounds(start, stop)

    def checked(carry: Tree, x: Tree) -> tuple[Tree, Tree]:
        pair = taking("f", f, "carry", "x")(carry, x)
        if not isinstance(pair, tuple | list) or len(pair) != 2:
            raise TypeError(f"f must return a pair (carry, y), got {jax.tree.structure(pair)}")
        return pair[0], pair[1]

    body = _Body("f", checked, init, walk.element_type, broadcast=False)
    ys = body.traced.result[1]
    enter, step = body.functions(walk)
    loop = walk.loop.replace(enter=enter, bounds=bounds, step=step, reverse=bool(reverse))
    results, count = dispatch(loop.replace(stacked_dims=stacked_at(walk.axes[0], (), "f", ys))), len(body.init)
    carry = jax.tree.unflatten(body.structure, results[:count])
    return carry, jax.tree.unflatten(jax.tree.structure(ys), results[count:])


def _over_refs(f: Callable[[T, object], U], xs: object, axis: int) -> tuple[Callable[[T, object], U], object]:
    """`f` and `xs` with each ref captured, and with its positions walked in its place."""
    refs = {n: leaf for n, leaf in enumerate(jax.tree.leaves(xs)) if is_ref(leaf)}

    def positions(leaf: jax.Array) -> jax.Array:
        if not is_ref(leaf):
            return leaf
        (dim,) = resolve_axes(axis, "xs", [leaf])
        return lax.broadcasted_iota(int, [size if n == dim else 1 for n, size in enumerate(leaf.shape)], dim)

    def over_positions(carry: T, x: object) -> U:
        parts, structure = jax.tree.flatten(x)
        places = {n: (slice(None),) * (axis % ref.ndim) + (parts[n].reshape(()),) for n, ref in refs.items()}
        rows = {n: jax.new_ref(refs[n][place]) for n, place in places.items()}
        result = f(carry, jax.tree.unflatten(structure, [rows.get(n, part) for n, part in enumerate(parts)]))
        for n, row in rows.items():
            refs[n][places[n]] = jax.freeze(row)
        return result

    return over_positions, jax.tree.map(positions, xs)


class _Body:
    """A function `(state, x) -> (state, y)`, traced at the state's type once weak leaves of `init` have adapted."""

    def __init__(self, name: str, function: Callable[..., Tree], init: Tree, element: Tree, *, broadcast: bool) -> None:
        self.name = name
        self.init, self.structure = jax.tree.flatten(as_arrays("init", init))
        self.types = [type_of(leaf) for leaf in self.init]
        # One leaf may settle only after another has, so there are at most as many rounds as leaves.
        for _ in range(len(self.types) + 1):
            self.state = jax.tree.unflatten(self.structure, self.types)
            self.traced = Traced(name, function, self.state, element)
            returned = leaves_like(f"the state that {name} returns", self.traced.result[0], "init", self.state)
            adapted = [_adapt(old, new, broadcast) for old, new in zip(self.types, returned)]
            if adapted == self.types:
                break
            self.types = adapted

    def functions(self, walk: Walk) -> tuple[Function, Function]:
        """The loop's `enter` and `step`."""
        readers = [walk.add(leaf) for leaf in self.init]

        def enter(views: Views) -> list[jax.Array]:
            return [fit("init", read(views), leaf) for read, leaf in zip(readers, jax.tree.leaves(self.state))]

        def step(views: Views, state: Arrays) -> list[jax.Array]:
            new, y = self.traced(state, walk.element(views))
            return next_state(self.name, new, self.state, "give init that type, or cast") + jax.tree.leaves(y)

        return enter, step


def _adapt(old: Type, new: Type, broadcast: bool) -> Type:
    if not old.weak_type:
        return old
    shape = new.shape if broadcast and not old.shape else old.shape
    dtype = jnp.result_type(old.dtype.type(0).item(), new.dtype)  # Promotes `old` as a Python scalar.
    return old if (shape, dtype) == (old.shape, old.dtype) else Type(shape, dtype, weak_type=new.weak_type)
