"""The steps on which the kernels of GDN and of Mamba-2 are checked, and their comparison with the references."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from loramux.app.doctor.checks.numerics import DEVICE, assert_near, expect
from loramux.kernels.attention.metadata import AttentionMetadata, StateSlots
from loramux.kernels.gdn.operands import GDNTensors
from loramux.kernels.mamba.operands import MambaTensors

Sequences = Sequence[tuple[int, ...]]  # new tokens, then the slots to read, write and fork, and the tokens before that
DECODING = [(1, 0, 0, -1, 0), (1, -1, 1, -1, 0), (1, 2, 3, -1, 0), (1, -1, -1, -1, 0)]  # the last is padding
PROMPTS = [(2, 2, 4, -1, 0), (131, 5, 5, 6, 128), (64, -1, 7, -1, 0)]
# With and without drafts, after some or none that were right. The last is padding.
DRAFTING = [(4, 0, 0, -1, 0), (1, 1, 1, -1, 0), (2, 2, 3, -1, 0), (1, 4, 4, -1, 0), (1, -1, -1, -1, 0)]
SLOTS, MOST_DRAFTS = 9, 3


def rows_of(sequences: Sequences) -> int:
    """With a few that belong to none."""
    return sum(new for new, *_ in sequences) + 3


def recurrent_step(sequences: Sequences, device: torch.device) -> AttentionMetadata:
    new, *slots = np.array(sequences, np.int32).T
    host = np.stack([*slots, new.cumsum() - new]).astype(np.int32)
    fixed = torch.zeros(5, -(-(len(new) + 1) // 4) * 4, dtype=torch.int32)
    fixed[:, : len(new)], fixed[4, len(new)] = torch.from_numpy(host), int(new.sum())
    no_pages = new[:0], fixed[0, :0]
    return AttentionMetadata(int((new == 1).sum()), new, new, *no_pages, StateSlots(host, fixed.to(device)))


def drafts_step(device: torch.device) -> AttentionMetadata:
    """That of DRAFTING."""
    step, table = recurrent_step(DRAFTING, device), torch.zeros(6, 12, dtype=torch.int32)
    assert step.states
    table[:2], table[4], table[5, :4] = -1, 9, torch.tensor([3, 2, 3, 0])
    table[:5, :5] = torch.from_numpy(step.states.host)
    behind, table = torch.tensor([0, 1, 3] + [0] * 9, dtype=torch.int32, device=device), table.to(device)
    return step._replace(decoding=5, states=StateSlots(step.states.host, table[:5], table[5]), behind=behind)


def run_step(backend: Any, sequences: Sequences, y: Tensor, layer: GDNTensors | MambaTensors) -> Tensor:
    """[tokens, heads * width]. Draft tokens run as in a CUDA graph, which has a thread block for every row."""
    drafting = sequences is DRAFTING
    backend.plan(drafts_step(y.device) if drafting else recurrent_step(sequences, y.device), fixed=drafting)
    out = y.new_ones(len(y), *layer.memories.shape[1:3])
    backend.run(y, layer, out if isinstance(layer, GDNTensors) else out.flatten(1))
    return out.flatten(1)


def compare(
    kernels: Any, reference: Any, sequences: Sequences, y: Tensor, before: GDNTensors | MambaTensors, gates: slice,
    roundings: int = 3,
) -> None:  # fmt: skip
    """Both backends' results and states. `gates` are the columns of y that a later step has no need of."""
    ours, theirs = (type(before)(*(x.to(at, copy=True) for x in before if x is not None)) for at in (DEVICE, "cpu"))
    found, expected = run_step(kernels, sequences, y, ours).cpu(), run_step(reference, sequences, y.cpu(), theirs)
    expect(found.isfinite().all(), "The result is not finite.")
    live = [write >= 0 for new, _, write, *_ in sequences for _ in range(new)]
    rows = torch.tensor(live + [True] * (len(y) - len(live)))
    assert_near(found[rows], expected[rows], roundings)
    assert_near(ours.memories.cpu().flatten(0, 1), theirs.memories.flatten(0, 1), roundings)
    expect(ours.windows.cpu().equal(theirs.windows), "The convolution's window differs from the reference's.")
    others = sorted(set(range(SLOTS)) - {slot for _, _, write, fork, _ in sequences for slot in (write, fork)})
    expect(ours.memories[others].cpu().equal(before.memories[others]), "Another sequence's state was written.")
    if ours.drafted is not None and theirs.drafted is not None:
        ours.drafted[..., gates] = theirs.drafted[..., gates] = 0
        expect(ours.drafted.cpu().equal(theirs.drafted), "Other draft tokens were kept.")
