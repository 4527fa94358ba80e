"""Plain JAX helpers that the layers share."""

from collections.abc import Callable, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold._types import Shape

Result = TypeVar("Result")
Names = Sequence[Hashable]


def vmap_over(axes: Names, function: Callable[..., Result], *arguments: tuple[jax.Array | None, Names]) -> Result:
    """One `jax.vmap` for each of the named axes, which lead in the results.

    An argument is an array, or None, with the names of its dimensions. Along an axis that it lacks, or has with size 1,
    it is shared and not broadcast in memory.
    """
    if not axes:
        return function(*(array for array, _ in arguments))
    axis = axes[0]
    arrays = {n: array for n, (array, _) in enumerate(arguments) if array is not None}
    dims = {n: names.index(axis) for n, (_, names) in enumerate(arguments) if n in arrays and axis in names}
    shared = [n for n, dim in dims.items() if arrays[n].shape[dim] == 1]
    if len(shared) < len(dims):
        for n in shared:
            arrays[n] = arrays[n].squeeze(dims.pop(n))
    arrays, numbers = _sharded_alike(arrays, dims), range(len(arguments))
    rest = [[name for name in names if name != axis] for _, names in arguments]
    inner = lambda *rows: vmap_over(axes[1:], function, *zip(rows, rest))
    return jax.vmap(inner, tuple(map(dims.get, numbers)), axis_name=f"jaxfold_{axis}")(*map(arrays.get, numbers))


def _sharded_alike(arrays: dict[int, jax.Array], dims: dict[int, int]) -> dict[int, jax.Array]:
    """On an Explicit mesh, `vmap` needs all that it maps to be sharded alike, labels and lengths too."""
    specs = {n: tuple(jax.typeof(arrays[n]).sharding.spec) for n in dims}
    leader = next((n for n, dim in dims.items() if specs[n][dim] is not None), None)
    if leader is None:
        return arrays
    mesh, split, arrays = jax.typeof(arrays[leader]).sharding.mesh, specs[leader][dims[leader]], dict(arrays)
    for n, dim in dims.items():
        spec = (split if d == dim else None if entry == split else entry for d, entry in enumerate(specs[n]))
        arrays[n] = jax.sharding.reshard(arrays[n], jax.NamedSharding(mesh, jax.P(*spec)))
    return arrays


def index_along(axis: Hashable) -> jax.Array:
    """Inside `vmap_over`, the index along one of its axes."""
    return jax.lax.axis_index(f"jaxfold_{axis}")


def positions(count: int) -> np.ndarray | jax.Array:
    """`reduce` sees what NumPy's array holds, and then counts instead of loading it."""
    return jnp.arange(count) if jax.export.is_symbolic_dim(count) else np.arange(count)


def as_array(name: str, value: object) -> jax.Array:
    try:
        return jnp.asarray(value)
    except (TypeError, ValueError) as error:
        raise TypeError(f"{name} must be an array, got {type(value).__name__}: {error}") from None


def floats(name: str, value: object) -> jax.Array:
    """A real array, with integers converted to floats."""
    array = as_array(name, value)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        raise TypeError(f"{name} must be real, got {array.dtype}")
    return array if jnp.issubdtype(array.dtype, jnp.floating) else array.astype(float)


def at_least_float32(*arrays: jax.Array) -> type[np.floating]:
    return np.float64 if any(array.dtype == np.float64 for array in arrays) else np.float32


def clamped(name: str, value: object, shape: Shape, highest: int, lowest: int = -1) -> jax.Array:
    """Integers of any type as signed ones from `lowest` to `highest`. What was out of range stays so."""
    array: np.ndarray | jax.Array = (
        np.asarray(value) if isinstance(value, np.ndarray | np.generic) else as_array(name, value)
    )
    if not jnp.issubdtype(array.dtype, jnp.integer):
        raise TypeError(f"{name} must have an integer dtype, got {array.dtype}")
    if array.shape != shape:
        raise ValueError(f"{name} must have shape {shape}, got {array.shape}")
    limits, number = np.iinfo(array.dtype), array.dtype.type
    if any(map(jax.export.is_symbolic_dim, (lowest, highest))):
        widest = np.iinfo(jax.dtypes.canonicalize_dtype(int))
        return clamped(name, array, shape, widest.max, widest.min).clip(lowest, highest)
    return jnp.asarray(array.clip(number(max(lowest, limits.min)), number(min(highest, limits.max))), int)


def batch_shaped(name: str, value: object, batch: Shape, rank: int) -> object:
    """Where there is no batch dimension, an array of `rank` dimensions gets one of size 1."""
    array = value if isinstance(value, np.ndarray) else as_array(name, value)
    return array[None] if not batch and array.ndim == rank else value


def with_rank_of(name: str, value: object, shape: Shape) -> jax.Array:
    """An array that broadcasts to `shape`, with leading dimensions of size 1 added."""
    array = as_array(name, value)
    if array.ndim > len(shape) or any(size not in (1, full) for size, full in zip(array.shape[::-1], shape[::-1])):
        raise ValueError(f"{name} must broadcast to {shape}, got shape {array.shape}")
    return jnp.expand_dims(array, range(len(shape) - array.ndim))
