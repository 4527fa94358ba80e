"""Moves values between the threads of a block: by shuffles within a warp, and through shared memory across warps."""

from collections.abc import Iterator, Sequence

from jaxfold._cuda.code import Scalar
from jaxfold._cuda.layout import WARP
from jaxfold._cuda.routine import PRED, U32, U64, WORD_BYTES, PtxType
from jaxfold._cuda.storage import EXCHANGE_WORDS

ALL_LANES = (1 << WARP) - 1


def shuffled(value: Scalar, bit: int) -> Scalar:
    """The value of the lane whose number differs in that bit."""
    template = f"shfl.sync.bfly.b32 $0, $1, {1 << bit}, {WARP - 1}, {ALL_LANES:#x};"
    return _from_words([value.code.ptx(template, [U32], word)[0] for word in _words(value)], value.kind)


def of_warp(name: str, value: Scalar) -> Scalar:
    """The least or the greatest integer of all the lanes."""
    return value.code.ptx(f"redux.sync.{name}.{value.kind} $0, $1, {ALL_LANES:#x};", [value.kind], value)[0]


def all_of_warp(test: Scalar) -> Scalar:
    return test.code.ptx(f"vote.sync.all.pred $0, $1, {ALL_LANES:#x};", [PRED], test)[0]


def from_lane(value: Scalar, lane: Scalar, width: int) -> Scalar:
    """The value of that lane, counted within each group of `width` neighbours."""
    template = f"shfl.sync.idx.b32 $0, $1, $2, {WARP - width << 8 | WARP - 1}, {ALL_LANES:#x};"
    return _from_words([value.code.ptx(template, [U32], word, lane.cast(U32))[0] for word in _words(value)], value.kind)


def across_warps(values: Sequence[Scalar], bits: Sequence[int], threads: int) -> Iterator[list[Scalar]]:
    """For each value, those of all the threads whose indices differ from this one's only in these bits, in order."""
    code, kind, mask = values[0].code, values[0].kind, sum(1 << bit for bit in bits)
    with code.at_start():
        own, first = (code.shared + thread.cast(U32) * WORD_BYTES for thread in (code.thread, code.thread & ~mask))
    width = -(-kind.bits // U32.bits)

    def read(number: int, partner: int) -> Scalar:
        shifts = [WORD_BYTES * ((number * width + word) * threads + partner) for word in range(width)]
        return _from_words([code.ptx(f"ld.shared.u32 $0, [$1+{shift}];", [U32], first)[0] for shift in shifts], kind)

    for start in range(0, len(values), EXCHANGE_WORDS // width):
        batch = values[start : start + EXCHANGE_WORDS // width]
        code.barrier()
        for number, word in enumerate(word for value in batch for word in _words(value)):
            code.ptx(f"st.shared.u32 [$0+{WORD_BYTES * number * threads}], $1;", [], own, word)
        code.barrier()
        for number in range(len(batch)):
            yield [read(number, partner) for partner in range(threads) if partner & mask == partner]


def _words(value: Scalar) -> list[Scalar]:
    if value.kind.bits == U64.bits:
        return [value.bitcast(U64).cast(U32), (value.bitcast(U64) >> U32.bits).cast(U32)]
    return [value.bitcast(U32) if value.kind.is_float else value.cast(U32)]


def _from_words(words: Sequence[Scalar], kind: PtxType) -> Scalar:
    whole = words[0] if len(words) == 1 else words[0].cast(U64) | words[1].cast(U64) << U32.bits
    return whole.bitcast(kind) if kind.is_float else whole.cast(kind)
