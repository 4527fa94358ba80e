"""Counts the instructions in attention's inner loop, and in Triton's for the same tiles. Both are compiled for sm_90.

A turn is the cheapest way round a loop of the machine code that fetches a block, multiplies, and takes exponentials.
That is the way of a block with no mask. Needs Triton, whose `nvdisasm` it uses, and no GPU.
"""

import collections
import heapq
import re
import subprocess
import tempfile
from typing import NamedTuple

from benchmarks import bounds
from benchmarks.case import ROWS, without_data

ROWS_COMPARED = [f"gpu_attention_{size}{mask}" for size in (64, 128) for mask in ("", "_causal")]
_LINE = re.compile(r"(\.L_x_\d+):|\s+/\*[0-9a-f]+\*/\s+(@!?U?P\d+ )?(\S+)([^;]*);")
_NEEDED = {"HGMMA": 1, "LDGSTS": 1, "MUFU.EX2": 1, "FFMA": 8}  # The last, so that no turn skips the exponents.


class Turn(NamedTuple):
    """Of one warp."""

    instructions: int
    exponentials: int
    products: int  # In units of 16 x 8 x 16.


def _blocks(cubin):
    """The opcodes of each straight stretch, and the numbers of the stretches that may follow it."""
    import triton

    with tempfile.NamedTemporaryFile() as file:
        file.write(cubin)
        file.flush()
        text = subprocess.check_output([triton.knobs.nvidia.nvdisasm.path, "-c", file.name], text=True)
    blocks, labels = [([], [1])], {}
    for label, guard, opcode, operands in (found.groups() for found in map(_LINE.match, text.splitlines()) if found):
        opcodes, following = blocks[-1]
        opcodes += [opcode] * (opcode not in (None, "NOP"))
        if is_jump := bool(opcode) and opcode.startswith(("BRA", "EXIT", "RET")):
            falls_through = guard or "," in operands
            following[:] = following * bool(falls_through) + re.findall(r"\.L_x_\d+", operands)
        if label or is_jump:
            labels[label] = len(blocks)
            blocks.append(([], [len(blocks) + 1]))
    return [(opcodes, [labels.get(n, n) for n in following if n != len(blocks)]) for opcodes, following in blocks]


def cheapest_turn(cubin):
    blocks = _blocks(cubin)
    counts = [[sum(op.startswith(name) for op in opcodes) for name in _NEEDED] for opcodes, _ in blocks]

    def around(head):
        pending, seen = [(0, head, (0,) * len(_NEEDED), ())], set()
        while pending:
            length, number, done, path = heapq.heappop(pending)
            if path and number == head:
                if done == tuple(_NEEDED.values()):
                    yield length, path
            elif (number, done) not in seen:
                seen.add((number, done))
                done = tuple(min(a + b, most) for a, b, most in zip(done, counts[number], _NEEDED.values()))
                for following in blocks[number][1]:
                    heapq.heappush(pending, (length + len(blocks[number][0]), following, done, (*path, number)))

    heads = {following for number, block in enumerate(blocks) for following in block[1] if following <= number}
    length, path = min(found for head in heads for found in around(head))
    opcodes = collections.Counter(op for number in path for op in blocks[number][0])
    shapes = [(found, n) for op, n in opcodes.items() if (found := re.match(r"HGMMA\.64x(\d+)x", op))]
    return Turn(length, opcodes["MUFU.EX2"], sum(int(found[1]) // 8 * n for found, n in shapes))


def tritons(heads, tokens, size, is_causal, config, is_flex):
    """FlashAttention-2 in Triton, with all sizes known. The best of 2 and 3 stages.

    FlexAttention's form scales each score before it takes the peak, and guards against a row that sees no key. The bare
    form does neither, so such a row gives NaN, and so may a large logit.
    """
    import triton
    import triton.language as tl

    @triton.jit
    def attend(q, k, v, out, HEADS: tl.constexpr, TOKENS: tl.constexpr, SIZE: tl.constexpr, IS_CAUSAL: tl.constexpr, IS_FLEX: tl.constexpr, ROWS: tl.constexpr, BLOCK: tl.constexpr):  # fmt: skip  # noqa: E501
        first, head = tl.program_id(0) * ROWS, tl.program_id(1)
        features = (head // HEADS * TOKENS * HEADS + head % HEADS) * SIZE + tl.arange(0, SIZE)[None, :]
        rows, steps, scale = first + tl.arange(0, ROWS)[:, None], tl.arange(0, BLOCK), 1.44269504 * SIZE**-0.5
        query = tl.load(q + features + rows * HEADS * SIZE)
        peak, mass = tl.full([ROWS], -float("inf"), tl.float32), tl.zeros([ROWS], tl.float32)
        total = tl.zeros([ROWS, SIZE], tl.float32)
        for is_masked in tl.static_range(1 + IS_CAUSAL):
            for start in range(first * is_masked, first + ROWS * is_masked if IS_CAUSAL else TOKENS, BLOCK):
                offsets = features + (start + steps[:, None]) * HEADS * SIZE
                scores = tl.dot(query, tl.trans(tl.load(k + offsets)))
                if is_masked:
                    scores = tl.where(start + steps[None, :] <= rows, scores, -float("inf"))
                if IS_FLEX:
                    scores = scores * SIZE**-0.5 * 1.44269504
                    higher = tl.maximum(peak, tl.max(scores, 1))
                    guarded = tl.where(higher == -float("inf"), 0, higher)
                    weights, shrink = tl.exp2(scores - guarded[:, None]), tl.exp2(peak - guarded)
                else:
                    higher = tl.maximum(peak, tl.max(scores, 1) * scale)
                    weights, shrink = tl.exp2(scores * scale - higher[:, None]), tl.exp2(peak - higher)
                total = tl.dot(weights.to(tl.bfloat16), tl.load(v + offsets), total * shrink[:, None])
                peak, mass = higher, mass * shrink + tl.sum(weights, 1)
        tl.store(out + features + rows * HEADS * SIZE, (total / mass[:, None]).to(tl.bfloat16))

    constants = dict(HEADS=heads, TOKENS=tokens, SIZE=size, IS_CAUSAL=int(is_causal), IS_FLEX=is_flex)
    constants |= dict(ROWS=max(config.tile), BLOCK=config.block)
    signature = dict.fromkeys(["q", "k", "v", "out"], "*bf16") | dict.fromkeys(constants, "constexpr")
    aligned = {(n,): [["tt.divisibility", 16]] for n in range(4)}
    source = triton.compiler.ASTSource(attend, signature, constants, aligned)
    target = triton.backends.compiler.GPUTarget("cuda", 90, 32)
    options = dict(num_warps=config.threads // 32, enable_fp_fusion=True)
    return min(cheapest_turn(triton.compile(source, target, options | dict(num_stages=n)).asm["cubin"]) for n in (2, 3))


def compared(name):
    """The config of a row's kernel, its turn, and those of Triton's in FlexAttention's form and in the bare one."""
    (_, tokens, heads, _, size), make = ROWS[name].sizes, ROWS[name].make
    (decision,), (kernel,) = bounds.compiled(without_data(make, *ROWS[name].sizes))
    (config,) = decision.made.schedule.parts
    theirs = (tritons(heads, tokens, size, "causal" in name, config, is_flex) for is_flex in (True, False))
    return config, cheapest_turn(kernel.binary.cubin), *theirs


def run():
    print("Compiled for sm_90, not measured: a warp's instructions for one block, and for each 16 x 8 x 16 product.")
    for name in ROWS_COMPARED:
        config, *turns = compared(name)
        ours, flex, bare = (f"{turn.instructions} ({turn.instructions / turn.products:.2f})" for turn in turns)
        tiles = f"{max(config.tile)} x {config.block}, {config.threads} threads"
        print(f"{name:26} {tiles}: jaxfold {ours}; Triton as in FlexAttention {flex}, bare {bare}")
    for name in (name for name in ROWS if name.startswith("gpu_attention")):
        kernels = bounds.compiled(without_data(ROWS[name].make, *ROWS[name].sizes))[1]
        turns = [cheapest_turn(kernel.binary.cubin) for kernel in kernels if "wgmma" in kernel.binary.ptx]
        figures = ", ".join(f"{turn.instructions / turn.exponentials:.1f}" for turn in turns)
        print(f"{name:30} instructions for each exponential: {figures}", flush=True)
