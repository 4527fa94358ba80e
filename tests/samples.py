"""A custom rule that is not linear, and the reducer that the manual shows for `share`."""

import jax
import jax.numpy as jnp

import jaxfold as jf


@jax.custom_vjp
def clip_cotangent(x):
    return x


clip_cotangent.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -1, 1),))


def merge(a, b):
    peak = jnp.maximum(a[0], b[0])
    return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)


LOGSUMEXP = jf.Reducer(
    merge,
    (-jnp.inf, 0.0),
    lambda x: (x, jnp.ones_like(x)),
    lambda state: state[0] + jnp.log(state[1]),
    share=lambda part, total: (jnp.zeros_like(part[0]), part[1] * jnp.exp(part[0] - total[0])),
)
