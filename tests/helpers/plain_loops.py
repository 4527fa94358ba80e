"""jaxfold's calls as the plain loops that they stand for: `lax.scan`, which JAX differentiates by itself.

This is the property test's oracle, so it must never import jaxfold. It has jaxfold's signatures, as far as the random
calls use them, and ignores the options that change only speed. A step takes zeros in place of a skipped element, and
its result is dropped. So NaNs there reach no derivative, provided that the functions are finite at zero.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import plain_reducers as reducers
from jax import lax
from plain_reducers import Reducer

__all__ = ["Reducer", "accumulate", "fold", "reduce", "reducers", "scan", "scatter", "segment_reduce"]


def _same(x):
    return x


def _moved(tree, source, destination):
    return jax.tree.map(lambda leaf: jnp.moveaxis(leaf, source, destination), tree)


def _element_type(xs):
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape[1:], leaf.dtype), xs)


def _fitted(tree, types):
    return jax.tree.map(lambda leaf, to: jnp.broadcast_to(jnp.asarray(leaf, to.dtype), to.shape), tree, types)


def _visits(xs, where=None, start=None, stop=None, length=None):
    """For each element: itself, its position, and whether it counts, or None if all do."""
    positions = jnp.arange(len(jax.tree.leaves(xs)[0]) if length is None else length)
    masks = [] if where is None else [jax.vmap(where)(xs) if callable(where) else where]
    masks += [] if start is None else [start <= positions]
    masks += [] if stop is None else [positions < stop]
    return xs, positions, functools.reduce(jnp.logical_and, masks) if masks else None


def _if(condition, tree, otherwise=None):
    """`tree` unless `condition` is false, and then by default zeros."""
    if condition is None:
        return tree
    otherwise = jax.tree.map(lambda leaf: np.zeros(leaf.shape, leaf.dtype), tree) if otherwise is None else otherwise
    return jax.tree.map(functools.partial(lax.select, condition), tree, otherwise)


class _Reduction:
    """A pytree of reducers behind a prologue, over the elements of `xs`."""

    def __init__(self, reducer, xs, prologue=_same):
        self.each = lambda function, *trees: jax.tree.map(function, reducer, *trees)
        self.prologue = jax.jit(prologue, inline=True)  # So that it is traced once.
        self.types = jax.eval_shape(self.lift, _element_type(xs), jax.ShapeDtypeStruct((), jnp.result_type(int)))
        self.identity = self.each(
            lambda r, types: _fitted(r.identity(types) if callable(r.identity) else r.identity, types), self.types
        )

    def lift(self, x, position):
        x = self.prologue(x)
        return self.each(lambda r: r.lift(x, position) if r.positional else r.lift(x))

    def first(self, init):
        return self.identity if init is None else _fitted(init, self.types)

    def step(self, state, x, position):
        return self.each(lambda r, a, b: r.combine(a, b), state, self.lift(x, position))

    def finish(self, state):
        return self.each(lambda r, own: r.finish(own), state)


def _walk(step, state, visits, reverse=False, until=None):
    def visit(state, item):
        x, position, kept = item
        kept = kept if until is None else ~until(state) & (True if kept is None else kept)
        return _if(kept, step(state, _if(kept, x), position), state), None

    return lax.scan(visit, state, visits, reverse=reverse)[0]


def _walk_places(step, table, ids, xs, where):
    """Each element steps the state at its id, if the table has such a place."""
    count, ids = len(jax.tree.leaves(table)[0]), ids.astype(int)

    def visit(table, item):
        (x, position, kept), place = item
        kept = (place >= 0) & (place < count) & (True if kept is None else kept)
        old = jax.tree.map(lambda leaf: lax.dynamic_index_in_dim(leaf, place, keepdims=False), table)
        new = _if(kept, step(old, _if(kept, x), position), old)
        return jax.tree.map(lambda leaf, own: lax.dynamic_update_index_in_dim(leaf, own, place, 0), table, new), None

    # jax 0.10's XLA merges a dynamic slice of a dynamic slice into one, and forgets that each was clamped.
    return lax.scan(visit, lax.optimization_barrier(table), (_visits(xs, where), ids))[0]


def _is_per_row(where):
    return getattr(where, "ndim", 0) > 1


def fold(step, init, xs, *, axis=0, where=None, start=None, stop=None, reverse=False, epilogue=_same, **options):
    visits = _visits(_moved(xs, axis, 0), where, start, stop, options.get("length"))
    return epilogue(_walk(lambda state, x, _: step(state, x), init, visits, reverse, options.get("until")))


def scan(f, init, xs, *, reverse=False, axis=0, start=None, stop=None, **hints):
    def visit(state, item):
        x, _, kept = item
        after, y = f(state, _if(kept, x))
        return _if(kept, after, state), _if(kept, y)

    state, ys = lax.scan(visit, init, _visits(_moved(xs, axis, 0), None, start, stop), reverse=reverse)
    return state, _moved(ys, 0, axis)


def reduce(reducer, xs, *, axis=0, prologue=_same, where=None, start=None, stop=None, epilogue=_same, **options):
    xs = _moved(xs, axis, 0)
    if _is_per_row(where):
        row = lambda xs, where: reduce(reducer, xs, where=where, start=start, stop=stop)
        return epilogue(jax.vmap(row, 1)(xs, _moved(where, axis, 0)))
    reduction = _Reduction(reducer, xs, prologue)
    state = _walk(reduction.step, reduction.first(options.get("init")), _visits(xs, where, start, stop))
    result = epilogue(reduction.finish(state))
    return (result, state) if options.get("return_state") else result


def accumulate(reducer, xs, *, axis=0, prologue=_same, where=None, restart=None, output=None, **options):
    xs = _moved(xs, axis, 0)
    if _is_per_row(where):
        row = lambda xs, where: accumulate(reducer, xs, where=where, restart=restart, **options)
        return _moved(jax.vmap(row, 1, 1)(xs, _moved(where, axis, 0)), 0, axis)
    reduction = _Reduction(reducer, xs, prologue)

    def visit(before, item):
        (x, position, kept), restarts = item
        x, before = _if(kept, x), before if restarts is None else _if(restarts, reduction.identity, before)
        after = _if(kept, reduction.step(before, x, position), before)
        result = reduction.finish(before if options.get("exclusive") else after)
        return after, result if output is None else _if(kept, output(result, x))

    first, reverse = reduction.first(options.get("init")), options.get("reverse", False)
    visits = _visits(xs, where, options.get("start"), options.get("stop"))
    state, results = lax.scan(visit, first, (visits, restart), reverse=reverse)
    return (_moved(results, 0, axis), state) if options.get("return_state") else _moved(results, 0, axis)


def segment_reduce(reducer, xs, segment_ids, num_segments, *, prologue=_same, where=None, epilogue=_same, **hints):
    reduction = _Reduction(reducer, xs, prologue)
    table = jax.tree.map(lambda leaf: jnp.broadcast_to(leaf, (num_segments, *leaf.shape)), reduction.identity)
    return epilogue(jax.vmap(reduction.finish)(_walk_places(reduction.step, table, segment_ids, xs, where)))


def scatter(operand, indices, updates, combine="set", *, where=None, **hints):
    if callable(combine) or combine == "set":
        step = lambda old, update, _: combine(old, update) if callable(combine) else update
        return _walk_places(step, operand, indices, updates, where)
    # The old value is the first element of its place, so that it counts as one in a tie.
    reduction = _Reduction(getattr(reducers, {"add": "sum", "mul": "prod"}.get(combine, combine)), updates)
    table = _walk_places(reduction.step, reduction.lift(operand, 0), indices, updates, where)
    return reduction.finish(table).astype(operand.dtype)
