"""The kernel dialect and the toolchain, checked by running their PTX in the simulator."""

import math
import re
import textwrap
from pathlib import Path

import numpy as np
import ptxsim
import pytest

import jaxfold as jf
from jaxfold._cuda import dialect, toolchain

pytestmark = pytest.mark.simulated


def source(body):
    """A kernel in which each thread t turns x = data[t] into y."""
    start = 't = thread_index()\naddress = data + u64(4 * t)\nx = ptx("ld.global.f32 $0, [$1];", f32, address)\n'
    end = '\nptx("st.global.f32 [$0], $1;", None, address, f32(y))'
    return "def kernel(data):\n" + textwrap.indent(start + textwrap.dedent(body) + end, "    ")


LOOPS = """
y, z = 0, 1
for i in rolled(1, t, 2):
    if i == 5:
        continue
    elif i > 20:
        break
    y += i
while z < t:
    z *= 2
y, z = z, y
for i in range(3):
    y += z
"""
LOCAL = """
table = local_base(1024)
for i in rolled(256):
    ptx("st.local.f32 [$0], $1;", None, table + u64(4 * i), x * f32(i))
y = ptx("ld.local.f32 $0, [$1];", f32, table + u64(t % 4 * 4))
"""
SHUFFLE = """
other, valid = ptx("shfl.sync.down.b32 $0|$1, $2, 3, 31, -1;", (i32, bool), t)
y = other if valid and not t == 2 else -1
"""
CASES = [
    (LOOPS, lambda t, x: 2 ** max(t - 1, 0).bit_length() + 3 * sum(i for i in range(1, min(t, 21), 2) if i != 5)),
    (LOCAL, lambda t, x: x * (t % 4)),
    (SHUFFLE, lambda t, x: t + 3 if t < 29 and t != 2 else -1),
    ("y = (t - 9) // 4 * 10 + (t - 9) % 4", lambda t, x: int((t - 9) / 4) * 10 + math.fmod(t - 9, 4)),
    ("y = i32(i8(t * 9) >> 1) + i32(u8(~t) >> 1)", lambda t, x: ((t * 9 + 128) % 256 - 128 >> 1) + (255 - t >> 1)),
    ("y = min(u32(t - 4), 7) + u32(max(t - 4, 0))", lambda t, x: min((t - 4) % 2**32, 7) + max(t - 4, 0)),
    ("y = bitcast(bitcast(-x, u32) & 0x7FFFFFFF, f32) / 2", lambda t, x: abs(x) / 2),
    ("y = libdevice.pow(f64(t), 1.5) * f64(libdevice.erff(x))", lambda t, x: t**1.5 * math.erf(x)),
    (
        'y = pure_ptx("ex2.approx.f32 $0, $1;", f32, x, when=t < 7, otherwise=-inf)',
        lambda t, x: 2**x if t < 7 else -np.inf,
    ),
    ("if t > 3:\n    return\ny = x != nan", lambda t, x: x if t > 3 else 1),
]


@pytest.mark.parametrize(("body", "oracle"), CASES, ids=range(len(CASES)))
def test_dialect(body, oracle):
    data = np.random.default_rng(0).normal(size=32).astype(np.float32)
    expected = [oracle(t, x) for t, x in enumerate(data.tolist())]
    ptxsim.run(toolchain.compile_kernel(source(body), 32, (8, 0)).ptx, data)
    np.testing.assert_allclose(data, expected, rtol=1e-6)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("y = x + t", "expected f32, got i32"),
        ("y = t + 0.5", "0.5 is no i32"),
        ("if t > 0:\n    y = x", "y is not assigned"),
        ("y = libdevice.expf(x, x)", "no function"),
        ("y = [x]", "not supported"),
    ],
)
def test_bad_source_is_refused(body, message):
    with pytest.raises(dialect.KernelSourceError, match=message):
        toolchain.compile_ptx(source(body), 32)


def test_the_assemblers_complaint_is_shown():
    with pytest.raises(jf.UnsupportedError, match="bogus"):
        toolchain.compile_kernel(source('y = ptx("bogus.f32 $0;", f32)'), 32, (8, 0))


def test_only_two_modules_know_numba_cuda():
    """Its successor gives extensions another builder, so a port should touch nothing else."""
    sources = {path.name: path.read_text() for path in Path(toolchain.__file__).parent.glob("*.py")}
    users = lambda pattern: [name for name, text in sources.items() if re.search(pattern, text)]
    assert users(r"(from|import) llvmlite|\bbuilder\.\w+\(") == ["dialect.py"]
    assert users(r"(from|import) (numba|cuda)") == ["toolchain.py"]


def test_ptx_is_deterministic():
    first, second = (toolchain.compile_ptx.__wrapped__(source("y = libdevice.sin(f64(x))"), 32) for _ in range(2))
    assert first == second


def test_resources_are_reported():
    assert toolchain.compile_kernel(source(LOCAL), 32, (8, 0)).local_bytes == 1024
    loads = "".join(f'v{i} = ptx("ld.volatile.global.f32 $0, [$1+{4 * i}];", f32, address)\n' for i in range(96))
    stores = "".join(f'ptx("st.volatile.global.f32 [$0], $1;", None, address, v{i})\n' for i in range(96))
    roomy, tight = (toolchain.compile_kernel(source(loads + stores + "y = x"), n, (8, 0)) for n in (32, 1024))
    assert roomy.registers > 96 and roomy.spill_bytes == roomy.local_bytes == 0
    assert tight.registers <= 64 and tight.spill_bytes > 0
