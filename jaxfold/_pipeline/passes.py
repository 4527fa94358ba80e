"""The passes of each target, in order. Each is a function from a kernel to a kernel."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

from jaxfold._cpu.diagonals import share_diagonals
from jaxfold._cpu.groups import group_rows
from jaxfold._cpu.maths import expand_maths
from jaxfold._cpu.matrices import arrange_matrices
from jaxfold._cpu.near import shuffle_near_lanes
from jaxfold._cpu.row_results import store_row_results
from jaxfold._cpu.seams import cut_at_seams
from jaxfold._cpu.shifts import shift_in_place
from jaxfold._cpu.target import Cpu
from jaxfold._cpu.unmask import unmask
from jaxfold._cpu.vectorise import vectorise
from jaxfold._cuda.accumulators import accumulate_in_place
from jaxfold._cuda.barriers import add_barriers
from jaxfold._cuda.exponentials import fold_scales
from jaxfold._cuda.fitting import use_tensor_cores
from jaxfold._cuda.gathers import mask_gathers, stage_lookups
from jaxfold._cuda.placement import place
from jaxfold._cuda.prefetch import prefetch
from jaxfold._cuda.rereads import hold_rereads
from jaxfold._cuda.rows import stage_rows
from jaxfold._cuda.strips import cut_strips
from jaxfold._cuda.target import Cuda
from jaxfold._cuda.warpgroups import use_warpgroups
from jaxfold._ir.nodes import Kernel
from jaxfold._ir.rounding import approximate

Pass = Callable[[Kernel], Kernel]


class Passes(NamedTuple):
    of_candidates: Sequence[Pass]  # The target's model judges their result.
    of_winner: Sequence[Pass] = ()


_TILES = group_rows, shift_in_place, cut_at_seams, arrange_matrices, store_row_results
_PRODUCTS = cut_strips, use_tensor_cores, stage_lookups, accumulate_in_place, fold_scales
_THREADS = stage_rows, hold_rereads, place, prefetch, add_barriers, use_warpgroups
PASSES: dict[type, Passes] = {
    Cpu: Passes(_TILES, [share_diagonals, unmask, vectorise, shuffle_near_lanes, expand_maths]),
    Cuda: Passes([approximate, mask_gathers, *_PRODUCTS, *_THREADS]),
}
