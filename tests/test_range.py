"""Regrouping never overflows or underflows where the loop as written does not."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.sharding import PartitionSpec as P
from oracles import KERNEL, normal, wide

import jaxfold as jf
from jaxfold import reducers

# A CPU cuts only the longer axis into pieces. A GPU cuts both.
LONG = 40_000
SIZES = [(1000, "float64"), pytest.param(LONG, "float32", marks=pytest.mark.large)]


def assert_relatively_close(actual, expected, tolerance=1e-5):
    for got, wanted in zip(jax.tree.leaves(wide(actual)), jax.tree.leaves(expected), strict=True):
        np.testing.assert_allclose(got, wanted, rtol=tolerance)


def huge(dtype):
    """A power of 2 whose square overflows."""
    return 2.0 ** (np.finfo(dtype).maxexp * 7 // 8)


def hard_factors(length, dtype):
    """Rows of factors, and their products."""
    rows, big = np.ones((9, length)), huge(dtype)
    rows[:3], rows[0, 0], rows[1, -1], rows[2, [3, -3]] = 10, 0, 0, 0
    rows[3, ::2], rows[3, 1::2] = big, 1 / big
    rows[4, [0, -4, -3, -1]] = 1 / big, big, big, 3 / big
    rows[5, [0, -4, -3, -1]] = big, 1 / big, 1 / big, -3 * big
    rows[6, 0], rows[6, -20:] = np.inf, 1 / big
    rows[7, [1, -1]], rows[8, [1, -1]] = (0, np.nan), (0, np.inf)
    return rows.astype(dtype), np.array([0, 0, 0, 1, 3, -3, np.inf, np.nan, np.nan])


@pytest.mark.parametrize(("length", "dtype"), SIZES)
def test_products(length, dtype):
    rows, expected = hard_factors(length, dtype)
    with jax.enable_x64(dtype == "float64"):
        assert_relatively_close(jf.reduce(reducers.prod, rows, axis=1, **KERNEL), expected)


def test_running_products_and_complex_segments():
    rows, expected = hard_factors(1000, "float32")
    running = jf.accumulate(reducers.prod, rows[3:6], axis=1, **KERNEL)
    assert_relatively_close(running, wide(rows[3:6]).cumprod(1))
    ids = np.repeat(np.arange(6), 1000)
    assert_relatively_close(jf.segment_reduce(reducers.prod, rows[:6].ravel() * 1j, ids, 6, **KERNEL), expected[:6])


def test_gradients_of_products():
    big, rows, expected = huge("float32"), np.ones((12, 400), np.float32), np.zeros((12, 400))
    rows[:2], rows[:2, 5], rows[1, -5], expected[0, 5] = 10, 0, 0, np.inf
    rows[2, ::2], rows[2, 1::2], rows[2, :2], expected[2, 0] = 1.5, 1 / 1.5, (0, 1), 1
    rows[3, ::2], rows[3, 1::2] = big, 1 / big
    rows[4, [0, -4, -3, -1]] = 1 / big, big, big, 1 / big
    rows[5, [0, -1]], expected[5, [0, -1]] = (1e-30, 1e-29), (1e-29, 1e-30)  # The product underflows; these do not.
    rows[6, [1, -2]], expected[6], expected[6, 1] = (np.inf, 6), np.inf, 6
    expected[[7, 9]], expected[11] = np.inf, 1e35
    rows[7:11, [0, -1]] = expected[7:11, [0, -1]] = [[1e30], [1e-30], [3e38], [1e-37]]
    rows[11, [0, 1, 2, -1]], expected[11, [0, 1, 2, -1]] = (1e30, 1e-30, 1e30, 1e5), (1e5, np.inf, 1e5, 1e30)
    expected[3:5] = 1 / wide(rows[3:5])
    gradient = jax.jit(jax.grad(lambda x: jf.reduce(reducers.prod, x, axis=1, **KERNEL).sum()))(rows)
    assert_relatively_close(gradient, expected, 1e-3)


def test_tangents_of_products():
    big = huge("float64")
    rows = np.array([[big, big, 1], [1 / big, 1 / big, big], [0, big, 1 / big], [big, 1 / big, 0], [big, big, 0]])
    moved = np.float64([[1, 0, 0], [1, 0, 0], [0, 0, 1], [0, 0, 1], [1, 0, 0]])
    with jax.enable_x64(True):
        product = lambda x: jf.reduce(reducers.prod, x, axis=1, **KERNEL)
        tangent = jax.jit(lambda x, moved: jax.jvp(product, (x,), (moved,))[1])(rows * 1j, moved + 0j)
    assert_relatively_close(tangent, -np.array([big, 1, 0, 1, 0]))


@pytest.mark.cpu_only
def test_higher_derivatives_of_a_product_at_zeros():
    big = huge("float32")
    xs = np.float32([big, 0, big, 3 / big, 0, 1 / big])
    slope = lambda f, n: lambda x: jax.jvp(f, (x,), (np.eye(6, dtype=np.float32)[n],))[1]
    gradient = jax.grad(lambda x: jf.reduce(reducers.prod, x, **KERNEL))
    assert jax.jit(slope(gradient, 1))(xs).tolist() == [0, 0, 0, 0, 3, 0]


@pytest.mark.parametrize(
    ("places", "length", "dtype"),
    [
        (1, 1000, "float32"),
        (999, 1000, "bfloat16"),
        (1001, 1000, "float32"),
        pytest.param(3, 8 * LONG, "float32", marks=pytest.mark.large),
        pytest.param(LONG, 99, "bfloat16", marks=pytest.mark.large),
    ],
)
def test_scattered_products(places, length, dtype):
    big = huge("float32")
    operand, updates = np.tile([0, 1 / big, big], (places, 1)), np.ones((length, 3))
    updates[:, 0], updates[-3:-1, 1], updates[-3:-1, 2] = 10, big, 1 / big
    result = jf.scatter(
        jnp.asarray(operand, dtype), np.full(length, places - 1), updates.astype(np.float32), "mul", **KERNEL
    )
    operand[-1] = 0, big, 1 / big
    assert_relatively_close(result, operand)


@pytest.mark.parametrize(("length", "dtype"), SIZES)
def test_moments(length, dtype):
    info, rows = np.finfo(dtype), normal(0, (8, length), dtype=np.float64)
    rows[1:3], rows[1, 0], rows[2, -1] = 1e-3, 200, 200  # The squares of these overflow.
    rows[3], rows[4:7] = rows[3] + 1000, 1
    scales = np.array([*[info.max**0.5 / 18] * 4, info.max, -0.9 * info.max, info.max**0.8, 100 * info.tiny**0.5])
    xs = (rows * scales[:, None]).astype(dtype)
    rows = xs / wide(scales[:, None])
    expected = rows.mean(1) * scales, (rows - rows[:, :1]).var(1) * scales * scales
    with jax.enable_x64(dtype == "float64"):
        assert_relatively_close(jf.reduce(reducers.moments, xs, axis=1, **KERNEL), expected, 1e-4)


def test_running_moments_and_a_gradient():
    xs = np.float32([[3e38, -3e38, *[0] * 997, 3e38], [2e20, *[0] * 999]])
    running = jf.accumulate(reducers.moments, xs, axis=1, **KERNEL)
    assert_relatively_close(
        [leaf[:, -1] for leaf in running], (wide(xs).mean(1), np.array([np.inf, wide(xs[1]).var()]))
    )
    xs = normal(1, (2, 1000)) * np.float32([[1e18], [1]])
    gradient = jax.jit(jax.grad(lambda x: jf.reduce(reducers.moments, x, axis=1, **KERNEL).variance.sum()))(xs)
    assert_relatively_close(gradient, (wide(xs) - wide(xs).mean(1, keepdims=True)) / 500, 1e-3)


def hard_recurrences(length, dtype="float32"):
    """Each row stays finite in order, but its `a` multiply out of range over a short stretch."""
    a, b, big = np.ones((4, length)), np.zeros((4, length)), huge(dtype)
    a[0, :-3], b[0, -3:] = 10, 1
    b[1, 0], a[1, -4:-2] = 1 / big, big
    b[2, 0], a[2, -4:-2] = big, 1 / big
    b[3, [0, -1]], a[3, 1], a[3, 2:-1] = 1, 0, -10
    return a.astype(dtype), b.astype(dtype)


@jax.jit
def in_order(a, b):
    return lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros(len(a), a.dtype), (a.T, b.T))[1].T


def test_affine_and_its_tangent():
    a, b = hard_recurrences(1000)
    last = lambda a, b: jf.reduce(reducers.affine, (a, b), axis=1, **KERNEL)
    run = jax.jit(lambda f, a, b: jax.jvp(f, (a, b), (a / 2**8, b)), static_argnums=0)
    assert_relatively_close(run(last, a, b), wide(run(lambda a, b: in_order(a, b)[:, -1], a, b)), 1e-3)


@pytest.mark.large
def test_the_state_of_a_complex_affine():
    a, b = (rows[:3] for rows in hard_recurrences(LONG, "complex128"))
    with jax.enable_x64(True):
        expected = wide(in_order(a, b))[:, -1]
        h, state = jf.reduce(reducers.affine, (a, b), axis=1, init=(0, 0), return_state=True, **KERNEL)
    assert type(state) is tuple
    assert_relatively_close((h, state), (expected, (np.zeros(3), expected)))


def test_affine_with_one_decay_for_a_wide_state():
    a, b = hard_recurrences(4000)
    prologue = lambda x: (x[0], x[1] * jax.nn.softmax(x[2]))
    h = jf.reduce(reducers.affine, (a[0], b[0], np.zeros((4000, 64), np.float32)), prologue=prologue, **KERNEL)
    assert_relatively_close(h, np.full(64, 3 / 64))


def test_the_backward_walk_of_affine():
    a, b = hard_recurrences(1000)
    mirrored = np.roll(a[:, ::-1], 1, 1)  # The backward walk then is the hard recurrence.
    running = lambda a, b: jf.accumulate(reducers.affine, (a, b), axis=1, **KERNEL)
    (gradient,) = jax.jit(lambda a, b: jax.vjp(lambda b: running(a, b), b)[1](b))(mirrored, b[:, ::-1])
    assert_relatively_close(gradient[:, ::-1], wide(in_order(a, b)))


@pytest.mark.large
def test_a_backward_walk_that_mixes_the_entries_of_its_state():
    def combine(a, b):
        moved = lambda vector: b[0] * jnp.where(b[1], vector[::-1], vector)
        return moved(a[0]), a[1] ^ b[1], moved(a[2]) + b[2]

    big, scales, swaps = huge("float32"), np.ones((LONG, 2), np.float32), np.ones(LONG, bool)
    scales[2:4] = big
    product = jf.Reducer(combine, (1, False, 0), finish=lambda state: state[2])
    gradient = jax.jit(jax.grad(lambda b, *steps: jf.reduce(product, (*steps, b), **KERNEL)[0] / big))
    run = lambda swaps: np.asarray(gradient(np.zeros_like(scales), scales, swaps))
    assert run(swaps)[[0, 1, 2, -1]].tolist() == [[0, big], [big, 0], [0, 1], [1 / big, 0]]
    scales[LONG // 2, 1] = np.inf  # Without swaps, it never reaches the other entry.
    assert run(~swaps)[[0, 2, -1], 0].tolist() == [big, 1, 1 / big]


@pytest.mark.cpu_only
def test_across_devices():
    (factors, products), (a, b), xs = hard_factors(400, "float32"), hard_recurrences(400), normal(2, (1, 400))

    def local(factors, a, b, xs):
        run = lambda reducer, xs: jf.reduce(reducer, xs, axis=1, axis_name="x", **KERNEL)
        return run(reducers.prod, factors), run(reducers.affine, (a, b)), run(reducers.moments, xs).variance

    mesh = jax.sharding.Mesh(jax.devices()[:4], ("x",))
    results = jax.jit(jax.shard_map(local, mesh=mesh, in_specs=P(None, "x"), out_specs=P()))(factors, a, b, xs * 1e19)
    assert_relatively_close(results, (products, wide(in_order(a, b))[:, -1], wide(xs).var(1) * 1e38))


@pytest.mark.cpu_only
def test_misuse_of_regroup():
    summary, _ = reducers.affine.regroup
    with pytest.raises(TypeError, match="regroup must be a pair"):
        dataclasses.replace(reducers.affine, regroup=summary)
    with pytest.raises(ValueError, match="regroup and share"):
        dataclasses.replace(reducers.affine, share=lambda part, total: part)
    with pytest.raises(ValueError, match="regroup that differs from combine"):
        jf.check_reducer(dataclasses.replace(reducers.affine, regroup=(summary, lambda a, b, gain: b)), normal(3, 5, 5))
