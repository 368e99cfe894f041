"""One kernel from the QKV GEMM to attention: the LoRA epilogue, the heads' norms, RoPE, and the write to the KV cache.

What a model does not have is left out when the kernel is compiled.
"""

import triton
import triton.language as tl

from loramux.kernels.elementwise.quantization import FP8_MAX
from loramux.kernels.lora.epilogue import NO_LORA, Epilogue, clear_shrunk, load_finished, open_row
from loramux.kernels.lora.lookup import NORM, locate, read_field
from loramux.kernels.operands import HeadLayout, OutputNorm, Product, QkvTarget, with_scales
from loramux.kernels.pdl import await_inputs, pdl_options

COLUMNS, WARPS = 8192, 8  # for a thread block


def rope(
    product: Product, head_norm: OutputNorm | None, heads: HeadLayout, to: QkvTarget, epilogue: Epilogue = NO_LORA
) -> None:
    """As `reference.rope`. Gates stay in y, with the scales and the epilogue applied."""
    y, *scales = with_scales(product)
    kv_heads, padded = to.cache.shape[-2:]
    weight, eps, _, bare, _, start = head_norm or (None, 0.0, (), 0, False, 0)
    growth, span = heads.query_growth or (0.0, 0)
    pairs = triton.next_power_of_2(padded // 2)
    together = max(COLUMNS // (2 * pairs), 1)
    rope_kernel[len(y), triton.cdiv(y.shape[1] // heads.width, together)](
        *epilogue, y, *scales, weight, eps, to.cos_sin, to.positions, to.slots, to.queries, *to.cache,
        1 / heads.key_scale, 1 / heads.value_scale,
        HEADS=to.queries.shape[1], KV_HEADS=kv_heads, WIDTH=heads.width, PADDED=padded, HALF=to.cos_sin.shape[1] // 2,
        INTERLEAVED=heads.interleaved, GATED=heads.gated, NORM_VALUES=bare > 0, START=start, GROWTH=growth, SPAN=span,
        BLOCK_HEADS=together, BLOCK_PAIRS=pairs, num_warps=WARPS, **pdl_options(y.device),
    )  # fmt: skip


@triton.jit
def _pair_columns(
    pair: tl.tensor, WIDTH: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr, INTERLEAVED: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Each pair's first column in its head, and the distance to its second.

    The HALF pairs that rotate come first. The columns that do not rotate follow in pairs too, and then the padding.
    """
    if INTERLEAVED:
        first, apart = 2 * pair, 1
    else:
        first, apart = pair, HALF
        if 2 * HALF < WIDTH:
            first, apart = tl.where(pair < HALF, first, HALF + pair), tl.where(pair < HALF, apart, WIDTH // 2 - HALF)
        if WIDTH < PADDED:
            first = tl.where(pair < WIDTH // 2, first, WIDTH // 2 + pair)
            apart = tl.where(pair < WIDTH // 2, apart, (PADDED - WIDTH) // 2)
    return first, apart


@triton.jit
def _store_pairs(at: tl.tensor, apart: tl.tensor, low: tl.tensor, high: tl.tensor, mask: tl.tensor) -> None:
    tl.store(at, low.to(at.dtype.element_ty), mask)
    tl.store(at + apart, high.to(at.dtype.element_ty), mask)


@triton.jit(do_not_specialize=["linear", "next_linear"])
def rope_kernel(
    header: tl.tensor, arena: tl.tensor, shrunk: tl.tensor, delta: tl.tensor, linear: tl.tensor, next_linear: tl.tensor,
    y: tl.tensor, token_scales: tl.tensor, output_scales: tl.tensor, weight: tl.tensor, eps: float,
    cos_sin: tl.tensor, positions: tl.tensor, slots: tl.tensor,
    queries: tl.tensor, keys: tl.tensor, values: tl.tensor, key_gain: float, value_gain: float,
    HEADS: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PADDED: tl.constexpr, HALF: tl.constexpr,
    INTERLEAVED: tl.constexpr, GATED: tl.constexpr, NORM_VALUES: tl.constexpr, START: tl.constexpr,
    GROWTH: tl.constexpr, SPAN: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_PAIRS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    STEP: tl.constexpr = 2 if GATED else 1  # between queries, in heads
    KEYS: tl.constexpr = STEP * HEADS  # the first head of y that holds keys, and likewise for the next
    VALUES: tl.constexpr = KEYS + KV_HEADS
    OUTPUTS: tl.constexpr = (VALUES + KV_HEADS) * WIDTH
    row, pair = tl.program_id(0), tl.arange(0, BLOCK_PAIRS)[None, :]
    head = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS)[:, None]
    first, apart = _pair_columns(pair, WIDTH, PADDED, HALF, INTERLEAVED)
    is_query, is_key = (head < KEYS) & (head % STEP == 0), (head >= KEYS) & (head < VALUES)
    is_value, inside = (head >= VALUES) & (head < VALUES + KV_HEADS), (head < VALUES + KV_HEADS) & (pair < WIDTH // 2)
    lora, position, slot = open_row(header), tl.load(positions + row), tl.load(slots + row).to(tl.int64)
    if weight is not None:
        in_weight, weighted = tl.where(is_key, WIDTH, 0) + first, inside & (is_query | is_key)
        low_gain, high_gain = (
            tl.load(weight + in_weight, weighted, 1.0),
            tl.load(weight + in_weight + apart, weighted, 1.0),
        )
    await_inputs(PDL)
    cos_at = cos_sin + position * 2 * HALF + pair
    cos, sin = tl.load(cos_at, pair < HALF, 1.0), tl.load(cos_at + HALF, pair < HALF, 0.0)
    own = 0 if arena is None or weight is None else read_field(arena, lora.adapter, linear, NORM)
    low, high = load_finished(
        y, delta, head * WIDTH + first, apart, inside, lora, arena, linear, OUTPUTS, token_scales, output_scales
    )
    clear_shrunk(shrunk, lora)
    if GATED and (delta is not None or token_scales is not None):
        _store_pairs(y + row * OUTPUTS + head * WIDTH + first, apart, low, high, inside & (head < KEYS) & ~is_query)
    if weight is not None:
        if arena is not None and own != 0:
            gains = locate(arena, lora.adapter, own, low_gain.dtype) + START + in_weight
            low_gain, high_gain = tl.load(gains, weighted, 1.0), tl.load(gains + apart, weighted, 1.0)
        scale = tl.rsqrt(tl.sum(low * low + high * high, 1)[:, None] / WIDTH + eps)
        if not NORM_VALUES:
            scale = tl.where(is_value, 1.0, scale)
        low, high = low * scale * low_gain, high * scale * high_gain
    cos, sin, stored = tl.where(is_value, 1.0, cos), tl.where(is_value, 0.0, sin), pair < PADDED // 2
    low, high = low * cos - high * sin, high * cos + low * sin
    if SPAN > 0:
        grown = tl.where(is_query, 1 + GROWTH * tl.log((1 + position // SPAN).to(tl.float32)), 1.0)
        low, high = low * grown, high * grown
    _store_pairs(queries + (row * HEADS + head // STEP) * PADDED + first, apart, low, high, stored & is_query)
    if keys.dtype.element_ty == tl.float8e4nv:
        gain = tl.where(is_value, value_gain, key_gain)
        low, high = tl.clamp(low * gain, -FP8_MAX, FP8_MAX), tl.clamp(high * gain, -FP8_MAX, FP8_MAX)
    _store_pairs(keys + (slot * KV_HEADS + head - KEYS) * PADDED + first, apart, low, high, stored & is_key)
    _store_pairs(values + (slot * KV_HEADS + head - VALUES) * PADDED + first, apart, low, high, stored & is_value)
