"""scripts/gpu_check.sh, with stand-ins for Python and NVIDIA's tools."""

import os
import re
import subprocess
from pathlib import Path

import pytest

pytestmark = pytest.mark.cpu_only
SCRIPT = Path(__file__).parents[2] / "scripts" / "gpu_check.sh"
SETUP = ["driver", "device", "environment", "install-tools", "install-compilers", "install-example", "build"]
CHECKS = ["self-check", "programs", "tests", "memcheck", "racecheck", "synccheck", "generate", "benchmarks"]
TOOL = """#!/usr/bin/env bash
case "$*" in
  "-m venv "*) mkdir -p "$3/bin" && cp "$0" "$3/bin/python" ;;
  *"getsitepackages()[0]"*) dirname "$0" ;;
  *"$FAILING"*) echo "a planted failure" >&2 && exit "$STATUS" ;;
  *) echo "ran $*" ;;
esac
"""


def check(folder, failing="nothing", status=1, **variables):
    """The exit status, the report, and the outcomes in its summary."""
    for name in "python3", "nvidia-smi", "compute-sanitizer":
        (folder / name).write_text(TOOL)
        (folder / name).chmod(0o755)
    variables |= dict(PATH=f"{folder}:{os.environ['PATH']}", OUT=f"{folder}/out", FAILING=failing, STATUS=str(status))
    done = subprocess.run([SCRIPT], env=variables, capture_output=True, timeout=60)
    (report,) = [path.read_text() for path in (folder / "out").iterdir()]
    return done.returncode, report, dict(re.findall(r"(\S+): (.*) after", report.split("== summary")[1]))


def test_every_check_runs_in_order(tmp_path):
    status, report, outcomes = check(tmp_path)
    assert status == 0 and list(outcomes.items()) == [(name, "passed") for name in SETUP + CHECKS]
    assert "ran examples/generate.py --check" in report


@pytest.mark.parametrize(("planted", "outcome"), [(3, "FAILED with status 3"), (124, "OUT OF TIME")])
def test_a_failure_is_reported_and_stops_no_later_check(tmp_path, planted, outcome):
    status, report, outcomes = check(tmp_path, "test_cuda_programs", planted, STEPS="programs benchmarks")
    assert status == 1 and "a planted failure" in report
    assert outcomes == dict.fromkeys(SETUP, "passed") | {"programs": outcome, "benchmarks": "passed"}


def test_without_a_gpu_nothing_is_built(tmp_path):
    status, _, outcomes = check(tmp_path, "jax.devices")
    assert status == 1 and outcomes == {"driver": "passed", "device": "FAILED with status 1"}
