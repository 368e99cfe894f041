"""Mamba-2 on a GPU: two kernels for decode, which a CUDA graph can replay, and two for prefill.

The state's width is a power of two here, and a head's a multiple of 16.
"""

import numpy as np
import torch
import triton
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.mamba.convolution import mamba_convolve_kernel
from loramux.kernels.mamba.drafts import mamba_advance_runs_kernel, mamba_convolve_runs_kernel
from loramux.kernels.mamba.operands import CHUNK, MambaShape, MambaTensors
from loramux.kernels.mamba.scan import mamba_advance_kernel, mamba_scan_kernel
from loramux.kernels.pdl import pdl_options
from loramux.kernels.platform import Platform

DECODE_CHANNELS, PROMPT_CHANNELS = 512, 128  # for a thread block of the convolution
ADVANCED, SCANNED = 4096, 8192  # the most of a head's memory, for a thread block of a decoding row and of a prompt


class TritonMamba:
    """The Mamba-2 backend of a GPU."""

    verifies = True

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape
        self._scanning = {"HEADS": shape.heads, "WIDTH": shape.width, "GROUPS": shape.groups, "STATE": shape.state}
        self._convolving = {"INNER": shape.inner, "CHANNELS": shape.channels, "OUTPUTS": shape.outputs}
        self._convolving |= {"TAPS": shape.taps, "BLOCK_TAPS": triton.next_power_of_2(shape.taps)}

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        assert metadata.states
        table, counts = metadata.states.device, -(-metadata.new_tokens[metadata.decoding :] // CHUNK)
        self._slots, self._decoding, self._prompts = table.unbind(), metadata.decoding, len(counts)
        self._replays = metadata.states.replays, metadata.behind
        self._decoding_rows = int(metadata.new_tokens[: self._decoding].sum())
        self._runs = self._decoding_rows if fixed else self._decoding  # each of a graph's rows may be a sequence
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
        if (rows := self._decoding) and tensors.drafted is not None:
            self._run_with_drafts(y, tensors, tensors.drafted.shape[1], out)
        elif rows:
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

    def _run_with_drafts(self, y: Tensor, tensors: MambaTensors, most: int, out: Tensor) -> None:
        shape, (reads, writes, *_, first_rows) = self._shape, self._slots
        options = pdl_options(y.device) | {"MOST": most}
        runs, rows = (reads, writes, first_rows, *self._replays), self._decoding_rows + self._runs * most
        mixed, steps = y.new_empty(rows, shape.channels), y.new_empty(rows, shape.heads)
        channels, block = min(shape.channels & -shape.channels, DECODE_CHANNELS), _share(shape, ADVANCED)
        mamba_convolve_runs_kernel[self._runs, shape.channels // channels](
            *runs, y, tensors.filters, tensors.windows, tensors.drafted, mixed, steps,
            BLOCK=channels, BLOCK_HEADS=triton.next_power_of_2(shape.heads), **self._convolving, **options,
        )  # fmt: skip
        mamba_advance_runs_kernel[self._runs, shape.heads, shape.width // block](
            *runs, steps, y, mixed, tensors.dynamics, tensors.memories, out, *shape.step_limits,
            BLOCK=block, **self._scanning, **options,
        )  # fmt: skip


def _share(shape: MambaShape, most: int) -> int:
    """The largest power of two that divides a head's width, and has at most so much of its memory."""
    return min(shape.width & -shape.width, most // shape.state)
