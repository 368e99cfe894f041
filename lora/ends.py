"""An adapter's changes to the two ends of the model: the embedding, and the final norm with the head.

Each function takes the rows of one adapter, on any device, and never waits for that device.
V is the adapter's own vocabulary. Any key of `ends` may be absent.
"""

import torch
from torch import Tensor

from loramux.kernels.gemm.dense import linear

SPARE_COLUMNS = 4096  # the most tokens that an adapter may add

VOCABULARY = "vocabulary"  # [V, 0], where V is not the base's. A shape can be read without the device
NORM = "norm"  # [hidden]: replaces the final norm's weight

EMBED_IDS = "embed.ids"  # [n], ascending: the tokens whose rows are replaced, every added token among them
EMBED_ROWS = "embed.rows"  # [n, hidden]
EMBED_A = "embed.a"  # [V, rank]
EMBED_B = "embed.b"  # [rank, hidden], times the scale
EMBED_GAIN = "embed.gain"  # [hidden]

HEAD_IDS = "head.ids"  # as for the embedding
HEAD_ROWS = "head.rows"
HEAD_A = "head.a"  # [rank, hidden]
HEAD_B = "head.b"  # [V, rank]
HEAD_SCALE = "head.scale"  # [1]
HEAD_GAIN = "head.gain"  # [V]
HEAD_BIAS = "head.bias"  # [V]

# The others are packed in the model's dtype. The last three are fields of the vision tower's entries (tower.py).
FIXED_DTYPES = dict.fromkeys((EMBED_IDS, HEAD_IDS), torch.int64) | dict.fromkeys(
    (EMBED_B, EMBED_GAIN, HEAD_SCALE, HEAD_GAIN, HEAD_BIAS, "scale", "gain", "bias"), torch.float32
)


def vocab_size(ends: dict[str, Tensor], base_vocab: int) -> int:
    return ends[VOCABULARY].shape[0] if VOCABULARY in ends else base_vocab


def final_norm_weight(ends: dict[str, Tensor], base_weight: Tensor) -> Tensor:
    return ends.get(NORM, base_weight)


def embed(ends: dict[str, Tensor], ids: Tensor, base_table: Tensor) -> Tensor:
    """gain·(row + A[id]·B), as [tokens, hidden]. ids [tokens] are below V; base_table is [base vocabulary, hidden]."""
    ids = ids.long().contiguous()
    rows = base_table[ids.clamp(max=base_table.shape[0] - 1)]
    if EMBED_IDS in ends:
        replaced = ends[EMBED_IDS]
        place = torch.searchsorted(replaced, ids).clamp_(max=replaced.shape[0] - 1)
        rows = torch.where((replaced[place] == ids)[:, None], ends[EMBED_ROWS][place], rows)
    if EMBED_A in ends:
        rows = torch.addmm(rows.float(), ends[EMBED_A][ids].float(), ends[EMBED_B])
    if EMBED_GAIN in ends:
        rows = rows * ends[EMBED_GAIN]
    return rows.to(base_table.dtype)


def head(ends: dict[str, Tensor], normed_hidden: Tensor, base_logits: Tensor) -> Tensor:
    """gain·(logits + scale·B·A·x) + bias, as [rows, V]. base_logits [rows, base vocabulary] is left unchanged.

    The result has its dtype, which is the model's or float32.
    """
    logits, dtype = base_logits, base_logits.dtype
    if VOCABULARY in ends:
        logits = torch.nn.functional.pad(logits, (0, ends[VOCABULARY].shape[0] - logits.shape[1]))  # or cut
    if HEAD_IDS in ends:
        logits = logits.index_copy(1, ends[HEAD_IDS], linear(normed_hidden, ends[HEAD_ROWS], dtype))
    if HEAD_A in ends:
        logits = logits + ends[HEAD_SCALE] * linear(normed_hidden @ ends[HEAD_A].T, ends[HEAD_B], dtype)
    if HEAD_GAIN in ends:
        logits = logits * ends[HEAD_GAIN]
    if HEAD_BIAS in ends:
        logits = logits + ends[HEAD_BIAS]
    return logits.to(dtype)
