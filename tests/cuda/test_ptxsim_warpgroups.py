"""The simulator's `wgmma`, against PTX that Triton compiles for sm_90, and with that PTX's fences and waits removed."""

import functools
import itertools
import re

import ml_dtypes
import numpy as np
import ptxsim
import pytest

triton = pytest.importorskip("triton")
gluon = pytest.importorskip("triton.experimental.gluon")  # Triton's language with explicit layouts.
gl = pytest.importorskip("triton.experimental.gluon.language")
hopper = pytest.importorskip("triton.experimental.gluon.language.nvidia.hopper")
pytestmark = [pytest.mark.simulated, pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")]
DTYPES = {"bf16": ml_dtypes.bfloat16, "fp16": np.float16, "fp32": np.float32}
SIZE = 128  # Of each side. At every swizzle, that makes several panels.


@gluon.jit
def staged(pointer, SWIZZLE: gl.constexpr, TRANSPOSED: gl.constexpr):
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [4, 8], [8, 1], [1, 0])
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, layout)), gl.arange(0, 128, gl.SliceLayout(0, layout))
    tile = gl.load(pointer + rows[:, None] * 128 + columns[None, :])
    shared: gl.constexpr = gl.NVMMASharedLayout(SWIZZLE, tile.dtype.primitive_bitwidth, transposed=TRANSPOSED)
    return gl.allocate_shared_memory(tile.dtype, [128, 128], shared, tile)


@gluon.jit
def product(a, b, c, SWIZZLE: gl.constexpr, LEFT: gl.constexpr, RIGHT: gl.constexpr):
    """Twice `a @ b`. A factor lies in registers, or has its terms along or across the rows of shared memory."""
    bits: gl.constexpr = a.dtype.element_ty.primitive_bitwidth
    sums: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [8, 1], [16, 128, 256 // bits])
    left, right = staged(a, SWIZZLE, LEFT == "across"), staged(b, SWIZZLE, RIGHT == "along")
    hopper.fence_async_shared()
    if LEFT == "registers":
        left = left.load(gl.DotOperandLayout(0, sums, 32 // bits))
    total = hopper.warpgroup_mma(left, right, gl.full([128, 128], 7, gl.float32, sums), use_acc=False)
    total = hopper.warpgroup_mma(left, right, total + 1)
    rows, columns = gl.arange(0, 128, gl.SliceLayout(1, sums)), gl.arange(0, 128, gl.SliceLayout(0, sums))
    gl.store(c + rows[:, None] * 128 + columns[None, :], total - 1)


@pytest.fixture(scope="module")
def compiled(tmp_path_factory):
    @functools.cache
    def for_sm_90(name, swizzle, left, right):
        constants = dict(SWIZZLE=swizzle, LEFT=left, RIGHT=right)
        signature = dict(a=f"*{name}", b=f"*{name}", c="*fp32") | dict.fromkeys(constants, "constexpr")
        aligned = {(position,): [["tt.divisibility", 16]] for position in range(3)}
        source = gluon._runtime.GluonASTSource(product, signature, constants, aligned)
        kernel = triton.compile(source, triton.backends.compiler.GPUTarget("cuda", 90, 32), {"num_warps": 8})
        return kernel.asm["ptx"], kernel.metadata.shared

    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TRITON_CACHE_DIR", str(tmp_path_factory.mktemp("triton")))
        yield for_sm_90


def assert_multiplies(ptx, shared_bytes, dtype):
    a, b = np.random.default_rng(0).integers(-8, 9, (2, SIZE, SIZE)).astype(dtype)
    c = np.zeros((SIZE, SIZE), np.float32)
    unused = [np.uint64(0)] * (ptx.count(".param .u") - 3)  # Triton's scratch pointers.
    with ptxsim.counting() as counters:
        ptxsim.run(ptx, a, b, c, *unused, threads=256, shared_bytes=shared_bytes)
    np.testing.assert_array_equal(c, 2 * a.astype(np.float64) @ b.astype(np.float64))
    assert counters.wgmma_products == 2 * SIZE**3


LAYOUTS = [
    (name, swizzle, left, right)
    for name, swizzle in itertools.product(DTYPES, (32, 64, 128))
    for left, right in [("along", "along"), ("registers", "along"), ("registers", "across"), ("across", "across")]
    if name != "fp32" or right == "along"  # TF32 has no transposed form.
]


@pytest.mark.parametrize(("name", "swizzle", "left", "right"), LAYOUTS)
def test_each_layout(compiled, name, swizzle, left, right):
    ptx, shared_bytes = compiled(name, swizzle, left, right)
    (operands,) = set(re.findall(r"wgmma\.mma_async.*?\}, (\{?).*?, 1, 1(.*);", ptx))
    turned = [side == "across" for side in (left, right) if side != "registers" and name != "fp32"]
    assert operands == ("{" * (left == "registers"), "".join(f", {flag:d}" for flag in turned))
    assert_multiplies(ptx, shared_bytes, DTYPES[name])


@pytest.mark.parametrize(
    ("removed", "message"),
    [
        ("wgmma.fence", "since the last wgmma.fence"),
        ("fence.proxy", "since the last proxy fence"),
        ("wgmma.commit_group", "never waited for"),
        ("wgmma.wait_group", "never waited for"),
        ("bar.sync", "race|unwritten shared"),
    ],
)
def test_a_missing_fence_or_wait_is_caught(compiled, removed, message):
    ptx, shared_bytes = compiled("bf16", 128, "along", "along")
    with pytest.raises(ptxsim.Fault, match=message):
        assert_multiplies(re.sub(rf"{removed}.*;", "", ptx), shared_bytes, DTYPES["bf16"])


@pytest.mark.parametrize(
    ("place", "message"),
    [("wgmma.wait_group", "shared memory before the wait for its wgmma"), ("st.global", "race with a wgmma")],
)
def test_a_factor_that_is_overwritten_too_soon_is_caught(compiled, place, message):
    ptx, shared_bytes = compiled("bf16", 128, "along", "along")
    with pytest.raises(ptxsim.Fault, match=message):
        assert_multiplies(ptx.replace(place, f"st.shared.u32 [global_smem], 1; {place}", 1), shared_bytes, np.float16)


def test_sums_that_are_read_too_soon_are_nan(compiled):
    ptx, shared_bytes = compiled("bf16", 128, "along", "along")
    start, _, rest = ptx.rpartition("wgmma.wait_group.sync.aligned 0;")
    late = start + re.sub(r"\bret;", "wgmma.wait_group.sync.aligned 0; ret;", rest)
    with pytest.raises(AssertionError, match="nan"):
        assert_multiplies(late, shared_bytes, DTYPES["bf16"])
