"""Costs other than the speed of a row: memory, growth, donation, first calls and small calls."""

import functools
import os
import subprocess
import sys
import tempfile

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import measure, pairwise, streaming
from benchmarks.case import ROWS, integers, normal, with_gradients

_FIRST_CALL = """
import time, jax, jax.numpy as jnp, jaxfold as jf
x = jnp.ones((1, 2048, 8, 64)).block_until_ready()
start = time.perf_counter()
jax.jit(lambda x: {call}).lower(x).compile()
print(time.perf_counter() - start)
"""
_CALLS = {
    "a simple reducer": 'jf.reduce(jf.reducers.logsumexp, x, axis=3, implementation="kernel")',
    "attention": 'jf.nn.dot_product_attention(x, x, x, is_causal=True, implementation="kernel")',
}
# For each row, small sizes, then sizes with about ten times the elements, then how much more work that is.
_GROWTH = {
    "attention_causal": ((1, 1024, 2, 64), (1, 10240, 2, 64), 100),
    "kernel_sum": ((3000, 3000), (30000, 30000), 100),
    "recurrence": ((8, 2048, 512), (8, 20480, 512), 10),
    "softmax": ((4096, 4096), (4096, 40960), 10),
    "scatter_add": ((500_000, 100_000, 64), (5_000_000, 1_000_000, 64), 10),
    "message_passing": ((1_000_000, 100_000, 64), (10_000_000, 1_000_000, 64), 10),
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
    for name, (*sizes, work) in _GROWTH.items():
        cases = [ROWS[name].make(*size) for size in sizes]
        times = measure.interleaved({n: _bound(case.ours, case.arguments) for n, case in enumerate(cases)}, 5)
        print(f"time for a unit of work at ten times the size, {name}: {times[1] / times[0] / work:.2f}x", flush=True)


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
    for name, call in _CALLS.items():
        with tempfile.TemporaryDirectory() as directory:
            command = [sys.executable, "-c", _FIRST_CALL.format(call=call)]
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


PARTS = {part.__name__: part for part in (memory, first_example, growth, donation, first_calls, small_call)}
