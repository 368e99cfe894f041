"""The Triton kernels of paged attention: flash attention for each item of a work list, and the merge of split rows.

A thread block's rows are the heads that share a KV head, for each of its item's tokens. It takes keys in steps that
start at multiples of their size, lowest first. A step that a row cannot see multiplies its sums by one and adds zero,
so a row that is not split has the same bits in any item. Scores and log-sum-exps are in base 2.
"""

import math

import triton
import triton.language as tl

from loramux.kernels.pdl import await_inputs

# The work list is int32: a header, and then the tables of `WorkList`, with each element's fields side by side.
HEADER, ITEM_FIELDS, ENTRY_FIELDS, MERGE_FIELDS = map(tl.constexpr, (4, 6, 4, 3))
MERGES_AT, MERGES = map(tl.constexpr, range(2))
FIRST_ENTRY, TOKENS, LOW, HIGH, FIRST_PAGE, PIECE = map(tl.constexpr, range(6))
ROW, POSITION, SEQUENCE, SLOT = map(tl.constexpr, range(4))
FIRST_SLOT, SLOTS = map(tl.constexpr, (1, 2))
LOG2_E = tl.constexpr(math.log2(math.e))
NO_PEAK = tl.constexpr(-1e30)  # finite, so that a row which has seen no key yet makes no NaN
FEW_ROWS, FEW_STAGES = tl.constexpr(16), tl.constexpr(3)  # of the smaller tile, for an item with a token or a few


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["pages", "behind"])
def attention_kernel(
    work: tl.tensor, pages: tl.tensor, behind: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, partials: tl.tensor, totals: tl.tensor,
    window: tl.tensor, scale: float, cap: tl.tensor, value_scale: float,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, FEW_KEYS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    PARTS: tl.constexpr = WIDTH // VALUES
    item = work + HEADER + tl.program_id(0) // (PARTS * KV_HEADS) * ITEM_FIELDS
    tokens, low, high = tl.load(item + TOKENS), tl.load(item + LOW), tl.load(item + HIGH)
    entries, piece = work + tl.load(item + FIRST_ENTRY), tl.load(item + PIECE)
    kv_head = tl.program_id(0) // PARTS % KV_HEADS
    pages, keys, values = pages + tl.load(item + FIRST_PAGE), keys + kv_head * WIDTH, values + kv_head * WIDTH
    if tokens == 0:
        return
    if FEW_KEYS > 0 and tokens * GROUP <= FEW_ROWS:
        _attend(
            entries, tokens, low, high, piece, kv_head, pages, behind, queries, keys, values, sinks, out,
            partials, totals, window, scale, cap, value_scale,
            GROUP, KV_HEADS, WIDTH, PAGE, PAGE_STRIDE, FEW_ROWS, FEW_KEYS, VALUES, FEW_STAGES, PDL,
        )  # fmt: skip
    else:
        _attend(
            entries, tokens, low, high, piece, kv_head, pages, behind, queries, keys, values, sinks, out,
            partials, totals, window, scale, cap, value_scale,
            GROUP, KV_HEADS, WIDTH, PAGE, PAGE_STRIDE, ROWS, KEYS, VALUES, None, PDL,
        )  # fmt: skip


@triton.jit
def _attend(
    entries: tl.tensor, tokens: tl.tensor, low: tl.tensor, high: tl.tensor, piece: tl.tensor,
    kv_head: tl.tensor, pages: tl.tensor, behind: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor,
    sinks: tl.tensor, out: tl.tensor, partials: tl.tensor, totals: tl.tensor,
    window: tl.tensor, scale: float, cap: tl.tensor, value_scale: float,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr, PAGE_STRIDE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, STAGES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    HEADS: tl.constexpr = KV_HEADS * GROUP
    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    entry, live = entries + token * ENTRY_FIELDS, token < tokens
    row, position = tl.load(entry + ROW, live, 0) * HEADS + head, tl.load(entry + POSITION, live, -1)
    if behind is not None:
        position -= tl.load(behind + tl.load(entry + SEQUENCE, live, 0), live, 0)
        high = tl.minimum(high, tl.max(position) + 1)
    column = tl.arange(0, WIDTH)[None, :]
    own = tl.program_id(0) % (WIDTH // VALUES) * VALUES + tl.arange(0, VALUES)[None, :]
    first = low // KEYS * KEYS + tl.arange(0, KEYS)
    coming = tl.load(pages + first // PAGE, (first >= low) & (first < high), 0)
    await_inputs(PDL)
    q = tl.load(queries + row.to(tl.int64)[:, None] * WIDTH + column, live[:, None], 0.0)
    if keys.dtype.element_ty.is_fp8():  # which a card widens to float16 in pairs, and to bfloat16 slowly
        q = q.to(tl.float16)
    peak, total = tl.full([ROWS], NO_PEAK, tl.float32), tl.zeros([ROWS], tl.float32)
    attended, factor = tl.zeros([ROWS, VALUES], tl.float32), (scale if cap is None else cap) * LOG2_E
    for step in tl.range(low // KEYS, tl.cdiv(high, KEYS), num_stages=STAGES):
        key = step * KEYS + tl.arange(0, KEYS)
        written = key < high  # any other slot may hold another sequence's NaN
        if window is not None:
            written &= key >= low
        # Page numbers are read a step early, so that all of the pipeline's stages are left for keys and values.
        page, coming = coming.to(tl.int64), tl.load(pages + (key + KEYS) // PAGE, key + KEYS < high, 0)
        at = (page * PAGE_STRIDE + tl.arange(0, KEYS) % PAGE * (KV_HEADS * WIDTH))[:, None]
        k = tl.load(keys + at + column, written[:, None], 0.0).to(q.dtype)
        v = tl.load(values + at + own, written[:, None], 0.0).to(q.dtype)
        scores = tl.dot(q, k.T)
        if cap is not None:
            scores = 2 * tl.sigmoid(scores * (2 * scale / cap)) - 1
        if window is not None:
            seen = (position[:, None] - key[None, :]).to(tl.uint32) < window.to(tl.uint32)
            scores = tl.where(seen, scores, -float("inf"))
        else:
            scores = tl.where(tl.arange(0, KEYS)[None, :] <= (position - step * KEYS)[:, None], scores, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1) * factor)
        weights, kept = tl.exp2(tl.fma(scores, factor, -higher[:, None])), tl.exp2(peak - higher)
        peak, total = higher, total * kept + tl.sum(weights, 1)
        attended = tl.dot(weights.to(q.dtype), v, attended * kept[:, None])
    if partials is not None and piece >= 0:
        slot, total = (tl.load(entry + SLOT, live, 0) + piece) * HEADS + head, tl.maximum(total, 1e-30)
        tl.store(partials + slot[:, None] * WIDTH + own, attended * (value_scale / total)[:, None], live[:, None])
        tl.store(totals + slot, peak + tl.log2(total), live)
    else:
        attended *= (value_scale / _with_sinks(total, peak, sinks, head))[:, None]
        tl.store(out + row.to(tl.int64)[:, None] * WIDTH + own, attended.to(out.dtype.element_ty), live[:, None])


@triton.jit
def _with_sinks(total: tl.tensor, peak: tl.tensor, sinks: tl.tensor, head: tl.tensor) -> tl.tensor:
    """The softmax's denominator."""
    if sinks is not None:
        total += tl.exp2(tl.load(sinks + head).to(tl.float32) * LOG2_E - peak)
    return tl.maximum(total, 1e-30)  # an idle row has none


@triton.jit
def merge_kernel(
    work: tl.tensor, partials: tl.tensor, totals: tl.tensor, sinks: tl.tensor, out: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK_HEADS: tl.constexpr, BLOCK_SLOTS: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    """A split row's result is the mean of its partial ones, weighted by the exponentials of their log-sum-exps."""
    merges, count = work + tl.load(work + MERGES_AT), tl.load(work + MERGES)
    head, column = tl.program_id(1) * BLOCK_HEADS + tl.arange(0, BLOCK_HEADS), tl.arange(0, WIDTH)
    row, first, slots = _read_merge(merges, tl.program_id(0), count)
    await_inputs(PDL)
    for n in range(tl.program_id(0), count, tl.num_programs(0)):
        peak, total = tl.full([BLOCK_HEADS], NO_PEAK, tl.float32), tl.zeros([BLOCK_HEADS], tl.float32)
        merged = tl.zeros([BLOCK_HEADS, WIDTH], tl.float32)
        for start in range(0, slots, BLOCK_SLOTS):
            slot = start + tl.arange(0, BLOCK_SLOTS)[None, :]
            at, live = (first + slot) * HEADS + head[:, None], slot < slots
            parts = tl.load(partials + at[:, :, None] * WIDTH + column[None, None, :], live[:, :, None], 0.0)
            logs = tl.load(totals + at, live, -float("inf"))
            higher = tl.maximum(peak, tl.max(logs, 1))
            weights, kept = tl.exp2(logs - higher[:, None]), tl.exp2(peak - higher)
            peak, total = higher, total * kept + tl.sum(weights, 1)
            merged = merged * kept[:, None] + tl.sum(parts * weights[:, :, None], 1)
        merged /= _with_sinks(total, peak, sinks, head)[:, None]
        at = (row * HEADS + head).to(tl.int64)[:, None] * WIDTH + column[None, :]
        tl.store(out + at, merged.to(out.dtype.element_ty))
        row, first, slots = _read_merge(merges, n + tl.num_programs(0), count)


@triton.jit
def _read_merge(merges: tl.tensor, n: tl.tensor, count: tl.tensor) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    merge, live = merges + n * MERGE_FIELDS, n < count
    return tl.load(merge + ROW, live, 0), tl.load(merge + FIRST_SLOT, live, 0), tl.load(merge + SLOTS, live, 0)
