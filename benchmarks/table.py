"""Runs the rows against their rivals. Importing a module of rows registers them."""

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

from benchmarks import (  # noqa: F401
    algebra,
    folds,
    fused,
    gpu,
    linear_attention,
    lookups,
    masks,
    measure,
    pairwise,
    products,
    ranking,
    sampling,
    streaming,
)
from benchmarks.case import ROUNDED, ROWS, installed


def chosen_rows(names, runnable=True):
    matches = lambda name: not names or name in names or any(n not in ROWS and n in name for n in names)
    return {
        name: row for name, row in ROWS.items() if matches(name) and (measure.on_gpu() or not row.gpu_only) == runnable
    }


def make_case(row, odd):
    first, *rest = row.odd_sizes if odd else row.sizes
    return row.make(first * (row.gpu_scale if measure.on_gpu() else 1), *rest)


def _bound(function, arguments):
    jitted = function if hasattr(function, "lower") else jax.jit(function)  # It may have options.
    return functools.partial(jitted, *arguments)


def plain_rivals(case):
    return {f"jax {number}": _bound(function, case.arguments) for number, function in enumerate(case.plain)}


def rivals(case):
    bound = lambda function: _bound(function, case.arguments)
    calls = plain_rivals(case) | {name: bound(function) for name, function in case.unchecked.items()}
    if measure.on_gpu():
        return calls | {name: bound(function) for name, function in case.on_gpu.items()} | _flex(case)
    if installed("torch") and (case.torch or case.keops):
        import torch

        warnings.filterwarnings("ignore", "Sparse")
        tensors = [torch.from_numpy(np.array(argument)) for argument in case.arguments]
        calls |= {"torch": functools.partial(case.torch, *tensors)} if case.torch else {}
        calls |= {"keops": functools.partial(case.keops, *tensors)} if case.keops and installed("pykeops") else {}
    return calls


def _flex(case):
    if not case.flex or not installed("torch"):
        return {}
    import torch

    if not torch.cuda.is_available():
        return {}
    call = case.flex(*map(torch.from_dlpack, case.arguments))
    return {"flex": lambda: [Queued(tensor, torch.cuda.synchronize) for tensor in call()]}


@dataclasses.dataclass
class Queued:
    """A tensor on a GPU, which can be waited for and read as JAX's arrays are."""

    tensor: object
    block_until_ready: Callable

    @property
    def shape(self):
        return tuple(self.tensor.shape)

    def __array__(self, dtype=None, copy=None):
        return self.tensor.float().cpu().numpy()


def check_values(name, got, expected, tolerance):
    for ours, theirs in zip(jax.tree.leaves(got), jax.tree.leaves(expected), strict=True):
        assert ours.shape == theirs.shape, f"the shape {ours.shape} is not {name}'s, {theirs.shape}"
        error = float(_relative_error(ours, theirs if isinstance(theirs, jax.Array) else np.asarray(theirs)))
        assert error <= tolerance, f"the error against {name} is {error:.2g} of its largest value"


@jax.jit
def _relative_error(ours, theirs):
    ours, theirs = ours.astype(np.float32), theirs.astype(np.float32)
    errors = jnp.nan_to_num(jnp.where(ours == theirs, 0, abs(ours - theirs)), nan=np.inf, posinf=np.inf)
    return errors.max(initial=0) / abs(theirs).max(where=jnp.isfinite(theirs), initial=1e-30)


def without_tf32(function):
    return jax.default_matmul_precision("highest")(lambda *arguments: function(*arguments))


def run_row(row, odd, rounds):
    case = make_case(row, odd)
    ours = functools.partial(jax.jit(case.ours), *case.arguments)
    first_call = measure.seconds(ours)
    calls, result, tolerance = rivals(case), ours(), case.tolerance
    if measure.on_gpu():  # Dots may be rounded there, so what is timed cannot be held to the row's tolerance.
        exact = (jax.jit(without_tf32(function))(*case.arguments) for function in (case.ours, case.plain[0]))
        check_values("jax without TF32", *exact, tolerance)
        tolerance = ROUNDED
    for name, call in list(calls.items()):
        try:
            theirs = jax.block_until_ready(call())
        except (jax.errors.JaxRuntimeError, NotImplementedError, RuntimeError) as error:
            print(f"  {name} did not run: {str(error).splitlines()[0]}")
            del calls[name]
            continue
        if name not in case.unchecked:
            check_values(name, result, theirs, tolerance)
    moved = measure.total_bytes((case.arguments, result)) + case.again
    result = theirs = None
    if measure.on_gpu() and not case.flops:
        calls["copy"] = functools.partial(jax.jit(jnp.negative), jnp.zeros(moved // 8, jnp.float32))
    times = measure.interleaved({"ours": ours, **calls}, rounds, awake_below=measure.SHORT_CALL)
    own = times.pop("ours")
    plain = [times.pop(name) for name in list(times) if name.startswith("jax")]
    usual = {"jax as usually written": plain[0]} if plain and plain[0] > 1.3 * min(plain) else {}
    share = case.flops / measure.peak_flops() if case.flops else moved / measure.bandwidth()
    return dict(
        milliseconds=own * 1e3,
        ratios={name: time / own for name, time in {"jax": min(plain, default=math.nan), **usual, **times}.items()},
        share=share / own,
        limit="matmul" if case.flops else "bandwidth",
        megabytes=measure.extra_memory(ours) / 1e6,
        first_call=first_call,
    )


def run(names, odd, rounds):
    """Prints a line for each row, and returns the figures."""
    figures = {}
    for name, row in chosen_rows(names).items():
        found = figures[name] = run_row(row, odd, rounds)
        targets = row.targets if row.gpu_only == measure.on_gpu() else {}
        ratios = ", ".join(
            f"{ratio:.2f}x {rival}" + (f" (MISSES {targets[rival]})" if ratio < targets.get(rival, 0) else "")
            for rival, ratio in found["ratios"].items()
        )
        print(
            f"{name:23} {found['milliseconds']:8.2f} ms {found['share']:4.0%} of {found['limit']:9} "
            f"{found['megabytes']:+4.0f} MB  first call {found['first_call']:.1f} s  {ratios}",
            flush=True,
        )
    return figures
