"""Mamba-2 on a GPU: two kernels for decode, which a CUDA graph can replay, and two for prefill.

The state's width is a power of two here, and a head's a multiple of 16.
"""

import numpy as np
import torch
import triton
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.mamba.convolution import mamba_convolve_kernel
from loramux.kernels.mamba.operands import CHUNK, MambaShape, MambaTensors
from loramux.kernels.mamba.scan import mamba_advance_kernel, mamba_scan_kernel
from loramux.kernels.pdl import pdl_options
from loramux.kernels.platform import Platform

DECODE_CHANNELS, PROMPT_CHANNELS = 512, 128  # for a thread block of the convolution
ADVANCED, SCANNED = 4096, 8192  # the most of a head's memory, for a thread block of a decoding row and of a prompt


class TritonMamba:
    """The Mamba-2 backend of a GPU."""

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape
        self._scanning = {"HEADS": shape.heads, "WIDTH": shape.width, "GROUPS": shape.groups, "STATE": shape.state}
        self._convolving = {"INNER": shape.inner, "CHANNELS": shape.channels, "OUTPUTS": shape.outputs}
        self._convolving |= {"TAPS": shape.taps, "BLOCK_TAPS": triton.next_power_of_2(shape.taps - 1)}

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        table, counts = metadata.states.device, -(-metadata.new_tokens[metadata.decoding :] // CHUNK)
        self._slots, self._decoding, self._prompts = table[:5].unbind(), metadata.decoding, len(counts)
        if self._prompts:  # each chunk's sequence, and its first token there
            owners = np.repeat(np.arange(self._prompts), counts)
            starts = (np.arange(len(owners)) - (counts.cumsum() - counts)[owners]) * CHUNK
            chunks = torch.from_numpy(np.stack([owners + self._decoding, starts], 1).astype(np.int32))
            self._chunks = chunks.pin_memory().to(table.device, non_blocking=True) if table.is_cuda else chunks

    def run(self, y: Tensor, tensors: MambaTensors, out: Tensor) -> None:
        """As `TorchMamba`."""
        shape, slots, pdl = self._shape, self._slots, pdl_options(y.device)
        mixed = y.new_empty(len(y), shape.channels)
        convolution = *slots, y, tensors.filters, tensors.windows, mixed
        scan = y, mixed, tensors.dynamics, tensors.memories, out, *shape.step_limits
        if rows := self._decoding:
            mamba_convolve_kernel[rows, triton.cdiv(shape.channels, DECODE_CHANNELS)](
                None, *convolution, ROWS=1, BLOCK=DECODE_CHANNELS, **self._convolving, **pdl
            )
            block = _share(shape, ADVANCED)
            mamba_advance_kernel[rows, shape.heads, shape.width // block](
                *slots[:2], *scan, BLOCK=block, **self._scanning, **pdl
            )
        if self._prompts:
            mamba_convolve_kernel[len(self._chunks), triton.cdiv(shape.channels, PROMPT_CHANNELS)](
                self._chunks, *convolution, ROWS=CHUNK, BLOCK=PROMPT_CHANNELS, num_warps=8, **self._convolving, **pdl
            )
            block, stages = _share(shape, SCANNED), 2 if Platform.of(y.device).is_hopper else 1
            mamba_scan_kernel[self._prompts, shape.heads, shape.width // block](
                rows, *slots, *scan, BLOCK=block, STAGES=stages, **self._scanning, **pdl
            )


def _share(shape: MambaShape, most: int) -> int:
    """The largest power of two that divides a head's width, and has at most so much of its memory."""
    return min(shape.width & -shape.width, most // shape.state)
