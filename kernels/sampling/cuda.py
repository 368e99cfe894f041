"""Sampling kernels for the GPU: FlashInfer's top-k and top-p, and a Triton Gumbel draw. See `reference`."""

import torch
import triton
import triton.language as tl
from torch import Tensor


def keep_top_k(scores: Tensor, k: Tensor) -> Tensor:
    from flashinfer.sampling import top_k_mask_logits  # Triton's interpreter runs this module without FlashInfer

    kept: Tensor = top_k_mask_logits(scores, k)
    return kept


def keep_top_p(scores: Tensor, p: Tensor) -> Tensor:
    from flashinfer.sampling import top_p_renorm_probs

    return scores.masked_fill(top_p_renorm_probs(scores.softmax(1), p, is_deterministic=True) == 0, -torch.inf)


@triton.jit(do_not_specialize=["width"])
def gumbel_argmax_kernel(scores, keys, tokens, width, BLOCK: tl.constexpr):  # type: ignore[no-untyped-def]
    row = tl.program_id(0).to(tl.int64)
    key = tl.load(keys + row).to(tl.uint64)
    lanes = tl.arange(0, BLOCK)
    best = tl.full([BLOCK], float("-inf"), tl.float32)
    best_column = tl.zeros([BLOCK], tl.int32)
    for start in range(0, width, BLOCK):
        columns = start + lanes
        score = tl.load(scores + row * width + columns, columns < width, float("-inf"))
        bits = key + columns.to(tl.uint64) * tl.full([], 0x9E3779B97F4A7C15, tl.uint64)
        bits = (bits ^ (bits >> 30)) * tl.full([], 0xBF58476D1CE4E5B9, tl.uint64)
        bits = (bits ^ (bits >> 27)) * tl.full([], 0x94D049BB133111EB, tl.uint64)
        high = ((bits ^ (bits >> 31)) >> 32).to(tl.uint32)
        uniform = tl.minimum((high.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
        series = uniform * (1 + uniform * (0.5 + uniform * (1 / 3 + uniform * 0.25)))  # -log(1 - u) near 0
        exponential = tl.where(uniform < 0.03, series, -tl.log(1 - uniform))
        score = tl.where(key != 0, score - tl.log(exponential), score)
        best_column = tl.where(score > best, columns, best_column)
        best = tl.maximum(score, best)
    first = tl.min(tl.where(best == tl.max(best), best_column, width))
    tl.store(tokens + row, first.to(tl.int64))


def gumbel_argmax(scores: Tensor, keys: Tensor) -> Tensor:
    rows, width = scores.shape
    tokens = torch.empty(rows, dtype=torch.int64, device=scores.device)
    gumbel_argmax_kernel[(rows,)](scores.contiguous(), keys, tokens, width, BLOCK=4096, num_warps=16)
    return tokens
