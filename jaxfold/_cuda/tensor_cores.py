"""Contractions by `mma.sync.m16n8k16`, or in TF32 by two of `m16n8k8`.

Lane `4 * g + c` holds rows `g` and `g + 8` and columns `2 * c` and `2 * c + 1` of the result, and the same of each half
of the left factor. Any two rows of a thread can play those parts, so both are ordinary spreads, and one product's
result is the next one's left factor as it stands. The right factor comes from shared memory by `ldmatrix`.
TF32 wants terms `c` and `c + 4` instead, but the order of the terms is free as long as both factors agree on it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxfold._cuda import scalars
from jaxfold._cuda.code import Linear
from jaxfold._cuda.layout import COLUMNS
from jaxfold._cuda.products import Product
from jaxfold._cuda.tiles import Coordinate, Held, Point, Tiles, all_points, around, key
from jaxfold._ir.algebra import TRUE, stride
from jaxfold._ir.nodes import Expr, Load, Reduce, axes_of, nodes
from jaxfold._ir.rounding import TF32, narrowed

_SLOTS = COLUMNS.grain  # A thread's share of 16 columns.
_GROUPS = 8  # The values of `g`.
_Pairs = Sequence[Sequence[Coordinate]]  # A thread's share of 16 terms.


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


@contextlib.contextmanager
def rows_kept_apart(tiles: Tiles, roots: Sequence[Expr], held: Held) -> Iterator[None]:
    """Keeps a NaN or inf in a right factor from the rows that mask it out.

    Say row 0 sees key 0, row 1 sees keys 0 and 1, and value 1 is NaN. The rows of a warp share the values, so row 0
    would get 0 * NaN. The statement is therefore a loop. If all terms that count are finite it has one turn. Otherwise
    each row of a warp has its own turn, in which `_wanted` clears the terms that it skips and only it is stored.
    The arithmetic is the same either way, so clean rows keep their bits.
    """
    code, spreads = tiles.code, {axis: coordinates[0].spread for axis, coordinates in held.items()}
    found = (tiles.layout.product(node, spreads) for node in nodes(roots, stop=Reduce) if isinstance(node, Reduce))
    products = [product for product in found if product and product.rows in product.mask.axes]
    if not products:
        yield
        return
    flags = " or ".join(_is_not_finite(tiles, product, held) for product in products)
    # All warps must take the same turns, since the statement may hold barriers.
    (apart,) = code.ptx("bar.red.or.pred $0, 0, $1;", ["bool"], flags)
    rows, turn = held[products[0].rows], code.name()
    with code.block(f"for {turn} in rolled({_GROUPS * len(rows)} if {apart} else 1)"):
        group = code.invariant(f"thread >> 2 & {_GROUPS - 1}")
        tiles.turns = {row: code.new(f"not {apart} or {turn} == {group} + {_GROUPS * n}") for n, row in enumerate(rows)}
        yield
        tiles.turns = {}


def _is_not_finite(tiles: Tiles, product: Product, held: Held) -> str:
    """Whether the thread's part of the right factor holds a NaN or an inf that some row of its warp counts."""
    code, load = tiles.code, product.right[0]
    # Adding the lowest bit of the exponent carries into the sign just if all its bits are set.
    exponent, lowest = (0x7C007C00, 0x04000400) if load.dtype == "float16" else (0x7F807F80, 0x00800080)
    squares = {axis: held[axis] for axis in axes_of([load, product.mask]) if axis is not product.summed}
    squares |= {product.rows: held[product.rows][:1], product.columns: held[product.columns][::_SLOTS]}
    carries = code.new("u32(0)")
    with tiles.sweep({product.summed: COLUMNS}, [product.mask], _SLOTS) as terms:
        for pairs, point in itertools.product(_in_pairs(terms[product.summed]), all_points(squares)):
            words = _square(tiles, product, load, point, pairs, point[product.columns])
            code.line(f"{carries} = {carries} | " + " | ".join(f"({word} & {exponent}) + {lowest}" for word in words))
    return code.new(f"{carries} & 0x80008000 != 0")


def _in_pairs(terms: Sequence[Coordinate]) -> list[_Pairs]:
    return [(terms[k : k + 2], terms[k + 2 : k + 4]) for k in range(0, len(terms), _SLOTS)]


def _accumulate(
    tiles: Tiles,
    product: Product,
    point: Point,
    terms: Sequence[Coordinate],
    columns: Sequence[Coordinate],
    totals: dict[tuple[Coordinate, Coordinate], str],
) -> None:
    rows, kind = point[product.rows].peers, scalars.PTX_HALVES.get(product.precision, TF32)
    text = f"mma.sync.aligned.m16n8k{8 if kind == TF32 else 16}.row.col.f32.{kind}.{kind}.f32 "
    text += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    for pairs in _in_pairs(terms):
        for n in range(0, len(columns), _SLOTS):
            right = _right(tiles, product, point, pairs, columns[n])
            for two in zip(rows[::2], rows[1::2]):
                left = [_left(tiles, product, {**point, product.rows: row}, pairs) for row in two]
                for first, side in itertools.product(range(0, len(left[0]), 2), (0, 1)):
                    own = columns[n + 2 * side : n + 2 * side + 2]
                    if own[0].origin.constant < product.columns.extent:
                        sums = [totals[row, column] for row in two for column in own]
                        factors = [words[i] for i in (first, first + 1) for words in left] + right[side][first:][:2]
                        results = tiles.code.ptx(text, ["f32"] * 4, *factors, *sums)
                        tiles.code.line(f"{', '.join(sums)} = {', '.join(results)}")


def _counts(tiles: Tiles, product: Product, at: Point) -> str:
    return tiles.code.both([tiles.exists([product.summed], at), tiles.text(product.mask, at)])


def _to_tf32(value: str) -> str:
    return scalars.pure("cvt.rna.tf32.f32 $0, $1;", "u32", value)


def _left(tiles: Tiles, product: Product, point: Point, pairs: _Pairs) -> list[str]:
    """One row's four terms: a word for each pair, or in TF32 for each term."""
    code, words = tiles.code, []
    factor = product.left if product.precision == TF32 else narrowed(product.left)
    for pair in pairs:
        zero, ats = scalars.literal(0, factor.dtype, code.index), [{**point, product.summed: term} for term in pair]
        low, high = (code.choose(_counts(tiles, product, at), tiles.text(factor, at), zero) for at in ats)
        if product.precision == TF32:
            words += [_to_tf32(low), _to_tf32(high)]
        elif factor.dtype == "float32":
            words.append(scalars.pure("cvt.rn.bf16x2.f32 $0, $1, $2;", "u32", high, low))
        else:
            words.append(f"u32({low}) | u32({high}) << 16")
    return list(map(code.let, words))


def _right(tiles: Tiles, product: Product, point: Point, pairs: _Pairs, column: Coordinate) -> list[list[str]]:
    """For each half of 16 columns, words that match those of `_left`."""
    squares = [_square(tiles, product, load, point, pairs, column) for load in product.right]
    words = squares[0]
    if product.precision == TF32:
        words = [tiles.code.new(_widened(product, pieces, shift)) for pieces in zip(*squares) for shift in (0, 16)]
    return [words[: len(words) // 2], words[len(words) // 2 :]]


def _widened(product: Product, words: Sequence[str], shift: int) -> str:
    """In TF32, the term that lies `shift` bits up in a word of each piece of the right factor."""
    halves = [f"u16({word} >> {shift})" for word in words]
    if len(halves) == 2:
        return _to_tf32("bitcast(u32({}) << 16 | u32({}), f32)".format(*halves))
    return f"bitcast({scalars.operation('cast', halves, product.right[0].dtype, 'float32', 'i32')}, u32)"


def _square(tiles: Tiles, product: Product, load: Load, point: Point, pairs: _Pairs, column: Coordinate) -> list[str]:
    """The wanted terms of a square of 16, as four of 8. Each lane points to a row of one of those."""
    code, memory, term = tiles.code, tiles.memory(load.buffer), pairs[0][0]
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
    words = code.ptx(text, ["u32"] * 4, base, when=code.both(inside))
    if product.mask is TRUE:
        return words
    return [f"({word} & {_wanted(tiles, product, point, pairs[n % 2])})" for n, word in enumerate(words)]


def _wanted(tiles: Tiles, product: Product, point: Point, pair: Sequence[Coordinate]) -> str:
    """Clears the terms that none of the warp's rows counts in this turn: a zero on the left would not stop a NaN."""
    code, at = tiles.code, {**point, product.rows: point[product.rows].peers[0], product.summed: pair[0]}
    if (known := ("wanted", pair[0], *key(product.mask, at))) not in code.known:
        halves = []
        for term, bits in zip(pair, (0xFFFF, 0xFFFF0000)):
            ats = [{**point, **row, product.summed: term} for row in all_points(around(point, [product.rows]))]
            counted = [
                code.both([tiles.exists([product.rows], at), tiles.has_turn(at), _counts(tiles, product, at)])
                for at in ats
            ]
            (votes,) = code.ptx("vote.sync.ballot.b32 $0, $1, 0xffffffff;", ["u32"], " or ".join(counted))
            halves.append(
                f"(u32({bits}) if {votes} & {code.invariant('u32(0x11111111) << u32(thread & 3)')} != 0 else 0)"
            )
        code.known[known] = code.new(" | ".join(halves))
    return code.known[known]
