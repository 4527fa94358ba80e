"""By default, a plan that would leave the GPU nearly idle gives way to XLA."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import assert_close, normal, wide

import jaxfold as jf
from jaxfold._cuda.target import Cuda
from jaxfold._pipeline.decide import scheduled

pytestmark = [pytest.mark.cuda_only, pytest.mark.filterwarnings("error::jaxfold.FallbackWarning")]
R = jf.reducers


def smooth(u, _, roll=jnp.roll):
    return (roll(u, 1, 0) + roll(u, -1, 0) + roll(u, 1, 1) + roll(u, -1, 1)) / 4


def stencil(u, **options):
    return jf.fold(smooth, u, jnp.zeros(50), **options)


def recurrent(weights, xs):
    return jf.scan(lambda h, x: (jnp.tanh(weights @ h + x), h), xs[0], xs)


def nested(u):
    return jf.fold(lambda u, _: stencil(u), u, jnp.zeros(2))


def matrix_product(matrices):
    return jf.reduce(jf.Reducer(jnp.matmul, np.eye(matrices.shape[1])), matrices)


def coupled_scatter(table, updates):
    return jf.scatter(table, np.arange(len(updates)) % 2, updates, lambda old, new: smooth(old, None) + new)


def normalised_sum(x):
    return jf.fold(jnp.add, x[0], x, epilogue=lambda total: total / total.sum())


def scalar_recurrence(x):
    return jf.fold(lambda h, x: jnp.tanh(h + x), 0.0, x)


def gives_way(function, shapes):
    (*_, call) = jax.make_jaxpr(function)(*(jax.ShapeDtypeStruct(shape, jnp.float32) for shape in shapes)).eqns
    return scheduled(call.params["loop"], Cuda(), None, lambda plan, target: plan).made is None


@pytest.mark.parametrize(
    ("function", "idle", "fine"),
    [
        (stencil, [(1024, 1024)], [(64, 64)]),
        (stencil, [(401, 401)], [(161, 161)]),
        (jax.vmap(stencil), [(3, 512, 512)], [(300, 512, 512)]),
        (nested, [(1024, 1024)], [(32, 32)]),
        (recurrent, [(2048, 2048), (100, 2048)], [(128, 128), (100, 128)]),
        (matrix_product, [(10, 512, 512)], [(100_000, 8, 8)]),
        (coupled_scatter, [(2, 512, 512), (40, 512, 512)], [(2, 16, 16), (40, 16, 16)]),
    ],
)
def test_only_large_steps_on_few_blocks_give_way(function, idle, fine):
    assert gives_way(function, idle) and not gives_way(function, fine)


@pytest.mark.parametrize(
    ("function", "shape"),
    [(scalar_recurrence, (10**7,)), (functools.partial(jf.reduce, R.sum), (10**8,)), (normalised_sum, (1000, 10**6))],
)
def test_a_long_walk_or_a_plan_that_finds_more_blocks_stays_a_kernel(function, shape):
    assert not gives_way(function, [shape])


def test_the_stencil_runs_as_xla_without_a_warning_and_explain_says_why():
    u = normal(0, (1024, 1024))
    assert "plain XLA, because a kernel would leave all but 1 of" in str(jf.explain(stencil, u, platform="cuda"))
    assert "jaxfold_cuda" not in jax.jit(stencil).lower(u).as_text()
    assert_close(jax.jit(stencil)(u), functools.reduce(functools.partial(smooth, roll=np.roll), range(50), wide(u)))
    assert "1 blocks" in str(jf.explain(functools.partial(stencil, implementation="kernel"), u, platform="cuda"))
