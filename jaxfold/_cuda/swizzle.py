"""How a `Factor` lies in shared memory: as `wgmma` wants it, which also spares `ldmatrix` all bank conflicts.

Its rows are cut into panels of 128, 64 or 32 bytes, the widest that divide them, and a panel holds that much of every
row. Within 8 rows of a panel, chunks of 16 bytes change places. At 128 bytes, chunk `c` of row `r` lies at `c ^ r`:

    row 0:  0 1 2 3 4 5 6 7
    row 1:  1 0 3 2 5 4 7 6
    row 2:  2 3 0 1 6 7 4 5

So chunk 0 of 8 rows meets every bank once. In narrower panels, the 2 or 4 rows that fill a line of 128 bytes agree.

A thread holds terms `2 * c` and `2 * c + 1` of each 8, where a product in TF32 wants `c` and `c + 4`. The order of the
terms is free as long as both factors agree on it, so each 8 lie in the order 0 2 4 6 1 3 5 7.
"""

import math
from collections.abc import Sequence

from jaxfold._cuda.indices import Affine, Indexer
from jaxfold._cuda.survey import VECTOR_BYTES
from jaxfold._ir.nodes import Buffer, itemsize

LINE_BYTES = 128
ROWS = 8
ALIGNMENT = ROWS * LINE_BYTES  # The hardware finds the row in the bits of an address.


def panel_bytes(row: int, dtype: str) -> int:
    return math.gcd(row * itemsize(dtype), LINE_BYTES)


def interleaved(indexer: Indexer, term: Affine) -> Affine:
    """The place of a term in a row of TF32."""
    eights, rest = indexer.divided(term, 8)
    pair, member = indexer.divided(rest, 2)
    return pair.plus(member, 4).plus(eights, 8)


def offset(indexer: Indexer, memory: Buffer, index: Sequence[Affine]) -> Affine:
    """In elements. The last index counts places."""
    *outer, row, column = index
    size, width = itemsize(memory.dtype), panel_bytes(memory.shape[-1], memory.dtype)
    panel, in_panel = indexer.divided(column, width // size)
    chunk, in_chunk = indexer.divided(in_panel, VECTOR_BYTES // size)
    turn, _ = indexer.divided(indexer.divided(row, ROWS)[1], LINE_BYTES // width)
    if turn != Affine():
        chunk = Affine.of(indexer.scalar(chunk) ^ indexer.scalar(turn))
    total = in_chunk.plus(chunk, VECTOR_BYTES // size).plus(row.plus(panel, memory.shape[-2]), width // size)
    for position, pitch in zip(outer, memory.strides):
        total = total.plus(position, pitch)
    return total
