"""Turns gathers and scatters whose lanes lie near each other, at known distances, into whole vectors and shuffles.

With four lanes, `x[i + 2 * lane]` takes lanes 0 and 2 of `x[i + lane]`, and 1 and 3 of `x[i + 3 + lane]`.
That serves narrow rows that follow each other, and short rows that are rolled or padded.
"""

import functools
from collections.abc import Iterator, Mapping, Sequence

from jaxfold._cpu.costs import is_known, most_windows, target_of
from jaxfold._cpu.shuffles import picked, shuffle
from jaxfold._ir.algebra import TRUE, add, both, cast, div, is_op, lt, offset_terms, op, rem, select, stride
from jaxfold._ir.nodes import INDEX, Assign, Axis, Const, Expr, Kernel, Load, Store
from jaxfold._ir.rewrite import substitution, with_assignments, with_expressions

_MASKING_BYTES = 64  # Narrower vectors are slow to store in part.


def shuffle_near_lanes(kernel: Kernel) -> Kernel:
    assert kernel.lane is not None
    near = _Near(kernel.lane)
    loading = with_expressions(kernel, lambda node: near.load(node) if isinstance(node, Load) else node)
    if kernel.limits.vector_bytes < _MASKING_BYTES:
        return loading
    return with_assignments(loading, lambda each: [Assign(tuple(s for old in each.stores for s in near.store(old)))])


def _tests(mask: Expr | None) -> list[Expr]:
    if mask is not None and is_op(mask, "and"):
        return [test for child in mask.children for test in _tests(child)]
    return [] if mask is None else [mask]


class _Near:
    def __init__(self, lane: Axis) -> None:
        self._lane, self._width = lane, lane.extent
        self._at = [substitution({lane: Const(number, INDEX)}) for number in range(lane.extent)]

    def _offsets(self, access: Load) -> Mapping[int, int]:
        """Of each lane that takes part, from the lowest. There are none unless all are known, and lie near."""
        if not access.axes or stride(access.buffer, access.index, self._lane) in (-1, 0, 1):
            return {}
        terms = {term: n for term, n in offset_terms(access.buffer, access.index).items() if term and term.axes}
        live = both(*(test for test in _tests(access.mask) if test.axes))
        if not all(map(is_known, (live, *terms))):
            return {}
        values = [[at(expr) for expr in (live, *terms)] for at in self._at]
        known = [[each.value for each in row if isinstance(each, Const)] for row in values]
        if any(len(row) <= len(terms) for row in known):
            return {}
        found = {n: sum(a * b for a, b in zip(row[1:], terms.values())) for n, row in enumerate(known) if row[0]}
        offsets = {number: offset - min(found.values()) for number, offset in found.items()}
        return offsets if len(self._starts(offsets)) <= most_windows(self._width) else {}

    def _starts(self, offsets: Mapping[int, int]) -> list[int]:
        """Of the fewest vectors that hold all the offsets."""
        starts: list[int] = []
        for offset in sorted(offsets.values()):
            starts += [offset] * (not starts or offset >= starts[-1] + self._width)
        return starts

    def _window(self, access: Load, offsets: Mapping[int, int], start: int, lanes: Expr) -> Load:
        """The vector that begins `start` past the lowest lane. It may run on into later rows."""
        first, *rest = map(self._at[min(offsets, key=offsets.__getitem__)], access.index)
        carry, index = add(self._lane, start), list[Expr]()
        for own, size in zip(rest[::-1], access.buffer.shape[::-1]):
            carry, index = div(add(own, carry), size), [rem(add(own, carry), size), *index]
        mask = both(lanes, *(test for test in _tests(access.mask) if not test.axes))
        return Load(access.buffer, (add(first, carry), *index), None if mask is TRUE else mask, access.version)

    def load(self, access: Load) -> Expr:
        """Whatever lies between two elements of an array may be read too."""
        if not (offsets := self._offsets(access)):
            return access
        width, span = self._width, max(offsets.values()) + 1
        starts = [min(start, max(span - width, 0)) for start in self._starts(offsets)]
        lanes = lt(cast(self._lane, "int32"), span) if span < width else TRUE

        def place(offset: int) -> int:
            return next(n * width + offset - start for n, start in enumerate(starts) if offset < start + width)

        windows = [self._window(access, offsets, start, lanes) for start in starts]
        value = picked(windows, [place(offsets.get(number, 0)) for number in range(width)])
        return select(access.mask if len(offsets) < width else None, value, 0)

    def store(self, store: Store) -> Iterator[Store]:
        if not (offsets := self._offsets(target_of(store))):
            yield store
        sources = {offset: number for number, offset in offsets.items()}
        for start in self._starts(offsets):
            lanes = [sources.get(start + number) for number in range(self._width)]
            to = self._window(target_of(store), offsets, start, self._only([lane is not None for lane in lanes]))
            moved = functools.partial(shuffle, pattern=[lane or 0 for lane in lanes])
            yield Store(
                to.buffer, to.index, moved(store.value, store.value) if store.value.axes else store.value, to.mask
            )

    def _only(self, flags: Sequence[bool]) -> Expr:
        bits = Const(sum(flag << number for number, flag in enumerate(flags)), "int32")
        return TRUE if all(flags) else op("ne", op("and", op("shr", bits, cast(self._lane, "int32")), 1), 0)
