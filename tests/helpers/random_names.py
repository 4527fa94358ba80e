"""The names that the source of a random call may use: custom rules, a user's reducers, and derivatives."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax


def namespace(jf, floats, ints, slope=0.5):
    """`jf` is jaxfold or its oracle. `slope` changes the custom rules, and no value."""
    types = {"F": jnp.dtype(floats).type, "W": jnp.promote_types(floats, "float32").type, "I": jnp.dtype(ints).type}
    modules = {"jax": jax, "jnp": jnp, "lax": lax, "jf": jf, "R": jf.reducers, "KERNEL": {"implementation": "kernel"}}
    helpers = {function.__name__: function for function in (bounded, gradient, tangent, matrix, root)}
    return types | modules | helpers | custom_rules(slope) | _reducers(jf.Reducer)


def custom_rules(slope):
    """None is its function's true derivative, so a rewrite that loses a rule shows. `clipped` is not even linear."""
    with_jvp = jax.custom_jvp(lambda x: x * x)
    with_jvp.defjvp(lambda primals, tangents: (with_jvp(*primals), slope * tangents[0]))
    with_vjp = jax.custom_vjp(lambda x: x * x / 2)
    with_vjp.defvjp(lambda x: (with_vjp(x), x), lambda x, cotangent: (slope * cotangent * (x + 1),))
    clipped = jax.custom_vjp(lambda x: x)
    clipped.defvjp(lambda x: (x, None), lambda _, cotangent: (jnp.clip(cotangent, -slope / 64, slope / 64),))
    return {"with_jvp": with_jvp, "with_vjp": with_vjp, "clipped": clipped}


def _reducers(Reducer):
    def logsumexp(larger, **fields):
        def merge(a, b):
            peak = larger(a[0], b[0])
            return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)

        finish = lambda state: state[0] + jnp.log(jnp.where(state[1] == 0, 1, state[1]))
        return Reducer(merge, (-jnp.inf, 0), lambda x: (x, jnp.ones_like(x)), finish, **fields)

    share = lambda part, total: (jnp.zeros_like(part[0]), part[1] * jnp.exp(part[0] - total[0]))
    # A polynomial hash: exact, and changed by any element that is lost, repeated or out of order.
    hashed = lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1])
    return {
        "TEXTBOOK": logsumexp(jnp.maximum, commutative=True),
        # The earlier peak wins a tie, so even the state's derivative is the same under any grouping.
        "SHARING": logsumexp(lambda a, b: jnp.where((a >= b) | (a != a), a, b), share=share),
        "HASH": Reducer(hashed, (1, 0), lambda x: (jnp.full_like(x, 31), x), lambda state: state[1]),
    }


def _is_float(leaf):
    return jnp.issubdtype(leaf.dtype, jnp.floating)


def bounded(result):
    """Any result as a float in [-1, 1]. An integer gives only its low bits, which are the same at any width."""
    return jnp.tanh(result / 4) if _is_float(result) else (result.astype("int32") % 16).astype("float32") / 16


def matrix(values, size):
    """Close to twice the identity. XLA, which may get a part of a body, factorises no 16-bit floats."""
    return jnp.resize(values, (size, size)).astype(jnp.promote_types(values.dtype, "float32")) / size / 2 + 2 * jnp.eye(
        size, dtype=values.dtype
    )


def root(value):
    """The `x` with `x + sin(x) / 4 = value`, whose derivative is implicit."""
    iterate = lambda f, x: lax.fori_loop(0, 24, lambda _, x: x - f(x), x)
    return lax.custom_root(lambda x: x + jnp.sin(x) / 4 - value, value, iterate, lambda f, y: y / f(jnp.ones_like(y)))


def dyadic(random, shape, dtype):
    """Multiples of 1/16 in [-1, 1], which every float type holds exactly."""
    return np.asarray(random.integers(-16, 17, shape) / 16).astype(dtype)


def _directions(leaves, scale=1):
    random = np.random.default_rng(0)
    return [np.asarray(scale * dyadic(random, leaf.shape, float)).astype(leaf.dtype) for leaf in leaves]


def _of_some(function, arguments, numbers):
    """`function` of only the numbered arguments, with the floats among its results first."""

    def restricted(*values):
        moved = dict(zip(numbers, values))
        results = jax.tree.leaves(function(*(moved.get(n, argument) for n, argument in enumerate(arguments))))
        return [leaf for leaf in results if _is_float(leaf)], results

    return restricted, [arguments[n] for n in numbers]


def tangent(function, numbers):
    def run(*arguments):
        restricted, values = _of_some(function, arguments, numbers)
        _, tangents, results = jax.jvp(restricted, values, _directions(values), has_aux=True)
        return results, tangents

    return run


def gradient(function, numbers, loss_scale=1):
    def run(*arguments):
        restricted, values = _of_some(function, arguments, numbers)
        floats, pull, results = jax.vjp(restricted, *values, has_aux=True)
        gradients = pull(_directions(floats, loss_scale))
        return results, [leaf.astype(jnp.promote_types(leaf.dtype, "float32")) / loss_scale for leaf in gradients]

    return run
