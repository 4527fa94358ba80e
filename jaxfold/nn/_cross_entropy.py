"""A linear layer and its cross-entropy loss, without the logits."""

import jax
import jax.numpy as jnp

from jaxfold import Reducer, reduce, reducers
from jaxfold._types import Implementation
from jaxfold.nn._arrays import at_least_float32, clamped, floats, vmap_over


def linear_cross_entropy(
    hidden: object, weight: object, labels: object, *, bias: object = None, implementation: Implementation = None
) -> jax.Array:
    """The cross-entropy of the logits `hidden @ weight.T + bias`, which are never stored; one loss for each label.

    Args:
        hidden: `[..., width]`.
        weight: `[classes, width]`.
        labels: `[...]` ints. A negative label gives 0, and one past the classes gives NaN.
        bias: `[classes]`.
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

    def loss(row: jax.Array, label: jax.Array) -> jax.Array:
        def logit(x: tuple[jax.Array, jax.Array | None]) -> jax.Array:
            product = jnp.dot(row, x[0], preferred_element_type=dtype)
            return product if x[1] is None else product + x[1].astype(dtype)

        # Picking the label's logit in the same pass gives `weight` a single gradient, softmax minus one-hot.
        pick = lambda logit, position: jnp.where(position == label, logit, 0)
        labelled = Reducer(jnp.add, 0, pick, commutative=True, positional=True, share=lambda part, total: part)
        return reduce(
            (reducers.logsumexp, labelled),
            (weight, bias),
            prologue=logit,
            stop=jnp.where(label < 0, 0, classes),
            epilogue=lambda sums: jnp.where(label < 0, 0, jnp.where(label < classes, sums[0] - sums[1], jnp.nan)),
            implementation=implementation,
        )

    return vmap_over(range(labels.ndim), loss, (hidden, range(hidden.ndim)), (labels, range(labels.ndim)))
