"""`python -m jaxfold` prints versions and devices, and checks some kernels against plain XLA on each platform."""

import functools
import importlib.metadata
import platform
import sys
from collections.abc import Callable, Iterator

import jax
import jax.numpy as jnp
import numpy as np

import jaxfold as jf
from jaxfold._types import Arrays, Implementation

_PACKAGES = ("jaxfold", "jax", "jaxlib", "numpy", "numba", "numba-cuda", "cuda-python")


# A name, a function of arrays and of `implementation`, those arrays, and the error allowed beside the largest result.
Check = tuple[str, Callable[..., object], tuple[np.ndarray, ...], float]


def _attention_gradients(*arrays: jax.Array, implementation: Implementation) -> tuple[jax.Array, Arrays]:
    attend = functools.partial(jf.nn.dot_product_attention, is_causal=True, implementation=implementation)
    result, pullback = jax.vjp(attend, *arrays)
    return result, pullback(jnp.cos(result))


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
    for dtype, tolerance in (jnp.float32, 1e-4), (jnp.bfloat16, 3e-2), (jnp.float16, 5e-3):
        arrays = tuple(random.standard_normal((3, 1, 100, 2, 32)).astype(dtype))
        yield f"{np.dtype(dtype)} attention and its gradients", _attention_gradients, arrays, tolerance


def _mismatch(function: Callable[..., object], arrays: tuple[np.ndarray, ...], tolerance: float) -> str | None:
    results = [jax.jit(functools.partial(function, implementation="kernel"))(*arrays)]
    with jax.default_matmul_precision("highest"):  # Only here, since it would keep kernels from rounding as usual.
        results.append(jax.jit(functools.partial(function, implementation="xla"))(*arrays))
    for pair in zip(*map(jax.tree.leaves, results), strict=True):
        actual, expected = (np.asarray(leaf).astype(np.float64) for leaf in pair)
        if not np.allclose(actual, expected, 0, tolerance * np.abs(expected).max()):
            return f"differs from XLA by {np.abs(actual - expected).max():.3g}"
    return None


def main() -> int:
    print(f"python {platform.python_version()}")
    for package in _PACKAGES:
        try:
            print(package, importlib.metadata.version(package))
        except importlib.metadata.PackageNotFoundError:
            print(package, "is not installed")
    devices, failures = list(dict.fromkeys([*jax.local_devices(), *jax.local_devices(backend="cpu")])), 0
    print("devices:", ", ".join(f"{device} ({device.device_kind})" for device in devices))
    for device in {device.platform: device for device in reversed(devices)}.values():
        for name, function, arrays, tolerance in _checks():
            with jax.default_device(device):
                try:
                    problem = _mismatch(function, arrays, tolerance)
                except (jf.UnsupportedError, jax.errors.JaxRuntimeError) as error:
                    problem = str(error)
            print(f"{device}: {name}: {f'FAILED: {problem}' if problem else 'ok'}", flush=True)
            failures += problem is not None
    return int(failures > 0)


if __name__ == "__main__":
    sys.exit(main())
