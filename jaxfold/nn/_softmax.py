"""Softmax along axes and within segments."""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold import Reducer, reduce, reducers, segment_reduce
from jaxfold._types import Arrays, Implementation
from jaxfold.nn._arrays import as_array, at_least_float32, clamped, floats, vmap_over, with_rank_of

_State = tuple[jax.Array, jax.Array]


def _weight(logit: jax.Array, peak: jax.Array) -> jax.Array:
    return jnp.exp(logit.astype(peak.dtype) - jnp.where(peak == -jnp.inf, 0, peak))


def _merge(a: _State, b: _State) -> _State:
    peak = jax.lax.stop_gradient(jnp.maximum(a[0], b[0]))  # A softmax does not depend on it.
    return peak, a[1] * _weight(a[0], peak) + b[1] * _weight(b[0], peak)


# The largest logit and the sum of the weights below it. Their logsumexp would round the sum away for large logits.
_PEAK_AND_MASS = Reducer(
    _merge,
    (-np.inf, 0),
    lambda logit: (logit.astype(at_least_float32(logit)), jnp.ones(logit.shape, at_least_float32(logit))),
    lambda state: (state[0], jnp.where(state[0] == -jnp.inf, 1, state[1])),
    commutative=True,
    share=lambda part, total: (jnp.zeros_like(part[0]), part[1] * _weight(part[0], total[0])),
)


_SUM = Reducer(jnp.add, 0, commutative=True, share=lambda part, total: part)
_Term = Callable[..., jax.Array]


def softmax(
    x: object, axis: int | Sequence[int] | None = -1, where: object = None, *, implementation: Implementation = None
) -> jax.Array:
    """`jax.nn.softmax` as one kernel. It is 0 where `where`, which broadcasts to `x`, is false, and in empty rows."""
    x = floats("x", x)
    try:
        axes = np.lib.array_utils.normalize_axis_tuple(tuple(range(x.ndim)) if axis is None else axis, x.ndim, "axis")
    except TypeError:
        raise TypeError(f"axis must be an int, a tuple of ints or None, got {axis!r}") from None
    if where is not None:
        where = with_rank_of("where", _boolean(where), x.shape)
        where = jnp.broadcast_to(where, [x.shape[dim] if dim in axes else n for dim, n in enumerate(where.shape)])
    first = min(axes, default=0)
    folded = tuple(dim - first for dim in axes)

    def masked(logits: jax.Array, keep: jax.Array | None, fill: float) -> jax.Array:
        return logits if keep is None else jnp.where(keep, logits, fill)

    def normalise(row: jax.Array, keep: jax.Array | None) -> jax.Array:
        def epilogue(result: _State) -> jax.Array:
            peak, mass = (jnp.expand_dims(leaf, folded) for leaf in result)
            return masked(_weight(masked(row, keep, -np.inf), peak) * (1 / mass), keep, 0).astype(x.dtype)

        return reduce(
            _PEAK_AND_MASS,
            (row, keep),
            axis=folded,
            prologue=lambda element: masked(element[0], element[1], -np.inf),
            epilogue=epilogue,
            implementation=implementation,
        )

    return vmap_over(range(first), normalise, (x, range(x.ndim)), (where, range(x.ndim)))


def segment_softmax(
    logits: object,
    segment_ids: object,
    num_segments: int,
    *,
    where: object = None,
    indices_are_sorted: bool = False,
    implementation: Implementation = None,
) -> jax.Array:
    """The softmax of `logits` along axis 0, within each segment. It is 0 for skipped elements and dropped ids.

    The arguments are as in `jaxfold.segment_reduce`.
    """
    logits = floats("logits", logits)
    if logits.ndim == 0:
        raise ValueError("logits must have one entry for each of segment_ids along axis 0, got a scalar")
    by_segment = functools.partial(
        segment_reduce, num_segments=num_segments, indices_are_sorted=indices_are_sorted, implementation=implementation
    )
    # With the peaks known, the weights need no table that changes, and so are computed in vectors.
    peak = by_segment(reducers.max, jax.lax.stop_gradient(logits), segment_ids, where=where)
    if num_segments == 0:
        return jnp.zeros_like(logits)
    if isinstance(segment_ids, jax.Array) and segment_ids.dtype in (jnp.int32, jnp.int64) and num_segments < 2**31:
        ids = segment_ids
    else:
        ids = clamped("segment_ids", segment_ids, logits.shape[:1], num_segments)
    kept = None if where is None else jax.vmap(where)(logits) if callable(where) else _boolean(where)

    def is_live(ids: jax.Array, kept: jax.Array | None) -> jax.Array:
        return (ids >= 0) & (ids < num_segments) & (True if kept is None else kept)

    def summed(
        term: _Term, ids: jax.Array, kept: jax.Array | None, array: jax.Array, epilogue: _Term | None = None
    ) -> jax.Array:
        return by_segment(_SUM, (ids, array), ids, prologue=lambda x: term(*x), where=kept, epilogue=epilogue)

    # A sum over one element or none. Unlike that of a plain gather, its gradient is repeatable on a GPU.
    def spread(term: _Term, ids: jax.Array, kept: jax.Array | None, *arrays: jax.Array) -> jax.Array:
        where = lambda x: is_live(x[0][0], x[1])
        at = functools.partial(reduce, _SUM, prologue=lambda x: term(*x[0]), where=where, implementation=implementation)
        return jax.vmap(at)(jax.tree.map(lambda leaf: leaf[:, None], ((ids, *arrays), kept)))

    @jax.custom_jvp
    def normalised(logits: jax.Array, peak: jax.Array, ids: jax.Array, kept: jax.Array | None) -> jax.Array:
        weight = lambda segment, logit: _weight(logit, _row(peak, segment))
        mass = summed(weight, ids, kept, logits, epilogue=lambda mass: jnp.where(mass == 0, 1, mass))
        return spread(lambda segment, logit: weight(segment, logit) / _row(mass, segment), ids, kept, logits)

    @normalised.defjvp
    def from_the_result(primals: Arrays, tangents: Arrays) -> tuple[jax.Array, jax.Array]:
        p, (_, _, ids, kept) = normalised(*primals), primals
        # Spelled so, the transpose stores one array, and XLA does the rest in one pass.
        weighted = p * jnp.where(jnp.expand_dims(is_live(ids, kept), range(1, p.ndim)), tangents[0], 0)
        total = summed(lambda _, term: term, ids, kept, weighted)
        return p, weighted + spread(lambda segment, p: -p * _row(total, segment), ids, kept, p)

    return normalised(logits, peak.astype(at_least_float32(logits)), ids, kept).astype(logits.dtype)


def _boolean(where: object) -> jax.Array:
    array = as_array("where", where)
    if array.dtype != bool:
        raise TypeError(f"where must be boolean, got {array.dtype}; compare first, as in `where != 0`")
    return array


def _row(table: jax.Array, index: jax.Array) -> jax.Array:
    return jax.lax.dynamic_index_in_dim(table, index, keepdims=False, allow_negative_indices=False)
