"""Kernels inside whole programs, where XLA's GPU compiler would like to pass them windows of other buffers."""

import functools
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from deviceless import compile_for_h100
from jax import lax
from oracles import KERNEL, assert_close, normal

import jaxfold as jf
from jaxfold._cuda import launch

pytestmark = pytest.mark.cuda_only
R, IDS = jf.reducers, np.array([5, 0, 17])


class Ours:
    write = staticmethod(lambda cache, rows: jf.scatter(cache, IDS, rows, **KERNEL))
    total = staticmethod(lambda x: jf.reduce(R.sum, x, axis=-1, **KERNEL))

    @staticmethod
    def times(matrix, vector):
        return jf.reduce(R.sum, (matrix.T, vector), prologue=lambda e: e[0] * e[1] / 16, **KERNEL)


class Plain:
    write = staticmethod(lambda cache, rows: jax.tree.map(lambda old, new: old.at[IDS].set(new), cache, rows))
    total = staticmethod(lambda x: x.sum(-1))
    times = staticmethod(lambda matrix, vector: (matrix * vector / 16).sum(-1))


def write_to_a_slice(ops, caches, rows):
    return ops.write(caches[1], rows[1])


def write_and_put_back(ops, caches, rows):
    return caches.at[2].set(ops.write(caches[1], rows[0]))


def write_in_a_scan_over_layers(ops, caches, rows):
    return lax.scan(lambda _, layer: (None, ops.write(*layer)), None, (caches, rows))[1]


def write_keys_and_values_in_a_scan(ops, caches, rows):
    return lax.map(lambda layer: ops.write(*layer), ((caches, 2 * caches), (rows, -rows)))


def write_to_a_carried_cache(ops, caches, rows):
    return lax.fori_loop(0, 4, lambda i, caches: caches.at[i].set(ops.write(caches[i], rows[i])), caches)


def write_in_a_while(ops, caches, rows):
    def body(state):
        i, caches = state
        return i + 1, lax.dynamic_update_index_in_dim(caches, ops.write(caches[i], rows[i]), i, 0)

    return lax.while_loop(lambda state: state[0] < 3, body, (0, caches))[1]


def write_under_vmap_in_a_scan(ops, caches, rows):
    return lax.map(lambda layer: jax.vmap(ops.write)(*layer), (caches.reshape(2, 2, 32, 64), rows.reshape(2, 2, 3, 64)))


def write_to_one_array_twice(ops, caches, rows):
    return ops.write((caches[3], caches[3]), (rows[0], caches[3, :3]))


def update_a_row_from_itself(ops, x, matrix):
    return lax.fori_loop(0, 4, lambda i, x: lax.dynamic_update_index_in_dim(x, ops.times(matrix, x[i]), i, 0), x)


def update_rows_under_vmap(ops, x, matrix):
    step = lambda i, x: x.at[i].set(jax.vmap(ops.times, (None, 0))(matrix, x[i]))
    return lax.fori_loop(0, 2, step, x.reshape(2, 2, -1))


def update_after(ops, x, matrix):
    return x.at[1].set(ops.times(matrix, matrix[0] + 1))


def gradient_through_a_scan(ops, x, matrix):
    return jax.grad(lambda x: jnp.square(lax.map(functools.partial(ops.times, matrix), x)).sum())(x)


def sum_from_an_odd_offset(ops, x):
    return ops.total(x[1:])


def sum_bytes_from_an_odd_offset(ops, x):
    return ops.total((x > 0).astype(jnp.int8)[1:])


def sum_sliding_windows(ops, x):
    return lax.map(lambda i: ops.total(lax.dynamic_slice_in_dim(x, i, 4032)), jnp.arange(3))


CACHES, ROWS, VECTOR = [(4, 32, 64), (4, 3, 64)], [(4, 256), (256, 256)], [(4097,)]
PROGRAMS = {
    write_to_a_slice: CACHES,
    write_and_put_back: CACHES,
    write_in_a_scan_over_layers: CACHES,
    write_keys_and_values_in_a_scan: CACHES,
    write_to_a_carried_cache: CACHES,
    write_in_a_while: CACHES,
    write_under_vmap_in_a_scan: CACHES,
    write_to_one_array_twice: CACHES,
    update_a_row_from_itself: ROWS,
    update_rows_under_vmap: ROWS,
    update_after: ROWS,
    gradient_through_a_scan: ROWS,
    sum_from_an_odd_offset: VECTOR,
    sum_bytes_from_an_odd_offset: VECTOR,
    sum_sliding_windows: VECTOR,
}
each_program = pytest.mark.parametrize("program", PROGRAMS, ids=lambda program: program.__name__)


def arguments(program):
    return [normal(seed, shape) for seed, shape in enumerate(PROGRAMS[program])]


def fused_calls(compiled):
    """The fusions of a compiled program that hold one of our calls. There must be such a call."""
    text, ours = compiled.as_text(), f'custom_call_target="{launch.TARGET}"'
    bodies = dict(re.findall(r"^(?:ENTRY )?(%\S+) .*?\{\n(.*?)^\}", text, re.DOTALL | re.MULTILINE))
    assert any(ours in body for body in bodies.values())
    return [name for name in re.findall(r" fusion(?:-start)?\(.*? calls=(%[\w.-]+)", text) if ours in bodies[name]]


@each_program
def test_values(program):
    arrays = arguments(program)
    ours, plain = (jax.jit(functools.partial(program, ops)).lower(*arrays).compile() for ops in (Ours, Plain))
    assert not fused_calls(ours)
    assert_close(ours(*arrays), plain(*arrays), 1e-4)


@pytest.mark.simulated
@each_program
def test_xla_fuses_no_slice_with_a_call(program):
    assert not fused_calls(compile_for_h100(functools.partial(program, Ours), *arguments(program)))


@pytest.mark.simulated
@pytest.mark.skipif(jax.__version_info__ < (0, 11, 2), reason="this XLA fuses no slices with custom calls")
@pytest.mark.parametrize("program", [write_in_a_scan_over_layers, update_a_row_from_itself])
def test_xla_would_without_the_barriers(monkeypatch, program):
    monkeypatch.setattr(launch, "_whole", list)
    assert fused_calls(compile_for_h100(functools.partial(program, Ours), *arguments(program)))


@pytest.mark.simulated
@pytest.mark.parametrize("steps", [None, 5], ids=["once", "in_a_loop"])
@pytest.mark.parametrize("leaves", [1, 2])
def test_a_donated_scatter_makes_no_copy(steps, leaves):
    caches, rows = ([jax.ShapeDtypeStruct((size, 64), jnp.float32)] * leaves for size in (4096, 3))
    repeated = lambda caches, rows: lax.fori_loop(0, steps, lambda _, caches: Ours.write(caches, rows), caches)
    compiled = compile_for_h100(repeated if steps else Ours.write, caches, rows, donate_argnums=0)
    assert not re.search(r"f32\[4096,64\]\S* (copy|fusion)", compiled.as_text())
    memory = compiled.memory_analysis()
    assert memory.alias_size_in_bytes == leaves * 4096 * 64 * 4 and memory.temp_size_in_bytes < 4096


@pytest.mark.simulated
def test_a_carried_cache_that_is_indexed_by_layer_is_never_copied():
    def write(caches, rows):
        return lax.fori_loop(0, 4, lambda i, caches: jf.scatter(caches, (i, IDS), rows[i], **KERNEL), caches)

    caches, rows = (jax.ShapeDtypeStruct((4, size, 64), jnp.float32) for size in (4096, 3))
    memory = compile_for_h100(write, caches, rows, donate_argnums=0).memory_analysis()
    assert memory.alias_size_in_bytes == 4 * 4096 * 64 * 4 and memory.temp_size_in_bytes < 4096


@pytest.mark.simulated
def test_distilgpt2_generates_plain_jaxs_tokens():
    """Downloads the model, 350 MB, on the first run."""
    example, prompts = Path(__file__).parents[2] / "examples" / "generate.py", ["One, two, three, four,", "The sky is"]
    output = processes.python("-m", "ptxsim", example, *prompts, "--steps", 2, "--check")
    assert output.startswith("One, two, three, four, five, six,") and "Plain JAX gives the same tokens." in output
    # Two prompts, each with a prefill and two steps, through six layers that each write the cache and attend.
    assert f"{2 * 3 * 6 * 2} kernel launches were simulated." in output
