"""The block FP8 GEMM (W8A8) on the GPU. Its inputs are quantized to FP8 in blocks, as its weight is."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.elementwise.quantization import fp8_scale
from loramux.kernels.gemm.split_k import GemmTiles, split_tiles
from loramux.kernels.gemm.tiled import tiled_gemm
from loramux.kernels.gemm.weight_only import WIDE
from loramux.kernels.operands import FP8_BLOCK, Input
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.platform import Platform

MANY_TOKENS = 64  # above it, cuBLAS is faster
ALIGNED = 4  # cuBLAS wants a multiple of so many tokens, and of so many blocks across a weight
ROUNDED = 16  # blocks of one token to a thread block


def choose_tiles(tokens: int, weight: Tensor) -> GemmTiles:
    """The rule that `benchmarks/block_fp8.py --sweep` found on an H100."""
    rows, blocks = max(triton.next_power_of_2(tokens), 16), 192
    if tokens > MANY_TOKENS:
        tiles, blocks = GemmTiles(tokens=128, outputs=128, warps=8, stages=4), 96
    elif len(weight) >= WIDE:
        tiles = GemmTiles(tokens=rows, outputs=128, warps=4, stages=4)
    else:
        tiles = GemmTiles(tokens=rows, outputs=64, warps=4, stages=6)
    tiles = tiles.fitted((tiles.tokens + tiles.outputs) * FP8_BLOCK, weight.device)
    return split_tiles(tiles, tokens, len(weight), weight.shape[1] // FP8_BLOCK, blocks)


def block_fp8_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, semaphores: Tensor) -> Tensor:
    """As `reference.block_fp8_gemm`."""
    if x.is_cuda and Platform.of(x.device).is_hopper and len(x) > MANY_TOKENS and scales.shape[1] % ALIGNED == 0:
        return with_cublas(x, weight, scales, bias)
    tiles = choose_tiles(len(x), weight)
    return tiled_gemm(quantize_blocks(x), weight, scales, bias, x.dtype, tiles, semaphores, **pdl_options(x.device))


def with_cublas(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    values, x_scales = quantize_blocks(x, spare=-len(x) % ALIGNED)
    assert x_scales is not None
    y = torch._scaled_mm(values, weight.T, x_scales.T, scales.T, out_dtype=x.dtype)[: len(x)]
    return y if bias is None else y.add_(bias)


def quantize_blocks(x: Tensor, spare: int = 0) -> Input:
    """The scales are [blocks, rows]. So many `spare` rows follow the tokens', unwritten."""
    rows, blocks = len(x) + spare, x.shape[1] // FP8_BLOCK
    out = Input(
        x.new_empty(rows, x.shape[1], dtype=torch.float8_e4m3fn), x.new_empty(blocks, rows, dtype=torch.float32)
    )
    quantize_blocks_kernel[len(x), triton.cdiv(blocks, ROUNDED)](
        x.contiguous(), *out, rows, BLOCKS=blocks, SPAN=FP8_BLOCK, ROUNDED=ROUNDED, **pdl_options(x.device)
    )
    return out


@triton.jit(do_not_specialize=["rows"])
def quantize_blocks_kernel(
    x: tl.tensor, values: tl.tensor, scales: tl.tensor, rows: tl.tensor,
    BLOCKS: tl.constexpr, SPAN: tl.constexpr, ROUNDED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    token, block = tl.program_id(0), tl.program_id(1) * ROUNDED + tl.arange(0, ROUNDED)[:, None]
    at, inside = (token * BLOCKS + block) * SPAN + tl.arange(0, SPAN)[None, :], block < BLOCKS
    await_inputs(PDL)
    runs = tl.load(x + at, inside, 0.0).to(tl.float32)
    scale = fp8_scale(tl.max(tl.abs(runs), 1, keep_dims=True))
    tl.store(scales + block * rows + token, scale, inside)
    tl.store(values + at, (runs * (1 / scale)).to(values.dtype.element_ty), inside)
