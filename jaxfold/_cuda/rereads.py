"""Holds a tile of an input that several statements read, such as the row of a softmax, so that it is loaded once.

One that could only be held in global memory is better read where it is.
"""

import collections
import dataclasses
from collections.abc import Sequence

from jaxfold._ir.algebra import as_contraction
from jaxfold._ir.nodes import (
    Assign,
    Axis,
    Buffer,
    Control,
    Expr,
    Kernel,
    Load,
    Reduce,
    Statement,
    Store,
    itemsize,
    nodes,
    points,
)
from jaxfold._ir.rewrite import (
    in_order,
    pattern,
    rewriter,
    substitution,
    with_assignments,
    with_expressions,
    with_stores,
)

HELD_BYTES = 256  # For each thread. With more, too few registers would be left to work with.


def hold_rereads(kernel: Kernel) -> Kernel:
    """The factors of a matrix product are left alone, since threads need different parts of them in each statement."""
    if any((product := as_contraction(node)) and product.reuse > 1 for node in nodes(kernel.expressions)):
        return kernel
    return dataclasses.replace(kernel, body=_with_copies(kernel.body, kernel.config.threads * HELD_BYTES))


def _with_copies(body: Sequence[Statement], room: int) -> list[Statement]:
    stand_ins: dict[object, Axis] = {}
    readers = collections.defaultdict[object, list[tuple[Assign, Load]]](list)
    for statement in (statement for statement in body if isinstance(statement, Assign)):
        for load in nodes(statement.expressions):
            if isinstance(load, Load) and load.axes and _is_direct(load):
                readers[pattern([load], stand_ins)].append((statement, load))

    copies, replacements = collections.defaultdict[Statement, list[Statement]](list), dict[Expr, Expr]()
    for (first, load), *later in readers.values():
        if later and (size := points(load.axes) * itemsize(load.dtype)) <= room:
            room -= size
            held = Buffer(tuple(axis.extent for axis in in_order([load])), load.dtype, "local")
            copies[first].append(Assign((Store(held, in_order([load]), load),)))
            replacements |= {each: Load(held, in_order([each])) for _, each in [(first, load), *later]}

    result, rewrite = list[Statement](), rewriter(replacements.get)
    for each in body:
        if isinstance(each, Control):
            result.append(dataclasses.replace(each, body=_with_copies(each.body, room)))
        else:
            result += [*copies[each], with_stores(each, rewrite) if isinstance(each, Assign) else each]
    return result


def without_copies(kernel: Kernel, stores: Sequence[Store]) -> Kernel:
    """Drops those of the stores, each its buffer's only one, that copy a whole tile of an input."""
    copies = {
        store.buffer: store
        for store in stores
        if isinstance(load := store.value, Load) and _is_direct(load) and (store.mode, store.mask) == ("set", None)
        if all(isinstance(axis, Axis) and not axis.count for axis in store.index)
    }
    for load in (node for node in nodes(kernel.expressions) if isinstance(node, Load) and node.mask):
        copies.pop(load.buffer, None)

    def original(node: Expr) -> Expr:
        if isinstance(node, Load) and (store := copies.get(node.buffer)):
            return substitution(dict(zip(store.index, node.index)))(store.value)
        return node

    def kept(statement: Assign) -> list[Statement]:
        others = tuple(store for store in statement.stores if store.buffer not in copies)
        return [Assign(others)] * bool(others)

    return with_expressions(with_assignments(kernel, kept), original) if copies else kernel


def _is_direct(load: Load) -> bool:
    """Whether it reads an input at an address that needs no other load."""
    return load.buffer.kind == "input" and not any(isinstance(node, Load | Reduce) for node in nodes(load.children))
