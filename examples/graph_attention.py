"""A graph attention layer (GATv2) as one `segment_reduce`. Nothing is stored for each edge.

Edges are padded with the id -1, which drops them, so graphs of different sizes can share one compiled function.
"""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf


def score(sender, receiver, direction):
    """One logit for each head."""
    return (jax.nn.leaky_relu(sender + receiver, 0.2) * direction).sum(-1)


def layer(nodes, direction, senders, receivers):
    """`nodes` is [nodes, heads, size] and `direction` is [heads, size]. A node without edges gets 0."""

    def message(edge):
        sender, receiver = nodes[edge[0]], nodes[edge[1]]
        return score(sender, receiver, direction), sender

    return jf.segment_reduce(
        jf.reducers.softmax_mean,
        (senders, receivers),
        receivers,
        len(nodes),
        prologue=message,
        epilogue=lambda result: jax.nn.elu(result.mean),
    )


def plain_layer(nodes, direction, senders, receivers):
    logits = score(nodes[senders], nodes[receivers], direction)
    logits = jnp.where(receivers[:, None] >= 0, logits, -jnp.inf)
    peaks = jnp.nan_to_num(jax.ops.segment_max(jax.lax.stop_gradient(logits), receivers, len(nodes)))
    weights = jnp.exp(logits - peaks[receivers])
    mass = jax.ops.segment_sum(weights, receivers, len(nodes))
    total = jax.ops.segment_sum(weights[..., None] * nodes[senders], receivers, len(nodes))
    return jax.nn.elu(total / jnp.where(mass > 0, mass, 1)[..., None])


def random_graph(nodes, edges, padding):
    random = np.random.default_rng(0)
    ends = np.pad(random.integers(nodes, size=(2, edges)), ((0, 0), (0, padding)), constant_values=-1)
    features = random.standard_normal((nodes, 4, 16), np.float32), random.standard_normal((4, 16), np.float32) / 4
    return tuple(map(jnp.asarray, (*features, *ends)))


if __name__ == "__main__":
    graph = random_graph(nodes=10_000, edges=200_000, padding=62_144)
    print("largest difference from JAX:", abs(jax.jit(layer)(*graph) - jax.jit(plain_layer)(*graph)).max())
