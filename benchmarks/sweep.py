"""The default implementation against plain JAX, on families of cases whose sizes are drawn from a seed."""

import functools
import math
import random
import statistics

import jax
import jax.numpy as jnp

from benchmarks import fused, measure, table  # noqa: F401
from benchmarks.families import FAMILIES

LEAST_RATIO = 0.8
SHORTEST_CALL = 100e-6
_ROUNDS, _ROUNDS_IF_CLOSE = 3, 21


class Draw(random.Random):
    def __init__(self, seed):
        super().__init__(seed)
        self.dtype = self.pick(jnp.float32, jnp.float32, jnp.bfloat16, jnp.float64)

    def pick(self, *options):
        return self.choice(options)

    def size(self, least, most):
        """Each factor of ten is as likely as any other."""
        return round(math.exp(self.uniform(math.log(least), math.log(most))))

    def shape(self, total, *ranges):
        """A size from each range, with about this product."""
        shapes = (tuple(self.size(*each) for each in ranges) for _ in range(200))
        return min(shapes, key=lambda shape: abs(math.log(math.prod(shape) / total)))


def cases(names, seed, count):
    """A case depends only on the seed, its family and its number, so it can be run again by itself."""
    for name, make in FAMILIES.items():
        for number in range(count):
            if not names or any(part in f"{name}/{number}" for part in names):
                draw = Draw(f"{seed} {name} {number}")
                with jax.enable_x64(draw.dtype == jnp.float64):
                    label, case = make(draw)
                    yield f"{name}/{number} {label}", case


def _timed(label, case):
    """Our seconds, and the ratio. Where a few rounds leave the verdict in doubt, it comes from many."""
    calls = {"ours": functools.partial(jax.jit(case.ours), *case.arguments), **table.plain_rivals(case)}
    results = {name: call() for name, call in calls.items()}
    table.check_values(label, results.pop("ours"), results.pop("jax 0"), max(case.tolerance, 2e-3))
    for rounds in (_ROUNDS, _ROUNDS_IF_CLOSE):
        times = measure.interleaved(calls, rounds, awake_below=measure.SHORT_CALL)
        own = times.pop("ours")
        if (ratio := min(times.values()) / own) > 1.1 * LEAST_RATIO:
            break
    return own, ratio


def run(names, seed, count):
    """Prints each case, and returns the ratios of those that take long enough to count."""
    print(f"python -m benchmarks --sweep --seed {seed} --cases {count}", *names)
    ratios = {}
    for label, case in cases(names, seed, count):
        seconds, ratio = _timed(label, case)
        ratios |= {label: ratio} if seconds > SHORTEST_CALL else {}
        verdict = " MISSES" * (ratios.get(label, 1) < LEAST_RATIO)
        print(f"{label:80} {seconds * 1e3:8.2f} ms {ratio:7.2f}x jax{verdict}", flush=True)
    missed, values = sum(ratio < LEAST_RATIO for ratio in ratios.values()), list(ratios.values()) or [math.nan]
    print(
        f"seed {seed}: {missed} of {len(ratios)} cases are under {LEAST_RATIO}x; "
        f"the lowest is {min(values):.2f}x and the median {statistics.median(values):.2f}x"
    )
    return ratios
