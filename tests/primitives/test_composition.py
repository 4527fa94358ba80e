"""Whatever `lax.scan` accepts works: by a kernel, or else by plain XLA with the warning."""

import contextlib
import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax
from jax.experimental import checkify
from oracles import KERNEL, assert_close, assert_gradients_close, coins, integers, normal, wide
from samples import clip_cotangent

import jaxfold as jf
from jaxfold import reducers as R

scan = functools.partial(jf.scan, **KERNEL)
XS, TABLE = normal(0, (5, 7), (50,))


@contextlib.contextmanager
def falls_back(reason):
    with pytest.warns(jf.FallbackWarning, match=rf"call at \S*test_composition.py:\d+.*{reason}"):
        yield


def test_python_scalars_have_derivatives():
    cube = lambda x: scan(lambda c, _: (c * x, None), 1.0, length=3)[0]
    assert_close(jax.jvp(cube, (2.0,), (1.0,)), (8.0, 12.0))
    value, linear = jax.linearize(cube, 2.0)
    assert_close((value, linear(1.0), jax.linear_transpose(linear, 2.0)(1.0)), (8.0, 12.0, 12.0))
    assert_close(jax.jvp(lambda x: jax.jvp(cube, (x,), (1.0,))[1], (2.0,), (1.0,)), (12.0, 12.0))
    assert_close(jax.vjp(cube, 2.0)[1](1.0), (12.0,))
    total = lambda w, h: jf.reduce(R.affine, (XS[0], XS[1]), prologue=lambda e: (w, e[1]), init=(1, h), **KERNEL)
    assert_close(jax.jvp(total, (1.0, 2.0), (0.0, 1.0)), (2 + wide(XS[1]).sum(), 1.0))
    put = lambda update: jf.scatter(jnp.ones(2), 1, update, "mul", **KERNEL)
    assert_close(jax.jvp(put, (3.0,), (2.0,)), (np.array([1.0, 3.0]), np.array([0.0, 2.0])))


def over_named_rows(scan, term):
    return jax.vmap(lambda row: scan(lambda c, x: (c / 2 + term(x), c), 0.0, row), axis_name="i")


def test_the_index_along_a_named_vmap_axis_needs_no_fallback():
    term = lambda x: x * lax.axis_index("i") + lax.axis_size("i")
    assert_gradients_close(over_named_rows(scan, term), over_named_rows(lax.scan, term), XS)


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "term",
    [
        lambda x: x * lax.psum(x, "i"),
        lambda x: lax.all_gather(x, "i")[2] * jax.jit(lambda: lax.axis_index("i"))(),
        lambda x: jf.reduce(R.sum, jnp.arange(3.0), prologue=lambda y: lax.pmean(x * x, "i") * y),
    ],
)
def test_collectives_along_a_named_vmap_axis(term):
    with falls_back("of a vmap around it"):
        assert_gradients_close(over_named_rows(jf.scan, term), over_named_rows(lax.scan, term), XS)
    with pytest.raises(jf.UnsupportedError, match="of a vmap around it"):
        over_named_rows(scan, lambda x: lax.psum(x, "i"))(XS)


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, jax.vmap, lambda f: jax.grad(lambda x: f(x)[1].sum())])
def test_a_step_may_use_refs(wrap):
    def with_refs(scan, xs):
        log, gain = jax.new_ref(jnp.zeros_like(xs)), jax.new_ref(xs[0])

        def step(count, x):
            log[count] = x * gain[...]
            gain[...] += 1
            return count + 1, x

        return scan(step, 0, xs)[0], log[...]

    with falls_back("jax.Ref"):
        assert_close(wrap(functools.partial(with_refs, jf.scan))(XS), wrap(functools.partial(with_refs, lax.scan))(XS))


@pytest.mark.cpu_only
def test_a_ref_may_be_made_in_a_step_or_be_walked():
    def step(total, row):
        local = jax.new_ref(total)
        local[0] += row[1]
        row[...] *= total
        return jax.freeze(local), total

    def run(scan, xs):
        rows = jax.new_ref(xs)
        return scan(step, xs[0], rows), rows[...]

    with falls_back("jax.Ref"):
        assert_gradients_close(functools.partial(run, jf.scan), functools.partial(run, lax.scan), XS)


@pytest.mark.cpu_only
def test_refs_rules_and_symbolic_shapes_on_a_mesh():
    def logged(scan, rows):
        log = jax.new_ref(rows[0])

        def step(total, row):
            log[...] += row
            return total + log[...], total

        return scan(step, rows[0], rows)[1] + log[...]

    def split(function):
        return jax.jit(jax.shard_map(function, in_specs=jax.P("d"), out_specs=jax.P("d")))

    with jax.set_mesh(jax.make_mesh((4,), ("d",), axis_types=(jax.sharding.AxisType.Explicit,))):
        rows = jax.device_put(normal(1, (8, 3)), jax.P("d"))
        with falls_back("jax.Ref"):
            assert_close(*(split(functools.partial(logged, scan))(rows) for scan in (jf.scan, lax.scan)))
        for reverse in (False, True):
            running = split(lambda x: jf.accumulate(R.sum, x, prologue=clip_cotangent, reverse=reverse, axis_name="d"))  # noqa: B023
            assert_close(running(rows), lax.cumsum(np.asarray(rows), reverse=reverse))
            assert_close(jax.grad(lambda x, running=running: running(x).sum())(rows), np.ones((8, 3)))
        shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("4 * rows, 3"), np.float32, sharding=rows.sharding)
        with falls_back("symbolic"):
            exported = jax.export.export(jax.jit(lambda x: jf.reduce(R.sum, x, axis=1)))(shape)
        assert str(exported.out_avals[0].shape) == "(4*rows,)"  # JAX cannot call any such export under a mesh.


@pytest.mark.cpu_only
def test_a_prologue_writes_a_ref_once_for_each_element_that_counts():
    calls, keep, ids = jax.new_ref(jnp.zeros((), int)), coins(1, 5), np.array([0, 7, 1, 1, 0])

    def counted(x):
        calls[...] += 1
        return x

    options = dict(prologue=counted, where=keep)
    with falls_back("jax.Ref"):
        assert_close(jf.reduce(R.sum, XS, start=1, **options), wide(XS)[1:][keep[1:]].sum(0))
        jf.segment_reduce(R.max, XS, ids, 2, epilogue=jnp.tanh, **options)
        jf.accumulate(R.logsumexp, XS, **options)
    assert calls[...] == keep[1:].sum() + (keep & (ids < 2)).sum() + keep.sum()


def attend(q):
    return jf.nn.dot_product_attention(*[q[:, :, None, None] * jnp.ones(3)] * 3, is_causal=True)


SYMBOLIC = {
    "scan": lambda x: jf.scan(lambda c, x: (jnp.sin(c) + x, c), x[0], x),
    "length": lambda x: jf.scan(lambda c, _: (c / 2, c), x[0], length=x.shape[0]),
    "vmap": jax.vmap(lambda row: jf.fold(lambda c, x: c * x, 1.0, row, start=1)),
    "gradient": jax.vmap(jax.grad(lambda row: jf.reduce(R.logsumexp, row))),
    "masked": lambda x: jf.reduce((R.mean, R.argmax, R.top_k(2)), x, axis=1, where=x > -1, epilogue=lambda r: r),
    "all axes": lambda x: jf.reduce(R.moments, x, axis=None, stop=9),
    "accumulate": lambda x: jf.accumulate(R.max, x, restart=x[:, 0] > 0),
    "affine": lambda x: jf.accumulate(R.affine, (x, x)),
    "segments": lambda x: jf.segment_reduce(R.sum, x, (x[:, 0] > 0).astype(int), x.shape[0], epilogue=jnp.tanh),
    "scatter": lambda x: jf.scatter(x, (x[:, 0] > 0).astype(int), x, "add"),
    "set": lambda x: jf.scatter(x, np.array([0, 99]), 2.0),
    "softmax": jf.nn.softmax,
    "segment_softmax": lambda x: jf.nn.segment_softmax(x, (x[:, 0] > 0).astype(int), 2),
    "attention": attend,
    "cross_entropy": lambda x: jf.nn.linear_cross_entropy(x, x, (x[:, 0] > 0).astype(int)),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("name", SYMBOLIC)
def test_an_export_may_have_symbolic_shapes(name):
    function = jax.jit(SYMBOLIC[name])
    shape = jax.ShapeDtypeStruct(jax.export.symbolic_shape("batch, length"), np.float32)
    with pytest.warns(jf.FallbackWarning, match="symbolic"):
        exported = jax.export.export(function)(shape)
    if name == "vmap":
        assert_gradients_close(exported.call, lambda x: x[:, 1:].prod(1), XS)
    assert_close(exported.call(XS), function(XS))


def test_outputs_that_no_batched_value_reaches_stay_unbatched():
    def step(state, x):
        count, decay, total = state
        count, decay, total = jax.jit(lambda: (count + 1, decay * TABLE[0], total + decay * x))()
        return (count, decay, total), (decay, total)

    def mapped(scan):
        run = lambda start, row: scan(step, (0, start, 0.0), row)
        return jax.vmap(run, (None, 0), ((None, None, 0), (None, 0)))

    for xs in (XS, XS[:0]):
        assert_close(jax.jit(mapped(scan))(2.0, xs), mapped(lax.scan)(2.0, xs))
    floats = lambda scan: lambda start, xs: mapped(scan)(start, xs)[1]
    assert_gradients_close(floats(scan), floats(lax.scan), np.float32(2), XS)

    def tangents(scan):
        push = lambda row: jax.jvp(lambda s, r: scan(step, (0, s, 0.0), r)[1], (2.0, XS[0]), (1.0, row))[1]
        return jax.vmap(push, out_axes=(None, 0))(XS)

    assert_close(tangents(scan), tangents(lax.scan))


def test_a_result_of_a_reducer_may_stay_unbatched():
    weighted = lambda values: jf.reduce(R.softmax_mean, (XS[0], values), **KERNEL)
    expected = XS @ jax.nn.softmax(XS[0]), jax.nn.logsumexp(XS[0])
    assert_close(jax.vmap(lambda values: tuple(weighted(values)), out_axes=(0, None))(XS), expected)


def message(function, *arguments, errors=checkify.all_checks):
    error, result = jax.jit(checkify.checkify(function, errors))(*arguments)
    return error.get() and re.sub(r"at mapped index \S+ ", "", error.get()), result


def checked_step(total, index):
    checkify.check(index != 7, "index {} is unlucky", index)
    return total + jnp.log(jnp.asarray(TABLE)[index] ** 2 - (index == 9) * 99.0) / (index - 11), total


@pytest.mark.parametrize("index", [3, 7, 9, 11, 99])
def test_checkify_finds_what_it_finds_in_lax_scan(index):
    indices = np.array([1, index, 2])
    found, expected = (message(lambda xs, scan=scan: scan(checked_step, 0.0, xs), indices) for scan in (scan, lax.scan))
    assert found[0] == expected[0] and (found[0] is None) == (index == 3)
    assert_close(found[1], expected[1])


def test_checkify_tells_the_checks_around_a_call_from_those_inside():
    def program(indices):
        checkify.check(indices[0] == 1, "before")
        total = scan(checked_step, 0.0, indices[1:3])[0]
        checkify.check(indices[3] == 1, "between")
        total = lax.scan(lambda total, row: scan(checked_step, total, row), total, indices[4:8].reshape(2, 2))[0]
        checkify.check(indices[8] == 1, "after")
        return total

    checked = jax.jit(checkify.checkify(program, checkify.all_checks))
    for place, values, expected in [
        (0, [2], "before"),
        (1, [99, 98], "index 99 is out of bounds"),
        (2, [7], "index 7 is unlucky"),
        (3, [2], "between"),
        (5, [98, 99], "index 98 is out of bounds"),
        (7, [11], "division by zero"),
        (8, [2], "after"),
    ]:
        indices = jnp.ones(9, int).at[place : place + len(values)].set(values)
        assert expected in checked(indices)[0].get()


def test_checkify_sees_every_function_but_no_skipped_element():
    read = lambda index: jnp.asarray(TABLE)[index]
    indices, ids = np.array([[1, 2, 3], [4, 99, 5]]), np.array([0, 5, 1])
    total = functools.partial(jf.reduce, R.sum, **KERNEL)
    for fails, function in [
        (False, lambda row: total(row, prologue=read, where=row < 50)),
        (False, lambda row: jf.segment_reduce(R.max, row, ids, 2, prologue=read, **KERNEL)),
        (True, lambda row: total(row, where=lambda index: read(index) > 0)),
        (True, lambda row: total(row, epilogue=read)),
        (True, lambda row: jf.fold(lambda c, _: c + total(row, prologue=read), 0.0, row, **KERNEL)),
    ]:
        found, _ = message(jax.vmap(function), indices, errors=checkify.index_checks)
        assert ("out-of-bounds" in found) if fails else found is None


@pytest.mark.parametrize("places", [21, 70])
def test_checkify_lets_a_scatter_in_a_step_drop_and_repeat_indices(places):
    indices = np.array([[0, -1, 0, 5], [places, places - 1, 5, 5], [-7, places + 1, 3, 2]])
    step = lambda h, row: jf.scatter(h, row, np.float32([1, 2, 4, 8]), "add", **KERNEL)
    found, result = message(lambda rows: jf.fold(step, jnp.zeros(places), rows, **KERNEL), indices)
    inside = (indices >= 0) & (indices < places)
    assert found is None
    assert_close(result, np.bincount(indices[inside], np.tile([1.0, 2, 4, 8], (3, 1))[inside], places))


@pytest.mark.cpu_only
def test_checkify_raises_no_alarm_in_derivatives():
    def loss(x):
        window = lambda start: jf.reduce(R.logsumexp, x, start=start, stop=start + 3, **KERNEL)
        return jax.vmap(window)(integers(0, 0, 9, 4)).sum() + jf.accumulate(R.affine, (x, x), **KERNEL).sum()

    for derivative in (jax.grad(loss), lambda x: jax.jvp(loss, (x,), (x,))):
        found, result = message(derivative, TABLE[:11])
        assert found is None
        assert_close(result, jax.jit(derivative)(TABLE[:11]))


@pytest.mark.cpu_only
@pytest.mark.parametrize("wrap", [lambda f: f, jax.jit, lambda f: jax.grad(lambda x: f(x).sum())])
def test_a_fallback_names_the_line_that_calls_a_library(wrap):
    def invert(matrix):
        return jnp.linalg.inv(matrix)

    line = invert.__code__.co_firstlineno + 1
    with pytest.warns(jf.FallbackWarning) as caught:
        wrap(lambda xs: jf.reduce(R.sum, xs, prologue=invert))(normal(2, (3, 17, 17)))
    assert re.search(
        rf"call at \S*test_composition.py:{line + 4}.* at \S*test_composition.py:{line}", str(caught[0].message)
    )
