"""A scatter that computes its updates and its indices, as in a gather followed by a segment sum."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._frontend.combiners import named_combiner
from jaxfold._frontend.reducer import TracedReducer
from jaxfold._frontend.tracing import Type
from jaxfold._fuse.part import Fused, Stays
from jaxfold._fuse.prologue import Context, Prologue
from jaxfold._fuse.reads import Call, Reads
from jaxfold._fuse.reducing import extreme
from jaxfold._loop.dims import view_dimensions
from jaxfold._loop.operands import Views
from jaxfold._terms.graph import Operation
from jaxfold._terms.indexing import clipped, interleaved, is_within, reshaped, without
from jaxfold._terms.term import INT, TRUE, ZERO, Term, all_of, constant, make, new_axis, points_of
from jaxfold._types import Arrays

COMBINERS = {"scatter-add": "add", "scatter-sub": "add", "scatter-max": "max", "scatter-min": "min"}


class Scatter(Fused):
    """Each dimension of the operand is keyed, a batch that is a grid axis, or whole in each update."""

    kind = "a scatter"

    def __init__(self, node: Operation, context: Context) -> None:
        self.node, self.outputs = node, node.outputs
        (table, indices, updates), numbers = node.inputs, node.params["dimension_numbers"]
        absent = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
        windows = dict(zip(view_dimensions(len(table.shape), absent), numbers.update_window_dims))
        batch = view_dimensions(len(updates.shape), numbers.update_window_dims)
        paired = {dim: batch[n] for dim, n in zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims)}
        sizes = [updates.shape[windows[dim]] if dim in windows else 1 for dim in range(len(table.shape))]
        whole = {dim: own for dim, own in windows.items() if sizes[dim] == table.shape[dim]}
        self._keyed = [dim for dim in range(len(table.shape)) if dim not in whole and dim not in paired]
        self._dims = sorted([*self._keyed, *paired])
        self._place = tuple(new_axis((node, dim), size, may_split=False) for dim, size in enumerate(table.shape))

        followed = {own: self._place[dim] for dim, own in (whole | paired).items()}
        positions = without(updates.shape, list(followed))
        length = updates.size // points_of(axis for i in followed.values() for axis in i.axes)
        if not self._keyed or not 1 < length < 2**31 or table.dtype == bool:
            raise Stays("only several numbers that go to computed places make a scatter")
        self._walked = new_axis(node, length, may_split=False)
        index = interleaved(reshaped([self._walked], [length], positions), list(followed), list(followed.values()))

        self.frame = [*(axis for dim in paired for axis in self._place[dim].axes), self._walked]
        read = Prologue(context, self._walked, self.frame)
        update = read(updates, index)
        self._update = make("neg", update) if node.name == "scatter-sub" else update
        at = without(index, numbers.update_window_dims)
        starts = {
            dim: read(indices, (*at, constant(n, INT))) for n, dim in enumerate(numbers.scatter_dims_to_operand_dims)
        }
        self._keys, inside = [], []
        for dim in self._keyed:
            start, room = starts.get(dim, ZERO), table.shape[dim] - sizes[dim] + 1
            is_clipped = node.params["mode"] == lax.GatherScatterMode.CLIP
            if sizes[dim] > 1:
                inside += [is_within(start, room)] * (not is_clipped)
                self._keys.append(make("add", clipped(start, room), index[windows[dim]]))
            else:  # A key that is out of range drops its step.
                self._keys.append(clipped(start, room) if is_clipped else start)
        if node.params["mode"] != lax.GatherScatterMode.CLIP:
            inside += [is_within(starts[dim], 1) for dim in whole if dim in starts]
        self._guard, self._old = all_of(inside), read(table, self._place)
        self._is_sorted = (
            node.params["indices_are_sorted"]
            and positions == (length,)
            and len(starts) == 1 == len(self._keys)
            and not paired
            and sizes[self._keyed[0]] == 1
        )
        self.computed, self.visits, self.size = read.computed, read.visits, updates.size

    @property
    def terms(self) -> Sequence[Term]:
        return [self._update, *self._keys, self._guard, self._old]

    def traced(self) -> Call:
        reads = Reads([self._place[dim] for dim in self._dims], self._walked, self.terms)
        row = without(self._place, self._dims)
        kind = Type([points_of(i.axes) for i in row], self._old.dtype)
        name = COMBINERS[self.node.name]
        combiner = named_combiner(name, kind, round_each_update=False, keep_range=False)
        if name != "add" and self._old.is_float:
            best = extreme(largest=name == "max")
            combiner = combiner._replace(
                reducer=best,
                enter=lambda old: best.lift(old, jnp.asarray(-1, int)),  # type: ignore[misc]
                leave=lambda old, state: state.extreme.value,
            )
        reducer = TracedReducer(combiner.reducer, kind)
        old = lambda views: reads.evaluator(views).shaped(self._old, row)

        def lift(views: Views) -> list[jax.Array]:
            evaluate = reads.evaluator(views)
            position = evaluate.array(self._walked).astype(int) if reducer.positional else None
            return reducer.lift(evaluate.shaped(self._update, row), position)

        def leave(views: Views, state: Arrays) -> list[jax.Array]:
            return [combiner.leave(old(views), reducer.unflatten(state))]

        loop = reads.loop.replace(
            enter=lambda views: jax.tree.leaves(combiner.enter(old(views))),
            key=lambda views: list(map(reads.evaluator(views).array, self._keys)),
            guard=None if self._guard is TRUE else lambda views: [reads.evaluator(views).array(self._guard)],
            step=None,
            leave=leave,
            keyed=tuple(map(self._dims.index, self._keyed)),
            final_dims=((*self._dims, None),),
            identity=lambda views: reducer.identity(),
            combine=lambda views, first, second: reducer.combine(first, second),
            lift=lift,
            share=lambda views, part, total: reducer.share(part, total),
            sorted=bool(self._is_sorted),
        )
        return reads.finished(loop)
