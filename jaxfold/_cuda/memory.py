"""Memory instructions. Neighbouring elements that a thread moves under one condition share an instruction."""

import collections
import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxfold._cuda import scalars
from jaxfold._cuda.code import FALSE, Code, Linear
from jaxfold._cuda.storage import Memory
from jaxfold._cuda.survey import VECTOR_BYTES, size_of
from jaxfold._ir.nodes import Buffer, is_float


class Spot(NamedTuple):
    """An element of a buffer, and the condition under which it may be touched."""

    offset: Linear
    when: str

    def shifted(self, by: int) -> "Spot":
        return Spot(self.offset.plus(by), self.when)


class Mover:
    def __init__(self, code: Code, pointers: Mapping[Buffer, str], written: Collection[Buffer]) -> None:
        self.code, self.pointers, self.written = code, pointers, written

    def load(self, buffer: Buffer, spots: Sequence[Spot]) -> dict[Spot, str]:
        """Gives zero where a condition fails."""
        code, size, kind = self.code, self._size(buffer), scalars.kind_of(buffer.dtype, self.code.index)
        space = self._space(buffer) + ".nc" * (buffer.kind != "local" and buffer not in self.written)
        values = dict.fromkeys(spots, scalars.literal(0, buffer.dtype, code.index))
        for first, width in self._runs(spots, size):
            piece, count, form = _pieces(kind, size, width)
            base, shift = self.address(buffer, first.offset)
            text = f"ld.{space}{form} {_operands(0, count)}, [${count}+{shift}];"
            words = code.ptx(text, [piece] * count, base, when=first.when)
            for n in range(width):
                word, bits = words[n * count // width], 8 * size * (n % (width // count))
                part = f"u{8 * size}({word} >> {bits})" if size < 4 else word
                values[first.shifted(n)] = word if piece == kind else code.new(f"{kind}({part})")
        return values

    def store(self, buffer: Buffer, values: Mapping[Spot, str]) -> None:
        size, kind = self._size(buffer), scalars.kind_of(buffer.dtype, self.code.index)
        for first, width in self._runs(list(values), size):
            piece, count, form = _pieces(kind, size, width)
            words = [values[first.shifted(n)] for n in range(width)]
            if piece != kind:
                each = width // count
                parts = [f"{piece}(u{8 * size}({word})) << {8 * size * (n % each)}" for n, word in enumerate(words)]
                words = [" | ".join(parts[n : n + each]) for n in range(0, width, each)]
            base, shift = self.address(buffer, first.offset)
            text = f"st.{self._space(buffer)}{form} [$0+{shift}], {_operands(1, count)};"
            self.code.ptx(text, [], base, *words, when=first.when)

    def start_copies(self, target: Buffer, source: Buffer, pairs: Sequence[tuple[Spot, Spot]]) -> None:
        """Copies to shared memory, with zeros where the source's condition fails."""
        size, groups = self._size(source), collections.defaultdict(list)
        for to, origin in pairs:
            groups[Spot(origin.offset.plus(-to.offset.constant), origin.when)].append(to)
        narrow = []
        for gap, spots in groups.items():
            alignment = math.gcd(self.code.multiple(gap.offset.terms), gap.offset.constant)
            for to, width in self._runs(spots, size, alignment):
                origin = gap.shifted(to.offset.constant)
                if (count := width * size) < 4:
                    narrow.append((to, origin))
                    continue
                (base, shift), (start, skip) = self.address(target, to.offset), self.address(source, origin.offset)
                text = f"cp.async.{'cg' if count == 16 else 'ca'}.shared.global [$0+{shift}], [$1+{skip}], {count}, $2;"
                self.code.ptx(text, [], base, start, self.code.choose(origin.when, str(count), "0"), when=to.when)
        values = self.load(source, [origin for _, origin in narrow])
        self.store(target, {to: values[origin] for to, origin in narrow})

    def update(self, buffer: Buffer, spot: Spot, name: str, value: str) -> None:
        """An atomic operation on an element of 32 or 64 bits."""
        code, kind = self.code, scalars.kind_of(buffer.dtype, self.code.index)
        (base, shift), bits = self.address(buffer, spot.offset), kind[1:]
        if name == "add" or (name != "mul" and not is_float(buffer.dtype)):
            signed = kind.replace("i", "u" if name == "add" else "s")
            form = f"b{bits}" if name in ("and", "or", "xor") else signed
            code.ptx(f"red.global.{name}.{form} [$0+{shift}], $1;", [], base, value, when=spot.when)
            return
        with code.block(f"if {spot.when}"):
            (old,) = code.ptx(f"ld.volatile.global.u{bits} $0, [$1+{shift}];", [f"u{bits}"], base)
            with code.block("while True"):
                arguments = [code.new(f"bitcast({old}, {kind})"), value]
                new = code.new(scalars.operation(name, arguments, buffer.dtype, buffer.dtype, code.index))
                text = f"atom.global.cas.b{bits} $0, [$1+{shift}], $2, $3;"
                (seen,) = code.ptx(text, [f"u{bits}"], base, old, f"bitcast({new}, u{bits})")
                with code.block(f"if {seen} == {old}"):
                    code.line("break")
                code.line(f"{old} = {seen}")

    def address(self, buffer: Buffer, offset: Linear) -> tuple[str, int]:
        """A register, and a constant number of bytes to add to it."""
        code, size = self.code, self._size(buffer)
        constant = offset.constant if abs(offset.constant * size) < 2**22 else 0
        variable = code.text(offset.plus(-constant))
        shift = constant * size + (buffer.start if isinstance(buffer, Memory) else 0)
        if self._space(buffer) == "shared":
            return code.let(f"shared + u32({variable}) * {size}"), shift
        pointer = "scratch" if isinstance(buffer, Memory) else self.pointers[buffer]
        return code.let(f"{pointer} + u64(i64({variable})) * {size}"), shift

    def _size(self, buffer: Buffer) -> int:
        return size_of(buffer.dtype, self.code.index == "i64")

    @staticmethod
    def _space(buffer: Buffer) -> str:
        return "shared" if isinstance(buffer, Memory) and buffer.is_shared else "global"

    def _runs(self, spots: Sequence[Spot], size: int, alignment: int = 0) -> Iterator[tuple[Spot, int]]:
        """The first element and the width of each instruction."""
        left = {spot for spot in spots if spot.when != FALSE}
        for spot in sorted(left, key=lambda spot: (spot.offset.constant, spot)):
            if spot in left:
                terms, constant = spot.offset
                width = math.gcd(VECTOR_BYTES // size, self.code.multiple(terms), constant, alignment)
                while not all(spot.shifted(n) in left for n in range(width)):
                    width //= 2
                width = width if width * size >= 4 else 1
                left -= {spot.shifted(n) for n in range(width)}
                yield spot, width


def _pieces(kind: str, size: int, width: int) -> tuple[str, int, str]:
    """The type and the number of the registers that carry `width` elements, and the instruction's suffix."""
    if size * width < 4:
        return "u16", 1, f".u{8 * size}"
    piece, count = (kind, width) if size >= 4 else ("u32", size * width // 4)
    return piece, count, f".v{count}" * (count > 1) + "." + piece.replace("i", "s")


def _operands(first: int, count: int) -> str:
    names = ", ".join(f"${first + n}" for n in range(count))
    return names if count == 1 else f"{{{names}}}"
