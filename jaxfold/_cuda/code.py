"""The typed builder that kernels are written with. It records a `Routine`, and computes no pure value twice.

    code = Code()
    address = code.parameter() + code.thread.cast(U64) * 4
    (x,) = code.ptx("ld.global.f32 $0, [$1];", [F32], address, when=code.thread < 7)
    total = code.cell(x)
    with code.for_(code.thread) as turn:
        total.set(total.get() + turn.cast(F32))

A Python number takes the type of the value beside it. Nothing else converts by itself: a mismatch is a `TypeError`.
"""

from __future__ import annotations

import collections
import contextlib
import dataclasses
import functools
import hashlib
import operator
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NoReturn, TypeVar

from jaxfold._cuda.routine import F32, PRED, S32, U16, U32, U64, Detail, Op, PtxType, Routine
from jaxfold._schedule.space import at_most

_LIBDEVICE_ARITIES = {"fma": 3} | dict.fromkeys(("atan2", "copysign", "fmax", "fmin", "fmod", "nextafter", "pow"), 2)
_MOST_COPIES, _UNROLLED_SIZE = 16, 768  # Of a loop's body, and the instructions in all of them.
_Memo = TypeVar("_Memo", bound=collections.ChainMap)


@dataclasses.dataclass(eq=False)
class _Region:
    """The kernel's start, its body, or the body of a branch or a loop. Its values cannot be used after its end."""

    ops: list[Op] = dataclasses.field(default_factory=list)
    contents: dict[Cell, Scalar] = dataclasses.field(default_factory=dict)  # What cells are known to hold by now.


def _operator(symbol: str, letters: str = "suf", result: PtxType | None = None) -> Callable[[Scalar, Term], Scalar]:
    def apply(left: Scalar, right: Term) -> Scalar:
        if left.kind.letter not in letters:
            raise TypeError(f"{symbol} is not defined for {left.kind}")
        code, right = left.code, left.code.typed(right, left.kind)
        if symbol == "*" and left.kind.is_float:
            # A product that was fused into an addition in one place only would break `x - max(x) <= 0`, and ties.
            return code.pure_ptx(f"mul.rn.{left.kind} $0, $1, $2;", left.kind, left, right)
        if symbol in ("&", "|") and left.kind == PRED:
            for known, other in (left, right), (right, left):
                if known.constant is not None:
                    return other if known.constant == (symbol == "&") else known
        return code.pure(symbol, result or left.kind, left, right)

    return apply


@dataclasses.dataclass(frozen=True, eq=False, slots=True)
class Scalar:
    """A value that never changes. `==` says whether two are the same one; `eq` compares them when the kernel runs."""

    code: Code = dataclasses.field(repr=False)
    region: _Region = dataclasses.field(repr=False)
    number: int
    kind: PtxType
    constant: float | None = None

    __add__, __sub__, __mul__ = _operator("+"), _operator("-"), _operator("*")
    __truediv__ = _operator("/", "f")
    __floordiv__, __mod__ = _operator("//", "su"), _operator("%", "su")  # These truncate, as in C.
    __lshift__, __rshift__ = _operator("<<", "su"), _operator(">>", "su")
    __and__, __or__, __xor__ = _operator("&", "su"), _operator("|", "su"), _operator("^", "su")
    __lt__, __le__ = _operator("<", result=PRED), _operator("<=", result=PRED)
    __gt__, __ge__ = _operator(">", result=PRED), _operator(">=", result=PRED)
    eq, ne = _operator("==", result=PRED), _operator("!=", result=PRED)

    def __bool__(self) -> NoReturn:
        raise TypeError("a Scalar is known only when the kernel runs; use `select`, `&`, `|` or `Code.if_`")

    def __neg__(self) -> Scalar:
        return self.code.typed(-0.0 if self.kind.is_float else 0, self.kind) - self

    def __invert__(self) -> Scalar:
        return self ^ -1

    def select(self, yes: Term, no: Term) -> Scalar:
        """Chooses by this condition. One of the two must have a type."""
        kinds = [choice.kind for choice in (yes, no) if isinstance(choice, Scalar)]
        if not kinds:
            raise TypeError(f"neither {yes} nor {no} has a type")
        yes, no = self.code.typed(yes, kinds[0]), self.code.typed(no, kinds[0])
        if self.code.typed(self, PRED).constant is not None:
            return yes if self.constant else no
        return self.code.pure("select", yes.kind, self, yes, no)

    def cast(self, kind: PtxType) -> Scalar:
        """Converts as C does."""
        if kind == self.kind:
            return self
        return self.ne(0) if kind == PRED else self.code.pure("cast", kind, self)

    def bitcast(self, kind: PtxType) -> Scalar:
        if kind.bits != self.kind.bits:
            raise TypeError(f"{self.kind} and {kind} differ in width")
        return self if kind == self.kind else self.code.pure("bitcast", kind, self)


Term = Scalar | float


@dataclasses.dataclass(frozen=True, eq=False)
class Cell:
    """A mutable variable."""

    _slot: Scalar

    def get(self) -> Scalar:
        code = self._slot.code
        if self not in code.region.contents:
            (code.region.contents[self],) = code.record("get", [self._slot.kind], self._slot)
        return code.region.contents[self]

    def set(self, value: Term) -> None:
        code = self._slot.code
        code.region.contents[self] = value = code.typed(value, self._slot.kind)
        code.record("set", [], self._slot, value)


class Code:
    def __init__(self, avoids_calls: bool = False) -> None:
        """The assembler's division and root call a function, beside which it would wait for each single `wgmma`."""
        self.avoids_calls = avoids_calls
        self._open = [_Region(), _Region()]  # Outermost first.
        self._kinds: list[PtxType] = []
        self._parameters = 0
        self._pure: dict[tuple[object, ...], Scalar] = {}
        self._memos: list[collections.ChainMap] = []
        self.unrounded: dict[Scalar, tuple[Scalar, str]] = {}  # What 16-bit floats were rounded from, and their type.
        self.true, self.false = self.typed(True, PRED), self.typed(False, PRED)
        with self.at_start():
            self.thread, self.block = (self.pure("special", S32, detail=name) for name in ("tid.x", "ctaid.x"))
            self.shared = self.pure("shared", U32)  # The address of dynamic shared memory.

    def finish(self) -> Routine:
        start, body = self._open
        fields = self._parameters, tuple(self._kinds), (*start.ops, *body.ops)
        return Routine(hashlib.sha256(repr(fields).encode()).hexdigest(), *fields)

    # Values

    def parameter(self) -> Scalar:
        """The kernel's next parameter, which is an address."""
        self._parameters += 1
        with self.at_start():
            return self.pure("parameter", U64, detail=self._parameters - 1)

    def typed(self, term: Term, kind: PtxType) -> Scalar:
        """A number as a constant of that type, or a value that has it already."""
        if isinstance(term, Scalar):
            if term.kind != kind:
                raise TypeError(f"expected {kind}, got {term.kind}")
            return term
        if not kind.is_float and (isinstance(term, float) or not -(1 << kind.bits - 1) <= term < 1 << kind.bits):
            raise TypeError(f"{term} is no {kind}")
        number = float(term) if kind.is_float else bool(term) if kind == PRED else int(term)
        if (key := (kind, repr(number))) not in self._pure:  # As text, the two zeros differ and NaNs are equal.
            with self.at_start():
                self._pure[key] = dataclasses.replace(*self.record("constant", [kind], detail=number), constant=number)
        return self._pure[key]

    def cell(self, initial: Scalar) -> Cell:
        cell = Cell(*self.record("cell", [initial.kind]))
        cell.set(initial)
        return cell

    def all(self, conditions: Iterable[Scalar]) -> Scalar:
        return functools.reduce(operator.and_, dict.fromkeys(conditions), self.true)

    def any(self, conditions: Iterable[Scalar]) -> Scalar:
        return functools.reduce(operator.or_, dict.fromkeys(conditions), self.false)

    def libdevice(self, name: str, *arguments: Scalar) -> Scalar:
        """A function of floats, by its name in C for doubles."""
        kind = arguments[0].kind
        if not kind.is_float or [x.kind for x in arguments] != [kind] * _LIBDEVICE_ARITIES.get(name, 1):
            raise TypeError(f"libdevice's {name} does not take {[x.kind for x in arguments]}")
        return self.pure("call", kind, *arguments, detail=f"__nv_{name}{'f' * (kind == F32)}")

    # Inline PTX. In a template, `$0`, `$1`, ... are the results and then the operands.

    def ptx(self, template: str, kinds: Sequence[PtxType], *operands: Scalar, when: Term = True) -> list[Scalar]:
        """One instruction, which keeps its place among the others. Its results are zero where `when` is false."""
        guard = self.typed(when, PRED)
        if is_guarded := guard is not self.true:
            template, operands = f"@${len(kinds) + len(operands)} {template}", (*operands, guard)
        template, words, operands = _without_predicates(template, kinds, operands)
        if is_guarded:
            results = self.updating(template, [self.typed(0, word) for word in words], *operands)
        else:
            results = self.record("ptx", words, *operands, detail=template)
        return [result.cast(kind) for result, kind in zip(results, kinds)]

    def updating(self, template: str, values: Sequence[Scalar], *operands: Scalar) -> list[Scalar]:
        """Like `ptx`, but each result starts as one of the `values`."""
        return self.record("updating_ptx", [value.kind for value in values], *operands, *values, detail=template)

    def pure_ptx(self, template: str, kind: PtxType, *operands: Scalar) -> Scalar:
        """An instruction that may be moved, merged or dropped."""
        template, (word,), operands = _without_predicates(template, [kind], operands)
        return self.pure("pure_ptx", word, *operands, detail=template).cast(kind)

    def barrier(self) -> None:
        self.ptx("bar.sync 0;", [])

    # Control

    @contextlib.contextmanager
    def if_(self, condition: Scalar, *, is_rare: bool = False) -> Iterator[None]:
        with self._nested("if", [], self.typed(condition, PRED), turns=0 if is_rare else 1):
            yield

    @contextlib.contextmanager
    def for_(
        self, stop: Scalar, *, start: Term = 0, step: Term = 1, turns: float = 1, may_unroll: bool = False
    ) -> Iterator[Scalar]:
        """Counts upward, and gives the counter. `turns` is the count to expect."""
        if stop.kind.is_float:
            raise TypeError(f"a loop cannot count in {stop.kind}")
        bounds = (self.typed(bound, stop.kind) for bound in (start, stop, step))
        with self._nested("for", [stop.kind], *bounds, turns=turns) as (counter,):
            yield counter
        loop = self.region.ops[-1]
        if may_unroll and not _has_loops(loop.body):
            most = min(turns, _MOST_COPIES, _UNROLLED_SIZE / loop.size)
            self.region.ops[-1] = loop._replace(copies=int(most) if most == stop.constant else at_most(most))

    @contextlib.contextmanager
    def while_(self, condition: Callable[[], Scalar]) -> Iterator[None]:
        """What `condition` records runs before each turn."""
        with self._nested("while", []):
            self.record("leave_unless", [], self.typed(condition(), PRED))
            yield

    @contextlib.contextmanager
    def at_start(self) -> Iterator[None]:
        """What is recorded here runs once, when the kernel starts, and can be used anywhere."""
        before, self._open = self._open, self._open[:1]
        yield
        self._open = before

    def scoped(self, memo: _Memo) -> _Memo:
        """Has the memo lose what it gains in a branch or a loop, at the end of that."""
        self._memos.append(memo)
        return memo

    # Recording

    @property
    def region(self) -> _Region:
        return self._open[-1]

    def record(self, name: str, kinds: Sequence[PtxType], *operands: Scalar, detail: Detail = "") -> list[Scalar]:
        results = self._fresh(kinds)
        self.region.ops.append(Op(name, self._numbers(results), self._numbers(operands), detail))
        return results

    def pure(self, name: str, kind: PtxType, *operands: Scalar, detail: Detail = "") -> Scalar:
        """Records an operation without effects, unless an open region has its result."""
        key = name, kind, detail, *operands
        if key not in self._pure or self._pure[key].region not in self._open:
            (self._pure[key],) = self.record(name, [kind], *operands, detail=detail)
        return self._pure[key]

    @contextlib.contextmanager
    def _nested(
        self, name: str, kinds: Sequence[PtxType], *operands: Scalar, turns: float = 1
    ) -> Iterator[list[Scalar]]:
        inputs = self._numbers(operands)
        self._open.append(_Region())
        for memo in self._memos:
            memo.maps.insert(0, {})
        yield (results := self._fresh(kinds))
        for memo in self._memos:
            del memo.maps[0]
        op = Op(name, self._numbers(results), inputs, "", tuple(self.region.ops), turns)
        self._open.pop()
        self.region.ops.append(op)
        self.region.contents.clear()

    def _fresh(self, kinds: Sequence[PtxType]) -> list[Scalar]:
        first = len(self._kinds)
        self._kinds += kinds
        return [Scalar(self, self.region, number, kind) for number, kind in enumerate(kinds, first)]

    def _numbers(self, values: Sequence[Scalar]) -> tuple[int, ...]:
        for value in values:
            if value.region not in self._open:
                raise ValueError(f"{value} is used outside the region that made it")
        return tuple([value.number for value in values])


def _has_loops(ops: Sequence[Op]) -> bool:
    return any(op.name in ("for", "while") or _has_loops(op.body) for op in ops)


def _without_predicates(
    template: str, kinds: Sequence[PtxType], operands: Sequence[Scalar]
) -> tuple[str, list[PtxType], tuple[Scalar, ...]]:
    """NVVM passes no predicates to inline PTX, so they cross as words. The assembler removes the conversions."""
    is_guarded = template.startswith("@")
    for position, kind in enumerate([*kinds, *(operand.kind for operand in operands)]):
        if kind == PRED:
            flag, is_result = f"flag{position}", position < len(kinds)
            read = f"setp.ne.u32 {flag}, ${position}, 0; " if is_guarded or not is_result else ""
            write = f" selp.u32 ${position}, 1, 0, {flag};" if is_result else ""
            template = re.sub(rf"\${position}\b", flag, template)
            template = f"{{ .reg .pred {flag}; {read}{template}{write} }}"
        elif kind.bits < U16.bits:
            raise TypeError(f"PTX has no {kind} registers; use 16 bits")
    words = tuple(operand.cast(U32) if operand.kind == PRED else operand for operand in operands)
    return template, [U32 if kind == PRED else kind for kind in kinds], words
