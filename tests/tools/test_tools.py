"""`jf.explain` and `python -m jaxfold`."""

import itertools
import re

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
        ordered = jf.fold(lambda state, row: jnp.sort(state + row), x[:, 0], x.T)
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


@pytest.mark.parametrize("mode", ["reverse", "forward"])
def test_explain_tells_derivatives_from_forward_calls_at_the_users_line(mode):
    def smooth_maximum(x):
        return jf.reduce(jf.reducers.logsumexp, x).sum()

    both = jax.value_and_grad(smooth_maximum) if mode == "reverse" else lambda x: jax.jvp(smooth_maximum, (x,), (x,))
    titles = [title for title, _ in jf.explain(both, X).calls]
    assert "(forward)" in titles[0] and titles[1:] and all("(derivative)" in title for title in titles[1:])
    assert all(f"test_tools.py:{smooth_maximum.__code__.co_firstlineno + 1}:" in title for title in titles)


def test_explain_says_when_and_why_most_of_the_device_is_idle(monkeypatch):
    monkeypatch.setattr("jaxfold._cpu.configs.threads", lambda: 4)
    x, ids = jax.ShapeDtypeStruct((10**6,), jnp.float32), jax.ShapeDtypeStruct((10**6,), jnp.int32)
    serial = str(jf.explain(lambda x: jf.fold(lambda h, x: jnp.tanh(h + x), 0.0, x), x))
    assert "idle: it has work for only 1 of 4 threads" in serial and "its steps must run in order" in serial
    ordered = jax.grad(lambda x, ids: jf.scatter(x[:99], ids, x, lambda old, new: jnp.tanh(old + new)).sum())
    assert "may hit any place" in str(jf.explain(ordered, x, ids))
    assert "idle:" not in str(jf.explain(lambda x: jf.reduce(jf.reducers.sum, x), x))


def test_explain_prints_the_ir_after_each_pass():
    report = jf.explain(lambda x: jf.reduce(jf.reducers.logsumexp, x), X)
    stages = dict(itertools.pairwise(re.split(r"after (\w+):", report.ir)))
    assert re.findall(r"after (\w+):", report.ir) == [
        "lower",
        "group_rows",
        "shift_in_place",
        "cut_at_seams",
        "arrange_matrices",
        "store_row_results",
        "share_diagonals",
        "unmask",
        "vectorise",
        "shuffle_near_lanes",
        "expand_maths",
    ]
    assert "exp(" in stages["lower"] and "exp(" not in stages["expand_maths"] and "0x" not in report.ir


def test_explain_on_a_platform_without_kernels():
    assert "only for CPU and CUDA" in str(jf.explain(lambda x: jf.reduce(jf.reducers.sum, x), X, platform="tpu"))


def test_explain_names_a_bad_argument():
    with pytest.raises(ValueError, match=r"platform must be .* got 'gpu'"):
        jf.explain(jnp.sin, X, platform="gpu")
    with pytest.raises(TypeError, match="fn must be a function"):
        jf.explain(X)


@pytest.mark.thorough  # CI runs the command itself.
def test_the_self_check_passes(capsys):
    assert __main__.main() == 0
    assert "softmax: ok" in capsys.readouterr().out


@pytest.mark.thorough
@pytest.mark.simulated
@pytest.mark.parametrize("capability", [90], indirect=True)
def test_the_self_check_takes_each_path_of_the_tensor_cores(capsys, capability, full_tiles, default_precision):
    assert __main__._failures(jax.devices()[0], multiprocessors=1) == 0
    printed = capsys.readouterr().out
    for instruction, kind in itertools.product(("wgmma", "mma.sync"), ("bfloat16", "float16", "tf32")):
        assert f"by {instruction} in {kind}" in printed
    assert "large logits, by mma.sync in bfloat16, by wgmma in bfloat16: ok" in printed


@pytest.mark.parametrize("error", [1, np.nan])
def test_the_self_check_fails_on_a_mismatch(monkeypatch, capsys, error):
    wrong = lambda x, implementation: x + (error if implementation == "kernel" else 0)
    monkeypatch.setattr(__main__, "_checks", lambda: [("planted", wrong, (np.ones(3),), 1e-5)])
    assert __main__.main() == 1
    assert "planted: FAILED" in capsys.readouterr().out
