"""Batch-invariant GEMMs, for `--deterministic`: a row's result does not depend on how many rows there are.

Each sum takes its inputs in rising order, on one kind of tensor core instruction, and is never split. That leaves the
tiles free to follow the step, so long as they have 64 outputs or more: with fewer, a Hopper takes another instruction.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from loramux.kernels.gemm.block_fp8 import quantize_blocks
from loramux.kernels.gemm.int8 import quantize_int8
from loramux.kernels.gemm.packing import Packed
from loramux.kernels.gemm.split_k import GemmTiles
from loramux.kernels.gemm.tiled import tiled_gemm
from loramux.kernels.gemm.weight_only import fused_dequantize_gemm
from loramux.kernels.operands import Input
from loramux.kernels.pdl import pdl_options

NARROW = 8192  # a weight with fewer outputs fills a card only in small tiles

# Up to so many tokens, for a narrow weight and for a wide one. `benchmarks/batch_invariant.py` times the candidates.
# Each limit is the size of a CUDA graph, so all are compiled at start.
TILES = {
    16: [GemmTiles(tokens=16, outputs=64, warps=4, stages=5, row_bytes=256)] * 2,
    32: [GemmTiles(tokens=32, outputs=64, warps=4, stages=4, row_bytes=256)] * 2,
    64: [
        GemmTiles(tokens=32, outputs=64, warps=4, stages=4, row_bytes=256),
        GemmTiles(tokens=64, outputs=64, warps=4, stages=5, row_bytes=256),
    ],
    128: [GemmTiles(tokens=64, outputs=64, warps=4, stages=6), GemmTiles(tokens=128, outputs=64, warps=4, stages=4)],
    256: [GemmTiles(tokens=128, outputs=64, warps=4, stages=4), GemmTiles(tokens=128, outputs=128, warps=8, stages=3)],
    512: [GemmTiles(tokens=128, outputs=128, warps=8, stages=3)] * 2,
}
LARGEST = GemmTiles(tokens=256, outputs=128, warps=8, stages=4)
HEAD = GemmTiles(tokens=64, outputs=128, warps=4, stages=4)  # for any number of rows, as it runs outside the graphs


def choose_tiles(tokens: int, outputs: int) -> GemmTiles:
    return next((pair[outputs >= NARROW] for most, pair in TILES.items() if tokens <= most), LARGEST)


def gemm(
    x: Input,
    weight: Tensor,
    scales: Tensor | None,
    bias: Tensor | None,
    dtype: torch.dtype,
    tiles: GemmTiles | None = None,
) -> Tensor:
    """As `tiled_gemm`."""
    tiles = tiles or choose_tiles(len(x.values), len(weight))
    tiles = tiles.fitted((tiles.tokens + tiles.outputs) * tiles.row_bytes, weight.device)
    return tiled_gemm(x, weight, scales, bias, dtype, tiles, None, enable_fp_fusion=False, **pdl_options(weight.device))


def dense(weight: Tensor, bias: Tensor | None) -> Callable[[Tensor], Tensor]:
    return lambda x: gemm(Input(x.contiguous()), weight, None, bias, x.dtype)


def head(x: Tensor, weight: Tensor, dtype: torch.dtype) -> Tensor:
    return gemm(Input(x), weight, None, None, dtype, HEAD)


def int8(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    return gemm(quantize_int8(x), weight, scales, bias, x.dtype)


def block_fp8(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None) -> Tensor:
    if len(x) > 128:
        tiles = GemmTiles(tokens=128, outputs=128, warps=8, stages=4)
    else:
        tiles = GemmTiles(tokens=16 if len(x) <= 16 else 64, outputs=64, warps=4, stages=6)
    return gemm(quantize_blocks(x), weight, scales, bias, x.dtype, tiles)


def packed(x: Tensor, weight: Packed, bias: Tensor | None) -> Tensor:
    if len(x) > 128 or (len(x) > 32 and weight.shape[0] >= NARROW):
        tiles = GemmTiles(tokens=64, outputs=128, warps=4, stages=3)
    else:
        tiles = GemmTiles(tokens=16 if len(x) <= 16 else 32, outputs=64, warps=4, stages=4)
    x = x.contiguous() if weight.order is None else x.index_select(1, weight.order)
    return fused_dequantize_gemm(x, weight, bias, None, tiles)
