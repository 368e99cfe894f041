"""Gated DeltaNet's kernels. On a GPU, at the widths of Qwen3.5-9B."""

from collections.abc import Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, ON_GPU, Checks, assert_near, expect, normal
from loramux.kernels.attention.metadata import AttentionMetadata, StateSlots
from loramux.kernels.gdn.operands import GDNShape, GDNTensors
from loramux.kernels.gdn.reference import TorchGDN
from loramux.kernels.gdn.triton_backend import TritonGDN

Sequences = Sequence[tuple[int, ...]]  # new tokens, then the slots to read, write and fork, and the tokens before that
SHAPE = GDNShape(16, 32, 128, 128, 4) if ON_GPU else GDNShape(1, 2, 16, 16, 4)
STEP = [
    (1, 0, 0, -1, 0),
    (1, -1, 1, -1, 0),
    (1, 2, 3, -1, 0),
    (1, -1, -1, -1, 0),
    (2, 2, 4, -1, 0),
    (131, 5, 5, 6, 128),
    (64, -1, 7, -1, 0),
]


def gdn_step(sequences: Sequences, device: torch.device) -> AttentionMetadata:
    new, *slots = np.array(sequences, np.int32).T
    host = np.stack([*slots, new.cumsum() - new]).astype(np.int32)
    fixed = torch.zeros(5, -(-(len(new) + 1) // 4) * 4, dtype=torch.int32)
    fixed[:, : len(new)], fixed[4, len(new)] = torch.from_numpy(host), int(new.sum())
    no_pages = new[:0], fixed[0, :0]
    return AttentionMetadata(int((new == 1).sum()), new, new, *no_pages, StateSlots(host, fixed.to(device)))


def random_layer(shape: GDNShape, slots: int, dtype: torch.dtype) -> GDNTensors:
    """Heads range from one that forgets nothing to one that keeps a few tokens."""
    decay = torch.stack([-torch.logspace(-4, 0, shape.heads), torch.randn(shape.heads)])
    windows = torch.randn(slots, shape.taps - 1, shape.channels).to(dtype)
    memories = torch.randn(slots, shape.heads, shape.width, shape.key_width) * 0.1
    return GDNTensors(torch.randn(shape.taps, shape.channels) * 0.5, decay, windows, memories)


def run(backend: TorchGDN | TritonGDN, step: Sequences, y: Tensor, layer: GDNTensors, shape: GDNShape) -> Tensor:
    backend.plan(gdn_step(step, y.device))
    out = y.new_ones(len(y), shape.heads, shape.width)
    backend.run(y, layer, out)
    return out


def _copies(layer: GDNTensors) -> list[GDNTensors]:
    return [GDNTensors(*(x.to(device, copy=True) for x in layer if x is not None)) for device in (DEVICE, "cpu")]


def drafts_step(device: torch.device) -> AttentionMetadata:
    """Decoding sequences with and without drafts, after some or none that were right. The last is padding."""
    sequences = [(4, 0, 0, -1, 0), (1, 1, 1, -1, 0), (2, 2, 3, -1, 0), (1, 4, 4, -1, 0), (1, -1, -1, -1, 0)]
    step, table = gdn_step(sequences, device), torch.zeros(6, 12, dtype=torch.int32)
    assert step.states
    table[:2], table[4], table[5, :4] = -1, 9, torch.tensor([3, 2, 3, 0])
    table[:5, :5] = torch.from_numpy(step.states.host)
    behind, table = torch.tensor([0, 1, 3] + [0] * 9, dtype=torch.int32, device=device), table.to(device)
    return step._replace(decoding=5, states=StateSlots(step.states.host, table[:5], table[5]), behind=behind)


def check_drafts() -> None:
    """As in a CUDA graph, which has a thread block for every row."""
    y = normal(9, SHAPE.rates_at + 2 * SHAPE.heads)
    before = random_layer(SHAPE, 6, y.dtype)._replace(drafted=normal(6, 3, y.shape[1]))
    (ours, theirs), outs = _copies(before), []
    for backend, layer in (TritonGDN(SHAPE), ours), (TorchGDN(SHAPE), theirs):
        backend.plan(drafts_step(device := layer.windows.device), fixed=True)
        outs.append(torch.ones(9, SHAPE.heads, SHAPE.width, dtype=y.dtype, device=device))
        backend.run(y.to(device), layer, outs[-1])
    expect(outs[0].isfinite().all(), "The result is not finite.")
    assert_near(outs[0][:8].cpu(), outs[1][:8], 3)
    assert_near(ours.memories.cpu(), theirs.memories, 3)
    assert ours.drafted is not None and theirs.drafted is not None
    read = [*range(SHAPE.channels), *range(SHAPE.rates_at, y.shape[1])]  # the gates are not needed again
    expect(ours.drafted[..., read].cpu().equal(theirs.drafted[..., read]), "Other draft tokens were kept.")
    expect(ours.windows.cpu().equal(theirs.windows), "The convolution's state differs from the reference's.")


def check_gdn(repeated: bool) -> None:
    """A repeated token, which nothing decays, makes the worst system to solve."""
    step, roundings = (STEP[-2:-1], 8) if repeated else (STEP, 3)
    y = normal(sum(new for new, *_ in step) + 3, SHAPE.rates_at + 2 * SHAPE.heads)
    if repeated:
        y[:, : 2 * SHAPE.key_heads * SHAPE.width] = y[0, : 2 * SHAPE.key_heads * SHAPE.width].clone()
        y[:, SHAPE.rates_at : -SHAPE.heads] += 4
    before = random_layer(SHAPE, 9, y.dtype)
    ours, theirs = _copies(before)
    found = run(TritonGDN(SHAPE), step, y, ours, SHAPE).cpu()
    expected = run(TorchGDN(SHAPE), step, y.cpu(), theirs, SHAPE)
    expect(found.isfinite().all(), "The result is not finite.")
    live = [row for row in range(len(y)) if repeated or row != 3]
    assert_near(found[live], expected[live], roundings)
    assert_near(ours.memories.cpu(), theirs.memories, roundings)
    expect(ours.windows.cpu().equal(theirs.windows), "The convolution's state differs from the reference's.")
    expect(ours.memories[[2, 8]].cpu().equal(before.memories[[2, 8]]), "Another sequence's state was written.")


CHECKS: Checks = {
    "DeltaNet: decoding and prompts": partial(check_gdn, repeated=False),
    "DeltaNet: a repeated token": partial(check_gdn, repeated=True),
    "DeltaNet: draft tokens": check_drafts,
}
