"""Decides which of a step's prompt rows go to FlashAttention-3, and which stay in our kernel's work list.

FlashAttention-3 computes faster, but gives each 128 tokens of each head to one SM, with all their keys. So it leaves
SMs idle if a chunk is short, or is a little longer than a whole wave of them. It takes the step's last rows: as many
as make the sum of both kernels' estimated times least.
"""

import numpy as np

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape
from loramux.kernels.attention.work_list import spread
from loramux.kernels.tuning.attention import BLOCK_TIME, HIDDEN, LAUNCH_TIME, PROMPT_SPEED


def rows_to_keep(metadata: AttentionMetadata, shape: AttentionShape, sm_count: int) -> int:
    """How many of the step's first rows are ours. Those that decode always are."""
    decoding, tile = metadata.decoding, 192 if shape.width == 64 else 128
    new, lengths = metadata.new_tokens[decoding:][::-1], metadata.lengths[decoding:][::-1]
    owner, nth = spread(-(-new // tile))  # the tiles, from the step's last row backwards
    tokens, keys = np.minimum(new[owner] - nth * tile, tile), lengths[owner] - nth * tile
    times, waves = keys + BLOCK_TIME, np.arange(1, len(keys) + 1) * shape.heads / sm_count
    longest = np.maximum(np.maximum.accumulate(times), np.ceil(waves) * np.minimum.accumulate(times))
    theirs = np.append(0, np.maximum(times.cumsum() * (shape.heads / sm_count), longest) + LAUNCH_TIME)
    work = tokens * (keys - tokens / 2) * (shape.heads / (tile * sm_count * PROMPT_SPEED))
    hidden = HIDDEN * metadata.lengths[:decoding].sum() * shape.kv_heads / sm_count
    ours = np.maximum(work[::-1].cumsum()[::-1] - hidden, 0) + (0 if decoding else LAUNCH_TIME)
    given = (theirs + np.append(ours, 0)).argmin()
    return int(metadata.new_tokens.sum() - tokens[:given].sum())


def first_rows(metadata: AttentionMetadata, rows: int) -> AttentionMetadata:
    """The step that has only those. Its last sequence may end early."""
    ends = metadata.new_tokens.cumsum()
    count = int(ends.searchsorted(rows)) + 1
    new, lengths = metadata.new_tokens[:count].copy(), metadata.lengths[:count].copy()
    new[-1] -= ends[count - 1] - rows
    lengths[-1] -= ends[count - 1] - rows
    skipped = metadata.skipped if isinstance(metadata.skipped, int) else metadata.skipped[:count]
    return metadata._replace(
        new_tokens=new, lengths=lengths, page_starts=metadata.page_starts[: count + 1], skipped=skipped
    )
