"""Moving elements between the lanes of vectors."""

from collections.abc import Sequence

from jaxfold._ir.algebra import op
from jaxfold._ir.nodes import Expr, Intrinsic

_QUAD = 4  # Shuffles that stay within 16 bytes are the cheapest.


def shuffle(first: Expr, second: Expr, pattern: Sequence[int]) -> Expr:
    """Picks lanes from two vectors, numbered through both. A single lane is a scalar."""
    return Intrinsic("shuffle", (first, second), first.dtype, tuple(pattern), is_scalar=len(pattern) == 1)


def lane_bits(flags: Expr) -> Expr:
    """A scalar with a bit for each lane of a vector of booleans."""
    return Intrinsic("lane_bits", (flags,), "uint32", is_scalar=True)


def true_lanes(flags: Expr) -> Expr:
    """The numbers of the lanes that hold true, in order, and then anything."""
    return Intrinsic("true_lanes", (flags,), "int32")


def across(name: str, vectors: Sequence[Expr], width: int) -> list[Expr]:
    """Reduces the lanes of each vector to a scalar. Two whose lanes have just been halved go on as one."""
    if vectors[0].dtype == "bool" and name in ("or", "and"):
        return [op("ne", bits, 0) if name == "or" else op("eq", bits, 2**width - 1) for bits in map(lane_bits, vectors)]
    places, distance = [(number, 0) for number in range(len(vectors))], width
    while distance := distance // 2:
        low = [width + lane - distance if lane & distance else lane for lane in range(width)]
        pairs = zip(vectors[::2], [*vectors[1::2], vectors[-1]])
        vectors = [op(name, shuffle(*pair, low), shuffle(*pair, [lane + distance for lane in low])) for pair in pairs]
        places = [(number // 2, lane + number % 2 * distance) for number, lane in places]
    return [shuffle(vectors[number], vectors[number], [lane]) for number, lane in places]


def picked(vectors: Sequence[Expr], places: Sequence[int]) -> Expr:
    """The vector of the elements at these places, which are numbered through all the vectors."""
    width = len(places)
    result = vectors[places[0] // width]
    result = shuffle(result, result, [place % width for place in places])
    for number in list(dict.fromkeys(place // width for place in places))[1:]:
        pattern = [width + place % width if place // width == number else lane for lane, place in enumerate(places)]
        result = shuffle(result, vectors[number], pattern)
    return result


def transposed(rows: Sequence[Expr]) -> list[Expr]:
    """The columns of a square matrix."""
    width, vectors = len(rows), list(rows)
    columns = [list(range(width)) for _ in rows]  # The column that each lane of each vector came from.
    distance = 1
    while distance < width:
        for low in (row for row in range(width) if not row & distance):
            pair, labels = (vectors[low], vectors[low + distance]), columns[low] + columns[low + distance]
            for row, pattern in zip((low, low + distance), _exchange(distance, width)):
                vectors[row], columns[row] = shuffle(*pair, pattern), [labels[lane] for lane in pattern]
        distance *= 2
    return [vector for _, vector in sorted(zip(columns, vectors), key=lambda pair: pair[0])]


def _exchange(size: int, width: int) -> list[list[int]]:
    """Two patterns that deal out the blocks of `size` lanes of two vectors, alternately."""
    group = min(width, max(_QUAD, 2 * size))
    return [
        [
            start + half + block + side + lane
            for start in range(0, width, group)
            for block in range(0, group // 2, size)
            for side in (0, width)
            for lane in range(size)
        ]
        for half in (0, group // 2)
    ]
