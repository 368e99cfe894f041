"""The weight-only GEMM (W4A16, W8A16) on the GPU: 16-bit inputs times a `Packed` weight.

For few tokens the time goes to reading the weight, so it is dequantized in registers on its way to the tensor cores,
whose long side it takes. For many, it is dequantized once into a scratch matrix, and cuBLAS multiplies.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.gemm.lookup import entries, is_lookup, look_up
from loramux.kernels.gemm.packing import LONGEST_CHUNK, PLANES, TABLES, Packed
from loramux.kernels.gemm.split_k import GemmTiles, split_tiles, store_sum
from loramux.kernels.pdl import THREADS, await_inputs, pdl_options, prefetch
from loramux.kernels.platform import Platform

FEW_TOKENS = 32
MANY_TOKENS = 512
WIDE = 16384  # outputs that fill a card in larger tiles, which take fewer instructions for each weight
SCRATCH_VALUES = 1 << 26
DEQUANTIZED_ROWS = 64
AHEAD = tl.constexpr(8)  # chunks to prefetch while the kernel before still runs


def choose_tiles(tokens: int, weight: Packed) -> GemmTiles:
    """The rule that `benchmarks/weight_only.py --sweep` found on a Hopper, but for the stages of few tokens in 4 bits.

    Six are faster for such a GEMM alone, and four in a whole layer with adapters.
    """
    nibbles, wide = PLANES[weight.code] == 4, weight.shape[0] >= WIDE
    if tokens <= 8 and nibbles:  # two warps use `mma`, and leave an SM room for the adapters' kernels
        tiles, blocks = GemmTiles(tokens=8, outputs=64, warps=2, stages=4), 448
    elif tokens <= 32:  # a weight's scales are loaded first, so it takes a deep pipeline to keep memory busy
        outputs, stages = (64, 4) if nibbles else (128, 6)
        tiles = GemmTiles(tokens=16 if tokens <= 16 else 32, outputs=outputs, warps=4, stages=stages)
        blocks = 24576 // outputs
    elif tokens <= 64 or weight.most_tokens(Platform.of(weight.words.device)) == 64:
        tiles = GemmTiles(tokens=64, outputs=128 if wide else 64, warps=4, stages=3 if wide and not nibbles else 4)
        blocks = 192
    else:
        tiles, blocks = GemmTiles(tokens=128, outputs=128, warps=8, stages=3), 96
    stage_bytes = 2 * LONGEST_CHUNK * tiles.tokens + (2 * weight.words.shape[2] + 16) * tiles.outputs
    tiles = tiles.fitted(stage_bytes, weight.words.device)
    return split_tiles(tiles, tokens, weight.shape[0], len(weight.words), blocks)


def scales_sums(tokens: int, weight: Packed) -> bool:
    """Whether it is faster to scale each group's sums than its weights. The two round differently."""
    return weight.code in TABLES and tokens <= FEW_TOKENS


def packed_gemm(x: Tensor, weight: Packed, bias: Tensor | None, semaphores: Tensor) -> Tensor:
    """As `packing.packed_gemm`."""
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    if len(x) > MANY_TOKENS:
        return dequantize_then_gemm(x, weight, bias)
    return fused_dequantize_gemm(x, weight, bias, semaphores, choose_tiles(len(x), weight), scales_sums(len(x), weight))


def fused_dequantize_gemm(
    x: Tensor, weight: Packed, bias: Tensor | None, semaphores: Tensor | None, tiles: GemmTiles,
    scale_sums: bool = False,
) -> Tensor:  # fmt: skip
    y = x.new_empty(len(x), weight.shape[0])
    weight_only_kernel[tiles.grid(*y.shape)](
        x, weight.words, weight.scales, weight.factors, bias, y, tiles.partials(y), semaphores, len(x),
        SCALE_SUMS=scale_sums, STAGES=tiles.stages, **_layout(weight), **tiles.options(), **pdl_options(x.device),
    )  # fmt: skip
    return y


def dequantize_then_gemm(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    outputs, inputs = weight.shape
    pieces = triton.cdiv(outputs * inputs, SCRATCH_VALUES)
    step = triton.cdiv(outputs, pieces * DEQUANTIZED_ROWS) * DEQUANTIZED_ROWS
    y, scratch = x.new_empty(len(x), outputs), x.new_empty(step, inputs)
    for start in range(0, outputs, step):
        rows = min(step, outputs - start)
        dequantize_kernel[len(weight.words), triton.cdiv(rows, DEQUANTIZED_ROWS)](
            weight.words, weight.scales, weight.factors, scratch, start, BLOCK_OUTPUTS=DEQUANTIZED_ROWS,
            **_layout(weight),
        )  # fmt: skip
        if bias is None:
            torch.mm(x, scratch[:rows].T, out=y[:, start : start + rows])
        else:
            torch.addmm(bias[start : start + rows], x, scratch[:rows].T, out=y[:, start : start + rows])
    return y


def _layout(weight: Packed) -> dict[str, Any]:
    _, outputs, plane = weight.words.shape
    sizes = {"OUTPUTS": outputs, "INPUTS": weight.inputs, "SPAN": weight.span, "PLANE": plane}
    return sizes | {"CODE": weight.code, "PLANES": PLANES[weight.code], "PTX": not triton.knobs.runtime.interpret}


@triton.jit
def _as_half(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def _dequantize_pairs(words: tl.tensor, scale: tl.tensor, zero: tl.tensor, n: tl.constexpr, DTYPE: tl.constexpr) -> Any:
    """4-bit integers in two instructions each, which keeps up with memory.

    Or-ed into the mantissa of 128 in bfloat16, or 1024 in float16, a code is added to that number.
    """
    if n > 0:
        words = tl.inline_asm_elementwise(f"shr.b32 $0, $1, {4 * n};", "=r,r", [words], tl.int16, True, 2)
    if tl.bfloat16 == DTYPE:
        values = tl.inline_asm_elementwise(
            """{ .reg .b32 t, one, nought; mov.b32 one, 0x3f803f80; mov.b32 nought, 0x80008000;
            lop3.b32 t, $1, 0x000f000f, 0x43004300, 0xea;
            fma.rn.bf16x2 t, t, one, $2; fma.rn.bf16x2 $0, t, $3, nought; }""",
            "=r,r,r,r", [words, (zero | 0xC300).to(tl.int16), scale.to(tl.bfloat16)], tl.bfloat16, True, 2,
        )  # fmt: skip
    else:
        values = tl.inline_asm_elementwise(
            """{ .reg .b32 t; lop3.b32 t, $1, 0x000f000f, 0x64006400, 0xea;
            add.rn.f16x2 t, t, $2; mul.rn.f16x2 $0, t, $3; }""",
            "=r,r,r,r", [words, (zero | 0xE400).to(tl.int16), scale.to(tl.float16)], tl.float16, True, 2,
        )  # fmt: skip
    return values


@triton.jit
def _dequantize_fp4_pairs(words: tl.tensor, exponent: tl.tensor, n: tl.constexpr) -> Any:
    """MXFP4 in bfloat16, in under three instructions each.

    One multiplication copies a code to both ends of a number's exponent, and a mask keeps its sign from one copy and
    the rest from the other. That is its value over 2^126, which is 0x7e80.
    """
    if n > 1:
        words = tl.inline_asm_elementwise("shr.b32 $0, $1, 8;", "=r,r", [words], tl.int16, True, 2)
    return tl.inline_asm_elementwise(
        f"""{{ .reg .b32 t, large, nought; mov.b32 large, 0x7e807e80; mov.b32 nought, 0x80008000;
        and.b32 t, $1, {0x000F000F << n % 2 * 4}; mul.lo.u32 t, t, {0x1040 >> n % 2 * 4}; and.b32 t, t, 0x81c081c0;
        fma.rn.bf16x2 t, t, large, nought; fma.rn.bf16x2 $0, t, $2, nought; }}""",
        "=r,r,r", [words, (exponent << 7).to(tl.int16)], tl.bfloat16, True, 2,
    )  # fmt: skip


@triton.jit
def _fp4_over_16384(code: tl.tensor) -> tl.tensor:
    return _as_half((code & 7) << 9 | (code & 8) << 12)


@triton.jit
def _dequantize(
    words: tl.tensor, bits: tl.tensor, factor: tl.tensor,
    n: tl.constexpr, CODE: tl.constexpr, DTYPE: tl.constexpr, PTX: tl.constexpr,
) -> Any:  # fmt: skip
    """Plane n of words [rows, plane], whose word of scales is bits [rows, 1]. No card needs FP8 units for this."""
    if CODE == "fp4":
        scale = _as_half((bits >> 8 * n & 0x7F) << 7) * (factor * 2.0**22)
        values = (_fp4_over_16384(words >> 4 * n) * scale).to(DTYPE)
    elif CODE == "mxfp4":
        exponent = bits >> 8 * n & 0xFF
        if PTX and tl.bfloat16 == DTYPE:
            values = _dequantize_fp4_pairs(words, exponent, n)
        else:
            scale = (exponent << 23).to(tl.float32, bitcast=True) * 2.0**14
            values = (_fp4_over_16384(words >> 4 * n) * scale).to(DTYPE)
    elif CODE == "fp8":
        code = words >> 8 * n
        scale = bits.to(tl.float32, bitcast=True) * 256
        values = (_as_half((code & 0x7F) << 7 | (code & 0x80) << 8) * scale).to(DTYPE)
    elif is_lookup(CODE):
        values = look_up(words, bits.to(tl.float32, bitcast=True), n, CODE, DTYPE, PTX)
    else:
        tl.static_assert(CODE == "int4" or CODE == "int8")
        scale, zero = (bits & -256).to(tl.float32, bitcast=True), bits & 0xFF
        if CODE == "int4" and PTX:
            values = _dequantize_pairs(words, scale, zero, n, DTYPE)
        else:
            code = words >> 4 * n & 0xF if CODE == "int4" else words >> 8 * n & 0xFF
            values = ((_as_half(code | 0x6400) - _as_half(zero | 0x6400)) * scale).to(DTYPE)
    return values


@triton.jit(do_not_specialize=["tokens"])
def weight_only_kernel(
    x: tl.tensor, words: tl.tensor, scales: tl.tensor, factors: tl.tensor, bias: tl.tensor, y: tl.tensor,
    partials: tl.tensor, semaphores: tl.tensor, tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, PLANE: tl.constexpr, PLANES: tl.constexpr,
    CODE: tl.constexpr, PTX: tl.constexpr, SPLITS: tl.constexpr, BLOCK_TOKENS: tl.constexpr,
    BLOCK_OUTPUTS: tl.constexpr, SCALE_SUMS: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    CHUNK: tl.constexpr = PLANE * PLANES
    CHUNKS: tl.constexpr = (INPUTS + CHUNK - 1) // CHUNK
    top, split = tl.program_id(1) * BLOCK_OUTPUTS, tl.program_id(2)
    first, last = split * CHUNKS // SPLITS, (split + 1) * CHUNKS // SPLITS
    thread = tl.arange(0, THREADS)
    early = thread < tl.minimum(last - first, AHEAD)
    starts = words + (tl.where(early, first + thread, 0) * OUTPUTS + top) * PLANE
    prefetch(starts, tl.where(early, tl.minimum(OUTPUTS - top, BLOCK_OUTPUTS) * PLANE, 0), PDL)
    output = top + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    row = output if OUTPUTS % BLOCK_OUTPUTS == 0 else tl.minimum(output, OUTPUTS - 1)
    token, place = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :], tl.arange(0, PLANE)
    factor = 1.0 if factors is None else tl.load(factors + row)
    await_inputs(PDL)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], tl.float32)
    for chunk in tl.range(first, last, num_stages=STAGES):  # so that scales which reach no dot are loaded ahead too
        block = tl.load(words + (chunk * OUTPUTS + row) * PLANE + place[None, :])
        for n in tl.static_range(PLANES):
            start = chunk * CHUNK + n * PLANE
            if n * PLANE % SPAN == 0:
                bits = tl.load(scales + start // SPAN * OUTPUTS + row)
            live = token < tokens
            if INPUTS % CHUNK != 0:
                live &= start + place[:, None] < INPUTS
            inputs = tl.load(x + token * INPUTS + start + place[:, None], live, 0.0)
            if SCALE_SUMS:
                if n * PLANE % SPAN == 0:
                    sums = tl.zeros_like(total)
                sums = tl.dot(entries(block, n, CODE, x.dtype.element_ty, PTX), inputs, sums)
                if (n + 1) * PLANE % SPAN == 0 or n == PLANES - 1:
                    total += sums * bits.to(tl.float32, bitcast=True)
            else:
                total = tl.dot(_dequantize(block, bits, factor, n, CODE, x.dtype.element_ty, PTX), inputs, total)
    store_sum(total, bias, y, partials, semaphores, token, output, tokens, OUTPUTS, SPLITS)


@triton.jit(do_not_specialize=["top"])
def dequantize_kernel(
    words: tl.tensor, scales: tl.tensor, factors: tl.tensor, out: tl.tensor, top: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPAN: tl.constexpr, PLANE: tl.constexpr, PLANES: tl.constexpr,
    CODE: tl.constexpr, PTX: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr,
) -> None:  # fmt: skip
    """The rows from `top` on go to `out`, which has room for whole blocks."""
    chunk, place = tl.program_id(0), tl.arange(0, PLANE)[None, :]
    into = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None]
    row = tl.minimum(top + into, OUTPUTS - 1)
    factor = 1.0 if factors is None else tl.load(factors + row)
    block = tl.load(words + (chunk * OUTPUTS + row) * PLANE + place)
    for n in tl.static_range(PLANES):
        start = (chunk * PLANES + n) * PLANE
        bits = tl.load(scales + start // SPAN * OUTPUTS + row)
        values = _dequantize(block, bits, factor, n, CODE, out.dtype.element_ty, PTX)
        tl.store(out + into * INPUTS + start + place, values, start + place < INPUTS)
