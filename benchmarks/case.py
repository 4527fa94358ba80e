"""What a benchmark row is, and the registry of rows."""

import contextvars
import dataclasses
import importlib.util
from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np

ROWS = {}
ROUNDED = 5e-2  # The tolerance for dots of bfloat16 or TF32.


@dataclasses.dataclass
class Case:
    """`ours` and `plain` are JAX functions of `arguments`; the fastest of `plain` counts, and the first is the usual.

    `torch` and `keops` take the arguments as tensors. `on_gpu` names the rivals that only a GPU has.
    `flex` makes a call of FlexAttention from tensors on a GPU.
    `unchecked` names functions that are timed for their cost alone:
    a "floor" is one elementwise operation that moves the same bytes, and others are jaxfold on an easier problem.
    """

    arguments: tuple
    ours: Callable
    plain: list
    unchecked: dict = dataclasses.field(default_factory=dict)
    torch: Callable | None = None
    keops: Callable | None = None
    flex: Callable | None = None
    on_gpu: dict = dataclasses.field(default_factory=dict)
    again: int = 0  # Bytes that any algorithm must move beside each argument and result, as a backward pass does.
    flops: float = 0  # Where there are none, the row is measured against bandwidth.
    tolerance: float = 2e-4


@dataclasses.dataclass(frozen=True)
class Row:
    make: Callable  # From the sizes to a Case.
    sizes: tuple
    odd_sizes: tuple
    targets: dict  # The least ratio of each rival's time to ours: on a CPU, or on a GPU if the row runs only there.
    gpu_scale: int  # The first size is multiplied by this to fill a GPU.
    gpu_only: bool


def row(sizes, odd_sizes, *, gpu_scale=8, gpu_only=False, name=None, **targets):
    def register(make):
        ROWS[name or make.__name__] = Row(make, sizes, odd_sizes, targets, gpu_scale, gpu_only)
        return make

    return register


def installed(module):
    return importlib.util.find_spec(module) is not None


_random = np.random.default_rng(0)
_only_types = contextvars.ContextVar("only_types", default=False)


def _drawn(draw, shape, dtype):
    return jnp.zeros(shape, dtype) if _only_types.get() else jnp.asarray(draw(), dtype)


def normal(*shape, dtype=jnp.float32):
    return _drawn(lambda: _random.standard_normal(shape, np.float32), shape, dtype)


def integers(high, *shape):
    return _drawn(lambda: _random.integers(0, high, shape, np.int32), shape, jnp.int32)


def zipf(high, *shape):
    """As often as words are."""
    weights = 1 / np.arange(1, high + 1)
    return _drawn(lambda: _random.choice(high, shape, p=weights / weights.sum()), shape, jnp.int32)


def without_data(make, *sizes):
    """The case, with types for its arguments."""
    cases, before = [], _only_types.set(True)
    try:
        types = jax.eval_shape(lambda: cases.append(make(*sizes)) or cases[0].arguments)
    finally:
        _only_types.reset(before)
    return dataclasses.replace(cases[0], arguments=types)


def with_gradients(function, count):
    """The result and the gradients of the first `count` arguments, given a cotangent as the last argument."""

    def both(*arguments):
        result, pullback = jax.vjp(lambda *first: function(*first, *arguments[count:-1]), *arguments[:count])
        return result, *pullback(arguments[-1])

    return both


def with_torch_gradients(function, count):
    import torch

    def both(*arguments):
        first = [argument.detach().requires_grad_() for argument in arguments[:count]]
        result = function(*first, *arguments[count:-1])
        return result.detach(), *torch.autograd.grad(result, first, arguments[-1])

    return both
