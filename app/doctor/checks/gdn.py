"""Gated DeltaNet's kernels. On a GPU, at the widths of Qwen3.5-9B."""

from functools import partial

import torch

from loramux.app.doctor.checks.numerics import ON_GPU, Checks, normal
from loramux.app.doctor.checks.recurrent import DECODING, DRAFTING, MOST_DRAFTS, PROMPTS, SLOTS, compare, rows_of
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.reference import TorchGDN
from loramux.kernels.gdn.triton_backend import TritonGDN

SHAPE = GDNShape(16, 32, 128, 128, 4) if ON_GPU else GDNShape(1, 2, 16, 16, 4)
OUTPUTS, GATES = SHAPE.rates_at + 2 * SHAPE.heads, slice(SHAPE.channels, SHAPE.rates_at)


def random_layer(shape: GDNShape, slots: int, dtype: torch.dtype) -> GDNTensors:
    """Heads range from one that forgets nothing to one that keeps a few tokens."""
    decay = torch.stack([-torch.logspace(-4, 0, shape.heads), torch.randn(shape.heads)])
    windows = torch.randn(slots, shape.taps - 1, shape.channels).to(dtype)
    memories = torch.randn(slots, shape.heads, shape.width, shape.key_width) * 0.1
    return GDNTensors(torch.randn(shape.taps, shape.channels) * 0.5, decay, windows, memories)


def check_drafts() -> None:
    y = normal(9, OUTPUTS)
    before = random_layer(SHAPE, SLOTS, y.dtype)._replace(drafted=normal(SLOTS, MOST_DRAFTS, OUTPUTS))
    compare(TritonGDN(SHAPE), TorchGDN(SHAPE), DRAFTING, y, before, GATES)


def check_gdn(repeated: bool) -> None:
    """A repeated token, which nothing decays, makes the worst system to solve."""
    step, roundings = (PROMPTS[1:2], 8) if repeated else (DECODING + PROMPTS, 3)
    y = normal(rows_of(step), OUTPUTS)
    if repeated:
        y[:, : 2 * SHAPE.key_heads * SHAPE.width] = y[0, : 2 * SHAPE.key_heads * SHAPE.width].clone()
        y[:, SHAPE.rates_at : -SHAPE.heads] += 4
    compare(TritonGDN(SHAPE), TorchGDN(SHAPE), step, y, random_layer(SHAPE, SLOTS, y.dtype), GATES, roundings)


CHECKS: Checks = {
    "DeltaNet: decoding and prompts": partial(check_gdn, repeated=False),
    "DeltaNet: a repeated token": partial(check_gdn, repeated=True),
    "DeltaNet: draft tokens": check_drafts,
}
