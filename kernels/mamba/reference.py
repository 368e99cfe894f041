"""Mamba-2's selective scan in plain torch: the CPU path, and the reference for `triton_backend`.

x, B and C first pass through a short causal convolution and a SiLU. Each token then updates and reads a head's memory:

    Δ = softplus(step + bias),    M ← exp(Δ·A)·M + Δ·x·Bᵀ,    out = (M·C + D·x)·silu(z)

Within a chunk, that is attention with C as the queries, B as the keys, and the decay between two tokens as a mask.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.attention.metadata import NO_SLOT, AttentionMetadata
from loramux.kernels.mamba.operands import CHUNK, MambaShape, MambaTensors


class TorchMamba:
    """The Mamba-2 backend of a CPU: the convolution, the scan and the gate, a sequence at a time."""

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        self._slots, self._lengths = metadata.states.host[:5].T.tolist(), metadata.new_tokens.tolist()

    def run(self, y: Tensor, tensors: MambaTensors, out: Tensor) -> None:
        """y is [tokens, all projections], and out [tokens, heads * width]."""
        shape, (filters, (rate, bias, skip), windows, memories) = self._shape, tensors
        gates, inputs, steps = y.split_with_sizes([shape.inner, shape.channels, shape.heads], 1)
        steps = functional.softplus(steps.float() + bias).clamp_(*shape.step_limits)
        for (read, write, fork, fork_tokens, first), new in zip(self._slots, self._lengths, strict=True):
            window, memory = (torch.zeros_like(x[0]) if read == NO_SLOT else x[read] for x in (windows, memories))
            for start in range(0, new, CHUNK):
                if fork != NO_SLOT and start == fork_tokens:
                    windows[fork], memories[fork] = window, memory
                rows = slice(first + start, first + min(start + CHUNK, new))
                seen = torch.cat([window, inputs[rows]])
                mixed = functional.silu((seen.unfold(0, shape.taps, 1) * filters[:-1].T).sum(2) + filters[-1])
                x, b, c = _heads(mixed, shape)
                found, memory = _scan(memory, x, b, c, steps[rows].T[:, :, None], rate[:, None, None])
                found = found.addcmul_(x, skip[:, None, None]).transpose(0, 1).flatten(1)
                out[rows], window = found * functional.silu(gates[rows].float()), seen[1 - shape.taps :]
            if write != NO_SLOT:
                windows[write], memories[write] = window, memory


def _heads(mixed: Tensor, shape: MambaShape) -> tuple[Tensor, Tensor, Tensor]:
    """x, B and C, each [heads, tokens, its width]."""
    shared = mixed[:, shape.inner :].unflatten(1, (-1, shape.state)).transpose(0, 1)
    b, c = shared.repeat_interleave(shape.heads // shape.groups, 0).chunk(2)
    return mixed[:, : shape.inner].unflatten(1, (-1, shape.width)).transpose(0, 1), b, c


def _scan(memory: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor, rate: Tensor) -> tuple[Tensor, Tensor]:
    """M·C for each of a chunk's tokens, and the memory after them. step is [heads, tokens, 1]."""
    total, x = (step * rate).cumsum(1), x * step
    between = (total - total.mT).clamp_(max=0).exp_().tril_()
    found = total.exp() * (c @ memory.mT) + ((c @ b.mT) * between) @ x
    return found, (memory * total[:, -1:].exp()).baddbmm_(x.mT, b * between[:, -1, :, None])
