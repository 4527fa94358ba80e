"""Lowering rules: kernels where the platform has a target, and plain XLA elsewhere."""

import contextvars
import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import jax
from jax.extend import source_info_util
from jax.interpreters import mlir

from jaxfold._errors import fall_back
from jaxfold._loop import meshless
from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._pipeline.decide import TARGETS, compiled, decide, outputs
from jaxfold._types import Arrays

# Gets each loop that is lowered, with its platform, and may add operations on its arrays. The tuner records them so.
observer = contextvars.ContextVar[Callable[[Loop, str], None] | None]("observer", default=None)

# Errors and warnings should point at the user's line, not at ours.
source_info_util.register_exclusion(str(Path(__file__).parents[1]) + "/")


def _lower(
    platform: str | None, context: mlir.LoweringRuleContext, *operands: mlir.ir.Value, loop: Loop
) -> Sequence[mlir.ir.Value]:
    module = context.module_context
    client = None if module.lowering_parameters.for_export else module.backend

    def run(*values: jax.Array) -> Arrays:
        given = loop.with_values(values)
        decision = decide(given.abstract, platform, client, compiled)
        if decision.is_fallback:
            fall_back(decision.reason, loop.implementation)
        elif platform and loop.implementation != "xla" and (observe := observer.get()):
            observe(given, platform)
        return outputs(given, decision.made, module.platforms)

    return meshless.lower_fun(run)(context, *operands)


for _primitive in (fold_p, scatter_p):
    for _platform in (None, *TARGETS):
        mlir.register_lowering(_primitive, functools.partial(_lower, _platform), platform=_platform)
