"""Mamba-2's kernels. On a GPU, at Nemotron 3 Nano's widths, and with Nano 2's heads and Nemotron-H-56B's state."""

from functools import partial

import torch

from loramux.app.doctor.checks.numerics import ON_GPU, Checks, normal
from loramux.app.doctor.checks.recurrent import DECODING, DRAFTING, MOST_DRAFTS, PROMPTS, SLOTS, compare, rows_of
from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.mamba.reference import TorchMamba
from loramux.kernels.mamba.triton_backend import TritonMamba


def random_mamba(shape: MambaShape, slots: int, dtype: torch.dtype) -> MambaTensors:
    """Heads range from one that forgets nothing to one that keeps a few tokens, and from long steps to short ones."""
    dynamics = [-torch.logspace(-3, 1, shape.heads), torch.linspace(0, -7, shape.heads), torch.randn(shape.heads)]
    return MambaTensors(
        torch.randn(shape.taps + 1, shape.channels) * 0.5,
        torch.stack(dynamics),
        torch.randn(slots, shape.taps - 1, shape.channels).to(dtype),
        torch.randn(slots, shape.heads, shape.width, shape.state) * 0.1,
    )


def check_mamba_drafts(shape: MambaShape) -> None:
    y = normal(9, shape.outputs)
    before = random_mamba(shape, SLOTS, y.dtype)._replace(drafted=normal(SLOTS, MOST_DRAFTS, shape.outputs))
    compare(TritonMamba(shape), TorchMamba(shape), DRAFTING, y, before, slice(shape.inner))


def check_mamba(shape: MambaShape) -> None:
    y = normal(rows_of(step := DECODING + PROMPTS), shape.outputs)
    compare(TritonMamba(shape), TorchMamba(shape), step, y, random_mamba(shape, SLOTS, y.dtype), slice(shape.inner))


SHAPE = MambaShape(64, 64, 8, 128, 4) if ON_GPU else MambaShape(4, 16, 2, 16, 4, (0.002, 1.5))
CHECKS: Checks = {"Mamba-2: decoding and prompts": partial(check_mamba, SHAPE)}
CHECKS["Mamba-2: draft tokens"] = partial(check_mamba_drafts, SHAPE)
if ON_GPU:
    CHECKS["Mamba-2: odd heads, a wide state"] = partial(check_mamba, MambaShape(16, 80, 1, 256, 4, (0.002, 1.5)))
