"""Tunings: their file, where they apply, and that no file can make a kernel wrong."""

import json
import pickle
import random
import threading
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from oracles import KERNEL, assert_close, normal, wide
from tunings import code_of, default_schedule, edited, tuning_for

import jaxfold as jf
from jaxfold._config.schedule import PLAIN_XLA, Schedule, Strategy
from jaxfold._config.tuning import entries_of

X = normal(0, (96, 21))
SPLIT = Schedule(Strategy("split", 12))
VERSION_1 = Path(__file__).with_name("tuning_version_1.json")  # As released. It must never change.


def total(x, implementation="kernel"):
    return jf.reduce(jf.reducers.sum, x, implementation=implementation)


def decaying(x):
    return jf.fold(lambda h, row: 0.5 * h + row, jnp.zeros(21), x, **KERNEL)


def code(function=total):
    return code_of(jax.jit(function).lower(X))


@pytest.fixture
def split():
    return tuning_for(SPLIT, total, X)


@pytest.mark.cpu_only
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_file_of_version_1_opens_whole(encoding):
    tuning = jf.Tuning.loads(VERSION_1.read_text().replace("\n", "\r\n").encode(encoding))
    assert json.loads(tuning.dumps())["entries"] == json.loads(VERSION_1.read_text())["entries"]
    assert (
        tuning == pickle.loads(pickle.dumps(tuning)) and str(tuning).count("ms, winner") == len(entries_of(tuning)) > 2
    )
    with tuning:
        assert_close(total(X), wide(X).sum(0))


def test_a_tuning_applies_inside_its_block_and_nowhere_else(split):
    usual, elsewhere = code(), []
    with split:
        tuned = code()
        assert "schedule: split(12)" in str(jf.explain(total, X)) and "  tuned" in str(jf.explain(total, X))
        assert_close(total(X), wide(X).sum(0))
        thread = threading.Thread(target=lambda: elsewhere.append(code()))
        thread.start()
        thread.join()
    assert tuned != usual == code() == elsewhere[0]


def test_a_call_is_tuned_if_it_is_traced_or_compiled_inside(split):
    outside = jax.jit(total).trace(X)
    with split:
        inside, tuned = jax.jit(total).trace(X), code()
        assert code_of(outside.lower()) == tuned
    assert code_of(inside.lower()) == tuned != code()


def test_the_later_tuning_wins(split):
    other, unrelated = tuning_for(Schedule(Strategy("split", 24)), total, X), tuning_for(None, decaying, X)
    assert split | other == other and len(entries_of(split | unrelated)) == 2
    with other, split, unrelated:
        assert "split(12)" in str(jf.explain(total, X)) and "the default won" in str(jf.explain(decaying, X))
    with pytest.raises(TypeError):
        split | {}


def test_the_variable_applies_a_file_to_the_process(split, tmp_path, monkeypatch):
    (tmp_path / "good.json").write_text(split.dumps())
    (tmp_path / "cut.json").write_text(split.dumps()[:-9])
    monkeypatch.setenv("JAXFOLD_TUNING", str(tmp_path / "good.json"))
    assert "split(12)" in str(jf.explain(total, X))
    for name, cause in ("cut.json", "damaged"), ("missing.json", "No such file"):
        monkeypatch.setenv("JAXFOLD_TUNING", str(tmp_path / name))
        with pytest.raises(ValueError, match=f"JAXFOLD_TUNING.*{name}.*{cause}"):
            jax.jit(lambda x: total(x))(X)


def test_explain_says_why_an_entry_is_skipped(split):
    with split:
        assert "skipped, as it was made for float32[96, 21]" in str(jf.explain(total, X[1:]))
        assert "made for other functions" in str(jf.explain(lambda x: jf.reduce(jf.reducers.max, x, **KERNEL), X))
    with edited(split, lambda entry: entry.update(device="an abacus")):
        assert "skipped, as it was made on an abacus" in str(jf.explain(total, X))


def test_plain_xla_is_a_schedule_only_where_no_implementation_was_asked_for():
    either = lambda x: total(x, None)
    with tuning_for(PLAIN_XLA, either, X) | tuning_for(PLAIN_XLA, total, X):
        assert code() and "the call must be a kernel" in str(jf.explain(total, X))
        assert not code(either)
        assert_close(either(X), wide(X).sum(0))


@pytest.mark.parametrize("strategy", ["split", "atomics", "shared_tables", "guard", "zeros", "finals_apart", "exec"])
def test_a_strategy_that_would_be_wrong_for_the_call_is_skipped(strategy):
    ids = np.arange(96) % 7
    scatter = lambda x: jf.scatter(x, ids, x, lambda old, new: 0.5 * old + new, **KERNEL)
    for function in decaying, scatter:
        usual = code(function)
        with tuning_for(Schedule(Strategy(strategy, 12)), function, X):
            assert code(function) == usual
            assert f"the strategy {strategy}(12) is not among" in str(jf.explain(function, X))


HOSTILE = [
    *({"tile": tile} for tile in ([], [0], [-1], [22], [2**70], [1, 1])),
    *({"block": block} for block in (0, -5, 10**9)),
    *({"lane": lane} for lane in (-1, 1, 2**64)),
    *({"threads": threads} for threads in (0, 33, 4096)),
    {"inner_blocks": [4]},
    {"staging": "__import__('os')"},
    {"registers": 10**6},
    {"stages": 3},
]


@pytest.mark.parametrize("change", HOSTILE, ids=str)
def test_a_config_outside_the_space_is_skipped(change):
    usual, tuning = code(), tuning_for(default_schedule(total, X), total, X)
    with edited(tuning, lambda entry: entry["schedule"]["parts"][0].update(change)):
        assert code() == usual
    if change in HOSTILE[::4]:
        with edited(tuning, lambda entry: entry["schedule"]["parts"][0].update(change)):
            assert "no longer fits the compiler" in str(jf.explain(total, X))


def test_parts_of_another_shape_are_skipped():
    usual, kernel = code(), default_schedule(total, X)
    for parts in kernel.parts * 2, (kernel,):
        with tuning_for(Schedule(kernel.strategy, parts), total, X):
            assert code() == usual and "makes other parts" in str(jf.explain(total, X))


@pytest.mark.cpu_only
@pytest.mark.parametrize(
    "text", ["", "{", "[]", "{}", "null", "[" * 10**5, b"\xff\xfe\xfd", '{"format": "other"}'], ids=range(8)
)
def test_text_that_is_no_tuning_is_a_value_error(text):
    with pytest.raises(ValueError, match="the tuning is damaged"):
        jf.Tuning.loads(text)


@pytest.mark.cpu_only
def test_a_later_version_and_a_path_are_refused_with_the_remedy():
    with pytest.raises(ValueError, match=r"version 99.*upgrade"):
        jf.Tuning.loads('{"format": "jaxfold-tuning", "version": 99}')
    with pytest.raises(TypeError, match="read the file first"):
        jf.Tuning.loads(VERSION_1)


@pytest.mark.cpu_only
def test_any_damage_gives_a_value_error_or_a_tuning_that_can_be_printed_and_saved():
    rng, refused = random.Random(0), 0
    junk = [None, True, -1, 0, 1.5, float("nan"), 10**400, "", "\x1b[2J", "\ud800", [], [[]], {}, {"strategy": 1}]

    def containers(node):
        if isinstance(node, dict | list) and node:
            yield node
            yield from (
                inner for child in (node.values() if isinstance(node, dict) else node) for inner in containers(child)
            )

    for _ in range(1000):
        document = json.loads(VERSION_1.read_text())
        node = rng.choice(list(containers(document)))
        node[key := rng.choice(list(node) if isinstance(node, dict) else range(len(node)))] = rng.choice(junk)
        if rng.random() < 0.1:
            del node[key]
        try:
            tuning = jf.Tuning.loads(json.dumps(document))
        except ValueError:
            refused += 1
        else:
            assert jf.Tuning.loads(tuning.dumps()) == tuning and str(tuning).replace("\n", "").isprintable()
    assert refused > 700
