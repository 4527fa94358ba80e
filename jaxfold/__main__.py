"""`python -m jaxfold` prints versions and devices, and checks some kernels against plain XLA on each platform."""

import functools
import importlib.metadata
import platform
import re
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf
from jaxfold._types import Arrays, Implementation

_PACKAGES = ("jaxfold", "jax", "jaxlib", "numpy", "numba", "numba-cuda", "cuda-python")
_TOLERANCES = {jnp.float32: 5e-3, jnp.bfloat16: 3e-2, jnp.float16: 5e-3}  # Float32 is multiplied in TF32.

# A name, a function of arrays and of `implementation`, those arrays, and the error allowed beside the largest result.
Check = tuple[str, Callable[..., object], tuple[np.ndarray, ...], float]


def _attention_gradients(*arrays: jax.Array, implementation: Implementation) -> tuple[jax.Array, Arrays]:
    attend = functools.partial(jf.nn.dot_product_attention, is_causal=True, implementation=implementation)
    result, pullback = jax.vjp(attend, *arrays)
    return result, pullback(jnp.cos(result))


def _at_large_logits(*arrays: jax.Array, implementation: Implementation) -> tuple[jax.Array, Arrays]:
    """If two kernels rounded a logit differently, the values' gradient would overflow or vanish."""
    attend = functools.partial(jf.nn.dot_product_attention, *arrays[:2], implementation=implementation)
    result, pullback = jax.vjp(attend, arrays[2])
    return result, pullback(jnp.cos(result))


def _loss_gradients(*arrays: jax.Array, implementation: Implementation) -> Arrays:
    loss = functools.partial(jf.nn.linear_cross_entropy, labels=arrays[2], implementation=implementation)
    return jax.grad(lambda *factors: jnp.square(jnp.asarray(loss(*factors))).sum(), (0, 1))(*arrays[:2])


def _write_layers(caches: jax.Array, ids: jax.Array, rows: jax.Array, implementation: Implementation) -> jax.Array:
    return jax.lax.map(lambda cache: jf.scatter(cache, ids, rows, implementation=implementation), caches)


def _checks() -> Iterator[Check]:
    random = np.random.default_rng(0)
    matrix, ids = random.standard_normal((300, 70), np.float32), random.integers(-1, 20, 300, np.int32)
    yield "softmax", jf.nn.softmax, (matrix,), 1e-5
    yield "running sum", functools.partial(jf.accumulate, jf.reducers.sum), (matrix,), 1e-5
    segments = functools.partial(jf.segment_reduce, jf.reducers.max, num_segments=19)
    yield "segment maximum", segments, (matrix, ids), 0
    yield "scatter", functools.partial(jf.scatter, combine=jnp.logaddexp), (matrix[:19], ids, matrix), 1e-5
    yield "cache write in a scan over layers", _write_layers, (matrix.reshape(3, 100, 70), ids[:9], matrix[:9]), 0
    arrays = random.standard_normal((3, 1, 100, 2, 32), np.float32)
    exact = jax.default_matmul_precision("highest")(_attention_gradients)
    yield "attention at the highest precision", exact, tuple(arrays), 1e-4
    for dtype, tolerance in _TOLERANCES.items():
        yield (
            f"{np.dtype(dtype)} attention and its gradients",
            _attention_gradients,
            tuple(arrays.astype(dtype)),
            tolerance,
        )


def _checks_of_full_tiles(multiprocessors: int) -> Iterator[Check]:
    """Only work that fills a GPU gets whole tiles, and so `wgmma`. Each head size has another swizzle."""
    random, heads = np.random.default_rng(0), 2 * multiprocessors
    for dtype, size in (jnp.bfloat16, 128), (jnp.float16, 80), (jnp.float32, 48):
        arrays = tuple(random.standard_normal((3, 1, 150, heads, size)).astype(dtype))
        yield f"{np.dtype(dtype)} attention in full tiles", _attention_gradients, arrays, _TOLERANCES[dtype]
    q, k, v = random.standard_normal((3, 1, 150, heads, 32)).astype(jnp.bfloat16)
    # With so few keys, their kernel uses `mma.sync` beside the others' `wgmma`.
    yield "attention at large logits", _at_large_logits, (q * 2**20, k[:, :24], v[:, :24]), _TOLERANCES[jnp.bfloat16]
    v = np.where(np.arange(150)[:, None, None] == 99, v.dtype.type(np.nan), v)
    attend = functools.partial(jf.nn.dot_product_attention, is_causal=True)
    yield "attention past a masked NaN", attend, (q, k, v), _TOLERANCES[jnp.bfloat16]
    hidden, weight = ((random.standard_normal((n, 600)) / 5).astype(jnp.bfloat16) for n in (128 * heads, 300))
    arrays = hidden, weight, random.integers(0, len(weight), len(hidden), np.int32)
    yield "cross-entropy and its gradients", _loss_gradients, arrays, _TOLERANCES[jnp.bfloat16]


def _mismatch(function: Callable[..., object], arrays: tuple[np.ndarray, ...], tolerance: float) -> str | None:
    results = [jax.jit(functools.partial(function, implementation="kernel"))(*arrays)]
    with jax.default_matmul_precision("highest"):  # Only here, since it would keep kernels from rounding as usual.
        results.append(jax.jit(functools.partial(function, implementation="xla"))(*arrays))
    for pair in zip(*map(jax.tree.leaves, results), strict=True):
        actual, expected = (np.asarray(leaf).astype(np.float64) for leaf in pair)
        if not np.allclose(actual, expected, 0, tolerance * np.nanmax(np.abs(expected)), equal_nan=True):
            return f"differs from XLA by {np.abs(actual - expected).max():.3g}"
    return None


def _tensor_cores(function: Callable[..., object], arrays: tuple[np.ndarray, ...]) -> str:
    report = jf.explain(functools.partial(function, implementation="kernel"), *arrays, platform="cuda")
    return "".join(f", by {path}" for path in sorted(set(re.findall("tensor cores by (.*)", str(report)))))


def _failures(device: jax.Device, multiprocessors: int) -> int:
    """Prints each check. Only a GPU has multiprocessors."""
    failures = 0
    for name, function, arrays, tolerance in (
        *_checks(),
        *(_checks_of_full_tiles(multiprocessors) if multiprocessors else ()),
    ):
        with jax.default_device(device):
            try:
                problem = _mismatch(function, arrays, tolerance)
                name += _tensor_cores(function, arrays) if multiprocessors else ""
            except (jf.UnsupportedError, jax.errors.JaxRuntimeError) as error:
                problem = str(error)
        print(f"{device}: {name}: {f'FAILED: {problem}' if problem else 'ok'}", flush=True)
        failures += problem is not None
    return failures


def main() -> int:
    print(f"python {platform.python_version()}")
    for package in _PACKAGES:
        try:
            print(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            print(package, "is not installed")
    devices = list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")]))
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in devices))
    firsts = {device.platform: device for device in reversed(devices)}.values()
    return int(sum(_failures(device, device.core_count if device.platform == "gpu" else 0) for device in firsts) > 0)


if __name__ == "__main__":
    sys.exit(main())
