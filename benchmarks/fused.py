"""The usual plain JAX of five other rows under `jf.fuse`, against the hand-written fold of each."""

import functools

import jax
import jax.numpy as jnp

import jaxfold as jf
from benchmarks import pairwise, streaming  # noqa: F401
from benchmarks.case import ROWS, Case, row, with_gradients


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
