"""A split-K FP8 GEMM for decode, where tokens are few and the time goes to reading the weight.

The weight takes the tensor cores' long side, and its inputs are split so that every SM reads a share. Unlike
`tiled_gemm` it takes only whole tiles, so its loop needs no masks on the weight.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.gemm.split_k import store_sum
from loramux.kernels.operands import Input
from loramux.kernels.pdl import THREADS, await_inputs, pdl_options, prefetch
from loramux.kernels.tuning.fp8_gemm import Fp8Launch


def fp8_decode_gemm(
    x: Input,
    weight: Tensor,
    scales: Tensor,
    bias: Tensor | None,
    dtype: torch.dtype,
    semaphores: Tensor,
    launch: Fp8Launch,
) -> Tensor:
    """As `reference.fp8_gemm`. `semaphores` is int32 zeros, one for each block of outputs, and is left so."""
    (tokens, inputs), outputs = x.values.shape, len(weight)
    y = weight.new_empty(tokens, outputs, dtype=dtype)
    partials = weight.new_empty(launch.splits, tokens, outputs, dtype=torch.float32) if launch.splits > 1 else None
    fp8_decode_kernel[1, triton.cdiv(outputs, launch.block_outputs), launch.splits](
        x.values, x.scales, weight, scales, bias, y, partials, semaphores, tokens,
        OUTPUTS=outputs, INPUTS=inputs, SPLITS=launch.splits, ahead=launch.ahead,
        BLOCK_TOKENS=max(triton.next_power_of_2(tokens), 16),
        BLOCK_OUTPUTS=launch.block_outputs, BLOCK_INPUTS=launch.block_inputs,
        num_warps=launch.warps, num_stages=launch.stages, **pdl_options(weight.device),
    )  # fmt: skip
    return y


@triton.jit(do_not_specialize=["ahead", "tokens"])
def fp8_decode_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    partials: tl.tensor, semaphores: tl.tensor, tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr, ahead: tl.tensor,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    SHARE: tl.constexpr = INPUTS // SPLITS
    tl.static_assert(OUTPUTS % BLOCK_OUTPUTS == 0 and INPUTS % (SPLITS * BLOCK_INPUTS) == 0)
    block, split = tl.program_id(1), tl.program_id(2)
    output, token = block * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None], tl.arange(0, BLOCK_TOKENS)[None, :]
    step = split * SHARE + tl.arange(0, BLOCK_INPUTS)
    thread = tl.arange(0, THREADS)
    starts = weight + (block * BLOCK_OUTPUTS + thread) * INPUTS + split * SHARE
    prefetch(starts, tl.where(thread < BLOCK_OUTPUTS, tl.minimum(ahead, SHARE), 0), PDL)
    scale = tl.load(weight_scales + output)
    await_inputs(PDL)
    live = token < tokens
    scale *= tl.load(x_scales + token, live, 0.0)
    weights, inputs = weight + output * INPUTS + step[None, :], x + token * INPUTS + step[:, None]
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], tl.float32)
    for start in range(0, SHARE, BLOCK_INPUTS):
        total = tl.dot(tl.load(weights + start), tl.load(inputs + start, live, 0.0), total)
    store_sum(total * scale, bias, y, partials, semaphores, token, output, tokens, OUTPUTS, SPLITS)
