"""Each operation that a body may hold, in a kernel, against XLA or float64."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.scipy import special

import jaxfold as jf


def in_kernel(function, *arrays):
    return jax.jit(lambda *xs: jf.scan(lambda _, x: ((), function(*x)), (), xs, implementation="kernel")[1])(*arrays)


def pairs(values, dtype):
    return [jnp.asarray(np.array(column).astype(dtype)) for column in zip(*itertools.product(values, repeat=2))]


def assert_matches_xla(functions, *arrays, **tolerances):
    each = lambda *xs: {name: function(*xs) for name, function in functions.items()}
    got, expected = in_kernel(each, *arrays), jax.jit(jax.vmap(each))(*arrays)
    for name in functions:
        assert got[name].dtype == expected[name].dtype, name
        if tolerances and jnp.issubdtype(got[name].dtype, jnp.inexact):
            wide = jnp.promote_types(got[name].dtype, jnp.float32)
            np.testing.assert_allclose(got[name].astype(wide), expected[name].astype(wide), err_msg=name, **tolerances)
        else:
            np.testing.assert_array_equal(np.asarray(got[name]), np.asarray(expected[name]), err_msg=name)


def unary(module, names):
    return {name: lambda x, y, f=getattr(module, name): f(x) for name in names.split()}  # noqa: B008


def binary(module, names):
    return {name: getattr(module, name) for name in names.split()}


def casts(*dtypes):
    return {f"to {dtype}": lambda x, y, dtype=dtype: x.astype(dtype) for dtype in dtypes}


@pytest.mark.parametrize("dtype", ["int8", "uint16", "int32", "uint32", "int64"])
def test_integers_at_their_limits(dtype):
    info = np.iinfo(dtype)
    values = np.array(
        [0, 1, 2, 7, info.bits - 1, info.bits, info.max, info.min, max(info.min, -1), info.max - 3], dtype
    )
    functions = binary(lax, "add sub mul div rem min max lt ge eq bitwise_and bitwise_or bitwise_xor shift_left")
    functions |= binary(lax, "shift_right_logical shift_right_arithmetic") | binary(jnp, "floor_divide mod")
    functions |= unary(lax, "neg sign bitwise_not clz population_count") | unary(jnp, "abs square")
    with jax.enable_x64(dtype == "int64"):
        assert_matches_xla(functions | casts("bool", "uint8", "int16", "int32", "float32"), *pairs(values, dtype))


SPECIAL = [0.0, 0.5, -0.5, 1.0, -1.0, 1.5, 2.5, -2.5, 3.0, 0.3, -7.3, 100.0, 3e4, np.inf, -np.inf, np.nan]


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32", "float64"])
def test_floats_at_special_values(dtype):
    functions = binary(lax, "add sub mul div rem min max lt le eq ne atan2 pow") | binary(jnp, "logaddexp copysign")
    functions |= unary(lax, "neg abs sign floor ceil round is_finite sqrt rsqrt cbrt exp expm1 log log1p logistic")
    functions |= unary(lax, "tanh sin cos tan atan asinh erf erfc")
    functions |= unary(jnp, "rint isnan") | unary(jax.nn, "softplus")
    functions |= casts("bool", "int8", "int32", "uint32", "bfloat16", "float16", "float32")
    with jax.enable_x64(dtype == "float64"):
        epsilon = float(jnp.finfo(dtype).eps)
        tolerances = dict(rtol=epsilon * (2 if epsilon > 1e-4 else 64), atol=float(jnp.finfo(dtype).tiny))
        assert_matches_xla(functions, *pairs(SPECIAL, jnp.dtype(dtype)), **tolerances)


def test_complex_numbers():
    x, y = np.random.default_rng(0).normal(size=(2, 37, 2)).astype(np.float32).view(np.complex64)[..., 0]
    functions = binary(lax, "add sub mul div eq") | unary(jnp, "abs real imag conj exp log sqrt sin cos tanh square")
    assert_matches_xla(functions, x, y, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_vector_maths_is_within_a_few_units_in_the_last_place(dtype):
    info, spread = np.finfo(dtype), np.random.default_rng(0).uniform(-1, 1, 3001)
    small = np.sign(spread) * 10 ** (-12 * np.abs(spread) + 1.3)
    near_zeros, far = np.round(spread**3 * 90_000) * np.pi / 2, np.sign(spread) * 1e15 ** np.abs(spread)
    cases = {
        "exp": (spread * -np.log(info.tiny) * 0.99, np.exp),
        "expm1": (np.concatenate([small, spread / 2, spread * 80]), np.expm1),
        "log": (np.where(np.arange(3001) % 2, info.max.astype(float) ** (0.98 * spread), 1 + small / 25), np.log),
        "log1p": (small / 20.1, np.log1p),
        "tanh": (np.concatenate([small, spread / 4]), np.tanh),
        "sin": (np.concatenate([small, near_zeros, far]), np.sin),
        "cos": (np.concatenate([small, near_zeros, far]), np.cos),
        "tan": (np.concatenate([small, near_zeros, far]), np.tan),
        "atan": (np.concatenate([small, far]), np.arctan),
        "erf": (spread * 4, np.vectorize(math.erf)),
        "erfc": (spread * 6 + 3, np.vectorize(math.erfc)),
    }
    with jax.enable_x64(dtype == "float64"):
        inputs = [np.resize(x, 3 * 3001).astype(dtype) for x, _ in cases.values()]
        results = in_kernel(lambda *xs: [getattr(lax, name)(x) for name, x in zip(cases, xs)], *inputs)
    for (name, (_, exact)), x, result in zip(cases.items(), inputs, results):
        np.testing.assert_allclose(result, exact(x.astype(np.float64)), rtol=6 * info.eps, err_msg=name)


@pytest.mark.parametrize("dtype", ["float32", "float64"])
def test_powers_and_angles_are_within_a_few_units_in_the_last_place(dtype):
    random, info = np.random.default_rng(0), np.finfo(dtype)
    x, y = (random.normal(size=(2, 3001)) * 10 ** random.uniform(-2, 0.3, (2, 3001))).astype(dtype)
    scale = (float(info.max) ** random.uniform(-0.8, 0.97, 3001)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        power, angle = in_kernel(lambda x, y, s: (jnp.abs(x) ** y, jnp.arctan2(y * s, x * s)), x, y, scale)
    np.testing.assert_allclose(power, np.abs(x).astype(float) ** y.astype(float), rtol=6 * info.eps)
    np.testing.assert_allclose(angle, np.arctan2(y * scale, x * scale, dtype=float), rtol=6 * info.eps)


def test_special_functions():
    x = np.random.default_rng(0).uniform(-0.999, 0.999, 101).astype(np.float32)
    functions = {"erfinv": special.erfinv, "digamma": lambda x: special.digamma(x + 2.5), "exp2": jnp.exp2}
    assert_matches_xla(functions | {"gammaln": lambda x: special.gammaln(4 * x + 7)}, x, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("rows, columns", [(3, 4), (9, 21)])
def test_shapes_and_indexing(rows, columns):
    random = np.random.default_rng(0)
    table = jnp.asarray(random.normal(size=(11, columns)), jnp.float32)
    functions = {
        "reshape": lambda x, i: x.T.reshape(rows, columns)[::-1, 1::2],
        "concatenate": lambda x, i: jnp.concatenate([x, 2 * x[:, :1], jnp.arange(rows)[:, None]], 1),
        "stack": lambda x, i: jnp.stack(jnp.split(x, 3)[::-1], -1),
        "pad": lambda x, i: lax.pad(x, -1.0, [(1, -1, 0), (-1, 2, 1)]),
        "roll": lambda x, i: jnp.roll(jnp.tile(x[0], 2), i[0]),
        "gather": lambda x, i: table[i] + jnp.take(table, i, axis=0, mode="fill", fill_value=5.0),
        "along": lambda x, i: jnp.take_along_axis(x, i[:rows, None] % columns, 1),
        "dynamic_slice": lambda x, i: lax.dynamic_slice(x, i[:2], (2, 3)),
        "update": lambda x, i: lax.dynamic_update_slice(x, table[:2, :2], i[:2]).at[i[2]].set(7.0),
        "indexed add": lambda x, i: x.at[i].add(1.0).at[:, i[0]].max(0.5),
        "reductions": lambda x, i: x.sum(0) + x.max() + x.min(1)[0] + (x[0] > 0).any() + jnp.prod(x[:, 0]),
        "arguments": lambda x, i: jnp.concatenate([x.argmax(0), jnp.round(x).argmin(1)]),
        "running": lambda x, i: jnp.cumsum(x, 1) + lax.cummax(x, 0, reverse=True),
        "dots": lambda x, i: jnp.einsum("ab,cb,cd->ad", x, table, table, precision="highest"),
        "switch": lambda x, i: lax.switch(i[0] % 3, [jnp.sin, lambda x: x * (x**2).sum(), jnp.negative], x),
        "while": lambda x, i: lax.fori_loop(0, i[1], lambda n, total: 0.5 * total + n, x[0]),
    }
    x, i = random.normal(size=(13, rows, columns)).astype(np.float32), random.integers(-3, 14, (13, 9), np.int32)
    assert_matches_xla(functions, x, i, rtol=2e-5, atol=1e-4)


@pytest.mark.parametrize("count", [1, 37])
def test_long_pieces_meet_at_their_seams(count):
    def add_joined(total, x):
        return total * 0.5 + jnp.concatenate([x[:45] * x[1:46], x[7:8], jnp.tanh(x[::-1]), x[3:22]]), ()

    functions = {
        "pad": lambda x: jnp.pad(x, (19, 33), constant_values=2.0) + jnp.pad(x[5:], (56, 1)),
        "rows": lambda x: jnp.concatenate([x[:21, None] * x[:3], x[21:, None] + x[:3]]),
        "nearly whole": lambda x: jnp.concatenate([x[:61], x[:1] * 3]),
        "running": lambda x: lax.scan(add_joined, jnp.ones(132), jnp.stack([x, 1 - x, x * x]))[0],
    }
    x = np.random.default_rng(0).normal(size=(count, 67)).astype(np.float32)
    assert_matches_xla(functions, x, rtol=2e-5, atol=1e-6)


@pytest.mark.parametrize("dtype", ["float32", "float64", "int8"])
@pytest.mark.parametrize("row", [2, 3, 5, 8, 19])
def test_short_rows_of_a_long_matrix(row, dtype):
    x = np.random.default_rng(0).integers(-5, 5, (1003, row)).astype(dtype)
    with jax.enable_x64(dtype == "float64"):
        running = jax.vmap(lambda x: jf.scan(lambda a, b: (a + b,) * 2, x[-1], x, implementation="kernel")[1])(x)
    np.testing.assert_array_equal(running, x.cumsum(1) + x[:, -1:])
