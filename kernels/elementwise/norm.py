"""RMSNorm kernels, each fused with the LoRA epilogue of the GEMM whose output it reads."""

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.elementwise.quantization import new_input, row_options, store_input
from loramux.kernels.lora.epilogue import NO_LORA, Epilogue, clear_shrunk, load_finished, open_row
from loramux.kernels.lora.lookup import NORM, locate, norm_weight, read_field
from loramux.kernels.operands import Input, Norm, OutputNorm, Product, Unscaled, values_of, with_scales
from loramux.kernels.pdl import await_inputs, pdl_options

COLUMNS = 2048  # for a thread block, where no norm needs more of them together


def add_norm(
    y: Product, output_norm: OutputNorm | None, hidden: Tensor, norm: Norm, fp8: bool, epilogue: Epilogue = NO_LORA,
    unquantized: Tensor | None = None,
) -> Input:  # fmt: skip
    """As `reference.add_norm`. The output norm is over a whole row."""
    out = new_input(hidden, hidden.shape[1], fp8)
    weight, eps, start = (output_norm.weight, output_norm.eps, output_norm.start) if output_norm else (None, 0.0, 0)
    add_norm_kernel[(len(hidden),)](
        *epilogue, *with_scales(y), weight, eps, hidden, *norm, *out, unquantized,
        START=start, **row_options(hidden, hidden.shape[1]),
    )  # fmt: skip
    return out


def scaled(y: Product) -> Tensor:
    if isinstance(y, Unscaled):
        finish(y, None)
    return values_of(y)


def finish(product: Product, norm: OutputNorm | None, epilogue: Epilogue = NO_LORA) -> None:
    """Apply any scales, the epilogue and then `reference.normalize_output`, in place."""
    y, *scales = with_scales(product)
    weight, eps, groups, bare, gated, start = norm or (None, 0.0, (0,), 0, False, 0)
    width = COLUMNS if weight is None else weight.shape[1]
    block = triton.next_power_of_2(width)
    together = max(COLUMNS // block, 1)
    finish_kernel[(len(y), triton.cdiv(y.shape[1], together * width))](
        *epilogue, y, *scales, weight, eps, START=start, OUTPUTS=y.shape[1], WIDTH=width, FIRST=groups[0],
        NORMED=sum(groups), LAST=len(groups) - 1, BARE=bare, GATED=gated, GROUPS=together, BLOCK=block,
        num_warps=min(together * block // 512, 32), **pdl_options(y.device),
    )  # fmt: skip


@triton.jit(do_not_specialize=["linear", "next_linear"])
def add_norm_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, linear: tl.tensor, next_linear: tl.tensor,
    y: tl.tensor, token_scales: tl.tensor, output_scales: tl.tensor, y_weight: tl.tensor, y_eps: float,
    hidden: tl.tensor, weight: tl.tensor, eps: float, values: tl.tensor, scales: tl.tensor, unquantized: tl.tensor,
    START: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """The base's weights are loaded before the wait. The few adapters that have their own load those after it."""
    column = tl.arange(0, BLOCK)
    at, inside = tl.program_id(0) * WIDTH + column, column < WIDTH
    lora, gain = open_row(header), tl.load(weight + column, inside, 0.0)
    if y_weight is not None:
        y_gain = tl.load(y_weight + column, inside, 0.0)
    await_inputs(PDL)
    before = tl.load(hidden + at, inside, 0.0)
    own = 0 if arena is None else read_field(arena, lora.adapter, next_linear, NORM)
    y_own = 0 if arena is None or y_weight is None else read_field(arena, lora.adapter, linear, NORM)
    added, _ = load_finished(y, delta, column, 0, inside, lora, arena, linear, WIDTH, token_scales, output_scales)
    if y_weight is not None:
        if arena is not None and y_own != 0:
            y_gain = tl.load(locate(arena, lora.adapter, y_own, y_gain.dtype) + START + column, inside, 0.0)
        added *= tl.rsqrt(tl.sum(added * added) / WIDTH + y_eps) * y_gain
    if arena is not None and own != 0:
        gain = tl.load(locate(arena, lora.adapter, own, gain.dtype) + column, inside, 0.0)
    after = (before.to(tl.float32) + added).to(before.dtype)
    tl.store(hidden + at, after, inside)
    clear_shrunk(shrunk, lora)
    x = after.to(tl.float32)
    store_input(x * tl.rsqrt(tl.sum(x * x) / WIDTH + eps) * gain, values, scales, unquantized, WIDTH, BLOCK)


@triton.jit(do_not_specialize=["linear", "next_linear"])
def finish_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, linear: tl.tensor, next_linear: tl.tensor,
    y: tl.tensor, token_scales: tl.tensor, output_scales: tl.tensor, weight: tl.tensor, eps: float,
    START: tl.constexpr, OUTPUTS: tl.constexpr, WIDTH: tl.constexpr,
    FIRST: tl.constexpr, NORMED: tl.constexpr, BARE: tl.constexpr, GROUPS: tl.constexpr, BLOCK: tl.constexpr,
    LAST: tl.constexpr, GATED: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    group, place = tl.program_id(1) * GROUPS + tl.arange(0, GROUPS)[:, None], tl.arange(0, BLOCK)[None, :]
    column = group * WIDTH + place
    lora, inside = open_row(header), (place < WIDTH) & (column < OUTPUTS)
    await_inputs(PDL)
    x, _ = load_finished(y, delta, column, 0, inside, lora, arena, linear, OUTPUTS, token_scales, output_scales)
    clear_shrunk(shrunk, lora)
    if weight is not None:
        if arena is not None:
            weight = norm_weight(arena, lora.adapter, linear, weight, START)
        of_weight = tl.minimum(tl.maximum(group - FIRST + 1, 0), LAST)
        gain = tl.load(weight + of_weight * WIDTH + place, inside & (group < NORMED), 1.0)
        normed = x * tl.rsqrt(tl.sum(x * x, 1)[:, None] / WIDTH + eps) * gain.to(tl.float32)
        if GATED:
            normed = tl.where((group < FIRST) & (group % 2 == 1), x, normed)
        x = tl.where(group < NORMED + BARE, normed, x)
    tl.store(y + tl.program_id(0) * OUTPUTS + column, x.to(y.dtype.element_ty), inside)
