"""Each example against plain JAX, at a small size."""

import runpy
import types
from pathlib import Path

import jax
import numpy as np
import pytest
from oracles import assert_close, assert_gradients_close, normal, primitives, quick_jit

# The examples leave `implementation` out, as users do, so a fallback has to fail here.
pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::jaxfold.FallbackWarning")]
EXAMPLES = Path(__file__).parents[1] / "examples"


def example(name):
    return types.SimpleNamespace(**runpy.run_path(str(EXAMPLES / f"{name}.py")))


def test_online_softmax():
    softmax, x = jax.vmap(example("online_softmax").softmax), 10 * normal(0, (9, 131))
    assert primitives(softmax, x) == ["jaxfold_fold"]
    assert_close(softmax(x), jax.nn.softmax(x), 1e-6)


def test_flash_attention(capsys):
    assert example("flash_attention").main(tokens=77) < 1e-5
    assert "times the speed" in capsys.readouterr().out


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


def test_paged_decode(monkeypatch):
    """Downloads the model, 350 MB, on the first run."""
    monkeypatch.syspath_prepend(EXAMPLES)
    paged = example("paged_decode")
    model, steps = paged.generate.load("distilbert/distilgpt2"), 6
    texts, counts = paged.serve(model, paged.PROMPTS, steps)
    assert texts == paged.unpaged(model, paged.PROMPTS, steps)
    assert any(1 in row and max(row) >= 8 for row in counts)  # One call both decodes and prefills.
