"""Rows that fill few vectors or none, and tables of such rows."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_right, assert_same_bits, coins, integers, normal, wide

import jaxfold as jf
from jaxfold import reducers
from jaxfold._cpu import toolchain

pytestmark = pytest.mark.cpu_only


@pytest.mark.parametrize("shape", [(3, 7), (5, 11), (5, 19), (3, 32), (2, 3, 63), (2, 3, 67)])
def test_shifts_along_short_and_long_rows(shape):
    def step(xp, u, _):
        padded = xp.pad(u, [(0, 0)] * (u.ndim - 1) + [(3, 0)])[..., :-3]
        return u / 2 + xp.roll(u, 1, -1) / 4 - xp.roll(u, -2, -1) / 8 + xp.roll(u, 1, 0) + padded * u[..., ::-1], None

    u = normal(3, shape) / 4
    expected = functools.reduce(lambda u, _: step(np, u, None)[0], range(3), wide(u))
    assert_close(jf.scan(functools.partial(step, jnp), u, length=3, **KERNEL)[0], expected)


@pytest.mark.parametrize("dtype", [bool, np.int8, jnp.bfloat16, np.float64])
def test_shuffled_rows_of_any_type(dtype):
    def step(xp, state, x):
        return xp.roll(x, 5), xp.concatenate([state[1::2], x[::3]])

    xs = integers(0, 0, 2 if dtype is bool else 100, (9, 29)).astype(dtype)
    with jax.enable_x64(dtype is np.float64):
        scan = lambda xs: jf.scan(functools.partial(step, jnp), xs[0], xs, **KERNEL)
        if toolchain.host().vector_bytes > 2 * xs.itemsize:  # Two lanes are gathered as fast.
            assert "shuffle_near_lanes: the same" not in jf.explain(scan, xs).ir
        assert_close(scan(xs), oracles.scan(functools.partial(step, np), xs[0], xs), 0)


@pytest.mark.parametrize("channels", [2, 5, 8, 9])
def test_a_recurrence_with_few_channels(channels):
    def layer(accumulate, gates, xs):
        return jnp.tanh(accumulate(jax.nn.sigmoid(gates), xs))

    def ours(gates, xs):
        gated = lambda pair: (jax.nn.sigmoid(pair[0]), pair[1])
        shown = lambda h, _: jnp.tanh(h)
        return jf.accumulate(reducers.affine, (gates, xs), axis=1, prologue=gated, output=shown, **KERNEL)

    scan = lambda a, b: jax.lax.scan(lambda h, e: (e[0] * h + e[1],) * 2, 0 * b[0], (a, b))[1]
    assert_gradients_right(ours, functools.partial(layer, jax.vmap(scan)), *normal(1, *[(3, 301, channels)] * 2))


@pytest.mark.parametrize(
    ("shape", "axis"), [((9001, 3), 0), ((5003, 7), 0), ((301, 41), 1), ((370, 96), 1), ((370, 97), 1)]
)
def test_softmax_of_narrow_arrays(shape, axis):
    x = normal(2, shape) * 5
    assert_close(jf.nn.softmax(x, axis, **KERNEL), oracles.softmax(x, axis))


def test_rows_that_are_reduced_together_stay_apart():
    x = -abs(normal(3, (203, 75)))
    x[::7, 70], x[1::5, 3], x[2::11, 40] = -0.0, 0.0, np.nan
    largest = np.asarray(jf.reduce(reducers.max, x, axis=1, **KERNEL))
    expected = np.where((np.arange(203) % 5 == 1) & ~np.isnan(x).any(1), np.float32(0), x.max(1))
    assert_same_bits(np.nan_to_num(largest, nan=9), np.nan_to_num(expected, nan=9))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("count", "width"), [(6, ()), (7, ()), (301, (3,)), (9001, ()), (9001, (5,)), (40_009, (19,))])
def test_segment_sums_and_counts(count, width, is_sorted):
    xs, ids, keep = normal(4, (70_001, *width)), integers(4, -1, count + 1, 70_001), coins(4, 70_001, 0.9)
    ids = np.sort(ids) if is_sorted else ids
    live, sums = keep & (ids >= 0) & (ids < count), np.zeros((count, *width))
    xs[np.flatnonzero(live)[[5, 9]]], xs[~live] = np.inf, np.nan
    np.add.at(sums, ids[live], wide(xs)[live])
    options = dict(where=keep, indices_are_sorted=is_sorted, **KERNEL)
    counts = np.broadcast_to(np.bincount(ids[live], minlength=count), sums.T.shape).T
    assert_close(jf.segment_reduce((reducers.sum, reducers.count), xs, ids, count, **options), (sums, counts), 1e-4)


@pytest.mark.parametrize("count", [100, 3_000_000])
def test_wide_tables_do_not_drift(count):
    xs, ids = np.full(3_000_000, 0.1, np.float32), np.full(3_000_000, 7)
    summed = functools.partial(jf.segment_reduce, reducers.sum, num_segments=count, **KERNEL)
    assert "wide_tables" in str(jf.explain(summed, xs, ids))
    assert_close(summed(xs, ids)[6:8], np.array([0, wide(xs).sum()]), 2e-7)


@pytest.mark.parametrize("particles", [1000, 1201])
def test_forces_from_short_lists(particles):
    """Each column of the lists has a table of its own, and from 2**14 elements on a kernel adds those up."""
    lists, energy = integers(5, 0, particles, (particles, 5)), lambda p, q: 1 / (1 + ((p - q) ** 2).sum(-1))

    def ours(x):
        at = lambda p, own: jf.reduce(reducers.sum, own, prologue=lambda j: energy(p, x[j]), **KERNEL)
        return jax.vmap(at)(x, lists)

    assert_gradients_right(ours, lambda x: energy(x[:, None], x[lists]).sum(1), normal(5, (particles, 3)))
