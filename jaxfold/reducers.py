"""Ready-made reducers.

Those of one array map over the leaves of a pytree element. All that do arithmetic compute and return float32 for
16-bit floats. Their states are opaque, except that of `affine`.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._frontend import ties as _ties
from jaxfold._frontend.arguments import static_int as _static_int
from jaxfold._frontend.reducer import Reducer

__all__ = [
    "affine", "argmax", "argmin", "count", "logsumexp", "max", "mean", "min", "moments", "prod", "softmax_mean", "sum",
    "top_k",
]  # fmt: skip


def _leafwise(
    kind: type,
    combine: Callable[..., Any],
    identity: Callable[..., Any],
    lift: Callable[..., Any],
    finish: Callable[..., Any],
    *,
    positional: bool = False,
    update: Callable[..., Any] | None = None,
    share: Callable[..., Any] | None = None,
) -> Reducer:
    """A commutative reducer of pytrees, from the functions for one array, whose state is a `kind`."""

    def over_states(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda *trees: jax.tree.map(function, *trees, is_leaf=lambda node: isinstance(node, kind))

    def lift_all(element: Any, *position: Any) -> Any:
        return jax.tree.map(lambda x: lift(jnp.asarray(x), *position), element)

    def update_all(state: Any, element: Any, *position: Any) -> Any:
        assert update is not None
        return over_states(lambda old, x: update(old, jnp.asarray(x), *position))(state, element)

    return Reducer(
        over_states(combine),
        over_states(identity),
        lift_all,
        over_states(finish),
        commutative=True,
        positional=positional,
        update=update and update_all,
        share=share and over_states(share),
    )


def _zeros(state: Any) -> Any:
    return jax.tree.map(lambda leaf: 0, state)


def _inexact(x: Any) -> Any:
    """`x` as floats or complex numbers of at least 32 bits."""
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        return x
    return x.astype(np.float64 if x.dtype.itemsize == 8 else np.float32)


def _widened(x: Any) -> Any:
    """`x` in the dtype that `jnp.sum` returns, but at least float32 for floats."""
    if jnp.issubdtype(x.dtype, jnp.inexact):
        return _inexact(x)
    unsigned = jnp.issubdtype(x.dtype, jnp.unsignedinteger)
    return x.astype(jax.dtypes.canonicalize_dtype(np.uint64 if unsigned else np.int64))


def _real(name: str, x: Any) -> Any:
    if jnp.issubdtype(x.dtype, jnp.complexfloating):
        raise TypeError(f"reducer {name} needs real elements, but xs or the prologue gives {x.dtype}")
    return x


def _pair(name: str, fields: str, element: Any) -> tuple[Any, Any]:
    if not isinstance(element, tuple | list) or len(element) != 2:
        raise TypeError(
            f"reducer {name} needs each element to be a pair {fields}, but xs or the prologue gives "
            f"{jax.tree.structure(element)}"
        )
    return element[0], element[1]


# Sums, products and counts.


class _Sum(NamedTuple):
    """Kahan's compensated sum."""

    total: Any
    error: Any  # What rounding has dropped from `total`; None for integers.

    @staticmethod
    def of(x: Any) -> "_Sum":
        return _Sum(x, jnp.zeros_like(x) if jnp.issubdtype(x.dtype, jnp.inexact) else None)

    def value(self) -> Any:
        return self.total if self.error is None else self.total + self.error

    def plus(self, other: "_Sum") -> "_Sum":
        if self.error is None:
            return _Sum(self.total + other.total, None)
        return _rounded_sum(self.total, other.total + (self.error + other.error))


def _rounded_sum(a: Any, b: Any) -> _Sum:
    total = a + b
    error = lax.stop_gradient(b - (total - a))
    return _Sum(total, jnp.where(jnp.isfinite(error), error, 0))


sum = _leafwise(
    _Sum, _Sum.plus, _zeros, lambda x: _Sum.of(_widened(x)), _Sum.value, share=lambda part, total: _Sum.of(part.value())
)
"""The sum, which does not drift. 0 when empty."""


class _Value(NamedTuple):
    value: Any


prod = _leafwise(
    _Value,
    lambda a, b: _Value(a.value * b.value),
    lambda state: _Value(1),
    lambda x: _Value(_widened(x)),
    lambda state: state.value,
)
"""The product, with exact gradients at zeros. 1 when empty."""

# Whatever counts is positional: a count then has the dtype of positions, and an axis too long for it is an error.
count = _leafwise(
    _Value,
    lambda a, b: _Value(a.value + b.value),
    _zeros,
    lambda x, position: _Value(jnp.ones(x.shape, int)),
    lambda state: state.value,
    positional=True,
    share=lambda part, total: part,
)
"""How many elements there are, in the element's shape."""


# Means and variances.


def _per(amount: Any, size: Any) -> Any:
    """`amount / size`, where an empty state has size 0 and amount 0."""
    return amount / jnp.maximum(size, 1).astype(amount.dtype)


class _Mean(NamedTuple):
    sum: _Sum
    size: Any


mean = _leafwise(
    _Mean,
    lambda a, b: _Mean(a.sum.plus(b.sum), a.size + b.size),
    _zeros,
    lambda x, position: _Mean(_Sum.of(_inexact(x)), jnp.ones(x.shape, int)),
    lambda state: _per(state.sum.value(), state.size),
    positional=True,
    share=lambda part, total: _Mean(_Sum.of(part.sum.value()), part.size),
)
"""The mean. 0 when empty."""


class Moments(NamedTuple):
    mean: jax.Array
    variance: jax.Array


class _Spread(NamedTuple):
    size: Any
    mean: _Sum
    squares: _Sum  # Of the distances from `mean`.


def _lift_spread(x: Any, position: Any) -> _Spread:
    x = _inexact(_real("moments", x))
    return _Spread(jnp.ones(x.shape, int), _Sum.of(x), _Sum.of(jnp.zeros_like(x)))


def _merge_spreads(a: _Spread, b: _Spread) -> _Spread:
    """Chan's merge, with the mean and the squares both compensated."""
    size, dtype = a.size + b.size, a.mean.total.dtype
    weight = _per(b.size.astype(dtype), size)
    gap, error_gap = b.mean.total - a.mean.total, b.mean.error - a.mean.error
    # An infinite mean stays infinite, where its gap to the next element would make it NaN.
    moved = _rounded_sum(a.mean.total, jnp.where(jnp.isfinite(gap), gap * weight, b.mean.total))
    mean = _rounded_sum(moved.total, moved.error + (a.mean.error + error_gap * weight))
    distance = gap + error_gap
    between = distance * (a.size.astype(dtype) * weight) * distance
    return _Spread(size, mean, a.squares.plus(_Sum(b.squares.total + between, b.squares.error)))


def _share_spread(part: _Spread, total: _Spread) -> _Spread:
    size = part.size.astype(part.mean.total.dtype)
    distance = (part.mean.total - total.mean.total) + (part.mean.error - total.mean.error)
    squares = part.squares.value() + distance * size * distance
    return _Spread(part.size, _Sum.of(part.mean.value() * _per(size, total.size)), _Sum.of(squares))


moments = _leafwise(
    _Spread,
    _merge_spreads,
    _zeros,
    _lift_spread,
    lambda state: Moments(state.mean.value(), _per(state.squares.value(), state.size)),
    positional=True,
    share=_share_spread,
)
"""`(mean, variance)`, computed stably, with divisor n. Both are 0 when empty."""


# Extremes and their positions.


def _extreme(largest: bool) -> Reducer:
    combine = functools.partial(_ties.combine, largest=largest)
    identity = functools.partial(_ties.identity, largest=largest)
    return _leafwise(_ties.Extreme, combine, identity, _ties.lift, lambda state: state.value, share=_ties.share)


min = _extreme(largest=False)
"""The minimum; ties share the gradient evenly. The dtype's highest value when empty."""

max = _extreme(largest=True)
"""The maximum; ties share the gradient evenly. The dtype's lowest value when empty."""


class _Ranked(NamedTuple):
    value: Any
    position: Any  # -1 where there is no element.

    def map(self, function: Callable[..., Any], *others: "_Ranked") -> "_Ranked":
        return _Ranked(*map(function, self, *others))

    def beats(self, other: "_Ranked", largest: bool = True) -> Any:
        """A NaN beats all numbers, and the lower position wins a tie."""
        is_nan, other_is_nan = self.value != self.value, other.value != other.value
        better = self.value > other.value if largest else self.value < other.value
        unsigned = np.dtype(f"uint{8 * self.position.dtype.itemsize}")  # Makes -1 the last position.
        earlier = self.position.astype(unsigned) < other.position.astype(unsigned)
        return better | ((self.value == other.value) & earlier) | (is_nan & (earlier | ~other_is_nan))


def _choose(condition: Any, chosen: _Ranked, otherwise: _Ranked) -> _Ranked:
    return chosen.map(functools.partial(jnp.where, condition), otherwise)


def _lift_ranked(x: Any, position: Any) -> _Ranked:
    return _Ranked(x, jnp.broadcast_to(position, x.shape))


def _position_of_extreme(largest: bool) -> Reducer:
    def share(part: _Ranked, total: _Ranked) -> _Ranked:
        value = jnp.where(part.position == total.position, part.value, jnp.zeros_like(part.value))
        return _Ranked(jnp.where(total.position < 0, total.value, value), total.position)

    return _leafwise(
        _Ranked,
        lambda a, b: _choose(b.beats(a, largest), b, a),
        lambda state: _Ranked(_ties.worst(state.value.dtype, largest), -1),
        _lift_ranked,
        lambda state: state.position,
        positional=True,
        share=share,
    )


argmin = _position_of_extreme(largest=False)
"""The lowest position of the minimum; a NaN wins. -1 when empty."""

argmax = _position_of_extreme(largest=True)
"""The lowest position of the maximum; a NaN wins. -1 when empty."""


class TopK(NamedTuple):
    values: jax.Array
    indices: jax.Array


def top_k(k: int) -> Reducer:
    """`(values, indices)` of the `k` largest elements on a new last axis, largest first.

    NaN is the largest value, and the lower position comes first on ties. Slots left over hold the lowest value and -1.
    """
    return _top_k(_static_int("k", k, least=1))


@functools.cache
def _top_k(k: int) -> Reducer:
    def identity(state: _Ranked) -> _Ranked:
        return _Ranked(_ties.worst(state.value.dtype, largest=True), -1)

    def lift(x: Any, position: Any) -> _Ranked:
        first = _lift_ranked(_real("top_k", x), position)
        pad = lambda leaf, fill: jnp.concatenate([leaf[..., None], jnp.full((*x.shape, k - 1), fill, leaf.dtype)], -1)
        return first.map(pad, identity(first)) if k > 1 else first.map(lambda leaf: leaf[..., None])

    finish = lambda state: TopK(*state)
    return _leafwise(_Ranked, _merge_top, identity, lift, finish, positional=True, update=_insert, share=_share_top)


def _insert(top: _Ranked, x: Any, position: Any) -> _Ranked:
    new, k = _lift_ranked(x, position), top.value.shape[-1]
    # Every leaf hangs on this one test, which most elements fail, so a kernel can branch around the rest.
    enters = new.beats(top.map(lambda leaf: lax.index_in_dim(leaf, k - 1, -1, keepdims=False)))
    new = new.map(lambda leaf: leaf[..., None])
    if k == 1:
        return _choose(enters[..., None], new, top)
    above = new.map(lambda first, leaf: jnp.concatenate([first, lax.slice_in_dim(leaf, 0, k - 1, axis=-1)], -1), top)
    inserted = _choose(new.beats(top), _choose(new.beats(above), above, new), top)
    return _choose(enters[..., None], inserted, top)


def _merge_top(a: _Ranked, b: _Ranked) -> _Ranked:
    """Each entry moves down by the number of entries in the other list that beat it."""
    overtakes = b.map(lambda leaf: leaf[..., None, :]).beats(a.map(lambda leaf: leaf[..., :, None]))
    slots = lax.broadcasted_iota(np.int32, a.value.shape, a.value.ndim - 1)
    ranks = jnp.concatenate([slots + overtakes.sum(-1, np.int32), slots + (~overtakes).sum(-2, np.int32)], -1)
    lands = ranks[..., None, :] == slots[..., :, None]
    return a.map(lambda first, second: _pick(lands, jnp.concatenate([first, second], -1)), b)


def _share_top(part: _Ranked, total: _Ranked) -> _Ranked:
    value = _pick(part.position[..., None, :] == total.position[..., :, None], part.value)
    return _Ranked(jnp.where(total.position < 0, total.value, value), total.position)


def _pick(marks: Any, entries: Any) -> Any:
    """For each row of `marks`, the one of `entries` that it marks, or 0."""
    return jnp.where(marks, entries[..., None, :], jnp.zeros((), entries.dtype)).sum(-1, entries.dtype)


# Softmax.


class _Softmax(NamedTuple):
    peak: Any
    mass: Any  # The sum of `exp(logit - peak)`.
    weighted: Any  # The sum of `exp(logit - peak) * value`; None for `logsumexp`.

    def is_empty(self) -> Any:
        return self.peak == -jnp.inf

    def divisor(self) -> Any:
        return jnp.where(self.is_empty(), 1, self.mass)

    def logsumexp(self) -> Any:
        return jnp.where(self.is_empty(), -jnp.inf, self.peak + jnp.log(self.divisor()))

    def sums_from(self, peak: Any) -> tuple[Any, Any]:
        """`mass` and `weighted`, measured from a higher peak."""
        scale = jnp.exp(self.peak - jnp.where(jnp.isfinite(peak), peak, 0))
        return self.mass * scale, jax.tree.map(lambda leaf: leaf * _leading(scale, leaf.ndim), self.weighted)


def _leading(x: Any, rank: int) -> Any:
    """`x` with trailing dimensions of size 1, up to `rank`."""
    return lax.expand_dims(x, range(x.ndim, rank))


def _lift_softmax(name: str, logit: Any, value: Any) -> _Softmax:
    logit = _inexact(_real(name, jnp.asarray(logit)))

    def spread(leaf: Any) -> Any:
        leaf = _leading(_inexact(jnp.asarray(leaf)), logit.ndim)
        if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(logit.shape, leaf.shape)):
            raise ValueError(
                f"reducer {name} needs the logit to broadcast against the leading dimensions of the value, "
                f"but xs or the prologue gives shapes {logit.shape} and {leaf.shape}"
            )
        shape = np.broadcast_shapes(_leading(logit, leaf.ndim).shape, leaf.shape)
        return jnp.broadcast_to(leaf.astype(jnp.promote_types(leaf.dtype, logit.dtype)), shape)

    return _Softmax(logit, jnp.ones_like(logit), jax.tree.map(spread, value))


def _merge_softmax(a: _Softmax, b: _Softmax) -> _Softmax:
    peak = lax.stop_gradient(lax.max(a.peak, b.peak))  # No result depends on where the sums are measured from.
    return _Softmax(peak, *jax.tree.map(lax.add, a.sums_from(peak), b.sums_from(peak)))


def _share_softmax(part: _Softmax, total: _Softmax) -> _Softmax:
    return _Softmax(jnp.zeros_like(part.peak), *part.sums_from(total.peak))


def _empty_softmax(state: _Softmax) -> _Softmax:
    return _Softmax(-np.inf, 0, _zeros(state.weighted))


logsumexp = _leafwise(
    _Softmax,
    _merge_softmax,
    _empty_softmax,
    lambda x: _lift_softmax("logsumexp", x, None),
    _Softmax.logsumexp,
    share=_share_softmax,
)
"""`log(sum(exp(x)))`, computed stably. -inf when empty."""


class SoftmaxMean(NamedTuple):
    mean: Any
    logsumexp: jax.Array


def _finish_softmax_mean(state: _Softmax) -> SoftmaxMean:
    divisor = state.divisor()
    return SoftmaxMean(jax.tree.map(lambda leaf: leaf / _leading(divisor, leaf.ndim), state.weighted), state.logsumexp())


softmax_mean = Reducer(
    _merge_softmax,
    _empty_softmax,
    lambda element: _lift_softmax("softmax_mean", *_pair("softmax_mean", "(logit, value)", element)),
    _finish_softmax_mean,
    commutative=True,
    share=_share_softmax,
)
"""`(mean, logsumexp)` of elements `(logit, value)`: the values weighted by the softmax of the logits.

The logit's dimensions broadcast against the value's leading ones. 0 and -inf when empty.
"""


# Linear recurrences.


def _lift_affine(element: Any) -> tuple[Any, Any]:
    a, b = map(jnp.asarray, _pair("affine", "(a, b)", element))
    if any(1 not in sizes and sizes[0] != sizes[1] for sizes in zip(a.shape[::-1], b.shape[::-1])):
        raise ValueError(
            f"reducer affine needs a and b to broadcast together, but xs or the prologue gives {a.shape} and {b.shape}"
        )
    dtype, shape = jnp.result_type(a, b), np.broadcast_shapes(a.shape, b.shape)
    if jnp.issubdtype(dtype, jnp.floating) and dtype.itemsize < 4:
        dtype = np.dtype(np.float32)
    return jnp.broadcast_to(a.astype(dtype), shape), jnp.broadcast_to(b.astype(dtype), shape)


affine = Reducer(
    lambda first, second: (second[0] * first[0], second[0] * first[1] + second[1]),
    (1, 0),
    _lift_affine,
    lambda state: state[1],
)
"""`h` of the recurrence `h = a * h + b` from 0, over elements `(a, b)`. The state is `(a, h)`: try `init=(1, h0)`."""
