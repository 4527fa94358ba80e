"""Work and code follow the job: indexed updates of a state, windows in any order, and nested calls."""

import functools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import plain_loops
import pytest
from jax import lax
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal, wide

import jaxfold as jf
from jaxfold import reducers as R
from jaxfold._derivatives import offsets, windows
from jaxfold._loop.inline import equations

scan = functools.partial(jf.scan, **KERNEL)
FOLD = functools.partial(jf.fold, **KERNEL)


def seconds(function, *arguments):
    """The processor time of a call, which other processes hardly change.

    It is a mean over many ticks of the system's clock, since other threads' time is only counted at a tick.
    """
    call = functools.partial(jax.jit(function), *arguments)
    jax.block_until_ready(call())
    start, calls = time.process_time(), 0
    while (taken := time.process_time() - start) < 0.1:
        jax.block_until_ready(call())
        calls += 1
    return taken / calls


# Each takes a state of shape [places, 3], five indices that may be out of range, and five rows.
UPDATES = {
    "add": lambda h, i, u: (h.at[i[0]].add(u[0]), h[i[0]]),
    "several": lambda h, i, u: (h.at[i % 4].add(u).at[i, 1].max(u[:, 0], mode="clip"), h[0]),
    "read again": lambda h, i, u: (new := h.at[i[0], 2].set(h[i[1], 0] * u[0, 0]).at[i[2]].multiply(u[1]), new[i[2]]),
    "slice": lambda h, i, u: (lax.dynamic_update_slice(h, u[:2] + h[i[1]], (i[0], 0)), h[1]),
    "chosen": lambda h, i, u: (lax.cond(i[1] > i[2], lambda: h.at[i[0]].add(1), lambda: h.at[i[1]].min(u[0])), u[0]),
    "where": lambda h, i, u: (jnp.where(i[1] > i[2], h.at[i[0]].set(u[0]), h), u[0]),
    "scatter": lambda h, i, u: (jf.scatter(h, i % 300 - 1, u, lambda old, new: old / 2 + new, **KERNEL), u[0]),
    "columns": lambda h, i, u: (h.at[i[:3], np.arange(3)].add(u[0]), u[0]),
}


def scatter_in_turn(h, indices, rows):
    for index, row in zip(indices % 300 - 1, rows):
        h = jnp.where((np.arange(len(h)) == index)[:, None], h / 2 + row, h)
    return h, rows[0]


def updated(scan, name, h, indices, rows):
    update = scatter_in_turn if (scan, name) == (lax.scan, "scatter") else UPDATES[name]
    return scan(lambda h, x: update(h, *x), h, (indices, rows))


@pytest.mark.parametrize("places", [21, 70])
def test_indexed_updates_of_a_small_and_of_a_large_state(places):
    indices, (h, rows) = integers(0, -3, places + 3, (3, 29, 5)), normal(1, (places, 3), (3, 29, 5, 3))

    def all_updates(scan):
        each = lambda indices, rows: [updated(scan, name, h, indices, rows) for name in UPDATES]
        return each(indices[0], rows[0]), jax.vmap(each)(indices, rows)[:3]

    assert_close(*(jax.jit(functools.partial(all_updates, scan))() for scan in (scan, lax.scan)))


def test_an_indexed_update_under_a_mask_and_its_gradient():
    indices, keep, (h, rows) = integers(0, 0, 70, (29, 5)), coins(2, 29), normal(1, (70, 3), (29, 5, 3))
    step = lambda h, x: h.at[x[0][0]].add(x[1][0] * h[x[0][1]])
    ours = lambda h, rows: jf.fold(step, h, (indices, rows), where=keep, **KERNEL)
    plain = lambda h, rows: lax.scan(lambda h, x: (step(h, x), None), h, (indices[keep], rows[keep]))[0]
    assert_gradients_close(ours, plain, h, rows)


def test_the_gradient_of_a_scatter_in_a_step():
    indices, (h, rows) = integers(0, 0, 6, (7, 5)), normal(1, (70, 3), (7, 5, 3))
    ours, plain = (lambda h, rows, each=each: updated(each, "scatter", h, indices, rows) for each in (scan, lax.scan))
    assert_gradients_close(ours, plain, h, rows)


def test_an_indexed_update_of_each_row():
    step = lambda h, x: (jax.vmap(lambda row, i, u: row.at[i].add(u))(h, *x), None)
    xs = integers(0, 0, 45, (9, 3, 2)), normal(1, (9, 3, 2))
    assert_close(*(each(step, jnp.zeros((3, 40)), xs) for each in (scan, lax.scan)))


def test_many_16_bit_updates_of_one_place_are_summed_in_float32():
    step = lambda h, ones: h.at[jnp.full(600, 5)].add(ones)
    assert jf.fold(step, jnp.zeros(99, jnp.bfloat16), jnp.ones((1, 600), jnp.bfloat16), **KERNEL)[5] == 600


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", UPDATES)
def test_an_indexed_update_costs_what_it_touches(name):
    indices, rows = integers(0, 0, 200, (50_000, 5)), normal(1, (50_000, 5, 3)) / 9
    run = functools.partial(updated, scan, name)
    assert seconds(run, jnp.ones((20_000, 3)), indices, rows) < 10 * seconds(run, jnp.ones((200, 3)), indices, rows)


def window_loss(x, weights, starts, stops):
    def one(weight, start, stop):
        return jf.reduce(R.logsumexp, x, prologue=lambda x: weight * x, start=start, stop=stop, **KERNEL)

    return jnp.vectorize(one)(weights, starts, stops).sum()


ORDERS = {
    "sorted": lambda starts, size: (np.sort(starts), np.sort(starts) + 8),
    "shuffled": lambda starts, size: (starts, starts + 8),
    "one long": lambda starts, size: (np.sort(starts), np.append(size, np.sort(starts)[1:] + 8)),
    "two axes": lambda starts, size: (starts.reshape(4, -1), starts.reshape(4, -1) + 1 + starts.reshape(4, -1) % 70),
}


@pytest.mark.parametrize("order, few_pairs", [("shuffled", 10**6), *((order, 0) for order in ORDERS)])
def test_windows_in_any_order(order, few_pairs, monkeypatch):
    monkeypatch.setattr(windows, "FEW_PAIRS", few_pairs)
    starts, stops = ORDERS[order](integers(0, 0, 300, 100), 301)
    inside = (starts[..., None] <= np.arange(301)) & (np.arange(301) < stops[..., None])
    plain = lambda x, weights: jax.nn.logsumexp(weights[..., None] * x, -1, where=inside).sum()
    ours = lambda x, weights: window_loss(x, weights, starts, stops)
    assert_gradients_close(ours, plain, *normal(1, 301, starts.shape))


@pytest.mark.cpu_only
@pytest.mark.parametrize("order", ["shuffled", "one long"])
def test_the_gradient_of_windows_is_linear(order):
    def taken(size):
        starts, stops = ORDERS[order](integers(0, 0, size, size), size)
        return seconds(jax.grad(window_loss), *normal(1, size, starts.shape), starts, stops)

    assert taken(100_000) < 35 * taken(10_000)


def folded_windows(fold, x, gain, starts, stops):
    step = lambda state, x: jnp.sin(gain * state) + x
    return jax.vmap(lambda start, stop: fold(step, gain, x, start=start, stop=stop, reverse=True))(starts, stops)


def test_folds_over_windows_of_each_length(monkeypatch):
    monkeypatch.setattr(windows, "FEW_PAIRS", 0)
    monkeypatch.setattr(offsets, "LENGTHS", (4, 9))
    x, starts = normal(0, 77), integers(1, -3, 77, 21)

    @functools.partial(jax.jit, static_argnums=0)
    def gradients(fold, longest):
        stops = starts + np.arange(21) % (longest + 1)
        return jax.grad(lambda *a: (folded_windows(fold, *a, starts, stops) ** 2).sum(), (0, 1))(x, 0.7)

    for longest in (4, 5, 9, 10):
        assert_close(gradients(FOLD, longest), gradients(plain_loops.fold, longest))


@pytest.mark.cpu_only
def test_the_gradient_of_a_fold_over_windows_is_linear():
    def taken(size):
        starts = integers(0, 0, size, size)
        return seconds(jax.grad(lambda x, s: folded_windows(FOLD, x, 0.7, s, s + 8).sum()), normal(1, size), starts)

    assert taken(40_000) < 35 * taken(4000)


def nested(reducer, depth, **options):
    inner = nested(reducer, depth - 1, **options) if depth > 1 else None
    return lambda x: jf.reduce(reducer, x, prologue=inner, **options, **KERNEL)


@pytest.mark.parametrize(
    "reducer, options, plain",
    [
        (R.logsumexp, {}, lambda x: np.log(np.exp(x).sum())),
        (jf.Reducer(jnp.add, 0), {"where": np.ones(2, bool)}, np.sum),
    ],
)
def test_eight_nested_calls_are_one_kernel(reducer, options, plain):
    x = normal(0, (2,) * 8)
    assert_close(jax.jit(nested(reducer, 8, **options))(x), plain(wide(x)))


@pytest.mark.cpu_only
def test_code_is_linear_in_the_depth_of_nesting():
    def size(depth):
        function, x = nested(R.logsumexp, depth), jnp.ones((2,) * depth)
        code = jf.explain(function, x).code
        return np.array([len(list(equations(jax.make_jaxpr(function)(x).jaxpr))), len(re.findall("\n", code))])

    assert all(size(8) < 3 * size(4))
