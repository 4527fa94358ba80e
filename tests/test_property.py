"""Random calls, and their derivatives, equal the plain loops that they stand for, run in float64.

They do so under the default schedules, and under any that a tuning could hold.

JAXFOLD_PROPERTY_CASES sets how many seeds run, and JAXFOLD_PROPERTY_FIRST the first of them. A test's name lists the
features of its seed, so `--collect-only -q` shows them and `-k "gradient and lookup"` selects by them.
"""

import gc
import os

import jax
import jax.numpy as jnp
import numpy as np
import plain_loops
import pytest
import random_schedules
from oracles import quick_options
from random_calls import Case
from random_names import namespace

import jaxfold
from jaxfold._derivatives import cotangents, pieces, sums

FIRST = int(os.environ.get("JAXFOLD_PROPERTY_FIRST", "0"))
SEEDS = range(FIRST, FIRST + int(os.environ.get("JAXFOLD_PROPERTY_CASES", "16")))
OTHER_SEEDS = 10**6  # Added for the test of random schedules, so that it sees other programs.
# No test is large enough to pass these, so some seeds lower them.
BYTE_LIMITS = [(pieces, "STORED_BYTES"), (cotangents, "_STORED_BYTES"), (sums, "_PRIVATE_BYTES")]
SCRIPT = """# Seed {case.seed}: {case.features}
# Run this in tests/helpers/. With plain_loops in place of jaxfold, it runs the oracle.
# With "eager", the test drops the jit and first calls it with another slope. "little_memory" lowers BYTE_LIMITS.
import jax, jaxfold, plain_loops, random_calls, random_names
jax.config.update("jax_enable_x64", {case.x64})
globals().update(random_names.namespace(jaxfold, {case.float!r}, {case.int!r}))
{case.source}
arguments = random_calls.Case({case.seed}, small={case.small}).arguments(0)  # {types}
print(jax.jit(run)(*arguments))
"""


def pytest_generate_tests(metafunc):
    small = metafunc.config.getoption("backend") == "sim"
    seeds = [seed + OTHER_SEEDS * ("random" in metafunc.function.__name__) for seed in SEEDS]
    metafunc.parametrize("seed", seeds, ids=lambda seed: "-".join([str(seed), *Case(seed, small).features]))


@pytest.fixture(autouse=True)
def flat_memory(seed):
    """Otherwise a long run fills JAX's caches, and spends its time looking for garbage in them."""
    gc.disable()
    yield
    gc.enable()
    if seed % 100 == 99:
        jax.clear_caches()
    gc.collect(2 if seed % 100 == 99 else 1)


def defined(case, library, floats, **options):
    names = namespace(library, floats, case.int, **options)
    exec(case.source, names)
    return names["run"]


def leaves(tree):
    return [np.asarray(leaf) for leaf in jax.tree.leaves(tree)]


def kernel_results(case, samples):
    run = defined(case, jaxfold, case.float)
    with jax.enable_x64(case.x64):
        if "eager" not in case.features:
            run = jax.jit(run, compiler_options=quick_options())
            return [leaves(run(*arguments)) for arguments in samples]
        # What an eager call caches must not serve another that differs only in its custom rules.
        samples = jax.device_put(samples)
        defined(case, jaxfold, case.float, slope=1.0)(*samples[0])
        return [leaves(run(*arguments)) for arguments in samples]


def plain_loop(case, floats):
    """The oracle, as a function of one sample, computing in these floats."""
    run = jax.jit(defined(case, plain_loops, floats), compiler_options=quick_options())

    def results(arguments):
        if floats != case.float:
            arguments = [a.astype(floats) if jnp.issubdtype(a.dtype, jnp.floating) else a for a in arguments]
        with jax.enable_x64(floats == "float64" or case.x64), jax.default_device(jax.devices("cpu")[0]):
            return leaves(run(*arguments))

    return results


def plain_dtypes(case, arguments):
    with jax.enable_x64(case.x64):
        types = jax.eval_shape(defined(case, plain_loops, case.float), *arguments)
    return [leaf.dtype for leaf in jax.tree.leaves(types)]


def error(got, wanted):
    """The largest difference, which is infinite unless NaNs and infinities are the same."""
    assert got.shape == wanted.shape
    if not jnp.issubdtype(got.dtype, jnp.floating):
        # The oracle's default int is wider, so it wraps later.
        return 0 if np.array_equal(got, wanted.astype(got.dtype)) else np.inf
    with np.errstate(invalid="ignore"):
        got = got.astype(np.float64)
        differences = np.where((got == wanted) | (np.isnan(got) & np.isnan(wanted)), 0, abs(got - wanted))
    return np.where(np.isnan(differences), np.inf, differences).max(initial=0)


def tolerance(case, wanted):
    """A few roundings of the result's own scale, and of terms of the order of 1 that may have cancelled in it."""
    if wanted.dtype.kind != "f":
        return 0
    own, wide = (float(jnp.finfo(dtype).eps) for dtype in (case.float, jnp.promote_types(case.float, "float32")))
    # `bounded` makes float32 of integers.
    wide = max(wide, float(np.finfo(wanted.dtype).eps))
    return max(2 * own, 32 * wide) * abs(wanted).max(where=np.isfinite(wanted), initial=0) + 8 * wide


def rounding_errors(case, exact):
    """For each float result, the plain loop's own error in the case's dtype: the worst of many, as one may be lucky.

    Nothing is wider than float64, so its error is float32's, scaled down by the 29 bits that it has more.
    """
    native, scale = (plain_loop(case, "float32"), 2.0**-29) if case.x64 else (plain_loop(case, case.float), 1)
    # A unit of float64 is a power of two that float32 cannot hold. It changes no rounding.
    fitted = lambda name, a: np.ones_like(a) if case.x64 and name == "unit" else a
    samples = [list(map(fitted, case.draws, case.arguments(number))) for number in range(12)]
    errors = [
        [error(got, wanted) if wanted.dtype.kind == "f" else 0 for got, wanted in zip(native(a), exact(a))]
        for a in samples
    ]
    return scale * np.max(errors, axis=0, where=np.isfinite(errors) | (not case.x64), initial=0)


def test_default_schedules_agree_with_plain_loops(seed, backend, monkeypatch):
    check(seed, backend, monkeypatch)


def test_random_schedules_agree_with_plain_loops(seed, backend, monkeypatch):
    with random_schedules.drawn(seed):
        check(seed, backend, monkeypatch)


def check(seed, backend, monkeypatch):
    case = Case(seed, small=backend == "sim")
    # Compiling costs far more than running, so each program gets several samples.
    samples = [case.arguments(number) for number in range(1 if case.small or "long" in case.features else 3)]
    types = ", ".join(f"{name}: {a.dtype}{list(a.shape)}" for name, a in zip(case.draws, samples[0]))
    print(SCRIPT.format(case=case, types=types))
    for module, name in BYTE_LIMITS * ("little_memory" in case.features):
        monkeypatch.setattr(module, name, 256)

    exact, slack = plain_loop(case, "float64"), None
    for number, results in enumerate(kernel_results(case, samples)):
        if number == 0 and not case.derivatives:  # Tracing a derivative once more would cost too much.
            assert [leaf.dtype for leaf in results] == plain_dtypes(case, samples[0])
        for leaf, (got, wanted) in enumerate(zip(results, exact(samples[number]), strict=True)):
            if error(got, wanted) > tolerance(case, wanted):
                slack = 3 * rounding_errors(case, exact) if slack is None else slack
                message = f"result {leaf} for arguments({number}):\n{got}\nshould be\n{wanted}"
                assert error(got, wanted) <= tolerance(case, wanted) + slack[leaf], message
