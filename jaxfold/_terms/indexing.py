"""The element of an operation's result at an index, in terms of the elements of its inputs.

Shape operations only change the index. Where a reshape cuts through an axis, the axis is refined: the element `n` of
`logits.reshape(6 * 50, V)` is asked for again as `ravel(b, t)`, so that it is `logits[b, t]` with no division.
"""

import functools
import math
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._jaxpr.equations import CUSTOM_RULES
from jaxfold._loop.dims import view_dimensions
from jaxfold._loop.slicing import ELEMENTWISE, Entangled
from jaxfold._terms.graph import Operation, Wire
from jaxfold._terms.term import (
    INT,
    PLAIN,
    ZERO,
    Term,
    all_of,
    constant,
    converted,
    digits,
    make,
    new_axis,
    points_of,
    ravelled,
    select,
)
from jaxfold._types import Shape

T = TypeVar("T")
Position = tuple[Term, ...]  # An index for each dimension.
Lookup = Callable[[Wire, Position], Term]

COPIES = {"copy", "name", "pvary"}
VIEWS = {"broadcast_in_dim", "reshape", "squeeze", "transpose", "rev", "tile"} | COPIES
PICKS = {"slice", "dynamic_slice", "gather", "split", "unstack"}
JOINS = {"concatenate", "stack", "pad"}
REDUCTIONS = {"argmax", "argmin"} | {f"reduce_{op}" for op in ("and", "max", "min", "or", "prod", "sum")}
POINTWISE = ELEMENTWISE | {"bitcast_convert_type"} | CUSTOM_RULES
_INDEXABLE = VIEWS | PICKS | JOINS | REDUCTIONS | POINTWISE | {"dot_general", "iota"}


class _Refine(Exception):
    def __init__(self, axis: Term, inner: int) -> None:
        self.axis, self.inner = axis, inner


def with_new_axes(owner: Hashable, shape: Shape, build: Callable[[Position], T], whole: Sequence[int] = ()) -> T:
    """`build(index)` with new axes for each dimension, as many as its reshapes need. Those in `whole` get just one."""
    index = [[new_axis((owner, dim), size, may_split=dim not in whole)] for dim, size in enumerate(shape)]
    while True:
        try:
            return build(tuple(map(ravelled, index)))
        except _Refine as wanted:
            old, own = wanted.axis, next((axes for axes in index if wanted.axis in axes), None)
            if own is None:
                raise
            extents = enumerate([old.extent // wanted.inner, wanted.inner])
            own[own.index(old) : own.index(old) + 1] = [new_axis((old.params[0], n), size) for n, size in extents]


def can_index(node: Operation) -> bool:
    """Whether `element` may take it. A custom rule can still turn out to be `Entangled`."""
    wires = (*node.inputs, *node.outputs)
    if (node.name not in _INDEXABLE and not node.spelled) or node.eqn.effects or not all(wire.size for wire in wires):
        return False
    if any(size >= 2**31 for wire in wires for size in wire.shape):
        return False
    if not node.spelled and any(jnp.issubdtype(wire.dtype, jax.dtypes.extended) for wire in wires):
        return False
    if node.name in POINTWISE:
        shape = node.outputs[0].shape
        fits = lambda own: not own or (len(own) == len(shape) and all(a in (1, b) for a, b in zip(own, shape)))
        return all(fits(wire.shape) for wire in node.inputs) and all(wire.shape == shape for wire in node.outputs)
    return node.name != "pad" or not any(interior for *_, interior in node.params["padding_config"])


def stored(wire: Wire, index: Position) -> Term:
    """An element that is read from memory, unless the array is a constant with a formula."""
    known = wire.known if wire.size == max(wire.shape, default=1) else None
    if known is not None and known.size == 1:
        return constant(known.reshape(()), wire.dtype)
    if known is not None and wire.dtype.kind == "i" and np.all(np.diff(known.ravel().astype(np.int64)) == 1):
        return make("add", converted(index[wire.shape.index(wire.size)], wire.dtype), int(known.flat[0]))
    return Term("load", index, (wire,), wire.dtype)


def element(wire: Wire, index: Position, read: Lookup, outer: Collection[Term] = ()) -> Term:
    """`wire[index]`, for a result of a node that one `can_index`. Custom rules are for `rules.py`.

    Along the `outer` axes, one element is computed at a time.
    """
    assert wire.node is not None
    node, name, params, number = wire.node, wire.node.name, wire.node.params, wire.node.outputs.index(wire)
    first = node.inputs[0] if node.inputs else wire
    match name:
        case _ if name in COPIES:
            return read(node.inputs[number], index)
        case _ if name in POINTWISE:
            return _pointwise(node, number, [read(each, spread(each, index)) for each in node.inputs])
        case _ if name in REDUCTIONS or name == "dot_general":
            return with_new_axes(
                node, summed_shape(node), lambda inner: reduction(node, index, inner, read), unsplit(node)
            )
        case "iota":
            return converted(index[params["dimension"]], wire.dtype)
        case _ if node.spelled:
            return read(node.spelled[number], index)
        case "gather":
            return _gathered(node, index, read)
        case "concatenate":
            return _joined(node, index, read, outer)
        case "stack":
            along, rest = index[params["axis"]], without(index, [params["axis"]])
            choices = range(along.span[0], along.span[1] + 1)
            return make("select_n", make("sub", along, choices[0]), *(read(node.inputs[n], rest) for n in choices))
        case "pad":
            moved = [make("sub", i, low) for i, (low, _, _) in zip(index, params["padding_config"])]
            inside = all_of(map(is_within, moved, first.shape))
            return select(inside, read(first, tuple(map(clipped, moved, first.shape))), read(node.inputs[1], ()))
    return read(first, tuple(_moved(node, number, index, read)))


def _moved(node: Operation, number: int, index: Position, read: Lookup) -> Sequence[Term]:
    """Where an element of the result lies in the first input."""
    params, source, shape = node.params, node.inputs[0], node.outputs[number].shape
    match node.name:
        case "broadcast_in_dim":
            return spread(source, [index[dim] for dim in params["broadcast_dimensions"]])
        case "transpose":
            return [index[params["permutation"].index(dim)] for dim in range(len(index))]
        case "reshape" | "squeeze":
            order = list((node.name == "reshape" and params["dimensions"]) or range(len(source.shape)))
            found = reshaped(index, shape, [source.shape[dim] for dim in order])
            return [found[order.index(dim)] for dim in range(len(order))]
        case "tile":
            pairs = zip(index, shape, source.shape)
            return [reshaped([i], [full], [full // size, size])[1] for i, full, size in pairs]
        case "rev":
            return [make("sub", shape[dim] - 1, i) if dim in params["dimensions"] else i for dim, i in enumerate(index)]
        case "slice":
            strides = params["strides"] or [1] * len(index)
            return [
                make("add", make("mul", i, step), at) for i, step, at in zip(index, strides, params["start_indices"])
            ]
        case "dynamic_slice":
            rooms = (full - size + 1 for full, size in zip(source.shape, shape))
            return [make("add", i, clipped(read(at, ()), room)) for i, at, room in zip(index, node.inputs[1:], rooms)]
        case "split":
            start = int(sum(params["sizes"][:number]))
            return [make("add", i, start) if dim == params["axis"] else i for dim, i in enumerate(index)]
    return interleaved(index, [params["axis"]], [constant(number, INT)])  # `unstack`.


def without(items: Sequence[T], dims: Sequence[int]) -> tuple[T, ...]:
    return tuple(items[dim] for dim in view_dimensions(len(items), tuple(dims)))


def interleaved(index: Sequence[Term], dims: Sequence[int], extra: Sequence[Term]) -> Position:
    """`index` with the components `extra` put in at `dims`."""
    given, rest = dict(zip(dims, extra, strict=True)), iter(index)
    return tuple(given[dim] if dim in given else next(rest) for dim in range(len(index) + len(given)))


def spread(wire: Wire, index: Sequence[Term]) -> Position:
    """The index into an array that is broadcast."""
    return tuple(ZERO if size == 1 else i for i, size in zip(index, wire.shape))


def is_within(index: Term, extent: int) -> Term:
    below = [make("lt", index, extent)] if extent <= jnp.iinfo(index.dtype).max else []
    return all_of([make("ge", index, 0), *below])


def clipped(index: Term, extent: int) -> Term:
    """The nearest index that is in range, for an integer of any type."""
    highest = min(extent - 1, jnp.iinfo(index.dtype).max)
    return converted(make("min", make("max", index, 0), highest), INT) if highest else ZERO


def reshaped(index: Sequence[Term], shape: Sequence[int], wanted: Sequence[int]) -> list[Term]:
    """The index into an array of the shape `wanted` that has the same number in row-major order."""
    # Each digit of that number, with its base.
    parts = [part for i, size in zip(index, shape) if size > 1 for part in _digits_with_bases(i, size)]
    found = []
    for size in reversed(wanted):
        own: list[tuple[Term, int]] = []
        while (missing := size // math.prod(base for _, base in own)) > 1:
            digit, base = parts.pop()
            while missing % base and base % missing:  # As from [4, 6] to [3, 8]: no digit ends where a dimension does.
                digit, base = _number([higher := parts.pop(), (digit, base)]), base * higher[1]
            if base > missing:
                if digit.op == "axis" and digit.extent == base and digit.params[2]:
                    raise _Refine(digit, missing)
                parts.append((make("div", digit, missing), base // missing))
                digit, base = make("rem", digit, missing), missing
            own.insert(0, (digit, base))
        found.append(_number(own))
    return found[::-1]


def _digits_with_bases(index: Term, size: int) -> list[tuple[Term, int]]:
    axes = digits(index)
    return [(axis, axis.extent) for axis in axes] if axes and points_of(axes) == size else [(index, size)]


def _number(parts: Sequence[tuple[Term, int]]) -> Term:
    if all(digit.op == "axis" and digit.extent == base for digit, base in parts):
        return ravelled([digit for digit, _ in parts])
    if math.prod(base for _, base in parts) >= 2**31:
        raise Entangled
    return functools.reduce(
        lambda total, part: make("add", make("mul", total, part[1]), part[0]), parts[1:], parts[0][0]
    )


def _pointwise(node: Operation, number: int, args: list[Term]) -> Term:
    name, dtype = "add" if node.name == "add_any" else node.name, node.outputs[number].dtype
    if name == "convert_element_type":
        return converted(args[0], dtype)
    if name in PLAIN and all(value is None for value in node.params.values()):
        return make(name, *args)
    return Term(name, args, (node.eqn.primitive, tuple(node.params.items()), number), dtype)


def summed_shape(node: Operation) -> Shape:
    """The sizes of the dimensions that a reduction or a dot goes through."""
    dims = node.params["dimension_numbers"][0][0] if node.name == "dot_general" else node.params["axes"]
    return tuple(node.inputs[0].shape[dim] for dim in dims)


def unsplit(node: Operation) -> Sequence[int]:
    """Which of those must stay one axis, as the result is a position along it."""
    return [0] * node.name.startswith("arg")


def operand_indices(node: Operation, index: Position, inner: Position) -> list[Position]:
    """Into each input of a reduction or a dot, for one element of the result and one place `inner` in its sum."""
    if node.name != "dot_general":
        return [interleaved(index, node.params["axes"], inner)]
    (left_sum, right_sum), (left_batch, right_batch) = node.params["dimension_numbers"]
    given, middle = [*index[: len(left_batch)], *inner], len(node.inputs[0].shape) - len(left_sum)
    return [
        interleaved(index[len(left_batch) : middle], [*left_batch, *left_sum], given),
        interleaved(index[middle:], [*right_batch, *right_sum], given),
    ]


def reduction(node: Operation, index: Position, inner: Position, read: Lookup) -> Term:
    operands = list(map(read, node.inputs, operand_indices(node, index, inner)))
    axes, dtype = tuple(axis for i in inner for axis in i.axes), node.outputs[0].dtype
    if node.name == "dot_general":
        return Term("dot", operands, (axes, node.params["precision"]), dtype)
    if not axes:
        return constant(0, dtype) if node.name.startswith("arg") else operands[0]
    return Term("reduce", operands, (axes, node.name.removeprefix("reduce_")), dtype)


def gather_starts(node: Operation, index: Position, read: Lookup) -> tuple[Position, Term]:
    """Where an element of a gather lies in the operand, and whether its window was in range."""
    (source, indices), numbers, sizes = node.inputs, node.params["dimension_numbers"], node.params["slice_sizes"]
    batch = without(index, numbers.offset_dims)
    paired = {dim: batch[n] for dim, n in zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims)}
    fixed = dict.fromkeys(numbers.collapsed_slice_dims, ZERO) | paired
    place = list(interleaved([index[dim] for dim in numbers.offset_dims], list(fixed), list(fixed.values())))
    inside = []
    for n, dim in enumerate(numbers.start_index_map):
        start, room = read(indices, (*batch, constant(n, INT))), source.shape[dim] - sizes[dim] + 1
        place[dim] = make("add", place[dim], clipped(start, room))
        inside += [is_within(start, room)] * (node.params["mode"] == lax.GatherScatterMode.FILL_OR_DROP)
    return tuple(place), all_of(inside)


def filled(node: Operation, inside: Term, found: Term) -> Term:
    return found if inside.value else select(inside, found, node.params["fill_value"])


def _gathered(node: Operation, index: Position, read: Lookup) -> Term:
    place, inside = gather_starts(node, index, read)
    return filled(node, inside, read(node.inputs[0], place))


def _joined(node: Operation, index: Position, read: Lookup, outer: Collection[Term]) -> Term:
    dim = node.params["dimension"]
    along, sizes = index[dim], [wire.shape[dim] for wire in node.inputs]
    piece = lambda wire, i: read(wire, (*index[:dim], i, *index[dim + 1 :]))
    if along.op == "axis" and along not in outer:
        axes = tuple(new_axis((node, n), size, may_split=False) for n, size in enumerate(sizes))
        return Term("concat", [along, *map(piece, node.inputs, axes)], (axes,), node.outputs[0].dtype)
    found = None
    for wire, size, start in zip(node.inputs, sizes, np.cumsum([0, *sizes]).tolist()):
        if along.span[0] < start + size and along.span[1] >= start:
            own = piece(wire, clipped(make("sub", along, start), size))
            found = own if found is None else select(make("lt", along, start), found, own)
    assert found is not None
    return found
