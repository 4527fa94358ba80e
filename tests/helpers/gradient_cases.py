"""Every kind of call, each with its spelling in plain JAX."""

import functools
import itertools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxfold as jf
from jaxfold import reducers

fold, scan, reduce, accumulate, segment_reduce, scatter = (
    functools.partial(function, implementation="kernel")
    for function in (jf.fold, jf.scan, jf.reduce, jf.accumulate, jf.segment_reduce, jf.scatter)
)

KEEP = np.array([1, 0, 1, 1, 0, 1, 1, 1, 0, 1, 1], bool)
IDS = np.array([3, 0, 3, -1, 1, 3, 7, 0, 1, 3, 1])  # For 5 places: duplicates, places never hit, dropped ids.
ROWS = np.array([2, 2, 0, 5, 6, 1, 2, 4, 4, 0, 6])


class Case(NamedTuple):
    ours: Callable
    plain: Callable
    shapes: tuple


CASES = {}


def case(*shapes):
    """Registers a function that returns two functions of arrays of these shapes: ours, and one in plain JAX."""
    return lambda make: CASES.setdefault(make.__name__, Case(*make(), shapes))


def python_fold(step, state, xs, positions):
    for position in positions:
        state = step(state, jax.tree.map(lambda x: x[position], xs))  # noqa: B023
    return state


def python_scatter(combine, operand, ids, updates):
    for place, update in zip(ids, updates):
        if 0 <= place < len(operand):
            operand = operand.at[place].set(combine(operand[place], update))
    return operand


def merge_softmax(a, b):
    peak = jnp.stack([a[0], b[0]]).max(0)
    first, second = jnp.exp(a[0] - peak), jnp.exp(b[0] - peak)
    return peak, a[1] * first + b[1] * second, a[2] * first + b[2] * second


# From this spelling of the maximum no `share` is derived, so its gradient goes back through the states.
TEXTBOOK_SOFTMAX = jf.Reducer(merge_softmax, (-np.inf, 0, 0), lambda e: (e[0], 1.0, e[1]), lambda s: (s[2] / s[1],))


def windowed_attention(reducer):
    def ours(q, k, v, slope):
        def row(q, index):
            prologue = lambda x: (q @ x[0] + slope * (x[2] - index), x[1])
            return reduce(reducer, (k, v, jnp.arange(len(k))), prologue=prologue, start=index - 6, stop=index + 1)[0]

        return jax.vmap(row)(q, jnp.arange(len(q)))

    def plain(q, k, v, slope):
        distance = np.arange(len(k)) - np.arange(len(q))[:, None]
        return jax.nn.softmax(q @ k.T + slope * distance, where=(distance <= 0) & (distance >= -6)) @ v

    return ours, plain


@case((19, 5), (17, 5), (17, 3), ())
def attention():
    return windowed_attention(reducers.softmax_mean)


@case((19, 5), (17, 5), (17, 3), ())
def textbook_attention():
    return windowed_attention(TEXTBOOK_SOFTMAX)


@case((2, 9, 4, 5), (2, 9, 2, 5), (2, 9, 2, 5))
def grouped_attention():
    def plain(q, k, v):
        scores = jnp.einsum("bthd,bshd->bhts", q, k.repeat(2, 2)) / 5**0.5
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores, where=np.tri(9, dtype=bool)), v.repeat(2, 2))

    return functools.partial(jf.nn.dot_product_attention, is_causal=True, implementation="kernel"), plain


@case((2, 6, 2, 3), (2, 11))
def attention_with_learned_distances():
    def ours(x, table):
        biased = lambda score, batch, head, query, key: score + table[head, query - key + 5]
        return jf.nn.dot_product_attention(x, x, x, score_mod=biased, implementation="kernel")

    def plain(x, table):
        scores = jnp.einsum("bthd,bshd->bhts", x, x) / 3**0.5 + table[:, np.arange(6)[:, None] - np.arange(6) + 5]
        return jnp.einsum("bhts,bshd->bthd", jax.nn.softmax(scores), x)

    return ours, plain


@case((11, 3), (3,))
def masked_moments_with_epilogue():
    def ours(x, gain):
        return reduce(reducers.moments, x, where=KEEP, epilogue=lambda m: gain * m.mean * lax.rsqrt(m.variance))

    return ours, lambda x, gain: gain * x[KEEP].mean(0) / x[KEEP].std(0)


@case((11, 3))
def softmax_as_epilogue():
    return lambda x: reduce(reducers.logsumexp, x, epilogue=lambda total: jnp.exp(x - total)), lambda x: jax.nn.softmax(
        x, 0
    )


@case((11,))
def resumed_logsumexp():
    def ours(x):
        _, state = reduce(reducers.logsumexp, x[:4], return_state=True)
        return reduce(reducers.logsumexp, x[4:], init=state)

    return ours, jax.nn.logsumexp


@case((11, 3), (3,))
def maximum_of_computed_values():
    return lambda x, w: reduce(reducers.max, x, prologue=lambda x: jnp.sin(x) @ w), lambda x, w: (jnp.sin(x) @ w).max()


@case((3, 11))
def top_three():
    return lambda x: reduce(reducers.top_k(3), x, axis=1).values, lambda x: lax.top_k(x, 3)[0]


@case((5, 2, 2))
def matrix_product():
    product = jf.Reducer(jnp.matmul, np.eye(2, dtype=np.float32))
    return lambda x: reduce(product, x), lambda x: functools.reduce(jnp.matmul, list(x))


@case((3, 11, 4), (4, 4), (4,))
def masked_rnn_backwards():
    def cell(w):
        return lambda h, x: jnp.tanh(w @ h + x)

    def ours(x, w, first):
        return jax.vmap(lambda x: fold(cell(w), first, x, where=KEEP, start=2, stop=10, reverse=True))(x)

    return ours, lambda x, w, first: jax.vmap(lambda x: python_fold(cell(w), first, x, [9, 7, 6, 5, 3, 2]))(x)


@case((11, 3), (3,), ())
def scan_with_counter():
    def run(scan, x, first, rate):
        def step(carry, x):
            h, count = carry
            h = jnp.sin(h * rate + x / count)
            return (h, count + 1), (h, rate * rate, count)

        (last, _), (states, constants, _) = scan(step, (first, 1), x, reverse=True)
        return last, states, constants

    return functools.partial(run, scan), functools.partial(run, lax.scan)


def plain_recurrence(a, b, first):
    return lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, first, (a, b))[1]


@case((11, 3), (11, 3), (3,))
def recurrence():
    return lambda a, b, first: accumulate(reducers.affine, (a, b), init=(1, first)), plain_recurrence


@case((3,), (11, 3), (11, 3))
def complex_recurrence():
    def run(recur, angle, real, imaginary):
        h = recur(jnp.broadcast_to(0.9 * jnp.exp(1j * angle), real.shape), lax.complex(real, imaginary))
        return h.real, h.imag

    ours = functools.partial(run, lambda a, b: accumulate(reducers.affine, (a, b)))
    return ours, functools.partial(run, lambda a, b: plain_recurrence(a, b, jnp.zeros_like(b[0])))


@case((3, 11), (7,), (7,))
def selective_scan_backwards():
    def run(scan, x, rates, first):
        def step(h, x):
            h = jnp.exp(-((rates * x) ** 2)) * h + x
            return h, h @ h

        return jax.vmap(lambda x: scan(step, first, x, reverse=True))(x)

    return functools.partial(run, scan), functools.partial(run, lax.scan)


@case((11,), (70,))
def masked_running_product_with_restarts():
    restart = np.arange(11) % 4 == 1

    def ours(x, table):
        prologue = lambda e: e[0] + table[e[1]]
        return accumulate(reducers.prod, (x, ROWS), prologue=prologue, where=KEEP, restart=restart, exclusive=True)

    def plain(x, table):
        state, results = 1.0, []
        for position in range(11):
            results.append(1.0 if restart[position] else state)
            state = results[-1] * (x[position] + table[ROWS[position]] if KEEP[position] else 1)
        return jnp.array(results)

    return ours, plain


@case((7, 3), (11,))
def message_passing():
    ids = np.sort(IDS)

    def ours(x, w):
        prologue = lambda edge: x[edge[0]] * edge[1]
        return segment_reduce(reducers.sum, (ROWS, w), ids, 5, prologue=prologue, indices_are_sorted=True)

    return ours, lambda x, w: python_scatter(jnp.add, jnp.zeros((5, 3)), ids, x[ROWS] * w[:, None])


@case((7, 3), (11,))
def sparse_rows():
    starts = np.array([0, 3, 3, 4, 11])

    def ours(x, w):
        row = lambda start, stop: reduce(
            reducers.sum, (ROWS, w), prologue=lambda e: jnp.sin(x[e[0]]) * e[1], start=start, stop=stop
        )
        return jax.vmap(row)(starts[:-1], starts[1:])

    def plain(x, w):
        return jnp.stack([(jnp.sin(x[ROWS]) * w[:, None])[a:b].sum(0) for a, b in itertools.pairwise(starts)])

    return ours, plain


@case((9, 10))
def gathers_of_several_places():
    def read(table, row):
        filled = jnp.take(table, jnp.stack([row, row + 4]), axis=0, mode="fill", fill_value=0.5)
        return jnp.sin(filled).sum() * lax.dynamic_slice(table, (row, row + 3), (2, 3)).sum()

    ours = lambda table: reduce(reducers.sum, ROWS, prologue=functools.partial(read, table))
    return ours, lambda table: sum(read(table, row) for row in ROWS)


@case((9, 10), (10,))
def gather_from_computed_table():
    def ours(table, w):
        return reduce(reducers.logsumexp, ROWS, prologue=lambda row: (table * w).T[row])

    return ours, lambda table, w: jax.nn.logsumexp((table * w).T[ROWS], 0)


@case((11, 3))
def segment_maximum():
    def plain(x):
        return jnp.maximum(python_scatter(jnp.maximum, jnp.full((5, 3), -np.inf), IDS, x), -9)

    return lambda x: jnp.maximum(segment_reduce(reducers.max, x, IDS, 5), -9), plain


@case((3,), (12, 3))
def nested_calls():
    def ours(q, keys):
        def step(total, block):
            return jnp.logaddexp(total, reduce(reducers.logsumexp, block, prologue=lambda key: key @ q))

        return fold(step, 0.0, keys.reshape(4, 3, 3))

    return ours, lambda q, keys: jnp.logaddexp(0, jax.nn.logsumexp(keys @ q))


def scatter_pair(combine, plain_combine, ids=IDS, **options):
    def ours(operand, updates):
        return scatter(operand, ids, updates, combine, axis=1, where=KEEP, **options)

    return ours, lambda operand, updates: python_scatter(plain_combine, operand.T, ids[KEEP], updates.T[KEEP]).T


@case((3, 5), (3, 11))
def scatter_set():
    return scatter_pair("set", lambda old, update: update)


@case((3, 5), (3, 11))
def scatter_add():
    return scatter_pair("add", jnp.add)


@case((3, 5), (3, 11))
def scatter_max():
    return scatter_pair("max", jnp.maximum)


@case((3, 5), (3, 11))
def scatter_unique_products():
    return scatter_pair("mul", jnp.multiply, np.arange(11)[::-1] - 2, unique_indices=True)


@case((5, 3), (11, 3), (3, 3))
def scatter_with_any_combiner():
    def cell(w):
        return lambda old, update: jnp.tanh(w @ old) * update + old

    ours = lambda operand, updates, w: scatter(operand, IDS, updates, cell(w))
    return ours, lambda operand, updates, w: python_scatter(cell(w), operand, IDS, updates)


@jax.custom_jvp
def doubled_slope(x):
    return jnp.sin(x)


doubled_slope.defjvps(lambda tangent, _, x: 2 * jnp.cos(x) * tangent)


@jax.custom_vjp
def tripled_slope(x):
    return jnp.sin(x)


tripled_slope.defvjp(lambda x: (jnp.sin(x), x), lambda x, cotangent: (3 * jnp.cos(x) * cotangent,))


def custom_rule_pair(activation):
    def step(w):
        return lambda h, x: activation(h * x + activation(w))

    return lambda x, w: fold(step(w), jnp.ones_like(w), x), lambda x, w: python_fold(step(w), 1.0, x, range(5))


@case((5,), ())
def custom_jvp():
    return custom_rule_pair(doubled_slope)


@case((5,), ())
def custom_vjp():
    return custom_rule_pair(tripled_slope)


def random_like(shape, seed):
    return np.random.default_rng(seed).normal(size=shape).astype(np.float32)
