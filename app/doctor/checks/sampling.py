"""The sampler's kernels: our Gumbel draw, and FlashInfer's top-k and top-p."""

from functools import partial

import torch

from loramux.app.doctor.checks.numerics import DEVICE, Checks, expect
from loramux.kernels.sampling import cuda, reference

ROWS = 12


def check_gumbel(width: int) -> None:
    torch.manual_seed(width)
    scores = torch.randn(ROWS, width).mul(2).round()  # with ties
    scores[::3, : width // 2] = -torch.inf
    scores -= scores.amax(1, keepdim=True)
    keys = torch.randint(-(2**63), 2**63 - 1, (ROWS,)) * (torch.arange(ROWS) % 4 > 0)
    drawn = cuda.gumbel_argmax(scores.to(DEVICE), keys.to(DEVICE)).cpu()
    expect(drawn.equal(reference.gumbel_argmax(scores, keys)), "Other tokens were drawn than the reference's.")


def check_filters() -> None:
    scores = 4 * torch.randn(ROWS, 32_003, device=DEVICE)
    scores -= scores.amax(1, keepdim=True)
    k, p = torch.arange(1, 5 * ROWS, 5, device=DEVICE).int(), torch.linspace(0.05, 0.9, ROWS, device=DEVICE)
    expect(cuda.keep_top_k(scores, k).equal(reference.keep_top_k(scores, k)), "Top-k kept other tokens.")
    differing = (cuda.keep_top_p(scores, p) != reference.keep_top_p(scores, p)).sum(1)
    expect((differing <= 1).all(), "Top-p kept other tokens.")  # the two round their sums differently


CHECKS: Checks = {f"sampling: among {width}": partial(check_gumbel, width) for width in (1, 258, 4096, 9001)}
FLASHINFER_CHECKS: Checks = {"FlashInfer: top-k and top-p": check_filters}
