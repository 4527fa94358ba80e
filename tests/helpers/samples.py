"""Custom rules, users' reducers and calls that several test files use."""

import jax
import jax.numpy as jnp
import numpy as np
from oracles import KERNEL, integers

import jaxfold as jf


@jax.custom_vjp
def clip_cotangent(x):
    """A rule that is not linear."""
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


def merge(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


# The reducer that the manual shows for `share`.
LOGSUMEXP = jf.Reducer(
    merge,
    (-jnp.inf, 0.0),
    lambda x: (x, jnp.ones_like(x)),
    lambda state: state[0] + jnp.log(state[1]),
    share=lambda part, total: (jnp.zeros_like(part[0]), part[1] * jnp.exp(part[0] - total[0])),
)


# No guard against -inf - -inf: it gives NaN as soon as a kernel merges an empty piece.
TEXTBOOK = jf.Reducer(
    merge, (-jnp.inf, 0), lambda x: (x, jnp.ones_like(x)), lambda s: s[0] + jnp.log(s[1]), commutative=True
)


# A polynomial hash modulo 2**32: exact, and changed by any element that is lost, repeated or out of order.
HASH = jf.Reducer(
    lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1, 0), lambda x: (jnp.full_like(x, 31), x), lambda state: state[1]
)


def words(seed, shape):
    return integers(seed, 0, 2**32, shape, np.uint32)


def softmax(x):
    return jf.reduce(jf.reducers.logsumexp, x, axis=1, epilogue=lambda total: jnp.exp(x - total[:, None]), **KERNEL)


def nested(blocks):
    step = lambda state, block: jnp.logaddexp(state, jf.reduce(jf.reducers.logsumexp, block))
    return jf.fold(step, jnp.zeros(blocks.shape[2]), blocks, **KERNEL)


def causal(q):
    return jf.nn.dot_product_attention(q, q, q, is_causal=True, **KERNEL)


def custom_scatter(table, updates):
    return jf.scatter(table, np.arange(len(updates)) % 7, updates, lambda old, new: 0.5 * old + new, **KERNEL)
