"""The built-in reducers, and `check_reducer`."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, normal, wide

import jaxfold as jf
from jaxfold import reducers

ARITHMETIC = {name: getattr(reducers, name) for name in ("sum", "prod", "mean", "moments", "logsumexp")}
ORDER = {name: getattr(reducers, name) for name in ("min", "max", "argmin", "argmax", "count")}
ORDER["top_k"] = reducers.top_k(3)


def top_k(xs, k):
    """Along the last axis."""
    rank = lambda row: sorted(range(len(row)), key=lambda n: (0, 0) if row[n] != row[n] else (1, -row[n].item()))
    indices = np.apply_along_axis(rank, -1, xs)[..., :k]
    return np.take_along_axis(xs, indices, -1), indices


def expected_order(xs):
    results = {name: getattr(np, name)(xs, -1) for name in ("min", "max", "argmin", "argmax")}
    return results | {"count": np.full(xs.shape[:-1], xs.shape[-1]), "top_k": top_k(xs, 3)}


def expected_arithmetic(xs):
    results = {name: getattr(np, name)(xs, -1) for name in ("sum", "prod", "mean")}
    return results | {"moments": (xs.mean(-1), xs.var(-1)), "logsumexp": oracles.logsumexp(xs, -1)}


@pytest.mark.parametrize(
    ("dtype", "shape", "axis"),
    [("float32", (3, 257), 1), ("float32", (15, 33), 0), ("float16", (2, 64), 1), ("bfloat16", (31, 9), 0)],
)
def test_floats(dtype, shape, axis):
    xs = (1 + 0.1 * normal(0, shape)).astype(jnp.dtype(dtype))
    arithmetic, order = jf.reduce((ARITHMETIC, ORDER), xs, axis=axis, **KERNEL)
    rows = np.moveaxis(wide(xs), axis, -1)
    assert_close((arithmetic, order), (expected_arithmetic(rows), expected_order(rows)))
    assert {leaf.dtype.name for leaf in jax.tree.leaves(arithmetic)} == {"float32"}
    assert order["min"].dtype == order["top_k"].values.dtype == xs.dtype
    assert order["count"].dtype == order["argmax"].dtype == order["top_k"].indices.dtype == np.int32


def test_float64():
    with jax.enable_x64(True):
        xs = 1 + 0.1 * normal(1, (3, 65), dtype=np.float64)
        arithmetic, order = jf.reduce((ARITHMETIC, ORDER), xs, axis=1, **KERNEL)
        assert_close((arithmetic, order), (expected_arithmetic(xs), expected_order(xs)), 1e-13)
        assert order["argmax"].dtype == np.int64


@pytest.mark.parametrize("bits", [8, 16, 32, 64])
def test_integers_over_their_whole_range(bits):
    random = np.random.default_rng(bits)
    limits = [np.iinfo(f"{sign}int{bits}") for sign in ("", "u")]
    leaves = [random.integers(info.min, info.max, (2, 37), info.dtype, endpoint=True) for info in limits]
    for leaf, info in zip(leaves, limits):
        leaf[0] = info.min
    chosen = reducers.sum, reducers.prod, reducers.min, reducers.argmax, reducers.top_k(3)
    with jax.enable_x64(bits == 64):
        results = jf.reduce(chosen, leaves, axis=1, **KERNEL)
        for leaf, actual in zip(leaves, zip(*results)):
            expected = jnp.sum(leaf, 1), jnp.prod(leaf, 1), leaf.min(1), leaf.argmax(1), top_k(leaf, 3)
            assert_close(actual, expected)
            assert [array.dtype for array in actual[:3]] == [array.dtype for array in expected[:3]]


def test_booleans_and_complex_numbers():
    flags = oracles.coins(2, (9, 3), 0.8)
    actual = jf.reduce((reducers.sum, reducers.min, reducers.max, reducers.argmin, reducers.mean), flags, **KERNEL)
    assert_close(actual, (flags.sum(0), flags.all(0), flags.any(0), flags.argmin(0), flags.mean(0)))
    xs = np.exp(1j * normal(2, (33, 2)))
    actual = jf.reduce((reducers.sum, reducers.prod, reducers.mean), xs, **KERNEL)
    assert_close(actual, (xs.sum(0), xs.prod(0), xs.mean(0)))


@pytest.mark.parametrize("length", [0, 9])
def test_when_empty(length):
    xs = np.full(length, np.nan, np.float32)
    arithmetic, order = jf.reduce((ARITHMETIC, ORDER), xs, where=np.zeros(length, bool), **KERNEL)
    assert_close(arithmetic, {"sum": 0, "prod": 1, "mean": 0, "moments": (0, 0), "logsumexp": -np.inf})
    nothing = np.full(3, -np.inf), np.full(3, -1)
    assert_close(order, {"min": np.inf, "max": -np.inf, "argmin": -1, "argmax": -1, "count": 0, "top_k": nothing})


def test_nans_infinities_and_ties():
    xs = np.tile(np.float32([1, 3, 3, -2, -2]), (6, 7))
    xs[1, [9, 30]], xs[2, [4, 20]], xs[3], xs[4, 0], xs[5, [1, 33]] = (
        np.nan,
        np.inf,
        -np.inf,
        -np.inf,
        (np.inf, -np.inf),
    )
    sums = {name: ARITHMETIC[name] for name in ("sum", "mean", "logsumexp")}
    with np.errstate(invalid="ignore"):
        expected = {name: expected_arithmetic(wide(xs))[name] for name in sums}, expected_order(xs)
    assert_close(jf.reduce((sums, ORDER), xs, axis=1, **KERNEL), expected)


def test_top_k_of_too_few_elements():
    values, indices = jf.reduce(reducers.top_k(4), np.int8([-128, 5]), **KERNEL)
    assert (values.tolist(), indices.tolist()) == ([5, -128, -128, -128], [1, 0, -1, -1])


def test_moments_far_from_zero():
    xs = 1e4 + 0.1 * normal(3, (4099,))
    mean, variance = jf.reduce(reducers.moments, xs, **KERNEL)
    np.testing.assert_allclose([mean, variance], [wide(xs).mean(), wide(xs).var()], rtol=1e-4)


def test_softmax_mean_broadcasts_the_logit_against_leading_dimensions():
    logits, values = normal(4, (65, 7), (65, 1, 9))
    logits[::3], logits[:, 2] = -np.inf, -np.inf
    result = jf.reduce(reducers.softmax_mean, (logits, values), **KERNEL)
    assert_close(result.mean, oracles.softmax(logits, 0).T @ values[:, 0])
    assert_close(result.logsumexp, oracles.logsumexp(logits, 0))


def test_the_state_of_affine_is_broadcast_and_promoted():
    a, b = oracles.integers(5, -1, 2, (12, 1)), normal(5, (12, 4), dtype=np.float16)
    h, state = jf.reduce(reducers.affine, (a, b), init=(1, 2), return_state=True, **KERNEL)
    expected = oracles.fold(lambda h, x: x[0] * h + x[1], 2.0, (a, b))
    assert_close((h, state), (expected, (np.full(4, a.prod()), expected)))
    assert h.dtype == np.float32


def test_gradients():
    chosen = [reducers.mean, reducers.moments, reducers.logsumexp, reducers.min, reducers.top_k(3)]

    def ours(xs):
        *results, top = jf.reduce(chosen, xs, axis=1, **KERNEL)
        return jax.tree.leaves((results, top.values))

    def plain(xs):
        return [xs.mean(1), xs.mean(1), xs.var(1), jax.nn.logsumexp(xs, 1), xs.min(1), jax.lax.top_k(xs, 3)[0]]

    assert_gradients_close(ours, plain, normal(6, (3, 35)).round())


@pytest.mark.cpu_only
def test_the_built_in_reducers_obey_their_laws():
    xs = normal(7, (5, 2))
    xs[3] = xs[1]
    jf.check_reducer((ARITHMETIC, ORDER), xs)
    jf.check_reducer((reducers.affine, reducers.softmax_mean), (xs, normal(8, (5, 2))))


ADD = jf.Reducer(jnp.add, 0)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    ("reducer", "fault"),
    [
        (jf.Reducer(jnp.maximum, 0), "identity"),
        (jf.Reducer(lambda a, b: abs(a) + b, 0), "not associative"),
        (jf.Reducer(lambda a, b: b, 0, commutative=True), "commutative"),
        (dataclasses.replace(ADD, update=jnp.subtract), "update"),
        (dataclasses.replace(ADD, share=lambda part, total: 2 * part), "share that does not add up"),
        (jf.Reducer(jnp.multiply, 1, share=lambda part, total: total), "share with the wrong derivative"),
        (
            {
                "fine": ADD,
                "odd": dataclasses.replace(reducers.affine, identity=(0, 0), lift=lambda x: (x, x), finish=None),
            },
            r"\['odd'\]",
        ),
    ],
)
def test_check_reducer_gives_a_counterexample(reducer, fault):
    with pytest.raises(ValueError, match=f"{fault}.*with a = lift"):
        jf.check_reducer(reducer, np.float32([1.5, -4, 2, -0.5, 3]))


@pytest.mark.parametrize("k", [7, 8])
def test_nearest_neighbours_on_both_sides_of_the_size_that_narrows_the_tile(k):
    points, others = normal(0, (131, 3), (97, 3))
    nearest = lambda p: jf.reduce(reducers.top_k(k), others, prologue=lambda q: -((p - q) ** 2).sum(), **KERNEL)
    distances = ((wide(points)[:, None] - others) ** 2).sum(-1)
    assert_close(jax.vmap(nearest)(points), (-np.sort(distances)[:, :k], np.argsort(distances)[:, :k]))


def test_members_on_different_parts_of_an_element():
    logits, values = oracles.normal(0, (67, 5), (67, 5, 3))
    first = lambda element: element[0]
    members = reducers.softmax_mean, reducers.max.on(first), reducers.top_k(2).on(jnp.negative).on(first)

    def ours(logits, values):
        mean, peak, least = jf.reduce(members, (logits, values), **oracles.KERNEL)
        return mean.mean, peak, least.values

    def plain(logits, values):
        return (jax.nn.softmax(logits, 0)[..., None] * values).sum(0), logits.max(0), jax.lax.top_k(-logits.T, 2)[0]

    oracles.assert_gradients_close(ours, plain, logits, values)
    jf.check_reducer((reducers.argmax.on(first), reducers.prod.on(first), reducers.moments.on(first)), (logits, values))
    with pytest.raises(TypeError, match="fn must be a function"):
        reducers.sum.on(0)
