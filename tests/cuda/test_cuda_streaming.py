"""The schedules for memory-bound work: right, and the same in every bit, under each order of threads and blocks."""

import dataclasses
import functools
import itertools
import random

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import ptxsim
import pytest
import random_schedules
from oracles import KERNEL, assert_close, assert_same_bits, coins, integers, normal, wide
from samples import HASH, TEXTBOOK, words
from tunings import default_schedule, tuning_for

import jaxfold as jf
from jaxfold._config.schedule import Schedule, Strategy
from jaxfold._pipeline.decide import TARGETS
from jaxfold._plan.sorting import sorted_by

pytestmark = pytest.mark.cuda_only
R = jf.reducers


@pytest.fixture
def run(backend):
    def in_every_order(function, *arguments):
        compiled = jax.jit(lambda *arrays: function(*arrays))
        first = jax.device_get(compiled(*arguments))
        for order in ptxsim.ORDERS[1:] if backend == "sim" else ():
            with ptxsim.order(order):
                again = jax.device_get(compiled(*arguments))
            jax.tree.map(assert_same_bits, again, first)
        return first

    return in_every_order


def hashes(x, axis, keep=None, restart=None, reverse=False):
    """The running HASH, by a plain loop."""
    x, total = np.moveaxis(x, axis, 0), np.zeros_like(np.moveaxis(x, axis, 0)[:1])
    result = np.empty_like(x)
    for n in reversed(range(len(x))) if reverse else range(len(x)):
        total = total * 0 if restart is not None and restart[n] else total
        result[n : n + 1] = total = total * np.uint32(31) + x[n] if keep is None or keep[n] else total
    return np.moveaxis(result, 0, axis)


# Runs


@pytest.mark.parametrize(
    ("shape", "axis", "strategy"),
    [
        ((5, 63), 1, "kernel"),
        ((5, 64), 1, "runs"),
        ((3, 4099), 1, "runs"),
        ((530, 1100), 1, "runs"),
        ((1003, 3), 0, "runs"),
        ((32_767,), 0, "runs"),
        ((70_001,), 0, "split"),
    ],
)
@pytest.mark.parametrize("reverse", [False, True])
def test_scans_keep_their_order(run, shape, axis, strategy, reverse):
    x, scan = words(0, shape), functools.partial(jf.accumulate, HASH, axis=axis, reverse=reverse, **KERNEL)
    assert default_schedule(scan, x).strategy.name == strategy
    assert np.array_equal(run(scan, x), hashes(x, axis, reverse=reverse))


@pytest.mark.parametrize("reverse", [False, True])
def test_a_scan_with_masks_and_restarts(run, reverse):
    x, keep, restart = words(0, (3, 2500)), coins(1, 2500, 0.3), coins(2, 2500, 0.002)
    keep[700:1900] = False  # Whole warps are empty.
    scan = functools.partial(jf.accumulate, HASH, axis=1, where=keep, restart=restart, reverse=reverse, **KERNEL)
    assert default_schedule(scan, x).strategy.name == "runs"
    assert np.array_equal(run(scan, x), hashes(x, 1, keep, restart, reverse))


def test_a_reduction_with_bounds_never_combines_an_empty_run(run):
    x, starts, stops = (
        normal(0, (6, 3000)),
        np.int32([0, 5, 1500, 2999, 40, 7]),
        np.int32([3000, 9, 2900, 3000, 41, 2049]),
    )
    last = jf.Reducer(
        lambda a, b: (TEXTBOOK.combine(a[0], b[0]), b[1]), (TEXTBOOK.identity, 0), lambda x: (TEXTBOOK.lift(x), x)
    )
    reduce = jax.vmap(lambda row, start, stop: jf.reduce(last, row, start=start, stop=stop, **KERNEL))
    assert default_schedule(reduce, x, starts, stops).strategy.name == "runs"
    (peak, mass), final = run(reduce, x, starts, stops)
    assert_close(
        peak + np.log(mass), np.array([oracles.logsumexp(wide(r[a:b]), 0) for r, a, b in zip(x, starts, stops)])
    )
    assert np.array_equal(final, x[np.arange(6), stops - 1])


def test_a_state_of_arrays_and_of_every_width(run):
    def combine(a, b):
        return {"product": a["product"] @ b["product"], "any": a["any"] | b["any"], "last": b["last"]}

    lift = lambda m: {"product": m, "any": m[0, 0] % 97 == 0, "last": m[1].astype(jnp.uint8)}
    reducer, x = jf.Reducer(combine, {"product": np.eye(2), "any": False, "last": 0}, lift), words(0, (777, 2, 2))
    x[:, 0, 1] &= ~np.uint32(1)  # With odd determinants, the product never wraps round to zero.
    x[:, [0, 1], [0, 1]] |= 1
    scan = functools.partial(jf.accumulate, reducer, **KERNEL)
    assert default_schedule(scan, x).strategy.name == "runs"
    got = run(scan, x)
    assert np.array_equal(got["product"], list(itertools.accumulate(x, np.matmul)))
    assert np.array_equal(got["any"], np.logical_or.accumulate(x[:, 0, 0] % 97 == 0))
    assert np.array_equal(got["last"], x[:, 1].astype(np.uint8))


@pytest.mark.parametrize(("threads", "tile", "block"), [(32, 1, 97), (64, 3, 512), (256, 1, 1003), (512, 5, 64)])
def test_runs_under_other_configs(run, threads, tile, block):
    x, scan = words(0, (5, 1003)), functools.partial(jf.accumulate, HASH, axis=1, **KERNEL)
    config = dataclasses.replace(
        default_schedule(scan, x).parts[0], threads=threads, tile=(tile,), block=block, stages=3
    )
    with tuning_for(Schedule(Strategy("runs"), (config,)), scan, x):
        assert default_schedule(scan, x).parts == (config,)
        assert np.array_equal(run(scan, x), hashes(x, 1))


def test_a_step_with_a_loop_of_one_turn_is_not_taken_in_runs(run):
    x, once = words(0, 100), lambda word: jf.fold(lambda a, b: a * b, word, word[None])
    scan = functools.partial(jf.accumulate, HASH, prologue=once, **KERNEL)
    assert np.array_equal(run(scan, x), hashes(x * x, 0))


def test_a_recurrence_in_runs_with_its_gradient():
    a, b = normal(0, (3, 1500), (3, 1500))
    ours = lambda a, b: jf.accumulate(R.affine, (jnp.tanh(a), b), axis=1, **KERNEL)
    plain = lambda a, b: jax.lax.scan(lambda h, x: (x[0] * h + x[1],) * 2, jnp.zeros(3), (jnp.tanh(a).T, b.T))[1].T
    oracles.assert_gradients_close(ours, plain, a, b)


# Pipelines, and the two forms of a loop's body


@pytest.mark.parametrize("stages", [1, 2, 3, 4])
@pytest.mark.parametrize("length", [9, 203])
def test_pipelines_of_any_depth(run, stages, length):
    x, scan = words(0, (length, 70)), functools.partial(jf.scan, lambda h, x: (31 * h + x,) * 2, np.zeros(70, "uint32"))
    config = dataclasses.replace(default_schedule(scan, x).parts[0], tile=(32,), block=8, stages=stages)
    with tuning_for(Schedule(Strategy("kernel"), (config,)), scan, x):
        assert default_schedule(scan, x).parts == (config,)
        assert (f"wait_group {stages - 2}" in jf.explain(scan, x).code) == (stages > 1)
        assert np.array_equal(run(scan, x)[1], hashes(x, 0))


def test_gathered_rows_are_fetched_ahead(run, full_tiles):
    (queries, table), ids = normal(0, (4, 64), (50, 64)), integers(1, 0, 50, 333)

    def attend(queries, table, ids):
        one = lambda q: jf.reduce(R.softmax_mean, ids, prologue=lambda n: (q @ table[n] / 8, table[n]), **KERNEL).mean
        return jax.vmap(one)(queries)

    assert "=async= in" in jf.explain(attend, queries, table, ids).ir
    rows = wide(table)[ids]
    assert_close(run(attend, queries, table, ids), oracles.softmax(wide(queries) @ rows.T / 8) @ rows)


# Rows


@pytest.mark.simulated
@pytest.mark.parametrize("length", [125, 4099, 20_001])
def test_a_row_is_read_once(run, full_tiles, length):
    x, softmax = normal(0, (2, length)), functools.partial(jf.nn.softmax, **KERNEL)
    with ptxsim.counting() as counters:
        assert_close(run(softmax, x), oracles.softmax(wide(x)))
    assert counters.global_load_bytes / len(ptxsim.ORDERS) == pytest.approx(x.nbytes, rel=0.01)


@pytest.mark.parametrize(("length", "passes"), [(32768, 2), (32772, 3)])
def test_the_longest_row_that_is_held(length, passes):
    x = jax.ShapeDtypeStruct((1024, length), jnp.float32)
    ((_, decision),) = jf.explain(jf.nn.softmax, x, platform="cuda").calls
    (kernel,) = decision.made.kernels.values()
    assert decision.made.target.bounds(kernel).requested == pytest.approx(passes * 4 * x.size, rel=0.05)


# Scatters


@pytest.mark.parametrize(
    ("places", "strategy"), [(1, "split"), (200, "split"), (1000, "split"), (1100, "sort"), (70_000, "sort")]
)
def test_segments_keep_their_order_with_one_hot_place(run, places, strategy):
    x, ids = words(0, 9001), integers(1, -1, places + 1, 9001)
    ids[coins(2, 9001)] = places // 2
    reduce = functools.partial(jf.segment_reduce, HASH, num_segments=places, **KERNEL)
    assert default_schedule(reduce, x, ids).strategy.name == strategy
    expected = [0] * places
    for value, place in zip(x.tolist(), ids.tolist()):
        if 0 <= place < places:
            expected[place] = (31 * expected[place] + value) % 2**32
    assert run(reduce, x, ids).tolist() == expected


def test_ranges_that_end_at_and_around_the_cuts(run):
    lengths = [256, 0, 512, 1, 255, 257, 0, 1500, 3, 31]
    ids, x = np.repeat(np.arange(-1, 9), lengths), words(0, (sum(lengths), 5))
    reduce = functools.partial(jf.segment_reduce, HASH, num_segments=8, indices_are_sorted=True, **KERNEL)
    assert default_schedule(reduce, x, ids).strategy == ("ranges", 256)
    expected = [hashes(x[ids == n], 0)[-1] if n in ids else np.zeros(5) for n in range(8)]
    assert np.array_equal(run(reduce, x, ids), expected)


@pytest.mark.parametrize("highest", [255, 256, 2**16 - 1, 2**16, 2**24 - 1, 2**24])
@pytest.mark.parametrize("count", [2**16 - 1, 2**16])
def test_the_sort_is_stable_for_keys_of_every_width(highest, count):
    keys, values = integers(0, 0, highest + 1, (2, count)), normal(1, (2, count))
    keys[:, ::3], keys[:, 1::7] = highest, keys[:, :1]
    order = np.argsort(keys, kind="stable")
    for given, expected in (None, order), (values, np.take_along_axis(values, order, 1)):
        got = sorted_by(jnp.asarray(keys), highest, given)
        assert np.array_equal(got[0], np.sort(keys)) and np.array_equal(got[1], expected)


# All pairs


@pytest.mark.parametrize("sources", [8, 9, 301])
def test_steps_that_seldom_change_the_state(run, full_tiles, sources):
    x, y = normal(0, (131, 3), (sources, 3))
    nearest = jax.vmap(lambda p: jf.reduce(R.top_k(5), y, prologue=lambda q: -((p - q) ** 2).sum(), **KERNEL))
    distances = ((wide(x)[:, None] - y) ** 2).sum(-1)
    values, indices = run(nearest, x)
    assert_close(values, -np.sort(distances)[:, :5])
    assert np.array_equal(indices, np.argsort(distances)[:, :5])


def test_exp_is_accurate_over_its_whole_range(run):
    x = np.concatenate([np.linspace(-87.3, 88.72, 20_001), normal(0, 1000) * 1e-3]).astype(np.float32)
    special = np.float32([0, -0.0, 88.73, 1e10, 3.4e38, np.inf, -104, -1e10, -3.4e38, -np.inf, np.nan])
    got = run(lambda x: jf.scan(lambda _, x: (None, jnp.exp(x)), None, x, **KERNEL)[1], np.concatenate([special, x]))
    np.testing.assert_array_equal(got[: len(special)], [1, 1, *[np.inf] * 4, 0, 0, 0, 0, np.nan])
    np.testing.assert_allclose(got[len(special) :], np.exp(wide(x)), rtol=5 * np.finfo(np.float32).eps)


# The property tests


def everything_in(schedule):
    yield schedule
    for part in getattr(schedule, "parts", ()):
        yield from everything_in(part)


@pytest.mark.parametrize(
    ("call", "strategies"),
    [
        (lambda x, _: jf.accumulate(R.sum, x, **KERNEL), {"runs", "split"}),
        (lambda _, ids: jf.reduce(HASH, ids.astype(np.uint32), **KERNEL), {"runs", "split", "kernel"}),
        (lambda x, ids: jf.segment_reduce(R.max, x, ids, 50, **KERNEL), {"local_tables"}),
    ],
    ids=["scan", "reduction", "segments"],
)
def test_random_schedules_include_these(call, strategies):
    equations = jax.make_jaxpr(call)(normal(0, 50_000), integers(0, 0, 50, 50_000)).eqns
    (loop,) = (eqn.params["loop"] for eqn in equations if "loop" in eqn.params)
    target, rng = TARGETS["cuda"](jax.devices()[0].client), random.Random(0)
    drawn = [part for _ in range(30) for part in everything_in(random_schedules.schedule(loop, target, rng))]
    assert strategies <= {part.strategy.name for part in drawn if isinstance(part, Schedule)}
    assert {part.stages for part in drawn if not isinstance(part, Schedule)} == {1, 2, 3, 4}
