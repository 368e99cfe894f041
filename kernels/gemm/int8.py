"""The INT8 GEMM (W8A8) on the GPU. Its inputs are quantized with a scale for each token."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.gemm.split_k import GemmTiles, split_tiles
from loramux.kernels.gemm.tiled import tiled_gemm
from loramux.kernels.operands import INT8_MAX, SMALLEST_PEAK, Input


def choose_tiles(tokens: int, weight: Tensor) -> GemmTiles:
    if tokens <= 32:
        tiles = GemmTiles(tokens=16 if tokens <= 16 else 32, outputs=64, warps=4, stages=4)
    elif tokens <= 256:
        tiles = GemmTiles(tokens=64, outputs=128, warps=4, stages=3)
    else:
        tiles = GemmTiles(tokens=128, outputs=128, warps=8, stages=3)
    (outputs, inputs), blocks = weight.shape, 384 if tokens <= 32 else 96
    return tiles if tokens > 256 else split_tiles(tiles, tokens, outputs, triton.cdiv(inputs, tiles.row_bytes), blocks)


def int8_gemm(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, semaphores: Tensor) -> Tensor:
    """As `reference.int8_gemm`."""
    tiles = choose_tiles(len(x), weight)
    return tiled_gemm(quantize_int8(x), weight, scales, bias, x.dtype, tiles, semaphores, PDL=False)


def quantize_int8(x: Tensor) -> Input:
    """As `reference.quantize_int8`."""
    (tokens, inputs), scales = x.shape, x.new_empty(len(x), dtype=torch.float32)
    rounded = x.new_empty(x.shape, dtype=torch.int8)
    quantize_int8_kernel[(tokens,)](
        x.contiguous(), rounded, scales, INPUTS=inputs, BLOCK=triton.next_power_of_2(inputs),
        FLOOR=SMALLEST_PEAK, STEP=1 / INT8_MAX, num_warps=8,
    )  # fmt: skip
    return Input(rounded, scales)


@triton.jit
def quantize_int8_kernel(
    x: tl.tensor, out: tl.tensor, scales: tl.tensor,
    INPUTS: tl.constexpr, BLOCK: tl.constexpr, FLOOR: tl.constexpr, STEP: tl.constexpr,
) -> None:  # fmt: skip
    token, column = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    row = tl.load(x + token * INPUTS + column, column < INPUTS, 0.0).to(tl.float32)
    scale = tl.maximum(tl.max(tl.abs(row)), FLOOR) * STEP
    # Adding 1.5 * 2**23 rounds half to even, and leaves the integer in the lowest bits.
    rounded = (tl.div_rn(row, scale) + 12582912.0).to(tl.int32, bitcast=True).to(tl.int8)
    tl.store(out + token * INPUTS + column, rounded, column < INPUTS)
    tl.store(scales + token, scale)
