"""Each example against plain JAX or the usual library, at a small size."""

import functools
import itertools
import runpy
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import assert_close, assert_gradients_close, normal, primitives, quick_jit

import jaxfold as jf

# The examples leave `implementation` out, as users do, so a fallback has to fail here.
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::jaxfold.FallbackWarning")]
EXAMPLES = Path(__file__).parents[1] / "examples"


@pytest.fixture(autouse=True)
def siblings(monkeypatch):
    monkeypatch.syspath_prepend(EXAMPLES)


def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_online_softmax():
    softmax, x = jax.vmap(example("online_softmax").softmax), 10 * normal(0, (9, 131))
    assert primitives(softmax, x) == ["jaxfold_fold"]
    assert_close(softmax(x), jax.nn.softmax(x), 1e-6)


def test_flash_attention(capsys):
    flash, qkv = example("flash_attention"), jax.random.normal(jax.random.key(0), (3, 77, 8, 64))
    assert abs(jax.jit(flash.attention)(*qkv) - jax.jit(flash.plain_attention)(*qkv)).max() < 1e-5
    assert flash.main(tokens=77) < 1e-5  # Relative to the largest result.
    assert "times the speed" in capsys.readouterr().out


def test_comparing_tells_an_error(capsys):
    assert example("comparing").compare("sums", lambda x: (x, x + 1), "JAX", lambda x: (x, x), np.arange(5.0)) == 0.25
    assert "largest difference from JAX: 2.5e-01" in capsys.readouterr().out


def test_flash_attention_1():
    flash, qkv = example("flash_attention_1"), normal(1, (32, 8), (48, 8), (48, 5))
    assert [name for name in primitives(flash.attention, *qkv) if name.startswith("jaxfold")] == ["jaxfold_fold"]
    assert_close(flash.attention(*qkv), quick_jit(flash.plain_attention)(*qkv))


@pytest.mark.thorough
def test_generate():
    gpt = example("generate")
    model, prompts = gpt.load("distilbert/distilgpt2"), ["One, two, three, four,", "The capital of France is a big"]
    texts = gpt.generate(model, prompts, 5)
    assert texts == gpt.generate(model, prompts, 5, gpt.PLAIN)
    assert model.tokenizer.decode(texts[0]).startswith("One, two, three, four, five, six, seven")


def test_train_transformer():
    task = example("train_transformer")
    ours, theirs = (task.train(attention, 40, length=21) for attention in (task.attention, task.plain_attention))
    assert_close(ours, theirs, 1e-3)
    assert ours[-1] < ours[0] / 4


def test_graph_attention():
    gat = example("graph_attention")
    *features, senders, receivers = gat.random_graph(nodes=30, edges=70, padding=11)
    assert_gradients_close(
        lambda *features: gat.layer(*features, senders, receivers),
        lambda *features: gat.plain_layer(*features, senders, receivers),
        *features,
    )


def test_selective_scan():
    mamba = example("selective_scan")
    assert_gradients_close(mamba.selective_scan, mamba.plain_selective_scan, *mamba.random_inputs(37, 9))


def test_point_clouds(tmp_path):
    clouds = example("point_clouds")
    sources, targets = clouds.random_clouds(61)
    moved, nearest = jax.jit(clouds.transport)(sources, targets), clouds.neighbours(sources, targets, 3)
    assert_close(
        moved, quick_jit(lambda *points: clouds.transport(*points, clouds.plain_soft_minimum))(sources, targets), 1e-3
    )
    assert_close(nearest, quick_jit(lambda *points: clouds.plain_neighbours(*points, 3))(sources, targets))
    assert abs(np.linalg.norm(moved, axis=1).mean() - 1) < 0.1  # The blob lands on the ring.
    clouds.plot(tmp_path / "plot.png", sources, targets, {"moved": moved[:, None], "nearest": targets[nearest]})
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_paged_decode():
    """Downloads the model, 350 MB, on the first run."""
    paged = example("paged_decode")
    model, steps = paged.generate.load("distilbert/distilgpt2"), 6
    texts, counts = paged.serve(model, paged.PROMPTS, steps)
    assert texts == paged.unpaged(model, paged.PROMPTS, steps)
    assert any(1 in row and max(row) >= 8 for row in counts)  # One call both decodes and prefills.


def only_kernels(function, *arguments):
    report = str(jf.explain(function, *arguments))
    return ": kernel" in report and "XLA" not in report


def test_ctc():
    ctc = example("ctc")
    assert max(ctc.main(size=5, frames=37, labels=7)) < 1e-5
    logits, frames, labels, lengths = ctc.random_batch(5, 37, 7, classes=3)  # Many labels repeat.
    assert only_kernels(jax.grad(ctc.loss), logits, frames, labels, lengths)
    assert_close(*(quick_jit(loss)(logits, frames, labels, lengths) for loss in (ctc.loss, ctc.optax_loss)))


def test_crf():
    crf = example("crf")
    assert max(crf.main(sentences=7, words=19, tags=5)) < 1e-5
    transitions, emissions, tags = jax.device_get(crf.random_batch(1, 5, 3))
    score = lambda path: emissions[0, range(5), path].sum(dtype=float) + transitions[path[:-1], path[1:]].sum()
    paths = np.array(list(itertools.product(range(3), repeat=5)))
    loss, decode = functools.partial(crf.loss, jf.scan), functools.partial(crf.decode, jf.scan)
    assert only_kernels(jax.grad(loss), transitions, emissions, tags) and only_kernels(decode, transitions, emissions)
    assert_close(
        quick_jit(loss)(transitions, emissions, tags), np.logaddexp.reduce(list(map(score, paths))) - score(tags[0])
    )
    assert quick_jit(decode)(transitions, emissions)[0].tolist() == max(paths, key=score).tolist()


def test_golf(tmp_path):
    golf = example("golf")
    assert golf.main(side=5, output=tmp_path / "plot.png") < 1e-4
    assert only_kernels(golf.shots(golf.fly), *np.ones((2, 5, 5), np.float32))
    assert (tmp_path / "plot.png").read_bytes().startswith(b"\x89PNG")


def test_fuse_flax(capsys):
    assert example("fuse_flax").main(tokens=301, vocabulary=1001) < 1e-5
    assert "as float32[2, 4, 301, 301] is not stored" in capsys.readouterr().out
