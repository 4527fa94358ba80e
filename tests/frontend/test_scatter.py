"""`scatter`."""

import jax
import jax.numpy as jnp
import numpy as np
import oracles
import pytest
from oracles import KERNEL, assert_close, assert_gradients_close, assert_same_bits, coins, integers, normal

import jaxfold as jf

NAMED = {"set": lambda old, new: new, "add": np.add, "mul": np.multiply, "min": np.minimum, "max": np.maximum}


def decay(old, update):
    """Neither associative nor commutative."""
    return 0.5 * old - update


@pytest.mark.parametrize(("name", "width"), list(zip(NAMED, [17, 65, 1, 8, 31])))
def test_named_combiners(name, width):
    operand, updates = normal(0, (19, width), (70, width))
    indices, where = integers(0, -3, 22, 70), coins(0, 70)
    updates[~where] = np.nan
    actual = jf.scatter(operand, indices, updates, name, where=where, **KERNEL)
    assert_close(actual, oracles.scatter(operand, (indices,), updates, NAMED[name], where=where))


@pytest.mark.parametrize(("places", "count"), [(0, 4), (4, 0), (1, 1), (3, 1025), (257, 129)])
def test_duplicates_apply_in_order(places, count):
    operand, updates = normal(1, (places,), (count,))
    indices = integers(1, 0, max(places, 1), count)
    assert_close(
        jf.scatter(operand, indices, updates, decay, **KERNEL), oracles.scatter(operand, (indices,), updates, decay)
    )


@pytest.mark.parametrize(("axis", "axes", "first"), [(1, (1, 2), 1), ((-1, 1), (3, 1), 0), ((2, 1), (2, 1), 1)])
def test_index_arrays_broadcast_and_updates_are_laid_out_as_in_numpy(axis, axes, first):
    operand = normal(2, (2, 5, 6, 4))
    indices, where = (integers(2, -1, 5, (7, 1)), integers(3, 0, 4, 3)), np.array([True, False, True])
    updates = normal(3, (7, 3, *np.delete(operand.shape, axes)))
    laid_out = np.moveaxis(updates, (0, 1), (first, first + 1))
    actual = jf.scatter(operand, indices, laid_out, decay, axis=axis, where=where, **KERNEL)
    assert_close(actual, oracles.scatter(operand, indices, updates, decay, axes, where))


def test_pytrees_with_scalar_and_broadcast_updates():
    operand = {"counts": np.zeros(6, np.uint8), "rows": normal(4, (6, 5))}
    indices, row = integers(4, 0, 6, (3, 4)), normal(5, (1, 1, 5))
    actual = jf.scatter(operand, indices, {"counts": 1, "rows": row}, "add", **KERNEL)
    counts = np.bincount(indices.ravel(), minlength=6)
    assert actual["counts"].dtype == np.uint8
    assert_close(actual, {"counts": counts, "rows": operand["rows"] + counts[:, None] * row[0]})


def test_a_function_takes_any_updates_uncast():
    def nearest(old, update):
        closer = update["depth"] < old[0]
        return jnp.where(closer, update["depth"], old[0]), jnp.where(closer, update["colour"] * 255, old[1])

    depth, colour, indices = normal(6, (40,)), np.random.default_rng(6).random((40, 3), np.float32), np.arange(40) % 4
    operand = np.full(4, np.inf, np.float32), np.zeros((4, 3), np.uint8)
    actual = jf.scatter(operand, indices, {"depth": depth, "colour": colour}, nearest, **KERNEL)
    winners = depth.reshape(10, 4).argmin(0) * 4 + np.arange(4)
    assert_close(actual, (depth[winners], (colour[winners] * 255).astype(np.uint8)))


def test_results_are_cast_and_not_updates():
    actual = jf.scatter(np.int8([5, 5]), np.array([0, 1]), np.int32([257, -200]), "min", **KERNEL)
    assert_same_bits(actual, np.int8([5, 56]))


def test_vmap_gives_put_along_axis():
    operand, updates = normal(7, (9, 17), (9, 4))
    indices = np.argsort(normal(8, (9, 17)))[:, :4]
    actual = jax.vmap(lambda *row: jf.scatter(*row, unique_indices=True, **KERNEL))(operand, indices, updates)
    np.put_along_axis(operand, indices, updates, 1)
    assert_same_bits(actual, operand)


def test_a_scalar_index_under_vmap_of_a_shared_operand():
    operand, row = normal(9, (3, 5), (3,))
    actual = jax.vmap(lambda index: jf.scatter(operand, index, row, axis=1, **KERNEL))(np.array([4, -1, 0]))
    assert_close(actual, np.stack([oracles.scatter(operand, (n,), row, NAMED["set"], (1,)) for n in (4, -1, 0)]))


@pytest.mark.parametrize(("dtype", "name"), [("float32", "add"), ("float16", "mul"), ("bfloat16", "max")])
def test_places_not_hit_keep_their_bits(dtype, name):
    dtype = jnp.dtype(dtype)
    operand = np.array([-0.0, np.inf, 2, 0], dtype)
    operand.view(f"uint{8 * dtype.itemsize}")[[1, 3]] += 1  # A signalling NaN and a subnormal.
    actual = np.asarray(jf.scatter(operand, np.array([2, 1, -4]), 1, name, where=np.arange(3) != 1, **KERNEL))
    assert_same_bits(actual[[0, 1, 3]], operand[[0, 1, 3]])
    assert actual[2] == NAMED[name](2, 1)


@pytest.mark.parametrize("places", [3, 40_000])
def test_bfloat16_adds_in_float32(places):
    indices = np.arange(1536) % 3 // 2 * 2
    actual = jf.scatter(jnp.zeros(places, jnp.bfloat16), indices, 1, "add", **KERNEL)
    assert_same_bits(actual, np.bincount(indices, minlength=places).astype(jnp.bfloat16))


@pytest.mark.parametrize(("combine", "plain"), [("add", np.add), (jnp.logaddexp, np.logaddexp)])
def test_any_order_allowed(combine, plain):
    operand, updates = normal(10, (9, 3), (300, 3))
    indices = integers(10, -1, 10, 300)
    actual = jf.scatter(operand, indices, updates, combine, deterministic=False, **KERNEL)
    assert_close(actual, oracles.scatter(operand, (indices,), updates, plain))


def test_a_live_operand_is_never_changed():
    operand = jnp.zeros(9)
    changed, same = jax.jit(lambda x: (jf.scatter(x, 3, 1.0, **KERNEL), x + 0))(operand)
    assert_close((changed, same, operand), (np.eye(9)[3], np.zeros(9), np.zeros(9)))


PROMISES = {"unique_indices": True, "promise_in_bounds": True}


@pytest.mark.parametrize(
    ("indices", "options", "is_read"),
    [
        (np.array([2, 0, 1]), {}, False),
        (np.array([2, 0, 1, 0, -1]), {"combine": lambda old, update: 2 * update}, False),
        (jnp.array([2, 0, 1]), PROMISES, False),
        (np.array([2, 0, 0]), {}, True),
        (np.array([-1, 0, 1]), {}, True),
        (np.array([2, 0, 1]), {"combine": "add"}, True),
        (np.array([2, 0, 1]), {"where": np.ones(3, bool)}, True),
        (jnp.array([2, 0, 1]), {"unique_indices": True}, True),
        (jnp.array([2, 0, 1]), {"promise_in_bounds": True}, True),
        (jnp.array([2, 0]), PROMISES, True),
    ],
)
def test_only_a_proven_full_overwrite_drops_the_operand(indices, options, is_read):
    jaxpr = jax.make_jaxpr(lambda x: jf.scatter(x, indices, jnp.ones(len(indices)), **options))(np.zeros(3)).jaxpr
    assert jaxpr.eqns[-1].primitive.name == "jaxfold_scatter"
    assert (jaxpr.invars[0] in jaxpr.eqns[-1].invars) == is_read


def test_a_full_overwrite():
    updates = normal(11, (5, 9))
    assert_same_bits(
        jf.scatter(np.full((3, 9), np.nan), np.array([2, 0, 1, 0, 3]), updates, **KERNEL), updates[[3, 2, 0]]
    )


def test_gradients_of_a_combiner_that_is_not_associative():
    indices, combine = np.array([1, 3, 1, -1, 1, 0]), lambda gain, old, update: jnp.tanh(gain * old) * update

    def ours(operand, updates, gain):
        return jf.scatter(operand, indices, updates, lambda *pair: combine(gain, *pair), **KERNEL)

    def plain(operand, updates, gain):
        for index, update in zip(indices, updates):
            operand = operand if index < 0 else operand.at[index].set(combine(gain, operand[index], update))
        return operand

    assert_gradients_close(ours, plain, *normal(12, (5, 3), (6, 3), (3,)))


def test_the_old_value_counts_as_one_tie():
    total = lambda operand, updates: jf.scatter(operand, np.array([0, 0, 0]), updates, "max", **KERNEL).sum()
    gradients = jax.grad(total, (0, 1))(np.float32([5, 1]), np.float32([5, 2, 5]))
    assert_close(gradients, (np.array([1 / 3, 1]), np.array([1 / 3, 0, 1 / 3])))
