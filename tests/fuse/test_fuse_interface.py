"""`jf.fuse` as a function: its arguments, what it leaves alone, its cost rule, and what `explain` says of it."""

import functools
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fusing import assert_fuses, distances, floats, fused, largest, loops, notes, outside_kernels
from jax import lax
from jax.extend.random import threefry2x32_p
from jax.nn import logsumexp, softmax
from jax.sharding import AxisType
from jax.sharding import PartitionSpec as P
from oracles import KERNEL, assert_close, assert_gradients_close, integers, normal

import jaxfold as jf

pytestmark = pytest.mark.cpu_only
X, Y = normal(0, (40, 3), (52, 3))


def density(x, y, width=1.0):
    """A sum of Gaussians."""
    return jnp.exp(-distances(x, y) / width).sum(1)


def test_what_is_not_an_array_passes_through():
    @jf.fuse(**KERNEL)
    def function(pair, names, *, width):
        return {"value": density(*pair, width) if "value" in names else None, "names": names, "count": len(names)}

    result = function((X, Y), ["value"], width=2)
    assert (result["names"], result["count"]) == (["value"], 1)
    assert_close(result["value"], density(X, Y, 2))
    assert inspect.signature(jf.fuse(density)) == inspect.signature(density)
    assert jf.fuse(density).__doc__ == density.__doc__


def test_misuse():
    with pytest.raises(TypeError, match="fn must be a function, got NoneType"):
        jf.fuse(None)
    with pytest.raises(ValueError, match="implementation must be"):
        jf.fuse(density, implementation="fast")
    with pytest.raises(jf.UnsupportedError, match=r"nothing to fuse: it has no scan"):
        fused(lambda x, y: jnp.sin(x) + y.sum())(X, Y)
    with pytest.raises(jf.UnsupportedError, match=r"float32\[40, 52\] .* stays, because `sort` at .* needs it whole"):
        fused(lambda x, y: jnp.sort(x @ y.T))(X, Y)


def test_implementation_goes_to_the_calls():
    arguments = floats((400, 3), (500, 3))
    for implementation in (None, "kernel", "xla"):
        (loop,) = loops(jf.fuse(density, implementation=implementation), *arguments)
        assert loop.implementation == implementation


def perceptron(x, w):
    hidden = jax.nn.gelu(jax.checkpoint(jnp.dot)(x, w))
    return lax.cond(hidden.sum() > 0, jnp.sin, jnp.cos, softmax(hidden @ w.T)), 2.0


@pytest.mark.parametrize("function, shapes", [(perceptron, [(4096, 512), (512, 2048)]), (density, [(40, 3), (52, 3)])])
@pytest.mark.parametrize("transform", [lambda f: f, lambda f: jax.grad(lambda *a: jax.tree.leaves(f(*a))[0].sum())])
def test_with_nothing_to_fuse_the_program_is_the_same(function, shapes, transform):
    plain, ours = (jax.jit(transform(f)).lower(*floats(*shapes)).as_text() for f in (function, jf.fuse(function)))
    assert ours == plain


def solver(x, y):
    kernel = jnp.exp(-distances(x, y))
    return lax.fori_loop(0, 30, lambda _, u: 1 / (kernel @ (1 / (u @ kernel))), jnp.ones(len(x)))


def contrastive(x, y):
    logits = x @ y.T
    return logsumexp(logits, 0).sum() + logsumexp(logits, 1).sum()


@pytest.mark.parametrize("function, width", [(solver, 8), (contrastive, 768)])
def test_slower_kernels_are_made_only_to_save_a_huge_array(function, width):
    text = notes(jf.fuse(function), *floats((2048, width), (2048, width)))
    assert re.search(r"no parts fused\n.* stays, because .* times as long, and 16.8 MB is not huge", text)
    assert largest(jf.fuse(function), *floats((8192, width), (8192, width))) <= 8192 * width
    assert len(loops(fused(function), *floats((2048, width), (2048, width)))) == 2


def test_small_arrays_stay_by_default():
    assert "too small" in notes(jf.fuse(density), *floats((181, 3), (181, 3)))
    assert len(loops(jf.fuse(density), *floats((182, 3), (181, 3)))) == 1


def test_a_scan_becomes_a_kernel_by_default_if_its_points_are_small():
    def decaying(xs):
        return lax.scan(lambda h, x: (h / 2 + x,) * 2, xs[0], xs)[1]

    def diffusing(xs):
        return lax.scan(lambda h, x: (jnp.roll(h, 1) / 2 + x,) * 2, xs[0], xs)[1]

    assert [len(loops(jf.fuse(f), *floats((100, 4096)))) for f in (decaying, diffusing)] == [1, 0]


def test_a_scan_does_the_work_before_and_after_each_step():
    def selective(steps, rates, outputs):
        states = lax.scan(lambda h, decay: (h * decay + 1,) * 2, rates, jnp.exp(-((steps[..., None] * rates) ** 2)))[1]
        return jnp.einsum("tdn,tn->td", states, outputs)

    arguments = normal(0, (41, 6), (6, 5), (41, 5))
    assert largest(fused(selective), *arguments) == 41 * 6
    assert_fuses(selective, *arguments)


def test_a_running_sum_that_is_only_summed_up_is_never_stored():
    def payoffs(spreads, key):
        paths = jnp.exp(jnp.cumsum(spreads[:, None] * jax.random.normal(key, (19, 41)), 1))
        return paths.mean(1), paths.max(1), paths[:, -1]

    function, spreads = lambda spreads: payoffs(spreads, jax.random.key(0)), normal(0, (19,)) / 9
    assert largest(fused(function), spreads) == 19
    assert_fuses(function, spreads)


def test_long_chains_fuse_and_ones_that_multiply_are_refused():
    def chained(step, count):
        return lambda x, y: functools.reduce(lambda s, _: step(s), range(count), x @ y.T).sum(1)

    assert len(loops(fused(chained(jnp.sin, 400)), X, Y)) == 1
    with pytest.raises(jf.UnsupportedError, match="too many operations"):
        fused(chained(lambda s: jnp.roll(s, 1, 0) + jnp.roll(s, 1, 1), 40))(X, Y)


def test_no_tracer_leaks():
    with jax.checking_leaks():
        made = loops(jax.grad(lambda x: fused(lambda x: softmax(jax.nn.relu(x @ Y.T)) @ Y)(x).sum()), X)
    assert made


def test_what_has_no_kernel_stays():
    function = lambda x: lax.scan(lambda h, row: (jnp.fft.fft(h).real + row, None), x[0], x)[0]
    assert re.search("`scan` stays, because the operation `fft`", notes(jf.fuse(function), *floats((9000, 4))))


def test_a_rule_that_mixes_elements_keeps_its_array():
    centred = jax.custom_jvp(jnp.tanh)
    centred.defjvp(lambda primals, tangents: (jnp.tanh(*primals), tangents[0] - tangents[0].mean()))
    function = lambda x, y: centred(x @ y.T).mean(1)
    x, y = normal(0, (200, 3), (300, 3))
    assert "does not treat each element by itself" in notes(jf.fuse(function), x, y)
    assert_gradients_close(jf.fuse(function), function, x, y)


@pytest.fixture
def softmax_has_a_rule():
    """It always has in later versions of JAX."""
    before = jax.config.values.get(name := "jax_softmax_custom_jvp", True)
    if not before:
        jax.config.update(name, True)
    yield
    if not before:
        jax.config.update(name, False)


def test_only_jaxs_own_rule_for_a_softmax_is_looked_through(softmax_has_a_rule):
    blunt = jax.custom_jvp(lambda x: softmax(x))
    blunt.defjvp(lambda primals, tangents: (blunt(*primals), *tangents))
    function = lambda x, y: (softmax(x @ y.T) @ y, softmax(x), blunt(x @ y.T) @ y)
    names = [eqn.primitive.name for eqn in jax.make_jaxpr(fused(function))(X, Y).eqns]
    assert (names.count("jaxfold_fold"), names.count("custom_jvp_call")) == (1, 2)


def test_effects_keep_their_order_and_refs_work():
    def function(x, y, total):
        total[...] += 1
        first = density(x, y * total[0])
        total[...] *= first.sum()
        jax.debug.callback(seen.append, first[0], ordered=True)
        return density(x, y) * total[0]

    seen, totals = [], [jax.new_ref(jnp.ones(1)) for _ in range(2)]
    assert_close(jax.jit(fused(function))(X, Y, totals[0]), function(X, Y, totals[1]))
    jax.effects_barrier()
    assert_close((totals[0][...], seen[0]), (totals[1][...], seen[1]))


def test_a_while_loop_and_a_checkpoint_are_looked_through():
    def function(x, y):
        cost = jax.checkpoint(distances)(x, y)
        advance = lambda state: (state[0] + 1, logsumexp(state[1][:, None] - cost, 0)[:40])
        return lax.while_loop(lambda state: state[0] < 3, advance, (0, x[:, 0]))

    assert largest(fused(function), X, Y) < 40 * 52
    assert_close(jax.jit(fused(function))(X, Y), function(X, Y))


def test_fusing_twice_changes_nothing():
    function = lambda x, y: jf.reduce(jf.reducers.max, fused(density)(x, y), **KERNEL) * density(y, x)
    assert len(loops(fused(function), X, Y)) == 3


def test_symbolic_shapes_stay():
    shapes = jax.export.symbolic_shape("n, 3"), (52, 3)
    exported = jax.export.export(jax.jit(jf.fuse(density)))(*floats(*shapes))
    assert_close(exported.call(X, Y), density(X, Y))


def test_named_scopes_are_kept():
    function = jax.named_scope("outer")(lambda x, y: jax.jit(jax.named_scope("inner")(jnp.sin))(density(x, y)))
    assert str(outside_kernels(fused(function), X, Y)[-1].source_info.name_stack) == "outer/inner"


def attend(q, k):
    scores = jax.nn.relu(jnp.einsum("btd,bsd->bts", q, k))
    return softmax(jnp.where(jnp.tri(40, 52, dtype=bool), scores, -1e9)) @ k


@pytest.mark.parametrize("how", ["explicit", "shard_map"])
def test_a_sharded_batch_stays_sharded(how):
    mesh = jax.make_mesh((2,), ("batch",), (AxisType.Explicit,), devices=jax.devices()[:2])
    function = attend if how == "explicit" else jax.shard_map(attend, in_specs=P("batch"), out_specs=P("batch"))
    with jax.set_mesh(mesh):
        q, k = (jax.device_put(array, P("batch")) for array in normal(0, (2, 40, 3), (2, 52, 3)))
        compiled = jax.jit(fused(function)).lower(q, k).compile()
        assert "all-gather" not in compiled.as_text() and "f32[1,40,52]" not in compiled.as_text()
        result, wanted = compiled(q, k), jax.jit(function)(q, k)
    assert result.sharding.is_equivalent_to(wanted.sharding, 3)
    assert_close(result, wanted)


def test_a_kernel_that_would_gather_is_not_made():
    for kind, spec, reason in [
        (AxisType.Auto, P("i"), "Auto mesh"),
        (AxisType.Explicit, P(), "sharded along its sums"),
    ]:
        with jax.set_mesh(jax.make_mesh((2,), ("i",), (kind,), devices=jax.devices()[:2])):
            x, y = jax.device_put(normal(0, (400, 3)), spec), jax.device_put(normal(1, (500, 3)), P("i"))
            assert reason in notes(jf.fuse(density), x, y)


def test_explain():
    def function(x, y, ids):
        weights = softmax(x @ y.T)
        nearest = distances(x, y).argmin(1)
        return weights, nearest, jax.ops.segment_sum(x[ids, 0] * 2, ids, 9)

    line = function.__code__.co_firstlineno
    arguments = *floats((400, 8), (500, 8)), integers(0, 0, 9, 40_000)
    compiled = jax.jit(jf.fuse(function))
    for _ in range(2):  # The second time, `jit` has a trace of its own.
        lines = str(jf.explain(compiled, *arguments)).splitlines()
        assert lines[0].endswith("function: 1 part fused")
        assert re.search(rf":{line + 1}:.* float32\[400, 500\] \(800 kB\) stays, because it is returned", lines[1])
        assert re.search(rf":{line + 2}:.* `argmin` into a fold, which saves 800 kB, as float32\[400, 500\]", lines[2])
        assert re.search(rf":{line + 3}:.* stays, because computing it in kernels would take", lines[3])
        assert lines[4] == "1 jaxfold call on cpu"


@pytest.mark.parametrize("dtype", [np.int8, jnp.bfloat16, bool])
def test_weak_types_and_dtypes_are_kept(dtype):
    def function(a, b):
        return (a[:, None] * b).max(1), (a[:, None] * b).sum(1, dtype), jnp.where(a[:, None] > b, 1.0, 0.0).max(1)

    arguments = floats((9,), (11,), dtype=dtype)
    assert jax.eval_shape(fused(function), *arguments) == jax.eval_shape(function, *arguments)


def test_a_draw_of_more_elements_than_a_word_counts():
    key, (rows, columns) = jax.random.key(3), (70_001, 2**16 + 1)
    corner = jax.jit(fused(lambda key: jax.random.bits(key, (rows, columns))[-2:, -5:]))(key)
    numbers = np.arange(rows - 2, rows)[:, None] * columns + np.arange(columns - 5, columns)
    words = threefry2x32_p.bind(*jax.random.key_data(key), *(n.astype(np.uint32) for n in divmod(numbers, 2**32)))
    assert_close(corner, words[0] ^ words[1])
