"""The rows of a GPU that are bound by its tensor cores, at the sizes that people run there."""

import dataclasses
import functools

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import linear_attention, pairwise
from benchmarks.case import ROUNDED, Case, integers, normal, with_gradients
from benchmarks.gpu import KERNEL, gpu_row

BF16 = jnp.bfloat16


def flex_attention(score_mod, is_causal, grad):
    """From PyTorch's tensors to a call of FlexAttention on them."""

    def prepare(*tensors):
        import torch
        from torch.nn.attention import flex_attention as flex

        q, k, v, *cotangent = (tensor.transpose(1, 2) for tensor in tensors)
        sees, inputs = lambda batch, head, i, j: j <= i, [x.requires_grad_(grad) for x in (q, k, v)]
        blocks = flex.create_block_mask(sees, None, None, q.shape[2], k.shape[2], q.device) if is_causal else None
        modified = score_mod and (lambda score, batch, head, i, j: score_mod(torch, score, batch, head, i, j))
        attend = torch.compile(flex.flex_attention)

        def call():
            result = attend(*inputs, score_mod=modified, block_mask=blocks, enable_gqa=True)
            gradients = torch.autograd.grad(result, inputs, cotangent) if grad else ()
            return [x.detach().transpose(1, 2) for x in (result, *gradients)]

        return call

    return prepare


def attention(batch, tokens, heads, kv_heads, size, *, is_causal=False, grad=False, dtype=BF16):
    case = pairwise.attention_case(
        batch, tokens, tokens, heads, kv_heads, size, is_causal=is_causal, grad=grad, dtype=dtype
    )
    plain, flex = list(map(by_sequence, case.plain)), flex_attention(None, is_causal, grad)
    return dataclasses.replace(case, plain=plain, flex=flex, tolerance=ROUNDED)


def by_sequence(plain):
    """One entry of the batch at a time, so that the scores fit in memory."""
    return lambda *arrays: jax.lax.map(lambda own: jax.tree.map(lambda x: x[0], plain(*(x[None] for x in own))), arrays)


def with_score_mod(*sizes, kind):
    """ALiBi, or Gemma's soft cap. Both are written for JAX's arrays and for PyTorch's."""
    heads = sizes[2]

    def modified(library, score, batch, head, i, j):
        if kind == "cap":
            return 30 * library.tanh(score / 30)
        return score + library.exp2((head + 1) * (-8 / heads)) * (j - i)

    def plain(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k, preferred_element_type=jnp.float32) * q.shape[-1] ** -0.5
        scores = modified(jnp, scores, *jnp.indices(scores.shape, sparse=True))
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores).astype(v.dtype), v)

    ours = functools.partial(jf.nn.dot_product_attention, score_mod=functools.partial(modified, jnp), **KERNEL)
    flex = flex_attention(modified, is_causal=False, grad=False)
    return dataclasses.replace(attention(*sizes), ours=ours, plain=[by_sequence(plain)], on_gpu={}, flex=flex)


def from_reducer(*sizes, grad=False):
    """Causal attention from a textbook reducer, which has no `share`."""

    def one_query(q, stop, k, v):
        score = lambda e: (
            jnp.dot(q, e[0], preferred_element_type=jnp.float32) * len(q) ** -0.5,
            e[1].astype(jnp.float32),
        )
        return jf.reduce(pairwise.TEXTBOOK, (k, v), prologue=score, stop=stop, epilogue=BF16, **KERNEL)

    def ours(q, k, v):
        one_head = lambda q, k, v: jax.vmap(one_query, (0, 0, None, None))(q, jnp.arange(len(q)) + 1, k, v)
        return jax.vmap(jax.vmap(one_head, 1, 1))(q, k, v)

    return dataclasses.replace(
        attention(*sizes, is_causal=True, grad=grad), ours=with_gradients(ours, 3) if grad else ours
    )


def paged_prefill(batch, tokens, heads, kv_heads, size, page_size=16):
    pages = -(-tokens // page_size)
    table = jnp.argsort(normal(batch * pages)).reshape(batch, pages)
    pools = [normal(table.size, page_size, kv_heads, size, dtype=BF16) for _ in range(2)]

    def ours(query, key_pages, value_pages, table):
        lengths, starts = jnp.full(batch, tokens), jnp.arange(batch + 1) * tokens
        return jf.nn.paged_attention(query, key_pages, value_pages, table, lengths, starts, **KERNEL)

    def unpaged(attend, query, key_pages, value_pages, table):
        whole = (pool[table].reshape(batch, -1, kv_heads, size)[:, :tokens] for pool in (key_pages, value_pages))
        return attend(query.reshape(batch, tokens, heads, size), *whole).reshape(query.shape)

    dense = attention(batch, tokens, heads, kv_heads, size, is_causal=True)
    arguments = normal(batch * tokens, heads, size, dtype=BF16), *pools, table
    plain, cudnn = (functools.partial(unpaged, each) for each in (dense.plain[0], dense.on_gpu["cudnn"]))
    return Case(arguments, ours, [plain], on_gpu={"cudnn": cudnn}, flops=dense.flops, tolerance=ROUNDED)


_FORWARD, _BACKWARD = dict(cudnn=0.8, flex=1), dict(cudnn=0.65, flex=0.9)
_SIZES = {size: ((4, 4096, 16, 16, size), (4, 4001, 15, 15, size)) for size in (64, 128)}
_GROUPED = (4, 4096, 32, 8, 128), (4, 4001, 28, 7, 128)
for _size, _sizes in _SIZES.items():
    for _suffix, _is_causal in ("", False), ("_causal", True):
        _make = functools.partial(attention, is_causal=_is_causal)
        gpu_row(f"attention_{_size}{_suffix}", *_sizes, _make, **_FORWARD)
        gpu_row(f"attention_{_size}{_suffix}_grad", *_sizes, functools.partial(_make, grad=True), **_BACKWARD)
for _kind in "alibi", "cap":
    gpu_row(f"attention_{_kind}", *_SIZES[128], functools.partial(with_score_mod, kind=_kind), **_FORWARD)
gpu_row("attention_reducer", *_SIZES[128], from_reducer, **_FORWARD)
gpu_row("attention_reducer_grad", *_SIZES[128], functools.partial(from_reducer, grad=True), **_BACKWARD)
gpu_row("attention_grouped_grad", *_GROUPED, functools.partial(attention, is_causal=True, grad=True), **_BACKWARD)
gpu_row("attention_paged", *_GROUPED, paged_prefill, **_FORWARD)
gpu_row("attention_float32", *_SIZES[64], functools.partial(attention, dtype=jnp.float32), jax=2)


def k_means(points, centres, width):
    """Each point's squared distance to its nearest centre, less its own squared length."""

    def ours(x, centres):
        gap = lambda p: lambda e: e[1] - 2 * jnp.dot(p, e[0])
        elements = centres, jnp.square(centres).sum(1)
        return jax.vmap(lambda p: jf.reduce(jf.reducers.min, elements, prologue=gap(p), **KERNEL))(x)

    plain = lambda x, centres: (jnp.square(centres).sum(1) - 2 * x @ centres.T).min(1)
    arguments = normal(points, width), normal(centres, width)
    return Case(arguments, ours, [plain], flops=2 * points * centres * width, tolerance=ROUNDED)


def cross_entropy(tokens, classes, width, *, grad=False):
    def plain(hidden, weight, labels):
        logits = jnp.dot(hidden, weight.T, preferred_element_type=jnp.float32)
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]

    weight = normal(classes, width, dtype=BF16) * width**-0.5
    arguments = normal(tokens, width, dtype=BF16), weight, integers(classes, tokens), *[normal(tokens)] * grad
    ours, plain = (
        with_gradients(f, 2) if grad else f for f in (functools.partial(jf.nn.linear_cross_entropy, **KERNEL), plain)
    )
    return Case(arguments, ours, [plain], flops=(2 + 4 * grad) * tokens * classes * width, tolerance=ROUNDED)


def gated(*sizes, delta):
    case = linear_attention.gated(*sizes, delta=delta)
    arguments = tuple(array.astype(BF16) if array.ndim == 4 else array for array in case.arguments)
    narrowed = lambda plain: lambda *arrays: plain(*arrays[:-1], arrays[-1].astype(jnp.float32))
    return dataclasses.replace(case, arguments=arguments, plain=list(map(narrowed, case.plain)), tolerance=ROUNDED)


gpu_row("k_means", (2**20, 4096, 128), (1_000_003, 4001, 120), k_means, jax=2)
_CLASSES = (8192, 65536, 2048), (8101, 65521, 2000)
gpu_row("cross_entropy", *_CLASSES, cross_entropy, jax=0.7)
gpu_row("cross_entropy_grad", *_CLASSES, functools.partial(cross_entropy, grad=True), jax=0.7)
_HEADS = (4, 4096, 32, 128), (4, 4001, 31, 128)
gpu_row("mamba_2_grad", *_HEADS, functools.partial(gated, delta=False), jax=2)
gpu_row("gated_delta_grad", *_HEADS, functools.partial(gated, delta=True), jax=2)
