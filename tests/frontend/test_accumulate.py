"""`accumulate`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, coins, normal
from samples import HASH, TEXTBOOK, words

import jaxfold as jf
from jaxfold import reducers


def hashes(xs, axis=0, **options):
    zeros = np.zeros(np.shape(xs.sum(axis)), np.int64)
    return oracles.accumulate(lambda h, x: (h * 31 + x) % 2**32, zeros, xs, axis, **options)[1]


@pytest.mark.parametrize(
    ("shape", "axis", "options"),
    [
        ((1,), 0, "exclusive"),
        ((9, 31), 1, ""),
        ((17, 64), -1, "reverse"),
        ((3, 129), 1, "exclusive where"),
        ((15, 33), 0, "restart"),
        ((2, 65, 7), 1, "reverse exclusive where restart"),
        ((20_011,), 0, ""),
        ((20_011,), 0, "reverse exclusive where restart"),
    ],
)
def test_options(shape, axis, options):
    xs, length = words(0, shape), shape[axis]
    where, restart = coins(1, length), coins(2, length, 0.1)
    where[length // 3 : length // 2], restart[length // 4 : -length // 4] = False, False
    given = {name: {"where": where, "restart": restart}.get(name, True) for name in options.split()}
    assert_close(jf.accumulate(HASH, xs, axis=axis, **given, **KERNEL), hashes(xs, axis, **given))


def test_no_elements():
    results, state = jf.accumulate(reducers.affine, (np.ones((0, 3)),) * 2, init=(1, 4), return_state=True, **KERNEL)
    assert results.shape == (0, 3)
    assert_close(state, (np.ones(3), np.full(3, 4)))


def test_flags_per_row():
    xs, where, restart = words(3, (5, 40)), coins(3, (5, 40)), coins(4, (1, 40), 0.1)
    expected = [hashes(row, where=keep, restart=restart[0]) for row, keep in zip(xs, where)]
    assert_close(jf.accumulate(HASH, xs, axis=1, where=where, restart=restart, **KERNEL), np.stack(expected))


def test_skipped_stretches_are_never_merged():
    xs, where = normal(5, (20_011,)), np.arange(20_011) % 4000 == 3500
    actual = jf.accumulate(TEXTBOOK, np.where(where, xs, np.nan), where=lambda x: x == x, **KERNEL)
    assert_close(actual, np.logaddexp.accumulate(np.where(where, xs, -np.inf)))


def test_positions_index_xs_in_reverse():
    xs = oracles.integers(6, 0, 5, 33)
    indices, counts = jf.accumulate((reducers.argmax, reducers.count), xs, reverse=True, **KERNEL)
    assert_close((indices, counts), (np.array([n + xs[n:].argmax() for n in range(33)]), np.arange(33, 0, -1)))


def test_output_takes_the_element_before_the_prologue_and_is_zero_when_skipped():
    xs, where = normal(7, (20, 9)), coins(7, 20)
    actual = jf.accumulate(
        reducers.sum,
        np.where(where[:, None], xs, np.nan),
        prologue=jnp.square,
        where=where,
        output=lambda total, x: total @ x,
        **KERNEL,
    )
    assert_close(actual, where * (np.cumsum(oracles.wide(xs) ** 2 * where[:, None], 0) * xs).sum(1), 1e-4)


def test_complex_affine_resumes_from_its_state():
    angles, real, imaginary = normal(8, (66, 5), (66, 5), (66, 5))
    xs = 0.9 * np.exp(1j * angles), real + 1j * imaginary
    state, pieces = (np.ones(5, np.complex64), np.full(5, 2j, np.complex64)), []
    for piece in (slice(33), slice(33, None)):
        hs, state = jf.accumulate(reducers.affine, [x[piece] for x in xs], init=state, return_state=True, **KERNEL)
        pieces.append(hs)
    _, expected = oracles.accumulate(lambda h, x: x[0] * h + x[1], np.full(5, 2j), xs)
    assert_close(np.concatenate(pieces), expected)


def test_bfloat16_accumulates_in_float32():
    actual = jf.accumulate(reducers.sum, jnp.ones(1024, jnp.bfloat16), **KERNEL)
    assert actual.dtype == np.float32
    assert_close(actual, np.arange(1, 1025), 0)


def test_gradients_with_restarts_and_skipped_nans():
    where, restart = coins(9, 30), coins(10, 30, 0.2)
    spoil = np.where(where, 0, np.nan).astype(np.float32)[:, None]

    def ours(a, b, h):
        xs = a + spoil, b + spoil
        return jf.accumulate(reducers.affine, xs, where=where, restart=restart, init=(1, h), **KERNEL)

    def plain(a, b, h):
        def step(h, x):
            h = jnp.where(x[3], 0, h)
            return (jnp.where(x[2], x[0] * h + x[1], h),) * 2

        return jax.lax.scan(step, h, (a, b, where, restart))[1]

    assert_gradients_close(ours, plain, *normal(9, (30, 9), (30, 9), (9,)))


@pytest.mark.parametrize(("length", "options"), [(37, "restart"), (20_011, "reverse exclusive where restart")])
def test_elements_outside_the_bounds_are_skipped(length, options):
    xs, start, stop = words(0, (length,)), np.uint8(9), length - 5
    flags = {"where": coins(1, length), "restart": coins(2, length, 0.1)}
    given = {name: flags.get(name, True) for name in options.split()}
    counted = given.get("where", True) & (start <= np.arange(length)) & (np.arange(length) < stop)
    actual = jf.accumulate(HASH, xs, start=start, stop=stop, **given, **KERNEL)
    assert_close(actual, hashes(xs, **given | {"where": counted}))
