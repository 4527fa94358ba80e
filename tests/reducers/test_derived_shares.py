"""A reducer's `share` follows from its `combine`, and derivatives use it only where that is right."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import largest, loops
from jax import lax
from oracles import KERNEL, assert_close, assert_gradients_close, normal

import jaxfold as jf

LOGITS, VALUES = normal(0, (5, 131), (131, 9))


def merging(scale=lambda own, peak: jnp.exp(own - peak), choose=jnp.maximum):
    def combine(a, b):
        peak = choose(a[0], b[0])
        first, second = scale(a[0], peak), scale(b[0], peak)
        return peak, a[1] * first + second * b[1], b[2] * second + a[2] * first

    return combine


def softmax(combine=None, finish=lambda s: s[2] / s[1], lowest=-jnp.inf, lift=lambda e: (e[0], 1.0, e[1])):
    return jf.Reducer(combine or merging(), (lowest, 0, 0), lift, finish)


def norm(a, b):
    scale = jnp.maximum(a[0], b[0])
    return scale, a[1] * (a[0] / scale) ** 2 + b[1] * (b[0] / scale) ** 2


guarded = lambda own, peak: jnp.exp(own - jnp.where(jnp.isfinite(peak), peak, 0))
FROM_THE_RESULT = {
    "textbook": softmax(),
    "with its logsumexp": softmax(finish=lambda s: s[2] * (1 / s[1]) + s[0] + jnp.log(s[1])),
    "temperature": softmax(merging(lambda a, m: jnp.exp((a - m) / 0.7)), lambda s: s[0] + 0.7 * jnp.log(s[1])),
    "base 2": softmax(merging(lambda a, m: jnp.exp2(a - m)), lambda s: s[0] + jnp.log2(s[1])),
    "minimum": softmax(merging(lambda a, m: jnp.exp(m - a), jnp.minimum), lowest=jnp.inf),
    "by where": softmax(merging(choose=lambda a, b: jnp.where(a < b, b, a))),
    "guarded": softmax(merging(guarded), lambda s: s[2] / jnp.where(s[1] > 0, s[1], 1)),
    "stopped": softmax(merging(choose=lambda a, b: lax.stop_gradient(jnp.maximum(a, b))), lambda s: s[2]),
    "norm": jf.Reducer(norm, (0, 0), lambda e: (abs(e[0]), 1.0), lambda s: s[0] * jnp.sqrt(s[1])),
    "sums": jf.Reducer(
        lambda a, b: (a[0] + b[0], a[1] + b[1]), (0, 0), lambda e: (e[0] * e[1], 1), lambda s: s[0] / s[1]
    ),
}
FROM_THE_STATES = {
    "the maximum counts": softmax(finish=lambda s: s[2] / s[1] + s[0]),
    "not normalised": softmax(finish=lambda s: s[2]),
    "a wrong temperature": softmax(finish=lambda s: s[0] + 0.999 * jnp.log(s[1])),
    "a floor": softmax(finish=lambda s: s[2] / jnp.maximum(s[1], 20)),
    "through a branch": softmax(finish=lambda s: lax.cond(s[1] > 0, lambda: s[2], lambda: -s[2])),
    "in order": jf.Reducer(
        lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (1, 0), lambda e: (jnp.tanh(e[0]), e[1]), lambda s: s[1]
    ),
}
REDUCERS = FROM_THE_RESULT | FROM_THE_STATES
QUICK = {"textbook", "norm", "the maximum counts"}


def reduced(reducer, logits, values, **options):
    return jax.vmap(lambda row: jf.reduce(reducer, (row, values), **options, **KERNEL))(logits)


def looped(reducer, logits, values):
    def of_row(row):
        parts = jax.vmap(reducer.lift)((row, values))
        start = tuple(jnp.full(leaf.shape[1:], own, leaf.dtype) for own, leaf in zip(reducer.identity, parts))
        return reducer.finish(lax.scan(lambda state, part: (reducer.combine(state, part), None), start, parts)[0])

    return jax.vmap(of_row)(logits)


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", REDUCERS)
def test_a_gradient_stores_no_states_if_the_result_ignores_the_pivot(name):
    made = loops(jax.grad(lambda x: reduced(REDUCERS[name], x, VALUES).sum()), LOGITS)
    assert any(loop.reverse for loop in made) == (name in FROM_THE_STATES)


@pytest.mark.parametrize("name", [n if n in QUICK else pytest.param(n, marks=pytest.mark.thorough) for n in REDUCERS])
def test_values_and_gradients(name):
    ours, plain = (functools.partial(function, REDUCERS[name]) for function in (reduced, looped))
    assert_gradients_close(ours, plain, LOGITS, VALUES)


@pytest.mark.cpu_only
def test_an_epilogue_may_do_the_division():
    function = lambda x: reduced(softmax(finish=None), x, VALUES, epilogue=lambda s: s[2] / s[1]).sum()
    assert largest(jax.grad(function), LOGITS) <= VALUES.size


@pytest.mark.cpu_only
def test_a_given_share_wins():
    doubled = jf.Reducer(jnp.add, 0, share=lambda part, total: 2 * part)
    assert_close(jax.grad(lambda x: jf.reduce(doubled, x, **KERNEL))(LOGITS[0]), np.full(131, 2.0))


@pytest.mark.parametrize("name", ["textbook", pytest.param("guarded", marks=pytest.mark.thorough)])
def test_whole_blocks_of_minus_infinity(name):
    logits, values = normal(1, (17, 300), (300, 9))
    logits[:, 3:290] = -np.inf
    ours, plain = (functools.partial(function, REDUCERS[name]) for function in (reduced, looped))
    assert_gradients_close(ours, plain, logits, values)


@pytest.mark.cpu_only
def test_resuming_from_a_state_and_second_derivatives():
    def in_two(logits):
        state = jf.reduce(softmax(), (logits[:50], VALUES[:50]), return_state=True, **KERNEL)[1]
        return jf.reduce(softmax(), (logits[50:], VALUES[50:]), init=state, **KERNEL)

    curvature = lambda f: jax.jit(lambda x: jax.jvp(jax.grad(lambda x: (f(x) ** 2).sum()), (x,), (jnp.cos(x),)))(
        LOGITS[0]
    )
    assert_close(curvature(in_two), curvature(lambda x: jax.nn.softmax(x) @ VALUES))
