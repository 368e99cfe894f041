"""The Triton attention backend: batch-invariant paged flash attention, for decode and chunked prefill alike.

One compiled kernel serves both. It takes keys in tiles that start at multiples of their size, lowest first, and never
splits a sequence. A tile that a row cannot see multiplies its sums by one and adds zero. A thread block's rows are
the heads that share a KV head, for a few consecutive tokens: decoding leaves most rows idle, but is bound by memory.
"""

import math

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.pdl import await_inputs, pdl_options
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.attention import AttentionLaunch, invariant_launch

FIRST_ROW, TOKENS, POSITION, FIRST_PAGE = map(tl.constexpr, range(4))  # the fields of an item of work
FIELDS = tl.constexpr(4)
LOG2_E = tl.constexpr(math.log2(math.e))
NO_WINDOW = 1 << 30


class TritonAttention:
    """A position's result is the same in any batch, whether it is decoded or in any chunk of a prefill."""

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        tokens: int,
        device: torch.device,
        launch: AttentionLaunch | None = None,
    ) -> None:
        """For steps of up to so many tokens. A head's width is a power of two."""
        on_gpu = device.type == "cuda"
        launch = launch or invariant_launch(Platform.of(device), shape.width)
        self._shape, self._page_size, self._group = shape, page_size, shape.heads // shape.kv_heads
        self._launch = launch._replace(rows=max(launch.rows, triton.next_power_of_2(self._group)))
        self._staged = torch.zeros(tokens, FIELDS.value, dtype=torch.int32, pin_memory=on_gpu)
        self._buffer = self._work = self._pages = torch.zeros_like(self._staged, device=device)

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """With `fixed`, a CUDA graph of so many tokens can replay the calls that follow.

        This copies from a pinned buffer: the caller waits for that copy before it plans again.
        """
        new, together = metadata.new_tokens, self._launch.rows // self._group
        counts = -(-new // together)
        owner = np.repeat(np.arange(len(new)), counts)
        done = (np.arange(len(owner)) - (counts.cumsum() - counts)[owner]) * together
        first_row, starts = (new.cumsum() - new)[owner] + done, metadata.skipped + metadata.lengths - new
        first_pages = metadata.page_starts[:-1] - metadata.skipped // self._page_size  # were they all listed
        position, first_page = starts[owner] + done, first_pages[owner]
        items = np.stack([first_row, np.minimum(new[owner] - done, together), position, first_page])
        staged = self._staged[: int(new.sum()) if fixed else len(owner)]
        staged.numpy()[: len(owner)] = items.T[np.argsort(-position)]  # the longest start first
        staged.numpy()[len(owner) :] = 0
        self._work, self._pages = self._buffer[: len(staged)].copy_(staged, non_blocking=True), metadata.pages

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        """As `TorchAttention`, with queries and out contiguous. Rows past the planned ones are left alone."""
        (page_size, kv_heads, width), launch = cache.shape[2:], self._launch
        scale = self._shape.scale * LOG2_E.value * (view.key_scale or 1.0)
        attention_kernel[(len(self._work) * kv_heads * (width // launch.values),)](
            self._work, self._pages, queries, *cache.unbind(), view.sinks, out,
            self._shape.window or NO_WINDOW, scale, view.value_scale or 1.0,
            GROUP=self._group, KV_HEADS=kv_heads, WIDTH=width, PAGE=page_size,
            ROWS=launch.rows, KEYS=launch.keys, VALUES=launch.values,
            num_stages=launch.stages, maxnreg=launch.registers, enable_fp_fusion=False, **pdl_options(queries.device),
        )  # fmt: skip


@triton.jit(do_not_specialize=["window"], do_not_specialize_on_alignment=["pages"])
def attention_kernel(
    work: tl.tensor, pages: tl.tensor, queries: tl.tensor, keys: tl.tensor, values: tl.tensor, sinks: tl.tensor,
    out: tl.tensor, window: tl.tensor, scale: float, value_scale: float,
    GROUP: tl.constexpr, KV_HEADS: tl.constexpr, WIDTH: tl.constexpr, PAGE: tl.constexpr,
    ROWS: tl.constexpr, KEYS: tl.constexpr, VALUES: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    PARTS: tl.constexpr = WIDTH // VALUES
    item, kv_head = work + tl.program_id(0) // (PARTS * KV_HEADS) * FIELDS, tl.program_id(0) // PARTS % KV_HEADS
    start, tokens = tl.load(item + POSITION), tl.load(item + TOKENS)
    pages += tl.load(item + FIRST_PAGE)
    token, head = tl.arange(0, ROWS) // GROUP, kv_head * GROUP + tl.arange(0, ROWS) % GROUP
    rows = ((tl.load(item + FIRST_ROW) + token).to(tl.int64) * (KV_HEADS * GROUP) + head)[:, None] * WIDTH
    column, own = tl.arange(0, WIDTH)[None, :], tl.program_id(0) % PARTS * VALUES + tl.arange(0, VALUES)[None, :]
    low, high, live = tl.maximum(start + 1 - window, 0), start + tokens, (token < tokens)[:, None]
    if sinks is None:
        peak, total = tl.full([ROWS], -1e30, tl.float32), tl.zeros([ROWS], tl.float32)
    else:
        peak, total = tl.load(sinks + head).to(tl.float32) * LOG2_E, tl.full([ROWS], 1.0, tl.float32)
    await_inputs(PDL)
    q = tl.load(queries + rows + column, live, 0.0)
    attended = tl.zeros([ROWS, VALUES], tl.float32)
    for tile in range(low // KEYS, tl.cdiv(high, KEYS)):
        key = tile * KEYS + tl.arange(0, KEYS)
        written = (key >= low) & (key < high)  # any other slot may hold another sequence's NaN
        slot = tl.load(pages + key // PAGE, written, 0).to(tl.int64) * PAGE + tl.arange(0, KEYS) % PAGE
        at = (slot * KV_HEADS + kv_head)[:, None] * WIDTH
        k = tl.load(keys + at + column, written[:, None], 0.0).to(q.dtype)
        v = tl.load(values + at + own, written[:, None], 0.0).to(q.dtype)
        behind = (start + token)[:, None] - key[None, :]
        scores = tl.where(behind.to(tl.uint32) < window.to(tl.uint32), tl.dot(q, k.T) * scale, -float("inf"))
        higher = tl.maximum(peak, tl.max(scores, 1))
        weights, kept = tl.exp2(scores - higher[:, None]), tl.exp2(peak - higher)
        peak, total = higher, total * kept + tl.sum(weights, 1)
        attended = tl.dot(weights.to(q.dtype), v, attended * kept[:, None])
    attended *= (value_scale / tl.maximum(total, 1.0))[:, None]  # a row's peak weighs one, and an idle row has none
    tl.store(out + rows + own, attended.to(out.dtype.element_ty), live)
