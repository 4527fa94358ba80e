"""Contractions by `mma.sync`. Each step takes 32 bytes of terms: 16 of 16 bits, or 8 in TF32.

Lane `4 * g + c` holds rows `g` and `g + 8` and columns `2 * c` and `2 * c + 1` of the result, and the same of each 8
terms of the left factor. Both are ordinary spreads, so one product's result is the next one's left factor as it stands.
A factor that is stored comes from shared memory by `ldmatrix`.
"""

import contextlib
import functools
import itertools
import operator
from collections.abc import Iterator, Sequence

from jaxfold._cuda import lanes, scalars, swizzle
from jaxfold._cuda.code import Cell, Scalar
from jaxfold._cuda.indices import Affine
from jaxfold._cuda.layout import COLUMNS, LANE_BITS
from jaxfold._cuda.points import Coordinate, Held, Point, key
from jaxfold._cuda.products import Product
from jaxfold._cuda.routine import F32, S32, U32
from jaxfold._cuda.tiles import Tiles
from jaxfold._ir.algebra import TRUE
from jaxfold._ir.nodes import Axis, Expr, Load, Reduce, nodes
from jaxfold._ir.rounding import TF32, narrowed

_SLOTS = COLUMNS.grain  # A thread's share of 16 columns.
_GROUPS = 8  # The values of `g`.
_GROUP_LANES = 4  # The values of `c`.
_SIDE = 8  # The rows of the matrices that `ldmatrix` reads.
_TERMS_IN_A_TURN = 8 * _SLOTS  # A thread's share, where the left factor is made a piece at a time.
Step = Sequence[Sequence[Coordinate]]  # The terms in each of a thread's two words.


def steps(product: Product, terms: Sequence[Coordinate]) -> list[Step]:
    each = 1 if product.precision == TF32 else 2
    words = [terms[n : n + each] for n in range(0, len(terms), each)]
    return [step for step in zip(words[::2], words[1::2]) if step[0][0].origin.constant < product.summed.extent]


def shape_and_types(product: Product, rows: int, columns: int, layouts: str = "") -> str:
    """As instructions spell them."""
    kind = scalars.PTX_HALVES.get(product.precision, TF32)
    return f"m{rows}n{columns}k{8 if kind == TF32 else 16}{layouts}.f32.{kind}.{kind}"


def multiply(tiles: Tiles, node: Reduce, product: Product, point: Point) -> None:
    """Keeps the smaller of the left factor and the result in registers, and makes the other a piece at a time."""
    code, rows, columns = tiles.code, point[product.rows].peers, point[product.columns].peers
    roots, terms = [product.left, product.left_mask], COLUMNS.slots(node.axis.extent)
    if node not in tiles.kept_terms and terms <= len(columns):
        with tiles.sweep({node.axis: COLUMNS}, roots, 2 * terms) as held:
            tiles.kept_terms[node] = held[node.axis]
    if node in tiles.kept_terms:
        first = columns.index(point[product.columns]) // _SLOTS * _SLOTS
        columns = columns[first : first + _SLOTS]
    ats = {(r, c): {**point, product.rows: r, product.columns: c} for r, c in itertools.product(rows, columns)}
    start = tiles.starts.get(node)
    if tiles.turns:  # The assembler would hold all the new sums beside the old ones, but moves no load across this.
        code.ptx(f"bar.warp.sync {lanes.ALL_LANES:#x};", [])
    totals = {pair: code.cell(tiles.scalar(start, at) if start else code.typed(0, F32)) for pair, at in ats.items()}
    if node in tiles.kept_terms:
        _accumulate(tiles, product, point, tiles.kept_terms[node], columns, totals)
    else:
        with tiles.sweep({node.axis: COLUMNS}, roots, _TERMS_IN_A_TURN) as held:
            _accumulate(tiles, product, point, held[node.axis], columns, totals)
    tiles.known.update({key(node, ats[pair]): total.get() for pair, total in totals.items()})


@contextlib.contextmanager
def rows_kept_apart(tiles: Tiles, roots: Sequence[Expr], held: Held) -> Iterator[None]:
    """Keeps a NaN or inf in a right factor from the rows that mask it out.

    Say row 0 sees key 0, row 1 sees keys 0 and 1, and value 1 is NaN. The rows of a warp share the values, so row 0
    would get 0 * NaN. The statement is therefore a loop, in which each row of a warp has its own turn. In that,
    `_wanted` clears the terms that it skips, and only it is stored. The arithmetic is that of the whole warp at once,
    so clean rows keep their bits.
    """
    code, spreads = tiles.code, {axis: coordinates[0].spread for axis, coordinates in held.items()}
    found = (tiles.layout.product(node, spreads) for node in nodes(roots, stop=Reduce) if isinstance(node, Reduce))
    if not (product := next((each for each in found if each and each.rows in each.mask.axes), None)):
        yield
        return
    rows = held[product.rows]
    with code.at_start():
        group = code.thread >> len(COLUMNS.bits) & _GROUPS - 1
    (count,) = code.ptx(f"mov.s32 $0, {_GROUPS * len(rows)};", [S32])
    with code.for_(count, turns=_GROUPS * len(rows)) as turn:
        tiles.turns = {row: turn.eq(group + _GROUPS * n) for n, row in enumerate(rows)}
        yield
        tiles.turns = {}


def _accumulate(
    tiles: Tiles,
    product: Product,
    point: Point,
    terms: Sequence[Coordinate],
    columns: Sequence[Coordinate],
    totals: dict[tuple[Coordinate, Coordinate], Cell],
) -> None:
    rows = point[product.rows].peers
    template = f"mma.sync.aligned.{shape_and_types(product, 16, 8, '.row.col')}.f32 "
    template += "{$0, $1, $2, $3}, {$4, $5, $6, $7}, {$8, $9}, {$10, $11, $12, $13};"
    for step, n in itertools.product(steps(product, terms), range(0, len(columns), _SLOTS)):
        right = _right(tiles, product, {**point, product.columns: columns[n]}, step)
        for two, side in itertools.product(zip(rows[::2], rows[1::2]), (0, 1)):
            own = columns[n + 2 * side : n + 2 * side + 2]
            if own[0].origin.constant < product.columns.extent:
                sums = [totals[row, column] for row in two for column in own]
                factors = [*left_words(tiles, product, point, two, step), *right[2 * side : 2 * side + 2]]
                for total, result in zip(sums, tiles.code.ptx(template, [F32] * 4, *factors, *map(Cell.get, sums))):
                    total.set(result)


def left_words(tiles: Tiles, product: Product, point: Point, rows: Sequence[Coordinate], step: Step) -> list[Scalar]:
    """The first word of each of the two rows, and then the second."""
    if load := product.stored_left:
        words = _fragment(tiles, product, load, product.rows, {**point, product.rows: rows[0]}, step)
        if product.left_mask is TRUE:
            return words
        if product.mask is product.left_mask:
            return [word & _wanted(tiles, product, point, step[n // 2]) for n, word in enumerate(words)]
        ats = ([{**point, product.rows: row, product.summed: term} for term in terms] for terms in step for row in rows)
        return [word & _keeping([tiles.scalar(product.left_mask, at) for at in own]) for word, own in zip(words, ats)]
    return [_left_word(tiles, product, {**point, product.rows: row}, terms) for terms in step for row in rows]


def _left_word(tiles: Tiles, product: Product, point: Point, terms: Sequence[Coordinate]) -> Scalar:
    factor = product.left if product.precision == TF32 else narrowed(product.left)
    ats = ({**point, product.summed: term} for term in terms)
    counts = lambda at: tiles.exists([product.summed], at) & tiles.scalar(product.left_mask, at)
    low, *high = (counts(at).select(tiles.scalar(factor, at), 0) for at in ats)
    if not high:
        return (low if narrowed(factor) is not factor else scalars.apply("tf32", low)).bitcast(U32)
    return scalars.packed([scalars.to_half(x, product.precision) if x.kind == F32 else x for x in (low, *high)])


def _right(tiles: Tiles, product: Product, point: Point, step: Step) -> list[Scalar]:
    """Both words of the first 8 columns, and then those of the next."""
    words = _fragment(tiles, product, product.right, product.columns, point, step)
    if product.mask is TRUE:
        return words
    return [word & _wanted(tiles, product, point, step[n % 2]) for n, word in enumerate(words)]


def _fragment(tiles: Tiles, product: Product, load: Load, side: Axis, point: Point, step: Step) -> list[Scalar]:
    """One step's terms of 16 rows or columns, as four matrices. Each lane points to 16 bytes of one of those."""
    indexer, memory, term, own = tiles.indexer, tiles.memory(load.buffer), step[0][0], point[side]
    name = "fragment", *key(load, {**point, product.summed: term})
    if (*name, 0) not in tiles.known:
        is_turned = load.index[-1] is side
        row, first, second = (indexer.thread_bits(bits) for bits in ((0, 1, 2), (3,), (4,)))
        half, word = (first, second) if side is product.rows else (second, first)
        origin = own.origin.plus(indexer.thread_bits([b for b in own.spread.bits if b >= LANE_BITS]), 2 * _SIDE)
        places = {
            product.summed: term.origin.plus(word, _GROUP_LANES * len(step[0])).plus(row, is_turned),
            side: origin.plus(half, _SIDE).plus(row, not is_turned),
        }
        index = [places[each] if each in places else tiles.affine(each, point) for each in load.index]
        base, shift = tiles.mover.address(memory, swizzle.offset(indexer, memory, index))
        origins = {axis: point[axis].origin for axis in load.axes if axis not in places}
        origins |= {product.summed: term.origin, side: origin}
        inside = tiles.code.all(
            indexer.less(origins[axis], Affine((), end)) for axis, end in tiles.padded(load).items()
        )
        template = f"ldmatrix.sync.aligned.m8n8.x4{'.trans' * is_turned}.shared.b16 {{$0, $1, $2, $3}}, [$4+{shift}];"
        tiles.known.update(
            ((*name, n), x) for n, x in enumerate(tiles.code.ptx(template, [U32] * 4, base, when=inside))
        )
    return [known for n in range(4) if isinstance(known := tiles.known[*name, n], Scalar)]


def _wanted(tiles: Tiles, product: Product, point: Point, terms: Sequence[Coordinate]) -> Scalar:
    """Clears the terms of a word that are masked, in the row whose turn it is: a zero would not stop a NaN."""
    code, first = tiles.code, terms[0].slot // U32.bits * U32.bits
    peers, rows = terms[0].peers[first : first + U32.bits], point[product.rows].peers
    name = "wanted", *key(product.mask, {**point, product.rows: rows[0], product.summed: peers[0]})

    def as_bits(row: Coordinate) -> Scalar:
        ats = ({**point, product.rows: row, product.summed: term} for term in peers)
        flags = (tiles.scalar(product.mask, at).select(code.typed(1 << n, U32), 0) for n, at in enumerate(ats))
        return tiles.has_turn({product.rows: row}).select(functools.reduce(operator.or_, flags), 0)

    if not isinstance(bits := tiles.known.get(name), Scalar):
        bits = functools.reduce(operator.or_, map(as_bits, rows))
        for bit in range(len(COLUMNS.bits), LANE_BITS) if product.rows in product.mask.axes else ():
            bits |= lanes.shuffled(bits, bit)
        tiles.known[name] = bits
    return _keeping([(bits & 1 << term.slot - first).ne(0) for term in terms])


def _keeping(flags: Sequence[Scalar]) -> Scalar:
    """The bits of a word that hold the terms whose flags are set."""
    code, width = flags[0].code, U32.bits // len(flags)
    masks = (flag.select(code.typed((1 << width) - 1 << width * n, U32), 0) for n, flag in enumerate(flags))
    return functools.reduce(operator.or_, masks)
