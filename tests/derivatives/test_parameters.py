"""The cotangents of a few parameters are summed in the backward walk, and leaves that points share are stacked once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import KERNEL, assert_close, coins, normal, wide

import jaxfold as jf

pytestmark = pytest.mark.cpu_only  # Both are rewrites of loops, which no target takes part in.


def plain_fold(step, init, xs, where):
    return lax.scan(lambda state, x: (lax.cond(x[1], step, lambda s, _: s, state, x[0]), None), init, (xs, where))[0]


def loss(fold, weights, decay, xs, where):
    """`gain` is the same in all rows unless their masks differ."""

    def step(state, x):
        level, gain = state
        return jnp.sin(level + gain * (x @ weights)), jnp.cos(gain * decay)

    row = lambda xs, where: fold(step, (jnp.zeros_like(decay), decay), xs, where=where)[0]
    return (jax.vmap(row, (0, 0 if where.ndim == 2 else None))(xs, where) ** 2).sum()


@pytest.mark.parametrize("count, masks", [(15, (5, 9)), (15, (9,)), (16, (9,))])
def test_on_both_sides_of_few_parameters(count, masks):
    weights, decay, xs = normal(0, (count,), (), (5, 9, count))
    where = coins(1, masks)
    gradient = jax.grad(functools.partial(loss, functools.partial(jf.fold, **KERNEL)), (0, 1))
    actual = jax.jit(gradient)(weights, decay, np.where(where[..., None], xs, np.nan), where)
    with jax.enable_x64():
        expected = jax.jit(jax.grad(functools.partial(loss, plain_fold), (0, 1)))(*wide((weights, decay, xs)), where)
    assert_close(actual, expected, 1e-4)


@pytest.mark.parametrize("steps, dtype, tolerance", [(4096, jnp.bfloat16, 0), (200_000, np.float32, 1e-6)])
def test_a_long_sum_of_cotangents_does_not_drift(steps, dtype, tolerance):
    x = np.full(steps, 0.1, dtype)
    total = lambda rate: jf.fold(lambda total, x: total + rate * x, jnp.zeros((), dtype), x, **KERNEL)
    gradient = jax.jit(jax.grad(total))(np.ones((), dtype))
    np.testing.assert_allclose(float(gradient), steps * float(x[0]), rtol=tolerance)
