"""Attention with dropout, packed documents, a table of blocks, and a paged cache."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf
from benchmarks.case import Case, normal, row, with_gradients

attention = functools.partial(jf.nn.dot_product_attention, implementation="kernel")


def dropped_attention(q, k, v, rng, *, rate):
    scores = jnp.einsum("bhtd,bhsd->bhts", q.swapaxes(1, 2) * q.shape[-1] ** -0.5, k.swapaxes(1, 2))
    weights = jax.nn.softmax(scores) * jax.random.bernoulli(rng, 1 - rate, scores.shape) / (1 - rate)
    return jnp.einsum("bhts,bhsd->bthd", weights, v.swapaxes(1, 2))


@row((1, 2048, 8, 64), (1, 1999, 7, 72), jax=3)
def attention_dropout_grad(batch, tokens, heads, size):
    q, k, v, cotangent = (normal(batch, tokens, heads, size) for _ in range(4))
    ours = lambda q, k, v, rng: attention(q, k, v, dropout_rate=0.1, dropout_rng=rng, broadcast_dropout=False)
    return Case(
        (q, k, v, jax.random.PRNGKey(0), cotangent),
        with_gradients(ours, 3),
        [with_gradients(functools.partial(dropped_attention, rate=0.1), 3)],
        flops=14 * batch * tokens**2 * heads * size,
    )


@row((16384, 128, 8, 64), (15999, 131, 7, 72), separate=0.7)
def attention_documents(tokens, typical, heads, size):
    """Causal documents of 3/4 to 5/4 of the typical length. Apart, they are a batch that is padded to the longest."""
    ends = np.cumsum(np.random.default_rng(0).integers(3 * typical // 4, 5 * typical // 4 + 1, 2 * tokens // typical))
    ends = np.append(ends[ends < tokens], tokens)
    lengths = np.diff(ends, prepend=0).astype(np.int32)
    ids = np.repeat(np.arange(len(lengths), dtype=np.int32), lengths)
    offsets = np.arange(tokens) - (ends - lengths)[ids]
    packed = [normal(1, tokens, heads, size) for _ in range(3)]
    padded = [jnp.zeros((len(lengths), lengths.max(), heads, size)).at[ids, offsets].set(x[0]) for x in packed]

    def apart(function):
        options = dict(is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths)
        return lambda packed, ids, padded: function(*padded, **options)

    return Case(
        (packed, jnp.asarray(ids[None]), padded),
        lambda packed, ids, padded: attention(*packed, is_causal=True, segment_ids=ids),
        [lambda *arguments: apart(jax.nn.dot_product_attention)(*arguments)[None, ids, offsets]],
        unchecked={"separate": apart(attention)},
        flops=2 * float((lengths**2).sum()) * heads * size,
    )


@row((1, 4096, 128, 8, 64), (1, 3999, 128, 7, 72), dense=6)
def attention_block_table(batch, tokens, block, heads, size):
    """A tenth of the blocks are set, those on the diagonal among them."""
    count, random = -(-tokens // block), np.random.default_rng(0)
    ranks = random.random((count, count)) - np.eye(count)
    table = jnp.asarray(ranks <= np.quantile(ranks, 0.1))
    sees = lambda table, batch, head, q_index, kv_index: table[q_index // block, kv_index // block]
    return Case(
        (*(normal(batch, tokens, heads, size) for _ in range(3)), table),
        lambda q, k, v, table: attention(q, k, v, mask_mod=functools.partial(sees, table)),
        [
            lambda q, k, v, table: jax.nn.dot_product_attention(
                q, k, v, mask=sees(table, 0, 0, *np.ogrid[:tokens, :tokens])
            )
        ],
        unchecked={"dense": lambda q, k, v, table: attention(q, k, v)},
        flops=0.4 * batch * tokens**2 * heads * size,
    )


@row((2048, 16, 16, 4, 64), (1999, 16, 14, 2, 72), unpaged=0.8)
def paged_attention(longest, page_size, heads, kv_heads, size):
    """Two sequences take a prefill and six decode. Unpaged, each prefill is a call, and the six are a third."""
    lengths = np.int32(longest * np.array([0.19, 0.55, 1, 0.9, 0.7, 0.45, 0.8, 0.3]))
    starts = np.cumsum([0, lengths[0], lengths[1] // 5, *[1] * 6], dtype=np.int32)
    most_pages = -(-longest // page_size)
    table = np.random.default_rng(0).permutation(8 * most_pages).astype(np.int32).reshape(8, most_pages)
    query, pages = normal(starts[-1], heads, size), [normal(table.size, page_size, kv_heads, size) for _ in range(2)]
    whole = [pool[table].reshape(8, -1, kv_heads, size) for pool in pages]
    caches = [*([x[s, : lengths[s]] for x in whole] for s in range(2)), [x[2:] for x in whole]]

    def unpaged(prefill, decode, query, pages, places, caches):
        ranges = zip(itertools.pairwise(starts), caches[:2])
        prefills = [prefill(query[start:stop], *cache) for (start, stop), cache in ranges]
        decoded = decode(query[starts[2] :, None], *caches[2], key_value_seq_lengths=places[1][2:])
        return jnp.concatenate([*prefills, decoded[:, 0]])

    def plain_prefill(q, k, v):
        return jax.nn.dot_product_attention(q, k, v, mask=jnp.tri(len(q), len(k), len(k) - len(q), bool))

    our_prefill = lambda q, k, v: attention(q, k, v, is_causal=True, query_offset=len(k) - len(q))
    counts = np.diff(starts)
    return Case(
        (query, pages, tuple(map(jnp.asarray, (table, lengths, starts))), caches),
        lambda query, pages, places, caches: jf.nn.paged_attention(query, *pages, *places, implementation="kernel"),
        [functools.partial(unpaged, plain_prefill, jax.nn.dot_product_attention)],
        unchecked={"unpaged": functools.partial(unpaged, our_prefill, attention)},
        flops=4 * float((counts * (lengths - counts / 2)).sum()) * heads * size,
    )
