"""A linear layer and its cross-entropy loss, without the logits."""

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxfold import Reducer, reduce, reducers
from jaxfold._types import Implementation
from jaxfold.nn import _scores
from jaxfold.nn._arrays import at_least_float32, clamped, floats, vmap_over


def linear_cross_entropy(
    hidden: object,
    weight: object,
    labels: object,
    *,
    bias: object = None,
    logit_mod: _scores.Mod | None = None,
    label_smoothing: ArrayLike = 0.0,
    return_residual: bool = False,
    implementation: Implementation = None,
) -> jax.Array | tuple[jax.Array, jax.Array]:
    """The cross-entropy of the logits `hidden @ weight.T + bias`, stored only if small; one loss for each label.

    Args:
        hidden: `[..., width]`.
        weight: `[classes, width]`.
        labels: `[...]` ints. A negative label gives 0, and one past the classes gives NaN.
        bias: `[classes]`.
        logit_mod: `logit_mod(logit)`, on scalars, after the bias.
        label_smoothing: The part of the target, from 0 to 1, that is spread evenly over all the classes.
        return_residual: Also returns the logsumexp of the logits, as for a z-loss. It is 0 for a negative label.
        implementation: "kernel", "xla", or None for a kernel wherever one can be made.
    """
    hidden, weight = floats("hidden", hidden), floats("weight", weight)
    if weight.ndim != 2 or hidden.shape[-1:] != weight.shape[1:]:
        raise ValueError(
            f"hidden must be [..., width] and weight [classes, width], got shapes {hidden.shape} and {weight.shape}"
        )
    classes, dtype = weight.shape[0], at_least_float32(hidden, weight)
    labels = clamped("labels", labels, hidden.shape[:-1], classes)
    bias = None if bias is None else floats("bias", bias)
    if bias is not None and bias.shape != (classes,):
        raise ValueError(f"bias must have one entry for each row of weight, shape {(classes,)}; got {bias.shape}")
    _scores.check_mods(logit_mod=logit_mod)
    smoothing = _checked_smoothing(label_smoothing, dtype)

    def loss(row: jax.Array, label: jax.Array) -> jax.Array | tuple[jax.Array, jax.Array]:
        def logit(x: tuple[jax.Array, jax.Array | None]) -> jax.Array:
            product = jnp.dot(row, x[0], preferred_element_type=dtype)
            biased = product if x[1] is None else product + x[1].astype(dtype)
            if logit_mod is None:
                return biased
            return floats("logit_mod's result", _scores.modified("logit_mod", logit_mod, biased)).astype(dtype)

        def times_target(logit: jax.Array, position: jax.Array) -> jax.Array:
            if smoothing is None:
                return jnp.where(position == label, logit, 0)
            target = jnp.where(position == label, 1 - smoothing, 0) + smoothing / classes
            return target * jnp.where((target == 0) & (logit == -jnp.inf), 0, logit)

        def finish(sums: tuple[jax.Array, jax.Array]) -> jax.Array | tuple[jax.Array, jax.Array]:
            value = jnp.where(label < 0, 0, jnp.where(label < classes, sums[0] - sums[1], jnp.nan))
            return (value, jnp.where(label < 0, 0, sums[0])) if return_residual else value

        # Weighing the logits by the target in the same pass gives `weight` a single gradient, softmax minus target.
        labelled = Reducer(jnp.add, 0, times_target, commutative=True, positional=True, share=lambda part, total: part)
        return reduce(
            (reducers.logsumexp, labelled),
            (weight, bias),
            prologue=logit,
            stop=jnp.where(label < 0, 0, classes),
            epilogue=finish,
            implementation=implementation,
        )

    if labels.ndim < 2 or any(part for x in (hidden, labels) for part in jax.typeof(x).sharding.spec):
        return vmap_over(range(labels.ndim), loss, (hidden, range(hidden.ndim)), (labels, range(labels.ndim)))
    # With one axis of tokens, the gradient of `weight` is one matrix product.
    results = vmap_over("t", loss, (hidden.reshape(labels.size, weight.shape[1]), "tw"), (labels.ravel(), "t"))
    return jax.tree.map(lambda result: result.reshape(labels.shape), results)


def _checked_smoothing(value: ArrayLike, dtype: type[np.floating]) -> jax.Array | None:
    """None if it is known to be 0."""
    array = floats("label_smoothing", value)
    if array.ndim:
        raise ValueError(f"label_smoothing must be a scalar, got shape {array.shape}; use jax.vmap for one per label")
    if isinstance(value, jax.core.Tracer):
        return array.astype(dtype)
    if not 0 <= (known := np.asarray(value)) <= 1:
        raise ValueError(f"label_smoothing must lie between 0 and 1, got {value}")
    return array.astype(dtype) if known else None
