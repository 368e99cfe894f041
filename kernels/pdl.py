"""Programmatic dependent launch (PDL): from Hopper on, a kernel may start while the one before it still runs.

Until `await_inputs`, a kernel may only read what no kernel of the step writes: weights and work lists.
"""

from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from loramux.kernels.platform import Platform

THREADS = tl.constexpr(128)  # a tensor of this size gives four warps one element a thread, so none is fetched twice


def pdl_options(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `await_inputs`."""
    return {"PDL": True, "launch_pdl": True} if Platform.of(device).has_pdl else {"PDL": False}


@triton.jit
def await_inputs(PDL: tl.constexpr) -> None:
    """Wait until the kernel before this one has ended, and then let the next one start."""
    if PDL:
        gdc_wait()
        gdc_launch_dependents()


@triton.jit
def prefetch(starts: tl.tensor, lengths: tl.tensor, PDL: tl.constexpr) -> None:
    """Start moving so many elements from each of [THREADS] pointers into the L2 cache. All is 16-byte aligned."""
    if PDL:
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [starts.to(tl.int64), lengths * (starts.dtype.element_ty.primitive_bitwidth // 8)],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
