"""Flax's keywords for an `attention_fn`. Linen drops those that a function lacks, so each is honoured or refused."""

import jax
import jax.numpy as jnp
from jax.typing import DTypeLike


def refuse_dropout(rate: float, deterministic: bool) -> None:
    is_traced = isinstance(rate, jax.core.Tracer)
    if not is_traced and not (jnp.isscalar(rate) and not isinstance(rate, str | complex) and 0 <= rate <= 1):
        raise ValueError(f"dropout_rate must be a number from 0 to 1, got {rate!r}")
    if (is_traced or rate > 0) and (isinstance(deterministic, jax.core.Tracer) or not deterministic):
        raise NotImplementedError(
            f"this attention has no dropout, so it needs a static dropout_rate=0 or deterministic=True, got {rate} and "
            f"{deterministic}; to train with dropout, use Flax's own attention_fn"
        )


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
