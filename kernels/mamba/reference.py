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

State = tuple[Tensor, Tensor]  # one sequence's window and memory


class TorchMamba:
    """The Mamba-2 backend of a CPU: the convolution, the scan and the gate, a sequence at a time."""

    verifies = True

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        self._slots, self._lengths = metadata.states.host.T.tolist(), metadata.new_tokens.tolist()
        replays, behind, decoding = metadata.states.replays, metadata.behind, slice(metadata.decoding)
        self._replayed = [] if replays is None or behind is None else (replays[decoding] - behind[decoding]).tolist()

    def run(self, y: Tensor, tensors: MambaTensors, out: Tensor) -> None:
        """y is [tokens, all projections], and out [tokens, heads * width].

        A draft token waits in `drafted`, and the next step takes it into the state if it has proved right.
        """
        _, _, windows, memories, drafted = tensors
        for n, ((read, write, fork, forked, first), new) in enumerate(zip(self._slots, self._lengths, strict=True)):
            window, memory = (torch.zeros_like(x[0]) if read == NO_SLOT else x[read] for x in (windows, memories))
            rows, results, state, certain = y[first : first + new], out[first : first + new], (window, memory), new
            if drafted is not None and n < len(self._replayed):
                state, certain = self._advance(drafted[read, : self._replayed[n]], tensors, state), 1
                if write != NO_SLOT:
                    drafted[write, : new - 1] = rows[1:]
            start = 0 if fork == NO_SLOT else forked
            for slot, part in (fork, slice(start)), (write, slice(start, certain)), (NO_SLOT, slice(certain, new)):
                state = self._advance(rows[part], tensors, state, results[part])
                if slot != NO_SLOT:
                    windows[slot], memories[slot] = state

    def _advance(self, y: Tensor, tensors: MambaTensors, state: State, out: Tensor | None = None) -> State:
        """The state after some rows. The one that is given stays as it is."""
        shape, (filters, (rate, bias, skip), *_), (window, memory) = self._shape, tensors, state
        widths = [shape.inner, shape.channels, shape.heads]
        for start in range(0, len(y), CHUNK):
            gates, inputs, raw = y[start : start + CHUNK].split_with_sizes(widths, 1)
            seen = torch.cat([window, inputs])
            steps = functional.softplus(raw.float() + bias).clamp_(*shape.step_limits)
            convolved = (seen.unfold(0, shape.taps, 1) * filters[:-1].T).sum(2) + filters[-1]
            window, (x, b, c) = seen[len(inputs) :], _heads(functional.silu(convolved), shape)
            found, memory = _scan(memory, x, b, c, steps.T[:, :, None], rate[:, None, None])
            if out is not None:
                found = found.addcmul_(x, skip[:, None, None]).transpose(0, 1).flatten(1)
                out[start : start + CHUNK] = found * functional.silu(gates.float())
        return window, memory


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
