"""Groups the kernels of a plan into as few custom calls as the XLA operations between them allow."""

import collections
import hashlib
from collections.abc import Callable, Iterator, Sequence
from typing import Literal, NamedTuple

import jax
import numpy as np
from jax.extend import core

from jaxfold._config.schedule import Config
from jaxfold._jaxpr.atoms import Atom, as_array, aval_of
from jaxfold._jaxpr.interpreter import interpret
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._schedule.planned import Planned
from jaxfold._types import Arrays

# Marks, in a plan, a loop that is lowered as it is. It takes an array for each operand.
kernel_p = core.Primitive("jaxfold_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *operands, loop, config: loop.out_avals)

# Stands for the `CustomCall` that is its parameter `call`. It is never bound.
call_p = core.Primitive("jaxfold_call")

# Runs the jaxpr `body` so many times. That takes the turn and the operands, and gives new values for the last ones.
repeat_p = core.Primitive("jaxfold_repeat")
repeat_p.multiple_results = True
repeat_p.def_abstract_eval(lambda *operands, body, count: list(map(aval_of, body.outvars)))


def repeated(count: int, function: Callable[[jax.Array, Arrays], Arrays], first: Arrays) -> Arrays:
    """Like `lax.fori_loop`, for a function that binds loops."""
    closed = jax.make_jaxpr(function)(np.int32(0), first)
    turn, *carried = closed.jaxpr.invars
    inputs, info = [turn, *closed.jaxpr.constvars, *carried], closed.jaxpr.debug_info.with_unknown_names()
    body = core.Jaxpr([], inputs, closed.jaxpr.outvars, closed.jaxpr.eqns, debug_info=info)
    return repeat_p.bind(*closed.consts, *first, body=body, count=count)


def in_order(jaxpr: core.Jaxpr) -> Iterator[core.JaxprEqn]:
    """The equations of a plan, with those of a repeated body once."""
    for eqn in jaxpr.eqns:
        yield from in_order(eqn.params["body"]) if eqn.primitive is repeat_p else [eqn]


def evaluated(
    jaxpr: core.Jaxpr,
    consts: Arrays,
    arguments: Arrays,
    apply: Callable[[core.JaxprEqn, Arrays], Arrays],
    loop: Callable[..., Arrays],
) -> Arrays:
    """Interprets a plan. `loop` takes the place of `repeated`."""

    def with_bodies(eqn: core.JaxprEqn, inputs: Arrays) -> Arrays:
        if eqn.primitive is not repeat_p:
            return apply(eqn, inputs)
        body, fixed = eqn.params["body"], len(inputs) - len(eqn.outvars)
        turn = lambda number, carried: evaluated(body, (), [number, *inputs[:fixed], *carried], apply, loop)
        return loop(eqn.params["count"], turn, list(inputs[fixed:]))

    return interpret(jaxpr, consts, arguments, with_bodies, as_array)


def as_kernel(loop: Planned) -> list[jax.Array]:
    loop = loop.traced().pruned().unshared()
    return list(kernel_p.bind(*loop.values, loop=loop.abstract, config=None))


class Source(NamedTuple):
    """Where a kernel finds an operand: in an operand or a result of its call, by number."""

    kind: Literal["operand", "result"]
    number: int


class Phase(NamedTuple):
    """One kernel of a call."""

    loop: Planned
    config: Config | None  # None leaves it to the target.
    sources: tuple[Source | None, ...]  # None for zeros, and for a table that is read where it is updated.
    results: tuple[int, ...]


class CustomCall:
    """Kernels that run one after the other."""

    def __init__(self, eqns: Sequence[core.JaxprEqn]) -> None:
        self.operands: list[Atom] = []
        self.results: list[core.Var] = []  # The last variable that each holds.
        self.aliases: dict[int, int] = {}  # From an operand to the result that starts with its contents.
        self._result_of: dict[core.Var, int] = {}
        self.phases = list(map(self._phase, eqns))

    @property
    def key(self) -> str:
        """Determines the code, on one target."""
        described = [(fingerprint(phase.loop), *phase[1:]) for phase in self.phases]
        return hashlib.sha256(repr((described, self.aliases)).encode()).hexdigest()

    def _phase(self, eqn: core.JaxprEqn) -> Phase:
        tables = _tables(eqn.params["loop"])
        sources = tuple(None if n in tables else self._source(atom) for n, atom in enumerate(eqn.invars))
        for number, var in enumerate(eqn.outvars):
            self._add_result(var, eqn.invars[tables[number]] if number < len(tables) else None)
        return Phase(eqn.params["loop"], eqn.params["config"], sources, tuple(self._result_of[v] for v in eqn.outvars))

    def _source(self, atom: Atom) -> Source | None:
        if isinstance(atom, core.Literal) and atom.val == 0 and not any(np.asarray(atom.val).tobytes()):
            return None
        if not isinstance(atom, core.Literal) and atom in self._result_of:
            return Source("result", self._result_of[atom])
        free = (n for n, other in enumerate(self.operands) if other is atom and n not in self.aliases)
        if (number := next(free, len(self.operands))) == len(self.operands):
            self.operands.append(atom)
        return Source("operand", number)

    def _add_result(self, var: core.Var, table: Atom | None) -> None:
        if isinstance(table, core.Var) and table in self._result_of:
            self._result_of[var] = self._result_of[table]
            self.results[self._result_of[var]] = var
            return
        if table is not None:
            self.aliases[len(self.operands)] = len(self.results)
            self.operands.append(table)
        self._result_of[var] = len(self.results)
        self.results.append(var)

    @property
    def result_types(self) -> list[jax.core.ShapedArray]:
        return list(map(aval_of, self.results))


def _tables(loop: Planned) -> Sequence[int]:
    """The operands that become the first outputs by being updated in place."""
    return loop.part("enter").uses if loop.in_place and not loop.covers else ()


def with_custom_calls(jaxpr: core.Jaxpr) -> core.Jaxpr:
    """Each kernel waits until something other than a kernel needs one of the waiting ones."""
    uses = collections.Counter(map(id, [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]))
    eqns: list[core.JaxprEqn] = []
    waiting: list[core.JaxprEqn] = []

    def flush() -> None:
        if (call := CustomCall(waiting)).results:
            eqns.append(waiting[0].replace(call.operands, call.results, call_p, {"call": call}))
        waiting.clear()

    for eqn in jaxpr.eqns:
        needed = eqn.invars
        if eqn.primitive is repeat_p:
            eqn = eqn.replace(params=eqn.params | {"body": with_custom_calls(eqn.params["body"])})
        if eqn.primitive is kernel_p:  # Only XLA can copy a table that is still needed after it is updated.
            needed = [needed[n] for n in _tables(eqn.params["loop"]) if uses[id(needed[n])] > 1]
        if any(atom is var for atom in needed for kernel in waiting for var in kernel.outvars):
            flush()
        (waiting if eqn.primitive is kernel_p else eqns).append(eqn)
    flush()
    return jaxpr.replace(eqns=eqns)
