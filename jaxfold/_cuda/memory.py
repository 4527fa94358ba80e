"""Memory instructions. Neighbouring elements that a thread moves under one condition share an instruction."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxfold._cuda import scalars
from jaxfold._cuda.code import Scalar
from jaxfold._cuda.indices import Affine, Indexer
from jaxfold._cuda.routine import S64, U16, U32, U64, WORD_BYTES, PtxType, unsigned
from jaxfold._cuda.storage import Memory
from jaxfold._cuda.survey import VECTOR_BYTES, size_of
from jaxfold._ir.nodes import Buffer

_MOST_SHIFT = 1 << 22  # Half the reach of an instruction's own offset; a local buffer's start is added to it.
_COPY_SHIFT = 1 << 10


class Spot(NamedTuple):
    """An element of a buffer, and the condition under which it may be touched."""

    offset: Affine
    when: Scalar

    def shifted(self, by: int) -> "Spot":
        return Spot(self.offset.plus(by), self.when)


class Mover:
    """`pointers` has the address of each buffer in global memory. For a local one, that is the block's scratch."""

    def __init__(self, indexer: Indexer, pointers: Mapping[Buffer, Scalar], written: Collection[Buffer]) -> None:
        self.code, self.indexer, self.pointers, self.written = indexer.code, indexer, pointers, written

    def load(self, buffer: Buffer, spots: Sequence[Spot]) -> dict[Spot, Scalar]:
        """Gives zero where a condition fails."""
        size, kind = self._size(buffer), scalars.kind_of(buffer.dtype, self.indexer.kind)
        space = _space(buffer) + ".nc" * (buffer.kind != "local" and buffer not in self.written)
        values = dict.fromkeys(spots, self.code.typed(0, kind))
        for first, width in self._runs(spots, size):
            piece, count, form = _pieces(kind, size, width)
            base, shift = self.address(buffer, first.offset)
            template = f"ld.{space}{form} {_operands(0, count)}, [${count}+{shift}];"
            words, each = self.code.ptx(template, [piece] * count, base, when=first.when), width // count
            for n in range(width):
                word = words[n // each]
                part = word if piece == kind else (word >> 8 * size * (n % each)).cast(unsigned(8 * size))
                values[first.shifted(n)] = part.cast(kind)
        return values

    def store(self, buffer: Buffer, values: Mapping[Spot, Scalar]) -> None:
        size, kind = self._size(buffer), scalars.kind_of(buffer.dtype, self.indexer.kind)
        for first, width in self._runs(values, size):
            piece, count, form = _pieces(kind, size, width)
            words, each = [self.code.typed(values[first.shifted(n)], kind) for n in range(width)], width // count
            if each > 1:
                words = [scalars.packed(words[n : n + each]) for n in range(0, width, each)]
            elif piece != kind:
                words = [word.cast(unsigned(8 * size)).cast(piece) for word in words]
            base, shift = self.address(buffer, first.offset)
            template = f"st.{_space(buffer)}{form} [$0+{shift}], {_operands(1, count)};"
            self.code.ptx(template, [], base, *words, when=first.when)

    def start_copies(self, target: Buffer, source: Buffer, pairs: Sequence[tuple[Spot, Spot]]) -> None:
        """Copies to shared memory, with zeros where the source's condition fails."""
        size, groups = self._size(source), collections.defaultdict(list)
        for to, origin in pairs:
            groups[origin.shifted(-to.offset.constant)].append(to)
        narrow = []
        for gap, spots in groups.items():
            alignment = math.gcd(self.indexer.multiple(gap.offset.terms), gap.offset.constant)
            for to, width in self._runs(spots, size, alignment):
                origin = gap.shifted(to.offset.constant)
                if (count := width * size) < WORD_BYTES:
                    narrow.append((to, origin))
                    continue
                (base, shift), (start, skip) = self.address(target, to.offset), self._source(source, origin.offset)
                caching = "cg" if count == VECTOR_BYTES else "ca"  # Only the widest copy can pass by the first cache.
                template = f"cp.async.{caching}.shared.global [$0+{shift}], [$1+{skip}], {count}, $2;"
                read_bytes = origin.when.select(self.code.typed(count, U32), 0)
                self.code.ptx(template, [], base, start, read_bytes, when=to.when)
        values = self.load(source, [origin for _, origin in narrow])
        self.store(target, {to: values[origin] for to, origin in narrow})

    def update(self, buffer: Buffer, spot: Spot, name: str, value: Scalar) -> None:
        """An atomic operation on an element of 32 or 64 bits."""
        code, kind, word = self.code, value.kind, unsigned(value.kind.bits)
        base, shift = self.address(buffer, spot.offset)
        if name == "add" or (name != "mul" and not kind.is_float):
            form = (
                f"b{kind.bits}" if name in ("and", "or", "xor") else word if name == "add" and kind.is_signed else kind
            )
            code.ptx(f"red.global.{name}.{form} [$0+{shift}], $1;", [], base, value, when=spot.when)
            return
        with code.if_(spot.when):
            old = code.cell(*code.ptx(f"ld.volatile.global.{word} $0, [$1+{shift}];", [word], base))
            is_pending = code.cell(code.true)
            with code.while_(is_pending.get):
                new = scalars.apply(name, old.get().bitcast(kind), value).bitcast(word)
                (seen,) = code.ptx(
                    f"atom.global.cas.b{kind.bits} $0, [$1+{shift}], $2, $3;", [word], base, old.get(), new
                )
                is_pending.set(seen.ne(old.get()))
                old.set(seen)

    def address(self, buffer: Buffer, offset: Affine) -> tuple[Scalar, int]:
        """A register, and a constant number of bytes to add to it."""
        size = self._size(buffer)
        constant = offset.constant if abs(offset.constant * size) < _MOST_SHIFT else 0
        variable = self.indexer.scalar(offset.plus(-constant))
        shift = constant * size + (buffer.start if isinstance(buffer, Memory) else 0)
        if _space(buffer) == "shared":
            return self.code.shared + variable.cast(U32) * size, shift
        return self.pointers[buffer] + variable.cast(U64) * size, shift

    def _source(self, buffer: Buffer, offset: Affine) -> tuple[Scalar, int]:
        """A copy has room for only a short offset of its own, and an index is cheaper to add to than an address."""
        near = offset.constant % (_COPY_SHIFT // self._size(buffer))
        far = self.indexer.scalar(offset.plus(-near))
        return self.address(buffer, Affine.of(far).plus(near))

    def _size(self, buffer: Buffer) -> int:
        return size_of(buffer.dtype, self.indexer.kind == S64)

    def _runs(self, spots: Collection[Spot], size: int, alignment: int = 0) -> Iterator[tuple[Spot, int]]:
        """The first element and the width of each instruction."""
        left = {spot for spot in spots if spot.when is not self.code.false}
        for spot in sorted(spots, key=lambda spot: spot.offset.constant):
            if spot in left:
                terms, constant = spot.offset
                width = math.gcd(VECTOR_BYTES // size, self.indexer.multiple(terms), constant, alignment)
                while not all(spot.shifted(n) in left for n in range(width)):
                    width //= 2
                width = width if width * size >= WORD_BYTES else 1
                left -= {spot.shifted(n) for n in range(width)}
                yield spot, width


def _space(buffer: Buffer) -> str:
    return "shared" if isinstance(buffer, Memory) and buffer.is_shared else "global"


def _pieces(kind: PtxType, size: int, width: int) -> tuple[PtxType, int, str]:
    """The type and the number of the registers that carry `width` elements, and the instruction's suffix."""
    if size * width < WORD_BYTES:
        return U16, 1, f".{unsigned(8 * size)}"
    piece, count = (kind, width) if size >= WORD_BYTES else (U32, size * width // WORD_BYTES)
    return piece, count, f".v{count}" * (count > 1) + f".{piece}"


def _operands(first: int, count: int) -> str:
    names = ", ".join(f"${first + n}" for n in range(count))
    return names if count == 1 else f"{{{names}}}"
