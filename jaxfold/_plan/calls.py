"""Groups the kernels of a plan into as few custom calls as the XLA operations between them allow."""

import collections
import contextlib
import hashlib
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal, Primitive

from jaxfold._errors import UnsupportedError
from jaxfold._ir.algebra import part_dtypes
from jaxfold._ir.nodes import INDEX, Buffer, Const, Index, Kernel, Program
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.inline import rebind
from jaxfold._loop.spec import Loop
from jaxfold._lower.emit import emit
from jaxfold._lower.translate import dtype_name, literal
from jaxfold._lower.values import Place
from jaxfold._schedule.target import Target

# Marks, in a plan, a loop that is emitted as it is.
kernel_p = Primitive("jaxfold_kernel")
kernel_p.multiple_results = True
kernel_p.def_abstract_eval(lambda *operands, loop: loop.out_avals)

_DEEPEST_RECURSION = 20_000
_building = threading.RLock()


def as_kernel(loop: Loop) -> list[Any]:
    loop = loop.traced().pruned()
    return list(kernel_p.bind(*loop.values, loop=loop.abstract))


def run(plan: ClosedJaxpr, values: Sequence[Any], target: Target, call: Callable[..., Any]) -> list[Any]:
    """Evaluates a plan. `call` is `target.call`, or something that stands in for it."""
    jaxpr = plan.jaxpr
    known = dict(zip([*jaxpr.constvars, *jaxpr.invars], [*plan.consts, *values], strict=True))
    uses = collections.Counter(map(id, [*(atom for eqn in jaxpr.eqns for atom in eqn.invars), *jaxpr.outvars]))
    waiting: list[JaxprEqn] = []

    def read(atom: Any) -> Any:
        return atom.val if isinstance(atom, Literal) else known[atom]

    def flush() -> None:
        group = _Group(list(waiting), target)
        waiting.clear()
        if group.results:
            with _room_to_build():
                outputs = call(group.key, group.build, [*map(read, group.operands)], group.types, group.aliases)
            known.update((var, outputs[number]) for var, number in group.result_of.items())

    for eqn in jaxpr.eqns:
        is_kernel = eqn.primitive is kernel_p
        # Only XLA can copy a table that is still needed after it is updated.
        needed = [atom for atom in _tables(eqn) if uses[id(atom)] > 1] if is_kernel else eqn.invars
        if any(not isinstance(atom, Literal) and atom not in known for atom in needed):
            flush()
        if is_kernel:
            waiting.append(eqn)
        else:
            known.update(zip(eqn.outvars, rebind(eqn, [*map(read, eqn.invars)])))
    flush()
    return [jnp.asarray(read(atom)) for atom in jaxpr.outvars]


@contextlib.contextmanager
def _room_to_build() -> Iterator[None]:
    """Expressions are interned, so one thread builds at a time; and they are as deep as the user's functions."""
    with _building:
        before = sys.getrecursionlimit()
        sys.setrecursionlimit(max(before, _DEEPEST_RECURSION))
        try:
            yield
        except RecursionError:
            raise UnsupportedError("its functions hold too long a chain of operations") from None
        finally:
            sys.setrecursionlimit(before)


def _tables(eqn: JaxprEqn) -> list[Any]:
    """The inputs that become the first outputs by being updated in place."""
    loop = eqn.params["loop"]
    return [eqn.invars[number] for number in loop.part("enter").uses] if loop.in_place and not loop.covers else []


class _Group:
    """Kernels that run as one custom call. Buffers are numbered through its operands and then its results."""

    def __init__(self, eqns: Sequence[JaxprEqn], target: Target) -> None:
        self.eqns, self.target = eqns, target
        self.operands: list[Any] = []
        self.results: list[Any] = []
        self.aliases: dict[int, int] = {}
        self.result_of: dict[Any, int] = {}
        self._wiring: list[list[Any]] = []  # For each input of each kernel: ("result", n), ("operand", n) or zero.
        for eqn in eqns:
            tables = _tables(eqn)
            in_place = set(eqn.params["loop"].part("enter").uses) if tables else set()
            self._wiring.append([None if n in in_place else self._source(atom) for n, atom in enumerate(eqn.invars)])
            for number, var in enumerate(eqn.outvars):
                self._add_result(var, tables[number] if number < len(tables) else None)
        described = [(fingerprint(eqn.params["loop"]), [self.result_of[var] for var in eqn.outvars]) for eqn in eqns]
        self.key = hashlib.sha256(repr((described, self._wiring, self.aliases)).encode()).hexdigest()
        self.types = [var.aval for var in self.results]

    def _source(self, atom: Any) -> tuple[str, Any]:
        if isinstance(atom, Literal) and not any(np.asarray(atom.val).tobytes()):
            return "zero", None
        if not isinstance(atom, Literal) and atom in self.result_of:
            return "result", self.result_of[atom]
        free = (n for n, other in enumerate(self.operands) if other is atom and n not in self.aliases)
        if (number := next(free, len(self.operands))) == len(self.operands):
            self.operands.append(atom)
        return "operand", number

    def _add_result(self, var: Any, table: Any) -> None:
        if table is not None and not isinstance(table, Literal) and table in self.result_of:
            self.result_of[var] = self.result_of[table]
            return
        if table is not None:
            self.aliases[len(self.operands)] = len(self.results)
            self.operands.append(table)
        self.result_of[var] = len(self.results)
        self.results.append(var)

    def build(self) -> Program:
        results = [_buffer(var.aval, "output") for var in self.results]
        operands = [
            results[self.aliases[number]] if number in self.aliases else _buffer(atom.aval, "input")
            for number, atom in enumerate(self.operands)
        ]
        kernels = [self._kernel(eqn, wiring, operands, results) for eqn, wiring in zip(self.eqns, self._wiring)]
        sizes = [buffer.size for buffer in (*operands, *results)] + [kernel.tasks for kernel in kernels]
        sizes += [extent for eqn in self.eqns for extent in eqn.params["loop"].extents]
        # Half the range is spare, for tiles that reach past the edge.
        return Program(operands, results, kernels, wide=max(sizes) >= 2**30)

    def _kernel(self, eqn: JaxprEqn, wiring: Sequence[Any], operands: list[Buffer], results: list[Buffer]) -> Kernel:
        def value(atom: Any, source: Any) -> Any:
            if source is None or source[0] == "zero":
                return source and literal(atom.val, atom.aval)
            return _place(atom.aval, (results if source[0] == "result" else operands)[source[1]]).read()

        loop, inputs = eqn.params["loop"], list(map(value, eqn.invars, wiring))
        outputs = [_place(var.aval, results[self.result_of[var]]) for var in eqn.outvars]
        return self.target.kernel(loop, lambda schedule: emit(loop, inputs, outputs, schedule))


def _buffer(aval: Any, kind: Any) -> Buffer:
    """Complex numbers are pairs along a last dimension."""
    dtypes = part_dtypes(dtype_name(aval))
    return Buffer((*aval.shape, *[2] * (len(dtypes) - 1)), dtypes[0], kind)


def _place(aval: Any, buffer: Buffer) -> Place:
    def locate(index: Index) -> list[tuple[Buffer, Index]]:
        if len(buffer.shape) == len(index):
            return [(buffer, index)]
        return [(buffer, (*index, Const(part, INDEX))) for part in range(2)]

    return Place(aval.shape, dtype_name(aval), locate)
