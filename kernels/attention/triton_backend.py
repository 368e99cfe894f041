"""The Triton attention backend: plans a step as a work list, and runs the kernels of `paged.py` on it."""

import math

import torch
from torch import Tensor

from loramux.kernels.attention import paged
from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView
from loramux.kernels.attention.work_list import Tiling, most_items, plan_work
from loramux.kernels.pdl import pdl_options
from loramux.kernels.platform import Platform
from loramux.kernels.tuning.attention import AttentionLaunch, Balance, balance_for, balanced_launch, invariant_launch

HEADER, ITEM, ENTRY, MERGE = (
    each.value for each in (paged.HEADER, paged.ITEM_FIELDS, paged.ENTRY_FIELDS, paged.MERGE_FIELDS)
)
MERGED_VALUES = 512  # of a row, by one thread block
MERGED_SLOTS = 16  # at a time
MERGING_BLOCKS = 512  # at most. Each then takes several rows


class TritonAttention:
    """Paged attention for any step: decoding, draft tokens and chunks of prompts.

    With a workspace, it splits long sequences over the card, and reads a shared prefix once for each tile of the rows
    that share it. Without one it is batch-invariant: a position's result is the same in any batch, whether it is
    decoded or in any chunk of a prefill.
    """

    verifies = True

    def __init__(
        self,
        shape: AttentionShape,
        page_size: int,
        tokens: int,
        device: torch.device,
        launch: AttentionLaunch | None = None,
        workspace: Tensor | None = None,
    ) -> None:
        """For steps of up to so many tokens. A head's width is a power of two."""
        platform, group = Platform.of(device), shape.heads // shape.kv_heads
        if workspace is None:
            launch = launch or invariant_launch(platform, shape.width)
        else:
            launch = launch or balanced_launch(platform, shape.width, shape.cache_dtype.itemsize)
        launch = launch._replace(rows=max(launch.rows, 1 << (group - 1).bit_length()))
        self._shape, self._blocks_an_item = shape, shape.kv_heads * shape.width // launch.values
        self._tiling = Tiling(launch.rows // group, max(launch.keys, launch.few_keys), page_size, shape.window)
        self._options = {
            "GROUP": group, "KV_HEADS": shape.kv_heads, "WIDTH": shape.width, "PAGE": page_size, "ROWS": launch.rows,
            "KEYS": launch.keys, "VALUES": launch.values, "FEW_KEYS": launch.few_keys,
            "num_stages": launch.stages, "maxnreg": launch.registers, "enable_fp_fusion": False,
            **pdl_options(device),
        }  # fmt: skip
        self.balance: Balance | None = None
        self._partials = self._totals = None
        if workspace is not None:
            floats, values = workspace.view(torch.float32), shape.heads * shape.width
            slots = len(floats) // (values + shape.heads)
            self._partials, self._totals = floats[: slots * values], floats[slots * values :]
            self.balance = balance_for(platform, launch, self._blocks_an_item, group, slots)
        size = HEADER + most_items(tokens, self.balance) * ITEM + tokens * (ENTRY + MERGE)
        size += self.balance.partials * ENTRY if self.balance else 0
        self._staged = torch.zeros(size, dtype=torch.int32, pin_memory=device.type == "cuda")
        self._work = self._pages = torch.zeros_like(self._staged, device=device)
        self._behind: Tensor | None = None
        self._items = self._merges = 1  # until it is planned, it has no work

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """With `fixed`, a CUDA graph of so many rows can replay the calls that follow, whatever its sequences were.

        This copies from a pinned buffer: the caller waits for that copy before it plans again.
        """
        items, entries, merges = plan_work(metadata, self._tiling, self.balance)
        self._items, self._merges = items.shape[1], merges.shape[1]
        if fixed:
            rows = int(metadata.new_tokens.sum())
            self._items, self._merges = most_items(rows, self.balance), rows if self.balance else 0
        entries_at = HEADER + self._items * ITEM
        merges_at = entries_at + entries.size
        items[paged.FIRST_ENTRY.value] = entries_at + items[paged.FIRST_ENTRY.value] * ENTRY
        staged, used = self._staged.numpy(), merges_at + merges.size
        staged[:2], staged[HEADER + items.size : entries_at] = (merges_at, merges.shape[1]), 0
        for at, table in (HEADER, items), (entries_at, entries), (merges_at, merges):
            staged[at : at + table.size].reshape(table.T.shape)[:] = table.T
        self._work[:used].copy_(self._staged[:used], non_blocking=True)
        self._pages, self._behind = metadata.pages, metadata.behind

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        """As `TorchAttention`, with queries and out contiguous. Rows past the planned ones are left alone."""
        shape, partials, totals = self._shape, self._partials, self._totals
        paged.attention_kernel[(self._items * self._blocks_an_item,)](
            self._work, self._pages, self._behind, queries, *cache.unbind(), view.sinks, out, partials, totals,
            shape.window, shape.scale * (view.key_scale or 1.0), shape.softcap or None, view.value_scale or 1.0,
            PAGE_STRIDE=cache.stride(1), **self._options,
        )  # fmt: skip
        if self._merges and self.balance:
            together = math.gcd(shape.heads, max(MERGED_VALUES // shape.width, 1))
            across = shape.heads // together
            paged.merge_kernel[min(self._merges, MERGING_BLOCKS // across), across](
                self._work, partials, totals, view.sinks, out, HEADS=shape.heads, WIDTH=shape.width,
                BLOCK_HEADS=together, BLOCK_SLOTS=MERGED_SLOTS, num_stages=1, **pdl_options(out.device),
            )  # fmt: skip
