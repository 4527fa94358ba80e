"""The meaning of each call as a Python loop over float64 NumPy values, and the helpers that compare against it."""

import functools

import jax
import jax.numpy as jnp
import numpy as np

KERNEL = {"implementation": "kernel"}
ROUNDING = {jnp.bfloat16: 2e-2, jnp.float16: 3e-3}  # A few roundings, relative to the largest element.


def normal(seed, *shapes, dtype=np.float32):
    """Standard normal arrays, or one array for one shape."""
    random = np.random.default_rng(seed)
    arrays = [np.asarray(random.standard_normal(shape)).astype(dtype) for shape in shapes]
    return arrays[0] if len(arrays) == 1 else tuple(arrays)


def coins(seed, shape, chance=0.6):
    return np.random.default_rng(seed).random(shape) < chance


def integers(seed, low, high, shape, dtype=np.int32):
    return np.random.default_rng(seed).integers(low, high, shape).astype(dtype)


def wide(tree):
    """NumPy arrays, with every float as a float64."""

    def widen(leaf):
        leaf = np.asarray(leaf)
        if jnp.issubdtype(leaf.dtype, jnp.inexact):
            return leaf.astype(np.complex128 if leaf.dtype.kind == "c" else np.float64)
        return leaf

    return jax.tree.map(widen, tree)


def assert_close(actual, expected, tolerance=2e-5):
    """Same shapes; integers exactly; floats within `tolerance`, relative or absolute. NaN equals NaN."""
    for got, wanted in zip(jax.tree.leaves(wide(actual)), jax.tree.leaves(wide(expected)), strict=True):
        assert got.shape == wanted.shape
        if got.dtype.kind in "fc":
            np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance)
        else:
            np.testing.assert_array_equal(got, wanted)


def assert_same_bits(actual, expected):
    actual, expected = np.asarray(actual), np.asarray(expected)
    assert (actual.dtype, actual.shape) == (expected.dtype, expected.shape)
    assert actual.tobytes() == expected.tobytes()


@functools.cache
def quick_options():
    """XLA's options for compiling with little optimisation, as far as this version knows them."""

    def is_known(name, value):
        try:
            jax.jit(lambda: 0).lower().compile({name: value})
        except jax.errors.JaxRuntimeError:
            return False
        return True

    options = {"xla_backend_optimization_level": 0, "xla_cpu_use_fusion_emitters": False}
    return {name: value for name, value in options.items() if is_known(name, value)}


def quick_jit(reference):
    """`jax.jit` for a reference, which runs too briefly to repay optimising."""
    return jax.jit(reference, compiler_options=quick_options())


def assert_gradients_close(function, reference, *arguments, tolerance=1e-4):
    """Compares the values of two JAX functions, and their gradients for one random cotangent."""

    def pulled_back(f, *arguments):
        result, pull = jax.vjp(f, *arguments)
        return result, pull(jax.tree.map(lambda leaf: normal(99, leaf.shape, dtype=leaf.dtype), result))

    actual = jax.jit(functools.partial(pulled_back, function))(*arguments)
    assert_close(actual, quick_jit(functools.partial(pulled_back, reference))(*arguments), tolerance)


def assert_gradients_right(function, reference, *arguments, tolerance=1e-4):
    """`assert_gradients_close`, with the reference in float64. Errors count against each array's largest entry."""

    def pulled_back(f, *arguments):
        result, pull = jax.vjp(f, *arguments)
        return result, pull(jax.tree.map(lambda leaf: normal(99, leaf.shape).astype(leaf.dtype), result))

    actual = wide(jax.jit(functools.partial(pulled_back, function))(*arguments))
    with jax.enable_x64():
        expected = wide(quick_jit(functools.partial(pulled_back, reference))(*wide(arguments)))
    for got, wanted in zip(jax.tree.leaves(actual), jax.tree.leaves(expected), strict=True):
        assert np.isfinite(wanted).all()
        np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * max(abs(wanted).max(), 1), strict=True)


def primitives(function, *arguments):
    """The names of the operations that `function` runs outside its kernels."""

    def names(jaxpr):
        for eqn in jaxpr.eqns:
            inner = eqn.params.get("call_jaxpr") or (eqn.primitive.name == "jit" and eqn.params["jaxpr"])
            yield from names(inner.jaxpr) if inner else [eqn.primitive.name]

    return list(names(jax.make_jaxpr(function)(*arguments).jaxpr))


def elements(xs, axis=0):
    """The elements of `xs` along one axis, or along several in row-major order."""
    leaves, structure = jax.tree.flatten(wide(xs))
    rank = leaves[0].ndim
    axes = range(rank) if axis is None else sorted(a % rank for a in np.atleast_1d(axis))
    moved = [np.moveaxis(leaf, axes, range(len(axes))) for leaf in leaves]
    return [structure.unflatten([leaf[at] for leaf in moved]) for at in np.ndindex(moved[0].shape[: len(axes)])]


def stack(trees, axis=0):
    return jax.tree.map(lambda *leaves: np.stack(leaves, axis), *trees)


def fold(step, init, xs, axis=0, where=None, start=0, stop=np.inf, reverse=False):
    state, numbered = wide(init), list(enumerate(elements(xs, axis)))
    for position, x in numbered[::-1] if reverse else numbered:
        if start <= position < stop and (where is None or np.ravel(where)[position]):
            state = step(state, x)
    return state


def scan(f, init, xs, axis=0, reverse=False):
    carry, ys, order = wide(init), [], -1 if reverse else 1
    for x in elements(xs, axis)[::order]:
        carry, y = f(carry, x)
        ys.append(y)
    return carry, stack(ys[::order], axis)


def accumulate(step, identity, xs, axis=0, where=None, restart=None, reverse=False, exclusive=False, init=None):
    """The final state, and the states stacked."""
    length = len(elements(xs, axis))
    flags = np.ones(length, bool) if where is None else where, np.zeros(length, bool) if restart is None else restart

    def visit(state, position):
        before = wide(identity) if flags[1][position] else state
        after = step(before, items[position]) if flags[0][position] else before
        return after, before if exclusive else after

    items = elements(xs, axis)
    final, states = scan(visit, identity if init is None else init, np.arange(length), reverse=reverse)
    return final, jax.tree.map(lambda leaf: np.moveaxis(leaf, 0, axis), states)


def segment_reduce(step, identity, xs, ids, count, where=True):
    return stack([fold(step, identity, xs, where=(ids == segment) & where) for segment in range(count)])


def scatter(operand, indices, updates, combine, axes=(0,), where=True):
    """For one array. `updates` has its positions first here, wherever NumPy would put them."""
    result, indices, updates = np.array(wide(operand)), np.broadcast_arrays(*indices), wide(updates)
    places, where = np.moveaxis(result, axes, range(len(axes))), np.broadcast_to(where, indices[0].shape)
    for position in np.ndindex(where.shape):
        place = tuple(int(index[position]) for index in indices)
        if where[position] and all(0 <= index < size for index, size in zip(place, places.shape)):
            places[place] = combine(places[place], updates[position])
    return result


def logsumexp(x, axis):
    return np.logaddexp.reduce(wide(x), axis, initial=-np.inf)


def softmax(x, axis=-1, where=True):
    x = np.where(where, wide(x), -np.inf)
    peak = x.max(axis, keepdims=True, initial=-np.inf)
    weights = np.exp(x - np.where(peak == -np.inf, 0, peak))
    return weights / np.maximum(weights.sum(axis, keepdims=True), 1)


def attention(query, key, value, seen=True, change=lambda scores: scores):
    """The output and the logsumexp. `seen` and `change` work on scaled scores of shape [batch, head, query, key]."""
    query, key, value = wide((query, key, value))
    key, value = (np.repeat(array, query.shape[2] // array.shape[2], 2) for array in (key, value))
    scores = np.where(seen, change(np.einsum("bthd,bshd->bhts", query, key) / query.shape[-1] ** 0.5), -np.inf)
    return np.einsum("bhts,bshd->bthd", softmax(scores), value), logsumexp(scores, -1).transpose(0, 2, 1)
