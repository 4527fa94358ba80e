"""The simulator catches planted bugs, and gives right answers on PTX from NVRTC and Triton."""

import math

import ml_dtypes
import numpy as np
import ptxsim
import pytest

nvrtc = pytest.importorskip("cuda.bindings.nvrtc")
pytestmark = pytest.mark.simulated
RNG = np.random.default_rng(0)


def cuda_c(parameters, body, prelude=""):
    source = f'{prelude}\nextern "C" __global__ void kernel({parameters}) {{ int t = threadIdx.x; {body} }}'
    _, program = nvrtc.nvrtcCreateProgram(source.encode(), b"kernel.cu", 0, [], [])
    (status,) = nvrtc.nvrtcCompileProgram(program, 1, [b"-arch=compute_80"])
    log = b" " * nvrtc.nvrtcGetProgramLogSize(program)[1]
    nvrtc.nvrtcGetProgramLog(program, log)
    assert status == 0, log.decode()
    ptx = b" " * nvrtc.nvrtcGetPTXSize(program)[1]
    nvrtc.nvrtcGetPTX(program, ptx)
    return ptx.decode().rstrip("\0")


def run_block(body, blocks=1):
    """Runs blocks of 64 threads with x = arange(256) and a shared array s of 2048 ints."""
    prelude = r"""
    extern __shared__ int s[];
    #define COPY(i) asm volatile("cp.async.ca.shared.global [%0], [%1], 4; cp.async.commit_group;" \
        :: "r"(int(__cvta_generic_to_shared(s + i))), "l"(x + i) : "memory")
    #define WAIT(n) asm volatile("cp.async.wait_group " #n ";" ::: "memory")
    """
    x = np.arange(256, dtype=np.int32)
    ptxsim.run(cuda_c("int* x", body, prelude), x, blocks=blocks, threads=64, shared_bytes=8192)
    return x


LOCAL = "volatile int a[8]; for (int i = 0; i < x[%d]; ++i) a[i] = i; x[64 + t] = a[x[%d]];"
# The message, a faulty kernel, and its repair.
PLANTED = [
    ("out-of-bounds global", "x[t + 193] = 0;", "x[t + 192] = 0;"),
    ("out-of-bounds global", "x[t - 1] = 0;", "x[t] = 0;"),
    ("out-of-bounds shared", "s[t + 1985] = 0;", "s[t + 1984] = 0;"),
    ("out-of-bounds local", LOCAL % (8, 8), LOCAL % (8, 7)),
    ("unwritten local", LOCAL % (4, 4), LOCAL % (4, 3)),
    ("misaligned", "*(int4*)(x + 2) = int4{};", "*(int4*)(x + 4) = int4{};"),
    ("misaligned", "((int2*)(s + x[1]))[t] = int2{};", "((int2*)(s + x[2]))[t] = int2{};"),
    ("unwritten shared", "s[t] = t; __syncthreads(); x[t] = s[t + 1];", "s[t] = t; __syncthreads(); x[t] = s[t / 2];"),
    ("race|unwritten shared", "s[t] = t; x[t] = s[t ^ 32];", "s[t] = t; __syncthreads(); x[t] = s[t ^ 32];"),
    ("race.*write", "s[t] = t; x[t] = s[t ^ 1];", "s[t] = t; __syncwarp(); x[t] = s[t ^ 1];"),
    ("race.*write", "s[t % 32] = t;", "s[t % 32] = 1;"),
    (
        "race",
        "s[t] = t; __syncthreads(); x[t] = s[t ^ 32]; __syncwarp(); s[t] = 99;",
        "s[t] = t; __syncthreads(); x[t] = s[t ^ 32]; __syncthreads(); s[t] = 99;",
    ),
    (
        "race.*read",
        "s[t] = t; __syncthreads(); x[t] = s[t ^ 1]; s[t] = 99;",
        "s[t] = t; __syncthreads(); x[t] = s[t ^ 1]; __syncwarp(); s[t] = 99;",
    ),
    ("race", "s[t] = 0; __syncthreads(); s[0] += t;", "s[t] = 0; __syncthreads(); atomicAdd(s, t);"),
    ("divergent barrier", "if (t != 5) __syncthreads();", "if (x[1]) __syncthreads();"),
    ("divergent barrier", "if (t < 32) __syncthreads();", "if (t < 64) __syncthreads();"),
    ("divergent warp", "if (t < 16) x[t] = __shfl_sync(~0, t, 0);", "if (t < 16) x[t] = __shfl_sync(65535, t, 0);"),
    ("divergent warp", "if (t < 8) x[t] = __shfl_sync(255, t, 8);", "if (t < 8) x[t] = __shfl_sync(255, t, 7);"),
    ("before the wait", "COPY(t); __syncthreads(); x[t] = s[t];", "COPY(t); WAIT(0); x[t] = s[t];"),
    (
        "before the wait",
        "COPY(t); COPY(t + 64); WAIT(1); x[t] = s[t + 64];",
        "COPY(t); COPY(t + 64); WAIT(1); x[t] = s[t];",
    ),
    (
        "race",
        "COPY(t); __syncthreads(); WAIT(0); x[t] = s[t ^ 1];",
        "COPY(t); WAIT(0); __syncthreads(); x[t] = s[t ^ 1];",
    ),
    ("read-only cache", "x[t] = 1; __syncthreads(); s[t] = __ldg(x + t / 2);", "x[t] = __ldg(x + 64 + t);"),
    ("unknown instruction", 'asm volatile("pmevent 1;");', ""),
    (
        "unknown instruction",
        'asm("prmt.b32.f4e %0, 1, 2, 3;" : "=r"(x[t]));',
        'asm("prmt.b32 %0, 1, 2, 3;" : "=r"(x[t]));',
    ),
]


@pytest.mark.parametrize(("message", "faulty", "repaired"), PLANTED, ids=[case[0] for case in PLANTED])
def test_planted_bugs_are_caught(message, faulty, repaired):
    for order in ptxsim.ORDERS:
        with ptxsim.order(order):
            with pytest.raises(ptxsim.Fault, match=message):
                run_block(faulty)
            run_block(repaired)


def test_orders_differ_among_blocks_warps_and_lanes():
    tickets = {}
    for order in ptxsim.ORDERS:
        with ptxsim.order(order):
            tickets[order] = list(run_block("x[1 + blockIdx.x * 64 + t] = atomicAdd(x, 1);", blocks=3)[1:193])
    assert tickets["forward"] == tickets["reverse"][::-1] == sorted(tickets["shuffled"]) == list(range(192))
    assert tickets["shuffled"] not in (tickets["forward"], tickets["reverse"])


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("x[t] += 1;", {"global_bytes": 512, "sectors": 16, "unique_sectors": 16}),
        ("x[4 * t] = 1;", {"global_store_bytes": 256, "sectors": 32}),
        ("s[t] = x[t % 8];", {"global_load_bytes": 256, "sectors": 2, "unique_sectors": 1, "bank_conflicts": 0}),
        ("s[32 * t] = t;", {"shared_requests": 2, "bank_conflicts": 62}),
        ("((int4*)s)[t] = int4{};", {"bank_conflicts": 0}),
        ("((int4*)s)[2 * t] = int4{};", {"bank_conflicts": 8}),
        ("s[t] = t; __syncthreads(); x[t] = s[0];", {"bank_conflicts": 0}),
    ],
)
def test_counters(body, expected):
    with ptxsim.counting() as counters:
        run_block(body)
    assert {name: getattr(counters, name) for name in expected} == expected


def test_warp_and_block_collectives():
    body = """
    int v = x[t], *row = out + t * 10;
    row[0] = __shfl_up_sync(~0, v, 3, 8); row[1] = __shfl_down_sync(~0, v, 3, 16); row[2] = __shfl_xor_sync(~0, v, 5);
    row[3] = __shfl_sync(~0, v, 2, 4); row[4] = __ballot_sync(~0, v > 0); row[5] = __match_any_sync(~0, v);
    row[6] = __reduce_min_sync(~0, v); row[7] = __syncthreads_count(v > 0);
    row[8] = __any_sync(~0, v > 0) + 2 * __all_sync(~0, v > 0) + 4 * __all_sync(~0, v > -9);
    for (int old = 0, seen; (seen = atomicCAS(x + 32, old, old + v)) != old;) old = seen;
    __syncwarp(); row[9] = x[32];
    """
    v, t, out = RNG.integers(-4, 5, 32, np.int32), np.arange(32), np.zeros((32, 10), np.int32)
    ptxsim.run(cuda_c("int* x, int* out", body), np.append(v, np.int32(0)), out)
    sources = [np.where(t % 8 < 3, t, t - 3), np.where(t % 16 > 12, t, t + 3), t ^ 5, t // 4 * 4 + 2]
    masks = [(v > 0) @ (1 << t), (v[:, None] == v) @ (1 << t)]
    expected = np.broadcast_arrays(*v[np.array(sources)], *masks, v.min(), (v > 0).sum(), 5, v.sum())
    np.testing.assert_array_equal(out.T, np.array(expected).astype(np.int32))


def evaluate(c_type, expressions, a, b, prelude=""):
    """One row for each C expression in a and b."""
    stores = "".join(f"out[{row * a.size} + t] = {expression};" for row, expression in enumerate(expressions))
    body = f"t += blockIdx.x * 32; T a = as[t], b = bs[t]; {stores}"
    out = np.zeros((len(expressions), a.size), a.dtype)
    ptxsim.run(cuda_c("T* as, T* bs, T* out", body, f"typedef {c_type} T; {prelude}"), a, b, out, blocks=a.size // 32)
    return out


@pytest.mark.parametrize("signed", [True, False])
@pytest.mark.parametrize(("c_type", "bits"), [("char", 8), ("short", 16), ("int", 32), ("long long", 64)])
def test_integers(c_type, bits, signed):
    info = np.iinfo(f"{'' if signed else 'u'}int{bits}")
    a, b = RNG.integers(info.min, info.max, (2, 128), info.dtype, endpoint=True)
    b = (b >> RNG.integers(0, bits - 2, 128, info.dtype)) | 1
    divide = lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)
    cases = {
        "a * b - a + ~b": lambda a, b: a * b - a + ~b,
        "a / b": divide,
        "a % b": lambda a, b: a - divide(a, b) * b,
        "a / 7": lambda a, b: divide(a, 7),
        "a >> (b & 7) ^ a << (b & 6)": lambda a, b: a >> (b & 7) ^ a << (b & 6),
        "a >> 3 & 15": lambda a, b: a >> 3 & 15,
        "a < b ? a : b": min,
        "(a > b) + (a >= 3 && b != 1)": lambda a, b: (a > b) + (a >= 3 and b != 1),
        "(signed char)(a >> 2)": lambda a, b: ((a >> 2) + 128) % 256 - 128,
        "__popcll(a) + __clzll(b)": lambda a, b: (a % 2**64).bit_count() + 64 - (b % 2**64).bit_length(),
        "__sad(short(a), 5, 1)": lambda a, b: abs((a + 2**15) % 2**16 - 2**15 - 5) + 1,
        "T(float(a >> 1))": lambda a, b: int(np.array(a >> 1).astype(np.float32)),
        "T(double(a) / 3)": lambda a, b: int(float(a) / 3),
    }
    out = evaluate(f"{'signed' if signed else 'unsigned'} {c_type}", cases, a, b)
    for row, (expression, oracle) in zip(out.tolist(), cases.items()):
        expected = [oracle(*pair) % 2**bits for pair in zip(a.tolist(), b.tolist())]
        assert [value % 2**bits for value in row] == expected, expression


@pytest.mark.parametrize(("c_type", "dtype"), [("float", np.float32), ("double", np.float64)])
def test_libdevice(c_type, dtype):
    a, b = RNG.normal(0, 3, 256).astype(dtype), (10 ** RNG.uniform(-3, 20, 256)).astype(dtype)
    unary = "sin cos tan atan sinh cosh tanh asinh exp exp2 expm1 erf erfc lgamma cbrt floor ceil trunc fabs"
    cases = {f"{name}(a)": lambda a, b, name=name: getattr(math, name)(a) for name in unary.split()}
    # Large angles take the slow path, with its table, local array and call.
    for name in "sin", "cos", "log", "log2", "log1p", "sqrt":
        cases[f"{name}(b)"] = lambda a, b, name=name: getattr(math, name)(b)
    cases |= {"atan2(a, b)": math.atan2, "fmod(b, a)": lambda a, b: math.fmod(b, a), "fmax(a, b)": max}
    cases |= {"pow(b, a / 8)": lambda a, b: b ** (a / 8), "tgamma(a)": lambda a, b: math.gamma(a)}
    cases |= {"rsqrt(b)": lambda a, b: b**-0.5, "a / b": lambda a, b: a / b, "rint(a)": lambda a, b: round(a)}
    cases |= {"erf(erfinv(a / 16))": lambda a, b: a / 16, "copysign(b, a)": lambda a, b: math.copysign(b, a)}
    eps = np.finfo(dtype).eps
    for row, (expression, oracle) in zip(evaluate(c_type, cases, a, b), cases.items()):
        expected = [oracle(*pair) for pair in zip(a.tolist(), b.tolist())]
        # lgamma has no relative bound near its zeros.
        np.testing.assert_allclose(row, expected, 10 * eps, 10 * eps * ("lgamma" in expression), err_msg=expression)


@pytest.mark.parametrize(("name", "dtype"), [("f16", np.float16), ("bf16", ml_dtypes.bfloat16)])
def test_16_bit_conversions(name, dtype):
    prelude = f"""
    __device__ float narrow(float x) {{
      asm("{{ .reg .b16 h, l; .reg .b32 pair; cvt.rn.{name}x2.f32 pair, %0, 0f00000000; mov.b32 {{l, h}}, pair;"
          "cvt.f32.{name} %0, h; }}" : "+f"(x));
      return x;
    }}"""
    # Every 16-bit value and every midpoint, where ties go to even; then anything.
    exact = np.arange(2**16, dtype=np.uint16).view(dtype).astype(np.float32)
    anything = RNG.integers(2**32, size=2**16, dtype=np.uint32).view(np.float32)
    with np.errstate(all="ignore"):
        a = np.concatenate([exact, exact / 2 + np.roll(exact, 1) / 2, anything])
        np.testing.assert_array_equal(evaluate("float", ["narrow(a)"], a, a, prelude)[0], a.astype(dtype).astype("f"))


@pytest.mark.parametrize(
    ("name", "dtype", "transposed"),
    [("fp16", np.float16, False), ("bf16", ml_dtypes.bfloat16, True), ("fp32", np.float32, False)],
)
def test_tritons_matrix_product(name, dtype, transposed, monkeypatch, tmp_path):
    """Proves the fragment layouts of mma and ldmatrix with code that shares no author with the simulator."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    triton = pytest.importorskip("triton")
    import triton.language as tl

    @triton.jit
    def product(a, b, c, depth, TRANSPOSED: tl.constexpr):
        rows, columns, steps = tl.program_id(0) * 32 + tl.arange(0, 32), tl.arange(0, 64), tl.arange(0, 32)
        total = tl.zeros((32, 64), tl.float32)
        for start in range(0, depth, 32):
            k = start + steps
            right = columns[None, :] * depth + k[:, None] if TRANSPOSED else k[:, None] * 64 + columns[None, :]
            total = tl.dot(tl.load(a + rows[:, None] * depth + k[None, :]), tl.load(b + right), total)
        tl.store(c + rows[:, None] * 64 + columns[None, :], total)

    signature = {"a": f"*{name}", "b": f"*{name}", "c": "*fp32", "depth": "i32", "TRANSPOSED": "constexpr"}
    aligned = {(position,): [["tt.divisibility", 16]] for position in range(4)}
    source = triton.compiler.ASTSource(product, signature, {"TRANSPOSED": transposed}, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", 80, 32)
    kernel = triton.compile(source, target, {"num_warps": 4, "num_stages": 3})
    ptx = kernel.asm["ptx"]
    assert all(instruction in ptx for instruction in ("mma.sync", "ldmatrix", "cp.async"))
    assert name != "fp16" or ".trans" in ptx

    a, b = (RNG.integers(-8, 9, shape).astype(dtype) for shape in ((64, 160), (160, 64)))
    c = np.zeros((64, 64), np.float32)
    arguments = [a, b.T.copy() if transposed else b, c, np.int32(160)]
    arguments += [np.uint64(0)] * (ptx.count(".param .u") - len(arguments))  # Triton's unused scratch pointers.
    with ptxsim.counting() as counters:
        ptxsim.run(ptx, *arguments, blocks=2, threads=128, shared_bytes=kernel.metadata.shared)
    np.testing.assert_array_equal(c, a.astype(np.float64) @ b.astype(np.float64))
    assert counters.mma_products == 64 * 64 * 160
