"""Mamba's selective scan as one `accumulate`. The states, [length, channels, size], are never stored going forward."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf


def selective_scan(x, delta, b, c, a, d):
    """`x`, `delta`: [length, channels]. `b`, `c`: [length, size]. `a`: [channels, size]. `d`: [channels]."""

    def discretise(step):
        x, delta, b, _ = step
        return jnp.exp(delta[:, None] * a), (delta * x)[:, None] * b

    def read_out(state, step):
        x, _, _, c = step
        return state @ c + d * x

    return jf.accumulate(jf.reducers.affine, (x, delta, b, c), prologue=discretise, output=read_out)


def plain_selective_scan(x, delta, b, c, a, d):
    steps = jnp.exp(delta[..., None] * a), (delta * x)[..., None] * b[:, None]
    _, states = jax.lax.associative_scan(lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), steps)
    return jnp.einsum("tcn,tn->tc", states, c) + d * x


def random_inputs(length, channels, size=16):
    random = np.random.default_rng(0)
    shapes = [(length, channels)] * 2 + [(length, size)] * 2 + [(channels, size), (channels,)]
    x, delta, b, c, a, d = (random.standard_normal(shape, np.float32) for shape in shapes)
    return x, 0.1 * np.exp(delta / 2), b, c, -np.exp(a), d


if __name__ == "__main__":
    inputs = random_inputs(length=2048, channels=256)
    difference = jax.jit(selective_scan)(*inputs) - jax.jit(plain_selective_scan)(*inputs)
    print("largest difference from JAX:", abs(difference).max())
