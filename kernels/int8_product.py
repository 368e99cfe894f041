"""The product of INT8 weights with inputs that are rounded to INT8, with a scale for each token, on the GPU."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.operands import INT8_MAX, SMALLEST_PEAK
from loramux.kernels.splitting import Tiles, split_tiles, store_sum

BLOCK_INPUTS = 128


def choose_tiles(tokens: int, weight: Tensor) -> Tiles:
    if tokens <= 32:
        tiles = Tiles(16 if tokens <= 16 else 32, 64, 1, warps=4, stages=4)
    else:
        tiles = Tiles(64, 128, 1, warps=4, stages=3) if tokens <= 256 else Tiles(128, 128, 1, warps=8, stages=3)
    outputs, inputs = weight.shape
    return tiles if tokens > 256 else split_tiles(tiles, tokens, outputs, triton.cdiv(inputs, BLOCK_INPUTS))


def int8_product(x: Tensor, weight: Tensor, scales: Tensor, bias: Tensor | None, arrivals: Tensor) -> Tensor:
    """As `reference.int8_product`."""
    (tokens, inputs), outputs, tiles = x.shape, len(weight), choose_tiles(len(x), weight)
    rounded, x_scales = x.new_empty(x.shape, dtype=torch.int8), x.new_empty(tokens, dtype=torch.float32)
    round_int8_kernel[(tokens,)](
        x.contiguous(), rounded, x_scales, INPUTS=inputs, BLOCK=triton.next_power_of_2(inputs),
        FLOOR=SMALLEST_PEAK, STEP=1 / INT8_MAX, num_warps=8,
    )  # fmt: skip
    y = x.new_empty(tokens, outputs)
    int8_kernel[tiles.grid(tokens, outputs)](
        rounded, x_scales, weight, scales, bias, y, tiles.shares(y), arrivals, tokens,
        OUTPUTS=outputs, INPUTS=inputs, BLOCK_INPUTS=BLOCK_INPUTS, **tiles.options(),
    )  # fmt: skip
    return y


@triton.jit
def round_int8_kernel(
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


@triton.jit(do_not_specialize=["tokens"])
def int8_kernel(
    x: tl.tensor, x_scales: tl.tensor, weight: tl.tensor, weight_scales: tl.tensor, bias: tl.tensor, y: tl.tensor,
    shares: tl.tensor, arrivals: tl.tensor, tokens: tl.tensor,
    OUTPUTS: tl.constexpr, INPUTS: tl.constexpr, SPLITS: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr, BLOCK_OUTPUTS: tl.constexpr, BLOCK_INPUTS: tl.constexpr,
) -> None:  # fmt: skip
    STEPS: tl.constexpr = (INPUTS + BLOCK_INPUTS - 1) // BLOCK_INPUTS
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[None, :]
    output, split = tl.program_id(1) * BLOCK_OUTPUTS + tl.arange(0, BLOCK_OUTPUTS)[:, None], tl.program_id(2)
    total = tl.zeros([BLOCK_OUTPUTS, BLOCK_TOKENS], tl.int32)
    for step in range(split * STEPS // SPLITS, (split + 1) * STEPS // SPLITS):
        column = step * BLOCK_INPUTS + tl.arange(0, BLOCK_INPUTS)
        across, down = column[None, :], column[:, None]
        weights = tl.load(weight + output * INPUTS + across, (output < OUTPUTS) & (across < INPUTS), 0)
        inputs = tl.load(x + token * INPUTS + down, (token < tokens) & (down < INPUTS), 0)
        total = tl.dot(weights, inputs, total, out_dtype=tl.int32)
    scale = tl.load(weight_scales + output, output < OUTPUTS, 0.0) * tl.load(x_scales + token, token < tokens, 0.0)
    store_sum(total.to(tl.float32) * scale, bias, y, shares, arrivals, token, output, tokens, OUTPUTS, SPLITS)
