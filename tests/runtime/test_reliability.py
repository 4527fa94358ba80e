"""Threads, repeatable bits, wild indices, leaks, JAX's debugging modes, and arrays past 2^31 elements."""

import concurrent.futures
import functools
import hashlib
import itertools
import os
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import processes
import pytest
from oracles import KERNEL, assert_close, integers, normal

import jaxfold as jf
from jaxfold import reducers

pytestmark = pytest.mark.cpu_only

linux_only = pytest.mark.skipif(not Path("/proc/self/statm").exists(), reason="needs Linux")


def row_sums(xs):
    return jf.reduce(reducers.sum, xs, axis=1, **KERNEL)


def test_threads_compile_and_call_at_once():
    def work(number):
        xs = normal(number, (300, 1001 + number % 3))
        function = row_sums if number % 2 else jax.jit(row_sums)
        for _ in range(20):
            assert_close(function(xs), xs.sum(1, np.float64), 1e-4)

    with concurrent.futures.ThreadPoolExecutor(12) as pool:
        list(pool.map(work, range(12)))


def digest_of_parallel_results():
    long, rows, ids = normal(0, (1_000_003,)), normal(1, (100_003, 17)), integers(2, 0, 1000, 100_003)
    energy = lambda w: jax.vmap(lambda row: jf.reduce(reducers.logsumexp, (row, w), prologue=sum, **KERNEL))(rows).sum()

    @jax.jit
    def results(long, rows, ids):
        return (
            jf.reduce(reducers.sum, long, **KERNEL),
            jf.accumulate(reducers.sum, long, **KERNEL),
            jf.scatter(jnp.zeros((1000, 17)), ids, rows, "add", **KERNEL),
        )

    leaves = [*results(long, rows, ids), jax.jit(jax.grad(energy))(rows[0])]
    return hashlib.sha256(b"".join(np.asarray(leaf).tobytes() for leaf in leaves)).hexdigest()


def print_digest_on_one_core():
    os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])  # Before XLA sizes its pool.
    print(digest_of_parallel_results())


@linux_only
def test_same_bits_on_one_core_and_on_all():
    alone = processes.call(print_digest_on_one_core, JAXFOLD_CACHE_DIR="").strip()
    assert digest_of_parallel_results() == alone


def run_under_guard_pages():
    import guarded

    guarded.install()
    wild = np.array([3, -1, 2**31 - 1, 7, -(2**31), 0, 3, 6, -8, 1 << 20, 3, 5, 1], np.int32)
    table, rows, kept = *normal(3, (7, 5), (13, 5)), (wild >= 0) & (wild < 7)
    sums = oracles.scatter(table * 0, (wild,), rows, np.add)

    def run(function, *arguments):
        before, result = len(guarded.runs), jax.block_until_ready(jax.jit(function)(*arguments))
        assert len(guarded.runs) > before
        return result

    assert_close(run(lambda *a: jf.scatter(*a, "add", **KERNEL), table, wild, rows), table + sums)
    assert_close(run(lambda *a: jf.segment_reduce(reducers.sum, *a, 7, **KERNEL), rows, wild), sums)
    pull = jax.grad(lambda rows, ids: (jf.segment_reduce(reducers.sum, rows, ids, 7, **KERNEL) * table).sum())
    assert_close(run(pull, rows, wild), table[wild * kept] * kept[:, None])

    def gathered(table, ids):
        return jf.reduce(
            reducers.sum, ids, prologue=lambda i: table[i] * jax.lax.dynamic_slice(table, (i, i), (1, 1))[0], **KERNEL
        )

    def plain(table, ids):
        return jax.lax.map(lambda i: table[i] * jax.lax.dynamic_slice(table, (i, i), (1, 1))[0], ids).sum(0)

    assert_close(run(gathered, table, wild), plain(jnp.asarray(table), wild))
    run(jax.grad(lambda *a: gathered(*a).sum()), table, wild)

    ranged = jax.vmap(lambda start, stop: jf.reduce(reducers.sum, rows, start=start, stop=stop, **KERNEL))
    inside = (wild[:, None] <= np.arange(13)) & (np.arange(13) < wild[::-1, None])
    assert_close(run(ranged, wild, wild[::-1]), inside @ rows)

    # Partial vectors and tiles at the ends of the arrays.
    qkv, long = normal(4, (1, 19, 3, 5), (1, 23, 1, 5), (1, 23, 1, 5)), normal(5, (70_001,))
    attend = functools.partial(jf.nn.dot_product_attention, is_causal=True, **KERNEL)
    assert_close(run(attend, *qkv), jax.nn.dot_product_attention(*qkv, is_causal=True))
    assert_close(run(lambda x: jf.accumulate(reducers.max, x, **KERNEL), long), np.maximum.accumulate(long))

    # Broken promises: any values will do.
    promises = dict(unique_indices=True, promise_in_bounds=True, **KERNEL)
    run(lambda *a: jf.scatter(*a, **promises), table, wild, rows)
    run(lambda *a: jf.scatter(*a, **promises), table, wild[:7], rows[:7])
    run(lambda *a: jf.scatter(*a, "max", deterministic=False, **promises), table, wild, rows)
    unsorted = lambda rows, ids: jf.segment_reduce(reducers.logsumexp, rows, ids, 7, indices_are_sorted=True, **KERNEL)
    run(jax.value_and_grad(lambda *a: unsorted(*a).sum()), rows, wild)
    run(unsorted, normal(6, (13 * 5001, 5)), np.tile(wild, 5001))


@linux_only
def test_wild_indices_and_broken_promises_stay_inside_the_arrays():
    processes.call(run_under_guard_pages)


def read_past_the_end():
    import guarded
    from handwritten import F32, halve, image, run

    guarded.install()
    run("one too many", image(halve, F32, [(4, 4)]), np.ones(3, np.float32)).item(0)


@linux_only
def test_the_guard_pages_catch_one_element_too_many():
    with pytest.raises(AssertionError, match="Segmentation fault"):
        processes.call(read_past_the_end)


def check_resident_memory(rows, columns, calls):
    function, xs = jax.jit(row_sums), jnp.ones((int(rows), int(columns)))

    def resident_after(calls):
        for _ in range(calls):
            function(xs).block_until_ready()
        return int(Path("/proc/self/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE")

    before = resident_after(2000)
    assert resident_after(int(calls)) - before < 1 << 20


@linux_only
@pytest.mark.parametrize("sizes", [(3, 5, 100_000), (300, 1001, 5000)], ids=["inline", "on the pool"])
def test_memory_does_not_grow(sizes):
    # After other tests, even calls of plain XLA add megabytes, by touching heap that was freed and trimmed.
    processes.call(check_resident_memory, *sizes)


def check_advised_mappings():
    def advised():
        return [
            line for line in Path("/proc/self/smaps").read_text().splitlines() if " hg" in line and "VmFlags" in line
        ]

    xs = jnp.ones((4096, 1024)).block_until_ready()
    function = jax.jit(lambda xs: jf.accumulate(reducers.sum, xs, axis=1, **KERNEL)).lower(xs).compile()
    before, result = advised(), function(xs).block_until_ready()
    assert advised() == before
    assert result[-1, -1] == 1024


@linux_only
def test_the_advice_to_use_huge_pages_ends_with_the_call():
    processes.call(check_advised_mappings)


def test_a_donated_operand_is_updated_where_it_lies():
    write = jax.jit(lambda cache, ids, rows: jf.scatter(cache, ids, rows, **KERNEL), donate_argnums=0)
    cache, ids, rows = jnp.ones((4096, 64)), np.array([7, 4000]), normal(7, (2, 64))
    assert " copy(" not in write.lower(cache, ids, rows).compile().as_text()
    address = cache.unsafe_buffer_pointer()
    cache = write(cache, ids, rows)
    assert cache.unsafe_buffer_pointer() == address
    assert_close(cache, oracles.scatter(np.ones((4096, 64)), (ids,), rows, lambda old, new: new))


@pytest.mark.parametrize("x64", [False, True])
def test_literals_reach_every_rule(x64):
    def filtered(row):
        start = np.float32(1)
        return jf.fold(lambda state, x: (x - state) / 2, start, row, stop=2, implementation="xla")

    xs = normal(11, (2, 3))
    with jax.enable_x64(x64):
        values, gradients = jax.vmap(jax.value_and_grad(jax.jit(filtered)))(xs)
        batched = jax.vmap(jax.jit(filtered))(xs)
    assert batched.dtype == np.float32
    assert_close(
        [values, batched, gradients], [*[xs[:, 1] / 2 - (xs[:, 0] - 1) / 4] * 2, np.tile([-0.25, 0.5, 0], (2, 1))]
    )


def test_disable_jit():
    xs = normal(8, (3, 5))
    with jax.disable_jit():
        assert_close(jax.jit(row_sums)(xs), xs.sum(1))
        assert_close(jax.grad(lambda xs: (row_sums(xs) ** 2).sum())(xs), 2 * xs.sum(1, keepdims=True) + 0 * xs)


@pytest.mark.parametrize("transform", [lambda function: function, jax.jit], ids=["eager", "jit"])
def test_debug_nans(transform):
    total = transform(lambda xs, keep: jf.reduce(reducers.sum, xs, prologue=jnp.log, where=keep, **KERNEL))
    xs = np.array([1, -1, np.e], np.float32)
    with jax.debug_nans(True):
        assert_close(total(xs, xs > 0), 1)
        with pytest.raises(FloatingPointError, match="nan"):
            total(xs, xs != 0)


def test_x64_can_be_switched_between_calls():
    xs = 1 + 1e-12 * normal(9, (101,), dtype=np.float64)
    for enabled in (True, False, True):
        with jax.enable_x64(enabled):
            total, best = jf.reduce((reducers.sum, reducers.argmax), xs, **KERNEL)
        assert (total.dtype, best.dtype) == ((np.float64, np.int64) if enabled else (np.float32, np.int32))
        assert_close((total, best), (xs.sum(), xs.argmax() if enabled else 0), 1e-14 if enabled else 1e-6)


@pytest.mark.skipif(not os.environ.get("JAXFOLD_TEST_HUGE"), reason="needs 7 GB; set JAXFOLD_TEST_HUGE=1")
@pytest.mark.parametrize("x64", [False, True])
def test_more_than_2_to_the_31_elements(x64):
    rows, width = 2**21 + 3, 1024
    with jax.enable_x64(x64):
        write = jax.jit(lambda table, ids, new: jf.scatter(table, ids, new, **KERNEL), donate_argnums=0)
        ids, new = np.array([5, rows - 2], np.int32), integers(10, 1, 100, (2, width), np.int8)
        table = write(jnp.zeros((rows, width), np.int8), ids, new)
        peaks = np.asarray(jf.reduce(reducers.max, table, axis=1, **KERNEL))
        assert_close((peaks.nonzero()[0], peaks[ids]), (ids, new.max(1)))
        assert_close(jf.reduce(reducers.max, table, **KERNEL), new.max(0))
        assert_close(
            np.asarray(jf.accumulate(reducers.max, table, **KERNEL))[[4, 5, -1]],
            np.stack([0 * new[0], new[0], new.max(0)]),
        )
        everything = lambda reducer, **options: jf.reduce(reducer, table, axis=None, **options, **KERNEL)
        if x64:
            assert everything(reducers.argmax, start=6 * width) == int(ids[1]) * width + new[1].argmax()
        else:
            assert everything(reducers.max) == new.max()
            with pytest.raises(ValueError, match="more positions than int32 holds"):
                everything(reducers.argmax)


def narrow_rows_between_guard_pages():
    import guarded

    guarded.install()
    for dtype, width in itertools.product((jnp.bfloat16, jnp.int8, jnp.int16), (17, 33)):
        xs = integers(8, -9, 9, (3, 2, width)).astype(np.int32)
        totals = jf.fold(jnp.add, xs[0], xs, epilogue=lambda total, dtype=dtype: total.astype(dtype), **KERNEL)
        np.testing.assert_array_equal(totals.astype(np.int32), xs.sum(0) + xs[0])


@linux_only
def test_the_last_element_of_a_narrowed_row_is_stored_alone():
    processes.call(narrow_rows_between_guard_pages)
