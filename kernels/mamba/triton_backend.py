"""Mamba-2 on a GPU: two kernels for decode, which a CUDA graph can replay, and two for prefill.

The state's width is a power of two here, and a head's a multiple of 16.
"""

import triton
from torch import Tensor

from loramux.kernels.attention.metadata import AttentionMetadata
from loramux.kernels.mamba.drafts import mamba_advance_runs_kernel, mamba_convolve_runs_kernel
from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.mamba.scan import mamba_advance_kernel, mamba_scan_kernel
from loramux.kernels.pdl import pdl_options
from loramux.kernels.platform import Platform
from loramux.kernels.recurrent.convolution import convolve
from loramux.kernels.recurrent.plan import plan_step

DECODE_CHANNELS, PROMPT_CHANNELS = 512, 128  # the most for a thread block of the convolution
ADVANCED, SCANNED = 4096, 8192  # the most of a head's memory, for a thread block of a decoding row and of a prompt


class TritonMamba:
    """The Mamba-2 backend of a GPU."""

    verifies = True

    def __init__(self, shape: MambaShape) -> None:
        self._shape = shape
        self._scanning = {"HEADS": shape.heads, "WIDTH": shape.width, "GROUPS": shape.groups, "STATE": shape.state}

    def plan(self, metadata: AttentionMetadata, fixed: bool = False) -> None:
        self._plan = plan_step(metadata, fixed)

    def run(self, y: Tensor, tensors: MambaTensors, out: Tensor) -> None:
        """As `TorchMamba`."""
        shape, plan, options = self._shape, self._plan, self._scanning | pdl_options(y.device)
        mixed = y.new_empty(len(y), shape.channels)
        convolution = y[:, shape.inner :], tensors.filters[:-1], tensors.filters[-1], tensors.windows, mixed
        scan = y, mixed, tensors.dynamics, tensors.memories, out, *shape.step_limits
        if plan.decoding and tensors.drafted is not None:
            self._run_with_drafts(y, tensors, tensors.drafted.shape[1], out)
        elif plan.decoding:
            convolve(plan, False, *convolution, _share(shape.channels, DECODE_CHANNELS))
            block = _share(shape.width, ADVANCED // shape.state)
            mamba_advance_kernel[plan.decoding, shape.heads, shape.width // block](
                *plan.slots[:2], *scan, BLOCK=block, **options
            )
        if plan.prompts:
            convolve(plan, True, *convolution, _share(shape.channels, PROMPT_CHANNELS))
            block, stages = _share(shape.width, SCANNED // shape.state), 2 if Platform.of(y.device).is_hopper else 1
            mamba_scan_kernel[plan.prompts, shape.heads, shape.width // block](
                plan.decoding, *plan.slots, *scan, BLOCK=block, STAGES=stages, **options
            )

    def _run_with_drafts(self, y: Tensor, tensors: MambaTensors, most: int, out: Tensor) -> None:
        shape, plan, options = self._shape, self._plan, pdl_options(y.device) | {"MOST": most}
        mixed, steps = (y.new_empty(plan.rows_of_runs(most), width) for width in (shape.channels, shape.heads))
        channels, block = _share(shape.channels, DECODE_CHANNELS), _share(shape.width, ADVANCED // shape.state)
        mamba_convolve_runs_kernel[plan.runs, shape.channels // channels](
            *plan.run_operands, y, tensors.filters, tensors.windows, tensors.drafted, mixed, steps,
            INNER=shape.inner, CHANNELS=shape.channels, OUTPUTS=shape.outputs, TAPS=shape.taps,
            BLOCK_TAPS=triton.next_power_of_2(shape.taps), BLOCK=channels,
            BLOCK_HEADS=triton.next_power_of_2(shape.heads), **options,
        )  # fmt: skip
        mamba_advance_runs_kernel[plan.runs, shape.heads, shape.width // block](
            *plan.run_operands, steps, y, mixed, tensors.dynamics, tensors.memories, out, *shape.step_limits,
            BLOCK=block, **self._scanning, **options,
        )  # fmt: skip


def _share(width: int, most: int) -> int:
    """The largest power of two that divides the width, up to `most`."""
    return min(width & -width, most)
