"""Applies an adapter outside the decoder's layers: to the embedding, and to the final norm with the LM head.

Each function takes the rows of one adapter. They are the CPU path, and the reference of the GPU's kernels.
V is the adapter's own vocabulary. Any key of `extras` may be absent.
"""

import torch
from torch import Tensor

from loramux.kernels.gemm.dense import linear
from loramux.lora.score_head import SCORE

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

# The others are packed in the model's dtype. The last three are fields of the vision tower's entries (peft/tower.py).
FIXED_DTYPES = dict.fromkeys((EMBED_IDS, HEAD_IDS), torch.int64) | dict.fromkeys(
    (EMBED_B, EMBED_GAIN, HEAD_SCALE, HEAD_GAIN, HEAD_BIAS, SCORE, "scale", "gain", "bias"), torch.float32
)


def vocab_size(extras: dict[str, Tensor], base_vocab: int) -> int:
    return extras[VOCABULARY].shape[0] if VOCABULARY in extras else base_vocab


def embed(extras: dict[str, Tensor], ids: Tensor, base_table: Tensor) -> Tensor:
    """gain·(row + A[id]·B), as [tokens, hidden]. ids [tokens] are below V; base_table is [base vocabulary, hidden]."""
    ids = ids.long().contiguous()
    rows = base_table[ids.clamp(max=base_table.shape[0] - 1)]
    if EMBED_IDS in extras:
        replaced = extras[EMBED_IDS]
        place = torch.searchsorted(replaced, ids).clamp_(max=replaced.shape[0] - 1)
        rows = torch.where((replaced[place] == ids)[:, None], extras[EMBED_ROWS][place], rows)
    if EMBED_A in extras:
        rows = torch.addmm(rows.float(), extras[EMBED_A][ids].float(), extras[EMBED_B])
    if EMBED_GAIN in extras:
        rows = rows * extras[EMBED_GAIN]
    return rows.to(base_table.dtype)


def head(extras: dict[str, Tensor], normed_hidden: Tensor, base_logits: Tensor) -> Tensor:
    """gain·(logits + scale·B·A·x) + bias, as [rows, V]. base_logits [rows, base vocabulary] is left unchanged.

    The result has its dtype, which is the model's or float32.
    """
    logits, dtype = base_logits, base_logits.dtype
    if VOCABULARY in extras:
        logits = torch.nn.functional.pad(logits, (0, extras[VOCABULARY].shape[0] - logits.shape[1]))  # or cut
    if HEAD_IDS in extras:
        logits = logits.index_copy(1, extras[HEAD_IDS], linear(normed_hidden, extras[HEAD_ROWS], dtype))
    if HEAD_A in extras:
        logits = logits + extras[HEAD_SCALE] * linear(normed_hidden @ extras[HEAD_A].T, extras[HEAD_B], dtype)
    if HEAD_GAIN in extras:
        logits = logits * extras[HEAD_GAIN]
    if HEAD_BIAS in extras:
        logits = logits + extras[HEAD_BIAS]
    return logits.to(dtype)
