"""Softmax along axes and within segments."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jaxfold import Reducer, reduce, reducers, segment_reduce
from jaxfold._types import Implementation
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
    peak, mass = segment_reduce(
        _PEAK_AND_MASS,
        logits,
        segment_ids,
        num_segments,
        where=where,
        indices_are_sorted=indices_are_sorted,
        implementation=implementation,
    )
    if num_segments == 0:
        return jnp.zeros_like(logits)
    ids = clamped("segment_ids", segment_ids, logits.shape[:1], num_segments)
    live = (ids >= 0) & (ids < num_segments)
    if where is not None:
        live &= jax.vmap(where)(logits) if callable(where) else _boolean(where)

    # A sum over one element or none. Unlike that of a plain gather, its gradient is repeatable on a GPU.
    def normalise(logit: jax.Array, segment: jax.Array, is_live: jax.Array) -> jax.Array:
        return reduce(
            reducers.sum,
            (logit[None], segment[None]),
            prologue=lambda x: _weight(x[0], peak[x[1]]) / mass[x[1]],
            where=is_live[None],
            epilogue=lambda probability: probability.astype(logits.dtype),
            implementation=implementation,
        )

    return jax.vmap(normalise)(logits, ids, live)


def _boolean(where: object) -> jax.Array:
    array = as_array("where", where)
    if array.dtype != bool:
        raise TypeError(f"where must be boolean, got {array.dtype}; compare first, as in `where != 0`")
    return array
