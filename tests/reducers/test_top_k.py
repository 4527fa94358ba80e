"""`top_k` on both sides of the lengths at which it searches, and at which kernels update one point at a time."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, assert_gradients_right, coins, integers, normal

import jaxfold as jf
from jaxfold.reducers import top_k

on_cpu = lambda *values: pytest.param(*values, marks=pytest.mark.cpu_only)


def best(xs, k, keep=True):
    """Along the last axis: NaN first, then the largest, with ties in order."""
    keep = np.broadcast_to(keep, xs.shape)
    order = np.lexsort((-np.nan_to_num(xs, nan=np.inf, posinf=1e30), ~keep))[..., :k]
    is_real = np.take_along_axis(keep, order, -1)
    return np.where(is_real, np.take_along_axis(xs, order, -1), -np.inf), np.where(is_real, order, -1)


def with_ties(seed, shape):
    xs = integers(seed, -50, 50, shape).astype(np.float32)
    return np.select([xs == 49, xs == -50, xs == 48], [np.nan, -np.inf, np.inf], xs).astype(np.float32)


@pytest.mark.parametrize("k", [on_cpu(11), on_cpu(12), on_cpu(32), 33, on_cpu(150)])
@pytest.mark.parametrize("axis", [on_cpu(0), 1])
def test_rows_and_columns(k, axis):
    xs, keep = with_ties(k, (19, 203)), coins(k, 203)
    assert_close(jf.reduce(top_k(k), xs if axis else xs.T, axis=axis, where=keep, **KERNEL), best(xs, k, keep))


@pytest.mark.cpu_only
@pytest.mark.parametrize("k", [255, 256, 257, 301])
def test_lists_that_are_shifted_in_place(k):
    xs = np.stack([with_ties(k, 1003), normal(k, (1003,)), *np.float32([1, -1])[:, None] * np.arange(1003, dtype="f")])
    ours = lambda xs: jf.reduce(top_k(k), xs, axis=1, **KERNEL)
    assert ("shift_in_place: the same" in jf.explain(ours, xs).ir) == (k < 256)
    assert_close(ours(xs), best(xs, k))


@pytest.mark.cpu_only
@pytest.mark.parametrize("length", [60_001, 200_003])
def test_one_long_row_in_pieces_or_whole(length):
    xs = normal(0, (length,)).round(1)
    ours = lambda xs: jf.reduce(top_k(37), xs, **KERNEL)
    assert ("split" in str(jf.explain(ours, xs))) == (length > 100_000)
    assert_close(ours(xs), best(xs, 37))


@pytest.mark.cpu_only
@pytest.mark.parametrize("cut", [0, 5, 50, 101])
def test_long_lists_merge(cut):
    xs, reducer = with_ties(cut, (3, 101)), top_k(40)
    parts = (
        jf.reduce(reducer, xs, axis=1, return_state=True, **part, **KERNEL)[1]
        for part in ({"stop": cut}, {"start": cut})
    )
    first, second = parts
    for pair in (first, second), (second, first):
        assert_close(reducer.finish(reducer.combine(*pair)), best(xs, 40))


@pytest.mark.cpu_only
@pytest.mark.parametrize("k", [13, 35])
def test_gradients_of_data_and_after_a_dot(k):
    def ours(x, y):
        of_dots = jax.vmap(lambda p: jf.reduce(top_k(k), y, prologue=lambda q: p @ q, **KERNEL).values)(x)
        return of_dots, jf.reduce(top_k(k), y, **KERNEL).values

    plain = lambda x, y: (jax.lax.top_k(x @ y.T, k)[0], jax.lax.top_k(jnp.transpose(y), k)[0])
    assert_gradients_right(ours, plain, *normal(k, (37, 17), (131, 17)))


@pytest.mark.cpu_only
def test_a_long_list_obeys_the_laws():
    jf.check_reducer(top_k(33), np.zeros(2, np.float32))


STEPS = {
    "replaces its least": lambda s, x: jnp.where(x[0] > s.min(), s.at[s.argmin()].set(x[0]), s),
    "blends": lambda s, x: jnp.where(x[0] > s[0], s * x[1] / 4 + x[2] * x, s),
    "tests each element": lambda s, x: jnp.where(x > s[::-1], x, s),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", STEPS)
@pytest.mark.parametrize("size", [23, 37])
def test_a_users_own_list(name, size):
    (start, xs), keep = normal(size, (21, size), (21, 150, size)), coins(size, 150)
    ours = jax.vmap(lambda start, xs: jf.fold(STEPS[name], start, xs, where=keep, **KERNEL))
    plain = jax.vmap(lambda start, xs: jax.lax.scan(lambda s, x: (STEPS[name](s, x), None), start, xs[keep])[0])
    assert_close(ours(start, xs), plain(start, xs))
