"""Index arithmetic that keeps constants apart, so that neighbours share an address and a bounds check."""

from __future__ import annotations

import functools
import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxfold._cuda.code import Code, Scalar
from jaxfold._cuda.routine import S32, S64
from jaxfold._cuda.survey import ANY_MULTIPLE


class Affine(NamedTuple):
    """An index: a constant plus multiples of values."""

    terms: tuple[tuple[Scalar, int], ...] = ()
    constant: int = 0

    @staticmethod
    def of(value: Scalar, scale: int = 1) -> Affine:
        return Affine(((value, scale),)) if value.constant is None else Affine((), int(value.constant) * scale)

    def plus(self, other: Affine | int, scale: int = 1) -> Affine:
        if isinstance(other, int):
            return Affine(self.terms, self.constant + other * scale)
        terms = dict(self.terms)
        for value, coefficient in other.terms:
            terms[value] = terms.get(value, 0) + coefficient * scale
        kept = sorted((term for term in terms.items() if term[1]), key=lambda term: term[0].number)
        return Affine(tuple(kept), self.constant + other.constant * scale)


class Indexer:
    def __init__(self, code: Code, wide: bool) -> None:
        self.code, self.kind = code, S64 if wide else S32
        self.multiples: dict[Scalar, int] = {}  # A power of two that divides each of these values.
        self.highest: dict[Scalar, int] = {}  # These values run from 0 to this.

    def thread_bits(self, bits: Sequence[int]) -> Affine:
        """The number whose binary digits, lowest first, are these bits of the thread's index."""
        total = Affine()
        for _, run in itertools.groupby(enumerate(bits), key=lambda pair: pair[1] - pair[0]):
            (digit, bit), *rest = run
            mask = (2 << len(rest)) - 1
            with self.code.at_start():
                value = (self.code.thread >> bit & mask).cast(self.kind)
            self.highest[value] = mask
            total = total.plus(Affine.of(value, 1 << digit))
        return total

    def are_zero(self, bits: Iterable[int]) -> Scalar:
        """Whether these bits of the thread's index are."""
        mask = sum(1 << bit for bit in bits)
        with self.code.at_start():
            return (self.code.thread & mask).eq(0) if mask else self.code.true

    def scalar(self, index: Affine) -> Scalar:
        parts = [value if scale == 1 else value * self.wrapped(scale) for value, scale in index.terms]
        parts += [self.wrapped(index.constant)] if index.constant or not parts else []
        return functools.reduce(operator.add, parts)

    def wrapped(self, number: int) -> Scalar:
        half = 1 << self.kind.bits - 1
        return self.code.typed((number + half) % (2 * half) - half, self.kind)

    def multiple(self, terms: Iterable[tuple[Scalar, int]]) -> int:
        return math.gcd(ANY_MULTIPLE, *(scale * self.multiples.get(value, 1) for value, scale in terms))

    def divided(self, index: Affine, divisor: int) -> tuple[Affine, Affine]:
        """The quotient and the remainder by a power of two. What is a multiple of that stays apart."""
        whole = tuple((value, scale // divisor) for value, scale in index.terms if scale % divisor == 0)
        quotient = Affine(whole, index.constant // divisor)
        rest = Affine(tuple(term for term in index.terms if term[1] % divisor), index.constant % divisor)
        if self.less(rest, Affine((), divisor)) is self.code.true:
            return quotient, rest
        step, bits = math.gcd(self.multiple(rest.terms), divisor), divisor.bit_length() - 1
        moving = self.scalar(Affine(rest.terms, rest.constant // step * step))
        low = (moving & divisor - 1) >> step.bit_length() - 1
        self.highest[low] = divisor // step - 1
        return quotient.plus(Affine.of(moving >> bits)), Affine.of(low, step).plus(rest.constant % step)

    def less(self, left: Affine, right: Affine) -> Scalar:
        """`left < right`. Neighbours that must agree get the same value, so they can share a memory access."""
        if not right.terms and all(scale > 0 and value in self.highest for value, scale in left.terms):
            if left.constant >= right.constant:
                return self.code.false
            if left.constant + sum(scale * self.highest[value] for value, scale in left.terms) < right.constant:
                return self.code.true
        step = math.gcd(self.multiple(left.terms + right.terms), right.constant)
        return self.scalar(Affine(left.terms, left.constant // step * step)) < self.scalar(right)
