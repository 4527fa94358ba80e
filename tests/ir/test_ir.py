"""The rewriter, the printer, the verifier and the rules of rounding."""

import dataclasses
from fractions import Fraction

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import random_schedules
from oracles import KERNEL, normal

import jaxfold as jf
from jaxfold._config.schedule import Config, Limits
from jaxfold._ir.algebra import add, cast, lt, mul, op
from jaxfold._ir.nodes import ASYNC, Assign, Axis, Buffer, Const, If, Kernel, Load, Map, Reduce, Rounding, Store, Var
from jaxfold._ir.printer import Printer
from jaxfold._ir.rewrite import rewriter, substitution
from jaxfold._ir.verifier import InvalidKernel, verify
from jaxfold._pipeline import passes

ROW, TERM, TASK = Axis(4), Axis(9), Var(0)
MATRIX, RESULT = Buffer((4, 9), "float32", "input"), Buffer((4,), "float32", "output")
ENTRY, FIRST = Load(MATRIX, (ROW, TERM)), Load(MATRIX, (ROW, Const(0, "index")))


def kernel(*body):
    config, limits = Config((4,), 0, 9, (), "none"), Limits(32, 16, unroll=1, keep_bytes=0)
    return Kernel(TASK, 1, ROW, body, "test", config, limits, Rounding(frozenset(), False, False), wide=False)


def storing(value, buffer=RESULT, index=(ROW,), **options):
    return Assign((Store(buffer, index, value, **options),))


@pytest.mark.cpu_only
def test_a_sound_kernel_verifies_and_prints():
    sound = kernel(storing(add(mul(FIRST, 2), Reduce("max", TERM, op("exp", ENTRY))), mask=lt(ROW, 3)))
    verify(sound, "nothing")
    assert Printer().text(sound).splitlines() == [
        "for task < 1, in parallel:",
        "  in0: float32[4, 9]",
        "  out0: float32[4]",
        "  each i0 < 4: out0[i0] = fma(in0[i0, 0], 2, max(exp(in0[i0, i1]) for i1 < 9)) if i0 < 3",
    ]


FAULTS = {
    "an input is written": storing(ENTRY, MATRIX, (ROW, TERM)),
    "int32 is stored": storing(cast(FIRST, "int32")),
    "is indexed by": storing(Load(MATRIX, (ROW,))),
    "leaves a buffer": storing(ENTRY, index=(TERM,)),
    "never written": storing(Load(Buffer((), "float32", "local"), ())),
    "outside its loop": storing(cast(Var(1), "float32")),
    "not uniform": If(lt(ROW, 2), [storing(FIRST)]),
    "there is no sub": storing(Map("sub", (FIRST, ROW), "float32")),
    "never waited for": storing(FIRST, mode=ASYNC),
    "without being fused": storing(Map("add", (mul(FIRST, 2), FIRST), "float32")),
    "is approximate": storing(Map("approximate_exp", (FIRST,), "float32")),
    "rounded to bfloat16": storing(Reduce("add", TERM, mul(ENTRY, ENTRY), "bfloat16")),
}


@pytest.mark.cpu_only
@pytest.mark.parametrize("message", FAULTS)
def test_the_verifier_finds_a_planted_fault(message):
    with pytest.raises(InvalidKernel, match=f"after planting.*{message}"):
        verify(kernel(FAULTS[message]), "planting")


def test_the_suite_verifies_after_each_pass(monkeypatch):
    def careless(given):
        return dataclasses.replace(given, body=[*given.body, FAULTS["an input is written"]])

    for kind, usual in passes.PASSES.items():
        monkeypatch.setitem(passes.PASSES, kind, usual._replace(of_candidates=[careless, *usual.of_candidates]))
    with pytest.raises(InvalidKernel, match="after careless"):
        jf.explain(lambda x: jf.reduce(jf.reducers.max, x), normal(0, (7, 3)))


@pytest.mark.cpu_only
def test_the_rewriter_visits_a_shared_node_once_and_simplifies():
    tower, seen = FIRST, []
    for _ in range(100):
        tower = op("max", op("neg", tower), tower)
    assert rewriter(after=lambda old, new: seen.append(old) or new)(tower) is tower
    assert len(seen) == len(set(seen)) == 203
    assert rewriter({ROW: Const(0, "index")}.get)(add(TERM, mul(ROW, 9))) is TERM


@pytest.mark.cpu_only
def test_substitution_leaves_a_bound_axis_alone():
    total, two = Reduce("add", TERM, ENTRY, ordered=True), Const(2, "index")
    there = substitution({ROW: two, TERM: two})(op("sub", ENTRY, total))
    assert there.children == (Load(MATRIX, (two, two)), Reduce("add", TERM, Load(MATRIX, (two, TERM)), ordered=True))


@pytest.mark.parametrize("seed", range(3))
def test_sums_fuse_their_products_and_differences_do_not_under_any_schedule(seed):
    a, b = normal(seed, (5, 23), (5, 23))
    step = lambda _, x: (None, (x[0] * x[1] + x[2], x[0] * x[1] - x[3]))
    with random_schedules.drawn(seed):
        fused, apart = jax.jit(lambda *xs: jf.scan(step, None, xs, **KERNEL)[1])(a, b, -a * b, a * b)
    residues = [float(Fraction(float(x)) * Fraction(float(y)) - Fraction(float(x * y))) for x, y in zip(a.flat, b.flat)]
    assert np.ravel(fused).tolist() == residues and not np.any(apart)


@pytest.mark.simulated
@pytest.mark.usefixtures("default_precision")
@pytest.mark.parametrize("rows", [1, 64])
@pytest.mark.parametrize(
    ("dtype", "precision", "is_approximate"),
    [(jnp.bfloat16, None, True), (jnp.bfloat16, "highest", False), (jnp.float32, None, False)],
)
def test_the_dots_decide_whether_exp_is_approximate_and_the_tile_does_not(rows, dtype, precision, is_approximate):
    def total(query, keys):
        logit = lambda key: jnp.dot(query, key, precision=precision, preferred_element_type=jnp.float32)
        return jf.reduce(jf.reducers.logsumexp, keys, prologue=logit)

    report = jf.explain(jax.vmap(total, (0, None)), *normal(0, (rows, 16), (16, 16), dtype=dtype), platform="cuda")
    assert ("approximate_exp" in report.ir) == is_approximate
