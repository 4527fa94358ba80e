"""The CTC loss of speech recognition as one fold. Prints its error and its speed against optax."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
from comparing import compare

import jaxfold as jf

NEVER = -1e5  # The logarithm of 0. It is finite, so that `logaddexp` has a gradient.


def ctc_loss(logits, frames, labels, length):
    """One utterance: the first `frames` rows of `logits` spell the first `length` of `labels`. Class 0 is the blank."""
    repeats = labels == jnp.append(0, labels[:-1])
    shifted = lambda scores: jnp.append(NEVER, scores)

    def step(state, frame):
        # Of the paths that have spelled n labels, `blank[n]` end in a blank and `label[n - 1]` in that label.
        blank, label = state
        either = jnp.logaddexp(blank, shifted(label))
        arriving = jnp.where(repeats, blank[:-1], either[:-1])  # Only a blank can part equal labels.
        return either + frame[0], jnp.logaddexp(label, arriving) + frame[labels]

    start = jnp.full(len(labels) + 1, NEVER).at[0].set(0), jnp.full(len(labels), NEVER)
    blank, label = jf.fold(step, start, jax.nn.log_softmax(logits), stop=frames)
    return -jnp.logaddexp(blank, shifted(label))[length]


def loss(*batch):
    return jax.vmap(ctc_loss)(*batch).mean()


def optax_loss(logits, frames, labels, lengths):
    padding = lambda array, counts: (jnp.arange(array.shape[1]) >= counts[:, None]).astype(jnp.float32)
    return optax.ctc_loss(logits, padding(logits, frames), labels, padding(labels, lengths)).mean()


def random_batch(size, frames, labels, classes=32):
    random = np.random.default_rng(0)
    return jax.device_put(
        (
            random.standard_normal((size, frames, classes), np.float32),
            random.integers(frames // 2, frames + 1, size),
            random.integers(1, classes, (size, labels)),
            random.integers(labels // 2, labels + 1, size),
        )
    )


def main(size=64, frames=500, labels=100):
    batch, title = random_batch(size, frames, labels), f"CTC of {size} utterances of up to {frames} frames"
    return (
        compare(title, loss, "optax", optax_loss, *batch),
        compare("its gradient", jax.grad(loss), "optax", jax.grad(optax_loss), *batch),
    )


if __name__ == "__main__":
    main()
