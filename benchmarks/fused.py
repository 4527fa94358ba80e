"""The usual plain JAX of five other rows under `jf.fuse`, against the hand-written fold of each."""

import functools
import itertools

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import pairwise, streaming  # noqa: F401
from benchmarks.case import ROWS, Case, integers, normal, row, with_gradients


def attention_grad(fuse):
    return with_gradients(fuse(functools.partial(jax.nn.dot_product_attention, is_causal=True)), 3)


def sinkhorn_grad(fuse):
    def soft_minimum(x, y, potential):
        return jax.nn.logsumexp(potential - ((x[:, None] - y[None]) ** 2).sum(-1), 1)

    return with_gradients(fuse(soft_minimum), 3)


def nearest_neighbours(fuse):
    nearest = fuse(lambda x, y: jax.lax.top_k(-((x[:, None] - y[None]) ** 2).sum(-1), 8))

    def looked_up(x, y):
        values, indices = nearest(x, y)
        return values, ((x[:, None] - y[indices]) ** 2).sum(-1)

    return looked_up


def message_passing(fuse):
    def pass_messages(features, weights, senders, receivers):
        messages = features[senders] * weights[:, None]
        return jax.ops.segment_sum(messages, receivers, len(features), indices_are_sorted=True)

    return fuse(pass_messages)


def cross_entropy_grad(fuse):
    def losses(hidden, weight, labels):
        logits = hidden @ weight.T
        return jax.nn.logsumexp(logits, 1) - jnp.take_along_axis(logits, labels[:, None], 1)[:, 0]

    return with_gradients(fuse(losses), 2)


def fused_case(program, *sizes):
    """`program` gives what the row of its name times, from the decorator to use."""
    folded = ROWS[program.__name__].make(*sizes)
    ours = program(functools.partial(jf.fuse, implementation="kernel"))
    options = dict(flops=folded.flops, tolerance=folded.tolerance)
    return Case(folded.arguments, ours, folded.plain, {"fold": folded.ours}, **options)


PROGRAMS = attention_grad, sinkhorn_grad, nearest_neighbours, message_passing, cross_entropy_grad
for _program in PROGRAMS:
    _row = ROWS[_program.__name__]
    _register = row(_row.sizes, _row.odd_sizes, gpu_scale=_row.gpu_scale, name=f"fused_{_program.__name__}", fold=0.9)
    _register(functools.partial(fused_case, _program))


def distances(x, y):
    return ((x[:, None] - y[None]) ** 2).sum(-1)


def _points(count, width):
    return normal(count, width) * width**-0.5, normal(count + 3, width) * width**-0.5


def _solver(x, y):
    kernel = jnp.exp(-distances(x, y))
    return jax.lax.fori_loop(0, 30, lambda _, u: 1 / (kernel @ (1 / (u @ kernel))), jnp.ones(len(x)))


def _log_solver(x, y):
    cost = distances(x, y)
    step = lambda _, f: -jax.nn.logsumexp(-jax.nn.logsumexp(f[:, None] - cost, 0) - cost, 1)
    return jax.lax.fori_loop(0, 5, step, jnp.zeros(len(x)))


def _contrastive(x, y):
    logits = x @ y.T
    return jax.nn.logsumexp(logits, 0).sum() + jax.nn.logsumexp(logits, 1).sum()


def _graph(edges, nodes, width):
    return normal(nodes, width), normal(width, width) * width**-0.5, integers(nodes, edges), integers(nodes, edges)


def _recurrent(xs, w):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


def _diffusion(u):
    return jax.lax.fori_loop(0, 50, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1) + u) / 3, u)


def _selective(dt, a, c):
    decays = jnp.exp(-(dt[..., None] ** 2) * a**2)
    return jnp.einsum("tdn,tn->td", jax.lax.scan(lambda h, e: (h * e + 1,) * 2, jnp.ones_like(a), decays)[1], c)


def plain_programs():
    """Names, functions, and what makes their arguments. For each kind there are sizes at which a kernel would lose."""
    pairs = {
        "softmax product": (lambda x, y: jax.nn.softmax(x @ y.T) @ y, (16, 128, 512)),
        "logsumexp": (lambda x, y: jax.nn.logsumexp(x @ y.T, 1), (16, 256, 1024)),
        "contrastive": (_contrastive, (64, 768)),
        "hidden layer": (lambda x, y: jax.nn.relu(x @ y.T) @ y, (8, 64, 256)),
        "largest dot": (lambda x, y: (x @ y.T).max(1), (8, 256)),
        "variance of dots": (lambda x, y: (x @ y.T).var(1), (8, 256)),
        "nearest": (lambda x, y: distances(x, y).min(1), (3, 32)),
        "best 12 dots": (lambda x, y: jax.lax.top_k(x @ y.T, 12)[0], (8,)),
        "best 16 dots": (lambda x, y: jax.lax.top_k(x @ y.T, 16)[0], (8, 256)),
        "best 64 dots": (lambda x, y: jax.lax.top_k(x @ y.T, 64)[0], (8,)),
        "smoother": (lambda x, y: (lambda k: k / k.sum(1, keepdims=True) @ y)(jnp.exp(-distances(x, y))), (3, 32)),
        "solver": (_solver, (2, 16)),
        "solver in logs": (_log_solver, (2, 16)),
    }
    for name, (function, widths) in pairs.items():
        for count, width in [(200, widths[0]), *((2000, width) for width in widths)]:
            yield f"{name}, {count} points of {width}", function, functools.partial(_points, count, width)
    graphs = {
        "sum of neighbours": lambda x, w, a, b: jax.ops.segment_sum(x[a] * w[0], b, len(x)),
        "largest neighbour": lambda x, w, a, b: jax.ops.segment_max(x[a] - x[b], b, len(x)).clip(0),
        "edge layer": lambda x, w, a, b: jax.ops.segment_sum(jnp.tanh(x[a] @ w), b, len(x)),
    }
    for (name, function), width in itertools.product(graphs.items(), (1, 8, 128)):
        yield f"{name}, width {width}", function, functools.partial(_graph, 200_000, 20_000, width)
    for name, shape in itertools.product(("cumsum", "cummax", "cumprod", "cumlogsumexp"), [(1000, 1000), (10**6,)]):
        # With factors much nearer to 1, XLA's own product of a million is off by 0.6%.
        running = lambda x, name=name: getattr(jax.lax, name)(1 + x / 300, x.ndim - 1)
        yield f"{name} of {shape}", running, lambda shape=shape: [normal(*shape)]
    for batch, width in (1, 4), (256, 8), (32, 64), (32, 512):
        arguments = lambda batch=batch, width=width: (normal(500, batch, width), normal(width, width) / width)
        yield f"recurrent layer, {batch} x {width}", _recurrent, arguments
    for side in 8, 32, 256:
        yield f"diffusion on {side} x {side}", _diffusion, lambda side=side: [normal(side, side)]
    yield "selective scan", _selective, lambda: (normal(1000, 256), normal(256, 16), normal(1000, 16))
    yield "softmax of an input", lambda x, v: jax.nn.softmax(x) @ v, lambda: (normal(2000, 2000), normal(2000, 64))
    yield "variance of an input", lambda x: x.var(1), lambda: [normal(2000, 2000)]
    yield "variances of short rows", lambda x: x.var(1), lambda: [normal(500_000, 8)]
