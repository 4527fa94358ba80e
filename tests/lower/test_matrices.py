"""Steps whose values are whole matrices."""

import functools
import re

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from oracles import KERNEL, assert_close, assert_gradients_close, normal

import jaxfold as jf


def test_a_patch_at_the_first_column_leaves_the_rest_of_its_rows():
    def step(state, x):
        return lax.dynamic_update_slice(state, x * state[3, 7], (0, 0)), None

    state, xs = normal(0, (20, 32), (3, 13, 20))
    assert_close(jf.scan(step, state, xs, **KERNEL)[0], lax.scan(step, state, xs)[0])


def crossed(state, x):
    """Products and sums that want each matrix both ways round, one of them in a loop of its own."""
    mixed = jnp.tanh(x @ state.T / 8)
    mixed = mixed + jnp.cumsum(mixed.T, 1).T / 8
    return (state + mixed.T @ x / 8).at[:9, :10].add(x[:10, :9].T), x.T @ mixed


@pytest.mark.cpu_only
def test_transposed_products_and_their_gradients():
    state, xs = normal(1, (19, 35), (2, 10, 35))
    assert_gradients_close(lambda *a: jf.scan(crossed, *a, **KERNEL), lambda *a: lax.scan(crossed, *a), state, xs)


@pytest.mark.cpu_only
def test_a_transposed_factor_is_neither_gathered_nor_summed_across_lanes():
    state, xs = normal(2, (32, 64), (2, 32, 64))
    ir = jf.explain(lambda *a: jf.fold(lambda s, x: s @ x.T @ s, *a, **KERNEL), state, xs).ir
    arranged = ir.split("after arrange_matrices:")[1].split("after unmask:")[0]
    products = re.findall(r"\w+\[\w+, (\w+)\] = add\(.* \* \w+\[(?:.*, )?(\w+)\] for", arranged)
    assert len(products) == 2 and all(stored == loaded for stored, loaded in products)


def test_a_stacked_output_has_the_batch_where_its_like_has_it():
    def run(scan):
        step = lambda total, x: (total + x, (total * x, x.sum()))
        return jax.vmap(lambda xs: scan(step, jnp.zeros(4), xs), 1, (0, (1, 0)))

    xs, ours = normal(3, (5, 3, 4)), run(functools.partial(jf.scan, **KERNEL))
    assert_gradients_close(ours, run(lax.scan), xs)
    assert "transpose" not in str(jax.make_jaxpr(ours)(xs))
