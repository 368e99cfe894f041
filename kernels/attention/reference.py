"""The torch attention backend: causal attention over the paged KV cache on a CPU, and the reference for the GPU's.

It copies the keys that it reads, so it works in pieces, whose size does not grow with the step.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.metadata import AttentionMetadata, AttentionShape, CacheView

COPIED_VALUES = 1 << 23  # the most of a piece's keys, unless one sequence has more
MASK_ENTRIES = 1 << 22  # the most of a piece's tokens times its keys


def working_bytes(tokens: int, token_values: int) -> int:
    """The most that attention takes, for sequences of so many tokens, whose key has so many values.

    Keys and values are copied, and again if they are converted or padded. A mask has indices and a float32 twin.
    """
    return 16 * max(COPIED_VALUES, tokens * token_values) + 48 * MASK_ENTRIES


class _AttentionPiece(NamedTuple):
    """Some decoding sequences, or a run of one prompt's rows."""

    members: slice
    rows: slice
    later: int  # the prompt's rows in this step that follow
    keys: int  # of the longest


class _Indices(NamedTuple):
    rows: slice
    slots: Tensor  # [sequences, keys]
    mask: Tensor  # [sequences, 1, new tokens, keys]


class TorchAttention:
    """Gathers each sequence's pages, and calls `scaled_dot_product_attention`."""

    verifies = True

    def __init__(self, shape: AttentionShape, page_size: int) -> None:
        self._page_size = page_size
        self._shape = shape

    def plan(self, metadata: AttentionMetadata, fixed: bool) -> None:
        """All layers share the indices of the first pieces. Any others are too large to keep."""
        if metadata.behind is not None:
            metadata = metadata._replace(
                lengths=metadata.lengths - metadata.behind[: len(metadata.lengths)].cpu().numpy()
            )
        self._metadata, self._pieces, entries = metadata, list(self._cut(metadata)), 0
        self._kept: list[_Indices] = []
        for piece in self._pieces:
            if (entries := entries + (piece.rows.stop - piece.rows.start) * piece.keys) > MASK_ENTRIES:
                break
            self._kept.append(self._index(piece))

    def _cut(self, metadata: AttentionMetadata) -> Iterator[_AttentionPiece]:
        """Decoding rows of like length attend together, so that padding at most doubles the work."""
        shape, lengths = self._shape, metadata.lengths.tolist()
        decoding = int(np.logical_and.accumulate(metadata.new_tokens[: metadata.decoding] == 1).sum())  # without drafts
        seen = [min(length, shape.window or length) for length in lengths[:decoding]]
        most, first = min(COPIED_VALUES // (shape.kv_heads * shape.width), MASK_ENTRIES), 0
        while first < decoding:
            end, longest, total = first + 1, seen[first], seen[first]
            while end < decoding and max(longest, seen[end]) * (end + 1 - first) <= min(2 * (total + seen[end]), most):
                longest, total, end = max(longest, seen[end]), total + seen[end], end + 1
            yield _AttentionPiece(slice(first, end), slice(first, end), 0, longest)
            first = end
        row = decoding
        for member, new in enumerate(metadata.new_tokens[decoding:].tolist(), decoding):
            end, step = row + new, max(MASK_ENTRIES // lengths[member], 1)
            for start in range(row, end, step):
                stop = min(start + step, end)
                length = lengths[member] - (end - stop)
                keys = min(length, (shape.window or length) + stop - start - 1)
                yield _AttentionPiece(slice(member, member + 1), slice(start, stop), end - stop, keys)
            row = end

    def _index(self, piece: _AttentionPiece) -> _Indices:
        metadata, (members, rows, later, keys) = self._metadata, piece
        device, new = metadata.pages.device, (rows.stop - rows.start) // (members.stop - members.start)
        lengths = torch.tensor(metadata.lengths[members] - later, device=device)[:, None]
        starts = torch.tensor(metadata.page_starts[members], device=device)[:, None]
        position = (lengths - keys).clamp(min=0) + torch.arange(keys, device=device)
        own = torch.minimum(position, lengths - 1)  # padding repeats a sequence's own last token, never another's
        slots = metadata.pages[starts + own // self._page_size] * self._page_size + own % self._page_size
        query, key = (lengths - new + torch.arange(new, device=device))[:, None, :, None], position[:, None, None]
        return _Indices(rows, slots, (key <= query) & (key > query - (self._shape.window or keys)))

    def _indices(self) -> Iterator[_Indices]:
        yield from self._kept
        yield from map(self._index, self._pieces[len(self._kept) :])

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        """queries and out are [tokens, heads, head_dim]; cache is [2, pages, page size, kv heads, head_dim]."""
        for rows, slots, mask in self._indices():
            keys, values = (
                half.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
                for half in cache
            )
            if cache.dtype != queries.dtype:
                keys = keys.to(queries.dtype) * (view.key_scale or 1.0)
                values = values.to(queries.dtype) * (view.value_scale or 1.0)
            q = queries[rows].unflatten(0, (len(slots), -1)).transpose(1, 2)
            if self._shape.softcap:
                attended = _capped(q, keys, values, mask, self._shape.scale, self._shape.softcap, view.sinks)
            else:
                if view.sinks is not None:
                    q, keys, values, mask = _with_sinks(q, keys, values, mask, view.sinks / self._shape.scale)
                attended = functional.scaled_dot_product_attention(
                    q, keys, values, mask, scale=self._shape.scale, enable_gqa=True
                )
            out[rows] = attended[..., : out.shape[2]].transpose(1, 2).flatten(0, 1)


def _capped(
    q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, scale: float, cap: float, sinks: Tensor | None
) -> Tensor:
    """torch's own attention has no cap. This goes a head at a time, so its scores are no larger than the mask."""
    attended, group = torch.empty_like(q), q.shape[1] // keys.shape[1]
    for head in range(q.shape[1]):
        scores = (q[:, head].float() @ keys[:, head // group].float().mT).mul_(scale / cap).tanh_().mul_(cap)
        total = scores.masked_fill_(~mask[:, 0], -torch.inf).logsumexp(2, keepdim=True)
        weights = scores.sub_(total if sinks is None else total.logaddexp(sinks[head])).exp_()
        attended[:, head] = weights @ values[:, head // group].float()
    return attended


def _with_sinks(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, ...]:
    """The queries carry the sinks in one more column, which only one more key reads. So heads still share a mask."""
    q, keys, values = (
        functional.pad(q, (0, 1)),
        functional.pad(keys, (0, 1, 0, 1)),
        functional.pad(values, (0, 1, 0, 1)),
    )
    q[..., -1], keys[..., -1, -1] = sinks[:, None], 1
    return q, keys, values, functional.pad(mask, (0, 1), value=True)
