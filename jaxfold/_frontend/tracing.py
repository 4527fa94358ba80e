"""Tracing a user's function once, and matching the pytrees that it returns."""

from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.tree_util import PyTreeDef
from jax.typing import DTypeLike

from jaxfold._frontend.arguments import as_array_for, as_arrays, broadcasts_to, taking
from jaxfold._jaxpr.dependencies import inputs_read
from jaxfold._loop import meshless
from jaxfold._types import Arrays, Shaped, Tree

Type = jax.ShapeDtypeStruct


class Traced:
    """A function of pytrees that ran once, on example types. Calling it replays its operations."""

    def __init__(self, name: str, function: Callable[..., Tree], *examples: Tree) -> None:
        # The fresh lambda defeats JAX's trace cache, which would miss changes in what `function` captures.
        fresh = lambda *arguments: as_arrays(f"the result of {name}", function(*arguments))
        self.closed, shapes = meshless.trace_user(fresh, *examples)
        self._structure = jax.tree.structure(shapes)
        self.result = jax.tree.unflatten(self._structure, [type_of(aval) for aval in self.closed.out_avals])

    def __call__(self, *arguments: Tree) -> Tree:
        leaves = meshless.evaluate(self.closed.jaxpr, self.closed.consts, *jax.tree.leaves(arguments))
        return jax.tree.unflatten(self._structure, [jnp.asarray(leaf) for leaf in leaves])

    def reads(self, result: int | None = None) -> list[bool]:
        """For each leaf of the arguments, whether the result, or that one leaf of it, depends on it."""
        jaxpr = self.closed.jaxpr
        return inputs_read(jaxpr, [result in (None, n) for n in range(len(jaxpr.outvars))])[-len(jaxpr.invars) :]


def applied(name: str, function: Callable[[Tree], Tree], argument: Tree) -> Tree:
    """`function(argument)` for a user's function, inside a function of a loop."""
    function = taking(name, function, "state" if name == "finish" else "result")
    if not jax.sharding.get_abstract_mesh().manual_axes:  # Only there does it need types of its own.
        return as_arrays(f"the result of {name}", function(argument))
    return Traced(name, function, jax.tree.map(lambda leaf: type_of(jax.typeof(leaf)), argument))(argument)


class Flattener:
    """Carries the structure of a pytree out of a function that must return a flat list."""

    structure: PyTreeDef

    def flatten(self, name: str, tree: Tree) -> list[jax.Array]:
        leaves, self.structure = jax.tree.flatten(as_arrays(f"the result of {name}", tree))
        return leaves

    def unflatten(self, leaves: Arrays) -> Tree:
        return jax.tree.unflatten(self.structure, leaves)


def type_of(array: Shaped, shape: Sequence[int] | None = None) -> Type:
    # An array of PRNG keys has no `weak_type`.
    return Type(array.shape if shape is None else shape, array.dtype, weak_type=getattr(array, "weak_type", False))


def strong(array: Shaped) -> Type:
    return Type(array.shape, array.dtype)


def describe(array: Shaped) -> str:
    return f"{array.dtype}{list(array.shape)}"


def leaves_like(name: str, tree: Tree, model_name: str, model: Tree) -> list[Tree]:
    """The leaves of `tree`, which must be built like `model`. Tuples, named tuples and lists count as alike."""
    leaves, structure = jax.tree.flatten(tree)
    expected = jax.tree.structure(model)
    if not _alike(structure, expected):
        raise TypeError(f"{name} must have the structure of {model_name}, {expected}; got {structure}")
    return leaves


def _alike(first: PyTreeDef, second: PyTreeDef) -> bool:
    if first == second:
        return True
    node, other = first.node_data(), second.node_data()
    if node is None or other is None or len(first.children()) != len(second.children()):
        return False
    same_node = node == other or all(issubclass(kind, tuple | list) for kind, _ in (node, other))
    return same_node and all(map(_alike, first.children(), second.children()))


def next_state(name: str, tree: Tree, state: Tree, remedy: str) -> list[jax.Array]:
    """The leaves of the state that the function `name` returned, whose types must be those of `state`."""
    leaves = leaves_like(f"the state that {name} returns", as_arrays(f"the result of {name}", tree), "the state", state)
    for leaf, (path, expected) in zip(leaves, jax.tree.leaves_with_path(state)):
        fits = leaf.dtype == expected.dtype or (leaf.weak_type and jnp.result_type(leaf, expected) == expected.dtype)
        if leaf.shape != expected.shape or not fits:
            raise TypeError(
                f"{name} must keep the shape and dtype of the state, but state{jax.tree_util.keystr(path)} is "
                f"{describe(expected)} and {name} returns {describe(leaf)}; {remedy}"
            )
    return [cast(leaf, expected.dtype) for leaf, expected in zip(leaves, jax.tree.leaves(state))]


def cast(array: jax.Array, dtype: DTypeLike) -> jax.Array:
    return array if array.dtype == dtype else lax.convert_element_type(array, dtype)


def fit(name: str, value: object, target: Shaped) -> jax.Array:
    """`value`, broadcast and cast to the type `target`. An infinity becomes an integer type's limit."""
    if isinstance(value, float | np.floating) and np.isinf(value) and jnp.issubdtype(target.dtype, jnp.integer):
        value = int(jnp.iinfo(target.dtype).max if value > 0 else jnp.iinfo(target.dtype).min)
    array = as_array_for(name, value, target.dtype)
    if not broadcasts_to(array.shape, target.shape):
        raise ValueError(f"{name} has a leaf of shape {array.shape}, which does not broadcast to {target.shape}")
    array = cast(array, target.dtype)
    return array if array.shape == target.shape else jnp.broadcast_to(array, target.shape)
