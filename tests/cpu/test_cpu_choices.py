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
    assert is_left(product, 64) and not is_left(product, 63)
    assert not is_left(functools.partial(product, **KERNEL), 128)
    assert not is_left(functools.partial(product, term=lambda pair: jnp.tanh(math.prod(pair))), 128)
    x, y = normal(0, (129, 9), (9, 131))
    assert_gradients_right(product, jnp.matmul, x, y)
    assert " dot(" in jax.jit(product).lower(x, y).compile().as_text()


@pytest.mark.parametrize(("batch", "caches"), [(15, 1.5), (16, 4)])
def test_a_recurrence_with_a_large_matrix_is_left_to_xla(batch, caches):
    layer = lambda weights, xs: jf.fold(lambda h, x: jnp.tanh(h @ weights + x), xs[0], xs)
    is_left = lambda width: "plain XLA" in str(jf.explain(layer, *types((width, width), (5, batch, width))))
    largest = math.isqrt(int(caches * toolchain.host().l2_bytes / 4))
    assert is_left(largest + 1) and not is_left(largest)


def test_a_stencil_on_a_large_state_is_left_to_xla():
    size = 2 * toolchain.host().l2_bytes // 4
    report = lambda step, size: str(jf.explain(lambda u: jf.scan(step, u, length=3)[0], *types((size,))))
    smooth, poke = lambda u, _: (u + jnp.roll(u, 1), None), lambda u, _: (u.at[u[0].astype(int)].set(u[1]), None)
    assert "plain XLA, because each step rewrites" in report(smooth, size + 1)
    assert "plain XLA" not in report(smooth, size) + report(poke, size + 1)


@pytest.mark.parametrize(
    ("tokens", "classes", "width", "implementation", "is_stored"),
    [
        (50, 70, 48, None, True),
        (50, 70, 47, None, False),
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


@jax.custom_vjp
def halving_gradient(x):
    return x


halving_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))


def test_custom_rules_hold_on_both_sides_of_stored_dots():
    logit = lambda p, q: halving_gradient(jnp.tanh(halving_gradient(p) @ q / 9))
    row = lambda p, y: jf.reduce(jf.reducers.logsumexp, y, prologue=functools.partial(logit, p))
    ours, arrays = jax.vmap(row, (0, None)), normal(5, (37, 97), (71, 97))
    assert_gradients_right(ours, lambda x, y: jax.nn.logsumexp(logit(x, y.T), 1), *arrays)
    assert "are stored" in str(jf.explain(jax.grad(lambda x, y: ours(x, y).sum()), *arrays))


def gated_layer(scan, weights, xs):
    def step(state, x):
        keep, new = jnp.split(halving_gradient(state[0] @ weights / 9) + x, 2, -1)
        cell = jax.nn.sigmoid(keep) * state[1] + jnp.tanh(new)
        return (jnp.tanh(cell), cell), jnp.tanh(cell)

    return scan(step, tuple(jnp.split(xs[0], 2, -1)), xs)[1]


@pytest.mark.parametrize(
    ("steps", "width", "implementation", "is_stored"),
    [(5, 48, None, True), (5, 47, None, False), (5, 96, "kernel", False), (2**15, 96, None, False)],
)
def test_only_small_wide_dots_of_a_recurrence_are_stored(steps, width, implementation, is_stored):
    scan = functools.partial(jf.scan, implementation=implementation)
    gradient = jax.grad(lambda *arrays: gated_layer(scan, *arrays).sum())
    assert ("are stored" in str(jf.explain(gradient, *types((width, 2 * width), (steps, 3, 2 * width))))) == is_stored


@pytest.mark.parametrize("reverse", [False, True])
def test_a_recurrence_that_recalls_its_dots(reverse):
    scans = (functools.partial(scan, reverse=reverse) for scan in (jf.scan, jax.lax.scan))
    assert_gradients_right(*(functools.partial(gated_layer, s) for s in scans), *normal(6, (97, 194), (7, 3, 194)))


def test_second_derivatives_and_skipped_steps_with_recalled_dots():
    keep, (weights, xs) = np.array([1, 0, 1, 1, 0], bool), normal(7, (97, 97), (5, 97))
    step = lambda weights, h, x: jnp.tanh(h @ weights / 9 + x)
    spoil = np.where(keep, 0, np.nan).astype(np.float32)[:, None]
    ours = lambda weights, xs: jf.fold(functools.partial(step, weights), xs[0], xs + spoil, where=keep)
    plain = lambda weights, xs: functools.reduce(functools.partial(step, weights), xs[keep], xs[0])
    gradient = lambda layer: jax.grad(lambda *arrays: (layer(*arrays) ** 2).sum())
    assert_gradients_right(gradient(ours), gradient(plain), weights, xs)


@pytest.mark.parametrize(("terms", "is_split"), [(1023, False), (2051, True)])
def test_the_long_sum_of_a_small_product_is_split(terms, is_split):
    x, y = normal(8, (37, terms), (terms, 131))
    assert ("split" in str(jf.explain(functools.partial(product, **KERNEL), x, y))) == is_split
    assert_close(product(x, y, **KERNEL), wide(x) @ wide(y), 2e-4)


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
