"""How a loop goes through memory, which is what every target's schedule depends on."""

import itertools
import math
from collections.abc import Collection, Iterable

from jax import lax
from jax.core import ShapedArray

from jaxfold._ir.nodes import HALVES
from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.copies import producer, relabels, source, spreads
from jaxfold._jaxpr.dependencies import NO_SOURCES, Dependencies
from jaxfold._jaxpr.equations import INDEXED_READS, MATRIX_SIDE, allows_tf32
from jaxfold._loop.blocks import has_control, is_costly, looked_up, step_operations
from jaxfold._loop.dims import leading, mapped
from jaxfold._loop.inline import equations, loop_equations
from jaxfold._loop.operands import Operand
from jaxfold._loop.spec import Loop, Part
from jaxfold._schedule.planned import Planned

LONG_LIST = 24  # Elements of a state that `keeps_lists`. So many are best updated one point at a time.
_SHORTEST_DOT = 16  # Elements. Fewer are unrolled, and are no more than elementwise work.
_PLACES_PER_STEP = 4  # With more, visiting every place costs more than walking the runs of equal keys.


def arrays(loop: Loop) -> list[Operand]:
    """The operands, then the outputs."""
    return [*loop.operands, *map(Operand, loop.out_avals, loop.out_dims)]


def read_by_step(loop: Loop) -> list[Operand]:
    """Rows that are gathered stand for their tables."""
    step, rows = loop.part("step"), gathered(loop)
    tables = looked_up(step) if rows else ()
    return [loop.operands[number] for number in step.uses if number not in tables] + rows


def gathered(loop: Loop) -> list[Operand]:
    """The rows that each step looks up in a table, as if they lay in an array that the loop walks."""
    step, axes, found = loop.part("step"), range(len(loop.extents)), []
    reads = [eqn for eqn in step.jaxpr.eqns if eqn.primitive in INDEXED_READS and eqn.outvars[0] not in step.stateful]
    if not (reads := [eqn for eqn in reads if math.prod(eqn.params["slice_sizes"]) >= _SHORTEST_DOT]):
        return []
    own_axes = [frozenset(axis for axis in axes if loop.operands[n].dims[axis] is not None) for n in step.uses]
    varying = Dependencies(step.jaxpr, own_axes + [NO_SOURCES] * len(loop.state_avals))
    for eqn in reads:
        table, rows = varying[eqn.invars[0]], aval_of(eqn.outvars[0])
        order = sorted(varying[eqn.outvars[0]], key=lambda axis: (axis in table, axis))
        if axes[-1] in order and axes[-1] not in table:
            shape = (*(loop.extents[axis] for axis in order), *rows.shape)
            found.append(Operand(ShapedArray(shape, rows.dtype), leading(order, len(axes))))
    return found


def looked_up_matrices(loop: Loop) -> set[int]:
    """The operands in which the steps look up matrices, whose sides may be axes of the loop."""
    step, found = loop.part("step"), set()
    for number, var in zip(step.uses, step.jaxpr.invars):
        reads = (eqn for eqn in step.jaxpr.eqns if eqn.primitive in INDEXED_READS)
        operand = loop.operands[number]
        for read in (eqn for eqn in reads if source(step.jaxpr, eqn.invars[0]) is var):
            sides = [*read.params["slice_sizes"], *(operand.value.shape[dim] for dim in mapped(operand.dims))]
            found |= {number} if sum(side >= MATRIX_SIDE for side in sides) > 1 else set()
    return found & looked_up(step)


def sums_outer_products(loop: Planned) -> bool:
    """Whether each step of a loop with a key only adds the product of a column and a row to its place."""
    if not loop.key or loop.repeats or loop.widened or loop.stacked_dims or step_operations(loop) != ["add"]:
        return False
    where = {axis for name, part in loop.functions() if name in ("bounds", "guard") for axis in loop.axes_of(part)}
    if not where <= {*loop.axes_of(loop.part("key"))} == {len(loop.grid)} or is_costly(loop.part("step")):
        return False
    long = [axis for axis, extent in enumerate(loop.grid) if axis not in loop.keyed and extent >= MATRIX_SIDE]
    is_product = any(crosses(read_by_step(loop), *pair) for pair in itertools.combinations(long, 2))
    return is_product and loop.state_avals[0].dtype in ("float32", "float64")


def is_walked(array: Operand) -> bool:
    """Whether it has a part for each step."""
    return bool(mapped(array.dims[-1:]))


def walked(loop: Loop) -> list[Operand]:
    """The operands and outputs that have a part for each step, which it goes through whole."""
    tables = looked_up(loop.part("step"))
    given = [array for number, array in enumerate(arrays(loop)) if is_walked(array) and number not in tables]
    return given + gathered(loop)


def streamed(loop: Loop) -> list[Operand]:
    """The arrays that account for most of the memory traffic."""
    return walked(loop) if loop.length > 1 else arrays(loop)


def stride_along(array: Operand, axis: int) -> int:
    """In elements; 0 if the array lacks the axis."""
    return sum(math.prod(array.value.shape[dim + 1 :]) for dim in mapped([array.dims[axis]]))


def state_elements(loop: Loop) -> int:
    return sum(aval.size for aval in loop.state_avals)


def step_elements(loop: Loop) -> int:
    """Roughly how many elements one step moves at one point, in streams or in its state."""
    return max([1, *(array.view.size for array in streamed(loop)), *(aval.size for aval in loop.state_avals)])


def widest_row(loop: Loop) -> int:
    """The largest array that the threads of a step could share out, gathered ones too; without steps, of the finals."""
    if not loop.length:
        tables = looked_up(loop.part("leave"))
        read = [loop.operands[number].view for number in loop.part("leave").uses if number not in tables]
        shared_out = [view for view in read if view.size not in loop.recomputed]  # A sum in order is one thread's.
        return max([1, *(view.size for view in (*loop.out_views, *shared_out))])
    views = [operand.view for operand in read_by_step(loop) if is_walked(operand)]
    reads = (eqn for eqn in equations(loop.part("step").jaxpr) if eqn.primitive in INDEXED_READS)
    views += [aval_of(eqn.outvars[0]) for eqn in reads]
    return max([1, *(aval.size for aval in (*views, *loop.state_avals, *loop.out_views[loop.final_count :]))])


def work(loop: Planned) -> int:
    """Roughly how many elements the whole loop moves."""
    return loop.walkers * max(1, loop.most_steps) * loop.visits * step_elements(loop)


def step_size(loop: Loop) -> int:
    """Roughly how many operations one step takes at one point."""
    eqns = (eqn for eqn in equations(loop.part("step").jaxpr) if not relabels(eqn))
    return sum(getattr(var.aval, "size", 0) for eqn in eqns for var in eqn.outvars)


def is_scan(loop: Loop) -> bool:
    """Whether its stacked outputs depend on the state, so that cutting it into pieces takes a second pass."""
    count, step = len(loop.state_avals), loop.part("step")
    return any(step.reads([number >= count for number in range(len(step.jaxpr.outvars))]))


def has_dot(loop: Loop) -> bool:
    return is_costly(loop.part("step" if loop.length else "leave")) and step_elements(loop) >= _SHORTEST_DOT


def has_rounded_dot(loop: Loop) -> bool:
    """Whether some dot has 16-bit factors, or float32 ones that may become TF32."""
    dots = (eqn for eqn in loop_equations(loop) if eqn.primitive is lax.dot_general_p)
    types = ((eqn.params, {str(aval_of(factor).dtype) for factor in eqn.invars}) for eqn in dots)
    return any(own <= {*HALVES, *["float32"] * allows_tf32(params)} for params, own in types)


def crosses(read: Collection[Operand], first: int, second: int) -> bool:
    """Whether two axes are a matrix product's rows and columns: the points of each share what the other's read."""

    def has_only(own: int, other: int) -> bool:
        return any(mapped([operand.dims[own]]) and operand.dims[other] is None for operand in read)

    return has_only(first, second) and has_only(second, first)


def is_shared(arrays: Iterable[Operand], axis: int) -> bool:
    """Whether the points along an axis all read the same part of one of these arrays."""
    return any(array.dims[axis] is None for array in arrays)


def may_keep_state(loop: Loop) -> bool:
    """Whether a step ends by choosing between each old leaf and a new one, as an insertion into a short list does."""
    step = loop.part("step")

    def may_keep(old: Atom, new: Atom) -> bool:
        last = producer(step.jaxpr, source(step.jaxpr, new))
        return last is not None and last.primitive is lax.select_n_p and source(step.jaxpr, last.invars[1]) is old

    return all(map(may_keep, step.jaxpr.invars[len(step.uses) :], step.jaxpr.outvars))


def keeps_lists(loop: Loop) -> bool:
    """Whether the state is some rows, which one scalar test against them lets a step change, and no matrix algebra."""
    step = loop.part("step")
    if loop.stacked_dims or not may_keep_state(loop) or has_control(step):
        return False
    choices = filter(None, (producer(step.jaxpr, source(step.jaxpr, leaf)) for leaf in step.jaxpr.outvars))
    tests = [source(step.jaxpr, choice.invars[0], spreads) for choice in choices]
    are_rows = all(max(aval.shape, default=1) == aval.size for aval in loop.state_avals)
    has_algebra = any(eqn.primitive is lax.dot_general_p and step.stateful.reach(eqn.invars) for eqn in step.jaxpr.eqns)
    return are_rows and not has_algebra and all(aval_of(test).size == 1 and test in step.stateful for test in tests)


def rewrites_state(loop: Loop) -> bool:
    """Whether a step makes all its state anew, with no indexed update, whose cost is only what it touches."""
    names = {eqn.primitive.name for eqn in equations(loop.part("step").jaxpr)}
    return not any(name == "dynamic_update_slice" or "scatter" in name for name in names)


def has_ranges(loop: Loop) -> bool:
    """Whether the steps of each place lie next to each other."""
    return loop.sorted and len(loop.keyed) == 1 and not loop.stacked_dims and loop.length > 0


def is_in_place(loop: Loop) -> bool:
    """Whether the tables of a key start as operands and end as finals, so that unvisited places cost nothing."""
    finals = [passed_on(loop.part("leave"), number) for number in range(loop.final_count)]
    tables = [table_operand(loop, leaf) for leaf in range(len(loop.state_avals))]
    return None not in finals and all(table is not None for table in tables)


def visits_few_places(loop: Planned) -> bool:
    """Whether the steps of a loop with a key leave most places alone, and those may stay untouched."""
    return loop.places > _PLACES_PER_STEP * loop.length and is_in_place(loop)


def passed_on(part: Part, result: int) -> int | None:
    """Which argument of the function this result is, if it is one."""
    found = source(part.jaxpr, part.jaxpr.outvars[result])
    same = (n for n, var in enumerate(part.jaxpr.invars) if var is found)
    return next((n for n in same if aval_of(found).shape == part.out_avals[result].shape), None)


def table_operand(loop: Loop, leaf: int) -> Operand | None:
    """The operand that a leaf of the state starts as, if it has a part for every point."""
    enter = loop.part("enter")
    if (argument := passed_on(enter, leaf)) is None:
        return None
    operand = loop.operands[enter.uses[argument]]
    return operand if len(mapped(operand.dims)) == len(loop.grid) else None
