"""The sweep of benchmarks/."""

import pytest
from benchmark_rows import sweep

pytestmark = pytest.mark.cpu_only


def test_a_case_follows_from_its_seed_its_family_and_its_number():
    labels = lambda names, seed: [label for label, _ in sweep.cases(names, seed, 3)]
    both = labels(["rnn", "top_dots"], 1)
    assert len(set(both)) == 6 and labels(["top_dots/2"], 1) == both[-1:] != labels(["top_dots/2"], 2)


def test_it_reports_each_case_and_the_seed(capsys):
    sweep.run(["rnn/0"], 1, 1)
    _, case, summary = capsys.readouterr().out.splitlines()
    assert case.startswith("rnn/0 float32 2 x 43 ") and "x jax" in case and summary.startswith("seed 1: ")
