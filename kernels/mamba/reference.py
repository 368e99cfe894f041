"""Mamba-2's selective scan in plain torch: the CPU path, and the reference for `triton_backend`.

x, B and C first pass through a short causal convolution and a SiLU. Each token then updates and reads a head's memory:

    Δ = softplus(step + bias),    M ← exp(Δ·A)·M + Δ·x·Bᵀ,    out = (M·C + D·x)·silu(z)

Within a chunk, that is attention with C as the queries, B as the keys, and the decay between two tokens as a mask.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.recurrent.plan import CHUNK
from loramux.kernels.recurrent.reference import TorchRecurrence, convolved


class TorchMamba(TorchRecurrence[MambaTensors]):
    """The Mamba-2 backend of a CPU: the convolution, the scan and the gate. Its results are [tokens, heads * width]."""

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape

    def _advance(
        self, y: Tensor, tensors: MambaTensors, window: Tensor, memory: Tensor, out: Tensor | None = None
    ) -> Tensor:
        shape, filters, (rate, bias, skip) = self._shape, tensors.filters, tensors.dynamics
        widths = [shape.inner, shape.channels, shape.heads]
        for start in range(0, len(y), CHUNK):
            gates, inputs, raw = y[start : start + CHUNK].split_with_sizes(widths, 1)
            seen = torch.cat([window, inputs])
            steps = functional.softplus(raw.float() + bias).clamp_(*shape.step_limits)
            x, b, c = _heads(functional.silu(convolved(seen, filters[:-1]).add_(filters[-1])), shape)
            window, found = seen[len(inputs) :], _scan(memory, x, b, c, steps.T[:, :, None], rate[:, None, None])
            if out is not None:
                found = found.addcmul_(x, skip[:, None, None]).transpose(0, 1).flatten(1)
                out[start : start + len(found)] = found * functional.silu(gates.float())
        return window


def _heads(mixed: Tensor, shape: MambaShape) -> tuple[Tensor, Tensor, Tensor]:
    """x, B and C, each [heads, tokens, its width]."""
    shared = mixed[:, shape.inner :].unflatten(1, (-1, shape.state)).transpose(0, 1)
    b, c = shared.repeat_interleave(shape.heads // shape.groups, 0).chunk(2)
    return mixed[:, : shape.inner].unflatten(1, (-1, shape.width)).transpose(0, 1), b, c


def _scan(memory: Tensor, x: Tensor, b: Tensor, c: Tensor, step: Tensor, rate: Tensor) -> Tensor:
    """M·C for each of a chunk's tokens. It advances the memory in place. step is [heads, tokens, 1]."""
    total, x = (step * rate).cumsum(1), x * step
    between = (total - total.mT).clamp_(max=0).exp_().tril_()
    found = total.exp() * (c @ memory.mT) + ((c @ b.mT) * between) @ x
    memory.mul_(total[:, -1:].exp()).baddbmm_(x.mT, b * between[:, -1, :, None])
    return found
