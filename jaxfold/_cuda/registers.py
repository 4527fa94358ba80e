"""Which local buffers can live in registers, and for how long each is needed."""

import collections
import math
from typing import NamedTuple

from jaxfold._cuda.factors import Factor
from jaxfold._cuda.layout import Access, Layout, Spread
from jaxfold._cuda.survey import Survey, exchanged, is_plain, size_of
from jaxfold._ir.nodes import INDEX, Axis, Buffer, Const, Expr, For, Load, Map, Store, While, axes_of, nodes, statements
from jaxfold._schedule.space import bits_for

_STATIC_OPERATIONS = ("add", "sub", "mul", "div", "rem", "min", "max")


class Demand(NamedTuple):
    words: float  # In each thread.
    uses: float


def local_uses(layout: Layout) -> dict[Buffer, list[tuple[Access, float]]]:
    uses = collections.defaultdict(list)
    for statement, turns in layout.survey.statements:
        for access in layout.accesses(statement):
            if access.buffer.kind == "local":
                uses[access.buffer].append((access, turns))
    return uses


def lives(survey: Survey) -> dict[Buffer, range]:
    """The statements, by number, over which each buffer must be kept."""
    seen = collections.defaultdict(list)
    loops = []
    for number, (statement, _) in enumerate(survey.statements):
        for access in survey.accesses(statement):
            seen[access.buffer].append(number)
        if isinstance(statement, For | While):
            loops.append(range(number, number + 1 + len(list(statements(statement.body)))))
    found = {}
    for buffer, numbers in seen.items():
        # A buffer that outlives one turn of a loop is also used before or after it.
        first, last = numbers[0], numbers[-1]
        crossed = [loop for loop in loops if (first in loop[1:]) != (last in loop[1:]) or first == loop[0]]
        found[buffer] = range(min([first, *(r[0] for r in crossed)]), max([last, *(r[-1] for r in crossed)]) + 1)
    return found


def could_be_registers(layout: Layout, wide: bool) -> dict[Buffer, Demand]:
    """The buffers whose elements are only used by the threads that hold them."""
    found = {}
    for buffer, uses in local_uses(layout).items():
        holders = {_holders(access, layout.survey) for access, _ in uses}
        if len(holders) == 1 and (spreads := holders.pop()) is not None:
            slots = math.prod(spread.slots(size) for spread, size in zip(spreads, buffer.shape))
            words = slots * max(size_of(buffer.dtype, wide), 2) / 4
            found[buffer] = Demand(words, sum(turns * (1 + isinstance(a.source, Store)) for a, turns in uses))
    return found


def busiest(layout: Layout, wide: bool, budget: int) -> set[Buffer]:
    """The busiest buffers that fit together. Scalars always stay, since conditions and counts read them."""
    candidates, life = could_be_registers(layout, wide), lives(layout.survey)
    if layout.has_products:  # Their tiles are large, and each takes the registers of the one that it is made from.
        life = {buffer: span[:-1] or span for buffer, span in life.items()}
    kept, used = set(), [0.0] * len(layout.survey.statements)
    for buffer, (words, _) in sorted(candidates.items(), key=lambda item: (item[1].words > 2, -item[1].uses)):
        if not buffer.shape or words + max(used[number] for number in life[buffer]) <= budget:
            kept.add(buffer)
            for number in life[buffer]:
                used[number] += words
    return kept


def _holders(access: Access, survey: Survey) -> tuple[Spread, ...] | None:
    """For each dimension, which threads touch which elements, if that is known when compiling."""
    source = access.source
    if isinstance(access.buffer, Factor):
        return None
    if isinstance(source, Store) and (source.mode != "set" or set(access.spreads) != set(axes_of(source.index))):
        return None
    found = []
    for dim, component in enumerate(access.index):
        if (
            isinstance(component, Axis)
            and is_plain(access.buffer, access.index, dim)
            and access.spreads[component].bits
        ):
            found.append(access.spreads[component])
        elif (axis := exchanged(access.buffer, access.index, dim)) and isinstance(source, Load):
            if access.spreads[axis] != Spread(1, tuple(range(bits_for(axis.extent)))):
                return None
            found.append(access.spreads[axis])
        elif all(node in survey.unrolled or _is_static(node, access) for node in nodes([component])):
            found.append(Spread())
        else:
            return None
    return tuple(found)


def _is_static(node: Expr, access: Access) -> bool:
    if isinstance(node, Axis):
        return not access.spreads[node].bits
    return node.dtype == INDEX and (
        isinstance(node, Const) or (isinstance(node, Map) and node.op in _STATIC_OPERATIONS)
    )
