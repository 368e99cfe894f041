"""Sampling on a GPU. `reference` has the same functions, and says what they do.

| Rows                       | Launches                       |
|----------------------------|--------------------------------|
| Greedy                     | peaks                          |
| Temperature, top-p, min-p  | peaks, draw, pick              |
| Top-k                      | peaks, limits, draw, pick      |
| A bias, penalty or grammar | adjust, and then one of those  |

Only `adjust` copies the logits. The drawn token's logprob takes no launch of its own.
"""

from functools import cache

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.pdl import pdl_options
from loramux.kernels.sampling import layout
from loramux.kernels.sampling.adjust import adjust_kernel
from loramux.kernels.sampling.draw import draw_kernel, pick_kernel
from loramux.kernels.sampling.limits import limits_kernel
from loramux.kernels.sampling.operands import ALIGNMENT, ROW, Adjustments, Drawn, RowSettings
from loramux.kernels.sampling.peaks import normalizers_kernel, peaks_kernel

BLOCK, GROUP = int(layout.BLOCK.value), int(layout.GROUP.value)
MOST_ROWS = 65_535  # of a grid's second axis
WARPS = {"adjust": 8, "peaks": 8, "limits": 16, "draw": 8, "pick": 32}


def adjust(logits: Tensor, rows: RowSettings, given: Adjustments) -> Tensor:
    logits, (count, width) = _aligned(logits), logits.shape
    adjusted = logits.new_empty((count, width + -width % ALIGNMENT), dtype=torch.float32)
    adjust_kernel[_blocks(width), count](
        logits, adjusted, rows.device, *given, logits.stride(0), adjusted.stride(0), given.bias.stride(0), width,
        given.drafts.shape[1], given.masks.shape[1], num_warps=WARPS["adjust"], enable_fp_fusion=False,
        **pdl_options(logits.device),
    )  # fmt: skip
    return adjusted[:, :width]


def sample(x: Tensor, logits: Tensor, rows: RowSettings, last_tokens: Tensor) -> Drawn:
    unchanged, logits = x is logits, _aligned(logits)
    x = logits if unchanged else x
    (count, width), own, pdl = x.shape, rows.host, pdl_options(x.device)
    blocks, (partials, summaries) = _blocks(width), _scratch(x)
    tokens = last_tokens.new_empty(count)
    draws = own["key"].any() or own["wants_scores"].any()
    limited = draws and (own["top_k"].any() or own["wants_scores"][own["top_p"] < 1].any())
    group_peaks = partials.new_empty(count, blocks * BLOCK // GROUP) if limited else partials
    peaks_kernel[blocks, count](
        x, logits, rows.device, partials, summaries, group_peaks, _semaphores(x.device), tokens, last_tokens,
        x.stride(0), logits.stride(0), width, num_warps=WARPS["peaks"], **pdl,
    )  # fmt: skip
    if limited:
        lists = torch.empty_like(group_peaks, dtype=torch.int32)
        limits_kernel[(count,)](
            x, rows.device, summaries, group_peaks, lists, x.stride(0), width, num_warps=WARPS["limits"], **pdl
        )
    if draws:
        draw_kernel[blocks, count](
            x, rows.device, partials, summaries, x.stride(0), width, num_warps=WARPS["draw"], **pdl
        )
        pick_kernel[(count,)](
            x, logits, rows.device, partials, summaries, tokens, last_tokens, x.stride(0), logits.stride(0), width,
            THREADS=32 * WARPS["pick"], num_warps=WARPS["pick"], **pdl,
        )  # fmt: skip
    return Drawn(tokens, summaries)


def normalizers(logits: Tensor) -> Tensor:
    logits, (count, width), (partials, summaries) = _aligned(logits), logits.shape, _scratch(logits)
    normalizers_kernel[_blocks(width), count](
        logits, partials, summaries, _semaphores(logits.device), logits.stride(0), width, num_warps=WARPS["peaks"]
    )
    return summaries[:, layout.RAW_PEAK.value : layout.LOG_TOTAL.value + 1]


def launch_every_variant(dtype: torch.dtype, last_tokens: Tensor) -> None:
    """For logits of that dtype, where launches only compile."""
    logits, host = last_tokens.new_zeros((1, ALIGNMENT), dtype=dtype), np.ones(1, ROW)
    rows, ids = RowSettings(host, last_tokens.new_zeros(1)), logits.int()
    for given in logits, logits.float():
        adjusted = adjust(given, rows, Adjustments(logits.float(), ids, ids, logits.byte()))
        sample(logits if given is logits else adjusted, logits, rows, last_tokens)
        normalizers(given)


def _blocks(width: int) -> int:
    return -(-width // BLOCK)


def _aligned(logits: Tensor) -> Tensor:
    """The same values, in rows that the kernels can read. Most vocabularies need no copy for that."""
    width = logits.shape[1]
    if logits.stride(1) == 1 and not (logits.stride(0) % ALIGNMENT or logits.storage_offset() % ALIGNMENT):
        return logits
    return functional.pad(logits, (0, ALIGNMENT - width % ALIGNMENT))[:, :width]


def _scratch(x: Tensor) -> tuple[Tensor, Tensor]:
    """For what each block finds, and for each row's summary."""
    count, blocks = len(x), _blocks(x.shape[1])
    assert count <= MOST_ROWS and blocks <= layout.MOST_BLOCKS.value
    partials = x.new_empty((count, blocks, layout.PARTIAL_SIZE.value), dtype=torch.float32)
    return partials, partials.new_empty(count, layout.SUMMARY_SIZE.value)


@cache
def _semaphores(device: torch.device) -> Tensor:
    """A counter for each row. Every kernel leaves them zero."""
    return torch.zeros(MOST_ROWS, dtype=torch.int32, device=device)
