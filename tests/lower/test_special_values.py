"""Elementwise operations at signed zeros, infinities, NaN and the ends of the range."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from oracles import KERNEL

import jaxfold as jf


def in_kernel(functions, *arrays):
    each = lambda _, xs: ((), {name: function(*xs) for name, function in functions.items()})
    return jax.device_get(jax.jit(lambda *xs: jf.scan(each, (), xs, **KERNEL)[1])(*arrays))


def in_xla(functions, *arrays):
    return jax.device_get(jax.jit(jax.vmap(lambda *xs: {name: f(*xs) for name, f in functions.items()}))(*arrays))


def signed(*values):
    return np.array([*values, *(-value for value in values), np.nan])


def pairs(values):
    return [array.ravel() for array in np.meshgrid(values, values)]


def agree(got, expected, tolerance=0.0, floor=0.0):
    """For each element, whether its parts have the same NaNs, infinities and signs of zero, and are otherwise close."""
    if np.iscomplexobj(expected):
        return agree(got.real, expected.real, tolerance, floor) & agree(got.imag, expected.imag, tolerance, floor)
    with np.errstate(invalid="ignore", over="ignore"):
        got, expected = got.astype(float), expected.astype(float)
        is_close = np.isfinite(expected) & (abs(got - expected) <= tolerance * abs(expected) + floor)
    is_same = np.where(got == expected, np.signbit(got) == np.signbit(expected), is_close)
    return is_same | (np.isnan(got) & np.isnan(expected))


def assert_all(holds, name, *columns):
    assert holds.all(), (name, [column[~holds][:4] for column in columns])


@pytest.mark.parametrize("dtype", ["float32", pytest.param("float64", marks=pytest.mark.large)])
def test_reals(dtype):
    info, number = jnp.finfo(dtype), jnp.dtype(dtype).type
    largest, tiny = float(info.max), float(info.tiny)
    x, y = pairs(signed(0.0, 4 * tiny, 0.3, 0.5, 1, 2.5, 3, 100, 2 * largest**0.5, largest, np.inf).astype(number))
    functions = {"clamp": lambda x, y: lax.clamp(y, x, -y), "inverse cube": lambda x, y: x**-3}
    functions |= {name: getattr(lax, name) for name in ("min", "max", "div", "rem", "atan2", "pow")}
    for function in (lax.sign, lax.round, lax.rsqrt, lax.expm1, lax.log1p, lax.logistic, lax.tanh):
        functions[function.__name__] = lambda x, y, function=function: function(x)
    for function, c in itertools.product((lax.min, lax.max), np.array([0.0, -0.0, np.nan]).astype(number)):
        functions[f"{function.__name__}(x, {c})"] = lambda x, y, function=function, c=c: function(x, c)
    with jax.enable_x64(dtype == "float64"):
        got, expected = in_kernel(functions, x, y), in_xla(functions, x, y)
    for name in functions:
        holds = agree(got[name], expected[name], 64 * float(info.eps), tiny)
        assert_all(holds, name, x, y, got[name], expected[name])


def test_zeros_in_reductions_and_scatters():
    xs = np.zeros((2, 70), np.float32) * np.float32([[1], [-1]])
    xs[:, 33] *= -1
    lowest, highest = jf.reduce((jf.reducers.min, jf.reducers.max), xs, axis=1, **KERNEL)
    scattered = jf.scatter(xs[:, :1], np.zeros(70, int), xs, "max", axis=1, **KERNEL)
    inside = in_kernel({"min": jnp.min, "max": jnp.max, "cummax": lambda x: lax.cummax(x)[-1]}, xs)
    assert np.signbit([lowest, inside["min"]]).all()
    assert not np.signbit([highest, scattered[:, 0], inside["max"], inside["cummax"]]).any()


def test_float64_is_rounded_to_16_bits_once():
    ties = np.array([1 + 2.0**-11, 1 + 3 * 2.0**-11, 1 + 2.0**-8, 1 + 3 * 2.0**-8, 65520, 2.0**-25])
    x = signed(*np.outer(ties, [1 - 2.0**-40, 1, 1 + 2.0**-40]).ravel(), 0.0, 1e300, 1e-300, np.inf)
    functions = {dtype: lambda x, dtype=dtype: x.astype(dtype) for dtype in ("float16", "bfloat16")}
    with jax.enable_x64(True), np.errstate(over="ignore"):
        got, (mantissa, exponent) = in_kernel(functions, x), np.frexp(x)
        expected = x.astype(np.float16), np.ldexp(np.rint(mantissa * 256) / 256, exponent).astype(np.float32)
    for name, wanted in zip(functions, expected):
        assert_all(agree(got[name], wanted), name, x, got[name])


@pytest.mark.parametrize("dtype", ["float16", "float32", "float64"])
def test_reduce_precision(dtype):
    formats = [(5, 10), (8, 7), (8, 23), (11, 52), (4, 3), (5, 2), (8, 10), (2, 1)]
    functions = {f: functools.partial(lax.reduce_precision, exponent_bits=f[0], mantissa_bits=f[1]) for f in formats}
    ties = np.outer(1 + 2.0 ** -np.array([2, 3, 4, 8, 11, 24]), [1 - 2.0**-20, 1, 1 + 2.0**-20, 1.5]).ravel()
    x = signed(*ties, 0.0, 3e-5, 6.1e-5, 6.2e-5, 0.0156, 247, 248, 65504, np.finfo(dtype).max, np.inf).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        got, expected = in_kernel(functions, x), in_xla(functions, x)
    for name in functions:
        assert_all(agree(got[name], expected[name]), name, x, got[name], expected[name])


def plane(dtype, *values):
    return np.array([complex(a, b) for a, b in zip(*pairs(signed(*values)))], dtype)


def assert_complex_functions(functions, exact, *arrays):
    """Finite results are right, relative to their modulus. Special ones are those on which XLA and NumPy agree."""
    info = np.finfo(arrays[0].dtype)
    with jax.enable_x64(info.bits == 64), np.errstate(all="ignore"):
        got, xla = in_kernel(functions, *arrays), in_xla(functions, *arrays)
        parts = np.abs([part for array in arrays for part in (array.real, array.imag)])
        is_special = (~np.isfinite(parts) | (parts == 0) | ((parts > 0.1) & (parts < 10))).all(0)
        for name, function in exact.items():
            precise = function(*(array.astype(np.clongdouble) for array in arrays))
            rounded, tolerance = precise.astype(got[name].dtype), 32 * float(info.eps)
            is_finite = np.isfinite(parts).all(0) & np.isfinite(rounded)
            is_close = abs(got[name] - precise) <= tolerance * abs(precise) + 4 * info.tiny
            assert_all(is_close | ~is_finite, name, *arrays, got[name], rounded)
            # The sign of a zero beside a NaN is unspecified.
            is_settled = is_special & agree(xla[name], rounded, tolerance) & ~(np.isnan(rounded) & (rounded.imag == 0))
            assert_all(agree(got[name], rounded, tolerance) | ~is_settled, name, *arrays, got[name], rounded)


@pytest.mark.parametrize("dtype", ["complex64", pytest.param("complex128", marks=pytest.mark.large)])
def test_complex_numbers(dtype):
    largest, tiny = float(np.finfo(dtype).max), float(np.finfo(dtype).tiny)
    exact = {name: getattr(np, name) for name in ("abs", "sqrt", "exp", "log", "sin", "cos", "tanh", "square")}
    functions = {name: getattr(lax, name) for name in exact}
    for table, module in ((exact, np), (functions, jnp)):
        table |= {"cut": lambda z, module=module: module.sqrt(z + (0.5 + 0j)), "inverse": lambda z: z**-1}
    exact |= {
        "rsqrt": lambda z: np.sqrt(z).conj() / abs(z),
        "logistic": lambda z: np.where(z.real < 0, np.exp(z) / (1 + np.exp(z)), 1 / (1 + np.exp(-z))),
    }
    functions |= {"rsqrt": lax.rsqrt, "logistic": lax.logistic}
    ends = np.log(largest) + 0.3, 1.5 * np.log(largest), 2 * largest**0.5, 0.9 * largest, np.inf
    assert_complex_functions(functions, exact, plane(dtype, 0.0, tiny, tiny**0.5 / 4, 0.3, 1, 2, 20, *ends))
    quotients = pairs(plane(dtype, 0.0, tiny, 0.3, largest, np.inf))
    assert_complex_functions({"div": lax.div}, {"div": np.divide}, *quotients)
