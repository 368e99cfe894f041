"""The LoRA epilogue, which *finishes* a GEMM's output y: gain·(y + delta) + bias, for each token's adapter.

It has no kernel of its own. Whichever per-token kernel reads y next applies it on the way.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.lora import tiles
from loramux.kernels.lora.lookup import BIAS, GAIN, MAX_SLICES, locate, read_field

HEADER, STRIDE = tl.constexpr(tiles.HEADER), tl.constexpr(tiles.STRIDE)
FIXED_POINT = tl.constexpr(float(1 << 32))  # a one in `shrunk`


class Epilogue(NamedTuple):
    """The first arguments of a kernel that applies the epilogue. Either linear layer may be -1, for none."""

    header: Tensor | None  # as in `sgmv.SgmvPlan`
    arena: Tensor | None
    shrunk: Tensor | None
    delta: Tensor | None  # shaped as y
    linear: int  # the one that gave y, as its row in the adapter's table
    next_linear: int  # whose norm, if it has one, comes next


NO_LORA = Epilogue(None, None, None, None, -1, -1)


class LoraRow(NamedTuple):
    """What a thread block knows of its token."""

    adapter: tl.tensor
    sums: tl.tensor  # how many the row has in `shrunk`


@triton.jit
def open_row(header: tl.tensor) -> LoraRow:
    lora = LoraRow(-1, 0)
    if header is not None:
        lora = LoraRow(tl.load(header + HEADER + tl.program_id(0)), tl.load(header + STRIDE) * MAX_SLICES)
    return lora


@triton.jit
def load_finished(
    y: tl.tensor, delta: tl.tensor, column: tl.tensor, apart: tl.tensor, inside: tl.tensor, lora: LoraRow,
    arena: tl.tensor, linear: tl.tensor, OUTPUTS: tl.constexpr,
    token_scales: tl.tensor = None, output_scales: tl.tensor = None,
) -> tuple[tl.tensor, tl.tensor]:  # fmt: skip
    """Those columns of this block's row in float32, and the ones that lie `apart` from them. y may be `Unscaled`.

    The row's loads come first, so that they are under way while the adapter's table is looked up.
    """
    at = tl.program_id(0) * OUTPUTS + column
    near, far = tl.load(y + at, inside, 0.0), tl.load(y + at + apart, inside, 0.0)
    if delta is not None:
        near_delta, far_delta = tl.load(delta + at, inside, 0.0), tl.load(delta + at + apart, inside, 0.0)
    near, far = near.to(tl.float32), far.to(tl.float32)
    if token_scales is not None:  # every row reads the outputs' scales, so they are to stay in the L1 cache
        scale, scales = tl.load(token_scales + tl.program_id(0)), output_scales + column
        near *= scale * tl.load(scales, inside, 0.0, eviction_policy="evict_last")
        far *= scale * tl.load(scales + apart, inside, 0.0, eviction_policy="evict_last")
    if delta is not None:
        gain, bias = read_field(arena, lora.adapter, linear, GAIN), read_field(arena, lora.adapter, linear, BIAS)
        written = (lora.adapter >= 0) & (linear >= 0)
        near, far = near + tl.where(written, near_delta, 0.0), far + tl.where(written, far_delta, 0.0)
        if gain != 0:
            gains = locate(arena, lora.adapter, gain, tl.float32) + column
            near, far = near * tl.load(gains, inside, 0.0), far * tl.load(gains + apart, inside, 0.0)
        if bias != 0:
            biases = locate(arena, lora.adapter, bias, tl.float32) + column
            near, far = near + tl.load(biases, inside, 0.0), far + tl.load(biases + apart, inside, 0.0)
    return near, far


@triton.jit
def clear_shrunk(shrunk: tl.tensor, lora: LoraRow) -> None:
    """Ready the row's sums for the next shrink."""
    if shrunk is not None:
        for start in range(tl.program_id(1) * 256, lora.sums, tl.num_programs(1) * 256):
            at = start + tl.arange(0, 256)
            tl.store(shrunk + tl.program_id(0) * lora.sums + at, 0, at < lora.sums)
