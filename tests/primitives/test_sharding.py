"""Values, gradients and communication on four devices, against plain JAX on one."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import processes
import pytest
from jax import lax
from jax.sharding import AxisType, NamedSharding
from jax.sharding import PartitionSpec as P
from oracles import KERNEL, assert_close, coins, integers, normal, quick_jit

import jaxfold as jf
from jaxfold import reducers

pytestmark = pytest.mark.cpu_only

XLA = {"implementation": "xla"}
MATRIX_PRODUCT = jf.Reducer(lambda a, b: a @ b, np.eye(2))
# Gives NaN if it is ever handed the state of an empty piece.
TEXTBOOK_LOGSUMEXP = jf.Reducer(
    lambda a, b: (top := jnp.maximum(a[0], b[0]), a[1] * jnp.exp(a[0] - top) + b[1] * jnp.exp(b[0] - top)),
    (-np.inf, 0.0),
    lambda x: (x, jnp.ones_like(x)),
    lambda state: state[0] + jnp.log(state[1]),
)


def mesh(kind=AxisType.Auto, **sizes):
    sizes = sizes or {"x": 4}
    return jax.make_mesh(tuple(sizes.values()), tuple(sizes), axis_types=(kind,) * len(sizes))


def place(on, specs, arrays):
    return [jax.device_put(array, NamedSharding(on, spec)) for array, spec in zip(arrays, specs, strict=True)]


def with_gradients(function):
    def loss(*arguments):
        result = function(*arguments)
        floats = [leaf for leaf in jax.tree.leaves(result) if leaf.dtype == jnp.float32]
        return sum(jnp.sin(jnp.where(jnp.isfinite(leaf), leaf, 0)).sum() for leaf in floats), result

    return lambda *arguments: jax.grad(loss, range(len(arguments)), has_aux=True)(*arguments)


def check(function, reference, on, specs, arrays, *, gathers=False):
    """Compares values and gradients, and returns those of `function`."""
    expected = quick_jit(with_gradients(reference))(*arrays)
    with jax.set_mesh(on):
        arguments = place(on, specs, arrays)
        compiled = jax.jit(with_gradients(function)).lower(*arguments).compile()
        actual = compiled(*arguments)
    assert_close(actual, expected, 1e-4)
    assert gathers or "all-gather" not in compiled.as_text()
    return actual


def check_manual(function, reference, in_specs, out_specs, arrays, *, on=None, gathers=False, **options):
    on = on or mesh()
    sharded = jax.shard_map(function, mesh=on, in_specs=in_specs, out_specs=out_specs, **options)
    return check(sharded, reference, on, in_specs, arrays, gathers=gathers)


def recurrence(scan, xs, weight):
    step = lambda state, x: (jnp.tanh(state @ weight + x),) * 2
    return jax.vmap(lambda row: scan(step, jnp.zeros(weight.shape[0]), row)[1])(xs)


# Parallel axes inside shard_map


@pytest.mark.parametrize("check_vma", [True, False])
def test_replicated_capture_gets_its_gradient_summed_once(check_vma):
    ours = functools.partial(recurrence, functools.partial(jf.scan, **KERNEL))
    arrays = normal(0, (8, 5, 3), (3, 3))
    check_manual(ours, functools.partial(recurrence, lax.scan), (P("x"), P()), P("x"), arrays, check_vma=check_vma)


def test_operands_vary_along_different_axes():
    def ours(points, others):
        row = lambda p: jf.reduce(reducers.logsumexp, others, axis=1, prologue=lambda q: q @ p, **KERNEL)
        return jax.vmap(row)(points)

    reference = lambda points, others: jax.nn.logsumexp(jnp.einsum("id,bjd->ibj", points, others), -1)
    arrays = normal(1, (6, 3), (4, 7, 3))
    check_manual(ours, reference, (P("x"), P("y")), P("x", "y"), arrays, on=mesh(x=2, y=2))


@jax.custom_vjp
def halve_gradient(x):
    return x


halve_gradient.defvjp(lambda x: (x, None), lambda _, cotangent: (cotangent / 2,))

BODIES = {
    "cond": lambda x, w: lax.cond(x[0] > 0, lambda: x * w, lambda: x),
    "scan": lambda x, w: lax.fori_loop(0, 3, lambda _, y: jnp.sin(y + w), x),
    "grad": lambda x, w: jax.grad(lambda y: jnp.sin(y * w).sum())(x),
    "custom_jvp": lambda x, w: jnp.logaddexp(jax.nn.relu(x), w),
    "custom_vjp": lambda x, w: halve_gradient(x * w),
    "psum": lambda x, w: lax.psum(x * w, "x") * x,
    "ppermute": lambda x, w: lax.ppermute(x, "x", [(0, 1), (1, 2), (2, 3), (3, 0)]) * w,
    "axis_index": lambda x, w: x * w * lax.axis_index("x"),
}


@pytest.mark.parametrize("name", BODIES)
def test_bodies_behave_as_in_lax_scan(name):
    body, specs = BODIES[name], (P(None, "x"), P("x"))

    def ours(xs, w):
        options = KERNEL if name == "axis_index" else XLA
        return jf.fold(lambda s, x: s / 2 + body(x, w), jnp.zeros(3), xs, epilogue=lambda s: body(s, w), **options)

    def plain(xs, w):
        return body(lax.scan(lambda s, x: (s / 2 + body(x, w), None), jnp.zeros_like(w), xs)[0], w)

    on, arrays = mesh(), normal(2, (5, 12), (12,))
    check_manual(ours, jax.shard_map(plain, mesh=on, in_specs=specs, out_specs=P("x")), specs, P("x"), arrays)


def test_replicated_operands_give_a_replicated_result():
    ours = lambda xs: jf.fold(lambda s, x: lax.fori_loop(0, 2, lambda _, y: y + x * s, 1.0), 1.0, xs, **XLA)
    plain = lambda xs: lax.scan(lambda s, x: (1 + 2 * x * s, None), 1.0, xs)[0]
    check_manual(ours, plain, (P(),), P(), [normal(3, (5,))])


def test_eager_shard_map():
    xs, stops = normal(4, (4, 6)), np.array([1, 6, 0, 3])
    row = lambda x, stop: jf.reduce(reducers.sum, x * x, stop=stop, **XLA)
    ours = jax.shard_map(jax.vmap(row), mesh=mesh(), in_specs=P("x"), out_specs=P("x"))
    assert_close(jax.grad(lambda xs: ours(xs, stops).sum())(xs), 2 * xs * (np.arange(6) < stops[:, None]))


# Explicit and Auto meshes


def test_explicit_batch_with_a_shared_weight():
    ours = functools.partial(recurrence, functools.partial(jf.scan, **KERNEL))
    arrays, on = normal(5, (8, 5, 3), (3, 3)), mesh(AxisType.Explicit)
    (xs, weight), result = check(ours, functools.partial(recurrence, lax.scan), on, (P("x"), P()), arrays)
    assert result.sharding.spec == xs.sharding.spec == P("x", None, None)
    assert weight.sharding.is_fully_replicated


def test_explicit_array_that_is_both_the_rows_and_what_each_row_walks():
    ours = lambda xs: jax.vmap(lambda p: jf.reduce(reducers.sum, xs, prologue=lambda q: jnp.sin(p @ q), **KERNEL))(xs)
    reference = lambda xs: jnp.sin(xs @ xs.T).sum(1)
    result = check(ours, reference, mesh(AxisType.Explicit), [P("x")], [normal(29, (8, 3))], gathers=True)[1]
    assert result.sharding.spec == P("x")


def test_explicit_axes_that_only_the_body_shows_to_be_parallel():
    def ours(xs, bias):
        ramp = lambda total: total + bias * jnp.arange(8)
        return jf.reduce(reducers.logsumexp, xs, axis=1, epilogue=ramp, **KERNEL)

    reference = lambda xs, bias: jax.nn.logsumexp(xs, 1) + bias * jnp.arange(8)
    on, arrays = mesh(AxisType.Explicit, x=2, y=2), normal(6, (4, 5, 8), (8,))
    assert check(ours, reference, on, (P("x", None, "y"), P("y")), arrays)[1].sharding.spec == P("x", "y")


def test_explicit_axes_behind_custom_derivative_rules():
    xs = np.round(normal(24, (4, 6, 2)) * 2) / 2  # Ties, and zeros, where the rule of relu matters.
    ours = functools.partial(jf.reduce, reducers.max, axis=1, prologue=jax.nn.relu, epilogue=jax.nn.softplus, **XLA)
    reference = lambda xs: jax.nn.softplus(jax.nn.relu(xs).max(1))
    on, spec = mesh(AxisType.Explicit, x=2, y=2), P("x", None, "y")
    assert check(ours, reference, on, [spec], [xs])[1].sharding.spec == P("x", "y")
    slope = lambda f: jax.grad(lambda xs: f(xs).sum())
    check(slope(ours), slope(reference), on, [spec], [xs])


def test_explicit_axes_behind_a_mask():
    keep, xs = coins(27, 7), normal(28, (4, 7, 6))
    ours = lambda xs: jf.accumulate(reducers.sum, jnp.where(keep[:, None], xs, np.nan), axis=1, where=keep, **KERNEL)
    reference = lambda xs: jnp.where(keep[:, None], xs, 0).cumsum(1)
    check(ours, reference, mesh(AxisType.Explicit, x=2, y=2), [P("x", None, "y")], [xs])


def test_explicit_second_derivatives_and_gradients_per_row():
    def per_row(reduce, xs, weight):
        return jax.vmap(jax.grad(lambda row: reduce(jnp.logaddexp(row, weight)).sum()))(xs)

    ours = functools.partial(per_row, lambda row: jf.reduce(reducers.logsumexp, row, epilogue=jax.nn.softplus, **XLA))
    reference = functools.partial(per_row, lambda row: jax.nn.softplus(jax.nn.logsumexp(row, 0)))
    on, arrays = mesh(AxisType.Explicit, x=2, y=2), normal(25, (4, 3, 2), (3, 1))
    check(ours, reference, on, (P("x"), P()), arrays)
    check(ours, reference, on, (P("x", None, "y"), P()), arrays, gathers=True)  # This nests two shard_maps.


def test_explicit_bfloat16_with_an_unused_mesh_axis():
    on, (xs, weight) = mesh(AxisType.Explicit, x=2, y=2), normal(26, (4, 5), (5,), dtype=jnp.bfloat16)
    loss = lambda w, xs: jax.vmap(lambda x: jf.reduce(reducers.sum, (x, w), prologue=lambda p: p[0] * p[1], **XLA))(xs)
    with jax.set_mesh(on):
        gradient = jax.grad(lambda *a: loss(*a).sum())(*place(on, (P(), P("x")), (weight, xs)))
    assert_close(gradient, xs.astype(np.float64).sum(0), 2**-6)


def test_explicit_attention_over_batch_and_heads():
    ours = functools.partial(jf.nn.dot_product_attention, is_causal=True, **XLA)
    reference = functools.partial(jax.nn.dot_product_attention, is_causal=True)
    arrays = normal(7, (2, 9, 4, 8), (2, 9, 2, 8), (2, 9, 2, 8))
    check(ours, reference, mesh(AxisType.Explicit, x=2, y=2), [P("x", None, "y")] * 3, arrays)


@pytest.mark.parametrize("specs", [(P("x"), P()), (P(None, "x"), P(None, "x"))])
def test_explicit_scatter_keeps_the_sharding_of_its_operand(specs):
    ids, on = np.array([5, 0, 5, 7, 2, -1, 8]), mesh(AxisType.Explicit)
    ours = lambda table, rows: jf.scatter(table, ids, rows, "add", **KERNEL)
    reference = lambda table, rows: table.at[ids[:5]].add(rows[:5])
    result = check(ours, reference, on, specs, normal(8, (8, 4), (7, 4)))[1]
    assert result.sharding.is_equivalent_to(NamedSharding(on, specs[0]), 2)


@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_epilogue_of_all_segments_with_a_replicated_capture(kind):
    ids = integers(22, 0, 3, 7)

    def ours(xs, scale):
        epilogue = lambda sums: jnp.tanh(sums * scale)
        return jf.segment_reduce(reducers.sum, xs, ids, 3, epilogue=epilogue, **XLA)

    reference = lambda xs, scale: jnp.tanh(jax.ops.segment_sum(xs, ids, 3) * scale)
    specs, arrays = (P(None, "x"), P()), normal(23, (7, 8), (3, 1))
    if kind == AxisType.Auto:
        check_manual(ours, reference, specs, P(None, "x"), arrays)
    else:
        check(ours, reference, mesh(kind), specs, arrays)


def test_explicit_folded_axis_is_gathered():
    ours = lambda xs: jf.accumulate(reducers.sum, xs, **XLA)
    check(ours, lambda xs: xs.cumsum(0), mesh(AxisType.Explicit), [P("x")], [normal(9, (8, 3))], gathers=True)


def test_explicit_eager_call_without_a_mesh_context():
    xs = normal(10, (5, 8))
    result = jf.reduce(reducers.max, *place(mesh(AxisType.Explicit), [P(None, "x")], [xs]), **XLA)
    assert result.sharding.spec == P("x")
    assert_close(result, xs.max(0))


def test_explicit_nested_call_captures_a_sharded_array():
    def ours(xs, table):
        inner = lambda x: jf.reduce(reducers.sum, table, prologue=lambda row: jnp.sin(row * x), **XLA)
        return jf.reduce(reducers.sum, xs, prologue=inner, **XLA)

    reference = lambda xs, table: jnp.sin(xs[:, None, None] * table).sum((0, 1))
    check(ours, reference, mesh(AxisType.Explicit), (P(), P(None, "x")), normal(11, (3,), (5, 8)))


def test_auto_mesh_is_right_and_explicit_axes_avoid_its_gathers():
    ours = lambda xs: jf.reduce(reducers.logsumexp, xs, axis=1, **KERNEL)
    reference, arrays = lambda xs: jax.nn.logsumexp(xs, 1), [normal(12, (8, 5))]
    check(ours, reference, mesh(), [P("x")], arrays, gathers=True)
    check(lambda xs: jax.sharding.explicit_axes(ours)(xs, in_sharding=(P("x"),)), reference, mesh(), [P("x")], arrays)


# axis_name


def check_split(function, reference, out_specs, arrays, **options):
    return check_manual(function, reference, (P("x"),) * len(arrays), out_specs, arrays, gathers=True, **options)


def test_split_reduce_keeps_order_and_counts_init_once():
    init = normal(13, (2, 2))
    ours = lambda xs: jf.reduce(MATRIX_PRODUCT, xs, init=init, axis_name="x", **KERNEL)
    check_split(ours, lambda xs: functools.reduce(jnp.matmul, xs, init), P(), [normal(14, (12, 2, 2)) * 0.7])


@pytest.mark.parametrize("reducer", [TEXTBOOK_LOGSUMEXP, reducers.logsumexp], ids=["textbook", "built-in"])
def test_split_reduce_with_empty_pieces(reducer):
    mask = np.arange(16) != 9
    mask[4:8] = False

    def ours(xs):
        where = lax.dynamic_slice_in_dim(mask, 4 * lax.axis_index("x"), 4)
        return jf.reduce(reducer, xs, where=where, start=5, stop=14, axis_name="x", **XLA)

    check_split(ours, lambda xs: jax.nn.logsumexp(xs[np.array([8, 10, 11, 12, 13])], 0), P(), [normal(15, (16, 3))])


@pytest.mark.parametrize("check_vma", [True, False])
def test_split_positions_are_global(check_vma):
    both = {"top": reducers.top_k(2), "best": reducers.argmax, "moments": reducers.moments, "low": reducers.min}
    ours = lambda xs: jf.reduce(both, xs, axis_name=("x", "y"), **XLA)

    def reference(xs):
        return {"top": lax.top_k(xs.T, 2), "best": xs.argmax(0), "moments": (xs.mean(0), xs.var(0)), "low": xs.min(0)}

    options = dict(on=mesh(x=2, y=2), gathers=True, check_vma=check_vma)
    check_manual(ours, reference, (P(("x", "y")),), P(), [normal(16, (12, 5))], **options)


def test_split_epilogue_reads_local_data_and_the_state_stays_replicated():
    def ours(xs):
        normalise = lambda total: xs / total
        result, state = jf.reduce(reducers.sum, xs, epilogue=normalise, return_state=True, axis_name="x", **XLA)
        return result, jf.reduce(reducers.sum, xs[:0], init=state, axis_name="x", **XLA)

    check_split(ours, lambda xs: (xs / xs.sum(0), xs.sum(0)), (P("x"), P()), [np.abs(normal(17, (8, 3)))])


@pytest.mark.parametrize("reverse", [False, True])
def test_split_accumulate(reverse):
    where, restart = coins(18, 16), np.arange(16) == 6

    def ours(a, b):
        local = lambda flags: lax.dynamic_slice_in_dim(flags, 4 * lax.axis_index("x"), 4)
        options = dict(where=local(where), restart=local(restart), reverse=reverse, **(XLA if reverse else KERNEL))
        stacked, state = jf.accumulate(
            reducers.affine, (a, b), init=(1, 2), return_state=True, axis_name="x", **options
        )
        return stacked, state[1]

    def reference(a, b):
        def step(h, x):
            h = jnp.where(x[3], 0, h)
            return (jnp.where(x[2], x[0] * h + x[1], h),) * 2

        return lax.scan(step, jnp.full(3, 2.0), (a, b, where, restart), reverse=reverse)[::-1]

    check_split(ours, reference, (P("x"), P()), normal(19, (16, 3), (16, 3)))


def test_split_segments():
    ids = integers(20, -1, 6, 24)

    def ours(xs):
        local = lax.dynamic_slice_in_dim(ids, 6 * lax.axis_index("x"), 6)
        return jf.segment_reduce((TEXTBOOK_LOGSUMEXP, reducers.argmax), xs, local, 5, axis_name="x", **KERNEL)

    def reference(xs):
        masked = jnp.where(ids == np.arange(5)[:, None], xs, -np.inf)
        return jax.nn.logsumexp(masked, 1), jnp.where(masked.max(1) > -np.inf, masked.argmax(1), -1)

    check_split(ours, reference, P(), [normal(21, (24,))])


def test_axis_name_misuse():
    with pytest.raises(ValueError, match="axis_name must name a mesh axis"):
        jf.reduce(reducers.sum, np.ones(4), axis_name="x")
    several = lambda xs: jf.reduce(reducers.sum, xs, axis=None, axis_name="x")
    with pytest.raises(ValueError, match="axis_name needs a single axis"):
        jax.shard_map(several, mesh=mesh(), in_specs=P("x"), out_specs=P())(np.ones((4, 2)))


@pytest.mark.thorough
def test_ring_attention_in_one_process_and_in_two():
    for count in (1, 2):
        output = processes.python(processes.CHECKOUT / "examples/ring_attention.py", f"--processes={count}")
        assert output.count("4 devices: largest difference") == count


def test_forward_mode_of_a_rule_that_makes_constants_on_the_mesh():
    def tangents(scan):
        local = lambda x: scan(lambda h, _: (jnp.tanh(h / 2), None), x, length=3)[0]
        mapped = jax.shard_map(local, mesh=mesh(), in_specs=P("x"), out_specs=P("x"), check_vma=False)
        return jax.jit(lambda x: jax.jvp(mapped, (x,), (x,)))(normal(0, (8, 3)))

    assert_close(tangents(functools.partial(jf.scan, **KERNEL)), tangents(lax.scan))
