"""The Triton matmul for inputs and a weight of one type: INT8, FP8 or 16 bits."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.gemm.split_k import GemmTiles, store_sum
from loramux.kernels.operands import FP8_BLOCK, Input
from loramux.kernels.pdl import THREADS, await_inputs, prefetch

AHEAD = tl.constexpr(512)  # inputs of each row to prefetch while the kernel before still runs


def tiled_gemm(
    x: Input, weight: Tensor, scales: Tensor | None, bias: Tensor | None, dtype: torch.dtype,
    tiles: GemmTiles, semaphores: Tensor | None, **options: Any,
) -> Tensor:  # fmt: skip
    """As `reference.fp8_gemm`. In 16 bits, neither side has scales. In block FP8, x's are [blocks, tokens].

    With `semaphores`, the tiles may be split-K, and the kernel is compiled for the weight's shape. Without, one
    kernel serves all.
    """
    tokens, shape = len(x.values), weight.shape if semaphores is None else map(tl.constexpr, weight.shape)
    y, blocked = weight.new_empty(tokens, len(weight), dtype=dtype), scales is not None and scales.ndim == 2
    tiled_kernel[tiles.grid(*y.shape)](
        x.values, x.scales, weight, scales, bias, y, tiles.partials(y), semaphores, tokens, *shape,
        BLOCK_INPUTS=FP8_BLOCK if blocked else tiles.row_bytes // weight.itemsize, BLOCKED=blocked,
        STAGES=tiles.stages if blocked else None, **tiles.options(), **options,
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["tokens"])
def tiled_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    partials: tl.tensor, semaphores: tl.tensor, tokens: tl.tensor, outputs: tl.tensor, inputs: tl.tensor,
    SPLITS: tl.constexpr, BLOCK_TOKENS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
    BLOCKED: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """If BLOCKED, a step is one block. Naming its STAGES makes Triton load the scales ahead too."""
    SUM: tl.constexpr = tl.int32 if weight.dtype.element_ty == tl.int8 else tl.float32
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    top, split, steps = tl.program_id(1) * BLOCK_OUTPUTS, tl.program_id(2), (inputs + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    weight += top.to(tl.int64) * inputs
    row, thread = tl.arange(0, BLOCK_OUTPUTS)[:, None], tl.arange(0, THREADS)
    early = (thread < BLOCK_OUTPUTS) & (top + thread < outputs) & (tl.program_id(0) == 0)
    prefetch(weight + thread * inputs, tl.where(early, tl.minimum(inputs, AHEAD), 0), PDL)
    await_inputs(PDL)
    output, total = top + row, tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], SUM)
    for step in tl.range(split * steps // SPLITS, (split + 1) * steps // SPLITS, num_stages=STAGES):
        column = step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
        across, down = column[None, :], column[:, None]
        left = tl.load(weight + row * inputs + across, (output < outputs) & (across < inputs), 0.0)
        right = tl.load(x + token * inputs + down, (token < tokens) & (down < inputs), 0.0)
        if BLOCKED:
            scale = tl.load(x_scales + step * tokens + token, token < tokens, 0.0)
            total += tl.dot(left, right) * (scale * tl.load(weight_scales + top // BLOCK_INPUTS * steps + step))
        else:
            total = tl.dot(left, right, total, out_dtype=SUM)
    result = total.to(tl.float32)
    if weight_scales is not None and not BLOCKED:
        scale = tl.load(weight_scales + output, output < outputs, 0.0) * tl.load(x_scales + token, token < tokens, 0.0)
        result *= scale
    store_sum(result, bias, y, partials, semaphores, token, output, tokens, outputs, SPLITS)
