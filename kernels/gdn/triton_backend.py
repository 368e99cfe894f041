"""Gated DeltaNet (GDN) on a GPU: two kernels for decode, which a CUDA graph can replay, and three for prefill.

Keys are as wide as values here, and that is a power of two.
"""

import torch
import triton
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.gdn.convolution import convolve_kernel
from loramux.kernels.gdn.drafts import advance_runs_kernel, convolve_runs_kernel
from loramux.kernels.gdn.operands import CHUNK, GDNShape, GDNTensors
from loramux.kernels.gdn.rule import advance_kernel, scan_kernel, solve_kernel
from loramux.kernels.pdl import pdl_options

ADVANCED = 32  # of a head's values, for one thread block of a decoding row
SCANNED = 64  # likewise, of a prompt: the least that Hopper's widest GEMMs take
SCAN_STAGES = 2


class TritonGDN:
    """The GDN backend of a GPU."""

    verifies = True

    def __init__(self, shape: GDNShape) -> None:
        self._shape = shape
        self._sizes = {"KEY_HEADS": shape.key_heads, "HEADS": shape.heads, "WIDTH": shape.width}
        self._taps = {"TAPS": shape.taps, "BLOCK_TAPS": triton.next_power_of_2(shape.taps - 1)}

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        self._slots, self._decoding = metadata.states.device.unbind(), metadata.decoding
        self._runs = *self._slots[:2], self._slots[-1], metadata.states.replays, metadata.behind
        self._decoding_rows = int(metadata.new_tokens[: self._decoding].sum())
        self._most_runs = self._decoding_rows if fixed else self._decoding  # a graph's rows may all be sequences
        prompts = metadata.new_tokens[self._decoding :].tolist()
        self._prompts = len(prompts)
        if prompts:
            listed = [(n, start) for n, new in enumerate(prompts, self._decoding) for start in range(0, new, CHUNK)]
            chunks = torch.tensor(listed, dtype=torch.int32, pin_memory=self._slots[0].is_cuda)
            self._chunks = chunks.to(self._slots[0].device, non_blocking=True)

    def run(self, y: Tensor, tensors: GDNTensors, out: Tensor) -> None:
        """As `TorchGDN`."""
        shape, slots, options = self._shape, self._slots, self._sizes | pdl_options(y.device)
        mixed, convolved = y.new_empty(len(y), shape.channels), shape.channels // shape.width
        convolution = *slots, y, tensors.filters, tensors.windows, mixed
        if self._decoding and tensors.drafted is not None:
            self._run_with_drafts(y, tensors, tensors.drafted.shape[1], out)
        elif self._decoding:
            block = min(ADVANCED, shape.width)
            convolve_kernel[self._decoding, convolved](None, *convolution, ROWS=1, num_warps=1, **self._taps, **options)
            advance_kernel[self._decoding, shape.heads, shape.width // block](
                *slots[:2], y, mixed, tensors.decay, tensors.memories, out, BLOCK=block, **options
            )
        if self._prompts:
            chunks, block = self._chunks, min(SCANNED, shape.width)
            solved = y.new_empty(len(y), shape.heads, 2, CHUNK)
            totals = y.new_empty(len(y), shape.heads, dtype=torch.float32)
            convolve_kernel[len(chunks), convolved](
                chunks, *convolution, ROWS=CHUNK, num_warps=8, **self._taps, **options
            )
            solve_kernel[len(chunks), shape.heads](
                chunks, slots[-1], y, mixed, tensors.decay, solved, totals, **options
            )
            scan_kernel[self._prompts, shape.heads, shape.width // block](
                self._decoding, *slots, mixed, solved, totals, tensors.memories, out,
                BLOCK=block, STAGES=SCAN_STAGES, **options,
            )  # fmt: skip

    def _run_with_drafts(self, y: Tensor, tensors: GDNTensors, most: int, out: Tensor) -> None:
        shape, runs, block = self._shape, self._most_runs, min(ADVANCED, self._shape.width)
        options = self._sizes | pdl_options(y.device) | {"MOST": most}
        mixed = y.new_empty(self._decoding_rows + runs * most, shape.channels)
        rates = y.new_empty(len(mixed), shape.heads, 2, dtype=torch.float32)
        convolve_runs_kernel[runs, shape.channels // shape.width](
            *self._runs, y, tensors.filters, tensors.decay, tensors.windows, tensors.drafted, mixed, rates,
            TAPS=shape.taps, BLOCK_TAPS=triton.next_power_of_2(shape.taps), num_warps=1, **options,
        )  # fmt: skip
        advance_runs_kernel[runs, shape.heads, shape.width // block](
            *self._runs, mixed, rates, tensors.memories, out, BLOCK=block, **options
        )
