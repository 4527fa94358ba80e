"""Rows that are bound by memory: scans, row reductions, scatters and segments."""

import functools

import jax
import jax.numpy as jnp
from jax import lax

import jaxfold as jf
from benchmarks.case import Case, integers, normal, row, with_gradients

KERNEL = dict(implementation="kernel")


def recur(a, b):
    return jf.accumulate(jf.reducers.affine, (a, b), axis=1, **KERNEL)


def recur_by_scan(a, b):
    step = lambda h, x: (x[0] * h + x[1],) * 2
    return lax.scan(step, jnp.zeros_like(b[:, 0]), (a.swapaxes(0, 1), b.swapaxes(0, 1)))[1].swapaxes(0, 1)


def recur_by_tree(a, b):
    return lax.associative_scan(lambda x, y: (x[0] * y[0], y[0] * x[1] + y[1]), (a, b), axis=1)[1]


_SEQUENCES = (8, 2048, 512), (7, 2039, 523)


@row(*_SEQUENCES, jax=2.5, floor=0.85)
def recurrence(*shape):
    return Case(
        (jax.nn.sigmoid(normal(*shape)), normal(*shape)), recur, [recur_by_scan, recur_by_tree], {"floor": jnp.multiply}
    )


@row(*_SEQUENCES, jax=2)
def recurrence_grad(*shape):
    ours, *plain = (with_gradients(function, 2) for function in (recur, recur_by_scan, recur_by_tree))
    return Case((jax.nn.sigmoid(normal(*shape)), normal(*shape), normal(*shape)), ours, plain)


@row((4, 6000, 192), (3, 10_007, 130), jax=2)
def gated_recurrence_grad(*shape, options=KERNEL):
    """The gates of a minimal GRU, computed in the prologue."""
    gates = lambda e: (jax.nn.sigmoid(-e[0]), jax.nn.sigmoid(e[0]) * jnp.tanh(e[1]))
    ours = lambda *xs: jf.accumulate(jf.reducers.affine, xs, axis=1, prologue=gates, **options)
    plain = [lambda *xs, recur=recur: recur(*gates(xs)) for recur in (recur_by_scan, recur_by_tree)]
    return Case([normal(*shape) for _ in range(3)], with_gradients(ours, 2), [with_gradients(f, 2) for f in plain])


@row((4096, 500), (4001, 503), jax=5, gpu_scale=32)
def batched_filter(filters, steps):
    """Kalman filters of a position and a velocity in the plane, from noisy positions."""
    move, observe = jnp.eye(4) + 0.1 * jnp.eye(4, k=2), jnp.eye(2, 4)

    def run(scan, product):
        def step(state, seen):
            mean = product(move, state[0][:, None])[:, 0]
            spread = product(product(move, state[1]), move.T) + 0.01 * jnp.eye(4)
            cross = product(spread, observe.T)
            (a, b), (c, d) = product(observe, cross) + 0.5 * jnp.eye(2)
            gain = product(cross, jnp.array([[d, -b], [-c, a]]) / (a * d - b * c))
            mean = mean + product(gain, seen[:, None] - product(observe, mean[:, None]))[:, 0]
            return (mean, spread - product(gain, cross.T)), mean

        return jax.vmap(lambda track: scan(step, (jnp.zeros(4), jnp.eye(4)), track)[1])

    exact = functools.partial(jnp.matmul, precision="highest")
    plain = [run(lax.scan, product) for product in (exact, lambda a, b: (a[:, :, None] * b).sum(1))]
    ours = run(functools.partial(jf.scan, **KERNEL), exact)
    return Case((normal(filters, steps, 2),), ours, plain, flops=500 * filters * steps)


_MATRIX = (4096, 4096), (4093, 4099)


@row(*_MATRIX, jax=2, floor=0.75)
def cumsum(*shape):
    ours = functools.partial(jf.accumulate, jf.reducers.sum, axis=1, **KERNEL)
    return Case((normal(*shape),), ours, [lambda x: jnp.cumsum(x, 1)], {"floor": jnp.negative})


@row(*_MATRIX, jax=1, floor=0.75)
def softmax(*shape):
    return Case(
        (normal(*shape),), functools.partial(jf.nn.softmax, **KERNEL), [jax.nn.softmax], {"floor": jnp.negative}
    )


@row(*_MATRIX, jax=5)
def user_logsumexp(*shape):
    def merge(a, b):
        peak = jnp.maximum(a[0], b[0])
        return peak, a[1] * jnp.exp(a[0] - peak) + b[1] * jnp.exp(b[0] - peak)

    finish = lambda state: state[0] + jnp.log(state[1])
    ours = functools.partial(
        jf.reduce, jf.Reducer(merge, (-jnp.inf, 0), lambda x: (x, jnp.ones_like(x)), finish), axis=1, **KERNEL
    )
    # `lax.reduce` may merge two identities, so its identity must be finite.
    plain = lambda x: finish(lax.reduce((x, jnp.ones_like(x)), (-1e30, 0.0), merge, (1,)))
    return Case((normal(*shape),), ours, [plain])


def sum_then_gelu(*shape, axis):
    def ours(x, bias):
        return jf.reduce(jf.reducers.sum, x, axis=axis, epilogue=lambda total: jax.nn.gelu(total + bias), **KERNEL)

    return Case((normal(*shape), normal(shape[1 - axis])), ours, [lambda x, bias: jax.nn.gelu(x.sum(axis) + bias)])


row(*_MATRIX, name="inner_epilogue", jax=0.95)(functools.partial(sum_then_gelu, axis=1))
row(*_MATRIX, name="outer_epilogue", jax=0.95)(functools.partial(sum_then_gelu, axis=0))

_EDGES = (1_000_000, 100_000, 64), (999_983, 100_003, 61)


@row(*_EDGES, jax=1)
def scatter_add(count, places, width):
    return Case(
        (normal(places, width), integers(places, count), normal(count, width)),
        functools.partial(jf.scatter, combine="add", **KERNEL),
        [lambda table, ids, updates: table.at[ids].add(updates)],
    )


def segment_maxima(places):
    ours = lambda values, ids: jf.segment_reduce(jf.reducers.max, values, ids, places, **KERNEL)
    return ours, lambda values, ids: jax.ops.segment_max(values, ids, places)


@row(*_EDGES, jax=1.5, torch=1.3)
def segment_max(count, places, width):
    def torch(values, ids):
        lowest = values.new_full((places, width), -float("inf"))
        return lowest.scatter_reduce_(0, ids.long()[:, None].expand(-1, width), values, "amax")

    ours, plain = segment_maxima(places)
    return Case((normal(count, width), integers(places, count)), ours, [plain], torch=torch)


@row(*_EDGES, jax=2.5, gpu_scale=4)
def segment_max_grad(count, places, width):
    ours, plain = (with_gradients(function, 1) for function in segment_maxima(places))
    return Case((normal(count, width), integers(places, count), normal(places, width)), ours, [plain])


def pass_messages(features, weights, senders, receivers):
    message = lambda edge: features[edge[0]] * edge[1]
    options = dict(prologue=message, indices_are_sorted=True, **KERNEL)
    return jf.segment_reduce(jf.reducers.sum, (senders, weights), receivers, len(features), **options)


@row(*_EDGES, jax=6, torch=1.4)
def message_passing(edges, nodes, width):
    def plain(features, weights, senders, receivers):
        return jax.ops.segment_sum(features[senders] * weights[:, None], receivers, nodes, indices_are_sorted=True)

    @functools.cache
    def matrix(weights, senders, receivers):
        import torch

        offsets = torch.searchsorted(receivers, torch.arange(nodes + 1, device=receivers.device), out_int32=True)
        return torch.sparse_csr_tensor(offsets, senders, weights, (nodes, nodes))

    arguments = normal(nodes, width), normal(edges), integers(nodes, edges), jnp.sort(integers(nodes, edges))
    return Case(arguments, pass_messages, [plain], torch=lambda features, *graph: matrix(*graph) @ features)
