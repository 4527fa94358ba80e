"""Rows whose steps look up tables: a learned bias, neighbour lists, a softmax in segments, and grouped products."""

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf
from benchmarks.case import Case, integers, normal, row, with_gradients
from benchmarks.pairwise import heads_first_attention

KERNEL = dict(implementation="kernel")


def bucket(distance, count):
    """As in T5: half the buckets for each side, exact nearby and logarithmic far away.

    No distance lies on an edge, where the rounding of the logarithm would choose the bucket.
    """
    side, exact = count // 2, count // 4
    far = exact + (jnp.log(jnp.maximum(abs(distance), 1) / (exact - 0.37)) * (side - exact) / np.log(16)).astype(int)
    return side * (distance < 0) + jnp.where(abs(distance) < exact, abs(distance), jnp.minimum(far, side - 1))


@row((1, 2048, 8, 64, 32), (1, 1999, 7, 72, 36), jax=2)
def attention_learned_bias_grad(batch, tokens, heads, size, buckets, options=KERNEL):
    def ours(q, k, v, table):
        biased = lambda score, batch, head, i, j: score + table[head, bucket(i - j, buckets)]
        return jf.nn.dot_product_attention(q, k, v, score_mod=biased, **options)

    def plain(q, k, v, table):
        positions = jnp.arange(tokens)
        return heads_first_attention(q, k, v, bias=table[:, None, bucket(positions[:, None] - positions, buckets)])

    q, k, v, cotangent = (normal(batch, tokens, heads, size) for _ in range(4))
    return Case(
        (q, k, v, normal(heads, buckets), cotangent),
        with_gradients(ours, 4),
        [with_gradients(plain, 4)],
        flops=14 * batch * tokens**2 * heads * size,
        tolerance=1e-3,  # XLA adds a million terms to each bucket, one after another.
    )


def pair_energy(p, q):
    """Lennard-Jones, softened so that random points stay finite."""
    inverse = 1 / (((p - q) ** 2).sum(-1) + 0.5) ** 3
    return inverse * (inverse - 1)


@row((20_000, 64), (19_997, 61), jax=1.5)
def neighbour_forces(particles, neighbours, options=KERNEL):
    def ours(x, lists):
        at = lambda p, own: jf.reduce(jf.reducers.sum, own, prologue=lambda j: pair_energy(p, x[j]), **options)
        return jax.vmap(at)(x, lists).sum()

    plain = lambda x, lists: pair_energy(x[:, None], x[lists]).sum()
    return Case((normal(particles, 3), integers(particles, particles, neighbours)), jax.grad(ours), [jax.grad(plain)])


def segment_softmax(edges, nodes, *heads, options=KERNEL):
    def plain(logits, ids):
        peaks = jax.ops.segment_max(jax.lax.stop_gradient(logits), ids, nodes)
        weights = jnp.exp(logits - peaks[ids])
        return weights / jax.ops.segment_sum(weights, ids, nodes)[ids]

    ours = lambda logits, ids: jf.nn.segment_softmax(logits, ids, nodes, **options)
    arguments = normal(edges, *heads), integers(nodes, edges), normal(edges, *heads)
    return Case(arguments, with_gradients(ours, 1), [with_gradients(plain, 1)])


row((500_000, 50_000), (499_979, 50_021), name="segment_softmax", jax=1.5)(segment_softmax)
row((500_000, 50_000, 4), (499_979, 50_021, 5), name="segment_softmax_heads", jax=1.5)(segment_softmax)


@row((2048, 16, 256, 256), (1999, 15, 250, 261), jax=0.8)
def grouped_matmul_grad(rows, groups, inputs, outputs, options=KERNEL):
    """Sorted rows, each times the weights of its group. The rival pads each group to the largest."""
    ids = np.sort(np.random.default_rng(0).integers(0, groups, rows, np.int32))
    slots = np.arange(rows) - np.searchsorted(ids, ids)

    def ours(x, weights, ids):
        return jf.scan(lambda _, e: (None, e[0] @ weights[e[1]]), None, (x, ids), **options)[1]

    def padded(x, weights, ids):
        batch = jnp.zeros((groups, slots.max() + 1, inputs), x.dtype).at[ids, slots].set(x, unique_indices=True)
        return jnp.einsum("gri,gio->gro", batch, weights)[ids, slots]

    return Case(
        (normal(rows, inputs), normal(groups, inputs, outputs), jnp.asarray(ids), normal(rows, outputs)),
        with_gradients(ours, 2),
        [with_gradients(padded, 2)],
        flops=6 * rows * inputs * outputs,
    )
