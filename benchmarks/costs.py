"""Costs other than the speed of a row: memory, growth, donation, first, small and eager calls, and plain XLA."""

import functools
import itertools
import os
import statistics
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import measure, pairwise, streaming, table
from benchmarks.case import ROWS, installed, integers, normal, with_gradients

_FIRST_CALL = """
import time, jax, jax.numpy as jnp, jaxfold as jf
x = jnp.ones((1, 2048, 8, 64), "{dtype}").block_until_ready()
attend = lambda *qkv: jf.nn.dot_product_attention(*qkv, is_causal=True, implementation="kernel")
start = time.perf_counter()
lowered = jax.jit(lambda x: {call}).trace(x).lower(lowering_platforms=("{platform}",))
if "{platform}" == jax.export.default_export_platform():
    lowered.compile()
print(time.perf_counter() - start)
"""
_GRADIENT = "jax.grad(lambda *qkv: attend(*qkv).astype(float).sum(), (0, 1, 2))(x, x, x)"
_CALLS = {
    "a simple reducer": ('jf.reduce(jf.reducers.logsumexp, x, axis=3, implementation="kernel")', "cpu", "float32"),
    "attention": ("attend(x, x, x)", "cpu", "float32"),
    "its gradient": (_GRADIENT, "cpu", "float32"),
    "that in bfloat16 for CUDA": (_GRADIENT, "cuda", "bfloat16"),
}
# For each row, small sizes, then sizes with about ten times the elements, then how much more work that is.
_GROWTH = {
    "attention_causal": ((1, 1024, 2, 64), (1, 10240, 2, 64), 100),
    "kernel_sum": ((3000, 3000), (30000, 30000), 100),
    "recurrence": ((8, 2048, 512), (8, 20480, 512), 10),
    "softmax": ((4096, 4096), (4096, 40960), 10),
    "scatter_add": ((500_000, 100_000, 64), (5_000_000, 1_000_000, 64), 10),
    "message_passing": ((1_000_000, 100_000, 64), (10_000_000, 1_000_000, 64), 10),
    "attention_learned_bias_grad": ((1, 512, 2, 64, 32), (1, 5120, 2, 64, 32), 100),
    "attention_dropout_grad": ((1, 512, 2, 64), (1, 5120, 2, 64), 100),
    "attention_documents": ((4096, 128, 8, 64), (40960, 128, 8, 64), 10),
    "linear_attention_grad": ((1, 2048, 8, 64), (1, 20480, 8, 64), 10),
    "fused_sinkhorn_grad": ((2000, 2000), (20000, 20000), 100),
    "segment_softmax": ((500_000, 50_000), (5_000_000, 500_000), 10),
    "neighbour_forces": ((20_000, 64), (200_000, 64), 10),
    "grouped_matmul_grad": ((2048, 16, 256, 256), (20480, 160, 256, 256), 10),
    "top_256": ((8, 32768, 256), (8, 327_680, 2560), 10),
    "deposit": ((500_000, 64), (5_000_000, 64), 10),
}
# The small tables of two rows fit a last cache of 32 MB. These start from tables that do not.
_GROWTH_PAST_THE_CACHE = {
    "scatter_add": ((800_000, 300_000, 64), (8_000_000, 3_000_000, 64), 10),
    "message_passing": ((3_000_000, 300_000, 64), (30_000_000, 3_000_000, 64), 10),
}


def _bound(function, arguments):
    call = functools.partial(jax.jit(function), *arguments)
    jax.block_until_ready(call())
    return call


def memory_cases():
    heads = lambda: [normal(2, 16384, 64) for _ in range(3)]
    case = lambda name, *sizes: (lambda made: (made.ours, made.arguments))(ROWS[name].make(*sizes))
    graph = lambda: ROWS["message_passing"].make(1_000_000, 100_000, 64).arguments
    return {
        "attention, 16,384 tokens": lambda: case("attention_grad", 1, 16384, 8, 64),
        "the same from a textbook reducer, 2 heads": lambda: (
            with_gradients(pairwise.alibi_attention, 3),
            (*heads(), jnp.array([0.1, 0.01]), heads()[0]),
        ),
        "Sinkhorn, 30,000 x 30,000": lambda: case("sinkhorn_grad", 30_000, 30_000),
        "cross-entropy": lambda: case("cross_entropy_grad", 2048, 32768, 256),
        "attention with a learned bias, 8192 tokens": lambda: case("attention_learned_bias_grad", 1, 8192, 8, 64, 32),
        "a contrastive loss, 8192 pairs": lambda: case("contrastive_two_folds", 8192, 256),
        "message passing": lambda: (with_gradients(streaming.pass_messages, 2), (*graph(), normal(100_000, 64))),
    }


def memory():
    for name, make in memory_cases().items():
        function, arguments = make()
        compiled = jax.jit(function).lower(*arguments).compile()
        extra = measure.extra_memory(functools.partial(compiled, *jax.block_until_ready(arguments)))
        print(f"memory beyond inputs and results, forward and backward, {name}: {extra / 1e6:.0f} MB", flush=True)


def first_example():
    """The README's."""

    def attention(q, k, v):
        scores = jnp.where(jnp.tri(len(q), dtype=bool), q @ k.T / 8, -jnp.inf)
        return jax.nn.softmax(scores) @ v

    arrays, functions = [normal(8192, 64) for _ in range(3)], {"plain": attention, "fused": jf.fuse(attention)}
    gradients = {n: jax.grad(lambda *qkv, f=f: f(*qkv).sum(), (0, 1, 2)) for n, f in functions.items()}
    compiled = {name: jax.jit(gradient).lower(*arrays).compile() for name, gradient in gradients.items()}
    times = measure.interleaved({name: functools.partial(call, *arrays) for name, call in compiled.items()}, 7)
    for name, call in compiled.items():
        used = call.memory_analysis().temp_size_in_bytes
        print(f"the README's gradient, {name}: {times[name] * 1e3:.0f} ms, {used / 1e6:.0f} MB of temporaries")


def growth():
    for name, (*sizes, work) in (*_GROWTH.items(), *_GROWTH_PAST_THE_CACHE.items()):
        cases = [ROWS[name].make(*size) for size in sizes]
        times = measure.interleaved({n: _bound(case.ours, case.arguments) for n, case in enumerate(cases)}, 5)
        ratio = times[1] / times[0] / work
        print(f"time for a unit of work at ten times the size, {name} from {sizes[0]}: {ratio:.2f}x", flush=True)


def donation():
    cache, rows, new = jnp.zeros((2**17, 1024)), integers(2**17, 8), normal(8, 1024)
    write = jax.jit(functools.partial(jf.scatter, implementation="kernel"), donate_argnums=0)

    def donated():
        nonlocal cache
        cache = write(cache, rows, new)
        return cache

    times = measure.interleaved({"write": donated, "copy": lambda: jnp.copy(cache)}, 7)
    print(f"writing 8 rows of a donated 512 MB cache: 1/{times['copy'] / times['write']:.0f} of copying it")


def first_calls():
    for name, (call, platform, dtype) in _CALLS.items():
        if platform == "cuda" and not installed("numba_cuda"):
            continue
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-c", _FIRST_CALL.format(call=call, platform=platform, dtype=dtype)]
            environment = os.environ | {"JAXFOLD_CACHE_DIR": directory}
            cold, warm = (float(subprocess.check_output(command, env=environment)) for _ in range(2))
        print(f"tracing and compiling {name} in a new process: {cold:.2f} s, or {warm:.2f} s with a warm disk cache")


def small_call():
    x, repeats = normal(8, 8), 2000
    calls = {
        "ours": _bound(functools.partial(jf.reduce, jf.reducers.sum, implementation="kernel"), [x]),
        "xla": _bound(lambda x: x.sum(0), [x]),
    }
    times = measure.interleaved({n: lambda c=c: [c() for _ in range(repeats)][-1] for n, c in calls.items()}, 9)
    print(f"a small call under jit: {(times['ours'] - times['xla']) / repeats * 1e6:+.1f} µs over XLA's own sum")


def eager_calls():
    x, reducers = normal(64, 64), jf.reducers
    calls = {
        "fold": lambda: jf.fold(lambda h, row: jnp.tanh(h + row), x[0], x),
        "reduce with sum": lambda: jf.reduce(reducers.sum, x, prologue=lambda row: 2 * jnp.tanh(row)),
        "with logsumexp": lambda: jf.reduce(reducers.logsumexp, x, prologue=lambda row: 2 * jnp.tanh(row)),
        "with moments": lambda: jf.reduce(reducers.moments, x, prologue=lambda row: 2 * jnp.tanh(row)),
        "attention": lambda: jf.nn.dot_product_attention(*[x[:, None]] * 3, score_mod=lambda score, *_: 2 * score),
    }
    times = {name: statistics.median(measure.seconds(call) for _ in range(51)) for name, call in calls.items()}
    print("a repeated eager call with a fresh lambda:", ", ".join(f"{n} {t * 1e3:.1f} ms" for n, t in times.items()))


def plain_xla():
    """What a fallback runs, and every call on a TPU."""
    for tokens, is_causal, grad in itertools.product((512, 2048), (False, True), (False, True)):
        case = pairwise.self_attention(
            1, tokens, 8, 64, is_causal=is_causal, grad=grad, options={"implementation": "xla"}
        )
        compiled = jax.jit(case.ours).lower(*case.arguments).compile()
        calls = {"ours": functools.partial(compiled, *case.arguments), **table.plain_rivals(case)}
        table.check_values("jax", *[call() for call in calls.values()][:2], case.tolerance)
        own, *plain = measure.interleaved(calls, 7).values()
        print(
            f'attention with "xla", {tokens} tokens{", causal" * is_causal}{", gradient" * grad}: '
            f"{min(plain) / own:.2f}x jax, {compiled.memory_analysis().temp_size_in_bytes / 1e6:.0f} MB of temporaries"
        )


_PARTS = memory, first_example, growth, donation, first_calls, small_call, eager_calls, plain_xla
PARTS = {part.__name__: part for part in _PARTS}
