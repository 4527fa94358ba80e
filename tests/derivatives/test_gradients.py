"""Derivatives of every kind of call against those of plain JAX in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gradient_cases import CASES, random_like
from jax import lax
from oracles import quick_jit

from jaxfold._derivatives import pieces


def loss_of(function):
    def loss(arguments):
        leaves = jax.tree.leaves(function(*arguments))
        return sum((jnp.sin(leaf) * random_like(leaf.shape, 9)).sum() for leaf in leaves)

    return loss


def directions(arguments):
    return [random_like(x.shape, 20 + number).astype(x.dtype) for number, x in enumerate(arguments)]


def two_of(arguments):
    return [jnp.stack([x, x * 0.5]) for x in arguments]


def grad_of_force_loss(loss, arguments):
    return jax.grad(lambda a: sum(jnp.sin(force).sum() for force in jax.grad(loss)(a)))(arguments)


def grad_inside_scan(loss, arguments):
    def total(arguments):
        return lax.scan(
            lambda carry, rest: (loss([arguments[0] + 0.1 * carry, *rest]), None), 0.0, two_of(arguments[1:]), 2
        )[0]

    return jax.grad(total)(arguments)


TRANSFORMS = {
    "grad": lambda loss, a: jax.value_and_grad(loss)(a),
    "grad_of_last": lambda loss, a: jax.grad(lambda last: loss([*a[:-1], last]))(a[-1]),
    "jvp": lambda loss, a: jax.jvp(loss, (a,), (directions(a),)),
    "vmap_of_grad": lambda loss, a: jax.vmap(lambda first: jax.grad(loss)([first, *a[1:]]))(two_of(a)[0]),
    "grad_of_vmap": lambda loss, a: jax.grad(lambda a: jax.vmap(lambda x: loss([x, *a[1:]]))(two_of(a)[0]).sum())(a),
    "hessian": lambda loss, a: jax.hessian(loss)(a),
    "grad_of_jvp": lambda loss, a: jax.grad(lambda a: jax.jvp(loss, (a,), (directions(a),))[1])(a),
    "grad_of_force_loss": grad_of_force_loss,
    "checkpoint": lambda loss, a: jax.grad(jax.checkpoint(loss))(a),
    "grad_inside_scan": grad_inside_scan,
}


# These run with so few bytes allowed that their backward passes are cut into blocks and windows.
CHECKPOINTED = {"textbook_attention": 900, "selective_scan_backwards": 500}


def check(name, transform, *, jit=jax.jit):
    ours, plain, shapes = CASES[name]
    arguments = [random_like(shape, number) for number, shape in enumerate(shapes)]
    actual = jit(functools.partial(TRANSFORMS[transform], loss_of(ours)))([jnp.asarray(x) for x in arguments])
    with jax.enable_x64():
        expected = quick_jit(functools.partial(TRANSFORMS[transform], loss_of(plain)))(
            [np.float64(x) for x in arguments]
        )
    for got, wanted in zip(jax.tree.leaves(actual), map(np.asarray, jax.tree.leaves(expected)), strict=True):
        assert got.dtype == np.float32
        np.testing.assert_allclose(got, wanted, rtol=1e-4, atol=1e-4 * max(np.abs(wanted).max(), 0.1), equal_nan=False)


@pytest.mark.parametrize("name", [name for name in CASES if name not in CHECKPOINTED])
def test_gradient(name):
    check(name, "grad")


@pytest.mark.parametrize(
    ("transform", "name"),
    [
        ("jvp", "attention"),
        ("jvp", "recurrence"),
        ("jvp", "nested_calls"),
        ("jvp", "scatter_with_any_combiner"),
        ("jvp", "custom_jvp"),
        ("grad_of_last", "scatter_unique_products"),
        ("vmap_of_grad", "message_passing"),
        ("grad_of_vmap", "scatter_with_any_combiner"),
        ("hessian", "masked_moments_with_epilogue"),
        ("hessian", "custom_vjp"),
        ("grad_of_jvp", "matrix_product"),
        ("grad_of_force_loss", "message_passing"),
        ("checkpoint", "recurrence"),
        ("grad_inside_scan", "softmax_as_epilogue"),
    ],
)
def test_composed_transformations(transform, name):
    check(name, transform)


def test_gradient_without_jit():
    check("scatter_set", "grad", jit=lambda function: function)


@pytest.mark.parametrize(("name", "budget"), CHECKPOINTED.items())
def test_gradient_from_checkpoints(name, budget, monkeypatch):
    lengths, backward = [], pieces.backward
    monkeypatch.setattr(pieces, "STORED_BYTES", budget)
    monkeypatch.setattr(
        pieces, "backward", lambda piece, *rest: lengths.append(piece.loop.length) or backward(piece, *rest)
    )
    check(name, "grad")
    assert 0 < max(lengths) <= 4
