"""Causal attention over paged keys and values in plain torch: the CPU path, and the reference for `attention`."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.metadata import AttentionShape, CacheView, Sequences


class _Group(NamedTuple):
    rows: slice
    slots: Tensor  # [sequences, keys]
    mask: Tensor  # [sequences, 1, new tokens, keys]


class TorchAttention:
    def __init__(self, shape: AttentionShape, page_size: int) -> None:
        self._page_size = page_size
        self._shape = shape
        self._groups: list[_Group] = []

    def plan(self, sequences: Sequences, fixed: bool) -> None:
        """Decoding rows of like length attend together, so that padding at most doubles the work."""
        lengths, new = sequences.lengths.tolist(), sequences.new_tokens.tolist()
        self._groups, first, row = [], 0, 0
        while first < len(lengths):
            end, longest, total = first + 1, lengths[first], lengths[first]
            while end < sequences.decoding and max(longest, lengths[end]) * (end + 1 - first) <= 2 * (
                total + lengths[end]
            ):
                longest, total, end = max(longest, lengths[end]), total + lengths[end], end + 1
            rows = (end - first) * new[first]
            self._groups.append(self._group(sequences, slice(first, end), slice(row, row + rows), longest))
            first, row = end, row + rows

    def _group(self, sequences: Sequences, members: slice, rows: slice, longest: int) -> _Group:
        window = self._shape.window or longest
        device, new = sequences.pages.device, int(sequences.new_tokens[members.start])
        lengths = torch.tensor(sequences.lengths[members], device=device)[:, None]
        starts = torch.tensor(sequences.page_starts[members], device=device)[:, None]
        keys = min(longest, window + new - 1)
        position = (lengths - keys).clamp(min=0) + torch.arange(keys, device=device)
        own = torch.minimum(position, lengths - 1)  # padding repeats a sequence's own last token, never another's
        slots = sequences.pages[starts + own // self._page_size] * self._page_size + own % self._page_size
        query, key = (lengths - new + torch.arange(new, device=device))[:, None, :, None], position[:, None, None]
        return _Group(rows, slots, (key <= query) & (key > query - window))

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, view: CacheView) -> None:
        """queries and out are [tokens, heads, head_dim]; cache is [2, pages, page size, kv heads, head_dim]."""
        for rows, slots, mask in self._groups:
            keys, values = (
                half.flatten(0, 1).index_select(0, slots.flatten()).unflatten(0, slots.shape).transpose(1, 2)
                for half in cache
            )
            if cache.dtype != queries.dtype:
                keys = keys.to(queries.dtype) * (view.key_scale or 1.0)
                values = values.to(queries.dtype) * (view.value_scale or 1.0)
            q = queries[rows].unflatten(0, (len(slots), -1)).transpose(1, 2)
            if view.sinks is not None:
                q, keys, values, mask = _with_sinks(q, keys, values, mask, view.sinks / self._shape.scale)
            attended = functional.scaled_dot_product_attention(
                q, keys, values, mask, scale=self._shape.scale, enable_gqa=True
            )
            out[rows] = attended[..., : out.shape[2]].transpose(1, 2).flatten(0, 1)


def _with_sinks(q: Tensor, keys: Tensor, values: Tensor, mask: Tensor, sinks: Tensor) -> tuple[Tensor, ...]:
    """The queries carry the sinks in one more column, which only one more key reads. So heads still share a mask."""
    q, keys, values = (
        functional.pad(q, (0, 1)),
        functional.pad(keys, (0, 1, 0, 1)),
        functional.pad(values, (0, 1, 0, 1)),
    )
    q[..., -1], keys[..., -1, -1] = sinks[:, None], 1
    return q, keys, values, functional.pad(mask, (0, 1), value=True)
