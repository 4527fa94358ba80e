"""Timing, peak memory, and the machine's own limits."""

import functools
import math
import random
import statistics
import time
from pathlib import Path

import jax
import jax.numpy as jnp

SHORT_CALL = 0.002
_PAUSE = 0.005
_QUEUE_SECONDS = 0.01


def on_gpu():
    return jax.default_backend() == "gpu"


def seconds(call, repeats=1):
    start = time.perf_counter()
    for _ in range(repeats - 1):
        call()
    jax.block_until_ready(call())
    return (time.perf_counter() - start) / repeats


def sample(call):
    """The seconds of a compiled call. A GPU gets a queue of them, since waiting for one can take longer than it."""
    once = seconds(call)
    return seconds(call, math.ceil(_QUEUE_SECONDS / once)) if on_gpu() and once < _QUEUE_SECONDS else once


def wait_until_idle():
    """After a call returns, its threads may still be spinning, or handing back gigabytes of temporaries."""
    for _ in range(200):
        before = time.process_time()
        time.sleep(_PAUSE)
        if time.process_time() - before < _PAUSE / 5:
            return


def interleaved(calls, rounds, awake_below=0):
    """The median time of each call in a dictionary. They take turns in shuffled order, since each leaves its mark.

    Waking idle threads can take longer than a short call. So if all take under `awake_below` seconds, each is timed
    right after an untimed one.
    """
    times, order = {name: [] for name in calls}, random.Random(0)
    are_short = awake_below and max(map(seconds, calls.values())) < awake_below
    for _ in range(rounds):
        for name in order.sample(list(calls), len(calls)):
            if not on_gpu():
                wait_until_idle()
            if are_short:
                seconds(calls[name])
            times[name].append(sample(calls[name]))
    return {name: statistics.median(samples) for name, samples in times.items()}


def _status_bytes(field):
    line = next(line for line in Path("/proc/self/status").read_text().splitlines() if line.startswith(field))
    return int(line.split()[1]) * 1024


def extra_memory(call):
    """How far the call raises the process's resident memory beyond what it returns, in bytes. Needs Linux.

    On a GPU, where kernels take all their memory from XLA, it is XLA's count of the temporaries.
    """
    if on_gpu():
        compiled = call.func.lower(*call.args).compile() if hasattr(call.func, "lower") else call.func
        return compiled.memory_analysis().temp_size_in_bytes
    Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
    before = _status_bytes("VmRSS")
    results = jax.block_until_ready(call())
    return max(0, _status_bytes("VmHWM") - before - total_bytes(results))


def total_bytes(tree):
    return sum(leaf.nbytes for leaf in jax.tree.leaves(tree))


@functools.cache
def bandwidth():
    """Bytes a second, read and written, of XLA's update of a large array in place."""
    bump, x = jax.jit(lambda x: x + 1, donate_argnums=0), jnp.zeros(2**28 if on_gpu() else 2**26)

    def update():
        nonlocal x
        return (x := bump(x))

    return 2 * x.nbytes / min(sample(update) for _ in range(7))


@functools.cache
def peak_flops():
    """Operations a second in XLA's float32 product of large matrices."""
    size = 8192 if on_gpu() else 2048
    x, product = jnp.ones((size, size)), jax.jit(functools.partial(jnp.matmul, precision="highest"))
    return 2 * size**3 / min(sample(lambda: product(x, x)) for _ in range(5))
