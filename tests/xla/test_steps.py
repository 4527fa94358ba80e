"""`implementation="xla"` for loops that have no blocks: in pieces on accelerators, and without a state."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import assert_close, assert_gradients_right, coins, normal, wide

import jaxfold as jf
from jaxfold import reducers
from jaxfold._loop import xla
from jaxfold._xla import blocks

pytestmark = pytest.mark.cpu_only
XLA = dict(implementation="xla")


@pytest.fixture
def longest_walk(monkeypatch):
    """Runs what a TPU would, and tells the most steps that XLA took one after another."""
    lengths, run, walk = [], blocks.run, xla.run
    monkeypatch.setattr(blocks, "run", lambda loop, platforms: run(loop, platforms=["tpu"]))
    monkeypatch.setattr(xla, "run", lambda loop: (lengths.append(loop.length), walk(loop))[1])
    jax.clear_caches()
    yield lambda: max(lengths)
    jax.clear_caches()


@pytest.mark.parametrize(("length", "reverse"), [(1023, False), (1024, False), (1201, False), (1201, True)])
def test_a_masked_recurrence_with_restarts(longest_walk, length, reverse):
    a, b = normal(0, *[(3, length, 2)] * 2)
    options = dict(axis=1, where=coins(0, length), restart=coins(1, length, 0.01), reverse=reverse)
    expected = oracles.accumulate(lambda h, e: e[0] * h + e[1], np.zeros((3, 2)), (np.tanh(a), b), **options)[1]
    assert_close(jf.accumulate(reducers.affine, (np.tanh(a), b), **options, **XLA), expected)
    assert (longest_walk() < 40) == (length >= 1024)


def test_positions_and_gradients_in_pieces(longest_walk):
    x = normal(1, (5, 1301))
    best = jax.vmap(functools.partial(jf.reduce, reducers.top_k(3), **XLA))(x)
    assert_close(tuple(best), (-np.sort(-x)[:, :3], np.argsort(-x)[:, :3]))
    running = functools.partial(jf.accumulate, reducers.logsumexp, **XLA)
    assert_gradients_right(jax.vmap(running, 1, 1), functools.partial(jax.lax.cumlogsumexp, axis=0), x.T)
    assert longest_walk() < 40


@pytest.mark.parametrize("tile", [1, 40, 2**20])
def test_steps_without_a_state_go_together(monkeypatch, tile):
    monkeypatch.setattr(xla, "TILE", tile)
    weights, xs = normal(2, (9, 5), (37, 9))
    mapped = lambda xs: jf.scan(lambda _, x: (None, jnp.tanh(x @ weights)), None, xs, **XLA)[1]
    assert_close(jax.jit(mapped)(xs), np.tanh(wide(xs) @ weights))
    assert ("xf32>, tensor<9x5xf32>) -> tensor<5xf32>" in jax.jit(mapped).lower(xs).as_text()) == (tile == 1)
