"""Attention sinks, for kernels that know nothing of them.

A sink is one more score in a head's softmax, with a value of zero. It only adds to the denominator, so the result is
the ordinary one times sigmoid(log-sum-exp - sink).
"""

import math

import triton
import triton.language as tl
from torch import Tensor

from loramux.kernels.pdl import await_inputs, pdl_options

LN_2 = tl.constexpr(math.log(2))
HEADS = 16  # to a thread block


def apply_sinks(out: Tensor, totals: Tensor, sinks: Tensor) -> None:
    """In place on out [tokens, heads, width]. totals [tokens, heads] are FlashInfer's log-sum-exps, in base 2."""
    tokens, heads, width = out.shape
    apply_sinks_kernel[tokens, triton.cdiv(heads, HEADS)](
        out, totals, sinks, HEADS=heads, WIDTH=width, BLOCK=HEADS, **pdl_options(out.device)
    )


@triton.jit
def apply_sinks_kernel(
    out: tl.tensor, totals: tl.tensor, sinks: tl.tensor,
    HEADS: tl.constexpr, WIDTH: tl.constexpr, BLOCK: tl.constexpr, PDL: tl.constexpr,
) -> None:  # fmt: skip
    head = tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)[:, None]
    row, inside = tl.program_id(0) * HEADS + head, head < HEADS
    sink, at = tl.load(sinks + head, inside, 0.0), out + row * WIDTH + tl.arange(0, WIDTH)[None, :]
    await_inputs(PDL)
    kept = tl.sigmoid(tl.load(totals + row, inside, 0.0) * LN_2 - sink)
    tl.store(at, (tl.load(at, inside, 0.0) * kept).to(out.dtype.element_ty), inside)
