"""The memory-bound and all-pairs rows of a GPU, at the sizes that people run there."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import sparse

import jaxfold as jf
from benchmarks import pairwise, streaming
from benchmarks.case import ROUNDED, Case, integers, normal, row, with_gradients, zipf

KERNEL = dict(implementation="kernel")
R = jf.reducers


def gpu_row(name, sizes, odd_sizes, make, **targets):
    row(sizes, odd_sizes, name=f"gpu_{name}", gpu_scale=1, gpu_only=True, **targets)(make)


def differentiated(make, count):
    """The row that also gives the gradients of its first `count` arguments. The backward pass reads them again."""

    def with_cotangent(*sizes):
        case = make(*sizes)
        result = jax.eval_shape(case.ours, *case.arguments)
        ours, *plain = (with_gradients(function, count) for function in (case.ours, *case.plain))
        arguments = *case.arguments, normal(*result.shape, dtype=result.dtype)
        again = sum(array.nbytes for array in case.arguments)
        return Case(arguments, ours, plain, again=again, flops=3 * case.flops, tolerance=case.tolerance)

    return with_cotangent


def softmax(*shape, dtype=jnp.float32):
    ours, tolerance = functools.partial(jf.nn.softmax, **KERNEL), 2e-4 if dtype == jnp.float32 else ROUNDED
    return Case((normal(*shape, dtype=dtype),), ours, [jax.nn.softmax], tolerance=tolerance)


def rms_norm(rows, width, dtype=jnp.float32):
    square = lambda x: jnp.square(x.astype(jnp.float32))
    scaled = lambda x, gain, mean: (x * lax.rsqrt(mean + 1e-6) * gain).astype(dtype)

    def ours(x, gain):
        one = lambda x: jf.reduce(R.mean, x, prologue=square, epilogue=functools.partial(scaled, x, gain), **KERNEL)
        return jax.vmap(one)(x)

    plain = lambda x, gain: scaled(x, gain, square(x).mean(1, keepdims=True))
    arguments = normal(rows, width, dtype=dtype), normal(width, dtype=dtype)
    return Case(arguments, ours, [plain], tolerance=2e-4 if dtype == jnp.float32 else ROUNDED)


_ROWS = (32768, 4096), (32003, 4099)
for _make, _count in (softmax, 1), (rms_norm, 2):
    for _suffix, _dtype in ("", jnp.float32), ("_bf16", jnp.bfloat16):
        _typed = functools.partial(_make, dtype=_dtype)
        gpu_row(f"{_make.__name__}{_suffix}", *_ROWS, _typed, copy=0.9)
        gpu_row(f"{_make.__name__}{_suffix}_grad", *_ROWS, differentiated(_typed, _count), copy=0.85)
    for _suffix, _sizes in ("short", ((2**20, 128), (1_000_003, 131))), ("long", ((1024, 131072), (1021, 131071))):
        gpu_row(f"{_make.__name__}_{_suffix}", *_sizes, _make, copy=0.9)
        gpu_row(f"{_make.__name__}_{_suffix}_grad", *_sizes, differentiated(_make, _count), copy=0.85)


def total_sum(*shape):
    ours = lambda x: jf.reduce(R.sum, x, axis=None, epilogue=jnp.sqrt, **KERNEL)
    return Case((abs(normal(*shape)),), ours, [lambda x: jnp.sqrt(x.sum())])


def ordered_logsumexp(*shape):
    """A reducer that is not commutative, and has no `share`: it also keeps the last element."""

    def merge(a, b):
        peak = jnp.maximum(a[0], b[0])
        return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak), b[2]

    finish = lambda state: state[2] - state[0] - jnp.log(state[1])
    reducer = jf.Reducer(merge, (-jnp.inf, 0, 0), lambda x: (x, jnp.ones_like(x), x), finish)
    ours = functools.partial(jf.reduce, reducer, axis=1, **KERNEL)
    return Case((normal(*shape),), ours, [lambda x: x[:, -1] - jax.nn.logsumexp(x, 1)])


gpu_row("row_sum", *_ROWS, functools.partial(streaming.sum_then_gelu, axis=1), copy=0.9)
gpu_row("column_sum", *_ROWS, functools.partial(streaming.sum_then_gelu, axis=0), copy=0.9)
gpu_row("total_sum", *_ROWS, total_sum, copy=0.9)
gpu_row("user_logsumexp", *_ROWS, streaming.user_logsumexp, copy=0.9)
gpu_row("ordered_logsumexp", *_ROWS, ordered_logsumexp, copy=0.9)


def affine_rows(*shape):
    ours = lambda a, b: jf.accumulate(R.affine, (a, b), axis=2, **KERNEL)
    plain = lambda a, b: lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), axis=2)[1]
    return Case((jax.nn.sigmoid(normal(*shape)), normal(*shape)), ours, [plain])


def long_scan(length):
    return Case((normal(length),), functools.partial(jf.accumulate, R.sum, **KERNEL), [jnp.cumsum])


def recurrence(*shape):
    return dataclasses.replace(streaming.recurrence(*shape), unchecked={})


gpu_row("cumsum", *_ROWS, streaming.cumsum, copy=0.85)
gpu_row("affine_rows", (8, 2048, 4096), (7, 2039, 4099), affine_rows, copy=0.85)
gpu_row("long_scan", (2**27,), (2**27 - 39,), long_scan, copy=0.65)
gpu_row("recurrence", (8, 4096, 2048), (7, 4093, 2053), recurrence, copy=0.8)
gpu_row("recurrence_grad", (8, 4096, 2048), (7, 4093, 2053), differentiated(recurrence, 2), copy=0.8)


def selective_scan(batch, length, channels, size):
    """Mamba's. Plain JAX cannot store all the states at these sizes, so it takes the steps in order."""
    discretise = lambda a, x, delta, b: (jnp.exp(delta[:, None] * a), (delta * x)[:, None] * b)

    def ours(x, delta, b, c, a):
        prologue, output = lambda step: discretise(a, *step[:3]), lambda state, step: state @ step[3]
        return jf.accumulate(R.affine, (x, delta, b, c), prologue=prologue, output=output, **KERNEL)

    def plain(x, delta, b, c, a):
        def step(state, inputs):
            decay, push = discretise(a, *inputs[:3])
            return decay * state + push, ((decay * state + push) * inputs[3]).sum(1)

        return lax.scan(jax.checkpoint(step), jnp.zeros_like(a), (x, delta, b, c), unroll=8)[1]

    x, delta, b, c = (normal(batch, length, width) for width in (channels, channels, size, size))
    arguments = x, 0.1 * jnp.exp(delta / 2), b, c, -jnp.exp(normal(channels, size))
    ours, plain = (jax.vmap(function, (0, 0, 0, 0, None)) for function in (ours, plain))
    return Case(arguments, ours, [plain])


def gru(steps, batch, width):
    def run(scan, inputs, weights):
        def step(h, x):
            (reset, keep, new), (by_reset, by_keep, by_new) = jnp.split(x, 3, 1), jnp.split(h @ weights, 3, 1)
            keep = jax.nn.sigmoid(keep + by_keep)
            h = keep * h + (1 - keep) * jnp.tanh(new + jax.nn.sigmoid(reset + by_reset) * by_new)
            return h, h

        return scan(step, jnp.zeros((batch, width)), inputs)[1]

    # The default implementation, since the model may choose XLA here.
    arguments = normal(steps, batch, 3 * width), normal(width, 3 * width) * width**-0.5
    return Case(arguments, functools.partial(run, jf.scan), [functools.partial(run, lax.scan)], tolerance=ROUNDED)


_MAMBA = (8, 2048, 1536, 16), (7, 2039, 1531, 16)
gpu_row("selective_scan", *_MAMBA, selective_scan, jax=5)
gpu_row("selective_scan_grad", *_MAMBA, differentiated(selective_scan, 5), jax=5)
gpu_row("gru", (512, 64, 256), (509, 61, 250), gru, jax=1)
gpu_row("gru_grad", (512, 64, 256), (509, 61, 250), differentiated(gru, 2), jax=1)


def against_ordered_xla(case):
    """By default XLA scatters with atomics, and so in no fixed order."""
    options = {"xla_gpu_deterministic_ops": True}
    return dataclasses.replace(case, on_gpu={"ordered": jax.jit(case.plain[0], compiler_options=options)})


def scatter_rows(*sizes):
    return against_ordered_xla(streaming.scatter_add(*sizes))


def segment_sum(count, places, *width, draw=integers):
    ours = lambda values, ids: jf.segment_reduce(R.sum, values, ids, places, **KERNEL)
    plain = lambda values, ids: jax.ops.segment_sum(values, ids, places)
    return against_ordered_xla(Case((normal(count, *width), draw(places, count)), ours, [plain]))


def message_passing(edges, nodes, width):
    def by_cusparse(features, weights, senders, receivers):
        offsets = jnp.searchsorted(receivers, jnp.arange(nodes + 1))
        return sparse.csr_matmat(sparse.CSR((weights, senders, offsets), shape=(nodes, nodes)), features)

    return dataclasses.replace(streaming.message_passing(edges, nodes, width), on_gpu={"cusparse": by_cusparse})


gpu_row("scatter_rows", (2**22, 400_000, 64), (4_000_037, 400_009, 61), scatter_rows, jax=0.6, ordered=3)
gpu_row(
    "scatter_zipf",
    (65536, 32000, 2048),
    (65521, 32003, 2053),
    functools.partial(segment_sum, draw=zipf),
    jax=0.6,
    ordered=3,
)
gpu_row("scatter_few", (2**25, 256), (2**25 - 39, 251), segment_sum, jax=0.6, ordered=3)
gpu_row("scatter_many", (2**25, 2**20), (2**25 - 39, 1_000_003), segment_sum, jax=0.6, ordered=3)

_GRAPH = (2**23, 2**18, 64), (8_000_009, 250_007, 61)
gpu_row("message_passing", *_GRAPH, message_passing, jax=2, cusparse=1)
gpu_row("message_passing_grad", *_GRAPH, differentiated(streaming.message_passing, 2), jax=2)


def in_slabs(of_distances):
    """Plain JAX for a few thousand targets at a time, since all the pairs would not fit."""

    def plain(x, y, *rest):
        one = jax.checkpoint(lambda p: of_distances(((p - y) ** 2).sum(-1), *rest))
        return lax.map(one, x, batch_size=min(len(x), 4096))

    return plain


def sinkhorn(targets, sources):
    plain = in_slabs(lambda distances, potential: jax.nn.logsumexp(potential - distances))
    arguments = normal(targets, 3), normal(sources, 3), normal(sources)
    return Case(arguments, pairwise.soft_minimum, [plain], flops=36 * targets * sources)


def nearest_neighbours(*sizes):
    case = pairwise.nearest_neighbours(*sizes)
    plain = in_slabs(lambda distances: lax.top_k(-distances, 8)[0])
    return dataclasses.replace(case, ours=lambda x, y: case.ours(x, y)[0], plain=[plain])


_PAIRS = (100_000, 100_000), (99_991, 100_003)
gpu_row("kernel_sum", *_PAIRS, pairwise.kernel_sum, jax=3)
gpu_row("sinkhorn_grad", *_PAIRS, differentiated(sinkhorn, 3), jax=3)
gpu_row("nearest_neighbours", *_PAIRS, nearest_neighbours, jax=3)


def decode(batch, keys, heads, kv_heads, size):
    case = pairwise.attention_case(batch, 1, keys, heads, kv_heads, size, dtype=jnp.bfloat16)
    return dataclasses.replace(case, flops=0)


def paged_decode(batch, keys, heads, kv_heads, size, page_size=16):
    pages = -(-keys // page_size)
    table = jnp.argsort(normal(batch * pages)).reshape(batch, pages)
    pools = [normal(table.size, page_size, kv_heads, size, dtype=jnp.bfloat16) for _ in range(2)]

    def plain(query, key_pages, value_pages, table, lengths):
        whole = (pool[table].reshape(batch, -1, kv_heads, size) for pool in (key_pages, value_pages))
        return jax.nn.dot_product_attention(query[:, None], *whole, key_value_seq_lengths=lengths)[:, 0]

    arguments = normal(batch, heads, size, dtype=jnp.bfloat16), *pools, table, jnp.full(batch, keys)
    return Case(arguments, functools.partial(jf.nn.paged_attention, **KERNEL), [plain], tolerance=ROUNDED)


for _make in decode, paged_decode:
    gpu_row(_make.__name__, (32, 8192, 32, 8, 128), (31, 8191, 28, 7, 128), _make, copy=0.85)
    gpu_row(f"{_make.__name__}_long", (1, 65536, 32, 8, 128), (1, 65521, 28, 7, 128), _make, copy=0.85)
