"""Programmatic dependent launch: from Hopper on, a kernel may start while the one before it still runs.

Until `await_inputs`, a kernel may only read what no kernel of the step writes: weights and work lists.
"""

from functools import cache
from typing import Any

import torch
import triton
import triton.language as tl
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait


@cache
def chained(device: torch.device) -> dict[str, Any]:
    """The launch options of a kernel that calls `await_inputs`."""
    if device.type == "cuda" and torch.cuda.get_device_capability(device) >= (9, 0):
        return {"CHAINED": True, "launch_pdl": True}
    return {"CHAINED": False}


@triton.jit
def await_previous(CHAINED: tl.constexpr) -> None:
    """Wait until the kernel before this one has ended."""
    if CHAINED:
        gdc_wait()


@triton.jit
def release_next(CHAINED: tl.constexpr) -> None:
    """The next kernel may start once every thread block of this one has said so, or ended."""
    if CHAINED:
        gdc_launch_dependents()


@triton.jit
def await_inputs(CHAINED: tl.constexpr) -> None:
    await_previous(CHAINED)
    release_next(CHAINED)


@triton.jit
def prefetch(start: tl.tensor, rows: tl.tensor, stride: tl.tensor, columns: tl.tensor, CHAINED: tl.constexpr) -> None:
    """Start moving `columns` of the first `rows` rows, 128 at most, into the L2 cache. All is 16-byte aligned."""
    if CHAINED:
        row = tl.arange(0, 128)
        size = tl.where(row < rows, columns * (start.dtype.element_ty.primitive_bitwidth // 8), 0)
        tl.inline_asm_elementwise(
            "{ .reg .pred p; setp.gt.s32 p, $2, 0; @p cp.async.bulk.prefetch.L2.global [$1], $2; mov.u32 $0, 0; }",
            "=r,l,r",
            [(start + row * stride).to(tl.int64), size],
            dtype=tl.int32,
            is_pure=False,
            pack=1,
        )
