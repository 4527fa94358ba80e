"""Reductions: within each thread, then across lanes by shuffles, then across warps through shared memory."""

import functools
import itertools
from collections.abc import Callable, Sequence

from jaxfold._cuda import scalars, tensor_cores
from jaxfold._cuda.code import FALSE, TRUE, Code
from jaxfold._cuda.layout import LANE_BITS
from jaxfold._cuda.storage import EXCHANGE_WORDS
from jaxfold._cuda.tiles import Point, Tiles, all_points, around, key, unrolled
from jaxfold._ir.algebra import as_contraction, neutral
from jaxfold._ir.nodes import Const, Reduce, is_float


def reduce(tiles: Tiles, node: Reduce, point: Point) -> None:
    """Every thread that holds a point gets the same bits for it."""
    code, spreads = tiles.code, {axis: point[axis].spread for axis in node.axes}
    if product := tiles.layout.product(node, spreads):
        tensor_cores.multiply(tiles, node, product, point)
        return
    points, spread = all_points(around(point, node.axes)), tiles.layout.summed(node, spreads)
    combine = lambda a, b: scalars.operation(node.op, [a, b], node.dtype, node.dtype, code.index)
    empty = neutral(node.op, node.dtype)
    assert isinstance(empty, Const)
    totals = [code.new(scalars.literal(empty.value, node.dtype, code.index)) for _ in points]
    left, right, mask = (is_float(node.dtype) and as_contraction(node)) or (None, None, None)
    with tiles.sweep({node.axis: spread}, [node.body], min(32, unrolled([node.body]) // len(points))) as held:
        for coordinate, (total, outer) in itertools.product(held[node.axis], zip(totals, points)):
            at = {**outer, node.axis: coordinate}
            counts = code.both([tiles.exists([node.axis], at), *([tiles.text(mask, at)] if mask else [])])
            if counts == FALSE:
                continue
            if left and right:
                terms = [tiles.text(left, at), tiles.text(right, at), total]
                new = scalars.operation("fma", terms, node.dtype, node.dtype, code.index)
            else:
                new = combine(total, tiles.text(node.body, at))
            code.line(f"{total} = {new}" if counts == TRUE else f"{total} = ({new}) if {counts} else {total}")
    if spread.bits and not node.axes and node.dtype == "bool" and node.op != "xor":
        totals = code.ptx(f"bar.red.{node.op}.pred $0, 0, $1;", ["bool"], *totals)
    else:
        kind = scalars.kind_of(node.dtype, code.index)
        for bit in (bit for bit in spread.bits if bit < LANE_BITS):
            totals = [code.new(combine(total, _shuffled(code, total, kind, bit))) for total in totals]
        if warp_bits := [bit for bit in spread.bits if bit >= LANE_BITS]:
            totals = _across_warps(code, totals, kind, combine, warp_bits, tiles.layout.threads)
    code.known.update({key(node, at): total for at, total in zip(points, totals)})


def _words(value: str, kind: str) -> list[str]:
    if kind[1:] == "64":
        return [f"u32(bitcast({value}, u64))", f"u32(bitcast({value}, u64) >> 32)"]
    return [f"bitcast({value}, u32)" if kind == "f32" else f"u32({value})"]


def _from_words(code: Code, words: Sequence[str], kind: str) -> str:
    if kind[1:] == "64":
        return code.new(f"bitcast(u64({words[0]}) | u64({words[1]}) << 32, {kind})")
    return code.new(f"bitcast({words[0]}, f32)" if kind == "f32" else f"{kind}({words[0]})")


def _shuffled(code: Code, value: str, kind: str, bit: int) -> str:
    text = f"shfl.sync.bfly.b32 $0, $1, {1 << bit}, 31, 0xffffffff;"
    return _from_words(code, [code.ptx(text, ["u32"], word)[0] for word in _words(value, kind)], kind)


def _across_warps(
    code: Code, values: Sequence[str], kind: str, combine: Callable[[str, str], str], bits: Sequence[int], threads: int
) -> list[str]:
    mask = sum(1 << bit for bit in bits)
    own, first = code.invariant("shared + u32(thread) * 4"), code.invariant(f"shared + u32(thread & {~mask}) * 4")
    width, results = len(_words("", kind)), []

    def read(number: int, partner: int) -> str:
        shifts = [4 * ((number * width + word) * threads + partner) for word in range(width)]
        return _from_words(code, [code.ptx(f"ld.shared.u32 $0, [$1+{n}];", ["u32"], first)[0] for n in shifts], kind)

    for start in range(0, len(values), EXCHANGE_WORDS // width):
        batch = values[start : start + EXCHANGE_WORDS // width]
        code.barrier()
        for number, word in enumerate(word for value in batch for word in _words(value, kind)):
            code.ptx(f"st.shared.u32 [$0+{4 * number * threads}], $1;", [], own, word)
        code.barrier()
        for number in range(len(batch)):
            parts = [read(number, partner) for partner in range(threads) if partner & mask == partner]
            results.append(functools.reduce(lambda a, b: code.new(combine(a, b)), parts))
    return results
