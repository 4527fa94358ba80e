"""`jax.random` with threefry keys, as arithmetic on words.

But for the gamma sampler, these primitives have no derivative, so a loop is rid of them as soon as it is flattened.
What is left of a draw is `threefry2x32` of a key and an `iota`, which peeling sees through. Keys keep their type.
"""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn
from jax.extend.random import threefry2x32_p, threefry_prng_impl

from jaxfold._compat import gamma_can_be_traced
from jaxfold._jaxpr.atoms import aval_of
from jaxfold._jaxpr.draws import drawing_as, is_partitionable
from jaxfold._loop.decompositions import Decomposition
from jaxfold._loop.dims import is_symbolic
from jaxfold._types import Arrays, Shape, Shaped

_MOST_DRAWS = 2**31  # In all, or rows and columns each: their numbers fit a word.


def of_random(eqn: JaxprEqn, primal: bool) -> Decomposition | None:
    """None for other primitives, and for other kinds of keys. Only if `primal` may a derivative rule be lost."""
    name, params = eqn.primitive.name, eqn.params
    if name == "random_gamma" and not (primal and gamma_can_be_traced(params)):
        return None
    if name not in (*_RANDOM, "iota_2x32_shape") or params.get("num_streams", 1) != 1:
        return None
    if any(map(is_symbolic, shape := params.get("shape", ()))):
        return None
    is_counted_by_rows = name == "iota_2x32_shape" or (name == "random_bits" and is_partitionable(eqn))
    if max([math.prod(shape[:-1]), *shape[-1:]] if is_counted_by_rows else [math.prod(shape)]) >= _MOST_DRAWS:
        return None
    if name == "iota_2x32_shape":
        return lambda: _counters(shape)
    if not any(_is_key(aval_of(atom)) for atom in (*eqn.invars, *eqn.outvars)):
        return None

    def decomposed(*inputs: jax.Array) -> Arrays:
        with drawing_as(eqn):
            return [_RANDOM[name](eqn, *inputs)]

    return decomposed


def _each(function: Callable[..., jax.Array], rank: int) -> Callable[..., jax.Array]:
    return jax.vmap(_each(function, rank - 1)) if rank else function


def _is_key(array: Shaped) -> bool:
    """Whether it holds threefry keys."""
    return str(array.dtype) == "key<fry>"


def without_keys(arrays: Arrays) -> list[jax.Array]:
    """Keys become their words, for code outside JAX."""
    return [jax.random.key_data(array) if _is_key(array) else array for array in arrays]


def with_keys(arrays: Arrays, types: Sequence[Shaped]) -> list[jax.Array]:
    """Undoes `without_keys` of arrays that had these types."""
    return [_as_keys(array) if _is_key(kind) else array for array, kind in zip(arrays, types, strict=True)]


def _as_keys(words: jax.Array) -> jax.Array:
    return jax.random.wrap_key_data(words, impl=threefry_prng_impl.name)


def _seed(eqn: JaxprEqn, seeds: jax.Array) -> jax.Array:
    return _as_keys(_each(threefry_prng_impl.seed, seeds.ndim)(seeds))


def _fold_in(eqn: JaxprEqn, keys: jax.Array, data: jax.Array) -> jax.Array:
    shape = jnp.broadcast_shapes(keys.shape, data.shape)
    words = jnp.broadcast_to(jax.random.key_data(keys), (*shape, 2))
    return _as_keys(_each(threefry_prng_impl.fold_in, len(shape))(words, jnp.broadcast_to(data, shape)))


def _split(eqn: JaxprEqn, keys: jax.Array) -> jax.Array:
    older = lambda words, shape: _older_bits(words, 32, (*shape, 2))
    split = threefry_prng_impl.split if is_partitionable(eqn) else older
    return _as_keys(_each(lambda words: split(words, eqn.params["shape"]), keys.ndim)(jax.random.key_data(keys)))


def _draw(eqn: JaxprEqn, keys: jax.Array) -> jax.Array:
    draw = threefry_prng_impl.random_bits if is_partitionable(eqn) else _older_bits
    width, shape = eqn.params["bit_width"], eqn.params["shape"]
    return _each(lambda words: draw(words, width, shape), keys.ndim)(jax.random.key_data(keys))


_RANDOM: dict[str, Callable[..., jax.Array]] = {
    "random_seed": _seed,
    "random_fold_in": _fold_in,
    "random_split": _split,
    "random_bits": _draw,
    "random_gamma": lambda eqn, keys, alphas: eqn.primitive.impl(keys, alphas, use_vmap=True, **eqn.params),
    "random_clone": lambda eqn, keys: keys,
}


def _numbers(shape: Shape) -> jax.Array:
    """Each element's number in row-major order, with no reshape that would hide the dimensions from peeling."""
    iotas = (
        lax.broadcasted_iota(np.uint32, shape, dim) * np.uint32(math.prod(shape[dim + 1 :]) % 2**32)
        for dim in range(len(shape))
    )
    return functools.reduce(lax.add, iotas) if shape else jnp.uint32(0)


def _counters(shape: Shape) -> Arrays:
    """The high and the low word of each element's number."""
    if math.prod(shape) <= 2**32:
        # Under `vmap`, XLA's threefry on CPUs needs the zeros to be batched as the rest is.
        return (numbers := _numbers(shape)) & 0, numbers
    # JAX may have no 64-bit integers, so the row's number and its length are multiplied by halves.
    row = lax.broadcast_in_dim(_numbers(shape[:-1]), shape, range(len(shape) - 1))
    (a1, a0), (b1, b0) = (row >> 16, row & 0xFFFF), map(np.uint32, divmod(shape[-1], 2**16))
    middle = a1 * b0 + (a0 * b0 >> 16)
    high, first = a1 * b1 + (middle >> 16) + (a0 * b1 + (middle & 0xFFFF) >> 16), row * np.uint32(shape[-1])
    low = first + lax.broadcasted_iota(np.uint32, shape, len(shape) - 1)
    return high + (low < first), low


def _older_bits(key: jax.Array, width: int, shape: Shape) -> jax.Array:
    """The bits without `jax_threefry_partitionable`, element by element, where JAX cuts and joins whole arrays.

    The counters of `n` words are paired as `(i, i + ceil(n / 2))`, and a pair is encrypted into those two words. An
    odd one out is paired with 0. A word holds several narrow draws, and a pair of words one of 64 bits.
    """
    count, per_word = -(-math.prod(shape) * width // 32), max(1, 32 // width)
    half, numbers = np.uint32(-(-count // 2)), _numbers(shape)
    word = lax.div(numbers, np.uint32(per_word))
    first = lax.select(word < half, word, word - half)
    second = jnp.where(first + half < np.uint32(count), first + half, 0)
    left, right = threefry2x32_p.bind(key[0], key[1], first, second)
    if width == 64:
        return left.astype(np.uint64) << 32 | right.astype(np.uint64)
    place = lax.rem(numbers, np.uint32(per_word)) * width
    return (lax.select(word < half, left, right) >> place).astype(f"uint{width}")
