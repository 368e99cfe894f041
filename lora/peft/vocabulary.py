"""Reads an adapter's changes to the embedding, the final norm and the heads into `Adapter.extras`."""

from typing import NamedTuple

import torch
from torch import Tensor

from loramux.base_model.loader.checkpoint import Checkpoint
from loramux.base_model.specs.linear import EMBEDDING, HEAD
from loramux.lora import embedding_head as e
from loramux.lora.adapter import AdapterRejected, Pair
from loramux.lora.peft.base_rows import base_rows
from loramux.lora.peft.dora import dora_gain
from loramux.lora.peft.keys import WHOLE, Role
from loramux.lora.peft.saved import SavedAdapter
from loramux.lora.score_head import SCORE, head_rows

UNDERFLOW = 2.0**-25  # the most that a bfloat16 weight moves when a trainer holds it in float16


class Rows(NamedTuple):
    """The rows of a table that differ from the base's."""

    ids: Tensor  # [n] int64, ascending
    values: Tensor  # [n, hidden]


def read_embedding_and_head(saved: SavedAdapter, checkpoint: Checkpoint, outline: bool) -> dict[str, Tensor]:
    """With `outline`, DoRA's gains have only the right shape."""
    extras: dict[str, Tensor] = {}
    if saved.vocab_size != checkpoint.config.vocab_size:
        extras[e.VOCABULARY] = torch.empty(saved.vocab_size, 0)
    if (norm := saved.tensor(checkpoint.config.family.final_norm, *WHOLE)) is not None:
        extras[e.NORM] = norm.float() + checkpoint.config.family.norm_offset
    if saved.head:
        extras[SCORE] = head_rows(saved.head.weight, saved.head.bias)
    rows = {EMBEDDING: _replaced_rows(saved, checkpoint, EMBEDDING)}
    rows[HEAD] = _replaced_rows(saved, checkpoint, HEAD) if saved.has_lm_head else Rows(torch.empty(0), torch.empty(0))
    if all(map(_equal, rows[EMBEDDING], rows[HEAD])):
        rows[HEAD] = rows[EMBEDDING]  # packed once
    for name, ids_key, rows_key, gain_key in (
        (EMBEDDING, e.EMBED_IDS, e.EMBED_ROWS, e.EMBED_GAIN),
        (HEAD, e.HEAD_IDS, e.HEAD_ROWS, e.HEAD_GAIN),
    ):
        if len(rows[name].ids):
            extras[ids_key], extras[rows_key] = rows[name]
        if name in saved.pairs:
            extras |= pair_tensors(name, saved.pairs[name])
        if (gain := saved.tensor(name, Role.MAGNITUDE)) is not None:
            if not outline:
                table = _whole_table(checkpoint, name, saved.vocab_size, rows[name])
                gain = dora_gain(name, gain, saved.pairs[name], [table.T if name == EMBEDDING else table])
            extras[gain_key] = gain
    if (bias := saved.tensor(HEAD, Role.B_BIAS)) is not None:
        extras[e.HEAD_BIAS] = bias.float() * saved.pairs[HEAD].scale
    if checkpoint.config.head_bias and saved.has_lm_head and (change := _bias_change(saved, checkpoint)) is not None:
        extras[e.HEAD_BIAS] = change + extras.get(e.HEAD_BIAS, 0)
    return extras


def _bias_change(saved: SavedAdapter, checkpoint: Checkpoint) -> Tensor | None:
    """From the bias of the base's head, which the engine adds to every row, to the adapter's copy of it."""
    own, added = saved.tensor(HEAD, Role.BIAS), saved.vocab_size - checkpoint.config.vocab_size
    if own is not None:
        return own.float() - torch.nn.functional.pad(checkpoint.tensor(f"{HEAD}.bias").float(), (0, added))
    if added > 0 or HEAD in saved.tokens or (checkpoint.config.tied and saved.tokens):
        raise AdapterRejected(
            "The adapter adds or trains tokens of a head that has a bias, but does not hold that bias. "
            "Train it with lm_head in modules_to_save."
        )
    return None


def pair_tensors(name: str, pair: Pair) -> dict[str, Tensor]:
    """The entries of `Adapter.extras` for a pair on EMBEDDING or HEAD."""
    if name == EMBEDDING:
        return {e.EMBED_A: pair.a.T, e.EMBED_B: pair.b.T.float() * pair.scale}
    return {e.HEAD_A: pair.a, e.HEAD_B: pair.b, e.HEAD_SCALE: torch.tensor([pair.scale])}


def _equal(left: Tensor, right: Tensor) -> bool:
    return left.dtype == right.dtype and left.equal(right)


def _saved_table(saved: SavedAdapter, name: str, tied: bool) -> Tensor | None:
    """On a tied base, a table saved for either side serves both, unless it is a copy trained by modules_to_save."""
    table = saved.tensor(name, *WHOLE)
    other = HEAD if name == EMBEDDING else EMBEDDING
    if table is not None or not tied or other not in saved.modules:
        return table
    if saved.modules[other].path.endswith(tuple(saved.config.modules_to_save)) and not saved.config.ensure_weight_tying:
        return saved.tensor(other, Role.UNDERLYING)
    return saved.tensor(other, *WHOLE)


def _replaced_rows(saved: SavedAdapter, checkpoint: Checkpoint, name: str) -> Rows:
    base, tied = checkpoint.config.vocab_size, checkpoint.config.tied
    table = _saved_table(saved, name, tied)
    trained = EMBEDDING if tied and name not in saved.tokens else name
    tokens = {token: place for place, token in enumerate(saved.tokens.get(trained, ()))}  # a repeat's last row wins
    differs = torch.zeros(saved.vocab_size, dtype=torch.bool)
    if table is not None:
        differs[base:] = True
        start = 0
        for block in base_rows(checkpoint, name):
            theirs = table[start : start + len(block)]
            differs[start : start + len(theirs)] = (theirs - block[: len(theirs)]).abs_().amax(1) > UNDERFLOW
            start += len(block)
    token_ids = torch.tensor(list(tokens), dtype=torch.int64)
    differs[token_ids] = True
    if not differs[base:].all():
        raise AdapterRejected(
            f"The adapter grows the vocabulary from {base} to {saved.vocab_size} tokens, but does not hold the added "
            f"rows of {name}, so PEFT would fill them at random. Train it with both embed_tokens and lm_head in "
            "modules_to_save, or with the added tokens in trainable_token_indices for both."
        )
    ids = differs.nonzero()[:, 0]
    if table is None:
        values = torch.empty(len(ids), checkpoint.config.hidden)
    else:
        values = table if len(ids) == len(table) else table[ids]
    if (delta := saved.tensor(trained, Role.TOKENS)) is not None:
        dtype = torch.promote_types(values.dtype, delta.dtype)
        places = torch.searchsorted(ids, token_ids)
        values = values.to(dtype).index_copy(0, places, delta[list(tokens.values())].to(dtype))
    return Rows(ids, values)


def _whole_table(checkpoint: Checkpoint, name: str, size: int, rows: Rows) -> Tensor:
    base = checkpoint.weight(name)
    if size == len(base) and not len(rows.ids):
        return base
    return torch.nn.functional.pad(base, (0, 0, 0, size - len(base))).index_copy_(0, rows.ids, rows.values.float())
