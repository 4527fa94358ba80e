"""The families of the sweep. Each draws a case: its label, and a `Case` with the default implementation."""

import functools
import math

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks import lookups, pairwise, ranking, streaming
from benchmarks.case import ROUNDED, Case, integers, normal

FAMILIES = {}
DEFAULT = dict(options={})


def family(make):
    FAMILIES[make.__name__] = make
    return make


def _wide(x):
    """Plain JAX gets the float32 sums that jaxfold promises for 16-bit floats."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def either_way(draw, label, arguments, ours, *plain):
    """The functions themselves, or the gradients of their floats."""
    floats = [number for number, array in enumerate(arguments) if jnp.issubdtype(array.dtype, jnp.floating)]
    if draw.pick(False, True):
        gradient = lambda function: jax.grad(lambda *given: (_wide(function(*given)) ** 2).sum(), floats)
        label, ours, plain = f"{label}, gradient", gradient(ours), map(gradient, plain)
    dtype = arguments[floats[0]].dtype
    return f"{dtype} {label}", Case(arguments, ours, list(plain), tolerance=ROUNDED if dtype == jnp.bfloat16 else 2e-3)


def _row_family(name, ours, plain):
    def make(draw):
        shape, axis = draw.shape(draw.size(3e5, 1e7), (1, 1e7), (3, 1e7)), draw.pick(0, 1)
        x = normal(*(shape if axis else shape[::-1]), dtype=draw.dtype)
        case = Case([x], functools.partial(ours, axis=axis), [lambda x: plain(x, axis)])
        case.tolerance = ROUNDED if x.dtype == jnp.bfloat16 else 2e-3
        return f"{x.dtype} {x.shape} axis {axis}", case

    FAMILIES[name] = make


_row_family("sum", functools.partial(jf.reduce, jf.reducers.sum), lambda x, axis: _wide(x).sum(axis))
_row_family("max", functools.partial(jf.reduce, jf.reducers.max), jnp.max)
_row_family(
    "logsumexp", functools.partial(jf.reduce, jf.reducers.logsumexp), lambda x, n: jax.nn.logsumexp(_wide(x), n)
)
_row_family("softmax", jf.nn.softmax, jax.nn.softmax)
_row_family("cumsum", functools.partial(jf.accumulate, jf.reducers.sum), lambda x, axis: jnp.cumsum(_wide(x), axis))


@family
def segment_sum(draw):
    edges, width, is_sorted = draw.size(1e5, 1e6), draw.pick((), (draw.size(2, 32),)), draw.pick(False, True)
    ids = integers(count := draw.size(1, 1e6), edges)
    options = dict(num_segments=count, indices_are_sorted=is_sorted)
    return either_way(
        draw,
        f"{(edges, *width)} into {count}, {'sorted' if is_sorted else 'random'}",
        [normal(edges, *width, dtype=draw.dtype), jnp.sort(ids) if is_sorted else ids],
        functools.partial(jf.segment_reduce, jf.reducers.sum, **options),
        lambda x, ids: jax.ops.segment_sum(_wide(x), ids, **options),
    )


@family
def attention(draw):
    keys, heads, size, is_causal = draw.size(64, 2048), draw.size(1, 8), draw.size(16, 256), draw.pick(False, True)
    queries = keys if is_causal else draw.size(1, 1024)
    return either_way(
        draw,
        f"{queries} x {keys}, {heads} heads of {size}{', causal' * is_causal}",
        [normal(1, tokens, heads, size, dtype=draw.dtype) for tokens in (queries, keys, keys)],
        functools.partial(jf.nn.dot_product_attention, is_causal=is_causal),
        functools.partial(pairwise.heads_first_attention, is_causal=is_causal),
    )


@family
def recurrence(draw):
    batch, width, length = draw.shape(draw.size(1e5, 4e6), (1, 64), (1, 512), (16, 4e6))
    a, b = (normal(batch, length, width, dtype=draw.dtype) for _ in range(2))
    ours = lambda a, b: jf.accumulate(jf.reducers.affine, (a, b), axis=1)
    plain = lambda a, b: streaming.recur_by_scan(_wide(a), _wide(b))
    return either_way(draw, str(a.shape), [jax.nn.sigmoid(a), b], ours, plain)


def _scanned(draw, label, arguments, run):
    return either_way(draw, label, arguments, functools.partial(run, jf.scan), functools.partial(run, lax.scan))


@family
def rnn(draw):
    batch, width = draw.shape(draw.size(16, 2**16), (1, 512), (16, 1500))
    arguments = normal(width, width, dtype=draw.dtype) * 0.5 * width**-0.5, normal(50, batch, width, dtype=draw.dtype)
    run = lambda scan, w, xs: scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]
    return _scanned(draw, f"{batch} x {width}", arguments, run)


@family
def lstm(draw):
    def run(scan, w, xs):
        def step(state, x):
            keep, add, show, new = jnp.split(state[0] @ w + x, 4, -1)
            cell = jax.nn.sigmoid(keep) * state[1] + jax.nn.sigmoid(add) * jnp.tanh(new)
            return (hidden := jax.nn.sigmoid(show) * jnp.tanh(cell), cell), hidden

        return scan(step, (jnp.zeros((batch, width), xs.dtype),) * 2, xs)[1]

    batch, width = draw.size(1, 128), draw.size(16, 384)
    return _scanned(draw, f"{batch} x {width}", [normal(width, 4 * width) / width, normal(50, batch, 4 * width)], run)


@family
def stencil(draw):
    def run(scan, u):
        around = lambda u: sum(jnp.roll(u, shift, axis) for axis in range(u.ndim) for shift in (-1, 1))
        return scan(lambda u, _: (u / 2 + around(u) / (4 * u.ndim), None), u, length=30)[0]

    shape = draw.shape(draw.size(1e3, 2e6), *[(8, 2e6)] * draw.pick(1, 2, 3))
    return _scanned(draw, str(shape), [normal(*shape)], run)


@family
def product(draw):
    """A matrix product, written as a fold."""
    rows, columns, terms = draw.shape(draw.size(1e7, 2e9), *[(8, 4096)] * 3)
    row = lambda x, y: jf.reduce(jf.reducers.sum, (x, y), prologue=math.prod)
    arguments = normal(rows, terms), normal(terms, columns)
    return either_way(draw, f"{rows} x {terms} x {columns}", arguments, jax.vmap(row, (0, None)), jnp.matmul)


def _of_row(make, *sizes, **options):
    return " x ".join(map(str, sizes)), make(*sizes, **options)


@family
def gated_recurrence(draw):
    batch, width, length = draw.shape(draw.size(1e5, 4e6), (1, 64), (1, 512), (16, 1e5))
    label, case = _of_row(streaming.gated_recurrence_grad, batch, length, width, **DEFAULT)
    del case.plain[1:]  # A tree takes long to compile, and seldom wins.
    return label, case


@family
def cross_entropy(draw):
    sizes = draw.shape(draw.size(1e7, 4e9), (16, 4096), (100, 50_000), (16, 2048))
    return _of_row(pairwise.cross_entropy_grad, *sizes, **DEFAULT)


@family
def contrastive(draw):
    return _of_row(pairwise.contrastive_grad, draw.size(64, 2500), draw.size(16, 1024), **DEFAULT)


@family
def learned_bias(draw):
    sizes = draw.size(1, 2), draw.size(64, 1024), draw.size(1, 8), draw.size(16, 128), 4 * draw.size(4, 32)
    return _of_row(lookups.attention_learned_bias_grad, *sizes, **DEFAULT)


@family
def neighbour_forces(draw):
    return _of_row(lookups.neighbour_forces, *draw.shape(draw.size(5e4, 3e6), (100, 3e5), (4, 256)), **DEFAULT)


@family
def segment_softmax(draw):
    edges = draw.size(2e4, 1e6)
    return _of_row(lookups.segment_softmax, edges, draw.size(10, edges), *draw.pick((), [draw.size(2, 16)]), **DEFAULT)


@family
def top_k(draw):
    rows, length = draw.shape(draw.size(1e5, 4e6), (1, 10_000), (16, 1e6))
    return _of_row(ranking.top_k, rows, length, draw.size(1, min(length, 4096)))


@family
def top_dots(draw):
    queries, keys, width = draw.shape(draw.size(1e7, 2e9), (1, 4096), (256, 50_000), (4, 512))
    return _of_row(ranking.top_dots, queries, keys, width, draw.size(1, 256))


@family
def grouped_matmul(draw):
    sizes = draw.size(256, 8192), draw.size(2, 64), draw.size(16, 512), draw.size(16, 512)
    return _of_row(lookups.grouped_matmul_grad, *sizes, **DEFAULT)
