"""`jf.explain` and `python -m jaxfold`."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxfold as jf
from jaxfold import __main__

pytestmark = pytest.mark.cpu_only
X = jax.ShapeDtypeStruct((300, 40), jnp.float32)


def test_explain_reports_each_call_that_runs():
    def function(x):
        jf.reduce(jf.reducers.min, x)
        total = jax.jit(lambda x: jf.reduce(jf.reducers.sum, x, axis=1))(x)
        ordered = jf.fold(lambda state, row: jnp.sort(state + row), x[0], x)
        return total, ordered, jf.reduce(jf.reducers.max, x, implementation="xla")

    report = jf.explain(function, X)
    first, kernel, tiles, resources, schedule, sort, asked = (s for s in str(report).splitlines() if "idle" not in s)
    assert first == "3 jaxfold calls on cpu"
    assert "test_tools.py" in kernel and kernel.endswith("kernel, 1 custom call")
    assert "parallel axes (300,) in tiles of" in tiles and "scratch bytes" in resources
    assert schedule.startswith("  schedule: kernel [tile=(")
    assert "plain XLA, because the operation `sort`" in sort
    assert 'plain XLA, because implementation="xla"' in asked
    assert len(report.code.splitlines()) > 20


def test_explain_on_a_platform_without_kernels():
    assert "only for CPU and CUDA" in str(jf.explain(lambda x: jf.reduce(jf.reducers.sum, x), X, platform="tpu"))


def test_explain_names_a_bad_argument():
    with pytest.raises(ValueError, match=r"platform must be .* got 'gpu'"):
        jf.explain(jnp.sin, X, platform="gpu")
    with pytest.raises(TypeError, match="fn must be a function"):
        jf.explain(X)


def test_the_self_check_passes(capsys):
    assert __main__.main() == 0
    assert "softmax: ok" in capsys.readouterr().out


@pytest.mark.parametrize("error", [1, np.nan])
def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys, error):
    wrong = lambda x, implementation: x + (error if implementation == "kernel" else 0)
    monkeypatch.setattr(__main__, "_checks", lambda: [("planted", wrong, (np.ones(3),), 1e-5)])
    assert __main__.main() == 1
    assert "planted: FAILED" in capsys.readouterr().out
