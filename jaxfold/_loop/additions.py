"""Finds out whether a step only adds to places of its state, and what it adds where.

    step(h, x) = h.at[corners(x)].add(weights(x))          # 8 corners

is one `Addition` of 8 visits. Its visit `k` computes corner `k` and weight `k` alone. Each leaf is followed from the
step's result back to the state, and nothing else on the way may depend on the state. So the final state is the first
plus a sum of terms, and regrouping that sum is the only change that the users of this analysis make.
"""

import contextlib
import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import Jaxpr, JaxprEqn, Literal, Var

from jaxfold._jaxpr.atoms import Atom, aval_of
from jaxfold._jaxpr.copies import copy_among, keeps_elements, source
from jaxfold._jaxpr.dependencies import dependents
from jaxfold._loop.dims import COUNT, clamp, in_range, index_dtype, mapped, unravel, view_dimensions
from jaxfold._loop.elements import Elements
from jaxfold._loop.inline import equations
from jaxfold._loop.operands import Numbered
from jaxfold._loop.spec import L, Loop, Part, fold_p, scatter_p
from jaxfold._types import Arrays, Shape

_FEW_VISITS = 64  # So many may each compute what all of them need.


class Visit(NamedTuple):
    conditions: Arrays  # It takes place only if all of these hold.
    place: Arrays  # An index along each keyed dimension, which is then in range.
    update: jax.Array  # It has the other dimensions.


@dataclasses.dataclass(frozen=True, eq=False)
class Addition:
    """`count` visits to a leaf that is reshaped to `shape`. With no keyed dimensions, each adds to all of it."""

    shape: Shape
    keyed: tuple[int, ...]
    count: int
    visit: Callable[[Numbered[jax.Array], jax.Array], Visit]  # From the step's inputs and the number of the visit.
    are_separate: bool = True  # Whether a visit costs about its own share of the step, even one that is dropped.
    waste: int = 0  # The elements that a kernel of the step as it is written goes through, and does not change.

    @property
    def touched(self) -> int:
        return self.count * math.prod(size for dim, size in enumerate(self.shape) if dim not in self.keyed)


class _NotAdditive(Exception):
    pass


def additions(loop: Loop) -> list[list[Addition]] | None:
    """Those of each leaf, if a flat fold does nothing but add, and some of it to places."""
    step = loop.part("step")
    if loop.combine or loop.key or loop.stacked_dims or loop.effects:
        return None
    if not any(eqn.primitive in (lax.scatter_add_p, lax.scatter_sub_p, scatter_p) for eqn in equations(step.jaxpr)):
        return None
    try:
        found = [_of_leaf(loop, leaf) for leaf in range(len(loop.state_avals))]
    except (_NotAdditive, RecursionError):
        return None
    return found if any(addition.keyed for own in found for addition in own) else None


def as_summing(loop: L) -> L:
    """A loop that only adds, with the `combine` that says so. Adding -0.0 changes no float, not even a zero."""
    nothing = lambda views: [-jnp.zeros(aval.shape, aval.dtype) for aval in loop.state_avals]
    return loop.replace(identity=nothing, combine=lambda views, first, second: list(map(jnp.add, first, second)))


def _of_leaf(loop: Loop, leaf: int) -> list[Addition]:
    step = loop.part("step")
    if loop.until or not jnp.issubdtype(loop.state_avals[leaf].dtype, jnp.number):
        raise _NotAdditive
    state = step.jaxpr.invars[len(step.uses) :]
    return _Chain(step.jaxpr, state, state[leaf]).to(step.jaxpr.outvars[leaf])


class _Chain:
    """The additions that lead from `root`, one of the inputs `state` of a jaxpr, to its variables. None is zeros."""

    def __init__(self, jaxpr: Jaxpr, state: Sequence[Var], root: Var | None) -> None:
        self.jaxpr, self.state, self.root, self.stateful = jaxpr, state, root, dependents(jaxpr, state)
        self._made: dict[int, tuple[JaxprEqn, int]] = {
            id(var): (eqn, number) for eqn in jaxpr.eqns for number, var in enumerate(eqn.outvars)
        }
        self._found: dict[int, list[Addition]] = {}

    def to(self, atom: Atom) -> list[Addition]:
        if id(atom) not in self._found:
            self._found[id(atom)] = [each for each in self._find(atom) if each.count and math.prod(each.shape)]
        return self._found[id(atom)]

    def _find(self, atom: Atom) -> list[Addition]:
        if atom is self.root or (self.root is None and _is_zero(self._unspread(atom))):
            return []
        if id(atom) not in self._made:
            raise _NotAdditive
        eqn, number = self._made[id(atom)]
        name, first = eqn.primitive.name, eqn.invars[0] if eqn.invars else atom
        is_reshape = name == "reshape" and eqn.params["dimensions"] is None
        if is_reshape or (keeps_elements(eqn) and aval_of(first).dtype == aval_of(atom).dtype):
            return self.to(first)
        if name in ("scatter-add", "scatter-sub"):
            return [*self.to(first), self._scattered(eqn)]
        if name in ("add", "add_any"):
            base, term = eqn.invars[:: -1 if eqn.invars[1] in self.stateful else 1]
            return [*self.to(self._shaped(base, aval_of(atom).shape)), *self._term(term, aval_of(atom).shape)]
        if name == "slice" and self.root is None and set(eqn.params["strides"] or ()) <= {1}:
            whole, starts = aval_of(first).shape, eqn.params["start_indices"]
            return [_cropped(addition, whole, starts, aval_of(atom).shape) for addition in self.to(first)]
        if name == "select_n":
            cases = [self.to(case) for case in eqn.invars[1:]]
            # What was added before the cases parted takes place in any case.
            common = [addition for addition in cases[0] if all(addition in case for case in cases)]
            own = [(n, addition) for n, case in enumerate(cases) for addition in case if addition not in common]
            return [*common, *(self._chosen(addition, first, n, len(cases)) for n, addition in own)]
        if name == "cond" and eqn.params.get("branches_platforms") is None:
            return self._branches(eqn, number)
        if eqn.primitive in (fold_p, scatter_p):
            return self._nested(eqn.params["loop"], eqn.params["loop"].per_operand(eqn.invars), number)
        raise _NotAdditive

    def _unspread(self, atom: Atom) -> Atom:
        return source(self.jaxpr, atom, lambda eqn: eqn.primitive is lax.broadcast_in_dim_p)

    @functools.cached_property
    def _from_zeros(self) -> "_Chain":
        return self if self.root is None else _Chain(self.jaxpr, self.state, None)

    def _shaped(self, atom: Atom, shape: Shape) -> Atom:
        if aval_of(atom).shape != shape:
            raise _NotAdditive
        return atom

    def _elements(self, atom: Atom, dims: Sequence[int] = ()) -> Elements:
        if atom in self.stateful:
            raise _NotAdditive
        return Elements(self.jaxpr, atom, dims)

    def _term(self, term: Atom, shape: Shape) -> list[Addition]:
        """What adding a whole array does. One that is made by adding to zeros, as by `bincount`, is looked into."""
        whole = self._elements(term)
        with contextlib.suppress(_NotAdditive):
            found = self._from_zeros.to(self._shaped(term, shape))
            if any(addition.keyed for addition in found):
                return [_wasting(addition, math.prod(shape)) for addition in found]
        own = shape if self.root is None else aval_of(self.root).shape
        return [
            Addition(own, (), 1, lambda inputs, _: Visit((), (), jnp.broadcast_to(whole(inputs), shape).reshape(own)))
        ]

    def _scattered(self, eqn: JaxprEqn) -> Addition:
        numbers, (shape, _, given) = eqn.params["dimension_numbers"], (aval_of(a).shape for a in eqn.invars)
        batch = [dim for dim in range(len(given)) if dim not in numbers.update_window_dims]
        absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = dict(zip(view_dimensions(len(shape), absent), numbers.update_window_dims))
        sizes = [given[windows[dim]] if dim in windows else 1 for dim in range(len(shape))]
        keyed = tuple(dim for dim in range(len(shape)) if dim not in windows or sizes[dim] != shape[dim])
        # For each keyed dimension, the dimension of the updates that runs along it, if any.
        along = windows | {
            dim: batch[n] for dim, n in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)
        }
        visited = sorted([*batch, *(windows[dim] for dim in keyed if dim in windows)])
        indices, updates = self._elements(eqn.invars[1], range(len(batch))), self._elements(eqn.invars[2], visited)
        count, size = math.prod(given[dim] for dim in visited), math.prod(shape)
        is_clipped = eqn.params["mode"] == lax.GatherScatterMode.CLIP

        def visit(inputs: Numbered[jax.Array], number: jax.Array) -> Visit:
            at = dict(zip(visited, unravel(number, [given[dim] for dim in visited])))
            starts = dict(zip(numbers.scatter_dims_to_operand_dims, indices(inputs, [at[dim] for dim in batch])))
            inside = [in_range(start, shape[dim] - sizes[dim] + 1) for dim, start in starts.items()]
            place = [jnp.asarray(at[along[dim]] if dim in along else 0, index_dtype(size)) for dim in keyed]
            for n, dim in enumerate(keyed):
                if dim in starts:
                    start = clamp(starts[dim], shape[dim] - sizes[dim]) if is_clipped else starts[dim]
                    place[n] += start.astype(place[n].dtype)
            update = updates(inputs, list(at.values()))
            return Visit(() if is_clipped else inside, place, -update if eqn.primitive is lax.scatter_sub_p else update)

        # Only a state that keeps its shape is patched. Otherwise each element looks through all the updates.
        is_patched = self.root is not None and _long(aval_of(self.root).shape) == _long(shape)
        are_separate = count <= _FEW_VISITS or (indices.are_separate and updates.are_separate)
        return Addition(shape, keyed, count, visit, are_separate, 0 if is_patched else size * count)

    def _chosen(self, addition: Addition, which: Atom, case: int, cases: int) -> Addition:
        """`addition`, only where the scalar behind `which` picks this case."""
        if aval_of(scalar := self._unspread(which)).size != 1:
            raise _NotAdditive
        choice = self._elements(scalar)

        def visit(inputs: Numbered[jax.Array], number: jax.Array) -> Visit:
            found, picked = addition.visit(inputs, number), choice(inputs).reshape(()).astype(jnp.int32)
            return found._replace(conditions=[*found.conditions, jnp.clip(picked, 0, cases - 1) == case])

        return dataclasses.replace(addition, visit=visit)

    def _branches(self, eqn: JaxprEqn, output: int) -> list[Addition]:
        branches, given = eqn.params["branches"], eqn.invars[1:]
        stateful = [number for number, atom in enumerate(given) if atom in self.stateful]
        arguments = {n: self._elements(atom) for n, atom in enumerate(given) if n not in stateful}

        def from_input(root: int) -> list[Addition]:
            found = list(self.to(given[root]))
            for case, branch in enumerate(closed.jaxpr for closed in branches):
                chain = _Chain(branch, [branch.invars[n] for n in stateful], branch.invars[root])
                for inner in chain.to(branch.outvars[output]):
                    visit = lambda inputs, number, inner=inner: inner.visit(
                        {n: argument(inputs) for n, argument in arguments.items()}, number
                    )
                    are_separate = inner.are_separate and not _may_not_end(branch)
                    outer = _wasting(
                        dataclasses.replace(inner, visit=visit, are_separate=are_separate), math.prod(inner.shape)
                    )
                    found.append(self._chosen(outer, eqn.invars[0], case, len(branches)))
            return found

        for root in stateful:
            with contextlib.suppress(_NotAdditive):
                return from_input(root)
        raise _NotAdditive

    def _nested(self, loop: Loop, given: Sequence[Atom], output: int) -> list[Addition]:
        """A loop that enters with this leaf, adds to it and leaves with it. Its points and steps become visits."""
        leave, enter = loop.part("leave"), loop.part("enter")
        leaf = _passed_on(leave, output) - len(leave.uses) if output < loop.final_count else -1
        if leaf < 0 or loop.covers:
            raise _NotAdditive
        table, dims, grid = enter.uses[_passed_on(enter, leaf)], loop.out_dims[output], range(len(loop.grid))
        parts = [*(part for name, part in loop.functions() if name in ("bounds", "guard", "key")), loop.part("step")]
        if loop.operands[table].dims != dims or None in dims[:-1] or set(loop.keyed) & set(loop.axes_of(parts[-1])):
            raise _NotAdditive
        axes = [axis for axis in range(len(loop.extents)) if axis not in loop.keyed]
        extents, size = [loop.extents[axis] for axis in axes], loop.out_avals[output].size
        arrays = {n: self._elements(given[n], mapped(loop.operands[n].dims)) for part in parts for n in part.uses}

        def visit(inner: Addition, keyed: Sequence[int], inputs: Numbered[jax.Array], number: jax.Array) -> Visit:
            *indices, own = unravel(number, [*extents, inner.count])
            at, views = dict(zip(axes, indices)), {}
            for n, array in arrays.items():
                marks = [(dim, at[axis]) for axis, dim in enumerate(loop.operands[n].dims) if dim is not None]
                view = array(inputs, [index for dim, index in marks if dim != COUNT])
                views[n] = sum((index.astype(view.dtype) for dim, index in marks if dim == COUNT), view)
            found = inner.visit([views[n] for n in loop.part("step").uses], own)
            conditions = [*found.conditions, *(loop.part("guard")(views) if loop.guard else ())]
            if loop.bounds:
                start, stop = (clamp(bound, loop.length) for bound in loop.part("bounds")(views))
                conditions += [start <= indices[-1], indices[-1] < stop]
            for axis, key in zip(loop.keyed, loop.part("key")(views) if loop.key else ()):
                conditions.append(in_range(key, loop.grid[axis]))
                at[axis] = clamp(key, loop.grid[axis])
            place = dict(zip(keyed, [*(at[axis] for axis in grid), *found.place]))
            return Visit(conditions, [place[dim] for dim in sorted(place)], found.update)

        def around(inner: Addition) -> Addition:
            if loop.grid and inner.shape != loop.state_avals[leaf].shape:
                raise _NotAdditive
            shape = loop.out_avals[output].shape if loop.grid else inner.shape
            keyed = [*mapped(dims), *(view_dimensions(len(shape), dims)[dim] for dim in inner.keyed)]
            count = math.prod(extents) * inner.count
            # Visits outside the bounds would not be skipped, and may be nearly all.
            are_cheap = count <= _FEW_VISITS or (not loop.bounds and all(a.are_separate for a in arrays.values()))
            are_separate = inner.are_separate and are_cheap and not (len(parts) > 1 and _may_not_end(parts[-1].jaxpr))
            waste = math.prod(extents) * inner.waste + size * bool(loop.grid)
            own = functools.partial(visit, inner, keyed)
            return Addition(shape, tuple(sorted(keyed)), count, own, are_separate, waste)

        return [*self.to(given[table]), *map(around, _of_leaf(loop, leaf))]


def _passed_on(part: Part, result: int) -> int:
    """Which argument of the function this result is."""
    found = copy_among(part.jaxpr, part.jaxpr.outvars[result], part.jaxpr.invars)
    if found is None:
        raise _NotAdditive
    return found


def _cropped(addition: Addition, whole: Shape, starts: Sequence[int], shape: Shape) -> Addition:
    """The visits that fall into a slice of the array, as when `jnp.histogram` drops its outermost bin."""
    if addition.shape != whole or any(whole[dim] != shape[dim] for dim in view_dimensions(len(whole), addition.keyed)):
        raise _NotAdditive

    def visit(inputs: Numbered[jax.Array], number: jax.Array) -> Visit:
        found = addition.visit(inputs, number)
        place = [index - starts[dim] for index, dim in zip(found.place, addition.keyed)]
        inside = [in_range(index, shape[dim]) for index, dim in zip(place, addition.keyed)]
        return Visit([*found.conditions, *inside], place, found.update)

    return dataclasses.replace(addition, shape=shape, visit=visit)


def _may_not_end(jaxpr: Jaxpr) -> bool:
    """On data that a condition was to keep from it."""
    return any(e.primitive is lax.while_p or getattr(e.params.get("loop"), "until", None) for e in equations(jaxpr))


def _wasting(addition: Addition, elements: int) -> Addition:
    return dataclasses.replace(addition, waste=addition.waste + elements)


def _is_zero(atom: Atom) -> bool:
    return isinstance(atom, Literal) and not np.any(atom.val)


def _long(shape: Shape) -> list[int]:
    return [size for size in shape if size != 1]
