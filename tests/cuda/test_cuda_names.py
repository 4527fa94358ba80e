"""What a profiler calls the kernels."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, normal, wide

import jaxfold as jf

pytestmark = pytest.mark.cuda_only
R, X, IDS = jf.reducers, normal(0, (9, 5)), np.arange(9) % 3


def code(function):
    return jf.explain(function, X, platform="cuda").code


def entries(function):
    return re.findall(r"\.entry (.*)\(", code(function))


def decay(state, x, rate=0.5):
    return rate * state + x


def larger(a, b):
    return jnp.maximum(a, b)


class Cell:
    def __call__(self, state, x):
        return state + x, state


def with_a_lambda(x):
    return jf.reduce(R.sum, x, prologue=lambda e: e * e, **KERNEL)


@pytest.mark.parametrize(
    ("function", "name"),
    [
        (lambda x: jf.fold(functools.partial(decay, rate=0.1), x[0], x, **KERNEL), "fold_decay"),
        (lambda x: jf.scan(Cell(), x[0], x, **KERNEL), "scan_Cell"),
        (lambda x: jf.reduce(R.sum, x, **KERNEL), "reduce"),
        (with_a_lambda, "reduce_with_a_lambda"),
        (lambda x: jf.accumulate(jf.Reducer(larger, -np.inf), x, **KERNEL), "accumulate_larger"),
        (lambda x: jf.segment_reduce(R.sum, x, IDS, 3, prologue=jnp.tanh, **KERNEL), "segment_reduce_tanh"),
        (lambda x: jf.scatter(x, IDS, x, "add", **KERNEL), "scatter_add"),
        (lambda x: jf.scatter(x, IDS, x, decay, **KERNEL), "scatter_decay"),
        (jax.grad(lambda x: with_a_lambda(x).sum()), "reduce_with_a_lambda_derivative"),
    ],
)
def test_a_kernel_is_named_after_the_call_and_the_users_function(function, name):
    assert {entry[:-7] for entry in entries(function)} == {f"jaxfold_{name}"}


def test_the_kernels_of_one_gradient_can_be_told_apart():
    attend = lambda q, k: jf.nn.dot_product_attention(q, k, k, **KERNEL).sum()
    names = entries(lambda x: jax.grad(attend, (0, 1))(x[:, None], 2 * x[:, None]))
    assert len(set(names)) == len(names) > 2 and all("dot_product_attention" in name for name in names)


@pytest.mark.parametrize(
    "name",
    ["", "x(){trap;}\n.entry y", ".param a\\1\\g<0>$0%r1\0", "größe 步 \ud800", "jaxfold_kernel", "a" * 10**6],
    ids=["empty", "ptx", "patterns", "unicode", "our_own", "long"],
)
def test_no_character_of_a_name_changes_the_code(name):
    def step(state, x):
        return decay(state, x)

    function = lambda x: jf.fold(step, x[0], x, **KERNEL)
    usual = code(function).replace(*entries(function), "NAME")
    step.__name__ = step.__qualname__ = name
    renamed = lambda x: function(x)
    (entry,) = entries(renamed)
    assert re.fullmatch("jaxfold_fold_[A-Za-z0-9_]{6,110}", entry)
    assert code(renamed).replace(entry, "NAME") == usual
    assert_close(renamed(X), functools.reduce(decay, wide(X), wide(X[0])))
