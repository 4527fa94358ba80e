"""Writes a kernel's source, computing nothing twice and keeping constant offsets apart from addresses."""

from __future__ import annotations

import collections
import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from jaxfold._cuda.survey import ANY_MULTIPLE

TRUE, FALSE = "True", "False"


class Linear(NamedTuple):
    """An index: a constant plus multiples of variables."""

    terms: tuple[tuple[str, int], ...] = ()
    constant: int = 0

    def plus(self, other: Linear | int, scale: int = 1) -> Linear:
        if isinstance(other, int):
            return Linear(self.terms, self.constant + other * scale)
        terms = dict(self.terms)
        for name, coefficient in other.terms:
            terms[name] = terms.get(name, 0) + coefficient * scale
        kept = tuple(sorted(term for term in terms.items() if term[1]))
        return Linear(kept, self.constant + other.constant * scale)


class Code:
    def __init__(self, wide: bool) -> None:
        self.index = "i64" if wide else "i32"
        self.prelude = ["thread = thread_index()", "shared = shared_base()"]
        self.lines: list[str] = []
        self.known: collections.ChainMap[Any, Any] = collections.ChainMap()  # What the open blocks have computed.
        self.multiples: dict[str, int] = {}  # A power of two that divides each of these variables.
        self.highest: dict[str, int] = {}  # These variables run from 0 to this.
        self._invariants: dict[str, str] = {}
        self._numbers = itertools.count()
        self._depth = 0

    def source(self, parameters: Sequence[str]) -> str:
        return "\n    ".join([f"def kernel({', '.join(parameters)}):", *self.prelude, *self.lines]) + "\n"

    def name(self) -> str:
        return f"v{next(self._numbers)}"

    def line(self, text: str) -> None:
        self.lines.append("    " * self._depth + text)

    def new(self, text: str) -> str:
        """A new variable."""
        self.line(f"{(name := self.name())} = {text}")
        return name

    def let(self, text: str) -> str:
        """A variable that holds the value of a pure expression."""
        if text not in self.known:
            self.known[text] = self.new(text)
        return self.known[text]

    def invariant(self, text: str) -> str:
        """A variable that is computed when the kernel starts."""
        if text not in self._invariants:
            self._invariants[text] = self.name()
            self.prelude.append(f"{self._invariants[text]} = {text}")
        return self._invariants[text]

    @contextlib.contextmanager
    def block(self, header: str) -> Iterator[None]:
        self.line(header + ":")
        self._depth, self.known, length = self._depth + 1, self.known.new_child(), len(self.lines)
        yield
        if len(self.lines) == length:
            self.line("pass")
        self._depth, self.known = self._depth - 1, self.known.parents

    def forget(self) -> None:
        """Called when variables or memory may have changed."""
        self.known = collections.ChainMap()

    def ptx(self, text: str, kinds: Sequence[str], *operands: str, when: str = TRUE) -> list[str]:
        """Runs an instruction, whose results are zero where it is skipped."""
        names = [self.name() for _ in kinds]
        guard = [] if when == TRUE else [f"when={when}"]
        arguments = [repr(text), f"({', '.join(kinds)},)" if kinds else "None", *operands, *guard]
        self.line(f"{', '.join(names) + ', = ' if names else ''}ptx({', '.join(arguments)})")
        return names

    def barrier(self) -> None:
        self.line("syncthreads()")

    # Indices

    def thread_bits(self, bits: Sequence[int]) -> Linear:
        """The number whose binary digits, lowest first, are these bits of the thread's index."""
        total = Linear()
        for _, run in itertools.groupby(enumerate(bits), key=lambda pair: pair[1] - pair[0]):
            (digit, bit), *rest = run
            name = self.invariant(f"{self.index}(thread >> {bit} & {(2 << len(rest)) - 1})")
            self.highest[name] = (2 << len(rest)) - 1
            total = total.plus(Linear(((name, 1 << digit),)))
        return total

    def are_zero(self, bits: Iterable[int]) -> str:
        mask = sum(1 << bit for bit in bits)
        return self.invariant(f"thread & {mask} == 0") if mask else TRUE

    def text(self, value: Linear | str) -> str:
        if isinstance(value, str):
            return value
        if not value.terms:
            return f"{self.index}({self._wrapped(value.constant)})"
        total = " + ".join(name if scale == 1 else f"{name} * {self._wrapped(scale)}" for name, scale in value.terms)
        total = total if total.isidentifier() else self.let(total)
        return self.let(f"{total} + {self._wrapped(value.constant)}") if value.constant else total

    def _wrapped(self, number: int) -> int:
        half = 1 << int(self.index[1:]) - 1
        return (number + half) % (2 * half) - half

    def multiple(self, terms: Iterable[tuple[str, int]]) -> int:
        return math.gcd(ANY_MULTIPLE, *(scale * self.multiples.get(name, 1) for name, scale in terms))

    def less(self, left: Linear, right: Linear) -> str:
        """`left < right`. Neighbours that must agree get the same variable, so they can share a memory access."""
        if not right.terms and all(scale > 0 and name in self.highest for name, scale in left.terms):
            if left.constant >= right.constant:
                return FALSE
            if left.constant + sum(scale * self.highest[name] for name, scale in left.terms) < right.constant:
                return TRUE
        step = math.gcd(self.multiple(left.terms + right.terms), right.constant)
        return self.let(f"{self.text(Linear(left.terms, left.constant // step * step))} < {self.text(right)}")

    # Conditions

    def both(self, conditions: Iterable[str]) -> str:
        left = [condition for condition in dict.fromkeys(conditions) if condition != TRUE]
        if FALSE in left or len(left) < 2:
            return FALSE if FALSE in left else next(iter(left), TRUE)
        return self.let(" and ".join(left))

    def choose(self, condition: str, yes: str, no: str) -> str:
        return {TRUE: yes, FALSE: no}.get(condition) or self.let(f"{yes} if {condition} else {no}")
