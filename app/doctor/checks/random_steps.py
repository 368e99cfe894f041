"""Steps on a paged KV cache, for the checks, tests and benchmarks of attention."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape

PAGE = 16
# A sequence's new tokens, its length with them, and the ends of its prefixes, shortest first. Sequences share the pages
# up to such an end if they agree on it and on the ends before it. Only whole pages count, so an end can name a prefix.
StepSequence = Sequence[int]


def paged_step(sequences: Sequence[StepSequence], device: torch.device) -> AttentionMetadata:
    """Its pages are those from 0 on, in a random order."""
    taken, tables = 0, []
    firsts: dict[tuple[int, ...], int] = {}
    for n, (_, length, *ends) in enumerate(sequences):
        names = [*(tuple(ends[: depth + 1]) for depth in range(len(ends))), (-1, n)]
        counts = np.diff([0, *(end // PAGE for end in ends), -(-length // PAGE)])
        for name, count in zip(names, counts.tolist(), strict=True):
            if name not in firsts:
                firsts[name], taken = taken, taken + count
            tables.append(firsts[name] + np.arange(count))
    pages = np.random.default_rng(0).permutation(taken).astype(np.int32)[np.concatenate(tables)]
    new, lengths = np.array([each[:2] for each in sequences], np.int32).T.copy()
    starts, decoding = np.cumsum([0, *-(-lengths // PAGE)], dtype=np.int32), int(np.cumprod(new == 1).sum())
    return AttentionMetadata(decoding, new, lengths, starts, torch.tensor(pages, device=device), host_pages=pages)


def random_cache(step: AttentionMetadata, shape: AttentionShape) -> Tensor:
    """With NaN in the slots that follow each sequence's last token."""
    sizes = 2, int(step.pages.max()) + 1, PAGE, shape.kv_heads, shape.width
    cache = torch.randn(sizes, device=step.pages.device)
    lengths = step.lengths - (0 if step.behind is None else step.behind[: len(step.lengths)].cpu().numpy())
    for start, end, length in zip(step.page_starts[:-1], step.page_starts[1:], lengths, strict=True):
        unwritten = torch.arange(length, (end - start) * PAGE, device=cache.device)
        cache[:, step.pages[start + unwritten // PAGE], unwritten % PAGE] = torch.nan
    return cache.to(shape.cache_dtype)
