"""Every block in the manual runs or is checked against the code, its links lead somewhere, and released ones run."""

import inspect
import io
import operator
import os
import platform
import re
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import jaxfold as jf

pytestmark = [pytest.mark.cpu_only, pytest.mark.filterwarnings("error::jaxfold.FallbackWarning")]
ROOT = Path(__file__).parents[1]
PAGES = sorted([*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")])
RELEASED = "578b520"
each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


def blocks(page):
    """The label and the text of each."""
    return re.findall(r"^```([^\n]*)\n(.*?)^```", page.read_text(), re.DOTALL | re.MULTILINE)


def anchors(page):
    prose = re.sub(r"(?ms)^```.*?^```", "", page.read_text())
    return [re.sub(r"[^\w -]", "", title).lower().replace(" ", "-") for title in re.findall(r"(?m)^#+ (.*)", prose)]


@each_page
def test_links(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text()):
        target = page.parent / file if file else page
        assert target.exists() and (not anchor or anchor in anchors(target)), (file, anchor)


def on_any_machine(report):
    """Without the file names, and what depends on the processor."""
    return re.sub(r"\S+:\d+(?= \()|tiles of \(.*?\)|blocks of \d+|\S+ with vectors.*|\[tile.*|\n +idle:.*", "", report)


def signature(function):
    """The parameters in order, but for the keywords. api.md describes `implementation` once for all."""
    found = [(p.name, p.kind, p.default) for p in inspect.signature(function).parameters.values()]
    keywords = [each for each in found if each[1] is inspect.Parameter.KEYWORD_ONLY]
    return found[: len(found) - len(keywords)], {each for each in keywords if each[0] != "implementation"}


def check_signatures(text):
    found = re.findall(r"(?ms)^jf\.([\w.]+)\((.*?)\)$", text)
    assert found, f"nothing checks this block:\n{text}"
    for name, parameters in found:
        assert signature(eval(f"(lambda {parameters}: None)")) == signature(operator.attrgetter(name)(jf)), name


@each_page
def test_blocks(page, capsys, monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    names, printed = {}, ""
    for label, text in blocks(page):
        if label == "python":
            exec(compile(text, str(page), "exec"), names)
            printed = capsys.readouterr().out
        elif label == "text output":
            assert on_any_machine(text) == on_any_machine(printed)
        elif label == "text":
            check_signatures(text)
        else:  # pipeline/test_architecture.py compares the IR.
            assert label == "sh" or (page.name == "architecture.md" and re.match("text (cpu|cuda)", label))


# What makes each command short: the first entry that it contains.
SHORTENINGS = {
    "--costs": "small_call",
    "--sweep": "stencil/1",
    "--tune": "--tune 1 early_exit",
    "-m benchmarks": "early_exit",
    "examples/generate.py": "--steps 1",
    "pip install": "--dry-run --no-deps",
}


def commands():
    """.ci/run runs the README's, and tools/test_gpu_check.py the script that needs a GPU."""
    texts = (text for page in PAGES if page.name != "README.md" for label, text in blocks(page) if label == "sh")
    for line in (line for text in texts for line in text.replace("\\\n", "").splitlines()):
        if (command := line.partition("#")[0].strip()) != "scripts/gpu_check.sh":
            marks = [pytest.mark.skipif("AVX2" in command and platform.machine() != "x86_64", reason="needs x86")]
            marks += [pytest.mark.thorough] * ("benchmarks" not in command)  # They download, or need `test-sim`.
            yield pytest.param(command, marks=marks, id=command[-50:])


@pytest.mark.parametrize("command", list(commands()))
def test_command(command, tmp_path):
    for name in {path.name for path in ROOT.iterdir()} - {"docs", "jaxfold"}:
        (tmp_path / name).symlink_to(ROOT / name)
    (tmp_path / "docs").mkdir()
    short = next(f"{command} {more}" for part, more in SHORTENINGS.items() if part in command)
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"}
    done = subprocess.run(short, shell=True, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert done.returncode == 0 and done.stdout, done.stderr


@pytest.fixture
def released(tmp_path):
    archive = subprocess.run(
        ["git", "archive", RELEASED, "README.md", "docs", "examples"], cwd=ROOT, capture_output=True
    )
    if archive.returncode:
        pytest.skip("needs the git history")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as files:
        files.extractall(tmp_path, filter="data")
    return tmp_path


def test_the_released_manual_still_runs(released):
    pages = [[text for label, text in blocks(page) if label == "python"] for page in released.rglob("*.md")]
    assert any(pages)
    for texts in pages:
        exec("\n".join(texts), {})


@pytest.mark.thorough
def test_the_released_examples_still_run(released):
    examples = list(released.glob("examples/*.py"))
    assert examples
    for example in examples:
        assert subprocess.check_output([sys.executable, example], cwd=released)
