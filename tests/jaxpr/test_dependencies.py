"""What results are computed from, by each rule."""

import jax
import jax.numpy as jnp
from jax import lax

from jaxfold._jaxpr.copies import copy_among, source
from jaxfold._jaxpr.dependencies import Dependencies, dependents, fixed_point, needed_sources, through_floats

INPUTS = [frozenset({number}) for number in range(3)]


def traced(function):
    return jax.make_jaxpr(function)(*[jnp.float32(1)] * 3).jaxpr


BRANCHING = traced(lambda a, b, c: lax.cond(a > 0, lambda: (b * 2, c), lambda: (b, lax.stop_gradient(b))))


def test_an_equation_mixes_its_inputs():
    assert Dependencies(traced(lambda a, b, c: (a * b, c, 1.0)), INPUTS).results == [{0, 1}, {2}, set()]
    assert Dependencies(BRANCHING, INPUTS).results == [{0, 1, 2}] * 2


def test_dependents():
    jaxpr = traced(lambda a, b, c: (a * b, b + c, 1.0))
    found = dependents(jaxpr, jaxpr.invars[:1])
    assert [atom in found for atom in jaxpr.outvars] == [True, False, False]
    assert found.reach(jaxpr.outvars) and not found.reach(jaxpr.outvars[1:])


def test_floats_pass_neither_a_comparison_nor_a_stop():
    assert through_floats(BRANCHING, INPUTS).results == [{1}, {1, 2}]
    assert through_floats(BRANCHING, INPUTS, stops=["stop_gradient"]).results == [{1}, {2}]


def test_needed_sources_look_inside_calls():
    assert needed_sources(traced(jax.jit(lambda a, b, c: (a * b, -c))), INPUTS) == [{0, 1}, {2}]


def test_a_fixed_point_follows_any_number_of_steps():
    shift = traced(lambda a, b, c: (a, a, b))
    assert fixed_point(lambda state: Dependencies(shift, state).results, INPUTS) == [{0}, {0, 1}, {0, 1, 2}]


def test_a_copy_has_the_same_elements_and_type():
    jaxpr = traced(lambda a, b, c: (a[None], a.astype(jnp.float16).astype(a.dtype), a[None].sum()))
    assert source(jaxpr, jaxpr.outvars[0]) is jaxpr.invars[0]
    assert copy_among(jaxpr, jaxpr.invars[0], jaxpr.outvars) == 2
    assert copy_among(jaxpr, jaxpr.invars[1], jaxpr.outvars) is None
