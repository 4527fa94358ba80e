"""Rows that are bound by arithmetic: attention, pairwise sums and cross-entropy."""

import functools

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks.case import ROUNDED, Case, installed, integers, normal, row, with_gradients, with_torch_gradients

KERNEL = dict(implementation="kernel")


def heads_first_attention(q, k, v, *, is_causal=False, bias=0.0):
    q = q.reshape(*q.shape[:2], k.shape[2], -1, q.shape[3]).transpose(0, 2, 3, 1, 4)
    scores = jnp.einsum("bkgtd,bksd->bkgts", q * q.shape[-1] ** -0.5, k.swapaxes(1, 2)) + bias
    scores = jnp.where(jnp.tri(*scores.shape[-2:], dtype=bool), scores, -jnp.inf) if is_causal else scores
    out = jnp.einsum("bkgts,bksd->btkgd", jax.nn.softmax(scores), v.swapaxes(1, 2))
    return out.reshape(*out.shape[:2], -1, out.shape[-1])


def torch_attention(q, k, v, *, is_causal):
    import torch

    q, k, v = (x.transpose(1, 2) for x in (q, k, v))
    attend = torch.nn.functional.scaled_dot_product_attention
    return attend(q, k, v, is_causal=is_causal, enable_gqa=q.shape[1] != k.shape[1]).transpose(1, 2)


def attention_case(
    batch, queries, keys, heads, kv_heads, size, *, is_causal=False, grad=False, dtype=jnp.float32, options=KERNEL
):
    arguments = [normal(batch, n, h, size, dtype=dtype) for n, h in [(queries, heads), *[(keys, kv_heads)] * 2]]
    wrap = functools.partial(with_gradients, count=3) if grad else lambda function: function

    def variant(function, **options):
        return wrap(functools.partial(function, is_causal=is_causal, **options))

    torch = functools.partial(torch_attention, is_causal=is_causal)
    return Case(
        (*arguments, *[normal(*arguments[0].shape, dtype=dtype)] * grad),
        variant(jf.nn.dot_product_attention, **options),
        [variant(jax.nn.dot_product_attention), variant(heads_first_attention)],
        torch=with_torch_gradients(torch, 3) if grad and installed("torch") else torch,
        on_gpu={"cudnn": variant(jax.nn.dot_product_attention, implementation="cudnn")}
        if dtype == jnp.bfloat16
        else {},
        flops=4 * batch * queries * keys * heads * size * (0.5 if is_causal else 1) * (3.5 if grad else 1),
        tolerance=2e-4 if dtype == jnp.float32 else ROUNDED,
    )


def self_attention(batch, tokens, heads, size, **options):
    return attention_case(batch, tokens, tokens, heads, heads, size, **options)


_SIZES = (1, 2048, 8, 64), (1, 1999, 7, 72)
_with_gradient = functools.partial(self_attention, is_causal=True, grad=True)
row(*_SIZES, name="attention", jax=3.5, torch=0.95)(self_attention)
row(*_SIZES, name="attention_causal", jax=6, torch=1.1)(functools.partial(self_attention, is_causal=True))
row(*_SIZES, name="attention_grad", jax=4, torch=1.25)(_with_gradient)
row((2, 1500, 5, 80), (2, 1493, 5, 83), name="attention_grad_other", torch=1.25)(_with_gradient)
for _name, _options in {"": {}, "_causal": dict(is_causal=True), "_grad": dict(is_causal=True, grad=True)}.items():
    _make = functools.partial(self_attention, dtype=jnp.bfloat16, **_options)
    row((1, 2048, 16, 128), (1, 1999, 14, 80), name=f"attention_bf16{_name}", gpu_only=True)(_make)


def merge_softmax(a, b):
    peak = jnp.maximum(a[0], b[0])
    first, second = jnp.exp(a[0] - peak), jnp.exp(b[0] - peak)
    return peak, a[1] * first + b[1] * second, a[2] * first + b[2] * second


TEXTBOOK = jf.Reducer(merge_softmax, (-jnp.inf, 0, 0), lambda e: (e[0], 1.0, e[1]), lambda s: s[2] / s[1])


def alibi_attention(q, k, v, slopes):
    """Causal, with arrays shaped [heads, tokens, size]."""
    positions = jnp.arange(q.shape[1])

    def one_query(q, i, k, v, slope):
        score = lambda e: (q @ e[0] * len(q) ** -0.5 - slope * (i - e[2]), e[1])
        return jf.reduce(TEXTBOOK, (k, v, positions), prologue=score, stop=i + 1, **KERNEL)

    one_head = jax.vmap(one_query, (0, 0, None, None, None))
    return jax.vmap(one_head, (0, None, 0, 0, 0))(q, positions, k, v, slopes)


@row((8, 2048, 64), (7, 1999, 72), jax=3)
def attention_user_reducer(heads, tokens, size):
    def plain(q, k, v, slopes):
        distance = jnp.arange(tokens)[:, None] - jnp.arange(tokens)
        scores = q @ k.mT * size**-0.5 - slopes[:, None, None] * distance
        return jax.nn.softmax(jnp.where(distance >= 0, scores, -jnp.inf)) @ v

    arguments = (*(normal(heads, tokens, size) for _ in range(3)), 2.0 ** -jnp.linspace(1, 8, heads))
    return Case(arguments, alibi_attention, [plain], flops=2 * heads * tokens**2 * size)


@row((8, 2048, 64), (7, 1999, 72), built_in=0.8)
def attention_user_grad(heads, tokens, size):
    """The reducer has no `share`."""
    case = attention_user_reducer(heads, tokens, size)

    def built_in(q, k, v, slopes):
        alibi = lambda score, batch, head, i, j: score - slopes[head] * (i - j)
        q, k, v = (x.swapaxes(0, 1) for x in (q, k, v))
        return jf.nn.dot_product_attention(q, k, v, is_causal=True, score_mod=alibi, **KERNEL).swapaxes(0, 1)

    ours, plain, built_in = (with_gradients(f, 3) for f in (case.ours, *case.plain, built_in))
    arguments = (*case.arguments, normal(heads, tokens, size))
    return Case(arguments, ours, [plain], {"built_in": built_in}, flops=3.5 * case.flops)


@row((8, 4096, 16, 4, 64), (7, 4001, 15, 5, 72), jax=2, torch=1)
def attention_decode(batch, keys, heads, kv_heads, size):
    case = attention_case(batch, 1, keys, heads, kv_heads, size)
    case.flops = 0
    return case


def squared_distances(x, y):
    """The spellings that XLA compiles differently."""
    by_coordinate = lambda: sum((x[:, None, d] - y[None, :, d]) ** 2 for d in range(x.shape[1]))
    return [lambda: ((x[:, None] - y[None]) ** 2).sum(-1), by_coordinate]


def spellings(finish):
    return [lambda x, y, *rest, n=n: finish(squared_distances(x, y)[n](), *rest) for n in range(2)]


def lazy_distances(x, y):
    from pykeops.torch import LazyTensor

    return ((LazyTensor(x[:, None]) - LazyTensor(y[None])) ** 2).sum(-1)


_PAIRS = (10_000, 10_000), (9973, 10_007)


@row(*_PAIRS, jax=7)
def kernel_sum(targets, sources):
    def ours(x, y, weights):
        def at(p):
            gaussian = lambda e: jnp.exp(-((p - e[0]) ** 2).sum()) * e[1]
            return jf.reduce(jf.reducers.sum, (y, weights), prologue=gaussian, **KERNEL)

        return jax.vmap(at)(x)

    return Case(
        (normal(targets, 3), normal(sources, 3), normal(sources)),
        ours,
        spellings(lambda distances, weights: (jnp.exp(-distances) * weights).sum(1)),
        keops=lambda x, y, weights: (-lazy_distances(x, y)).exp() @ weights,
        flops=32 * targets * sources,
    )


def soft_minimum(x, y, potential):
    def at(p):
        gain = lambda e: e[1] - ((p - e[0]) ** 2).sum()
        return jf.reduce(jf.reducers.logsumexp, (y, potential), prologue=gain, **KERNEL)

    return jax.vmap(at)(x)


@row(*_PAIRS, jax=8, gpu_scale=4)
def sinkhorn_grad(targets, sources):
    plain = spellings(lambda distances, potential: jax.nn.logsumexp(potential - distances, 1))
    return Case(
        (normal(targets, 3), normal(sources, 3), normal(sources), normal(targets)),
        with_gradients(soft_minimum, 3),
        [with_gradients(function, 3) for function in plain],
        flops=110 * targets * sources,
    )


@row(*_PAIRS, jax=10, gpu_scale=4)
def nearest_neighbours(targets, sources):
    def ours(x, y):
        closeness = lambda p: lambda q: -((p - q) ** 2).sum()
        return jax.vmap(lambda p: jf.reduce(jf.reducers.top_k(8), y, prologue=closeness(p), **KERNEL))(x)

    def looked_up(find):
        """Rounding may order near ties differently, so the distances to the chosen points are compared."""

        def distances(x, y):
            values, indices = find(x, y)
            return values, ((x[:, None] - y[indices]) ** 2).sum(-1)

        return distances

    plain = spellings(lambda distances: jax.lax.top_k(-distances, 8))
    return Case(
        (normal(targets, 3), normal(sources, 3)),
        looked_up(ours),
        list(map(looked_up, plain)),
        flops=8 * targets * sources,
    )


@row((2048, 32768, 256), (1999, 32003, 250), jax=1)
def cross_entropy_grad(tokens, classes, width, options=KERNEL):
    def plain(hidden, weight, labels):
        logits = hidden @ weight.T
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]

    return Case(
        (normal(tokens, width), normal(classes, width) * width**-0.5, integers(classes, tokens), normal(tokens)),
        with_gradients(functools.partial(jf.nn.linear_cross_entropy, **options), 2),
        [with_gradients(plain, 2)],
        flops=6 * tokens * classes * width,
    )


def contrastive(x, y):
    logits = x @ y.T
    return jax.nn.logsumexp(logits, 0).sum() + jax.nn.logsumexp(logits, 1).sum()


def in_one_fold(x, y, **options):
    """It walks the rows of the logits, keeps a logsumexp for each column, and sums those of the rows."""
    row_and_total = lambda p: (logits := y @ p, jax.nn.logsumexp(logits))
    (columns, _), (_, rows) = jf.reduce((jf.reducers.logsumexp, jf.reducers.sum), x, prologue=row_and_total, **options)
    return columns.sum() + rows


def in_two_folds(x, y, **options):
    over = lambda others: lambda p: jf.reduce(jf.reducers.logsumexp, others, prologue=lambda q: p @ q, **options)
    return jax.vmap(over(y))(x).sum() + jax.vmap(over(x))(y).sum()


def contrastive_grad(pairs, width, spelling=in_one_fold, options=KERNEL):
    ours, plain = (jax.value_and_grad(f, (0, 1)) for f in (functools.partial(spelling, **options), contrastive))
    return Case((normal(pairs, width), normal(pairs, width) * width**-0.5), ours, [plain], flops=6 * pairs**2 * width)


_CONTRASTED = (2048, 768), (1999, 765)
row(*_CONTRASTED, jax=0.7)(contrastive_grad)
row(*_CONTRASTED, name="contrastive_two_folds", jax=0.7)(functools.partial(contrastive_grad, spelling=in_two_folds))
