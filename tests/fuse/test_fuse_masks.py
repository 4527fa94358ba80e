"""Masked work is skipped exactly where it cannot count."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import fused, loops
from jax.nn import logsumexp, softmax
from oracles import assert_close, assert_gradients_close, normal

from jaxfold._loop.grid import tabulate

X, Y, V = normal(0, (70, 4), (67, 4), (67, 9))
LARGEST = np.iinfo(np.int32).max
MASKS = {
    "causal": lambda i, j, n: j <= i,
    "strict": lambda i, j, n: ~(j >= i),
    "window": lambda i, j, n: (i - j < n) & (i - j >= 0),
    "band": lambda i, j, n: abs(i - j) <= n,
    "lengths": lambda i, j, n: (j < n) & (i < n),
    "slope": lambda i, j, n: (3 * j + 1 > i) & (-2 * j >= -i - n // 2),
    "floats": lambda i, j, n: jnp.tril(jnp.ones((70, 67)), -2) != 0,
}


def masked(mask, fill=-jnp.inf, finish=lambda s, v: softmax(s) @ v):
    return lambda x, y, v, n: finish(jnp.where(mask(jnp.arange(70)[:, None], jnp.arange(67), n), x @ y.T, fill), v)


def steps(function, *arguments):
    """Which elements the loop's bounds let through."""
    taken = []

    def record(loop):
        loop = loop.traced()
        taken.extend(np.broadcast_to(table.array, 70) for table in tabulate(loop, loop.part("bounds")))
        return [jnp.zeros(aval.shape, aval.dtype) for aval in loop.out_avals]

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jaxfold._fuse.reads.dispatch", record)
        fused(function)(*arguments)
    return (taken[0][:, None] <= np.arange(67)) & (np.arange(67) < taken[1][:, None])


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", MASKS)
def test_conditions_on_positions_become_exact_bounds(name):
    for n in map(jnp.int32, (5, 0, -3, LARGEST, -LARGEST - 1)):
        wanted = np.broadcast_to(MASKS[name](jnp.arange(70)[:, None], jnp.arange(67), n), (70, 67))
        np.testing.assert_array_equal(steps(masked(MASKS[name]), X, Y, V, n), wanted)


@pytest.mark.cpu_only
def test_a_sum_that_may_wrap_round_is_tested_at_each_step():
    function = masked(lambda i, j, n: j + n > i, finish=lambda s, v: logsumexp(s, 1))
    (loop,) = loops(fused(function), X, Y, V, jnp.int32(0))
    assert loop.guard and not loop.bounds
    assert_close(jax.jit(fused(function))(X, Y, V, jnp.int32(LARGEST - 9)), function(X, Y, V, jnp.int32(LARGEST - 9)))


@pytest.mark.cpu_only
def test_a_finite_fill_is_skipped_only_in_rows_where_it_has_no_weight():
    x, y = X.copy(), abs(Y) + 1
    x[40] = -1e4
    taken, wanted = steps(masked(MASKS["strict"], -1e4), x, y, V, 0), np.tri(70, 67, -1, dtype=bool)
    wanted[[0, 40]] = True
    np.testing.assert_array_equal(taken, wanted)


@pytest.mark.parametrize("fill", [-1e4, pytest.param(-3.0, marks=pytest.mark.thorough)])
def test_a_finite_fill_counts_in_empty_rows_and_in_low_ones(fill):
    x, y = X.copy(), np.round(abs(Y) + 1)
    x[40] = -1e4
    function = masked(lambda i, j, n: (j < i) & ((i + j) % 5 > 0), fill)
    assert_gradients_close(lambda *a: fused(function)(*a, 0), lambda *a: function(*a, 0), x, y, V)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "fill, finish",
    [
        (jnp.inf, lambda s, v: s.argmin(1)),
        (0.0, lambda s, v: s.max(1)),
        (0.0, lambda s, v: s @ v),
        (0.5, lambda s, v: s.sum(1)),
        (-jnp.inf, lambda s, v: logsumexp(s, 1)),
        (0.0, lambda s, v: softmax(s, where=s != 0) @ v),
        (-jnp.inf, lambda s, v: tuple(jax.lax.top_k(s, 3))),
    ],
)
def test_empty_and_short_rows_give_what_plain_code_does(fill, finish):
    function = masked(lambda i, j, n: (j < i) & (j > i - 9) & (i % 7 > 0), fill, finish)
    assert_close(jax.jit(fused(function))(X, Y, V, 0), jax.jit(function)(X, Y, V, 0))


@pytest.mark.cpu_only
def test_a_nan_reaches_the_rows_that_see_it():
    y = Y.copy()
    y[30] = np.nan
    results = jax.jit(fused(masked(MASKS["causal"], -1e9)))(X, y, V, 0)
    assert np.isnan(results[30:]).all()
    assert_close(results[:30], masked(MASKS["causal"], -1e9)(X, y, V, 0)[:30])
