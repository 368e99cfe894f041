"""Gated DeltaNet (GDN) linear attention in plain torch: the CPU path, and the reference for `triton_backend`.

A head's memory M maps keys to values. Each token lets it decay, corrects it, and then reads it:

    M ← decay·M,    M ← M + rate·(v - M·k)·kᵀ,    out = M·q

Within a chunk, each correction depends on the earlier ones through a triangular system, which is solved at once.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.metadata import NO_SLOT, AttentionMetadata
from loramux.kernels.gdn.operands import CHUNK, LEAST_SQUARE, GDNShape, GDNTensors


class TorchGDN:
    """The GDN backend of a CPU: the convolution and the gated delta rule, a sequence at a time."""

    def __init__(self, shape: GDNShape) -> None:
        self._shape = shape
        self._sequences: list[list[int]] = []

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        columns = zip(metadata.states.host.T.tolist(), metadata.new_tokens.tolist(), strict=True)
        self._sequences = [[*slots, new] for slots, new in columns]

    def run(self, y: Tensor, tensors: GDNTensors, out: Tensor) -> None:
        """y is [tokens, all projections], and out [tokens, heads, width]."""
        shape, (_, _, windows, memories) = self._shape, tensors
        b, a = y[:, shape.rates_at :].T.float().chunk(2)
        rates, log_decays = b.sigmoid(), tensors.decay[0, :, None] * functional.softplus(a + tensors.decay[1, :, None])
        for read, write, fork, fork_tokens, first, new in self._sequences:
            window = torch.zeros_like(windows[0]) if read == NO_SLOT else windows[read]
            inputs = torch.cat([window, y[first : first + new, : shape.channels]])
            heads = _heads(_convolve(inputs, tensors.filters), shape)
            memory = torch.empty_like(memories[0]) if write == NO_SLOT else memories[write]
            if read == NO_SLOT:
                memory.zero_()
            elif read != write:
                memory.copy_(memories[read])
            for start in range(0, new, CHUNK):
                if fork != NO_SLOT and start == fork_tokens:
                    windows[fork], memories[fork] = inputs[start : start + len(window)], memory
                rows = slice(first + start, first + min(start + CHUNK, new))
                q, k, v = (each[:, start : start + CHUNK] for each in heads)
                advance = _token if new == 1 else _chunk
                out[rows] = advance(memory, q, k, v, rates[:, rows, None], log_decays[:, rows, None]).transpose(0, 1)
            if write != NO_SLOT:
                windows[write] = inputs[new:]


def _convolve(inputs: Tensor, filters: Tensor) -> Tensor:
    """[tokens, channels] float32, from inputs that start with the window."""
    tokens = len(inputs) - len(filters) + 1
    total = inputs[:tokens] * filters[0]
    for tap in range(1, len(filters)):
        total.addcmul_(inputs[tap : tap + tokens], filters[tap])
    return functional.silu(total, inplace=True)


def _heads(mixed: Tensor, shape: GDNShape) -> tuple[Tensor, Tensor, Tensor]:
    """Queries, keys and values, each [heads, tokens, its width]."""
    values_at = 2 * shape.key_heads * shape.key_width
    both = mixed[:, :values_at].unflatten(1, (-1, shape.key_width)).transpose(0, 1)
    both = both * both.square().sum(2, keepdim=True).add_(LEAST_SQUARE).rsqrt_()
    q, k = both.repeat_interleave(shape.heads // shape.key_heads, 0).chunk(2)
    return q * shape.key_width**-0.5, k, mixed[:, values_at:].unflatten(1, (-1, shape.width)).transpose(0, 1)


def _token(memory: Tensor, q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_decay: Tensor) -> Tensor:
    memory.mul_(log_decay.exp())
    memory.addcmul_((rate * (v - k @ memory.mT)).mT, k)
    return q @ memory.mT


def _chunk(memory: Tensor, q: Tensor, k: Tensor, v: Tensor, rate: Tensor, log_decay: Tensor) -> Tensor:
    """Advances the memory in place. rate and log_decay are [heads, tokens, 1]."""
    total = log_decay.cumsum(1)
    kept, between = total.exp(), (total - total.mT).clamp_(max=0).exp_().tril_()
    errors = rate * (v - kept * (k @ memory.mT))
    corrections = torch.linalg.solve_triangular(rate * (k @ k.mT) * between, errors, upper=False, unitriangular=True)
    out: Tensor = kept * (q @ memory.mT) + ((q @ k.mT) * between) @ corrections
    memory.mul_(kept[:, -1:]).baddbmm_(corrections.mT, k * between[:, -1, :, None])
    return out
