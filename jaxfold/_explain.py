"""A report of how the jaxfold calls in a function are compiled."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import source_info_util
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jaxfold._loop.spec import Loop
from jaxfold._primitives.lowering import Decision, decide


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it; `print(report.code)` also shows the generated code."""

    platform: str
    calls: Sequence[tuple[str, Decision]]

    def __repr__(self) -> str:
        return "\n".join(self._lines(code=False))

    @property
    def code(self) -> str:
        return "\n".join(self._lines(code=True))

    def _lines(self, code: bool) -> Iterator[str]:
        yield f"{len(self.calls)} jaxfold call{'s' * (len(self.calls) != 1)} on {self.platform}"
        for title, decision in self.calls:
            if decision.target is None:
                yield f"{title}: plain XLA, because {decision.reason}"
                continue
            count = len(decision.programs)
            yield f"{title}: kernel, {count} custom call{'s' * (count != 1)}"
            for program in decision.programs:
                yield from (f"  {kernel.summary}" for kernel in program.kernels)
                yield from (f"    {line}" for line in decision.target.describe(program, code))


def explain(fn: Callable[..., Any], *args: Any, platform: str | None = None) -> Report:
    """Reports, for each jaxfold call in `fn(*args)`, whether it is a kernel and how that is tiled. Nothing is run.

    Args:
        fn: A function that `jax.jit` could trace.
        args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda" or another of JAX's; by default that of JAX's default device. "cuda" needs no GPU,
            and without one describes an H100.
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {type(fn).__name__}; pass its arguments after it")
    if platform is None:
        platform = jax.export.default_export_platform()
    if platform not in ("cpu", "cuda", "rocm", "tpu"):
        raise ValueError(f'platform must be "cpu", "cuda", "rocm", "tpu" or None, got {platform!r}')
    jaxpr = jax.make_jaxpr(fn)(*args).jaxpr
    needed = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    return Report(platform, [(_title(eqn), decide(eqn.params["loop"], platform)) for eqn in _calls(needed)])


def _calls(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Calls inside a call are part of its kernel."""
    for eqn in jaxpr.eqns:
        if isinstance(eqn.params.get("loop"), Loop):
            yield eqn
        else:
            for inner in jaxprs_in_params(eqn.params):
                yield from _calls(inner)


def _title(eqn: JaxprEqn) -> str:
    line = source_info_util.summarize(eqn.source_info)
    return f"{eqn.primitive.name} at {line}" if line else eqn.primitive.name
