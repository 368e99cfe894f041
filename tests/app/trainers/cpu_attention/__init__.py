"""FlashAttention's one function that TRL's asynchronous trainer calls, for a machine without a GPU.

The `kernels` package loads this folder in place of the hub's kernel when LOCAL_KERNELS names it.
"""

from itertools import pairwise

import torch
from torch.nn.functional import scaled_dot_product_attention


def flash_attn_varlen_func(q, k, v, *, cu_seqlens_q, cu_seqlens_k, softmax_scale, causal, window_size, **longest):
    """Each is [tokens, heads, width]. A sequence's queries are those of its last keys."""
    assert causal and window_size == (-1, -1) and longest.keys() == {"max_seqlen_q", "max_seqlen_k"}
    outputs = []
    for queries, keys in zip(pairwise(cu_seqlens_q.tolist()), pairwise(cu_seqlens_k.tolist()), strict=True):
        own = [each[slice(*span)].transpose(0, 1) for each, span in ((q, queries), (k, keys), (v, keys))]
        rows, columns = own[0].shape[1], own[1].shape[1]
        seen = torch.ones(rows, columns, dtype=torch.bool).tril(columns - rows)
        outputs.append(scaled_dot_product_attention(*own, seen, scale=softmax_scale, enable_gqa=True).transpose(0, 1))
    return torch.cat(outputs)
