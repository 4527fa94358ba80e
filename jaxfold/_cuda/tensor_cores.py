"""Contractions by `mma.sync.m16n8k16`, or in TF32 by two of `m16n8k8`.

Lane `4 * g + c` holds rows `g` and `g + 8` and columns `2 * c` and `2 * c + 1` of the result, and the same of each half
of the left factor. A thread can use any two of its rows as those, so both are ordinary spreads, and one product's
result is the next one's left factor as it stands. The right factor comes from shared memory by `ldmatrix`.
TF32 wants terms `c` and `c + 4` instead, but the order of the terms is free as long as both factors agree on it.
"""

import contextlib
import dataclasses
import itertools
from collections.abc import Iterator, Sequence

from jaxfold._cuda import scalars
from jaxfold._cuda.code import Cell, Scalar
from jaxfold._cuda.indices import Affine
from jaxfold._cuda.lanes import ALL_LANES
from jaxfold._cuda.layout import COLUMNS
from jaxfold._cuda.points import Coordinate, Held, Point, all_points, around, key
from jaxfold._cuda.products import Product
from jaxfold._cuda.routine import F32, PRED, S32, U16, U32
from jaxfold._cuda.tiles import Tiles
from jaxfold._ir.algebra import TRUE, stride
from jaxfold._ir.nodes import Expr, Load, Reduce, axes_of, nodes
from jaxfold._ir.rounding import TF32, narrowed

_SLOTS = COLUMNS.grain  # A thread's share of 16 columns.
_GROUPS = 8  # The values of `g`.
_GROUP_LANES = 4  # The values of `c`.
_FIRST_OF_EACH_GROUP = 0x11111111  # The lanes whose `c` is 0.
_SIDE = 8  # Of the squares that `ldmatrix` reads.
_TERMS_IN_A_TURN = 4 * _SLOTS  # A thread's share, where the left factor is made a piece at a time.
# The exponents of both halves of a word, and their lowest bits. Their sum carries into the sign for a NaN or inf.
_FLOAT16_EXPONENTS = 0x7C007C00, 0x04000400
_BFLOAT16_EXPONENTS = 0x7F807F80, 0x00800080  # Also those of the upper halves of float32s.
_SIGNS = 0x80008000
_HALF_MASKS = 0x0000FFFF, 0xFFFF0000
_Pairs = Sequence[Sequence[Coordinate]]  # A thread's share of 16 terms.


def multiply(tiles: Tiles, node: Reduce, product: Product, point: Point) -> None:
    """Keeps the smaller of the left factor and the result in registers, and makes the other a piece at a time."""
    code, rows, columns = tiles.code, point[product.rows].peers, point[product.columns].peers
    roots, terms = [product.left, product.mask], COLUMNS.slots(node.axis.extent)
    if node not in tiles.kept_terms and terms <= len(columns):
        with tiles.sweep({node.axis: COLUMNS}, roots, 2 * terms) as held:
            tiles.kept_terms[node] = held[node.axis]
    if node in tiles.kept_terms:
        first = columns.index(point[product.columns]) // _SLOTS * _SLOTS
        columns = columns[first : first + _SLOTS]
    totals = {(row, column): code.cell(code.typed(0, F32)) for row in rows for column in columns}
    if node in tiles.kept_terms:
        _accumulate(tiles, product, point, tiles.kept_terms[node], columns, totals)
    else:
        with tiles.sweep({node.axis: COLUMNS}, roots, _TERMS_IN_A_TURN) as held:
            _accumulate(tiles, product, point, held[node.axis], columns, totals)
    for (row, column), total in totals.items():
        tiles.known[key(node, {**point, product.rows: row, product.columns: column})] = total.get()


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
    flag = code.any(_is_not_finite(tiles, product, held) for product in products)
    # All warps must take the same turns, since the statement may hold barriers.
    (apart,) = code.ptx("bar.red.or.pred $0, 0, $1;", [PRED], flag)
    rows = held[products[0].rows]
    with code.at_start():
        group = code.thread >> len(COLUMNS.bits) & _GROUPS - 1
    with code.for_(apart.select(code.typed(_GROUPS * len(rows), S32), 1)) as turn:
        tiles.turns = {row: ~apart | turn.eq(group + _GROUPS * n) for n, row in enumerate(rows)}
        yield
        tiles.turns = {}


def _is_not_finite(tiles: Tiles, product: Product, held: Held) -> Scalar:
    """Whether the thread's part of the right factor holds a NaN or an inf that some row of its warp counts."""
    code, load = tiles.code, product.right[0]
    exponent, lowest = _FLOAT16_EXPONENTS if load.dtype == "float16" else _BFLOAT16_EXPONENTS
    squares = {axis: held[axis] for axis in axes_of([load, product.mask]) if axis is not product.summed}
    squares |= {product.rows: held[product.rows][:1], product.columns: held[product.columns][::_SLOTS]}
    carries = code.cell(code.typed(0, U32))
    with tiles.sweep({product.summed: COLUMNS}, [product.mask], _SLOTS) as terms:
        for pairs, point in itertools.product(_in_pairs(terms[product.summed]), all_points(squares)):
            for word in _square(tiles, product, load, point, pairs, point[product.columns]):
                carries.set(carries.get() | (word & exponent) + lowest)
    return (carries.get() & _SIGNS).ne(0)


def _in_pairs(terms: Sequence[Coordinate]) -> list[_Pairs]:
    return [(terms[k : k + 2], terms[k + 2 : k + 4]) for k in range(0, len(terms), _SLOTS)]


def _accumulate(
    tiles: Tiles,
    product: Product,
    point: Point,
    terms: Sequence[Coordinate],
    columns: Sequence[Coordinate],
    totals: dict[tuple[Coordinate, Coordinate], Cell],
) -> None:
    rows, kind = point[product.rows].peers, scalars.PTX_HALVES.get(product.precision, TF32)
    template = f"mma.sync.aligned.m16n8k{8 if kind == TF32 else 16}.row.col.f32.{kind}.{kind}.f32 "
    template += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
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
                        results = tiles.code.ptx(template, [F32] * len(sums), *factors, *map(Cell.get, sums))
                        for total, result in zip(sums, results):
                            total.set(result)


def _counts(tiles: Tiles, product: Product, at: Point) -> Scalar:
    return tiles.exists([product.summed], at) & tiles.scalar(product.mask, at)


def _to_tf32(value: Scalar) -> Scalar:
    return value.code.pure_ptx("cvt.rna.tf32.f32 $0, $1;", U32, value)


def _packed(low: Scalar, high: Scalar) -> Scalar:
    return low.cast(U32) | high.cast(U32) << U16.bits


def _left(tiles: Tiles, product: Product, point: Point, pairs: _Pairs) -> list[Scalar]:
    """One row's four terms: a word for each pair, or in TF32 for each term."""
    factor, words = product.left if product.precision == TF32 else narrowed(product.left), []
    for pair in pairs:
        ats = [{**point, product.summed: term} for term in pair]
        low, high = (_counts(tiles, product, at).select(tiles.scalar(factor, at), 0) for at in ats)
        if product.precision == TF32:
            words += [_to_tf32(low), _to_tf32(high)]
        elif factor.dtype == "float32":
            words.append(tiles.code.pure_ptx("cvt.rn.bf16x2.f32 $0, $1, $2;", U32, high, low))
        else:
            words.append(_packed(low, high))
    return words


def _right(tiles: Tiles, product: Product, point: Point, pairs: _Pairs, column: Coordinate) -> list[list[Scalar]]:
    """For each half of 16 columns, words that match those of `_left`."""
    squares = [_square(tiles, product, load, point, pairs, column) for load in product.right]
    words = squares[0]
    if product.precision == TF32:
        words = [_widened(product, pieces, shift) for pieces in zip(*squares) for shift in (0, U16.bits)]
    return [words[: len(words) // 2], words[len(words) // 2 :]]


def _widened(product: Product, words: Sequence[Scalar], shift: int) -> Scalar:
    """In TF32, the term that lies `shift` bits up in a word of each piece of the right factor."""
    halves = [(word >> shift).cast(U16) for word in words]
    if len(halves) == 2:
        return _to_tf32(_packed(low=halves[1], high=halves[0]).bitcast(F32))
    return scalars.from_half(halves[0], product.right[0].dtype).bitcast(U32)


def _square(
    tiles: Tiles, product: Product, load: Load, point: Point, pairs: _Pairs, column: Coordinate
) -> list[Scalar]:
    """The wanted terms of a square of 16, as four of 8. Each lane points to a row of one of those."""
    code, memory, term = tiles.code, tiles.memory(load.buffer), pairs[0][0]
    transposed = stride(memory, load.index, product.columns) == 1
    row, down, across = (tiles.indexer.thread_bits(bits) for bits in ((0, 1, 2), (3,), (4,)))
    at = {
        **point,
        product.summed: dataclasses.replace(term, value=term.origin.plus(down, _SIDE).plus(row, transposed)),
        product.columns: dataclasses.replace(column, value=column.origin.plus(across, _SIDE).plus(row, not transposed)),
    }
    base, shift = tiles.mover.address(memory, tiles.offset(load, at))
    template = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * transposed}.shared.b16 {{$0, $1, $2, $3}}, [$4+{shift}];"
    inside = [tiles.indexer.less(at[axis].origin, Affine((), end)) for axis, end in tiles.padded(load).items()]
    words = code.ptx(template, [U32] * 4, base, when=code.all(inside))
    if product.mask is TRUE:
        return words
    return [word & _wanted(tiles, product, point, pairs[n % 2]) for n, word in enumerate(words)]


def _wanted(tiles: Tiles, product: Product, point: Point, pair: Sequence[Coordinate]) -> Scalar:
    """Clears the terms that none of the warp's rows counts in this turn: a zero on the left would not stop a NaN."""
    code, at = tiles.code, {**point, product.rows: point[product.rows].peers[0], product.summed: pair[0]}
    name = "wanted", pair[0], *key(product.mask, at)
    if isinstance(known := tiles.known.get(name), Scalar):
        return known
    with code.at_start():
        same_terms = code.typed(_FIRST_OF_EACH_GROUP, U32) << (code.thread & _GROUP_LANES - 1).cast(U32)
    wanted = code.typed(0, U32)
    for term, half in zip(pair, _HALF_MASKS):
        ats = [{**point, **row, product.summed: term} for row in all_points(around(point, [product.rows]))]
        counted = code.any(
            tiles.exists([product.rows], at) & tiles.has_turn(at) & _counts(tiles, product, at) for at in ats
        )
        (votes,) = code.ptx(f"vote.sync.ballot.b32 $0, $1, {ALL_LANES:#x};", [U32], counted)
        wanted |= (votes & same_terms).ne(0).select(code.typed(half, U32), 0)
    tiles.known[name] = wanted
    return wanted
