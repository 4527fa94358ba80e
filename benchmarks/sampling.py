"""Rows whose steps draw random numbers."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks.case import Case, normal, row, with_gradients


@row((4096, 500), (4001, 503), jax=3, gpu_scale=32)
def random_paths(paths, steps):
    """Euler steps of a mean-reverting diffusion, with the gradients of its two rates and of where each path starts."""

    def move(rates, x, noise):
        return x + rates[0] * (1 - x) / steps + rates[1] * jnp.sqrt(1 + x * x) * noise / steps**0.5

    def drawing(scan, rates, start, seed):
        step = lambda x, key: (move(rates, x, jax.random.normal(key, x.shape)), None)
        return scan(step, start, jax.random.split(jax.random.key(seed), steps))[0]

    def drawn_before(unroll, rates, start, seed):
        keys = jax.random.split(jax.random.key(seed), steps)
        noise = jax.vmap(lambda key: jax.random.normal(key, start.shape))(keys)
        return lax.scan(lambda x, noise: (move(rates, x, noise), None), start, noise, unroll=unroll)[0]

    spellings = [
        functools.partial(drawing, scan) for scan in (functools.partial(jf.scan, implementation="kernel"), lax.scan)
    ]
    spellings += [functools.partial(drawn_before, unroll) for unroll in (1, 4)]
    ours, *plain = (with_gradients(function, 2) for function in spellings)
    arguments = jnp.array([1, 0.3]), normal(paths), jnp.int32(0), normal(paths)
    return Case(arguments, ours, plain, flops=2 * 170 * paths * steps)  # The operations of a step, in each pass.
