"""FlashAttention-1 as nested folds in one kernel.

The outer loop walks blocks of keys and carries the whole output. The inner loop walks blocks of queries and updates
their rows of it.
"""

import jax
import jax.numpy as jnp

import jaxfold as jf


def attention(queries, keys, values, block=16):
    """One head, on arrays of shape [tokens, size] whose lengths are multiples of `block`."""
    queries, keys, values = (array.reshape(-1, block, array.shape[1]) for array in (queries, keys, values))

    def visit_keys(state, key_block):
        k, v = key_block

        def visit_queries(_, query_block):
            q, (peak, mass, output) = query_block
            scores = q @ k.T * q.shape[1] ** -0.5
            new_peak = jnp.maximum(peak, scores.max(1, keepdims=True))
            kept, weights = mass * jnp.exp(peak - new_peak), jnp.exp(scores - new_peak)
            new_mass = kept + weights.sum(1, keepdims=True)
            return None, (new_peak, new_mass, (kept * output + weights @ v) / new_mass)

        return jf.scan(visit_queries, None, (queries, state))[1]

    rows = (len(queries), block)
    init = jnp.full((*rows, 1), -jnp.inf), jnp.zeros((*rows, 1)), jnp.zeros((*rows, values.shape[2]))
    return jf.fold(visit_keys, init, (keys, values), epilogue=lambda state: state[2]).reshape(-1, values.shape[2])


def plain_attention(queries, keys, values):
    return jax.nn.softmax(queries @ keys.T * queries.shape[1] ** -0.5) @ values


if __name__ == "__main__":
    qkv = jax.random.normal(jax.random.key(0), (3, 512, 32))
    print("largest difference from JAX:", abs(attention(*qkv) - plain_attention(*qkv)).max())
