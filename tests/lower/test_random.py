"""`jax.random` and bitcasts that change the width, in kernels, against the same code outside."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random
from oracles import KERNEL, assert_close, coins, integers, normal, quick_options

import jaxfold as jf

scan = functools.partial(jf.scan, **KERNEL)
ANY_TARGET = pytest.mark.cpu_only  # What these add is done before a target sees the loop.


def jit(function):
    """XLA takes longer to optimise threefry than all the rest of a test."""
    return jax.jit(function, compiler_options=quick_options())


def opened(tree):
    is_key = lambda x: jnp.issubdtype(x.dtype, jax.dtypes.prng_key)
    return jax.tree.map(lambda x: random.key_data(x) if is_key(x) else x, tree)


def assert_as_outside(actual, expected, tolerance=2e-5):
    assert [x.dtype for x in jax.tree.leaves(actual)] == [x.dtype for x in jax.tree.leaves(expected)]
    assert_close(opened(actual), opened(expected), tolerance)


def assert_each_as_outside(function, xs, tolerance=2e-5):
    actual = jit(lambda xs: scan(lambda _, x: ((), function(x)), (), xs)[1])(xs)
    assert_as_outside(actual, jit(jax.vmap(function))(xs), tolerance)


@pytest.mark.parametrize("partitionable", [True, pytest.param(False, marks=ANY_TARGET)])
def test_keys_and_bits(partitionable):
    def draw(seed):
        key = random.fold_in(random.key(seed), 7)
        sizes = ((3, 7), "uint32"), ((11,), "uint8"), ((9,), "uint64")
        return random.split(key, 3), random.PRNGKey(seed), [random.bits(key, *size) for size in sizes]

    with jax.threefry_partitionable(partitionable), jax.enable_x64():
        assert_each_as_outside(draw, integers(0, -(2**62), 2**62, 19, np.int64))


@ANY_TARGET
def test_the_layout_of_bits_is_that_where_they_were_drawn():
    def run(scan, partitionable):
        draw = jax.threefry_partitionable(partitionable)(lambda key: random.bits(key, (9,)))
        return scan(lambda _, key: ((), draw(key)), (), random.split(random.key(1), 3))[1]

    for partitionable in True, False:
        assert_as_outside(run(scan, partitionable), run(lax.scan, partitionable))


def test_distributions():
    def draw(key):
        return (
            random.normal(key, (9,)),
            random.bernoulli(key, 0.3, (9,)),
            random.randint(key, (9,), -5, 1000),
            random.categorical(key, jnp.arange(9) / 3),
            random.exponential(key, (9,)),
            random.truncated_normal(key, -1, 2, (9,)),
        )

    assert_each_as_outside(draw, random.key_data(random.split(random.key(2), 37)))


def test_the_inverse_of_erf_is_within_a_few_units_in_the_last_place():
    x = np.concatenate([np.linspace(-1, 1, 2001), 1 - 2 ** -np.linspace(1, 24, 500), 10 ** -np.linspace(0, 30, 99)])
    x = np.append(x, [1.5, np.nan]).astype(np.float32)
    actual = scan(lambda _, x: ((), lax.erf_inv(x)), (), x)[1]
    with jax.enable_x64():
        np.testing.assert_allclose(actual, lax.erf_inv(x.astype(float)), rtol=6 * np.finfo(np.float32).eps)


def diffuse(scan, rates, start, key):
    def step(state, _):
        key, own = random.split(state[0])
        return (key, state[1] + rates[0] * jnp.sin(state[1]) + rates[1] * random.normal(own, start.shape)), None

    return scan(step, (key, start), length=11)[0]


@pytest.mark.parametrize(
    "make_key, partitionable", [(random.key, True), pytest.param(random.PRNGKey, False, marks=ANY_TARGET)]
)
def test_paths_that_share_a_key_run_in_parallel_in_both_passes(make_key, partitionable):
    def both(scan, rates, start, key):
        end, pull, key = jax.vjp(lambda *moved: diffuse(scan, *moved, key)[::-1], rates, start, has_aux=True)
        return key, end, pull(jnp.cos(end))

    with jax.threefry_partitionable(partitionable):
        arguments = jnp.array([0.1, 0.3]), normal(0, (37,)), make_key(3)
        ours, theirs = (jit(functools.partial(both, each)) for each in (scan, lax.scan))
        assert_as_outside(ours(*arguments), theirs(*arguments), 1e-4)
        walks = [line for line in str(jf.explain(ours.__wrapped__, *arguments)).splitlines() if " 11 steps" in line]
    assert len(walks) == 3 and all("parallel axes (37,)" in line for line in walks)


def test_keys_in_reductions_nested_loops_and_scatters():
    keys, mask = random.split(random.key(4), 13), coins(0, 13)

    def first_large(key):
        return lax.while_loop(lambda key: random.uniform(key) < 0.7, lambda key: random.fold_in(key, 1), key)

    prologue = lambda key: random.uniform(first_large(key)) + (key == keys[2])
    total = jf.reduce(jf.reducers.sum, keys, prologue=prologue, where=mask, **KERNEL)
    assert_close(total, jit(jax.vmap(prologue))(keys)[mask].sum())
    scattered = jf.scatter(keys, np.array([3, -1, 3]), np.arange(3), random.fold_in, **KERNEL)
    assert_as_outside(scattered, keys.at[3].set(random.fold_in(random.fold_in(keys[3], 0), 2)))


@ANY_TARGET
def test_other_keys_fall_back_by_name():
    arguments = jnp.array([0.1, 0.3]), normal(0, (5,)), random.key(0, impl="rbg")
    with pytest.warns(jf.FallbackWarning, match=r"`random_split` at \S*test_random.py:\d+.* key<rbg>"):
        assert_as_outside(*(jit(functools.partial(diffuse, each))(*arguments) for each in (jf.scan, lax.scan)))


@ANY_TARGET
def test_a_call_with_keys_is_tuned():
    advance = lambda keys: scan(lambda last, key: (key, last), keys[0], keys)
    assert "Tuning of 1 call" in str(jf.autotune(advance, random.split(random.key(0), 2)))


def test_bitcasts_change_the_width():
    def unpack(words):
        signed = lax.bitcast_convert_type(words, jnp.int4)
        return (
            [words.view(np.int8), lax.bitcast_convert_type(words[0], np.uint16)],
            [words.view(jnp.bfloat16)[::-1].view(np.int32), words.view(np.uint8)[1:-3].view(np.uint32)],
            [signed.astype(np.float32), words.view(jnp.uint4).astype(np.int32)],
            lax.bitcast_convert_type(signed[:, ::-1], np.uint32),
            ((words % 41) / 2 - 10).astype(jnp.int4).view(np.uint8),
        )

    # XLA may change the bits of a NaN, so no half has all the bits of its exponent set.
    assert_each_as_outside(unpack, integers(0, 0, 2**32, (13, 6), np.uint32) & np.uint32(0xBFFFBFFF), tolerance=0)
