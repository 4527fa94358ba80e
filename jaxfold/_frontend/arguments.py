"""Checks and conversions of single arguments. Every error names the argument."""

import inspect
from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._loop.dims import is_symbolic
from jaxfold._types import DType, Shaped, Tree
from jaxfold.reducers._checks import static_int

T = TypeVar("T")
Axes = int | Sequence[int] | None


def check_implementation(implementation: object) -> None:
    if implementation is not None and not (isinstance(implementation, str) and implementation in ("kernel", "xla")):
        raise ValueError(f'implementation must be None, "kernel" or "xla", got {implementation!r}')


def taking(name: str, function: Callable[..., T], *parameters: str) -> Callable[..., T]:
    """`function`, with an error that names it if it does not take these parameters."""

    def call(*arguments: object) -> T:
        try:
            return function(*arguments)
        except TypeError:
            if not (fault := _refusal(function, arguments)):
                raise
        count = ("no argument", "one argument", "two arguments", "three arguments")[len(parameters)]
        raise TypeError(
            f"{name} must take {count}, as in {name}({', '.join(parameters)}), but it takes {fault}. "
            "A tuple arrives as one argument: unpack it inside, and close over any other value"
        )

    return call


def _refusal(function: Callable[..., object], arguments: Sequence[object]) -> str | None:
    """The function's signature, if that does not fit."""
    try:
        signature = inspect.signature(function)
    except (TypeError, ValueError):
        return None
    try:
        signature.bind(*arguments)
    except TypeError:
        return f"({', '.join(signature.parameters)})"
    return None


def as_array(name: str, value: object) -> jax.Array:
    if isinstance(value, jax.Array):
        return value
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError, OverflowError) as error:
        raise TypeError(f"{name} must hold arrays or numbers, got {type(value).__name__}: {error}") from None


def as_arrays(name: str, tree: Tree) -> Tree:
    return jax.tree.map(lambda leaf: as_array(name, leaf), tree)


def as_array_for(name: str, value: object, dtype: DType) -> jax.Array:
    """An array that will be cast to `dtype`. A Python int goes there at once, since int32 might not hold it."""
    return jnp.asarray(np.asarray(value).astype(dtype)) if type(value) is int else as_array(name, value)


def boolean_array(name: str, value: object) -> jax.Array:
    array = as_array(name, value)
    if array.dtype != bool:
        raise TypeError(f"{name} must be boolean, got {array.dtype}; compare first, as in `{name} != 0`")
    return array


def index_array(name: str, value: object) -> jax.Array:
    """An integer array. Host integers too wide for JAX saturate, so that what is out of range stays so."""
    if type(value) is int:
        value = min(max(value, -(2**63)), 2**63 - 1)
    if is_constant(value):
        value = _narrowed(np.asarray(value, int if isinstance(value, Sequence) and not value else None))
    array = as_array(name, value)
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    return array


def _narrowed(array: np.ndarray) -> np.ndarray:
    if array.dtype.kind not in "iu":
        return array
    limits = np.iinfo(jax.dtypes.canonicalize_dtype(array.dtype))
    return array if limits.dtype == array.dtype else array.clip(limits.min, limits.max).astype(limits.dtype)


def is_constant(value: object) -> bool:
    """Whether `value` is on the host, where it can be read at no cost."""
    return all(isinstance(leaf, int | range | np.ndarray | np.generic) for leaf in jax.tree.leaves(value))


def static_size(name: str, value: int) -> int:
    return value if is_symbolic(value) else static_int(name, value, least=0)


def broadcasts_to(shape: Sequence[int], target: Sequence[int]) -> bool:
    return len(shape) <= len(target) and all(size in (1, full) for size, full in zip(shape[::-1], target[::-1]))


def resolve_axes(axis: Axes, name: str, leaves: Sequence[Shaped]) -> tuple[int, ...]:
    """The non-negative axes, in the order given, that `axis` means in all the leaves of the argument `name`."""
    shapes = [leaf.shape for leaf in leaves]
    ranks = {len(shape) for shape in shapes}
    rank = min(ranks)
    given = range(-rank, 0) if axis is None else axis if isinstance(axis, tuple | list) else [axis]
    axes = [static_int("axis", number) for number in given]
    if len(ranks) > 1 and (axis is None or any(number < 0 for number in axes)):
        raise ValueError(
            f"axis={axis} is ambiguous because the leaves of {name} differ in rank, with shapes {shapes}; "
            "count axes from the front"
        )
    if not all(-rank <= number < rank for number in axes):
        raise ValueError(f"axis={axis} is out of range for {name}, whose leaves have shapes {shapes}")
    axes = [number % rank for number in axes]
    if len(set(axes)) < len(axes):
        raise ValueError(f"axis={axis} names an axis twice")
    if len({tuple(shape[number] for number in axes) for shape in shapes}) > 1:
        raise ValueError(f"the leaves of {name} must have equal sizes along axis={axis}, got shapes {shapes}")
    return tuple(axes)
