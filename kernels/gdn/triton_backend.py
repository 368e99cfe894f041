"""Gated DeltaNet (GDN) on a GPU: two kernels for decode, which a CUDA graph can replay, and three for prefill.

Keys are as wide as values here, and that is a power of two.
"""

import torch
import triton
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.gdn.drafts import advance_runs_kernel, convolve_runs_kernel
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.rule import advance_kernel, scan_kernel, solve_kernel
from loramux.kernels.pdl import pdl_options
from loramux.kernels.recurrent.convolution import convolve
from loramux.kernels.recurrent.plan import CHUNK, plan_step

ADVANCED = 32  # of a head's values, for one thread block of a decoding row
SCANNED = 64  # likewise, of a prompt: the least that Hopper's widest GEMMs take
SCAN_STAGES = 2


class TritonGDN:
    """The GDN backend of a GPU."""

    verifies = True

    def __init__(self, shape: GDNShape) -> None:
        self._shape = shape
        self._sizes = {"KEY_HEADS": shape.key_heads, "HEADS": shape.heads, "WIDTH": shape.width}

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        self._plan = plan_step(metadata, fixed)

    def run(self, y: Tensor, tensors: GDNTensors, out: Tensor) -> None:
        """As `TorchGDN`."""
        shape, plan, options = self._shape, self._plan, self._sizes | pdl_options(y.device)
        mixed = y.new_empty(len(y), shape.channels)
        convolution = y, tensors.filters, None, tensors.windows, mixed, shape.width, shape.key_heads
        if plan.decoding and tensors.drafted is not None:
            self._run_with_drafts(y, tensors, tensors.drafted.shape[1], out)
        elif plan.decoding:
            block = min(ADVANCED, shape.width)
            convolve(plan, False, *convolution)
            advance_kernel[plan.decoding, shape.heads, shape.width // block](
                *plan.slots[:2], y, mixed, tensors.decay, tensors.memories, out, BLOCK=block, **options
            )
        if plan.chunks is not None:
            block = min(SCANNED, shape.width)
            solved = y.new_empty(len(y), shape.heads, 2, CHUNK)
            totals = y.new_empty(len(y), shape.heads, dtype=torch.float32)
            convolve(plan, True, *convolution)
            solve_kernel[len(plan.chunks), shape.heads](
                plan.chunks, plan.slots[-1], y, mixed, tensors.decay, solved, totals, **options
            )
            scan_kernel[plan.prompts, shape.heads, shape.width // block](
                plan.decoding, *plan.slots, mixed, solved, totals, tensors.memories, out,
                BLOCK=block, STAGES=SCAN_STAGES, **options,
            )  # fmt: skip

    def _run_with_drafts(self, y: Tensor, tensors: GDNTensors, most: int, out: Tensor) -> None:
        shape, plan, block = self._shape, self._plan, min(ADVANCED, self._shape.width)
        options = self._sizes | pdl_options(y.device) | {"MOST": most}
        mixed = y.new_empty(plan.rows_of_runs(most), shape.channels)
        rates = y.new_empty(len(mixed), shape.heads, 2, dtype=torch.float32)
        convolve_runs_kernel[plan.runs, shape.channels // shape.width](
            *plan.run_operands, y, tensors.filters, tensors.decay, tensors.windows, tensors.drafted, mixed, rates,
            TAPS=shape.taps, BLOCK_TAPS=triton.next_power_of_2(shape.taps), num_warps=1, **options,
        )  # fmt: skip
        advance_runs_kernel[plan.runs, shape.heads, shape.width // block](
            *plan.run_operands, mixed, rates, tensors.memories, out, BLOCK=block, **options
        )
