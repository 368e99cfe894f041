"""Multi-head latent attention (MLA) in plain torch: the CPU path, and the reference for the GPU's kernels.

A token's keys and values are each head's matrix times one *latent*, and all heads share one more key, which is rotated.
Only those two are cached. The keys' matrix is applied to the queries instead, and the values' to what attention gives.

Here a QkvTarget's queries are [tokens, heads, rank + rotary], and its cache [1, pages, page size, rank + rotary].
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.reference import TorchAttention
from loramux.kernels.elementwise.reference import rms_norm
from loramux.kernels.operands import Norm, QkvTarget


class MLAWeights(NamedTuple):
    """An MLA layer's norms, and its kv_b_proj cut into the matrices that are absorbed."""

    linear: int  # of the keys' and values' matrices. `query_norm` belongs to the linear layer before it
    query_norm: Norm | None  # where the queries are made from a latent too
    norm: Norm
    keys: Tensor  # [heads, rank, key width], without the rotated key
    values: Tensor  # [heads, value width, rank]
    interleaved: bool


def compress(y: Tensor, mla: MLAWeights, to: QkvTarget) -> Tensor:
    """Cache the latent and the key of y [tokens, queries, latent and key]. Returns the queries, or their latent."""
    rank, rotary = mla.keys.shape[1], to.cos_sin.shape[1]
    queries, own, key = y.split_with_sizes([y.shape[1] - rank - rotary, rank, rotary], 1)
    cached = torch.cat([rms_norm(own, mla.norm), _rope(key[:, None], mla, to)[:, 0]], 1)
    to.cache.flatten(0, 2)[to.slots] = cached.to(y.dtype)
    return rms_norm(queries, mla.query_norm).to(y.dtype) if mla.query_norm else queries


def absorb(queries: Tensor, mla: MLAWeights, to: QkvTarget) -> None:
    """Make queries [tokens, heads · (key width + rotary)] ones that multiply the cache."""
    heads, rank, width = mla.keys.shape
    by_head = queries.unflatten(1, (heads, -1))
    to.queries[..., :rank] = torch.einsum("thk,hrk->thr", by_head[..., :width], mla.keys)
    to.queries[..., rank:] = _rope(by_head[..., width:], mla, to)


def emit(attended: Tensor, mla: MLAWeights) -> Tensor:
    """[tokens, heads · value width], from each head's mean of latents [tokens, heads, rank]."""
    return torch.einsum("thr,hvr->thv", attended, mla.values).flatten(1).contiguous()


def _rope(x: Tensor, mla: MLAWeights, to: QkvTarget) -> Tensor:
    """The first of each pair, then the second: only scores of a query and a key are ever read."""
    low, high = (x[..., 0::2], x[..., 1::2]) if mla.interleaved else x.chunk(2, dim=2)
    cos, sin = to.cos_sin[to.positions, None].chunk(2, dim=2)
    return torch.cat([low * cos - high * sin, high * cos + low * sin], dim=2)


class TorchMLA(TorchAttention):
    """The MLA backend of a CPU."""

    def run(self, queries: Tensor, cache: Tensor, out: Tensor, *_: object) -> None:
        """out is [tokens, heads, rank]."""
        for rows, slots, mask in self._indices():
            q = queries[rows].unflatten(0, (len(slots), -1)).transpose(1, 2)
            keys = cache.flatten(0, 2)[slots][:, None].expand(-1, q.shape[1], -1, -1)
            # Values as wide as the keys get the kernel that does not hold all scores at once.
            attended = functional.scaled_dot_product_attention(q, keys, keys, mask, scale=self._shape.scale)
            out[rows] = attended.transpose(1, 2).flatten(0, 1)[..., : out.shape[2]]
