"""FlashAttention-2 as a reducer. Prints its error and its speed against JAX's attention."""

import argparse
import functools

import jax
import jax.numpy as jnp
from comparing import compare

import jaxfold as jf


def merge(a, b):
    """A state is the largest score, the sum of the weights measured from it, and the weighted sum of the values."""
    peak = jnp.maximum(a[0], b[0])
    scale_a, scale_b = jnp.exp(a[0] - peak), jnp.exp(b[0] - peak)
    return peak, scale_a * a[1] + scale_b * b[1], scale_a * a[2] + scale_b * b[2]


online_softmax = jf.Reducer(
    merge,
    identity=(-jnp.inf, 0.0, 0.0),
    lift=lambda pair: (pair[0], 1.0, pair[1]),
    finish=lambda state: state[2] / state[1],
    commutative=True,
)


def attend(query, position, keys, values):
    """One query of one head. It sees the keys up to its own position, and the work beyond them is not done."""
    score = lambda kv: (query @ kv[0] * len(query) ** -0.5, kv[1])
    return jf.reduce(online_softmax, (keys, values), prologue=score, stop=position + 1)


def attention(queries, keys, values):
    """Causal attention on arrays of shape [tokens, heads, size]."""
    heads = jax.vmap(attend, (0, None, 1, 1))
    return jax.vmap(heads, (0, 0, None, None))(queries, jnp.arange(len(queries)), keys, values)


plain_attention = functools.partial(jax.nn.dot_product_attention, is_causal=True)


def main(tokens=2048):
    qkv = jax.random.normal(jax.random.key(0), (3, tokens, 8, 64))
    return compare(f"causal attention: {tokens} tokens, 8 heads of 64", attention, "JAX", plain_attention, *qkv)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, default=2048)
    main(**vars(parser.parse_args()))
