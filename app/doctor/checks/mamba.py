"""Mamba-2's kernels. On a GPU, at Nemotron 3 Nano's widths, and with Nano 2's heads and Nemotron-H-56B's state."""

from functools import partial

import torch
from torch import Tensor

from loramux.app.doctor.checks.gdn import drafts_step, gdn_step
from loramux.app.doctor.checks.numerics import DEVICE, ON_GPU, Checks, assert_near, expect, normal
from loramux.kernels.mamba.operands import MambaShape, MambaTensors
from loramux.kernels.mamba.reference import TorchMamba
from loramux.kernels.mamba.triton_backend import TritonMamba

# Each sequence's new tokens, then the slots to read, write and fork, and the tokens before that. Row 3 is padding.
DECODING = [(1, 0, 0, -1, 0), (1, -1, 1, -1, 0), (1, 2, 3, -1, 0), (1, -1, -1, -1, 0)]
PROMPTS = [(2, 2, 4, -1, 0), (131, 5, 5, 6, 128), (64, -1, 7, -1, 0)]


def random_mamba(shape: MambaShape, slots: int, dtype: torch.dtype) -> MambaTensors:
    """Heads range from one that forgets nothing to one that keeps a few tokens, and from long steps to short ones."""
    dynamics = [-torch.logspace(-3, 1, shape.heads), torch.linspace(0, -7, shape.heads), torch.randn(shape.heads)]
    return MambaTensors(
        torch.randn(shape.taps + 1, shape.channels) * 0.5,
        torch.stack(dynamics),
        torch.randn(slots, shape.taps - 1, shape.channels).to(dtype),
        torch.randn(slots, shape.heads, shape.width, shape.state) * 0.1,
    )


def run_mamba(backend: TorchMamba | TritonMamba, step: list[tuple[int, ...]], y: Tensor, own: MambaTensors) -> Tensor:
    backend.plan(gdn_step(step, y.device))
    backend.run(y, own, out := y.new_ones(len(y), own.memories[0, :, :, 0].numel()))
    return out


def _on_device(layer: MambaTensors) -> MambaTensors:
    return MambaTensors(*(x.to(DEVICE, copy=True) for x in layer if x is not None))


def check_mamba_drafts(shape: MambaShape) -> None:
    """As in a CUDA graph, which has a thread block for every row."""
    y, drafted = normal(9, shape.outputs), normal(6, 3, shape.outputs).cpu()
    theirs = random_mamba(shape, 6, y.dtype)._replace(drafted=drafted)
    ours, found, expected = _on_device(theirs), y.new_ones(9, shape.inner), y.new_ones(9, shape.inner).cpu()
    for backend, layer, out in (TritonMamba(shape), ours, found), (TorchMamba(shape), theirs, expected):
        backend.plan(drafts_step(out.device), fixed=True)
        backend.run(y.to(out.device), layer, out)
    assert_near(found.cpu(), expected, 3)
    assert_near(ours.memories.cpu().flatten(0, 1), theirs.memories.flatten(0, 1), 3)
    assert ours.drafted is not None
    expect(ours.drafted.cpu()[..., shape.inner :].equal(drafted[..., shape.inner :]), "Other draft tokens were kept.")
    expect(ours.windows.cpu().equal(theirs.windows), "The window after the drafts differs from the reference's.")


def check_mamba(shape: MambaShape) -> None:
    step: list[tuple[int, ...]] = [*DECODING, *PROMPTS]
    y = normal(sum(new for new, *_ in step) + 3, shape.outputs)
    theirs = random_mamba(shape, 9, y.dtype)
    ours, untouched = _on_device(theirs), theirs.memories[[2, 8]]
    found = run_mamba(TritonMamba(shape), step, y, ours)
    assert_near(found.cpu(), run_mamba(TorchMamba(shape), step, y.cpu(), theirs), 3)
    assert_near(ours.memories.cpu().flatten(0, 1), theirs.memories.flatten(0, 1), 3)
    expect(ours.windows.cpu().equal(theirs.windows), "The convolution's window differs from the reference's.")
    expect(ours.memories[[2, 8]].cpu().equal(untouched), "A memory that no sequence writes has changed.")


SHAPE = MambaShape(64, 64, 8, 128, 4) if ON_GPU else MambaShape(4, 16, 2, 16, 4, (0.002, 1.5))
CHECKS: Checks = {"Mamba-2: decoding and prompts": partial(check_mamba, SHAPE)}
CHECKS["Mamba-2: draft tokens"] = partial(check_mamba_drafts, SHAPE)
if ON_GPU:
    CHECKS["Mamba-2: odd heads, a wide state"] = partial(check_mamba, MambaShape(16, 80, 1, 256, 4, (0.002, 1.5)))
