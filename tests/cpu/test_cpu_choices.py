"""Where the default leaves a call to XLA or stores its dots, on both sides of each limit."""

import functools
import math

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, assert_gradients_right, integers, normal, wide

import jaxfold as jf
from jaxfold._cpu import toolchain

pytestmark = pytest.mark.cpu_only


def types(*shapes):
    return [jax.ShapeDtypeStruct(shape, np.float32) for shape in shapes]


def product(x, y, term=math.prod, **options):
    return jax.vmap(lambda row: jf.reduce(jf.reducers.sum, (row, y), prologue=term, **options))(x)


def test_a_large_plain_product_is_left_to_xla():
    is_left = lambda function, rows: "plain matrix product" in str(jf.explain(function, *types((rows, 9), (9, 131))))
    assert is_left(product, 128) and not is_left(product, 127)
    assert not is_left(functools.partial(product, **KERNEL), 128)
    assert not is_left(functools.partial(product, term=lambda pair: jnp.tanh(math.prod(pair))), 128)
    x, y = normal(0, (129, 9), (9, 131))
    assert_gradients_right(product, jnp.matmul, x, y)
    assert " dot(" in jax.jit(product).lower(x, y).compile().as_text()


def test_a_stencil_on_a_large_state_is_left_to_xla():
    size = 2 * toolchain.host().l2_bytes // 4
    report = lambda step, size: str(jf.explain(lambda u: jf.scan(step, u, length=3)[0], *types((size,))))
    smooth, poke = lambda u, _: (u + jnp.roll(u, 1), None), lambda u, _: (u.at[u[0].astype(int)].set(u[1]), None)
    assert "plain XLA, because each step rewrites" in report(smooth, size + 1)
    assert "plain XLA" not in report(smooth, size) + report(poke, size + 1)


@pytest.mark.parametrize(
    ("tokens", "classes", "width", "implementation", "is_stored"),
    [
        (50, 70, 96, None, True),
        (50, 70, 95, None, False),
        (50, 70, 96, "kernel", False),
        (2048, 4096, 256, None, True),
        (2049, 4096, 256, None, False),  # Over 32 MB.
        (2048, 2048, 127, None, False),  # Over 8 times the factors.
    ],
)
def test_only_small_logits_of_wide_rows_are_stored(tokens, classes, width, implementation, is_stored):
    loss = lambda *arrays: jf.nn.linear_cross_entropy(*arrays, np.zeros(tokens, int), implementation=implementation)
    arguments = types((tokens, width), (classes, width))
    assert ("are stored" in str(jf.explain(jax.grad(lambda *arrays: loss(*arrays).sum()), *arguments))) == is_stored
    assert "are stored" not in str(jf.explain(loss, *arguments))


def test_stored_logits_keep_the_nan_of_an_ignored_token_out():
    labels = integers(1, -20, 71, 37)
    spoil = np.where(labels < 0, np.nan, 0).astype(np.float32)[:, None]

    def plain(hidden, weight):
        chosen = jax.nn.log_softmax(hidden @ weight.T)[np.arange(37), labels]
        return jnp.where(labels < 0, 0, -chosen)

    ours = lambda hidden, weight: jf.nn.linear_cross_entropy(hidden + spoil, weight, labels)
    assert_gradients_right(ours, plain, *normal(1, (37, 97), (71, 97)))


@pytest.mark.parametrize("implementation", [None, "kernel"])
def test_logsumexps_along_both_axes_in_one_fold(implementation):
    def ours(x, y):
        both, reducer = lambda p: (row := y @ p, jax.nn.logsumexp(row)), (jf.reducers.logsumexp, jf.reducers.sum)
        (columns, _), (_, rows) = jf.reduce(reducer, x, prologue=both, implementation=implementation)
        return columns, rows

    plain = lambda x, y: (jax.nn.logsumexp(x @ y.T, 0), jax.nn.logsumexp(x @ y.T, 1).sum())
    assert_gradients_right(ours, plain, *normal(2, (75, 99), (101, 99)))


@pytest.mark.parametrize("shape", [(3, 7), (3, 8), (5, 19), (2, 3, 67)])
def test_shifts_along_short_and_long_rows(shape):
    def step(roll, u, _):
        return u / 2 + roll(u, 1, -1) / 4 - roll(u, -2, -1) / 8 + roll(u, 1, 0), None

    u = normal(3, shape)
    expected = functools.reduce(lambda u, _: step(np.roll, u, None)[0], range(3), wide(u))
    assert_close(jf.scan(functools.partial(step, jnp.roll), u, length=3, **KERNEL)[0], expected)


@pytest.mark.parametrize("shift", [1, 3, 70, -1])
def test_a_long_row_that_rotates(shift):
    u, xs = normal(4, (323,), (5,))
    ours = lambda u, xs: jf.fold(lambda u, x: jnp.roll(u, shift) * x + u, u, xs, **KERNEL)
    assert ("shift_in_place: the same" in jf.explain(ours, u, xs).ir) == (shift not in (1, 3))
    assert_close(ours(u, xs), functools.reduce(lambda u, x: np.roll(u, shift) * x + u, wide(xs), wide(u)))


@pytest.mark.parametrize("running", [jax.lax.cumsum, jax.lax.cumlogsumexp, jax.lax.cumprod])
def test_fuse_leaves_a_running_product_to_xla(running):
    report = str(jf.explain(jf.fuse(lambda x: running(x + 1)), *types((300, 301))))
    assert ("jaxfold_fold" not in report) == ("so long a step" in report) == (running is jax.lax.cumprod)
