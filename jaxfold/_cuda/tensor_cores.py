"""Contractions by `mma.sync.m16n8k16`.

Lane `4 * g + c` holds rows `g` and `g + 8` and columns `2 * c` and `2 * c + 1` of the result, and the same of each half
of the left factor. Any two rows of a thread can play those parts, so both are ordinary spreads, and one product's
result is the next one's left factor as it stands. The right factor comes from shared memory by `ldmatrix`.
"""

import dataclasses
from collections.abc import Sequence

from jaxfold._compiler.algebra import TRUE, stride
from jaxfold._compiler.ir import Reduce
from jaxfold._cuda import scalars
from jaxfold._cuda.code import Linear
from jaxfold._cuda.layout import COLUMNS
from jaxfold._cuda.products import Product, narrowed
from jaxfold._cuda.tiles import Coordinate, Point, Tiles, all_points, around, key

_SLOTS = COLUMNS.grain  # A thread's share of 16 columns.


def multiply(tiles: Tiles, node: Reduce, product: Product, point: Point) -> None:
    """Keeps the smaller of the left factor and the result in registers, and makes the other a piece at a time."""
    code, rows, columns = tiles.code, point[product.rows].peers, point[product.columns].peers
    roots, terms = [product.left, product.mask], COLUMNS.slots(node.axis.extent)
    if node not in code.known and terms <= len(columns):
        with tiles.sweep({node.axis: COLUMNS}, roots, 2 * terms) as held:
            code.known[node] = held[node.axis]
    if node in code.known:
        first = columns.index(point[product.columns]) // _SLOTS * _SLOTS
        columns = columns[first : first + _SLOTS]
    totals = {(row, column): code.new("f32(0)") for row in rows for column in columns}
    if node in code.known:
        _accumulate(tiles, product, point, code.known[node], columns, totals)
    else:
        with tiles.sweep({node.axis: COLUMNS}, roots, 4 * _SLOTS) as held:
            _accumulate(tiles, product, point, held[node.axis], columns, totals)
    for (row, column), total in totals.items():
        code.known[key(node, {**point, product.rows: row, product.columns: column})] = total


def _accumulate(
    tiles: Tiles,
    product: Product,
    point: Point,
    terms: Sequence[Coordinate],
    columns: Sequence[Coordinate],
    totals: dict[tuple[Coordinate, Coordinate], str],
) -> None:
    rows, half = point[product.rows].peers, scalars.PTX_HALVES[product.right.dtype]
    text = f"mma.sync.aligned.m16n8k16.row.col.f32.{half}.{half}.f32 "
    text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    for k in range(0, len(terms), _SLOTS):
        pairs = terms[k : k + 2], terms[k + 2 : k + 4]
        for n in range(0, len(columns), _SLOTS):
            right = _right(tiles, product, point, terms[k], columns[n])
            if product.mask is not TRUE:
                right = [f"{word} & {_wanted(tiles, product, point, pairs[i % 2])}" for i, word in enumerate(right)]
            for two in zip(rows[::2], rows[1::2]):
                left = [_left(tiles, product, {**point, product.rows: row}, pair) for pair in pairs for row in two]
                for side in (0, 2):
                    if columns[n + side].origin.constant < product.columns.extent:
                        sums = [totals[row, column] for row in two for column in columns[n + side : n + side + 2]]
                        results = tiles.code.ptx(text, ["f32"] * 4, *left, *right[side : side + 2], *sums)
                        tiles.code.line(f"{', '.join(sums)} = {', '.join(results)}")


def _counts(tiles: Tiles, product: Product, at: Point) -> str:
    return tiles.code.both([tiles.exists([product.summed], at), tiles.text(product.mask, at)])


def _left(tiles: Tiles, product: Product, point: Point, pair: Sequence[Coordinate]) -> str:
    code, factor = tiles.code, narrowed(product.left)
    zero, ats = scalars.literal(0, factor.dtype, code.index), [{**point, product.summed: term} for term in pair]
    low, high = (code.choose(_counts(tiles, product, at), tiles.text(factor, at), zero) for at in ats)
    if factor.dtype != "float32":
        return code.let(f"u32({low}) | u32({high}) << 16")
    return code.let(
        scalars.pure(f"cvt.rn.{scalars.PTX_HALVES[product.right.dtype]}x2.f32 $0, $1, $2;", "u32", high, low)
    )


def _right(tiles: Tiles, product: Product, point: Point, term: Coordinate, column: Coordinate) -> list[str]:
    """A square of 16, as four of 8. Each lane points to a row of one of those."""
    code, load = tiles.code, product.right
    memory = tiles.memory(load.buffer)
    transposed = stride(memory, load.index, product.columns) == 1
    row, down, across = (code.thread_bits(bits) for bits in ((0, 1, 2), (3,), (4,)))
    at = {
        **point,
        product.summed: dataclasses.replace(term, value=term.origin.plus(down, 8).plus(row, transposed)),
        product.columns: dataclasses.replace(column, value=column.origin.plus(across, 8).plus(row, not transposed)),
    }
    base, shift = tiles.mover.address(memory, tiles.offset(load, at))
    text = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4+{shift}];"
    inside = [code.less(at[axis].origin, Linear((), end)) for axis, end in tiles.padded(load).items()]
    return code.ptx(text, ["u32"] * 4, base, when=code.both(inside))


def _wanted(tiles: Tiles, product: Product, point: Point, pair: Sequence[Coordinate]) -> str:
    """Clears the terms that none of the warp's rows counts, since a zero on the left would not stop a NaN."""
    code, at = tiles.code, {**point, product.rows: point[product.rows].peers[0], product.summed: pair[0]}
    if (known := ("wanted", pair[0], *key(product.mask, at))) not in code.known:
        halves = []
        for term, bits in zip(pair, (0xFFFF, 0xFFFF0000)):
            ats = [{**point, **row, product.summed: term} for row in all_points(around(point, [product.rows]))]
            counted = [code.both([tiles.exists([product.rows], at), _counts(tiles, product, at)]) for at in ats]
            (votes,) = code.ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff;", ["u32"], " or ".join(counted))
            halves.append(
                f"(u32({bits}) if {votes} & {code.invariant('u32(0x11111111) << u32(thread & 3)')} != 0 else 0)"
            )
        code.known[known] = code.new(" | ".join(halves))
    return code.known[known]
