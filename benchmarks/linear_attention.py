"""Linear attention with gradients, against the chunked algorithms as people write them in plain JAX."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks.case import Case, normal, row, with_gradients


def unit_inverse(system):
    """Of the identity plus the strictly lower part, by doubling the blocks. It is faster than `solve_triangular`."""
    if (length := system.shape[-1]) == 1:
        return jnp.ones_like(system)
    half = length // 2
    first, second = unit_inverse(jnp.stack([system[..., :half, :half], system[..., half:, half:]]))
    return jnp.block([[first, jnp.zeros_like(first)], [-second @ system[..., half:, :half] @ first, second]])


def chunked(q, k, v, log_decay, beta=None, *, length, together):
    """What needs no scan is done for all the chunks `together`, or else in the scan, where it stays in the cache."""
    batch, tokens, heads, size = q.shape

    def split(x):
        x = jnp.pad(x, [(0, 0), (0, -tokens % length)] + [(0, 0)] * (x.ndim - 2))
        return x.reshape(batch, -1, length, heads, x[0, 0, 0].size).transpose(1, 0, 3, 2, 4)

    def prepare(q, k, v, log_decay, beta):
        sums = jnp.cumsum(log_decay, -2)
        between, erased = jnp.exp(jnp.where(jnp.tri(length, dtype=bool), sums - sums.mT, -jnp.inf)), None
        if beta is not None:
            inverse = unit_inverse(beta * (k @ k.mT) * between) * beta.mT
            v, erased = inverse @ v, inverse @ (k * jnp.exp(sums))
        last = sums[..., -1:, :]
        return (q @ k.mT * between, q * jnp.exp(sums)), (k * jnp.exp(last - sums), v, erased, jnp.exp(last))

    def advance(state, chunk):
        k, v, erased, decay = chunk
        v = v if erased is None else v - erased @ state
        return decay * state + k.mT @ v, (state, v)

    def read(scores, q, state, v):
        return (q @ state + scores @ v) * size**-0.5

    def step(state, chunk):
        readers, writers = prepare(*chunk)
        state, seen = advance(state, writers)
        return state, read(*readers, *seen)

    chunks, empty = jax.tree.map(split, (q, k, v, log_decay, beta)), jnp.zeros((batch, heads, size, size))
    if together:
        readers, writers = prepare(*chunks)
        output = read(*readers, *lax.scan(advance, empty, writers)[1])
    else:
        output = lax.scan(jax.checkpoint(step, prevent_cse=False), empty, chunks)[1]
    return output.transpose(1, 0, 3, 2, 4).reshape(batch, -1, heads, size)[:, :tokens]


def gated(batch, tokens, heads, size, *, delta):
    q, k, v, cotangent = (normal(batch, tokens, heads, size) for _ in range(4))
    k /= jnp.linalg.norm(k, axis=-1, keepdims=True)
    gates = [jax.nn.log_sigmoid(normal(batch, tokens, heads) + 3)]
    gates += [jax.nn.sigmoid(normal(batch, tokens, heads))] * delta
    rivals = [functools.partial(chunked, length=n, together=way) for n in (64, 32) for way in (True, False)]
    ours = functools.partial(jf.nn.linear_attention, implementation="kernel")
    ours, *plain = (with_gradients(function, 3 + len(gates)) for function in (ours, *rivals))
    # The least work is that of the token loop: 2 or 3 products with the state, and twice as many backward.
    return Case((q, k, v, *gates, cotangent), ours, plain, flops=6 * (2 + delta) * q.size * size)


_SIZES = (1, 4096, 8, 64), (1, 4001, 7, 72)
row(*_SIZES, name="linear_attention_grad", jax=1.2)(functools.partial(gated, delta=False))
row(*_SIZES, name="linear_attention_delta_grad", jax=1.2)(functools.partial(gated, delta=True))
