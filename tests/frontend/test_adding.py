"""Folds whose steps only add to places of their state, and other indexed updates of a large state."""

import jax
import jax.numpy as jnp
import numpy as np
import plain_loops
import pytest
from jax import lax
from oracles import KERNEL, assert_close, assert_gradients_close, assert_same_bits, coins, integers, normal, quick_jit

import jaxfold as jf
from jaxfold._loop import scattering
from jaxfold._schedule.adding import SCATTERS


def exact(seed, shape):
    """Floats whose sums and cells do not depend on rounding."""
    return np.float32(integers(seed, -128, 128, shape) / 32)


def cell(x, count):
    """Some are negative and wrap, and some are out of range."""
    return jnp.floor(x * (count * 3 / 8)).astype(int)


def several_places(library, ys, state, x):
    """Corners, a row, a window and a choice, with a count and a total beside them."""
    grid, count, total = state
    grid = grid.at[cell(x, 12), cell(x[::-1], 13)].add(x * ys[0]).at[cell(x[0], 12)].add(ys[:13, 0], mode="clip")
    grid = jnp.where(x[2] > 0, grid.at[cell(x[1], 12), 2:5].add(ys[1] * x), grid)
    return grid, count.at[cell(ys[:, 0] + x[0], 7)].add(1), total + x @ ys[2]


def by_other_calls(library, ys, state, x):
    grid, count, total = state
    add = lambda flat, y: flat.at[cell(y[0] + x[0], 156)].add(y[1] * x[1])
    flat = library.fold(add, grid.ravel(), ys, where=ys[:, 2] > x[2])
    flat += jnp.histogram(x, jnp.arange(157) / 32 - 2, weights=x)[0]
    grid = library.scatter(
        flat.reshape(grid.shape), cell(ys[:4, 0], 12), jnp.outer(ys[:4, 1] * x[0], ys[:13, 2]), "add"
    )
    return grid, count, total


def rows_that_are_not_separate(library, ys, state, x):
    return state[0].ravel().at[cell(ys + x, 156).ravel()].add((ys * x).ravel()).reshape(12, 13), *state[1:]


def schedule(function, *arguments, platform=None):
    return str(jf.explain(function, *arguments, platform=platform)).partition("schedule: ")[2]


@pytest.mark.parametrize(
    ("step", "strategy"),
    [
        (several_places, "scatters"),
        pytest.param(by_other_calls, "scatters", marks=pytest.mark.large),
        (rows_that_are_not_separate, "private_states"),
    ],
)
def test_values_and_gradients(step, strategy, backend):
    length = 131 if backend == "sim" else 2003
    xs, ys, grid, where = exact(0, (length, 3)), exact(1, (23, 3)), exact(2, (12, 13)), coins(3, length)

    def run(library, grid, xs, ys):
        init, xs = (grid, jnp.arange(7), jnp.float32(1)), jnp.where(where[:, None], xs, np.nan)
        body = lambda state, x: step(library, ys, state, x)
        grid, count, total = library.fold(body, init, xs, where=where, start=2, reverse=True, **KERNEL)
        return grid, count.astype(float), total

    ours, plain = (lambda *arrays, library=library: run(library, *arrays) for library in (jf, plain_loops))
    assert strategy in schedule(ours, grid, xs, ys)
    if step is by_other_calls:
        assert_gradients_close(lambda *given: ours(*given, ys), lambda *given: plain(*given, ys), grid, xs)
    else:
        assert_close(jax.jit(ours)(grid, xs, ys), quick_jit(plain)(grid, xs, ys))


def test_more_visits_than_positions(monkeypatch):
    monkeypatch.setattr(scattering, "_MOST_VISITS", 500)
    monkeypatch.setattr("jaxfold._cpu.strategies._BLOCK_SCATTERS", SCATTERS)
    xs, ys, stops = exact(0, (2, 211)), exact(1, (157,)), np.array([211, 100])

    def run(library):
        step = lambda h, x: h.at[cell(x + ys, 30)].add(x * ys)
        return jax.vmap(lambda xs, stop: library.fold(step, jnp.ones(30), xs, start=4, stop=stop, **KERNEL))(xs, stops)

    assert_close(run(jf), run(plain_loops))


@pytest.mark.large
def test_what_is_not_regrouped():
    """A bfloat16 count stops at 256, as in the plain loop. Nor may a step read what it adds to."""
    ids = np.zeros(70_000, np.int32)
    narrow = lambda ids: jf.fold(lambda h, i: h.at[i].add(1), jnp.zeros(99, jnp.bfloat16), ids, **KERNEL)
    reading = lambda ids: jf.fold(lambda h, i: h.at[i].add(h[i] / 2), jnp.zeros(99), ids, **KERNEL)
    ending = lambda ids: jf.fold(lambda h, i: h.at[i].add(1), jnp.zeros(99), ids, until=lambda h: h[0] > 9, **KERNEL)
    assert all(schedule(function, ids).startswith("kernel") for function in (narrow, reading, ending))
    assert (narrow(ids[:300])[0], ending(ids)[0]) == (256, 10)


@pytest.mark.large
def test_places_that_are_not_hit_keep_their_bits():
    init, ids = np.float32([-0.0, 0, 1, -np.inf] * 25), integers(0, 50, 100, 70_000)
    assert_same_bits(jf.fold(lambda h, i: h.at[i].add(0.1), init, ids, **KERNEL)[:50], init[:50])


@pytest.mark.large
def test_updates_and_their_gradients_cost_what_they_touch():
    """Going through all the places at each step would take hours."""
    places, ids, xs = 2**22, integers(0, 0, 2**22 - 1, 200_000), normal(1, (200_000,))

    def added(xs):
        return jf.fold(lambda h, e: h.at[e[0] + jnp.arange(2)].add(e[1] ** 2), jnp.zeros(places), (ids, xs), **KERNEL)

    weights = normal(2, (places,))
    assert_close(jax.jit(jax.grad(lambda xs: added(xs) @ weights))(xs), 2 * xs * (weights[ids] + weights[ids + 1]))

    def step(h, element):
        i, x = element
        h = lax.cond(x > 0, lambda h: h.at[1].set(xs[:9] @ h[:9]), lambda h: h, h.at[0].add(1))
        h, _ = lax.while_loop(lambda pair: pair[1] < x, lambda pair: (pair[0].at[1].set(x), pair[1] + 1), (h, 0.0))
        return lax.fori_loop(0, 2, lambda k, h: h.at[i + k].set(x + k), h)

    expected = np.zeros(places, np.float32)
    expected[np.stack([ids, ids + 1], 1)[::2].ravel()] = np.stack([xs, xs + 1], 1)[::2].ravel()
    where = np.arange(len(ids)) % 2 == 0
    assert_close(jf.fold(step, jnp.zeros(places), (ids, xs), where=where, **KERNEL)[2:], expected[2:])


def test_inner_loops_and_branches_leave_the_state_of_a_skipped_step_alone():
    xs, ys, where = exact(0, (5, 19)), exact(1, (3,)) / 8, coins(2, (5, 19))

    def run(library):
        def step(state, x):
            inner = lambda h: library.fold(lambda h, y: h.at[cell(x + y, 70)].set(y - h[cell(x, 70)]), h, ys)
            # The second leaf is also read, so the inner loop must work on a copy.
            first = inner(inner(state[0].at[3].add(x)))
            first, seen = lax.cond(x > 0, lambda h: (h.at[cell(x, 70)].set(ys @ h[:3]), h[5]), lambda h: (h, x), first)
            count_up = lambda pair: (pair[0].at[cell(pair[1], 70)].add(pair[0][3]), pair[1] + 1)
            first, _ = lax.while_loop(lambda pair: pair[1] < 1, count_up, (first.at[2].set(seen), x))
            return first, inner(state[1]), state[2] + state[1].sum()

        init = jnp.ones(70), jnp.ones(70), jnp.float32(0)
        return jax.vmap(lambda xs, where: library.fold(step, init, xs, where=where, **KERNEL))(xs, where)

    assert_close(run(jf), run(plain_loops))


@pytest.mark.large
def test_a_branch_keeps_a_loop_from_what_would_never_end():
    halved = lambda x: lax.while_loop(lambda x: x > 1, lambda x: x / 2, x)
    step = lambda h, x: lax.cond(x < np.inf, lambda: h.at[cell(x, 99)].add(halved(x)), lambda: h)
    xs = np.where(coins(0, 70_000), exact(1, 70_000), np.inf)
    assert_close(jf.fold(step, jnp.zeros(99), xs, **KERNEL), plain_loops.fold(step, jnp.zeros(99), xs))
