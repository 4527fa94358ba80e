"""What gradients compute and store, read from their jaxprs at full size. Nothing here runs."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_cases import TEXTBOOK_SOFTMAX
from jax.extend.core import jaxprs_in_params
from jax.interpreters import partial_eval as pe

import jaxfold as jf
from jaxfold import reducers
from jaxfold._jaxpr.copies import keeps_elements
from jaxfold._loop.inline import equations

pytestmark = pytest.mark.cpu_only


def floats(*shape):
    return jax.ShapeDtypeStruct(shape, np.float32)


def ints(*shape):
    return jax.ShapeDtypeStruct(shape, np.int32)


def forward_and_backward(function, *arguments, fixed=()):
    def run(cotangent, arguments, fixed):
        result, transposed = jax.vjp(lambda *arguments: function(*arguments, *fixed), *arguments)
        return result, transposed(cotangent)

    jaxpr = jax.make_jaxpr(run)(jax.eval_shape(function, *arguments, *fixed), arguments, fixed).jaxpr
    return pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars))[0]


def loops_of(jaxpr):
    """The loops that become kernels, and those nested in their steps."""
    found = []
    for eqn in jaxpr.eqns:
        own = [eqn.params["loop"]] if "loop" in eqn.params else []
        bodies = [loop.part("step").jaxpr for loop in own] or jaxprs_in_params(eqn.params)
        found += own + [loop for body in bodies for loop in loops_of(body)]
    return found


def walks_of(jaxpr, points):
    return [loop for loop in loops_of(jaxpr) if not loop.key and math.prod(loop.extents) >= points]


def largest_array(jaxpr):
    return max(var.aval.size for eqn in equations(jaxpr) for var in eqn.outvars)


def largest_value_in_a_step(jaxpr):
    eqns = [eqn for loop in loops_of(jaxpr) for eqn in equations(loop.part("step").jaxpr)]
    return max(var.aval.size for eqn in eqns if not keeps_elements(eqn) for var in eqn.outvars)


def test_causal_attention_walks_the_pairs_three_times_within_bounds():
    attention = functools.partial(jf.nn.dot_product_attention, is_causal=True)
    jaxpr = forward_and_backward(attention, floats(1, 16384, 8, 64), *[floats(1, 16384, 2, 64)] * 2)
    over_pairs = [loop for loop in loops_of(jaxpr) if loop.length == 16384]
    assert len(over_pairs) == 3
    assert all(loop.bounds and loop.share for loop in over_pairs)
    assert largest_array(jaxpr) == 16384 * 8 * 64


def test_attention_from_a_textbook_reducer_stores_one_piece_at_a_time():
    def head(q, k, v):
        return jax.vmap(lambda q: jf.reduce(TEXTBOOK_SOFTMAX, (k, v), prologue=lambda x: (q @ x[0], x[1])))(q)

    jaxpr = forward_and_backward(jax.vmap(head), *[floats(8, 16384, 64)] * 3)
    assert largest_array(jaxpr) == 8 * 16384 * 64
    assert sum(aval.size * 4 for loop in loops_of(jaxpr)[1:] for aval in loop.out_avals) < 16e6


@pytest.mark.parametrize("reducer", [reducers.logsumexp, reducers.min])
def test_pairwise_reductions_store_no_pairs(reducer):
    def nearest(x, y):
        return jax.vmap(lambda p: jf.reduce(reducer, y, prologue=lambda q: ((p - q) ** 2).sum()))(x)

    assert largest_array(forward_and_backward(nearest, floats(30000, 3), floats(30000, 3))) < 4e6


def test_only_wanted_cotangents_are_computed():
    def potential(x, y):
        return jax.vmap(lambda p: jf.reduce(reducers.logsumexp, y, prologue=lambda q: p @ q))(x)

    assert len(walks_of(forward_and_backward(potential, floats(1000, 3), fixed=(floats(1000, 3),)), 10**6)) == 2


def test_a_recurrence_reuses_its_output_and_is_parallel_backwards():
    recurrence = lambda a, b: jf.accumulate(reducers.affine, (a, b), axis=1)
    forward, backward = loops_of(forward_and_backward(recurrence, *[floats(8, 2048, 512)] * 2))
    assert (len(forward.out_avals), len(backward.out_avals)) == (1, 2)
    assert backward.reverse and backward.combine


@pytest.mark.parametrize(
    "function",
    [
        lambda x, ids: jf.segment_reduce(reducers.max, x, ids, 1000),
        lambda x, ids: jf.segment_reduce(reducers.sum, x, ids, 1000),
        lambda x, ids: jf.scatter(jnp.zeros((10**6, 64)), ids, x, "add"),
        lambda x, ids: jf.scatter(jnp.zeros((10**6, 64)), ids, x, unique_indices=True),
    ],
)
def test_the_cotangent_of_updates_is_one_gather(function):
    _, backward = loops_of(forward_and_backward(function, floats(10**4, 64), fixed=(ints(10**4),)))
    assert not backward.state_avals and math.prod(backward.extents) <= 10**4 * 64


@pytest.mark.parametrize(
    "read",
    [
        lambda x, row: x[row],
        lambda x, row: jnp.take(x, row, axis=0),
        lambda x, row: x.reshape(-1, 2, 32)[row].ravel(),
        lambda x, row: jax.lax.cond(row > 0, lambda: x[row], lambda: jnp.zeros(64)),
    ],
)
def test_message_passing_stores_nothing_for_each_edge_and_feature(read):
    def layer(x, weights, sources, targets):
        prologue = lambda edge: read(x, edge[0]) * edge[1]
        return jf.segment_reduce(reducers.sum, (sources, weights), targets, 10**5, prologue=prologue)

    jaxpr = forward_and_backward(layer, floats(10**5, 64), floats(10**6), fixed=(ints(10**6), ints(10**6)))
    assert largest_array(jaxpr) == 10**5 * 64
    assert largest_value_in_a_step(jaxpr) <= 64


def test_sparse_rows_do_not_turn_quadratic():
    def product(x, weights, columns, starts):
        prologue = lambda entry: x[entry[0]] * entry[1]
        row = lambda start, stop: jf.reduce(reducers.sum, (columns, weights), prologue=prologue, start=start, stop=stop)
        return jax.vmap(row)(starts[:-1], starts[1:])

    jaxpr = forward_and_backward(product, floats(10**5), floats(10**6), fixed=(ints(10**6), ints(10**5 + 1)))
    over_pairs = walks_of(jaxpr, 10**11)
    # Both cotangents have a second form, for rows that are out of order.
    assert len(over_pairs) == 5 and all(loop.bounds for loop in over_pairs)


def test_cross_entropy_stores_no_logits():
    jaxpr = forward_and_backward(jf.nn.linear_cross_entropy, floats(2048, 256), floats(32768, 256), fixed=(ints(2048),))
    assert largest_array(jaxpr) == 32768 * 256


def test_a_row_that_the_epilogue_reads_again_gets_one_array_of_cotangents():
    jaxpr = forward_and_backward(jf.nn.softmax, floats(300, 1000))
    assert sum(var.aval.size == 300 * 1000 for eqn in jaxpr.eqns for var in eqn.outvars) == 2
