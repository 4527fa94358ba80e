"""Softmax as one kernel: a reducer finds each row's peak and mass in one pass, and the epilogue normalises the row."""

import jax
import jax.numpy as jnp

import jaxfold as jf


def merge(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


def softmax(row):
    online = jf.Reducer(merge, identity=(-jnp.inf, 0.0), lift=lambda x: (x, 1.0), commutative=True)
    return jf.reduce(online, row, epilogue=lambda state: jnp.exp(row - state[0]) / state[1])


if __name__ == "__main__":
    x = jax.random.normal(jax.random.key(0), (1000, 1000))
    print("largest difference from jax.nn.softmax:", abs(jax.vmap(softmax)(x) - jax.nn.softmax(x)).max())
