"""`fold` and `scan`."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from jax import lax
from oracles import KERNEL, assert_close, coins, normal, primitives

import jaxfold as jf


def leaky(state, x):
    """Neither associative nor commutative, and the same in NumPy and JAX."""
    return 0.5 * state / (1 + abs(x)) + x


@pytest.mark.parametrize(
    ("shape", "axis", "reverse"),
    [
        ((0, 3), 0, False),
        ((1, 1), 0, False),
        ((5, 0), 0, False),
        ((33,), 0, True),
        ((7, 129), 0, False),
        ((17, 31), -1, True),
        ((3, 9, 15), 1, False),
        ((3, 9, 5), (2, 0), True),
        ((4, 5), None, False),
    ],
)
def test_order_along_any_axes(shape, axis, reverse):
    xs = normal(0, shape)
    init = normal(1, xs.sum(axis).shape)
    actual = jf.fold(leaky, init, xs, axis=axis, reverse=reverse, **KERNEL)
    assert_close(actual, oracles.fold(leaky, init, xs, axis, reverse=reverse))


def test_state_of_mixed_shapes_and_dtypes():
    def step(state, x):
        return {
            "outer": 0.9 * state["outer"] + x[0][:, None] * x[1],
            "rises": state["rises"] + (x[0].sum() > state["last"]),
            "last": x[0].sum(),
        }

    xs, init = normal(2, (19, 3), (19, 9)), {"outer": np.ones((3, 9), np.float32), "rises": 0, "last": 0.0}
    assert_close(jf.fold(step, init, xs, **KERNEL), oracles.fold(step, init, xs))


def test_a_python_scalar_takes_the_type_that_the_step_gives():
    xs = np.arange(120, dtype=np.uint8).reshape(40, 3)
    actual = jf.fold(lambda state, x: state * 3 + x, 0, xs, **KERNEL)
    assert actual.dtype == np.uint8
    assert_close(actual, oracles.fold(lambda state, x: state * 3 + x, np.zeros(3, np.uint8), xs))


def test_bounds_never_wrap_and_masks_skip_nans():
    xs, where = normal(3, (21, 5)), coins(3, 21)
    xs[~where] = np.nan
    bounds = np.array([(0, 21), (-4, 9), (5, 99), (7, 7), (9, 2), (-9, -1), (20, 2**31 - 1), (-(2**31), 3)])
    run = lambda start, stop: jf.fold(leaky, 1.0, xs, where=where, start=start, stop=stop, reverse=True, **KERNEL)
    expected = [oracles.fold(leaky, np.ones(5), xs, 0, where, *pair, reverse=True) for pair in bounds]
    assert_close(jax.vmap(run)(*bounds.T), np.stack(expected))


def test_where_as_a_function():
    xs = normal(4, (65, 2))
    actual = jf.fold(leaky, 0.0, xs, where=lambda x: x[0] > x[1], **KERNEL)
    assert_close(actual, oracles.fold(leaky, np.zeros(2), xs, where=xs[:, 0] > xs[:, 1]))


def test_nested_vmap_over_arguments_and_captures():
    xs, init, gain = normal(5, (11, 3), (9,), (2,))

    def run(xs, init, gain):
        return jf.fold(lambda state, x: leaky(state, gain * x), init, xs, epilogue=lambda s: s - gain, **KERNEL)

    mapped = jax.vmap(jax.vmap(jax.vmap(run, (1, None, None)), (None, 0, None), 1), (None, None, 0))
    expected = oracles.fold(leaky, np.tile(init, (2, 3, 1)), xs[:, None, :, None] * gain[:, None, None])
    assert_close(mapped(xs, init, gain), expected - gain[:, None, None])


def test_nested_calls_are_one_kernel():
    def fold(blocks):
        step = lambda state, block: 0.5 * state + jf.reduce(jf.reducers.max, block * state)
        return jf.fold(step, np.ones(9, np.float32), blocks, **KERNEL)

    blocks = normal(6, (5, 17, 9))
    assert [name for name in primitives(fold, blocks) if name.startswith("jaxfold")] == ["jaxfold_fold"]
    assert_close(fold(blocks), oracles.fold(lambda s, block: 0.5 * s + (block * s).max(0), np.ones(9), blocks))


def test_control_flow_and_indexing_in_the_step():
    table = normal(7, (10, 4))

    def step(state, x):
        _, halvings = lax.while_loop(lambda c: c[0] > 1, lambda c: (c[0] // 2, c[1] + 1), (x, 0))
        return lax.cond(x % 2 == 0, lambda: state + jnp.asarray(table)[halvings], lambda: state[::-1])

    xs = oracles.integers(7, 1, 500, (9, 12))
    plain = lambda state, x: state + table[int(x).bit_length() - 1] if x % 2 == 0 else state[::-1]
    actual = jax.vmap(lambda row: jf.fold(step, jnp.zeros(4), row, **KERNEL))(xs)
    assert_close(actual, np.stack([oracles.fold(plain, np.zeros(4), row) for row in xs]))


def test_vmap_of_a_jitted_call_on_a_python_scalar():
    xs = normal(11, (2, 3))
    actual = jax.vmap(jax.jit(lambda row: jf.fold(leaky, 0.5, row, **KERNEL)))(xs)
    assert_close(actual, oracles.fold(leaky, 0.5, xs, 1))


def test_inside_lax_control_flow():
    xs = normal(8, (3, 8, 2))
    actual, _ = lax.scan(lambda state, block: (jf.fold(leaky, state, block, **KERNEL), None), jnp.zeros(2), xs)
    assert_close(actual, oracles.fold(leaky, np.zeros(2), xs, (0, 1)))


@pytest.mark.parametrize(("shape", "axis", "reverse"), [((63, 9), 0, False), ((9, 16, 3), -2, True)])
def test_scan(shape, axis, reverse):
    f = lambda carry, x: (leaky(carry, x), {"before": carry, "above": carry > x})
    xs = normal(9, shape)
    init = np.zeros_like(xs.sum(axis))
    actual = jf.scan(f, init, xs, reverse=reverse, unroll=4, axis=axis, **KERNEL)
    assert_close(actual, oracles.scan(f, init, xs, axis, reverse))


@pytest.mark.parametrize("length", [0, 20])
def test_scan_without_xs_matches_lax(length):
    fibonacci = lambda pair, _: ((pair[1], pair[0] + pair[1]), pair[0])
    assert_close(jf.scan(fibonacci, (0, 1), length=length, **KERNEL), lax.scan(fibonacci, (0, 1), length=length))


def test_a_batch_of_matrix_recurrences():
    transition, xs = normal(10, (4, 4), (33, 15, 4))

    def f(carry, x):
        mean, covariance = 0.3 * transition @ carry[0] + x, 0.1 * transition @ carry[1] @ transition.T
        return (mean, covariance + x[:, None] * x), mean @ mean

    init = np.zeros(4, np.float32), np.eye(4, dtype=np.float32)
    actual = jax.vmap(lambda row: jf.scan(f, init, row, **KERNEL))(xs)
    assert_close(actual, oracles.stack([oracles.scan(f, init, row) for row in xs]), 1e-4)


@pytest.mark.parametrize("varies", ["data", "rate", "start", "stop"])
def test_part_of_the_state_is_the_same_for_the_whole_batch(varies):
    def run(fold, xs, rate, start, stop):
        def step(state, x):
            level, late, gain = state
            return level + late[:3] * (x - level), gain[::-1], gain * jnp.cos(rate) ** 2 / (1 + gain.mean())

        return fold(step, (start, jnp.ones(21), jnp.linspace(0.1, 0.9, 21)), xs, stop)

    def plain(step, state, xs, stop):
        return jax.lax.fori_loop(0, stop, lambda position, state: step(state, xs[position]), state)

    ours = lambda step, state, xs, stop: jf.fold(step, state, xs, stop=stop, **KERNEL)
    xs, rate, start = normal(9, (75, 13, 3), (75,), (75, 3))
    given = dict(data=xs, rate=rate, start=start, stop=np.arange(75) % 14)
    arguments = [array if name == varies else array[12] for name, array in given.items()]
    axes = tuple(0 if name == varies else None for name in given)
    assert_close(
        *(jax.vmap(functools.partial(run, fold), axes)(*map(jnp.asarray, arguments)) for fold in (ours, plain))
    )


@pytest.mark.parametrize("reverse", [False, True])
def test_scan_stacks_zeros_outside_its_bounds(reverse):
    xs, start, stop = normal(0, (5, 37, 3)), np.array([-3, 0, 9, 20, 36]), np.array([4, 99, 30, 11, 37])
    inside = ((start[:, None] <= np.arange(37)) & (np.arange(37) < stop[:, None]))[..., None]

    def ours(xs):
        f = lambda h, x: (leaky(h, x), h * x)
        row = lambda xs, start, stop: jf.scan(f, jnp.ones(3), xs, reverse=reverse, start=start, stop=stop, **KERNEL)
        return jax.vmap(row)(jnp.where(inside, xs, np.nan), start, stop)

    def plain(xs):
        f = lambda h, item: (jnp.where(item[1], leaky(h, item[0]), h), h * item[0] * item[1])
        return jax.vmap(lambda *row: lax.scan(f, jnp.ones(3), row, reverse=reverse))(xs, inside)

    oracles.assert_gradients_close(ours, plain, xs)
