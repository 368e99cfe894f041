"""Gated DeltaNet (GDN) linear attention in plain torch: the CPU path, and the reference for `triton_backend`.

A head's memory M maps keys to values. Each token lets it decay, corrects it, and then reads it:

    M ← decay·M,    M ← M + rate·(v - M·k)·kᵀ,    out = M·q

Within a chunk, each correction depends on the earlier ones through a triangular system, which is solved at once.
"""

import torch
from torch import Tensor
from torch.nn import functional

from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.recurrent.plan import CHUNK
from loramux.kernels.recurrent.reference import LEAST_SQUARE, TorchRecurrence, convolved


class TorchGDN(TorchRecurrence[GDNTensors]):
    """The GDN backend of a CPU: the convolution and the gated delta rule. Its results are [tokens, heads, width]."""

    def __init__(self, shape: GDNShape) -> None:
        self._shape = shape

    def _advance(
        self, y: Tensor, tensors: GDNTensors, window: Tensor, memory: Tensor, out: Tensor | None = None
    ) -> Tensor:
        shape = self._shape
        b, a = y[:, shape.rates_at :].T.float().chunk(2)
        log_decays = tensors.decay[0, :, None] * functional.softplus(a + tensors.decay[1, :, None])
        inputs, advance = torch.cat([window, y[:, : shape.channels]]), _token if len(y) == 1 else _chunk
        mixed = functional.silu(convolved(inputs, tensors.filters), inplace=True)
        terms = *_heads(mixed, shape), b.sigmoid()[..., None], log_decays[..., None]
        for start in range(0, len(y), CHUNK):
            rows = slice(start, min(start + CHUNK, len(y)))
            recalled = advance(memory, *(each[:, rows] for each in terms))
            if out is not None:
                out[rows] = recalled.transpose(0, 1)
        return inputs[len(y) :]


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
