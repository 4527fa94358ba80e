"""Operations that kernels compute by way of simpler ones, against plain JAX."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import linalg, sparse
from oracles import KERNEL, assert_close, assert_gradients_close, assert_same_bits, integers, normal, quick_jit

import jaxfold as jf

BATCH = (3, 2)  # Points and steps.


def mapped(function, scan=functools.partial(jf.scan, **KERNEL)):  # noqa: B008
    return jax.vmap(lambda *xs: scan(lambda state, x: (state, function(*x)), (), xs)[1])


def both(function, *arguments):
    return jax.jit(mapped(function))(*arguments), quick_jit(mapped(function, lax.scan))(*arguments)


def check_gradients(function, *arguments):
    assert_gradients_close(mapped(function), mapped(function, lax.scan), *arguments)


def draw(seed, *shape, dtype=np.float32):
    real, imag = normal(seed, (*BATCH, *shape), (*BATCH, *shape))
    return (real + 1j * imag if dtype == np.complex64 else real).astype(dtype)


def dominant(seed, *shape, dtype=np.float32):
    return draw(seed, *shape, dtype=dtype) / shape[-1] + 2 * np.eye(shape[-1], dtype=dtype)


def positive(seed, size, dtype=np.float32):
    factor = dominant(seed, size, size, dtype=dtype)
    return factor @ factor.conj().swapaxes(-1, -2)


@pytest.mark.parametrize(
    ("batch", "size", "count", "dtype", "flags"),
    [
        ((), 64, 19, np.float32, "left_side lower unit_diagonal"),
        ((2,), 7, 1, np.complex64, "left_side lower transpose_a conjugate_a"),
        ((), 5, 3, np.float32, "transpose_a"),
        ((2,), 4, 2, np.complex64, "lower conjugate_a"),
    ],
)
def test_a_triangular_solve_reads_only_its_triangle(batch, size, count, dtype, flags):
    options = dict.fromkeys(flags.split(), True)
    is_read = np.tri(size, k=-("unit_diagonal" in options), dtype=bool)
    a = np.where(is_read if "lower" in options else is_read.T, dominant(0, *batch, size, size, dtype=dtype), np.nan)
    b = draw(1, *batch, *((size, count) if "left_side" in options else (count, size)), dtype=dtype)
    b[0, 0, ..., -1, -1] = np.nan
    assert_close(*both(functools.partial(lax.linalg.triangular_solve, **options), a, b))


@pytest.mark.parametrize(("size", "dtype"), [(3, np.complex64), (16, np.float32)])
def test_factorisations_pivot_and_fail_as_lapack_does(size, dtype):
    def factorise(a, square):
        return lax.linalg.lu(a), lax.linalg.lu(a[:, 1:]), jnp.linalg.slogdet(a), jnp.linalg.cholesky(square)

    a, square = draw(2, size, size, dtype=dtype), positive(3, size, dtype)
    a[0, 0, :, 1] = a[1, 0] = 0
    square[0, 0, -1, -1], square[1, 0] = -1, 0
    assert_close(*both(factorise, a, square), 2e-4)


def test_inverses_and_solves_with_given_factors():
    def solve(a, factors, pivots):
        return jnp.linalg.inv(a), linalg.lu_solve((factors, pivots), factors[0], 1)

    pivots = integers(6, np.arange(3), 3, (*BATCH, 3))
    assert_close(*both(solve, dominant(4, 5, 5)[..., ::-1, :], dominant(5, 3, 3), pivots))


def test_gradients_of_a_filter_that_solves():
    def run(scan):
        def step(spread, x):
            spread = jnp.linalg.solve(jnp.flip(spread, 0) + x[0], x[1])
            return spread / 8, jnp.linalg.cholesky(spread @ spread.T + jnp.eye(2))

        return jax.vmap(lambda *xs: scan(step, jnp.zeros((2, 2)), xs))

    arguments = dominant(7, 2, 2)[..., ::-1, :], draw(8, 2, 2)
    assert_gradients_close(run(functools.partial(jf.scan, **KERNEL)), run(lax.scan), *arguments)


def special(seed, *shape, dtype=np.float32):
    values = np.float32([0, -0.0, np.nan, -np.nan, np.inf, -np.inf, 1, -1, 2.5, -3])
    return np.random.default_rng(seed).choice(values, (*BATCH, *shape)).astype(dtype)


def test_sorts_and_searches_order_ties_nans_and_zeros_as_xla_does(backend):
    def order(x, y, z):
        methods = [("left", "scan"), ("right", "scan"), ("right", "compare_all"), ("left", "sort")]
        places = [jnp.searchsorted(jnp.sort(y[0]), y[1], side, method=method) for side, method in methods]
        return (
            jnp.sort(x),
            jnp.argsort(x, descending=True),
            lax.top_k(x, 9),
            lax.sort((y > 0, z, y), 0, num_keys=2),
            places,
        )

    z = np.round(draw(11, 3, 6, dtype=np.complex64))
    for pair in zip(
        *map(jax.tree.leaves, both(order, special(9, 13 if backend == "sim" else 64), special(10, 3, 6), z)),
        strict=True,
    ):
        assert_same_bits(*pair)


def test_gradients_of_medians_and_of_a_long_table():
    knots = np.linspace(-3, 3, 1001, dtype=np.float32)

    def run(scan):
        return lambda x, heights: mapped(lambda x: jnp.interp(jnp.median(x), knots, heights), scan)(x)

    assert_gradients_close(run(functools.partial(jf.scan, **KERNEL)), run(lax.scan), draw(12, 5), np.sin(knots))


def test_gradients_of_a_convolution_of_a_long_signal():
    check_gradients(jnp.convolve, draw(13, 70), draw(14, 3))


@pytest.mark.parametrize(("features", "batches"), [(2, 1), (1, 2)])
def test_general_convolutions(features, batches):
    convolve = functools.partial(
        lax.conv_general_dilated,
        window_strides=(2, 1 + 4 * (batches > 1)),  # With batch groups there are fewer positions than taps.
        padding=((1, 0), (-1, 2)),
        lhs_dilation=(1, 2),
        rhs_dilation=(2, 1),
        dimension_numbers=("NHWC", "HWIO", "CNWH"),
        feature_group_count=features,
        batch_group_count=batches,
    )
    assert_close(*both(convolve, draw(15, 2, 5, 4, 5 * features), draw(16, 2, 3, 5, 4)))


def test_a_maximum_finds_its_convolution_again():
    signals, taps = normal(17, (19, 11, 23), (23,))
    score = lambda taps, signal: jnp.convolve(signal, taps, "valid")[0]
    ours = lambda x, taps: jf.reduce(jf.reducers.max, x, axis=1, prologue=jax.vmap(lambda s: score(taps, s)), **KERNEL)
    assert_gradients_close(ours, lambda x, taps: (x @ taps[::-1]).max(1), signals, taps)


def test_implicit_derivatives_in_both_modes():
    def newton(f, x):
        step = lambda state: (state[0] - f(state[0]) / jax.grad(f)(state[0]), state[1] + 1)
        return lax.while_loop(lambda state: (abs(f(state[0])) > 1e-6) & (state[1] < 30), step, (x, 0))[0]

    def solve(a, b):
        y = sparse.linalg.cg(a, b, tol=1e-6)[0].sum()
        return lax.custom_root(lambda x: x**3 + x - y, y, newton, lambda linear, y: y / linear(1.0))

    arguments, directions = (positive(18, 3), draw(19, 3)), (positive(20, 3), draw(21, 3))
    check_gradients(solve, *arguments)
    assert_close(*both(lambda a, b, *rest: jax.jvp(solve, (a, b), rest), *arguments, *directions), 1e-4)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("name", "limit", "unit", "function"),
    [
        ("triangular_solve", 64, "rows", lambda x: linalg.solve_triangular(jnp.outer(x, x), x)),
        ("lu", 16, "rows", lambda x: jnp.linalg.solve(jnp.outer(x, x), x)),
        ("cholesky", 16, "rows", lambda x: jnp.linalg.cholesky(jnp.outer(x, x))),
        ("sort", 64, "items", lambda x: jnp.argsort(x)),
        ("top_k", 64, "items", lambda x: lax.top_k(x, 2)),
        ("conv_general_dilated", 64, "taps", lambda x: jnp.convolve(x, x)),
    ],
)
def test_a_refusal_names_the_operation_the_line_the_size_and_the_limit(name, limit, unit, function):
    ((_, decision),) = jf.explain(mapped(function), draw(0, limit)).calls
    assert decision.made
    place = rf"test_decompositions.py:{function.__code__.co_firstlineno}\b"
    with pytest.raises(jf.UnsupportedError, match=rf"`{name}` at \S*{place}.* {limit + 1} {unit}.* limit is {limit}"):
        mapped(function)(draw(0, limit + 1))
