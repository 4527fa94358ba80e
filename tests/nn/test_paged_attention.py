"""`paged_attention` against a loop over its sequences."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import processes
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, normal

import jaxfold as jf

paged = functools.partial(jf.nn.paged_attention, **KERNEL)


def looped(query, keys, values, table, lengths, starts, window=np.inf, mod=lambda scores, *_: scores, sinks=None):
    """Plain JAX, for tables, lengths and starts that are known and right."""
    heads, output = query.shape[1], jnp.zeros((*query.shape[:2], values.shape[-1]))
    for sequence, (length, start, stop) in enumerate(zip(lengths, starts, starts[1:])):
        tokens, positions = np.arange(length), np.arange(length - stop + start, length)[:, None]
        k, v = (pool[table[sequence, tokens // pool.shape[1]], tokens % pool.shape[1]] for pool in (keys, values))
        k, v = (jnp.repeat(x, heads // x.shape[1], 1) for x in (k, v))
        scores = jnp.einsum("thd,shd->hts", query[start:stop], k) / query.shape[-1] ** 0.5
        scores = mod(scores, sequence, np.arange(heads)[:, None, None], positions, tokens)
        scores = jnp.where((tokens <= positions) & (positions - tokens <= window), scores, -jnp.inf)
        if sinks is not None:
            scores = jnp.concatenate([scores, jnp.broadcast_to(sinks[:, None, None], (heads, stop - start, 1))], -1)
        output = output.at[start:stop].set(jnp.einsum("hts,shd->thd", jax.nn.softmax(scores)[..., :length], v))
    return output


def expected_of(query, keys, values, *places):
    return np.array(oracles.quick_jit(lambda *arrays: looped(*arrays, *places))(query, keys, values))


def cache(lengths, page_size):
    """A shuffled table whose entries past the lengths are wild, and whether each slot is in use."""
    most = -(-max(lengths) // page_size)
    table = np.random.default_rng(0).permutation(len(lengths) * most).astype(np.int32).reshape(-1, most)
    is_cached = np.arange(most * page_size).reshape(most, page_size) < lengths[:, None, None]
    is_used = np.zeros((table.size, page_size, 1, 1), bool)
    is_used[table, :, 0, 0] = is_cached
    return np.where(is_cached[..., 0], table, -(2**31)), is_used


def test_prefill_and_decoding_in_one_call_with_gradients():
    # The counts of queries lie on both sides of 8, where tiles begin, and of 64, their size.
    lengths, starts = np.int32([75, 33, 7, 0, 20, 41]), np.cumsum([2, 65, 1, 7, 0, 8, 1], dtype=np.int32)
    table, is_used = cache(lengths, 5)
    spoil = np.where(is_used, 0, np.nan).astype(np.float32)
    mod = lambda score, sequence, head, i, j: score - (sequence + head) / 50 * (i - j)

    def ours(query, keys, values, sinks):
        options = dict(local_window_size=40, score_mod=mod, sinks=sinks)
        return paged(query, keys + spoil, values + spoil, table, lengths, starts, **options)

    def theirs(query, keys, values, sinks):
        return looped(query, keys, values, table, lengths, starts, 40, mod, sinks)

    arguments = normal(1, (87, 4, 16), (len(is_used), 5, 2, 16), (len(is_used), 5, 2, 7), (4,))
    assert_gradients_close(ours, theirs, *arguments)


@pytest.mark.parametrize(("query_dtype", "dtype"), [(jnp.bfloat16, jnp.float8_e4m3fn), (np.float32, np.int8)])
def test_decoding_from_8_bit_pages_with_scales(query_dtype, dtype, full_tiles):
    lengths = np.int32([37, 1, 16])
    table, is_used = cache(lengths, 16)
    query, pools = normal(2, (4, 16, 16), dtype=query_dtype), normal(3, *[(len(is_used), 16, 2, 16)] * 2)
    keys, values = ((9 * pool).astype(dtype) for pool in pools)
    slots = np.where(is_used[..., 0], np.exp(normal(4, keys.shape[:3]) / 3) / 9, np.nan).astype(np.float32)
    scales = (slots, np.float32(0.1))[:: 1 if dtype == np.int8 else -1]
    actual = paged(query, keys, values, table, lengths, key_scale=scales[0], value_scale=scales[1])
    real = (pool.astype(np.float32) * scale[..., None] for pool, scale in zip((keys, values), scales))
    assert actual.dtype == query_dtype
    expected = expected_of(query.astype(np.float32), *real, table, lengths, np.arange(4))
    assert_close(actual, expected, oracles.ROUNDING.get(query_dtype, 2e-5))


@pytest.mark.cpu_only
def test_vmap_and_forward_mode():
    lengths, starts = np.int32([9, 4]), np.int32([0, 3, 4])
    table, is_used = cache(lengths, 4)
    arguments = tuple(normal(5, (3, 4, 2, 5), *[(len(is_used), 4, 1, 5)] * 2))

    def derivative(function):
        batched = jax.vmap(lambda *arrays: function(*arrays, table, lengths, starts), (0, None, None))
        return jax.jit(lambda: jax.jvp(batched, arguments, arguments[:1] + arguments[:0:-1]))()

    assert_close(derivative(paged), derivative(looped), 1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize(("tokens", "pages", "most_pages"), [(0, 2, 2), (2, 0, 2), (2, 2, 0)])
def test_empty_arrays(tokens, pages, most_pages):
    pool, table = np.ones((pages, 4, 1, 3)), np.zeros((2, most_pages), int)
    actual = paged(np.ones((tokens, 1, 3)), pool, pool, table, np.int32([0, 1]), np.arange(3))
    assert_close(actual, np.broadcast_to(np.array([0, np.nan])[:tokens, None, None], (tokens, 1, 3)))


def check_wild_arguments():
    wild = np.int32([3, -1, 2**31 - 1, 7, -(2**31), 0, 18, 6, -8, 1 << 20, 19, 5])
    draw = lambda seed, shape: np.random.default_rng(seed).choice(wild, shape)
    query, keys, values = normal(6, (19, 2, 16), *[(6, 3, 1, 16)] * 2)

    def with_gradients(function):
        @jax.jit
        def both(*arguments):
            result, pull = jax.vjp(lambda *arrays: function(*arrays, *arguments[3:]), *arguments[:3])
            return result, pull(jnp.ones_like(result))

        return lambda *arguments: jax.block_until_ready(both(*arguments))[0]

    run = with_gradients(paged)
    for seed in range(12):
        run(query, keys, values, draw(seed, (3, 4)), draw(seed + 20, 3), draw(seed + 40, 4))

    # A bad page or a token past the table spoils just the queries that see it.
    table, lengths, starts = np.int32([[0, 1, 2, 3]] * 3), np.int32([12, 14, 2]), np.int32([0, 12, 15, 18])
    expected = expected_of(query, keys, values, table[[0, 1, 1, 2]], [12, 12, 3, 2], [0, 12, 13, 16, 18])
    expected[9:12], expected[13:15], expected[15] = np.nan, np.nan, 0  # The last comes before its sequence's start.
    for bad in 6, -1:
        table[0, 3] = bad
        assert_close(run(query, keys, values, table, lengths, starts), expected)

    def attend(q, k, v, q_ids, kv_ids, offsets, lengths):
        options = dict(segment_ids=(q_ids, kv_ids), query_offset=offsets, key_value_seq_lengths=lengths)
        return jf.nn.dot_product_attention(q, k, v, is_causal=True, **options, **KERNEL)

    run, qkv = with_gradients(attend), normal(7, (3, 19, 1, 5), *[(3, 23, 1, 5)] * 2)
    for seed in range(12):
        q_ids, kv_ids, offsets, lengths = (draw(seed + 20 * n, s) for n, s in enumerate([(3, 19), (3, 23), 3, 3]))
        stops = np.minimum(offsets[:, None] + np.arange(19) + 1, lengths[:, None])
        seen = (q_ids[..., None] == kv_ids[:, None]) & (np.arange(23) < stops[..., None])
        assert_close(run(*qkv, q_ids, kv_ids, offsets, lengths), oracles.attention(*qkv, seen[:, None])[0])


def check_under_guard_pages():
    import guarded

    guarded.install()
    check_wild_arguments()
    assert guarded.runs


def test_wild_tables_lengths_offsets_and_ids_stay_inside_the_arrays(backend):
    """The simulator checks every access by itself."""
    processes.call(check_under_guard_pages) if backend == "cpu" else check_wild_arguments()


@pytest.mark.cpu_only
def test_heads_may_be_sharded():
    lengths, starts = np.int32([9, 4]), np.int32([0, 3, 4])
    table, is_used = cache(lengths, 4)
    query, *pools = normal(8, (4, 4, 5), *[(len(is_used), 4, 2, 5)] * 2)
    with jax.set_mesh(jax.make_mesh((2,), ("heads",), axis_types=(jax.sharding.AxisType.Explicit,))):
        placed = jax.device_put(query, jax.P(None, "heads")), *jax.device_put(pools, jax.P(None, None, "heads"))
        actual = jax.jit(paged)(*placed, table, lengths, starts)
    assert actual.sharding.spec == jax.P(None, "heads", None)
    assert_close(actual, expected_of(query, *pools, table, lengths, starts))


def test_a_table_of_symbolic_width():
    lengths, arrays = np.int32([7, 3]), normal(0, (2, 2, 4), *[(6, 4, 1, 4)] * 2)
    table = np.arange(6, dtype=np.int32).reshape(2, 3)
    attend = jax.jit(lambda table: jf.nn.paged_attention(*arrays, table, lengths, implementation="xla"))
    exported = jax.export.export(attend)(jax.ShapeDtypeStruct(jax.export.symbolic_shape("2, n"), np.int32))
    assert_close(exported.call(table), expected_of(*arrays, table, lengths, np.arange(3)))
