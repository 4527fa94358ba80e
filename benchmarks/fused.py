"""The usual plain JAX of five other rows under `jf.fuse`, against the hand-written fold of each; and the
sweep's families of fused code, whose sizes lie on both sides of the cost rule's limits.
"""

import functools

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import pairwise, streaming  # noqa: F401
from benchmarks.case import ROWS, Case, integers, normal, row, with_gradients
from benchmarks.families import either_way, family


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


def _graph(edges, nodes, width):
    return normal(nodes, width), normal(width, width) * width**-0.5, integers(nodes, edges), integers(nodes, edges)


def _recurrent(xs, w):
    return jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x),) * 2, xs[0], xs)[1]


def _diffusion(u):
    return jax.lax.fori_loop(0, 50, lambda _, u: (jnp.roll(u, 1, 0) + jnp.roll(u, 1, 1) + u) / 3, u)


def _selective(dt, a, c):
    decays = jnp.exp(-(dt[..., None] ** 2) * a**2)
    return jnp.einsum("tdn,tn->td", jax.lax.scan(lambda h, e: (h * e + 1,) * 2, jnp.ones_like(a), decays)[1], c)


def _against_itself(draw, label, function, *arguments):
    return either_way(draw, label, arguments, jf.fuse(function), function)


_PAIRS = {
    "softmax product": (lambda x, y: jax.nn.softmax(x @ y.T) @ y, 512),
    "logsumexp": (lambda x, y: jax.nn.logsumexp(x @ y.T, 1), 1024),
    "contrastive": (pairwise.contrastive, 768),
    "hidden layer": (lambda x, y: jax.nn.relu(x @ y.T) @ y, 256),
    "largest dot": (lambda x, y: (x @ y.T).max(1), 256),
    "variance of dots": (lambda x, y: (x @ y.T).var(1), 256),
    "nearest": (lambda x, y: distances(x, y).min(1), 32),
    "best 12 dots": (lambda x, y: jax.lax.top_k(x @ y.T, 12)[0], 256),
    "best 64 dots": (lambda x, y: jax.lax.top_k(x @ y.T, 64)[0], 256),
    "smoother": (lambda x, y: (lambda k: k / k.sum(1, keepdims=True) @ y)(jnp.exp(-distances(x, y))), 32),
    "solver": (_solver, 16),
    "solver in logs": (_log_solver, 16),
}
_GRAPHS = {
    "sum of neighbours": lambda x, w, a, b: jax.ops.segment_sum(x[a] * w[0], b, len(x)),
    "largest neighbour": lambda x, w, a, b: jax.ops.segment_max(x[a] - x[b], b, len(x)).clip(0),
    "edge layer": lambda x, w, a, b: jax.ops.segment_sum(jnp.tanh(x[a] @ w), b, len(x)),
}


@family
def fused_pairs(draw):
    function, widest = _PAIRS[name := draw.pick(*_PAIRS)]
    count, width = draw.size(200, 3000), draw.size(2, widest)
    return _against_itself(draw, f"{name}, {count} points of {width}", function, *_points(count, width))


@family
def fused_graphs(draw):
    name, sizes = draw.pick(*_GRAPHS), (edges := draw.size(2e4, 4e5), draw.size(100, edges), draw.size(1, 128))
    return _against_itself(draw, f"{name}, {sizes}", _GRAPHS[name], *_graph(*sizes))


@family
def fused_loops(draw):
    batch, width, side = draw.size(1, 256), draw.size(4, 256), draw.size(8, 256)
    loops = {
        f"recurrent layer, {batch} x {width}": (_recurrent, (200, batch, width), (width, width)),
        f"diffusion on {side} x {side}": (_diffusion, (side, side)),
        f"selective scan of {side}": (_selective, (1000, side), (side, 16), (1000, 16)),
    }
    function, *shapes = loops[name := draw.pick(*loops)]
    return _against_itself(draw, name, function, *(normal(*shape) * shape[-1] ** -0.5 for shape in shapes))


@family
def fused_rows(draw):
    # With factors much nearer to 1, XLA's own product of a million is off by 0.6%.
    running = lambda name: lambda x: getattr(jax.lax, name)(1 + x / 300, 1)
    rows = {name: running(name) for name in ("cumsum", "cummax", "cumprod", "cumlogsumexp")}
    rows |= {"variance": lambda x: x.var(1), "softmax product": lambda x: jax.nn.softmax(x) @ x[:64].T}
    name, shape = draw.pick(*rows), draw.shape(draw.size(1e5, 2e6), (1, 5e5), (4, 1e6))
    return _against_itself(draw, f"{name} of {shape}", rows[name], normal(*shape))
