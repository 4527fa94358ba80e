"""One step of decoding from a paged KV cache, with grouped heads, a sliding window and ALiBi.

The new key and value are written in place. Each head then reads only the rows in its window, through the page table.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf

PAGE = 16


@functools.partial(jax.jit, static_argnames="window", donate_argnames="cache")
def decode(cache, tables, positions, query, new, slopes, window):
    """Returns the updated cache, and an output shaped like `query`.

    Args:
        cache: Keys and values, each [pages, PAGE, kv_heads, size].
        tables: [batch, most pages], the pages of each sequence in order.
        positions: [batch], where the new token goes in each sequence.
        query: [batch, kv_heads, group, size].
        new: The new token's key and value, each [batch, kv_heads, size].
        slopes: [kv_heads, group].
        window: How many tokens a query sees, its own included.
    """
    cache = jf.scatter(cache, (tables[jnp.arange(len(tables)), positions // PAGE], positions % PAGE), new)

    def attend(q, slope, cache, table, position):
        def score_and_value(token):
            key, value = (pool[table[token // PAGE], token % PAGE] for pool in cache)
            return q @ key * len(q) ** -0.5 - slope * (position - token), value

        tokens = jnp.arange(len(table) * PAGE)
        bounds = {"start": position + 1 - window, "stop": position + 1}
        return jf.reduce(jf.reducers.softmax_mean, tokens, prologue=score_and_value, **bounds).mean

    group = jax.vmap(attend, (0, 0, None, None, None))
    heads = jax.vmap(group, (0, 0, 2, None, None))
    return cache, jax.vmap(heads, (0, None, None, 0, 0))(query, slopes, cache, tables, positions)


def plain_decode(cache, tables, positions, query, new, slopes, window):
    place = tables[np.arange(len(tables)), positions // PAGE], positions % PAGE
    cache = tuple(jnp.asarray(pool).at[place].set(row) for pool, row in zip(cache, new))
    keys, values = (jnp.nan_to_num(pool[tables]).reshape(len(tables), -1, *pool.shape[2:]) for pool in cache)
    age = (positions[:, None] - np.arange(keys.shape[1]))[:, None, None]
    scores = jnp.einsum("bhgd,bshd->bhgs", query, keys) * query.shape[-1] ** -0.5 - slopes[..., None] * age
    return cache, jnp.einsum("bhgs,bshd->bhgd", jax.nn.softmax(scores, where=(age >= 0) & (age < window)), values)


def random_inputs(batch, pages_each, kv_heads=2, group=4, size=64):
    """Sequences of random lengths on shuffled pages. Rows that were never written hold NaN."""
    random = np.random.default_rng(0)
    normal = lambda *shape: random.standard_normal(shape, np.float32)
    tables = random.permutation(batch * pages_each).reshape(batch, pages_each)
    positions = random.integers(pages_each * PAGE, size=batch)
    cache = normal(2, tables.size, PAGE, kv_heads, size)
    sequence, token = np.nonzero(np.arange(pages_each * PAGE) >= positions[:, None])
    cache[:, tables[sequence, token // PAGE], token % PAGE] = np.nan
    slopes = np.geomspace(2**-1, 2**-8, kv_heads * group, dtype=np.float32).reshape(kv_heads, group)
    query, new = normal(batch, kv_heads, group, size), tuple(normal(2, batch, kv_heads, size))
    return tuple(cache), tables, positions, query, new, slopes


if __name__ == "__main__":
    inputs = random_inputs(batch=8, pages_each=256)
    difference = decode(*inputs, window=1024)[1] - plain_decode(*inputs, window=1024)[1]
    print("largest difference from JAX:", abs(difference).max())
