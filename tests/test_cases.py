"""Small inputs that other libraries get wrong. Each stands for a kind of fault."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_same_bits, normal

import jaxfold as jf
from jaxfold import reducers

scatter = functools.partial(jf.scatter, **KERNEL)
reduce = functools.partial(jf.reduce, **KERNEL)
segment_reduce = functools.partial(jf.segment_reduce, **KERNEL)
floats, ints = np.float32, np.int32


def attend(query, keys, values, **options):
    """Attention of one query, with one head of size 1."""
    heads = (jnp.reshape(array, (-1, 1, 1)) for array in (query, keys, values))
    return jax.tree.map(jnp.squeeze, jf.nn.dot_product_attention(*heads, **options, **KERNEL))


@pytest.mark.parametrize("options", [{}, {"combine": lambda old, new: new}, {"where": np.arange(11) != 4}])
def test_rows_that_are_not_written_keep_their_bits(options):
    cache, rows = normal(0, (32, 1, 512), (11, 1, 512))
    expected, written = cache.copy(), np.flatnonzero(options.get("where", np.ones(11)))
    expected[written] = rows[written]
    assert_same_bits(scatter(cache, np.arange(11), rows, **options), expected)


def test_decode_prefill_decode_on_one_donated_cache():
    write = jax.jit(scatter, donate_argnums=0)
    expected = normal(1, (32, 1, 512))
    cache = jnp.array(expected)
    for seed, slots in enumerate([ints([20]), np.arange(11, dtype=ints), ints([21])]):
        expected[slots] = rows = normal(seed, (len(slots), 1, 512))
        cache = write(cache, slots, rows)
    assert_same_bits(cache, expected)


def test_a_mask_with_duplicates():
    assert_close(scatter(ints([1, 2]), ints([0, 0]), ints([8, 9]), where=np.array([True, False])), ints([8, 2]))


def test_a_custom_combiner():
    result, pull = jax.vjp(lambda u: scatter(floats([0, 7]), ints([0, 0]), u, jnp.logaddexp), floats([0, 0]))
    assert_close((result, pull(floats([1, 1]))), (floats([np.log(3), 7]), floats([1 / 3, 1 / 3])))


def test_the_last_of_duplicate_writes_wins():
    run = jax.value_and_grad(lambda u: scatter(floats([1]), ints([0, 0, 0]), u)[0])
    assert_close(run(floats([4, 5, 6])), (6, floats([0, 0, 1])))


@pytest.mark.parametrize("dtype", [np.uint8, np.int8])
def test_an_index_narrower_than_the_operand(dtype):
    assert_close(scatter(np.zeros(260, floats), np.array([100], dtype), 7.0, "add"), 7 * np.eye(260)[100])


def test_a_16_bit_sum():
    assert_close(segment_reduce(reducers.sum, jnp.ones(1024, jnp.bfloat16), np.zeros(1024, ints), 1), floats([1024]), 0)


@pytest.mark.parametrize("run", [reduce, lambda *given: segment_reduce(*given, np.zeros(10**6, ints), 1)])
def test_long_sums_do_not_drift(run):
    total, mean, moments = run((reducers.sum, reducers.mean, reducers.moments), np.full(10**6, 0.1, floats))
    np.testing.assert_allclose(np.ravel([total, mean, moments.mean]), [1e5, 0.1, 0.1], rtol=1e-5)
    assert abs(moments.variance) < 1e-12


@pytest.mark.parametrize(
    "product",
    [
        lambda xs: segment_reduce(reducers.prod, xs, ints([0, 0, 0]), 1)[0],
        lambda xs: scatter(floats([1]), ints([0, 0, 0]), xs, "mul")[0],
    ],
)
def test_a_product_at_zero(product):
    assert_close(jax.value_and_grad(product)(floats([2, 0, 5])), (0, floats([0, 10, 0])), 0)


@pytest.mark.parametrize(
    "largest", [lambda xs: reduce(reducers.max, xs), lambda xs: jf.accumulate(reducers.max, xs, **KERNEL)[-1]]
)
def test_ties_share_the_gradient(largest):
    assert_close(jax.grad(largest)(floats([5, 5, 5])), np.full(3, 1 / 3))


def test_who_won():
    actual = segment_reduce((reducers.max, reducers.argmax), floats([3, 8, 8, 1]), ints([0, 0, 0, 2]), 3)
    assert_close(actual, (floats([8, -np.inf, 1]), ints([1, -1, 3])))


def test_the_order_of_a_matrix_product():
    actual = reduce(jf.Reducer(jnp.matmul, np.eye(2)), ints([[[1, 1], [0, 1]], [[1, 0], [1, 1]]]))
    assert_close(actual, ints([[2, 1], [1, 1]]))


def test_logsumexp_of_only_minus_infinity():
    run = jax.value_and_grad(lambda xs: reduce(reducers.logsumexp, xs))
    assert_close(run(floats([-np.inf, -np.inf])), (-np.inf, np.zeros(2)), 0)


@pytest.mark.parametrize(("mask", "result"), [([False, False], 0), ([True, False], 10)])
@pytest.mark.parametrize("hidden", [30, np.nan])
def test_masked_values(mask, result, hidden):
    run = jax.value_and_grad(lambda *qkv: attend(*qkv, mask=np.array(mask)), (0, 1, 2))
    assert_close(run(floats(1), floats([0, hidden]), floats([10, hidden])), (result, 0, np.zeros(2), floats(mask)))


def test_chunks_merged_by_their_residuals():
    def merged(keys):
        chunks = [attend(floats(1), key, value, return_residual=True) for key, value in zip(keys, floats([10, 30]))]
        means, residuals = map(jnp.stack, zip(*chunks))
        return jax.nn.softmax(residuals) @ means

    assert_close(jax.value_and_grad(merged)(floats([0, 0])), (20, floats([-5, 5])))


def test_forward_mode():
    run = lambda scores: reduce(reducers.softmax_mean, (scores, floats([10, 30]))).mean
    assert_close(jax.jvp(run, (floats([0, 0]),), (floats([1, 0]),)), (20, -5))


def test_restart():
    actual = jf.accumulate(reducers.sum, ints([2, 3, 4, 5]), restart=np.array([True, False, True, False]), **KERNEL)
    assert_close(actual, ints([2, 5, 4, 9]))


def test_a_skipped_self_pair_leaves_finite_forces():
    def energy(points):
        def felt_at(p):
            return reduce(
                reducers.sum, points, prologue=lambda q: 1 / jnp.linalg.norm(p - q), where=lambda q: jnp.any(p != q)
            )

        return jax.vmap(felt_at)(points).sum()

    points = normal(2, (9, 3))
    gaps = oracles.wide(points)[:, None] - points
    distances = np.linalg.norm(gaps, axis=-1, keepdims=True) + np.eye(9)[..., None]
    assert_close(jax.grad(energy)(points), (-2 * gaps / distances**3).sum(1))


@pytest.mark.parametrize("constant", [float, floats, jnp.float32])
def test_a_changed_capture_is_a_different_call(constant):
    combine = lambda a, b: a + c * b
    for number in (2, 5):
        c = constant(number)
        assert_close(scatter(floats([1]), ints([0]), floats([1]), combine), floats([1 + number]))
