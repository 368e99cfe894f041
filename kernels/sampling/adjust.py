"""One pass that gives logits their biases, penalties and grammars' masks. A row pays only for those that it has."""

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs
from loramux.kernels.sampling.layout import (
    BLOCK,
    FREQUENCY,
    INF,
    IS_BIASED,
    IS_PENALIZED,
    MASK,
    PRESENCE,
    REPETITION,
    load_logits,
    readable,
    settings_of,
)


@triton.jit(do_not_specialize=["width", "draft_count", "mask_bytes"])
def adjust_kernel(  # type: ignore[no-untyped-def]
    logits, adjusted, rows, bias, seen, drafts, masks,
    logits_stride, adjusted_stride, slot_stride, width, draft_count, mask_bytes, PDL: tl.constexpr,
):  # fmt: skip
    await_inputs(PDL)
    block, row = tl.program_id(0), tl.program_id(1).to(tl.int64)
    _, slot, settings = settings_of(rows, row)
    columns = block * BLOCK + tl.arange(0, BLOCK)
    live = readable(columns, width)
    x = load_logits(logits + row * logits_stride, columns, width)
    if tl.load(settings + IS_BIASED) != 0:
        x += tl.load(bias + slot * slot_stride + columns, live, 0.0)
    if tl.load(settings + IS_PENALIZED) != 0:
        times = tl.load(seen + slot * slot_stride + columns, live, 0)
        for draft in range(draft_count):
            times += tl.where(columns == tl.load(drafts + row * draft_count + draft), 2, 0)
        if tl.max(times) > 0:  # a correctly rounded division is slow
            repetition = tl.load(settings + REPETITION)
            x = tl.where(times > 0, tl.where(x > 0, tl.div_rn(x, repetition), x * repetition), x)
            x -= (times >> 1).to(tl.float32) * tl.load(settings + FREQUENCY)
            x -= tl.where(times > 1, tl.load(settings + PRESENCE), 0.0)
    mask = tl.load(settings + MASK).to(tl.int64)
    if mask >= 0:
        octets = block * (BLOCK // 8) + tl.arange(0, BLOCK // 8)
        bits = tl.load(masks + mask * mask_bytes + octets, octets < mask_bytes, 0).to(tl.int32)
        x = tl.where(tl.reshape(bits[:, None] >> tl.arange(0, 8)[None, :], [BLOCK]) & 1 != 0, x, -INF)
    tl.store(adjusted + row * adjusted_stride + columns, x, live)
