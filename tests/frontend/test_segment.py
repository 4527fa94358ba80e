"""`segment_reduce`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal, primitives
from samples import HASH, TEXTBOOK, words

import jaxfold as jf
from jaxfold import reducers


def hashes(xs, ids, count, where=True):
    step = lambda h, x: (h * 31 + x) % 2**32
    return oracles.scatter(np.zeros((count, *xs.shape[1:]), np.int64), (ids,), xs, step, where=where)


@pytest.mark.parametrize(
    ("shape", "count", "is_sorted"),
    [((0, 2), 3, False), ((5,), 0, False), ((1,), 1, True), ((257, 9), 15, False), ((129, 33), 65, True)],
)
def test_order_is_kept_and_other_ids_are_dropped(shape, count, is_sorted):
    xs, ids = words(0, shape), integers(0, -2, count + 2, shape[0])
    ids = np.sort(ids) if is_sorted else ids
    assert_close(
        jf.segment_reduce(HASH, xs, ids, count, indices_are_sorted=is_sorted, **KERNEL), hashes(xs, ids, count)
    )


@pytest.mark.parametrize("is_sorted", [False, True])
def test_one_segment_holds_nearly_everything(is_sorted):
    xs, where = words(1, 70_001), coins(1, 70_001)
    ids = np.where(coins(2, 70_001, 0.97), 5, integers(1, 0, 300, 70_001))
    ids = np.sort(ids) if is_sorted else ids
    actual = jf.segment_reduce(HASH, xs, ids, 300, where=where, indices_are_sorted=is_sorted, **KERNEL)
    assert_close(actual, hashes(xs, ids, 300, where))


@pytest.mark.parametrize("is_sorted", [False, True])
@pytest.mark.parametrize(("length", "row", "count"), [(90_001, (), 400_003), (20_011, (3,), 50_021), (70_001, (), 7)])
def test_many_short_segments_and_few_long_ones(length, row, count, is_sorted):
    xs, where = words(2, (length, *row)), coins(3, length, 0.9)
    ids = integers(2, -count // 9, count + count // 9 + 1, length)
    ids, small = np.sort(ids) if is_sorted else ids, (xs % 64).astype(np.float32)
    run = lambda reducer, xs, where: jf.segment_reduce(
        reducer, xs, ids, count, where=where, indices_are_sorted=is_sorted, **KERNEL
    )
    assert_close(run(HASH, xs, where), hashes(xs, ids, count, where))
    assert_close(run(reducers.sum, small, None), oracles.scatter(np.zeros((count, *row)), (ids,), small, np.add))


@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.int16])
@pytest.mark.parametrize("is_sorted", [False, True])
def test_more_segments_than_the_ids_can_name(dtype, is_sorted):
    ids = integers(3, np.iinfo(dtype).min, np.iinfo(dtype).max + 1, 3001).astype(dtype)
    ids, xs = np.sort(ids) if is_sorted else ids, words(3, 3001)
    actual = jf.segment_reduce(HASH, xs, ids, 70_001, indices_are_sorted=is_sorted, **KERNEL)
    assert_close(actual, hashes(xs, ids.astype(int), 70_001))


def test_ids_are_not_narrowed():
    ids = np.array([2**32, 1, 2**32 + 1, -(2**32), 2**63 - 1])
    assert_close(jf.segment_reduce(reducers.count, np.ones(5), ids, 2, **KERNEL), np.array([0, 1]))
    with jax.enable_x64(True):
        assert_close(jf.segment_reduce(reducers.count, np.ones(5), jnp.asarray(ids), 2, **KERNEL), np.array([0, 1]))


def test_several_reducers_in_one_pass():
    xs, ids = normal(3, (70, 3)), np.arange(70) % 6
    chosen = TEXTBOOK, reducers.moments, reducers.argmin, reducers.top_k(2)
    total, moments, lowest, top = jf.segment_reduce(chosen, xs, ids, 7, **KERNEL)
    for segment in range(6):
        rows = xs[ids == segment]
        assert_close(total[segment], oracles.logsumexp(rows, 0))
        assert_close((moments.mean[segment], moments.variance[segment]), (rows.mean(0), rows.var(0)))
        assert_close(lowest[segment], segment + 6 * rows.argmin(0))
        assert_close(top.values[segment], np.sort(rows.T)[:, :-3:-1])
    assert_close((total[6], moments.variance[6], lowest[6]), (np.full(3, -np.inf), np.zeros(3), np.full(3, -1)))


@pytest.mark.parametrize("axes", [(0, None), (None, 0)])
def test_vmap(axes):
    xs, ids = words(4, (3, 40)), integers(4, -1, 9, (3, 40))
    xs, ids = (array if axis == 0 else array[0] for array, axis in zip((xs, ids), axes))
    actual = jax.vmap(lambda xs, ids: jf.segment_reduce(HASH, xs, ids, 8, **KERNEL), axes)(xs, ids)
    assert_close(actual, np.stack([hashes(*row, 8) for row in zip(*np.broadcast_arrays(xs, ids))]))


def test_message_passing_with_an_epilogue_is_one_kernel():
    senders, receivers = integers(5, 0, 17, 100), np.sort(integers(6, 0, 17, 100))

    def ours(nodes, weights, bias):
        return jf.segment_reduce(
            reducers.sum,
            (senders, weights),
            receivers,
            17,
            prologue=lambda edge: nodes[edge[0]] * edge[1],
            epilogue=lambda sums: jax.nn.relu(sums + bias) * nodes,
            indices_are_sorted=True,
            **KERNEL,
        )

    def plain(nodes, weights, bias):
        return jax.nn.relu(jax.ops.segment_sum(nodes[senders] * weights[:, None], receivers, 17) + bias) * nodes

    arguments = normal(5, (17, 9), (100,), (9,))
    assert primitives(ours, *arguments) == ["jaxfold_scatter"]
    assert_close(jax.jit(ours)(*arguments), plain(*arguments))
    assert_gradients_close(ours, plain, *arguments)


def test_an_epilogue_keeps_its_custom_derivative():
    straight_through = lambda sums: sums + jax.lax.stop_gradient(jnp.round(sums) - sums)
    run = lambda xs: jf.segment_reduce(reducers.sum, xs, np.array([0, 1, 0]), 2, epilogue=straight_through, **KERNEL)
    xs = np.float32([0.4, 2.2, 0.4])
    assert_close(jax.jvp(run, (xs,), (np.float32([1, 2, 4]),)), (np.array([1, 2]), np.array([5, 2])))


def test_an_epilogue_that_mixes_segments():
    xs, ids = normal(7, (30,)), np.arange(30) % 5
    actual = jf.segment_reduce(reducers.sum, xs, ids, 5, epilogue=lambda sums: sums - sums.max(), **KERNEL)
    assert_close(actual, np.bincount(ids, xs) - np.bincount(ids, xs).max())


def test_a_padded_edge_reaches_no_gradient():
    def total(xs):
        chosen = reducers.logsumexp, reducers.max
        results = jf.segment_reduce(chosen, xs, np.array([0, -1, 0, 0]), 1, where=np.arange(4) != 2, **KERNEL)
        return sum(results).sum()

    assert_close(jax.grad(total)(np.float32([1, np.nan, np.inf, 1])), np.array([1, 0, 0, 1]))
