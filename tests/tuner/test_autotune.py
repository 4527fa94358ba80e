"""`jf.autotune`. Where a test needs a known winner, it makes the default a slow one."""

import dataclasses
import itertools
import re
import time

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, integers, normal, wide

import jaxfold as jf
from jaxfold._config.schedule import PLAIN_XLA
from jaxfold._config.tuning import entries_of
from jaxfold._cpu.target import Cpu
from jaxfold._tuner import clock, recording, search

X = normal(0, (2003, 64))


def total(x, implementation="kernel"):
    return jf.reduce(jf.reducers.max, x, prologue=jnp.tanh, implementation=implementation)


@pytest.fixture
def few_moves(monkeypatch):
    """Ends each search soon, however slow the machine is."""
    usual, left = search.moves, itertools.count(3, -1)
    monkeypatch.setattr(search, "moves", lambda *given: itertools.takewhile(lambda _: next(left) > 0, usual(*given)))


@pytest.fixture
def slow_default(monkeypatch):
    """One point and one step at a time, without vectors."""
    usual = Cpu.space

    def space(target, loop):
        whole = usual(target, loop)
        slow = dataclasses.replace(whole.shortlist[0], tile=(1,) * len(loop.grid), block=1)
        return dataclasses.replace(whole, shortlist=[slow])

    monkeypatch.setattr(Cpu, "space", space)
    monkeypatch.setattr("jaxfold._runtime.cache.lookup", lambda key: None)
    monkeypatch.setattr("jaxfold._runtime.cache.cached", lambda key, build: build())


@pytest.mark.cpu_only
def test_it_finds_a_faster_schedule_and_shows_its_progress(slow_default, few_moves, capsys):
    tuning = jf.autotune(total, X)
    (entry,) = entries_of(tuning)
    assert entry.schedule and entry.seconds < entry.default_seconds
    assert re.search(r"reduce tanh of float32\[2003, 64\].*\n  default [\d.]+ ms, winner [\d.]+ ms", str(tuning))
    assert re.search(r"100%.*schedules tried", capsys.readouterr().err)
    with jf.Tuning.loads(tuning.dumps()):
        assert f"schedule: {entry.schedule}" in str(jf.explain(total, X))
        assert_close(total(X), np.tanh(wide(X)).max(0))


@pytest.mark.cpu_only
def test_a_candidate_with_other_results_never_wins(slow_default, few_moves, monkeypatch):
    usual, errors = search.outputs, itertools.count()
    monkeypatch.setattr(search, "outputs", lambda *given: [leaf + 0.01 * next(errors) for leaf in usual(*given)])
    assert [entry.schedule for entry in entries_of(jf.autotune(total, X))] == [None] and next(errors) > 2


@pytest.mark.cpu_only
def test_a_sum_under_a_gradient_may_round_in_another_way(monkeypatch):
    """Its call also returns what rounding has dropped."""
    usual, finalists = search.moves, []
    monkeypatch.setattr(search, "moves", lambda *given: [move for move in usual(*given) if not move.parts][:2])
    monkeypatch.setattr(search.Search, "_is_promising", lambda *_: True)
    monkeypatch.setattr(search.Search, "_final", lambda self, schedule, _: finalists.append(self.loop.title))
    jf.autotune(jax.grad(lambda x: jf.reduce(jf.reducers.sum, x, epilogue=jnp.cos, **KERNEL).sum()), X)
    assert finalists.count("reduce cos") == 2


@pytest.mark.cpu_only
def test_only_a_result_under_anothers_last_place_may_differ():
    large, tiny = np.float32([100, 1]), np.float32([1e-6, 0])
    assert search._are_close([large, tiny], [large, -tiny])
    for wrong in 1e3 * tiny, np.nan * tiny:
        assert not search._are_close([large, wrong], [large, tiny])
    assert not search._are_close([tiny], [-tiny])


@pytest.mark.cpu_only
def test_noise_does_not_win(monkeypatch):
    """Candidates that are really a tenth slower, on a clock that is off by a fifth."""
    rng, tried = np.random.default_rng(0), []

    def sample(timed):
        tried.extend([timed] * (timed not in tried))
        timed.seconds = 1e-3 * (1 if timed is tried[0] else 1.1) * rng.lognormal(0, 0.2)
        return timed.seconds

    monkeypatch.setattr(clock.Timed, "sample", sample)
    assert [entry.schedule for entry in entries_of(jf.autotune(total, X))] == [None] and len(tried) > 5


@pytest.mark.cpu_only
@pytest.mark.parametrize("implementation", [None, "kernel"])
def test_plain_xla_is_a_candidate_only_by_default(slow_default, monkeypatch, implementation):
    monkeypatch.setattr(search, "moves", lambda *_: iter(()))
    (entry,) = entries_of(jf.autotune(lambda x: total(x, implementation), normal(0, (4, 100_000))))
    assert entry.schedule == (None if implementation else PLAIN_XLA)


@pytest.mark.cpu_only
def test_it_keeps_to_its_time():
    attend = jax.grad(lambda q: jf.nn.dot_product_attention(q, q, q).sum())
    q = normal(0, (1, 256, 2, 32))
    start = time.perf_counter()
    jax.block_until_ready(jax.jit(attend)(q))
    compiling, start = time.perf_counter() - start, time.perf_counter()
    jf.autotune(attend, q, seconds=1)
    assert time.perf_counter() - start < 1 + 2 * compiling


def test_every_call_of_a_gradient_is_tuned_under_the_key_that_it_is_compiled_under(few_moves):
    def loss(x, ids):
        rows = jax.jit(lambda x: jf.segment_reduce(jf.reducers.sum, x, ids, 5, **KERNEL))(x)
        value, tangent = jax.jvp(total, (x,), (x,))
        return jax.lax.scan(lambda sum, row: (sum + total(row), None), 0.0, rows)[0] + (value * tangent).sum()

    arguments, gradient = (X[:40, :7], integers(0, 0, 5, 40)), jax.value_and_grad(loss)
    tuning = jf.autotune(gradient, *arguments)
    with tuning:
        report = str(jf.explain(gradient, *arguments))
    assert report.count("\n  tuned") == report.count("\njaxfold_") >= len(entries_of(tuning)) > 4
    assert {"segment_reduce", "segment_reduce derivative"} <= {entry.call for entry in entries_of(tuning)}


@pytest.mark.cpu_only
def test_a_call_is_recorded_with_the_arrays_that_it_really_gets():
    def function(x, flag):
        rows = jax.lax.map(lambda row: jf.reduce(jf.reducers.sum, row), 2 * x)
        return rows, jax.lax.cond(flag, lambda: total(x), lambda: x[0]), total(x, "xla")

    (found,) = recording.record(function, (X[:3], False))
    assert found.runs == 3 and any(np.array_equal(array, 2 * X[0]) for array in found.arrays)


@pytest.mark.cpu_only
def test_sharded_calls_are_tuned_for_one_devices_part(few_moves):
    mesh = jax.make_mesh((4,), ("x",), axis_types=(jax.sharding.AxisType.Explicit,))
    x = jax.device_put(X, jax.NamedSharding(mesh, jax.P(None, "x")))
    with jax.set_mesh(mesh):
        tuning = jf.autotune(total, x)
        with tuning:
            assert "\n  tuned" in str(jf.explain(total, x))
            assert_close(total(x), np.tanh(wide(X)).max(0))
    assert [entry.operands for entry in entries_of(tuning)] == ["float32[2003, 16]"]


@pytest.mark.cpu_only
def test_a_recording_callback_waits_for_no_array(monkeypatch):
    """Its copy needs one of XLA's threads. With a callback on each of those, that would never end."""
    usual, reads = jax.debug.callback, []

    class Pending:
        def __init__(self, array):
            self.array = array

        def __array__(self, dtype=None, copy=None):
            reads.append(self)
            return np.asarray(self.array, dtype)

    monkeypatch.setattr(jax.debug, "callback", lambda note, *given: usual(lambda *xs: note(*map(Pending, xs)), *given))
    (found,) = recording.record(total, (X,))
    assert not reads and any(np.array_equal(array, X) for array in found.arrays) and reads


@pytest.mark.cpu_only
def test_a_function_without_calls_gives_an_empty_tuning():
    assert jf.autotune(jnp.sin, X) == jf.Tuning()


@pytest.mark.cpu_only
def test_bad_arguments_are_named():
    for seconds, kind in (0, ValueError), (-1, ValueError), (np.nan, ValueError), ("60", TypeError), (None, TypeError):
        with pytest.raises(kind, match="seconds must be"):
            jf.autotune(total, X, seconds=seconds)
    with pytest.raises(TypeError, match="fn must be a function"):
        jf.autotune(X)
    with pytest.raises(TypeError, match=r"args must hold real arrays.*ShapeDtypeStruct"):
        jf.autotune(total, jax.ShapeDtypeStruct(X.shape, X.dtype))
    with pytest.raises(TypeError, match="outside jit"):
        jax.jit(lambda x: jf.autotune(total, x))(X)
