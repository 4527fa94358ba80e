"""Skips work that has nothing to do, under `vmap` too, where a plain `lax.cond` would run both of its branches."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import jax
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxfold._types import Arrays

T = TypeVar("T")

# Whether a boolean scalar holds anywhere in the batches around it. Outside `vmap` it is that scalar.
anywhere_p = Primitive("jaxfold_anywhere")


def only_if(is_needed: jax.Array, work: Callable[[], T], otherwise: Callable[[], T]) -> T:
    """`work` may also run where it is not needed, so it must be as good as `otherwise` there."""
    return lax.cond(anywhere_p.bind(is_needed), work, otherwise)


def _batch(values: Arrays, dims: Sequence[int | None]) -> tuple[jax.Array, None]:
    return anywhere_p.bind(values[0].any()), None


anywhere_p.def_impl(lambda flag: flag)
anywhere_p.def_abstract_eval(lambda flag: flag)
mlir.register_lowering(anywhere_p, lambda context, flag: [flag])
batching.primitive_batchers[anywhere_p] = _batch
ad.defjvp(anywhere_p, None)
