"""What the model says of a GPU's rows on a machine that has none: lower bounds for an H100, not measurements."""

import math
from typing import NamedTuple

import jax

import jaxfold as jf
from benchmarks.case import without_data


class Compiled(NamedTuple):
    rendering: object
    binary: object
    bounds: object


def least_bytes(case):
    arrays = jax.tree.leaves((case.arguments, jax.eval_shape(case.ours, *case.arguments)))
    return sum(math.prod(array.shape) * array.dtype.itemsize for array in arrays) + case.again


def compiled(case):
    """The decision for each call, and all their kernels."""
    decisions = [decision for _, decision in jf.explain(case.ours, *case.arguments, platform="cuda").calls]
    plans = [decision.made for decision in decisions if decision.made]
    kernels = [(plan.target, kernel) for plan in plans for kernel in plan.kernels.values()]
    return decisions, [Compiled(*target.compile(kernel), target.bounds(kernel)) for target, kernel in kernels]


def run(rows, odd):
    if rows:
        print(
            "No GPU: these are bounds for an H100, of jaxfold's kernels run once each. XLA's sorts and dots are extra."
        )
    for name, row in rows.items():
        case = without_data(row.make, *(row.odd_sizes if odd else row.sizes))
        decisions, kernels = compiled(case)
        notes = "".join(f"; XLA, because {decision.reason}" for decision in decisions if not decision.made)
        if not kernels:
            print(f"{name:26} no kernel{notes}")
            continue
        found = [kernel.bounds for kernel in kernels]
        moved = sum(each.moved for each in found) / least_bytes(case)
        notes += "; a loop of XLA's repeats these kernels" * (moved < 0.9 and not notes)
        seconds, longest = sum(each.seconds for each in found), max(found, key=lambda each: each.seconds)
        print(
            f"{name:26} >= {1e3 * seconds:6.3f} ms, {len(found):2} kernels, "
            f"{moved:4.2f}x the least bytes; the longest: "
            f"{longest.limit:7} {longest.issued.instructions / longest.requested:5.1f} instructions a byte, "
            f"{longest.in_flight / 1024:3.0f} KB in flight{notes}",
            flush=True,
        )
