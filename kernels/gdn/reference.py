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

    verifies = True

    def __init__(self, shape: GDNShape) -> None:
        self._shape = shape
        self._sequences: list[list[int]] = []
        self._replayed: list[int] = []  # for each decoding sequence, if there may be draft tokens

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        columns = zip(metadata.states.host.T.tolist(), metadata.new_tokens.tolist(), strict=True)
        self._sequences = [[*slots, new] for slots, new in columns]
        if metadata.states.replays is not None and metadata.behind is not None:
            decoding = slice(metadata.decoding)
            self._replayed = (metadata.states.replays[decoding] - metadata.behind[decoding]).tolist()

    def run(self, y: Tensor, tensors: GDNTensors, out: Tensor) -> None:
        """y is [tokens, all projections], and out [tokens, heads, width].

        A state takes in a draft token only in the next step, once it has proved right. Until then it is in `drafted`.
        """
        windows, memories, drafted = tensors[2:]
        for n, (read, write, fork, fork_tokens, first, new) in enumerate(self._sequences):
            window = torch.zeros_like(windows[0]) if read == NO_SLOT else windows[read]
            memory = torch.empty_like(memories[0]) if write == NO_SLOT else memories[write]
            if read == NO_SLOT:
                memory.zero_()
            elif read != write:
                memory.copy_(memories[read])
            rows, results, certain = y[first : first + new], out[first : first + new], new
            if drafted is not None and n < len(self._replayed):
                certain = 1
                if replayed := self._replayed[n]:
                    window = self._advance(drafted[read, :replayed], tensors, window, memory)
                if write != NO_SLOT:
                    drafted[write, : new - 1] = rows[1:]
            if fork != NO_SLOT:
                window = self._advance(rows[:fork_tokens], tensors, window, memory, results)
                windows[fork], memories[fork] = window, memory
            start = 0 if fork == NO_SLOT else fork_tokens
            window = self._advance(rows[start:certain], tensors, window, memory, results[start:])
            if certain < new:
                self._advance(rows[certain:], tensors, window, memory.clone(), results[certain:])
            if write != NO_SLOT:
                windows[write] = window

    def _advance(
        self, y: Tensor, tensors: GDNTensors, window: Tensor, memory: Tensor, out: Tensor | None = None
    ) -> Tensor:
        """Take some rows into the memory, and return the window after them."""
        shape = self._shape
        b, a = y[:, shape.rates_at :].T.float().chunk(2)
        log_decays = tensors.decay[0, :, None] * functional.softplus(a + tensors.decay[1, :, None])
        inputs, advance = torch.cat([window, y[:, : shape.channels]]), _token if len(y) == 1 else _chunk
        terms = *_heads(_convolve(inputs, tensors.filters), shape), b.sigmoid()[..., None], log_decays[..., None]
        for start in range(0, len(y), CHUNK):
            rows = slice(start, min(start + CHUNK, len(y)))
            recalled = advance(memory, *(each[:, rows] for each in terms))
            if out is not None:
                out[rows] = recalled.transpose(0, 1)
        return inputs[len(y) :]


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
