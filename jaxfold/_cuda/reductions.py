"""Reductions: within each thread, then across lanes, then across warps."""

import functools
import itertools
from collections.abc import Sequence

from jaxfold._cuda import lanes, scalars, tensor_cores
from jaxfold._cuda.code import Scalar
from jaxfold._cuda.layout import LANE_BITS, Spread
from jaxfold._cuda.points import Point, all_points, around, key, unrolled
from jaxfold._cuda.routine import PRED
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
    totals, combine = _within_thread(tiles, node, spread, points), functools.partial(scalars.apply, node.op)
    if spread.bits and not node.axes and node.dtype == "bool" and node.op != "xor":
        totals = tiles.code.ptx(f"bar.red.{node.op}.pred $0, 0, $1;", [PRED], *totals)
    else:
        for bit in (bit for bit in spread.bits if bit < LANE_BITS):
            totals = [combine(total, lanes.shuffled(total, bit)) for total in totals]
        if warp_bits := [bit for bit in spread.bits if bit >= LANE_BITS]:
            gathered = lanes.across_warps(totals, warp_bits, tiles.layout.threads)
            totals = [functools.reduce(combine, parts) for parts in gathered]
    tiles.known.update({key(node, at): total for at, total in zip(points, totals)})


def _within_thread(tiles: Tiles, node: Reduce, spread: Spread, points: Sequence[Point]) -> list[Scalar]:
    code = tiles.code
    totals = [code.cell(tiles.scalar(neutral(node.op, node.dtype), {})) for _ in points]
    left, right, mask = (is_float(node.dtype) and as_contraction(node)) or (None, None, None)
    with tiles.sweep({node.axis: spread}, [node.body], unrolled([node.body], len(points))) as held:
        for coordinate, (total, outer) in itertools.product(held[node.axis], zip(totals, points)):
            at = {**outer, node.axis: coordinate}
            counts = tiles.exists([node.axis], at) & tiles.holds(mask, at)
            if counts is code.false:
                continue
            if left and right:
                new = scalars.apply("fma", tiles.scalar(left, at), tiles.scalar(right, at), total.get())
            else:
                new = scalars.apply(node.op, total.get(), tiles.scalar(node.body, at))
            total.set(counts.select(new, total.get()))
    return [total.get() for total in totals]
