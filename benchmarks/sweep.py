"""The default implementation against plain JAX over a wide range of shapes and dtypes."""

import functools
import itertools

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks import fused, measure, pairwise, streaming, table
from benchmarks.case import integers, normal

LEAST_RATIO = 0.8
SHORTEST_CALL = 100e-6
_MATRICES = [(1, 10_000_000), (10, 1_000_000), (1000, 1000), (10_000, 100), (100_000, 17), (1_000_000, 3)]


def _wide(x):
    """Plain JAX gets the float32 sums that jaxfold promises for 16-bit floats."""
    return x.astype(jnp.promote_types(x.dtype, jnp.float32))


def _row_cases(dtype):
    for shape, axis in itertools.product(_MATRICES, (1, 0)):
        reduce = lambda reducer, axis=axis: functools.partial(jf.reduce, reducer, axis=axis)
        pairs = {
            "sum": (reduce(jf.reducers.sum), lambda x, axis=axis: _wide(x).sum(axis)),
            "max": (reduce(jf.reducers.max), functools.partial(jnp.max, axis=axis)),
            "logsumexp": (reduce(jf.reducers.logsumexp), lambda x, axis=axis: jax.nn.logsumexp(_wide(x), axis)),
            "softmax": tuple(functools.partial(module.softmax, axis=axis) for module in (jf.nn, jax.nn)),
            "cumsum": (
                functools.partial(jf.accumulate, jf.reducers.sum, axis=axis),
                lambda x, axis=axis: jnp.cumsum(_wide(x), axis),
            ),
        }
        if shape[axis] >= 3:
            for name, pair in pairs.items():
                yield f"{name} {shape} axis {axis}", *pair, lambda shape=shape: [normal(*shape, dtype=dtype)]


def _segment_cases(dtype):
    for count, width, is_sorted in itertools.product((1, 100, 10_000, 1_000_000), ((), (16,)), (False, True)):

        def arguments(count=count, width=width, is_sorted=is_sorted):
            ids = integers(count, 1_000_000)
            return [normal(1_000_000, *width, dtype=dtype), jnp.sort(ids) if is_sorted else ids]

        options = dict(num_segments=count, indices_are_sorted=is_sorted)
        ours = functools.partial(jf.segment_reduce, jf.reducers.sum, **options)
        plain = lambda x, ids, options=options: jax.ops.segment_sum(_wide(x), ids, **options)
        yield f"segment_sum {count} x {width} {'sorted' if is_sorted else 'random'}", ours, plain, arguments


def _other_cases(dtype):
    for size, queries in itertools.product((32, 128, 256), (1, 512)):
        arguments = lambda n=queries, d=size: [normal(2, tokens, 4, d, dtype=dtype) for tokens in (n, 1024, 1024)]
        yield f"attention {queries} x {size}", jf.nn.dot_product_attention, pairwise.heads_first_attention, arguments
    for shape in [(1, 1_000_000, 1), (64, 1000, 3), (1, 10_000, 256)]:
        arguments = lambda shape=shape: [jax.nn.sigmoid(normal(*shape, dtype=dtype)), normal(*shape, dtype=dtype)]
        ours = lambda a, b: jf.accumulate(jf.reducers.affine, (a, b), axis=1)
        yield f"recurrence {shape}", ours, lambda a, b: streaming.recur_by_scan(_wide(a), _wide(b)), arguments
    for batch, width in [(1, 16), (1, 256), (1, 2048), (32, 64), (32, 1024), (512, 256)]:
        run = lambda scan: lambda w, xs: scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]
        arguments = lambda b=batch, n=width: [normal(n, n, dtype=dtype) * 0.5 * n**-0.5, normal(50, b, n, dtype=dtype)]
        yield f"rnn {batch} x {width}", run(jf.scan), run(lax.scan), arguments


def _fused_cases(dtype):
    for label, plain, make in fused.plain_programs() if dtype == jnp.float32 else ():
        yield f"fused {label}", jf.fuse(plain), plain, make
        yield f"fused {label}, gradient", _gradient(jf.fuse(plain)), _gradient(plain), make


def _gradient(function):
    return jax.grad(lambda *arguments: (function(*arguments) ** 2).sum())


def run(names):
    """Prints each case, and returns the ratios of those that take long enough to count."""
    ratios = {}
    for dtype in (jnp.float32, jnp.bfloat16, jnp.float64):
        with jax.enable_x64(dtype == jnp.float64):
            for label, ours, plain, make in itertools.chain(
                *(f(dtype) for f in (_row_cases, _segment_cases, _other_cases, _fused_cases))
            ):
                label = f"{jnp.dtype(dtype)} {label}"
                if not all(name in label for name in names):
                    continue
                arguments = make()
                calls = {n: functools.partial(jax.jit(f), *arguments) for n, f in dict(ours=ours, jax=plain).items()}
                table.check_values(label, calls["ours"](), calls["jax"](), 5e-2 if dtype == jnp.bfloat16 else 2e-3)
                times = measure.interleaved(calls, 5)
                ratio = times["jax"] / times["ours"]
                ratios |= {label: ratio} if times["ours"] > SHORTEST_CALL else {}
                verdict = " MISSES" * (ratios.get(label, 1) < LEAST_RATIO)
                print(f"{label:52} {times['ours'] * 1e3:8.2f} ms {ratio:7.2f}x jax{verdict}", flush=True)
    missed = sum(ratio < LEAST_RATIO for ratio in ratios.values())
    lowest = min(ratios.values(), default=0)
    print(f"{missed} of {len(ratios)} cases are under {LEAST_RATIO}x; the lowest is {lowest:.2f}x")
    return ratios
