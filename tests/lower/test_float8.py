"""8-bit floats in kernels, against the casts of ml_dtypes, which are XLA's."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, normal

import jaxfold as jf

FORMATS = ["e3m4", "e4m3", "e4m3b11fnuz", "e4m3fn", "e4m3fnuz", "e5m2", "e5m2fnuz", "e8m0fnu"]
DTYPES = [jnp.dtype(f"float8_{name}") for name in FORMATS]
CODES = np.arange(256, dtype=np.uint8)
pytestmark = pytest.mark.filterwarnings("ignore:.* encountered in (cast|nextafter)")


def each_row(function, xs):
    return jax.jit(lambda xs: jf.scan(lambda _, x: ((), function(x)), (), xs, **KERNEL)[1])(xs)


def assert_same_numbers(actual, expected):
    """With the signs of zeros, but any NaN."""
    assert actual.dtype == expected.dtype
    actual, expected = np.asarray(actual).astype(float), expected.astype(float)
    np.testing.assert_array_equal(actual, expected)
    np.testing.assert_array_equal(np.signbit(actual[expected == 0]), np.signbit(expected[expected == 0]))


@pytest.mark.parametrize("wider", ["float32", "bfloat16", "float16"])
def test_every_code_is_widened(wider):
    narrow = [CODES.view(dtype) for dtype in DTYPES]
    wide = each_row(lambda xs: [x.astype(wider) for x in xs], narrow)
    for actual, x in zip(wide, narrow):
        assert_same_numbers(actual, x.astype(np.float32).astype(wider))


def around_the_ties(dtype, wider):
    values = np.abs(CODES.view(dtype).astype(float))
    values = np.unique(values[np.isfinite(values) & (values > 1e-38)])
    values = np.array([0, *values, values[-1] * 2 - values[-2]])
    ties = ((values[1:] + values[:-1]) / 2).astype(wider)
    spread = np.exp(np.random.default_rng(0).uniform(-16, 16, 200))
    sizes = [*values, *ties, *np.nextafter(ties, 0), *np.nextafter(ties, np.inf), *spread, 1e-30, 3e38, np.inf, np.nan]
    sizes = np.resize([size for size in sizes if not 0 < size < 1.2e-38], 1301).astype(wider)
    return np.concatenate([sizes, -sizes])


@pytest.mark.parametrize("wider", ["float32", "float64"])
def test_casts_round_to_even_and_never_saturate(wider):
    wide = [around_the_ties(dtype, wider) for dtype in DTYPES]
    with jax.enable_x64(wider == "float64"):
        narrow = each_row(lambda xs: [x.astype(dtype) for x, dtype in zip(xs, DTYPES)], wide)
    for actual, x, dtype in zip(narrow, wide, DTYPES):
        assert_same_numbers(actual, x.astype(dtype))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2fnuz])
def test_arithmetic_rounds_each_result(dtype):
    def operations(x, y):
        return [x + y, x * y, x / y, -x, abs(x), jnp.maximum(x, y), x < y, x == y, x.astype(jnp.float8_e5m2)]

    x, y = np.random.default_rng(0).integers(0, 256, (2, 999), np.uint8).view(dtype)
    with np.errstate(all="ignore"):
        exact = operations(x.astype(np.float32), y.astype(np.float32))
    for actual, expected in zip(each_row(lambda pair: operations(*pair), (x, y)), exact):
        np.testing.assert_array_equal(np.asarray(actual).astype(float), expected.astype(actual.dtype).astype(float))


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_a_cache_is_written_in_place_and_read_by_pages(dtype):
    cache = np.random.default_rng(0).integers(0, 256, (11, 5, 24), np.uint8).view(dtype)
    pages, slots = np.repeat([7, 2, -1, 7], 5), np.tile(np.arange(5), 4)
    new, query = np.asarray(normal(1, (20, 24))), normal(2, (24,))
    expected = cache.copy()
    expected[2], expected[7] = new[5:10].astype(dtype), new[15:].astype(dtype)

    write = jax.jit(lambda cache: jf.scatter(cache, (pages, slots), new, **KERNEL), donate_argnums=0)
    donated = jnp.array(cache)
    address, written = donated.unsafe_buffer_pointer(), write(donated)
    assert written.unsafe_buffer_pointer() == address
    np.testing.assert_array_equal(np.asarray(written).view(np.uint8), expected.view(np.uint8))

    def read(query):
        score = lambda page: jnp.sin(written[page].astype(np.float32) @ query).sum()
        return jf.reduce(jf.reducers.sum, jnp.array([2, 7, 2]), prologue=score, **KERNEL)

    rows = expected[[2, 7, 2]].astype(float).reshape(-1, 24)
    scores = rows @ np.asarray(query, float)
    assert_close(jax.jit(jax.value_and_grad(read))(query), (np.sin(scores).sum(), np.cos(scores) @ rows), 1e-4)
