"""`length` and `until`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import checkify
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal

import jaxfold as jf


def root(a, length=10**9, **options):
    """Newton's square root, and the steps that it took."""
    step = lambda state, _: ((state[0] + a / state[0]) / 2, state[1] + 1)
    until = lambda state: abs(state[0] ** 2 - a) <= 1e-6 * a
    return jf.fold(step, (a, 0), None, length=length, until=until, **options)


def squares(count):
    return np.exp(2 * normal(0, (count,)))


def test_length_alone():
    assert_close(
        jf.fold(lambda h, _: 2 * h + 1, jnp.arange(3), length=5, where=np.arange(5) != 1, **KERNEL),
        [15 + 16 * np.arange(3)],
    )


@pytest.mark.parametrize("implementation", ["kernel", pytest.param("xla", marks=pytest.mark.cpu_only)])
def test_the_steps_left_cost_nothing(implementation, backend):
    """A billion steps for each point would not end, in any of these."""
    a, options = squares(267), dict(implementation=implementation, length=1000 if backend == "sim" else 10**9)
    one = lambda a: root(a, **options)[0]
    values, steps = jax.vmap(lambda a: root(a, **options))(a)
    assert_close(values, np.sqrt(a))
    assert 1 < steps.min() < steps.max() < 16
    slopes = jax.jit(jax.vmap(jax.grad(one))).lower(a).compile()
    assert slopes.memory_analysis().temp_size_in_bytes < 600 * a.nbytes
    assert_close(slopes(a), 0.5 / np.sqrt(a), 1e-4)
    assert_close(jax.jvp(jax.vmap(one), (a,), (a,))[1], 0.5 * np.sqrt(a), 1e-4)


@pytest.mark.parametrize("reverse", [pytest.param(False, marks=pytest.mark.large), True])
def test_with_every_other_argument(reverse):
    """Elements after the end are NaN."""
    xs, weight, where = abs(normal(0, (19, 45, 3))), normal(1, (3,)) / 8, coins(2, (19, 45))
    start, stop, limit = integers(3, -2, 20, 19), integers(4, 15, 50, 19), np.linspace(-1, 30, 19, dtype=np.float32)
    step = lambda weight, h, x: h + x * jnp.cos(weight * h) ** 2
    taken = np.zeros((19, 45), bool)
    for row in range(19):
        h = np.zeros(3)
        for at in range(45)[:: -1 if reverse else 1]:
            if h.sum() <= limit[row] and where[row, at] and start[row] <= at < stop[row]:
                h, taken[row, at] = h + xs[row, at] * np.cos(weight * h) ** 2, True

    def ours(xs, weight):
        def row(xs, where, start, stop, limit):
            options = dict(where=where, start=start, stop=stop, reverse=reverse, epilogue=jnp.sqrt, **KERNEL)
            until = lambda h: h.sum() - 3 > limit
            return jf.fold(lambda h, x: step(weight, h - 1, x) + 1, jnp.ones(3), xs, until=until, **options)

        return jax.vmap(row)(jnp.where(taken[..., None], xs, np.nan), where, start, stop, limit)

    def plain(xs, weight):
        visit = lambda h, item: (jnp.where(item[1][:, None], step(weight, h, item[0]), h), None)
        return jnp.sqrt(jax.lax.scan(visit, jnp.zeros((19, 3)), (xs.swapaxes(0, 1), taken.T), reverse=reverse)[0] + 1)

    assert_gradients_close(ours, plain, xs, weight, tolerance=1e-3)


@pytest.mark.large
@pytest.mark.parametrize("reverse", [False, True])
def test_gradients_of_runs_that_end_in_different_windows(reverse):
    counts, rate = np.array([0, 1, 63, 64, 65, 127, 700, 1201]), 1 + normal(0, (8,)) / 1000

    def power(rate, count):
        step, until = lambda s, _: (s[0] * rate, s[1] + 1), lambda s: s[1] == count
        return jf.fold(step, (1.0, 0), length=1201, until=until, reverse=reverse, **KERNEL)[0]

    assert_gradients_close(lambda rate: jax.vmap(power)(rate, counts), lambda rate: rate**counts, rate)


@pytest.mark.large
def test_second_derivatives():
    a = squares(5)
    curvature = jax.grad(jax.grad(lambda a: root(a, 40, **KERNEL)[0]))
    assert_close(jax.jit(jax.vmap(curvature))(a), -0.25 * a**-1.5, 1e-3)


def test_inside_a_step_that_is_skipped():
    """The root of a NaN is never found."""
    a, where = squares(77).reshape(7, 11), coins(1, (7, 11))

    def ours(a):
        row = lambda a, where: jf.fold(lambda h, a: h / 2 + root(a, 200)[0], 0.0, a, where=where, **KERNEL)
        return jax.vmap(row)(jnp.where(where, a, np.nan), where)

    later = np.cumsum(where[:, ::-1], 1)[:, ::-1] - where
    assert_gradients_close(ours, lambda a: (jnp.sqrt(a) * where * 0.5**later).sum(1), a)


@pytest.mark.cpu_only
def test_checkify_ignores_the_steps_left():
    def total(xs):
        return jf.fold(lambda h, x: h + jnp.log(x), 0.0, xs, until=lambda h: h > 1)

    checked = checkify.checkify(total, checkify.float_checks)
    assert checked(np.float32([2, 2, -1]))[0].get() is None
    assert "nan" in checked(np.float32([2, -1, 2]))[0].get()


@pytest.mark.parametrize(
    ("options", "kind", "message"),
    [
        (dict(), ValueError, "length"),
        (dict(xs=np.ones(3), length=4), ValueError, "length=4 disagrees"),
        (dict(length=-1), ValueError, "length"),
        (dict(length=2**31), ValueError, "length.*jax_enable_x64"),
        (dict(length=3, axis=1), ValueError, "axis"),
        (dict(length=3, until=True), TypeError, "until must be a function"),
        (dict(length=3, until=lambda h: h.sum()), TypeError, "until must return a boolean"),
        (dict(length=3, until=lambda h: h > 0), ValueError, "until must return a scalar.*vmap"),
        (dict(length=3, until=lambda h, x: True), TypeError, "until must take one argument"),
    ],
)
def test_misuse(options, kind, message):
    with pytest.raises(kind, match=message):
        jf.fold(lambda h, x: h, np.ones(2), **options)


@pytest.mark.cpu_only
def test_gradients_of_examples_on_an_explicit_mesh():
    a = squares(8)
    with jax.set_mesh(jax.make_mesh((4,), ("rows",), (jax.sharding.AxisType.Explicit,))):
        slopes = jax.jit(jax.vmap(jax.grad(lambda a: root(a, 100, **KERNEL)[0])))(jax.device_put(a, jax.P("rows")))
    assert_close(slopes, 0.5 / np.sqrt(a), 1e-4)
