"""Lowering rules."""

from typing import Any

from jax.interpreters import mlir

from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._primitives import xla


def _lower(*values: Any, loop: Loop) -> list[Any]:
    return xla.run(loop.with_values(values))


for _primitive in (fold_p, scatter_p):
    mlir.register_lowering(_primitive, mlir.lower_fun(_lower, multiple_results=True))
