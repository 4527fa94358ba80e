"""Flax's keywords for an `attention_fn`. Linen drops those that a function lacks, so each is honoured or refused."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike, DTypeLike


def dropout_rate(rate: ArrayLike, deterministic: ArrayLike) -> ArrayLike | None:
    """None if dropout is sure to be off."""
    is_traced = isinstance(rate, jax.core.Tracer)
    is_number = jnp.isscalar(rate) and not isinstance(rate, str) and not jnp.iscomplexobj(rate)
    if not is_number or not (is_traced or 0 <= np.asarray(rate) <= 1):
        raise ValueError(f"dropout_rate must be a number from 0 to 1, got {rate!r}")
    if not is_traced and np.asarray(rate) == 0:
        return None
    if isinstance(deterministic, jax.core.Tracer):
        return jnp.where(deterministic, 0.0, rate)
    return None if deterministic else rate


def refuse_weights(**options: object) -> None:
    """These options work on the whole matrix of attention weights."""
    for name, option in options.items():
        if option is not None:
            setting = "sow_weights=True" if name == "module" else f"{name}_cls"
            raise NotImplementedError(
                f"{name} must be None, as this attention never stores its weights, got {type(option).__name__}; "
                f"leave out Flax's {setting}, or use its own attention_fn"
            )


def cast(dtype: DTypeLike | None, *arrays: jax.Array) -> tuple[jax.Array, ...]:
    if dtype is None:
        return arrays
    try:
        is_float = jnp.issubdtype(dtype, jnp.floating)
    except TypeError:
        is_float = False
    if not is_float:
        raise TypeError(f"dtype must be a real floating type or None, got {dtype!r}")
    return tuple(array.astype(dtype) for array in arrays)
