"""docs/architecture.md shows what the compiler really prints."""

import dataclasses
import re
import textwrap
from pathlib import Path

import jax
import pytest
from oracles import KERNEL, assert_close, normal, wide

import jaxfold as jf
from jaxfold._cpu import toolchain
from jaxfold._cpu.target import Cpu
from jaxfold._cuda.target import Cuda
from jaxfold._pipeline import decide, passes
from jaxfold._plan.planner import STRATEGIES

PAGE = (Path(__file__).parents[2] / "docs" / "architecture.md").read_text()
AVX2 = dict(vector_bytes=32, registers=16, l1_bytes=32 << 10, l2_bytes=512 << 10)


@pytest.fixture
def names():
    found = {"print": lambda _: None}
    exec("\n".join(re.findall(r"^```python\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE)), found)
    return found


def shows(printed, excerpt):
    lines, count = printed.splitlines(), len(excerpt.splitlines())
    return any(
        textwrap.dedent("\n".join(lines[first : first + count])) + "\n" == excerpt for first in range(len(lines))
    )


@pytest.mark.parametrize(
    "platform", [pytest.param("cpu", marks=pytest.mark.cpu_only), pytest.param("cuda", marks=pytest.mark.simulated)]
)
def test_the_printed_ir_is_true(platform, names, monkeypatch):
    target = Cpu(dataclasses.replace(toolchain.host(), **AVX2)) if platform == "cpu" else Cuda()
    monkeypatch.setitem(decide.TARGETS, platform, lambda client: target)
    printed = jf.explain(names["decay"], names["x"], platform=platform).ir
    _, *pieces = re.split(r"after (\w+):", printed)
    stages = dict(zip(pieces[::2], pieces[1::2]))
    excerpts = dict(re.findall(rf"^```text {platform} ?(\w*)\n(.*?)^```", PAGE, re.DOTALL | re.MULTILINE))
    assert set(excerpts) == {"", *(name for name, text in stages.items() if not text.startswith(" the same"))}
    for name, excerpt in excerpts.items():
        assert shows(stages.get(name, printed), excerpt), printed
    named = re.findall(r"\*\*`(\w+)`\*\*", PAGE)
    assert [name for name in named if name in stages] == list(stages)


@pytest.mark.cpu_only
def test_the_sample_pass_works(names, monkeypatch):
    usual, x = passes.PASSES[Cpu], normal(0, (9, 5))
    monkeypatch.setitem(passes.PASSES, Cpu, usual._replace(of_candidates=[names["double_by_adding"]]))
    function = lambda x: jf.reduce(jf.reducers.max, x, prologue=lambda row: row * 2, **KERNEL)
    before, after = jf.explain(function, x).ir.split("after double_by_adding:")
    assert "] * 2" in before and "] * 2" not in after
    assert_close(jax.jit(function)(x), 2 * wide(x).max(0))


@pytest.mark.cpu_only
def test_every_strategy_is_listed():
    assert all(re.search(rf"(?m)^\| [^|]*`{name}`", PAGE) for name in STRATEGIES)
