"""Unedited library code fuses by default, keeps its results and gradients, and takes linear memory in both passes."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import jraph
import numpy as np
import optax
import pytest
from fusing import distances, floats, fused, largest, loops, notes
from jax import lax
from oracles import KERNEL, assert_close, integers, normal, quick_jit

import jaxfold as jf
from jaxfold._loop.fingerprint import fingerprint
from jaxfold._terms.term import Term

pytestmark = pytest.mark.cpu_only


def pulled_back(function):
    """The first argument holds the floats."""

    def loss(*arguments):
        results = function(*arguments)
        return sum(jnp.sin(leaf).mean() for leaf in jax.tree.leaves(results) if leaf.dtype.kind == "f"), results

    return jax.grad(loss, has_aux=True)


def attention(n):
    def attend(arrays, mask, lengths):
        options = dict(is_causal=True, local_window_size=(n // 3, 0), query_seq_lengths=lengths)
        return jax.nn.dot_product_attention(*arrays, mask=mask, key_value_seq_lengths=lengths - 5, **options)

    arrays = normal(0, (2, n, 4, 8), (2, n, 2, 8), (2, n, 2, 8), (1, 4, 1, n))
    return attend, arrays, normal(1, (2, 1, 1, n)) > -1, np.array([n, n // 2], np.int32)


def flax_attention(n):
    layer = nn.MultiHeadDotProductAttention(2, dropout_rate=0.25, broadcast_dropout=False, deterministic=False)
    x = normal(0, (2, n, 16))
    parameters = jax.jit(layer.init)(jax.random.key(0), x[:, :2])
    attend = lambda pair, key: layer.apply(*pair, mask=nn.make_causal_mask(x[..., 0]), rngs={"dropout": key})
    return attend, (parameters, x), jax.random.key(1)


class Transformer(nn.Module):
    words: int
    layers: int = 2

    @nn.compact
    def __call__(self, tokens):
        x, mask = nn.Embed(self.words, 16)(tokens), nn.make_causal_mask(tokens)
        for _ in range(self.layers):
            x += nn.MultiHeadDotProductAttention(2)(nn.LayerNorm()(x), mask=mask)
            x += nn.Dense(16)(nn.gelu(nn.Dense(32)(nn.LayerNorm()(x))))
        return nn.Dense(self.words)(nn.LayerNorm()(x))


def transformer(n, layers=2):
    model, tokens = Transformer(n + 3, layers), integers(0, 0, n, (1, n + 1))
    types = jax.eval_shape(model.init, jax.random.key(0), tokens)
    parameters = jax.tree.map(lambda leaf: normal(leaf.size, leaf.shape) / 4, types)

    def loss(parameters, tokens):
        logits = model.apply(parameters, tokens[:, :-1])
        return optax.softmax_cross_entropy_with_integer_labels(logits, tokens[:, 1:]).mean()

    return loss, parameters, tokens


def graph_convolution(n):
    """With n / 4 edges for each node, an array of messages is quadratic, and 32 times as large as the edge lists."""
    count = n * n // 4

    def convolve(arrays, senders, receivers):
        graph = jraph.GraphsTuple(arrays[0], None, receivers, senders, None, np.array([n]), np.array([count]))
        return jraph.GraphConvolution(lambda nodes: jnp.tanh(nodes @ arrays[1]))(graph).nodes

    return convolve, normal(0, (n, 8), (8, 64)), *integers(1, 0, n, (2, count))


def sinkhorn(n):
    def transport_cost(points):
        cost = distances(*points)
        cost /= cost.max()

        def sweep(_, potentials):
            f = -0.1 * jax.nn.logsumexp((potentials[1] - cost) / 0.1, 1)
            return f, -0.1 * jax.nn.logsumexp((f[:, None] - cost) / 0.1, 0)

        f, g = lax.fori_loop(0, 3, sweep, (jnp.zeros(n), jnp.zeros(n + 1)))
        return (jnp.exp((f[:, None] + g - cost) / 0.1) * cost).mean(1)

    return transport_cost, normal(0, (n, 2), (n + 1, 2))


def k_means(n):
    def step(arrays):
        points, centres = arrays
        squares = distances(points, centres)
        members = jax.nn.one_hot(squares.argmin(1), len(centres))
        return members.T @ points / jnp.maximum(members.sum(0), 1)[:, None], squares.min(1)

    return step, normal(0, (2 * n, 3), (n // 2, 3))


def nearest_neighbours(n):
    return lambda points: tuple(lax.top_k(-distances(*points), 5)), normal(0, (n, 3), (n + 1, 3))


PROGRAMS = [transformer, graph_convolution, k_means, nearest_neighbours]
PROGRAMS += [pytest.param(program, marks=pytest.mark.thorough) for program in (attention, flax_attention, sinkhorn)]


@pytest.mark.parametrize("program", PROGRAMS)
def test_results_and_gradients(program):
    function, *arguments = program(203)
    made = loops(jf.fuse(function), *arguments)
    assert made
    with pytest.MonkeyPatch.context() as patch:  # The default's choice of parts, but with no fallback.
        patch.setattr("jaxfold._fuse.reads.dispatch", lambda loop: loop.replace(**KERNEL).bind())
        results = jax.jit(pulled_back(jf.fuse(function)))(*arguments)
    assert_close(results, quick_jit(pulled_back(function))(*arguments))


@pytest.mark.parametrize("program", [attention, flax_attention, transformer, sinkhorn, k_means, nearest_neighbours])
def test_no_quadratic_array_is_traced(program):
    function, *arguments = program(n := 1024)
    assert largest(pulled_back(jf.fuse(function)), *arguments) <= 64 * n < n * n <= largest(function, *arguments)


def temporaries(function, *arguments):
    return jax.jit(pulled_back(function)).lower(*arguments).compile().memory_analysis().temp_size_in_bytes


@pytest.mark.parametrize(
    "program",
    [k_means, *(pytest.param(p, marks=pytest.mark.thorough) for p in (attention, flax_attention, transformer))]
    + [pytest.param(p, marks=pytest.mark.thorough) for p in (sinkhorn, nearest_neighbours)],
)
def test_memory_is_linear(program):
    (small, *few), (large, *many) = program(1024), program(4096)
    first, second = temporaries(jf.fuse(small), *few), temporaries(jf.fuse(large), *many)
    print(f"{first} and {second} bytes; unfused, {(plain := temporaries(large, *many))}")
    assert second <= 5 * first + 2**20 and 10 * second < plain


@pytest.mark.thorough
def test_no_message_is_stored():
    for function, *arguments in map(graph_convolution, (256, 1024)):
        edges, used = len(arguments[1]), temporaries(jf.fuse(function), *arguments)
        print(f"{used} bytes; unfused, {temporaries(function, *arguments)}")
        assert used < 16 * edges + 2**20 and 256 * edges <= temporaries(function, *arguments)


@pytest.mark.thorough
def test_a_training_step():
    loss, parameters, tokens = transformer(203)
    optimiser = optax.sgd(0.1, momentum=0.9)

    def trained(loss):
        def step(state, _):
            value, gradients = jax.value_and_grad(loss)(state[0], tokens)
            updates, momenta = optimiser.update(gradients, state[1])
            return (optax.apply_updates(state[0], updates), momenta), value

        return jax.jit(lambda: lax.scan(step, (parameters, optimiser.init(parameters)), length=3))()

    assert_close(trained(jf.fuse(loss)), trained(loss))


def test_equal_layers_share_their_kernels_and_are_traced_in_linear_time(monkeypatch):
    made, original = [], Term.__new__
    monkeypatch.setattr(Term, "__new__", lambda *arguments: made.append(0) or original(*arguments))
    counts = []
    for layers in (3, 9):
        function, *arguments = transformer(512, layers)
        made.clear()
        found = loops(jf.fuse(function), *arguments)
        counts.append(len(made))
        assert len(found) == layers + 1 and len({fingerprint(loop) for loop in found}) == 2
    assert counts[1] < 3.3 * counts[0]


def test_explain_names_the_users_line_and_the_librarys():
    text = notes(jf.fuse(transformer(512)[0]), *transformer(512)[1:])
    assert "test_fuse_libraries.py" in text.splitlines()[1] and "in attention.py" in text.splitlines()[1]
    assert "saves 2.1 MB, as float32[1, 2, 512, 512] is not stored (2 times)" in text


@pytest.mark.parametrize("dtype", [jnp.bfloat16, pytest.param(jnp.float32, marks=pytest.mark.thorough)])
@pytest.mark.parametrize("heads", [4, pytest.param(16, marks=pytest.mark.thorough)])
@pytest.mark.usefixtures("default_precision")
def test_fused_attention_has_the_built_ins_cuda_schedule(dtype, heads):
    pytest.importorskip("numba_cuda")
    arguments = floats((4, 2048, 16, 64), *[(4, 2048, heads, 64)] * 2, dtype=dtype)

    def schedules(attend):
        causal = lambda *arrays: attend(*arrays, is_causal=True)
        return [str(decision.made.schedule) for _, decision in jf.explain(causal, *arguments, platform="cuda").calls]

    assert schedules(fused(jax.nn.dot_product_attention)) == schedules(jf.nn.dot_product_attention)
