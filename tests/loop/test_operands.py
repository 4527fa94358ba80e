"""Handles follow their operands, and an array that is several operands is passed once."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, normal

import jaxfold as jf
from jaxfold import reducers as R
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._loop.operands import Operand
from jaxfold._loop.spec import Loop


def loop_equations(function, *arguments):
    return [eqn for eqn in jax.make_jaxpr(function)(*arguments).eqns if "loop" in eqn.params]


def test_a_handle_outlives_appending_pruning_and_binding():
    loop = Loop(grid=(3,), length=0, operands=(), **KERNEL)
    loop, (_, row) = loop.with_operands(Operand(jnp.arange(3.0) * n, (0, None)) for n in (1, 2))
    loop = loop.replace(leave=lambda views, _: [views[row]])
    (eqn,) = loop_equations(loop.bind)
    assert len(eqn.params["loop"].operands) == 1
    loop, scale = eqn.params["loop"].with_values([jnp.arange(3.0)]).with_operand(loop.shared(jnp.float32(5)))
    assert loop.replace(leave=lambda views, _: [views[row] * views[scale]]).bind()[0].tolist() == [0, 5, 10]


def normalised(x):
    row = lambda x: jf.reduce(R.sum, x, prologue=jnp.exp, epilogue=lambda total: jnp.exp(x) / total, **KERNEL)
    return jax.vmap(row)(x)


def masked(x):
    return jf.reduce(R.sum, x, axis=1, where=np.ones(x.shape, bool), epilogue=lambda s: x / s[:, None], **KERNEL)


@pytest.mark.cpu_only
@pytest.mark.parametrize("function", [lambda x: jf.nn.softmax(x, **KERNEL), normalised, masked])
def test_a_row_that_the_epilogue_reads_again_is_one_buffer(function):
    text = jax.jit(function).lower(normal(0, (37, 100))).as_text()
    (operands,) = re.findall(r"custom_call @jaxfold.* : \((.*)\) ->", text)
    assert operands.count("37x100xf32") == 1


def products(x, y):
    return jax.vmap(lambda p: jf.reduce(R.sum, y, prologue=lambda q: jnp.sin(p @ q) * q, **KERNEL))(x)


def dot(x, y):
    return jf.reduce(R.sum, (x, y), prologue=lambda pair: jnp.sin(pair[0]) * pair[1], **KERNEL)


def test_sharing_an_array_changes_the_inputs_but_not_the_fingerprint():
    x, y = map(jnp.asarray, normal(0, (5, 3), (5, 3)))
    (shared,), (apart,) = loop_equations(lambda x: dot(x, x), x), loop_equations(dot, x, y)
    assert (len(shared.invars), len(apart.invars)) == (1, 2)
    assert fingerprint(shared.params["loop"]) == fingerprint(apart.params["loop"])
    for other in (x, y):
        assert_close(dot(x, other), (np.sin(x) * other).sum(0))


def test_one_array_in_two_roles_gets_both_cotangents():
    x = normal(0, (7, 3))
    assert_gradients_close(lambda x: products(x, x), lambda x: jnp.sin(x @ x.T) @ x, x)
    assert_gradients_close(lambda x: dot(x, x), lambda x: (jnp.sin(x) * x).sum(0), x)


def test_one_array_may_have_two_tangents_or_two_batch_dimensions():
    x, first, second = map(jnp.asarray, normal(0, *[(4, 4)] * 3))
    plain = lambda x, y: (jnp.sin(x) * y).sum(0)
    assert_close(*(jax.jvp(each, (x, x), (first, second)) for each in (dot, plain)))
    assert_close(*(jax.vmap(each, (0, 1))(x, x) for each in (dot, plain)))


def test_a_nested_loop_may_slice_one_array_along_two_dimensions():
    x = normal(0, (6, 5, 5))

    def step(state, square):
        inner = lambda a, b: jf.fold(lambda total, pair: total / 2 + pair[0] * pair[1], 0.0, (a, b), **KERNEL)
        return state + jax.vmap(inner, (0, 1))(square, square)

    expected = np.einsum("nij,nji,j->i", x, x, 0.5 ** np.arange(5)[::-1]).astype(np.float32)
    assert_close(jf.fold(step, jnp.zeros(5), x, **KERNEL), expected)


@pytest.mark.parametrize("donate", [(), (0,)])
def test_a_scatter_that_reads_its_operand_sees_the_old_values(donate):
    x, order = normal(0, (300, 4)), np.roll(np.arange(300), -1)

    def both(x):
        by_capture = jf.scatter(x, order, order - 1, lambda old, row: old + x[row], **KERNEL)
        return jf.scatter(x, order, x, **KERNEL), jf.scatter((x, x), order, (x, -x), "add", **KERNEL), by_capture

    before = np.roll(x, 1, 0)
    assert_close(jax.jit(both, donate_argnums=donate)(jnp.array(x)), (before, (x + before, x - before), x + before))
