"""The interpreter, on values that are not arrays and on arrays."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from jaxfold._jaxpr.equations import rebind
from jaxfold._jaxpr.interpreter import advance, interpret, replay

JAXPR = jax.make_jaxpr(lambda x, y: (lax.add(lax.sin(x), y), 2.0))(1.0, 1.0).jaxpr


def spelled(eqn, inputs):
    return [f"{eqn.primitive.name}({', '.join(inputs)})"]


def digits(literal):
    return str(float(literal.val))


def test_values_may_be_of_any_kind():
    assert interpret(JAXPR, [], ["x", "y"], spelled, digits) == ["add(sin(x), y)", "2.0"]


def test_advance_takes_each_equation_once_its_inputs_are_known():
    (x, y), (sine, total) = JAXPR.invars, (eqn.outvars[0] for eqn in JAXPR.eqns)
    assert advance(JAXPR, {x: "x"}, spelled, digits) == {x: "x", sine: "sin(x)"}
    assert advance(JAXPR, {x: "x", sine: "stored", y: "y"}, spelled, digits)[total] == "add(stored, y)"


def test_replay_reads_constants_and_returns_arrays():
    table = np.arange(3, dtype=np.float32)
    closed = jax.make_jaxpr(lambda x: (x * table + 1, np.int8(7)))(table)
    scaled, seven = replay(closed.jaxpr, closed.consts, [jnp.asarray(table)], rebind)
    assert scaled.tolist() == [1, 2, 5]
    assert isinstance(seven, jax.Array) and (seven, seven.dtype) == (7, np.int8)
