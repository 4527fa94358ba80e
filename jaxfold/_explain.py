"""A report of how the jaxfold calls in a function are compiled."""

import dataclasses
from collections.abc import Callable, Iterator, Sequence

import jax
from jax.extend import source_info_util
from jax.extend.backend import backends
from jax.extend.core import Jaxpr, JaxprEqn, jaxprs_in_params
from jax.interpreters import partial_eval as pe

from jaxfold._cuda.devices import Imagined
from jaxfold._fuse.notes import listening
from jaxfold._ir.printer import Printer
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._loop.inline import EXPANSIONS, expansion
from jaxfold._loop.spec import Loop, fold_p, scatter_p
from jaxfold._pipeline.build import History, Lowered, lowered, room_to_build
from jaxfold._pipeline.decide import Decision, decide
from jaxfold._schedule.idleness import idleness
from jaxfold._types import Tree
from jaxfold._validation import check_fn


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Print it. `report.ir` also shows the tile IR after each pass, and `report.code` the generated code."""

    platform: str
    calls: Sequence[tuple[str, Decision[Lowered]]]
    fusions: Sequence[str]  # What `fuse` did, and what it left.

    def __repr__(self) -> str:
        return self._text()

    @property
    def ir(self) -> str:
        return self._text(ir=True)

    @property
    def code(self) -> str:
        return self._text(code=True)

    def _text(self, *, ir: bool = False, code: bool = False) -> str:
        lines = [*self.fusions, f"{_counted(len(self.calls), 'jaxfold call')} on {self.platform}"]
        for title, decision in self.calls:
            if decision.made is None:
                lines.append(f"{title}: plain XLA, because {decision.reason}")
            else:
                lines.append(f"{title}: kernel, {_counted(len(decision.made.calls), 'custom call')}")
                with room_to_build():
                    lines += [f"  {line}" for line in _details(decision.made, ir, code)]
            lines += [f"  {decision.note}"] * bool(decision.note)
        return "\n".join(lines)


def _counted(count: int, noun: str) -> str:
    return f"{count} {noun}{'s' * (count != 1)}"


def _details(made: Lowered, ir: bool, code: bool) -> Iterator[str]:
    for call, (program, histories) in zip(made.plan.calls, made.calls):
        for (loop, *_), kernel, history in zip(call.phases, program.kernels, histories):
            tile, block = kernel.config.tile, min(kernel.config.block, loop.most_steps)
            yield f"parallel axes {loop.grid} in tiles of {tile}, {loop.length} steps in blocks of {block}"
            yield from (f"  {line}" for line in _passes(history)) if ir else ()
        yield from (f"  {line}" for line in made.target.describe(program, code))
    yield f"schedule: {made.schedule}"
    if words := idleness({loop: kernel.tasks for loop, kernel in made.kernels.items()}, *made.target.workers):
        yield words


def _passes(history: History) -> Iterator[str]:
    printer, before = Printer(), None
    for name, kernel in history.items():
        text = printer.text(kernel)
        yield f"after {name}:" + " the same" * (text == before)
        yield from (f"  {line}" for line in text.splitlines() if text != before)
        before = text


def explain(fn: Callable[..., object], *args: Tree, platform: str | None = None) -> Report:
    """Reports, for each jaxfold call in `fn(*args)`, whether it is a kernel and how that is tiled. Nothing is run.

    Args:
        fn: A function that `jax.jit` could trace.
        args: Its arguments, as arrays or `jax.ShapeDtypeStruct`s.
        platform: "cpu", "cuda" or another of JAX's; by default that of JAX's default device. "cuda" needs no GPU,
            and without one describes an H100.
    """
    check_fn(fn)
    if platform is None:
        platform = jax.export.default_export_platform()
    if platform not in ("cpu", "cuda", "rocm", "tpu"):
        raise ValueError(f'platform must be "cpu", "cuda", "rocm", "tpu" or None, got {platform!r}')
    with listening() as fusions:
        jaxpr, client = jax.make_jaxpr(fn)(*args).jaxpr, backends().get(platform, Imagined())
    needed = pe.dce_jaxpr(jaxpr, [True] * len(jaxpr.outvars), instantiate=True)[0]
    calls = [(title, _with_note(decide(loop, platform, client, lowered), loop)) for title, loop in _calls(needed, "")]
    return Report(platform, calls, fusions)


def _with_note(decision: Decision[Lowered], loop: Loop) -> Decision[Lowered]:
    return dataclasses.replace(decision, note="; ".join(filter(None, (loop.note, decision.note))))


def _calls(jaxpr: Jaxpr, outer_line: str) -> Iterator[tuple[str, Loop]]:
    """The loops that would be lowered, with their titles. Calls inside a call are part of its kernel."""
    for eqn in jaxpr.eqns:
        line = source_info_util.summarize(eqn.source_info) or outer_line
        if eqn.primitive in (fold_p, scatter_p):
            yield _title(eqn, line), eqn.params["loop"].with_values(list(map(aval_of, eqn.invars))).abstract
        elif eqn.primitive in EXPANSIONS:
            with source_info_util.user_context(eqn.source_info.traceback):
                expanded = expansion(eqn)
            yield from _calls(expanded.jaxpr, line)
        else:
            yield from (call for inner in jaxprs_in_params(eqn.params) for call in _calls(inner, line))


def _title(eqn: JaxprEqn, line: str) -> str:
    kind = "derivative" if eqn.params["loop"].derivative else "forward"
    return f"{eqn.primitive.name} ({kind})" + f" at {line}" * bool(line)
