"""Reductions: within each thread, then across lanes, then across warps."""

import functools
import itertools
from collections.abc import Sequence

from jaxfold._cuda import lanes, scalars, tensor_cores
from jaxfold._cuda.code import Scalar
from jaxfold._cuda.layout import LANE_BITS, Spread
from jaxfold._cuda.points import Point, all_points, around, key, unrolled
from jaxfold._cuda.routine import PRED, S32, U32
from jaxfold._cuda.tiles import Tiles
from jaxfold._ir.algebra import as_contraction, neutral
from jaxfold._ir.nodes import Reduce, is_float


def reduce(tiles: Tiles, node: Reduce, point: Point) -> None:
    """Every thread that holds a point gets the same bits for it."""
    spreads = {axis: point[axis].spread for axis in node.axes}
    if product := tiles.layout.product(node, spreads):
        tensor_cores.multiply(tiles, node, product, point)
        return
    points, spread = all_points(around(point, node.axes)), tiles.layout.summed(node, spreads)
    together = [each for each in tiles.beside(node) if key(each, point) not in tiles.known]
    for each, totals in zip(together, _within_thread(tiles, together, spread, points)):
        tiles.known.update(zip((key(each, at) for at in points), _across_threads(tiles, each, spread, totals)))


def _within_thread(
    tiles: Tiles, together: Sequence[Reduce], spread: Spread, points: Sequence[Point]
) -> list[list[Scalar]]:
    """One sweep serves all the reductions, so that they share what their terms have in common."""
    code, axis, bodies = tiles.code, together[0].axis, [node.body for node in together]
    totals = [[code.cell(tiles.scalar(neutral(node.op, node.dtype), {})) for _ in points] for node in together]
    with tiles.sweep({axis: spread}, bodies, unrolled(bodies, len(points))) as held:
        for coordinate, (number, outer) in itertools.product(held[axis], enumerate(points)):
            for node, cells in zip(together, totals):
                cells[number].set(_with_term(tiles, node, {**outer, axis: coordinate}, cells[number].get()))
    return [[total.get() for total in cells] for cells in totals]


def _with_term(tiles: Tiles, node: Reduce, at: Point, total: Scalar) -> Scalar:
    left, right, mask = (is_float(node.dtype) and as_contraction(node)) or (None, None, None)
    counts = tiles.exists([node.axis], at) & tiles.holds(mask, at)
    if counts is tiles.code.false:
        return total
    if left and right:
        return scalars.added_if(counts, total, tiles.scalar(left, at), tiles.scalar(right, at))
    term, is_first = tiles.scalar(node.body, at), total is tiles.scalar(neutral(node.op, node.dtype), {})
    return counts.select(term if is_first else scalars.apply(node.op, total, term), total)


def _across_threads(tiles: Tiles, node: Reduce, spread: Spread, totals: list[Scalar]) -> list[Scalar]:
    combine = functools.partial(scalars.apply, node.op)
    if spread.bits and not node.axes and node.dtype == "bool" and node.op != "xor":
        (total,) = tiles.code.ptx(f"bar.red.{node.op}.pred $0, 0, $1;", [PRED], *totals)
        return [lanes.all_of_warp(total) if tiles.layout.has_products else total]
    lane_bits = [bit for bit in spread.bits if bit < LANE_BITS]
    if len(lane_bits) == LANE_BITS and totals[0].kind in (S32, U32) and node.op in ("min", "max"):
        totals, lane_bits = [lanes.of_warp(node.op, total) for total in totals], []
    for bit in lane_bits:
        totals = [combine(total, lanes.shuffled(total, bit)) for total in totals]
    if warp_bits := [bit for bit in spread.bits if bit >= LANE_BITS]:
        gathered = lanes.across_warps(totals, warp_bits, tiles.layout.threads)
        totals = [functools.reduce(combine, parts) for parts in gathered]
        if tiles.layout.has_products and not node.axes and totals[0].kind == S32:
            # The assembler then knows that branches on it are uniform, and keeps it out of the threads' registers.
            totals = [lanes.of_warp("min", total) for total in totals]
    return totals
