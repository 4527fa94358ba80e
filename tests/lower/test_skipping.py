"""Blocks that a mask rules out are skipped, and no others."""

import functools
import os
import random
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, integers, normal

import jaxfold as jf

ROWS, COLUMNS = 150, 333
SEEDS = range(int(os.environ.get("JAXFOLD_MASK_SEEDS", "4")))


def masked_sums(mask, left, right, row_data, column_data, table):
    """For each row of `left`, the sum of its dots with the rows of `right` that `mask(row, column, table)` keeps."""

    def one(vector, row):
        where = lambda x: mask(row, x[1], table)
        dot = lambda x: jnp.tanh(vector @ x[0])
        return jf.reduce(jf.reducers.sum, (right, column_data), prologue=dot, where=where, **KERNEL)

    return jax.vmap(one)(left, row_data)


def plain_sums(mask, left, right, row_data, column_data, table):
    seen = jax.jit(mask)(row_data[:, None], column_data[None], table)
    return np.where(seen, np.tanh(np.float64(left) @ right.T), 0).sum(1)


def check(mask, datasets):
    ours, vectors = jax.jit(functools.partial(masked_sums, mask)), normal(0, (ROWS, 16), (COLUMNS, 16))
    for data in datasets:
        assert_close(ours(*vectors, *data), plain_sums(mask, *vectors, *data), 1e-4)


def runs(seed, dtype):
    """Slow ramps and long runs, so that intervals are narrow. Some lie at the ends of the type's range."""
    draw = np.random.default_rng(seed)
    lowest, highest = (-3e38, 3e38) if dtype == np.float32 else (np.iinfo(dtype).min, np.iinfo(dtype).max)

    def ramp(count):
        origin = draw.choice([0, 0, 0, 0, -5, lowest, highest - 4, highest // 2 - 2])
        values = (origin + np.arange(count) // draw.choice([1, 7, 40, 100, 500]))[:: draw.choice([1, -1])].astype(dtype)
        if dtype == np.float32 and draw.random() < 0.5:
            values[draw.integers(count)] = draw.choice([np.nan, np.inf, -np.inf])
        return values

    table = np.kron(draw.integers(0, 2, (4, 4)), np.ones((5, 5))) * (draw.random((20, 20)) < draw.choice([0.98, 1]))
    return ramp(ROWS), ramp(COLUMNS), table.astype(dtype)


def random_mask(seed):
    draw = random.Random(seed)
    dtype = draw.choice([np.int32, np.int32, np.int8, np.uint8, np.uint32, np.float32])
    numbers = ["({} + {})", "({} - {})", "({} * {})", "abs({} - {})", "jnp.minimum({}, {})", "(-jnp.maximum({}, {}))"]
    numbers += ["(({} - {}) // 3)", "({} % 4 + {})", "table[({}).astype(int), ({}).astype(int)]"]
    numbers += ["({} - {}).astype(np.int8).astype(i.dtype)", "jnp.where(i < j, {}, {})"]
    numbers += [] if dtype == np.float32 else ["(({} + {}) >> 2)", "({} ^ {})"]

    def number(depth):
        if not depth:
            return draw.choice(["i", "j", "(i // 2)", "(j + 2)"])
        return draw.choice(numbers).format(*draw.sample([number(draw.randrange(depth)), draw.choice("ij")], 2))

    def test():
        return f"({number(2)} {draw.choice(['<', '<=', '==', '!=', '>'])} {draw.choice([number(1), '0', '1', '3'])})"

    return draw.choice(["{}", "~{}", "{} & {}", "{} | {}", "{} ^ {}"]).format(test(), test()), dtype


@pytest.mark.parametrize("seed", SEEDS)
def test_random_masks(seed, full_tiles, backend):
    source, dtype = random_mask(seed)
    print(source, dtype)
    check(eval(f"lambda i, j, table: {source}"), [runs(n, dtype) for n in range(8 if backend == "sim" else 40)])


EDGES = {
    "a sum that wraps": (lambda i, j, table: i + j > 0, np.int32),
    "a NaN among the ends": (lambda i, j, table: ~(abs(i - j) < 3), np.float32),
    "a table": (lambda i, j, table: table[i, j] > 0, np.int32),
}


@pytest.mark.parametrize("name", EDGES)
def test_masks_whose_ends_mislead(name, full_tiles, backend):
    mask, dtype = EDGES[name]
    check(mask, [runs(seed, dtype) for seed in range(12 if backend == "sim" else 60)])


def cost(function, backend):
    if backend == "sim":
        import ptxsim

        with ptxsim.counting() as counters:
            jax.block_until_ready(function())
        return counters.thread_instructions
    jax.block_until_ready(function())
    start, calls = time.process_time(), 0
    while time.process_time() - start < 0.1:
        jax.block_until_ready(function())
        calls += 1
    return (time.process_time() - start) / calls


def test_a_users_own_table_of_blocks_is_not_read_for_each_pair(full_tiles, backend):
    count = 1024 if backend == "sim" else 8192
    vectors, indices = normal(1, (count, 16), (count, 16)), jnp.arange(count)
    sums = jax.jit(functools.partial(masked_sums, lambda i, j, table: table[i // 128, j // 128]))
    none, every = (jnp.full((count // 128,) * 2, flag) for flag in (False, True))
    costs = [cost(functools.partial(sums, *vectors, indices, indices, table), backend) for table in (none, every)]
    # Reading the table for each pair would cost 0.4 of a full block in the simulator, and more on a CPU.
    assert costs[0] < costs[1] / (3 if backend == "sim" else 8)


def test_a_scan_stacks_zeros_for_blocks_that_are_ruled_out(full_tiles):
    xs, ids, own = normal(2, (COLUMNS,)), np.sort(integers(2, 0, 4, COLUMNS)), np.sort(integers(3, 0, 4, ROWS))

    def running(mine):
        options = dict(prologue=lambda x: x[0], where=lambda x: x[1] == mine, output=lambda total, x: total + 1)
        return jf.accumulate(jf.reducers.sum, (xs, ids), **options, **KERNEL)

    seen = own[:, None] == ids
    assert_close(jax.vmap(running)(own), np.where(seen, np.cumsum(seen * np.float64(xs), 1) + 1, 0))
