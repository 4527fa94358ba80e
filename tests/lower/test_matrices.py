"""Steps whose values are whole matrices."""

from jax import lax
from oracles import KERNEL, assert_close, normal

import jaxfold as jf


def test_a_patch_at_the_first_column_leaves_the_rest_of_its_rows():
    def step(state, x):
        return lax.dynamic_update_slice(state, x * state[3, 7], (0, 0)), None

    state, xs = normal(0, (20, 32), (3, 13, 20))
    assert_close(jf.scan(step, state, xs, **KERNEL)[0], lax.scan(step, state, xs)[0])
